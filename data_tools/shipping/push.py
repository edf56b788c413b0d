"""`push`: uploading a run to the Hub, such as from a login node."""

import tempfile
from pathlib import Path

from open_llama.checkpoints import migrate
from open_llama.checkpoints.checkpoint import checkpoint_fault, checkpoints_in, is_spoilt, newest_checkpoint
from open_llama.checkpoints.damage import final_model_fault
from open_llama.checkpoints.folder import RunFolder
from open_llama.checkpoints.hub.repository import Repository
from open_llama.checkpoints.hub.snapshots import checkpoint_snapshot, final_snapshot
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import PLAN_FILE
from open_llama.errors import UserError, as_user_error


def push_run(
    run: Path, *, repo: str | None, private: bool, all_checkpoints: bool, replace: bool, keep_tags: int | None
) -> str:
    """Upload the run's newest checkpoint and its final model, and return the name of the repository.

    The arguments are the flags of `push`. Where one is not given, the run's own `hub_` settings apply.
    """
    folder = RunFolder(run.expanduser())
    if not (folder.path / PLAN_FILE).exists():
        raise UserError(f"{folder.path} is not the folder of a run: it has no {PLAN_FILE}")
    config = folder.saved_config()
    migrate.warn_of_credentials(folder.path, config)
    training = config.training
    strategy = "all_checkpoints" if all_checkpoints else training.hub_strategy
    newest = newest_checkpoint(folder.path)
    if not (newest or folder.has_final_model()):
        raise UserError(f"{folder.path} has no checkpoint and no final model yet")
    # A run that is being extended has checkpoints that are newer than its final model.
    final = folder.has_final_model() and not (newest and Cursor.load(newest).step > Cursor.load(folder.path).step)
    checkpoints = _all_checkpoints(folder.path) if strategy == "all_checkpoints" else [newest] if newest else []
    repository = Repository.of(training, folder.path)
    repository.name, repository.private = repo or repository.name, private or repository.private
    repository.keep_tags = keep_tags or repository.keep_tags
    if final and (fault := final_model_fault(folder.path)):
        raise UserError(f"the final model in {folder.path} is damaged: {fault}; the training command mends it")
    repository.create()
    with (
        as_user_error(f"cannot write in {folder.path}"),
        tempfile.TemporaryDirectory(prefix="_push", dir=folder.path) as links,
    ):
        snapshots = [
            checkpoint_snapshot(each, Path(links, each.name), repository.name, strategy)
            for each in checkpoints
            if not (final and strategy == "end")
        ]
        snapshots += [final_snapshot(folder.path, Path(links, "final"), repository.name)] if final else []
        if not replace:
            repository.check_replaces_nothing(snapshots[-1])
        repository.clean_up(snapshots[-1].spared)  # before the first upload too, because the quota may be full
        for snapshot in snapshots:
            repository.upload(snapshot)
            repository.clean_up(snapshots[-1].spared)
    return repository.name


def _all_checkpoints(run: Path) -> list[Path]:
    """Return the checkpoints from the oldest on, without spoilt ones. A damaged one is refused."""
    checkpoints = [each for each in reversed(checkpoints_in(run).values()) if not is_spoilt(each)]
    for checkpoint in checkpoints:
        if fault := checkpoint_fault(checkpoint, verify_checksums=True):
            raise UserError(f"{checkpoint} cannot be pushed: {fault}; restore it, or delete it")
    return checkpoints
