"""The `training` section of a config: which `TrainingArguments` fields it may set, to what, and our defaults."""

import dataclasses
import functools
import math
import os
import sys
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from open_llama.config.optimizer_settings import MUON, SCHEDULE_OPTIONS
from open_llama.config.schema import Config, in_steps
from open_llama.errors import UserError
from open_llama.sections import Count, Weight

_INEXACT_SCORES = "validation scores would no longer be exact"
_NO_EPOCHS = "sources never run out, so a run is measured in steps"

# Keys of `training` that are ours and not the Trainer's, with their types.
OWN_FIELDS: dict[str, Any] = {
    "hub_keep_tags": Count | None,
    "max_tokens": Count,
    "skip_gradient_spikes": Annotated[Weight, Field(gt=1)] | None,
}

# For each field that we fix, the only value allowed and what would go wrong with another.
_FIXED: dict[str, tuple[Any, str]] = {
    "ignore_data_skip": (False, "a resumed run would train on the same rows again"),
    "auto_find_batch_size": (False, "it would change the global batch"),
    "average_tokens_across_devices": (True, "the loss would depend on the number of ranks"),
    "dataloader_in_order": (True, "the order of rows would depend on timing"),
    "train_sampling_strategy": ("random", "the mixture decides the order of rows"),
    "data_seed": (None, "training.seed seeds the data too"),
    "num_train_epochs": (None, f"{_NO_EPOCHS}: set training.max_steps"),
    "parallelism_config": (None, "every rank must get rows of its own"),
    "remove_unused_columns": (False, "it would drop lang_code"),
    "label_names": (None, "rows carry shift_labels"),
    "label_smoothing_factor": (0, "the loss is plain cross-entropy"),
    "use_cache": (False, "attention would cross documents"),
    "save_only_model": (False, "such a checkpoint cannot be resumed"),
    "enable_jit_checkpoint": (False, "it can save in the middle of a step"),
    "dataloader_drop_last": (False, _INEXACT_SCORES),
    "prediction_loss_only": (False, _INEXACT_SCORES),
    "batch_eval_metrics": (False, _INEXACT_SCORES),
    "eval_do_concat_batches": (True, _INEXACT_SCORES),
    "eval_use_gather_object": (False, _INEXACT_SCORES),
}
_MINIMUM = {
    "max_steps": 1,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "dataloader_num_workers": 0,
    "learning_rate": 0,
    "weight_decay": 0,
    "seed": 0,
    "logging_steps": 0,
    "save_steps": 0,
}


@functools.cache
def training_field_types() -> dict[str, Any]:
    """Return the type of every key that `training` may have. This imports transformers, which takes seconds."""
    from transformers import TrainingArguments

    return {field.name: field.type for field in dataclasses.fields(TrainingArguments) if field.init} | OWN_FIELDS


def checked_training_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Return a `training` section of known keys with each value in its field's type. Harmful values are refused.

    `hub_token` moves to the environment, so that it is never written to a file.
    """
    fields = {}
    for key, value in given.items():
        if value is None and key in ("max_steps", "max_tokens"):  # cleared by an override, to set the other
            continue
        fields[key] = _typed(key, value, training_field_types()[key])
        _refuse_if_harmful(key, fields[key])
    if "max_steps" in fields and "max_tokens" in fields:
        raise UserError("training.max_tokens: takes the place of max_steps; clear one, as with training.max_steps=null")
    if token := fields.pop("hub_token", None):
        os.environ["HF_TOKEN"] = token
        sys.argv[:] = [word.replace(token, "...") for word in sys.argv]  # wandb records the command line
    if fields.get("output_dir"):
        fields["output_dir"] = os.path.expanduser(fields["output_dir"])
    return fields


def with_training_defaults(config: Config, optimizer: dict[str, Any] | None = None) -> Config:
    """Return `config` with our defaults for pretraining. training/launch.py adds those that suit the machine.

    `optimizer` has the defaults of the optimizer and its schedule, from `optimizer_settings`.
    """
    config = in_steps(config)
    given = config.training
    if config.model is None:
        raise UserError("model: required, as a name, a folder or {config: {model_type: llama, ...}}")
    if config.lora and not isinstance(config.model, str):
        raise UserError("lora: needs weights to adapt; give model as a name or a folder")
    if "max_steps" not in given:
        raise UserError(f"training.max_steps: required, or max_tokens, because {_NO_EPOCHS}")
    defaults: dict[str, Any] = {
        "output_dir": config.output_dir,
        "seed": config.seed,
        "eval_strategy": "steps",
        "eval_steps": math.ceil(given["max_steps"] / 10),
        "eval_on_start": given.get("eval_strategy") != "no",
        "logging_steps": min(math.ceil(given["max_steps"] / 50), 100),
        **(optimizer or {}),
    }
    if given.get("load_best_model_at_end"):
        defaults["save_steps"] = given.get("eval_steps", defaults["eval_steps"])
    if best := given.get("metric_for_best_model"):  # the Trainer would look for the highest bits per byte
        defaults["greater_is_better"] = best.endswith(("_acc", "_acc_bytes"))
    training = defaults | given
    options = defaults.get(SCHEDULE_OPTIONS), given.get(SCHEDULE_OPTIONS)
    if training.get("optim") == MUON and isinstance(options[0], dict) and isinstance(options[1], dict):
        training[SCHEDULE_OPTIONS] = options[0] | options[1]  # so that one option can be given alone
    return config.model_copy(update={"training": training})


def _typed(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to the type of its field, in a form that YAML can store."""
    if (key in _FIXED and _FIXED[key][0] is None) or (key == "resume_from_checkpoint" and isinstance(value, bool)):
        return value
    adapter: TypeAdapter[Any] = TypeAdapter(
        annotation, config={"arbitrary_types_allowed": True, "coerce_numbers_to_str": True}
    )
    try:
        typed = adapter.dump_python(adapter.validate_python(value), mode="json")
    except ValidationError as error:
        raise UserError(f"training.{key}: {error.errors()[0]['msg']}") from None
    if value is True and type(typed) in (int, float):
        raise UserError(f"training.{key}: expected a number")
    # Step counts are declared as floats because they may be fractions. Whole ones stay whole.
    return value if type(value) is int and isinstance(typed, float) else typed


def _refuse_if_harmful(key: str, value: Any) -> None:
    if key in _FIXED and value != _FIXED[key][0]:
        raise UserError(f"training.{key}: refused, because {_FIXED[key][1]}")
    if key.endswith("_strategy") and value == "epoch":
        raise UserError(f"training.{key}: {_NO_EPOCHS}: use steps")
    if key in _MINIMUM and (value is None or not value >= _MINIMUM[key]):
        raise UserError(f"training.{key}: must be at least {_MINIMUM[key]}")
    if key == "optim" and value != MUON and MUON in str(value).lower():
        raise UserError(f"training.optim: there is no {value}; write {MUON}")
    if key == "seed" and value >= 2**32:
        raise UserError("training.seed: must be below 2**32")
