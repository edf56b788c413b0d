"""The score of each document and each item of a task in a run's last validation, and the standard errors they give."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from open_llama.errors import as_user_error
from open_llama.storage import read_versioned, write_versioned

ITEM_SCORES_FILE = "item_scores.json"
_VERSION = 1


@dataclass(frozen=True)
class ItemScores:
    """A score that is the ratio of two sums over items, such as bits over bytes."""

    amounts: list[float]  # the bits of each document, or the credit for each item of a task
    sizes: list[int]  # its bytes, or 1
    checksum: str | None  # of the texts, unless they come from a token folder

    @property
    def error(self) -> float:
        """The standard error over the items, by the delta method. It is NaN for a single one."""
        amounts, sizes = np.array(self.amounts, dtype=float), np.array(self.sizes, dtype=float)
        if len(sizes) < 2:
            return math.nan
        residuals = amounts - amounts.sum() / sizes.sum() * sizes
        return float(np.sqrt(len(sizes) / (len(sizes) - 1) * (residuals**2).sum()) / sizes.sum())

    def minus(self, other: "ItemScores") -> tuple[float, float] | None:
        """Return the difference of the scores and its paired standard error, or None if the items are not the same."""
        if self.sizes != other.sizes or (self.checksum and other.checksum and self.checksum != other.checksum):
            return None
        differences = np.array(self.amounts, dtype=float) - np.array(other.amounts, dtype=float)
        return float(differences.sum() / sum(self.sizes)), ItemScores(differences.tolist(), self.sizes, None).error


def mean_error(values: Sequence[float]) -> float:
    return ItemScores(list(values), [1] * len(values), None).error


def save_item_scores(run: Path, step: int, scores: dict[str, ItemScores]) -> None:
    """Replace the run's file. `scores` has the keys of `metrics.jsonl`, such as `eval_fr_bpb`."""
    content = {"step": step, "scores": {key: asdict(each) for key, each in scores.items()}}
    write_versioned(run / ITEM_SCORES_FILE, _VERSION, content, compact=True)


def load_item_scores(run: Path, step: int) -> dict[str, ItemScores]:
    """Return the scores if they are those of the validation at `step`, and otherwise none."""
    path = run / ITEM_SCORES_FILE
    saved = read_versioned(path, _VERSION) if path.exists() else {}
    with as_user_error(f"{path} is damaged"):
        return {key: ItemScores(**each) for key, each in saved["scores"].items()} if saved.get("step") == step else {}
