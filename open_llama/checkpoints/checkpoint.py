"""A run's checkpoints and its final model: committing them, finding one to resume from, and removing old ones.

The Trainer writes into a staging folder inside the run folder. Only what is complete moves out of it, so a kill never
leaves half a checkpoint under a checkpoint's name.
"""

import json
import logging
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

from pydantic import Field

from open_llama.base_model import ADAPTER_BASE_FILE
from open_llama.checkpoints.checksums import (
    RECORD_VERSION,
    Checksums,
    checksum,
    checksums_of,
    is_whole,
    read_record,
    save_checksums,
)
from open_llama.data.cursor import CURSOR_FILE, CURSOR_VERSION
from open_llama.errors import UserError, as_user_error
from open_llama.storage import publish_folder, read_versioned, sync, write_versioned

logger = logging.getLogger(__name__)

STAGING = ".saving"  # what lies here after a kill is never read
RECORD_FILE = "checkpoint.json"
STATE_FILE = "trainer_state.json"  # the Trainer writes it last
SPOILT = "the run had diverged by then"
_CARD = "README.md"  # its checksum is not verified, because people may edit it
# The files of a checkpoint that are no part of its model.
_TRAINING_STATE = (
    *("optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", STATE_FILE, "pytorch_model_fsdp*"),
    *("global_step*", "latest", "zero_to_*.py", RECORD_FILE, CURSOR_FILE, "gradient_norms.json"),
)


@dataclass(frozen=True)
class UnloggedProgress:
    """The training that a checkpoint holds and `metrics.jsonl` does not show yet. The resumed run logs it."""

    loss: float = 0  # summed over the steps since the last log
    steps: int = 0
    evaluation: bool = False  # whether one was due at this step, and was put off by a stop


@dataclass(frozen=True)
class CheckpointRecord:
    """The content of `checkpoint.json`, by which a damaged checkpoint is recognised."""

    files: Checksums
    ranks: int | None  # the world size that wrote the checkpoint
    unlogged: Annotated[UnloggedProgress, Field(alias="unreported")]
    spoilt: bool = False  # whether the run had diverged
    interim: bool = False  # whether it was saved for `training.save_minutes`, and so lasts only until the next

    @property
    def model_files(self) -> Checksums:
        return {name: entry for name, entry in self.files.items() if name != _CARD and _is_of_model(name)}

    def save(self, checkpoint: Path) -> None:
        content = {"files": self.files, "ranks": self.ranks, "unreported": asdict(self.unlogged), "spoilt": self.spoilt}
        write_versioned(checkpoint / RECORD_FILE, RECORD_VERSION, content | {"interim": self.interim})

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointRecord | None":
        """Return the record of a checkpoint: None if it is damaged, and an empty one if its release kept none."""
        path = checkpoint / RECORD_FILE
        return read_record(path, cls) if path.exists() else cls({}, None, UnloggedProgress())

    @classmethod
    def load(cls, checkpoint: Path) -> "CheckpointRecord":
        if (record := cls.read(checkpoint)) is None:
            raise UserError(f"{checkpoint / RECORD_FILE} is damaged")
        return record


def commit(staged: Path, ranks: int, unlogged: UnloggedProgress, spoilt: bool, interim: bool = False) -> Path:
    """Move a checkpoint from the staging folder into the run folder, replacing any of that step, and return it."""
    CheckpointRecord(checksums_of(staged, _files_in(staged)), ranks, unlogged, spoilt, interim).save(staged)
    checkpoint = staged.parent.parent / staged.name
    publish_folder(staged, checkpoint)
    return checkpoint


def copy_model(checkpoint: Path, staged: Path) -> None:
    """Copy the model and the tokenizer of a checkpoint, without its training state, into the new folder `staged`."""
    staged.mkdir(parents=True)
    for path in checkpoint.iterdir():
        if _is_of_model(path.name):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staged / path.name)


def _is_of_model(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in _TRAINING_STATE)


def commit_final(staged: Path, run: Path, copy_of: Path | None) -> None:
    """Move the final model, which may be a copy of a checkpoint's, from the staging folder into the run folder.

    The run folder cannot be replaced whole, so the files move one by one. The cursor marks the model as complete: the
    old one is removed first, and the new one arrives last.
    """
    save_checksums(staged, copy_of)
    names = sorted(_files_in(staged), key=lambda name: name == CURSOR_FILE)
    for name in names:
        sync(staged / name)
    (run / CURSOR_FILE).unlink(missing_ok=True)
    for old in (*run.glob("model-*-of-*.safetensors"), run / "model.safetensors.index.json", run / "model.safetensors"):
        if old.name not in names:
            old.unlink(missing_ok=True)
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (staged / name).replace(run / name)
    sync(run)


def clear_staging(run: Path) -> None:
    shutil.rmtree(run / STAGING, ignore_errors=True)


@dataclass(frozen=True)
class Spared:
    """The checkpoints that stay whatever the limit is, in the run folder and on the Hub."""

    decay_start: int | None = None  # the last one up to this step is the one to branch from
    best: int | None = None

    def among(self, steps: Collection[int]) -> set[int]:
        stable = max((step for step in steps if step <= (self.decay_start or 0)), default=None)
        return {step for step in steps if step in (stable, self.best)}


