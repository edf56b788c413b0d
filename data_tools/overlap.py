"""How much of the validation documents and of the tasks' items stands in the training sources.

Text is compared by its letters and digits alone, in one case, so no script needs spaces or a word tokenizer. What is
looked for is held in memory, as hashes of n-grams, and the sources stream past it.
"""

import logging
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from open_llama.base_model import tokenizer_choice
from open_llama.checkpoints.folder import as_stored
from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.data.documents import Document
from open_llama.data.mixed_text import from_all_over
from open_llama.data.records import Skipped
from open_llama.data.sources import Scored, Source, both_splits, series_of, text_sources, validation_documents
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError
from open_llama.evaluation.tasks import task_items
from open_llama.tokenizer.run_tokenizer import NamedTokenizer, RunTokenizer, load_tokenizer

logger = logging.getLogger("open_llama.overlap")

# In letters. A wide one, of Chinese, Japanese or Korean, says about as much as two, and counts twice.
GRAM = 32
SHORTEST = 16  # a text that is shorter than an n-gram must be found whole, and one below this is not looked for
_COVERED = 0.5  # of a text's letters must lie in n-grams that one document of the sources has too
_COVERED_BY_ALL = 0.9  # or this much in those of any documents, as where a text was cut into its sentences
_MOST_GRAMS = 8_000_000
_LEAST_STRIDE = 4
_CHUNK_LETTERS = 1 << 20
_FILTER_BITS = 27
_BASE = 0x9E3779B97F4A7C15
_PROGRESS_SECONDS = 10

Letters = NDArray[np.uint32]
Hashes = NDArray[np.uint64]


@dataclass(frozen=True)
class Overlap:
    validation: dict[str, float | None]  # by language, the share of its documents, unless all are too short to look for
    tasks: dict[str, float | None]
    read: float  # the share of the sources' text


def find_overlap(config: Config, max_bytes: int | None) -> Overlap:
    """Search the sources, or an equal part of each if they hold over `max_bytes` of text."""
    config, rules = as_stored(config)
    data, items = config.data, task_items(config, examples=False)
    named = None
    decode: Callable[[Document], str] = str
    if any(each.keys.tokens or each.validation.tokens for each in map(data.source, data.sources)):
        key, name = tokenizer_choice(config)
        loaded = load_tokenizer(str(name), config.trust_remote_code, key)
        tokenizer = RunTokenizer.of(loaded, [], False, rules.document_tokens(data, loaded))
        named = NamedTokenizer(tokenizer, str(name))
        decode = lambda document: tokenizer.encode.decode(document.ids.tolist())  # noqa: E731
    found = {name: both_splits(data.source(name), named, rules.divide) for name in data.sources}
    splits = {name: validation for name, (_, validation) in found.items()}
    documents = validation_documents(data, splits, rules.scored_apart, quiet=True)
    groups: dict[tuple[str, str], list[str]] = {}
    for name, chosen in documents.items():
        for document in chosen:
            text = document if isinstance(document, str) else decode(document)
            groups.setdefault(("validation", series_of(data, name, rules.scored_apart)), []).append(text)
    groups |= {("tasks", name): [item.right_text for item in each] for name, each in items.items()}
    if not groups:
        raise UserError("there is nothing to look for: the config has no validation documents and no tasks")

    # A holdout is no overlap, in whichever source its texts lie.
    held = Scored({name: documents[name] for name, each in text_sources(splits).items() if each.held_out}, None)
    sources = [held.left_out_of(each) if isinstance(each, TextSource) else each for each, _ in found.values()]
    reading = _Reading(sources, decode, max_bytes, config.seed)
    search = Search([text for texts in groups.values() for text in texts])
    stands, too_short = iter(search.in_documents(reading.documents())), iter(search.too_short)
    shares, notes = dict[str, dict[str, float | None]](validation={}, tasks={}), []
    for (kind, name), texts in groups.items():
        copied, short = (sum(next(each) for _ in texts) for each in (stands, too_short))
        shares[kind][name] = copied / len(texts) if short < len(texts) else None
        notes += [f"{name} ({short} of {len(texts)})"] if short else []
    if notes:
        logger.warning("texts of under %d letters are not looked for, and count as clean: %s", SHORTEST, listed(notes))
    return Overlap(shares["validation"], shares["tasks"], reading.share)


