"""What a run reports as it goes: `metrics.jsonl`, progress on stderr, tokens, speed and wandb."""

import importlib
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from functools import cache
from html import escape
from pathlib import Path
from typing import Never

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import WandbCallback

from open_llama.checkpoints import migrate
from open_llama.checkpoints.folder import WANDB_FILE
from open_llama.config.schema import SOURCE
from open_llama.console import MANY, listed
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import DataPlan
from open_llama.data.documents import IGNORED
from open_llama.data.packing import Position
from open_llama.data.text_source import TextSource
from open_llama.evaluation.metrics import LANGUAGE_METRICS, LOSS, MACRO, SCORES, TASK_METRICS, task_names
from open_llama.evaluation.metrics_file import append_line, last_with, metrics_lines, read_metrics, write_lines
from open_llama.evaluation.results import Sample, read_samples, samples_up_to, write_samples
from open_llama.evaluation.score_tables import Values, with_error
from open_llama.mixture.policies import with_company
from open_llama.model.probes import ModelFlops
from open_llama.storage import read_versioned, write_versioned

logger = logging.getLogger(__name__)

# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. The first name that is part of the device's name is used.
_PEAKS = {
    **{"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250},
    **{"A100": 312, "L40S": 362, "L4": 121, "V100": 125, "T4": 65},
}
# A slow loader is named after this much waiting. The first step of a launch always waits, and does not count.
_STARVED_FRACTION = 0.1
_STARVED_SECONDS = 5.0
_WANDB_VERSION = 1
_CHART_POINTS = 10_000  # wandb's limit for the table behind a chart
_CHARTED_OF_MANY = 20


class MetricsFile(TrainerCallback):
    """Appends each log of training or validation to `metrics.jsonl`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        """Drop what a killed run logged after its checkpoint: that work is about to be repeated."""
        if state.is_world_process_zero:
            done = state.global_step
            lines = (line for line in (metrics_lines(self._folder) if done else ()) if line.step <= done)
            kept = (line for line in lines if not (args.eval_on_start and line.step == done and line.has(SCORES)))
            write_lines(self._folder, (line._replace(text=migrate.metrics_line(line.text)) for line in kept))
            write_samples(self._folder, samples_up_to(self._folder, done or -1))  # -1 keeps evaluate's

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step >= state.max_steps:
            control.should_log = True  # so that the last line has the whole run's token counts

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, logs: Values, **__: object) -> None:
        if state.is_world_process_zero and ("loss" in logs or "eval_runtime" in logs):
            # To the Trainer, the whole run is one epoch.
            append_line(self._folder, state.global_step, {key: logs[key] for key in logs if key != "epoch"})


class Progress(TrainerCallback):
    """Logs a short line for each log. The Trainer's own callbacks print every key, hundreds of them, to stdout."""

    def __init__(self) -> None:
        self._bar: tqdm[Never] | None = None

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, logs: Values, **__: object) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        step = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            rate = f"{logs['tokens_per_second']:,.0f} tokens/s  MFU {logs['mfu_over_runtime']:.0%}"
            rate += f"  copies of validation left out {logs[key]:,}" if (key := "validation_copies") in logs else ""
            logger.info("%s  loss %.4f  learning rate %.2e  %s", step, logs["loss"], logs["learning_rate"], rate)
        elif "eval_loss" in logs and state.max_steps:
            means = [metric for metric in LANGUAGE_METRICS if metric.is_main and metric.key(MACRO) in logs]
            shown = "".join(f"  macro {each.name} {logs[each.key(MACRO)]:{each.style}}" for each in means)
            logger.info("%s  validation loss %.4f%s", step, logs["eval_loss"], shown)
        if state.max_steps and (names := task_names(logs)):
            for metric in (metric for metric in TASK_METRICS if metric.is_main):
                if own := [name for name in names if metric.key(name) in logs]:
                    scores = [f"{name} {with_error(logs, metric.key(name), metric.style)}" for name in own]
                    logger.info("%s  %s: %s", step, metric.label, listed(scores))

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, *_: object, eval_dataloader: Sized | None, **__: object
    ) -> None:
        if state.is_world_process_zero and not args.disable_tqdm:
            if self._bar is None:
                self._bar = tqdm(desc="validation", total=len(eval_dataloader or ()), leave=False, disable=None)
            if eval_dataloader is None:  # the batches of tasks and samples follow, uncounted
                self._bar.total = None
            self._bar.update()


