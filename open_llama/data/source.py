"""What a source is, and how a config names one.

A `Kind` is a way of naming documents in a config, such as `files`. It finds a `Source`, which answers for its own size,
identity and rows. To add a kind, put a module with a subclass of `Kind` in this package: it is found by itself.
"""

import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from open_llama.data.fields import Templates
from open_llama.data.formats import format_named
from open_llama.data.records import TextUnit
from open_llama.data.rows import Position, RowReader, RowRequest
from open_llama.data.shards import with_checksums
from open_llama.mixture.policies import Size
from open_llama.sections import Count, Globs, Name, Packing, Section, Weight
from open_llama.tokenizer.encoding import Encoder, Ids
from open_llama.tokenizer.run_tokenizer import NamedTokenizer

logger = logging.getLogger(__name__)

# Of the rules by which sources are read, ordered and held out. A run keeps the version that it began with.
DATA_VERSION = 3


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


class CommonKeys(Section):
    """The keys that a source of any kind takes."""

    lang: Name | None = None
    weight: Weight | None = None
    size: Annotated[Weight, Field(gt=0)] | None = None  # in tokens; measured when absent
    text_field: Name = "text"
    template: Templates | None = None
    text_unit: TextUnit = "line"  # what one document is in a plain text file
    format: Name | None = None
    max_documents: Count | None = None
    validation: Validation | None = None

    @field_validator("format")
    @classmethod
    def _check_format(cls, name: str | None) -> str | None:
        return name and format_named(name) and name

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.template and self.text_field != "text":
            raise ValueError("give text_field or template, not both")
        return self


class TokenDocument(NamedTuple):
    """A document that is tokenized already."""

    ids: Ids  # of its text alone, without BOS or EOS
    text_bytes: int | None  # None if whatever tokenized it did not record that


class SizeRequest(NamedTuple):
    """All that a source is told when it is measured."""

    encoder: Encoder
    packing: Packing
    length: int
    lanes: int  # of the run
    seed: int
    tokenized_bytes: float  # how much of its text it may tokenize for that
    check: Callable[[str, Sequence[str]], None]  # to be called with its name and a sample of its text


class Source(ABC):
    """Documents that have been found. A subclass is a frozen dataclass, whose fields are stored in the run's plan."""

    description: ClassVar[str]  # for messages
    always_packed: ClassVar[bool] = False  # whether its rows hold several documents under any `data.packing`
    name: str
    shards: tuple[Any, ...]  # of `StoredFile`s

    @abstractmethod
    def first(self, count: int) -> Self:
        """Return the source cut to its first `count` documents."""

    @abstractmethod
    def split_off(self, fraction: float, version: int) -> tuple[Self, Self]:
        """Return the documents that are left for training and those that a holdout of this fraction takes."""

    @abstractmethod
    def measured(self, request: SizeRequest) -> tuple[Self, Size, int]:
        """Return the source with whatever measuring found out about it, its size, and its number of lanes."""

    @abstractmethod
    def rows(self, request: RowRequest) -> RowReader:
        """Return the reader of this source's training rows."""

    @abstractmethod
    def validation_documents(self, count: int | None) -> Generator[str | TokenDocument, None, None]:
        """Yield the documents to be scored, of which the caller takes the first `count` at most."""

    @property
    def scores_each_text_once(self) -> bool:
        """Whether a document of this source is left out of validation if another source has given the same."""
        return False

    def cached_if_small(self, most_bytes: int | None) -> Self:
        """Return the source as it is read with this `data.max_cached_bytes`."""
        return self

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """A value that is equal for two sources with the same documents."""

    @abstractmethod
    def relocated(self, config: "SourceConfig", split: str, pinned: bool, renamed: bool | None) -> Self:
        """Return this stored source with its files where the config has them now, or refuse files that have changed.

        Args:
            pinned: whether to keep the stored URLs, and not to look the files up again.
            renamed: whether the config names other files than it did. A file that is new is then refused, and
                otherwise only warned of. With None, new files do not matter.
        """

    def checked_against(self, tokenizer: NamedTokenizer) -> Self:
        """Return the source ready to be read in a run with this tokenizer, or refuse one that does not fit it."""
        return self

    def withholding(self, hashes: frozenset[int]) -> Self:
        """Return the source without the documents that have these content hashes, if it can tell them."""
        return self

    def position_after(self, rows: int, length: int, packing: Packing) -> Position | None:
        """Return the position of its only lane after so many rows, or None if that takes reading them."""
        return None

    def with_checksums(self) -> Self:
        """Return the source with a checksum for each local file, by which it is known from then on."""
        return replace(self, shards=with_checksums(self.shards))  # type: ignore[type-var]


