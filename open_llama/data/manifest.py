"""`manifest.json`: what a prepared folder holds. It is written last, so it also says that the folder is finished."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from open_llama.data.shards import Shard
from open_llama.errors import UserError, as_user_error
from open_llama.storage import read_versioned, write_versioned

MANIFEST_FILE = "manifest.json"
_VERSION = 1


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    checksum: Annotated[str, Field(alias="fingerprint")]
    eos_token_id: int
    vocab_size: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of a manifest. The counts are None for a download, unless it had to read its shards."""

    documents: int | None = None
    text_bytes: int | None = None  # UTF-8
    tokens: int | None = None  # with an EOS for each document
    token_size: int | None = None
    tokenizer: TokenizerRecord | None = None
    chat_checksum: str | None = None  # the encoder's, if the folder holds the tokens of conversations
    shards: tuple[Shard, ...] = ()  # how to read a folder of text; the URLs are file names
    files: dict[str, FileRecord]

    def save(self, folder: Path) -> None:
        content = TypeAdapter(Manifest).dump_python(self, mode="json", by_alias=True, exclude_defaults=True)
        write_versioned(folder / MANIFEST_FILE, _VERSION, content)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Return the folder's manifest, or refuse a folder whose files are missing or have another size."""
        saved = read_versioned(folder / MANIFEST_FILE, _VERSION)
        with as_user_error(f"{folder / MANIFEST_FILE} is damaged"):
            manifest = TypeAdapter(cls).validate_python(saved)
        for name, record in manifest.files.items():
            path = folder / name
            if not path.is_file():
                raise UserError(f"{path} is in the folder's manifest, but is missing")
            if (size := path.stat().st_size) != record.size:
                raise UserError(f"{path} is truncated or changed: it has {size:,} bytes, not {record.size:,}")
        return manifest
