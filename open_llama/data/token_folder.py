"""The format of a token folder, which is datatrove's: writing one, and opening one after a check that it is whole.

`X.ds` holds little-endian ids, `X.ds.index` the end of each document in tokens, and `X.ds.metadata` the line
`tokenizer|token size`. `X.ds.loss`, if it exists, has a byte for each id that is 0 where the id is no target. Our
folders add `X.ds.bytes`, the end of each document in bytes of text, and a manifest.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from open_llama.data.documents import Document
from open_llama.data.shards import Shard, StoredFile
from open_llama.errors import UserError, as_user_error
from open_llama.sections import type_adapter
from open_llama.storage import read_versioned, write_versioned

INDEX, METADATA, LOSS, TEXT_BYTES = ".index", ".metadata", ".loss", ".bytes"
ENTRY = 8  # bytes of an item in `.index` and `.bytes`
MANIFEST_FILE = "manifest.json"
MEGATRON = (
    "is part of Megatron's .bin and .idx files, which are not read here; tokenize the text with `open-llama prepare`"
)
_VERSION = 1


@dataclass(frozen=True)
class TokenShard(StoredFile):
    """A `.ds` file, or a range of its documents."""

    documents: tuple[int, int]  # the first that is read, and the one after the last
    tokens: int  # stored for those
    masked: bool = False  # whether it has a `.loss` file

    @property
    def count(self) -> int:
        return self.documents[1] - self.documents[0]

    @property
    def paths(self) -> list[str]:
        return [self.url + suffix for suffix in ("", INDEX, LOSS)[: 2 + self.masked]]

    def between(self, first: int, stop: int) -> Self:
        """Return the shard with only these of the file's documents."""
        tokens = end_of(self.url + INDEX, stop) - end_of(self.url + INDEX, first)
        return replace(self, documents=(first, stop), tokens=tokens)


@dataclass(frozen=True)
class TokenFolder:
    """The files of a token folder, and how to read them. The last four fields are set once the tokenizer is known."""

    path: str
    shards: tuple[TokenShard, ...]
    token_size: int  # bytes
    tokenizer: str | None  # as the folder names it
    tokenizer_checksum: str | None = None  # None unless `prepare` wrote the folder
    chat_checksum: str | None = None  # as in the manifest
    vocab_size: int = 0
    bos: int | None = None  # the id that every document opens with
    eos: tuple[int, ...] = ()  # the ids that documents were found to end with; empty where they have no EOS
    swaps_eos: bool = False  # whether the run ends documents with another token

    @property
    def documents(self) -> int:
        return sum(shard.count for shard in self.shards)

    @property
    def added_ids(self) -> int:
        """How many more ids a document has than are stored. A missing EOS is added, and BOS is left out."""
        return (not self.eos) - (self.bos is not None)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards) + self.added_ids * self.documents

    def first(self, count: int) -> Self:
        """Return the folder cut to its first so many documents."""
        shards = []
        for shard in self.shards:
            if count > 0:
                first = shard.documents[0]
                shards.append(shard if count >= shard.count else shard.between(first, first + count))
            count -= shard.count
        return replace(self, shards=tuple(shards))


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
    """What a prepared folder holds. It is written last, so it also says that the folder is finished.

    The counts are None for a download, unless it had to read its shards.
    """

    documents: int | None = None
    text_bytes: int | None = None  # UTF-8
    tokens: int | None = None  # with an EOS for each document
    token_size: int | None = None
    tokenizer: TokenizerRecord | None = None
    chat_checksum: str | None = None  # the encoder's, if the folder holds the tokens of conversations
    shards: tuple[Shard, ...] = ()  # how to read a folder of text; the URLs are file names
    files: dict[str, FileRecord]

    def verify(self, folder: Path) -> None:
        """Read all the files, and refuse one that has another checksum."""
        for name, record in self.files.items():
            with as_user_error(f"cannot read {folder / name}"):
                if FileRecord.of(folder / name) != record:
                    raise UserError(f"{folder / name} is damaged: its checksum is not the manifest's")

    def save(self, folder: Path) -> None:
        content = type_adapter(Manifest).dump_python(self, mode="json", by_alias=True, exclude_defaults=True)
        write_versioned(folder / MANIFEST_FILE, _VERSION, content)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """Return the folder's manifest, or refuse a folder whose files are missing or have another size."""
        saved = read_versioned(folder / MANIFEST_FILE, _VERSION)
        with as_user_error(f"{folder / MANIFEST_FILE} is damaged"):
            manifest = type_adapter(cls).validate_python(saved)
        for name, record in manifest.files.items():
            path = folder / name
            if not path.is_file():
                raise UserError(f"{path} is in the folder's manifest, but is missing")
            if (size := path.stat().st_size) != record.size:
                raise UserError(f"{path} is truncated or changed: it has {size:,} bytes, not {record.size:,}")
        return manifest


class Written(NamedTuple):
    documents: int
    text_bytes: int
    tokens: int


def token_size(vocab_size: int) -> int:
    return 2 if vocab_size <= 1 << 16 else 4


