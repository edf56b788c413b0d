"""The optimizer across launches: a user's own one, its state in a checkpoint, and its settings after a resume."""

import io
import logging
import math
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.tensor
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import (
    PreTrainedModel,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)

from open_llama.checkpoints.checkpoint import CheckpointRecord
from open_llama.errors import UserError
from open_llama.storage import read_versioned, write_versioned
from open_llama.training.launch import wants
from open_llama.training.saving import Saves, StatePath, map_tensors, read_shards

logger = logging.getLogger(__name__)

OptimizerFactory = Callable[[PreTrainedModel], Optimizer]
# For each tensor of a sharded optimizer's state, by its path: the dimension that is split along each axis of the device
# mesh, or None where it is replicated. A plain tensor has an empty list.
Layouts = dict[str, list[int | None]]

_STATE_FILE, _SCHEDULER_FILE = "optimizer.pt", "scheduler.pt"  # as the Trainer names them
_SHARDS = "optimizer_shards"  # under FSDP2, a folder with a file for each rank
_RECORD_FILE, _RECORD_VERSION = "optimizer.json", 1  # only a user's optimizer has this file
_CONFIGURED = ("initial_lr", "weight_decay", "betas", "eps")  # other keys of a parameter group may be state


class UserOptimizer(TrainerCallback):
    """The optimizer that a user gave to `train`, and the record by which a later launch knows that it has the same."""

    def __init__(self, factory: OptimizerFactory) -> None:
        self._factory = factory
        self._record: dict[str, Any] = {}
        self._state_checked = False

    def build(self, model: PreTrainedModel) -> Optimizer:
        """Return the user's optimizer for the model, which must already be on its device and sharded."""
        optimizer = self._factory(model)
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"optimizer: the function must return a torch optimizer, not {type(optimizer).__name__}")
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise UserError("optimizer: every parameter group needs an lr, which the config's schedule scales")
        numbers = {weight: number for number, weight in enumerate(model.parameters())}
        weights = set(_weights_of(optimizer))
        if weights - numbers.keys():
            raise UserError("optimizer: holds weights of another model; build it from the model that the function gets")
        if left := [name for name, each in model.named_parameters() if each.requires_grad and each not in weights]:
            logger.warning("the optimizer lacks %d weights, which stay as they are, such as %s", len(left), left[0])
        name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
        groups = optimizer.param_groups
        self._record = {
            "class": name,
            "weights": [[numbers[weight] for weight in group["params"]] for group in groups],
            "settings": list(map(_settings, groups)),
        }
        logger.info("the optimizer is %s, given to train; the config's schedule scales its own learning rates", name)
        return optimizer

    def on_step_end(self, *_: object, optimizer: AcceleratedOptimizer, **__: object) -> None:
        """Refuse a state that could not be resumed after the first update, and not hours later at a checkpoint."""
        if self._state_checked or optimizer.step_was_skipped:
            return
        self._state_checked = True
        try:
            outline = map_tensors(optimizer.state_dict(), lambda _, each: _plain_sum(each))
            torch.save(outline, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception as error:  # an optimizer's own `state_dict` may raise anything
            raise UserError(
                "optimizer: its state_dict() could not be resumed. Checkpoints are loaded with weights_only=True, so "
                "keep to tensors, numbers, strings, lists and dicts, or call torch.serialization.add_safe_globals"
            ) from error
        if len(set(gather_object([pickle.dumps(outline)]))) > 1:
            raise UserError(
                "optimizer: its state differs between the ranks, and only rank 0's would be saved. Keep it the same on "
                "every rank or, under FSDP2, in DTensors such as torch.zeros_like(weight)"
            )

    def save(self, folder: Path, layouts: Layouts) -> None:
        """Write the record into a checkpoint."""
        write_versioned(folder / _RECORD_FILE, _RECORD_VERSION, self._record | {"layouts": layouts})

    def load(self, optimizer: Optimizer, scheduler: LRScheduler, checkpoint: Path) -> None:
        """Load a checkpoint's state, or refuse it if another class or other parameter groups wrote it.

        Of the settings, only those that the user has changed since then replace the checkpoint's. The optimizer or a
        callback may have moved the others on purpose.
        """
        before, now = _read_record(checkpoint), self._record
        if not _same_class(before["class"], now["class"]):
            raise _cannot_resume(checkpoint, f"with the optimizer {before['class']}, and this is {now['class']}")
        if before["weights"] != now["weights"]:
            raise _cannot_resume(checkpoint, "with the same weights in each of the optimizer's parameter groups")
        changes = [
            {key: group[key] for key in new if new[key] != old.get(key) and key in group}
            for group, old, new in zip(optimizer.param_groups, before["settings"], now["settings"], strict=True)
        ]
        saved = load_state(optimizer, scheduler, checkpoint, before["layouts"])
        for number, weight in enumerate(_weights_of(optimizer)):
            if number in saved["state"]:
                optimizer.state[weight] = _without_casts(optimizer.state[weight], saved["state"][number])
        for group, changed in zip(optimizer.param_groups, changes, strict=True):
            group.update(changed)


def check_resumable(checkpoint: Path, args: TrainingArguments, user_optimizer: bool) -> None:
    """Refuse a checkpoint whose optimizer state this launch cannot use. DeepSpeed keeps one part for each rank."""
    made_by_deepspeed, ranks = any(checkpoint.glob("global_step*")), CheckpointRecord.load(checkpoint).ranks
    if made_by_deepspeed != wants("deepspeed", args) or (made_by_deepspeed and ranks not in (None, args.world_size)):
        layout = f"with DeepSpeed on {ranks or 'as many'} ranks" if made_by_deepspeed else "without DeepSpeed"
        raise _cannot_resume(checkpoint, layout)
    made_by_user = (checkpoint / _RECORD_FILE).exists()
    if made_by_user and not user_optimizer:
        name = _read_record(checkpoint)["class"]
        raise _cannot_resume(checkpoint, f"by open_llama.train, given the optimizer {name}")
    if user_optimizer and not made_by_user:
        raise _cannot_resume(checkpoint, "with the config's own optimizer, so give train none")


def save_state(
    optimizer: Optimizer, scheduler: LRScheduler, folder: Path, args: TrainingArguments, saves: Saves
) -> Layouts:
    """Add the state to the checkpoint that is being saved. Any number of ranks can go on from it, sharded or not.

    Every rank must call this. Return how the state was sharded, which is empty if it was not.
    """
    layouts: Layouts = {}

    def note(path: StatePath, tensor: Tensor) -> None:
        layouts[str(path)] = [getattr(each, "dim", None) for each in getattr(tensor, "placements", ())]

    saved = optimizer.state_dict()
    in_order = sorted(saved["state"], key=lambda key: (isinstance(key, str), key))  # the same on every rank
    map_tensors(saved := {**saved, "state": {key: saved["state"][key] for key in in_order}}, note)
    saves.add_state(saved, folder / _STATE_FILE, folder / _SHARDS)
    if args.should_save:
        torch.save(scheduler.state_dict(), folder / _SCHEDULER_FILE)
    return layouts if any(layouts.values()) else {}


def needs_our_loading(checkpoint: Path, sharded: bool) -> bool:
    """Return whether the state is in shards or has to be sharded, and is not in a format of Accelerate's."""
    return (checkpoint / _SHARDS).exists() or (sharded and (checkpoint / _STATE_FILE).exists())


def load_state(optimizer: Optimizer, scheduler: LRScheduler, checkpoint: Path, layouts: Layouts) -> dict[str, Any]:
    """Load a state into an optimizer, either of which may be sharded, and return this rank's part. It reads no more.

    A tensor that `layouts` does not list is sharded like its weight if it has that weight's shape.
    """
    weights = dict(enumerate(_weights_of(optimizer)))
    mesh = next((weight.device_mesh for weight in weights.values() if isinstance(weight, DTensor)), None)
    in_shards: dict[str, Tensor] = {}

    def own_part(path: StatePath, tensor: Tensor) -> Tensor:
        weight, layout = weights.get(path[1]) if path[0] == "state" else None, layouts.get(str(path))
        placements: Sequence[Placement] = ()
        if mesh is not None and layout and len(layout) == mesh.ndim:
            placements = [Replicate() if dim is None else Shard(dim) for dim in layout]
        elif layout != [] and isinstance(weight, DTensor) and tensor.shape == weight.shape:
            placements = weight.placements
        if not tensor.is_meta:  # without a copy it would keep the mapped file open
            return (distribute_tensor(tensor, mesh, placements, src_data_rank=None) if placements else tensor).clone()
        if placements:
            part = torch.distributed.tensor.empty(
                tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=placements
            )
            return in_shards.setdefault(str(path), part)
        return in_shards.setdefault(str(path), torch.empty_like(tensor, device=weights[0].device))

    saved = map_tensors(torch.load(checkpoint / _STATE_FILE, "cpu", weights_only=True, mmap=True), own_part)
    read_shards(in_shards, checkpoint / _SHARDS)
    optimizer.load_state_dict(saved)
    scheduler.load_state_dict(torch.load(checkpoint / _SCHEDULER_FILE, weights_only=True))
    return saved


class ConfiguredSettings(TrainerCallback):
    """Makes the config's intervals and optimizer settings hold after a resume. The Trainer keeps the checkpoint's."""

    def __init__(self, title: str) -> None:
        self._title = title  # of the optimizer
        self._groups: list[dict[str, Any]] = []

    def remember(self, optimizer: Optimizer) -> None:
        """Note the settings of the config's own optimizer, before a checkpoint is loaded into it."""
        self._groups = [{key: group[key] for key in _CONFIGURED if key in group} for group in optimizer.param_groups]

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        *_: object,
        optimizer: Optimizer,
        lr_scheduler: LRScheduler,
        **__: object,
    ) -> None:
        if state.global_step:
            self._apply(args, state, optimizer, lr_scheduler)
        if self._groups:
            groups = optimizer.param_groups
            rates = {group.get("part", "all weights"): group.get("initial_lr", group["lr"]) for group in groups}
            listed = ", ".join(f"{part} {rate:.3g}" for part, rate in rates.items())
            logger.info("optimizer %s; peak learning rates: %s", self._title, listed)

    def _apply(
        self, args: TrainingArguments, state: TrainerState, optimizer: Optimizer, lr_scheduler: LRScheduler
    ) -> None:
        state.compute_steps(args, state.max_steps)
        groups = optimizer.param_groups
        for group, settings in zip(groups, self._groups, strict=False):
            group.update(settings)
            if "rate_ratio" in group:  # as the checkpoint has it
                group["initial_lr"] = args.learning_rate * group["rate_ratio"]
        if not isinstance(lr_scheduler, LambdaLR):
            logger.warning("this scheduler goes on from the checkpoint's rate, whatever training.learning_rate is")
            return
        before = [float(group["lr"]) for group in groups]
        lr_scheduler.base_lrs = [group["initial_lr"] for group in groups]
        factors = [factor(lr_scheduler.last_epoch) for factor in lr_scheduler.lr_lambdas]
        now = [float(rate * factor) for rate, factor in zip(lr_scheduler.base_lrs, factors, strict=True)]
        if now != before:  # repeat the scheduler's last step, which sets the rates and what the Trainer logs
            lr_scheduler.last_epoch -= 1
            lr_scheduler.step()
        if not math.isclose(now[0], before[0]) and state.is_world_process_zero:
            logger.warning("the learning rate jumps from %.2e to %.2e at step %d", before[0], now[0], state.global_step)


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the optimizer's weights in the order in which its state dict numbers them."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _settings(group: dict[str, Any]) -> dict[str, str]:
    """Return a new parameter group's settings as text. A scheduler will keep its `lr` as `initial_lr`."""
    keys = (key for key in group if key not in ("params", "param_names"))
    return {"initial_lr" if key == "lr" else key: repr(group[key]) for key in keys}


