"""`samples.jsonl`, which has what the model made of each prompt at each validation, and those texts as HTML."""

import json
import unicodedata
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import NamedTuple

from open_llama.errors import UserError, as_user_error
from open_llama.storage import read_text, write_whole

SAMPLES_FILE = "samples.jsonl"
_VERSION = 1


class Sample(NamedTuple):
    step: int | None  # None for one from `evaluate.py`
    lang: str
    prompt: str
    text: str  # what follows the prompt

    @property
    def html(self) -> str:
        """A paragraph that runs in the direction of most of the prompt's words, or else of the continuation's."""
        direction = "rtl" if (_rightward_words(self.prompt) or _rightward_words(self.text)) < 0 else "ltr"
        style = "white-space: pre-wrap; text-align: start; color: inherit"
        return f'<p dir="{direction}" style="{style}"><b>{escape(self.prompt)}</b>{escape(self.text)}</p>'


def _rightward_words(text: str) -> int:
    """Return how many more words run from left to right than the other way."""
    kinds = ({unicodedata.bidirectional(character) for character in word} for word in text.split())
    return sum(-1 if each & {"R", "AL"} else "L" in each for each in kinds)


def read_samples(folder: Path) -> list[Sample]:
    path, samples = folder / SAMPLES_FILE, []
    for number, text in enumerate(read_text(path).split("\n") if path.exists() else (), 1):
        if text.strip():
            with as_user_error(f"{path}, line {number}"):
                line = json.loads(text)
                if line.get("format_version", _VERSION) != _VERSION:
                    raise UserError(f"{path} has format version {line['format_version']}: upgrade open_llama")
                samples.append(Sample(*(line[key] for key in Sample._fields)))
    return samples


def write_samples(folder: Path, samples: Iterable[Sample]) -> None:
    lines = [json.dumps(each._asdict() | {"format_version": _VERSION}, ensure_ascii=False) + "\n" for each in samples]
    if lines or (folder / SAMPLES_FILE).exists():
        write_whole(folder / SAMPLES_FILE, lines)


def add_samples(folder: Path, samples: list[Sample]) -> None:
    """Add those of one validation, in place of any earlier ones of its step."""
    if samples:
        write_samples(folder, [*(each for each in read_samples(folder) if each.step != samples[0].step), *samples])


def samples_up_to(folder: Path, step: int) -> list[Sample]:
    return [each for each in read_samples(folder) if each.step is None or each.step <= step]
