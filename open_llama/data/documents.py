"""A document as it is stored, packed and scored, and the one place where text becomes one."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from open_llama.config.source_keys import Reading
from open_llama.data.fields import Marked
from open_llama.tokenizer.chat import Conversation, Trained
from open_llama.tokenizer.encoding import Encoder, Ids
from open_llama.tokenizer.run_tokenizer import RunTokenizer

IGNORED = -100  # stands in `shift_labels` for padding, and for a token that is only context
CHUNK_CHARACTERS = 1 << 18  # tokenized in one call, which keeps the tokenizer's own threads busy
_MOST_THREADS = 16

Result = TypeVar("Result")


class Document(NamedTuple):
    ids: Ids  # those of its text, and then the end token
    targets: NDArray[np.bool_] | None = None  # for each id, whether the model is trained on it. None stands for all.
    text_bytes: int | None = None  # None if whatever tokenized it did not record that

    @property
    def labels(self) -> Ids:
        return self.ids if self.targets is None else np.where(self.targets, self.ids, IGNORED)

    def between(self, start: int, stop: int) -> "Document":
        """Return an excerpt, which has no count of bytes."""
        return Document(self.ids[start:stop], None if self.targets is None else self.targets[start:stop])

    @staticmethod
    def joined(parts: Sequence["Document"]) -> "Document":
        """Return excerpts end to end."""
        if len(parts) == 1:
            return parts[0]
        ids = np.concatenate([part.ids for part in parts])
        if all(part.targets is None for part in parts):
            return Document(ids)
        return Document(ids, np.concatenate([part.labels for part in parts]) != IGNORED)

    def without_end(self) -> "Document":
        """Return the document as it is scored, since the end token is no part of its text."""
        return self.between(0, -1)._replace(text_bytes=self.text_bytes)


@dataclass(frozen=True)
class DocumentMaker:
    """Turns texts into documents, for streams, the cache, `prepare` and validation alike."""

    encoder: Encoder
    end: int
    reading: Reading  # the source's keys, for its `train_on`

    @classmethod
    def of(cls, tokenizer: RunTokenizer, reading: Reading) -> Self:
        return cls(tokenizer.encode, tokenizer.plain.eos, reading)

    def __call__(self, texts: Sequence[str]) -> list[Document]:
        if self.reading.train_on:
            return list(map(self._with_targets, texts))
        end = np.array([self.end], dtype=np.int32)
        return [  # a conversation that its template refuses has no ids, so none of its bytes is scored
            Document(np.concatenate((ids, end)), None, len(text.encode()) if len(ids) else 0)
            for text, ids in zip(texts, self.encoder(texts), strict=True)
        ]

    def _with_targets(self, text: str) -> Document:
        """Return a document whose targets are the tokens that reach into what is trained. Only that counts as bytes."""
        if isinstance(text, Marked):
            trained = Trained(text, text.spans, text.spans, text.closes)
        else:
            trained = self.encoder.chat.with_turns(cast(Conversation, text), self.reading.train_on or ())
        ids, places = self.encoder.with_places(trained.text)
        targets = np.append(np.zeros(len(ids), bool), trained.closes)
        for start, stop in trained.targets:
            targets[places[:, 1].searchsorted(start, "right") : places[:, 0].searchsorted(stop)] = True
        size = sum(len(trained.text[start:stop].encode()) for start, stop in trained.spans)
        return Document(np.append(ids, np.int32(self.end)), targets, size)

    def each(self, texts: Iterable[str], threads: int = 1) -> Iterator[Document]:
        """Yield the documents of any amount of text, in bounded memory.

        Threads help because a loader's worker has lost the tokenizer's own, and a book keeps only one of those busy.
        """
        with ThreadPoolExecutor(threads) as pool:
            for documents in read_ahead((pool.submit(self, chunk) for chunk in _chunks(texts)), threads):
                yield from documents


def ids_hash(ids: Ids) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype(np.int32).tobytes())


def read_ahead(jobs: Iterable[Future[Result]], count: int) -> Iterator[Result]:
    """Yield the result of each job, once `count` further ones have been started."""
    pending = deque[Future[Result]]()
    for job in jobs:
        pending.append(job)
        if len(pending) > count:
            yield pending.popleft().result()
    yield from (job.result() for job in pending)


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    chunk, characters = [], 0
    for text in texts:
        chunk.append(text)
        if (characters := characters + len(text)) >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def thread_count() -> int:
    """Return the threads that fill all cores: one more than those, since Python takes the ids of a chunk meanwhile."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores + 1, _MOST_THREADS)
