"""How much a source holds: counted if it is read whole, and otherwise estimated from samples at many places."""

import itertools
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
import xxhash

from open_llama.data.fields import identity
from open_llama.data.records import SAMPLED_BYTES, Part, RowGroup, ShardReader, Skipped
from open_llama.data.shards import Shard
from open_llama.data.store import Store
from open_llama.data.streams import Demand, TextLane, has_a_record_on_each_line, has_row_groups
from open_llama.mixture.policies import Size
from open_llama.sections import Packing
from open_llama.tokenizer.chat import Conversation
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.run_tokenizer import RunTokenizer

if TYPE_CHECKING:
    from open_llama.data.text_source import TextSource

_EXCERPT_BYTES = 768
_MOST_EXCERPTS = 1 << 15  # of a source
_ROUNDS = 8  # in which they are tokenized, until the standard error is this small
_ENOUGH_ERROR, _FEWEST_EXCERPTS = 0.0025, 2048
# A source that is read whole may tokenize this part of its stored bytes, up to a limit, however many the run has.
_SAMPLED_PART, _LARGEST_PART_BYTES = 0.02, 6_000_000
_WHOLLY_TOKENIZED_BYTES = 4_000_000  # of a stream, for which excerpts would save nothing
_MOST_OPENING_BYTES = 32_000
_FIRST_SPACING = 257  # bytes between excerpts. A prime is least likely to fall in step with records of one length.
_FEWEST_PLACES, _MOST_PLACES = 4, 256
_SAMPLED_LANES = 32
# Text that is read at one place. A compressed file needs more, since its start compresses worse than the rest.
_PLACE_BYTES = 1_000_000
_COMPRESSED_PLACE_BYTES = 4_000_000
_MOST_PLACE_BYTES = 32_000_000
_PLACE_RECORDS = 1 << 13
_COUNTED_DOCUMENTS = 1 << 20  # of a store, whose lengths are read to see what a packing cuts
_STORE_PLACES = 256


class SizeRequest(NamedTuple):
    """All that a source is told when it is measured."""

    tokenizer: RunTokenizer
    packing: Packing
    length: int
    demand: Demand
    seed: int
    tokenized_bytes: float  # how much of its text it may tokenize for that
    check: Callable[[str, Sequence[str]], None]  # to be called with its name and a sample of its text


AnySource = TypeVar("AnySource", covariant=True)


class Measured(NamedTuple, Generic[AnySource]):
    source: AnySource  # with whatever measuring found out about it
    size: Size
    lanes: int = 1
    copies: int = 0  # of validation documents, which it leaves out. Only a source that is read whole knows them.


