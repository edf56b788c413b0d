"""Sources of text: which records are documents, and how much text there is. Training and every tool read by these."""

import itertools
import logging
import os
from abc import abstractmethod
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

from open_llama.credentials import has_credentials
from open_llama.data import earlier_rules, holdout, measuring
from open_llama.data.fields import Fields
from open_llama.data.formats import reading_function
from open_llama.data.holdout import content_hash
from open_llama.data.hub_files import HubPath
from open_llama.data.order import Lane, Piece, hash64, largest_divisor
from open_llama.data.records import Layout, Malformed, Part, ShardReader, Skipped, TextUnit
from open_llama.data.rows import Position, RowReader, RowRequest, StreamRows, packed_rows
from open_llama.data.shards import Shard, at_present_paths, confirmed_stamp, report_new_file
from open_llama.data.source import Kind, SizeRequest, Source, SourceConfig
from open_llama.data.streams import ShuffledRows, Stream, has_row_groups
from open_llama.data.token_cache import CachedRows, Counted, TokenCache
from open_llama.errors import UserError
from open_llama.mixture.policies import Size
from open_llama.sections import Packing
from open_llama.tokenizer.chat import Conversation

logger = logging.getLogger(__name__)

Measured = TypeVar("Measured", measuring.Measurement, earlier_rules.EarlierMeasurement)

_MAX_WARNINGS = 3
# The defaults of `data.max_cached_bytes`. Remote Parquet streams a row group at a time, and needs no whole download.
_CACHED_BYTES = {"local": 256_000_000, "remote": 16_000_000, "remote Parquet": 1_000_000}
_REMEMBERED_HOLDOUT_BYTES = 1_000_000  # a smaller source is searched again in no time
_LANE_DOCUMENTS = 64
_MIXED_LANES = 8


