"""Reading `metrics.jsonl`, which may be growing or cut short."""

import json
from pathlib import Path
from typing import Any

from open_llama.errors import blame

METRICS_FILE = "metrics.jsonl"
FORMAT_VERSION = 1  # of a line of it, and of the files that hold one set of scores


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [line for _, line in _lines(folder / METRICS_FILE)]


def metrics_up_to(folder: Path, step: int) -> str:
    """The lines as they were written."""
    return "".join(text for text, line in _lines(folder / METRICS_FILE) if line["step"] <= step)


def _lines(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each line as written and as parsed, less a last one that a kill cut short."""
    with blame(f"cannot read {path}"):
        texts = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        return [(text, json.loads(text)) for text in texts if text.endswith("\n") and text.strip()]
