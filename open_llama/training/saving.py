"""Writing a checkpoint or the final model from all ranks."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed

from open_llama.config.base_model import AdapterBase
from open_llama.data.checkpoint_files import STAGING, clear_staging, commit_final, copy_model
from open_llama.data.cursor import Cursor
from open_llama.data.run_folder import RunFolder
from open_llama.errors import UserError, blame
from open_llama.hub.card import CARD_FILE, is_users_card, run_card


@contextmanager
def staging(args: Any, what: str) -> Iterator[Path]:
    """An empty folder to write in. A failure, such as a full disk, frees it again and touches nothing else."""
    run = Path(args.output_dir)
    in_turn(args, lambda: clear_staging(run))
    try:
        with blame(f"cannot write {what} in {run}; what was saved before is as it was"):
            yield run / STAGING
    except UserError as error:
        full = run.exists() and shutil.disk_usage(run).free < 1 << 20  # torch reports only an "unexpected pos"
        clear_staging(run)
        raise UserError(f"the disk is full: {error}") if full else error from None
    in_turn(args, lambda: clear_staging(run))


def in_turn(args: Any, work: Callable[[], object]) -> None:
    """Once all ranks are here: rank 0, and then with `save_on_each_node` the first rank of each other node."""
    for first in (True, False):
        if args.world_size > 1:
            torch.distributed.barrier()
        if args.should_save and (args.process_index == 0) == first:
            work()
    if args.world_size > 1 and args.save_on_each_node:
        torch.distributed.barrier()


def write_card(folder: Path, run: Path, step: int) -> None:
    (folder / CARD_FILE).write_text(run_card(run, step, None, AdapterBase.load(folder)), encoding="utf-8")


def save_final_model(args: Any, cursor: Cursor, save: Callable[[str], None] | None) -> None:
    """A copy of the last checkpoint's model, or of the best one's. `save` writes it where there is neither."""
    run = Path(args.output_dir)
    source = RunFolder(run).source_of_final_model(cursor.step, args.load_best_model_at_end)
    with staging(args, "the final model") as folder:
        staged = folder / "final"
        if source is None and save:
            save(str(staged))

        def finish() -> None:
            if source:
                copy_model(source, staged)
            if staged.exists():
                cursor.save(staged)
                write_card(staged, run, Cursor.load(source).step if source else cursor.step)
                if is_users_card(run):
                    (staged / CARD_FILE).unlink()
                commit_final(staged, run)
                clear_staging(run)

        in_turn(args, finish)