def _plain_sum(tensor: Tensor) -> float | None:
    """Return a sum by which ranks can compare a tensor, or None for a sharded one, whose parts differ rightly."""
    return None if isinstance(tensor, DTensor) else tensor.float().sum().item()


def _without_casts(loaded: Any, saved: Any) -> Any:
    """Undo what torch does to a weight's state as it loads: it casts tensors to that dtype, and garbles strings."""
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _without_casts(item, saved.get(key)) for key, item in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_without_casts, loaded, saved))
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor) and loaded.dtype != saved.dtype:
        return saved.to(loaded.device)
    return saved if isinstance(saved, str) else loaded


def _same_class(first: str, second: str) -> bool:
    """Return whether two full names are of one class. In the script that is being run, its module is `__main__`."""
    if first.startswith("__main__.") or second.startswith("__main__."):
        return first.rpartition(".")[2] == second.rpartition(".")[2]
    return first == second


def _read_record(checkpoint: Path) -> dict[str, Any]:
    return read_versioned(checkpoint / _RECORD_FILE, _RECORD_VERSION)


def _cannot_resume(checkpoint: Path, condition: str) -> UserError:
    return UserError(
        f"{checkpoint} can only be resumed {condition}. To go on from its weights with a new optimizer, "
        f"set model={checkpoint} and choose another training.output_dir"
    )
