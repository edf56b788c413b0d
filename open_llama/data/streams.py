"""A source that is too large to be tokenized beforehand: how it is dealt to lanes, and how a lane is tokenized.

If one pass is affordable, or if its files cannot be mixed as they lie, the lanes read a copy (see text_copy.py).
Otherwise they read the files. In each epoch those are laid end to end in a new order, each as long as its text. That
line is cut into equal stretches, which are dealt to the lanes in turn. A lane takes as much of a shard as its stretches
cover: records from all over it or, of a Parquet file, row groups. It shuffles a block from several shards at a time.
"""

import itertools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import xxhash

from open_llama.data.documents import CHUNK_CHARACTERS, Document, DocumentMaker, ids_hash, read_ahead
from open_llama.data.packing import BlockStart, Chunk
from open_llama.data.parquet import row_group_count
from open_llama.data.records import Part, RowGroup, Skipped
from open_llama.data.shards import Shard, open_shard
from open_llama.data.shuffling import hash64, permutation
from open_llama.errors import UserError
from open_llama.mixture.schedule import GOLDEN_64, largest_divisor

if TYPE_CHECKING:
    from open_llama.data.text_copy import CopyLane
    from open_llama.data.text_source import TextSource

# A stream is copied if it is this small as stored, or if one of its files, which must be read from its start, is over
# this part of it. A pass over the least of these takes less time than tokenizing the largest source that is cached.
_COPIED_BYTES, _LEAST_COPIED_BYTES = 4_000_000_000, 512_000_000  # for all sources together, and for each
_REMOTE_COPIED_BYTES = 1_000_000_000  # for all. Remote files are copied only if they are both.
_LARGEST_PART, _LARGEST_REMOTE_PART = 1 / 12, 1 / 6
_SPANS, _SPAN_BYTES = 4096, 1_000_000  # into which a few large files are divided, if they can be entered anywhere
_READERS = 32  # shards or spans that a stream is read at, over all its lanes
_READER_BYTES, _PARQUET_READER_BYTES = 4_000_000, 16_000_000  # of memory
_BYTES_FOR_EACH_ROW = 32_000_000  # of the global batch, which the readers of all streams may take over all ranks
_FEWEST_READERS, _MOST_LANES, _REMOTE_LANES = 8, 256, 16
_UNEVENNESS = 0.01  # the standard deviation of the lanes' tokens in an epoch. It then misses 0.4 times as much.
_ROWS_FOR_DRIFT = 20  # lanes drift apart by a quarter of their number of rows, and each has this many times that number
# A run stores what follows from these, but a `MixtureLoader` works it out again when it loads a state.
_LANE_BYTES = 8_000_000  # as stored. Lanes drift some tens of rows apart, and must be long beside that.
_LANE_ROW_GROUPS = 16
LANE_DOCUMENTS = 64
_MOST_STRETCHES = 256
_MOST_READERS = 8  # lanes that decompress the same local shard
_GROUPS_FOR_EACH_LANE = 32  # that shares a local Parquet file. With fewer, its row groups are divided too.
# A process holds one block in memory for each lane of each source.
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_DOCUMENTS = 1 << 14
_BLOCKS_FOR_EACH_READER = 6
# Each epoch deals the documents anew, so a lane that gets none in one epoch may get some in the next.
_MAX_EMPTY_EPOCHS = 32
# The rows of so many documents, or so many tokens, are shuffled at a time, over all lanes together.
_WINDOW_DOCUMENTS = 64
_WINDOW_TOKENS = 24_000_000
# A lane begins with small chunks and tokenizes none ahead, or a run with hundreds of lanes would tokenize megabytes for
# each before its first step. The rows do not depend on these.
_FIRST_CHUNK = 1 << 14  # characters
_AHEAD_FROM = 12  # chunks

Piece = tuple[Shard, Part]


class Demand(NamedTuple):
    """What a run asks of the lanes of each stream."""

    lanes: int | None  # at most, and as many as the source's length allows. With None they are worked out.
    batch_size: int
    streams: int


