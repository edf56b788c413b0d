"""Randomness from hashes. NumPy's generators may change between releases, and a saved cursor must outlive them."""

import hashlib

import numpy as np

from open_llama.mixture.schedule import GOLDEN_64


def key(*parts: int | str) -> int:
    """64 uniform bits that depend on the parts alone."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "big")


def permutation(size: int, seed: int) -> list[int]:
    """The order that sorts `size` outputs of the SplitMix64 generator."""
    bits = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(GOLDEN_64) + np.uint64(seed)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(bits ^ (bits >> np.uint64(31))).tolist()
