"""The report's sections on tasks, on the differences between runs, and on samples."""

from collections.abc import Iterator, Sequence
from html import escape

from data_tools.report import charts
from data_tools.report.history import History
from data_tools.report.tables import colour_mark, run_table, table
from open_llama.evaluation.metrics_file import task_names, thinned, with_error

_TASK_COLUMNS = {
    **{"items": ("items", ","), "cut short": ("truncated", ","), "chance": ("chance", ".1%")},
    **{"accuracy": ("acc", ".1%"), "by bytes": ("acc_bytes", ".1%"), "answer's bits per byte": ("answer_bits", ".4f")},
}
_CHARTED_TASKS = 24
_SAMPLED_STEPS = 4
_ERRORS = 2  # standard errors beyond which a difference is called real


def task_sections(runs: Sequence[History]) -> Iterator[str]:
    names = task_names(*(run.latest for run in runs))
    if names:
        yield "<h2>Tasks</h2><p>± gives one standard error, and the band two. The grey line is chance.</p>"
    for number, name in enumerate(names):
        key, with_base = f"eval_task_{name}", any(name in task_names(run.base_scores) for run in runs)
        lines = (
            [
                *(with_error(run.latest, f"{key}_{kind}", style) for kind, style in _TASK_COLUMNS.values()),
                _against_chance(run, key),
                *([with_error(run.base_scores, f"{key}_acc", ".1%")] if with_base else []),
            ]
            for run in runs
        )
        body = run_table(runs, [*_TASK_COLUMNS, "above chance", *(["base model"] if with_base else [])], lines)
        chart = charts.task_chart(runs, key) if number < _CHARTED_TASKS else ""
        yield f'<div class="task"><h3>{escape(name)}</h3>{chart}{body}</div>'


def _against_chance(run: History, key: str) -> str:
    """The error is that of guessing, since a few items that are all right would have none of their own."""
    accuracy, chance, items = (run.last(f"{key}_{kind}") for kind in ("acc", "chance", "items"))
    margin = _ERRORS * (chance * (1 - chance) / items) ** 0.5
    return "yes" if accuracy - chance > margin else "no" if accuracy - chance <= margin else "-"


def comparison(runs: Sequence[History]) -> Iterator[str]:
    """Yield a table of how each later run differs from the first, on the same documents and items."""
    if len(runs) < 2:
        return
    first, lines, unpaired = runs[0], [], []
    for number, run in enumerate(runs[1:], 1):
        pairs = {
            key: each.minus(first.item_scores[key]) for key, each in run.item_scores.items() if key in first.item_scores
        }
        for key, (difference, error) in ((key, pair) for key, pair in pairs.items() if pair):
            is_task = key.endswith("_acc")
            name = key.removeprefix("eval_task_" if is_task else "eval_").rpartition("_")[0]
            style, better = (".1%", difference > 0) if is_task else (".4f", difference < 0)
            verdict = (
                "<b>" + ("better" if better else "worse") + "</b>"
                if abs(difference) > _ERRORS * error
                else "within the noise"
            )
            label = escape(f"{name}, {'accuracy' if is_task else 'bits per byte'}")
            cells = f"{difference:+{style}}", with_error({"error": error}, "error", style), verdict
            lines.append([label, colour_mark(number) + escape(run.name), *cells])
        if not (pairs and all(pairs.values())):
            unpaired.append(run.name)
    yield f"<h2>Differences from {escape(first.name)}</h2>"
    if lines:
        yield (
            "<p>Each run's last validation is paired with the first run's, document by document. A difference is "
            "called better or worse beyond two standard errors, which one in twenty is by chance. Another seed would "
            "add noise that this does not show.</p>"
        )
        yield table(["score", "run", "difference", "standard error", "verdict"], lines, "differences")
    if unpaired:
        yield (
            f"<p>Some or all scores of {escape(', '.join(unpaired))} cannot be paired: the runs have other documents "
            "or items, or one lacks its item_scores.json.</p>"
        )


def sample_sections(runs: Sequence[History]) -> Iterator[str]:
    """Yield each prompt's text at a few steps, the last one first."""
    rows: dict[tuple[str, str], list[list[str]]] = {}
    for number, run in enumerate(runs):
        steps = set(thinned(sorted({each.step for each in run.samples if each.step is not None}), _SAMPLED_STEPS))
        for sample in (each for each in reversed(run.samples) if each.step in steps):
            label = f"{colour_mark(number)}step&nbsp;{sample.step:,}"
            rows.setdefault((sample.lang, sample.prompt), []).append([label, sample.html])
    if rows:
        yield "<h2>Samples</h2><p>The model goes on from the prompt, which is in bold, with its likeliest tokens.</p>"
    for (language, _), lines in reversed(rows.items()):
        yield f"<h3>{escape(language)}</h3>{table([], lines, 'samples')}"
