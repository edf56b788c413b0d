"""The Trainer's data loader: one rank's micro-batches, and the cursor of the steps that it has handed out."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import (
    TrainingArguments,
)

from open_llama import compat
from open_llama.data.batches import Batches, BatchPart, PlacedRow
from open_llama.data.cursor import Cursor, Positions
from open_llama.errors import UserError
from open_llama.loader import collate_rows
from open_llama.training.stops import SIGNALS, leave_signals_to_the_rank


@dataclass
class _Parts(IterableDataset[BatchPart | UserError]):
    """Gives each worker's part of every step, as a dataset for torch's `DataLoader`."""

    batches: Batches
    start: Cursor
    rank: int
    ranks: int

    def __iter__(self) -> Iterator[BatchPart | UserError]:
        worker = get_worker_info()
        try:
            yield from self.batches.parts(
                self.start, self.rank, self.ranks, *((worker.id, worker.num_workers) if worker else ())
            )
        except UserError as error:
            yield error  # raised, it would reach the main process with a traceback in its message


def _unchanged(part: object) -> object:
    return part


class RankLoader:
    """An endless iterable of this rank's micro-batches. It is not given to Accelerate, which would shard it again.

    Beside the model's inputs, each has the `origin` of its rows: the number of the source, the slot in the global
    batch, and the place of the first token in that slot's row, which is 0 until the documents are unpacked.
    """

    def __init__(self, batches: Batches, start: Cursor, args: TrainingArguments) -> None:
        self.plan = batches.plan
        self._start, self._cursor = start, Cursor(start.step)  # the second holds the lanes that this rank has moved
        # With one document a row the default positions are right, and not every model takes others.
        self._packed = self.plan.packs_documents
        self.sources_of_step: list[list[str]] = []  # of each micro-batch
        self._running: Iterator[BatchPart | UserError] | None = None
        self._moved: Positions = {}  # by the step that has been read last
        self._accumulation = args.gradient_accumulation_steps
        self._parts = DataLoader(
            _Parts(batches, start, args.process_index, args.world_size),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context if args.dataloader_num_workers else None,
            worker_init_fn=leave_signals_to_the_rank,
            generator=torch.Generator(),  # or it would draw from the global one, and shift dropout
        )

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        parts = self._running = self._started()
        while True:
            placed: list[PlacedRow] = []
            self._moved = {}
            for _ in range(max(1, self._parts.num_workers)):  # workers answer in turn, each with its part of the step
                part = next(parts)
                if isinstance(part, UserError):
                    raise part
                placed += part.rows
                self._moved |= part.positions
            placed.sort(key=lambda row: row.slot)
            # Neighbouring slots mostly share a source. Striding puts several languages in each micro-batch.
            batches = [placed[first :: self._accumulation] for first in range(self._accumulation)]
            self.sources_of_step = [[self.plan.sources[row.source].name for row in rows] for rows in batches]
            for rows in batches:
                origin = torch.tensor([(row.source, row.slot, 0) for row in rows])
                yield collate_rows(rows, self.plan, with_positions=self._packed) | {"origin": origin}

    def begin_step(self) -> None:
        """Move the cursor past the step that has been read, now that all ranks have their rows."""
        self._cursor.positions |= self._moved
        self._cursor.step += 1

    def close(self) -> None:
        """End the workers, which ignore SIGTERM and may be waiting for the network."""
        compat.kill_loader_workers(self._running)

    def gather_cursor(self) -> Cursor:
        """Return the whole run's cursor. Every rank must call this at the same step."""
        lanes = gather_object(list(self._cursor.positions.items()))
        return Cursor(self._cursor.step, self._start.positions | dict(lanes))

    def _started(self) -> Iterator[BatchPart | UserError]:
        """Start the workers with the stop signals blocked, or one could die before it has begun to ignore them."""
        if not hasattr(signal, "pthread_sigmask"):
            return iter(self._parts)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            return iter(self._parts)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
