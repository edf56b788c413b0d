"""The checksums by which damage is found in the checkpoints and the models that we wrote."""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Annotated, TypeVar

import xxhash
from pydantic import Field
from safetensors import SafetensorError, safe_open

from open_llama.errors import UserError
from open_llama.sections import type_adapter
from open_llama.storage import write_versioned

CHECKSUMS_FILE = "checksums.json"  # beside a final model, and one that a command wrote
RECORD_VERSION = 1
# A model's other files have none there, because people edit them.
_UNEDITED = ("*.safetensors", "pytorch_model*.bin", "tokenizer.json", "tokenizer.model")

Checksums = Annotated[dict[str, tuple[int, str]], Field(min_length=1)]  # the size and checksum, by relative path
Record = TypeVar("Record")


def checksums_of(folder: Path, names: Iterable[str]) -> Checksums:
    def entry(name: str) -> tuple[str, tuple[int, str]]:
        return name, ((folder / name).stat().st_size, checksum(folder / name))

    with ThreadPoolExecutor(4) as pool:
        return dict(pool.map(entry, names))


def unedited(names: Iterable[str]) -> list[str]:
    """Return those of a model's files that hold its weights and its vocabulary."""
    return [name for name in names if "/" not in name and any(fnmatch(name, each) for each in _UNEDITED)]


def save_checksums(model: Path, copy_of: Path | None = None) -> None:
    """Record the checksums of the model in this folder, if it holds one.

    A copy gets those of its original, which need not be read again if it has just been verified.
    """
    if any(model.glob("*.safetensors")):
        files = checksums_of(copy_of or model, unedited(sorted(path.name for path in model.iterdir())))
        write_versioned(model / CHECKSUMS_FILE, RECORD_VERSION, {"files": files})


@dataclass(frozen=True)
class ModelRecord:
    """The content of `checksums.json`."""

    files: Checksums


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """Return a file of checksums, or None if it is damaged. One from a later release is a `UserError`."""
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] <= RECORD_VERSION:
            return type_adapter(kind).validate_python(content)
    except (OSError, ValueError, LookupError, TypeError):
        return None
    raise UserError(f"{path} is from a later release: upgrade open_llama")


def is_whole(path: Path) -> bool:
    """Return whether a file is complete, as far as its format shows without reading any tensor."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, framework="numpy")
        elif path.suffix in (".pt", ".pth"):
            return zipfile.is_zipfile(path)
    except (OSError, ValueError, SafetensorError):
        return False
    return True


def checksum(path: Path) -> str:
    """Return the checksum of a file. A process reads it again only if it has been written to since."""
    found = path.stat()
    return _checksum(path.absolute(), found.st_ino, found.st_size, found.st_ctime_ns)


@lru_cache(256)
def _checksum(path: Path, *stamp: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
