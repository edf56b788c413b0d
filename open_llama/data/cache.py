"""Derived data on the disk, which the processes of a machine share: tokens, copies of text, holdouts and downloads.

An entry is named by all that it follows from, and has checksums. One that is missing or damaged is made again, so the
folder may be deleted at any time, and nothing in it can change a result.
"""

import json
import logging
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar

import xxhash
from filelock import FileLock

from open_llama.errors import UserError

logger = logging.getLogger(__name__)

_VERSION = 2  # of the layout. It is part of every name, so releases never read each other's entries wrongly.
_CHECKSUM = 8  # bytes
_TRIES = 3
_KEPT_DOWNLOADS = 2_000_000_000  # bytes
_LIMIT_VARIABLE, _DEFAULT_GB = "OPEN_LLAMA_CACHE_GB", 20  # of tokens
_HOLDOUTS_PART = 0.05  # of that, besides
_LOOKS = 20  # a process makes room at its first entry, and then whenever it has added this part of the limit
_NAME_LENGTH = 32
IN_USE_SECONDS = 3600
_ELSEWHERE = "set HF_ASSETS_CACHE to a folder with room"

Shelf = Literal["tokens", "holdouts", "downloads"]
Content = TypeVar("Content")
_added: dict[Shelf, int] = {}  # bytes, since this process last made room


class _CannotWrite(UserError):
    pass


def cache_folder() -> Path:
    """Return the folder of the cache, or a temporary one if that cannot be written."""
    from huggingface_hub import constants

    return _writable(Path(constants.HF_ASSETS_CACHE, "open_llama"))


@cache
def _writable(folder: Path) -> Path:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    logger.warning("cannot write %s, so each launch and each rank tokenizes its text anew; %s", folder, _ELSEWHERE)
    return Path(_temporary_folder().name)


_temporary_folder = cache(tempfile.TemporaryDirectory)  # which lasts as long as the process


def cached(shelf: Shelf, key: object, write: Callable[[Path], object], read: Callable[[Path], Content]) -> Content:
    """Return what `read` makes of an entry, which is a file or a folder. It raises for one that is missing or damaged.

    Then `write` is given a path to make the entry at, in only one of the processes that need it.
    """
    path = cache_folder() / shelf / xxhash.xxh3_128_hexdigest(json.dumps([_VERSION, key]).encode())
    note_use(path)
    with suppress(OSError, UserError):
        return read(path)
    for _ in range(_TRIES):
        try:
            with _only_writer(path) as staged:
                with suppress(OSError, UserError):  # another process may have written it
                    return read(path)
                write(staged)
                _make_room(shelf, _size(staged))
                _remove(path)
                staged.replace(path)
                with suppress(UserError):
                    return read(path)
        except FileNotFoundError:  # the cache was deleted meanwhile
            continue
        except OSError as error:
            raise _CannotWrite(f"cannot write the cache in {path.parent}: {error}; {_ELSEWHERE}") from None
    raise _CannotWrite(f"{path} does not keep what is written to it; {_ELSEWHERE}")


@contextmanager
def _only_writer(path: Path) -> Iterator[Path]:
    """Let other processes wait for this one, and yield the name to write under.

    That name is fixed, so the next writer clears what a kill has left. Where a file system has no locks, each
    process does the work, under a name of its own.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock", fallback_to_soft=False)
    with suppress(OSError, NotImplementedError):
        lock.acquire()
    staged = path.with_suffix(".partial" if lock.is_locked else f".{uuid.uuid4().hex}")
    try:
        _remove(staged)
        yield staged
    finally:
        _remove(staged)
        if path.exists():  # then whoever waits for the lock has nothing left to write
            _remove(Path(lock.lock_file))
        lock.release()


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def cached_bytes(shelf: Shelf, key: object, make: Callable[[], bytes]) -> bytes:
    """Return what `make` returns, from the cache if it is there. A full disk only costs the next caller the work."""
    made: list[bytes] = []

    def write(path: Path) -> None:
        made[:] = made or [make()]
        path.write_bytes(xxhash.xxh3_64_digest(made[0]) + made[0])

    def read(path: Path) -> bytes:
        stored = path.read_bytes()
        if stored[:_CHECKSUM] != xxhash.xxh3_64_digest(content := stored[_CHECKSUM:]):
            raise OSError(f"{path} is damaged")
        return content

    try:
        return cached(shelf, key, write, read)
    except _CannotWrite:
        return made[0] if made else make()


def note_use(entry: Path) -> None:
    """Mark an entry as used now. One of tokens is a folder, so the stamps of its files stay as they are."""
    with suppress(OSError):
        os.utime(entry)


def _make_room(shelf: Shelf, added: int) -> None:
    """Remove the entries that were used least recently, until the shelf is within its limit.

    Tokens that a job has read lately stay whatever the limit is, since it would have to wait for them again.
    """
    limit = _KEPT_DOWNLOADS if shelf == "downloads" else _limit() * (1 if shelf == "tokens" else _HOLDOUTS_PART)
    if shelf in _added and (total := _added[shelf] + added) < limit / _LOOKS:
        _added[shelf] = total
        return
    _added[shelf], entries = 0, []
    for path in (cache_folder() / shelf).glob("?" * _NAME_LENGTH):
        with suppress(OSError):
            entries.append((path.stat().st_mtime, _size(path), path))
    in_use = time.time() - (IN_USE_SECONDS if shelf == "tokens" else 0)
    for used, size, path in sorted(entries, reverse=True):
        if (limit := limit - size) < 0 and used < in_use:
            _remove(path)


def _limit() -> float:
    given = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_GB)
    if not re.fullmatch(r"\d+(\.\d*)?", given):
        raise UserError(f"{_LIMIT_VARIABLE}: expected a number of gigabytes, not {given!r}")
    return float(given) * 1e9


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in (entry.iterdir() if entry.is_dir() else [entry]))
