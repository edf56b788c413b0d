"""Knowing a local file by its content, so that it may move but not change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import xxhash

from open_llama.corpus.shards import Shard
from open_llama.corpus.token_folder import INDEX, TokenShard
from open_llama.errors import blame

AnyShard = TypeVar("AnyShard", Shard, TokenShard)

# Plans hold digests, so these can never change. Reading terabytes at every launch would take hours.
_WHOLE_BYTES = 64_000_000  # of a source
_BLOCK = 1 << 16
_BLOCKS = 4


def with_digests(shards: Sequence[AnyShard]) -> tuple[AnyShard, ...]:
    method = "whole" if sum(shard.size for shard in shards) <= _WHOLE_BYTES else "blocks"
    return tuple(
        shard if shard.digest or "://" in shard.url else replace(shard, digest=_digest(shard, method))
        for shard in shards
    )


def has_content_of(shard: AnyShard, saved: AnyShard) -> bool:
    if shard.size != saved.size or saved.digest is None:
        return shard.size == saved.size
    return _digest(shard, saved.digest.partition(":")[0]) == saved.digest


def _digest(shard: Shard | TokenShard, method: str) -> str:
    digest = xxhash.xxh3_64()
    for path in (shard.url, *([shard.url + INDEX] if isinstance(shard, TokenShard) else [])):
        with blame(f"cannot read {path}"), open(path, "rb") as file:
            size = file.seek(0, 2)
            for block in range(1 if method == "whole" else _BLOCKS):
                file.seek(max(0, size - _BLOCK) * block // (_BLOCKS - 1))
                digest.update(file.read(size if method == "whole" else _BLOCK))
    return f"{method}:{digest.hexdigest()}"
