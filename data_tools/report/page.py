"""The report's page, with its tables and charts.

It has no script and loads nothing, and its styles reach nothing around it in a notebook. The charts are SVG whose text
stays text, so that the browser can draw any writing system and search it.
"""

import io
import itertools
import math
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from data_tools.report.history import History, histories
from open_llama.console import MANY, listed
from open_llama.errors import UserError, as_user_error
from open_llama.run.metrics import thinned
from open_llama.storage import write_whole

_OPENING = '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="open_llama">'
_CSS = """
.open-llama { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1100px; margin: auto;
  padding: 8px 16px; overflow-wrap: anywhere }
.open-llama svg { width: 100%; height: auto; display: block } .open-llama svg.spark { width: 120px; height: 18px }
.open-llama h2 { margin: 28px 0 6px } .open-llama h3 { margin: 18px 0 0; border-top: 1px solid #ddd; padding-top: 8px }
.open-llama table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 4px 0 }
.open-llama th, .open-llama td { padding: 1px 18px 1px 0; text-align: right; overflow-wrap: normal }
.open-llama th { font-weight: normal; color: #666 }
.open-llama th:first-child, .open-llama td:first-child { text-align: left; overflow-wrap: anywhere }
.open-llama nav a { margin-right: 10px; display: inline-block } .open-llama p { color: #666; margin: 4px 0 }
"""
_RUN_COLUMNS = {
    "tokens": ("tokens_seen", ",.0f"),
    "validation loss": ("eval_loss", ".4f"),
    "mean bits per byte": ("eval_macro_bpb", ".4f"),
}
_SPEED_COLUMNS = {
    "tokens a second": ("tokens_per_second", ",.0f"),
    "MFU": ("mfu_over_runtime", ".0%"),
    "waiting for data": ("data_wait_over_runtime", ".1%"),
}
_LANGUAGE_COLUMNS = {
    "asked": ("asked", ".2%"),
    "realised": ("realised", ".2%"),
    "tokens": ("tokens", ",.0f"),
    "epochs": ("epochs", ".2f"),
    "loss": ("loss", ".4f"),
    "bits per byte": ("bpb", ".4f"),
}
_CHART_STYLE: Any = {
    **{"svg.fonttype": "none", "svg.hashsalt": "open_llama", "text.parse_math": False, "text.usetex": False},
    **{"font.size": 9, "font.sans-serif": ["DejaVu Sans"], "axes.titlesize": 9, "axes.titlelocation": "left"},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#e8e8e8"},
    **{"axes.axisbelow": True, "axes.formatter.useoffset": False, "lines.linewidth": 1.3},
}
_WIDTH = 11  # inches
_MOST_POINTS = 400
_LONGEST_LABEL = 22
_CHARTED_AT_EACH_END = 4  # of many languages, by their tokens


def write_report(folders: Sequence[Path], path: Path, charted: Sequence[str] = ()) -> None:
    """Write the page on these runs to `path`. Only an earlier report or an empty file is replaced.

    `charted` names the languages that get charts of their own, in place of all or, of many, a few.
    """
    if path.exists() and not _may_replace(path):
        raise UserError(f"--output: {path} exists, and is no report; name another file")
    # A folder's name may hold bytes that are no text.
    write_whole(path, _page(histories(folders), charted).encode(errors="replace").decode())


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with as_user_error(f"--output: cannot read {path}"), path.open("rb") as file:
        return file.read(len(_OPENING)) in (b"", _OPENING.encode())


def _page(runs: Sequence[History], charted: Sequence[str]) -> str:
    languages = list(dict.fromkeys(language for run in runs for language in run.languages))
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    for language in charted:
        if language not in languages:
            raise UserError(f"--languages: no run has {language}, only {listed(languages)}")
    many = len(languages) > MANY
    if many and not charted:
        ranked = sorted(languages, key=lambda name: -np.nan_to_num(runs[0].last(f"tokens_seen_{name}")))
        charted = [*ranked[:_CHARTED_AT_EACH_END], *ranked[-_CHARTED_AT_EACH_END:]]
    charted = list(dict.fromkeys(charted)) or languages
    with _chart_style():
        mixture = (_spread_chart if many else _mixture_chart)(runs, languages) if languages else ""
        parts = [
            f"<h1>{title}</h1>",
            _table(runs, ["step", "resumes", *_RUN_COLUMNS, *_SPEED_COLUMNS], map(_run_cells, runs)),
            _overview_chart(runs),
            "<p>Dashes mark a new stage, dots a resume, and both together the start of a branch. "
            "Scores are the latest, and speeds medians.</p>",
            *(["<h2>Mixture</h2>", mixture, "<h2>Languages</h2>"] if languages else []),
            f"<nav>{' '.join(map(_link, range(len(charted)), charted))}</nav>",
            *(_section(runs, number, language) for number, language in enumerate(charted)),
            *([_all_languages(runs, languages)] if len(charted) < len(languages) else []),
        ]
    head = f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_CSS}</style>'
    return "\n".join([f'{_OPENING}{head}</head><body><div class="open-llama">', *parts, "</div></body></html>\n"])


