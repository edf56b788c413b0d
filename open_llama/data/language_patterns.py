"""`{lang}` in an entry of `data.sources`, which stands for one source for each language that it matches."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import fsspec

from open_llama.console import listed
from open_llama.data.hub_files import HubPath, Repository, within_rate_limit
from open_llama.data.listing import BUILDERS, card_configurations
from open_llama.errors import UserError, as_user_error, from_folder_or_hub, near_matches, retried

_LANG = "{lang}"
_KEYS = ("files", "tokens", "name", "data_dir")
_WILDCARD = re.compile(r"(\{lang\}|\*\*/|\*+|\?|\[!?\]?[^\]/]*\])")


def expand_languages(tree: dict[str, Any]) -> dict[str, str]:
    """Replace each such entry of an unchecked config by its sources, and fill `{lang}` into every validation.

    Return the entry's name for each source that it has found by itself, which is without `languages`.
    """
    data = tree.get("data")
    if not (isinstance(data, dict) and isinstance(data.get("sources"), dict)):
        return {}
    shared = data.pop("validation") if _has_lang(data.get("validation")) else None
    sources, matched = {}, {}
    amendments = {name: keys for name, keys in data["sources"].items() if _only_amends(name, keys)}
    for entry, keys in data["sources"].items():
        for name, source in () if _only_amends(entry, keys) else _sources_of(entry, keys):
            source = source | amendments.pop(name) if name in amendments else source
            if name in sources:
                raise UserError(f"data.sources.{name}: is given twice, once by an entry with {_LANG}")
            if isinstance(source, dict) and _has_lang(validation := source.get("validation") or shared):
                source["validation"] = _filled(validation, str(source.get("lang") or name))
            sources[name] = source
            if name != entry and keys.get("languages") is None:
                matched[name] = str(entry)
    for name in amendments:
        only = listed(list(map(str, sources))) or "none"
        raise UserError(f"data.sources.{name}: has no path, files or tokens, and is no language of an entry: {only}")
    data["sources"] = sources
    return matched


def _only_amends(name: object, keys: object) -> bool:
    """Return whether an entry, such as `web.fr`, only gives keys of its own to one language of another entry."""
    return "." in str(name) and isinstance(keys, dict) and keys.keys().isdisjoint(("files", "path", "tokens"))


def _sources_of(entry: Any, keys: Any) -> Iterator[tuple[Any, Any]]:
    path = f"data.sources.{entry}"
    if not isinstance(keys, dict):
        yield entry, keys
        return
    for key in keys.keys() & {"path", "split", "data_files", "lang", "text_field"}:
        if _has_lang(keys[key]):
            raise UserError(f"{path}.{key}: {_LANG} works in {', '.join(_KEYS)} and validation")
    wanted, own = keys.get("languages"), {key: value for key, value in keys.items() if key != "languages"}
    key = next((key for key in _KEYS if _has_lang(keys.get(key))), None)
    if key is None:
        if wanted is not None:
            raise UserError(f"{path}.languages: needs {_LANG} in one of {', '.join(_KEYS)}")
        yield entry, own
        return
    if keys.get("lang"):
        raise UserError(f"{path}.lang: does not go with {_LANG}, which gives each source its language")
    if wanted is not None and not (wanted and isinstance(wanted, list)):
        raise UserError(f"{path}.languages: expected a list, as in [en, sw]")
    wanted = wanted and list(map(str, wanted))
    found: dict[str, list[str]] = {}
    for pattern in keys[key] if isinstance(keys[key], list) else [keys[key]]:
        if not (isinstance(pattern, str) and _LANG in pattern):
            raise UserError(f"{path}.{key}: every pattern needs {_LANG}, or all languages would train on {pattern}")
        # What a dataset lacks is refused when it is opened, so a list of languages saves asking the Hub here.
        named = wanted if wanted and key in ("name", "data_dir") else _languages(pattern, key, keys, f"{path}.{key}")
        for language in named:
            found.setdefault(language, []).append(pattern)
    for language in set(wanted or ()) - found.keys():
        hint = next((f"; did you mean {near}?" for near in near_matches(language, found)), "")
        raise UserError(f"{path}.languages: {key} matches no {language}{hint}")
    for language in sorted(set(wanted or found)):
        located = {each: own[each] for each in _KEYS if each in own}
        located |= {"files": found[language]} if key == "files" else {}
        yield f"{entry}.{language}", own | _filled(located, language) | {"lang": language}


def _languages(pattern: str, key: str, keys: dict[str, Any], path: str) -> set[str]:
    """Return what `{lang}` stands for in the files, folders or dataset configurations that a pattern matches."""
    dataset, revision = os.path.expanduser(str(keys.get("path"))), keys.get("revision")
    if key in ("name", "data_dir") and not keys.get("path"):
        raise UserError(f"{path}: needs a source with path")
    if key == "name":
        if configurations := card_configurations(dataset, revision):
            return _matches(pattern, configurations, path)
        return _matches(pattern, retried(partial(_configurations, dataset, revision, path), only_if_asked=True), path)
    if key == "data_dir" and dataset not in BUILDERS:
        on_hub = f"hf://datasets/{dataset}" + (f"@{revision}" if revision else "")
        pattern = f"{glob.escape(dataset) if os.path.isdir(dataset) else on_hub}/{pattern}"
    kind = "file" if key == "files" else "directory"
    wide = partial(re.sub, r"(?:(?<!\*)\*)?\{lang\}(?:\*(?!\*))?", "*")  # without making a `**`
    if kind == "file" and (where := HubPath.of(pattern)):
        find = partial(_paths_on_hub, where._replace(path=wide(where.path)))
        return _matches(where.path, within_rate_limit(f"{path}: cannot list {pattern}", find), path)
    with as_user_error(f"{path}: cannot list {pattern}"):
        if "://" in pattern:
            filesystem, pattern = fsspec.url_to_fs(pattern)
            listing = filesystem.glob(pattern.replace(_LANG, "*"), detail=True)
            names = [name for name, info in listing.items() if info["type"] == kind]
        else:
            pattern = os.path.normpath(os.path.expanduser(pattern))
            found = glob.glob(wide(pattern), recursive=True)
            names = [name for name in found if os.path.isdir(name) == (kind != "file")]
    return _matches(pattern.rstrip("/"), names, path)


def _configurations(dataset: str, revision: str | None, path: str) -> list[str]:
    import datasets

    with from_folder_or_hub(path, dataset, "cannot list the configurations of"):
        return datasets.get_dataset_config_names(dataset, revision=revision)


def _paths_on_hub(where: HubPath) -> list[str]:
    return [found.path for url in Repository.at(*where[:3]).matches(where.path) if (found := HubPath.of(url))]


def _matches(pattern: str, names: Iterable[str], path: str) -> set[str]:
    """Return the languages in these names. A name that could be read as two languages is refused."""
    shortest, longest, found = _expression(pattern, "+?", "*"), _expression(pattern, "+", "*?"), set()
    for name in names:
        if (one := shortest.fullmatch(name)) and (other := longest.fullmatch(name)):
            if one["lang"] != other["lang"]:
                raise UserError(
                    f"{path}: in {name}, {_LANG} could be {one['lang']} or {other['lang']}; "
                    f"make the wildcard beside it exact, as in {_LANG}-[0-9][0-9].jsonl"
                )
            found.add(one["lang"])
    if not found:
        raise UserError(f"{path}: nothing matches {pattern}")
    return found


def _expression(pattern: str, of_language: str, of_star: str) -> re.Pattern[str]:
    """Translate a glob, with these quantifiers. A language has no dot and no slash, and is the same in every place."""
    known = {"**/": f"(?:[^/]+/){of_star}", "**": f".{of_star}", "?": "[^/]", _LANG: f"(?P<lang>[^/.]{of_language})"}
    expression = ""
    for number, part in enumerate(_WILDCARD.split(pattern)):
        if number % 2 == 0:
            expression += re.escape(part)
        elif part.startswith("["):
            expression += fnmatch.translate(part)[:-2]  # without its anchor
        else:
            expression += known.get(part, f"[^/]{of_star}")
            known |= {_LANG: "(?P=lang)"} if part == _LANG else {}
    return re.compile(expression)


def _has_lang(value: Any) -> bool:
    return _LANG in str(value)


def _filled(value: Any, language: str) -> Any:
    """Return a copy of a part of the config with the language in place of `{lang}`. In `files` it is no pattern."""
    if isinstance(value, dict):
        return {
            key: _filled(item, glob.escape(language) if key == "files" else language) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_filled(item, language) for item in value]
    return value.replace(_LANG, language) if isinstance(value, str) else value
