"""A run's repository on the Hub: creating it, guarding what it holds, committing to it and downloading from it."""

import logging
import shlex
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError

from open_llama.checkpoints.checkpoint import Spared
from open_llama.checkpoints.folder import ID_FILE, RunFolder
from open_llama.checkpoints.hub.commits import SIGNATURE, Files, History, call_hub
from open_llama.checkpoints.hub.snapshots import LAST_CHECKPOINT, MODEL_FILES, RESUME_FILE, Snapshot
from open_llama.checkpoints.hub.tags import Tags, clean_up
from open_llama.checkpoints.origin import INHERITED_FILES, ORIGIN_FILE
from open_llama.config.training_fields import Training
from open_llama.errors import UserError
from open_llama.evaluation.metrics_file import METRICS_FILE, metrics_lines
from open_llama.storage import read_text, write_whole

logger = logging.getLogger(__name__)

# A repository with such a file holds somebody's model.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".npz")
# What another run leaves of these would be loaded or resumed in place of ours. A licence may be the user's own.
_REPLACED = (*(set(MODEL_FILES) - set(INHERITED_FILES)), ORIGIN_FILE, ID_FILE, RESUME_FILE, f"{LAST_CHECKPOINT}/*")
_REPLACES_FILE = "hub_replaces.txt"  # in a run folder: the repository that the run's first push may replace
_TAKEN = "holds another run or model; give this run a repository of its own"
AFRESH = "training.resume_from_checkpoint=false starts afresh, and replaces it"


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
        return call_hub(f"cannot read {self.name}", lambda: self._tags.history.holds_run(self._head()[0]))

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
            changes: list[CommitOperation] = []
            if _has_weights(held) and not self._tags.history.holds_run(head):
                stale = [name for name in held if name not in new and any(fnmatch(name, each) for each in _REPLACED)]
                changes += map(CommitOperationDelete, stale)
            changes += (CommitOperationAdd(name, path) for name, path in new.items())
            title = f"Add {snapshot.title}"
            signed = f"{SIGNATURE} Run {own}." if (own := RunFolder(self.run).id()) else SIGNATURE
            made = HfApi().create_commit(
                self.name, changes, commit_message=title, commit_description=signed, revision=self.branch
            )
            return made.oid

        revision = call_hub(f"{snapshot.title} did not reach the Hub", commit)
        if self._may_replace():
            (self.run / _REPLACES_FILE).unlink(missing_ok=True)
        logger.info("pushed %s to %s", snapshot.title, self.name)
        if snapshot.is_checkpoint:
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
        return Tags(History(self.name, RunFolder(self.run)), self.branch)


def _has_weights(names: Iterable[str]) -> bool:
    return any(name.endswith(_WEIGHTS) for name in names)
