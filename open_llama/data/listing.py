"""The shards of text that a source names: by globs in `files`, or in `path` as `datasets.load_dataset` would."""

import csv
import dataclasses
import fnmatch
import glob
import json
import logging
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import fsspec

from open_llama.config.source_keys import SourceConfig, SourceKeys, Split
from open_llama.data.formats import COMPRESSIONS, FORMATS, chosen_format, format_and_compression, format_suffixes
from open_llama.data.hub_files import HubPath, Repository, within_rate_limit
from open_llama.data.shards import Shard
from open_llama.data.token_folder import MEGATRON
from open_llama.errors import UserError, as_user_error, from_folder_or_hub, retried
from open_llama.storage import read_text

if TYPE_CHECKING:
    from datasets import DatasetBuilder

logger = logging.getLogger(__name__)

BUILDERS = ("json", "parquet", "text", "csv", "arrow")  # as a `path`, these read `data_files` or `data_dir`
_TARS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_ARCHIVES = (".zip", ".lz4")
_PLAIN_KEYS = {"config_name", "data_files", "default", "description", "features", "version"}
# Files that `datasets` would neither pass over nor read as anything but Parquet or JSON.
_PLAIN_FILE = re.compile(r"(?!.*/(\.|__)).*\.(parquet|(jsonl|ndjson)(\.\w+)?|json\.\w+)")
_FAILURE = "cannot open the dataset"


def listed_shards(config: SourceConfig, split: Split) -> list[Shard]:
    """Return the files of a split, always in the same order."""
    if config.keys.format not in (None, *FORMATS, *format_suffixes()):
        raise UserError(f"{config.key('train')}.format: expected one of {', '.join(format_suffixes())}")
    if patterns := config.names(split).files:
        shards = file_shards(patterns, f"{config.key(split)}.files", config.keys.format)
        return [shard for shard in shards if not _is_cached_copy(shard.url)]
    return _dataset_shards(config, split)


def remote_splits(config: SourceConfig) -> list[Split]:
    """Return the splits that have to be downloaded. It is told from the config, as there may be no network."""

    def is_remote(split: Split) -> bool:
        keys = config.keys
        if config.kind(split) != "path":
            return any("://" in pattern for pattern in config.names(split).files or ())
        if keys.path in BUILDERS:
            return "://" in json.dumps([keys.data_files, keys.data_dir])
        return not os.path.exists(os.path.expanduser(keys.path or ""))

    splits: tuple[Split, ...] = ("train", "validation")
    return list(filter(is_remote, splits))


def _is_cached_copy(url: str) -> bool:
    """Return whether `datasets` left this file beside a saved dataset, as the result of a `map` or a `filter`."""
    folder, name = os.path.split(url)
    return fnmatch.fnmatch(name, "cache-*.arrow") and os.path.exists(os.path.join(folder, "dataset_info.json"))


def cached_copies(listed: Sequence[Shard], planned: Sequence[Shard]) -> list[Shard]:
    """Return the cached copies beside the `listed` files that a run's plan names, and that a listing leaves out."""
    names = fnmatch.filter((os.path.basename(shard.url) for shard in planned), "cache-*.arrow")
    paths = {os.path.join(os.path.dirname(shard.url), name) for shard in listed for name in names}
    found = sorted(filter(os.path.isfile, paths - {shard.url for shard in listed}))
    return [Shard(path, os.path.getsize(path), "arrow") for path in found]


def file_shards(patterns: Sequence[str], key: str, named_format: str | None = None) -> list[Shard]:
    """Return each non-empty file that matches once: in the order of the patterns, and by name within one."""
    sizes: dict[str, int] = {}
    for pattern in patterns:
        find = partial(remote_matches if "://" in pattern else _local_matches, pattern)
        matches = within_rate_limit(f"{key}: cannot list {pattern}", find)
        if not matches:
            hint = f"; it is a folder, so try {os.path.join(pattern, '*.jsonl')}" if os.path.isdir(pattern) else ""
            raise UserError(f"{key}: no file matches {pattern}{hint}")
        sizes |= dict(sorted(matches.items()))
    shards = []
    for url, size in sizes.items():
        if size == 0:
            continue
        if url.endswith(".idx") or (url.endswith(".bin") and os.path.exists(url.removesuffix("bin") + "idx")):
            raise UserError(f"{key}: {url} {MEGATRON}")
        file_format, compression = format_and_compression(url)
        if (file_format := chosen_format(file_format, named_format)) is None:
            if url.lower().endswith(_TARS):
                raise UserError(f"{key}: {url} is a tar archive; unpack it, and name the files in it")
            raise UserError(
                f"{key}: cannot tell the format of {url}; expected .{', .'.join(format_suffixes())}, "
                f"or one of those compressed as .{', .'.join(COMPRESSIONS)}. "
                "For other names, give the source a format, as in `format: jsonl`"
            )
        shards.append(Shard(url, size, file_format, compression))
    return shards


