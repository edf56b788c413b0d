"""The holdout: which documents of a source are kept out of training, and which of those are scored.

A document is held out by the hash of its text, so its copies go with it, whatever the seed, the files or the tokenizer.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from open_llama.data.cache import cached_bytes
from open_llama.data.hub_files import HubPath
from open_llama.data.records import Skipped
from open_llama.data.shards import confirmed_stamp
from open_llama.data.shuffling import permuted
from open_llama.data.sizes import other_shards, spread_places
from open_llama.data.store import Store
from open_llama.tokenizer.chat import Conversation
from open_llama.tokenizer.encoding import Encoder

if TYPE_CHECKING:
    from open_llama.data.text_source import TextSource

_PLACES = 16
_REMOTE_PLACES = 4  # each costs a download
_REMEMBERED_BYTES = 1_000_000  # a smaller source is searched again in no time
_DECODED_BYTES = 32_000_000  # of a token folder, which take some seconds to turn back into text
_MOST_UNDECODED = 10_000  # documents that a larger one holds out. The plan lists them.

Item = TypeVar("Item")


def content_hash(text: str) -> int:
    """Return 64 bits that depend on the text alone. Runs' holdouts rest on them, so they can never change."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def is_held_out(value: int, fraction: float) -> bool:
    """Return whether a holdout of this fraction takes the text that has this content hash."""
    return value < fraction * 2**64


def held_out_numbers(store: Store, fraction: float, encoder: Encoder) -> tuple[int, ...]:
    """Return the documents that a token folder holds out, in the order in which they are scored.

    A small folder is decoded, and holds out just what its text would. Of a large one they are drawn from all over.
    """
    if sum(shard.size for shard in store.folder.shards) > _DECODED_BYTES:
        count = min(max(1, round(fraction * len(store))), _MOST_UNDECODED)
        return tuple(permuted(place, len(store), seed=0) for place in range(count))
    hashes = (content_hash(encoder.decode(each.ids.tolist())) for each in store.documents(range(len(store))))
    return tuple(n for _, n in sorted((value, n) for n, value in enumerate(hashes) if is_held_out(value, fraction)))


def held_out_texts(source: "TextSource", count: int | None) -> list[str]:
    """Return the distinct texts of a holdout that are scored. The cache keeps them, so a resume need not search."""
    lasting = all("://" not in each.url or ((at := HubPath.of(each.url)) and at.pinned) for each in source.shards)
    if not lasting or sum(shard.weight for shard in source.shards) < _REMEMBERED_BYTES:
        return _drawn(source, count)

    def stored() -> bytes:
        texts = _drawn(source, count)
        return json.dumps([vars(text) if isinstance(text, Conversation) else text for text in texts]).encode()

    files = [(each.url, each.format, each.options, each.limit, confirmed_stamp(each)) for each in source.shards]
    items = json.loads(cached_bytes("holdouts", [files, repr(replace(source, shards=())), count], stored))
    return [item if isinstance(item, str) else Conversation.of(**item) for item in items]


def _drawn(source: "TextSource", count: int | None) -> list[str]:
    """A source that is read whole gives those with the lowest hashes, which are an even sample in any order.

    A stream gives the first that are found at several places in turn.
    """
    kept: dict[int, str] = {}
    if source.stream is None:
        for text in source.in_order(Skipped(quiet=True)):
            kept.setdefault(content_hash(text), text)
            if count and len(kept) > 2 * count:
                kept = dict(sorted(kept.items())[:count])
        return [text for _, text in sorted(kept.items())[:count]]
    places, skipped = spread_places(source, _REMOTE_PLACES if source.stream.remote else _PLACES), Skipped(quiet=True)
    rest = (text for place in other_shards(source, places) for text in place.documents(source, skipped))
    for text in itertools.chain(in_turn(place.documents(source, skipped) for place in places), rest):
        kept.setdefault(content_hash(text), text)
        if len(kept) == count:
            break
    return list(kept.values())


def in_turn(streams: Iterable[Iterable[Item]]) -> Iterable[Item]:
    """Return an item of each stream in turn, until all have ended."""
    return (item for turn in itertools.zip_longest(*streams) for item in turn if item is not None)
