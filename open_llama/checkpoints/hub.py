"""A run's copy on the Hub: uploading its checkpoints and its final model.

The top of the repository holds the newest model, its card and the metrics. `last-checkpoint/` holds a whole checkpoint,
and `resume.json` lists its files. hub_storage.py tags the steps, and deletes what is no longer needed. hub_owner.py
says whether a model there is this run's, and hub_restore.py fetches the run back.
"""

import json
import logging
import os
import shlex
import shutil
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError

from open_llama.base_model import ADAPTER_BASE_FILE
from open_llama.checkpoints.checkpoint import (
    RECORD_FILE,
    STATE_FILE,
    CheckpointRecord,
    Spared,
    whole_checkpoints,
)
from open_llama.checkpoints.folder import BASE_SCORES_FILE, CONFIG_FILE, ID_FILE, WANDB_FILE, RunFolder
from open_llama.checkpoints.hub_owner import Owner
from open_llama.checkpoints.hub_storage import (
    LAST_CHECKPOINT,
    RESUME_FILE,
    SIGNATURE,
    Files,
    History,
    Tags,
    call_hub,
    clean_up,
)
from open_llama.checkpoints.model_card import CARD_FILE, run_card
from open_llama.checkpoints.origin import INHERITED_FILES, ORIGIN_FILE
from open_llama.config.loading import dump_yaml, read_yaml
from open_llama.config.training_fields import Training
from open_llama.credentials import masked
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import PLAN_FILE
from open_llama.errors import UserError, is_transient
from open_llama.evaluation.metrics_file import METRICS_FILE, metrics_lines, write_lines
from open_llama.evaluation.results import SAMPLES_FILE
from open_llama.storage import read_text, write_versioned, write_whole

logger = logging.getLogger(__name__)

# Only the files named here or in a checkpoint's record are uploaded, because users may keep keys in a run folder.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "model-*-of-*.safetensors"),
    *("model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "tokenizer.model", "spiece.model", "sentencepiece*.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "configuration_*.py", "modeling_*.py", "tokenization_*.py"),
    *("adapter_config.json", "adapter_model.safetensors", ADAPTER_BASE_FILE, *INHERITED_FILES),
)
_STATE_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth", "trainer_state.json", "cursor.json")
# These travel inside a whole checkpoint.
RUN_FILES = (PLAN_FILE, CONFIG_FILE, WANDB_FILE, METRICS_FILE, BASE_SCORES_FILE, SAMPLES_FILE, ID_FILE)
# A repository with such a file holds somebody's model.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".npz")
# What another run leaves of these would be loaded or resumed in place of ours. A licence may be the user's own.
_REPLACED = (*(set(_MODEL_FILES) - set(INHERITED_FILES)), ORIGIN_FILE, ID_FILE, RESUME_FILE, f"{LAST_CHECKPOINT}/*")
_REPLACES_FILE = "hub_replaces.txt"  # in a run folder: the repository that the run's first push may replace
RESUME_VERSION = 1
_TAKEN = "holds another run or model; give this run a repository of its own"
AFRESH = "training.resume_from_checkpoint=false starts afresh, and replaces it"
# The end of a run waits for its uploads as long as they would take on a slow line, plus these seconds.
_UPLOAD_SECONDS = 90
_SLOW_BYTES_PER_SECOND = 250_000


@dataclass(frozen=True)
class Snapshot:
    """The files of one upload, in a folder that is laid out like the repository.

    They are hard links, which take no space and survive if their checkpoint is deleted before the upload.
    """

    folder: Path
    title: str
    step: int
    spared: Spared  # as of that step
    tagged: bool = False  # whether it gets a `step-N` tag

    @property
    def files(self) -> dict[str, Path]:
        return {p.relative_to(self.folder).as_posix(): p for p in sorted(self.folder.rglob("*")) if p.is_file()}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class WouldReplace(UserError):
    """The repository holds another run, or a later step of this one. Nothing in it may be changed."""


