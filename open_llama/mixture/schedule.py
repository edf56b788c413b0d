"""Which source fills each row of each global batch: by quota, with no randomness and no state."""

from collections.abc import Sequence

import numpy as np

GOLDEN_64 = 0x9E3779B97F4A7C15  # 2**64 / the golden ratio: its multiples cover a circle most evenly


class Schedule:
    """Rows are evenly spaced points on the cumulative shares, so a source never strays more than a few rows."""

    def __init__(self, shares: Sequence[float], batch_size: int) -> None:
        cumulative = np.cumsum(shares, dtype=np.float64)
        self._bounds = cumulative / cumulative[-1]
        self._slots = np.arange(batch_size)

    def sources(self, step: int) -> list[int]:
        """The source's index for each row of the step."""
        size = len(self._slots)
        phase = ((step * GOLDEN_64 % 2**64) >> 32) / 2**32
        # Without `+ step` a source would always fall on the same lanes, and the rest of its data would go unread.
        points = ((self._slots + step) % size + phase) / size
        return np.searchsorted(self._bounds, points, side="right").tolist()
