"""A source that is small enough to be tokenized whole: its file in the cache, and the rows that are cut from it.

Each epoch lays the documents end to end in a new order, right after those of the epoch before. That line is cut into
rows, and the rows of each epoch are shuffled. Any row can be found from its number, so a process reads only its own.
Stored cursors point into this order, so it can never change.

The file holds the ids of all documents, then where each document begins and how many ids it has, and lastly the number
of documents. That index is shuffled once, and cut into bundles. An epoch shuffles the bundles, and the documents inside
each, so a process needs memory for the bundles only.
"""

import logging
import os
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from open_llama.data.cache import CachedFile
from open_llama.data.measuring import TextDigest, packed_size
from open_llama.data.order import BlockStart, ShardedText, hash64, permuted, shuffled_range
from open_llama.data.records import Skipped
from open_llama.data.rows import IGNORED, Position, Row, RowRequest, own_slots, window_offset
from open_llama.data.shards import confirmed_stamp
from open_llama.errors import UserError
from open_llama.mixture.policies import Size
from open_llama.sections import Packing
from open_llama.tokenizer.encoding import Encoder, Ids

logger = logging.getLogger(__name__)

_ENCODING = 2  # to be raised when `Encoder` gives other ids, since a resumed run looks its file up by a stored key
_BUNDLE = 1024  # documents
_ID, _ENTRY, _COUNT = 4, 16, 8  # bytes
_ENTRIES_READ_TOGETHER = 256 * _BUNDLE
_CHUNK_CHARACTERS = 1 << 18
_MOST_THREADS = 16
_ANNOUNCED_BYTES = 8_000_000
_SHARDS_CHECKED_EACH_STEP = 8

Longs = NDArray[np.int64]


@dataclass(frozen=True)
class Counted:
    """What the plan stores of a source that has been read whole. It names the source's file in the cache."""

    digest: str  # of the documents, in order
    tokenizer: str  # its `cache_key` at the first launch. A resume has the same ids, if not the same files.
    text_bytes: int
    skipped: int  # blank and bad records


class TokenCache:
    """The tokenized documents of a source. They are tokenized when the first process asks for any."""

    def __init__(self, source: ShardedText, counted: Counted, encoder: Encoder, skip_bad_rows: bool) -> None:
        self.source, self.counted, self._encoder, self._documents = source, counted, encoder, 0
        self.file = CachedFile("tokens", [_ENCODING, counted.digest, counted.tokenizer, skip_bad_rows], self._content)

    @property
    def documents(self) -> int:
        """This is no `cached_property`, which in Python 3.11 would let only one source be tokenized at a time."""
        self._documents = self._documents or int.from_bytes(self.file.read([(-_COUNT, None)])[0], "little")
        return self._documents

    def entries(self, first: int, count: int) -> Longs:
        """Return a line for each of these documents in the index: where its ids begin, and how many they are."""
        start, stop = (-_COUNT - _ENTRY * max(0, self.documents - each) for each in (first, first + count))
        return np.frombuffer(self.file.read([(start, stop)])[0], "<i8").reshape(-1, 2)

    def targets(self) -> Iterator[Longs]:
        """Yield the number of targets of every document in the index, some bundles at a time."""
        for first in range(0, self.documents, _ENTRIES_READ_TOGETHER):
            yield self.entries(first, _ENTRIES_READ_TOGETHER)[:, 1] + 1

    def size(self, packing: Packing, length: int) -> Size:
        sums = [(int(each.sum()), int(np.minimum(each, length).sum())) for each in self.targets()]
        tokens, uncut = map(sum, zip(*sums, strict=True))
        return packed_size(tokens, uncut, self.documents, packing, length, len(self.source.shards))

    def _content(self) -> Iterator[bytes]:
        if self.counted.text_bytes >= _ANNOUNCED_BYTES:
            logger.info("%s: tokenizing %.0f MB of text, once", self.source.name, self.counted.text_bytes / 1e6)
        lengths = array("q")
        for documents in _encoded(self._chunks(), self._encoder):
            lengths.extend(map(len, documents))
            yield np.concatenate(documents, dtype="<i4").tobytes()
        counts = np.frombuffer(lengths, np.int64)
        starts, order = np.cumsum(counts) - counts, shuffled_range(len(counts), seed=0)
        for first in range(0, len(counts), _ENTRIES_READ_TOGETHER):
            chosen = order[first : first + _ENTRIES_READ_TOGETHER]
            yield np.stack([starts[chosen], counts[chosen]], axis=1, dtype="<i8").tobytes()
        yield len(counts).to_bytes(_COUNT, "little")

    def _chunks(self) -> Iterator[list[str]]:
        source, digest, chunk, characters = self.source, TextDigest(), [], 0
        for shard in source.shards:
            for _, text in source.documents(source.reader(shard), Skipped(quiet=True)):
                digest.add(text)
                chunk.append(text)
                if (characters := characters + len(text)) >= _CHUNK_CHARACTERS:
                    yield chunk
                    chunk, characters = [], 0
        if digest.value != self.counted.digest:
            raise UserError(
                f"data.sources.{source.name}: its text has changed since the run began. Put the original back and "
                "run the same command again, or start anew in another output_dir"
            )
        if chunk:
            yield chunk


