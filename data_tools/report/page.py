"""The report's page. It has no script and loads nothing, and its styles reach nothing around it in a notebook."""

import itertools
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

from data_tools.report import charts, scores
from data_tools.report.history import History, histories
from data_tools.report.tables import cell, colour, colour_mark, run_table, table
from open_llama.console import MANY, listed
from open_llama.errors import UserError, as_user_error
from open_llama.evaluation.metrics_file import with_error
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
.open-llama .samples { width: 100% } .open-llama .samples td { vertical-align: baseline; overflow-wrap: anywhere }
.open-llama .samples td:first-child { width: 8em; white-space: nowrap }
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
    with charts.chart_style():
        mixture = (charts.spread_chart if many else charts.mixture_chart)(runs, languages) if languages else ""
        parts = [
            f"<h1>{title}</h1>",
            run_table(runs, ["step", "resumes", *_RUN_COLUMNS, *_SPEED_COLUMNS], map(_run_cells, runs)),
            charts.overview_chart(runs),
            "<p>Dashes mark a new stage, dots a resume, and both together the start of a branch. "
            "Scores are the latest, and speeds medians.</p>",
            *scores.comparison(runs),
            *scores.task_sections(runs),
            *scores.sample_sections(runs),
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
    latest = (cell(run.last(key), style) for key, style in _RUN_COLUMNS.values())
    speeds = (cell(run.median(key), style) for key, style in _SPEED_COLUMNS.values())
    return [step, str(len(run.resumes)), *latest, *speeds]


def _section(runs: Sequence[History], number: int, language: str) -> str:
    base = {"of the base model": ("base", ".4f")} if any(run.base_scores for run in runs) else {}
    columns = _LANGUAGE_COLUMNS | base
    lines = (_language_cells(run, language, columns) for run in runs)
    body = charts.language_chart(runs, language) + run_table(runs, columns, lines)
    return f'<section id="language-{number}"><h3>{escape(language)}</h3>{body}</section>'


def _all_languages(runs: Sequence[History], languages: Sequence[str]) -> str:
    """Return one table of every language. A chart for each of hundreds would take minutes, and megabytes."""
    lines = []
    for language, (number, run) in itertools.product(languages, enumerate(runs)):
        name = (colour_mark(number) if len(runs) > 1 else "") + escape(language)
        curve = charts.sparkline(*run.series(f"eval_{language}_loss"), colour(number))
        lines.append([name, *_language_cells(run, language, _LANGUAGE_COLUMNS), curve])
    body = table(("language", *_LANGUAGE_COLUMNS, "loss over the run"), lines, "all-languages")
    return f"<h2>All {len(languages):,} languages</h2><p><code>--languages</code> draws charts for any.</p>{body}"


def _language_cells(run: History, language: str, columns: Mapping[str, tuple[str, str]]) -> list[str]:
    figures = run.figures(language)
    return [with_error(figures, key, style) for key, style in columns.values()]
