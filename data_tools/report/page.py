"""The report's page. It has no script and loads nothing, and its styles reach nothing around it in a notebook."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

from data_tools.report import charts
from data_tools.report.comparison import Contender, comparison, comparison_text, contenders
from data_tools.report.history import History, histories
from open_llama.config.schema import SOURCE
from open_llama.console import MANY, listed
from open_llama.errors import UserError, as_user_error
from open_llama.evaluation.metrics import (
    ACCURACY,
    BPB,
    CHANCE,
    ITEMS,
    LOSS,
    MACRO,
    TASK_METRICS,
    ItemScores,
    language_scores,
    parsed_key,
    task_names,
)
from open_llama.evaluation.metrics_file import thinned
from open_llama.evaluation.score_tables import with_error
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
.open-llama .models td { white-space: nowrap }
.open-llama .samples { width: 100% } .open-llama .samples td { vertical-align: baseline; overflow-wrap: anywhere }
.open-llama .samples td:first-child { width: 8em; white-space: nowrap }
.open-llama nav a { margin-right: 10px; display: inline-block } .open-llama p { color: #666; margin: 4px 0 }
"""
_RUN_COLUMNS = {
    "tokens": ("tokens_seen", ",.0f"),
    LOSS.label: ("eval_loss", LOSS.style),
    f"mean {BPB.label}": (BPB.key(MACRO), BPB.style),
}
_SPEED_COLUMNS = {
    "tokens a second": ("tokens_per_second", ",.0f"),
    "MFU": ("mfu_over_runtime", ".0%"),
    "waiting for data": ("data_wait_over_runtime", ".1%"),
}
_CHARTED_AT_EACH_END = 4  # of many languages, by their tokens
_CHARTED_TASKS = 24
_SAMPLED_STEPS = 4
_ERRORS = 2  # standard errors beyond which a difference is called real


def write_report(folders: Sequence[Path], results: Sequence[Path], path: Path, charted: Sequence[str] = ()) -> str:
    """Write the page on these runs and files of scores to `path`, and return any table of all models as text.

    Only an earlier report or an empty file is replaced.
    `charted` names the languages that get charts of their own, in place of all or, of many, a few.
    """
    if path.exists() and not _may_replace(path):
        raise UserError(f"--output: {path} exists, and is no report; name another file")
    runs = histories(folders)
    models = contenders(runs, results) if results or len(runs) > 1 else []
    # A folder's name may hold bytes that are no text.
    write_whole(path, _page(runs, models, charted).encode(errors="replace").decode())
    return comparison_text(models) if results else ""


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with as_user_error(f"--output: cannot read {path}"), path.open("rb") as file:
        return file.read(len(_OPENING)) in (b"", _OPENING.encode())


def _page(runs: Sequence[History], models: Sequence[Contender], charted: Sequence[str]) -> str:
    languages = list(dict.fromkeys(language for run in runs for language in run.languages))
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs" if runs else "Scores")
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
            *_overview(runs),
            *_models(models),
            *_comparison(runs),
            *_task_sections(runs),
            *_sample_sections(runs),
            *(["<h2>Mixture</h2>", mixture, "<h2>Languages</h2>"] if languages else []),
            f"<nav>{' '.join(map(_link, range(len(charted)), charted))}</nav>",
            *(_section(runs, number, language) for number, language in enumerate(charted)),
            *([_all_languages(runs, languages)] if len(charted) < len(languages) else []),
        ]
    head = f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_CSS}</style>'
    return "\n".join([f'{_OPENING}{head}</head><body><div class="open-llama">', *parts, "</div></body></html>\n"])


def _models(models: Sequence[Contender]) -> Iterator[str]:
    if models:
        yield (
            "<h2>All models</h2><p>A row has only scores of the same documents or items, with the best in bold. Fewer "
            "bits per byte are better, and ± gives one standard error.</p>"
        )
        lines = (
            [
                escape(row.subject),
                escape(row.metric),
                *(f"<b>{each}</b>" if n == row.best else each for n, each in enumerate(row.cells)),
            ]
            for row in comparison(models)
        )
        header = ["", "score", *(escape(each.name) for each in models)]
        yield f'<div style="overflow-x: auto">{_table(header, lines, "models")}</div>'