def rotate(newest: Path, limit: int | None, best: Path | None, spared_step: int | None = None) -> None:
    """Delete old checkpoints until `limit` are left, and among them `newest` and `best`.

    Damaged and spoilt ones do not count. Nor does the last one up to `spared_step`, which always stays. An interim
    one displaces no other, and goes once there is a newer one, whatever the limit is.
    """
    records = {each: CheckpointRecord.read(each) for each in checkpoints_in(newest.parent).values()}
    interim = [each for each, record in records.items() if record and record.interim]
    for checkpoint in () if is_spoilt(newest) else set(interim) - {newest, best}:
        _delete(checkpoint)
    if not limit or limit < 0 or newest in interim:
        return
    for checkpoint in checkpoints_in(newest.parent).values():
        if checkpoint not in (newest, best) and is_spoilt(checkpoint):
            _delete(checkpoint)
    if is_spoilt(newest):
        return
    by_step = checkpoints_in(newest.parent)
    spared = Spared(spared_step, next((step for step, each in by_step.items() if each == best), None)).among(by_step)
    checkpoints = [each for step, each in by_step.items() if step not in spared or each == newest]
    kept = {newest, best or newest}
    for checkpoint in checkpoints[checkpoints.index(newest) :]:
        if checkpoint not in kept and len(kept) >= limit:
            _delete(checkpoint)
        elif not checkpoint_fault(checkpoint, verify_checksums=False):
            kept.add(checkpoint)


def _delete(checkpoint: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a kill does not leave half of it."""
    aside = checkpoint.parent / STAGING / f"old-{checkpoint.name}"
    aside.parent.mkdir(exist_ok=True)
    with suppress(FileNotFoundError):  # the user has removed it just now
        checkpoint.rename(aside)
    shutil.rmtree(aside, ignore_errors=True)


def checkpoints_in(run: Path) -> dict[int, Path]:
    """Return the checkpoints of a run by their step, the newest first. Some may be damaged."""
    names = (re.fullmatch(r"checkpoint-(\d+)", folder.name) for folder in run.glob("checkpoint-*"))
    return dict(sorted(((int(name[1]), run / name[0]) for name in names if name), reverse=True))


def whole_checkpoints(run: Path) -> dict[int, Path]:
    """Return those of `checkpoints_in` that show no fault. Their checksums are not verified."""
    found = checkpoints_in(run).items()
    return {step: each for step, each in found if not checkpoint_fault(each, verify_checksums=False)}


def newest_checkpoint(run: Path, after: int = 0, verify_checksums: bool = True) -> Path | None:
    """Return the newest checkpoint above step `after` that can be resumed, or None if there is none.

    If there are only damaged ones, that is an error: a new start would overwrite weights that the user may want.
    Verifying checksums reads every file to its end.
    """
    damage = None
    for step, checkpoint in checkpoints_in(run).items():
        if step <= after:
            break
        if not is_whole(checkpoint / STATE_FILE):
            logger.warning("%s is passed over: it was not written to its end", checkpoint)
        elif fault := checkpoint_fault(checkpoint, verify_checksums):
            logger.warning("%s is passed over: %s", checkpoint, fault)
            damage = damage or (None if fault == SPOILT else f"{checkpoint} cannot be resumed: {fault}")
        else:
            return checkpoint
    if damage:
        remedy = "give a new run an earlier one as branch_from" if after else "delete the checkpoints to start again"
        raise UserError(f"{damage}. Restore it, or {remedy}")
    return None


def checkpoint_fault(folder: Path, verify_checksums: bool) -> str | None:
    """Return why a checkpoint cannot be resumed, or None."""
    # Without its optimizer state, the Trainer would silently start a new optimizer and schedule.
    deepspeed = any(folder.glob("global_step*"))
    if not (deepspeed or (any(folder.glob("optimizer*")) and (folder / "scheduler.pt").exists())):
        return "it has no optimizer state"
    if not (deepspeed or any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))):
        return "it has no weights"
    config_file = ADAPTER_BASE_FILE if (folder / "adapter_config.json").exists() else "config.json"
    for path in sorted({folder / CURSOR_FILE, folder / config_file, folder / STATE_FILE, *folder.iterdir()}):
        if not is_whole(path):
            return f"{path.name} is missing or damaged"
    read_versioned(folder / CURSOR_FILE, CURSOR_VERSION)  # one from a later release is refused, and not passed over
    if (record := CheckpointRecord.read(folder)) is None:
        return f"{RECORD_FILE} is missing or damaged"
    for name, (size, expected) in record.files.items():
        path = folder / name
        whole = path.is_file() and path.stat().st_size == size and not (verify_checksums and checksum(path) != expected)
        if not (whole or name == _CARD):
            return f"{name} is missing or damaged"
    return SPOILT if record.spoilt else None


def best_step(checkpoint: Path) -> int | None:
    """Return the step of the checkpoint that was the best one when this one was saved, if the run chooses any."""
    with as_user_error(f"cannot read {checkpoint / STATE_FILE}"):
        best = json.loads((checkpoint / STATE_FILE).read_bytes()).get("best_model_checkpoint")
        return int(best.rpartition("-")[2]) if best else None


def is_spoilt(checkpoint: Path) -> bool:
    return bool((record := CheckpointRecord.read(checkpoint)) and record.spoilt)


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]
