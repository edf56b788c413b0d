"""Reading a token folder, whether it is the cache's, `prepare`'s or datatrove's. Memory does not grow with the folder.

The documents are numbered through all its files, so their order does not depend on how they are divided into files.
A process reads the index of each shuffled block of them, and the ids of its own rows only.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from operator import add, gt, sub
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from open_llama.data.documents import Document
from open_llama.data.packing import BlockStart, Chunk, Longs, runs
from open_llama.data.shards import CheckedFile
from open_llama.data.shuffling import PagedOrder
from open_llama.data.token_folder import ENTRY, INDEX, LOSS, TEXT_BYTES, TokenFolder
from open_llama.errors import UserError
from open_llama.tokenizer.encoding import Ids

_BLOCK_DOCUMENTS = 1 << 14
_GAP = 1024  # entries of an index that are read in vain, to save another read
_DOCUMENTS_READ_TOGETHER = 64
_OPEN_FILES = 512  # over all sources
_EMPTY = Document(np.empty(0, dtype=np.int32))


class Ranges(NamedTuple):
    """Ranges of a folder's ids. They are lists, since most rows hold too few for NumPy to pay."""

    shards: list[int]
    starts: list[int]
    counts: list[int]

    @classmethod
    def at(cls, shards: Iterable[int], places: Iterable[int], chosen: Iterable[object]) -> "Ranges":
        """Return the single ids at the chosen places."""
        found = list(itertools.compress(zip(shards, places, strict=True), chosen))
        return cls([shard for shard, _ in found], [max(0, place) for _, place in found], [1] * len(found))


