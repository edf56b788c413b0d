"""The commits of a repository, and which of them a run has pushed.

A run gets a random id when it begins or branches. It pushes that with its model, and names it in each commit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from huggingface_hub import GitRefInfo, HfApi, RepoFile, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff
from huggingface_hub.utils.sha import git_hash

from open_llama.checkpoints import migrate
from open_llama.checkpoints.folder import ID_FILE, RunFolder
from open_llama.errors import as_user_error, retried
from open_llama.evaluation.metrics_file import METRICS_FILE, metrics_lines

Result = TypeVar("Result")
# By path, the SHA-256 of a large file or the Git hash of a small one. The Hub stores equal large files once.
Files = dict[str, str]

SIGNATURE = "Pushed by open_llama."  # opens the description of each commit of ours
_SHA256_DIGITS = 64
_TIMEOUT_SECONDS = 60  # the client's default is to wait for ever


def call_hub(subject: str, call: Callable[[], Result]) -> Result:
    """Return the result of `call`, which must be safe to repeat, or raise a `UserError` that opens with `subject`."""

    def attempt() -> Result:
        get_session().timeout = _TIMEOUT_SECONDS
        with as_user_error(subject):
            return call()

    return retried(attempt)


@dataclass(frozen=True)
class Commit:
    """One commit of a repository, with the files that it holds."""

    id: str
    title: str
    message: str
    ours: bool  # whether open_llama pushed it
    files: Files
    written: Files  # those that the commit before it did not hold


@dataclass
class History:
    """The refs, commits and files of a run's repository. Commits are cached, as the Hub limits the rate of requests."""

    repo: str
    run: RunFolder
    _files: dict[str, Files] = field(default_factory=dict)
    _logs: dict[str, tuple[str, list[Commit]]] = field(default_factory=dict)  # by ref, with its target at that time
    _own_metrics: dict[str, bool] = field(default_factory=dict)  # by the hash of the file

    def refs(self) -> dict[str, GitRefInfo]:
        """Return every branch, tag and pull request by its full name, such as `refs/tags/step-500`."""
        refs = HfApi().list_repo_refs(self.repo, include_pull_requests=True)
        return {ref.ref: ref for ref in (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ()))}

    def files(self, where: str | GitRefInfo) -> Files:
        """Return the files of a commit or a ref."""
        key, revision = (where, where) if isinstance(where, str) else (where.target_commit, _revision(where))
        if key not in self._files:
            tree = HfApi().list_repo_tree(self.repo, recursive=True, revision=revision)
            files = (entry for entry in tree if isinstance(entry, RepoFile))
            self._files[key] = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
        return self._files[key]

    def log(self, ref: GitRefInfo) -> list[Commit]:
        """Return the commits that lead to `ref`, the oldest first."""
        target, commits = self._logs.get(ref.ref, ("", []))
        if target != ref.target_commit:
            commits = []
            for info in reversed(HfApi().list_repo_commits(self.repo, revision=_revision(ref))):
                files = self.files(info.commit_id)
                written = dict(files.items() - commits[-1].files.items()) if commits else files
                ours = SIGNATURE in info.message or migrate.is_unsigned_push(info.title, written)
                commits.append(Commit(info.commit_id, info.title, info.message, ours, files, written))
            self._logs[ref.ref] = ref.target_commit, commits
        return commits

    def is_stored(self, files: Files) -> bool:
        """Return whether none of these files has been deleted for good."""
        large = {content for content in files.values() if len(content) == _SHA256_DIGITS}
        return large <= {file.file_oid for file in HfApi().list_lfs_files(self.repo)}

    def holds_run(self, commit: str) -> bool:
        """Return whether the model that a commit holds is the run's, whoever made the commit."""
        files = self.files(commit)
        if self.run.id():
            return files.get(ID_FILE) == git_hash((self.run.path / ID_FILE).read_bytes())
        if ID_FILE in files or (metrics := files.get(METRICS_FILE)) is None:
            return False
        if metrics not in self._own_metrics:
            own, parent = (line.text for line in metrics_lines(self.run.path)), self.run.saved_config().branch_from
            with self.reading(METRICS_FILE, commit) as held:
                self._own_metrics[metrics] = migrate.began_alike(own, held, parent)
        return self._own_metrics[metrics]

    def is_of_run(self, commit: Commit) -> bool:
        """Return whether the run made a commit. Its files may not show that: an id stays there until it is replaced."""
        return commit.ours and (own in commit.message if (own := self.run.id()) else self.holds_run(commit.id))

    @contextmanager
    def reading(self, name: str, commit: str) -> Iterator[Iterator[str]]:
        """Yield the lines of a file, which is downloaded only as far as they are read."""
        url = hf_hub_url(self.repo, name, revision=commit)
        with http_stream_backoff("GET", url, headers=build_hf_headers(), max_retries=0) as response:
            hf_raise_for_status(response)
            yield response.iter_lines()


def _revision(ref: GitRefInfo) -> str:
    """Return the revision by which to ask for a ref. A tag goes by name: its target may be an annotation."""
    return ref.name if ref.ref.startswith("refs/tags/") else ref.target_commit
