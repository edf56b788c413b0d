"""`metrics.jsonl`, which has a line for each log and each validation.

With a thousand languages a line has thousands of keys, and the file may have gigabytes. So a line is parsed only once
its values are asked for.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from open_llama.config.schema import SOURCE
from open_llama.errors import UserError, as_user_error
from open_llama.evaluation.metrics import LOSS, MACRO, SCORES, language_scores
from open_llama.storage import finite, write_whole

Item = TypeVar("Item")
Line = dict[str, Any]  # as JSON gives it, since any program may have written the file

METRICS_FILE = "metrics.jsonl"
FORMAT_VERSION = 1  # of a line of the metrics, and of the files that hold one set of scores
BEST_STEP = "best_step_{}"  # a key of `best_scores`
_OPENING = re.compile(r'\{"step": (\d+), ')
_CLOSING = f'"format_version": {FORMAT_VERSION}}}'


class MetricsLine(NamedTuple):
    step: int
    text: str
    place: str  # for a message

    def has(self, key: str) -> bool:
        """Return whether the line has this key or, for `SCORES`, is that of a validation."""
        return (f'"{key}' if key == SCORES else f"{json.dumps(key)}:") in self.text

    def values(self) -> Line:
        """Return the line's keys and values, with NaN for null."""
        return {key: math.nan if value is None else value for key, value in _parsed(self.text, self.place).items()}


def metrics_lines(folder: Path) -> Iterator[MetricsLine]:
    """Yield the lines of a run's metrics. A last line that is cut short is left out."""
    path, cut_short = folder / METRICS_FILE, None
    if not path.exists():
        return
    with as_user_error(f"cannot read {path}"), path.open(encoding="utf-8-sig") as file:
        for number, text in enumerate(map(str.strip, file), 1):
            if not text:
                continue
            if cut_short:
                raise cut_short
            place = f"{path}, line {number}"
            if (opening := _OPENING.match(text)) and text.endswith(_CLOSING):
                yield MetricsLine(int(opening[1]), text, place)
                continue
            try:
                yield MetricsLine(_parsed(text, place)["step"], text, place)
            except _NotJson as error:
                cut_short = error


class _NotJson(UserError):
    pass


def _parsed(text: str, place: str) -> Line:
    expected = f"{place}: expected a JSON object with a step"
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        raise _NotJson(expected) from None
    if not (isinstance(line, dict) and isinstance(line.get("step"), int | float)):
        raise UserError(expected)
    if line.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{place}: has format version {line['format_version']}: upgrade open_llama")
    return line


def read_metrics(folder: Path, most: int | None = None) -> list[Line]:
    """Return the values of all lines, or of at `most` so many logs and as many validations, evenly spread."""
    kinds: dict[bool, list[int]] = {True: [], False: []}
    for index, line in enumerate(metrics_lines(folder) if most else ()):
        kinds[line.has(SCORES)].append(index)
    kept = {index for indices in kinds.values() for index in (*indices[:1], *thinned(indices, most or 1))}
    return [line.values() for index, line in enumerate(metrics_lines(folder)) if not most or index in kept]


def first_and_last(folder: Path, key: str, step: float = math.inf) -> list[Line]:
    """Return the values of the first and the last line up to `step` that have `key`. They may be one line, or none."""
    ends: list[MetricsLine] = []
    for line in metrics_lines(folder):
        if line.step <= step and line.has(key):
            ends[1:] = [line]
    return [line.values() for line in ends]


def last_with(folder: Path, key: str, step: float = math.inf) -> Line:
    return (first_and_last(folder, key, step) or [{}])[-1]


def best_scores(folder: Path, step: float = math.inf) -> Line:
    """Return each language's scores from its validation with the lowest loss up to `step`, and that one's step."""
    best: Line = {}
    for line in (each for each in metrics_lines(folder) if each.step <= step and each.has(SCORES)):
        note_best(best, line.values())
    return best


def note_best(best: Line, validation: Line) -> None:
    for language, loss in by_language(validation, LOSS.key("{}"), sources=True).items():
        if isinstance(loss, int | float) and loss < best.get(LOSS.key(language), math.inf):
            best |= {key: validation[key] for each in language_scores() if (key := each.key(language)) in validation}
            best[BEST_STEP.format(language)] = validation["step"]


def thinned(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Return every n-th item, counted from the last, so that at `most` so many remain."""
    return items[:: -max(1, -(-len(items) // most))][::-1]


def write_lines(folder: Path, lines: Iterable[MetricsLine]) -> None:
    """Replace the metrics in `folder` by these lines, which may come from that file itself."""
    write_whole(folder / METRICS_FILE, (line.text + "\n" for line in lines))


def append_line(folder: Path, step: int, values: Mapping[str, float]) -> None:
    """Add a log to the metrics in `folder`. A figure that is not finite becomes null."""
    path = folder / METRICS_FILE
    with as_user_error(f"cannot write {path}"), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite({"step": step, **values, "format_version": FORMAT_VERSION})) + "\n")


def by_language(line: Line, pattern: str, sources: bool = False) -> Line:
    """Return by language the values of the keys of a pattern such as `eval_{}_loss`, without the macro average.

    With `sources`, those of single sources come too.
    """
    prefix, suffix = pattern.split("{}")
    keys = (key for key in line if key.startswith(prefix) and key[len(prefix) :].endswith(suffix))
    found = {key[len(prefix) :].removesuffix(suffix): line[key] for key in keys}
    return {name: each for name, each in found.items() if name != MACRO and (sources or not name.startswith(SOURCE))}
