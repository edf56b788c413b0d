"""Global batches: the schedule gives each slot of a step a source, and the source gives its next row."""

import itertools
import logging
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from open_llama.data.cursor import Cursor, Positions
from open_llama.data.data_plan import DataPlan, PlannedSource
from open_llama.data.packing import Lane, Packer, Position, Row, past_whole_epochs, runs
from open_llama.data.shards import confirmed_stamp
from open_llama.data.store import StoreLane
from open_llama.data.text_source import TextSource
from open_llama.mixture.schedule import Schedule
from open_llama.tokenizer.run_tokenizer import RunTokenizer

logger = logging.getLogger(__name__)

_SHARDS_CHECKED_EACH_STEP = 8


class PlacedRow(NamedTuple):
    slot: int  # in the global batch
    source: int  # index in the plan
    row: Row


class BatchPart(NamedTuple):
    """The rows of one step that one process makes."""

    step: int
    rows: list[PlacedRow]
    # Of the lanes that moved, after this step. They travel with the rows, so reading ahead cannot skew a cursor.
    positions: Positions


class _Process(NamedTuple):
    rank: int
    ranks: int
    worker: int  # of this rank's loader
    workers: int


@dataclass(frozen=True)
class Batches:
    """The endless sequence of a run's batches. Slot j of a batch belongs to rank j mod ranks."""

    plan: DataPlan
    tokenizer: RunTokenizer

    def parts(
        self, cursor: Cursor, rank: int = 0, ranks: int = 1, worker: int = 0, workers: int = 1
    ) -> Iterator[BatchPart]:
        """Yield the part of each step, from the cursor's on, that this worker of this rank makes."""
        sources, starts = self.plan.sources, [stage.start_step for stage in self.plan.stages]
        readers: dict[int, _SourceRows] = {}
        schedules, cursor = self._schedules(), Cursor(cursor.step, dict(cursor.positions))
        shaped = self
        for step in itertools.count(cursor.step):
            part, stage = BatchPart(step, [], {}), bisect_right(starts, step) - 1
            if (shape := self.plan.stages[stage].shape or self.plan.shape) != shaped.plan.shape:
                shaped, readers = self._in_stage(stage), {}
            # Under a batch that the lanes do not divide, as in a branch, the slots move on from lane to lane.
            turn = shape.rows * sum(divmod(step, shape.rows))
            for index, slots in schedules[stage].spans(step):
                if index not in readers:
                    # The workers take turns, or the first would get every stream that has a single lane.
                    process = _Process(rank, ranks, (worker + index) % workers, workers)
                    readers[index] = _SourceRows(shaped, sources[index], cursor, process)
                for lane, position, rows in readers[index].read(slots, turn):
                    part.positions[sources[index].name, lane] = position
                    part.rows.extend(PlacedRow(slot, index, row) for slot, row in rows)
            part.rows.sort(key=lambda row: row.slot)
            cursor.positions |= part.positions
            yield part

    def cursor_at(self, step: int, known: Cursor | None = None) -> Cursor:
        """Return the cursor after so many steps, going on from a `known` one unless that lies beyond them.

        A stream is tokenized up to there, and of a store only the index is read.
        """
        cursor = Cursor(known.step, dict(known.positions)) if known and known.step <= step else Cursor()
        if any(source.lanes > 1 for source in self.plan.sources):  # which lane gets a row depends on its slot
            for part in itertools.islice(self.parts(cursor), step - cursor.step):
                cursor.positions |= part.positions
            return Cursor(step, cursor.positions)
        starts = [min(max(stage.start_step, cursor.step), step) for stage in self.plan.stages]
        by_stage = list(map(Schedule.rows, self._schedules(), starts, [*starts[1:], step]))
        for _, alike in runs(stage.shape for stage in self.plan.stages):
            shaped = self._in_stage(alike.start)
            for source, rows in zip(self.plan.sources, map(sum, zip(*by_stage[alike], strict=True)), strict=True):
                if rows:
                    [lane], start = self.lanes(source, [0]), cursor.positions.get((source.name, 0))
                    if start is None and not source.training.is_streamed:
                        start, rows = past_whole_epochs(
                            lane, self.plan.packing_of(source), shaped.plan.seq_length, rows
                        )
                    packer = shaped.packer(source, lane, start)
                    packer.take(rows, wanted=())
                    cursor.positions[source.name, 0] = packer.position
        return Cursor(step, cursor.positions)

    def lanes(self, source: PlannedSource, indices: Sequence[int]) -> list[Lane]:
        training = self.plan.training_of(source)
        lanes = (training.lane(index, source.lanes, self.plan.seed, self.tokenizer) for index in indices)
        return [
            replace(lane, emptied=source.emptied)
            if isinstance(lane, StoreLane)
            else replace(lane, emptied=self.plan.withheld_ids)
            for lane in lanes
        ]

    def packer(self, source: PlannedSource, lane: Lane, start: Position | None, every_row: bool = False) -> Packer:
        delimiters = self.tokenizer.delimiters[source.language]
        return Packer(
            lane, delimiters, self.plan.packing_of(source), self.plan.seq_length, start or Position(), every_row
        )

    def _schedules(self) -> list[Schedule]:
        plan = self.plan
        return [Schedule(list(each.shares.values()), (each.shape or plan.shape).rows) for each in plan.full_stages]

    def _in_stage(self, number: int) -> "Batches":
        shape = self.plan.stages[number].shape
        return replace(self, plan=self.plan.reshaped(shape)) if shape else self


