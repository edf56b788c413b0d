"""The shares that minimise an objective over the fitted scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from data_tools.search.laws import Array, Curve, predicted


@dataclass(frozen=True)
class Objective:
    """The sum of the weighted scores, or the worst of them."""

    name: str
    weights: Array
    worst: bool = False

    def __call__(self, scores: Array) -> float:
        return float((np.max if self.worst else np.sum)(self.weights * scores))


def best_shares(curves: Sequence[Curve], objective: Objective, low: Array, high: Array, starts: Array) -> Array:
    """Solved in the logarithms of the shares, which span orders of magnitude. `high` must sum to one or more."""
    candidates = [_feasible(start, low, high) for start in starts]
    unit = objective(predicted(curves, candidates[0]))

    def weighted(values: Array) -> Array:
        return objective.weights * predicted(curves, np.exp(values[:-1])) / unit

    # The last variable bounds every weighted score from above, which makes the worst of them smooth to minimise.
    constraints = [{"type": "eq", "fun": lambda values: np.exp(values[:-1]).sum() - 1}]
    constraints += [{"type": "ineq", "fun": lambda values: values[-1] - weighted(values)}] * objective.worst
    for start in list(candidates):
        found = minimize(
            lambda values: 100 * (values[-1] if objective.worst else weighted(values).sum()),
            [*np.log(start), 1],
            method="SLSQP",
            bounds=[*zip(np.log(low), np.log(high), strict=True), (0, None)],
            constraints=constraints,
            options={"maxiter": 500, "ftol": 1e-11},
        )
        candidates.append(_feasible(np.exp(found.x[:-1]), low, high))
    return min(candidates, key=lambda shares: objective(predicted(curves, shares)))


def _feasible(shares: Array, low: Array, high: Array) -> Array:
    """Inside the bounds, with what is missing or over spread by each share's room."""
    shares = np.clip(shares, low, high)
    missing = 1 - shares.sum()
    room = high - shares if missing > 0 else shares - low
    return shares + missing * room / room.sum() if room.sum() else shares / shares.sum()