def write_documents(path: Path, documents: Iterable[Document], vocab_size: int, tokenizer: str = "") -> Written:
    """Write documents as the `.ds` file at `path` with the files beside it. No documents leave no file."""
    documents, size = iter(documents), token_size(vocab_size)
    if (first := next(documents, None)) is None:
        return Written(0, 0, 0)
    count = text_bytes = tokens = 0
    with ExitStack() as stack:
        ids, index, sizes = (stack.enter_context(open(f"{path}{suffix}", "wb")) for suffix in ("", INDEX, TEXT_BYTES))
        mask = None
        for document in itertools.chain([first], documents):
            if mask is None and document.targets is not None:
                mask = stack.enter_context(open(f"{path}{LOSS}", "wb"))
                mask.write(np.ones(tokens, dtype=bool).data)
            if mask:
                mask.write(np.ones(len(document.ids), bool).data if document.targets is None else document.targets.data)
            ids.write(document.ids.astype(f"<u{size}").data)
            count, text_bytes, tokens = count + 1, text_bytes + (document.text_bytes or 0), tokens + len(document.ids)
            index.write(tokens.to_bytes(ENTRY, "little"))
            sizes.write(text_bytes.to_bytes(ENTRY, "little"))
    Path(f"{path}{METADATA}").write_text(f"{tokenizer.replace('|', ' ')}|{size}\n{tokens}\n", encoding="utf-8")
    return Written(count, text_bytes, tokens)


def open_token_folder(given: str) -> TokenFolder:
    """Return all documents of the folder at the path `given`, or refuse a folder that is not whole."""
    folder = Path(given).expanduser().absolute()
    if "://" in given:
        raise UserError(f"{given} must be copied to a local folder, because token files are read in random order")
    if not folder.is_dir():
        raise UserError(f"there is no folder {given}; a folder that `tokenize` has not finished does not appear")
    with as_user_error(f"cannot list {folder}"):
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    files = sorted(name for name in names if name.endswith(".ds"))
    ours = any(name.endswith(".ds" + TEXT_BYTES) for name in names)
    manifest = _manifest(folder, files) if ours else None
    if manifest is None:
        _check_datatrove_folder(folder, names, files)
    opened = [_shard(folder / file) for file in files]
    kinds = {(tokenizer, size) for shard, tokenizer, size in opened if shard.tokens}
    if not kinds:
        for name in sorted(name for name in names if name.endswith(".idx")):
            raise UserError(f"{folder / name} {MEGATRON}")
        inner = next((path.parent for depth in ("*", "*/*", "*/*/*") for path in folder.glob(f"{depth}/*.ds")), None)
        raise UserError(f"{folder} holds no tokens in .ds files" + (f"; did you mean {inner}?" if inner else ""))
    if len(kinds) > 1:
        found = ", ".join(sorted(f"{tokenizer or 'no metadata'} ({size} bytes a token)" for tokenizer, size in kinds))
        raise UserError(f"{folder} is unfinished, or mixes the files of several tokenizers: {found}")
    [(tokenizer, token_size)] = kinds
    shards = tuple(shard for shard, _, _ in opened if shard.tokens)
    if manifest is None or (record := manifest.tokenizer) is None:
        return TokenFolder(str(folder), shards, token_size, tokenizer)
    chat, eos = manifest.chat_checksum, (record.eos_token_id,)
    return TokenFolder(str(folder), shards, token_size, tokenizer, record.checksum, chat, eos=eos)


def _manifest(folder: Path, files: list[str]) -> Manifest:
    if not (folder / MANIFEST_FILE).exists():
        raise UserError(f"{folder} is unfinished: it has no {MANIFEST_FILE}")
    manifest = Manifest.load(folder)
    for file in files:
        if file not in manifest.files:
            raise UserError(f"{folder / file} is not in the folder's manifest")
    return manifest


def _check_datatrove_folder(folder: Path, names: set[str], files: list[str]) -> None:
    for name in sorted(names):
        if name.endswith(".ds" + INDEX) and name.removesuffix(INDEX) not in names:
            raise UserError(f"{folder / name.removesuffix(INDEX)} is missing, though its index is there")
    # datatrove shuffles a file into a copy and then removes it. A kill in between leaves its documents twice.
    steps: dict[str, str] = {}
    for file in files:
        made = re.fullmatch(r"(.*\d{5})_(unshuffled)\.ds", file) or re.fullmatch(r"(.*)_\d{5}_(\w+_shuffled)\.ds", file)
        if made and steps.setdefault(made[1], made[2]) != made[2]:
            raise UserError(f"{folder} is unfinished: {file} lies beside a shuffled copy of its documents")


def _shard(path: Path) -> tuple[TokenShard, str | None, int]:
    """Return a file as a shard, with the tokenizer that its metadata names and its token size."""
    index, metadata = Path(f"{path}{INDEX}"), Path(f"{path}{METADATA}")
    if not index.exists():
        raise UserError(f"{path} is unfinished, or was saved without the index that tells its documents apart")
    with as_user_error(f"cannot read {path}"):
        size, (documents, rest) = path.stat().st_size, divmod(index.stat().st_size, ENTRY)
        line = metadata.read_text(encoding="utf-8-sig").partition("\n")[0] if metadata.exists() else ""
    tokenizer, *stated = line.strip().split("|")
    tokens = end_of(str(index), documents)
    sizes = [int(stated[-1])] if stated and stated[-1] in ("2", "4") else [2, 4]
    fitting = [token_size for token_size in sizes if tokens * token_size == size]
    if rest or not fitting:
        raise UserError(f"{path} or its index is truncated: the index has {tokens:,} tokens, the file {size:,} bytes")
    if (mask := Path(f"{path}{LOSS}")).exists() and (flags := mask.stat().st_size) != tokens:
        raise UserError(
            f"{mask} is truncated, or belongs to another file: it has {flags:,} entries for {tokens:,} tokens"
        )
    named = None if tokenizer in ("", "Unknown Tokenizer") else tokenizer
    return TokenShard(str(path), size, (0, documents), tokens, mask.exists()), named, fitting[0]


def end_of(path: str, documents: int) -> int:
    """Return the token at which the first so many documents end, from an `.index` file."""
    if documents == 0:
        return 0
    with as_user_error(f"cannot read {path}"), open(path, "rb") as file:
        file.seek((documents - 1) * ENTRY)
        return int.from_bytes(file.read(ENTRY), "little")