def _local_matches(pattern: str) -> dict[str, int]:
    pattern = os.path.expanduser(pattern)
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    return {os.path.abspath(path): os.path.getsize(path) for path in paths if not os.path.isdir(path)}


def remote_matches(pattern: str) -> dict[str, int]:
    """Return the URL and the size of each file. On the Hub the URLs name a commit, so that the files cannot change."""
    if where := HubPath.of(pattern):
        return Repository.at(*where[:3]).matches(where.path)
    filesystem, path = fsspec.url_to_fs(pattern)
    archive = pattern[pattern.index("::") :] if "::" in pattern else ""  # as in zip://*.jsonl::texts.zip
    found = filesystem.glob(path, detail=True)
    return {
        filesystem.unstrip_protocol(name) + archive: info["size"] or filesystem.size(name)
        for name, info in found.items()
        if info["type"] == "file"
    }


def _dataset_shards(config: SourceConfig, split: Split) -> list[Shard]:
    keys, key = config.keys, f"{config.key(split)}.{'path' if split == 'train' else 'split'}"
    name = (keys.split or "train") if split == "train" else config.validation.split or ""
    if keys.path in BUILDERS and not (keys.data_files or keys.data_dir):
        advice = f"give data_files or data_dir, or write ./{keys.path} for a folder"
        raise UserError(f"{key}: {keys.path} names a format, and no files; {advice}")
    found = _saved_to_disk(keys, key)
    if not found and (listed := _listed_in_card(keys, name)):
        return listed
    builder, options, splits = found or retried(partial(_resolved, keys, key), only_if_asked=True)
    if name not in splits:
        raise UserError(f"{key}: {keys.path} has no split {name}, only {', '.join(map(str, splits))}")
    sizes = within_rate_limit(f"{key}: {_FAILURE} {keys.path}", lambda: _sizes(_unpacked(splits[name])))
    return [_shard(url, size, builder, options, keys.format) for url, size in sizes.items() if size]


class _Files(NamedTuple):
    """The files of a dataset, and how `datasets` would read them."""

    builder: str
    options: dict[str, Any]
    splits: Mapping[str, Sequence[str]]


def _saved_to_disk(source: SourceKeys, key: str) -> _Files | None:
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


def _listed_in_card(source: SourceKeys, split: str) -> list[Shard] | None:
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


def _resolved(source: SourceKeys, key: str) -> _Files:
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


def _cached_snapshot(source: SourceKeys) -> str | None:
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
        return Shard(url, size, chosen_format(by_suffix, named_format) or builder, compression)
    if builder == "csv" and (len(options) == 1 if tabs else by_suffix == "tsv" and not options):
        return Shard(url, size, "tsv", compression)
    if builder in FORMATS and not options and not url.lower().endswith(_ARCHIVES):
        return Shard(url, size, builder, compression)
    return Shard(url, size, builder, compression, options={"quoting": csv.QUOTE_NONE} | options if tabs else options)


def _builder_options(builder: "DatasetBuilder") -> dict[str, Any]:
    """Return what the dataset's card sets for its reader, such as a CSV separator."""
    import datasets

    general = {field.name for field in dataclasses.fields(datasets.BuilderConfig)} | {"features"}
    defaults = builder.BUILDER_CONFIG_CLASS()
    return {
        field.name: getattr(builder.config, field.name)
        for field in dataclasses.fields(defaults)
        if field.name not in general and getattr(builder.config, field.name) != getattr(defaults, field.name)
    }


def _unpacked(urls: Sequence[str]) -> list[str]:
    """Put its files in place of each local tar archive. `datasets` cannot stream one, and unpacks it."""
    from datasets import DownloadManager

    def files(url: str) -> list[str]:
        if "://" in url or not url.lower().endswith(_TARS):
            return [url]
        manager = DownloadManager()
        return sorted(map(str, manager.iter_files(manager.extract(url))))

    return [file for url in urls for file in files(url)]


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
