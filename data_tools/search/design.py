"""The mixtures of a sweep."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import qmc

from open_llama.mixture.policies import normalised

_REACH = 2.5  # how far beyond its proportional and its equal share a language's weight goes
_FEWEST_ROWS = 8


def designed_mixtures(sizes: Mapping[str, float], runs: int, rows: int, seed: int) -> list[dict[str, float]]:
    """A Latin hypercube over the logarithms of the weights, for runs of `rows` rows.

    Each language meets every part of its range once, and no two move together, so their effects can be told apart.
    """
    natural, equal = np.array(list(normalised(sizes).values())), 1 / len(sizes)
    low = np.maximum(np.minimum(natural, equal) / _REACH, min(equal / _REACH, _FEWEST_ROWS / rows))
    high = np.maximum(natural, equal) * _REACH
    cube = qmc.LatinHypercube(len(sizes), scramble=False, optimization="random-cd", rng=seed).random(runs)
    if len(sizes) == 2:  # only their ratio counts, which random pairs would repeat
        cube[:, 1] = 1 - cube[:, 0]
    weights = low * (high / low) ** cube
    return [
        {name: float(f"{share:.4g}") for name, share in zip(sizes, row / row.sum(), strict=True)} for row in weights
    ]
