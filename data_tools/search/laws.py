"""Laws for a language's score as a function of the mixture, and their error on runs that they were not fitted to.

All are fitted to the logarithm of the score, so errors are relative.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, lsq_linear

Array = NDArray[np.float64]
Curve = Callable[[Array], Array]  # from mixtures, (..., languages), to one language's scores

FEWEST_RUNS = 3
_DONORS = 3
_TRANSFER_PENALTY = 0.01  # a donor worth as much as the language itself costs like a 1% error in one run
_MARGIN = 0.9  # a later law must cut the error by a tenth
_EXACT = 1e-6


def _power(shares: Array, scores: Array, own: int) -> Curve:
    level, exponent = _line(shares[:, own], scores)
    return lambda mixture: np.exp(level - exponent * np.log(mixture[..., own]))


def _floor(shares: Array, scores: Array, own: int) -> Curve:
    centre, lowest = np.exp(np.log(shares[:, own]).mean()), scores.min()

    def curve(values: Array, mixture: Array) -> Array:
        return lowest * (values[0] + values[1] * (mixture[..., own] / centre) ** -values[2])

    start = [0.5, scores.mean() / lowest - 0.5, np.clip(2 * _line(shares[:, own], scores)[1], 0.01, 1)]
    found = least_squares(lambda values: np.log(curve(values, shares) / scores), start, bounds=(0, [1, np.inf, 2])).x
    return lambda mixture: curve(found, mixture)


def _repeats(shares: Array, scores: Array, own: int) -> Curve:
    """Gains shrink as a language's text repeats, and may turn into losses."""

    def terms(mixture: Array) -> Array:
        return np.log(mixture[..., own, None]) ** np.arange(3)

    found = lsq_linear(terms(shares), np.log(scores), bounds=([-np.inf, -np.inf, 0], np.inf), method="bvls").x
    return lambda mixture: np.exp(terms(mixture) @ found)


def _transfer(shares: Array, scores: Array, own: int) -> Curve:
    """The donors are the few languages whose shares best explain what the plain law leaves."""
    left = np.log(scores / _power(shares, scores, own)(shares))
    relative = shares / shares[:, own, None]
    basis = np.column_stack([np.ones(len(shares)), np.log(shares[:, own])])
    relative -= basis @ np.linalg.lstsq(basis, relative)[0]
    ranking = np.argsort(left @ relative / (np.linalg.norm(relative, axis=0) + 1e-12))
    donors = [other for other in ranking if other != own][:_DONORS]

    def logarithm(values: Array, mixture: Array) -> Array:
        return values[0] - values[1] * np.log(mixture[..., own] + mixture[..., donors] @ values[2:])

    def errors(values: Array) -> Array:
        return np.concatenate([logarithm(values, shares) - np.log(scores), _TRANSFER_PENALTY * values[2:]])

    level, exponent = _line(shares[:, own], scores)
    bounds = [-np.inf, 0, *[0] * len(donors)], [np.inf, 2, *[1] * len(donors)]
    found = least_squares(errors, [level, np.clip(exponent, 1e-3, 1), *[0.01] * len(donors)], bounds=bounds).x
    return lambda mixture: np.exp(logarithm(found, mixture))


def _line(shares: Array, scores: Array) -> Array:
    """More of a language never harms it."""
    terms = np.column_stack([np.ones(len(shares)), -np.log(shares)])
    return lsq_linear(terms, np.log(scores), bounds=([-np.inf, 0], np.inf), method="bvls").x


class Law(NamedTuple):
    name: str
    formula: str
    fewest_runs: int
    fit: Callable[[Array, Array, int], Curve]

    def curves(self, shares: Array, scores: Array) -> list[Curve]:
        """A run says nothing here of a language that it did not train."""
        return [self.fit(shares[seen], scores[seen, own], own) for own, seen in enumerate(shares.T > 0)]

    def held_out_errors(self, shares: Array, scores: Array) -> Array:
        """By language: the root mean square of the relative error on each run, when fitted to the others."""
        errors = np.full(shares.shape, np.nan)
        for run, mixture in enumerate(shares):
            curves = self.curves(np.delete(shares, run, 0), np.delete(scores, run, 0))
            for own in np.flatnonzero(mixture):
                errors[run, own] = np.log(curves[own](mixture) / scores[run, own])
        return np.sqrt(np.nanmean(errors**2, 0))


LAWS = (  # the simplest first
    Law("power", "A s^-g", FEWEST_RUNS, _power),
    Law("floor", "E + A s^-g", 5, _floor),
    Law("repeats", "A s^(-g + c ln s)", 5, _repeats),
    Law("transfer", "A (s + sum of t s')^-g", 8, _transfer),
)


def overall(errors: Array) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def tried(shares: Array, scores: Array) -> dict[Law, Array]:
    """The held-out errors of each law that there are enough runs for."""
    runs = (shares > 0).sum(0).min()
    return {law: law.held_out_errors(shares, scores) for law in LAWS if law.fewest_runs <= runs}


def best(errors: dict[Law, Array]) -> Law:
    """One law for all languages: a choice for each would mostly follow noise."""
    chosen, *others = errors
    for law in others:
        if overall(errors[law]) < _MARGIN * overall(errors[chosen]) - _EXACT:
            chosen = law
    return chosen


def predicted(curves: Sequence[Curve], mixture: Array) -> Array:
    return np.array([curve(mixture) for curve in curves])