class _SourceRows:
    """One process's rows of one source. Slot j takes the next row of lane j mod lanes.

    Every process follows the one lane of a store, and reads only its own rows. A stream's lane has to be tokenized to
    be followed, so that is left to one worker of each rank that gets rows from it.
    """

    def __init__(self, batches: Batches, source: PlannedSource, start: Cursor, process: _Process) -> None:
        rank, ranks, worker, workers = process
        training, self._lanes = source.training, source.lanes
        if training.is_streamed:
            period = math.gcd(ranks, source.lanes)
            lanes, self._own = range(rank % period, source.lanes, period)[worker::workers], (rank, ranks)
        else:
            lanes, self._own = range(1), (worker * ranks + rank, workers * ranks)
        self._packers = {
            index: batches.packer(source, lane, start.positions.get((source.name, index)), self._own[1] == 1)
            for index, lane in zip(lanes, batches.lanes(source, lanes), strict=True)
        }
        # The cache would go on giving the right rows after a file has changed, but the run could not be resumed.
        cached = isinstance(training, TextSource) and training.is_read_whole
        self._unchecked = deque(shard for shard in training.shards if cached and "://" not in shard.url)

    def read(self, slots: range, turn: int) -> Iterator[tuple[int, Position, Iterator[tuple[int, Row]]]]:
        """Fill these slots. Yield each lane that moves, with its new position and this process's slots and rows."""
        for _ in range(min(len(self._unchecked), _SHARDS_CHECKED_EACH_STEP)):
            confirmed_stamp(self._unchecked[0])
            self._unchecked.rotate(-1)
        remainder, period = self._own
        for first in slots[: self._lanes]:
            if packer := self._packers.get(lane := (first + turn) % self._lanes):
                of_lane = range(first, slots.stop, self._lanes)
                own = [number for number, slot in enumerate(of_lane) if slot % period == remainder]
                rows = packer.take(len(of_lane), own)
                yield lane, packer.position, zip((of_lane[number] for number in own), rows, strict=True)


def warn_of_repeated_work(plan: DataPlan, ranks: int) -> None:
    """Warn if the config's lanes make several ranks read the same text of a large source."""
    repeats = ranks // math.gcd(ranks, plan.lanes)
    if repeats > 1 and any(source.lanes == plan.lanes for source in plan.streams):
        logger.warning(
            "with data.lanes at %d on %d ranks, %d ranks read the same text. The rows are right, but may "
            "come slowly; in a new run, leave data.lanes out",
            *(plan.lanes, ranks, repeats),
        )
