"""The benchmarks' input: a folder with `LANG/train-*.jsonl.zst` and `LANG/validation.jsonl.zst` for each language."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default=SMOLLM2, help="a name or folder (default: %(default)s)")
    return parser


def training_files(corpus: Path) -> dict[str, list[Path]]:
    folders = sorted({path.parent for path in corpus.glob("*/train-*.jsonl.zst")})
    if not folders:
        raise SystemExit(f"{corpus}: no file matches */train-*.jsonl.zst")
    return {folder.name: sorted(folder.glob("train-*.jsonl.zst")) for folder in folders}


def sources(corpus: Path) -> dict[str, dict[str, Any]]:
    return {language: {"files": list(map(str, paths))} for language, paths in training_files(corpus).items()}


@contextmanager
def empty_cache() -> Iterator[Path]:
    """Yield a temporary folder, in which this process and its children keep their cache of tokens."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, HF_ASSETS_CACHE=folder),
        patch("huggingface_hub.constants.HF_ASSETS_CACHE", folder),
    ):
        yield Path(folder)


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    with fsspec.open(str(path), "wt", compression="infer", encoding="utf-8", auto_mkdir=True) as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return path


def read_texts(paths: Iterable[Path]) -> list[str]:
    """Without the package's readers, so that the references do not depend on them."""
    texts = []
    for path in paths:
        with fsspec.open(str(path), "rt", compression="infer", encoding="utf-8") as file:
            texts += [json.loads(line)["text"] for line in file]
    return texts
