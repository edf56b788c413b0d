"""A source that is too large for the token cache: how it is dealt to lanes, and how a lane is read and tokenized.

In each epoch the shards are laid end to end in a new order, each as long as its bytes. That line is cut into equal
stretches, which are dealt to the lanes in turn. A lane takes as much of a shard as its stretches cover: records from
all over it or, of a Parquet file, row groups. It shuffles those documents in blocks.
"""

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from open_llama.data.documents import CHUNK_CHARACTERS, Document, DocumentMaker, read_ahead
from open_llama.data.packing import BlockStart, Chunk
from open_llama.data.parquet import row_group_count
from open_llama.data.records import Part, RowGroup, Skipped
from open_llama.data.shards import Shard
from open_llama.data.shuffling import hash64, permutation
from open_llama.errors import UserError
from open_llama.mixture.schedule import GOLDEN_64, largest_divisor

if TYPE_CHECKING:
    from open_llama.data.text_source import TextSource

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


@dataclass(frozen=True)
class Stream:
    """How a source is dealt to its lanes. The plan stores it."""

    remote: bool
    stretches: int = 1  # for each lane. More of them even out shards of unlike content.
    in_order: bool = False  # whether the line, and each shard that a lane has to itself, are read as they lie

    def dealt(self, source: "TextSource", most_lanes: int) -> tuple[Self, int]:
        """Return the stream with its number of stretches, and its number of lanes, which divides `most_lanes`."""
        shards, size = source.shards, sum(shard.weight for shard in source.shards)
        lanes = largest_divisor(most_lanes, size // _LANE_BYTES)
        if self.in_order:
            return self, lanes
        if not self.remote:  # decompressing a shard eight times costs little beside tokenizing it once
            stretches = _MOST_STRETCHES if lanes <= _MOST_READERS else max(8, _MOST_READERS * len(shards) // lanes)
        elif lanes == 1 or not all(map(has_row_groups, shards)):  # lanes that share a shard each download it
            stretches = min(8, len(shards) // (8 * lanes))
        else:
            largest = max(shards, key=lambda shard: shard.weight)
            groups = row_group_count(source.reader(largest)) * size // largest.weight
            lanes = largest_divisor(most_lanes, min(lanes, groups // _LANE_ROW_GROUPS))
            stretches = min(64, groups // (2 * _LANE_ROW_GROUPS * lanes))
        return type(self)(self.remote, min(max(1, stretches), _MOST_STRETCHES)), lanes

    def pieces(self, shards: tuple[Shard, ...], lane: int, lanes: int, seed: int) -> list[Piece]:
        """Return the shards that `lane` reads in the epoch with this `seed`, in order, each with the lane's share."""
        line = [shards[index] for index in permutation(len(shards), seed)]
        if lanes > 1:  # A byte holds more text in some formats. With each together, every lane gets its part of each.
            line.sort(key=lambda shard: (shard.format, shard.compression or ""))
        # To keep to whole numbers, all lengths are multiplied by the number of stretches. One is then the total.
        stretch = sum(shard.weight for shard in line)

        def dealt_before(end: int, lane: int) -> int:
            """Return how much of the line up to `end` goes to lower lanes than this one."""
            rounds, rest = divmod(end, lanes * stretch)
            return rounds * lane * stretch + min(rest, lane * stretch)

        pieces: list[Piece] = []
        start = 0
        for place, shard in enumerate(line):
            end = start + shard.weight * lanes * self.stretches
            low, high = (dealt_before(end, each) - dealt_before(start, each) for each in (lane, lane + 1))
            if high > low:
                readers = min(lanes, (end - 1) // stretch - start // stretch + 1)
                share = _Share(low, high, end - start, hash64(seed, place), readers, self.remote)
                pieces.append((shard, Part() if self.in_order and readers == 1 else share))
            start = end
        if self.in_order and lanes == 1:
            return pieces
        return [pieces[index] for index in permutation(len(pieces), hash64(seed, "lane", lane))]


def has_row_groups(shard: Shard) -> bool:
    return shard.format == "parquet" and not (shard.compression or shard.limit) and shard.options is None


@dataclass(frozen=True)
class _Share(Part):
    """A lane's part of a shard. Each record gets an evenly spread point below `length`, and the lane has a range."""

    low: int
    high: int
    length: int
    seed: int  # the same for all lanes
    readers: int  # lanes that have a share
    groups_end_blocks: bool = False  # a remote row group is never divided, and is fetched only once it is needed

    def __contains__(self, number: int) -> bool:
        return self.readers == 1 or self.low <= (number * GOLDEN_64 + self.seed) % 2**64 * self.length >> 64 < self.high

    def row_groups(self, groups: list[RowGroup]) -> tuple[list[RowGroup], bool]:
        """Shuffle the groups. Taken whole, one belongs to the lane whose range holds its middle."""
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

    def hash(self, *parts: int | str) -> int:
        return hash64(self.seed, self.source.name, *parts)

    def documents(self) -> Iterator[str]:
        for _, block in self.blocks(BlockStart()):
            yield from block

    def blocks(self, start: BlockStart) -> Iterator[tuple[BlockStart, list[str]]]:
        """Yield the start and the shuffled documents of each block, from `start` on."""
        skipped, skipped_before = Skipped(), start.skipped
        empty_epochs = 0
        while self.epochs is None or start.epoch < self.epochs:
            block: list[str] = []
            characters = 0
            empty_epochs += 1
            for piece, record, text, last in self._rest_of_epoch(start, skipped):
                block.append(text)
                characters += len(text)
                empty_epochs = 0
                if last or characters >= _BLOCK_CHARACTERS or len(block) >= _BLOCK_DOCUMENTS:
                    yield start, self._shuffled(block, start)
                    start = BlockStart(start.epoch, start.number + 1, piece, record + 1, skipped_before + skipped.total)
                    block, characters = [], 0
            if block:
                yield start, self._shuffled(block, start)
            if empty_epochs > _MAX_EMPTY_EPOCHS:
                raise UserError(
                    f"data.sources.{self.source.name}: the source has no documents left; did its files change?"
                )
            start = BlockStart(epoch=start.epoch + 1, skipped=skipped_before + skipped.total)

    def pieces(self, epoch: int) -> list[Piece]:
        stream = self.source.stream or Stream(remote=False, stretches=_MOST_STRETCHES)
        return stream.pieces(self.source.shards, self.index, self.count, self.hash("pass", epoch))

    def _rest_of_epoch(self, start: BlockStart, skipped: Skipped) -> Iterator[tuple[int, int, str, bool]]:
        """Yield each document's piece, record and text, and whether it must end a block."""
        pieces = self.pieces(start.epoch)
        for piece in range(start.piece, len(pieces)):
            shard, part = pieces[piece]
            reader = self.source.reader(shard, start.record if piece == start.piece else 0, part)
            for record, text in self.source.documents(reader, skipped):
                yield piece, record, text, reader.ends_block

    def _shuffled(self, block: list[str], start: BlockStart) -> list[str]:
        order = permutation(len(block), self.hash("block", start.epoch, self.index, start.number))
        return [block[index] for index in order]


@dataclass(frozen=True)
class TokenizedLane:
    """A lane of text as the packer takes it. Nothing before the document that it starts at is tokenized."""

    text: TextLane
    make: DocumentMaker

    @property
    def seed(self) -> int:
        return self.text.hash("lane", self.text.index)

    @property
    def window(self) -> tuple[int, int]:
        return max(4, _WINDOW_DOCUMENTS // self.text.count), _WINDOW_TOKENS // self.text.count

    def chunks(self, block: BlockStart, document: int) -> Iterator[Chunk]:
        texts = self._texts(block, document)
        yield from itertools.starmap(self._chunk, itertools.islice(texts, _AHEAD_FROM))
        yield from read_ahead((_threads(os.getpid()).submit(self._chunk, *each) for each in texts), 1)

    def _chunk(self, block: BlockStart, first: int, texts: list[str]) -> Chunk:
        documents = self.make(texts)
        lengths = np.array([len(each.ids) for each in documents])
        return Chunk(block, first, lengths, partial(_excerpts, documents))

    def _texts(self, start: BlockStart, document: int) -> Iterator[tuple[BlockStart, int, list[str]]]:
        """Yield the block, the first document and the texts of each chunk."""
        done = 0
        for block, texts in self.text.blocks(start):
            first = end = document if block[:2] == start[:2] else 0
            while first < len(texts):
                goal = done + min(max(_FIRST_CHUNK, done // 4), CHUNK_CHARACTERS)
                while end < len(texts) and done < goal:
                    done, end = done + len(texts[end]), end + 1
                yield block, first, texts[first:end]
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
