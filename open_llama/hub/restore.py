"""Bringing a run back from the Hub into an empty folder."""

import logging
import shutil
from pathlib import Path

from open_llama.config.schema import Config
from open_llama.data.checkpoint_files import STAGING, clear_staging
from open_llama.data.differences import differences
from open_llama.data.plan import PLAN_FILE, Plan
from open_llama.data.run_folder import CONFIG_FILE, RunFolder
from open_llama.errors import UserError, blame
from open_llama.hub.repository import Repository
from open_llama.hub.snapshot import RESUME_FILE, RESUME_VERSION, RUN_FILES
from open_llama.storage import read_versioned

logger = logging.getLogger(__name__)
_AFRESH = "training.resume_from_checkpoint=false starts afresh, and replaces it"


def restore(repository: Repository, run: Path, config: Config) -> bool:
    """Returns whether the repository held a checkpoint."""
    try:
        return _restore(repository, run, run / STAGING / "hub", config)
    finally:
        clear_staging(run)


def _restore(repository: Repository, run: Path, staged: Path, config: Config) -> bool:
    pointer = repository.download(RESUME_FILE, staged)
    if pointer is None:
        return False
    resume = read_versioned(pointer, RESUME_VERSION)
    with blame(f"{RESUME_FILE} in {repository.name} is damaged"):
        step, folder, names = int(resume["step"]), staged / Path(resume["folder"]).name, list(resume["files"])

    def fetch(name: str) -> None:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{RESUME_FILE} in {repository.name} names a file outside its checkpoint")
        if repository.download(f"{folder.name}/{name}", staged) is None:
            raise UserError(f"{repository.name} lacks {folder.name}/{name}; {_AFRESH}")

    fetch(PLAN_FILE)
    fetch(CONFIG_FILE)
    for difference in differences(RunFolder(folder).saved_config(), config, Plan.load(folder), step):
        raise UserError(f"{difference} in the run in {repository.name}; restore it, or change hub_model_id. {_AFRESH}")
    logger.info("fetching step %d of this run from %s (%s)", step, repository.name, _AFRESH)
    for name in sorted(set(names) - {PLAN_FILE, CONFIG_FILE}):
        fetch(name)
    with blame(f"cannot write {run}"):
        for name in RUN_FILES:
            if (folder / name).exists():
                shutil.move(folder / name, run / name)
        folder.rename(run / f"checkpoint-{step}")
    return True
