"""Rows of tokens: what a source gives to a batch, and how a stream of documents is tokenized and packed into them.

A document's targets are its text tokens and EOS. Its inputs are a start token and its text tokens.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from open_llama.data.order import BlockStart, Lane, ShardedText
from open_llama.sections import Packing
from open_llama.tokenizer.encoding import Encoder, Ids
from open_llama.tokenizer.run_tokenizer import Delimiters

IGNORED = -100  # the target of padding

# Characters tokenized in one call. Large calls keep the tokenizer's threads busy; starting small keeps a run with
# hundreds of lanes from tokenizing megabytes for each before its first step. The rows do not depend on these.
_FIRST_CHUNK = 1 << 14
_LARGEST_CHUNK = 1 << 18
_AHEAD_FROM = 1 << 18


class Row(NamedTuple):
    input_ids: Ids
    shift_labels: Ids
    position_ids: Ids


class Position(NamedTuple):
    """Where one lane of a source stands. A token folder needs only `tokens`, and cached text `row` too."""

    block: BlockStart = BlockStart()
    document: int = 0  # in the shuffled block
    offset: int = 0  # targets of that document that are in rows already
    tokens: int = 0  # targets that the lane has given in all
    row: int = 0  # shuffled rows that it has given since the place that the first three fields name


@dataclass(frozen=True)
class RowRequest:
    """All that a source is told when a process asks for its rows."""

    seed: int
    length: int
    packing: Packing
    encoder: Encoder
    delimiters: Delimiters
    withheld: frozenset[int]  # hashes of documents that must not be trained on
    lanes: int
    start: Mapping[int, Position]  # by lane. One that is absent has not begun.
    rank: int
    ranks: int
    worker: int  # of this rank's loader
    workers: int
    shared: dict[str, Any]  # the same for all sources of the process, to keep such things as open files in


class RowReader(Protocol):
    """Makes one process's rows of one source. Slot j of a global batch belongs to rank j mod ranks."""

    def read(self, slots: range) -> list[tuple[int, Row]]:
        """Fill these slots of a global batch with the next rows, and return those that this process is to deliver."""

    def moved(self) -> dict[int, Position]:
        """Return the position of each lane that has moved since the last call."""


def every(slots: range, period: int, remainder: int) -> range:
    """Return the slots that leave this remainder."""
    return slots[(remainder - slots.start) % period :: period]


def own_slots(slots: range, request: RowRequest) -> range:
    """Return the slots that this process fills, of a source in which any row can be found from its number."""
    return every(slots, request.ranks * request.workers, request.worker * request.ranks + request.rank)


class LaneRows(Protocol):
    @property
    def position(self) -> Position: ...

    def __next__(self) -> Row: ...


def packed_rows(lane: Lane, request: RowRequest, start: Position) -> "Packer":
    return Packer(lane, request.encoder, request.delimiters, request.packing, request.length, start)


class StreamRows:
    """The `RowReader` of streamed text. Slot j takes the next row of lane j mod lanes.

    A lane can only be read in order, so ranks that share one each compute all of its rows. Workers never share a lane.
    """

    def __init__(
        self, source: ShardedText, request: RowRequest, rows_of: Callable[[Lane, RowRequest, Position], LaneRows]
    ) -> None:
        self._request, self._period = request, math.gcd(request.ranks, request.lanes)
        of_rank = range(request.rank % self._period, request.lanes, self._period)
        self._packers = {
            lane: rows_of(Lane(source, request.seed, lane, request.lanes), request, request.start.get(lane, Position()))
            for lane in of_rank[request.worker :: request.workers]
        }
        self._moved: set[int] = set()

    def read(self, slots: range) -> list[tuple[int, Row]]:
        request, rows = self._request, []
        for slot in every(slots, self._period, request.rank):
            if packer := self._packers.get(lane := slot % request.lanes):
                row = next(packer)
                self._moved.add(lane)
                if slot % request.ranks == request.rank:
                    rows.append((slot, row))
        return rows

    def moved(self) -> dict[int, Position]:
        lanes, self._moved = self._moved, set()
        return {lane: self._packers[lane].position for lane in lanes}


class _Chunk(NamedTuple):
    """Consecutive documents of one block, which were tokenized together."""

    block: BlockStart
    first_document: int
    starts: Ids  # where each document begins, and lastly where the chunk ends
    columns: Ids  # three lines: inputs, targets, and each token's place in its document


