"""A small real corpus that needs no network: the messages of Django's translation catalogs.

Django's translators wrote them (BSD 3-Clause licence). They are read from the installed package.
"""

import gettext
import importlib.util
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from open_llama import compat
from open_llama.data.holdout import content_hash
from open_llama.errors import UserError
from open_llama.storage import write_whole

LANGUAGES = ("en", "es", "fr", "pt", "ca", "id", "sw", "ru", "ar", "ur", "hi", "bn", "zh", "ja")
TASK_FILE = "tasks/word_order.jsonl"
_HOLDOUT = 0.1  # as in the smoke recipe
_LOCALES = {"zh": "zh_Hans", "en": "fr"}  # English is the untranslated side of a complete catalog


def demo_files(folder: Path) -> dict[Path, str]:
    """Return the path and content of `LANG.jsonl` for each language, and of a task on Spanish word order."""
    spec = importlib.util.find_spec("django")
    if spec is None or spec.origin is None:
        raise UserError("the demo corpus needs the demo extra: pip install django")
    root = Path(spec.origin).parent
    messages = {language: _messages(root, language) for language in LANGUAGES}
    files = {
        folder / f"{language}.jsonl": _lines({"text": text} for text in texts) for language, texts in messages.items()
    }
    return files | {folder / TASK_FILE: _lines(_word_order_pairs(messages["es"]))}


def _word_order_pairs(messages: list[str]) -> Iterator[dict[str, object]]:
    """Yield a minimal pair of each held-out message: itself, and a copy with two inner words swapped."""
    held_out = (text.split(" ") for text in messages if content_hash(text) < _HOLDOUT * 2**64)
    for number, words in enumerate(each for each in held_out if 4 <= len(each) <= 20):
        middle = len(words) // 2
        swapped = [*words[: middle - 1], words[middle], words[middle - 1], *words[middle + 1 :]]
        choices = [" ".join(words), " ".join(swapped)]
        yield {"choices": choices[::-1] if number % 2 else choices, "answer": number % 2}


def _lines(rows: Iterable[Mapping[str, object]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_new(files: dict[Path, str]) -> None:
    """Write the files that are missing. If one is there with other content, write nothing."""
    for path, content in files.items():
        if path.exists() and (path.is_dir() or path.read_bytes() != content.encode()):
            raise UserError(f"{path} exists with other content; move it away, or choose another folder")
    for path, content in files.items():
        if not path.exists():
            write_whole(path, content)


def _messages(root: Path, language: str) -> list[str]:
    messages = set()
    for path in root.glob(f"**/locale/{_LOCALES.get(language, language)}/LC_MESSAGES/*.mo"):
        with path.open("rb") as file:
            catalog = compat.catalog_messages(gettext.GNUTranslations(file))
        for key, translation in catalog.items():
            # A plural's key is (message, form), and a context precedes its message.
            english = (key[0] if isinstance(key, tuple) else key).rpartition("\x04")[2]
            if english and (language == "en" or translation != english):
                messages.add(english if language == "en" else translation)
    return sorted(message for message in messages if message.strip())
