"""The mixtures of a sweep."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import qmc

from data_tools.search.laws import Array
from open_llama.mixture.policies import normalised

_REACH = 2.5  # how far beyond its proportional and its equal share a language's weight goes
_FEWEST_ROWS = 8
_CANDIDATES = 300


def designed_mixtures(sizes: Mapping[str, float], runs: int, rows: int, seed: int) -> list[dict[str, float]]:
    """A Latin hypercube over the logarithms of the weights, for runs of `rows` rows.

    Each language meets every part of its range once. The less two move together, the better their effects come apart.
    """
    natural, equal = np.array(list(normalised(sizes).values())), 1 / len(sizes)
    low = np.maximum(np.minimum(natural, equal) / _REACH, min(equal / _REACH, _FEWEST_ROWS / rows))
    high = np.maximum(natural, equal) * _REACH
    cubes = qmc.LatinHypercube(len(sizes), scramble=False, rng=seed)
    weights = (low * (high / low) ** cubes.random(runs) for _ in range(_CANDIDATES))
    shares = max((each / each.sum(1, keepdims=True) for each in weights), key=_merit)
    return [{name: float(f"{share:.4g}") for name, share in zip(sizes, row, strict=True)} for row in shares]


def _merit(shares: Array) -> float:
    """Weights that rise together leave their shares as they were, so it is the shares that are judged."""
    odds = np.log(shares / (1 - shares))
    narrowest = odds.std(0).min()
    return narrowest * np.exp(-np.mean(np.corrcoef(odds.T) ** 2)) if narrowest > 1e-9 else 0
