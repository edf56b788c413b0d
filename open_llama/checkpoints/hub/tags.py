"""Keeping a run within the Hub's storage quota: `step-N` tags without optimizer state, and deleting old files.

A file that a commit replaces still counts against the quota until it is deleted for good. History is never rewritten
or squashed for that: it would change the commits that users have pinned, and drop old versions of their own files.
"""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

from huggingface_hub import CommitOperationDelete, GitRefInfo, HfApi
from huggingface_hub.errors import HfHubHTTPError

from open_llama.checkpoints.checkpoint import Spared
from open_llama.checkpoints.hub.commits import SIGNATURE, Commit, Files, History, call_hub
from open_llama.checkpoints.hub.snapshots import LAST_CHECKPOINT, RESUME_FILE
from open_llama.errors import UserError

logger = logging.getLogger(__name__)

_STATE = f"{LAST_CHECKPOINT}/"
_SCRATCH_BRANCH = "open_llama-tagging-"


@dataclass(frozen=True)
class Tags:
    """The `step-N` tags of a run on one branch.

    A tag names a commit without `last-checkpoint/`, so all its files can still be downloaded once that optimizer state
    is deleted. That commit is made on a scratch branch, so the run's own branch can be resumed from at every moment.
    Only the tag of a spared checkpoint names the whole one, and so keeps its optimizer state.
    """

    history: History
    branch: str

    def add(self, step: int, commit: str) -> None:
        """Tag the model in `commit`. If its optimizer state cannot be left out now, a later clean-up does that."""
        tag = f"{self._prefix}{step}"
        try:
            call_hub(f"cannot leave the optimizer state out of {tag}", lambda: self._tag(tag, commit, whole=False))
        except UserError as error:
            logger.warning("%s", error)
            call_hub(f"checkpoint-{step} is commit {commit}, but got no tag {tag}", lambda: self._move(tag, commit))

    def ours(self, refs: dict[str, GitRefInfo]) -> dict[str, Commit]:
        """Return our tags with their commits on the branch, in the order in which those were pushed.

        A tag is ours if it has our name for a checkpoint and holds exactly what we pushed as that checkpoint.
        """
        tags: dict[str, Commit] = {}
        for tag, commit in self._checkpoints(refs):
            if (ref := refs.get(f"refs/tags/{tag}")) and _is_copy(self.history.files(ref), commit):
                tags.pop(tag, None)
                tags[tag] = commit
        return tags

    def of_run(self, refs: dict[str, GitRefInfo]) -> dict[int, Commit]:
        """Return the commits that this run has tagged, by their step, in the order in which they were pushed."""
        ours = self.ours(refs).items()
        return {int(tag.removeprefix(self._prefix)): commit for tag, commit in ours if self.history.is_of_run(commit)}

    def mend(self, spared: Spared) -> None:
        """Finish what a killed launch began, and leave an optimizer state in the `spared` tags and in no others."""
        refs = self.history.refs()
        scratch = rf"refs/heads/{_SCRATCH_BRANCH}({re.escape(self._prefix)}\d+)-[0-9a-f]{{8}}"
        for ref in refs.values():
            if found := re.fullmatch(scratch, ref.ref):
                if f"refs/tags/{found[1]}" not in refs:
                    self._move(found[1], ref.target_commit)
                HfApi().delete_branch(self.history.repo, branch=ref.name)
        refs = self.history.refs()
        commits = self.of_run(refs)
        kept = spared.among(commits) - set(list(commits)[-1:])  # the branch holds the newest
        for step, commit in commits.items():
            tag = f"{self._prefix}{step}"
            whole = _holds_state(self.history.files(refs[f"refs/tags/{tag}"]))
            if whole and step not in kept:
                self._tag(tag, commit.id, whole=False)
            elif step in kept and not whole and _holds_state(commit.files) and self.history.is_stored(commit.files):
                self._tag(tag, commit.id, whole=True)

    def keep_newest(self, count: int, spared: Spared) -> None:
        """Delete all the run's tags but the `spared` ones and the `count` pushed last."""
        steps = list(self.of_run(self.history.refs()))
        for tag in (f"{self._prefix}{step}" for step in steps[:-count] if step not in spared.among(steps)):
            HfApi().delete_tag(self.history.repo, tag=tag)
            logger.info("removed the tag %s from %s, to keep %d", tag, self.history.repo, count)

    @property
    def _prefix(self) -> str:
        return "step-" if self.branch == "main" else f"{self.branch}-step-"

    def _checkpoints(self, refs: dict[str, GitRefInfo]) -> Iterator[tuple[str, Commit]]:
        """Yield the name of the tag and the commit of each checkpoint that we pushed, the oldest first."""
        for commit in self.history.log(refs[f"refs/heads/{self.branch}"]):
            if commit.ours and (found := re.fullmatch(r"Add checkpoint-(\d+)", commit.title)):
                yield self._prefix + found[1], commit

    def _tag(self, tag: str, commit: str, whole: bool) -> None:
        """Point `tag` at `commit` if it is to be `whole`, or else at what that holds besides the optimizer state."""
        api, repo, scratch = HfApi(), self.history.repo, f"{_SCRATCH_BRANCH}{tag}-{commit[:8]}"
        if not _holds_state(self.history.files(commit)):
            return self._move(tag, commit)
        api.create_branch(repo, branch=scratch, revision=commit, exist_ok=True)
        commit = self.history.refs()[f"refs/heads/{scratch}"].target_commit  # an earlier try may have gone further
        if not whole and _holds_state(files := self.history.files(commit)):
            commit = api.create_commit(
                repo,
                [CommitOperationDelete(path) for path in (_STATE, *files.keys() & {RESUME_FILE})],
                commit_message=f"Keep only the model in {tag}",
                commit_description=SIGNATURE,
                revision=scratch,
            ).oid
        self._move(tag, commit)
        api.delete_branch(repo, branch=scratch)

    def _move(self, tag: str, commit: str) -> None:
        """Point `tag` at `commit`, unless the user has a tag of that name."""
        api, repo = HfApi(), self.history.repo
        try:
            api.create_tag(repo, tag=tag, revision=commit)
        except HfHubHTTPError as error:
            if error.response.status_code != 409:
                raise
            refs, files = self.history.refs(), self.history.files(commit)
            if self.history.files(refs[f"refs/tags/{tag}"]) == files:
                return
            if tag not in self.ours(refs):
                logger.warning("the tag %s in %s is not ours, so it stays where it is", tag, repo)
            # For a push that changed nothing, the client returns the branch's head, which may be a user's commit.
            elif any(name == tag and _is_copy(files, each) for name, each in self._checkpoints(refs)):
                api.delete_tag(repo, tag=tag)  # the Hub has no call that moves one
                api.create_tag(repo, tag=tag, revision=commit)


