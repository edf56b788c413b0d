"""The optimizer, the rates and the schedule of a run whose config does not give them.

A new run gets them from rules, which docs/training.md explains with their evidence. A resumed run keeps its own,
except for those that came from a length which has grown since.
"""

import logging
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from open_llama.config.schema import Config
from open_llama.errors import UserError

logger = logging.getLogger(__name__)

MUON = "muon"
SCHEDULE_OPTIONS = "lr_scheduler_kwargs"
_STABLE_THEN_DECAY = "warmup_stable_decay"
# A value of one of these means something to one optimizer only, so a config that has one does not default to Muon.
_OF_ONE_OPTIMIZER = ("optim", "optim_args", "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon")
_SETTINGS = (*_OF_ONE_OPTIMIZER, "weight_decay", "max_grad_norm", "lr_scheduler_type", SCHEDULE_OPTIONS, "warmup_steps")
_FROM_LENGTH = frozenset({"learning_rate", "warmup_steps", "num_decay_steps"})  # under Muon, unless they are given
_LARGEST_WITH_EVIDENCE = 1.3e9  # parameters besides the embeddings


class ModelSize(NamedTuple):
    width: int
    depth: int
    parameters: int  # besides the embeddings and the output layer


def muon_rate(size: ModelSize, batch_tokens: int, steps: int) -> float:
    """Return Muon's peak learning rate for a model that starts from scratch."""
    for_model = (size.width / 128) ** -0.4 * (size.depth / 2) ** -0.1
    for_run = (batch_tokens / 2048) ** 0.1 * (steps / 800) ** (-1 / 3)
    return _rounded(min(0.03 * for_model * for_run, 0.08))


def adamw_rate(width: int) -> float:
    """Return AdamW's peak learning rate for a new model or adapter: 3e-3 up to width 128, and 3e-4 at 4,096."""
    return _rounded(3e-3 * max(1, width / 128) ** (-2 / 3))


def new_settings(
    config: Config, size: ModelSize | None, batch_size: int, without_muon: str | None = None
) -> dict[str, Any]:
    """Return the defaults of the optimizer and the schedule for a new run, whose length must be in steps.

    Args:
        size: that of the model, or None for a pretrained one that is trained whole.
        batch_size: the rows in a step.
        without_muon: the reason, if there is one, why this launch cannot use Muon.
    """
    given, steps = config.training, config.training["max_steps"]
    new_model = None if config.lora else size
    if not _takes_muon(given, new_model, without_muon):
        rate = adamw_rate(size.width) if size else 1e-4
        schedule = {"lr_scheduler_type": "cosine", "warmup_steps": 0.05}
        return {"learning_rate": rate, "adam_beta2": 0.95, "weight_decay": 0.1, **schedule}
    rate, decay = 3e-3 if config.lora else 5e-4, 0.02
    if new_model:
        rate = muon_rate(new_model, batch_size * config.data.seq_length, steps)
        decay = _rounded(min(0.1, new_model.width / 6400))
    settings: dict[str, Any] = {
        "optim": MUON,
        "learning_rate": rate,
        "weight_decay": decay,
        **{"adam_beta1": 0.8, "adam_beta2": 0.99, "adam_epsilon": 1e-10, "max_grad_norm": 0.0},
        # The schedule is in whole steps, so that the warm-up stays as it is in a branch that ends early.
        **{"lr_scheduler_type": _STABLE_THEN_DECAY, "warmup_steps": math.ceil(steps / 50)},
    }
    if given.get("lr_scheduler_type", _STABLE_THEN_DECAY) == _STABLE_THEN_DECAY:
        most = max(0, steps - _warmup_steps(settings | given))
        if isinstance(options := given.get(SCHEDULE_OPTIONS), dict) and options.get("num_decay_steps", 0) > most:
            raise UserError(f"training.{SCHEDULE_OPTIONS}.num_decay_steps: only {most} steps follow the warm-up")
        length = min(round(0.65 * steps), most)
        settings[SCHEDULE_OPTIONS] = {"num_decay_steps": length, "decay_type": "linear", "min_lr_ratio": 0.02}
    return settings


def _takes_muon(given: dict[str, Any], size: ModelSize | None, without_muon: str | None) -> bool:
    """Return whether a new run uses Muon. If one from scratch does not, and names no optimizer, log the reason."""
    if "optim" in given or size is None:
        return given.get("optim") == MUON
    if named := [key for key in _OF_ONE_OPTIMIZER if given.get(key) is not None]:
        without_muon = without_muon or f"the config sets training.{named[0]}"
    if size.parameters > _LARGEST_WITH_EVIDENCE:
        without_muon = without_muon or "the model is larger than any for which its rates have evidence"
    if without_muon:
        logger.info("Muon is not the default here, because %s", without_muon)
    return not without_muon


def kept_settings(before: dict[str, Any], given: dict[str, Any], step: int) -> dict[str, Any]:
    """Return the last launch's settings of the optimizer and the schedule, as defaults for a resume at `step`.

    A final decay keeps its length in a run of another length. It is cut short if it would begin before `step`.
    """
    kept = {key: before[key] for key in _SETTINGS if key in before}
    if given.get("lr_scheduler_type", kept.get("lr_scheduler_type")) != kept.get("lr_scheduler_type"):
        kept.pop(SCHEDULE_OPTIONS, None)
    elif (start := decay_start(before)) is not None and "num_stable_steps" not in kept[SCHEDULE_OPTIONS]:
        length = min(before["max_steps"] - start, given["max_steps"] - min(step, start))
        kept[SCHEDULE_OPTIONS] = kept[SCHEDULE_OPTIONS] | {"num_decay_steps": max(0, length)}
    return kept


def chosen_settings(given: dict[str, Any]) -> set[str]:
    """Return the settings that these `training` fields give, of those that would otherwise follow the run's length."""
    options = given.get(SCHEDULE_OPTIONS)
    return {key for key in (*given, *(options if isinstance(options, dict) else ())) if key in _FROM_LENGTH}


def longer_settings(
    kept: dict[str, Any], chosen: Collection[str], config: Config, size: ModelSize | None, batch_size: int
) -> dict[str, Any]:
    """Return Muon's `kept` settings with the rate, warm-up and decay of a new run as long as `config`.

    Those that a launch has `chosen` stay. The other arguments are those of `new_settings`.
    """

    def without_derived(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key in chosen or key not in _FROM_LENGTH}

    kept = without_derived(kept)
    new = new_settings(config.model_copy(update={"training": kept | config.training}), size, batch_size)
    if isinstance(options := kept.get(SCHEDULE_OPTIONS), dict) and SCHEDULE_OPTIONS in new:
        kept[SCHEDULE_OPTIONS] = new[SCHEDULE_OPTIONS] | without_derived(options)
    return new | kept


def decay_start(training: dict[str, Any]) -> int | None:
    """Return the step after which a stable learning rate begins to decay, or None under another kind of schedule."""
    options = training.get(SCHEDULE_OPTIONS)
    if training.get("lr_scheduler_type") != _STABLE_THEN_DECAY or not isinstance(options, dict):
        return None
    if (stable := options.get("num_stable_steps")) is None:
        return training["max_steps"] - options.get("num_decay_steps", 0)
    return stable + _warmup_steps(training)


def _warmup_steps(training: dict[str, Any]) -> int:
    warmup = training.get("warmup_steps", 0)
    return int(warmup) if warmup >= 1 else math.ceil(warmup * training["max_steps"])


def _rounded(value: float) -> float:
    """Return the value with two significant digits, which is all that a rule is good for."""
    return float(f"{value:.2g}")