class Store:
    """The documents of a token folder by their numbers, each closed by `end`. Those that are set `apart` have none."""

    def __init__(self, folder: TokenFolder, end: int, apart: Sequence[int] = ()) -> None:
        self.folder, self._end = folder, end
        self._firsts = np.cumsum([0, *(shard.count for shard in folder.shards)])
        self.kept_before = np.sort(np.array(apart, dtype=np.int64)) - np.arange(len(apart))
        self._dtype = np.dtype(f"<u{folder.token_size}")
        self._masked = any(shard.masked for shard in folder.shards)

    def __len__(self) -> int:
        return int(self._firsts[-1]) - len(self.kept_before)

    def places(self, numbers: Longs, suffix: str = INDEX) -> Longs:
        """Return a line for each of these documents: its shard, and where it begins and ends there."""
        numbers = numbers + self.kept_before.searchsorted(numbers, side="right")
        order, places = np.argsort(numbers), np.empty((len(numbers), 3), dtype=np.int64)
        numbers = numbers[order]
        shards = self._firsts.searchsorted(numbers, side="right") - 1
        breaks = np.flatnonzero((np.diff(numbers) > _GAP) | (np.diff(shards) > 0)) + 1
        for low, high in itertools.pairwise([0, *breaks.tolist(), len(numbers)] if len(numbers) else []):
            shard = int(shards[low])
            within = numbers[low:high] - self._firsts[shard] + self.folder.shards[shard].documents[0]
            bounds, within = self._bounds(shard, suffix, int(within[0]), int(within[-1]) + 1), within - within[0]
            places[order[low:high]] = np.column_stack([shards[low:high], bounds[within], bounds[within + 1]])
        return places

    def lengths(self, places: Longs) -> Longs:
        return np.maximum(0, places[:, 2] - places[:, 1] + self.folder.added_ids)

    def excerpts(self, places: Longs, indices: list[int], starts: list[int], stops: list[int]) -> Document:
        """Return a range of the ids of each document that has one of these lines of `places`, end to end."""
        folder, (shards, begins, ends) = self.folder, places.take(indices, axis=0).T.tolist()
        if folder.bos is not None:
            if (self.stored(Ranges.at(shards, begins, (start == 0 for start in starts))) != folder.bos).any():
                raise UserError(f"{folder.path}: some documents of this folder open with BOS, and some do not")
            begins = [begin + 1 for begin in begins]
        lows, highs = list(map(add, begins, starts)), list(map(add, begins, stops))
        ranges = Ranges(shards, lows, list(map(sub, highs if folder.eos else map(min, highs, ends), lows)))
        ids, targets = self._ids(ranges), self._flags(ranges) if self._masked else None
        if not folder.eos:  # the end token is added, and is a target if the token before it is
            lacking = list(map(gt, highs, ends))
            gaps, lasts = np.cumsum(ranges.counts)[lacking], Ranges.at(shards, (end - 1 for end in ends), lacking)
            ids = np.insert(ids, gaps, self._end)
            targets = None if targets is None else np.insert(targets, gaps, self._flags(lasts))
        elif folder.swaps_eos:
            closing = np.cumsum(ranges.counts)[np.equal(highs, ends)] - 1
            ids[closing[np.isin(ids[closing], folder.eos)]] = self._end
        return Document(ids, targets)

    def documents(self, numbers: Sequence[int]) -> Iterator[Document]:
        """Yield these documents whole, with their bytes of text if the folder records those."""
        for first in range(0, len(numbers), _DOCUMENTS_READ_TOGETHER):
            chosen = np.array(numbers[first : first + _DOCUMENTS_READ_TOGETHER])
            places, counted = self.places(chosen), self.folder.tokenizer_checksum
            sizes = np.diff(self.places(chosen, TEXT_BYTES)[:, 1:])[:, 0].tolist() if counted else [None] * len(chosen)
            lengths = self.lengths(places).tolist()
            kept = [index for index, length in enumerate(lengths) if length]
            read = self.excerpts(places, kept, [0] * len(kept), list(filter(None, lengths))) if kept else _EMPTY
            ends = list(itertools.accumulate(lengths))
            for start, stop, size in zip([0, *ends], ends, sizes, strict=False):
                yield read.between(start, stop)._replace(text_bytes=size)

    def stored(self, ranges: Ranges) -> NDArray[Any]:
        """Return these ids end to end, as the files hold them."""
        starts, counts = ([value * self.folder.token_size for value in column] for column in ranges[1:])
        parts = [self.read(shard, "", starts[own], counts[own]) for shard, own in runs(ranges.shards)]
        return np.frombuffer(b"".join(parts), self._dtype)

    def _ids(self, ranges: Ranges) -> Ids:
        ids, size = self.stored(ranges), self.folder.vocab_size
        if len(ids) and ids[largest := ids.argmax()] >= size:  # faster than `max`
            shard = self.folder.shards[np.repeat(ranges.shards, ranges.counts)[largest]]
            raise UserError(
                f"{shard.url} holds the id {ids[largest]}, and the tokenizer has {size} entries: the file is damaged, "
                "or was made with another tokenizer"
            )
        return ids.astype(np.int32)

    def _flags(self, ranges: Ranges) -> NDArray[np.bool_]:
        """Return for each of these ids whether it is a target."""
        shards, starts, counts = ranges
        parts = (
            self.read(shard, LOSS, starts[own], counts[own])
            if self.folder.shards[shard].masked
            else b"\1" * sum(counts[own])
            for shard, own in runs(shards)
        )
        return np.frombuffer(b"".join(parts), np.uint8) > 0

    def _bounds(self, shard: int, suffix: str, first: int, stop: int) -> Longs:
        """Return where each of these documents of a file begins, and lastly where they end."""
        low, file = max(0, first - 1), self.folder.shards[shard]
        content = self.read(shard, suffix, [low * ENTRY], [(stop - low) * ENTRY])
        bounds = np.frombuffer(content if first else bytes(ENTRY) + content, "<i8")
        too_far = suffix == INDEX and bounds[-1] > file.size // self.folder.token_size
        if too_far or bounds[0] < 0 or (bounds[1:] < bounds[:-1]).any():
            raise UserError(f"{file.url}{suffix} is damaged: its documents are out of order")
        return bounds

    def read(self, shard: int, suffix: str, starts: Sequence[int], counts: Sequence[int]) -> bytes:
        return open_files()(self, shard, suffix).read(starts, counts)


@cache
def open_files() -> Callable[[Store, int, str], CheckedFile]:
    """Return a function that opens a file of a store, and keeps at most a quarter of the descriptors open."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 256
    keep = lru_cache(min(_OPEN_FILES, max(1, limit // 4)))
    return keep(lambda store, shard, suffix: CheckedFile(store.folder.shards[shard], suffix, scattered=True))


@dataclass(frozen=True)
class StoreLane:
    """A store as the packer takes it. It is opened when the first row is needed."""

    open: Callable[[], Store]
    seed: int
    emptied: tuple[int, ...] = ()  # documents that give no tokens. They keep their numbers, and so the order stays.

    @property
    def window(self) -> tuple[int, int]:
        return _BLOCK_DOCUMENTS, 1 << 62

    @cached_property
    def _store(self) -> Store:
        return self.open()

    def chunks(self, block: BlockStart, document: int) -> Iterator[Chunk]:
        store = self._store
        order = PagedOrder(len(store), _BLOCK_DOCUMENTS, self.seed)
        for start in order.blocks(*block[:2]):
            first = document if start == block[:2] else 0
            if len(numbers := order.numbers(*start)[first:]):
                lengths = store.lengths(places := store.places(numbers))
                if self.emptied:
                    lengths[np.isin(numbers, self.emptied)] = 0
                yield Chunk(BlockStart(*start), first, lengths, partial(store.excerpts, places))
