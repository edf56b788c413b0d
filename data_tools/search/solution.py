"""The best mixture by the fitted laws, within the cap on epochs of the run that it is meant for."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_tools.planning import mixture_plan
from data_tools.search.evidence import Evidence
from data_tools.search.laws import Array, Law, Objective, best_law, best_shares, errors_by_law, overall_error, predicted
from open_llama.checkpoints.folder import RunFolder
from open_llama.config.schema import Config, FromScratch, TrainedTokenizer
from open_llama.data.data_plan import PLAN_FILE
from open_llama.errors import UserError
from open_llama.mixture.plan import MixturePlan
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS, alpha_shares, unimax_shares

logger = logging.getLogger("open_llama.fit")


_LOWEST_SHARE = 1e-3  # or a tenth of the lowest share in the runs, if that is less


@dataclass(frozen=True)
class Solution:
    evidence: Evidence
    overall_errors: dict[Law, float]  # on held-out runs, of every law that was tried
    law: Law
    errors: Array  # of that law, by language
    objective: Objective
    shares: Array
    scores: dict[str, Array]  # predicted, for the fitted mixture and those that it is compared with
    epochs: Array | None
    over_cap: list[str]  # the mixtures that exceed the cap on epochs


def solve(evidence: Evidence, objective: Objective, real: "RealRun | None", capped: bool) -> Solution:
    """Fit the laws and return the best shares. With `capped`, no language exceeds the `max_epochs` of `real`."""
    errors = errors_by_law(evidence.shares, evidence.scores)
    law, ones = best_law(errors), np.ones(len(evidence.languages))
    curves = law.curves(evidence.shares, evidence.scores)
    high = np.minimum(1, real.max_epochs / real.epochs(ones)) if real and capped else ones
    low = np.minimum(np.minimum(_LOWEST_SHARE, evidence.share_range[0] / 10), high / 2)
    best_run = min(range(len(evidence.scores)), key=lambda run: objective(evidence.scores[run]))
    uniform = ones / len(ones)
    shares = best_shares(curves, objective, low, high, np.array([uniform, evidence.shares[best_run]]))
    _warn_of_extrapolation(evidence, shares)
    mixtures = {"fitted": shares, **(real.heuristics() if real else {}), "uniform": uniform}
    scores = {label: predicted(curves, mixture) for label, mixture in mixtures.items()}
    over_cap = [label for label, mixture in mixtures.items() if (mixture > high * (1 + 1e-6)).any()]
    overall, epochs = {each: overall_error(errors[each]) for each in errors}, real.epochs(shares) if real else None
    return Solution(evidence, overall, law, errors[law], objective, shares, scores, epochs, over_cap)


def objective_of(evidence: Evidence, given: Mapping[str, float], worst: bool) -> Objective:
    """Return the mean of the scores under the `given` weights, or the worst score relative to its language's best."""
    if worst:
        if given:
            raise UserError("--weight goes with the mean, not with --objective worst")
        return Objective("worst / its best", 1 / evidence.scores.min(0), worst=True)
    for name in given.keys() - evidence.languages:
        raise UserError(f"--weight: the runs have no language {name}, only {', '.join(evidence.languages)}")
    weights = np.array([given.get(name, 1.0) for name in evidence.languages])
    if not weights.any():
        raise UserError("--weight: every weight is zero")
    return Objective("weighted mean" if given else "mean", weights / weights.sum())


def _warn_of_extrapolation(evidence: Evidence, shares: Array) -> None:
    outside = [
        f"{name} {share:.2%} (seen: {low:.2%} to {high:.2%})"
        for name, share, low, high in zip(evidence.languages, shares, *evidence.share_range, strict=True)
        if not low * 0.999 <= share <= high * 1.001
    ]
    if outside:
        logger.warning(
            "the answer lies outside the shares of the runs, where the law is untested: %s", "; ".join(outside)
        )


@dataclass(frozen=True)
class RealRun:
    """The run that a mixture is chosen for: how much of each language it has, and how much it trains."""

    tokens: dict[str, float]  # by language
    epoch_rows: dict[str, float]  # in one epoch, by language
    rows: float  # to be trained
    max_epochs: float

    @classmethod
    def of_config(cls, config: Config, languages: Sequence[str], max_epochs: float | None) -> "RealRun":
        own = config.data.source_languages
        if missing := [name for name in languages if name not in own]:
            raise UserError(f"it lacks {', '.join(missing)}, which the runs trained")
        if missing := [name for name in own if name not in languages]:
            raise UserError(f"it has {', '.join(missing)}, which no run trained")
        if config.training.keys().isdisjoint({"max_steps", "max_tokens"}):
            raise UserError("training.max_steps: required, because it decides the epochs")
        if config.data.stages:
            logger.warning("data.stages: the answer and its epochs are for a run with one mixture, so remove them")
        if isinstance(config.tokenizer, TrainedTokenizer) and isinstance(config.model, FromScratch):
            logger.warning(
                "tokenizer.train: a new mixture trains another tokenizer, which changes the sizes and may break the "
                "cap. Name a fixed one, such as the sweep's DIR/tokenizer, both here and in the run"
            )
        mixture = mixture_plan(config)
        steps = mixture.steps or 0
        run = cls._of(mixture, languages, steps * mixture.batch_size, max_epochs or config.data.mixture.max_epochs)
        if (needed := run.rows / sum(run.epoch_rows.values())) > run.max_epochs * (1 + 1e-9):
            raise UserError(
                f"training.max_steps: {steps:,} steps need more than {run.max_epochs:g} epochs of every language; "
                f"lower it, or allow {math.ceil(100 * needed) / 100:g} epochs with --max-epochs"
            )
        return run

    @classmethod
    def of_proxy(cls, folder: Path, languages: Sequence[str], tokens: float) -> "RealRun | None":
        """Return a run of the size of the small one in `folder`, or None if no plan there gives the sizes."""
        if not (folder / PLAN_FILE).exists():
            return None
        plan = RunFolder(folder).plan()
        if not set(languages) <= {source.language for source in plan.sources}:
            return None
        return cls._of(plan.mixture_plan(None), languages, tokens / plan.seq_length, None)

    @classmethod
    def _of(cls, mixture: MixturePlan, languages: Sequence[str], rows: float, max_epochs: float | None) -> "RealRun":
        sizes = {
            language: [size for name, size in mixture.sizes.items() if mixture.language_of[name] == language]
            for language in languages
        }
        tokens = {language: sum(size.tokens for size in each) for language, each in sizes.items()}
        epoch_rows = {language: sum(size.epoch_rows for size in each) for language, each in sizes.items()}
        return cls(tokens, epoch_rows, rows, max_epochs or DEFAULT_MAX_EPOCHS)

    def epochs(self, shares: Array) -> Array:
        return shares * self.rows / np.array(list(self.epoch_rows.values()))

    def heuristics(self) -> dict[str, Array]:
        """Return by name the usual mixtures, which the fitted one is compared with."""
        mixtures = {"alpha 0.3": alpha_shares(self.tokens, 0.3)}
        if self.rows <= self.max_epochs * sum(self.epoch_rows.values()):
            mixtures["UniMax"] = unimax_shares(self.epoch_rows, self.rows, self.max_epochs)
        mixtures["proportional"] = alpha_shares(self.tokens, 1)
        return {label: np.array(list(shares.values())) for label, shares in mixtures.items()}
