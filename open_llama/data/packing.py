"""The packer, which cuts the documents of any source into rows.

A lane gives its documents in a shuffled order, epoch after epoch. The packer lays them end to end, takes a window of
them, cuts that into rows and shuffles those, so that a book does not fill one step after another. What fills no last
row opens the next window. That takes only the documents' lengths, and ids are read for the rows that are asked for.

A document's targets are its ids. Its inputs are a start token, and then all its ids but the last.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import sub
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from open_llama.data.documents import IGNORED, Document
from open_llama.data.shuffling import hash64, permuted
from open_llama.sections import Packing
from open_llama.tokenizer.encoding import Ids
from open_llama.tokenizer.run_tokenizer import Delimiters

Longs = NDArray[np.int64]
Item = TypeVar("Item")

_TAKES_AT_ONCE = 4


class Row(NamedTuple):
    input_ids: Ids
    shift_labels: Ids
    position_ids: Ids


def document_spans(shift_labels: Ids, position_ids: Ids) -> list[tuple[int, int]]:
    """Return where each document of a row begins, and where its last target ends. One with no target is left out."""
    bounds = [*np.flatnonzero(position_ids == 0).tolist(), len(position_ids)]
    targets = ((first, np.flatnonzero(shift_labels[first:end] != IGNORED)) for first, end in itertools.pairwise(bounds))
    return [(first, first + int(places[-1]) + 1) for first, places in targets if len(places)]


def runs(items: Iterable[Item]) -> Iterator[tuple[Item, slice]]:
    """Yield each stretch of equal neighbours, with their value."""
    end = 0
    for item, run in itertools.groupby(items):
        yield item, slice(end, end := end + len(list(run)))


class BlockStart(NamedTuple):
    """Where a block begins: the documents of a lane that are shuffled together. A store needs the first two fields."""

    epoch: int = 0
    number: int = 0  # of the block within its epoch
    piece: int = 0  # which of the lane's shards, in the order of this epoch
    record: int = 0  # in that shard
    skipped: int = 0  # blank and bad records before it, over all epochs
    copies: int = 0  # of validation documents, counted in the same way
    others: tuple[tuple[int, int], ...] = ()  # the piece and the record in each further shard that is being read


class Position(NamedTuple):
    """Where a lane stands. It counts documents and tokens, and so names the same text under any length of row."""

    block: BlockStart = BlockStart()  # with the next two fields, the first token of the window
    document: int = 0  # in the shuffled block
    offset: int = 0  # tokens of that document that lie in earlier windows
    tokens: int = 0  # that the lane has given in all
    taken: tuple[tuple[int, int], ...] = ()  # each length that the window was cut by, and the tokens that it gave then


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive documents of a shuffled block."""

    block: BlockStart
    first: int  # the number of its first document in the block
    lengths: Longs
    # Takes the indices of some documents, and a start and a stop in each. Gives those tokens end to end.
    read: Callable[[list[int], list[int], list[int]], Document]


class Lane(Protocol):
    """Documents in the order in which they are packed: those of a store, or a part of those of a stream."""

    @property
    def seed(self) -> int: ...

    @property
    def window(self) -> tuple[int, int]:
        """The most documents and the most tokens whose rows are shuffled together."""

    def chunks(self, block: BlockStart, document: int) -> Iterator[Chunk]:
        """Yield the documents from this one on."""


