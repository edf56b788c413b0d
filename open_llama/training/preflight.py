"""Try a run before paying for it: time its first steps, save and resume them, and compare with the stock model."""

import logging
import math
import os
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import torch
from accelerate.utils import gather_object
from transformers import (
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from open_llama.checkpoints.folder import RunFolder
from open_llama.checkpoints.resume import SavedRun
from open_llama.config.resolving import ResolvedConfig
from open_llama.config.schema import Config, with_training
from open_llama.config.training_fields import Training
from open_llama.errors import UserError, as_user_error
from open_llama.model import local_part
from open_llama.run_data import RunData
from open_llama.training.check_comparison import SGD_STEP, Comparison, Done, compare, free_memory
from open_llama.training.fast_path import layers_of
from open_llama.training.launch import (
    check_reporting,
    closing_group_at_exit,
    fit_to_batch,
    from_first_rank,
    provisional_arguments,
    training_arguments,
    validations_and_saves,
    wants,
)
from open_llama.training.logs import Progress
from open_llama.training.run import launch_config, ready_trainer, run_data
from open_llama.training.stops import Stopped, StopRequests, explaining_out_of_memory

logger = logging.getLogger(__name__)

# The first steps compile and allocate. Timing then goes on for so many seconds, within these numbers of steps.
_WARM_UP_STEPS = 2
_TIMED_SECONDS = 10
_TIMED_STEPS = range(2, 20)
_REPEATED_STEPS = 2
_VALIDATION_BATCHES = 4  # for each rank
_LOSS_TOLERANCE = 1e-3  # a GPU adds gradients in no fixed order
_ROW_KEYS = ("input_ids", "shift_labels", "position_ids", "lang_code")


@dataclass(frozen=True)
class Trial:
    """What the first steps of a run show, and what follows from that for the whole run on this machine."""

    devices: str
    path: str  # the kernels, compiling and precision that ran
    tokens_per_second: float
    work: dict[str, tuple[int, float]]  # the number and the total seconds of the run's steps, validations and saves
    on_gpu: bool
    peak_memory: int  # of the fullest rank
    total_memory: int
    checkpoint_bytes: int
    disk_bytes: int  # the most that the run folder will hold
    free_disk_bytes: int
    resume_faults: list[str]  # what differs after a resume


def check(config: Config, on_trial: Callable[[Trial], None]) -> Comparison:
    """Try `config` as a new run, whatever its `output_dir` holds, and return the comparison with the stock model.

    `on_trial` gets the first half of the results at once, so that they are not lost if the second half fails.
    """
    with closing_group_at_exit(), ExitStack() as held:
        config = launch_config(config.replaced(branch_from=None), None, provisional_arguments(config))
        args = training_arguments(config)
        check_reporting(args)
        from_first_rank(args, RunFolder(Path(args.output_dir)).check_writable)
        folder = held.enter_context(_temporary_folder(args))
        data = run_data(config, args, None)
        requests = StopRequests(None, time.time())
        try:
            logger.info("checking, 1 of 2: real steps, a save and a resume, in %s", folder)
            first, second, checkpoint = _two_launches(_trial_config(config, folder / "trial"), data, requests)
            minutes, validates = config.training.save_minutes, not data.validation.is_empty
            on_trial(trial := _projected(first, second, checkpoint, args, minutes, validates))
            if trial.disk_bytes > trial.free_disk_bytes:
                logger.warning("%s has too little room for the run's checkpoints", args.output_dir)
            logger.info("checking, 2 of 2: one step of plain SGD beside the stock model")
            plain_sgd = _trial_config(config, folder / "comparison", **SGD_STEP).replaced(teacher=None)
            return compare(plain_sgd, data, requests, first.parameters, first.layer_parameters)
        except Stopped as stop:
            raise UserError(f"the check was {stop}") from None


@contextmanager
def _temporary_folder(args: TrainingArguments) -> Iterator[Path]:
    """Yield a folder under TMPDIR. Several nodes need one that they share, and get it beside `output_dir`."""
    several_nodes = args.world_size > int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size))
    parent = _nearest_folder(Path(args.output_dir).absolute().parent) if several_nodes else None

    def create() -> Path:
        with as_user_error("cannot create a temporary folder"):
            return Path(tempfile.mkdtemp(prefix="open_llama_check_", dir=parent))

    folder = from_first_rank(args, create)
    with ExitStack() as closing:
        closing.callback(shutil.rmtree, folder, ignore_errors=True)  # on any rank, since any may be the one that fails
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            closing.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield folder


