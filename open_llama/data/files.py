"""The `files` kind of source: local or remote text files, named by globs."""

import fnmatch
import glob
import os
from collections.abc import Sequence
from functools import partial

import fsspec

from open_llama.data.formats import COMPRESSIONS, FORMATS, chosen_format, format_and_compression
from open_llama.data.hub_files import HubPath, Repository, within_rate_limit
from open_llama.data.shards import Shard
from open_llama.data.source import SourceConfig
from open_llama.data.text_source import TextKind
from open_llama.errors import UserError
from open_llama.sections import Globs, Section


class FilesKind(TextKind):
    class Keys(Section):
        files: Globs | None = None

    key = validation_key = "files"
    locations = ("files",)

    def shards(self, config: SourceConfig, split: str) -> list[Shard]:
        shards = file_shards(_patterns(config, split), f"{config.key(split)}.files", config.keys.format)
        return [shard for shard in shards if config.version == 1 or not _is_cached_copy(shard.url)]

    def is_remote(self, config: SourceConfig, split: str) -> bool:
        return any("://" in pattern for pattern in _patterns(config, split))


def _patterns(config: SourceConfig, split: str) -> list[str]:
    return (config.keys if split == "train" else config.validation).files or []


def _is_cached_copy(url: str) -> bool:
    """Return whether `datasets` left this file beside a saved dataset, as the result of a `map` or a `filter`."""
    folder, name = os.path.split(url)
    return fnmatch.fnmatch(name, "cache-*.arrow") and os.path.exists(os.path.join(folder, "dataset_info.json"))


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
        file_format, compression = format_and_compression(url)
        file_format = chosen_format(file_format, named_format) if named_format else file_format
        if file_format is None:
            suffixes = [suffix for each in FORMATS.values() for suffix in each.suffixes]
            raise UserError(
                f"{key}: cannot tell the format of {url}; expected .{', .'.join(suffixes)}, "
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
