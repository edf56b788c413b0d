"""The `training` section of a config: the keys that our code reads, and the checks of all that it may have."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema

from open_llama.errors import UserError
from open_llama.sections import Count, Weight

NO_EPOCHS = "sources never run out, so a run is measured in steps"
# The other keys are the fields of `TrainingArguments`.
OWN_FIELDS = ("max_tokens", "hub_keep_tags", "skip_gradient_spikes", "repeat_regularization", "save_minutes")
SCHEDULE_OPTIONS = "lr_scheduler_kwargs"
STABLE_THEN_DECAY = "warmup_stable_decay"
_INEXACT_SCORES = "validation scores would no longer be exact"


class Training(Mapping[str, Any]):
    """The `training` section, which may have any field of `TrainingArguments`.

    As a mapping it holds just the keys that were given. Those that our code reads are also attributes, which have the
    default below where the key is missing or null.
    """

    max_steps: int = 0  # of a run with no length, which only tools and the loader take
    max_tokens: Count = 0
    seed: int = 42
    per_device_train_batch_size: int = 8  # a maximum: the global batch decides
    gradient_accumulation_steps: int = 1

    optim: str | None = None
    optim_args: str | None = None
    lr_scheduler_type: str | None = None
    lr_scheduler_kwargs: dict[str, Any] | str | None = None
    warmup_steps: float = 0  # below 1, a fraction of the run
    skip_gradient_spikes: Annotated[Weight, Field(gt=1)] | None = None
    repeat_regularization: Literal["auto", False, True] | None = None

    use_cpu: bool = False
    torch_compile: bool | None = None
    torch_compile_backend: str | None = None
    torch_compile_mode: str | None = None

    output_dir: str = "trainer_output"
    resume_from_checkpoint: str | bool | None = None
    save_minutes: Weight = 30
    eval_strategy: str | None = None
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None

    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_revision: str | None = None
    hub_private_repo: bool | None = None
    hub_strategy: str | None = None
    hub_always_push: bool = False
    hub_keep_tags: Count | None = None

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self._given = dict(given or {})
        vars(self).update({key: self[key] for key in _DECLARED if self.get(key) not in (None, "")})

    def __getitem__(self, key: str) -> Any:
        return self._given[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __or__(self, changes: Mapping[str, Any]) -> "Training":
        return Training({**self, **changes})

    def __repr__(self) -> str:
        return f"Training({self._given})"

    @classmethod
    def __get_pydantic_core_schema__(cls, _: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        """Have pydantic read and write the section as a dict."""
        plain = handler.generate_schema(dict[str, Any])
        as_dict = core_schema.plain_serializer_function_ser_schema(dict, return_schema=plain)
        return core_schema.no_info_after_validator_function(cls, plain, serialization=as_dict)

    def without(self, *keys: str) -> "Training":
        return Training({key: value for key, value in self.items() if key not in keys})

    def in_steps(self, step_tokens: int, done: tuple[int, int] = (0, 0)) -> "Training":
        """Return the section with `max_steps` in place of `max_tokens`, for steps of so many tokens.

        `done` is a step and the tokens before it, since a branch's steps may have another size than its parent's.
        """
        steps = done[0] - (done[1] - self.max_tokens) // step_tokens
        return self.without("max_tokens") | {"max_steps": max(1, steps)} if self.max_tokens else self

    @property
    def schedule_options(self) -> dict[str, Any]:
        return self.lr_scheduler_kwargs if isinstance(self.lr_scheduler_kwargs, dict) else {}

    @property
    def whole_warmup_steps(self) -> int:
        return int(self.warmup_steps) if self.warmup_steps >= 1 else math.ceil(self.warmup_steps * self.max_steps)

    @property
    def decay_start(self) -> int | None:
        """The step after which a stable learning rate begins to decay, or None under another kind of schedule."""
        options = self.lr_scheduler_kwargs
        if self.lr_scheduler_type != STABLE_THEN_DECAY or not isinstance(options, dict):
            return None
        if (stable := options.get("num_stable_steps")) is None:
            return self.max_steps - options.get("num_decay_steps", 0)
        return stable + self.whole_warmup_steps


_DECLARED = Training.__annotations__
# For each field that we fix, the only value allowed and what would go wrong with another.
_FIXED: dict[str, tuple[Any, str]] = {
    "ignore_data_skip": (False, "a resumed run would train on the same rows again"),
    "auto_find_batch_size": (False, "it would change the global batch"),
    "average_tokens_across_devices": (True, "the loss would depend on the number of ranks"),
    "dataloader_in_order": (True, "the order of rows would depend on timing"),
    "train_sampling_strategy": ("random", "the mixture decides the order of rows"),
    "data_seed": (None, "training.seed seeds the data too"),
    "num_train_epochs": (None, f"{NO_EPOCHS}: set training.max_steps"),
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
    """Return the type of every key that `training` may have. This imports torch, which takes seconds."""
    from transformers import TrainingArguments

    own = {key: _DECLARED[key] for key in OWN_FIELDS}
    return {field.name: field.type for field in dataclasses.fields(TrainingArguments) if field.init} | own


def unknown_keys(given: Training) -> list[str]:
    return [key for key in given if key not in _DECLARED and key not in training_field_types()]


def checked_training(given: Training) -> Training:
    """Return a section of known keys with each value in its field's type. Harmful values are refused.

    `hub_token` moves to the environment, so that it is never written to a file.
    """
    fields = {}
    for key, value in given.items():
        if value is None and key in ("max_steps", "max_tokens"):  # cleared by an override, to set the other
            continue
        fields[key] = _typed(key, value)
        _refuse_if_harmful(key, fields[key])
    if "max_steps" in fields and "max_tokens" in fields:
        raise UserError("training.max_tokens: takes the place of max_steps; clear one, as with training.max_steps=null")
    if token := fields.pop("hub_token", None):
        os.environ["HF_TOKEN"] = token
        sys.argv[:] = [word.replace(token, "...") for word in sys.argv]  # wandb records the command line
    if fields.get("output_dir"):
        fields["output_dir"] = os.path.expanduser(fields["output_dir"])
    return Training(fields)


def _typed(key: str, value: Any) -> Any:
    """Return `value` converted to the type of its field, in a form that YAML can store."""
    if key in _FIXED and _FIXED[key][0] is None:
        return value
    # The Trainer gets a null as it is, so its own type says whether that is allowed.
    annotation = _DECLARED[key] if key in _DECLARED and value is not None else training_field_types()[key]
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
        raise UserError(f"training.{key}: {NO_EPOCHS}: use steps")
    if key in _MINIMUM and (value is None or not value >= _MINIMUM[key]):
        raise UserError(f"training.{key}: must be at least {_MINIMUM[key]}")
    if key == "seed" and value >= 2**32:
        raise UserError("training.seed: must be below 2**32")