def _overview(runs: Sequence[History]) -> Iterator[str]:
    if runs:
        yield _run_table(runs, ["step", "resumes", *_RUN_COLUMNS, *_SPEED_COLUMNS], map(_run_cells, runs))
        yield charts.overview_chart(runs)
        yield (
            "<p>Dashes mark a new stage, dots a resume, and both together the start of a branch. "
            "Scores are the latest, and speeds medians.</p>"
        )


def _link(number: int, language: str) -> str:
    return f'<a href="#language-{number}">{escape(language)}</a>'


def _run_cells(run: History) -> list[str]:
    step = f"{run.step:,}" + (f" of {run.max_steps:,}" if run.max_steps else "")
    latest = (_cell(run.last(key), style) for key, style in _RUN_COLUMNS.values())
    speeds = (_cell(run.median(key), style) for key, style in _SPEED_COLUMNS.values())
    return [step, str(len(run.resumes)), *latest, *speeds]


def _section(runs: Sequence[History], number: int, language: str) -> str:
    base = {"of the base model": ("base", BPB.style)} if any(run.base_scores for run in runs) else {}
    columns = _language_columns() | base
    lines = (_language_cells(run, language, columns) for run in runs)
    body = charts.language_chart(runs, language) + _run_table(runs, columns, lines)
    if sources := sorted((name, place) for place, run in enumerate(runs) for name in run.sources_of(language)):
        figures = _language_columns()
        cells = (
            [_colour_mark(place) + escape(name.removeprefix(SOURCE)), *_language_cells(runs[place], name, figures)]
            for name, place in sources
        )
        body += _table(("source", *figures), cells, "sources")
    return f'<section id="language-{number}"><h3>{escape(language)}</h3>{body}</section>'


def _all_languages(runs: Sequence[History], languages: Sequence[str]) -> str:
    """Return one table of every language. A chart for each of hundreds would take minutes, and megabytes."""
    lines = []
    subjects = (each for name in languages for each in (name, *(runs[-1].sources_of(name))))
    for language, (number, run) in itertools.product(subjects, enumerate(runs)):
        name = (_colour_mark(number) if len(runs) > 1 else "") + escape(language)
        curve = charts.sparkline(*run.series(LOSS.key(language)), charts.colour(number))
        lines.append([name, *_language_cells(run, language, _language_columns()), curve])
    body = _table(("language", *_language_columns(), "loss over the run"), lines, "all-languages")
    return f"<h2>All {len(languages):,} languages</h2><p><code>--languages</code> draws charts for any.</p>{body}"


def _language_columns() -> dict[str, tuple[str, str]]:
    """Return by its heading the key of each of a language's figures, and its format."""
    mixture = {"asked": ".2%", "realised": ".2%", "tokens": ",.0f", "epochs": ".2f"}
    scores = {metric.heading or metric.label: (metric.name, metric.style) for metric in language_scores()}
    best = {f"best {heading}": (f"best {name}", style) for heading, (name, style) in scores.items()}
    return {key: (key, style) for key, style in mixture.items()} | scores | best | {"best step": ("best step", ",.0f")}


def _language_cells(run: History, language: str, columns: Mapping[str, tuple[str, str]]) -> list[str]:
    figures = run.figures(language)
    return [with_error(figures, key, style) for key, style in columns.values()]


def _task_sections(runs: Sequence[History]) -> Iterator[str]:
    names = task_names(*(run.latest for run in runs))
    if names:
        yield "<h2>Tasks</h2><p>± gives one standard error, and the band two. The grey line is chance.</p>"
    for number, name in enumerate(names):
        with_base = any(ITEMS.key(name) in run.base_scores for run in runs)
        metrics = [each for each in TASK_METRICS if any(each.key(name) in run.latest for run in runs)]
        chooses, main = ACCURACY in metrics, next(each for each in metrics if each.is_main)
        header = [metric.heading or metric.label for metric in metrics] + ["above chance"] * chooses
        lines = (
            [
                *(with_error(run.latest, metric.key(name), metric.style) for metric in metrics),
                *[_against_chance(run, name)] * chooses,
                *([with_error(run.base_scores, main.key(name), main.style)] if with_base else []),
            ]
            for run in runs
        )
        body = _run_table(runs, [*header, "base model"] if with_base else header, lines)
        chart = charts.task_chart(runs, name) if number < _CHARTED_TASKS else ""
        yield f'<div class="task"><h3>{escape(name)}</h3>{chart}{body}</div>'


