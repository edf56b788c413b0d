"""A source that is too large for the token cache: how many lanes it has, what each reads, and in which order.

In each epoch the shards are laid end to end in a new order, each as long as its bytes. That line is cut into equal
stretches, which are dealt to the lanes in turn. A lane takes as much of a shard as its stretches cover: records from
all over it or, of a Parquet file, row groups. Stored cursors point into this order, so it can never change.
"""

from dataclasses import dataclass
from typing import Self

from open_llama.data.order import Lane, Piece, ShardedText, hash64, largest_divisor, permutation, shards_in_line
from open_llama.data.parquet import row_group_count
from open_llama.data.records import Part, RowGroup
from open_llama.data.rows import Position, Row, RowRequest, packed_rows
from open_llama.data.shards import Shard
from open_llama.mixture.schedule import GOLDEN_64

# A run stores what follows from these, but a `MixtureLoader` works it out again when it loads a state.
_LANE_BYTES = 8_000_000  # as stored. Lanes drift some tens of rows apart, and must be long beside that.
_LANE_ROW_GROUPS = 16
_MOST_STRETCHES = 256
_MOST_READERS = 8  # lanes that decompress the same local shard

_GROUPS_FOR_EACH_LANE = 32  # that shares a local Parquet file. With fewer, its row groups are divided too.
# Rows are shuffled in pools that hold so many documents, or so many tokens, over all lanes together.
_POOL_DOCUMENTS = 64
_POOL_TOKENS = 24_000_000


@dataclass(frozen=True)
class Stream:
    """How a source is dealt to its lanes. The plan stores it."""

    remote: bool
    stretches: int = 1  # for each lane. More of them even out shards of unlike content.

    def dealt(self, source: ShardedText, most_lanes: int) -> tuple[Self, int]:
        """Return the stream with its number of stretches, and its number of lanes, which divides `most_lanes`."""
        shards, size = source.shards, sum(shard.weight for shard in source.shards)
        lanes = largest_divisor(most_lanes, size // _LANE_BYTES)
        if not self.remote:  # decompressing a shard eight times costs little beside tokenizing it once
            stretches = _MOST_STRETCHES if lanes <= _MOST_READERS else max(8, _MOST_READERS * len(shards) // lanes)
        elif lanes == 1 or not all(map(has_row_groups, shards)):  # lanes that share a shard each download it
            stretches = min(8, len(shards) // (8 * lanes))
        else:
            largest = max(shards, key=lambda shard: shard.weight)
            groups = row_group_count(source.reader(largest)) * size // largest.weight
            lanes = largest_divisor(most_lanes, min(lanes, groups // _LANE_ROW_GROUPS))
            stretches = min(64, groups // (2 * _LANE_ROW_GROUPS * lanes))
        return type(self)(self.remote, min(max(1, stretches), _MOST_STRETCHES)), lanes

    def pieces(self, shards: tuple[Shard, ...], lane: int, lanes: int, seed: int) -> list[Piece]:
        """Return the shards that `lane` reads in the epoch with this `seed`, in order, each with the lane's share."""
        line = shards_in_line(shards, lanes, seed)
        # To keep to whole numbers, all lengths are multiplied by the number of stretches. One is then the total.
        stretch = sum(shard.weight for shard in line)

        def dealt_before(end: int, lane: int) -> int:
            """Return how much of the line up to `end` goes to lower lanes than this one."""
            rounds, rest = divmod(end, lanes * stretch)
            return rounds * lane * stretch + min(rest, lane * stretch)

        pieces: list[Piece] = []
        start = 0
        for place, shard in enumerate(line):
            end = start + shard.weight * lanes * self.stretches
            low, high = (dealt_before(end, each) - dealt_before(start, each) for each in (lane, lane + 1))
            if high > low:
                readers = min(lanes, (end - 1) // stretch - start // stretch + 1)
                pieces.append((shard, _Share(low, high, end - start, hash64(seed, place), readers, self.remote)))
            start = end
        return [pieces[index] for index in permutation(len(pieces), hash64(seed, "lane", lane))]


def has_row_groups(shard: Shard) -> bool:
    return shard.format == "parquet" and not (shard.compression or shard.limit) and shard.options is None


@dataclass(frozen=True)
class _Share(Part):
    """A lane's part of a shard. Each record gets an evenly spread point below `length`, and the lane has a range."""

    low: int
    high: int
    length: int
    seed: int  # the same for all lanes
    readers: int  # lanes that have a share
    groups_end_blocks: bool = False  # a remote row group is never divided, and is fetched only once it is needed

    def __contains__(self, number: int) -> bool:
        return self.readers == 1 or self.low <= (number * GOLDEN_64 + self.seed) % 2**64 * self.length >> 64 < self.high

    def row_groups(self, groups: list[RowGroup]) -> tuple[list[RowGroup], bool]:
        """Shuffle the groups. Taken whole, one belongs to the lane whose range holds its middle."""
        whole = self.groups_end_blocks or len(groups) >= _GROUPS_FOR_EACH_LANE * self.readers
        order = permutation(len(groups), self.seed if whole else hash64(self.seed, self.low))
        total, before, index, chosen = sum(group.size for group in groups), 0, 0, []
        for group in (groups[number] for number in order):
            if not whole or self.low <= (2 * before + group.size) * self.length // (2 * total) < self.high:
                chosen.append(group._replace(record=index))
                index += group.rows
            before += group.size
        return chosen, whole


class ShuffledRows:
    """A lane's rows, shuffled in pools of several documents, so that a book does not fill one step after another.

    Where documents are short, a pool is a single row. It ends with its epoch, and is read again on a resume.
    """

    def __init__(self, lane: Lane, request: RowRequest, start: Position) -> None:
        self._lane, self._packer = lane, packed_rows(lane, request, start._replace(row=0))
        self._documents = 1 if request.packing != "concat" else max(4, _POOL_DOCUMENTS // lane.count)
        self._most_rows = max(1, _POOL_TOKENS // lane.count // request.length)
        self._pool: list[tuple[Row, int]] = []  # the rows that are left, last first, with their numbers of targets
        self.position = start

    def __next__(self) -> Row:
        if not self._pool:
            self._fill()
        row, targets = self._pool.pop()
        place = self.position._replace(row=self.position.row + 1) if self._pool else self._packer.position
        self.position = place._replace(tokens=self.position.tokens + targets)
        return row

    def _fill(self) -> None:
        start, documents, now = self.position, 0, self._packer.position
        while documents < self._documents and len(self._pool) < self._most_rows:
            row, before = next(self._packer), now
            now = self._packer.position
            self._pool.append((row, now.tokens - before.tokens))
            documents += int((row.position_ids[1:] == 0).sum()) + (before.offset == 0)
            if now.block.epoch != start.block.epoch:
                break
        if (count := len(self._pool) - 1) > 0:  # the last row stays last, since it may reach into the next epoch
            seed = self._lane.hash("rows", self._lane.index, *start.block[:2], start.document, start.offset)
            self._pool = [self._pool[index] for index in (count, *permutation(count, seed))]
        del self._pool[len(self._pool) - start.row :]
