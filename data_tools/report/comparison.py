"""Our runs and the models that `evaluate.py` has scored, side by side wherever they were scored on the same texts."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from data_tools.report.history import History
from open_llama.checkpoints.history import public_name
from open_llama.config.schema import SOURCE
from open_llama.console import table
from open_llama.evaluation.metrics import BPB, MACRO, TASK_METRICS, Metric, same_texts, source_series, task_names
from open_llama.evaluation.metrics_file import FORMAT_VERSION, Line, by_language
from open_llama.evaluation.results import TEXTS, ScoredModel
from open_llama.evaluation.score_tables import with_error
from open_llama.storage import read_versioned


class Contender(NamedTuple):
    name: str
    scores: Line
    texts: dict[str, str]  # what stands behind each score, as `Scores` has it
    seq_length: int | None


class Row(NamedTuple):
    subject: str
    metric: str
    cells: list[str]  # for each model, and "-" unless it has this score on these texts
    best: int | None  # which model is, if there are several


def contenders(runs: Sequence[History], results: Sequence[Path]) -> list[Contender]:
    """Return the last validation of each run, and the scores in each of these files that repeat no others."""
    found = [
        Contender(run.name, run.latest, run.texts, run.plan.seq_length if run.plan else None)
        for run in runs
        if run.scored_step is not None
    ]
    ours = {str(run.folder.resolve()): run.latest for run in runs}
    scored: dict[str, tuple[Contender, Path]] = {}
    for path in results:
        each = read_versioned(path, FORMAT_VERSION)
        model, overrides = str(each.get("model") or path.parent), each.get("config_overrides")
        name = public_name(model) + (f" with {json.dumps(overrides)}" if overrides else "")
        one = Contender(name, each, each.get(TEXTS, {}), each.get("seq_length"))
        if not (model in ours and _repeats(one, ours[model])):
            identity = json.dumps([model, *map(each.get, ScoredModel._fields[1:]), each.get(TEXTS)])
            scored.setdefault(identity, (one, path))
    taken = Counter((each.name, each.seq_length) for each in (*found, *(each for each, _ in scored.values())))
    for one, path in scored.values():
        place = f" (in {path.absolute().parent.name})" * (taken[one.name, one.seq_length] > 1)
        found.append(one._replace(name=one.name + place))
    return found


def _repeats(model: Contender, validation: Line) -> bool:
    """Return whether a model has main scores, and all of them are those of a run's validation."""
    keys = [key for key in model.texts if key in model.scores]
    return bool(keys) and all(
        math.isclose(model.scores[key] or 0, validation.get(key) or 0, rel_tol=1e-5) for key in keys
    )


def comparison(models: Sequence[Contender]) -> list[Row]:
    """Return a row for each language, source and task, and more than one where the models had other texts."""
    languages = list(dict.fromkeys(name for each in models for name in by_language(each.scores, BPB.key("{}"))))
    sources = source_series({key: None for each in models for key in each.scores})
    tasks = task_names(*(each.scores for each in models))
    subjects: list[tuple[str, Metric]] = [(name, BPB) for name in (*languages, MACRO, *sources)]
    subjects += [(name, metric) for name in tasks for metric in TASK_METRICS if metric.is_main]
    rows = [row for name, metric in subjects for row in _rows(models, name, metric, languages)]
    return [*rows, Row("context", "tokens", [f"{each.seq_length or 0:,}".lstrip("0") or "-" for each in models], None)]


def _rows(models: Sequence[Contender], subject: str, metric: Metric, languages: Sequence[str]) -> Iterator[Row]:
    key = metric.key(subject)
    parts = list(map(metric.key, languages)) if (subject, metric) == (MACRO, BPB) else [key]

    def alike(one: Contender, other: Contender) -> bool:
        had = (part for part in parts if part in one.scores or part in other.scores)
        return all(same_texts(one.texts.get(part), other.texts.get(part)) for part in had)

    groups: list[list[int]] = []
    for number, model in enumerate(models):
        if isinstance(score := model.scores.get(key), int | float) and math.isfinite(score):
            if group := next((own for own in groups if all(alike(models[each], model) for each in own)), None):
                group.append(number)
            else:
                groups.append([number])
    label = (
        "mean of the languages" if parts != [key] else subject.replace(SOURCE, "source ", subject.startswith(SOURCE))
    )
    for place, group in enumerate(groups):
        cells = [with_error(each.scores, key, metric.style) if n in group else "-" for n, each in enumerate(models)]
        ranked = sorted(group, key=lambda number: models[number].scores[key], reverse=metric.better == "higher")
        leads = len(group) > 1 and models[ranked[0]].scores[key] != models[ranked[1]].scores[key]
        yield Row(label + ", on other texts" * bool(place), metric.label, cells, ranked[0] if leads else None)


def comparison_text(models: Sequence[Contender]) -> str:
    lines = [(row.subject, row.metric, *row.cells) for row in comparison(models)]
    return table(("", "score", *(each.name for each in models)), lines, labels=2)
