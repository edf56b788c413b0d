"""`max_epochs`: shares that give no source more rows than it is allowed, over several stages together."""

from collections.abc import Mapping, Sequence

import numpy as np

from open_llama.errors import UserError
from open_llama.mixture.policies import Shares

_ROUNDS = 20_000
_DAMPING = 0.7  # a factor may count twice, for its source and for its language, and undamped it would swing
_EXACT, _NEAR_ENOUGH = 1e-12, 1e-5


def capped(
    asked: Sequence[Shares], rows: Sequence[float], allowed: Mapping[str, float], languages: Mapping[str, str]
) -> list[Shares]:
    """Return the shares of stages with so many rows, in which no source has more than it is `allowed` in all.

    A source that would is held back by one factor in all stages, so an early stage cannot use up what a late one asks
    for. The other sources of its language take the rest. Once they are all held back, the other languages do.
    """
    shares, limits = np.array([[each[name] for name in allowed] for each in asked]), np.array(list(allowed.values()))
    lengths = np.array(rows)
    if (lengths @ shares <= limits * (1 + _EXACT)).all():
        return list(asked)
    codes = np.unique([languages[name] for name in allowed], return_inverse=True)[1]
    stage = np.arange(len(asked))[:, None]

    def of_language(values: np.ndarray, join: np.ufunc = np.add) -> np.ndarray:
        join.at(joined := np.zeros(values.shape), (stage, codes), values)
        return joined[stage, codes]

    factors, asked_of_language, takers = (limits > 0) * 1.0, of_language(shares), (lengths @ shares > 0)
    room = limits[takers].sum()
    for turn in range(_ROUNDS if room * (1 + _NEAR_ENOUGH) >= lengths.sum() else 0):
        held = shares * factors
        weights = asked_of_language * of_language(factors * (shares > 0), np.maximum)
        weights *= held / of_language(held).clip(1e-300)
        if not weights.any(axis=1).all():
            break
        found = weights / weights.sum(1, keepdims=True)
        ratios = (limits + 1e-200) / (lengths @ found + 1e-200)
        factors, before = (factors * ratios**_DAMPING).clip(1e-100 * (limits > 0), 1), factors
        if np.allclose(factors, before, rtol=_EXACT, atol=0) or turn == _ROUNDS - 1:
            if ratios.min() < 1 - _NEAR_ENOUGH:
                break
            return [dict(zip(allowed, each, strict=True)) for each in found.tolist()]
    if room < lengths.sum():
        raise UserError(f"the run needs {lengths.sum():,.0f} more rows, and the cap leaves its sources {room:,.0f}")
    raise UserError("a stage needs more rows than the cap leaves the sources that it trains")
