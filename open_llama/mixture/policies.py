"""Mixture policies, which turn the sizes of the sources into each source's share of the rows.

To add a policy, write its function, list it in `POLICIES`, and give `Mixture` any key that it needs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, field_validator

from open_llama.errors import UserError, unknown_key
from open_llama.sections import Name, Section, Weight

DEFAULT_MAX_EPOCHS = 4  # the usual rule of thumb for how often text can repeat before it teaches much less

Shares = dict[str, float]  # they sum to one


@dataclass(frozen=True)
class Size:
    """How much a source holds."""

    tokens: float  # text tokens, and an EOS for each document
    epoch_tokens: float  # fewer, where packing cuts long documents
    epoch_rows: float
    shards: int | None = None  # None where the files were not looked at
    estimated: bool = False
    rough: bool = False  # whether even its bytes of text are only estimated

    def scaled_to(self, tokens: float | None) -> "Size":
        """Return this size with the number of tokens that the config states, if it states one."""
        if tokens is None:
            return self
        scale = tokens / self.tokens
        return Size(tokens, self.epoch_tokens * scale, self.epoch_rows * scale, self.shards)


Sizes = Mapping[str, Size]  # by source


class Mixture(Section):
    """The keys of `data.mixture`."""

    policy: Name | None = None
    alpha: Weight | None = None
    weights: dict[Name, Weight] | None = None  # by language
    max_epochs: Annotated[Weight, Field(gt=0)] | None = None

    @field_validator("policy")
    @classmethod
    def _check_policy(cls, name: str | None) -> str | None:
        if name is not None and name not in POLICIES:
            raise ValueError(f"expected one of {', '.join(POLICIES)}; for equal shares, write {{alpha: 0}}")
        return name


@dataclass(frozen=True)
class ConfiguredStage:
    """One stage of a run as the config gives it, with all that a policy may ask of the config."""

    key: str  # where the mixture stands in the config
    start_step: int
    mixture: Mixture
    languages: Mapping[str, str]  # of each source
    source_weights: Mapping[str, float | None]

    @property
    def policy(self) -> str:
        """The name of the policy: the one that is given, or else the first whose own key is set."""
        implied = (name for name, each in POLICIES.items() if each.key and getattr(self.mixture, each.key) is not None)
        weighted = any(weight is not None for weight in self.source_weights.values())
        return self.mixture.policy or next(implied, "weights" if weighted else "proportional")

    def shares(self, sizes: Sizes, rows: float) -> Shares:
        """Return each source's share, for a stage that trains on so many rows."""
        return POLICIES[self.policy].shares(self, sizes, rows)


@dataclass(frozen=True)
class Policy:
    shares: Callable[[ConfiguredStage, Sizes, float], Shares]
    key: str | None = None  # of `Mixture`, which only this policy reads. Setting it chooses the policy.
    check: Callable[[ConfiguredStage], None] = lambda stage: None  # raises ValueError while the config is loaded
    needs_budget: bool = False  # whether the shares depend on the number of rows to train


def _proportional(stage: ConfiguredStage, sizes: Sizes, rows: float) -> Shares:
    return normalised(_tokens(sizes))


def _by_shards(stage: ConfiguredStage, sizes: Sizes, rows: float) -> Shares:
    return normalised({name: size.shards or 0 for name, size in sizes.items()})


def _alpha(stage: ConfiguredStage, sizes: Sizes, rows: float) -> Shares:
    return _by_language(stage, _tokens(sizes), lambda totals: alpha_shares(totals, stage.mixture.alpha or 0))


def _check_alpha(stage: ConfiguredStage) -> None:
    if stage.mixture.alpha is None:
        raise ValueError(f"{stage.key}.alpha: required by the alpha policy (0.3 is a common choice)")


def _unimax(stage: ConfiguredStage, sizes: Sizes, rows: float) -> Shares:
    """UniMax limits epochs, so it measures a source by the rows that one epoch yields."""
    amounts, epochs = {name: size.epoch_rows for name, size in sizes.items()}, stage.mixture.max_epochs
    return _by_language(
        stage, amounts, lambda totals: unimax_shares(totals, rows, epochs or DEFAULT_MAX_EPOCHS, " rows")
    )


