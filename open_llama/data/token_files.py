"""Reading the files of a token folder: their documents, and the rows that their text would have given.

`X.ds` holds little-endian ids, `X.ds.index` the end of each document in tokens, and `X.ds.metadata` the line
`tokenizer|token size`. Ours add `X.ds.bytes`, the end of each document in bytes of text.
"""

import itertools
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from open_llama.data.order import hash64, permuted
from open_llama.data.rows import Position, Row, RowRequest, own_slots
from open_llama.data.shards import CheckedFile, StoredFile
from open_llama.data.source import TokenDocument
from open_llama.errors import UserError

INDEX, METADATA, TEXT_BYTES = ".index", ".metadata", ".bytes"
ENTRY = 8  # bytes of an item in `.index` and `.bytes`
_PAGE = 256  # documents whose entries of the index are read together
_KEPT_PAGE_STARTS = 512  # all of them, in a file that `tokenize` wrote
_OPEN_FILES = 256  # over all sources; each takes two descriptors


@dataclass(frozen=True)
class TokenShard(StoredFile):
    """A `.ds` file, or a range of its documents."""

    documents: tuple[int, int]  # the first that is read, and the one after the last
    tokens: int  # stored for those

    @property
    def count(self) -> int:
        return self.documents[1] - self.documents[0]

    @property
    def paths(self) -> list[str]:
        return [self.url, self.url + INDEX]


