"""Rows as tensors: `MixtureLoader` for a training loop of one's own, and the collation that our Trainer shares."""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import torch

from open_llama.checkpoints import migrate
from open_llama.checkpoints.folder import saved_or_new_data
from open_llama.config.schema import Config
from open_llama.data.batches import BatchPart, PlacedRow, warn_of_repeated_work
from open_llama.data.cursor import Cursor, Positions
from open_llama.data.data_plan import DataPlan, checksum
from open_llama.data.documents import IGNORED
from open_llama.data.packing import Row
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError, as_user_error
from open_llama.run_data import RunData

Batch = dict[str, torch.Tensor]

# Padding is on the right, where causal attention hides it from every real token. So no batch has an attention mask.
_PADDING = {"input_ids": 0, "shift_labels": IGNORED, "position_ids": 0}
_STEPS_AHEAD = 4
_STATE_VERSION = 3
_ONE_PROCESS = (
    "a MixtureLoader stays in the process that made it, and needs no DataLoader around it. Make one on each rank, and "
    "keep its place with state_dict()"
)
_FIXED_TOKENIZER = (
    ". One that the config trains changes with the mixture, so save loader.tokenizer and name that folder as tokenizer"
)


class MixtureLoader:
    """An iterator over one rank's batches of a config's mixture. It needs no model, and no run folder.

    An item is one step: the rows `rank::world_size` of the global batch that `open-llama preview` shows. It is a dict
    of int64 tensors. `input_ids`, `shift_labels` and `position_ids` have the shape (rows, seq_length), and `lang_code`
    has (rows, 1). The labels are shifted already, and are -100 on padding and where a token folder
    masks them. Positions restart at 0 with each document.

    The loader ends at `training.max_steps` or `max_tokens`, and without one never. A loop that is left and entered
    again goes on with the next step. A thread reads and tokenizes a few steps ahead. If the config's run has
    begun in `training.output_dir`, the rows and the tokenizer are that run's, from step 0 on.

    Attributes:
        languages: the language of each `lang_code`.

    Raises:
        UserError: for a mistake in the arguments, the config or its files.
    """

    def __init__(self, config: Config, rank: int = 0, world_size: int = 1) -> None:
        if not isinstance(config, Config):
            raise UserError(f"config: expected what open_llama.load_config returns, not {type(config).__name__}")
        if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
            raise UserError(f"rank: expected a whole number from 0 to world_size - 1, not {rank!r} of {world_size!r}")
        self._config, self._rank, self._world_size = config, rank, world_size
        self._data = saved_or_new_data(config)
        plan = self._data.plan
        if plan.global_batch_size % world_size:
            raise UserError(
                f"data.global_batch_size: {world_size} ranks cannot share {plan.global_batch_size} rows equally"
            )
        if rank == 0:
            plan.mixture_plan(self._data.steps).warn()
            warn_of_repeated_work(plan, world_size)
        self.languages = list(plan.languages)
        self._process = os.getpid()
        self._thread = ThreadPoolExecutor(1)
        self._ahead: deque[Future[tuple[Batch, Positions]]] = deque()
        self._start_at(Cursor())

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer of these ids, with any language tokens. Size the model by its `len`."""
        return self._data.tokenizer.load(self._config.trust_remote_code)

    @property
    def step(self) -> int:
        """The number of steps that have been given, with those before a resume."""
        return self._cursor.step

    def __reduce__(self) -> NoReturn:
        raise UserError(_ONE_PROCESS)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if os.getpid() != self._process:  # each worker would repeat every batch, or wait for a thread that it lacks
            raise UserError(_ONE_PROCESS)
        left = self._data.steps - self._cursor.step if self._data.steps else _STEPS_AHEAD + 1
        if left <= 0:
            raise StopIteration
        while len(self._ahead) < min(left, _STEPS_AHEAD + 1):
            self._ahead.append(self._thread.submit(next, self._steps))
        try:
            batch, positions = self._ahead[0].result()
        except Exception:
            self._start_at(self._cursor)  # the reader has died of it, and the next call tries the same step again
            raise
        self._ahead.popleft()
        self._cursor.step += 1
        self._cursor.positions |= positions
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's place after the last batch that it gave, as plain JSON. Save that of every rank."""
        return {
            "format_version": _STATE_VERSION,
            "began_under": self._data.plan.sources[0].began_under,
            "rank": self._rank,
            "world_size": self._world_size,
            "settings": self._lasting_settings | _mixture_setting(self._data.plan, self._cursor.step),
            **self._cursor.to_json(),
        }

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from this rank's own `state_dict()` or, on any world size, from the list of every rank's.

        Raises:
            UserError: if a rank is missing, or if the config or the files would have given other rows so far.
        """
        with as_user_error("load_state_dict: expected what state_dict() returns, or a list of those"):
            states = [state] if isinstance(state, Mapping) else list(state)
            if other := {each["format_version"] for each in states} - set(range(1, _STATE_VERSION + 1)):
                raise UserError(f"load_state_dict: the state has format version {other.pop()}: upgrade open_llama")
            states = migrate.loader_states(states)
            cursors = [Cursor.from_json(each) for each in states]
            self._check_ranks([(each["rank"], each["world_size"]) for each in states])
            if len(steps := {cursor.step for cursor in cursors}) > 1:
                raise UserError(f"load_state_dict: the states are of different steps: {sorted(steps)}")
            data = self._data
            if (began := states[0]["began_under"]) != data.plan.sources[0].began_under:
                rules = migrate.rules_of_version(began, self._config.data.max_validation_documents)
                data = saved_or_new_data(self._config, rules)
            lasting = self._lasting_settings if data is self._data else _lasting_settings(data)
            now = lasting | _mixture_setting(data.plan, step := steps.pop())
            for key, value in (item for each in states for item in each["settings"].items()):
                if now.get(key) != value and not (value is ... and key in now):
                    hint = _FIXED_TOKENIZER if key == "tokenizer" else ""
                    raise UserError(f"{key}: has changed since the state was saved, and with it the rows{hint}")
        if data is not self._data:
            self._data, self._lasting_settings = data, lasting
            vars(self).pop("tokenizer", None)
        # A rank keeps the old positions of lanes that others read. Of each lane, the one that is furthest on counts.
        lanes = itertools.chain.from_iterable(cursor.positions.items() for cursor in cursors)
        self._start_at(Cursor(step, dict(sorted(lanes, key=lambda lane: lane[1].tokens))))

    def _check_ranks(self, saved: list[tuple[int, int]]) -> None:
        size = saved[0][1]
        if saved != [(self._rank, self._world_size)] and sorted(saved) != [(rank, size) for rank in range(size)]:
            raise UserError(
                f"load_state_dict: rank {self._rank} of {self._world_size} needs its own state, or a list with that of "
                f"every rank. It was given {', '.join(f'rank {rank} of {ranks}' for rank, ranks in saved)}"
            )

    def _start_at(self, cursor: Cursor) -> None:
        while self._ahead:
            self._ahead.pop().cancel()
        self._cursor = cursor
        parts = self._data.batches.parts(Cursor(cursor.step, dict(cursor.positions)), self._rank, self._world_size)
        self._steps = _collated(parts, self._data.plan)

    @cached_property
    def _lasting_settings(self) -> dict[str, Any]:
        return _lasting_settings(self._data)


def _lasting_settings(data: RunData) -> dict[str, Any]:
    """Return what decides the rows besides the mixture, by the config key that a user would look at."""
    plan, tokenizer = data.plan, data.tokenizer
    may_chat = any(
        isinstance(each.training, TextSource) and each.training.reading.text_field != "text" for each in plan.sources
    )
    return {
        "training.seed": plan.seed,
        "data.seq_length": plan.seq_length,
        "data.packing": plan.packing,
        "data.global_batch_size": plan.global_batch_size,
        "data.lanes": plan.lanes,
        "data.language_tokens": plan.language_tokens,
        "tokenizer": tokenizer.encode.checksum(tokenizer.eos),
        "data.document_tokens": list(tokenizer.document_tokens),
        "tokenizer's chat template": tokenizer.encode.chat_checksum if may_chat else None,
        **{f"data.languages.{code}": language for code, language in enumerate(plan.languages)},
        **{f"data.sources.{source.name}": source.checksum for source in plan.sources},
        "data.validation": checksum(sorted(plan.withheld)),
    }


def _mixture_setting(plan: DataPlan, step: int) -> dict[str, str]:
    """Return a checksum of the shares before `step`."""
    stages = [stage for stage in plan.stages if stage.start_step < step]
    shares = [[stage.start_step, {k: f"{v:.12g}" for k, v in stage.shares.items() if v}] for stage in stages]
    return {"data.mixture": checksum(shares)}


def _collated(parts: Iterator[BatchPart], plan: DataPlan) -> Iterator[tuple[Batch, Positions]]:
    for part in parts:
        yield collate_rows(part.rows, plan, with_positions=True), part.positions


def collate_rows(rows: Sequence[PlacedRow], plan: DataPlan, with_positions: bool) -> Batch:
    """Return training rows as the tensors of one forward pass."""
    keys = Row._fields[: 3 if with_positions else 2]
    columns = dict(zip(keys, zip(*(each.row for each in rows), strict=True), strict=False))
    columns["lang_code"] = tuple([plan.language_codes[each.source]] for each in rows)
    return {key: torch.from_numpy(np.array(column, dtype=np.int64)) for key, column in columns.items()}


def collate(rows: Sequence[Mapping[str, Any]]) -> Batch:
    """Return rows as int64 tensors. `lang_code` has the shape (rows, 1), and the others (rows, longest row)."""
    batch = {}
    length = max(len(row["input_ids"]) for row in rows)
    for key in (key for key in _PADDING if key in rows[0]):
        columns = np.empty((len(rows), length), dtype=np.int64)
        for line, row in enumerate(rows):
            columns[line, : len(row[key])] = row[key]
            if len(row[key]) < length:
                columns[line, len(row[key]) :] = _PADDING[key]
        batch[key] = torch.from_numpy(columns)
    return batch | {
        "lang_code": torch.from_numpy(np.array([row["lang_code"] for row in rows], dtype=np.int64)[:, None])
    }
