"""The building blocks of a config. Sources and policies declare their own keys with these."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from open_llama.errors import unknown_key

type_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)  # building one takes milliseconds


def merged_fields(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with these changes, at any depth."""
    both = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(fields.get(key), dict)}
    return {**fields, **changes} | {key: merged_fields(fields[key], changes[key]) for key in both}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _in_seconds(value: Any) -> Any:
    if isinstance(value, str) and (clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value)):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    if isinstance(value, str | bool):
        raise ValueError("expected HH:MM:SS, D-HH:MM:SS or a number of seconds")
    return value


def _step_or_fraction(value: Any) -> int | float:
    try:
        return value if isinstance(value, float) and 0 < value < 1 else _STEP.validate_python(value)
    except ValidationError:
        raise ValueError("expected a step from 0 on, or a fraction of the run between 0 and 1") from None


Packing = Literal["concat", "window", "pad"]
Duration = Annotated[float, BeforeValidator(_in_seconds), Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0)]
Step = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0)]
_STEP: TypeAdapter[int] = TypeAdapter(Step)
StepOrFraction = Annotated[int | float, PlainValidator(_step_or_fraction)]
Weight = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, allow_inf_nan=False)]
HashSet = Annotated[frozenset[int], PlainSerializer(sorted, list[int])]  # so that equal sets are stored alike
Name = Annotated[str, Field(min_length=1)]
Globs = Annotated[
    list[Name],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


class Section(BaseModel):
    """A mapping in a config. It refuses keys that it does not declare."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [key for key, field in cls.model_fields.items() if not field.exclude]  # the others are derived
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                raise UnknownKey(str(key), known)
        return given

    def replaced(self, **keys: object) -> Self:
        """Return a copy with these keys replaced, unchecked."""
        return self.model_copy(update=keys)

    def require_one_of(self, *keys: str) -> None:
        if sum(getattr(self, key) is not None for key in keys) != 1:
            raise ValueError(f"give exactly one of {', '.join(keys)}")


class UnknownKey(ValueError):
    """A key that a section does not declare. It carries the known keys, so that the message can suggest one."""

    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(unknown_key("", key, known))
        self.key, self.known = key, known
