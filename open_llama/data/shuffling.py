"""Seeded orders. All randomness comes from hashes, because NumPy's generators may change between releases."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from open_llama.mixture.schedule import GOLDEN_64

_MASK = 2**64 - 1
# Small pages mix a sorted source better, and large ones take fewer reads of a large index.
_PAGES, _SMALLEST_PAGE, _LARGEST_PAGE = 1 << 15, 32, 256
_FEISTEL_ROUNDS = 4
_FEISTEL_STEP = _FEISTEL_ROUNDS * GOLDEN_64 & _MASK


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


@dataclass(frozen=True)
class PagedOrder:
    """The order of numbered documents in each epoch, in memory that does not grow with their number.

    An epoch shuffles pages of neighbours, takes a block of those pages at a time, and shuffles the block's documents.
    """

    documents: int
    block_documents: int
    seed: int

    @property
    def _layout(self) -> tuple[int, int, int]:
        """The documents in a page, the pages, and the pages in a block."""
        page = min(max(_SMALLEST_PAGE, self.documents // _PAGES), _LARGEST_PAGE)
        return page, -(-self.documents // page), self.block_documents // page

    def blocks(self, epoch: int, number: int) -> Iterator[tuple[int, int]]:
        """Yield the epoch and the number of each block, from this one on."""
        _, pages, in_block = self._layout
        for each in itertools.count(epoch):
            yield from ((each, block) for block in range(number if each == epoch else 0, -(-pages // in_block)))

    def numbers(self, epoch: int, number: int) -> NDArray[np.int64]:
        """Return the documents of a block, in their order."""
        (page, pages, in_block), seed = self._layout, hash64(self.seed, "epoch", epoch)
        turns = range(number * in_block, min((number + 1) * in_block, pages))
        chosen = turns if pages <= in_block else [permuted(turn, pages, seed) for turn in turns]
        numbers = (np.array(chosen)[:, None] * page + np.arange(page)).ravel()
        numbers = numbers[numbers < self.documents]
        return numbers[shuffled_range(len(numbers), hash64(seed, number))]
