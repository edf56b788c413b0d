"""The charts, as SVG whose text stays text, so that the browser draws any script and can search it."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from data_tools.page.history import History

_STYLE: Any = {
    **{"svg.fonttype": "none", "svg.hashsalt": "open_llama", "text.parse_math": False, "text.usetex": False},
    **{"font.size": 9, "font.sans-serif": ["DejaVu Sans"], "axes.titlesize": 9, "axes.titlelocation": "left"},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#e8e8e8"},
    **{"axes.axisbelow": True, "axes.formatter.useoffset": False, "lines.linewidth": 1.3},
}
_WIDTH = 11  # inches
_MOST_POINTS = 400
_LONGEST_LABEL = 22


def colour(run: int) -> str:
    """Ten strong ones, then their pale twins."""
    return to_hex(matplotlib.colormaps["tab20"](run % 10 * 2 + run // 10 % 2))


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def overview(runs: Sequence[History]) -> str:
    titles = {"loss": "training loss", "eval_loss": "validation loss"}
    titles |= {"eval_macro_bpb": "bits per byte, mean of languages", "tokens_per_second": "tokens a second"}
    figure, panels = _row(4, 2.3)
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        _curves(panel, title, runs, [run.series(key) for run in runs], scores=key.startswith("eval"))
        panel.set_xlabel("tokens")
    panels[-1].set_ylim(0, 1.1 * panels[-1].get_ylim()[1])
    panels[-1].yaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure)


def of_language(runs: Sequence[History], language: str) -> str:
    figure, (loss, bits, share) = _row(3, 1.6)
    _curves(loss, "validation loss", runs, [run.series(f"eval_{language}_loss") for run in runs], scores=True)
    _curves(bits, "bits per byte", runs, [run.series(f"eval_{language}_bpb") for run in runs], scores=True)
    realised = [run.realised(language) for run in runs]
    for number, (run, (steps, _)) in enumerate(zip(runs, realised, strict=True)):
        steps = sorted({*_thinned(steps), *run.stages})
        asked = [run.asked(language, step) for step in steps]
        share.plot(run.tokens_at(steps), asked, color=colour(number), linewidth=5, alpha=0.25)
    _curves(share, "share so far: realised, and asked (pale)", runs, realised)
    share.set_ylim(0, 1.15 * share.get_ylim()[1])
    share.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def comparison(runs: Sequence[History], languages: Sequence[str]) -> str:
    """A line for each language, so it grows in height and never in density."""
    height = 0.6 + len(languages) * min(0.5, 0.15 + 0.05 * len(runs))
    figure = Figure((_WIDTH, height))
    left = 0.03 + 0.007 * max(len(_label(name)) for name in languages)
    margins = {"left": left, "right": 0.98, "bottom": 0.3 / height, "top": 1 - 0.3 / height, "wspace": 0.1}
    panels = figure.subplots(1, 3, gridspec_kw=margins)
    titles = {"realised": "share: realised, and asked (mark)", "epochs": "epochs", "bpb": "bits per byte"}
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


def _row(count: int, height: float) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH, height))
    bottom = 0.5 if height > 2 else 0.3
    margins = {"left": 0.05, "right": 0.98, "bottom": bottom / height, "top": 1 - 0.28 / height, "wspace": 0.27}
    return figure, figure.subplots(1, count, gridspec_kw=margins)


def _curves(
    panel: Any, title: str, runs: Sequence[History], series: list[tuple[list[int], list[float]]], scores: bool = False
) -> None:
    for number, (run, (steps, values)) in enumerate(zip(runs, series, strict=True)):
        style = {"color": colour(number), "marker": "." if len(steps) < 25 else "", "markersize": 4}
        panel.plot(run.tokens_at(_thinned(steps)), _thinned(values), **style)
        for kind, marks, dashes in (("stage", run.stages, "--"), ("resume", run.resumes, ":")):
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


def _thinned(points: list[Any]) -> list[Any]:
    """Every n-th, counted from the last."""
    return points[:: -(len(points) // _MOST_POINTS + 1)][::-1]


def _label(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
