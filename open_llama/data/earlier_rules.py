"""How text is measured and dealt to lanes under `data.version` 1 and 2, and in `construct_dataset`.

Stored runs go on by these rules, so nothing here may ever change. Every source is a stream, whose rows are not
shuffled. Its line of shards is cut into eight stretches for each lane, and a shard that spans several spreads its
records evenly over them.
"""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from open_llama.data.order import Piece, ShardedText, hash64, largest_divisor, permutation, shards_in_line
from open_llama.data.records import Part, RowGroup, Skipped
from open_llama.data.shards import Shard
from open_llama.mixture.policies import Size
from open_llama.mixture.schedule import GOLDEN_64
from open_llama.sections import Packing
from open_llama.tokenizer.encoding import Encoder

# More stretches even out shards of unlike content, and make more lanes open the same shard.
_STRETCHES_PER_LANE = 8
# The schedule lets a source's lanes drift some tens of rows apart. A lane must be long beside that, or it would start
# its second epoch while others are early in their first.
_MIN_LANE_ROWS = 512
_MIN_LANE_DOCUMENTS = 512
_MIN_LANE_TOKENS = 1_000_000
_ROW_GROUPS_PER_LANE = 32  # with so many, lanes take whole row groups of a Parquet file
_READ_WHOLE_BYTES = 16_000_000  # as stored. Reading such a source also finds its bad records before the first step.
_SAMPLED_BYTES = 16_000_000  # of text, over at least four shards
_MAX_SAMPLED_SHARDS = 64
# Tokenizing is the slow part, at a few MB a second on one core.
_KEPT_BYTES_IF_WHOLE = 5_000_000
_KEPT_BYTES_IF_SAMPLED = 1_000_000


@dataclass(frozen=True)
class Stride(Part):
    """The records of a shard that fall to one lane, where the shard spans the stretches of several.

    With all shards laid end to end, this one covers `length` from `start`. Each record gets an evenly spread point in
    that range, and belongs to the lane whose stretch holds the point.
    """

    lane: int
    lanes: int
    start: int
    length: int
    stretch: int
    phase: int

    def __contains__(self, index: int) -> bool:
        position = self.start + ((index * GOLDEN_64 + self.phase) % 2**64 * self.length >> 64)
        return position // self.stretch % self.lanes == self.lane

    def row_groups(self, groups: list[RowGroup]) -> tuple[list[RowGroup], bool]:
        if len(groups) < _ROW_GROUPS_PER_LANE * self.lanes:
            return groups, False
        return [group for group in groups if group.number in self], True


def lane_pieces(shards: Sequence[Shard], lane: int, lanes: int, seed: int) -> list[Piece]:
    """Return the shards, or parts of shards, that `lane` reads in the epoch with this `seed`, in order."""
    line = shards_in_line(shards, lanes, seed)
    if lanes == 1:
        return [(shard, None) for shard in line]
    # To keep to whole numbers, all lengths are multiplied by the number of stretches. One is then as long as the total.
    stretch = sum(shard.weight for shard in line)
    pieces: list[Piece] = []
    start = 0
    for place, shard in enumerate(line):
        length = shard.weight * lanes * _STRETCHES_PER_LANE
        first, last = start // stretch, (start + length - 1) // stretch
        if (lane - first) % lanes <= last - first:
            stride = None if first == last else Stride(lane, lanes, start, length, stretch, hash64(seed, place))
            pieces.append((shard, stride))
        start += length
    return [pieces[index] for index in permutation(len(pieces), hash64(seed, "lane", lane))]


def source_lanes(run_lanes: int, rows: float, documents: float, tokens: float) -> int:
    """Return how many lanes a source of this size fills, which is a divisor of the run's.

    A small source has one, which makes its epochs exact. Every rank then computes all its rows, which costs little.
    """
    lanes = min(rows / _MIN_LANE_ROWS, documents / _MIN_LANE_DOCUMENTS, tokens / _MIN_LANE_TOKENS, rows**0.5 / 2)
    return largest_divisor(run_lanes, int(lanes))


