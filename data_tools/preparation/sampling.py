"""The sample stage gives every document a seeded random key, and keeps those with the lowest keys, in their order.

The `count` jobs find how far up the keys the budget reaches. Each `scatter` job sorts one input's documents below that
point. Each `gather` job joins one range of keys from all inputs into one file. No job holds more than a few megabytes.
"""

import itertools
import logging
import math
import struct
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np

from data_tools.preparation.outputs import Job, Result, write_documents
from data_tools.preparation.settings import AMOUNT_SETTINGS
from data_tools.preparation.workspace import Workspace
from open_llama.data.fields import bytes_of_text, packed, unpacked
from open_llama.data.records import Skipped
from open_llama.data.shuffling import hash64
from open_llama.errors import UserError

logger = logging.getLogger("open_llama.sample")

_BINS = 1024  # equal ranges of keys, in which the text is counted
_KEYS_PER_BIN = 2**64 // _BINS
Keyed = tuple[int, bytes]  # a document's key, and its text in UTF-8

_HEAD = struct.Struct("<QI")  # on disk, the key and the length come before the text
_MEMORY = 4 << 20  # bytes that are sorted at once
_OVERHEAD = 130  # bytes that Python needs for a document besides its text
_PILES = 32


class Sample:
    """The jobs that shuffle one source, cut it to its amount, and set its validation documents aside."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name, self._output = workspace, name, workspace.outputs["sample"][name]
        self._texts = workspace.training(name)
        self._groups = list(workspace.shard_groups(self._texts))

    def counting(self) -> list[Job]:
        groups = enumerate(self._groups)
        return [self._output.job(f"count-{i:05}", partial(self._count, group), AMOUNT_SETTINGS) for i, group in groups]

    def size(self) -> int:
        """Return the bytes of text outside the holdout, once they have been counted."""
        return int(self._bytes_below[-1])

    def cut(self, keep: float | None) -> Result:
        """Return how many of the lowest keys cover `keep` bytes, and into how many files they are divided."""
        size, below = self.size(), self._bytes_below
        if keep is not None and size < 0.99 * keep:
            logger.warning(
                "%s: has %s bytes of text, less than the %s to keep", self._name, f"{size:,}", f"{keep:,.0f}"
            )
        last = _BINS - 1 if keep is None else min(bisect_left(below, keep), _BINS - 1)
        return {
            "keys": (last + 1) * _KEYS_PER_BIN,
            "parts": math.ceil(below[last] / self._workspace.config.corpus.shard_size),
        }

    def scattering(self) -> list[Job]:
        return [self._output.job(f"scatter-{i:05}", partial(self._scatter, g)) for i, g in enumerate(self._groups)]

    def gathering(self) -> list[Job]:
        parts = [self._output.job(f"train-{i:05}", partial(self._gather, i)) for i in range(self._cut["parts"])]
        return [*parts, self._output.job("validation", self._validation)]

    def publish(self) -> None:
        *train, validation = (job.name for job in self.gathering())
        summary = {"source_bytes": self._cut["source_bytes"]}
        self._output.publish({"train": train, "validation": [validation]}, summary)

    @cached_property
    def _bytes_below(self) -> list[int]:
        """Return the bytes of text up to the end of each bin of keys."""
        bins, skipped = np.zeros(_BINS, dtype=np.int64), Skipped()
        for job in self.counting():
            result = self._output.result(job.name)
            bins += result["bins"]
            skipped = Skipped(
                skipped.blank + result["blank"],
                skipped.bad + result["bad"],
                0,
                skipped.filtered + result.get("filtered", 0),
            )
        if not bins.any():
            raise UserError(f"data.sources.{self._name}: the source has no documents to train on; {skipped}")
        if skipped.total:
            logger.warning("%s: %s", self._name, skipped)
        return np.cumsum(bins).tolist()

    @cached_property
    def _cut(self) -> Result:
        return self._output.result("keep")

    def _keyed_documents(self, shards: range, skipped: Skipped) -> Iterator[Keyed]:
        texts, seed = self._texts, self._workspace.config.seed
        for shard in shards:
            for index, text, times in texts.read(texts.shards[shard], skipped):
                for copy in range(times):
                    yield hash64(seed, self._name, "sample", shard, index, *filter(None, [copy])), packed(text)

    def _count(self, shards: range, _: Path) -> Result:
        bins, skipped = [0] * _BINS, Skipped()
        for place, text in self._keyed_documents(shards, skipped):
            bins[place // _KEYS_PER_BIN] += bytes_of_text(text)
        return {"bins": bins, "blank": skipped.blank, "bad": skipped.bad, "filtered": skipped.filtered}

    def _scatter(self, shards: range, folder: Path) -> Result:
        """Write the chosen documents of these shards to the file `records`, in the order of their keys.

        The file `table` says where each part begins, both in `records` and in bytes of text.
        """
        keys, parts = range(self._cut["keys"]), self._cut["parts"]
        table = np.zeros((parts + 1, 2), dtype="<i8")
        chosen = (
            document for document in self._keyed_documents(shards, Skipped(quiet=True)) if document[0] < keys.stop
        )
        with (folder / "records").open("wb") as file:
            ordered = in_key_order(chosen, keys, folder)
            for part, documents in itertools.groupby(ordered, lambda document: _part_of(document[0], keys, parts)):
                start, text_bytes = file.tell(), 0
                for document in documents:
                    _write_keyed(file, document)
                    text_bytes += bytes_of_text(document[1])
                table[part + 1] = file.tell() - start, text_bytes
        (folder / "table").write_bytes(table.cumsum(axis=0).astype("<i8").tobytes())
        return {}

    def _gather(self, part: int, folder: Path) -> Result:
        """Write one file of the sample: this part of every scattered input, until the amount to keep is reached."""
        inputs = {}
        for job in self.scattering():
            self._output.result(job.name)  # checks its settings
            inputs[job.folder] = np.fromfile(job.folder / "table", dtype="<i8", count=4, offset=16 * part).tolist()

        def scattered() -> Iterator[Keyed]:
            for place, (start, _, end, _) in inputs.items():
                with (place / "records").open("rb") as file:
                    yield from _read_keyed(file, start, end)

        def kept() -> Iterator[str]:
            keep, before = self._cut["keep"], sum(text_bytes for _, text_bytes, _, _ in inputs.values())
            keys = _keys_of(part, range(self._cut["keys"]), self._cut["parts"])
            for _, text in in_key_order(scattered(), keys, folder):
                size = bytes_of_text(text)
                if keep is not None and before + size > keep and before:  # the first document is always kept
                    return
                before += size
                yield unpacked(text)

        return write_documents(folder, part, kept())

    def _validation(self, folder: Path) -> Result:
        return write_documents(folder, 0, self._workspace.validation_documents(self._name))


def _write_keyed(file: IO[bytes], document: Keyed) -> None:
    file.write(_HEAD.pack(document[0], len(document[1])))
    file.write(document[1])


def _read_keyed(file: IO[bytes], start: int, end: int) -> Iterator[Keyed]:
    file.seek(start)
    while start < end:
        place, length = _HEAD.unpack(file.read(_HEAD.size))
        yield place, file.read(length)
        start += _HEAD.size + length


def _part_of(place: int, keys: range, parts: int) -> int:
    """Return which of `parts` equal ranges of `keys` holds the key `place`."""
    return (place - keys.start) * parts // (keys.stop - keys.start)


def _keys_of(part: int, keys: range, parts: int) -> range:
    """Return the keys for which `_part_of` gives `part`."""
    low, high = (keys.start - (keys.start - keys.stop) * each // parts for each in (part, part + 1))
    return range(low, high)


def in_key_order(documents: Iterator[Keyed], keys: range, scratch: Path) -> Iterator[Keyed]:
    """Yield any amount of documents sorted by their uniform random keys, in a few megabytes of memory.

    What does not fit is dealt by key to piles in the folder `scratch`, and each pile is sorted in turn.
    """
    held: list[Keyed] = []
    size = 0
    for document in documents:
        held.append(document)
        size += len(document[1]) + _OVERHEAD
        if size > _MEMORY and len(held) > 1 and keys.stop - keys.start > _PILES:
            break
    else:
        yield from sorted(held, key=itemgetter(0))
        return
    with ExitStack() as stack:
        piles = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(_PILES)]
        for document in itertools.chain(held, documents):
            _write_keyed(piles[_part_of(document[0], keys, _PILES)], document)
        held.clear()
        for part, pile in enumerate(piles):
            yield from in_key_order(_read_keyed(pile, 0, pile.tell()), _keys_of(part, keys, _PILES), scratch)
            pile.close()
