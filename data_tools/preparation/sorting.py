"""Sorting any amount of text by uniform random keys, which shuffles it, in a few megabytes of memory."""

import itertools
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path
from typing import IO

Record = tuple[int, bytes]  # a key, and a document in UTF-8

_HEAD = struct.Struct("<QI")
_MEMORY = 4 << 20
_OVERHEAD = 130  # of a record as Python objects
_PILES = 32


def write_record(file: IO[bytes], record: Record) -> None:
    file.write(_HEAD.pack(record[0], len(record[1])))
    file.write(record[1])


def read_records(file: IO[bytes], start: int, end: int) -> Iterator[Record]:
    file.seek(start)
    while start < end:
        key, length = _HEAD.unpack(file.read(_HEAD.size))
        yield key, file.read(length)
        start += _HEAD.size + length


def part_of(key: int, keys: range, parts: int) -> int:
    return (key - keys.start) * parts // (keys.stop - keys.start)


def keys_of(part: int, keys: range, parts: int) -> range:
    low, high = (keys.start - (keys.start - keys.stop) * each // parts for each in (part, part + 1))
    return range(low, high)


def in_key_order(records: Iterator[Record], keys: range, scratch: Path) -> Iterator[Record]:
    """What does not fit is dealt to piles on disk by key, and each pile is sorted in turn."""
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += len(record[1]) + _OVERHEAD
        if size > _MEMORY and len(held) > 1 and keys.stop - keys.start > _PILES:
            break
    else:
        yield from sorted(held, key=itemgetter(0))
        return
    with ExitStack() as stack:
        piles = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(_PILES)]
        for record in itertools.chain(held, records):
            write_record(piles[part_of(record[0], keys, _PILES)], record)
        held.clear()
        for part, pile in enumerate(piles):
            yield from in_key_order(read_records(pile, 0, pile.tell()), keys_of(part, keys, _PILES), scratch)
            pile.close()
