"""A source of text: which of its records are documents, and how they are read. Training and every tool read by this."""

import logging
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, Self

from open_llama.config.source_keys import Reading, SourceConfig, Split
from open_llama.console import listed
from open_llama.credentials import has_credentials
from open_llama.data.documents import DocumentMaker
from open_llama.data.fields import Fields
from open_llama.data.formats import reading_function
from open_llama.data.holdout import ONLY_COPIES, Filter, held_out_texts
from open_llama.data.listing import cached_copies, listed_shards
from open_llama.data.mending import as_mended, with_sound_part
from open_llama.data.records import Layout, Malformed, Part, ShardReader, Skipped
from open_llama.data.selection import Selection
from open_llama.data.shards import Shard, as_they_are, at_present_paths, report_new_file, with_checksums
from open_llama.data.shuffling import hash64
from open_llama.data.sizes import Measured, Measurement, SizeRequest, measure, spread_places, stored_size
from open_llama.data.store import Store, StoreLane
from open_llama.data.streams import LANE_DOCUMENTS, Stream, TextLane, TokenizedLane, has_row_groups
from open_llama.data.text_copy import CopyLane, TextCopy
from open_llama.data.token_cache import CachedStore, Counted
from open_llama.errors import UserError
from open_llama.mixture.schedule import largest_divisor
from open_llama.sections import HashSet
from open_llama.tokenizer.chat import Conversation
from open_llama.tokenizer.run_tokenizer import RunTokenizer

logger = logging.getLogger(__name__)

_MAX_WARNINGS = 3
_ESCAPED_SHARE = 0.2
_TRIED_PLACES = 32
# The defaults of `data.max_cached_bytes`. Remote Parquet streams a row group at a time, and needs no whole download.
_CACHED_BYTES = {"local": 256_000_000, "remote": 16_000_000, "remote Parquet": 1_000_000}


