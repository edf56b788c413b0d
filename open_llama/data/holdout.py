"""Which documents are kept out of training: those of a holdout, and the exact copies of any that are scored.

A document is held out by the hash of its text, so its copies go with it, whatever the seed, the files or the tokenizer.
A token folder has no text, so its copies are found by their ids.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from open_llama.console import progress_bar
from open_llama.data.cache import cached_bytes
from open_llama.data.documents import ids_hash
from open_llama.data.fields import packed, unpacked
from open_llama.data.hub_files import HubPath
from open_llama.data.packing import Longs, runs
from open_llama.data.records import Skipped
from open_llama.data.shards import StoredFile, unchanged_meanwhile, versions
from open_llama.data.shuffling import permuted
from open_llama.data.sizes import other_shards, spread_places
from open_llama.data.store import Ranges, Store
from open_llama.tokenizer.encoding import Encoder, Ids

if TYPE_CHECKING:
    from open_llama.data.text_source import TextSource

ONLY_COPIES = " but copies of validation documents, which are never trained. Validate it on other text"
_REMEMBERED_BYTES = 1_000_000  # smaller files are searched again in no time
_DECODED_BYTES = 32_000_000  # of a token folder, which take some seconds to turn back into text
_MOST_UNDECODED = 10_000  # documents that a larger one holds out. The plan lists them.
_SCANNED_DOCUMENTS, _SCANNED_TOKENS = 1 << 16, 1 << 22  # of a token folder, at a time

Item = TypeVar("Item")
Hashes = NDArray[np.uint64]


def content_hash(text: str) -> int:
    """Return 64 bits that depend on the text alone. Runs' holdouts rest on them, so they can never change."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def is_held_out(value: int, fraction: float) -> bool:
    """Return whether a holdout of this fraction takes the text that has this content hash."""
    return value < fraction * 2**64


@dataclass(frozen=True)
class Filter:
    """Which of a source's texts are kept, by the fields of `TextSource` that have these names. It counts the copies."""

    holdout: float
    held_out: bool
    withheld: frozenset[int]

    def keeps(self, text: str, skipped: Skipped) -> bool:
        if not (self.holdout or self.withheld):
            return True
        if (taken := is_held_out(value := content_hash(text), self.holdout)) or self.held_out:
            return taken == self.held_out
        skipped.copies += (is_copy := value in self.withheld)
        return not is_copy

    def of_all(self, hashes: Hashes, skipped: Skipped) -> NDArray[np.bool_]:
        """Return the same for each of these content hashes."""
        taken = hashes < np.uint64(math.ceil(self.holdout * 2**64))
        if self.held_out:
            return taken
        copies = _among(hashes, _sorted(self.withheld)) & ~taken
        skipped.copies += int(copies.sum())
        return ~(taken | copies)


@lru_cache(4)
def _sorted(hashes: frozenset[int]) -> Hashes:
    return np.sort(np.fromiter(hashes, np.uint64, len(hashes)))