class Packer:
    """An iterator of one lane's rows from a `Position` on. It tokenizes nothing before that position's document."""

    def __init__(
        self, lane: Lane, encoder: Encoder, delimiters: Delimiters, packing: Packing, length: int, start: Position
    ) -> None:
        self._lane, self._encoder, self._delimiters = lane, encoder, delimiters
        self._packing, self._length = packing, length
        self._start, self._tokens = start, start.tokens
        self._chunks = self._tokenized(start)
        self._chunk: _Chunk | None = None
        self._used = 0
        self._places = np.arange(length, dtype=np.int32)

    @property
    def position(self) -> Position:
        chunk = self._chunk
        if chunk is None:
            return self._start
        document = int(chunk.starts.searchsorted(self._used, side="right")) - 1
        offset = self._used - int(chunk.starts[document])
        return Position(chunk.block, chunk.first_document + document, offset, self._tokens)

    def __iter__(self) -> "Packer":
        return self

    def __next__(self) -> Row:
        row = np.empty((3, self._length), dtype=np.int32)
        filled = 0
        while filled < self._length and (chunk := self._unfinished_chunk()):
            end = min(self._used + self._length - filled, chunk.columns.shape[1])
            if self._packing == "pad":
                end = int(chunk.starts[chunk.starts.searchsorted(self._used, side="right")])
            row[:, filled : filled + end - self._used] = chunk.columns[:, self._used : end]
            filled += end - self._used
            self._used = end
            if self._packing == "pad":
                break
        if filled == 0:
            raise StopIteration
        self._tokens += filled
        inputs, targets, places = row
        if filled < self._length:
            inputs[filled:], targets[filled:], places[filled:] = self._delimiters.pad, IGNORED, self._places[filled:]
        if self._delimiters.start_opens_rows:
            inputs[0] = self._delimiters.start
        # A document that began in an earlier row counts its positions from the start of this one.
        return Row(inputs, targets, np.minimum(places, self._places, out=places))

    def _unfinished_chunk(self) -> _Chunk | None:
        if self._chunk is None or self._used == self._chunk.columns.shape[1]:
            chunk = next(self._chunks, None)
            if chunk is None:
                return None
            self._chunk, self._used = chunk, self._start.offset if self._chunk is None else 0
        return self._chunk

    def _tokenized(self, start: Position) -> Iterator[_Chunk]:
        """Yield the chunks from `start` on. Once the lane is well under way, a thread tokenizes one chunk ahead."""
        ahead = None
        for block, first, texts, done in self._texts(start):
            if done < _AHEAD_FROM:
                yield self._joined(block, first, self._encoder(texts))
                continue
            ready, ahead = ahead, (block, first, _threads(os.getpid()).submit(self._encoder, texts))
            if ready:
                yield self._joined(*ready[:2], ready[2].result())
        if ahead:
            yield self._joined(*ahead[:2], ahead[2].result())

    def _texts(self, start: Position) -> Iterator[tuple[BlockStart, int, list[str], int]]:
        """Yield each chunk's block, first document and texts, and how many characters this launch read before it."""
        first, done = start.document, 0
        for block, texts in self._lane.blocks(start.block):
            while first < len(texts):
                before, goal = done, done + min(max(_FIRST_CHUNK, done // 4), _LARGEST_CHUNK)
                end = first
                while end < len(texts) and done < goal:
                    done += len(texts[end])
                    end += 1
                yield block, first, texts[first:end], before
                first = end
            first = 0

    def _joined(self, block: BlockStart, first: int, documents: list[Ids]) -> _Chunk:
        """Lay the documents end to end. Except under `concat`, one that is longer than a row is cut to a row."""
        eos = np.array([self._delimiters.eos], dtype=np.int32)
        parts, lengths = [], []
        for number, tokens in enumerate(documents, first):
            if self._packing == "concat" or len(tokens) < self._length:
                parts += [tokens, eos]
                lengths.append(len(tokens) + 1)
            else:
                offset = self._window_offset(block, number, len(tokens) + 1) if self._packing == "window" else 0
                parts.append(np.append(tokens, eos)[offset : offset + self._length])
                lengths.append(self._length)
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        columns = np.empty((3, starts[-1]), dtype=np.int32)
        inputs, targets, places = columns
        np.concatenate(parts, out=targets)
        inputs[1:] = targets[:-1]
        inputs[starts[:-1]] = self._delimiters.start
        np.subtract(np.arange(len(places), dtype=np.int32), np.repeat(starts[:-1], lengths), out=places)
        return _Chunk(block, first, starts, columns)

    def _window_offset(self, block: BlockStart, document: int, targets: int) -> int:
        draw = self._lane.hash("window", block.epoch, self._lane.index, block.number, document)
        return window_offset(draw, targets, self._length)


def window_offset(draw: int, targets: int, length: int) -> int:
    """Return where the window of a long document begins: at its start in a quarter of cases, else anywhere."""
    draw, quarter = divmod(draw, 4)
    return 0 if quarter == 0 else draw % (targets - length + 1)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Return the tokenizing threads of a process, since a fork cannot use its parent's.

    With two, the tokenizer works on one chunk while Python takes the ids of another.
    """
    return ThreadPoolExecutor(2)