def _link(number: int, language: str) -> str:
    return f'<a href="#language-{number}">{escape(language)}</a>'


def _run_cells(run: History) -> list[str]:
    step = f"{run.step:,}" + (f" of {run.max_steps:,}" if run.max_steps else "")
    latest = (_cell(run.last(key), style) for key, style in _RUN_COLUMNS.values())
    speeds = (_cell(run.median(key), style) for key, style in _SPEED_COLUMNS.values())
    return [step, str(len(run.resumes)), *latest, *speeds]


def _section(runs: Sequence[History], number: int, language: str) -> str:
    figures = (run.figures(language) for run in runs)
    base = {"of the base model": ("base", ".4f")} if any(run.base_scores for run in runs) else {}
    columns = _LANGUAGE_COLUMNS | base
    lines = ([_cell(each[key], style) for key, style in columns.values()] for each in figures)
    body = _language_chart(runs, language) + _table(runs, columns, lines)
    return f'<section id="language-{number}"><h3>{escape(language)}</h3>{body}</section>'


def _all_languages(runs: Sequence[History], languages: Sequence[str]) -> str:
    """Return one table of every language. A chart for each of hundreds would take minutes, and megabytes."""
    lines = ["".join(f"<th>{name}</th>" for name in ("language", *_LANGUAGE_COLUMNS, "loss over the run"))]
    for language, (number, run) in itertools.product(languages, enumerate(runs)):
        figures, mark = run.figures(language), f'<span style="color: {_colour(number)}">■</span> '
        cells = [(mark if len(runs) > 1 else "") + escape(language)]
        cells += [_cell(figures[key], style) for key, style in _LANGUAGE_COLUMNS.values()]
        cells.append(_sparkline(*run.series(f"eval_{language}_loss"), _colour(number)))
        lines.append("".join(f"<td>{cell}</td>" for cell in cells))
    table = f'<table id="all-languages">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'
    return f"<h2>All {len(languages):,} languages</h2><p><code>--languages</code> draws charts for any.</p>{table}"


def _sparkline(steps: list[int], values: list[float], colour: str) -> str:
    points = np.array(thinned([point for point in zip(steps, values, strict=True) if point[1] > 0], 24))
    if len(points) < 2:
        return ""
    scaled = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-9)
    line = " ".join(f"{120 * x:.0f},{17 - 16 * y:.1f}" for x, y in scaled)
    return f'<svg class="spark" viewBox="0 0 120 18"><polyline fill="none" stroke="{colour}" points="{line}"/></svg>'


def _table(runs: Sequence[History], header: Iterable[str], of_runs: Iterable[Sequence[str]]) -> str:
    """Return an HTML table with a line for each run. `of_runs` has the cells that follow the run's name."""
    lines = ["".join(f"<th>{name}</th>" for name in ("run", *header))]
    for number, (run, cells) in enumerate(zip(runs, of_runs, strict=True)):
        name = f'<span style="color: {_colour(number)}">■</span> {escape(run.name)}'
        lines.append("".join(f"<td>{cell}</td>" for cell in (name, *map(escape, cells))))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)