@dataclass
class Repository:
    """A run's repository on the Hub. Every call is tried again after a fault of the network or a busy server."""

    name: str  # with its account, once it has been created
    run: Path
    private: bool | None = None
    branch: str = "main"
    keep_tags: int | None = None  # None keeps all
    created: bool = False

    @classmethod
    def of(cls, training: Training, run: Path) -> "Repository":
        name, branch = training.hub_model_id or run.resolve().name, training.hub_revision or "main"
        return cls(name, run, training.hub_private_repo, branch, training.hub_keep_tags)

    def create(self) -> None:
        """Create the repository and the branch if they are missing. Bad credentials fail here."""

        def create() -> None:
            self.name = HfApi().create_repo(self.name, private=self.private, exist_ok=True).repo_id
            if self.branch != "main":
                HfApi().create_branch(self.name, branch=self.branch, exist_ok=True)

        if not self.created:
            call_hub(f"cannot create {self.name} on the Hub", create)
            self.created = True

    def holds_model(self) -> bool:
        """Return whether the branch has a model of its own. A new branch has only what it took over from main."""

        def holds() -> bool:
            head, files = self._head()
            inherited = HfApi().list_repo_commits(self.name) if self.branch != "main" else []
            return _has_weights(files) and head not in (commit.commit_id for commit in inherited)

        return call_hub(f"cannot read {self.name}", holds)

    def holds_this_run(self) -> bool:
        return call_hub(f"cannot read {self.name}", lambda: self._tags.owner.has_model_in(*self._head()))

    def start_afresh(self, replacing: bool) -> None:
        """Refuse a run from step 0 if there is a model here, or if `replacing`, let its first push replace that.

        That push may come from a later launch, so the permission is kept in the run folder.
        """
        (self.run / _REPLACES_FILE).unlink(missing_ok=True)
        if self.holds_model():
            if not replacing:
                raise WouldReplace(f"training.hub_model_id: {self.name} {_TAKEN}. {AFRESH}")
            write_whole(self.run / _REPLACES_FILE, f"{self.name}@{self.branch}")

    def check_replaces_nothing(self, snapshot: Snapshot | None = None) -> None:
        """Refuse to replace another run, or a later step than the snapshot's: the run may have gone on elsewhere."""
        if self._may_replace():
            return
        command = shlex.join(["open-llama", "push", str(self.run), "--repo", self.name, "--replace"])
        if not self.holds_this_run():
            if self.holds_model():
                raise WouldReplace(f"{self.name} {_TAKEN}. To replace it: {command}")
        elif snapshot and (held := self._last_step()) > snapshot.step:
            raise WouldReplace(
                f"{snapshot.title} is not pushed: it is of step {snapshot.step}, and {self.name} holds step {held}. "
                f"To go on from there, choose an empty training.output_dir. To replace it: {command}"
            )

    def upload(self, snapshot: Snapshot) -> None:
        """Upload a snapshot in one commit, so that the repository never holds parts of two checkpoints or runs."""

        def commit() -> str:
            new, (head, held) = snapshot.files, self._head()
            foreign = _has_weights(held) and not self._tags.owner.has_model_in(head, held)
            stale = [name for name in held if foreign and name not in new and _matches(name, _REPLACED)]
            return (
                HfApi()
                .create_commit(
                    self.name,
                    [
                        *map(CommitOperationDelete, stale),
                        *(CommitOperationAdd(name, path) for name, path in new.items()),
                    ],
                    commit_message=f"Add {snapshot.title}",
                    commit_description=f"{SIGNATURE} Run {own}." if (own := RunFolder(self.run).id()) else SIGNATURE,
                    revision=self.branch,
                )
                .oid
            )

        revision = call_hub(f"{snapshot.title} did not reach the Hub", commit)
        if self._may_replace():
            (self.run / _REPLACES_FILE).unlink(missing_ok=True)
        logger.info("pushed %s to %s", snapshot.title, self.name)
        if snapshot.tagged:
            try:
                self._tags.add(snapshot.step, revision)
            except UserError as error:
                logger.warning("%s", error)

    def clean_up(self, spared: Spared) -> None:
        """Free the storage of old checkpoints. A failure is a warning, and the next clean-up makes up for it."""
        try:
            failure = f"old checkpoints still take up storage in {self.name}"
            call_hub(failure, lambda: clean_up(self._tags, self.keep_tags, spared))
        except UserError as error:
            logger.warning("%s", error)

    def download(self, name: str, into: Path, commit: str | None = None) -> Path | None:
        """Download a file into the folder `into` and return its path, or None if the repository has no such file."""

        def download() -> Path | None:
            try:
                return Path(HfApi().hf_hub_download(self.name, name, revision=commit or self.branch, local_dir=into))
            except RemoteEntryNotFoundError:
                return None

        return call_hub(f"cannot download {name} from {self.name}", download)

    def whole_commits(self, spared: Spared) -> dict[int, str]:
        """Return the commits of the run's spared checkpoints by their step, if none of their files is deleted."""

        def find() -> dict[int, str]:
            history = self._tags.history
            commits = self._tags.of_run(history.refs())
            return {step: commits[step].id for step in spared.among(commits) if history.is_stored(commits[step].files)}

        return call_hub(f"cannot read {self.name}", find) if spared != Spared() else {}

    def _head(self) -> tuple[str, Files]:
        """Return the newest commit of the branch, and its files."""
        history = self._tags.history
        commit = history.refs()[f"refs/heads/{self.branch}"].target_commit
        return commit, history.files(commit)

    def _may_replace(self) -> bool:
        path = self.run / _REPLACES_FILE
        return path.exists() and read_text(path) == f"{self.name}@{self.branch}"

    def _last_step(self) -> int:
        """Return the last step in the repository's metrics, or 0 if it has none."""
        with tempfile.TemporaryDirectory() as folder:
            self.download(METRICS_FILE, Path(folder))
            try:
                return max((line.step for line in metrics_lines(Path(folder))), default=0)
            except (UserError, KeyError, TypeError):  # some other program's file
                return 0

    @cached_property
    def _tags(self) -> Tags:
        return Tags(History(self.name), self.branch, Owner(self.name, RunFolder(self.run)))