@dataclass(frozen=True)
class TextSource:
    """Shards of text, and the rules that pick documents out of their records. A run's plan stores its fields."""

    description: ClassVar[str] = "text"
    packing: ClassVar[None] = None

    name: str
    shards: tuple[Shard, ...]
    reading: Reading = field(default_factory=Reading)
    skip_bad_rows: bool = False
    holdout: float = 0  # documents whose content hash lies in this fraction of all hashes are held out
    held_out: bool = False  # whether to read the held-out documents instead of the rest
    withheld: HashSet = frozenset()  # hashes of scored documents, whose copies are not trained
    stream: Stream | None = None  # None if the source is cached
    counted: Counted | None = None  # set once a cached source has been measured
    newline: str | None = "\n"  # what ends a line of plain text, as `open` takes it
    spread: bool = True  # whether the held-out documents that are scored come from all over, or are the first
    whole_chats: bool = True  # whether a conversation has its tools, and may be stored as a string of JSON

    @classmethod
    def find(cls, config: SourceConfig, split: Split) -> Self:
        shards, field = listed_shards(config, split), config.keys.text_field
        if split == "train" and field != "text" and {shard.format for shard in shards} == {"text"}:
            key = f"{config.key(split)}.text_field"
            logger.warning("%s is ignored, because the files are read as plain text; if they are not, set format", key)
        (source := cls.of(config, shards, split)).check_selection()
        return source

    @classmethod
    def of(cls, config: SourceConfig, shards: Sequence[Shard], split: Split = "train") -> Self:
        """Return these shards as a source that is read by the config's rules."""
        source = cls(config.name, tuple(shards), config.reading(split), config.skip_bad_rows)
        return source.cached_if_small(config.max_cached_bytes, config.sources)

    def cached_if_small(self, most_bytes: int | None, sources: int = 1) -> Self:
        """Return the source as it is read with this `data.max_cached_bytes`, in a run that has so many sources."""
        remote = [shard for shard in self.shards if "://" in shard.url]
        if most_bytes is None:
            unread = [shard for shard in remote if shard.text_bytes is None]
            where = "local" if not unread else "remote Parquet" if all(map(has_row_groups, unread)) else "remote"
            most_bytes = _CACHED_BYTES[where]
        streamed = sum(shard.weight for shard in self.shards) > most_bytes
        return replace(self, stream=Stream.of(self, sources) if streamed else None)

    @property
    def is_streamed(self) -> bool:
        return self.stream is not None

    @property
    def is_read_whole(self) -> bool:
        """Whether all its records have been read before the first step, so that rows no longer come from its files."""
        return self.stream is None or self.stream.copied

    @cached_property
    def copy(self) -> TextCopy:
        return TextCopy(self)

    @cached_property
    def filter(self) -> Filter:
        return Filter(self.holdout, self.held_out, self.withheld)

    @property
    def identity(self) -> Hashable:
        """A value that is equal for two sources with the same documents."""
        return tuple(shard.url for shard in self.shards), self.reading.model_dump_json(), self.holdout

    @cached_property
    def _fields(self) -> Fields:
        return Fields(self.reading, self.whole_chats)

    @cached_property
    def selection(self) -> Selection:
        return Selection(self.reading)

    def reader(self, shard: Shard, start: int = 0, part: Part | None = None) -> ShardReader:
        names = self._fields.names + self._fields.extras + self.selection.names
        layout = Layout(names, self.reading.text_unit, self.newline, self.reading.column_names)
        return ShardReader(shard, reading_function(shard), layout, start, part)

    def documents(self, reader: ShardReader, skipped: Skipped) -> Iterator[tuple[int, str, int]]:
        """Yield the record's index, the text and the copies in an epoch of each document that `reader` finds."""
        selects = self.selection.times if self.selection.names else None
        for index, unit, number, record in reader:
            text, times = self._fields.text(record), 1
            if selects and not isinstance(record, Malformed):
                if not (chosen := selects(record)):
                    skipped.filtered += 1
                    continue
                if isinstance(chosen, int):
                    times = chosen
                elif text and not isinstance(text, Malformed) and not text.isspace():
                    text = chosen
            if isinstance(text, Malformed):
                self._skip_or_refuse(f"{reader.place(unit, number, not self.skip_bad_rows)}: {text.reason}", skipped)
            elif not text or text.isspace():
                skipped.blank += 1
            elif self.filter.keeps(text, skipped):
                if isinstance(text, Conversation):  # its template may still refuse it
                    text.origin, text.may_be_skipped = reader.place(unit, number), self.skip_bad_rows
                yield index, text, times

    def read(self, shard: Shard, skipped: Skipped) -> Iterator[tuple[int, str, int]]:
        return self.documents(self.reader(shard), skipped)

    def counted_texts(self, skipped: Skipped) -> Iterator[tuple[str, int]]:
        """Yield every document with its copies in an epoch, in the order of the files."""
        return (found[1:] for shard in self.shards for found in self.read(shard, skipped))

    def in_order(self, skipped: Skipped) -> Iterator[str]:
        """Yield every document once, in the order of the files."""
        return (text for text, _ in self.counted_texts(skipped))

    def check_selection(self) -> None:
        """Refuse filters that keep nothing of a sample, since the search for a document could take days."""
        if self.selection.names and not self.is_read_whole:
            whole, skipped = replace(self, holdout=0), Skipped(quiet=True)
            if not any(
                any(whole.documents(each.reader(whole), skipped)) for each in spread_places(self, _TRIED_PLACES)
            ):
                raise UserError(
                    f"data.sources.{self.name}: its filters keep nothing of a sample from all over it; {skipped}"
                )

    def first(self, count: int) -> Self:
        """Return the source cut to its first `count` documents."""
        shards: list[Shard] = []
        for shard in self.shards:
            text_bytes = 0
            for index, text, times in self.read(shard, Skipped()):
                text_bytes += len(text.encode()) * times
                count -= 1
                if count == 0:
                    return replace(self, shards=(*shards, replace(shard, limit=index + 1, text_bytes=text_bytes)))
            if text_bytes:
                shards.append(replace(shard, text_bytes=text_bytes))
        return replace(self, shards=tuple(shards or self.shards[:1]))  # with none, measuring it finds out why

    def withholding(self, hashes: frozenset[int]) -> Self:
        """Return the source without the documents that have these content hashes."""
        return replace(self, withheld=hashes)

    def with_checksums(self) -> Self:
        """Return the source with a checksum for each local file, by which it is known from then on."""
        return replace(self, shards=with_checksums(self.shards))

    @cached_property
    def measurement(self) -> Measurement:
        """How much text there is. Finding that out reads the source, or a sample of it."""
        return self._measurement(Skipped())

    def _measurement(self, skipped: Skipped, sampled_bytes: float = 0, lanes: Sequence[TextLane] = ()) -> Measurement:
        found = measure(self, skipped, sampled_bytes, lanes)
        if not found.documents:
            reason = ONLY_COPIES if skipped.copies else " outside the holdout" if self.holdout else ""
            reason += " that its filters keep" * bool(skipped.filtered)
            raise UserError(f"data.sources.{self.name}: the source has no documents{reason}; {skipped}")
        if skipped.total and not skipped.quiet:
            logger.warning("%s: %s%s", self.name, skipped, "" if found.counted else " in the part that was sampled")
        return found

    def measured(self, request: SizeRequest) -> Measured[Self]:
        source, stream, lanes, encoder = self, self.stream, 1, request.tokenizer.encode
        skipped = Skipped(quiet="measurement" in vars(self))  # training a tokenizer has reported them
        if stream and stream.remote and not stream.copied:  # it is sampled where its lanes begin
            source, lanes = self._dealt(*stream.for_demand(self, request.demand, math.inf))
        starts = [TextLane(source, request.seed, index, lanes) for index in range(lanes)]
        found = source._measurement(skipped, request.tokenized_bytes, starts)
        request.check(self.name, found.sample)
        self._warn_of_escapes(found.sample)
        self.check_roles(found.sample)
        copies = skipped.copies if found.counted else 0
        if not stream:
            counted = Counted(found.tallies[0].digest.value, encoder.cache_key, round(found.text_bytes), skipped.total)
            source = replace(self, shards=found.shards, counted=counted)
            if found.text_bytes <= request.tokenized_bytes:  # or else it is tokenized when its first row is needed
                size = stored_size(source.store(request.tokenizer), request.packing, request.length)
                return Measured(source, replace(size, shards=len(found.shards)), copies=copies)
        size, spread, weights = found.size(encoder, request.packing, request.length)
        if stream and stream.copied:
            stream = replace(stream, digest=self.copy.summary.digest, skipped=skipped.total)
        elif stream and stream.readers > 1:
            stream = replace(stream, weights=weights)
        if stream and (stream.copied or not stream.remote):
            most = stream.even_lanes(self, size.epoch_rows, found.equal_documents, spread)
            source, lanes = self._dealt(*stream.for_demand(self, request.demand, most))
            lanes = largest_divisor(lanes, int(found.documents / LANE_DOCUMENTS))  # a few huge documents fill few
        return Measured(source, size, lanes, copies)

    def _dealt(self, stream: Stream, lanes: int) -> tuple[Self, int]:
        return replace(self, stream=replace(stream, stretches=1) if self.reading.text_unit == "file" else stream), lanes

    def store(self, tokenizer: RunTokenizer) -> Store:
        """Return the tokens of a measured source that is cached."""
        assert self.counted
        return CachedStore(self, self.counted, tokenizer)

    def lane(self, index: int, count: int, seed: int, tokenizer: RunTokenizer) -> StoreLane | TokenizedLane:
        """Return one of the lanes that the measured source is trained from."""
        if self.counted:
            return StoreLane(partial(self.store, tokenizer), hash64(seed, self.name))
        return TokenizedLane(self.text_lane(seed, index, count), DocumentMaker.of(tokenizer, self.reading))

    def text_lane(self, seed: int, index: int, count: int, epochs: int | None = None) -> TextLane | CopyLane:
        """Return part `index` of `count` of the documents, which are shuffled and dealt anew in each epoch."""
        return (CopyLane if self.stream and self.stream.copied else TextLane)(self, seed, index, count, epochs)

    def changed(self) -> UserError:
        return UserError(
            f"data.sources.{self.name}: its text has changed since the run began. Put the original back "
            "and run the same command again, or start anew in another output_dir"
        )

    @property
    def scores_each_text_once(self) -> bool:
        """Whether a document of this source is left out of validation if the same has been given already."""
        return self.held_out and self.spread

    def scored_documents(self, count: int | None) -> Iterator[str]:
        """Yield the documents to be scored, of which the caller takes the first `count` at most."""
        skipped, empty = Skipped(quiet=self.held_out), True
        try:
            for text in held_out_texts(self, count) if self.scores_each_text_once else self.in_order(skipped):
                empty = False
                yield text
            if empty and not self.held_out:
                raise UserError(f"data.sources.{self.name}.validation: the source has no documents there; {skipped}")
        finally:  # also when the reader has had enough
            if skipped.total and not (empty or self.held_out):
                logger.warning("validation of %s: %s", self.name, skipped)

    def relocated(self, config: SourceConfig, split: Split, pinned: bool, renamed: bool | None) -> Self:
        """Return this stored source with its files where the config has them now, or refuse files that have changed.

        It takes the present `skip_bad_rows`, so that a run which stopped at a bad record can turn skipping on.

        Args:
            pinned: whether to keep the stored URLs, and not to look the files up again.
            renamed: whether the config names other files than it did. A file that is new is then refused, and
                otherwise only warned of. With None, new files do not matter.
        """
        key, source = config.key(split), replace(self, skip_bad_rows=config.skip_bad_rows)
        pinned = pinned and not has_credentials([shard.url for shard in self.shards])
        now = as_they_are(self.shards) if pinned else listed_shards(config, split)
        saved = self.shards if self.is_read_whole else as_mended(self, now)
        shards, others = at_present_paths(saved, now if pinned else now + cached_copies(now, self.shards), key)
        if renamed is not None and not (split == "train" and config.keys.max_documents):
            for shard in others:  # one without documents is not new, since a plan leaves those out
                if next(replace(self, skip_bad_rows=True).read(shard, Skipped(quiet=True)), None):
                    report_new_file(shard.url, key, refuse=renamed)
                    break
        return replace(source, shards=shards)

    def after_fault(self, message: str) -> Self:
        """Return the source with a note on each shard that an error names, by which it may be mended."""
        named = (not self.is_read_whole and shard.url in message for shard in self.shards)
        pairs = zip(self.shards, named, strict=True)
        return replace(self, shards=tuple(with_sound_part(self, shard) if faulty else shard for shard, faulty in pairs))

    def check_roles(self, sample: Iterable[str]) -> None:
        """Refuse a `train_on` under which none of these conversations has a target."""
        roles = {each["role"] for text in sample if isinstance(text, Conversation) for each in text.messages}
        if roles and self.reading.train_on and roles.isdisjoint(self.reading.train_on):
            raise UserError(f"data.sources.{self.name}.train_on: the roles of its messages are {listed(sorted(roles))}")

    def _warn_of_escapes(self, sample: Sequence[str]) -> None:
        """Warn if many texts spell out their line breaks, and none has a real one."""
        escaped = sum("\\n" in text for text in sample)
        if escaped > len(sample) * _ESCAPED_SHARE and not any("\n" in text.strip() for text in sample):
            logger.warning(
                "data.sources.%s: its line breaks seem to be escaped, and will be trained as a backslash and an n; "
                """to undo that, give the source replace: {'\\n': "\\n"}""",
                self.name,
            )

    def _skip_or_refuse(self, problem: str, skipped: Skipped) -> None:
        if not self.skip_bad_rows:
            raise UserError(
                f"{problem}. To skip and count such rows, set skip_bad_rows (in a run: data.skip_bad_rows=true)"
            )
        skipped.bad += 1
        if skipped.bad <= _MAX_WARNINGS and not skipped.quiet:
            logger.warning("skipping %s", problem)
