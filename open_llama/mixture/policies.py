"""From a policy and the sizes of the sources to each source's share of the rows."""

from collections import defaultdict
from collections.abc import Mapping

from open_llama.config.schema import Data


def source_shares(data: Data, sizes: Mapping[str, float], shard_counts: Mapping[str, int]) -> dict[str, float]:
    """Shares that sum to one, by source."""
    if data.policy == "shards":
        return _normalised(shard_counts)
    if data.policy == "proportional":
        return _normalised(sizes)
    if data.policy == "weights" and data.mixture.weights is None:
        return _normalised({name: source.weight or 0 for name, source in data.sources.items()})

    # Languages are weighed whole, so that cutting one into several sources gains it nothing.
    language_sizes: dict[str, float] = defaultdict(float)
    for name, size in sizes.items():
        language_sizes[data.language_of(name)] += size
    if data.policy == "alpha":
        shares = alpha_shares(language_sizes, data.mixture.alpha or 0)
    else:
        shares = _normalised(data.mixture.weights or {})
    return {
        name: shares.get(data.language_of(name), 0) * size / language_sizes[data.language_of(name)]
        for name, size in sizes.items()
    }


def alpha_shares(sizes: Mapping[str, float], alpha: float) -> dict[str, float]:
    """Shares proportional to size ** alpha: 1 keeps the natural proportions, and 0 makes them equal."""
    largest = max(sizes.values())
    return _normalised({name: (size / largest) ** alpha for name, size in sizes.items()})


def ignored_keys(data: Data) -> list[str]:
    """Mixture keys that are set but that the policy does not read."""
    by_language = data.mixture.weights is not None
    by_source = any(source.weight is not None for source in data.sources.values())
    ignored = {
        "data.mixture.alpha": data.mixture.alpha is not None and data.policy != "alpha",
        "data.mixture.weights": by_language and data.policy != "weights",
        "data.sources.*.weight": by_source and (by_language or data.policy != "weights"),
    }
    return [key for key, is_ignored in ignored.items() if is_ignored]


def _normalised(weights: Mapping[str, float]) -> dict[str, float]:
    largest = max(weights.values())
    total = sum(weight / largest for weight in weights.values())
    return {name: weight / largest / total for name, weight in weights.items()}
