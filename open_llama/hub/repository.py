"""A run's repository on the Hub. Every call is tried again after a fault of the network or a busy server."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, HfApi, get_session
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

from open_llama.corpus.retries import retried
from open_llama.data.metrics_file import METRICS_FILE, read_metrics
from open_llama.errors import UserError, blame
from open_llama.hub.snapshot import Snapshot

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_SILENCE = 60  # seconds. The client's default is to wait for ever.


@dataclass
class Repository:
    name: str  # with its account, once it has been created
    private: bool | None = None
    branch: str | None = None
    created: bool = False
    replaces: bool = False  # the next upload may take the place of a later step

    @classmethod
    def of(cls, training: Mapping[str, Any], run: Path) -> "Repository":
        name = training.get("hub_model_id") or run.resolve().name
        return cls(name, training.get("hub_private_repo"), training.get("hub_revision"))

    def create(self) -> None:
        """Shows whether the credentials are good."""

        def create() -> None:
            self.name = HfApi().create_repo(self.name, private=self.private, exist_ok=True).repo_id
            if self.branch:
                HfApi().create_branch(self.name, branch=self.branch, exist_ok=True)

        if not self.created:
            _call(f"cannot create {self.name} on the Hub", create)
            self.created = True

    def upload(self, snapshot: Snapshot) -> None:
        """In one commit, so the repository never holds parts of two checkpoints."""

        def commit() -> Any:
            files = [CommitOperationAdd(name, path) for name, path in snapshot.files.items()]
            return HfApi().create_commit(self.name, files, commit_message=f"Add {snapshot.title}", revision=self.branch)

        self.create()
        if not self.replaces:
            self.check_not_behind(snapshot)
        revision = _call(f"{snapshot.title} did not reach the Hub", commit).oid
        self.replaces = False
        logger.info("pushed %s to %s", snapshot.title, self.name)
        if tag := snapshot.tag and (
            f"{self.branch}-{snapshot.tag}" if self.branch not in (None, "main") else snapshot.tag
        ):
            try:
                _call(f"{snapshot.title} is commit {revision}, but got no tag {tag}", lambda: self._tag(tag, revision))
            except UserError as error:
                logger.warning("%s", error)

    def download(self, name: str, into: Path) -> Path | None:
        """None if the repository has no such file."""

        def download() -> Path | None:
            try:
                return Path(HfApi().hf_hub_download(self.name, name, revision=self.branch, local_dir=into))
            except RemoteEntryNotFoundError:
                return None

        return _call(f"cannot download {name} from {self.name}", download)

    def check_not_behind(self, snapshot: Snapshot) -> None:
        if (held := self._step()) > snapshot.step:
            raise UserError(
                f"{snapshot.title} is not pushed: it is of step {snapshot.step}, and {self.name} holds step {held}. "
                "To go on from there, choose an empty training.output_dir; to replace it, `open-llama push --replace`"
            )

    def _step(self) -> int:
        """The last one logged of the model at the top. The run may have gone on elsewhere."""
        with tempfile.TemporaryDirectory() as folder:
            self.download(METRICS_FILE, Path(folder))
            try:
                return max((line["step"] for line in read_metrics(Path(folder))), default=0)
            except (UserError, KeyError, TypeError):  # some other program's file
                return 0

    def _tag(self, tag: str, revision: str) -> None:
        try:
            HfApi().create_tag(self.name, tag=tag, revision=revision)
        except HfHubHTTPError as error:
            if error.response.status_code != 409:
                raise
            HfApi().delete_tag(self.name, tag=tag)  # a resume has repeated that step
            HfApi().create_tag(self.name, tag=tag, revision=revision)


def _call(subject: str, call: Callable[[], Result]) -> Result:
    def attempt() -> Result:
        get_session().timeout = _SILENCE
        with blame(subject):
            return call()

    return retried(attempt)
