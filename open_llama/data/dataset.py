"""The `path` kind of source: a dataset on the Hub or in a folder, named as `datasets.load_dataset` names it."""

import csv
import dataclasses
import json
import logging
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from open_llama.data.formats import FORMATS, chosen_format, format_and_compression
from open_llama.data.hub_files import Repository, within_rate_limit
from open_llama.data.shards import Shard
from open_llama.data.source import SourceConfig
from open_llama.data.text_source import TextKind
from open_llama.errors import UserError, as_user_error, from_folder_or_hub, retried
from open_llama.sections import Globs, Name, Section
from open_llama.storage import read_text

logger = logging.getLogger(__name__)

BUILDERS = ("json", "parquet", "text", "csv", "arrow")  # as a `path`, these read `data_files` or `data_dir`
_ARCHIVES = (".zip", ".tar", ".lz4")
_PLAIN_KEYS = {"config_name", "data_files", "default", "description", "features", "version"}
# Files that `datasets` would neither pass over nor read as anything but Parquet or JSON.
_PLAIN_FILE = re.compile(r"(?!.*/(\.|__)).*\.(parquet|(jsonl|ndjson)(\.\w+)?|json\.\w+)")
_FAILURE = "cannot open the dataset"


class DatasetKind(TextKind):
    class Keys(Section):
        path: Name | None = None
        name: Name | None = None
        split: Name | None = None
        revision: Name | None = None
        data_dir: Name | None = None
        data_files: dict[str, Globs] | Globs | None = None

    key, validation_key = "path", "split"
    locations = ("path", "data_files", "data_dir")

    def shards(self, config: SourceConfig, split: str) -> list[Shard]:
        keys, key = config.keys, f"{config.key(split)}.{'path' if split == 'train' else 'split'}"
        name = (keys.split or "train") if split == "train" else config.validation.split or ""
        found = None if config.version == 1 else _saved_to_disk(keys, key)
        if config.version > 1 and keys.path in BUILDERS and not (keys.data_files or keys.data_dir):
            advice = f"give data_files or data_dir, or write ./{keys.path} for a folder"
            raise UserError(f"{key}: {keys.path} names a format, and no files; {advice}")
        if not found and (listed := _listed_in_card(keys, name)):
            return listed
        builder, options, splits = found or retried(partial(_resolved, keys, key), only_if_asked=True)
        if name not in splits:
            raise UserError(f"{key}: {keys.path} has no split {name}, only {', '.join(map(str, splits))}")
        sizes = within_rate_limit(f"{key}: {_FAILURE} {keys.path}", partial(_sizes, splits[name]))
        return [_shard(url, size, builder, options, keys.format) for url, size in sizes.items() if size]

    def is_remote(self, config: SourceConfig, split: str) -> bool:
        keys = config.keys
        if keys.path in BUILDERS:
            return "://" in json.dumps([keys.data_files, keys.data_dir])
        return not os.path.exists(os.path.expanduser(keys.path))


class _Files(NamedTuple):
    """The files of a dataset, and how `datasets` would read them."""

    builder: str
    options: dict[str, Any]
    splits: Mapping[str, Sequence[str]]


def _saved_to_disk(source: DatasetKind.Keys, key: str) -> _Files | None:
    """Return the files that a folder from `save_to_disk` lists as its own, without any cached copies beside them."""
    if source.path in BUILDERS or source.data_files:
        return None
    root = Path(source.path or "", source.data_dir or "").expanduser().absolute()
    with as_user_error(f"{key}: {_FAILURE} {source.path}"):
        if (root / "dataset_dict.json").exists():
            folders = {name: root / name for name in json.loads(read_text(root / "dataset_dict.json"))["splits"]}
        elif (root / "state.json").exists() and (root / "dataset_info.json").exists():
            folders = {source.split or "train": root}
        else:
            return None
        listed = {name: json.loads(read_text(folder / "state.json"))["_data_files"] for name, folder in folders.items()}
        return _Files("arrow", {}, {n: [str(folders[n] / file["filename"]) for file in listed[n]] for n in listed})


def card_configurations(path: str, revision: str | None) -> dict[str, dict[str, Any]]:
    """Return the configurations that the card of a dataset on the Hub lists, or none if that cannot be had."""
    if path in BUILDERS or path.count("/") != 1 or os.path.exists(os.path.expanduser(path)):
        return {}
    try:
        return within_rate_limit(path, lambda: Repository.at("dataset", path, revision).configurations)
    except UserError:  # `datasets` may find it in its cache, and otherwise says what is wrong
        return {}


