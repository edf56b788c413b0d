"""A run's copy on the Hub: uploading its checkpoints and its final model, and restoring the run from there.

The top of the repository holds the newest model, its card and the metrics. `last-checkpoint/` holds a whole checkpoint,
and `resume.json` lists its files. hub_storage.py tags the steps, and deletes what is no longer needed.
"""

import json
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError

from open_llama.config.base_model import ADAPTER_BASE_FILE
from open_llama.config.loading import dump_yaml, read_yaml
from open_llama.config.schema import Config
from open_llama.credentials import masked
from open_llama.data.cursor import Cursor
from open_llama.data.plan import PLAN_FILE, DataPlan
from open_llama.errors import UserError, as_user_error, is_transient
from open_llama.run.checkpoints import RECORD_FILE, STAGING, CheckpointRecord, clear_staging
from open_llama.run.folder import (
    BASE_SCORES_FILE,
    CONFIG_FILE,
    WANDB_FILE,
    RunFolder,
)
from open_llama.run.hub_storage import LAST_CHECKPOINT, RESUME_FILE, SIGNATURE, History, Tags, call_hub, clean_up
from open_llama.run.metrics import METRICS_FILE, metrics_lines, write_lines
from open_llama.run.model_card import CARD_FILE, run_card
from open_llama.run.origin import INHERITED_FILES
from open_llama.run.resume import differences
from open_llama.run.samples import SAMPLES_FILE
from open_llama.storage import publish_folder, read_text, read_versioned, write_versioned, write_whole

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
_RUN_FILES = (PLAN_FILE, CONFIG_FILE, WANDB_FILE, METRICS_FILE, BASE_SCORES_FILE, SAMPLES_FILE)
_RESUME_VERSION = 1
_AFRESH = "training.resume_from_checkpoint=false starts afresh, and replaces it"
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
    tagged: bool = False  # whether it gets a `step-N` tag

    @property
    def files(self) -> dict[str, Path]:
        return {p.relative_to(self.folder).as_posix(): p for p in sorted(self.folder.rglob("*")) if p.is_file()}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass
class Repository:
    """A run's repository on the Hub. Every call is tried again after a fault of the network or a busy server."""

    name: str  # with its account, once it has been created
    private: bool | None = None
    branch: str | None = None
    keep_tags: int | None = None  # None keeps all
    created: bool = False
    replaces: bool = False  # whether the next upload may replace a later step

    @classmethod
    def of(cls, training: Mapping[str, Any], run: Path) -> "Repository":
        name = training.get("hub_model_id") or run.resolve().name
        return cls(name, training.get("hub_private_repo"), training.get("hub_revision"), training.get("hub_keep_tags"))

    def create(self) -> None:
        """Create the repository and the branch if they are missing. Bad credentials fail here."""

        def create() -> None:
            self.name = HfApi().create_repo(self.name, private=self.private, exist_ok=True).repo_id
            if self.branch:
                HfApi().create_branch(self.name, branch=self.branch, exist_ok=True)

        if not self.created:
            call_hub(f"cannot create {self.name} on the Hub", create)
            self.created = True

    def upload(self, snapshot: Snapshot) -> None:
        """Upload a snapshot in one commit, so that the repository never holds parts of two checkpoints."""

        def commit() -> Any:
            files = [CommitOperationAdd(name, path) for name, path in snapshot.files.items()]
            title = f"Add {snapshot.title}"
            return HfApi().create_commit(
                self.name, files, commit_message=title, commit_description=SIGNATURE, revision=self.branch
            )

        self.create()
        if not self.replaces:
            self.check_not_behind(snapshot)
        revision = call_hub(f"{snapshot.title} did not reach the Hub", commit).oid
        self.replaces = False
        logger.info("pushed %s to %s", snapshot.title, self.name)
        if snapshot.tagged:
            try:
                self._tags.add(snapshot.step, revision)
            except UserError as error:
                logger.warning("%s", error)

    def clean_up(self) -> None:
        """Free the storage of old checkpoints. A failure is a warning, and the next clean-up makes up for it."""
        try:
            call_hub(
                f"old checkpoints still take up storage in {self.name}", lambda: clean_up(self._tags, self.keep_tags)
            )
        except UserError as error:
            logger.warning("%s", error)

    def download(self, name: str, into: Path) -> Path | None:
        """Download a file into the folder `into` and return its path, or None if the repository has no such file."""

        def download() -> Path | None:
            try:
                return Path(HfApi().hf_hub_download(self.name, name, revision=self.branch, local_dir=into))
            except RemoteEntryNotFoundError:
                return None

        return call_hub(f"cannot download {name} from {self.name}", download)

    def check_not_behind(self, snapshot: Snapshot) -> None:
        """Refuse a snapshot of an earlier step than the repository holds: the run may have gone on elsewhere."""
        if (held := self._last_step()) > snapshot.step:
            raise UserError(
                f"{snapshot.title} is not pushed: it is of step {snapshot.step}, and {self.name} holds step {held}. "
                "To go on from there, choose an empty training.output_dir; to replace it, `open-llama push --replace`"
            )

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
        return Tags(History(self.name), self.branch or "main")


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
        """Queue a snapshot. A `droppable` one that is still waiting is replaced by the next droppable one."""
        with self._changed:
            if droppable and len(self._waiting) > 1 and self._waiting[-1][1]:
                dropped, _ = self._waiting.pop()
                logger.warning("uploads are slower than saves, so %s gives way to %s", dropped.title, snapshot.title)
                dropped.remove()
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
                self._repository.upload(snapshot)
            except UserError as error:
                logger.warning("%s", error)
                self.failed.append(snapshot.title)
                reachable = self._repository.created and not is_transient(error)
            with self._changed:
                snapshot.remove()
                self._waiting.pop(0)
                self._cleaning = reachable
            if reachable:  # after a refusal too, whose cause may be a full quota
                self._repository.clean_up()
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
        for name in _RUN_FILES:
            if (source := into / name if name == METRICS_FILE else run / name).exists():
                _link(source, into / whole_at / name)
                names.append(name)
        _mask_credentials(into / whole_at)
        write_versioned(into / RESUME_FILE, _RESUME_VERSION, {"step": step, "folder": whole_at, "files": names})
    return Snapshot(into, checkpoint.name, step, tagged=True)


