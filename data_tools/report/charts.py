"""The report's charts. They are SVG whose text stays text, so that a browser can draw any script, and search it."""

import io
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from data_tools.report.history import History
from open_llama.evaluation.metrics import BPB, CHANCE, ERROR, LOSS, MACRO, TASK_METRICS, language_scores
from open_llama.evaluation.metrics_file import thinned

_CHART_STYLE: dict[Any, object] = {
    **{"svg.fonttype": "none", "svg.hashsalt": "open_llama", "text.parse_math": False, "text.usetex": False},
    **{"font.size": 9, "font.sans-serif": ["DejaVu Sans"], "axes.titlesize": 9, "axes.titlelocation": "left"},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#e8e8e8"},
    **{"axes.axisbelow": True, "axes.formatter.useoffset": False, "lines.linewidth": 1.3},
}
_WIDTH = 11  # inches
_MOST_POINTS = 400
_LONGEST_LABEL = 22


def colour(run: int) -> str:
    """Return the colour of the n-th run. Ten strong colours come first, and then their pale versions."""
    return to_hex(matplotlib.colormaps["tab20"](run % 10 * 2 + run // 10 % 2))


def sparkline(steps: list[int], values: list[float], stroke: str) -> str:
    points = np.array(thinned([point for point in zip(steps, values, strict=True) if point[1] > 0], 24))
    if len(points) < 2:
        return ""
    scaled = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
    line = " ".join(f"{120 * x:.0f},{17 - 16 * y:.1f}" for x, y in scaled)
    return f'<svg class="spark" viewBox="0 0 120 18"><polyline fill="none" stroke="{stroke}" points="{line}"/></svg>'


@contextmanager
def chart_style() -> Iterator[None]:
    with matplotlib.rc_context(_CHART_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def overview_chart(runs: Sequence[History]) -> str:
    titles = {"loss": "training loss", "eval_loss": LOSS.label}
    titles |= {BPB.key(MACRO): f"{BPB.label}, mean of languages", "tokens_per_second": "tokens a second"}
    figure, panels = _panels(4, 2.3)
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        _draw_curves(panel, title, runs, [run.series(key) for run in runs], scores=key.startswith("eval"))
        panel.set_xlabel("tokens")
    panels[-1].set_ylim(0, 1.1 * panels[-1].get_ylim()[1])
    panels[-1].yaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure)


def language_chart(runs: Sequence[History], language: str) -> str:
    figure, (*panels, share) = _panels(len(language_scores()) + 1, 1.6)
    for panel, metric in zip(panels, language_scores(), strict=True):
        series = [run.series(metric.key(language)) for run in runs]
        _draw_curves(panel, metric.label, runs, series, scores=metric.better == "lower")
    realised = [run.realised(language) for run in runs]
    for number, (run, (steps, _)) in enumerate(zip(runs, realised, strict=True)):
        steps = sorted({*thinned(steps, _MOST_POINTS), *run.stages})
        asked = [run.asked(language, step) for step in steps]
        share.plot(run.tokens_at(steps), asked, color=colour(number), linewidth=5, alpha=0.25)
    _draw_curves(share, "share so far: realised, and asked (pale)", runs, realised)
    share.set_ylim(0, 1.15 * share.get_ylim()[1])
    share.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def mixture_chart(runs: Sequence[History], languages: Sequence[str]) -> str:
    """Draw bars of each language's share, epochs and score. More languages make the chart taller, never denser."""
    height = 0.6 + len(languages) * min(0.5, 0.15 + 0.05 * len(runs))
    figure = Figure((_WIDTH, height))
    left = 0.03 + 0.007 * max(len(_label(name)) for name in languages)
    margins = {"left": left, "right": 0.98, "bottom": 0.3 / height, "top": 1 - 0.3 / height, "wspace": 0.1}
    panels = figure.subplots(1, 3, gridspec_kw=margins)
    titles = {"realised": "share: realised, and asked (mark)", "epochs": "epochs", BPB.name: BPB.label}
    thickness = 0.75 / len(runs)
    for number, run in enumerate(runs):
        figures = [run.figures(language) for language in languages]
        places = np.arange(len(languages)) + (number - (len(runs) - 1) / 2) * thickness
        for panel, key in zip(panels, titles, strict=True):
            panel.barh(places, np.nan_to_num([each[key] for each in figures]), thickness, color=colour(number))
        panels[0].vlines([each["asked"] for each in figures], places - thickness / 2, places + thickness / 2, "black")
    for panel, title in zip(panels, titles.values(), strict=True):
        panel.set(title=title, ylim=(len(languages) - 0.5, -0.5), yticks=[])
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    panels[0].set_yticks(range(len(languages)), map(_label, languages))
    panels[0].yaxis.grid(False)
    panels[0].xaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def spread_chart(runs: Sequence[History], languages: Sequence[str]) -> str:
    """Draw a point for each of many languages: its realised share, epochs and score, against what it got or asked."""
    figure, panels = _panels(3, 2.8)
    axes = [("asked", "realised", "realised share"), ("tokens", "epochs", "epochs"), ("tokens", BPB.name, BPB.label)]
    for number, run in enumerate(runs):
        figures = [run.figures(language) for language in languages]
        for panel, (x, y, title) in zip(panels, axes, strict=True):
            panel.plot(*([each[key] for each in figures] for key in (x, y)), ".", markersize=3, color=colour(number))
            panel.set(title=title, xlabel="share asked for" if x == "asked" else "tokens trained")
    for panel in panels:
        low, high = panel.dataLim.minposx, panel.dataLim.xmax
        panel.set_xscale("log" if high > 100 * low else "linear")
        panel.set_yscale(panel.get_xscale() if panel is panels[0] else "linear")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axis in (panels[0].xaxis, panels[0].yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    return _svg(figure)


def task_chart(runs: Sequence[History], task: str) -> str:
    """Draw a task's scores, each in a band of two standard errors, and an accuracy above the line of chance."""
    metrics = [each for each in TASK_METRICS if each.better and any(each.key(task) in run.latest for run in runs)]
    figure, panels = _panels(len(metrics), 1.6)
    for panel, metric in zip(panels, metrics, strict=True):
        series = [run.series(metric.key(task)) for run in runs]
        for number, (run, (steps, values)) in enumerate(zip(runs, series, strict=True)):
            if steps and len(errors := 2 * np.array(run.series(metric.key(task) + ERROR)[1])) == len(steps):
                band = values - errors, values + errors
                panel.fill_between(run.tokens_at(steps), *band, color=colour(number), alpha=0.15, linewidth=0)
            if steps and metric.style == CHANCE.style:
                panel.axhline(run.last(CHANCE.key(task)), color="grey", linewidth=1, gid="chance")
                panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        _draw_curves(panel, metric.label, runs, series, scores=metric.better == "lower")
    return _svg(figure)


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` panels side by side."""
    figure = Figure((_WIDTH, height))
    bottom = 0.5 if height > 2 else 0.3
    margins = {"left": 0.05, "right": 0.98, "bottom": bottom / height, "top": 1 - 0.28 / height, "wspace": 0.27}
    return figure, list(figure.subplots(1, count, squeeze=False, gridspec_kw=margins)[0])


def _draw_curves(
    panel: Axes, title: str, runs: Sequence[History], series: list[tuple[list[int], list[float]]], scores: bool = False
) -> None:
    for number, (run, (steps, values)) in enumerate(zip(runs, series, strict=True)):
        if run.parent_among(runs):  # the branch leaves its parent's curve at their last common point
            first = max(0, bisect_right(steps, run.branch_step) - 1)
            steps, values = steps[first:], values[first:]
        points = run.tokens_at(thinned(steps, _MOST_POINTS)), thinned(values, _MOST_POINTS)
        panel.plot(*points, color=colour(number), marker="." if len(steps) < 25 else "", markersize=4)
        for kind, marks, dashes in (
            ("stage", run.stages, "--"),
            ("resume", run.resumes, ":"),
            ("branch", [run.branch_step] if run.branch_from else [], "-."),
        ):
            for place in run.tokens_at(marks):
                panel.axvline(place, color=colour(number), linestyle=dashes, linewidth=1, gid=f"{kind}-mark")
    # An untrained model's score would flatten the rest, so it may lie above the chart.
    later = [value for steps, values in series for step, value in zip(steps, values, strict=True) if step and value > 0]
    if scores and len(set(later)) > 2 and panel.get_ylim()[1] > max(later) + 2 * (span := max(later) - min(later)):
        panel.set_ylim(panel.dataLim.ymin - span / 8, max(later) + span / 8)
    panel.set_title(title, y=1)
    panel.set_xlim(0, 1.02 * max(1, *(run.tokens_at([run.step])[0] for run in runs)))
    panel.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
    panel.yaxis.set_major_locator(MaxNLocator(4))


def _label(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
