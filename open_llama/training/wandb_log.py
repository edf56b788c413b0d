"""The Trainer's wandb callback, with one wandb run for all launches, and charts that hold every language."""

import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.integrations import WandbCallback

from open_llama.data.metrics_file import read_metrics
from open_llama.data.run_folder import WANDB_FILE
from open_llama.storage import read_versioned, write_versioned

logger = logging.getLogger(__name__)

_VERSION = 1
_CHART_POINTS = 10_000  # wandb's limit for the table behind a chart


class WandbLog(WandbCallback):
    """Comes after the callback that writes `metrics.jsonl`: the charts are drawn from that file, whole each time."""

    def __init__(self, languages: Sequence[str]) -> None:
        super().__init__()
        self._languages, self._own_run = languages, False

    def setup(self, args: Any, state: Any, model: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero and self._wandb.run is None:
            self._start(args, Path(args.output_dir), resumed=state.global_step > 0)
        super().setup(args, state, model, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, model: Any = None, logs: Any = None, **kwargs: Any) -> None:
        super().on_log(args, state, control, model, logs, **kwargs)
        scored = "eval_loss" in logs
        # A chart is a file, so shares are drawn at validations, at the end, and without validation at every save.
        if state.is_world_process_zero and (scored or "train_runtime" in logs):
            self._draw(args, state, scored)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_save(args, state, control, **kwargs)
        if state.is_world_process_zero and args.eval_strategy == "no":
            self._draw(args, state, scored=False)

    def close(self, failed: bool) -> None:
        if self._own_run:
            self._wandb.finish(exit_code=int(failed))

    def _start(self, args: Any, run: Path, resumed: bool) -> None:
        if resumed and (run / WANDB_FILE).exists():
            identity = read_versioned(run / WANDB_FILE, _VERSION)
        else:
            identity = {
                "id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4),
                "project": os.environ.get("WANDB_PROJECT", "huggingface"),
                "entity": os.environ.get("WANDB_ENTITY"),
            }
            write_versioned(run / WANDB_FILE, _VERSION, identity)
        options = {**identity, "name": args.run_name or run.resolve().name, "dir": os.environ.get("WANDB_DIR", run)}
        self._own_run = True
        if self._wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            self._wandb.init(**options)
            return
        try:
            if not self._wandb.login(timeout=60):
                raise self._wandb.Error("nobody is logged in")
            self._wandb.init(**options, resume="allow")
        except self._wandb.Error as error:
            logger.warning("wandb logs offline, for `wandb sync` to upload later: %s", str(error).partition("\n")[0])
            self._wandb.init(**options, mode="offline")

    def _draw(self, args: Any, state: Any, scored: bool) -> None:
        lines = read_metrics(Path(args.output_dir))
        charts = {"realised_shares": {name: f"share_{name}" for name in self._languages}}
        if scored:
            charts["validation_loss"] = {"(overall)": "eval_loss"} | {n: f"eval_{n}_loss" for n in self._languages}
        drawn = {}
        for title, keys in charts.items():
            series = {name: [(line["step"], line[key]) for line in lines if key in line] for name, key in keys.items()}
            # Every n-th point, counted from the last.
            stride = -(-max(map(len, series.values())) // max(1, _CHART_POINTS // len(series))) or 1
            series = {name: points[::-stride][::-1] for name, points in series.items() if points}
            if series:
                xs, ys = ([[point[axis] for point in points] for points in series.values()] for axis in (0, 1))
                chart = self._wandb.plot.line_series(xs, ys, list(series), title.replace("_", " "), "step")
                drawn[f"languages/{title}"] = chart
        if drawn:
            self._wandb.log({**drawn, "train/global_step": state.global_step})