class Kind(ABC):
    """A way of naming documents in a config. Its methods take a `split`, which is "train" or "validation"."""

    key: str  # a source that sets this key is of this kind
    Keys: type[Section]  # declares that key, and any others that only this kind takes. All default to None.
    locations: tuple[str, ...]  # the keys that say where local files lie, and so may change when a run resumes
    source_type: type[Source]
    validation_key: str | None = None  # the key of `Validation` that names documents of this kind

    @abstractmethod
    def find(self, config: "SourceConfig", split: str) -> Source:
        """Return all the documents that the config names, before `max_documents` and any holdout."""

    def is_remote(self, config: "SourceConfig", split: str) -> bool:
        """Return whether the files have to be downloaded. It is told from the config, as there may be no network."""
        return False


@cache
def source_kinds() -> tuple[Kind, ...]:
    """Return one instance of each kind that a module of this package defines."""
    modules = [importlib.import_module(f"{__package__}.{each}") for each in ("dataset", "files", "token_folder")]
    classes = {each: None for module in modules for each in vars(module).values() if isinstance(each, type)}
    return tuple(each() for each in classes if issubclass(each, Kind) and hasattr(each, "key"))


def kind_of(keys: Section) -> Kind:
    return next(kind for kind in source_kinds() if getattr(keys, kind.key) is not None)


@dataclass(frozen=True)
class SourceConfig:
    """All that a config says about one source."""

    name: str
    keys: Any  # `CommonKeys`, with the `Keys` of every kind
    validation: Validation  # its own, or else the default for all sources
    skip_bad_rows: bool
    version: int = DATA_VERSION
    max_cached_bytes: int | None = None

    def kind(self, split: str) -> Kind | None:
        """Return the kind of a split's files. The validation has none if it is a holdout."""
        if split == "train":
            return kind_of(self.keys)
        named = (
            kind for kind in source_kinds() if kind.validation_key and getattr(self.validation, kind.validation_key)
        )
        return next(named, None)

    def key(self, split: str) -> str:
        """Return where a split stands in the config, for messages."""
        return f"data.sources.{self.name}{'' if split == 'train' else '.validation'}"

    @property
    def remote_splits(self) -> list[str]:
        splits = ("train", "validation")
        return [split for split in splits if (kind := self.kind(split)) and kind.is_remote(self, split)]

    def find(self, split: str) -> Source:
        """Return all the documents of a split that has files of its own."""
        kind = self.kind(split)
        assert kind, "a holdout has no files of its own"
        return kind.find(self, split)

    def training_source(self) -> Source:
        return self._divided()[0]

    def validation_source(self) -> Source | None:
        """Return the validation documents, if there are any. Only a holdout needs the training files for that."""
        if self.validation.holdout:
            return self._divided()[1]
        return self.find("validation") if self.kind("validation") else None

    def both_sources(self) -> tuple[Source, Source | None]:
        """Return the training and the validation documents, finding each file only once."""
        training, held_out = self._divided()
        validation = held_out or self.validation_source()
        if validation and not held_out:
            for url in sorted({each.url for each in training.shards} & {each.url for each in validation.shards})[:1]:
                logger.warning("%s: %s is among the training files too", self.key("validation"), url)
        return training, validation

    def _divided(self) -> tuple[Source, Source | None]:
        source = self.find("train")
        if self.keys.max_documents:
            source = source.first(self.keys.max_documents).cached_if_small(self.max_cached_bytes)
        return source.split_off(self.validation.holdout, self.version) if self.validation.holdout else (source, None)
