"""The order in which documents and rows are read. Stored cursors point into it, so nothing here may ever change.

A streamed source is divided into lanes, which are read independently. Each epoch deals its shards, or parts of them, to
the lanes anew. A lane then shuffles its documents in blocks.

All randomness comes from hashes, because NumPy's generators may change between releases.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from open_llama.data.records import Part, ShardReader, Skipped
from open_llama.data.shards import Shard
from open_llama.errors import UserError
from open_llama.mixture.schedule import GOLDEN_64

# A process holds one block in memory for each lane of each source.
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_DOCUMENTS = 1 << 14
# Each epoch deals the documents anew, so a lane that gets none in one epoch may get some in the next.
_MAX_EMPTY_EPOCHS = 32
_MASK = 2**64 - 1
_FEISTEL_ROUNDS = 6
_FEISTEL_STEP = _FEISTEL_ROUNDS * GOLDEN_64 & _MASK


Piece = tuple[Shard, Part | None]  # with None, the whole shard


class ShardedText(Protocol):
    """What lanes, measuring and the token cache need of a source."""

    @property
    def name(self) -> str: ...

    @property
    def shards(self) -> Sequence[Shard]: ...

    def pieces(self, lane: int, lanes: int, seed: int) -> list[Piece]: ...

    def reader(self, shard: Shard, start: int = 0, part: Part | None = None) -> ShardReader: ...

    def documents(self, reader: ShardReader, skipped: Skipped) -> Iterator[tuple[int, str]]: ...


class BlockStart(NamedTuple):
    """Where in a lane a block of documents begins."""

    epoch: int = 0
    number: int = 0  # of the block within its epoch
    piece: int = 0  # which of the lane's shards, in the order of this epoch
    record: int = 0  # in that shard
    skipped: int = 0  # blank and bad records before it, over all epochs


@dataclass(frozen=True)
class Lane:
    """Lane `index` of `count`. Each block can be read again from its start, so no shuffle buffer is ever saved."""

    source: ShardedText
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
        return self.source.pieces(self.index, self.count, self.hash("pass", epoch))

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


def shards_in_line(shards: Sequence[Shard], lanes: int, seed: int) -> list[Shard]:
    """Return the shards in the order in which the epoch with this `seed` lays them end to end."""
    line = [shards[index] for index in permutation(len(shards), seed)]
    # A byte holds more text in some formats. With each format together, every lane gets its part of each.
    return line if lanes == 1 else sorted(line, key=lambda shard: (shard.format, shard.compression or ""))


def largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, at_most)), 0, -1) if number % divisor == 0)


def hash64(*parts: int | str) -> int:
    """Return 64 uniform bits that depend on the parts alone."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "big")


def permutation(size: int, seed: int) -> list[int]:
    return shuffled_range(size, seed).tolist()


def shuffled_range(size: int, seed: int) -> NDArray[np.intp]:
    """Return a permutation of `range(size)`: the order that sorts as many outputs of the SplitMix64 generator."""
    bits = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(GOLDEN_64) + np.uint64(seed)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(bits ^ (bits >> np.uint64(31)))


def permuted(index: int, size: int, seed: int) -> int:
    """Return item `index` of a permutation of `range(size)`, without building that permutation.

    A Feistel network permutes the next square number, and is applied again until the result is below `size`.
    """
    side, keys = math.isqrt(size - 1) + 1, _round_keys(seed)
    while True:
        left, right = divmod(index, side)
        for key in keys:
            bits = (right * _FEISTEL_STEP + key) & _MASK
            bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
            bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
            left, right = right, (left + (bits ^ bits >> 31)) % side
        index = left * side + right
        if index < size:
            return index


@lru_cache(4096)
def _round_keys(seed: int) -> tuple[int, ...]:
    return tuple(((turn + 1) * GOLDEN_64 + seed) & _MASK for turn in range(_FEISTEL_ROUNDS))
