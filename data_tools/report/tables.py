"""The report's HTML tables, and the colour by which each run is known."""

import math
from collections.abc import Iterable, Sequence
from html import escape

import matplotlib
from matplotlib.colors import to_hex

from data_tools.report.history import History


def table(header: Iterable[str], lines: Iterable[Sequence[str]], kind: str = "") -> str:
    """Return a table of cells that are HTML already. `kind` is its class."""
    rows = ["".join(f"<th>{name}</th>" for name in header)]
    rows += ["".join(f"<td>{each}</td>" for each in line) for line in lines]
    return f'<table class="{kind}">{"".join(f"<tr>{row}</tr>" for row in rows if row)}</table>'


def run_table(runs: Sequence[History], header: Iterable[str], of_runs: Iterable[Sequence[str]]) -> str:
    """Return a table with a line for each run. `of_runs` has the texts that follow the run's name."""
    pairs = enumerate(zip(runs, of_runs, strict=True))
    lines = ([colour_mark(number) + escape(run.name), *map(escape, cells)] for number, (run, cells) in pairs)
    return table(("run", *header), lines)


def cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)


def colour(run: int) -> str:
    """Return the colour of the n-th run. Ten strong colours come first, and then their pale versions."""
    return to_hex(matplotlib.colormaps["tab20"](run % 10 * 2 + run // 10 % 2))


def colour_mark(run: int) -> str:
    return f'<span style="color: {colour(run)}">■</span> '
