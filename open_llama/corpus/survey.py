"""How much a source holds: counted if it is small, else estimated from file sizes and a sample."""

import itertools
import logging
from bisect import bisect_right
from dataclasses import dataclass, field, replace

from open_llama.corpus.documents import Skipped, Texts
from open_llama.corpus.shards import Shard
from open_llama.errors import UserError

logger = logging.getLogger(__name__)

_READ_WHOLE_BYTES = 16_000_000  # as stored. Reading such a source also finds its bad rows before the first step.
_SAMPLED_BYTES = 16_000_000  # of text, over at least four shards
_MAX_SAMPLED_SHARDS = 64
# Tokenizing is the slow part, at a few MB a second on one core.
_KEPT_BYTES_IF_WHOLE = 5_000_000
_KEPT_BYTES_IF_SAMPLED = 1_000_000


@dataclass
class _Sample:
    """Every n-th document of those added, with n doubled whenever they outgrow the budget."""

    budget: int
    texts: list[str] = field(default_factory=list)
    seen: int = 0
    seen_bytes: int = 0
    _bytes: int = 0
    _stride: int = 1

    def add(self, text: str) -> None:
        size = len(text.encode())
        if self.seen % self._stride == 0:
            self.texts.append(text)
            self._bytes += size
            if self._bytes > self.budget and len(self.texts) > 1:
                self.texts, self._stride = self.texts[::2], self._stride * 2
                self._bytes = sum(len(kept.encode()) for kept in self.texts)
        self.seen += 1
        self.seen_bytes += size


@dataclass(frozen=True)
class Survey:
    texts: Texts  # where it was read whole: without its empty shards, and with the text bytes of the others
    documents: float
    text_bytes: float
    sample: list[str]
    complete: bool  # the sample is the whole source


def survey(texts: Texts) -> Survey:
    skipped = Skipped()
    whole = sum(shard.weight for shard in texts.shards) <= _READ_WHOLE_BYTES
    result = _counted(texts, skipped) if whole else _estimated(texts, skipped)
    if not result.documents:
        reason = " outside the holdout" if texts.holdout or texts.withheld else ""
        raise UserError(f"data.sources.{texts.name}: the source has no documents{reason}; {skipped}")
    if skipped.total:
        logger.warning("%s: %s%s", texts.name, skipped, "" if whole else " in the part that was sampled")
    return result


def _counted(texts: Texts, skipped: Skipped) -> Survey:
    sample, shards = _Sample(_KEPT_BYTES_IF_WHOLE), []
    for shard in texts.shards:
        before = sample.seen_bytes
        for _, text in texts.documents(texts.reader(shard), skipped):
            sample.add(text)
        if sample.seen_bytes > before:
            shards.append(replace(shard, text_bytes=sample.seen_bytes - before))
    complete = len(sample.texts) == sample.seen
    return Survey(replace(texts, shards=tuple(shards)), sample.seen, sample.seen_bytes, sample.texts, complete)


def _estimated(texts: Texts, skipped: Skipped) -> Survey:
    """Read the heads of shards chosen in proportion to their size, and scale what a stored byte yields."""
    sample = _Sample(_KEPT_BYTES_IF_SAMPLED)
    ends = list(itertools.accumulate(shard.weight for shard in texts.shards))
    yields: dict[int, tuple[float, float]] = {}
    picks: list[int] = []
    for attempt in range(_MAX_SAMPLED_SHARDS + len(ends)):
        if sample.seen and (attempt >= _MAX_SAMPLED_SHARDS or sample.seen_bytes >= _SAMPLED_BYTES):
            break
        # Past the usual number of tries, every shard is searched for a first document.
        point = (0.5 + attempt * 0.618034) % 1 * ends[-1]
        picks.append(bisect_right(ends, point) if attempt < _MAX_SAMPLED_SHARDS else attempt - _MAX_SAMPLED_SHARDS)
        if picks[-1] not in yields:
            yields[picks[-1]] = _yield_per_byte(texts, texts.shards[picks[-1]], sample, skipped)
    documents, text_bytes = (sum(yields[pick][i] for pick in picks) / len(picks) * ends[-1] for i in (0, 1))
    return Survey(texts, max(documents, sample.seen), max(text_bytes, sample.seen_bytes), sample.texts, False)


def _yield_per_byte(texts: Texts, shard: Shard, sample: _Sample, skipped: Skipped) -> tuple[float, float]:
    """Documents and bytes of text for each unit of the shard's weight."""
    reader, fraction = texts.reader(shard), 1.0
    seen, seen_bytes = sample.seen, sample.seen_bytes
    for _, text in texts.documents(reader, skipped):
        sample.add(text)
        if sample.seen_bytes - seen_bytes >= _SAMPLED_BYTES / 4 and (read := reader.fraction_read()):
            fraction = read
            break
    weight = fraction * shard.weight
    return (sample.seen - seen) / weight, (sample.seen_bytes - seen_bytes) / weight
