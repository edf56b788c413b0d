"""Derived data on the disk, which the processes of a machine share: tokenized text, holdouts and downloads.

A file is named by all that it follows from, and each of its pages has a checksum. One that is missing or damaged is
made again, so the folder may be deleted at any time, and nothing in it can change a result.
"""

import json
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import xxhash
from filelock import FileLock

from open_llama.errors import UserError

logger = logging.getLogger(__name__)

_VERSION = 1  # of the layout. It is part of every name, so releases never read each other's files wrongly.
_CHECKSUM = 8
_PAGE = 4096 - _CHECKSUM  # bytes of content
_HEADER = 8 + _CHECKSUM  # the length of the content
_TRIES = 3
_KEPT_DOWNLOADS = 2_000_000_000  # bytes
_ELSEWHERE = "set HF_ASSETS_CACHE to a folder with room"

Shelf = Literal["tokens", "holdouts", "downloads"]
_downloaded = 0  # bytes, since this process last removed old downloads


class _Damaged(Exception):
    """The file is missing, or is not as it was written."""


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


class CachedFile:
    """The bytes that `make` yields. It is called when they are first read, and only if no process has stored them."""

    def __init__(self, shelf: Shelf, key: Any, make: Callable[[], Iterable[bytes]]) -> None:
        name = xxhash.xxh3_128_hexdigest(json.dumps([_VERSION, key]).encode())
        self._path, self._make, self._seed = cache_folder() / shelf / name, make, int(name[:15], 16)

    def read(self, spans: Sequence[tuple[int, int | None]]) -> list[bytes]:
        """Return the bytes from each start to its stop. As in a slice, a negative start counts from the end."""
        with suppress(_Damaged):
            return self._read(spans)
        for _ in range(_TRIES):  # the folder may be deleted meanwhile
            with suppress(_Damaged), self._only_writer() as staged:
                with suppress(_Damaged):  # another process may have written it
                    return self._read(spans)
                self._write(staged)
                return self._read(spans)
        raise _CannotWrite(f"{self._path} does not keep what is written to it; {_ELSEWHERE}")

    def _read(self, spans: Sequence[tuple[int, int | None]]) -> list[bytes]:
        """The file is open only for this call, since a run may have thousands."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                descriptor = file.fileno()
                size = int.from_bytes(self._checked(os.pread(descriptor, _HEADER, 0), -1), "little")
                return [self._span(descriptor, *slice(*span).indices(size)[:2]) for span in spans]
        except OSError:
            raise _Damaged from None

    def _span(self, descriptor: int, start: int, stop: int) -> bytes:
        first, end, stride = start // _PAGE, -(-stop // _PAGE), _PAGE + _CHECKSUM
        stored = os.pread(descriptor, (end - first) * stride, _HEADER + first * stride)
        pages = [self._checked(stored[n * stride : (n + 1) * stride], first + n) for n in range(end - first)]
        return b"".join(pages)[start - first * _PAGE : stop - first * _PAGE]

    def _checked(self, stored: bytes, page: int) -> bytes:
        content = stored[:-_CHECKSUM]
        if stored[-_CHECKSUM:] != xxhash.xxh3_64_digest(content, self._seed + page + 1):
            raise _Damaged
        return content

    def _sealed(self, content: bytes, page: int) -> bytes:
        return content + xxhash.xxh3_64_digest(content, self._seed + page + 1)

    def _write(self, staged: Path) -> None:
        with ExitStack() as cleanup:
            with self._writing():
                file = cleanup.enter_context(staged.open("wb", buffering=0))
                cleanup.callback(staged.unlink, missing_ok=True)
                file.write(bytes(_HEADER))
            size, rest = 0, b""
            for content in self._make():
                rest += content
                whole = len(rest) // _PAGE * _PAGE
                pages = (self._sealed(rest[at : at + _PAGE], (size + at) // _PAGE) for at in range(0, whole, _PAGE))
                with self._writing():
                    file.write(b"".join(pages))
                size, rest = size + whole, rest[whole:]
            with self._writing():
                file.write(self._sealed(rest, size // _PAGE))
                os.pwrite(file.fileno(), self._sealed((size + len(rest)).to_bytes(8, "little"), -1), 0)
                file.close()
                staged.replace(self._path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise _Damaged from None
        except OSError as error:
            raise _CannotWrite(f"cannot write the cache in {self._path.parent}: {error}; {_ELSEWHERE}") from None

    @contextmanager
    def _only_writer(self) -> Iterator[Path]:
        """Let other processes wait for this one, and yield the name to write under.

        That name is fixed, so the next writer clears what a kill has left. Where a file system has no locks, each
        process does the work, under a name of its own.
        """
        with self._writing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{self._path}.lock", fallback_to_soft=False)
        with suppress(OSError, NotImplementedError):
            lock.acquire()
        try:
            yield self._path.with_suffix(".partial" if lock.is_locked else f".{uuid.uuid4().hex}")
        finally:
            if self._path.exists():  # then whoever waits for the lock has nothing left to write
                with suppress(OSError):
                    os.unlink(lock.lock_file)
            lock.release()


def cached_bytes(shelf: Shelf, key: Any, make: Callable[[], bytes]) -> bytes:
    """Return what `make` returns, from the cache if it is there. A full disk only costs the next caller the work."""
    made: list[bytes] = []

    def once() -> list[bytes]:
        made[:] = made or [make()]
        return made

    try:
        [content] = CachedFile(shelf, key, once).read([(0, None)])
    except _CannotWrite:
        return once()[0]
    if made and shelf == "downloads":
        _remove_old_downloads(len(content))
    return content


def _remove_old_downloads(added: int) -> None:
    """Keep the newest downloads. They serve the ranks and workers that read the same bytes at about the same time."""
    global _downloaded
    before, _downloaded = _downloaded, (_downloaded + added) % (_KEPT_DOWNLOADS // 20)
    if before and before + added == _downloaded:  # it looks at the first download, and then after every twentieth
        return
    files = []
    with suppress(OSError):
        for entry in os.scandir(cache_folder() / "downloads"):
            with suppress(OSError):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    room = _KEPT_DOWNLOADS
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with suppress(OSError):
                os.unlink(path)
