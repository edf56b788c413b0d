"""The data plan: everything that decides the order of the rows. The first launch makes it, and a resume reads it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from open_llama.config.schema import Config
from open_llama.credentials import masked
from open_llama.data.cursor import Cursor
from open_llama.data.packing import Position
from open_llama.data.sources import Source
from open_llama.data.text_source import TextSource
from open_llama.fingerprint import Fingerprint
from open_llama.mixture.plan import MixturePlan, PlannedStage, Shape, stage_lengths
from open_llama.mixture.policies import Size
from open_llama.sections import HashSet, Packing, type_adapter
from open_llama.storage import write_versioned
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.run_tokenizer import DocumentStart

PLAN_FILE = "data_plan.json"
PLAN_VERSION = 4
# These fields of a source can change without changing a row.
_URLS = {"shards": {"__all__": {"url"}}}
_NOT_CONTENT: Any = _URLS | {"skip_bad_rows": True, "counted": {"tokenizer"}}
_NOT_CONTENT["folder"] = _URLS | {"path": True, "tokenizer": True}


def checksum(value: object) -> str:
    """Return a short checksum of a JSON value."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class PlannedSource:
    language: str
    training: Source
    validation: Source | None
    size: Size
    lanes: int
    began_under: int | None = None  # for checkpoints/migrate.py
    copies: int = 0  # of validation documents that it leaves out, if it is read whole
    emptied: tuple[int, ...] = ()  # in its store, the copies of those that the run gained after this source
    guarded: bool = False  # whether the copies of its own validation documents are left out of all sources
    scored_apart: bool = False  # it joined a language that had scores already, whose documents must stay the same

    @property
    def name(self) -> str:
        return self.training.name

    @property
    def checksum(self) -> str:
        """A value that changes with the rows which the source gives, and not with where its files lie."""
        adapter = type_adapter(type(self.training))
        fields = adapter.dump_python(self.training, mode="json", exclude_defaults=True, exclude=_NOT_CONTENT)
        return checksum([self.language, self.lanes, {"withheld": []} | fields])

    def skipped_records(self, positions: Sequence[Position]) -> int:
        """Return the blank and bad records that its lanes have passed: all in each epoch begun, if it is read whole."""
        if isinstance(text := self.training, TextSource) and text.is_read_whole:
            skipped = text.counted.skipped if text.counted else text.stream.skipped if text.stream else 0
            return skipped * math.ceil(sum(position.tokens for position in positions) / self.size.epoch_tokens)
        return sum(position.block.skipped for position in positions)