class _Reading:
    """Reads the sources, or the same fraction from all over each."""

    def __init__(
        self, sources: Sequence[Source], decode: Callable[[Document], str], max_bytes: int | None, seed: int
    ) -> None:
        self._sources, self._decode, self._seed = sources, decode, seed
        self._sizes = [_text_bytes(source) if max_bytes else 0 for source in sources]
        self._fraction = min(1, max_bytes / sum(self._sizes)) if max_bytes else 1
        self._read = self._unread = 0.0

    @property
    def share(self) -> float:
        return self._read / (self._read + self._unread) if self._unread else 1.0

    def documents(self) -> Iterator[str]:
        last = time.monotonic()
        for source, size in zip(self._sources, self._sizes, strict=True):
            before = self._read
            for text in self._texts(source, size):
                if self._fraction < 1 and self._read - before >= self._fraction * size:
                    self._unread += max(1, size - (self._read - before))
                    break
                yield text
                self._read += len(text.encode())
                if time.monotonic() - last > _PROGRESS_SECONDS:
                    last = time.monotonic()
                    logger.info("%.0f MB read, now in %s; --max-bytes sets a limit", self._read / 1e6, source.name)

    def _texts(self, source: Source, size: float) -> Iterator[str]:
        if not isinstance(source, TextSource):  # `sample` has shuffled it
            yield from map(self._decode, source.scored_documents(None))
        elif self._fraction < 1:
            yield from from_all_over(source, self._seed, self._fraction * size, epochs=1)
        else:
            yield from source.in_order(Skipped())


def _text_bytes(source: Source) -> float:
    """A token is taken to hold four bytes."""
    return source.measurement.text_bytes if isinstance(source, TextSource) else 4 * source.folder.tokens


