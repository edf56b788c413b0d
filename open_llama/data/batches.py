"""Global batches, or the part of each that one rank or one of its workers makes."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from open_llama.corpus.encoder import Encoder
from open_llama.corpus.tokenizer import Delimiters
from open_llama.data.blocks import Lane
from open_llama.data.cursor import Cursor, Position, Positions
from open_llama.data.packing import Packer, Row
from open_llama.data.plan import Plan
from open_llama.mixture.schedule import Schedule


class PlacedRow(NamedTuple):
    slot: int  # in the global batch
    source: int  # index in the plan
    row: Row


class BatchPart(NamedTuple):
    step: int
    rows: list[PlacedRow]
    positions: Positions  # after this step, of the lanes that moved. They travel with it, so prefetching skews nothing.


@dataclass(frozen=True)
class Batches:
    """Slot j of a batch takes the next row of its source's lane j mod lanes, and goes to rank j mod ranks."""

    plan: Plan
    encoder: Encoder
    delimiters: dict[str, Delimiters]  # by language

    def parts(
        self, cursor: Cursor, rank: int = 0, ranks: int = 1, worker: int = 0, workers: int = 1
    ) -> Iterator[BatchPart]:
        """From the cursor's step on, without end. Ranks that share a lane each compute it; workers never share one."""
        plan = self.plan
        packers = {
            lane: self._packer(*lane, cursor)
            for number, lane in enumerate(self._lanes_of(rank, ranks))
            if number % workers == worker
        }
        starts = [stage.start_step for stage in plan.stages]
        schedules = [
            Schedule([stage.shares[source.name] for source in plan.sources], plan.global_batch_size)
            for stage in plan.stages
        ]
        lanes = [source.lanes for source in plan.sources]
        step = cursor.step
        while True:
            rows, moved = [], {}
            for slot, source in enumerate(schedules[bisect_right(starts, step) - 1].sources(step)):
                lane = slot % lanes[source]
                if packer := packers.get((source, lane)):
                    row = next(packer)
                    moved[plan.sources[source].name, lane] = packer
                    if slot % ranks == rank:
                        rows.append(PlacedRow(slot, source, row))
            yield BatchPart(step, rows, {lane: packer.position for lane, packer in moved.items()})
            step += 1

    def _lanes_of(self, rank: int, ranks: int) -> Iterator[tuple[int, int]]:
        for index, source in enumerate(self.plan.sources):
            if any(stage.shares[source.name] for stage in self.plan.stages):
                period = math.gcd(ranks, source.lanes)
                yield from ((index, lane) for lane in range(rank % period, source.lanes, period))

    def _packer(self, index: int, lane: int, cursor: Cursor) -> Packer:
        plan, source = self.plan, self.plan.sources[index]
        return Packer(
            Lane(plan.training_texts(source), plan.seed, lane, source.lanes),
            self.encoder,
            self.delimiters[source.language],
            plan.packing,
            plan.seq_length,
            cursor.positions.get((source.name, lane), Position()),
        )