@dataclass(frozen=True)
class TextSource(Source):
    """Shards of text, and the rules that pick documents out of their records."""

    description = "text"

    name: str
    shards: tuple[Shard, ...]
    text_field: str = "text"
    whole_file: bool = False
    skip_bad_rows: bool = False
    holdout: float = 0  # documents whose content hash lies in this fraction of all hashes are held out
    held_out: bool = False  # whether to read the held-out documents instead of the rest
    withheld: frozenset[int] = frozenset()  # hashes of documents that other sources hold out
    paragraphs: bool = False
    templates: tuple[str, ...] = ()
    # A source that format version 1 stored keeps that version's reading: a lone carriage return ends a line, nested
    # fields and conversations are bad records, and a dataset's files are those that `datasets` lists.
    version: int = 1
    # From version 3 on a source is streamed, or else cached. Before that it followed `earlier_rules`.
    stream: Stream | None = None
    counted: Counted | None = None  # set once a cached source has been measured

    @classmethod
    def of(cls, config: SourceConfig, shards: Sequence[Shard]) -> Self:
        """Return these shards as a source that is read by the config's rules."""
        keys = config.keys
        source = cls(config.name, tuple(shards), keys.text_field, keys.text_unit == "file", config.skip_bad_rows)
        templates = tuple(keys.template or ())
        source = replace(source, paragraphs=keys.text_unit == "paragraph", templates=templates, version=config.version)
        return source.cached_if_small(config.max_cached_bytes)

    def cached_if_small(self, most_bytes: int | None) -> Self:
        remote = [shard for shard in self.shards if "://" in shard.url]
        if most_bytes is None:
            unread = [shard for shard in remote if shard.text_bytes is None]
            where = "local" if not unread else "remote Parquet" if all(map(has_row_groups, unread)) else "remote"
            most_bytes = _CACHED_BYTES[where]
        streamed = self.version >= 3 and sum(shard.weight for shard in self.shards) > most_bytes
        return replace(self, stream=Stream(remote=bool(remote)) if streamed else None)

    @property
    def is_cached(self) -> bool:
        return self.version >= 3 and self.stream is None

    @cached_property
    def _fields(self) -> Fields:
        return Fields(self.text_field, self.templates, flat=self.version == 1)

    def reader(self, shard: Shard, start: int = 0, part: Part | None = None) -> ShardReader:
        unit: TextUnit = "file" if self.whole_file else "paragraph" if self.paragraphs else "line"
        layout = Layout(self._fields.names, unit, None if self.version == 1 else "\n")
        return ShardReader(shard, reading_function(shard), layout, start, part)

    def documents(self, reader: ShardReader, skipped: Skipped) -> Iterator[tuple[int, str]]:
        """Yield the record's index and the text of each document that `reader` finds."""
        for index, unit, number, record in reader:
            text = self._fields.text(record)
            if isinstance(text, Malformed):
                self._skip_or_refuse(f"{reader.place(unit, number)}: {text.reason}", skipped)
            elif not text or text.isspace():
                skipped.blank += 1
            elif self._keeps(text):
                if isinstance(text, Conversation):  # its template may still refuse it
                    text.origin, text.may_be_skipped = reader.place(unit, number), self.skip_bad_rows
                yield index, text

    def read(self, shard: Shard, skipped: Skipped) -> Iterator[tuple[int, str]]:
        return self.documents(self.reader(shard), skipped)

    def pieces(self, lane: int, lanes: int, seed: int) -> list[Piece]:
        if self.version < 3:
            return earlier_rules.lane_pieces(self.shards, lane, lanes, seed)
        return (self.stream or Stream(remote=False, stretches=256)).pieces(self.shards, lane, lanes, seed)

    def in_order(self, skipped: Skipped) -> Iterator[str]:
        """Yield every document, in the order of the files."""
        return (text for shard in self.shards for _, text in self.read(shard, skipped))

    def mixed(self, seed: int, wanted_bytes: float, epochs: int | None = None) -> Iterator[str]:
        """Yield the documents in an order whose first `wanted_bytes` come from all over the source."""
        source = replace(self, shards=self.measurement.shards)
        if self.version < 3:
            yield from Lane(source, seed, epochs=epochs).documents()
            return
        # A lane of a small source has an even sample of it. Reading one through a large source would take too long.
        count = (
            _MIXED_LANES if self.stream else max(1, min(1024, int(self.measurement.text_bytes / (wanted_bytes or 1))))
        )
        for epoch in range(epochs) if epochs else itertools.count():
            lanes = (Lane(source, hash64(seed, epoch), index, count, epochs=1).documents() for index in range(count))
            yield from filter(
                None, itertools.chain.from_iterable(itertools.zip_longest(*lanes) if self.stream else lanes)
            )

    def first(self, count: int) -> Self:
        shards: list[Shard] = []
        for shard in self.shards:
            text_bytes = 0
            for index, text in self.read(shard, Skipped()):
                text_bytes += len(text.encode())
                count -= 1
                if count == 0:
                    return replace(self, shards=(*shards, replace(shard, limit=index + 1, text_bytes=text_bytes)))
            if text_bytes:
                shards.append(replace(shard, text_bytes=text_bytes))
        return replace(self, shards=tuple(shards))

    def split_off(self, fraction: float, version: int) -> tuple[Self, Self]:
        return replace(self, holdout=fraction), replace(self, holdout=fraction, held_out=True)

    def withholding(self, hashes: frozenset[int]) -> Self:
        return replace(self, withheld=hashes)

    @cached_property
    def measurement(self) -> measuring.Measurement | earlier_rules.EarlierMeasurement:
        """How much text there is. Finding that out reads the source, or a sample of it."""
        skipped = Skipped()
        if self.version < 3:
            return self._reported(earlier_rules.measure(self, skipped), skipped)
        return self._reported(measuring.measure(self, self.stream, skipped), skipped)

    def _reported(self, found: Measured, skipped: Skipped) -> Measured:
        if not found.documents:
            reason = " outside the holdout" if self.holdout or self.withheld else ""
            raise UserError(f"data.sources.{self.name}: the source has no documents{reason}; {skipped}")
        if skipped.total and not skipped.quiet:
            logger.warning("%s: %s%s", self.name, skipped, "" if found.counted else " in the part that was sampled")
        return found

    def measured(self, request: SizeRequest) -> tuple[Self, Size, int]:
        encoder, packing, length = request[:3]
        if self.version < 3:
            earlier = self.measurement
            request.check(self.name, earlier.sample)
            size = earlier.size(encoder, packing, length)
            lanes = earlier_rules.source_lanes(request.lanes, size.epoch_rows, earlier.documents, size.tokens)
            return replace(self, shards=earlier.shards), size, lanes
        skipped = Skipped(quiet="measurement" in vars(self))  # training a tokenizer has reported them
        if self.stream:
            stream, lanes = self.stream.dealt(self, request.lanes)
            source = replace(self, stream=replace(stream, stretches=1) if self.whole_file else stream)
            starts = [Lane(source, request.seed, index, lanes) for index in range(lanes)]
            found = self._reported(measuring.measure(source, stream, skipped, request.tokenized_bytes, starts), skipped)
            request.check(self.name, found.sample)
            if not stream.remote:  # a few huge documents fill few lanes
                lanes = largest_divisor(lanes, int(found.documents / _LANE_DOCUMENTS))
            return source, found.size(encoder, packing, length), lanes
        found = self._reported(measuring.measure(self, None, skipped, request.tokenized_bytes), skipped)
        request.check(self.name, found.sample)
        counted = Counted(found.tallies[0].digest.value, encoder.cache_key, round(found.text_bytes), skipped.total)
        source = replace(self, shards=found.shards, counted=counted)
        if found.text_bytes > request.tokenized_bytes:  # the first process that needs its rows will tokenize it
            return source, found.size(encoder, packing, length), 1
        return source, TokenCache(source, counted, encoder, self.skip_bad_rows).size(packing, length), 1

    def rows(self, request: RowRequest) -> RowReader:
        withheld = request.withheld | self.withheld if self.withheld else request.withheld  # without a copy for each
        source = self.withholding(withheld)
        if self.counted:
            return CachedRows(TokenCache(source, self.counted, request.encoder, self.skip_bad_rows), request)
        return StreamRows(source, request, ShuffledRows if self.stream else packed_rows)

    def position_after(self, rows: int, length: int, packing: Packing) -> Position | None:
        return Position(tokens=rows * length, row=rows) if self.counted and packing != "pad" else None

    @property
    def scores_each_text_once(self) -> bool:
        return self.held_out and self.version >= 3

    def scored_documents(self, count: int | None, skipped: Skipped) -> Iterator[str]:
        """Yield the validation documents: those of its own files in order, and those of a holdout from all over."""
        if not self.scores_each_text_once:
            return self.in_order(skipped)

        def choose() -> list[str]:
            if self.stream:
                return holdout.from_several_places(self, count, self.stream.remote)
            return holdout.lowest_hashes(self.in_order(Skipped(quiet=True)), count)

        lasting = all("://" not in each.url or ((at := HubPath.of(each.url)) and at.pinned) for each in self.shards)
        if not lasting or sum(shard.weight for shard in self.shards) < _REMEMBERED_HOLDOUT_BYTES:
            return iter(choose())
        files = [(each.url, each.format, each.options, each.limit, confirmed_stamp(each)) for each in self.shards]
        return iter(holdout.remembered([files, repr(replace(self, shards=())), count], choose))

    def validation_documents(self, count: int | None) -> Generator[str, None, None]:
        skipped, empty = Skipped(), True
        try:
            for text in self.scored_documents(count, skipped):
                empty = False
                yield text
            if empty and not self.held_out:
                raise UserError(f"data.sources.{self.name}.validation: the source has no documents there; {skipped}")
            if empty:
                logger.warning("%s: a holdout of %g selects none of its documents", self.name, self.holdout)
        finally:  # also when the reader has had enough
            if skipped.total and not (empty or self.held_out):
                logger.warning("validation of %s: %s", self.name, skipped)

    @property
    def identity(self) -> Hashable:
        return tuple(shard.url for shard in self.shards), self.text_field, self.templates, self.holdout

    def relocated(self, config: SourceConfig, split: str, pinned: bool, renamed: bool | None) -> Self:
        """Return the source at its present paths, and with the config's present `skip_bad_rows`.

        A run that stopped at a bad record can so turn skipping on, since the rows before it stay the same.
        """
        key, source = config.key(split), replace(self, skip_bad_rows=config.skip_bad_rows)
        if pinned and not has_credentials([shard.url for shard in self.shards]):
            here = [shard for shard in self.shards if "://" in shard.url or os.path.isfile(shard.url)]
            sized = [shard if "://" in shard.url else replace(shard, size=os.path.getsize(shard.url)) for shard in here]
            return replace(source, shards=at_present_paths(self.shards, sized, key)[0])
        shards, others = at_present_paths(self.shards, replace(config, version=self.version).find(split).shards, key)
        if renamed is not None and not (split == "train" and config.keys.max_documents):
            for shard in others:  # one without documents is not new, since a plan leaves those out
                if next(replace(self, skip_bad_rows=True).read(shard, Skipped(quiet=True)), None):
                    report_new_file(shard.url, key, refuse=renamed)
                    break
        return replace(source, shards=shards)

    def _keeps(self, text: str) -> bool:
        if not (self.holdout or self.withheld):
            return True
        value = content_hash(text)
        return (value < self.holdout * 2**64 or value in self.withheld) == self.held_out

    def _skip_or_refuse(self, problem: str, skipped: Skipped) -> None:
        if not self.skip_bad_rows:
            raise UserError(
                f"{problem}. To skip and count such rows, set skip_bad_rows (in a run: data.skip_bad_rows=true)"
            )
        skipped.bad += 1
        if skipped.bad <= _MAX_WARNINGS and not skipped.quiet:
            logger.warning("skipping %s", problem)


class TextKind(Kind):
    """A kind of source that consists of text files. A subclass only has to say which files."""

    source_type = TextSource

    @abstractmethod
    def shards(self, config: SourceConfig, split: str) -> list[Shard]:
        """Return the split's files, always in the same order."""

    def find(self, config: SourceConfig, split: str) -> TextSource:
        shards, field = self.shards(config, split), config.keys.text_field
        if split == "train" and field != "text" and {shard.format for shard in shards} == {"text"}:
            key = f"{config.key(split)}.text_field"
            logger.warning("%s is ignored, because the files are read as plain text; if they are not, set format", key)
        return TextSource.of(config, shards)


def text_sources(sources: Mapping[str, Source | None]) -> dict[str, TextSource]:
    """Return those of the sources that hold text, for work that token ids cannot serve."""
    return {name: source for name, source in sources.items() if isinstance(source, TextSource)}


def as_text(source: Source) -> TextSource:
    """Return the source for work that needs text, or refuse it."""
    if not isinstance(source, TextSource):
        raise UserError(f"data.sources.{source.name}: is {source.description}, and this needs text")
    return source