class TextDigest:
    """A checksum of documents in their order, whichever files they come from."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def add(self, text: str) -> bytes:
        """Take in a document, and return it as UTF-8."""
        self._hash.update(identity(text, content := text.encode()))
        self._hash.update(b"\xff")  # which UTF-8 never has
        return content

    @cached_property
    def value(self) -> str:
        """Read this after the last document. Data plans store it, so the way that it is computed must not change."""
        return self._hash.hexdigest()

    def __getstate__(self) -> dict[str, str]:
        # A measured source is sent to workers, and a hash object cannot be pickled.
        return {"value": self.value}


class Estimate(NamedTuple):
    tokens: float  # targets
    uncut: float  # those that are left if no document has more than a row
    spread: float  # the standard deviation of the excerpts' tokens in a byte, over their mean


class Tally:
    """Counts documents, and keeps excerpts at even distances in their bytes. That distance doubles as they grow.

    If it is told how many `text_bytes` will come, it begins at the distance that it would end with.
    """

    def __init__(self, sampled_bytes: float, text_bytes: int = 0) -> None:
        self.digest, self.lengths, self.text_bytes = TextDigest(), Counter[int](), 0
        self.scale = 1.0  # how many times as much text it stands for
        self.stands_for, self.url = 1.0, ""  # stored bytes, and the shard that it is from
        self._most = min(_MOST_EXCERPTS, max(2, int(sampled_bytes / _EXCERPT_BYTES)))
        self._excerpts: list[tuple[str, int]] = []  # each with the number of its ends that are cuts
        self.opening: list[str] = []  # the first documents, since the excerpts pass over most of a tiny source
        self.opening_bytes = min(sampled_bytes / 64, _MOST_OPENING_BYTES)
        self._spacing, self.next = _FIRST_SPACING, 0
        self._held = 0  # bytes of conversations, which are kept whole
        if 0 < text_bytes <= min(sampled_bytes, _WHOLLY_TOKENIZED_BYTES):
            self.opening_bytes = text_bytes
        while text_bytes > self._most * self._spacing:
            self._spacing *= 2

    @property
    def excerpts(self) -> list[str]:
        return [text for text, _ in self._excerpts]

    def add(self, text: str, times: int) -> None:
        for _ in range(times):
            content = self.digest.add(text)
            self.lengths[len(content)] += 1
            self.sample(text, content, self.text_bytes)
            self.text_bytes += len(content)
            if self.text_bytes <= self.opening_bytes:
                self.opening.append(text)

    def sample(self, text: str, content: bytes, first: int) -> None:
        """Take the excerpts that fall into a document, which begins at the byte `first` of the source."""
        whole = isinstance(text, Conversation)
        self._held += len(content) if whole and self.next < first + len(content) else 0
        while self.next < first + len(content):
            start = max(0, min(self.next - first - _EXCERPT_BYTES // 2, len(content) - _EXCERPT_BYTES))
            end = start + _EXCERPT_BYTES
            cuts = (start > 0) + (end < len(content))
            self._excerpts.append((text, 0) if whole else (content[start:end].decode(errors="ignore"), cuts))
            if len(self._excerpts) > (_FEWEST_PLACES if self._held > self._most * _EXCERPT_BYTES else self._most):
                self._excerpts, self._spacing = self._excerpts[::2], 2 * self._spacing
                self._held = sum({id(each): len(each) for each in self.excerpts}.values()) if whole else 0
            self.next = len(self._excerpts) * self._spacing

    def tokens(self, encoder: Encoder, length: int) -> Estimate:
        """Tokenize all documents if they are at hand, or else as many excerpts as it takes. A row has this length."""
        if self.opening and len(self.opening) == self.lengths.total():
            counts = np.array([len(ids) + 1 for ids in encoder.each(self.opening)])
            sizes = np.array([len(text.encode()) for text in self.opening])
            spread = np.average((counts / sizes * sizes.sum() / counts.sum() - 1) ** 2, weights=sizes) ** 0.5
            return Estimate(self.scale * int(counts.sum()), self.scale * int(counts.clip(max=length).sum()), spread)
        cut, rates, known = _tokens_of_a_cut(self._excerpts, encoder), list[float](), dict[int, tuple[int, int]]()
        for turn in sorted(range(_ROUNDS), key=lambda turn: f"{turn:03b}"[::-1]):  # each halves the gaps so far
            excerpts = self._excerpts[turn::_ROUNDS]
            new = list({id(text): text for text, _ in excerpts if id(text) not in known}.values())
            for text, ids in zip(new, encoder.each(new), strict=True):  # a long conversation stands for many excerpts
                known[id(text)] = len(ids), len(text.encode())
            rates += [(known[id(text)][0] - cut * cuts) / known[id(text)][1] for text, cuts in excerpts]
            if len(rates) >= _FEWEST_EXCERPTS and np.std(rates) < _ENOUGH_ERROR * np.mean(rates) * len(rates) ** 0.5:
                break
        per_byte, deviation = (float(np.mean(rates)), float(np.std(rates))) if rates else (0, 0)
        uncut = sum(count * min(size * per_byte + 1, length) for size, count in self.lengths.items())
        all_tokens = self.text_bytes * per_byte + self.lengths.total()
        return Estimate(self.scale * all_tokens, self.scale * uncut, deviation / (per_byte or 1))


def _tokens_of_a_cut(excerpts: list[tuple[str, int]], encoder: Encoder) -> float:
    """Return the tokens that an excerpt gains at an end where it is cut, by cutting some of them in two."""
    texts = [text for text, cuts in excerpts[:: max(8, len(excerpts) // 512)] if cuts]
    halves = [half for text in texts for half in (text[: len(text) // 2], text[len(text) // 2 :])]
    return (sum(map(len, encoder.each(halves))) - sum(map(len, encoder.each(texts)))) / (len(halves) or 1)


@dataclass(frozen=True)
class Measurement:
    shards: tuple[Shard, ...]  # of a cached source, only those with documents
    tallies: list[Tally]
    counted: bool  # whether every document was read

    @property
    def documents(self) -> float:
        return sum(tally.scale * tally.lengths.total() for tally in self.tallies)

    @property
    def text_bytes(self) -> float:
        return sum(tally.scale * tally.text_bytes for tally in self.tallies)

    @property
    def sample(self) -> list[str]:
        return [text for tally in self.tallies for text in (*tally.opening, *tally.excerpts)]

    @property
    def equal_documents(self) -> float:
        """The number of equally long documents that could be divided as evenly as these."""
        squares = sum(each.scale * count * size**2 for each in self.tallies for size, count in each.lengths.items())
        return self.text_bytes**2 / squares

    def size(self, encoder: Encoder, packing: Packing, length: int) -> tuple[Size, float, tuple[int, ...]]:
        """Return the size in tokens and rows, the spread of the tokens in a byte, and the tokens of each shard.

        The spread is among the excerpts if the source was counted, and otherwise among the places, in their stored
        bytes. The shards' tokens are known only if each of them was sampled.
        """
        found = [tally.tokens(encoder, length) for tally in self.tallies]
        tokens, uncut = sum(each.tokens for each in found), sum(each.uncut for each in found)
        size = _packed_size(tokens, uncut, self.documents, packing, length, len(self.shards))
        rates = [each.tokens / tally.stands_for for each, tally in zip(found, self.tallies, strict=True) if each.tokens]
        spread = found[0].spread if self.counted else float(np.std(rates) / np.mean(rates))
        by_shard = dict.fromkeys((tally.url for tally in self.tallies), 1)
        for each, tally in zip(found, self.tallies, strict=True):
            by_shard[tally.url] += round(each.tokens)
        weights = tuple(by_shard.get(shard.url, 0) for shard in self.shards)
        return replace(size, estimated=True, rough=not self.counted), spread, weights if all(weights) else ()


def _packed_size(tokens: float, uncut: float, documents: float, packing: Packing, length: int, shards: int) -> Size:
    """Return the size of a source with so many targets, of which `uncut` are left if a document has a row at most."""
    trained = tokens if packing == "concat" else min(tokens, uncut)
    return Size(tokens, trained, documents if packing == "pad" else trained / length, shards)


def stored_size(store: Store, packing: Packing, length: int, apart: Sequence[int] = ()) -> Size:
    """Return the size of a store without the documents that are set `apart`, from its index alone."""

    def sums(numbers: Sequence[int]) -> tuple[int, int]:
        lengths = store.lengths(store.places(np.array(numbers, dtype=np.int64)))
        return int(lengths.sum()), int(np.minimum(lengths, length).sum())

    step, read, uncut = -(-len(store) // _STORE_PLACES), 0, 0
    for first in range(0, len(store), step) if packing != "concat" else ():
        numbers = range(first, min(first + step, first + _COUNTED_DOCUMENTS // _STORE_PLACES, len(store)))
        read, uncut = read + len(numbers), uncut + sums(numbers)[1]
    held, held_uncut = sums(apart)
    amounts = store.folder.tokens - held, uncut * len(store) / (read or 1) - held_uncut, len(store) - len(apart)
    return _packed_size(*amounts, packing, length, len(store.folder.shards))


def measure(
    source: "TextSource", skipped: Skipped, sampled_bytes: float = 0, lanes: Sequence[TextLane] = ()
) -> Measurement:
    """Read the source, the index of its copy, or else some places in it. `sampled_bytes` are kept, to be tokenized.

    Remote Parquet is sampled where its first `lanes` begin, so that nothing is downloaded for this alone.
    """
    if sampled_bytes and source.is_read_whole:
        part = min(_SAMPLED_PART * sum(shard.weight for shard in source.shards), _LARGEST_PART_BYTES)
        sampled_bytes = max(sampled_bytes, part)
    if (stream := source.stream) is None:
        return _counted(source, skipped, sampled_bytes)
    if stream.copied:
        return _from_copy(source, skipped, sampled_bytes)
    places, sampled_bytes, affordable = [], min(sampled_bytes, _MOST_EXCERPTS * _EXCERPT_BYTES), sampled_bytes / 250_000
    if stream.remote and all(map(has_row_groups, source.shards)):
        places = [Place(*piece) for lane in lanes[:_SAMPLED_LANES] for piece in lane.pieces(epoch=0)[:1]]
    count = min(max(_FEWEST_PLACES, int(affordable / (16 if stream.remote else 1))), _MOST_PLACES)
    found = _estimated(source, places, skipped, sampled_bytes) if places else None
    if not (found and found.documents):
        found = _estimated(source, spread_places(source, count), skipped, sampled_bytes)
    for place in () if found.documents else other_shards(source, ()):
        if (tally := read_at(source, place, skipped, Tally(sampled_bytes), place.shard.weight)).text_bytes:
            return replace(found, tallies=[tally])
    return found


def _counted(source: "TextSource", skipped: Skipped, sampled_bytes: float) -> Measurement:
    """Read every document, which also finds the bad records before the first step."""
    tally, shards = Tally(sampled_bytes), []
    for shard in source.shards:
        before = tally.text_bytes
        for _, text, times in source.read(shard, skipped):
            tally.add(text, times)
        if tally.text_bytes > before:
            shards.append(shard)
    return Measurement(tuple(shards), [tally], counted=True)


def _from_copy(source: "TextSource", skipped: Skipped, sampled_bytes: float) -> Measurement:
    """Return what `_counted` would, reading only the documents that give an excerpt."""
    copy = source.copy
    tally = Tally(sampled_bytes, sum(int(each["bytes"].sum()) for each in copy.kept(source.filter, Skipped())))
    for entries in filter(len, copy.kept(source.filter, skipped)):
        ends = tally.text_bytes + np.cumsum(entries["bytes"], dtype=np.int64)
        tally.opening += copy.texts(entries[ends <= tally.opening_bytes])
        while (index := int(ends.searchsorted(tally.next, side="right"))) < len(ends):
            [text] = copy.texts(entries[index : index + 1])
            tally.sample(text, content := text.encode(), int(ends[index]) - len(content))
        sizes, counts = np.unique(entries["bytes"], return_counts=True)
        tally.lengths.update(dict(zip(sizes.tolist(), counts.tolist(), strict=True)))
        tally.text_bytes = int(ends[-1])
    return Measurement(tuple(source.shards), [tally], counted=True)


class Place(NamedTuple):
    """Where a sample of a source begins."""

    shard: Shard
    part: Part | None
    weight: float = 1  # for how much of the source it stands, beside the other places

    def documents(self, source: "TextSource", skipped: Skipped) -> Iterator[str]:
        return (text for _, text, _ in source.documents(source.reader(self.shard, 0, self.part), skipped))

    def reader(self, source: "TextSource") -> ShardReader:
        """Return a reader for a sample, which also ends if the source's filters keep next to nothing."""
        reader = source.reader(self.shard, 0, self.part)
        reader.most_records = _PLACE_RECORDS if source.selection.names else math.inf
        return reader


