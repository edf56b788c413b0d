"""What the sources of a run hold: documents, bytes, lengths, what the filters drop, and exact duplicates."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from open_llama.config.schema import Config
from open_llama.config.source_keys import SourceConfig
from open_llama.console import listed, table, with_progress
from open_llama.data.documents import ids_hash
from open_llama.data.fields import identity
from open_llama.data.listing import listed_shards
from open_llama.data.records import Skipped
from open_llama.data.shuffling import permuted
from open_llama.data.sizes import Tally, read_at, spread_places
from open_llama.data.sources import Source, source_type
from open_llama.data.store import Store
from open_llama.data.text_source import TextSource
from open_llama.data.token_source import TokenSource

_PLACE_BYTES, _PLACES = 1_000_000, (8, 256)  # of a sample
_QUANTILES = {"shortest": 0, "median": 0.5, "ninth_decile": 0.9, "longest": 1}


@dataclass(frozen=True)
class Figures:
    """One source, as `stats --json` prints it. Under `sampled`, the counts are estimates and the duplicates a floor."""

    language: str
    documents: int  # that are kept, each once
    bytes: int | None  # None for a token folder that does not record them
    lengths: dict[str, int]  # of the documents, in bytes
    filtered: int
    skipped: int  # blank and bad records
    with_repeats: int  # the documents in an epoch
    duplicates: int  # of an earlier document of the same source
    in_earlier_sources: int  # distinct documents
    sampled: bool
    documents_read: int


class _Count(Tally):
    """The documents that were read at one place."""

    def __init__(self) -> None:
        super().__init__(0)
        self.hashes, self.copies, self.skipped = array("Q"), 0, Skipped()

    def add(self, text: str, times: int) -> None:
        content = text.encode()
        self.note(xxhash.xxh3_64_intdigest(identity(text, content, sort_keys=True)), len(content), times)

    def note(self, value: int, size: int, times: int = 1) -> None:
        self.hashes.append(value)
        self.lengths[size] += 1
        self.text_bytes, self.copies = self.text_bytes + size, self.copies + times


def source_figures(config: Config, max_bytes: int) -> dict[str, Figures]:
    """Describe each source, reading about so many bytes in all. What a small source leaves goes to the larger ones."""
    data = config.data
    sources = {name: _found(data.source(name)) for name in with_progress(data.sources, "finding sources")}
    counts: dict[str, tuple[list[_Count], bool]] = {}
    left = float(max_bytes)
    for name in with_progress(sorted(sources, key=lambda name: _stored(sources[name])), "reading sources"):
        source, most = sources[name], max(1, left / (len(sources) - len(counts)))
        counts[name] = _read_text(source, most) if isinstance(source, TextSource) else _read_tokens(source, most)
        left -= min(most, sum(count.text_bytes for count in counts[name][0]))
    distinct = [
        np.unique(np.concatenate([np.array(each.hashes, np.uint64) for each in counts[name][0]])) for name in sources
    ]
    firsts = np.unique(np.concatenate(distinct), return_index=True)[1]
    new = np.bincount(np.cumsum(list(map(len, distinct))).searchsorted(firsts, "right"), minlength=len(sources))
    return {
        name: _figures(data.language_of(name), *counts[name], len(own), int(first_here))
        for name, own, first_here in zip(sources, distinct, new, strict=True)
    }


def _found(config: SourceConfig) -> Source:
    """Bad records are counted and not refused, and filters may keep nothing, since that is worth knowing."""
    if source_type(config, "train") is TokenSource:
        source: Source = TokenSource.find(config, "train")
    else:
        source = TextSource.of(replace(config, skip_bad_rows=True), listed_shards(config, "train"))
    return source.first(config.keys.max_documents) if config.keys.max_documents else source


def _stored(source: Source) -> int:
    return sum(getattr(shard, "weight", shard.size) for shard in source.shards)


def _read_text(source: TextSource, most: float) -> tuple[list[_Count], bool]:
    """Return the count of a whole source or, if that has over `most` bytes, of places all over it. Say which it is."""
    if (stored := _stored(source)) <= most:
        count = _Count()
        for text, times in source.counted_texts(count.skipped):
            count.add(text, times)
            if count.text_bytes > most:
                break
        else:
            return [count], False
    places = spread_places(source, int(np.clip(most / _PLACE_BYTES, *_PLACES)))
    counts, weight = [_Count() for _ in places], sum(place.weight for place in places)
    for count, place in zip(counts, places, strict=True):
        read_at(source, place, count.skipped, count, stored * place.weight / weight, most / len(places))
    return counts, True


def _read_tokens(source: TokenSource, most: float) -> tuple[list[_Count], bool]:
    store, count = Store(replace(source.folder, vocab_size=1 << 32), end=0), _Count()
    read = min(len(store), max(1, int(len(store) * most / _stored(source))))
    numbers = range(read) if read == len(store) else sorted(permuted(place, len(store), 0) for place in range(read))
    for document in store.documents(numbers):
        count.note(ids_hash(document.ids), document.text_bytes or 0)
    count.scale = len(store) / read
    return [count], read < len(store)


def _figures(language: str, counts: Sequence[_Count], sampled: bool, distinct: int, new: int) -> Figures:
    lengths, read = Counter[int](), sum(len(each.hashes) for each in counts)
    for each in counts:
        lengths.update({size: count * each.scale for size, count in each.lengths.items()})
    amounts = [(len(n.hashes), n.text_bytes, n.skipped.filtered, n.skipped.total, n.copies) for n in counts]
    documents, size, filtered, skipped, copies = map(round, np.dot([each.scale for each in counts], amounts).tolist())
    found = (
        np.quantile(list(lengths), list(_QUANTILES.values()), weights=list(lengths.values()), method="inverted_cdf")
        if size
        else ()
    )
    quantiles = dict(zip(_QUANTILES, map(int, found), strict=False))
    known = size if size or not documents else None
    return Figures(
        language, documents, known, quantiles, filtered, skipped, copies, read - distinct, distinct - new, sampled, read
    )


def statistics_table(figures: dict[str, Figures]) -> str:
    """Return the figures as text, without the columns that are zero for every source."""

    def cells(name: str, each: Figures) -> dict[str, str]:
        about, at_least = ("~", "≥") if each.sampled else ("", "")
        dropped = each.filtered / (each.filtered + each.documents or 1)
        return {
            "source": name,
            "language": each.language,
            "documents": f"{about}{each.documents:,}",
            "bytes": "-" if each.bytes is None else f"{about}{each.bytes:,}",
            **{key.replace("_", " "): f"{each.lengths[key]:,}" if each.lengths else "-" for key in _QUANTILES},
            "filtered": f"{about}{each.filtered:,} ({dropped:.1%})" if each.filtered else "",
            "blank or bad": f"{about}{each.skipped:,}" if each.skipped else "",
            "with repeats": f"{about}{each.with_repeats:,}" if each.with_repeats != each.documents else "",
            "duplicates": f"{at_least}{each.duplicates:,}",
            "in earlier sources": f"{at_least}{each.in_earlier_sources:,}" if each.in_earlier_sources else "",
        }

    lines = [cells(*each) for each in figures.items()]
    columns = [key for key in lines[0] if any(line[key] for line in lines)]
    notes = ["The lengths are in bytes. Documents that a holdout takes are counted too."]
    if sampled := [name for name, each in figures.items() if each.sampled]:
        notes.append(
            f"~ is estimated from a sample, and ≥ was found in it, for {listed(sampled)}. --max-bytes reads more."
        )
    return "\n".join([table(columns, [[line[key] or "-" for key in columns] for line in lines], labels=2), *notes])
