"""Telling whether a run has diverged while its loss is still finite, so that its checkpoint is not trusted."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

_LEAST_RISE = 1.0  # nats


class Step(NamedTuple):
    """The inputs of this rank's forward passes in a step, and the number of targets in the whole global batch."""

    passes: list[dict[str, Any]]
    targets: Tensor


class Divergence:
    """Finds that the loss has climbed from its lowest in this launch over half of the way back to that of a guess.

    That must hold on the latest rows, and also on the rows that had the lowest loss. A hard batch or a new language
    raises only the first, and a language that is no longer trained only the second.
    """

    def __init__(self, vocabulary: int, loss_on: Callable[[Step], float]) -> None:
        self._guess, self._loss_on = math.log(vocabulary), loss_on
        self._latest: tuple[float, Step] | None = None
        self._lowest: tuple[float, Step] | None = None

    def add(self, loss: float, step: Step) -> None:
        if loss == 0:  # the step had no target
            return
        self._latest = loss, step
        if self._lowest is None or loss < self._lowest[0]:
            self._lowest = self._latest

    def rise(self, after_update: bool) -> str | None:
        """Return in words how the loss has risen, if the run has diverged. Every rank must call this.

        A step's loss is from before its update, so `after_update` scores the latest rows again.
        """
        if not (self._latest and self._lowest):
            return None
        limit = self._lowest[0] + max(_LEAST_RISE, (self._guess - self._lowest[0]) / 2)
        if (self._loss_on(self._latest[1]) if after_update else self._latest[0]) <= limit:
            return None
        now = self._loss_on(self._lowest[1])
        return None if now <= limit else f"the loss on the same rows has risen from {self._lowest[0]:.3g} to {now:.3g}"
