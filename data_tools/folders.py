"""The folders that commands are given: runs to read, and a new `--output` to write."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from open_llama.checkpoints.checksums import save_checksums
from open_llama.errors import UserError, as_user_error
from open_llama.evaluation.metrics_file import METRICS_FILE
from open_llama.evaluation.results import results_in
from open_llama.storage import whole_folder

SWEEP_FILE = "sweep.json"


def run_folders(given: Sequence[Path]) -> list[Path]:
    """Return the run folders that were given, each once. A sweep's folder stands for its runs that have begun."""
    folders = []
    for folder in (each.expanduser() for each in given):
        if (folder / SWEEP_FILE).is_file():
            if not (begun := sorted(path.parent for path in folder.glob(f"run-*/{METRICS_FILE}"))):
                raise UserError(f"no run of the sweep in {folder} has begun")
            folders += begun
        elif (folder / METRICS_FILE).is_file():
            folders.append(folder)
        else:
            raise UserError(f"{folder} has no {METRICS_FILE}" if folder.is_dir() else f"there is no folder {folder}")
    return list({folder.resolve(): folder for folder in folders}.values())


def runs_and_results(given: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the run folders among those that were given, and the files of scores that `evaluate.py` wrote in any."""
    results = {folder: results_in(folder) for folder in (each.expanduser() for each in given)}
    runs = [folder for folder, files in results.items() if not files or (folder / METRICS_FILE).exists()]
    return run_folders(runs), list({path.resolve(): path for files in results.values() for path in files}.values())


def checked_output(output: Path, *inputs: object) -> Path:
    """Return the absolute path of `--output`, if it is new or empty, can be written, and lies in no input.

    `inputs` are what the command reads. Those that are not local folders, such as names on the Hub, are ignored.
    """
    output = output.expanduser().resolve()
    for source in (Path(each).expanduser() for each in inputs if isinstance(each, str | Path)):
        if source.is_dir() and output.is_relative_to(source.resolve()):
            place = "is" if output == source.resolve() else "lies in"
            raise UserError(f"--output: {output} {place} the input {source}, which is never changed; name a new folder")
    _refuse_if_taken(output)
    nearest = next(folder for folder in output.parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"--output: {nearest} is not a folder that can be written")
    return output


@contextmanager
def new_output(output: Path) -> Iterator[Path]:
    """Yield the `whole_folder` of an `--output`, which must not replace anything that has appeared there meanwhile.

    A model in it gets its checksums.
    """
    with whole_folder(output) as staged, as_user_error(f"--output: cannot write {output}"):
        yield staged
        save_checksums(staged)
        _refuse_if_taken(output)


def _refuse_if_taken(output: Path) -> None:
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output: {output} exists and is not an empty folder; name a new one")
