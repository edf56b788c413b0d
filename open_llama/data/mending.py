"""Going on with a shard that has been mended or fetched again, in a source that is read from its files.

It is taken if it begins with the bytes of the old one, or if it has the documents that could be read of the old one.
"""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import xxhash

from open_llama.data.records import Skipped
from open_llama.data.shards import Shard, SoundPart, confirmed_stamp, file_name, has_its_checksum
from open_llama.errors import UserError, is_transient

if TYPE_CHECKING:
    from open_llama.data.text_source import TextSource

logger = logging.getLogger(__name__)

_SUSPECT_RECORDS = 1000  # before the end of a damaged file, among which a bad one is taken for the start of the damage


def with_sound_part(source: "TextSource", shard: Shard) -> Shard:
    """Return a shard at which a run has stopped with a note of what can be read of it, unless it has changed."""
    skipped, total, bad, last, counted = Skipped(quiet=True), 0, list[int](), -1, 0
    totals = deque([(last, total)], _SUSPECT_RECORDS)  # up to each of the latest documents
    try:
        for index, value in _hashes(source, shard, skipped):
            bad += range(last + 1, index) if skipped.bad > counted else ()
            last, counted, total = index, skipped.bad, total ^ value
            totals.append((last, total))
    except UserError as error:
        if is_transient(error):
            return shard
        damage = next((index for index in bad if index > totals[0][0]), last + 1)
        last, total = max(each for each in totals if each[0] < damage)
    with suppress(UserError):
        confirmed_stamp(shard)
        return replace(shard, sound=SoundPart(last + 1, tuple(each for each in bad if each < last), total))
    return shard


def as_mended(source: "TextSource", now: Sequence[Shard]) -> tuple[Shard, ...]:
    """Return the source's saved shards. Where one has been mended, the file of its name takes its place."""
    named: dict[str, list[Shard]] = {}
    for shard in now:
        named.setdefault(file_name(shard.url), []).append(shard)

    def present(saved: Shard) -> Shard:
        alike = named.get(file_name(saved.url), [])
        for each in [each for each in alike if each.url == saved.url] or alike:
            moved = replace(saved, url=each.url)
            if each.size <= saved.size and not saved.sound:
                continue
            # It keeps the weight by which it was dealt to the lanes.
            mended = replace(moved, size=each.size, checksum=None, sound=None, cut_at=saved.cut_at or saved.size)
            same_start = saved.checksum and each.size >= saved.size and has_its_checksum(moved)
            if same_start and each.size == saved.size:
                break
            if same_start or (saved.sound and _has(source, mended, saved.sound)):
                logger.info("%s has all that could be read of it before, so the run goes on with it", each.url)
                return mended
        return saved

    return tuple(map(present, source.shards))


def _has(source: "TextSource", shard: Shard, sound: SoundPart) -> bool:
    total, bad = 0, set(sound.bad)
    with suppress(UserError):  # it may still be damaged after that part
        hashes = _hashes(source, shard, Skipped(quiet=True))
        for index, value in itertools.takewhile(lambda each: each[0] < sound.records, hashes):
            total ^= 0 if index in bad else value
    return total == sound.checksum


def _hashes(source: "TextSource", shard: Shard, skipped: Skipped) -> Iterator[tuple[int, int]]:
    """Yield the index of each record that is a document, with a hash of both."""
    whole = replace(source, skip_bad_rows=True, holdout=0, held_out=False, withheld=frozenset())
    return ((index, xxhash.xxh3_64_intdigest(text.encode(), index)) for index, text, _ in whole.read(shard, skipped))