def final_snapshot(run: Path, into: Path, repo: str) -> Snapshot:
    """Return a snapshot of the run's final model."""
    step = Cursor.load(run).step
    _link_model(run, into, run, RunFolder(run).step_of_final_model(), step, repo)
    return Snapshot(into, "the final model", step)


def _link_model(source: Path, into: Path, run: Path, model_step: int, step: int, repo: str) -> None:
    """Fill `into` with the model in `source`, its card as of `model_step`, and the metrics up to `step`."""
    shutil.rmtree(into, ignore_errors=True)
    for name in _matching(source, _MODEL_FILES):
        _link(source / name, into / name)
    write_lines(into, (line for line in metrics_lines(run) if line.step <= step))
    write_whole(into / CARD_FILE, run_card(run, model_step, repo, source))


def _mask_credentials(folder: Path) -> None:
    """Replace the config and the plan, in which an earlier release may have saved credentials, by masked copies."""
    write_whole(folder / CONFIG_FILE, dump_yaml(masked(read_yaml(folder / CONFIG_FILE))))
    write_whole(folder / PLAN_FILE, json.dumps(masked(json.loads(read_text(folder / PLAN_FILE))), indent=1) + "\n")


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    return sorted(
        path.name for path in folder.iterdir() if path.is_file() and any(fnmatch(path.name, p) for p in patterns)
    )


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Google Drive, for one, has no hard links
        shutil.copyfile(source, target)


def check_own_repository(config: Config, run: Path) -> None:
    """Refuse a new branch that would push to its parent's repository, and so fetch the parent's checkpoint from it."""
    parent = RunFolder(Path(config.branch_from or "").expanduser().parent)
    if (parent.path / CONFIG_FILE).exists() and (before := parent.saved_config().training).get("push_to_hub"):
        ours, theirs = Repository.of(config.training, run), Repository.of(before, parent.path)
        if (ours.name, ours.branch) == (theirs.name, theirs.branch):
            raise UserError(f"training.hub_model_id: {ours.name} holds the parent run; give the branch another")


def restore(repository: Repository, run: Path, config: Config) -> bool:
    """Download the repository's newest checkpoint into a run folder that has none, and return whether there was one."""
    staged = run / STAGING / "hub"
    try:
        resume_file = repository.download(RESUME_FILE, staged)
        if resume_file:
            _restore_checkpoint(repository, read_versioned(resume_file, _RESUME_VERSION), staged, run, config)
        return resume_file is not None
    finally:
        clear_staging(run)


def _restore_checkpoint(repository: Repository, resume: Any, staged: Path, run: Path, config: Config) -> None:
    with as_user_error(f"{RESUME_FILE} in {repository.name} is damaged"):
        step, folder, names = int(resume["step"]), staged / Path(resume["folder"]).name, list(resume["files"])

    def fetch(name: str) -> None:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{RESUME_FILE} in {repository.name} names a file outside its checkpoint")
        if repository.download(f"{folder.name}/{name}", staged) is None:
            raise UserError(f"{repository.name} lacks {folder.name}/{name}; {_AFRESH}")

    fetch(PLAN_FILE)
    fetch(CONFIG_FILE)
    for difference in differences(RunFolder(folder).saved_config(), config, DataPlan.load(folder), step):
        raise UserError(f"{difference} in the run in {repository.name}; restore it, or change hub_model_id. {_AFRESH}")
    logger.info("fetching step %d of this run from %s (%s)", step, repository.name, _AFRESH)
    for name in sorted(set(names) - {PLAN_FILE, CONFIG_FILE}):
        fetch(name)
    with as_user_error(f"cannot write {run}"):
        for name in _RUN_FILES:
            if (folder / name).exists():
                shutil.move(folder / name, run / name)
        publish_folder(folder, run / f"checkpoint-{step}")
