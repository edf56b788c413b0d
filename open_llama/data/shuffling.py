"""Seeded orders. All randomness comes from hashes, because NumPy's generators may change between releases."""

import hashlib
import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from open_llama.mixture.schedule import GOLDEN_64

_MASK = 2**64 - 1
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