class Packer:
    """The rows of a lane from a position on. If the caller wants `every_row`, some are made ahead, which is faster."""

    def __init__(
        self, lane: Lane, delimiters: Delimiters, packing: Packing, length: int, start: Position, every_row: bool
    ) -> None:
        self._lane, self._delimiters, self._packing, self._length = lane, delimiters, packing, length
        self._start, self._windows = start, self._windows_from(start)
        self._window: _Window | None = None
        self._taken = 0  # rows of that window
        self._tokens, self._takes_at_once = start.tokens, _TAKES_AT_ONCE if every_row else 1
        self._made: list[Row] = []

    @property
    def position(self) -> Position:
        window = self._window
        if window is None:
            return self._start
        if window.padded or self._taken == window.rows:
            return window.place_after(self._taken)._replace(tokens=self._tokens)
        taken = (*window.start.taken, (self._length, self._taken * self._length))
        return Position(*window.start[:3], self._tokens, taken)

    def take(self, count: int, wanted: Sequence[int]) -> list[Row]:
        """Move on by `count` rows, and return those whose numbers among them are `wanted`."""
        rows: list[Row] = []
        done = 0
        while done < count and (window := self._unfinished_window()):
            first, step = self._taken - done, min(count - done, window.rows - self._taken)
            if numbers := [first + each for each in wanted[len(rows) : bisect_left(wanted, done + step)]]:
                if len(self._made) < len(numbers):
                    ahead = range(numbers[-1] + 1, window.rows)[: (self._takes_at_once - 1) * len(numbers)]
                    self._made += self._rows(window, [*numbers[len(self._made) :], *ahead])
                rows, self._made = rows + self._made[: len(numbers)], self._made[len(numbers) :]
            self._tokens += window.tokens_in(self._taken + step) - window.tokens_in(self._taken)
            self._taken, done = self._taken + step, done + step
        return rows

    def _unfinished_window(self) -> "_Window | None":
        while self._window is None or self._taken >= self._window.rows:
            if (following := next(self._windows, None)) is None:
                return None
            self._window, self._taken = following
        return self._window

    def _windows_from(self, start: Position) -> Iterator[tuple["_Window", int]]:
        """Yield each window, with the number of its rows that were given before `start`."""
        lengths = [*(length for length, _ in start.taken), self._length]
        windows = _windows(self._lane, start._replace(taken=()), self._packing, lengths[0])
        if (window := next(windows, None)) is None:
            return
        given = 0
        for (length, tokens), following in zip(start.taken, lengths[1:], strict=True):
            window, given = (window, tokens // length) if following == length else (window.rest(tokens, following), 0)
        yield window, given
        if lengths[0] != self._length:
            windows = _windows(self._lane, window.end, self._packing, self._length)
        yield from ((window, 0) for window in windows)

    def _rows(self, window: "_Window", numbers: list[int]) -> list[Row]:
        """Make several rows at once, since the calls of NumPy cost more than the copying."""
        delimiters, length = self._delimiters, self._length
        (chunks, origins, indices, starts, stops), row_ends = window.excerpts(numbers)
        counts = list(map(sub, stops, starts))
        *firsts, total = bounds = [0, *itertools.accumulate(counts)]
        # Where a document goes on, the first input is the id before the excerpt. Those ids are read last.
        going_on = list(itertools.compress(itertools.count(), map(sub, starts, origins)))
        for column, values in ((chunks, chunks), (indices, indices), (stops, starts)):
            column += [values[each] for each in going_on]
        starts += [starts[each] - 1 for each in going_on]
        read = Document.joined([chunk.read(indices[own], starts[own], stops[own]) for chunk, own in runs(chunks)])

        columns, places = np.empty((3, total), dtype=np.int32), np.array(firsts, dtype=np.int32)
        inputs, targets, positions = columns
        inputs[1:], inputs[places], targets[:] = read.ids[: total - 1], delimiters.start, read.labels[:total]
        inputs[[firsts[each] for each in going_on]] = read.ids[total:]
        np.subtract(np.arange(total, dtype=np.int32), places.repeat(counts), out=positions)
        if total == len(numbers) * length:
            rows = columns.reshape(3, -1, length)
        else:
            rows = np.empty((3, len(numbers), length), dtype=np.int32)
            rows[0], rows[1], rows[2] = delimiters.pad, IGNORED, np.arange(length)
            filled = np.diff([bounds[end] for end in row_ends], prepend=0)
            rows[:, np.arange(length) < filled[:, None]] = columns
        if delimiters.start_opens_rows:
            rows[0, :, 0] = delimiters.start
        return list(map(Row, *rows))


# The columns of a line's table, which has an entry for each excerpt of a document. `_ORIGIN` is the token from which
# the document is trained in this epoch, and the excerpt has its tokens from `_START` to `_STOP`.
_EPOCH, _ORIGIN, _INDEX, _START, _STOP = range(5)


@dataclass(frozen=True)
class _Line:
    """Excerpts of documents, laid end to end."""

    chunks: NDArray[np.object_]  # of each excerpt
    table: Longs
    slot: int = 0  # the room that each takes, if they are padded

    @classmethod
    def of(cls, chunk: Chunk, packing: Packing, length: int, seed: int) -> "_Line":
        """Lay out a chunk. Except under `concat`, a document that is longer than a row is cut to a row."""
        lengths, table = chunk.lengths, np.zeros((len(chunk.lengths), 5), dtype=np.int64)
        table[:, _EPOCH], table[:, _INDEX] = chunk.block.epoch, np.arange(len(lengths))
        for index in np.flatnonzero(lengths > length).tolist() if packing == "window" else ():
            # The excerpt is the document's beginning in a quarter of the cases, and otherwise lies anywhere.
            draw, quarter = divmod(hash64(seed, "window", *chunk.block[:2], chunk.first + index), 4)
            table[index, _ORIGIN] = table[index, _START] = quarter and draw % (int(lengths[index]) - length + 1)
        table[:, _STOP] = table[:, _ORIGIN] + (lengths if packing == "concat" else np.minimum(lengths, length))
        chunks = np.empty(len(lengths), dtype=object)
        chunks.fill(chunk)
        return cls(chunks, table, length if packing == "pad" else 0)

    @cached_property
    def bounds(self) -> Longs:
        """Where each excerpt begins in the line, and lastly where the line ends."""
        return np.arange(len(self.table) + 1) * self.slot if self.slot else self.tokens_before

    @cached_property
    def tokens_before(self) -> Longs:
        return np.concatenate(([0], np.cumsum(self.table[:, _STOP] - self.table[:, _START])))

    @cached_property
    def length(self) -> int:
        return self.bounds.item(-1)

    def at(self, place: int) -> int:
        """Return which excerpt lies at this place of the line."""
        return int(self.bounds.searchsorted(place, side="right")) - 1

    def between(self, start: int, stop: int) -> "_Line":
        first, last = self.at(start), self.at(stop - 1) if stop > start else -1
        table = self.table[first : last + 1].copy()
        if len(table) and not self.slot:
            table[0, _START] += start - self.bounds[first]
            table[-1, _STOP] -= self.bounds[last + 1] - stop
        return _Line(self.chunks[first : last + 1], table, self.slot)

    @staticmethod
    def joined(lines: list["_Line"]) -> "_Line":
        """Return the lines end to end, without empty excerpts."""
        chunks, table = np.concatenate([line.chunks for line in lines]), np.concatenate([line.table for line in lines])
        kept = table[:, _STOP] > table[:, _START]
        return _Line(chunks[kept], table[kept], lines[-1].slot)

    def window_end(self, length: int, documents: int, tokens: int) -> int | None:
        """Return where the line's first window ends, or None if that depends on the documents that follow.

        A window has a row at least, and otherwise ends with the epoch of that row.
        """
        if self.length < length:
            return None
        first_row, epochs = self.at(length - 1), self.table[:, _EPOCH]
        of_epoch = int(epochs.searchsorted(epochs[first_row], side="right"))
        most, tokens = max(documents, first_row + 1), max(tokens, length)
        is_known = of_epoch < len(epochs) or most <= len(epochs) or tokens <= self.length
        return min(int(self.bounds[min(most, of_epoch)]), tokens) if is_known else None


@dataclass(frozen=True)
class _Window:
    """A line that is cut into rows of `length`, which are given in a shuffled order."""

    line: _Line
    length: int
    start: Position
    end: Position  # where the next window begins
    seed: int

    @property
    def padded(self) -> bool:
        return bool(self.line.slot)

    @cached_property
    def rows(self) -> int:
        return -(-self.line.length // self.length)

    def tokens_in(self, rows: int) -> int:
        return int(self.line.tokens_before[rows]) if self.padded else rows * self.length

    def place_after(self, rows: int) -> Position:
        """Return the first token that these rows leave. Unless they are padded, they must be all."""
        return self.end if rows == self.rows else _place_after(self.line, rows - 1)

    def row_start(self, number: int) -> int:
        """The first row stays first, since it may end an epoch. Padded rows are whole documents, shuffled already."""
        shuffled = number and not self.padded
        return self.length * (1 + permuted(number - 1, self.rows - 1, self.seed) if shuffled else number)

    def excerpts(self, numbers: list[int]) -> tuple[list[list[Any]], list[int]]:
        """Return the excerpts of these rows, and how many there are up to the end of each row.

        They come as lists: of their chunks, and then of each column from `_ORIGIN` on.
        """
        line, row_ends = self.line, []
        columns: list[list[Any]] = [[] for _ in range(5)]
        chunks, _, _, starts, stops = columns
        for low in map(self.row_start, numbers):
            high, before = min(low + self.length, line.length), len(chunks)
            first, last = line.bounds.searchsorted((low, high - 1), side="right").tolist()
            held = line.chunks[first - 1 : last].tolist(), *line.table[first - 1 : last, _ORIGIN:].T.tolist()
            for column, values in zip(columns, held, strict=True):
                column += values
            starts[before] += low - line.bounds.item(first - 1)
            stops[-1] -= line.bounds.item(last) - high
            row_ends.append(len(chunks))
        return columns, row_ends

    def rest(self, tokens: int, length: int) -> "_Window":
        """Return what is left after so many tokens, cut by another length. What fills no last row is passed over."""
        starts = sorted(map(self.row_start, range(tokens // self.length, self.rows)))
        stretches = runs(start - number * self.length for number, start in enumerate(starts))  # of neighbouring rows
        line = _Line.joined([self.line.between(starts[own][0], starts[own][-1] + self.length) for _, own in stretches])
        start = self.start._replace(taken=(*self.start.taken, (self.length, tokens)))
        return _Window(line.between(0, line.length // length * length), length, start, self.end, self.seed)


def _windows(lane: Lane, start: Position, packing: Packing, length: int) -> Iterator[_Window]:
    """Yield the lane's windows from a place on. Only the last of a lane that ends may have a row that is not full."""
    lines = (_Line.of(chunk, packing, length, lane.seed) for chunk in lane.chunks(start.block, start.document))
    if (line := next(lines, None)) is None:
        return
    offset = (
        start.offset if (line.chunks[0].block[:2], line.chunks[0].first) == (start.block[:2], start.document) else 0
    )
    line = _Line.joined([line])
    while line.length < offset:
        line, offset = _Line.joined([next(lines)]), offset - line.length
    line = line.between(offset, line.length)
    while True:
        while (end := line.window_end(length, *lane.window)) is None and (following := next(lines, None)):
            line = _Line.joined([line, following])
        if not (end := end // length * length if end else line.length):
            return
        head, line = line.between(0, end), line.between(end, line.length)
        seed = hash64(lane.seed, "rows", *start.block[:2], start.document, start.offset)
        yield (window := _Window(head, length, start, _place_after(head, -1), seed))
        start = window.end


def past_whole_epochs(lane: Lane, packing: Packing, length: int, rows: int) -> tuple[Position, int]:
    """Return a place in a store from which few of its first `rows` are left to be taken, and how many those are.

    An epoch's last window ends at the same token wherever the packer began, so over one epoch is left.
    """
    room = tokens = 0
    for chunk in itertools.takewhile(lambda chunk: chunk.block.epoch == 0, lane.chunks(BlockStart(), 0)):
        line = _Line.joined([_Line.of(chunk, packing, length, lane.seed)])
        room, tokens = room + line.length, tokens + int(line.tokens_before[-1])
        if 3 * room > (rows - 2) * length:
            return Position(), rows
    epochs = (rows - 2) * length // room - 1
    offset = -epochs * room % length
    return Position(BlockStart(epochs), 0, offset, epochs * tokens + offset), rows - (epochs * room + offset) // length


def _place_after(line: _Line, excerpt: int) -> Position:
    chunk, (_, origin, index, _, stop) = line.chunks[excerpt], line.table[excerpt].tolist()
    document = chunk.first + index
    return Position(chunk.block, document + 1) if line.slot else Position(chunk.block, document, stop - origin)
