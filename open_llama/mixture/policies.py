"""Mixture policies, which turn the sizes of the sources into each language's share, and divide it among its sources.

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


def sources_by_language(languages: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the sources of each language, given the language of each source."""
    sources: dict[str, list[str]] = {}
    for name, language in languages.items():
        sources.setdefault(language, []).append(name)
    return sources


def with_company(languages: Mapping[str, str]) -> list[str]:
    """Return the sources whose language has others too. Each has scores and a token count of its own."""
    sources = sources_by_language(languages)
    return [name for name, language in languages.items() if len(sources[language]) > 1]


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
    source_weights: Mapping[str, float | None]  # as they are in this stage
    weighted: bool  # whether the sources' own keys have any weight above 0
    cap: float | None  # the `max_epochs` that was given last

    @property
    def policy(self) -> str:
        """The name of the policy: the one that is given, or else the first whose own key is set."""
        implied = (name for name, each in POLICIES.items() if each.key and getattr(self.mixture, each.key) is not None)
        return self.mixture.policy or next(implied, "weights" if self.weighted else "proportional")

    @property
    def needs_budget(self) -> bool:
        """Whether the shares depend on the number of rows to train."""
        return POLICIES[self.policy].needs_budget or self.cap is not None

    def check_weights(self) -> None:
        """Refuse source weights that cannot divide their language's share."""
        kept = {name: weight for name, weight in self.source_weights.items() if weight != 0}
        weighted = {self.languages[name]: name for name, weight in kept.items() if weight}
        for name in (name for name, weight in kept.items() if weight is None and self.languages[name] in weighted):
            raise UserError(
                f"data.sources.{name}.weight: required{f' from step {self.start_step} on' * bool(self.start_step)}, "
                f"because {weighted[self.languages[name]]} has one. Give all sources of a language one, or none"
            )

    def shares(self, sizes: Sizes, rows: float) -> Shares:
        """Return each source's share, for a stage that trains on so many rows. The cap on epochs comes later.

        A language gains nothing by being cut into several sources.
        """
        self.check_weights()
        policy, kept = POLICIES[self.policy], [name for name in sizes if self.source_weights[name] != 0]
        amounts = {name: policy.measure(sizes[name]) for name in kept}
        largest = max(self.source_weights[name] or 0 for name in self.source_weights) or 1  # so that no sum overflows
        parts = {name: (self.source_weights[name] or 0) / largest or amounts[name] for name in kept}
        totals, whole = self.by_language(amounts), self.by_language(parts)
        shares = policy.shares(self, totals, rows) if kept else {}
        if not any(shares.values()):
            raise UserError("every source has a weight of zero")
        languages = {name: self.languages[name] for name in kept}
        divided = {name: shares.get(each, 0) * (parts[name] / whole[each]) for name, each in languages.items()}
        return dict.fromkeys(sizes, 0.0) | divided

    def by_language(self, amounts: Mapping[str, float]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for name, amount in amounts.items():
            totals[self.languages[name]] += amount
        return totals


@dataclass(frozen=True)
class Policy:
    shares: Callable[[ConfiguredStage, Mapping[str, float], float], Shares]  # from the languages' sizes, and the rows
    key: str | None = None  # of `Mixture`. Setting it chooses the policy.
    check: Callable[[ConfiguredStage], None] = lambda stage: None  # raises ValueError while the config is loaded
    needs_budget: bool = False  # whether the shares depend on the number of rows to train
    measure: Callable[[Size], float] = lambda size: size.tokens


def _proportional(stage: ConfiguredStage, sizes: Mapping[str, float], rows: float) -> Shares:
    return normalised(sizes)


def _alpha(stage: ConfiguredStage, sizes: Mapping[str, float], rows: float) -> Shares:
    return alpha_shares(sizes, stage.mixture.alpha or 0)


def _check_alpha(stage: ConfiguredStage) -> None:
    if stage.mixture.alpha is None:
        raise ValueError(f"{stage.key}.alpha: required by the alpha policy (0.3 is a common choice)")


def _unimax(stage: ConfiguredStage, sizes: Mapping[str, float], rows: float) -> Shares:
    return unimax_shares(sizes, rows, stage.cap or DEFAULT_MAX_EPOCHS, " rows")


def _weighted(stage: ConfiguredStage, sizes: Mapping[str, float], rows: float) -> Shares:
    given = stage.mixture.weights or stage.by_language(normalised({n: w or 0 for n, w in stage.source_weights.items()}))
    weights = {language: given.get(language, 0) for language in sizes}
    return normalised(weights) if any(weights.values()) else weights


def _check_weights(stage: ConfiguredStage) -> None:
    key, weights, languages = f"{stage.key}.weights", stage.mixture.weights, stage.languages.values()
    for language in weights or ():
        if language not in languages:
            raise ValueError(unknown_key(key, language, dict.fromkeys(languages)))
    for name, weight in stage.source_weights.items():
        if weights is None and weight is None:
            raise ValueError(
                f"data.sources.{name}.weight: the weights policy needs one for every source. To weigh only the sources "
                "within a language, give data.mixture another policy"
            )
    if not any((stage.source_weights if weights is None else weights).values()):
        raise ValueError(f"{'data.sources.*.weight' if weights is None else key}: every weight is zero")


POLICIES = {
    "alpha": Policy(_alpha, "alpha", _check_alpha),
    "weights": Policy(_weighted, "weights", _check_weights),
    # UniMax limits epochs, so it measures a source by the rows that one epoch yields.
    "unimax": Policy(_unimax, "max_epochs", needs_budget=True, measure=lambda size: size.epoch_rows),
    "proportional": Policy(_proportional),
    "shards": Policy(_proportional, measure=lambda size: size.shards or 0),
}


def ignored_keys(stages: Sequence[ConfiguredStage]) -> list[str]:
    """Return the keys that are set but that no stage's policy reads."""
    ignored = (
        f"{stage.key}.{policy.key}"
        for stage in stages
        for name, policy in POLICIES.items()
        if policy.key not in (None, "max_epochs") and getattr(stage.mixture, policy.key or "") is not None
        if stage.policy != name
    )
    return list(dict.fromkeys(ignored))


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