@dataclass(frozen=True)
class _Lines(Part):
    span: tuple[float, float] = (0, 1)


@dataclass(frozen=True)
class _RowGroups(Part):
    """Those that reach into a range of a Parquet file."""

    low: float
    high: float

    def row_groups(self, groups: list[RowGroup]) -> tuple[list[RowGroup], bool]:
        ends = list(itertools.accumulate(group.size for group in groups))
        return groups[bisect_right(ends, self.low * ends[-1]) : bisect_right(ends, self.high * ends[-1]) + 1], True


def spread_places(source: "TextSource", count: int) -> list[Place]:
    """Return places at even distances in the stored bytes. A shard that has to be read from its start has one.

    If there are enough for all shards, each speaks for itself: one that compresses well would mislead about the others.
    """
    ends = list(itertools.accumulate(shard.weight for shard in source.shards))
    hits = Counter(bisect_right(ends, (number + 0.5) / count * ends[-1]) for number in range(count) if ends)
    for_all, places = len(ends) <= count, []
    for index in range(len(ends)) if for_all else hits:
        shard, times = source.shards[index], hits[index] or 1
        weight = shard.weight / times if for_all else 1
        spans = [(number / times, (number + 1) / times) for number in range(times)]
        if has_row_groups(shard):
            places += [Place(shard, _RowGroups(*span), weight) for span in spans]
        elif times > 1 and has_a_record_on_each_line(source, shard):
            places += [Place(shard, _Lines(span), weight) for span in spans]
        else:
            places.append(Place(shard, None, times * weight))
    return places


