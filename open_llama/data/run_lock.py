"""One launch at a time in a run folder. The system lets go of the lock when its process dies."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from open_llama.errors import UserError, blame

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
_PATIENCE = 2  # seconds, for a launch that is just ending


@contextmanager
def only_launch(run: Path) -> Iterator[None]:
    """A folder that this made is removed again if the launch wrote nothing in it."""
    made = [folder for folder in (run, *run.parents) if not folder.exists()]
    with blame(f"training.output_dir: cannot create {run}"):
        run.mkdir(parents=True, exist_ok=True)
    path = run / _LOCK_FILE
    lock = FileLock(path, timeout=_PATIENCE, fallback_to_soft=False)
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