def _encoded(chunks: Iterable[list[str]], encoder: Encoder) -> Iterator[list[Ids]]:
    """Tokenize on threads, since a loader's worker has lost the tokenizer's own, and a book keeps only one busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, pending = min(cores + 1, _MOST_THREADS), deque[Future[list[Ids]]]()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in chunks:
            pending.append(pool.submit(encoder, chunk))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


class _Epoch(NamedTuple):
    number: int
    seed: int
    bundles: NDArray[np.intp]  # in this epoch's order
    targets: Longs  # before each of them, and lastly of all
    documents: Longs  # likewise


class _Excerpt(NamedTuple):
    """Consecutive targets of one document."""

    start: int  # where the document's ids begin in the file
    ids: int  # how many it has
    cut: int  # targets before the window that is trained in this epoch
    offset: int  # targets of the document, or of that window, that are in an earlier row
    targets: int


class CachedRows:
    """The `RowReader` of cached text, which has one lane."""

    def __init__(self, cache: TokenCache, request: RowRequest) -> None:
        self._cache, self._request, self._length = cache, request, request.length
        self._taken = request.start.get(0, Position()).row  # by all processes
        self._last_epoch: _Epoch | None = None
        self._last_bundle: tuple[tuple[int, int], Longs, Longs] | None = None
        self._unchecked = deque(shard for shard in cache.source.shards if "://" not in shard.url)

    def read(self, slots: range) -> list[tuple[int, Row]]:
        # The cache would go on giving the right rows after a file has changed, but the run could not be resumed.
        for _ in range(min(len(self._unchecked), _SHARDS_CHECKED_EACH_STEP)):
            confirmed_stamp(self._unchecked[0])
            self._unchecked.rotate(-1)
        first = self._taken - slots.start
        self._taken += len(slots)
        excerpts = self._padded if self._request.packing == "pad" else self._packed
        return [(slot, self._row(excerpts(first + slot))) for slot in own_slots(slots, self._request)]

    def moved(self) -> dict[int, Position]:
        tokens, skipped = self._taken * self._length, self._cache.counted.skipped
        if self._request.packing == "pad":
            epoch, place, document = self._document(self._taken)
            tokens = epoch.number * self._epoch_targets + int(
                epoch.targets[place] + self._bundle(epoch, place)[1][document]
            )
        block = BlockStart(skipped=skipped and skipped * -(-tokens // self._epoch_targets))  # in each epoch begun
        return {0: Position(block, tokens=tokens, row=self._taken)}

    def _trained(self, targets: Longs) -> Longs:
        """Return how many of each document's targets an epoch trains."""
        return targets if self._request.packing == "concat" else np.minimum(targets, self._length)

    @cached_property
    def _bundle_targets(self) -> Longs:
        parts = (self._trained(each) for each in self._cache.targets())
        return np.concatenate([np.add.reduceat(each, range(0, len(each), _BUNDLE)) for each in parts])

    @cached_property
    def _epoch_targets(self) -> int:
        return int(self._bundle_targets.sum())

    def _epoch(self, number: int) -> _Epoch:
        if self._last_epoch is None or self._last_epoch.number != number:
            seed = hash64(self._request.seed, self._cache.source.name, "epoch", number)
            order = shuffled_range(len(self._bundle_targets), seed)
            documents = np.minimum(_BUNDLE, self._cache.documents - order * _BUNDLE)
            self._last_epoch = _Epoch(number, seed, order, _bounds(self._bundle_targets[order]), _bounds(documents))
        return self._last_epoch

    def _bundle(self, epoch: _Epoch, place: int) -> tuple[Longs, Longs]:
        """Return the entries of an epoch's bundle at this place, shuffled, and the bundle's targets before each."""
        if self._last_bundle is None or self._last_bundle[0] != (epoch.number, place):
            entries = self._cache.entries(int(epoch.bundles[place]) * _BUNDLE, _BUNDLE)
            entries = entries[shuffled_range(len(entries), hash64(epoch.seed, place))]
            self._last_bundle = (epoch.number, place), entries, _bounds(self._trained(entries[:, 1] + 1))
        return self._last_bundle[1:]

    def _document(self, number: int) -> tuple[_Epoch, int, int]:
        """Return the epoch of a document by its number over all epochs, its bundle's place, and its place in that."""
        epoch, within = self._epoch(number // self._cache.documents), number % self._cache.documents
        place = int(epoch.documents.searchsorted(within, side="right")) - 1
        return epoch, place, within - int(epoch.documents[place])

    def _padded(self, number: int) -> list[_Excerpt]:
        epoch, place, document = self._document(number)
        start, ids = self._bundle(epoch, place)[0][document].tolist()
        return [_Excerpt(start, ids, 0, 0, min(ids + 1, self._length))]

    def _packed(self, number: int) -> list[_Excerpt]:
        """Return what a row holds, by its number over all epochs. A row that spans two epochs stays between them."""
        length, total = self._length, self._epoch_targets
        epoch = self._epoch(number * length // total)
        first, end = -(-epoch.number * total // length), (epoch.number + 1) * total // length
        if number < end:
            number = first + permuted(number - first, end - first, epoch.seed)
        excerpts, target, stop = [], number * length, (number + 1) * length
        while target < stop:
            epoch, within = self._epoch(target // total), target % total
            place = int(epoch.targets.searchsorted(within, side="right")) - 1
            entries, bounds = self._bundle(epoch, place)
            low = within - int(epoch.targets[place])
            high = min(low + stop - target, int(bounds[-1]))
            one, last = (bounds.searchsorted((low, high - 1), side="right") - 1).tolist()
            spans = zip(bounds[one : last + 1].tolist(), bounds[one + 1 : last + 2].tolist(), strict=True)
            for (start, ids), (begins, ends) in zip(entries[one : last + 1].tolist(), spans, strict=True):
                cut = window_offset(hash64(epoch.seed, "window", start), ids + 1, length) if ids >= ends - begins else 0
                excerpts.append(_Excerpt(start, ids, cut, max(0, low - begins), min(ends, high) - max(begins, low)))
            target += high - low
        return excerpts

    def _row(self, excerpts: list[_Excerpt]) -> Row:
        delimiters, length = self._request.delimiters, self._length
        eos, spans, counts = delimiters.eos.to_bytes(_ID, "little"), [], [each.targets for each in excerpts]
        for start, ids, cut, offset, count in excerpts:  # one that goes on with a document needs the id before it too
            spans.append((_ID * (start + cut + offset - bool(offset)), _ID * (start + min(cut + offset + count, ids))))
        parts = [] if excerpts[0].offset else [delimiters.start.to_bytes(_ID, "little")]
        for content, (_, ids, cut, offset, count) in zip(self._cache.file.read(spans), excerpts, strict=True):
            parts += (content, eos) if cut + offset + count > ids else (content,)
        line, openings = np.frombuffer(b"".join(parts), "<i4"), _bounds(np.array(counts))
        filled, row = len(line) - 1, np.empty((3, length), dtype=np.int32)
        inputs, targets, positions = row
        inputs[:filled], inputs[filled:], targets[:filled], targets[filled:] = (
            line[:-1],
            delimiters.pad,
            line[1:],
            IGNORED,
        )
        inputs[openings[0 if delimiters.start_opens_rows else 1 : -1]] = delimiters.start
        positions[:] = np.arange(length)
        positions[:filled] -= np.repeat(openings[:-1], counts)
        return Row(inputs, targets, positions)


def _bounds(lengths: NDArray[np.int64]) -> Longs:
    """Return where each of these lengths begins if they are laid end to end, and lastly where they end."""
    return np.concatenate(([0], np.cumsum(lengths)))
