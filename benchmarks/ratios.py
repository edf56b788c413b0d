"""Figures as ratios to a peer, and their table."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from open_llama.console import table


class Ratio(NamedTuple):
    work: str
    peer: str
    ours: float
    theirs: float
    unit: str  # a ratio of seconds is given as a speed
    target: str = ""

    @property
    def value(self) -> float:
        return self.theirs / self.ours if self.unit == "s" else self.ours / self.theirs


def ratio_table(ratios: Iterable[Ratio]) -> str:
    rows = [
        (each.work, each.peer, f"{each.ours:.3g} {each.unit}", f"{each.theirs:.3g}", f"{each.value:#.3g}", each.target)
        for each in ratios
    ]
    return table(("work", "peer", "ours", "peer's", "ratio", "target"), rows, labels=2)


def median_rates(contenders: Mapping[str, Callable[[], int]], rounds: int) -> dict[str, float]:
    """Millions of tokens a second. They take turns, after one round that warms caches and starts workers."""

    def rate(work: Callable[[], int]) -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start) / 1e6

    rates = [list(map(rate, contenders.values())) for _ in range(1 + rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*rates[1:], strict=True)), strict=True))
