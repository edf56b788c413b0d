"""Which source fills each row of each global batch: by quota, with no randomness and no state."""

import itertools
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

GOLDEN_64 = 0x9E3779B97F4A7C15  # 2**64 / the golden ratio: its multiples cover a circle most evenly


class Schedule:
    """Assigns the slots of each global batch to sources.

    The slots are evenly spaced points on the line of cumulative shares, shifted by another phase at each step. So the
    number of rows that a source has had never strays more than a few from its share.
    """

    def __init__(self, shares: Sequence[float], batch_size: int) -> None:
        cumulative = np.cumsum(shares, dtype=np.float64)
        self._bounds: list[float] = (cumulative / cumulative[-1]).tolist()
        self._size = batch_size

    def sources(self, step: int) -> list[int]:
        """Return the index of the source for each slot of the step."""
        return [source for source, slots in self.spans(step) for _ in slots]

    def spans(self, step: int) -> list[tuple[int, range]]:
        """Return each source with a range of its slots, in order. The work does not grow with the size of the batch.

        Slot j is the point ((j + step) % size + phase) / size. Without `+ step` a source would always fall on the same
        lanes, and the rest of its data would go unread.
        """
        size, turn = self._size, step % self._size
        phase = ((step * GOLDEN_64 % 2**64) >> 32) / 2**32
        ends = [0]
        for bound in self._bounds:
            end = max(0, int(bound * size) - 1)
            while end < size and (end + phase) / size < bound:
                end += 1
            ends.append(end)
        points = list(enumerate(itertools.pairwise(ends)))
        spans = [(source, range(max(low, turn) - turn, high - turn)) for source, (low, high) in points]
        spans += [(source, range(low + size - turn, min(high, turn) + size - turn)) for source, (low, high) in points]
        return [span for span in spans if span[1]]

    def rows(self, start: int, stop: int) -> list[int]:
        """Return how many rows each source gets in these steps, in time that does not grow with their number."""
        size, steps = self._size, stop - start
        below = [0]
        for bound in self._bounds:
            # The first point, in units of the phase, that is not below the bound, by the arithmetic of `spans`.
            point = bisect_left(range(size << 32), bound, key=lambda point: point / 2**32 / size)
            slots, phase = divmod(point, 2**32)
            # x mod m is t or more exactly where (x + m - t) // m exceeds x // m.
            first = start * GOLDEN_64
            later = _floor_sum(steps, GOLDEN_64, first + 2**64 - (phase << 32), 2**64)
            below.append(steps * (slots + 1) - later + _floor_sum(steps, GOLDEN_64, first, 2**64))
        return [high - low for low, high in itertools.pairwise(below)]


def largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, at_most)), 0, -1) if number % divisor == 0)


def _floor_sum(count: int, slope: int, offset: int, divisor: int) -> int:
    """Return the sum of (slope * i + offset) // divisor for i below `count`, in as many steps as Euclid's algorithm."""
    if count == 0:
        return 0
    whole = slope // divisor * count * (count - 1) // 2 + offset // divisor * count
    slope, offset = slope % divisor, offset % divisor
    height, rest = divmod(slope * count + offset, divisor)
    return whole + _floor_sum(height, divisor, rest, slope)