def _against_chance(run: History, task: str) -> str:
    """Say whether the accuracy beats guessing, by the error of guessing: a few items that are all right have none."""
    accuracy, chance, items = (run.last(metric.key(task)) for metric in (ACCURACY, CHANCE, ITEMS))
    margin = _ERRORS * (chance * (1 - chance) / items) ** 0.5
    return "yes" if accuracy - chance > margin else "no" if accuracy - chance <= margin else "-"


def _comparison(runs: Sequence[History]) -> Iterator[str]:
    """Yield a table of how each later run differs from the first, on the same documents and items."""
    if len(runs) < 2:
        return
    first, lines, unpaired = runs[0], [], []
    for number, run in enumerate(runs[1:], 1):
        shared = [key for key in run.item_scores if key in first.item_scores]
        pairs = {key: pair for key in shared if (pair := run.item_scores[key].minus(first.item_scores[key]))}
        for key, difference in pairs.items():
            if found := parsed_key(key):
                metric, subject = found
                names = escape(f"{subject}, {metric.label}"), _colour_mark(number) + escape(run.name)
                figures = f"{float(difference):+{metric.style}}", _cell(difference.error, metric.style)
                lines.append([*names, *figures, _verdict(difference, metric.better == "higher")])
        if not pairs or len(pairs) < len(shared):
            unpaired.append(run.name)
    yield f"<h2>Differences from {escape(first.name)}</h2>"
    if lines:
        yield (
            "<p>Each run's last validation is paired with the first run's, document by document. A difference is "
            "called better or worse beyond two standard errors, which one in twenty is by chance. Another seed would "
            "add noise that this does not show.</p>"
        )
        yield _table(["score", "run", "difference", "standard error", "verdict"], lines, "differences")
    if unpaired:
        yield (
            f"<p>Some or all scores of {escape(', '.join(unpaired))} cannot be paired: the runs have other documents "
            "or items, or one lacks its item_scores.json.</p>"
        )


def _verdict(difference: ItemScores, higher_is_better: bool) -> str:
    if abs(float(difference)) > _ERRORS * difference.error:
        return "<b>better</b>" if (float(difference) > 0) == higher_is_better else "<b>worse</b>"
    return "within the noise"


def _sample_sections(runs: Sequence[History]) -> Iterator[str]:
    """Yield each prompt's text at a few steps, the last one first."""
    rows: dict[tuple[str, str], list[list[str]]] = {}
    for number, run in enumerate(runs):
        steps = set(thinned(sorted({each.step for each in run.samples if each.step is not None}), _SAMPLED_STEPS))
        for sample in (each for each in reversed(run.samples) if each.step in steps):
            label = f"{_colour_mark(number)}step&nbsp;{sample.step:,}"
            rows.setdefault((sample.lang, sample.prompt), []).append([label, sample.html])
    if rows:
        yield "<h2>Samples</h2><p>The model goes on from the prompt, which is in bold, with its likeliest tokens.</p>"
    for (language, _), lines in reversed(rows.items()):
        yield f"<h3>{escape(language)}</h3>{_table([], lines, 'samples')}"


def _table(header: Iterable[str], lines: Iterable[Sequence[str]], kind: str = "") -> str:
    """Return a table of cells that are HTML already. `kind` is its class."""
    rows = ["".join(f"<th>{name}</th>" for name in header)]
    rows += ["".join(f"<td>{each}</td>" for each in line) for line in lines]
    return f'<table class="{kind}">{"".join(f"<tr>{row}</tr>" for row in rows if row)}</table>'


def _run_table(runs: Sequence[History], header: Iterable[str], of_runs: Iterable[Sequence[str]]) -> str:
    """Return a table with a line for each run. `of_runs` has the texts that follow the run's name."""
    pairs = enumerate(zip(runs, of_runs, strict=True))
    lines = ([_colour_mark(number) + escape(run.name), *map(escape, cells)] for number, (run, cells) in pairs)
    return _table(("run", *header), lines)


def _cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)


def _colour_mark(run: int) -> str:
    return f'<span style="color: {charts.colour(run)}">■</span> '
