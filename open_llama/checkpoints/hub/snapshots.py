"""What is pushed of a checkpoint or a final model, laid out as in the repository."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from open_llama.base_model import ADAPTER_BASE_FILE
from open_llama.checkpoints import migrate
from open_llama.checkpoints.checkpoint import RECORD_FILE, CheckpointRecord, Spared, best_step, whole_checkpoints
from open_llama.checkpoints.folder import BASE_SCORES_FILE, CONFIG_FILE, ID_FILE, WANDB_FILE, RunFolder
from open_llama.checkpoints.history import HISTORY_FILE
from open_llama.checkpoints.model_card import CARD_FILE, run_card
from open_llama.checkpoints.origin import INHERITED_FILES
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import PLAN_FILE
from open_llama.evaluation.metrics_file import METRICS_FILE, metrics_lines, write_lines
from open_llama.evaluation.results import SAMPLES_FILE
from open_llama.storage import write_versioned, write_whole

LAST_CHECKPOINT = "last-checkpoint"  # the folder of the repository that holds the newest whole checkpoint
RESUME_FILE, RESUME_VERSION = "resume.json", 1  # names that folder and its files
# Only the files named here or in a checkpoint's record are uploaded, because users may keep keys in a run folder.
MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "model-*-of-*.safetensors"),
    *("model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "tokenizer.model", "spiece.model", "sentencepiece*.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "configuration_*.py", "modeling_*.py", "tokenization_*.py"),
    *("adapter_config.json", "adapter_model.safetensors", ADAPTER_BASE_FILE, HISTORY_FILE, *INHERITED_FILES),
)
# These travel inside a whole checkpoint.
RUN_FILES = (PLAN_FILE, CONFIG_FILE, WANDB_FILE, METRICS_FILE, BASE_SCORES_FILE, SAMPLES_FILE, ID_FILE)


@dataclass(frozen=True)
class Snapshot:
    """The files of one upload, in a folder that is laid out like the repository.

    They are hard links, which take no space and survive if their checkpoint is deleted before the upload.
    """

    folder: Path
    title: str
    step: int
    spared: Spared  # as of that step
    is_checkpoint: bool = False  # or else the final model, which gets no `step-N` tag

    @property
    def files(self) -> dict[str, Path]:
        return {p.relative_to(self.folder).as_posix(): p for p in sorted(self.folder.rglob("*")) if p.is_file()}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def checkpoint_snapshot(checkpoint: Path, into: Path, repo: str, strategy: str | None) -> Snapshot:
    """Return a snapshot with the checkpoint's model at the top, and as much more as the `hub_strategy` asks for.

    By default that is the whole checkpoint, so that a lost machine loses no run.
    """
    run, step = checkpoint.parent, Cursor.load(checkpoint).step
    _link_model(checkpoint, into, run, step, step, repo)
    if strategy != "every_save":
        whole = into / (checkpoint.name if strategy == "all_checkpoints" else LAST_CHECKPOINT)
        if recorded := CheckpointRecord.load(checkpoint).files:
            names = [*recorded, RECORD_FILE]
        else:
            names = _files_named(checkpoint, (*MODEL_FILES, *migrate.UNRECORDED_STATE))
        for name in names:
            _link(checkpoint / name, whole / name)
        for name in RUN_FILES:
            if (source := into / name if name == METRICS_FILE else run / name).exists():
                _link(source, whole / name)
                names.append(name)
        migrate.mask_credentials(whole)
        write_versioned(into / RESUME_FILE, RESUME_VERSION, {"step": step, "folder": whole.name, "files": names})
    return Snapshot(into, checkpoint.name, step, spared_in(run, checkpoint), is_checkpoint=True)


def final_snapshot(run: Path, into: Path, repo: str) -> Snapshot:
    """Return a snapshot of the run's final model."""
    step = Cursor.load(run).step
    _link_model(run, into, run, RunFolder(run).step_of_final_model(), step, repo)
    return Snapshot(into, "the final model", step, spared_in(run, next(iter(whole_checkpoints(run).values()), None)))


def spared_in(run: Path, checkpoint: Path | None) -> Spared:
    """Return what the run's rotation spares once it has this checkpoint. Without any, the metrics show the best."""
    training, best = RunFolder(run).saved_config().training, None
    if checkpoint:
        best = best_step(checkpoint)
    elif training.metric_for_best_model or training.load_best_model_at_end:
        key = "eval_" + (training.metric_for_best_model or "loss").removeprefix("eval_")
        scores = {line.step: line.values()[key] for line in metrics_lines(run) if line.step and line.has(key)}
        best = (max if training.greater_is_better else min)(scores, key=scores.__getitem__, default=None)
    return Spared(training.decay_start, best)


def _link_model(source: Path, into: Path, run: Path, model_step: int, step: int, repo: str) -> None:
    """Fill `into` with the model in `source`, its card as of `model_step`, and the metrics up to `step`."""
    shutil.rmtree(into, ignore_errors=True)
    for name in _files_named(source, MODEL_FILES):
        _link(source / name, into / name)
    if (run / ID_FILE).exists():
        _link(run / ID_FILE, into / ID_FILE)
    write_lines(into, (line for line in metrics_lines(run) if line.step <= step))
    write_whole(into / CARD_FILE, run_card(run, model_step, repo, source))


def _files_named(folder: Path, patterns: Iterable[str]) -> list[str]:
    return sorted({path.name for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Google Drive, for one, has no hard links
        shutil.copyfile(source, target)
