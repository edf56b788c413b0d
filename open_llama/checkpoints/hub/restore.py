"""Fetching a run back from the Hub into an empty folder, as on a new machine."""

import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from open_llama.checkpoints.checkpoint import STAGING, clear_staging
from open_llama.checkpoints.folder import CONFIG_FILE, ID_FILE, RunFolder, last_names
from open_llama.checkpoints.hub.repository import AFRESH, Repository
from open_llama.checkpoints.hub.snapshots import RESUME_FILE, RESUME_VERSION, RUN_FILES, spared_in
from open_llama.checkpoints.resume import differences, relocated, resolve_in_run
from open_llama.config.schema import Config
from open_llama.errors import UserError, as_user_error
from open_llama.storage import publish_folder, read_versioned

logger = logging.getLogger(__name__)


def check_own_repository(config: Config, run: Path) -> None:
    """Refuse a new branch that would push to its parent's repository, even if the parent has pushed nothing yet."""
    parent = RunFolder(Path(config.branch_from or "").expanduser().parent)
    if (parent.path / CONFIG_FILE).exists() and (before := parent.saved_config().training).push_to_hub:
        ours, theirs = Repository.of(config.training, run), Repository.of(before, parent.path)
        if (ours.name, ours.branch) == (theirs.name, theirs.branch):
            raise UserError(f"training.hub_model_id: {ours.name} holds the parent run; give the branch another")


def restore(repository: Repository, config: Config) -> bool:
    """Download the newest checkpoint and the spared ones into a run folder that has none.

    Return False if the repository holds no checkpoint that `config` can go on from.
    """
    run, staged = repository.run, repository.run / STAGING / "hub"
    try:
        newest = _Download.of(repository, staged) if repository.holds_model() else None
        if newest is None:
            return False
        newest.fetch(name for name in newest.names if name in RUN_FILES)
        held = replace(repository, run=newest.folder)
        if not (held.holds_this_run() and _continues(config, newest)):  # a model may have been pushed over the run
            return False
        logger.info("fetching step %d of this run from %s (%s)", newest.step, repository.name, AFRESH)
        newest.fetch()
        downloads, spared = [newest], spared_in(newest.folder, newest.folder)
        for step, commit in held.whole_commits(spared).items():
            older = _Download.of(repository, staged / commit, commit) if step < newest.step else None
            if older and older.step == step:
                older.fetch()
                downloads.append(older)
        if spared.best and spared.best not in (each.step for each in downloads):
            logger.warning("%s lacks the best checkpoint, of step %d", repository.name, spared.best)
        with as_user_error(f"cannot write {run}"):
            (run / ID_FILE).unlink(missing_ok=True)
            for name in RUN_FILES:
                if (newest.folder / name).exists():
                    shutil.move(newest.folder / name, run / name)
            for each in downloads:
                publish_folder(each.folder, run / f"checkpoint-{each.step}")
        return True
    finally:
        clear_staging(run)


@dataclass(frozen=True)
class _Download:
    """A whole checkpoint on the Hub, and the local `folder` that it is fetched into."""

    repository: Repository
    commit: str | None  # None is the newest
    step: int
    folder: Path
    names: list[str]

    @classmethod
    def of(cls, repository: Repository, into: Path, commit: str | None = None) -> "_Download | None":
        if not (path := repository.download(RESUME_FILE, into, commit)):
            return None
        resume = read_versioned(path, RESUME_VERSION)
        with as_user_error(f"{RESUME_FILE} in {repository.name} is damaged"):
            return cls(repository, commit, int(resume["step"]), into / Path(resume["folder"]).name, [*resume["files"]])

    def fetch(self, names: Iterable[str] | None = None) -> None:
        """Download these files, or else the checkpoint's own."""
        folder, repo = self.folder, self.repository.name
        for name in sorted(set(self.names) - set(RUN_FILES)) if names is None else names:
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise UserError(f"{RESUME_FILE} in {repo} names a file outside its checkpoint")
            if self.repository.download(f"{folder.name}/{name}", folder.parent, self.commit) is None:
                raise UserError(f"{repo} lacks {folder.name}/{name}; {AFRESH}")


def _continues(config: Config, held: _Download) -> bool:
    """Refuse a config or data that are not those of the held run. Return False for a new branch."""
    before, plan = RunFolder(held.folder).saved_config(), RunFolder(held.folder).plan()
    if config.branch_from and last_names(config.branch_from) != last_names(before.branch_from):
        return False
    repo, config = held.repository.name, resolve_in_run(config, before, plan)
    for difference in differences(before, config, plan, held.step):
        raise UserError(f"{difference} in the run in {repo}; restore it, or change hub_model_id. {AFRESH}")
    data, trained = config.data, plan.sources_before(held.step)
    try:
        for source in (source for source in plan.sources if source.name in trained):
            relocated(source, data, before.data)
    except UserError as error:
        raise UserError(
            f"cannot resume the run in {repo}: {error}. For another run, change hub_model_id. {AFRESH}"
        ) from None
    return True