class Uploads:
    """A background thread that uploads snapshots one after another, so that training does not wait for the Hub."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._waiting: list[tuple[Snapshot, bool]] = []  # each with its `droppable`; the first is being uploaded
        self._cleaning = False
        self._changed = threading.Condition()
        self.failed: list[str] = []
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, snapshot: Snapshot, droppable: bool = False) -> None:
        """Queue a snapshot. A `droppable` one that is still waiting gives way to the next, unless it is spared."""
        with self._changed:
            spared = snapshot.spared.among([snapshot.step, *(each.step for each, _ in self._waiting)])
            for old in [each for each, may in self._waiting[1:] if droppable and may and each.step not in spared]:
                self._waiting.remove((old, True))
                logger.warning("uploads are slower than saves, so %s gives way to %s", old.title, snapshot.title)
                old.remove()
            self._waiting.append((snapshot, droppable))
            self._changed.notify_all()

    def wait(self) -> list[str]:
        """Wait a limited time for the uploads, and return the titles of the snapshots that have not arrived."""
        with self._changed:
            size = sum(path.stat().st_size for snapshot, _ in self._waiting for path in snapshot.files.values())
            if self._waiting:
                logger.info("waiting for uploads of %.1f MB", size / 1e6)
            self._changed.wait_for(
                lambda: not (self._waiting or self._cleaning), _UPLOAD_SECONDS + size / _SLOW_BYTES_PER_SECOND
            )
            return [*self.failed, *(snapshot.title for snapshot, _ in self._waiting)]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                snapshot, _ = self._waiting[0]
            reachable = True
            try:
                self._repository.create()
                self._repository.check_replaces_nothing(snapshot)
                self._repository.upload(snapshot)
            except UserError as error:
                logger.warning("%s", error)
                self.failed.append(snapshot.title)
                reachable = self._repository.created and not (is_transient(error) or isinstance(error, WouldReplace))
            with self._changed:
                snapshot.remove()
                self._waiting.pop(0)
                self._cleaning = reachable
            if reachable:  # after a refusal too, whose cause may be a full quota
                self._repository.clean_up(snapshot.spared)
            with self._changed:
                self._cleaning = False
                self._changed.notify_all()


def whole_checkpoint_folder(strategy: str | None, checkpoint: Path) -> str | None:
    """Return the folder of the repository that gets the whole checkpoint under a `hub_strategy`, or None.

    By default the whole checkpoint is pushed, so that a lost machine loses no run.
    """
    return {"all_checkpoints": checkpoint.name, "every_save": None}.get(strategy or "", LAST_CHECKPOINT)


def checkpoint_snapshot(checkpoint: Path, into: Path, repo: str, whole_at: str | None) -> Snapshot:
    """Return a snapshot with the checkpoint's model at the top, and the whole checkpoint in `whole_at` if given."""
    run, step = checkpoint.parent, Cursor.load(checkpoint).step
    _link_model(checkpoint, into, run, step, step, repo)
    if whole_at:
        recorded = [*CheckpointRecord.load(checkpoint).files]  # earlier releases kept no record
        names = [*recorded, RECORD_FILE] if recorded else _matching(checkpoint, (*_MODEL_FILES, *_STATE_FILES))
        for name in names:
            _link(checkpoint / name, into / whole_at / name)
        for name in RUN_FILES:
            if (source := into / name if name == METRICS_FILE else run / name).exists():
                _link(source, into / whole_at / name)
                names.append(name)
        _mask_credentials(into / whole_at)
        write_versioned(into / RESUME_FILE, RESUME_VERSION, {"step": step, "folder": whole_at, "files": names})
    return Snapshot(into, checkpoint.name, step, spared_in(run, checkpoint), tagged=True)


