"""Writing a checkpoint while training goes on: the copy in host memory, each rank's shards, and the thread that writes.

That thread never talks to another rank, since its collectives would mix with those of training. A save has phases
instead, and the ranks tell each other between two steps whether theirs has ended.
"""

import copy
import logging
import os
import shutil
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import psutil
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import gather_object
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, TrainingArguments

from open_llama.checkpoints.checkpoint import STAGING, clear_staging
from open_llama.errors import UserError, as_user_error

logger = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")  # of `no_dist`

Job = Callable[[], object]
StatePath = tuple[Any, ...]  # the keys and indices that lead to a value in a state dict

_BYTES_OF_A_WEIGHT = 12  # with Adam's two moments
_ROOM = 2  # times the copy, because torch rounds pinned memory up to a power of two


class Saves:
    """The checkpoint that is being written, if any. Unless a method says otherwise, every rank must call it."""

    def __init__(self, args: TrainingArguments, minutes: float) -> None:
        self._args, self._run = args, Path(args.output_dir)
        self._seconds, self._since = 60 * minutes * (args.save_strategy != "no"), time.monotonic()
        self._name = self._fault = ""
        self._in_background: bool | None = None
        self._writes: list[Job] = []  # of this rank
        self._assemblies: list[Job] = []  # which need the writes of all
        self._phases: list[list[Job]] = []  # that have not begun
        self._thread: threading.Thread | None = None
        self._abandoned = False

    @contextmanager
    def saving(self, name: str, model: PreTrainedModel, commit: Job, sharded: bool) -> Iterator[None]:
        """Stage small files and add large ones in this block. After it those are written, and `commit` is called."""
        args, self._name = self._args, name
        if self._in_background is None:
            self._in_background = self._has_room(model, sharded)
        with staging(args, name):
            yield
        if args.device.type != "cpu":
            torch.accelerator.synchronize(args.device)  # for the copies
        _wait_for_all(args)

        ending = [*self._assemblies, commit, lambda: clear_staging(self._run)] if args.should_save else []
        if args.save_on_each_node:  # whose disk may be a shared one after all
            self._phases = [self._writes, ending * (args.process_index == 0), ending * (args.process_index > 0)]
        else:
            self._phases = [self._writes, ending] if sharded else [self._writes + ending]
        self._writes, self._assemblies, self._since = [], [], time.monotonic()
        self.go_on(busy=False, failed=False)
        if not self._in_background:
            self.wait()

    def add_model(self, model: PreTrainedModel, folder: Path) -> None:
        """Have a plain model written. Under FSDP2, rank 0 puts it together from the shards that all have written."""
        live, shards = cast(dict[str, Tensor], get_model_state_dict(model)), folder / "model_shards"
        first_names = {weight: name for name, weight in model.named_parameters() if name in live}
        tied = {name: first_names.get(weight, name) for name, weight in model.named_parameters(remove_duplicate=False)}
        copies = {name: self._copied(tensor) for name, tensor in live.items() if tied.get(name, name) == name}
        self._add_shards(copies, shards)

        def assemble() -> None:
            whole = {path: torch.empty(each.shape, dtype=each.dtype) for path, each in _shards_in(copies).items()}
            read_shards(whole, shards)
            shutil.rmtree(shards, ignore_errors=True)
            weights = map_tensors(copies, lambda path, each: whole.get(str(path), each))
            model.save_pretrained(folder, state_dict={name: weights[tied.get(name, name)] for name in live})

        (self._assemblies if _shards_in(copies) else self._writes).extend([assemble] * self._args.should_save)

    def add_state(self, state: dict[str, Any], file: Path, shards: Path) -> None:
        """Have a state dict written. For a tensor that is in `shards`, the file has one on the meta device."""

        def outline(_: StatePath, each: Tensor) -> Tensor:
            return torch.empty(each.shape, dtype=each.dtype, device="meta") if isinstance(each, DTensor) else each

        self._add_shards(state := map_tensors(state, lambda _, tensor: self._copied(tensor)), shards)
        if self._args.should_save:
            self._writes.append(lambda: torch.save(map_tensors(state, outline), file))

    def flags(self) -> list[bool]:
        """Return whether this rank is writing, whether that has failed, and whether it is time for a save."""
        busy = bool(self._thread and self._thread.is_alive())
        return [busy, bool(self._fault), 0 < self._seconds < time.monotonic() - self._since]

    def go_on(self, busy: bool, failed: bool) -> None:
        """Begin the next phase if no rank is `busy`, or raise a `UserError` if any has `failed`."""
        if failed:
            self.wait()
        if not busy:
            self._thread = None
            if self._phases:
                self._thread = threading.Thread(None, self._work, "checkpoint", [self._phases.pop(0)], daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Wait until the checkpoint is in place, or raise a `UserError` if any rank could not write its part."""
        while self._thread:
            self._thread.join()
            if fault := next(filter(None, gather_object([self._fault])), None):
                self._thread, self._phases = None, []
                on_saving_ranks(self._args, lambda: clear_staging(self._run))
                raise UserError(fault)
            self.go_on(busy=False, failed=False)

    def leave(self, error: type[BaseException] | None, *_: object) -> None:
        """Let this rank end what it is writing when an error has ended training. A second Ctrl-C does not wait."""
        self._abandoned = error is KeyboardInterrupt
        if self._thread and not self._abandoned:
            self._thread.join()

    def _work(self, jobs: list[Job]) -> None:
        try:
            with _explaining_failure(self._run, self._name):
                while jobs and not self._abandoned:
                    jobs.pop(0)()  # which frees its copy
        except UserError as error:
            self._fault = str(error)

    def _copied(self, tensor: Tensor) -> Tensor | None:
        """Return what this rank writes of a tensor. Nodes that each save a checkpoint need the whole of it."""
        if isinstance(tensor, DTensor) and self._args.save_on_each_node:
            whole = tensor.full_tensor()
            return whole.cpu() if self._args.should_save else None
        if not (self._args.should_save or isinstance(tensor, DTensor)):
            return None
        return tensor.detach().to("cpu", non_blocking=True, copy=True) if self._in_background else tensor.detach()

    def _add_shards(self, state: dict[str, Any], folder: Path) -> None:
        """Have this rank's shards written by `torch.distributed.checkpoint`, as safetensors with their offsets."""
        own = folder / f"rank-{self._args.process_index:05}"
        shards = {path: each for path, each in _shards_in(state).items() if each.to_local().numel()}

        def write() -> None:
            writer = dcp.HuggingFaceStorageWriter(str(own), save_distributed=True)
            writer.per_thread_copy_ahead = 0  # or this thread would open the first GPU
            with _first_failure():
                dcp.save(shards, storage_writer=writer, no_dist=True)
            next(own.glob("*.safetensors")).rename(own.with_suffix(".safetensors"))
            shutil.rmtree(own)

        self._writes += [write] * bool(shards)

    def _has_room(self, model: PreTrainedModel, sharded: bool) -> bool:
        args, neighbours = self._args, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        needed = _ROOM * _BYTES_OF_A_WEIGHT * model.num_parameters(only_trainable=True)
        needed *= neighbours / args.world_size if sharded and not args.save_on_each_node else args.should_save
        if lacking := any(gather_object([needed > _free_host_memory(neighbours)])):
            logger.info("training waits while a checkpoint is written, because the host has no memory for a copy")
        return not lacking


def _free_host_memory(ranks: int) -> float:
    """Return the bytes that are free on this node, within the limit that Slurm or a container sets by cgroup v2."""
    free, taken = psutil.virtual_memory().available, ranks * psutil.Process().memory_info().rss
    with suppress(OSError):
        own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # it has no limit
                free = min(free, int((group / "memory.max").read_text()) - taken)
    return free


def read_shards(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill tensors, which are whole or sharded in any way, from a folder of shards. Their keys are paths as text."""
    if tensors:
        with _first_failure():
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)


def _shards_in(state: dict[str, Any]) -> dict[str, DTensor]:
    found: dict[str, DTensor] = {}
    map_tensors(state, lambda path, each: isinstance(each, DTensor) and found.update({str(path): each}))
    return found


@contextmanager
def _first_failure() -> Iterator[None]:
    """Unwrap an error of `torch.distributed.checkpoint`, which is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def map_tensors(value: Any, change: Callable[[StatePath, Tensor], object], path: StatePath = ()) -> Any:
    """Return a deep copy of nested dicts, lists and tuples with `change(path, tensor)` in place of each tensor."""
    if isinstance(value, dict):
        return {key: map_tensors(item, change, (*path, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change, (*path, index)) for index, item in enumerate(value))
    return change(path, value) if isinstance(value, Tensor) else copy.deepcopy(value)


@contextmanager
def staging(args: TrainingArguments, what: str) -> Iterator[Path]:
    """Yield an empty folder to write in. A failure, such as a full disk, empties it and touches nothing else."""
    run = Path(args.output_dir)
    on_saving_ranks(args, lambda: clear_staging(run))
    try:
        with _explaining_failure(run, what):
            yield run / STAGING
    except UserError:
        clear_staging(run)
        raise


@contextmanager
def _explaining_failure(run: Path, what: str) -> Iterator[None]:
    try:
        with as_user_error(f"cannot write {what} in {run}; what was saved before is as it was"):
            yield
    except UserError as error:
        full = run.exists() and shutil.disk_usage(run).free < 1 << 20  # torch reports only an "unexpected pos"
        remedy = "What was saved before is as it was: make room, and the same command goes on from there"
        raise (
            UserError(f"the disk is full, so {what} cannot be written in {run}. {remedy}") if full else error
        ) from None


def on_saving_ranks(args: TrainingArguments, work: Job) -> None:
    """Wait for all ranks, then do `work` on rank 0 and, with `save_on_each_node`, on each other node after it."""
    for first in (True, False):
        _wait_for_all(args)
        if args.should_save and (args.process_index == 0) == first:
            work()
    if args.save_on_each_node:
        _wait_for_all(args)


def _wait_for_all(args: TrainingArguments) -> None:
    if args.world_size > 1:
        torch.distributed.barrier()