def _colour(run: int) -> str:
    """Return the colour of the n-th run. Ten strong colours come first, and then their pale versions."""
    return to_hex(matplotlib.colormaps["tab20"](run % 10 * 2 + run // 10 % 2))


@contextmanager
def _chart_style() -> Iterator[None]:
    with matplotlib.rc_context(_CHART_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _overview_chart(runs: Sequence[History]) -> str:
    titles = {"loss": "training loss", "eval_loss": "validation loss"}
    titles |= {"eval_macro_bpb": "bits per byte, mean of languages", "tokens_per_second": "tokens a second"}
    figure, panels = _panels(4, 2.3)
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        _draw_curves(panel, title, runs, [run.series(key) for run in runs], scores=key.startswith("eval"))
        panel.set_xlabel("tokens")
    panels[-1].set_ylim(0, 1.1 * panels[-1].get_ylim()[1])
    panels[-1].yaxis.set_major_formatter(EngFormatter(sep=""))
    return _svg(figure)


def _language_chart(runs: Sequence[History], language: str) -> str:
    figure, (loss, bits, share) = _panels(3, 1.6)
    _draw_curves(loss, "validation loss", runs, [run.series(f"eval_{language}_loss") for run in runs], scores=True)
    _draw_curves(bits, "bits per byte", runs, [run.series(f"eval_{language}_bpb") for run in runs], scores=True)
    realised = [run.realised(language) for run in runs]
    for number, (run, (steps, _)) in enumerate(zip(runs, realised, strict=True)):
        steps = sorted({*_thinned(steps), *run.stages})
        asked = [run.asked(language, step) for step in steps]
        share.plot(run.tokens_at(steps), asked, color=_colour(number), linewidth=5, alpha=0.25)
    _draw_curves(share, "share so far: realised, and asked (pale)", runs, realised)
    share.set_ylim(0, 1.15 * share.get_ylim()[1])
    share.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def _mixture_chart(runs: Sequence[History], languages: Sequence[str]) -> str:
    """Draw bars of each language's share, epochs and score. More languages make the chart taller, never denser."""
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
            panel.barh(places, np.nan_to_num([each[key] for each in figures]), thickness, color=_colour(number))
        panels[0].vlines([each["asked"] for each in figures], places - thickness / 2, places + thickness / 2, "black")
    for panel, title in zip(panels, titles.values(), strict=True):
        panel.set(title=title, ylim=(len(languages) - 0.5, -0.5), yticks=[])
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    panels[0].set_yticks(range(len(languages)), map(_label, languages))
    panels[0].yaxis.grid(False)
    panels[0].xaxis.set_major_formatter(PercentFormatter(1))
    return _svg(figure)


def _spread_chart(runs: Sequence[History], languages: Sequence[str]) -> str:
    """Draw a point for each of many languages: its realised share, epochs and score, against what it got or asked."""
    figure, panels = _panels(3, 2.8)
    axes = [("asked", "realised", "realised share"), ("tokens", "epochs", "epochs"), ("tokens", "bpb", "bits per byte")]
    for number, run in enumerate(runs):
        figures = [run.figures(language) for language in languages]
        for panel, (x, y, title) in zip(panels, axes, strict=True):
            panel.plot(*([each[key] for each in figures] for key in (x, y)), ".", markersize=3, color=_colour(number))
            panel.set(title=title, xlabel="share asked for" if x == "asked" else "tokens trained")
    for panel in panels:
        low, high = panel.dataLim.minposx, panel.dataLim.xmax
        panel.set_xscale("log" if high > 100 * low else "linear")
        panel.set_yscale(panel.get_xscale() if panel is panels[0] else "linear")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axis in (panels[0].xaxis, panels[0].yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    return _svg(figure)


def _panels(count: int, height: float) -> tuple[Figure, Any]:
    """Return a figure with `count` panels side by side."""
    figure = Figure((_WIDTH, height))
    bottom = 0.5 if height > 2 else 0.3
    margins = {"left": 0.05, "right": 0.98, "bottom": bottom / height, "top": 1 - 0.28 / height, "wspace": 0.27}
    return figure, figure.subplots(1, count, gridspec_kw=margins)


def _draw_curves(
    panel: Any, title: str, runs: Sequence[History], series: list[tuple[list[int], list[float]]], scores: bool = False
) -> None:
    for number, (run, (steps, values)) in enumerate(zip(runs, series, strict=True)):
        if run.parent_among(runs):  # the branch leaves its parent's curve at their last common point
            first = max(0, bisect_right(steps, run.branch_step) - 1)
            steps, values = steps[first:], values[first:]
        style = {"color": _colour(number), "marker": "." if len(steps) < 25 else "", "markersize": 4}
        panel.plot(run.tokens_at(_thinned(steps)), _thinned(values), **style)
        for kind, marks, dashes in (
            ("stage", run.stages, "--"),
            ("resume", run.resumes, ":"),
            ("branch", [run.branch_step] if run.branch_from else [], "-."),
        ):
            for place in run.tokens_at(marks):
                panel.axvline(place, color=_colour(number), linestyle=dashes, linewidth=1, gid=f"{kind}-mark")
    # An untrained model's score would flatten the rest, so it may lie above the chart.
    later = [value for steps, values in series for step, value in zip(steps, values, strict=True) if step and value > 0]
    if scores and len(set(later)) > 2 and panel.get_ylim()[1] > max(later) + 2 * (span := max(later) - min(later)):
        panel.set_ylim(panel.dataLim.ymin - span / 8, max(later) + span / 8)
    panel.set_title(title, y=1)
    panel.set_xlim(0, 1.02 * max(1, *(run.tokens_at([run.step])[0] for run in runs)))
    panel.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
    panel.yaxis.set_major_locator(MaxNLocator(4))


def _thinned(points: list[Any]) -> Sequence[Any]:
    return thinned(points, _MOST_POINTS)


def _label(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