@dataclass(frozen=True)
class EarlierMeasurement:
    shards: tuple[Shard, ...]  # if they were `counted`: only those with documents, and with their bytes of text
    documents: float
    text_bytes: float
    sample: list[str]
    counted: bool  # whether every document was read

    def size(self, encoder: Encoder, packing: Packing, length: int) -> Size:
        """Return the size in tokens and rows, by tokenizing the sample."""
        lengths = [len(ids) + 1 for ids in encoder.each(self.sample)]
        sample_bytes = sum(len(text.encode()) for text in self.sample)
        tokens = epoch_tokens = (sum(lengths) - len(lengths)) * self.text_bytes / sample_bytes + self.documents
        if packing != "concat":
            epoch_tokens = sum(min(n, length) for n in lengths) * self.documents / len(lengths)
        rows = self.documents if packing == "pad" else epoch_tokens / length
        exact = self.counted and len(self.sample) == self.documents
        return Size(tokens, epoch_tokens, rows, len(self.shards), estimated=not exact)


def measure(source: ShardedText, skipped: Skipped) -> EarlierMeasurement:
    small = sum(shard.weight for shard in source.shards) <= _READ_WHOLE_BYTES
    return _counted(source, skipped) if small else _estimated(source, skipped)


@dataclass
class _Sample:
    """Keeps every n-th of the documents that are added, and doubles n whenever they outgrow a budget of bytes."""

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


def _counted(source: ShardedText, skipped: Skipped) -> EarlierMeasurement:
    sample, shards = _Sample(_KEPT_BYTES_IF_WHOLE), []
    for shard in source.shards:
        before = sample.seen_bytes
        for _, text in source.documents(source.reader(shard), skipped):
            sample.add(text)
        if sample.seen_bytes > before:
            shards.append(replace(shard, text_bytes=sample.seen_bytes - before))
    return EarlierMeasurement(tuple(shards), sample.seen, sample.seen_bytes, sample.texts, counted=True)


def _estimated(source: ShardedText, skipped: Skipped) -> EarlierMeasurement:
    """Read the beginning of some shards, chosen in proportion to their size, and scale up what a stored byte holds."""
    sample = _Sample(_KEPT_BYTES_IF_SAMPLED)
    ends = list(itertools.accumulate(shard.weight for shard in source.shards))
    yields: dict[int, tuple[float, float]] = {}
    picks: list[int] = []
    for attempt in range(_MAX_SAMPLED_SHARDS + len(ends)):
        if sample.seen and (attempt >= _MAX_SAMPLED_SHARDS or sample.seen_bytes >= _SAMPLED_BYTES):
            break
        # Past the usual number of tries, every shard is searched for a first document.
        point = (0.5 + attempt * 0.618034) % 1 * ends[-1]
        picks.append(bisect_right(ends, point) if attempt < _MAX_SAMPLED_SHARDS else attempt - _MAX_SAMPLED_SHARDS)
        if picks[-1] not in yields:
            yields[picks[-1]] = _content_per_byte(source, source.shards[picks[-1]], sample, skipped)
    documents, text_bytes = (sum(yields[pick][i] for pick in picks) / len(picks) * ends[-1] for i in (0, 1))
    documents, text_bytes = max(documents, sample.seen), max(text_bytes, sample.seen_bytes)
    return EarlierMeasurement(tuple(source.shards), documents, text_bytes, sample.texts, counted=False)


def _content_per_byte(source: ShardedText, shard: Shard, sample: _Sample, skipped: Skipped) -> tuple[float, float]:
    """Add the shard's first documents to the sample. Return its documents and bytes of text per unit of its weight."""
    reader, fraction = source.reader(shard), 1.0
    seen, seen_bytes = sample.seen, sample.seen_bytes
    for _, text in source.documents(reader, skipped):
        sample.add(text)
        if sample.seen_bytes - seen_bytes >= _SAMPLED_BYTES / 4 and (read := reader.fraction_read()):
            fraction = read
            break
    weight = fraction * shard.weight
    return (sample.seen - seen) / weight, (sample.seen_bytes - seen_bytes) / weight
