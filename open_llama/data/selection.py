"""How often a record stands in an epoch, by a source's `filters` and `repeat`, and how its copies are kept apart."""

import datetime
import pickle
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from open_llama.config.source_keys import OPERATORS, Reading
from open_llama.data.fields import MISSING, field_value, lacking
from open_llama.data.records import Malformed

Item = TypeVar("Item")

_MOST_ROUNDS = 16  # of an epoch. A record that stands more often has several copies in each.


class Selection:
    """A source's rules for choosing records by their fields."""

    def __init__(self, reading: Reading) -> None:
        self._conditions: list[tuple[str, type, Callable[[Any, Any], bool], Any]] = [
            (name, _kind(value[0]), OPERATORS[sign], frozenset(value))
            if isinstance(value, list)
            else (name, _kind(value), OPERATORS[sign], value)
            for name, sign, value in reading.filters or ()
        ]
        self._repeat = repeat = reading.repeat
        self._keys = sorted(repeat.times) if repeat else []
        self._times = [1, *(repeat.times[key] for key in self._keys if repeat)]
        self.names = tuple(
            dict.fromkeys([*(each[0] for each in self._conditions), *([repeat.field] if repeat else [])])
        )
        self.rounds = min(max(self._times), _MOST_ROUNDS)

    def times(self, record: object) -> int | Malformed:
        """Return how often the record stands in an epoch, which is 0 if it fails a condition."""
        fields, kept = record if isinstance(record, dict) else {"text": record}, True
        for name, kind, holds, wanted in self._conditions:  # all of them, so that a misspelt field always shows
            if isinstance(value := _typed(fields, name, kind, "filters"), Malformed):
                return value
            kept = kept and value is not None and holds(value, wanted)
        if not (kept and self._repeat):
            return int(kept)
        if isinstance(value := _typed(fields, self._repeat.field, float, "repeat"), Malformed):
            return value
        return 1 if value is None else self._times[bisect_right(self._keys, value)]

    def in_round(self, times: int, turn: int, phase: int) -> int:
        """Return a record's copies in one round of an epoch. They are spread evenly, shifted by its own `phase`."""
        return ((turn + 1) * times + phase) // self.rounds - (turn * times + phase) // self.rounds


def _kind(value: object) -> type:
    return type(value) if isinstance(value, str | bool) else float


def _typed(record: dict[str, Any], name: str, kind: type, key: str) -> Any:
    """Return a field as the kind of value that it is compared with, or None for a null. A CSV file has only text."""
    if (value := field_value(record, name)) is MISSING:
        return lacking(record, name, key)
    if isinstance(value, datetime.date):
        value = value.isoformat()
    value = value.strip() if isinstance(value, str) else value  # as after the commas of a typed table
    if value is None or (value == "" and kind is not str):
        return None
    if kind is float and not isinstance(value, bool):
        try:
            number = value if isinstance(value, int) else float(value)
            return None if number != number else number  # pandas writes a null as NaN
        except (TypeError, ValueError):
            pass
    elif isinstance(value, kind) and kind is not float:
        return value
    elif kind is bool and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    wanted = {float: "a number", str: "text", bool: "true or false"}[kind]
    return Malformed(f"{name} holds {value!r:.60}, and {key} compares it with {wanted}")


def with_copies(counted: Iterable[tuple[Item, int]], scratch: Path) -> Iterator[Item]:
    """Yield each item, and after all of them their further copies, round by round. Those wait in files in `scratch`."""
    with ExitStack() as opened:
        rounds: list[Any] = []
        for item, times in counted:
            yield item
            while len(rounds) < min(times, _MOST_ROUNDS) - 1:
                rounds.append(opened.enter_context(tempfile.TemporaryFile(dir=scratch)))
            for copy in range(times - 1):
                pickle.dump(item, rounds[copy % len(rounds)])
        for file in rounds:
            file.seek(0)
            while file.peek(1):
                yield pickle.load(file)