def other_shards(source: "TextSource", places: Sequence[Place]) -> Iterator[Place]:
    """Yield the start of each shard that has none of these places."""
    taken = {place.shard.url for place in places}
    return (Place(shard, None) for shard in source.shards if shard.url not in taken)


def _estimated(source: "TextSource", places: Sequence[Place], skipped: Skipped, sampled_bytes: float) -> Measurement:
    """Read some text at each place, and scale up what a stored byte holds there."""
    weight, size = sum(place.weight for place in places), sum(shard.weight for shard in source.shards)
    tallies = [
        read_at(source, each, skipped, Tally(sampled_bytes / len(places)), size * each.weight / weight)
        for each in places
    ]
    # A lane's piece of a file may be too short for a row group, and then says nothing.
    read = [place.weight for place, tally in zip(places, tallies, strict=True) if tally.scale]
    for tally in tallies:
        tally.scale *= weight / (sum(read) or 1)
    return Measurement(tuple(source.shards), tallies, counted=False)


def read_at(
    source: "TextSource", place: Place, skipped: Skipped, tally: Tally, stands_for: float, enough: float = 0
) -> Tally:
    """Return the tally with the first documents at a place, about `enough` bytes, scaled to so many stored bytes.

    A reader fetches ahead of its documents. So the sample ends just before it fetches again, when it has caught up.
    """
    reader = place.reader(source)
    enough = enough or (_COMPRESSED_PLACE_BYTES if place.shard.compression else _PLACE_BYTES)
    stored = min(SAMPLED_BYTES, enough) if place.shard.compression else 0
    low, high = (place.part or Part).span
    fraction = None
    for _, text, times in source.documents(reader, skipped):
        if fraction and fraction * place.shard.weight >= stored and reader.fraction_read() != fraction:
            break
        tally.add(text, times)
        fraction = reader.fraction_read() if tally.text_bytes >= enough or reader.ends_block else None
        if fraction and (reader.ends_block or tally.text_bytes >= max(enough, _MOST_PLACE_BYTES)):
            break
    else:
        fraction = reader.fraction_read() if place.part and has_row_groups(place.shard) else high - low
        fraction = reader.ended_at or fraction
    tally.stands_for, tally.url = stands_for or 1, place.shard.url
    tally.scale = stands_for / (fraction * place.shard.weight) if fraction else 0
    return tally