def final_snapshot(run: Path, into: Path, repo: str) -> Snapshot:
    """Return a snapshot of the run's final model."""
    step = Cursor.load(run).step
    _link_model(run, into, run, RunFolder(run).step_of_final_model(), step, repo)
    return Snapshot(into, "the final model", step, spared_in(run, next(iter(whole_checkpoints(run)), None)))


def spared_in(run: Path, checkpoint: Path | None) -> Spared:
    """Return what the run's rotation spares once it has this checkpoint. Without any, the metrics show the best."""
    training, best = RunFolder(run).saved_config().training, None
    if checkpoint:
        name = json.loads(read_text(checkpoint / STATE_FILE)).get("best_model_checkpoint")
        best = int(name.rpartition("-")[2]) if name else None
    elif training.metric_for_best_model or training.load_best_model_at_end:
        key = "eval_" + (training.metric_for_best_model or "loss").removeprefix("eval_")
        scores = {line.step: line.values()[key] for line in metrics_lines(run) if line.step and line.has(key)}
        best = (max if training.greater_is_better else min)(scores, key=scores.__getitem__, default=None)
    return Spared(training.decay_start, best)


def _link_model(source: Path, into: Path, run: Path, model_step: int, step: int, repo: str) -> None:
    """Fill `into` with the model in `source`, its card as of `model_step`, and the metrics up to `step`."""
    shutil.rmtree(into, ignore_errors=True)
    for name in _matching(source, _MODEL_FILES):
        _link(source / name, into / name)
    if (run / ID_FILE).exists():
        _link(run / ID_FILE, into / ID_FILE)
    write_lines(into, (line for line in metrics_lines(run) if line.step <= step))
    write_whole(into / CARD_FILE, run_card(run, model_step, repo, source))


def _mask_credentials(folder: Path) -> None:
    """Replace the config and the plan, in which an earlier release may have saved credentials, by masked copies."""
    write_whole(folder / CONFIG_FILE, dump_yaml(masked(read_yaml(folder / CONFIG_FILE))))
    write_whole(folder / PLAN_FILE, json.dumps(masked(json.loads(read_text(folder / PLAN_FILE))), indent=1) + "\n")


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.is_file() and _matches(path.name, patterns))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _has_weights(names: Iterable[str]) -> bool:
    return any(name.endswith(_WEIGHTS) for name in names)


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Google Drive, for one, has no hard links
        shutil.copyfile(source, target)