def _trial_config(config: ResolvedConfig, folder: Path, **training: object) -> ResolvedConfig:
    """Return the config with another run folder. It reports nowhere, and saves and validates only on request."""
    steps = max(config.training.max_steps, _WARM_UP_STEPS + _TIMED_STEPS.stop + _REPEATED_STEPS)
    fields = {
        **{"output_dir": str(folder), "max_steps": steps, "resume_from_checkpoint": None, "report_to": "none"},
        **{"eval_on_start": False, "eval_steps": steps, "save_strategy": "no", "load_best_model_at_end": False},
        **{"logging_strategy": "steps", "logging_steps": 1, "push_to_hub": False},
    }
    return with_training(config, **fields | training)


def _two_launches(config: ResolvedConfig, data: RunData, requests: StopRequests) -> tuple["_Launch", "_Launch", Path]:
    """Return a launch that saves and goes on, a second one that resumes from that checkpoint, and the checkpoint."""
    first, second = _Launch(), _Launch()
    args = training_arguments(config)
    fit_to_batch(args, config)
    # The longest windows come first, and one whole batch of them shows the memory. The others are spread evenly.
    windows, batch = data.validation.windows, args.per_device_eval_batch_size * args.world_size
    sample = windows[:batch] + windows[batch :: max(1, math.ceil(len(windows) / (batch * _VALIDATION_BATCHES)))]
    first.validates = not data.validation.is_empty and args.eval_strategy != "no"
    first.run(config, args, replace(data, validation=replace(data.validation, windows=sample)), None, requests)
    of_documents = (first.validation_seconds - first.task_seconds) * len(windows) / max(1, len(sample))
    first.validation_seconds = of_documents + first.task_seconds
    first.peak_memory = max(gather_object([_peak_memory(args.device)]))

    args, folder = training_arguments(config), RunFolder(Path(args.output_dir))
    saved = from_first_rank(args, lambda: folder.saved_run(config))
    assert saved is not None
    second.saved_step = first.saved_step
    second.run(config, args, run_data(config, args, saved), saved, requests)
    return first, second, saved.folder


def _projected(
    first: "_Launch", second: "_Launch", checkpoint: Path, args: TrainingArguments, minutes: float, validates: bool
) -> Trial:
    """Return what the two launches mean for the whole run, whose arguments are `args` and `save_minutes`."""
    rate = statistics.median(line["tokens_per_second"] for line in first.logs[_WARM_UP_STEPS : first.saved_step])
    step_seconds = first.logs[-1]["tokens_seen"] / len(first.logs) / rate
    validations, saves = validations_and_saves(args)
    validations = validations + args.eval_on_start if validates else 0

    sizes = {path: path.stat().st_size for path in checkpoint.rglob("*") if path.is_file()}
    final_model = sum(size for path, size in sizes.items() if path.suffix == ".safetensors")
    # An old checkpoint is removed only once the new one is in place, and the best one is kept beside the newest.
    limit = max(args.save_total_limit, 1 + bool(args.metric_for_best_model)) if args.save_total_limit else saves
    if saves and Training(vars(args)).decay_start:  # that step's checkpoint comes on top, and stays
        saves, limit = saves + 1, limit + 1
    interim = bool(saves) and 0 < 60 * minutes < min(args.save_steps, args.max_steps) * step_seconds

    on_gpu = args.device.type == "cuda"
    device = torch.cuda.get_device_name(args.device) if on_gpu else args.device.type.upper()
    wrapper = "FSDP" if wants("fsdp", args) else "DeepSpeed" if wants("deepspeed", args) else "DDP"
    return Trial(
        devices=f"{args.world_size} × {device}" + (f", under {wrapper}" if args.world_size > 1 else ""),
        path=first.path,
        tokens_per_second=rate,
        work={
            "step": (args.max_steps, args.max_steps * step_seconds),
            "validation": (validations, validations * first.validation_seconds),
            "save": (saves, saves * first.save_seconds),
        },
        on_gpu=on_gpu,
        peak_memory=first.peak_memory,
        total_memory=torch.cuda.mem_get_info(args.device)[1] if on_gpu else psutil.virtual_memory().total,
        checkpoint_bytes=sum(sizes.values()),
        disk_bytes=(min(saves, limit + 1) + interim) * sum(sizes.values()) + final_model,
        free_disk_bytes=shutil.disk_usage(_nearest_folder(Path(args.output_dir).absolute())).free,
        resume_faults=list(dict.fromkeys(gather_object(_resume_faults(first, second)))),
    )


