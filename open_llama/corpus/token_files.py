"""Reading one token file through a memory map, as the targets that its text would have given."""

import mmap
import os
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from open_llama.corpus.encoder import Ids
from open_llama.corpus.token_folder import ENTRY, INDEX, TEXT_BYTES, TokenizedTexts, TokenShard
from open_llama.errors import UserError, blame


class TokenDocument(NamedTuple):
    ids: Ids  # of its text alone
    text_bytes: int | None  # a foreign folder does not know


class TokenFile:
    """Holds two files open."""

    def __init__(self, texts: TokenizedTexts, shard: TokenShard) -> None:
        self._texts, self._shard = texts, shard
        self.stored = _mapped(shard.url, f"<u{texts.token_size}", shard.size)
        self.ends = _mapped(shard.url + INDEX, "<i8", shard.documents[1] * ENTRY)

    def span(self, document: int) -> tuple[int, int]:
        start, end = int(self.ends[document - 1]) if document else 0, int(self.ends[document])
        if not 0 <= start <= end <= len(self.stored):
            raise self._damaged_index()
        return start, end

    def targets(self, start: int, stop: int, eos: int) -> tuple[NDArray[Any], list[int]]:
        """A stretch of the file's targets, which may be a view of it, and where documents begin in that stretch."""
        texts, added = self._texts, self._texts.added
        # From the document that holds `start` to the one that holds `stop - 1`.
        first, last = self._ending_by(start), self._ending_by(stop - 1)
        bounds = self.ends[first - 1 : last + 1].tolist() if first else [0, *self.ends[: last + 1].tolist()]
        if len(bounds) < 2 or bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(self.stored):
            raise self._damaged_index()
        if texts.eos and texts.bos is None:
            return self._checked(self.stored[start:stop]), [each - start for each in bounds if start <= each < stop]
        stored_starts, stored_ends = np.array(bounds[:-1]), np.array(bounds[1:])
        starts = stored_starts + added * np.arange(first, first + len(stored_starts))
        if (stored_ends - stored_starts + added < 0).any():
            raise self._damaged_index()
        if texts.bos is not None and (self.stored[stored_starts] != texts.bos).any():
            raise UserError(f"{self._shard.url}: some documents of this folder open with BOS, and some do not")
        places = np.arange(start, stop)
        document = starts.searchsorted(places, side="right") - 1
        places += (stored_starts - starts)[document] + (texts.bos is not None)
        targets = self._checked(self.stored.take(places, mode="clip")).astype(np.int32)
        targets[places == stored_ends[document]] = eos  # the place after a document that has none
        return targets, (starts[starts >= start] - start).tolist()

    def documents(self) -> Iterator[TokenDocument]:
        texts, shard = self._texts, self._shard
        sizes = _mapped(shard.url + TEXT_BYTES, "<i8", shard.documents[1] * ENTRY) if texts.fingerprint else None
        for document in range(*shard.documents):
            start, end = self.span(document)
            end -= end > start and int(self.stored[end - 1]) in texts.eos
            size = None if sizes is None else int(sizes[document] - (sizes[document - 1] if document else 0))
            ids = self._checked(self.stored[start + (texts.bos is not None) : end])
            yield TokenDocument(ids.astype(np.int32), size)

    def _ending_by(self, place: int) -> int:
        """How many documents end at or before this target."""
        if added := self._texts.added:
            return bisect_left(range(len(self.ends)), place + 1, key=lambda i: int(self.ends[i]) + added * (i + 1))
        return int(self.ends.searchsorted(place, side="right"))

    def _checked(self, ids: NDArray[Any]) -> NDArray[Any]:
        if len(ids) and (largest := int(ids[ids.argmax()])) >= self._texts.vocab_size:  # faster than `max`
            raise UserError(
                f"{self._shard.url} holds the id {largest}, and the tokenizer has {self._texts.vocab_size} entries: "
                "the file is damaged, or was made with another tokenizer"
            )
        return ids

    def _damaged_index(self) -> UserError:
        return UserError(f"{self._shard.url}{INDEX} is damaged: its documents are out of order")


def _mapped(path: str, dtype: str, size: int) -> NDArray[Any]:
    with blame(f"cannot read {path}"), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < size:
            raise UserError(f"{path} has been truncated")
        memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_RANDOM"):
        memory.madvise(mmap.MADV_RANDOM)  # or each row would fetch megabytes around it
    return np.frombuffer(memory, dtype=dtype)