@dataclass(frozen=True)
class TokenFiles:
    """The files of a token folder, and how to read them. The last four fields are set once the tokenizer is known."""

    name: str
    folder: str
    shards: tuple[TokenShard, ...]
    token_size: int  # bytes
    tokenizer: str | None  # as the folder names it
    tokenizer_checksum: Annotated[str | None, Field(alias="fingerprint")]  # None if plain datatrove wrote the folder
    vocab_size: int = 0
    bos: int | None = None  # the id that every document opens with
    eos: tuple[int, ...] = ()  # the ids that documents were found to end with; empty where they have no EOS
    swaps_eos: bool = False  # whether the run ends documents with another token

    @property
    def documents(self) -> int:
        return sum(shard.count for shard in self.shards)

    @property
    def added_targets(self) -> int:
        """How many more targets than stored tokens a document has. A missing EOS is added, and BOS is no target."""
        return (not self.eos) - (self.bos is not None)

    @property
    def targets(self) -> int:
        return sum(shard.tokens for shard in self.shards) + self.added_targets * self.documents

    def rows_per_epoch(self, length: int) -> int:
        """Targets that fill no last row are left out. A folder that is shorter than one row is repeated to fill it."""
        return max(1, self.targets // length)


class TokenRows:
    """The `RowReader` of a token folder, which has one lane. Its memory does not grow with the folder.

    The targets of all files are cut into rows once, and each epoch takes those rows in a new order. Any row can be
    found from its number, so a process reads only its own.
    """

    def __init__(self, source: TokenFiles, request: RowRequest) -> None:
        self.source, self._request, self._length = source, request, request.length
        self._open = request.shared.setdefault("open_token_file", _file_cache())
        targets = (shard.tokens + source.added_targets * shard.count for shard in source.shards)
        self._starts = [0, *itertools.accumulate(targets)]
        self._rows = source.rows_per_epoch(request.length)
        self._places = np.arange(request.length, dtype=np.int32)
        self._taken = request.start.get(0, Position()).tokens // request.length  # by all processes
        self._epoch = self._order = -1

    def read(self, slots: range) -> list[tuple[int, Row]]:
        request, first = self._request, self._taken - slots.start
        self._taken += len(slots)
        return [(slot, self._row(first + slot)) for slot in own_slots(slots, request)]

    def moved(self) -> dict[int, Position]:
        return {0: Position(tokens=self._taken * self._length)}

    def _row(self, number: int) -> Row:
        """Return a row by its number over all epochs. It is little copying, so the NumPy calls decide the speed."""
        length, delimiters = self._length, self._request.delimiters
        epoch, place = divmod(number, self._rows)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, hash64(self._request.seed, self.source.name, "rows", epoch)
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


def _file_cache() -> Callable[[TokenRows, int], "TokenFile"]:
    """Return a function that opens a shard, and keeps at most a quarter of the process's descriptors open."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 256
    cache = lru_cache(min(_OPEN_FILES, max(1, limit // 8)))
    return cache(lambda rows, shard: TokenFile(rows.source, rows.source.shards[shard]))


class TokenFile:
    """One shard, with its ids and its index open."""

    def __init__(self, source: TokenFiles, shard: TokenShard) -> None:
        self._source, self._shard = source, shard
        self._tokens, self._index = CheckedFile(shard, scattered=True), CheckedFile(shard, INDEX, scattered=True)
        self._dtype, self._length = np.dtype(f"<u{source.token_size}"), shard.size // source.token_size
        self._pages = range(0, shard.documents[1], _PAGE)
        # It holds no reference to `self`, so the files close as soon as this object is dropped.
        self._first_target = lru_cache(_KEPT_PAGE_STARTS)(partial(_first_target, self._index, source.added_targets))

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        """Return these ids as the file holds them."""
        size = self._source.token_size
        return np.frombuffer(self._tokens.read(start * size, (stop - start) * size), self._dtype)

    def span(self, document: int) -> tuple[int, int]:
        """Return where a document's stored ids begin and end."""
        start, end = _bounds(self._index, document, document + 1).tolist()
        if not 0 <= start <= end <= self._length:
            raise self._damaged_index()
        return start, end

    def targets(self, start: int, stop: int, eos: int) -> tuple[NDArray[Any], list[int]]:
        """Return a range of the file's targets, which may be read-only, and where documents begin in that range."""
        source, added = self._source, self._source.added_targets
        first, bounds = self._documents_over(start, stop)
        if source.eos and source.bos is None and not source.swaps_eos:
            return self._checked(self.stored(start, stop)), [each - start for each in bounds if start <= each < stop]
        stored_starts, stored_ends = np.array(bounds[:-1]), np.array(bounds[1:])
        starts = stored_starts + added * np.arange(first, first + len(stored_starts))
        if (stored_ends - stored_starts + added < 0).any():
            raise self._damaged_index()
        places = np.arange(start, stop)
        document = starts.searchsorted(places, side="right") - 1
        places += (stored_starts - starts)[document] + (source.bos is not None)
        low = max(0, int(places[0]) - 1)  # with the BOS before the first target
        stored = self.stored(low, min(int(places[-1]) + 1, self._length))
        if source.bos is not None:
            opening = self.stored(bounds[0], bounds[0] + 1)[0]  # the first document may begin long before
            if opening != source.bos or (stored.take(stored_starts[1:] - low, mode="clip") != source.bos).any():
                raise UserError(f"{self._shard.url}: some documents of this folder open with BOS, and some do not")
        targets = self._checked(stored.take(places - low, mode="clip")).astype(np.int32)
        targets[places == stored_ends[document]] = eos  # the place after a document that has none
        if source.swaps_eos:
            targets[(places == stored_ends[document] - 1) & np.isin(targets, source.eos)] = eos
        return targets, (starts[starts >= start] - start).tolist()

    def documents(self) -> Iterator[TokenDocument]:
        source, shard = self._source, self._shard
        sizes = CheckedFile(shard, TEXT_BYTES) if source.tokenizer_checksum else None
        for document in range(*shard.documents):
            ids = self.stored(*self.span(document))
            end = len(ids) - (len(ids) > 0 and int(ids[-1]) in source.eos)
            size = None if sizes is None else int(np.diff(_bounds(sizes, document, document + 1))[0])
            yield TokenDocument(self._checked(ids[int(source.bos is not None) : end]).astype(np.int32), size)

    def _documents_over(self, start: int, stop: int) -> tuple[int, list[int]]:
        """Return the first document that holds one of these targets, and the stored bounds of all that do."""
        pages = self._pages
        page = after = bisect_right(pages, start, key=self._first_target) - 1
        while after < len(pages) and self._first_target(pages[after]) < stop:  # a row seldom leaves its first page
            after += 1
        low, high = page * _PAGE, min(after * _PAGE, self._shard.documents[1])
        starts = stored = _bounds(self._index, low, high)
        if added := self._source.added_targets:
            starts = stored + added * np.arange(low, high + 1)
        first, end = starts.searchsorted((start, stop - 1), side="right").tolist()
        bounds = stored[first - 1 : end + 1].tolist()
        if not 0 < first <= end < len(stored) or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > self._length:
            raise self._damaged_index()
        return low + first - 1, bounds

    def _checked(self, ids: NDArray[Any]) -> NDArray[Any]:
        if len(ids) and (largest := int(ids[ids.argmax()])) >= self._source.vocab_size:  # faster than `max`
            raise UserError(
                f"{self._shard.url} holds the id {largest}, and the tokenizer has {self._source.vocab_size} entries: "
                "the file is damaged, or was made with another tokenizer"
            )
        return ids

    def _damaged_index(self) -> UserError:
        return UserError(f"{self._shard.url}{INDEX} is damaged: its documents are out of order")


def _bounds(ends: CheckedFile, first: int, stop: int) -> NDArray[Any]:
    """Return where each of these documents begins, and where the last one ends, from an `.index` or a `.bytes` file."""
    if first == 0:
        return np.frombuffer(bytes(ENTRY) + ends.read(0, stop * ENTRY), "<i8")
    return np.frombuffer(ends.read((first - 1) * ENTRY, (stop - first + 1) * ENTRY), "<i8")


def _first_target(index: CheckedFile, added: int, document: int) -> int:
    return int(_bounds(index, document, document)[0]) + added * document