def _weighted(stage: ConfiguredStage, sizes: Sizes, rows: float) -> Shares:
    if (weights := stage.mixture.weights) is None:
        return normalised({name: weight or 0 for name, weight in stage.source_weights.items()})
    return _by_language(stage, _tokens(sizes), lambda _: normalised(weights))


def _check_weights(stage: ConfiguredStage) -> None:
    key, weights, languages = f"{stage.key}.weights", stage.mixture.weights, stage.languages.values()
    for language in weights or ():
        if language not in languages:
            raise ValueError(unknown_key(key, language, dict.fromkeys(languages)))
    for name, weight in stage.source_weights.items():
        if weights is None and weight is None:
            raise ValueError(f"data.sources.{name}.weight: the weights policy needs one for every source")
    if not any((stage.source_weights if weights is None else weights).values()):
        raise ValueError(f"{'data.sources.*.weight' if weights is None else key}: every weight is zero")


POLICIES = {
    "alpha": Policy(_alpha, "alpha", _check_alpha),
    "unimax": Policy(_unimax, "max_epochs", needs_budget=True),
    "weights": Policy(_weighted, "weights", _check_weights),
    "proportional": Policy(_proportional),
    "shards": Policy(_by_shards),
}


def ignored_keys(stages: Sequence[ConfiguredStage]) -> list[str]:
    """Return the keys that are set but that no stage's policy reads."""
    ignored = [
        f"{stage.key}.{policy.key}"
        for stage in stages
        for name, policy in POLICIES.items()
        if policy.key and getattr(stage.mixture, policy.key) is not None and stage.policy != name
    ]
    by_source = any(stage.policy == "weights" and stage.mixture.weights is None for stage in stages)
    if not by_source and any(weight is not None for weight in stages[0].source_weights.values()):
        ignored.append("data.sources.*.weight")
    return ignored


def alpha_shares(sizes: Mapping[str, float], alpha: float) -> Shares:
    """Return shares proportional to size ** alpha: 1 keeps the natural proportions, and 0 makes them equal."""
    largest = max(sizes.values())
    return normalised({name: (size / largest) ** alpha for name, size in sizes.items()})


def unimax_shares(sizes: Mapping[str, float], budget: float, max_epochs: float, unit: str = "") -> Shares:
    """Return the most equal shares that repeat no language over `max_epochs` times (arXiv:2304.09151)."""
    total = sum(sizes.values())
    if budget > max_epochs * total * (1 + 1e-9):
        raise UserError(
            f"a budget of {budget:,.10g}{unit} is above the {max_epochs * total:,.10g} that {max_epochs:g} epochs of "
            f"every language give; lower it, or allow {math.ceil(100 * budget / total) / 100:g} epochs"
        )
    amounts, left = {}, budget
    for done, name in enumerate(sorted(sizes, key=lambda name: sizes[name])):
        amounts[name] = min(max_epochs * sizes[name], left / (len(sizes) - done))
        left -= amounts[name]
    return normalised({name: amounts[name] if budget else 1 for name in sizes})


def normalised(weights: Mapping[str, float]) -> Shares:
    """Return the weights scaled to sum to one. Dividing by the largest first keeps their sum from overflowing."""
    largest = max(weights.values())
    total = sum(weight / largest for weight in weights.values())
    return {name: weight / largest / total for name, weight in weights.items()}


def _tokens(sizes: Sizes) -> dict[str, float]:
    return {name: size.tokens for name, size in sizes.items()}


def _by_language(
    stage: ConfiguredStage, amounts: Mapping[str, float], rule: Callable[[Mapping[str, float]], Shares]
) -> Shares:
    """Apply `rule` to whole languages, and divide each one's share among its sources by their amounts.

    So a language gains nothing by being cut into several sources.
    """
    totals: dict[str, float] = defaultdict(float)
    for name, amount in amounts.items():
        totals[stage.languages[name]] += amount
    shares = rule(totals)
    return {
        name: shares.get(stage.languages[name], 0) * amount / totals[stage.languages[name]]
        for name, amount in amounts.items()
    }
