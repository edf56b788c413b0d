"""The page. It has no script and loads nothing, and its styles reach nothing around it in a notebook."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from data_tools.page import charts
from data_tools.page.history import History

OPENING = '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="open_llama">'
_STYLE = """
.open-llama { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1100px; margin: auto;
  padding: 8px 16px; overflow-wrap: anywhere }
.open-llama svg { width: 100%; height: auto; display: block }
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


def page(runs: Sequence[History]) -> str:
    languages = list(dict.fromkeys(language for run in runs for language in run.languages))
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    with charts.drawing():
        parts = [
            f"<h1>{title}</h1>",
            _table(runs, ["step", "resumes", *_RUN_COLUMNS, *_SPEED_COLUMNS], map(_run_cells, runs)),
            charts.overview(runs),
            "<p>Dashes mark a new stage, and dots a resume. Scores are the latest, and speeds medians.</p>",
            *(["<h2>Mixture</h2>", charts.comparison(runs, languages), "<h2>Languages</h2>"] if languages else []),
            f"<nav>{' '.join(map(_link, range(len(languages)), languages))}</nav>",
            *(_section(runs, number, language) for number, language in enumerate(languages)),
        ]
    head = f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_STYLE}</style>'
    return "\n".join([f'{OPENING}{head}</head><body><div class="open-llama">', *parts, "</div></body></html>\n"])


def _link(number: int, language: str) -> str:
    return f'<a href="#language-{number}">{escape(language)}</a>'


def _run_cells(run: History) -> list[str]:
    step = f"{run.step:,}" + (f" of {run.max_steps:,}" if run.max_steps else "")
    latest = (_cell(run.last(key), style) for key, style in _RUN_COLUMNS.values())
    speeds = (_cell(run.median(key), style) for key, style in _SPEED_COLUMNS.values())
    return [step, str(len(run.resumes)), *latest, *speeds]


def _section(runs: Sequence[History], number: int, language: str) -> str:
    figures = (run.figures(language) for run in runs)
    columns = _LANGUAGE_COLUMNS | (
        {"of the base model": ("base", ".4f")} if any(run.base_scores for run in runs) else {}
    )
    rows = ([_cell(each[key], style) for key, style in columns.values()] for each in figures)
    body = charts.of_language(runs, language) + _table(runs, columns, rows)
    return f'<section id="language-{number}"><h3>{escape(language)}</h3>{body}</section>'


def _table(runs: Sequence[History], header: Iterable[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{name}</th>" for name in ("run", *header))]
    for number, (run, cells) in enumerate(zip(runs, rows, strict=True)):
        name = f'<span style="color: {charts.colour(number)}">■</span> {escape(run.name)}'
        lines.append("".join(f"<td>{cell}</td>" for cell in (name, *map(escape, cells))))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)
