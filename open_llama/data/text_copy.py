"""The documents of a streamed source, copied into the cache in one pass so that they can be read in any order.

The copy has all documents, whatever is held out, with each one's size and content hash in its index. So the holdout,
the size and the lanes' parts of an epoch all follow from the index, and only text that is used is read again.
"""

import heapq
import itertools
import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from open_llama.console import progress_bar
from open_llama.data.cache import IN_USE_SECONDS, cached, note_use
from open_llama.data.documents import CHUNK_CHARACTERS
from open_llama.data.fields import packed, unpacked
from open_llama.data.holdout import Filter, content_hash
from open_llama.data.packing import BlockStart
from open_llama.data.records import Skipped
from open_llama.data.selection import with_copies
from open_llama.data.shards import file_stamp, unchanged_meanwhile, versions
from open_llama.data.shuffling import PagedOrder, hash64, permutation
from open_llama.data.sizes import TextDigest
from open_llama.errors import UserError

if TYPE_CHECKING:
    from open_llama.data.text_source import TextSource

_TEXT, _INDEX, _SUMMARY = "text", "index", "summary.json"
# An entry of the index: where the document lies, its checksum there, its bytes of text, and its content hash.
_ENTRY = np.dtype([("start", "<u8"), ("size", "<u4"), ("check", "<u4"), ("bytes", "<u4"), ("hash", "<u8")])
_PACKED_ENTRY = struct.Struct("<QIIIQ")
_SCANNED = 1 << 16  # entries at a time
_BLOCK_DOCUMENTS = 1 << 14
_END_BYTES = 4  # of text, which stand for a document's end token
_LANE_DOCUMENTS = 256  # of a block, at least. With fewer, they could not be dealt evenly.
_TRIES = 3

Entries = NDArray[np.void]


class Summary(NamedTuple):
    documents: int
    text_bytes: int
    blank: int
    bad: int
    digest: str  # of the documents, in order
    index_checksum: str
    filtered: int = 0


class TextCopy:
    """A source's copy, which is made if the cache lacks it, also in the middle of a run."""

    def __init__(self, source: "TextSource") -> None:
        self._source = source
        self._open()

    def _open(self) -> None:
        source = self._source
        rules = source.reading.model_dump(mode="json", exclude_defaults=True), source.newline, source.whole_chats
        files = versions(source.shards)
        self._folder, self._stamp, self.summary = cached(
            "tokens", ["packed", files, rules, source.skip_bad_rows], lambda path: self._write(path, files), _verified
        )
        self._noted = time.monotonic()
        if source.stream and source.stream.digest not in (None, self.summary.digest):
            raise source.changed()

    def _write(self, folder: Path, files: list[object]) -> None:
        source, skipped = replace(self._source, holdout=0, held_out=False, withheld=frozenset()), Skipped()
        digest = TextDigest()

        def written(texts: IO[bytes], show: Callable[[float], object]) -> Iterator[tuple[tuple[int, ...], int]]:
            """Write each text once, and yield its entry and its copies."""
            start = done = 0
            for shard in source.shards:
                shown = start
                for _, text, times in source.documents(reader := source.reader(shard), skipped):
                    for _ in range(times):
                        content = digest.add(text)
                    texts.write(stored := packed(text))
                    yield (start, len(stored), zlib.crc32(stored), len(content), content_hash(text)), times
                    if (start := start + len(stored)) > shown + 16 * CHUNK_CHARACTERS:
                        shown = start
                        show(done + shard.weight * (reader.fraction_read() or 0))
                show(done := done + shard.weight)

        documents = text_bytes = 0
        folder.mkdir()
        with (
            unchanged_meanwhile(source.shards, files),
            (folder / _TEXT).open("wb", CHUNK_CHARACTERS) as texts,
            (folder / _INDEX).open("wb") as index,
            progress_bar(f"{source.name}: reading it once", sum(shard.weight for shard in source.shards)) as show,
        ):
            for entry in with_copies(written(texts, show), folder):
                index.write(_PACKED_ENTRY.pack(*entry))
                documents, text_bytes = documents + 1, text_bytes + entry[3]
        counts = documents, text_bytes, skipped.blank, skipped.bad
        summary = Summary(*counts, digest.value, _checksum(folder / _INDEX), skipped.filtered)
        (folder / _SUMMARY).write_text(json.dumps([summary, xxhash.xxh3_64_hexdigest(repr(summary).encode())]))

    def kept(self, kept: Filter, skipped: Skipped) -> Iterator[Entries]:
        """Yield the entries of the documents that the filter keeps, in their order."""
        skipped.blank, skipped.bad = skipped.blank + self.summary.blank, skipped.bad + self.summary.bad
        skipped.filtered += self.summary.filtered
        for first in range(0, self.summary.documents, _SCANNED):
            entries = self.entries(np.arange(first, min(first + _SCANNED, self.summary.documents)))
            yield entries[kept.of_all(entries["hash"], skipped)]

    def entries(self, numbers: NDArray[np.int64]) -> Entries:
        """Return the entries of the documents that have these numbers. Neighbours are read together."""
        order, entries = np.argsort(numbers), np.empty(len(numbers), _ENTRY)
        pages = np.split(numbers[order], np.flatnonzero(np.diff(numbers[order]) > 1) + 1)
        places = [(int(page[0]) * _ENTRY.itemsize, len(page) * _ENTRY.itemsize, None) for page in pages]
        entries[order] = np.frombuffer(b"".join(self._read(_INDEX, places)), _ENTRY)
        return entries

    def texts(self, entries: Entries) -> list[str]:
        return list(map(unpacked, self._read(_TEXT, entries[["start", "size", "check"]].tolist())))

    def _read(self, name: str, places: Sequence[tuple[int, int, int | None]]) -> list[bytes]:
        """Return the bytes at each start and size. Text has checksums, and the index is known by its stamp."""
        if (now := time.monotonic()) > self._noted + IN_USE_SECONDS / 10:
            self._noted = now
            note_use(self._folder)
        for _ in range(_TRIES):
            with suppress(OSError), (self._folder / name).open("rb", buffering=0) as file:
                found = [os.pread(file.fileno(), size, start) for start, size, _ in places]
                if name == _INDEX:
                    if file_stamp(file.fileno()) == self._stamp:
                        return found
                elif all(zlib.crc32(each) == check for each, (*_, check) in zip(found, places, strict=True)):
                    return found
                else:
                    (self._folder / _SUMMARY).unlink()  # so that it is made again
            self._open()
        raise UserError(f"{self._folder} does not keep what is written to it; set HF_ASSETS_CACHE to another folder")