class Search:
    """Looks for texts in a stream of documents. The more text, the fewer of its n-grams are kept in memory."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._stride = max(_LEAST_STRIDE, -(-sum(map(len, texts)) // _MOST_GRAMS))
        grams, self.too_short = [], []
        self._short: dict[int, list[tuple[int, Letters]]] = {}  # by the hash of their beginning
        for number, text in enumerate(texts):
            letters = _letters(text)
            openings, hashes = _hashes(letters)
            grams.append(np.append(hashes[: -1 : self._stride], hashes[-1:]))
            self.too_short.append(len(letters) < SHORTEST)
            if SHORTEST <= len(letters) < GRAM:
                self._short.setdefault(int(openings[0]), []).append((number, letters))
        self._counts = np.array(list(map(len, grams)))
        self._text_of = np.repeat(np.arange(len(texts)), self._counts)  # of each n-gram that is kept
        self._grams, self._openings = _Index(np.concatenate(grams)), _Index(np.array(list(self._short), np.uint64))
        self._seen = np.zeros(len(self._text_of), dtype=bool)
        self._stands = np.zeros(len(texts), dtype=bool)

    def in_documents(self, documents: Iterable[str]) -> list[bool]:
        """Return for each text whether it stands in the documents."""
        for letters, starts in _chunks(documents):
            openings, hashes = _hashes(letters)
            places, first, last = self._grams.find(hashes)
            for document in np.split(np.arange(len(places)), places.searchsorted(starts)[1:]) if len(places) else ():
                if len(document):
                    self._note(self._grams.numbers(first[document], last[document]))
            for place in self._openings.find(openings)[0].tolist():
                for number, short in self._short[int(openings[place])]:
                    self._stands[number] |= np.array_equal(letters[place : place + len(short)], short)
        self._stands[self._covered(np.flatnonzero(self._seen), _COVERED_BY_ALL)] = True
        return self._stands.tolist()

    def _note(self, grams: NDArray[np.intp]) -> None:
        self._seen[grams] = True
        self._stands[self._covered(grams, _COVERED)] = True

    def _covered(self, grams: NDArray[np.intp], least: float) -> NDArray[np.intp]:
        """Return the texts of whose letters these n-grams, in ascending order, cover at least this share."""
        owners, reach = self._text_of[grams], max(1, GRAM // self._stride)  # in strides
        gaps = np.where(np.diff(owners, append=-1) == 0, np.diff(grams, append=0), reach)
        texts, index = np.unique(owners, return_inverse=True)
        return texts[
            np.bincount(index, np.minimum(gaps, reach), len(texts)) >= least * (self._counts[texts] - 1 + reach)
        ]


class _Index:
    """Sorted hashes, behind a table of bits that turns nearly all others away at once."""

    def __init__(self, hashes: Hashes) -> None:
        self._order = np.argsort(hashes)
        self._sorted, self._shift = hashes[self._order], np.uint64(64 - min(_FILTER_BITS, 6 + len(hashes).bit_length()))
        self._filter = np.zeros(1 << 64 - int(self._shift), dtype=bool)
        self._filter[hashes >> self._shift] = True

    def find(self, hashes: Hashes) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
        """Return the places of the hashes that are known, and for each the range that it has among the sorted ones."""
        places = np.flatnonzero(self._filter[hashes >> self._shift])
        first, last = (self._sorted.searchsorted(hashes[places], side) for side in ("left", "right"))
        return places[last > first], first[last > first], last[last > first]

    def numbers(self, first: NDArray[np.intp], last: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the numbers that the hashes in these ranges were given under, each once and in ascending order."""
        first, chosen = np.unique(first, return_index=True)
        counts = last[chosen] - first
        return np.sort(self._order[np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())])


def _chunks(documents: Iterable[str]) -> Iterator[tuple[Letters, list[int]]]:
    """Yield the letters of some documents end to end, and where each begins. A book comes in overlapping pieces."""
    parts: list[Letters] = []
    starts = [0]
    for text in documents:
        for first in range(0, len(text), _CHUNK_LETTERS):
            parts.append(_letters(text[first : first + _CHUNK_LETTERS + 4 * GRAM]))
            starts.append(starts[-1] + len(parts[-1]))
            if starts[-1] >= _CHUNK_LETTERS:
                yield np.concatenate(parts), starts[:-1]
                parts, starts = [], [0]
    if parts:
        yield np.concatenate(parts), starts[:-1]


def _letters(text: str) -> Letters:
    codes = np.frombuffer(unicodedata.normalize("NFKC", text).casefold().encode("utf-32-le"), "<u4")
    return np.repeat(codes, _weights()[codes])


@cache
def _weights() -> NDArray[np.uint8]:
    """Return how often each character counts."""
    characters = map(chr, range(sys.maxunicode + 1))
    weights = (
        (unicodedata.category(c)[0] in "LMN") and 1 + (unicodedata.east_asian_width(c) == "W") for c in characters
    )
    return np.fromiter(weights, np.uint8)


def _hashes(letters: Letters) -> tuple[Hashes, Hashes]:
    """Return the hash of the `SHORTEST` letters from each place on, and that of `GRAM` letters."""
    hashes, width, by_width = letters.astype(np.uint64) * np.uint64(_BASE), 1, {}
    while width < GRAM:  # each pass joins two neighbours, and so doubles the width
        hashes = ((hashes ^ hashes >> np.uint64(29))[:-width] + hashes[width:] * np.uint64(3)) * np.uint64(_BASE)
        by_width[width := 2 * width] = hashes
    return by_width[SHORTEST], by_width[GRAM]
