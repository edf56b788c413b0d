"""The rows of a token folder, by their number. Nothing here grows with the number of rows or documents.

The folder's targets, over all its files, are cut into rows once. Each epoch takes those rows in a new order.
"""

import itertools
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from open_llama.corpus.token_files import TokenFile
from open_llama.corpus.token_folder import TokenizedTexts
from open_llama.corpus.tokenizer import Delimiters
from open_llama.data.keys import key, permuted
from open_llama.data.packing import Row

_OPEN_FILES = 32  # over all sources; each takes two descriptors

Opener = Callable[["TokenRows", int], TokenFile]


def shared_opener() -> Opener:
    return lru_cache(_OPEN_FILES)(lambda rows, shard: TokenFile(rows.texts, rows.texts.shards[shard]))


def rows_in(texts: TokenizedTexts, length: int) -> int:
    """Targets that fill no last row are left out. A folder shorter than one row is repeated to fill it."""
    return max(1, texts.targets // length)


class TokenRows:
    def __init__(self, texts: TokenizedTexts, delimiters: Delimiters, length: int, seed: int, opener: Opener) -> None:
        self.texts, self._delimiters, self._length, self._seed, self._open = texts, delimiters, length, seed, opener
        self._starts = [0, *itertools.accumulate(shard.tokens + texts.added * shard.count for shard in texts.shards)]
        self._rows = rows_in(texts, length)
        self._places = np.arange(length, dtype=np.int32)

    def __getitem__(self, number: int) -> Row:
        epoch, place = divmod(number, self._rows)
        start = permuted(place, self._rows, key(self._seed, self.texts.name, "rows", epoch)) * self._length
        # One target more, from before the row, is its first input. The very first row opens a document, and needs none.
        ids = np.empty(self._length + 1, dtype=np.int32)
        opens = np.zeros(self._length + 1, dtype=bool)
        filled = 0 if start else 1
        while filled < len(ids):
            place = (start - 1 + filled) % self._starts[-1]
            shard = bisect_right(self._starts, place) - 1
            count = min(len(ids) - filled, self._starts[shard + 1] - place)
            place -= self._starts[shard]
            targets, starts = self._open(self, shard).targets(place, place + count, self._delimiters.eos)
            ids[filled : filled + count] = targets
            opens[filled + starts] = True
            filled += count
        opens = opens[1:]
        opens[0] |= self._delimiters.start_opens_rows
        inputs = np.where(opens, np.int32(self._delimiters.start), ids[:-1])
        return Row(inputs, ids[1:], self._places - np.maximum.accumulate(self._places * opens))
