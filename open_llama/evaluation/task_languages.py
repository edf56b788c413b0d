"""Checking the languages that tasks and samples name. They may be ones that the run does not train, but no typos."""

import logging
import re
from difflib import SequenceMatcher

from langcodes import Language, tag_is_valid

from open_llama.base_model import language_list
from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.errors import UserError

logger = logging.getLogger(__name__)


def asked_languages(config: Config) -> dict[str, str]:
    """Return the language of each task and of each list of prompts, by the key that names it."""
    tasks = {f"tasks.{name}.lang": task.lang for name, task in (config.tasks or {}).items()}
    return tasks | {f"samples.{language}": language for language in config.samples or ()}


def check_asked_languages(config: Config, before: Config | None = None) -> None:
    """Refuse a name that is neither a language of the run or its model, nor clearly the code of another.

    `before` is the config of a run's last launch, whose names stay valid.
    """
    data = config.data
    accepted = {*(data.languages or data.source_languages), *(asked_languages(before).values() if before else ())}
    for key, name in asked_languages(config).items():
        if name in accepted or name in (known := language_list(config)):
            continue
        if name in data.sources:
            raise UserError(f"{key}: {name} is a source, and no language; did you mean {data.language_of(name)}?")
        if not all(_is_another_language(name, each) for each in known):
            nearest = max(known, key=lambda each: _likeness(name, each))
            raise UserError(
                f"{key}: the run has no language {name}; did you mean {nearest}? It has {listed(known)}. If {name} is "
                "another language, list it after those in data.languages"
            )
        logger.info("%s: %s is none of the run's languages, which are %s", key, name, listed(known))


def _is_another_language(name: str, known: str) -> bool:
    """Return whether `name` is a real tag, such as en or eng_Latn, and is no other spelling of `known`."""
    tag, other = _tag(name), _tag(known)
    if tag is None:
        return False
    if other and other.language == tag.language:
        return any(a and b and a != b for a, b in ((tag.script, other.script), (tag.territory, other.territory)))
    code, known_code = (re.split("[_-]", each.lower())[0] for each in (name, known))
    # A typo often lands on one of the thousands of languages that have no two-letter code, as frr does.
    return len(tag.language or "") == 2 or SequenceMatcher(None, code, known_code).ratio() < 0.6


def _likeness(name: str, known: str) -> tuple[bool, bool, bool, float]:
    """Rank by the same language, swapped letters, the same first letter, and then any common letters."""
    name, known, tag, other = name.lower(), known.lower(), _tag(name), _tag(known)
    same = bool(tag and other and tag.language == other.language)
    return same, sorted(name) == sorted(known), name[0] == known[0], SequenceMatcher(None, name, known).ratio()


def _tag(name: str) -> Language | None:
    """Return the tag that a name spells, if any. Its `language` is the same for sw, swa and swh_Latn."""
    valid = re.fullmatch(r"[A-Za-z]{2,3}([_-][A-Za-z0-9]+)*", name) and tag_is_valid(name)
    return Language.get(name).prefer_macrolanguage() if valid else None
