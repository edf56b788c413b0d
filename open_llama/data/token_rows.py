"""The rows of a token folder, by their number. Nothing here grows with the number of rows or documents.

The folder's targets, over all its files, are cut into rows once. Each epoch takes those rows in a new order.
"""

import itertools
import os
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from open_llama.corpus.token_files import TokenFile
from open_llama.corpus.token_folder import TokenizedTexts
from open_llama.corpus.tokenizer import Delimiters
from open_llama.data.keys import key, permuted
from open_llama.data.packing import Row

_OPEN_FILES = 256  # over all sources; each takes two descriptors

Opener = Callable[["TokenRows", int], TokenFile]


def shared_opener() -> Opener:
    """Uses at most a quarter of the descriptors that the process may have."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 256
    return lru_cache(min(_OPEN_FILES, max(1, limit // 8)))(
        lambda rows, shard: TokenFile(rows.texts, rows.texts.shards[shard])
    )


def rows_in(texts: TokenizedTexts, length: int) -> int:
    """Targets that fill no last row are left out. A folder shorter than one row is repeated to fill it."""
    return max(1, texts.targets // length)


class TokenRows:
    def __init__(self, texts: TokenizedTexts, delimiters: Delimiters, length: int, seed: int, opener: Opener) -> None:
        self.texts, self._delimiters, self._length, self._seed, self._open = texts, delimiters, length, seed, opener
        self._starts = [0, *itertools.accumulate(shard.tokens + texts.added * shard.count for shard in texts.shards)]
        self._rows = rows_in(texts, length)
        self._places = np.arange(length, dtype=np.int32)
        self._epoch = self._order = -1

    def __getitem__(self, number: int) -> Row:
        """A row is a few microseconds of copying, so the number of NumPy calls decides the speed."""
        length, delimiters = self._length, self._delimiters
        epoch, place = divmod(number, self._rows)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, key(self._seed, self.texts.name, "rows", epoch)
        start = permuted(place, self._rows, self._order) * length
        # One target more, from before the row, is its first input. The very first row opens a document, and needs none.
        ids = np.empty(length + 1, dtype=np.int32)
        openings = [0] if delimiters.start_opens_rows else []
        filled = 0 if start else 1
        while filled <= length:
            place = (start - 1 + filled) % self._starts[-1]
            shard = bisect_right(self._starts, place) - 1
            count = min(length + 1 - filled, self._starts[shard + 1] - place)
            place -= self._starts[shard]
            targets, starts = self._open(self, shard).targets(place, place + count, delimiters.eos)
            ids[filled : filled + count] = targets
            openings += [filled + each - 1 for each in starts if filled + each]
            filled += count
        inputs, positions = ids[:-1].copy(), self._places.copy()
        for first, end in itertools.pairwise([*openings, length]):
            inputs[first] = delimiters.start
            positions[first:end] = self._places[: end - first]
        return Row(inputs, ids[1:], positions)