@dataclass(frozen=True)
class Phase:
    """One part of a model's history: a run, a branch, or what a tool did."""

    name: str  # of the folder that it wrote
    how: str  # a verb, such as "pretrained", "branched" or "merged"
    parents: tuple[str, ...] = ()
    steps: tuple[int, int] | None = None  # the first and the last, counted as its checkpoints are
    seq_length: int | None = None
    tokens: dict[str, dict[str, int]] = field(default_factory=dict)  # by language and source
    identity: str | None = None  # the run's id, since folders of several runs may have one name
    config_overrides: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class DataPlan:
    seed: int
    seq_length: int
    packing: Packing
    global_batch_size: int
    lanes: int  # the most that a stream may have
    languages: tuple[str, ...]
    language_tokens: bool
    sources: tuple[PlannedSource, ...]
    stages: tuple[PlannedStage, ...]  # each has shares only for the sources that the run had when it began
    withheld: HashSet  # hashes of the validation documents that the run began with, for sources of text
    withheld_later: HashSet = frozenset()  # of those that it has gained. A store has `emptied` instead.
    withheld_ids: HashSet = frozenset()  # for streams, hashes of those that come from token folders
    fixed_fractions: dict[float, int] = field(default_factory=dict)  # the step of each stage that starts at a fraction
    start: DocumentStart | None = None  # of the first language, for the model card
    document_tokens: DocumentTokens | None = None  # a plan that lacks them has the tokenizer's own BOS and EOS
    tasks: dict[str, str] = field(default_factory=dict)  # of each that the run has had: its items and start token
    chosen_settings: tuple[str, ...] = ()  # of the optimizer: a launch gave them, so they do not follow the length
    base: Fingerprint | None = None  # of the model that the run began with
    balances_experts: bool = True  # even if the model's config does not ask for that loss
    regularises_repeats: bool = True  # if the config is silent
    earlier: tuple[Phase, ...] = ()  # what the model went through before this run, for its card

    @property
    def streams(self) -> list[PlannedSource]:
        """The sources that are tokenized as they are read."""
        return [each for each in self.sources if each.training.is_streamed]

    @property
    def scored_apart(self) -> tuple[str, ...]:
        return tuple(source.name for source in self.sources if source.scored_apart)

    def training_of(self, source: PlannedSource) -> Source:
        """Return the source's training documents, without the copies that are known by their text."""
        if not isinstance(text := source.training, TextSource):
            return text
        more = text.withheld | self.withheld_later if text.is_streamed else text.withheld
        return text.withholding(self.withheld | more if more else self.withheld)  # not a copy of the set for each

    def after_fault(self, message: str) -> "DataPlan":
        """Return the plan with a note on the shard that an error names, by which it may be mended."""

        def noted(source: PlannedSource) -> PlannedSource:
            if not isinstance(source.training, TextSource):
                return source
            training, validation = source.training.after_fault(message), source.validation
            if isinstance(validation, TextSource) and validation.held_out:
                validation = replace(validation, shards=training.shards)
            return replace(source, training=training, validation=validation)

        return replace(self, sources=tuple(noted(each) if each.training.is_streamed else each for each in self.sources))

    def packing_of(self, source: PlannedSource) -> Packing:
        return source.training.packing or self.packing

    @property
    def packs_documents(self) -> bool:
        """Whether a row may hold several documents."""
        return any(self.packing_of(source) != "pad" for source in self.sources)

    @cached_property
    def language_codes(self) -> list[int]:
        """The `lang_code` of each source."""
        codes = {language: code for code, language in enumerate(self.languages)}
        return [codes[source.language] for source in self.sources]

    @cached_property
    def epoch_tokens(self) -> dict[str, float]:
        """The tokens in one epoch of each language that has a source."""
        tokens: dict[str, float] = {}
        for source in self.sources:
            tokens[source.language] = tokens.get(source.language, 0) + source.size.epoch_tokens
        return tokens

    def tokens_seen(self, cursor: Cursor) -> dict[str, int]:
        """Return the tokens that each source has given by then."""
        tokens = dict.fromkeys((source.name for source in self.sources), 0)
        for (name, _), position in cursor.positions.items():
            tokens[name] += position.tokens
        return tokens

    @cached_property
    def language_of_sources(self) -> dict[str, str]:
        return {source.name: source.language for source in self.sources}

    def sources_before(self, step: int) -> list[str]:
        """Return the names of the sources that the run had in the last step before `step`."""
        return list([stage for stage in self.stages if stage.start_step < max(1, step)][-1].shares)

    @property
    def full_stages(self) -> list[PlannedStage]:
        """The stages with a share for every source, in the order of the sources."""
        return [
            replace(stage, shares={source.name: stage.shares.get(source.name, 0) for source in self.sources})
            for stage in self.stages
        ]

    @property
    def shape(self) -> Shape:
        return Shape(self.global_batch_size, self.seq_length)

    def places_before(self, step: int) -> int:
        """Return the room for tokens in so many steps, padding included."""
        lengths = stage_lengths([stage.start_step for stage in self.stages], step)
        return sum(
            steps * math.prod(each.shape or self.shape) for each, steps in zip(self.stages, lengths, strict=True)
        )

    def reshaped(self, shape: Shape) -> "DataPlan":
        """Return the plan for steps of another shape, in which the stages so far keep their own. Sizes stay as is."""

        def kept(stage: PlannedStage) -> PlannedStage:
            own = stage.shape or self.shape
            scale = own.rows / shape.rows if self.packing == "pad" else math.prod(own) / math.prod(shape)
            return replace(stage, shape=None if own == shape else own, scale=scale)

        return replace(
            self, global_batch_size=shape.rows, seq_length=shape.length, stages=tuple(map(kept, self.stages))
        )

    def mixture_plan(self, steps: int | None, config: Config | None = None) -> MixturePlan:
        """Return the plan of a run of so many steps. Only with its config is it known what is regularised."""
        sizes = {source.name: source.size for source in self.sources}
        factors = config.regularisation(self.regularises_repeats) if config else {}
        return MixturePlan(sizes, self.language_of_sources, self.full_stages, self.global_batch_size, steps, factors)

    def to_json(self) -> dict[str, Any]:
        """Return the plan as it is stored. A dataset's card may list signed URLs, so credentials are masked."""
        return masked(type_adapter(DataPlan).dump_python(self, mode="json"))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "DataPlan":
        return type_adapter(cls).validate_python(saved)

    def save(self, folder: Path) -> None:
        write_versioned(folder / PLAN_FILE, PLAN_VERSION, self.to_json())