@dataclass(frozen=True)
class Stream:
    """How a source is dealt to its lanes. The plan stores it."""

    remote: bool
    copied: bool = False  # whether the lanes read a copy. The next two fields are about that.
    digest: str | None = None  # of its documents
    skipped: int = 0  # blank and bad records
    stretches: int = 1  # for each lane. More of them even out shards of unlike content.
    in_order: bool = False  # whether the line, and each shard that a lane has to itself, are read as they lie
    spans: int = 0  # about how many the shards are divided into, before they are shuffled
    weights: tuple[int, ...] = ()  # the estimated tokens of each shard, if all were sampled. Otherwise bytes count.
    readers: int = 1  # places in the source that are read side by side, and at least one for each lane
    places: int | None = None  # from which its holdout is scored

    @classmethod
    def of(cls, source: "TextSource", sources: int) -> Self:
        """Return the stream of a source that is one of so many in its run."""
        weights = [shard.weight for shard in source.shards]
        size, largest = sum(weights), max(weights)
        if any("://" in shard.url for shard in source.shards):
            unmixed = largest > size * _LARGEST_REMOTE_PART and not all(map(has_row_groups, source.shards))
            copied = unmixed and size <= _REMOTE_COPIED_BYTES / sources
            # Each place costs a download.
            return cls(remote=True, copied=copied, readers=_READERS, places=min(max(4, 256 // sources), 16))
        if size <= max(_COPIED_BYTES / sources, _LEAST_COPIED_BYTES):
            return cls(remote=False, copied=True)
        spans = min(_SPANS, _entrances(source)) if len(weights) < _SPANS / 16 else 0
        copied = largest > size * _LARGEST_PART and spans < 1 / _LARGEST_PART
        return cls(remote=False, copied=copied, spans=spans, readers=_READERS, places=_READERS)

    @property
    def undealt(self) -> Self:
        """The stream with only what decides its holdout."""
        return type(self)(self.remote, self.copied, places=self.places)

    @property
    def holdout_places(self) -> int:
        return self.places or (4 if self.remote else 16)

    def for_demand(self, source: "TextSource", demand: Demand, most: float) -> tuple[Self, int]:
        """Return the stream as it is dealt, and its lanes. Unless the config gives their number, it is `most` at most.

        A rank tokenizes every lane that it gets a row from, so each slot of the batch would best have its own. But a
        lane takes memory, and requests if it is remote.
        """
        memory = max(demand.batch_size, 32) * _BYTES_FOR_EACH_ROW // demand.streams
        readers = max(_FEWEST_READERS, memory // (_READER_BYTES if self.copied else _reader_bytes(source)))
        if self.remote and not self.copied:
            most = max(_REMOTE_LANES, demand.batch_size // 8)
        lanes = demand.lanes or largest_divisor(demand.batch_size, int(min(most, readers, _MOST_LANES)))
        return replace(self, readers=min(self.readers, readers)).dealt(source, lanes)

    def even_lanes(self, source: "TextSource", rows: float, documents: float, spread: float) -> float:
        """Return the most lanes that end an epoch together, given how far the tokens in a byte `spread` about.

        They get equal bytes, in documents from a copy and otherwise in shards. Up to eight all read every shard.
        """
        units = documents if self.copied else _MOST_READERS * max(self.spans, len(source.shards))
        even = units * (_UNEVENNESS / max(spread, _UNEVENNESS)) ** 2
        return min(even if self.copied else max(even, _MOST_READERS), math.sqrt(rows / _ROWS_FOR_DRIFT))

    def dealt(self, source: "TextSource", most_lanes: int) -> tuple[Self, int]:
        """Return the stream with its number of stretches, and its number of lanes, which divides `most_lanes`."""
        shards, size = source.shards, sum(shard.weight for shard in source.shards)
        if self.copied:
            return self, largest_divisor(most_lanes, source.copy.summary.text_bytes // _LANE_BYTES)
        lanes, count = largest_divisor(most_lanes, size // _LANE_BYTES), max(self.spans, len(shards))
        if self.in_order:
            return self, lanes
        if not self.remote:  # decompressing a shard eight times costs little beside tokenizing it once
            stretches = _MOST_STRETCHES if lanes <= _MOST_READERS else max(8, _MOST_READERS * count // lanes)
        elif lanes == 1 or not all(map(has_row_groups, shards)):  # lanes that share a shard each download it
            stretches = min(8, len(shards) // (8 * lanes))
        else:
            groups = _row_groups(source)
            lanes = largest_divisor(most_lanes, min(lanes, groups // _LANE_ROW_GROUPS))
            stretches = min(64, groups // (2 * _LANE_ROW_GROUPS * lanes))
        return replace(self, stretches=min(max(1, stretches), _MOST_STRETCHES)), lanes

    def pieces(self, shards: tuple[Shard, ...], lane: int, lanes: int, seed: int) -> list[Piece]:
        """Return the shards that `lane` reads in the epoch with this `seed`, in order, each with the lane's share."""
        size, spans = sum(shard.weight for shard in shards), list[tuple[Shard, int, int, int]]()
        for shard, weight in zip(shards, self.weights or (shard.weight for shard in shards), strict=True):
            parts = max(1, self.spans * shard.weight // size) if self.spans else 1
            spans += [(shard, part, parts, -(-weight // parts)) for part in range(parts)]
        line = [spans[index] for index in permutation(len(spans), seed)]
        if lanes > 1:  # A byte holds more text in some formats. With each together, every lane gets its part of each.
            line.sort(key=lambda span: (span[0].format, span[0].compression or ""))
        # To keep to whole numbers, all lengths are multiplied by the number of stretches. One is then the total.
        stretch = sum(weight for *_, weight in line)

        def dealt_before(end: int, lane: int) -> int:
            """Return how much of the line up to `end` goes to lower lanes than this one."""
            rounds, rest = divmod(end, lanes * stretch)
            return rounds * lane * stretch + min(rest, lane * stretch)

        pieces: list[Piece] = []
        start = 0
        for place, (shard, part, parts, weight) in enumerate(line):
            end = start + weight * lanes * self.stretches
            low, high = (dealt_before(end, each) - dealt_before(start, each) for each in (lane, lane + 1))
            if high > low:
                readers = min(lanes, (end - 1) // stretch - start // stretch + 1)
                span = {"groups" if has_row_groups(shard) else "span": (part / parts, (part + 1) / parts)}
                share = _Share(low, high, end - start, hash64(seed, place), readers, self.remote, **span)
                pieces.append((shard, Part() if self.in_order and readers == 1 else share))
            start = end
        if self.in_order and lanes == 1:
            return pieces
        return [pieces[index] for index in permutation(len(pieces), hash64(seed, "lane", lane))]


def has_row_groups(shard: Shard) -> bool:
    return shard.format == "parquet" and not (shard.compression or shard.limit) and shard.options is None


def has_a_record_on_each_line(source: "TextSource", shard: Shard) -> bool:
    if "://" in shard.url or shard.compression or shard.limit or shard.options is not None:
        return False
    if shard.format == "json":
        with open_shard(shard) as file:
            return file.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    return shard.format == "text" and source.reader(shard).layout.text_unit == "line"


def _row_groups(source: "TextSource") -> int:
    """Return about how many row groups the source has, from its largest file."""
    largest = max(source.shards, key=lambda shard: shard.weight)
    return row_group_count(source.reader(largest)) * sum(shard.weight for shard in source.shards) // largest.weight


def _entrances(source: "TextSource") -> int:
    """Return at how many places the source's files can be entered, or 0 if some must be read from their start."""
    if all(map(has_row_groups, source.shards)):
        return _row_groups(source)
    lines = all(has_a_record_on_each_line(source, shard) for shard in source.shards if shard.size)
    return sum(shard.weight for shard in source.shards) // _SPAN_BYTES if lines else 0


def _reader_bytes(source: "TextSource") -> int:
    """Return the memory that reading one of the shards takes. A zstd frame names its window, which may be 2 GB."""
    shard = max(source.shards, key=lambda shard: shard.weight)
    if shard.compression != "zstd":
        return _PARQUET_READER_BYTES if shard.format == "parquet" else _READER_BYTES
    with source.reader(shard).reporting_faults(), open_shard(shard, scattered=True) as file:
        flags, window = file.read(6).ljust(6)[4:]
    return _READER_BYTES + (8 * shard.size if flags & 0x20 else 1 << 10 + (window >> 3))  # the flag: it is one window


@dataclass(frozen=True)
class _Share(Part):
    """A lane's part of a shard. Each record gets an evenly spread point below `length`, and the lane has a range."""

    low: int
    high: int
    length: int
    seed: int  # the same for all lanes
    readers: int  # lanes that have a share
    groups_end_blocks: bool = False  # a remote row group is never divided, and is fetched only once it is needed
    span: tuple[float, float] = (0, 1)
    groups: tuple[float, float] = (0, 1)  # the same for a Parquet file

    def __contains__(self, number: int) -> bool:
        return self.readers == 1 or self.low <= (number * GOLDEN_64 + self.seed) % 2**64 * self.length >> 64 < self.high

    def row_groups(self, groups: list[RowGroup]) -> tuple[list[RowGroup], bool]:
        """Shuffle the groups. Taken whole, one belongs to the lane whose range holds its middle."""
        groups = groups[round(self.groups[0] * len(groups)) : round(self.groups[1] * len(groups))]
        whole = self.groups_end_blocks or len(groups) >= _GROUPS_FOR_EACH_LANE * self.readers
        order = permutation(len(groups), self.seed if whole else hash64(self.seed, self.low))
        total, before, index, chosen = sum(group.size for group in groups), 0, 0, []
        for group in (groups[number] for number in order):
            if not whole or self.low <= (2 * before + group.size) * self.length // (2 * total) < self.high:
                chosen.append(group._replace(record=index))
                index += group.rows
            before += group.size
        return chosen, whole


@dataclass(frozen=True)
class TextLane:
    """Lane `index` of `count`. Each block can be read again from its start, so no shuffle buffer is ever saved."""

    source: "TextSource"
    seed: int
    index: int = 0
    count: int = 1
    epochs: int | None = None  # None never ends

    def _hash(self, *parts: int | str) -> int:
        return hash64(self.seed, self.source.name, *parts)

    def portions(self, start: BlockStart, document: int) -> Iterator[tuple[BlockStart, int, list[str]]]:
        """Yield the texts from a document on, a block at a time, with the block and the number in it of the first."""
        for block, texts in self._blocks(start):
            first = document if block[:2] == start[:2] else 0
            yield block, first, texts[first:]

    def _blocks(self, start: BlockStart) -> Iterator[tuple[BlockStart, list[str]]]:
        skipped, empty_epochs = Skipped(blank=start.skipped, copies=start.copies), 0
        while self.epochs is None or start.epoch < self.epochs:
            empty_epochs += 1
            for block in self._rest_of_epoch(start, skipped):
                empty_epochs = 0
                yield block
            if empty_epochs > _MAX_EMPTY_EPOCHS:
                raise UserError(
                    f"data.sources.{self.source.name}: the source has no documents left; did its files change?"
                )
            start = BlockStart(epoch=start.epoch + 1, skipped=skipped.total, copies=skipped.copies)

    @property
    def _stream(self) -> Stream:
        return self.source.stream or Stream(remote=False, stretches=_MOST_STRETCHES)

    def pieces(self, epoch: int, turn: int = 0) -> list[Piece]:
        """Under `repeat` an epoch reads the files in several rounds, so that the copies of a record lie apart."""
        seed = self._hash("pass", epoch, *filter(None, [turn]))
        return self._stream.pieces(self.source.shards, self.index, self.count, seed)

    def _rest_of_epoch(self, start: BlockStart, skipped: Skipped) -> Iterator[tuple[BlockStart, list[str]]]:
        """Yield the start and the shuffled texts of each block, to which each of the lane's readers gives a part."""
        selection, width = self.source.selection, max(1, self._stream.readers // self.count)
        rounds = [self.pieces(start.epoch, turn) for turn in range(selection.rounds)]
        pieces = [(*piece, turn) for turn, own in enumerate(rounds) for piece in own]
        width = width if selection.rounds == 1 else min(width, len(rounds[0]))

        def read(first: int, record: int) -> Iterator[tuple[int, int, list[str], bool]]:
            """Yield each document's piece, record and copies, and whether it must end the reader's part of a block."""
            for piece in range(first, len(pieces), width):
                shard, part, turn = pieces[piece]
                reader = self.source.reader(shard, record if piece == first else 0, part)
                for index, text, times in self.source.documents(reader, skipped):
                    if selection.rounds > 1:
                        times = selection.in_round(times, turn, xxhash.xxh3_64_intdigest(text.encode()))
                    yield piece, index, [text] * times, reader.ends_block

        begun = [(start.piece, start.record), *start.others]
        places = {read(*place): place for place in (begun if start.number else [(n, 0) for n in range(width)])}
        # A remote row group is fetched whole, so its readers join one by one, and a short run fetches little in vain.
        gradual = self._stream.remote and start.epoch == 0 and all(has_row_groups(shard) for shard, *_ in pieces)
        while places:
            block: list[str] = []
            readers = list(places)[: 1 + start.number // _BLOCKS_FOR_EACH_READER if gradual else None]
            for reader in readers:
                room, end = _BLOCK_CHARACTERS / len(readers), len(block) + _BLOCK_DOCUMENTS / len(readers)
                for piece, record, texts, last in reader:
                    block += texts
                    places[reader], room = (piece, record + 1), room - sum(map(len, texts))
                    if (last and block) or room <= 0 or len(block) >= end:
                        break
                else:
                    del places[reader]
            if block:
                yield start, self._shuffled(block, start)
            if block and places:
                first, *others = places.values()
                start = BlockStart(start.epoch, start.number + 1, *first, skipped.total, skipped.copies, tuple(others))

    def _shuffled(self, block: list[str], start: BlockStart) -> list[str]:
        order = permutation(len(block), self._hash("block", start.epoch, self.index, start.number))
        return [block[index] for index in order]


def texts_of(lane: "TextLane | CopyLane") -> Iterator[str]:
    return (text for *_, texts in lane.portions(BlockStart(), 0) for text in texts)


@dataclass(frozen=True)
class TokenizedLane:
    """A lane of text as the packer takes it. Nothing before the document that it starts at is tokenized."""

    text: "TextLane | CopyLane"
    make: DocumentMaker
    emptied: frozenset[int] = frozenset()  # the hashes of the ids of documents that give no tokens

    @property
    def seed(self) -> int:
        return hash64(self.text.seed, self.text.source.name, "lane", self.text.index)

    @property
    def window(self) -> tuple[int, int]:
        return max(4, _WINDOW_DOCUMENTS // self.text.count), _WINDOW_TOKENS // self.text.count

    def chunks(self, block: BlockStart, document: int) -> Iterator[Chunk]:
        texts, fruitful = self._texts(block, document), block.epoch
        first = itertools.starmap(self._chunk, itertools.islice(texts, _AHEAD_FROM))
        later = read_ahead((_threads(os.getpid()).submit(self._chunk, *each) for each in texts), 1)
        for chunk in itertools.chain(first, later):
            fruitful = chunk.block.epoch if chunk.lengths.any() else fruitful
            if chunk.block.epoch > fruitful + _MAX_EMPTY_EPOCHS:
                raise UserError(f"data.sources.{self.text.source.name}: holds only copies of validation documents")
            yield chunk

    def _chunk(self, block: BlockStart, first: int, texts: list[str]) -> Chunk:
        documents = self.make(texts)
        lengths = np.array([len(each.ids) for each in documents])
        if self.emptied:
            lengths[[ids_hash(each.ids[:-1]) in self.emptied for each in documents]] = 0
        return Chunk(block, first, lengths, partial(_excerpts, documents))

    def _texts(self, start: BlockStart, document: int) -> Iterator[tuple[BlockStart, int, list[str]]]:
        """Yield the block, the first document and the texts of each chunk."""
        done = 0
        for block, number, texts in self.text.portions(start, document):
            first = end = 0
            while first < len(texts):
                goal = done + min(max(_FIRST_CHUNK, done // 4), CHUNK_CHARACTERS)
                while end < len(texts) and done < goal:
                    done, end = done + len(texts[end]), end + 1
                yield block, number + first, texts[first:end]
                first = end


def _excerpts(documents: list[Document], indices: list[int], starts: list[int], stops: list[int]) -> Document:
    spans = zip(indices, starts, stops, strict=True)
    return Document.joined([documents[index].between(start, stop) for index, start, stop in spans])


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Return the tokenizing threads of a process, since a fork cannot use its parent's.

    With two, the tokenizer works on one chunk while Python takes the ids of another.
    """
    return ThreadPoolExecutor(2)
