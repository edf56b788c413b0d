"""How a launch ends before its last step: a request to stop, a callback, bad data, a divergence, or no memory."""

import logging
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import (
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from open_llama.checkpoints.checkpoint import UnloggedProgress, whole_checkpoints
from open_llama.checkpoints.slurm import JobEnd
from open_llama.config.schema import Config
from open_llama.errors import UserError
from open_llama.model import local_part
from open_llama.training.divergence import Divergence, Step
from open_llama.training.launch import wants

if TYPE_CHECKING:
    from open_llama.training.rank_loader import RankLoader
    from open_llama.training.saving import Saves

logger = logging.getLogger(__name__)

SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))
_JOB_END, _LAUNCHER_END = "the end of its Slurm job", "the end of its launcher"
REASONS = ("", "time_limit", _JOB_END, _LAUNCHER_END, *(number.name for number in SIGNALS))
_LAUNCHER_VARIABLES = ("ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID")


class Stopped(Exception):
    """Raised on every rank to leave the Trainer's loop after a request to stop, once nothing is unsaved."""


class DataFault(UserError):
    """Raised on every rank when one of them cannot read the rows of the next step."""


class EvaluationInterrupted(Exception):
    """Raised on every rank when a request to stop comes during the validation of a step that is not saved."""


class StopRequests:
    """Tells whether this rank should save and stop: for a signal, `time_limit`, or the end of its job or launcher."""

    def __init__(self, seconds: float | None, started: float) -> None:
        self._deadline = seconds and started + seconds
        self._job_end = JobEnd(started)
        self._launcher = os.getppid() if any(name in os.environ for name in _LAUNCHER_VARIABLES) else None
        self._signal: signal.Signals | None = None
        self._signalled_at = 0.0
        self.training = False  # whether there are steps that a stop would have to save

    @property
    def reason(self) -> int:
        """Return the index in `REASONS` of why to stop, or 0. It is a number so that ranks can exchange it."""
        if self._signal:
            return REASONS.index(self._signal.name)
        if self._launcher and os.getppid() != self._launcher:
            return REASONS.index(_LAUNCHER_END)
        if self._job_end.is_near(now := time.time()):
            return REASONS.index(_JOB_END)
        return REASONS.index("time_limit") if self._deadline and now >= self._deadline else 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take signals as requests to stop. While `training` is false, SIGTERM and Ctrl-C act as they did before."""
        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.getsignal(number) for number in SIGNALS if main}

        def handle(number: int, _: object) -> None:
            # One Ctrl-C can arrive twice, from the terminal and from a launcher. A later one is the user's.
            insists = number == signal.SIGINT and self._signal and time.monotonic() > self._signalled_at + 2
            if insists or not (self.training or signal.Signals(number).name == "SIGUSR1"):
                signal.signal(number, before[signal.Signals(number)] or signal.SIG_DFL)
                signal.raise_signal(number)
            elif not self._signal:
                self._signal, self._signalled_at = signal.Signals(number), time.monotonic()

        for number in before:
            signal.signal(number, handle)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


def leave_signals_to_the_rank(_: int) -> None:
    """Make a loader's worker ignore the signals to stop. They reach every process, and the rank still needs rows."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class StepWatch(TrainerCallback):
    """Makes the ranks agree after every step on its loss, and on whether to stop.

    A stop never falls inside a step. It interrupts a validation, which is deferred to the start of the next launch.
    """

    def __init__(
        self,
        loader: "RankLoader",
        requests: StopRequests,
        unlogged: UnloggedProgress,
        divergence: Divergence,
        saves: "Saves",
    ) -> None:
        self._loader, self._requests, self._divergence, self._saves = loader, requests, divergence, saves
        self.unlogged = unlogged
        self.step: Step  # the one under way
        self._losses: list[Tensor] = []  # of this rank's micro-batches
        self._reason = self._saved_step = 0

    def add_loss(self, loss: Tensor) -> None:
        """Note the loss of one micro-batch."""
        self._losses.append(loss)

    def take_mean_loss(self) -> float:
        """Return the mean loss of the steps since the last log, which an earlier launch may have written."""
        unlogged, self.unlogged = self.unlogged, replace(self.unlogged, loss=0, steps=0)
        return unlogged.loss / unlogged.steps

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._saved_step = state.global_step
        self._requests.training = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        losses, self._losses = torch.stack(self._losses).float(), []
        loss = self._agree(args, losses.sum(), may_stop=state.global_step < state.max_steps) / args.world_size
        if not math.isfinite(loss):
            raise self._not_finite(args, state, f"the loss is {loss}", losses.isfinite().tolist())
        self._divergence.add(loss, self.step)
        deferred = bool(self._reason) and control.should_evaluate
        self.unlogged = UnloggedProgress(self.unlogged.loss + loss, self.unlogged.steps + 1, deferred)
        if self._reason:
            control.should_evaluate, control.should_training_stop = False, True

    def on_prediction_step(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        # Nothing kills a launch at its `time_limit`, so once all steps are done it may as well finish the run.
        may_stop = state.global_step < state.max_steps or REASONS[self._requests.reason] != "time_limit"
        self._agree(args, torch.zeros((), device=args.device), may_stop)
        if self._reason and state.global_step == self._saved_step:
            raise self._stopped(state)
        if self._reason:
            self.unlogged = replace(self.unlogged, evaluation=True)
            raise EvaluationInterrupted

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Save a run that leaves the loop early, so that it can go on. If a callback ended it, log its end too."""
        if state.global_step < state.max_steps:
            control.should_log = not self._reason and self.unlogged.steps > 0
            control.should_save = control.should_log or self._saved_step != state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self._saved_step = state.global_step

    def is_saved(self, state: TrainerState) -> bool:
        return self._saved_step == state.global_step

    def raise_if_stopped(self, state: TrainerState) -> None:
        if self._reason:
            raise self._stopped(state)

    @torch.no_grad()
    def check_weights(self, args: TrainingArguments, state: TrainerState, model: PreTrainedModel) -> None:
        """Raise on every rank if any trained weight is not finite. A gradient can overflow where the loss did not."""
        local = (
            local_part(getattr(weight, "ds_tensor", weight)) for weight in model.parameters() if weight.requires_grad
        )
        extremes = [value.to(args.device) for each in local if each.numel() for value in each.aminmax()]
        damaged = (~torch.stack([torch.zeros((), device=args.device), *extremes]).isfinite()).any().float()
        if args.world_size > 1:
            torch.distributed.all_reduce(damaged)
        if damaged.item():
            raise self._not_finite(args, state, "the weights are no longer finite", [])

    def is_spoilt(self, state: TrainerState) -> bool:
        """Return on every rank whether the weights that are being saved, though finite, are no good to go on from."""
        rise = self._divergence.rise(after_update=state.global_step < state.max_steps)
        if rise and state.is_world_process_zero:
            logger.warning("the run has diverged by step %d, and will not resume there: %s", state.global_step, rise)
        return rise is not None

    def check_final_model(self, args: TrainingArguments, state: TrainerState, model: PreTrainedModel) -> None:
        """Raise on every rank if the run has ended in a divergence, unless it has a best model to fall back on."""
        self.check_weights(args, state, model)
        if not args.load_best_model_at_end and (rise := self._divergence.rise(after_update=False)):
            raise UserError(f"the run has diverged, so it has no final model: {rise}; {_after_divergence(args)}")

    def _agree(self, args: TrainingArguments, value: Tensor, may_stop: bool) -> float:
        """Return the sum of `value` over the ranks. The same exchange tells all of any one's request to stop."""
        asked = torch.zeros(len(REASONS))
        asked[self._requests.reason] = may_stop
        shared = torch.cat([value[None], asked[1:].to(value.device)])
        if args.world_size > 1:
            torch.distributed.all_reduce(shared)
        total, *reasons = shared.tolist()
        self._reason = max((index for index, ranks in enumerate(reasons, 1) if ranks), default=self._reason)
        return total

    def _stopped(self, state: TrainerState) -> Stopped:
        return Stopped(f"stopped by {REASONS[self._reason]} after step {state.global_step} of {state.max_steps}")

    def _not_finite(self, args: TrainingArguments, state: TrainerState, fault: str, finite: list[bool]) -> UserError:
        """Return the error for a step that diverged. `finite` says which micro-batches had a finite loss, if known."""
        batches = self._loader.sources_of_step
        suspects = [
            name
            for names, good in zip(batches, finite or [False] * len(batches), strict=True)
            if not good
            for name in names
        ]
        step = state.global_step
        self._saves.wait()  # the message names the newest checkpoint
        return UserError(
            f"{fault} at step {step}, with rows of {', '.join(sorted(set(gather_object(suspects))))} "
            f"(open-llama preview shows them with --start-step {step - 1}). Nothing of that step is saved; "
            + _after_divergence(args)
        )


def _after_divergence(args: TrainingArguments) -> str:
    start = next(iter(whole_checkpoints(Path(args.output_dir)).values()), "step 0")
    return f"the same command goes on from {start}, so lower training.learning_rate or mend the cause"


class CallbackRequests(TrainerCallback):
    """Makes what a user's callbacks set in `control` hold on every rank, and only between steps. It must come last.

    The Trainer would stop between two micro-batches, when the cursor has already passed the whole step. And a flag
    that is set on one rank alone would leave the others waiting for it.
    """

    _FLAGS = ("should_training_stop", "should_save", "should_evaluate", "should_log")

    def __init__(self, can_validate: bool) -> None:
        self._can_validate, self._stop = can_validate, False

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._hold_stop(control)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._hold_stop(control)
        control.should_training_stop = self._stop
        flags = torch.tensor([float(getattr(control, flag)) for flag in self._FLAGS], device=args.device)
        if args.world_size > 1:
            torch.distributed.all_reduce(flags)
        for flag, ranks in zip(self._FLAGS, flags.tolist(), strict=True):
            setattr(control, flag, ranks > 0)
        if control.should_evaluate and not self._can_validate:
            raise UserError("data.validation: required, because a callback asks for a validation")

    on_log = on_evaluate = on_save = on_step_end

    def _hold_stop(self, control: TrainerControl) -> None:
        """Take a request to stop out of `control`. To the Trainer the whole run is one epoch, so either flag counts."""
        self._stop = self._stop or control.should_training_stop or control.should_epoch_stop
        control.should_training_stop = control.should_epoch_stop = False


@contextmanager
def explaining_out_of_memory(config: Config, args: TrainingArguments) -> Iterator[None]:
    """Turn running out of memory into a `UserError` that names the settings to change, the most harmless first."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid"):
            raise UserError(
                "a worker of the data loader was killed, as happens when the host's memory runs out. The same command "
                "resumes the run; to need less, lower training.dataloader_num_workers"
            ) from None
        if not is_out_of_memory(error):
            raise
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        raise UserError(_memory_advice(config, args, functions)) from None


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether the error, or its cause, is a lack of memory. The host's allocator raises a `RuntimeError`."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            return True
        error = error.__cause__
    return False


def _memory_advice(config: Config, args: TrainingArguments, functions: set[str]) -> str:
    """Return the message for running out of memory. The `functions` that were running tell in which phase it was."""
    steps = []
    if "evaluation_loop" in functions:
        phase, rows = "in a validation", args.per_device_eval_batch_size
        steps += [f"lower training.per_device_eval_batch_size from {rows}"] * (rows > 1)
    elif "training_step" in functions:
        phase, rows = "in a training step", args.per_device_train_batch_size
        batch = rows * args.gradient_accumulation_steps * args.world_size
        kept = "" if config.data.global_batch_size else f", with data.global_batch_size={batch} to keep the batch"
        steps += [f"lower training.per_device_train_batch_size from {rows}{kept}"] * (rows > 1)
        steps += ["set training.activation_checkpointing=true"] * (not args.activation_checkpointing)
    else:
        phase = "for the weights, their gradients and the optimizer, whatever training.per_device_train_batch_size is"
    steps += [f"lower data.seq_length from {config.data.seq_length}"] * phase.startswith("in ")
    if wants("fsdp", args) or wants("deepspeed", args):
        steps.append("shard the model over more devices")
    elif not config.lora:
        steps.append("shard the model over several GPUs with accelerate_configs/fsdp2.yaml")
    steps += ["train an adapter with lora"] * (isinstance(config.model, str) and not config.lora)
    return f"out of memory {phase}: {'; or '.join([*steps, 'choose a smaller model'])}"
