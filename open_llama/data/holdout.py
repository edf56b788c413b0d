"""Which of a source's held-out documents are scored: each text once, and from all over the source."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from open_llama.data.cache import cached_bytes
from open_llama.data.measuring import other_shards, spread_places
from open_llama.data.order import ShardedText
from open_llama.data.records import Skipped
from open_llama.tokenizer.chat import Conversation

_PLACES = 16
_REMOTE_PLACES = 4  # each costs a download


def content_hash(text: str) -> int:
    """Return 64 bits that depend on the text alone, so that a holdout is the same under any seed and file layout."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def lowest_hashes(documents: Iterable[str], count: int | None) -> list[str]:
    """Return the distinct documents that have the lowest hashes. They are an even sample, whatever the order."""
    kept: dict[int, str] = {}
    for text in documents:
        kept.setdefault(content_hash(text), text)
        if count and len(kept) > 2 * count:
            kept = dict(sorted(kept.items())[:count])
    return [text for _, text in sorted(kept.items())[:count]]


def from_several_places(source: ShardedText, count: int | None, remote: bool) -> list[str]:
    """Return distinct documents of a source that is too large to read, taken in turn from several places in it."""
    places, skipped = spread_places(source, _REMOTE_PLACES if remote else _PLACES), Skipped(quiet=True)
    turns = itertools.zip_longest(*(place.documents(source, skipped) for place in places))
    rest = (place.documents(source, skipped) for place in other_shards(source, places))
    documents = filter(None, itertools.chain.from_iterable(itertools.chain(turns, rest)))
    return list(itertools.islice(distinct(documents), count))


def distinct(documents: Iterable[str]) -> Iterator[str]:
    seen = set()
    for text in documents:
        if text not in seen:
            seen.add(text)
            yield text


def remembered(key: Any, choose: Callable[[], list[str]]) -> list[str]:
    """Return the chosen documents from the cache, so that a resume need not search the source for them again."""

    def stored() -> bytes:
        return json.dumps([vars(text) if isinstance(text, Conversation) else text for text in choose()]).encode()

    def restored(item: Any) -> str:
        if isinstance(item, str):
            return item
        conversation = Conversation.of(item["messages"])
        vars(conversation).update(item)
        return conversation

    return list(map(restored, json.loads(cached_bytes("holdouts", key, stored))))
