"""The `tokens` kind of source: a folder that `open-llama tokenize` or plain datatrove has written."""

import itertools
import logging
import os
import re
from collections.abc import Generator, Hashable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from open_llama.data.manifest import MANIFEST_FILE, Manifest
from open_llama.data.order import permutation
from open_llama.data.rows import Position, RowRequest
from open_llama.data.shards import at_present_paths, report_new_file
from open_llama.data.source import Kind, SizeRequest, Source, SourceConfig, TokenDocument
from open_llama.data.token_files import (
    ENTRY,
    INDEX,
    METADATA,
    TEXT_BYTES,
    TokenFile,
    TokenFiles,
    TokenRows,
    TokenShard,
)
from open_llama.errors import UserError, as_user_error, under_key
from open_llama.mixture.policies import Size
from open_llama.sections import Name, Packing, Section
from open_llama.tokenizer.run_tokenizer import NamedTokenizer, RunTokenizer

logger = logging.getLogger(__name__)

_SAMPLED_DOCUMENTS = 64


@dataclass(frozen=True)
class TokenSource(TokenFiles, Source):
    description = "a token folder"
    always_packed = True

    spread: bool = False  # whether it is a holdout from all files of a folder, and not from the folder's end
    chat_checksum: str | None = None  # as in the manifest

    def first(self, count: int) -> Self:
        return self._divided(count - before for before in self._documents_before[:-1])[0]

    def split_off(self, fraction: float, version: int) -> tuple[Self, Self]:
        """The holdout is the last documents of each file, since there is no text to hash."""
        held = max(1, round(self.documents * fraction))
        if held == self.documents:
            raise UserError(f"data.sources.{self.name}.tokens: {self.folder} has no documents outside the holdout")
        if version < 3:
            return self._divided(self.documents - held - before for before in self._documents_before[:-1])
        training, rest = self._divided(each.count - n for each, n in zip(self.shards, self._shares(held), strict=True))
        return training, replace(rest, spread=True)

    def measured(self, request: SizeRequest) -> tuple[Self, Size, int]:
        length = request.length
        rows, targets = self.rows_per_epoch(length), self.targets
        return self, Size(targets, min(targets, rows * length), min(rows, targets / length), len(self.shards)), 1

    def rows(self, request: RowRequest) -> TokenRows:
        return TokenRows(self, request)

    def position_after(self, rows: int, length: int, packing: Packing) -> Position:
        return Position(tokens=rows * length)

    def validation_documents(self, count: int | None) -> Generator[TokenDocument, None, None]:
        chosen = self._divided(self._shares(count))[0] if self.spread and count else self
        documents = (document for shard in chosen.shards for document in TokenFile(self, shard).documents())
        if self.spread:
            distinct = list({document.ids.tobytes(): document for document in documents}.values())
            documents = (distinct[index] for index in permutation(len(distinct), seed=0))
        return documents

    @property
    def identity(self) -> Hashable:
        return self.shards

    def relocated(self, config: SourceConfig, split: str, pinned: bool, renamed: bool | None) -> Self:
        now = TokenKind().find(config, split)
        shards, others = at_present_paths(self.shards, now.shards, config.key(split))
        partly_read = split == "train" and (config.keys.max_documents or config.validation.holdout)
        if others and not partly_read:
            report_new_file(others[0].url, config.key(split), refuse=now.folder != self.folder)
        return replace(self, folder=now.folder, shards=shards)

    def checked_against(self, tokenizer: NamedTokenizer) -> Self:
        checksum, name = self.tokenizer_checksum, tokenizer.name
        fits = self.token_size == 4 or max(tokenizer.pieces) < 1 << 16
        ending = tokenizer.ending_under(checksum) if checksum else None
        if not (fits and (ending is not None if checksum else tokenizer.matches(self.tokenizer, self.folder))):
            made = self.tokenizer if self.tokenizer != name else f"an earlier state of {name}"
            copy = Path(os.path.normpath(f"{self.folder}/../../../tokenizer"))  # where `tokenize` keeps its own
            if copy.is_dir() and os.path.isdir(name) and copy.samefile(name):
                raise UserError(
                    f"{self.folder} has other ids than {name} gives: either that has changed, or an earlier release "
                    "took some of its symbols, such as digits, for control tokens. Tokenize the text again"
                )
            raise UserError(
                f"{self.folder} was made with another tokenizer ({made or 'unnamed'}, {self.token_size} bytes a "
                f"token) than {name}; use {copy if copy.is_dir() else 'that one'}, or tokenize the text again"
            )
        run = tokenizer.tokenizer
        if self.chat_checksum and run.encode.chat_checksum not in (None, self.chat_checksum):
            logger.warning(
                "%s: its conversations were rendered with another chat template or other data.document_tokens than "
                "this run's; to train on today's form, prepare them again",
                self.folder,
            )
        if ending is None:
            return replace(self, vocab_size=run.size, swaps_eos=run.plain.eos != run.eos)._with_delimiters(run)
        return replace(self, vocab_size=run.size, eos=(ending,), swaps_eos=run.plain.eos != ending)

    def _with_delimiters(self, tokenizer: RunTokenizer) -> Self:
        """Find out from a sample which BOS and EOS, if any, plain datatrove has put around the documents."""
        bos, opening, closing = tokenizer.special_ids["bos_token_id"], [], []
        for number in range(_SAMPLED_DOCUMENTS):
            shard = self.shards[number * len(self.shards) // _SAMPLED_DOCUMENTS]
            file = TokenFile(self, shard)
            start, end = file.span(shard.documents[1] - 1 - number * shard.count // _SAMPLED_DOCUMENTS)
            if end > start + 1:  # a single token may be the BOS or the EOS of an empty document
                opening.append(int(file.stored(start, start + 1)[0]) == bos)
                closing.append(int(file.stored(end - 1, end)[0]))
        has_bos = bool(opening) and all(opening)
        if not has_bos and bos != tokenizer.eos and sum(opening) > len(opening) / 4:
            raise UserError(f"{self.folder}: some documents of this folder open with BOS, and some do not")
        # Any control token may have been given as datatrove's `eos_token`. Chunk shuffling leaves some ends without.
        ends = [token for token in closing if token in tokenizer.control_ids]
        eos = tuple(sorted({*ends, tokenizer.eos})) if len(ends) >= len(closing) / 4 else ()
        return replace(self, bos=bos if has_bos else None, eos=eos)

    @property
    def _documents_before(self) -> list[int]:
        return [0, *itertools.accumulate(shard.count for shard in self.shards)]

    def _shares(self, count: int) -> list[int]:
        """Return how many of so many documents fall to each shard, in proportion to its own."""
        bounds = self._documents_before
        return [high - low for low, high in itertools.pairwise(count * bound // bounds[-1] for bound in bounds)]

    def _divided(self, counts: Iterable[int]) -> tuple[Self, Self]:
        """Return the first so many documents of each shard, and the others."""
        parts: tuple[list[TokenShard], list[TokenShard]] = [], []
        for shard, count in zip(self.shards, counts, strict=True):
            first, end = shard.documents
            middle = first + min(max(count, 0), shard.count)
            for part, (low, high) in zip(parts, ((first, middle), (middle, end)), strict=True):
                if high - low == shard.count:
                    part.append(shard)
                elif high > low:
                    tokens = _end_of(shard.url + INDEX, high) - _end_of(shard.url + INDEX, low)
                    part.append(replace(shard, documents=(low, high), tokens=tokens))
        return replace(self, shards=tuple(parts[0])), replace(self, shards=tuple(parts[1]))


class TokenKind(Kind):
    class Keys(Section):
        tokens: Name | None = None

    key = validation_key = "tokens"
    locations = ("tokens",)
    source_type = TokenSource

    def find(self, config: SourceConfig, split: str) -> TokenSource:
        with under_key(f"{config.key(split)}.tokens"):
            return open_token_folder(config.name, (config.keys if split == "train" else config.validation).tokens or "")


def open_token_folder(name: str, given: str) -> TokenSource:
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
        inner = next((path.parent for depth in ("*", "*/*", "*/*/*") for path in folder.glob(f"{depth}/*.ds")), None)
        raise UserError(f"{folder} holds no tokens in .ds files" + (f"; did you mean {inner}?" if inner else ""))
    if len(kinds) > 1:
        found = ", ".join(sorted(f"{tokenizer or 'no metadata'} ({size} bytes a token)" for tokenizer, size in kinds))
        raise UserError(f"{folder} is unfinished, or mixes the files of several tokenizers: {found}")
    [(tokenizer, token_size)] = kinds
    shards = tuple(shard for shard, _, _ in opened if shard.tokens)
    checksum = manifest.tokenizer.checksum if manifest and manifest.tokenizer else None
    chat = manifest.chat_checksum if manifest else None
    return TokenSource(name, str(folder), shards, token_size, tokenizer, checksum, chat_checksum=chat)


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
    if any(name.endswith(".ds.loss") for name in names):
        logger.warning("%s: its .loss files are ignored, and every token is trained", folder)


def _shard(path: Path) -> tuple[TokenShard, str | None, int]:
    """Return a file as a shard, with the tokenizer that its metadata names and its token size."""
    index, metadata = Path(f"{path}{INDEX}"), Path(f"{path}{METADATA}")
    if not index.exists():
        raise UserError(f"{path} is unfinished, or was saved without the index that tells its documents apart")
    with as_user_error(f"cannot read {path}"):
        size, (documents, rest) = path.stat().st_size, divmod(index.stat().st_size, ENTRY)
        line = metadata.read_text(encoding="utf-8-sig").partition("\n")[0] if metadata.exists() else ""
    tokenizer, *stated = line.strip().split("|")
    tokens = _end_of(str(index), documents)
    sizes = [int(stated[-1])] if stated and stated[-1] in ("2", "4") else [2, 4]
    fitting = [token_size for token_size in sizes if tokens * token_size == size]
    if rest or not fitting:
        raise UserError(f"{path} or its index is truncated: the index has {tokens:,} tokens, the file {size:,} bytes")
    named = None if tokenizer in ("", "Unknown Tokenizer") else tokenizer
    return TokenShard(str(path), size, (0, documents), tokens), named, fitting[0]


def _end_of(path: str, documents: int) -> int:
    """Return the token at which the first so many documents end, from an `.index` file."""
    if documents == 0:
        return 0
    with as_user_error(f"cannot read {path}"), open(path, "rb") as file:
        file.seek((documents - 1) * ENTRY)
        return int.from_bytes(file.read(ENTRY), "little")