def clean_up(tags: Tags, keep_tags: int | None, spared: Spared) -> None:
    """Delete the run's old optimizer states, and with `keep_tags` all but so many of its tags and their models.

    The `spared` checkpoints stay whole, and so does all that another run or a user has put there.
    Each part reads what it needs from the repository, so this may be cut off anywhere and run again.
    """
    history = tags.history
    head = history.refs().get(f"refs/heads/{tags.branch}")
    if head is None or not (keep_tags or _holds_state(history.files(head))):
        return
    _remove_leftovers(history, head)
    tags.mend(spared)
    if keep_tags:
        tags.keep_newest(keep_tags, spared)
    refs = history.refs()
    unneeded = _unneeded(tags, refs, models_too=bool(keep_tags))
    files = [file for file in HfApi().list_lfs_files(history.repo) if file.file_oid in unneeded]
    if files and history.refs() == refs:  # else somebody has pushed meanwhile, and may need one of them
        HfApi().permanently_delete_lfs_files(history.repo, files, rewrite_history=False)
        logger.info("freed %.1f MB of old checkpoints in %s", sum(file.size for file in files) / 1e6, history.repo)


def _unneeded(tags: Tags, refs: dict[str, GitRefInfo], models_too: bool) -> set[str]:
    """Return the checksums of the files that only this run wrote, on its branch, and that no ref holds."""
    history, our_tags = tags.history, {f"refs/tags/{tag}" for tag in tags.ours(refs)}
    our_commits = {commit.id for commit in history.log(refs[f"refs/heads/{tags.branch}"]) if history.is_of_run(commit)}
    written, needed = set[str](), set[str]()
    for name, ref in refs.items():
        needed.update(history.files(ref).values())
        for commit in history.log(ref) if name not in our_tags else ():  # our tags share the branch's history
            for path, content in commit.written.items():
                expendable = commit.id in our_commits and (models_too or path.startswith(_STATE))
                (written if expendable else needed).add(content)
    return written - needed


def _remove_leftovers(history: History, head: GitRefInfo) -> None:
    """Remove our files of older checkpoints from `last-checkpoint/`. DeepSpeed names its files after their step."""
    files = history.files(head)
    if RESUME_FILE not in files:
        return
    with history.reading(RESUME_FILE, head.target_commit) as lines:
        resume = json.loads("".join(lines))
    ours = {path: commit.ours for commit in history.log(head) for path in commit.written}  # by its last writer
    current = {_STATE + name for name in resume["files"]}
    leftovers = [path for path in files if path.startswith(_STATE) and ours[path] and path not in current]
    if leftovers and resume["folder"] == LAST_CHECKPOINT:
        HfApi().create_commit(
            history.repo,
            [CommitOperationDelete(path) for path in leftovers],
            commit_message="Remove the files of older checkpoints",
            commit_description=SIGNATURE,
            revision=head.name,
            parent_commit=head.target_commit,  # refused if a newer checkpoint has arrived
        )


def _is_copy(files: Files, commit: Commit) -> bool:
    """Return whether these are the files of `commit`, with or without its optimizer state."""
    rest = {path: each for path, each in commit.files.items() if not path.startswith(_STATE) and path != RESUME_FILE}
    return files in (commit.files, rest)


def _holds_state(files: Files) -> bool:
    return any(path.startswith(_STATE) for path in files)
