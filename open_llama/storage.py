"""Files and folders that appear whole or not at all, and the JSON files of our own formats.

A process can be killed, and a node can fail, at any moment. So everything is written under another name, synced to
the disk, and then renamed.
"""

import io
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from open_llama.errors import UserError, as_user_error


@contextmanager
def whole_folder(folder: Path, staged: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `folder` if the body succeeds and is removed if it fails.

    By default it is a hidden sibling named with the process id. A caller that holds a lock can give a fixed `staged`
    on the same file system instead, so that the next attempt clears what a kill has left.
    """
    staged = staged or _hidden_sibling(folder)
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        yield staged
        publish_folder(staged, folder)
    except OSError as error:
        raise UserError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def publish_folder(staged: Path, folder: Path) -> None:
    """Sync everything in `staged` to the disk, and rename it to `folder`.

    An existing `folder` is replaced. It waits beside `staged` until the new one is in place, so a kill leaves the old
    folder, the new one or none under that name, and never a mix.
    """
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sync, [path for path in staged.rglob("*") if not path.is_symlink()]))
    sync(staged)
    folder.parent.mkdir(parents=True, exist_ok=True)
    replaced = staged.with_name(f"{staged.name}.replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    if folder.is_dir():
        folder.rename(replaced)
    try:
        staged.rename(folder)
    except OSError:
        if replaced.exists():
            replaced.rename(folder)
        raise
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def write_whole(path: Path, text: str | Iterable[str]) -> None:
    """Write a text file, which may come in parts, so that it appears whole or not at all."""
    staged = _hidden_sibling(path)
    with as_user_error(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("w", encoding="utf-8", newline="") as file:
                file.writelines([text] if isinstance(text, str) else text)
            sync(staged)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file or a folder's list of names is on the disk, and not only in the memory of a node."""
    posix = os.name == "posix"
    if path.is_dir() and not posix:
        return
    descriptor = os.open(path, os.O_RDONLY if posix else os.O_RDWR)  # Windows syncs only what is open for writing
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems sync no folders
            raise
    finally:
        os.close(descriptor)


class SeekableFile(io.RawIOBase):
    """The base of a file of known size that holds nothing open. A subclass reads at `position` in `readinto`."""

    def __init__(self, size: int) -> None:
        self.size, self.position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")


def read_text(path: Path) -> str:
    """Return the text of a small file that the user wrote, in UTF-8 with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: this file is not UTF-8") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def write_versioned(path: Path, version: int, content: dict[str, Any], compact: bool = False) -> None:
    """Write `content` as a JSON file that starts with its `format_version`."""
    write_whole(path, versioned_text(version, content, compact))


def versioned_text(version: int, content: dict[str, Any], compact: bool = False) -> str:
    return json.dumps({"format_version": version, **finite(content)}, indent=None if compact else 1) + "\n"


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Return the content that `write_versioned` wrote, in format `version` or an earlier one."""
    with as_user_error(f"cannot read {path}"):
        content = json.loads(path.read_text(encoding="utf-8"))
        found = content.pop("format_version")
    if found not in range(1, version + 1):
        raise UserError(f"{path} has format version {found}, and this release reads {version}: upgrade open_llama")
    return content


def finite(value: Any) -> Any:
    """Return `value` with None for every NaN and infinity in it. Python would write those, but they are not JSON."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