def _checksum(path: Path) -> str:
    checksum = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum.update(block)
    return checksum.hexdigest()


def _verified(folder: Path) -> tuple[Path, tuple[int, ...], Summary]:
    """Return the folder of a copy whose index is whole, the stamp of that, and its summary."""
    stamp, _ = file_stamp(str(folder / _INDEX)), (folder / _TEXT).stat()
    with suppress(ValueError, TypeError):
        fields, checksum = json.loads((folder / _SUMMARY).read_bytes())
        summary = Summary(*fields)
        found = xxhash.xxh3_64_hexdigest(repr(summary).encode()), _checksum(folder / _INDEX)
        if found == (checksum, summary.index_checksum):
            return folder, stamp, summary
    raise OSError(f"{folder} is damaged")


@dataclass(frozen=True)
class CopyLane:
    """Lane `index` of `count`. An epoch comes in blocks from all over the source, each dealt to all the lanes."""

    source: "TextSource"
    seed: int
    index: int = 0
    count: int = 1
    epochs: int | None = None  # None never ends

    def portions(self, start: BlockStart, document: int) -> Iterator[tuple[BlockStart, int, list[str]]]:
        """Yield the texts from a document on, a few at a time, with their block and the number in it of the first."""
        source, copy = self.source, self.source.copy
        size = max(_BLOCK_DOCUMENTS, _LANE_DOCUMENTS * self.count)
        order = PagedOrder(copy.summary.documents, size, hash64(self.seed, source.name))
        for epoch, number in itertools.takewhile(lambda block: block[0] != self.epochs, order.blocks(*start[:2])):
            entries, lanes = _dealt(source.copy, source.filter, order, epoch, number, self.count)
            own = entries[lanes == self.index]
            ends = np.cumsum(own["size"], dtype=np.int64)
            first = document if (epoch, number) == start[:2] else 0
            while first < len(own):
                end = int(ends.searchsorted(ends[first] + CHUNK_CHARACTERS))
                yield BlockStart(epoch, number), first, copy.texts(own[first:end])
                first = end


@lru_cache(16)  # the lanes of a process need the same block at about the same time
def _dealt(
    copy: TextCopy, kept: Filter, order: PagedOrder, epoch: int, number: int, count: int
) -> tuple[Entries, NDArray[np.intp]]:
    """Return the entries of a block, and the lane of each. From the longest down, it is the one with the least text."""
    entries = copy.entries(order.numbers(epoch, number))
    entries = entries[kept.of_all(entries["hash"], Skipped())]
    lanes, sizes = np.zeros(len(entries), dtype=np.intp), entries["bytes"].astype(np.int64)
    loads = [(0, *each) for each in enumerate(permutation(count, hash64(order.seed, "lanes", epoch, number)))]
    longest_first = np.argsort(-sizes, kind="stable")
    for place, size in zip(longest_first.tolist(), sizes[longest_first].tolist(), strict=True) if count > 1 else ():
        load, turn, lanes[place] = loads[0]
        heapq.heapreplace(loads, (load + size + _END_BYTES, turn, loads[0][2]))
    return entries, lanes
