"""When the Slurm job of this process ends, and how far its run has come.

`python -m open_llama.checkpoints.slurm CONFIG [key.path=value ...]` prints the step of the run's newest checkpoint, or
`finished`. recipes/slurm/pretrain.sbatch decides by that whether another job is of any use.
"""

import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from open_llama.checkpoints.checkpoint import newest_checkpoint
from open_llama.checkpoints.folder import RunFolder
from open_llama.config.loading import SMOKE_RECIPE, config_tree
from open_llama.config.training_fields import Training, checked_training
from open_llama.data.cursor import Cursor
from open_llama.errors import UserError

logger = logging.getLogger(__name__)

_MARGIN_VARIABLE = "OPEN_LLAMA_STOP_MARGIN"
_DEFAULT_MARGIN = 300  # seconds


class JobEnd:
    """The moment at which a run must stop, in order to be saved before its Slurm job ends.

    Only rank 0 watches, so that a large job asks Slurm once. It shares one file with pretrain.sbatch, which means
    that time is up: the script creates it to stop the ranks, and rank 0 creates it to have the job requeued.
    """

    def __init__(self, started: float) -> None:
        watches = "SLURM_JOB_ID" in os.environ and os.environ.get("RANK", "0") == "0"
        self._deadline = _deadline(started) if watches else None
        self._file = Path(name) if watches and (name := os.environ.get("OPEN_LLAMA_STOP_FILE")) else None

    def is_near(self, now: float) -> bool:
        """Return whether the run must stop now. At the deadline this also asks for the job to be requeued."""
        if self._deadline is None or now < self._deadline:
            return self._file is not None and os.path.exists(self._file)
        if self._file:
            with suppress(OSError):  # the save matters more than the next job
                self._file.touch()
        return True


def _deadline(started: float) -> float | None:
    """Return the time at which to stop. A job that is too short for the margin trains for half of its time."""
    given = os.environ.get(_MARGIN_VARIABLE, "")
    if given and not given.isdecimal():
        raise UserError(f"{_MARGIN_VARIABLE}: expected a whole number of seconds, not {given}")
    end = _end_time(started)
    if end is None:
        return None
    left = end - started
    margin = int(given) if given and int(given) < left else min(int(given or _DEFAULT_MARGIN), left / 2)
    logger.info("the Slurm job has %d seconds left; the run saves and stops %d seconds before its end", left, margin)
    return end - margin


def _end_time(started: float) -> float | None:
    """Return the job's end in seconds since 1970, or None if it has no limit or Slurm does not say.

    Slurm sets SLURM_JOB_END_TIME from version 23.02 on. It does not update it when a job is extended.
    """
    end, job = os.environ.get("SLURM_JOB_END_TIME", ""), os.environ["SLURM_JOB_ID"]
    if end.isdecimal() and int(end) > started:
        return int(end)
    command = ["scontrol", "--oneliner", "show", "job", job]
    env = os.environ | {"SLURM_TIME_FORMAT": "%s"}  # the default is a local time without its zone
    try:
        jobs = subprocess.check_output(command, env=env, timeout=60, text=True, errors="replace")
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("cannot tell when Slurm job %s ends, so set time_limit to save before that: %s", job, error)
        return None
    # One task of an array has the id of the array, for which every task is listed.
    found = re.search(rf"^JobId={re.escape(job)} .*? EndTime=(\d+) ", jobs, re.MULTILINE)
    return int(found[1]) if found and int(found[1]) > started else None


def _progress(arguments: list[str]) -> str:
    """Return the run's newest saved step, or `finished`.

    `load_config` would import torch, which can take longer than the 30 seconds that a job has after its limit.
    """
    if not (arguments and os.path.exists(arguments[0])):
        arguments = [str(SMOKE_RECIPE), *arguments]
    given = config_tree(arguments[0], arguments[1:]).get("training") or {}
    needed = {key: given[key] for key in ("output_dir", "max_steps", "max_tokens") if given.get(key)}
    training = checked_training(Training(needed))
    run = Path(training.output_dir)
    if RunFolder(run).has_final_model():
        plan = RunFolder(run).plan()
        if Cursor.load(run).step >= training.in_steps(plan.global_batch_size * plan.seq_length).max_steps:
            return "finished"
    checkpoint = newest_checkpoint(run, verify_checksums=False)
    return str(Cursor.load(checkpoint).step if checkpoint else 0)


if __name__ == "__main__":
    print(_progress(sys.argv[1:]))
