"""The keys of one entry of `data.sources`, and all that a config says about that source."""

import logging
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from open_llama.sections import Count, Globs, Name, Section, Step, Weight

logger = logging.getLogger(__name__)

Split = Literal["train", "validation"]
Kind = Literal["files", "path", "tokens"]  # the key that names a split's documents
TextUnit = Literal["line", "paragraph", "file"]
TEMPLATE_SLOT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # a doubled brace stands for one
OPERATORS: dict[str, Callable[[Any, Any], bool]] = {  # those of pyarrow's Parquet filters
    **{"=": operator.eq, "==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"in": lambda value, among: value in among, "not in": lambda value, among: value not in among},
}


@cache  # a config is validated more than once
def _warn_of_backslash(template: str) -> None:
    logger.warning("the template %s has a backslash and an n; for a newline, put it in double quotes", template)


def _checked(templates: list[str]) -> list[str]:
    for template in templates:
        if not any(TEMPLATE_SLOT.findall(template)):
            raise ValueError("names no field; write one in braces, as in {translation.sw}")
        if "\\n" in template:
            _warn_of_backslash(template)
        if re.search("[{}]", TEMPLATE_SLOT.sub("", template)):
            raise ValueError("has a brace that belongs to no field; double it to keep it as text")
    return templates


Templates = Annotated[Globs, AfterValidator(_checked)]


def _conditions(given: Any) -> Any:
    """Refuse `filters` that are not a list of a field, an operator and a value each."""
    if not (
        given and isinstance(given, list) and all(isinstance(each, list | tuple) and len(each) == 3 for each in given)
    ):
        raise ValueError("""expected a list of conditions, as in [[quality, ">=", 0.6], [site, "not in", [a, b]]]""")
    for name, sign, value in given:
        if not (isinstance(sign, str) and sign in OPERATORS):
            raise ValueError(f"{sign} is no operator; there are {', '.join(OPERATORS)}")
        values = value if isinstance(value, list) else [value]
        if isinstance(value, list) != sign.endswith("in") or not values:
            raise ValueError(
                f"{name} {sign} takes {'a list that is not empty' if sign.endswith('in') else 'one value'}"
            )
        kinds = {float if type(each) is int else type(each) for each in values}
        if kinds not in ({float}, {str}, {bool}) or (kinds == {float} and not all(map(math.isfinite, values))):
            raise ValueError(f"{name} must be compared with numbers, with text, or with true or false")
    return given


class Repeat(Section):
    """The `repeat` key of a source."""

    field: Name
    times: Annotated[dict[float, Annotated[Step, Field(le=1000)]], Field(min_length=1)]  # from each value of it on


class Reading(Section):
    """The keys that say how a record becomes a document. A run's plan stores them."""

    text_field: Name = "text"
    template: Templates | None = None
    text_unit: TextUnit = "line"  # what one document is in a plain text file
    column_names: Globs | None = None  # of a table that has no header
    replace: dict[Name, str] | None = None  # in each text, in order
    filters: Annotated[list[tuple[Name, str, Any]], BeforeValidator(_conditions)] | None = None
    repeat: Repeat | None = None
    train_on: Globs | None = None  # roles of a conversation, or fields of the template


class Validation(Section):
    """The `validation` key of a source, or of `data`."""

    split: Name | None = None  # another split of the source's dataset
    files: Globs | None = None
    tokens: Name | None = None  # a token folder
    holdout: Annotated[Weight, Field(lt=1)] | None = None  # the fraction held out; 0 for no validation

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("split", "files", "tokens", "holdout")
        return self


class SourceKeys(Reading):
    """One entry of `data.sources`."""

    files: Globs | None = None
    tokens: Name | None = None
    path: Name | None = None  # this key and the five after it are those of `datasets.load_dataset`
    name: Name | None = None
    split: Name | None = None
    revision: Name | None = None
    data_dir: Name | None = None
    data_files: dict[str, Globs] | Globs | None = None
    format: Name | None = None
    lang: Name | None = None
    weight: Weight | None = None
    size: Annotated[Weight, Field(gt=0)] | None = None  # in tokens; measured when absent
    max_documents: Count | None = None
    validation: Validation | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("path", "files", "tokens")
        for key in ("name", "split", "revision", "data_dir", "data_files"):
            if self.path is None and getattr(self, key) is not None:
                raise ValueError(f"{key} needs a source with path")
        if self.template and self.text_field != "text":
            raise ValueError("give text_field or template, not both")
        fields = [set(TEMPLATE_SLOT.findall(template)) for template in self.template or ()]
        for name in set(self.train_on or ()).difference(*fields) if fields else ():
            raise ValueError(f"train_on: the template has no field {name}")
        if self.train_on and any(each.isdisjoint(self.train_on) for each in fields):
            raise ValueError("train_on: names no field of one of the templates, whose documents would teach nothing")
        for key in ("filters", "repeat", "train_on") if self.tokens else ():
            if getattr(self, key) and (key == "repeat" or not (self.validation and self.validation.files)):
                raise ValueError(f"{key} needs text, so give it to `open-llama prepare`, which makes the token folder")
        return self

    @property
    def reading(self) -> Reading:
        return Reading.model_construct(**{key: getattr(self, key) for key in Reading.model_fields})


# The keys that say where local files lie, and so may change when a run resumes.
LOCATIONS = frozenset({"files", "tokens", "path", "data_files", "data_dir"})


@dataclass(frozen=True)
class SourceConfig:
    """All that a config says about one source."""

    name: str
    keys: SourceKeys
    validation: Validation  # its own, or else the default for all sources
    skip_bad_rows: bool = False
    max_cached_bytes: int | None = None
    sources: int = 1  # in the config

    def names(self, split: Split) -> SourceKeys | Validation:
        """Return the section whose `files` or `tokens` name a split's documents."""
        return self.keys if split == "train" else self.validation

    def kind(self, split: Split) -> Kind | None:
        """Return the kind of a split's files. The validation has none if it is a holdout."""
        names = self.names(split)
        if split == "validation" and self.validation.holdout is not None:
            return None
        return "files" if names.files else "tokens" if names.tokens else "path"

    def reading(self, split: Split) -> Reading:
        """Return the rules for the files of a split. Validation repeats nothing."""
        return self.keys.reading if split == "train" else self.keys.reading.replaced(repeat=None)

    def key(self, split: Split) -> str:
        """Return where a split stands in the config, for messages."""
        return f"data.sources.{self.name}{'' if split == 'train' else '.validation'}"
