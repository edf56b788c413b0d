"""The lock that keeps a second launch out of a run folder."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from open_llama.errors import UserError, as_user_error

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
_LOCK_SECONDS = 2  # how long to wait for a launch that is just ending


@contextmanager
def only_launch(run: Path) -> Iterator[None]:
    """Lock a run folder against a second launch. The system releases the lock if the process dies.

    The folder is created if need be, and then removed again if the launch wrote nothing in it.
    """
    made = [folder for folder in (run, *run.parents) if not folder.exists()]
    with as_user_error(f"training.output_dir: cannot create {run}"):
        run.mkdir(parents=True, exist_ok=True)
    path = run / _LOCK_FILE
    lock = FileLock(path, timeout=_LOCK_SECONDS, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        holder = path.read_text(errors="replace")[:200] or "another process"
        raise UserError(f"training.output_dir: {run} is in use by {holder}; stop that launch first") from None
    except (OSError, NotImplementedError) as error:
        logger.warning("cannot lock %s (%s), so nothing stops a second launch in it", run, error)
    with suppress(OSError):
        path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
    try:
        yield
    finally:
        with suppress(OSError):
            path.write_text("")
            if made and list(run.iterdir()) == [path]:
                path.unlink()
                for folder in made:
                    folder.rmdir()
        lock.release()