def _among(values: NDArray[np.integer], ordered: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Return `np.isin` for candidates that are in order, which it would sort at every call."""
    return ordered.searchsorted(values, side="right") > ordered.searchsorted(values)


def held_out_numbers(store: Store, fraction: float, encoder: Encoder) -> tuple[int, ...]:
    """Return the documents that a token folder holds out, in the order in which they are scored.

    A small folder is decoded, and holds out just what its text would. Of a large one they are drawn from all over.
    """
    if sum(shard.size for shard in store.folder.shards) > _DECODED_BYTES:
        count = min(max(1, round(fraction * len(store))), _MOST_UNDECODED)
        return tuple(permuted(place, len(store), seed=0) for place in range(count))
    hashes = (content_hash(encoder.decode(each.ids.tolist())) for each in store.documents(range(len(store))))
    return tuple(n for _, n in sorted((value, n) for n, value in enumerate(hashes) if is_held_out(value, fraction)))


def held_out_texts(source: "TextSource", count: int | None) -> list[str]:
    """Return the distinct texts of a holdout that are scored. The cache keeps them, so a resume need not search."""
    rules = replace(source, shards=(), stream=source.stream and source.stream.undealt)
    key = ["packed", repr(rules), count]
    stored = _remembered(source.shards, key, lambda: b"".join(packed(text) + b"\xfe" for text in _drawn(source, count)))
    return list(map(unpacked, stored.split(b"\xfe")[:-1]))


def _remembered(shards: Sequence[StoredFile], key: object, search: Callable[[], bytes]) -> bytes:
    """Return the result of a search through these shards, from the cache if it is sure to be of the same files."""
    lasting = all("://" not in each.url or ((at := HubPath.of(each.url)) and at.pinned) for each in shards)
    if not lasting or sum(shard.size for shard in shards) < _REMEMBERED_BYTES:
        return search()
    files = versions(shards)

    def checked() -> bytes:
        with unchanged_meanwhile(shards, files):
            return search()

    return cached_bytes("holdouts", [files, key], checked)


def _drawn(source: "TextSource", count: int | None) -> list[str]:
    """A source that is read whole gives those with the lowest hashes, which are an even sample in any order.

    Any other gives the first that are found at several places in turn.
    """
    kept: dict[int, str] = {}
    if source.stream is None:
        for text in source.in_order(Skipped(quiet=True)):
            kept.setdefault(content_hash(text), text)
            if count and len(kept) > 2 * count:
                kept = dict(sorted(kept.items())[:count])
        return [text for _, text in sorted(kept.items())[:count]]
    if source.stream.copied:
        lowest = None
        for entries in source.copy.kept(source.filter, Skipped()):
            both = entries if lowest is None else np.concatenate((lowest, entries))
            lowest = both[np.unique(both["hash"], return_index=True)[1][:count]]
        return [] if lowest is None else source.copy.texts(lowest)
    places, skipped = spread_places(source, source.stream.holdout_places), Skipped(quiet=True)
    rest = (text for place in other_shards(source, places) for text in place.documents(source, skipped))
    for text in itertools.chain(in_turn(place.documents(source, skipped) for place in places), rest):
        kept.setdefault(content_hash(text), text)
        if len(kept) == count:
            break
    return list(kept.values())


def in_turn(streams: Iterable[Iterable[Item]]) -> Iterable[Item]:
    """Return an item of each stream in turn, until all have ended."""
    return (item for turn in itertools.zip_longest(*streams) for item in turn if item is not None)


class ScoredIds:
    """The ids of the scored documents, without their end tokens, as they are looked for in stores."""

    def __init__(self, documents: Iterable[Ids]) -> None:
        self._documents = [ids for ids in documents if len(ids)]
        self._hashes = frozenset(map(ids_hash, self._documents))
        self._lengths = np.unique([len(ids) for ids in self._documents])

    @staticmethod
    def _sketches(ids: NDArray[np.integer], starts: Longs, lengths: Longs) -> Longs:
        """Return a number for each range of the ids, from its length and a few of them. It is quick to compare."""
        sketches = lengths.astype(np.int64)
        for quarter in range(5):
            sketches = sketches * 1_000_003 + ids[starts + (lengths - 1) * quarter // 4]
        return sketches

    @cached_property
    def _own_sketches(self) -> Longs:
        lengths = np.array([len(ids) for ids in self._documents])
        return np.sort(self._sketches(np.concatenate(self._documents), lengths.cumsum() - lengths, lengths))

    @cached_property
    def _checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(_sorted(self._hashes).tobytes())

    def copies_in(self, store: Store, name: str) -> tuple[int, ...]:
        """Return the numbers of their copies in a store. That takes a pass over it, so the cache keeps them."""
        if not self._hashes:
            return ()
        key = [repr(replace(store.folder, shards=())), store.kept_before.tolist(), self._checksum]
        found = _remembered(store.folder.shards, key, lambda: json.dumps(list(self._scan(store, name))).encode())
        return tuple(json.loads(found))

    def _scan(self, store: Store, name: str) -> Iterator[int]:
        folder, done = store.folder, 0
        with progress_bar(f"{name}: looking for validation documents", folder.tokens * folder.token_size) as show:
            for first in range(0, len(store), _SCANNED_DOCUMENTS):
                places = store.places(np.arange(first, min(first + _SCANNED_DOCUMENTS, len(store))))
                lengths = store.lengths(places) - 1
                alike = np.flatnonzero(_among(lengths, self._lengths))
                shards, starts = places[alike, 0], places[alike, 1] + (folder.bos is not None)
                for (shard, _), own in runs(zip(shards.tolist(), (starts // _SCANNED_TOKENS).tolist(), strict=True)):
                    begins, counts = starts[own] - starts[own][0], lengths[alike[own]]
                    ids = store.stored(Ranges([shard], [int(starts[own][0])], [int(begins[-1] + counts[-1])]))
                    for index in np.flatnonzero(_among(self._sketches(ids, begins, counts), self._own_sketches)):
                        if ids_hash(ids[begins[index] :][: counts[index]]) in self._hashes:
                            yield first + int(alike[own][index])
                show(done := done + int(lengths.sum() + len(lengths)) * folder.token_size)
