"""The table of our optimizers, and the optimizer, the rates and the schedule of a run whose config lacks them.

A new run gets them from rules, which docs/training.md explains with their evidence. A resumed run keeps its own,
except for those that came from a length which has grown since.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments
from transformers.training_args import OptimizerNames

from open_llama.config.resolving import ResolvedConfig
from open_llama.config.training_fields import SCHEDULE_OPTIONS, Training
from open_llama.errors import UserError
from open_llama.model.architecture import ModelSize, model_size
from open_llama.training import muon

logger = logging.getLogger(__name__)

Settings = dict[str, Any]  # keys of `training`

# A config that has one of these does not get the default optimizer, since their values suit one optimizer only.
_OF_ONE_OPTIMIZER = ("optim", "optim_args", "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon")
_SETTINGS = (*_OF_ONE_OPTIMIZER, "weight_decay", "max_grad_norm", "lr_scheduler_type", SCHEDULE_OPTIONS, "warmup_steps")
_FROM_LENGTH = frozenset({"learning_rate", "warmup_steps", "num_decay_steps"})
_FROM_SCRATCH = "muon"  # the default for a new model
_LARGEST_WITH_EVIDENCE = 1.3e9  # for its rates, in parameters besides the embeddings


def adamw_rate(width: int) -> float:
    """Return AdamW's peak learning rate for a new model or adapter: 3e-3 up to width 128, and 3e-4 at 4,096."""
    return float(f"{3e-3 * max(1, width / 128) ** (-2 / 3):.2g}")


def adamw_defaults(config: ResolvedConfig, size: ModelSize | None) -> Settings:
    """Return the default settings of AdamW, which every optimizer of transformers gets."""
    schedule = {"lr_scheduler_type": "cosine", "warmup_steps": 0.05}
    rate = adamw_rate(size.width) if size else 1e-4
    return {"learning_rate": rate, "adam_beta2": 0.95, "weight_decay": 0.1, **schedule}


@dataclass(frozen=True)
class OwnOptimizer:
    """An optimizer that `training.optim` can name beside those of transformers."""

    title: str  # in the log
    # From the model, the settings, and whether the model's weights are pretrained. A parameter group may have a `part`,
    # which names it in the log, and a `rate_ratio` to `training.learning_rate`, which a resumed run keeps.
    build: Callable[[PreTrainedModel, TrainingArguments, bool], torch.optim.Optimizer]
    # From the config and the size of the model, which is None for a pretrained one that is trained whole.
    defaults: Callable[[ResolvedConfig, ModelSize | None], Settings] = adamw_defaults
    initialise: Callable[[PreTrainedModel], object] | None = None  # sets the starting weights of a model from scratch
    follows_length: bool = False  # whether a run that grows gets the default rate, warm-up and decay of its new length
    takes_flat_weights: bool = False  # as DeepSpeed and FSDP 1 make them. Without that it is refused under those.


OPTIMIZERS = {
    "muon": OwnOptimizer(
        "Muon, and Adam beside it", muon.Muon.of, muon.default_settings, muon.initialise, follows_length=True
    ),
}


def own_optimizer(training: Training) -> OwnOptimizer | None:
    """Return the entry of `training.optim`, or None if transformers builds it. A name close to ours is refused."""
    name = training.optim or ""
    if name not in (*OPTIMIZERS, *OptimizerNames):
        for meant in (each for each in OPTIMIZERS if each in name.lower()):
            raise UserError(f"training.optim: there is no {name}; write {meant}")
    return OPTIMIZERS.get(name)


def new_settings(config: ResolvedConfig, flat_weights: bool = False, user_optimizer: bool = False) -> Settings:
    """Return the defaults of the optimizer and the schedule for a new run.

    Args:
        flat_weights: whether DeepSpeed or FSDP 1 will flatten the weights.
        user_optimizer: whether `train` was given an optimizer.
    """
    training, size = config.training, model_size(config)
    if training.optim is None and size and not config.lora:
        if reason := _reason_against_default(training, size, flat_weights, user_optimizer):
            logger.info("%s is not the default here, because %s", _FROM_SCRATCH.capitalize(), reason)
        else:
            training |= {"optim": _FROM_SCRATCH}
    own = own_optimizer(training)
    return {"optim": training.optim, **own.defaults(config, size)} if own else adamw_defaults(config, size)


def _reason_against_default(given: Training, size: ModelSize, flat_weights: bool, user_optimizer: bool) -> str | None:
    """Return why a model from scratch whose config names no optimizer gets AdamW, if it does."""
    if user_optimizer:
        return "train was given an optimizer"
    if flat_weights and not OPTIMIZERS[_FROM_SCRATCH].takes_flat_weights:
        return "it does not run under DeepSpeed or FSDP 1"
    if named := [key for key in _OF_ONE_OPTIMIZER if given.get(key) is not None]:
        return f"the config sets training.{named[0]}"
    if size.parameters > _LARGEST_WITH_EVIDENCE:
        return "the model is larger than any for which its rates have evidence"
    return None


def resumed_settings(config: ResolvedConfig, before: Training, step: int) -> Settings:
    """Return the last launch's settings of the optimizer and the schedule, as defaults for a resume at `step`.

    A final decay keeps its length in a run of another length. It is cut short if it would begin before `step`.
    """
    given, kept = config.training, {key: before[key] for key in _SETTINGS if key in before}
    if given.lr_scheduler_type not in (None, before.lr_scheduler_type):
        kept.pop(SCHEDULE_OPTIONS, None)
    elif (start := before.decay_start) is not None and "num_stable_steps" not in before.schedule_options:
        length = min(before.max_steps - start, given.max_steps - min(step, start))
        kept[SCHEDULE_OPTIONS] = before.schedule_options | {"num_decay_steps": max(0, length)}
    own = own_optimizer(before)
    return _for_longer_run(kept, config) if own and own.follows_length and given.max_steps > before.max_steps else kept


def _for_longer_run(kept: Settings, config: ResolvedConfig) -> Settings:
    """Return the `kept` settings with the rate, warm-up and decay of a new run, unless a launch has chosen them."""

    def without_derived(settings: Settings) -> Settings:
        return {key: each for key, each in settings.items() if key in config.chosen_settings or key not in _FROM_LENGTH}

    kept = without_derived(kept)
    new = new_settings(config.replaced(training=Training(kept) | config.training))
    if isinstance(options := kept.get(SCHEDULE_OPTIONS), dict) and SCHEDULE_OPTIONS in new:
        kept[SCHEDULE_OPTIONS] = new[SCHEDULE_OPTIONS] | without_derived(options)
    return new | kept


def chosen_settings(given: Training) -> frozenset[str]:
    """Return the settings that the config gives, of those that would otherwise follow the run's length."""
    return _FROM_LENGTH & {*given, *given.schedule_options}


def with_settings(given: Training, defaults: Mapping[str, Any]) -> Training:
    """Return the `training` keys with these defaults. Under our optimizers, one schedule option can be given alone."""
    usual = Training(defaults)
    training = usual | given
    if own_optimizer(training) and usual.schedule_options and isinstance(given.lr_scheduler_kwargs, dict):
        training |= {SCHEDULE_OPTIONS: usual.schedule_options | given.schedule_options}
    return training