def _listed_in_card(source: Any, split: str) -> list[Shard] | None:
    """Return a split's shards if the card lists them plainly, as the large multilingual datasets do.

    `datasets` finds the same, but reads the card and calls the API several times for each language.
    """
    if not source.name or source.data_dir or source.data_files:
        return None
    entry = card_configurations(source.path or "", source.revision).get(source.name, {})
    listed = entry.get("data_files")
    if entry.keys() - _PLAIN_KEYS or not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        return None
    paths = next((each.get("path") for each in listed if each.get("split") == split), None) or []
    shards = []
    for pattern in [paths] if isinstance(paths, str) else paths:
        repository = Repository.at("dataset", source.path or "", source.revision)
        sizes = within_rate_limit(f"{_FAILURE} {source.path}", partial(repository.matches, pattern))
        if not (sizes and all(map(_PLAIN_FILE.fullmatch, sizes))):
            return None
        shards += [
            _shard(url, size, format_and_compression(url)[0] or "", {}, source.format)
            for url, size in sizes.items()
            if size
        ]
    return (
        shards
        if len({shard.format for shard in shards}) == 1 and all(shard.options is None for shard in shards)
        else None
    )


def _resolved(source: DatasetKind.Keys, key: str) -> _Files:
    """Return the files as `datasets` resolves them. Hub URLs are pinned to a commit."""
    import datasets

    path = source.path or ""
    if os.path.isfile(os.path.expanduser(path)) or "*" in path:
        raise UserError(f"{key}: takes a dataset's name or folder; for {path}, write files instead of path")
    keys = {"name": source.name, "data_dir": source.data_dir, "data_files": source.data_files}
    load = partial(datasets.load_dataset_builder, **keys)
    is_a_name = "://" not in path and path not in BUILDERS
    with from_folder_or_hub(key, path, _FAILURE) if is_a_name else as_user_error(f"{key}: {_FAILURE} {path}"):
        try:
            builder = load(os.path.expanduser(path), revision=source.revision)
        except (ValueError, ConnectionError):
            # Offline, `datasets` cannot find what it made of `data_files`: that is named by a hash that needs the Hub.
            if not (
                is_a_name and source.data_files and not os.path.isdir(path) and (folder := _cached_snapshot(source))
            ):
                raise
            builder = load(folder)
            logger.warning("%s: the Hub does not give %s, so only its files in %s are read", key, path, folder)
        if builder.config.data_files:
            return _Files(builder.name, _builder_options(builder), builder.config.data_files)
        # With no network, `datasets` offers the Arrow files of an earlier download.
        cached = {name: [file["filename"] for file in each.cache_files] for name, each in builder.as_dataset().items()}
        return _Files("arrow", {}, cached)


def _cached_snapshot(source: DatasetKind.Keys) -> str | None:
    """Return the folder of the dataset's files that the Hub's client has downloaded before, if there is one."""
    from huggingface_hub import snapshot_download

    try:
        return str(
            snapshot_download(source.path or "", repo_type="dataset", revision=source.revision, local_files_only=True)
        )
    except OSError:
        return None


def _shard(url: str, size: int, builder: str, options: dict[str, Any], named_format: str | None) -> Shard:
    """Return the shard for one of our readers, unless it is an archive or the dataset's card asks for more.

    The json builder of `datasets` retypes text and fails when metadata columns drift, and its csv builder lets a stray
    quote fuse rows.
    """
    by_suffix, compression = format_and_compression(url)
    tabs = builder == "csv" and "\t" in (options.get("sep"), options.get("delimiter"))
    if named_format:
        return Shard(url, size, chosen_format(by_suffix, named_format), compression)
    if builder == "csv" and (len(options) == 1 if tabs else by_suffix == "tsv" and not options):
        return Shard(url, size, "tsv", compression)
    if builder in FORMATS and not options and not url.lower().endswith(_ARCHIVES):
        return Shard(url, size, builder, compression)
    return Shard(url, size, builder, compression, options={"quoting": csv.QUOTE_NONE} | options if tabs else options)


def _builder_options(builder: Any) -> dict[str, Any]:
    """Return what the dataset's card sets for its reader, such as a CSV separator."""
    import datasets

    general = {field.name for field in dataclasses.fields(datasets.BuilderConfig)} | {"features"}
    defaults = builder.BUILDER_CONFIG_CLASS()
    return {
        field.name: getattr(builder.config, field.name)
        for field in dataclasses.fields(defaults)
        if field.name not in general and getattr(builder.config, field.name) != getattr(defaults, field.name)
    }


def _sizes(urls: Sequence[str]) -> dict[str, int]:
    """Return each file's size. A folder on the Hub is listed in one go: mC4's English alone has 11,264 shards."""
    listed: dict[str, int] = {}
    sizes = {}
    for url in urls:
        filesystem, path = fsspec.url_to_fs(url)
        if url.startswith("hf://") and path not in listed:
            listed |= {info["name"]: info["size"] for info in filesystem.ls(posixpath.dirname(path), detail=True)}
        sizes[url] = listed[path] if path in listed else filesystem.size(path)
    return sizes