def token_counts(plan: DataPlan, cursor: Cursor) -> dict[str, float]:
    """Return the tokens seen and the shares by language. They come from the cursor, so the device counts nothing."""
    lanes: dict[str, list[Position]] = {source.name: [] for source in plan.sources}
    for (name, _), position in cursor.positions.items():
        lanes[name].append(position)
    seen, copies = Counter[str](), sum(source.copies for source in plan.sources)
    of_sources = plan.tokens_seen(cursor)
    for source in plan.sources:
        seen[source.language] += of_sources[source.name]
        copies += sum(position.block.copies for position in lanes[source.name])
    total = seen.total()
    seen.update({SOURCE + name: of_sources[name] for name in with_company(plan.language_of_sources)})
    return {
        "tokens_seen": total,
        "skipped_rows": sum(source.skipped_records(lanes[source.name]) for source in plan.sources),
        **({"validation_copies": copies} if copies else {}),
        **{f"tokens_seen_{language}": tokens for language, tokens in seen.items()},
        **{f"share_{language}": tokens / total for language, tokens in seen.items()},
    }


class Throughput(TrainerCallback):
    """Measures tokens a second, model FLOP utilisation and the wait for rows, leaving out validation and saving."""

    def __init__(self, plan: DataPlan, flops: ModelFlops, find_peak: Callable[[], float]) -> None:
        self._plan, self._flops, self._find_peak, self._peak = plan, flops, find_peak, find_peak()
        self._since = time.perf_counter()
        self._waits: list[float] = []  # for each step since the last log
        self._durations: list[float] = []
        self._tokens = self._pairs = 0
        self._first, self._warned = True, False
        self._all_waited = self._all_seconds = 0.0

    def add(self, waited: float, tokens: int, pairs: int) -> None:
        """Note how long this rank waited for a step's rows, and how many tokens and pairs they hold."""
        self._waits.append(waited)
        self._tokens += tokens
        self._pairs += pairs

    def read(self, args: TrainingArguments) -> dict[str, float]:
        """Return the figures since the last reading, and warn once of a slow loader. Every rank must call this."""
        waits, durations, skip = self._waits, self._durations, int(self._first)
        own = self._tokens, self._pairs, sum(waits) / sum(durations), sum(waits[skip:]), sum(durations[skip:])
        tokens, pairs, fractions, waited, seconds = zip(*gather_object([own]), strict=True)
        self._waits, self._durations, self._tokens, self._pairs, self._first = [], [], 0, 0, False
        self._all_waited += max(waited)
        self._all_seconds += max(seconds)
        if not self._warned and self._all_waited > max(_STARVED_SECONDS, _STARVED_FRACTION * self._all_seconds):
            self._warned = True
            share = self._all_waited / self._all_seconds
            logger.warning("training waits for data %.0f%% of the time; %s", 100 * share, self._advice(args))
        flops = (sum(tokens) * self._flops.per_token + sum(pairs) * self._flops.per_pair) / sum(durations) / len(tokens)
        if flops > self._peak:  # the peak was timed while something else used the device
            _fastest_matmul.cache_clear()
            self._peak = max(self._peak, self._find_peak())
        return {
            "tokens_per_second": sum(tokens) / sum(durations),
            "mfu_over_runtime": flops / self._peak,
            "data_wait_over_runtime": max(fractions),
        }

    def on_step_end(self, *_: object, **__: object) -> None:
        self._durations.append(time.perf_counter() - self._since)
        self._restart_clock()

    def _restart_clock(self, *_: object, **__: object) -> None:
        self._since = time.perf_counter()

    on_train_begin = on_evaluate = on_save = _restart_clock

    def _advice(self, args: TrainingArguments) -> str:
        """Return what would make the rows come faster."""
        workers = args.dataloader_num_workers
        more = f"set training.dataloader_num_workers={max(2, 2 * workers)} if there are cores to spare"
        if not (streams := self._plan.streams):
            texts = any(isinstance(source.training, TextSource) for source in self._plan.sources)
            if texts:
                return f"each source is tokenized once, when it is first needed. If the wait lasts, {more}"
            return f"{more}, or copy the token folders to a faster disk"
        prepare = "tokenize beforehand with `open-llama prepare`"
        if 2 * workers > sum(max(1, source.lanes // args.world_size) for source in streams):
            return f"more workers would have no lanes to read, so {prepare}"
        return f"{more}, or {prepare}"


def tokens_and_pairs(batch: dict[str, Tensor], padded: bool) -> tuple[int, int]:
    """Return the batch's tokens, and its pairs of a token and one that it attends to, ignoring sliding windows.

    Context counts too. A `padded` row is taken to end with its last target.
    """
    targets = batch["shift_labels"].numpy() != IGNORED
    real = np.maximum.accumulate(targets[:, ::-1], axis=1)[:, ::-1] if padded else np.ones_like(targets)
    positions = batch["position_ids"].numpy() if "position_ids" in batch else np.arange(real.shape[1])
    return int(real.sum()), int(((positions + 1) * real).sum())


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's peak FLOP/s from its data sheet, or else from its fastest matmul in a short trial."""
    if device.type == "cuda" and dtype != torch.float32:
        name = f" {torch.cuda.get_device_name(device).replace('-', ' ')} "
        if known := next((peak for part, peak in _PEAKS.items() if f" {part} " in name and " MIG " not in name), None):
            return known * 1e12
    return _fastest_matmul(device, dtype)


@cache
def _fastest_matmul(device: torch.device, dtype: torch.dtype) -> float:
    rates, size = [], 128
    while size <= 8192:
        matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
        for _ in range(3):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        rates.append(2 * size**3 / min(seconds))
        if min(seconds) > 0.002:
            break
        size *= 2
    return max(rates)


class WandbLog(WandbCallback):
    """The Trainer's wandb callback, with one wandb run for all launches, and charts that hold every language.

    It must come after `MetricsFile`, because each chart is drawn anew from `metrics.jsonl`.
    """

    def __init__(self, languages: Sequence[str]) -> None:
        super().__init__()
        self._library = importlib.import_module("wandb")  # an optional dependency
        self._languages, self._own_run = languages, False

    def setup(self, args: TrainingArguments, state: TrainerState, model: PreTrainedModel, **kwargs: object) -> None:
        if state.is_world_process_zero and self._library.run is None:
            self._start(args, Path(args.output_dir), resumed=state.global_step > 0)
        super().setup(args, state, model, **kwargs)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *more: object, logs: Values, **kwargs: object
    ) -> None:
        super().on_log(args, state, *more, logs=logs, **kwargs)
        scored = "eval_runtime" in logs
        # A chart is a file, so shares are drawn at validations, at the end, and without validation at every save.
        if state.is_world_process_zero and (scored or "train_runtime" in logs):
            self._draw(args, state, scored)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        super().on_save(args, state, control, **kwargs)
        if state.is_world_process_zero and args.eval_strategy == "no":
            self._draw(args, state, scored=False)

    def close(self, failed: bool) -> None:
        """Finish the wandb run, unless the user's own code started it."""
        if self._own_run:
            self._library.finish(exit_code=int(failed))

    def _start(self, args: TrainingArguments, run: Path, resumed: bool) -> None:
        """Start a wandb run, or resume that of the first launch. Without a login or a network, log offline."""
        if resumed and (run / WANDB_FILE).exists():
            identity = read_versioned(run / WANDB_FILE, _WANDB_VERSION)
        else:
            identity = {
                "id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4),
                "project": os.environ.get("WANDB_PROJECT", "huggingface"),
                "entity": os.environ.get("WANDB_ENTITY"),
            }
            write_versioned(run / WANDB_FILE, _WANDB_VERSION, identity)
        options = {**identity, "name": args.run_name or run.resolve().name, "dir": os.environ.get("WANDB_DIR", run)}
        self._own_run = True
        if self._library.setup().settings.mode in ("offline", "dryrun", "disabled"):
            self._library.init(**options)
            return
        try:
            if not self._library.login(timeout=60):
                raise self._library.Error("nobody is logged in")
            self._library.init(**options, resume="allow")
        except self._library.Error as error:
            logger.warning("wandb logs offline, for `wandb sync` to upload later: %s", str(error).partition("\n")[0])
            self._library.init(**options, mode="offline")

    def _draw(self, args: TrainingArguments, state: TrainerState, scored: bool) -> None:
        """Log a chart of the languages' shares and, if `scored`, one of their validation losses."""
        run, languages = Path(args.output_dir), self._languages
        if len(languages) > MANY:  # the others have their own figures in wandb, but would make a chart unreadable
            seen = last_with(run, "tokens_seen")
            languages = sorted(languages, key=lambda name: -seen.get(f"tokens_seen_{name}", 0))[:_CHARTED_OF_MANY]
        lines = read_metrics(run, most=_CHART_POINTS // (min(len(self._languages), 2 * MANY) + 1) - 1)
        charts = {"realised_shares": {name: f"share_{name}" for name in languages}}
        if scored:
            charts["validation_loss"] = {"(overall)": "eval_loss"} | {name: LOSS.key(name) for name in languages}
        drawn = {}
        for title, keys in charts.items():
            series = {name: [(line["step"], line[key]) for line in lines if key in line] for name, key in keys.items()}
            series = {name: points for name, points in series.items() if points}
            if series:
                xs, ys = ([[point[axis] for point in points] for points in series.values()] for axis in (0, 1))
                chart = self._library.plot.line_series(xs, ys, list(series), title.replace("_", " "), "step")
                drawn[f"languages/{title}"] = chart
        if scored and (samples := [each for each in read_samples(run) if each.step == state.global_step]):
            # A table can be searched, but only HTML sets a script from right to left.
            page = "".join(f"<h4>{escape(each.lang)}</h4>{each.html}" for each in samples)
            drawn["samples/table"] = self._library.Table(columns=list(Sample._fields), data=list(map(list, samples)))
            drawn["samples/text"] = self._library.Html(f'<meta charset="utf-8">{page}', data_is_not_path=True)
        if drawn:
            self._library.log({**drawn, "train/global_step": state.global_step})