@dataclass(eq=False)
class _Launch(TrainerCallback):
    """Runs one launch and records it. The first decides when to save; both end some steps after that checkpoint."""

    saved_step: int = 0
    validates: bool = False
    logs: list[dict[str, float]] = field(default_factory=list)
    rows: list[list[int]] = field(default_factory=list)  # that reached this rank's model after the checkpoint
    optimizer_state: list[float] = field(default_factory=list)  # the norms of its tensors at the checkpoint
    path: str = ""
    parameters: int = 0
    layer_parameters: list[int] = field(default_factory=list)
    validation_seconds: float = 0
    task_seconds: float = 0  # of those
    save_seconds: float = 0
    peak_memory: int = 0
    _recording: bool = False
    _timing_since: float = 0
    _logged_at: float = 0

    def run(
        self, config: Config, args: TrainingArguments, data: RunData, saved: SavedRun | None, requests: StopRequests
    ) -> None:
        with explaining_out_of_memory(config, args):
            trainer = ready_trainer(config, args, data, saved, requests)
            self.parameters = _parameter_count(trainer.model)
            self.layer_parameters = list(map(_parameter_count, layers_of(trainer.model)))
            trainer.model.register_forward_pre_hook(self._note_rows, with_kwargs=True, prepend=True)
            trainer.remove_callback(Progress)  # it would show scores of a sample, and steps beyond the run's last
            trainer.add_callback(self)
            with suppress(Done):
                trainer.train_to_the_end(str(saved.folder) if saved else None)
            trainer.saves.wait()
        self.path = trainer.fast.describe()
        del trainer
        free_memory()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        timed = state.global_step - _WARM_UP_STEPS
        if timed == 0:
            self._timing_since = time.perf_counter()
            control.should_evaluate = self.validates  # so that the timed validation finds its kernels loaded
        elif timed in _TIMED_STEPS and not self.saved_step:
            enough = timed == _TIMED_STEPS[-1] or time.perf_counter() > self._timing_since + _TIMED_SECONDS
            if any(gather_object([enough])):
                self.saved_step, control.should_save, control.should_evaluate = state.global_step, True, self.validates

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: dict[str, float], **__: object
    ) -> None:
        self._logged_at = time.perf_counter()
        self.validation_seconds = logs.get("eval_runtime", self.validation_seconds)
        self.task_seconds = logs.get("eval_tasks_runtime", self.task_seconds)
        if "loss" in logs:
            self.logs.append(dict(logs))
            logger.info(
                "step %d  loss %.4f  %s tokens/s", state.global_step, logs["loss"], f"{logs['tokens_per_second']:,.0f}"
            )
            if self.saved_step and state.global_step >= self.saved_step + _REPEATED_STEPS:
                raise Done

    def on_save(self, *_: object, optimizer: torch.optim.Optimizer, **__: object) -> None:
        self.save_seconds = time.perf_counter() - self._logged_at
        self._at_checkpoint(optimizer)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, optimizer: torch.optim.Optimizer, **__: object
    ) -> None:
        if state.global_step:
            self._at_checkpoint(optimizer)

    def _at_checkpoint(self, optimizer: torch.optim.Optimizer) -> None:
        """Note the optimizer's state, whose loss would hardly show in the next losses during the warm-up."""
        tensors = (each for values in optimizer.state.values() for each in values.values() if torch.is_tensor(each))
        self.optimizer_state, self._recording = sorted(local_part(each).float().norm().item() for each in tensors), True

    def _note_rows(self, model: torch.nn.Module, _: object, inputs: dict[str, torch.Tensor]) -> None:
        if self._recording and model.training:
            self.rows += [row for key in _ROW_KEYS if key in inputs for row in inputs[key].tolist()]


def _resume_faults(unbroken: _Launch, resumed: _Launch) -> list[str]:
    """Return the names of what differs between the two launches after the checkpoint."""

    def close(first: list[float], second: list[float], tolerance: float) -> bool:
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs)

    def logged(key: str) -> tuple[list[float], list[float]]:
        return [line[key] for line in unbroken.logs[unbroken.saved_step :]], [line[key] for line in resumed.logs]

    same = {
        "rows": unbroken.rows == resumed.rows,
        "token counts": close(*logged("tokens_seen"), 0),
        "losses": close(*logged("loss"), _LOSS_TOLERANCE),
        "learning rates": close(*logged("learning_rate"), 1e-9),
        "optimizer states": close(unbroken.optimizer_state, resumed.optimizer_state, 1e-5),
    }
    return [name for name, holds in same.items() if not holds]


def _parameter_count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _peak_memory(device: torch.device) -> int:
    """Return the most bytes that tensors have taken on a GPU, or that this process has taken on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _nearest_folder(path: Path) -> Path:
    """Return the path or, if that is no folder yet, its nearest parent that is one."""
    return next(folder for folder in (path, *path.parents) if folder.is_dir())
