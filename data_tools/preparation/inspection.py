"""Finding the prepared folders below a path, and counting and verifying what they hold."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_tools.preparation.config import DRY_RUN_FOLDER, load_corpus_config
from data_tools.preparation.outputs import SETTINGS_FILE, UNFINISHED
from data_tools.preparation.workspace import FOLDERS
from open_llama.data.token_folder import INDEX, MANIFEST_FILE, Manifest, TokenFolder, open_token_folder
from open_llama.data.token_source import TokenSource
from open_llama.errors import UserError, as_user_error
from open_llama.tokenizer.run_tokenizer import NamedTokenizer, RunTokenizer, load_tokenizer

_BLOCK_BYTES = 1 << 22


def roots(paths: Sequence[Path]) -> list[Path]:
    """Return the folders that the paths stand for. A corpus config stands for its `output_dir`."""
    found = [load_corpus_config(path, []).root if _is_config(path) else path for path in paths]
    for path in found:
        if not path.is_dir():
            raise UserError(f"there is no folder {path}")
    return found


def prepared_folders(root: Path) -> list[Path]:
    """Return the finished folders of tokens or text at or below `root`."""
    found = []
    for place, inner, files in os.walk(root, followlinks=True):
        folder = Path(place)
        skipped = (UNFINISHED, "logs", DRY_RUN_FOLDER) if _is_corpus(folder) else ()
        inner[:] = sorted(name for name in inner if not (name.startswith(".") or name in skipped))
        is_split = folder.name in ("train", "validation") and folder.with_name(SETTINGS_FILE).exists()
        if is_split or MANIFEST_FILE in files or _holds_tokens(folder):
            found.append(folder)
    return found


def _holds_tokens(folder: Path) -> bool:
    return any(name.endswith((".ds", ".ds.index")) for name in os.listdir(folder))


def missing_parts(paths: Sequence[Path]) -> list[str]:
    """Return a sentence for each unfinished or missing folder of the corpora at `paths`.

    Only a config tells all the sources of a corpus, and that they were to be tokenized. A folder is judged by what it
    holds.
    """
    found = []
    for path, root in zip(paths, roots(paths), strict=True):
        unfinished = sorted(root.glob(f"{UNFINISHED}/*/*"))
        found += [f"{folder} is unfinished" for folder in unfinished]
        tokens = root / FOLDERS["tokenize"]
        if _is_config(path):
            names = set(load_corpus_config(path, []).data.sources)
        elif _is_corpus(root) and (tokens.exists() or (root / UNFINISHED / tokens.name).exists()):
            names = {each.parent.name for kind in FOLDERS.values() for each in root.glob(f"{kind}/*/{SETTINGS_FILE}")}
        else:
            continue
        expected = [tokens / name for name in sorted(names - {folder.name for folder in unfinished})]
        expected += [root / "tokenizer"] if tokens.exists() else []
        found += [f"{folder} is missing" for folder in expected if not folder.exists()]
    return found


def _is_corpus(folder: Path) -> bool:
    return (folder / "logs" / "locks").is_dir()


def _is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def folder_figures(paths: Sequence[Path]) -> dict[Path, dict[str, Any]]:
    """Return the counts of each prepared folder at or below `paths`, as `stats --json` prints them."""
    found = {folder: _figures_of(folder) for root in paths for folder in prepared_folders(root)}
    if not found:
        raise UserError(f"{paths[0]} holds no finished folder of tokens or text")
    return found


def _figures_of(folder: Path) -> dict[str, Any]:
    documents: int | None
    tokens: int | None
    if _holds_tokens(folder):
        texts = open_token_folder(str(folder))
        text_bytes = Manifest.load(folder).text_bytes if texts.tokenizer_checksum else None
        documents, tokens = texts.documents, sum(shard.tokens for shard in texts.shards)
        kind = {"token_size": texts.token_size, "tokenizer": texts.tokenizer}
        kind |= {"only_targets": True} if any(shard.masked for shard in texts.shards) else {}
    else:
        manifest = Manifest.load(folder)
        documents, text_bytes, tokens, kind = manifest.documents, manifest.text_bytes, None, {}
    disk_bytes = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
    counts = {"documents": documents, "text_bytes": text_bytes, "tokens": tokens, "disk_bytes": disk_bytes}
    ratio = text_bytes / tokens if text_bytes and tokens and "only_targets" not in kind else None
    return {**counts, "bytes_per_token": ratio, **kind}


def named_tokenizer(name: str) -> NamedTokenizer:
    """Load the tokenizer that token folders are to be checked against."""
    return NamedTokenizer(RunTokenizer.of(load_tokenizer(name, key="--tokenizer"), [], language_tokens=False), name)


def verify_folder(folder: Path, tokenizer: NamedTokenizer | None) -> str:
    """Read a prepared folder whole, and return in words what was checked. A fault is raised as a `UserError`."""
    if not _holds_tokens(folder):
        return _verify_checksums(folder)
    texts = open_token_folder(str(folder))
    texts = TokenSource(folder.name, texts).checked_against(tokenizer).folder if tokenizer else texts
    if texts.tokenizer_checksum:
        return _verify_checksums(folder)
    _verify_indexes_and_ids(texts)
    return "indexes and ids" if tokenizer else "indexes (it has no checksums; --tokenizer checks its ids)"


def _verify_checksums(folder: Path) -> str:
    (manifest := Manifest.load(folder)).verify(folder)
    return f"the checksums of {len(manifest.files)} files"


def _verify_indexes_and_ids(texts: TokenFolder) -> None:
    for shard in texts.shards:
        before = 0
        for ends in _blocks(shard.url + INDEX, "<i8"):
            if (np.diff(ends, prepend=before) < 0).any():
                raise UserError(f"{shard.url}{INDEX} is damaged: its documents are out of order")
            before = ends[-1]
        for ids in _blocks(shard.url, f"<u{texts.token_size}") if texts.vocab_size else ():
            if ids.max() >= texts.vocab_size:
                raise UserError(f"{shard.url} holds the id {ids.max()}, and the tokenizer has {texts.vocab_size}")


def _blocks(path: str, dtype: str) -> Iterator[NDArray[Any]]:
    with as_user_error(f"cannot read {path}"), open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            yield np.frombuffer(block, dtype=dtype)
