"""Dividing one pass over a source among lanes, so that each document is in one lane and the lanes end together.

The shards are laid end to end in a new order each pass, every one as long as its bytes. That line is cut into equal
stretches, which are dealt to the lanes in turn. A shard that spans several stretches spreads its records over them
evenly. So many small shards are each read by one lane, and a single large one by all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from open_llama.config.batch import largest_divisor
from open_llama.corpus.shards import Shard
from open_llama.data.keys import key, permutation
from open_llama.mixture.schedule import GOLDEN_64

# More stretches even out shards of unlike content, and make more lanes open the same shard.
_STRETCHES_PER_LANE = 8
# The schedule lets a source's lanes drift some tens of rows apart. A lane must be long beside that, or it would start
# its second pass while others are early in their first.
_MIN_LANE_ROWS = 512
_MIN_LANE_DOCUMENTS = 512
_MIN_LANE_TOKENS = 1_000_000


@dataclass(frozen=True)
class Stride:
    """The records of a shard that fall to one lane. Positions on the line are in units of 1 / `stretch`."""

    lane: int
    lanes: int
    start: int
    length: int
    stretch: int
    phase: int

    def __contains__(self, index: int) -> bool:
        position = self.start + ((index * GOLDEN_64 + self.phase) % 2**64 * self.length >> 64)
        return position // self.stretch % self.lanes == self.lane


Piece = tuple[Shard, Stride | None]


def lane_pieces(shards: Sequence[Shard], lane: int, lanes: int, seed: int) -> list[Piece]:
    """What `lane` reads in the pass with this `seed`, in order."""
    line = [shards[index] for index in permutation(len(shards), seed)]
    if lanes == 1:
        return [(shard, None) for shard in line]
    # A byte holds more text in some formats. With each format together, every lane gets its part of each.
    line.sort(key=lambda shard: (shard.format, shard.compression or ""))
    stretch = sum(shard.weight for shard in line)
    pieces: list[Piece] = []
    start = 0
    for place, shard in enumerate(line):
        length = shard.weight * lanes * _STRETCHES_PER_LANE
        first, last = start // stretch, (start + length - 1) // stretch
        if (lane - first) % lanes <= last - first:
            stride = None if first == last else Stride(lane, lanes, start, length, stretch, key(seed, place))
            pieces.append((shard, stride))
        start += length
    return [pieces[index] for index in permutation(len(pieces), key(seed, "lane", lane))]


def source_lanes(run_lanes: int, rows: float, documents: float, tokens: float) -> int:
    """How many lanes a source of this size fills: a divisor of the run's.

    A small source has one, which makes its passes exact. Every rank then computes all its rows, which costs little.
    """
    lanes = min(rows / _MIN_LANE_ROWS, documents / _MIN_LANE_DOCUMENTS, tokens / _MIN_LANE_TOKENS, rows**0.5 / 2)
    return largest_divisor(run_lanes, int(lanes))
