"""Scores as text: the columns that every table of them is made of, and the tables in the terminal."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from open_llama.console import MANY, abridged, table
from open_llama.evaluation.metrics import (
    ERROR,
    LANGUAGE_METRICS,
    LOSS,
    MACRO,
    SCORES,
    language_scores,
    source_series,
    task_metrics_in,
    task_names,
)
from open_llama.evaluation.metrics_file import first_and_last, last_with

Values = Mapping[str, float]  # a line of the metrics, or a file of scores


def with_error(values: Values, key: str, style: str) -> str:
    """Return a score as text, with its standard error if it has one."""
    value, error = values.get(key), values.get(key + ERROR)
    if value is None or math.isnan(value):
        return "-"
    return format(value, style) + ("" if error is None or math.isnan(error) else f" ± {error:{style}}")


class Column(NamedTuple):
    heading: str
    values: Values
    key: Callable[[str], str]  # of the value for a language or a task
    style: str
    shows_error: bool = False

    def cell(self, subject: str) -> str:
        key = self.key(subject)
        if self.shows_error:
            return with_error(self.values, key, self.style)
        return "-" if self.values.get(key) is None else format(self.values[key], self.style)


def rows(
    subjects: Iterable[str], columns: Sequence[Column], escaped: Callable[[str], str] = str
) -> list[Sequence[str]]:
    """Return a row for each language or task: its name, and its cell in each column."""
    return [(escaped(subject), *(column.cell(subject) for column in columns)) for subject in subjects]


def token_columns(heading: str, counts: Values) -> list[Column]:
    """Return the columns of each language's trained tokens and its share of them, from a log of training."""
    return [Column(heading, counts, "tokens_seen_{}".format, ","), Column("share", counts, "share_{}".format, ".2%")]


def most_and_least_trained(
    languages: Sequence[str], columns: Sequence[Column], counts: Values, escaped: Callable[[str], str] = str
) -> list[Sequence[str]]:
    """Return the rows of the languages or, if they are many, of those with the most and the fewest tokens."""
    return abridged(rows(languages, columns, escaped), [counts.get(f"tokens_seen_{name}", 0) for name in languages])


def score_table(languages: Sequence[str], scores: Values) -> str:
    """Return the tables of one validation: that of the languages, and that of any tasks."""
    scored, columns = [name for name in (*languages, MACRO, *source_series(scores)) if LOSS.key(name) in scores], []
    for metric in (metric for metric in LANGUAGE_METRICS if "terminal" not in metric.hidden_in):
        columns.append(Column(metric.name, scores, metric.key, metric.style))
        if any(metric.key(name) + ERROR in scores for name in scored):
            columns.append(Column("stderr", scores, (metric.key("{}") + ERROR).format, metric.style))
    return "\n\n".join(filter(None, [_text("language", columns, rows(scored, columns)), _task_table({"": scores})]))


def run_table(languages: Sequence[str], run: Path, base: Values) -> str:
    """Return the closing tables: each language's tokens, and the first and last scores beside those of the `base`."""
    counts, ends = last_with(run, "tokens_seen"), {f"at {line['step']}": line for line in first_and_last(run, SCORES)}
    with_base: dict[str, Values] = {"of base": base, **ends} if base and ends else dict(ends)
    columns = token_columns("tokens seen", counts) + [
        Column(f"{metric.name} {when}", values, metric.key, metric.style)
        for metric in language_scores()
        if "terminal" not in metric.hidden_in
        for when, values in (with_base if metric.needs_bytes else ends).items()  # the base has other tokens
    ]
    body = most_and_least_trained(languages, columns, counts)
    # A mean over other languages, after one has joined the run, would not compare.
    if len({tuple(LOSS.key(name) in line for name in languages) for line in ends.values()}) == 1:
        body += rows([MACRO], columns)
    body += most_and_least_trained(source_series([{}, *ends.values()][-1]), columns, counts)
    note = f"\n`open-llama report` shows all {len(languages):,} languages" if len(languages) > MANY else ""
    return "\n\n".join(filter(None, [_text("language", columns, body) + note, _task_table(with_base)]))


def _task_table(validations: Mapping[str, Values]) -> str:
    """Return a table of the tasks, with their scores in each of these validations, or nothing if there are none."""
    last = [{}, *validations.values()][-1]
    columns = [
        Column(f"{metric.name.replace('_', ' ')} {when}".strip(), values, metric.key, metric.style, shows_error=True)
        for metric in task_metrics_in(last)
        if "terminal" not in metric.hidden_in
        for when, values in (validations if metric.better else {"": last}).items()
    ]
    return _text("task", columns, rows(task_names(last), columns))


def _text(heading: str, columns: Sequence[Column], body: Sequence[Sequence[str]]) -> str:
    return table((heading, *(column.heading for column in columns)), body) if body else ""
