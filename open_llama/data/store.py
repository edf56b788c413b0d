"""Reading a token folder, whether it is the cache's, `prepare`'s or datatrove's. Memory does not grow with the folder.

The documents are numbered through all its files, so their order does not depend on how they are divided into files.
Each epoch shuffles pages of neighbouring documents, takes a block of those pages at a time, and shuffles the block's
documents. A process reads the index of each block, and the ids of its own rows only.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from open_llama.data.documents import Document
from open_llama.data.packing import BlockStart, Chunk, Longs
from open_llama.data.shards import CheckedFile
from open_llama.data.shuffling import hash64, permuted, shuffled_range
from open_llama.data.token_folder import ENTRY, INDEX, LOSS, TEXT_BYTES, TokenFolder
from open_llama.errors import UserError

_BLOCK_DOCUMENTS = 1 << 14
# Small pages mix a sorted folder better, and large ones take fewer reads of a large index.
_PAGES, _SMALLEST_PAGE, _LARGEST_PAGE = 1 << 15, 16, 256
_GAP = 1024  # entries of an index that are read in vain, to save another read
_OPEN_FILES = 512  # over all sources


class Store:
    """The documents of a token folder by their numbers, each closed by `end`. Those that are set `apart` have none."""

    def __init__(self, folder: TokenFolder, end: int, apart: Sequence[int] = ()) -> None:
        self.folder, self._end = folder, end
        self._firsts = np.cumsum([0, *(shard.count for shard in folder.shards)])
        self._kept_before = np.sort(np.array(apart, dtype=np.int64)) - np.arange(len(apart))
        self._dtype = np.dtype(f"<u{folder.token_size}")

    def __len__(self) -> int:
        return int(self._firsts[-1]) - len(self._kept_before)

    def spans(self, numbers: Longs, suffix: str = INDEX) -> Longs:
        """Return a line for each of these documents: its shard, and where it begins and ends there."""
        numbers = numbers + self._kept_before.searchsorted(numbers, side="right")
        order, spans = np.argsort(numbers), np.empty((len(numbers), 3), dtype=np.int64)
        numbers = numbers[order]
        shards = self._firsts.searchsorted(numbers, side="right") - 1
        breaks = np.flatnonzero((np.diff(numbers) > _GAP) | (np.diff(shards) > 0)) + 1
        for low, high in itertools.pairwise([0, *breaks.tolist(), len(numbers)] if len(numbers) else []):
            shard = int(shards[low])
            within = numbers[low:high] - self._firsts[shard] + self.folder.shards[shard].documents[0]
            bounds, within = self._bounds(shard, suffix, int(within[0]), int(within[-1]) + 1), within - within[0]
            spans[order[low:high]] = np.column_stack([shards[low:high], bounds[within], bounds[within + 1]])
        return spans

    def lengths(self, spans: Longs) -> Longs:
        return np.maximum(0, spans[:, 2] - spans[:, 1] + self.folder.added_ids)

    def excerpt(self, spans: Longs, index: int, start: int, stop: int) -> Document:
        """Return a range of the ids of the document that has this line of `spans`."""
        folder, (shard, begins, ends) = self.folder, spans[index].tolist()
        if folder.bos is not None:
            if start == 0 and self.stored(shard, begins, begins + 1)[0] != folder.bos:
                raise UserError(
                    f"{folder.shards[shard].url}: some documents of this folder open with BOS, and some do not"
                )
            begins += 1
        low, high = begins + start, min(begins + stop, ends)
        ids = self.stored(shard, low, high)
        if len(ids) and (largest := int(ids[ids.argmax()])) >= folder.vocab_size:  # faster than `max`
            raise UserError(
                f"{folder.shards[shard].url} holds the id {largest}, and the tokenizer has {folder.vocab_size} "
                "entries: the file is damaged, or was made with another tokenizer"
            )
        ids, targets, lacks_end = ids.astype(np.int32), None, begins + stop > ends
        if lacks_end:
            ids = np.append(ids, np.int32(self._end))
        elif folder.swaps_eos and high == ends and ids[-1] in folder.eos:
            ids[-1] = self._end
        if folder.shards[shard].masked:  # an end token that is added is a target if the token before it is
            flags = np.frombuffer(self._read(shard, LOSS, first := max(0, low - 1), high - first), bool)
            targets = np.append(flags[low - first :], flags[-1:].all()) if lacks_end else flags[low - first :]
        return Document(ids, targets)

    def documents(self, numbers: Sequence[int]) -> Iterator[Document]:
        """Yield these documents whole, with their bytes of text if the folder records those."""
        for first in range(0, len(numbers), _BLOCK_DOCUMENTS):
            chosen = np.array(numbers[first : first + _BLOCK_DOCUMENTS])
            spans, counted = self.spans(chosen), self.folder.tokenizer_checksum
            sizes = np.diff(self.spans(chosen, TEXT_BYTES)[:, 1:])[:, 0].tolist() if counted else itertools.repeat(None)
            for index, (length, size) in enumerate(zip(self.lengths(spans).tolist(), sizes, strict=False)):
                if length:
                    yield self.excerpt(spans, index, 0, length)._replace(text_bytes=size)

    def stored(self, shard: int, start: int, stop: int) -> NDArray[Any]:
        """Return these ids as the file holds them."""
        size = self.folder.token_size
        return np.frombuffer(self._read(shard, "", start * size, (stop - start) * size), self._dtype)

    def _bounds(self, shard: int, suffix: str, first: int, stop: int) -> Longs:
        """Return where each of these documents of a file begins, and lastly where they end."""
        low, file = max(0, first - 1), self.folder.shards[shard]
        content = self._read(shard, suffix, low * ENTRY, (stop - low) * ENTRY)
        bounds = np.frombuffer(content if first else bytes(ENTRY) + content, "<i8")
        too_far = suffix == INDEX and bounds[-1] > file.size // self.folder.token_size
        if too_far or bounds[0] < 0 or (bounds[1:] < bounds[:-1]).any():
            raise UserError(f"{file.url}{suffix} is damaged: its documents are out of order")
        return bounds

    def _read(self, shard: int, suffix: str, start: int, count: int) -> bytes:
        return open_files()(self, shard, suffix).read(start, count)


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

    @property
    def window(self) -> tuple[int, int]:
        return _BLOCK_DOCUMENTS, 1 << 62

    @cached_property
    def _store(self) -> Store:
        return self.open()

    def chunks(self, block: BlockStart, document: int) -> Iterator[Chunk]:
        store = self._store
        page = min(max(_SMALLEST_PAGE, len(store) // _PAGES), _LARGEST_PAGE)
        pages, in_block = -(-len(store) // page), _BLOCK_DOCUMENTS // page
        for epoch in itertools.count(block.epoch):
            seed = hash64(self.seed, "epoch", epoch)
            for number in range(block.number if epoch == block.epoch else 0, -(-pages // in_block)):
                places = range(number * in_block, min((number + 1) * in_block, pages))
                chosen = places if pages <= in_block else [permuted(place, pages, seed) for place in places]
                numbers = (np.array(chosen)[:, None] * page + np.arange(page)).ravel()
                numbers = numbers[numbers < len(store)]
                first = document if (epoch, number) == block[:2] else 0
                if first < len(numbers):
                    spans = store.spans(numbers[shuffled_range(len(numbers), hash64(seed, number))][first:])
                    yield Chunk(BlockStart(epoch, number), first, store.lengths(spans), partial(store.excerpt, spans))
