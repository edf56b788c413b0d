"""Global batches: the schedule gives each slot of a step a source, and the source gives its next row."""

import itertools
import logging
import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from open_llama.data.cursor import Cursor, Positions
from open_llama.data.data_plan import DataPlan
from open_llama.data.rows import Position, Row, RowReader, RowRequest
from open_llama.mixture.schedule import Schedule
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.run_tokenizer import Delimiters

logger = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class Batches:
    """The endless sequence of a run's batches. Slot j of a batch belongs to rank j mod ranks."""

    plan: DataPlan
    encoder: Encoder
    delimiters: dict[str, Delimiters]  # by language

    def parts(
        self, cursor: Cursor, rank: int = 0, ranks: int = 1, worker: int = 0, workers: int = 1
    ) -> Iterator[BatchPart]:
        """Yield the part of each step, from the cursor's on, that this worker of this rank makes."""
        plan, readers = self.plan, self._readers(cursor, rank, ranks, worker, workers)
        starts, schedules = [stage.start_step for stage in plan.stages], self._schedules()
        for step in itertools.count(cursor.step):
            spans = list(schedules[bisect_right(starts, step) - 1].spans(step))
            rows = [
                PlacedRow(slot, source, row) for source, slots in spans for slot, row in readers[source].read(slots)
            ]
            positions = {
                (plan.sources[source].name, lane): position
                for source in {source for source, _ in spans}
                for lane, position in readers[source].moved().items()
            }
            yield BatchPart(step, rows, positions)

    def cursor_at(self, step: int) -> Cursor:
        """Return the cursor after so many steps. If a source is streamed, all those steps are read and tokenized."""
        plan, starts = self.plan, [min(stage.start_step, step) for stage in self.plan.stages]
        by_stage = map(Schedule.rows, self._schedules(), starts, [*starts[1:], step])
        cursor = Cursor(step)
        for source, rows in zip(plan.sources, map(sum, zip(*by_stage, strict=True)), strict=True):
            if not rows:
                continue
            position = source.training.position_after(rows, plan.seq_length, plan.packing)
            if position is None:
                return self._cursor_by_reading(step)
            cursor.positions[source.name, 0] = position
        return cursor

    def _cursor_by_reading(self, step: int) -> Cursor:
        cursor = Cursor(step)
        for part in itertools.islice(self.parts(Cursor()), step):
            cursor.positions |= part.positions
        return cursor

    def _schedules(self) -> list[Schedule]:
        return [Schedule(list(stage.shares.values()), self.plan.global_batch_size) for stage in self.plan.full_stages]

    def _readers(self, cursor: Cursor, rank: int, ranks: int, worker: int, workers: int) -> dict[int, RowReader]:
        """Return a reader for each source that has a share in some stage, by its index in the plan."""
        plan, readers = self.plan, {}
        starts: dict[str, dict[int, Position]] = {}
        for (name, lane), position in cursor.positions.items():
            starts.setdefault(name, {})[lane] = position
        shared: dict[str, Any] = {}
        for index, source in enumerate(plan.sources):
            if any(stage.shares.get(source.name) for stage in plan.stages):
                request = RowRequest(
                    seed=plan.seed,
                    length=plan.seq_length,
                    packing=plan.packing,
                    encoder=self.encoder,
                    delimiters=self.delimiters[source.language],
                    withheld=plan.withheld,
                    lanes=source.lanes,
                    start=starts.get(source.name, {}),
                    rank=rank,
                    ranks=ranks,
                    worker=(worker + index) % workers,  # or worker 0 would get every source that has a single lane
                    workers=workers,
                    shared=shared,
                )
                readers[index] = source.training.rows(request)
        return readers


def warn_of_repeated_work(plan: DataPlan, ranks: int) -> None:
    """Warn if several ranks read the same lanes of a large source. A small one has fewer lanes, and costs little."""
    repeats = ranks // math.gcd(ranks, plan.lanes)
    if repeats > 1 and any(source.lanes == plan.lanes for source in plan.streams):
        logger.warning(
            "with data.lanes at %d on %d ranks, %d ranks read the same text. The rows are right, but may "
            "come slowly; a new run avoids it with data.lanes=%d",
            *(plan.lanes, ranks, repeats, ranks),
        )
