"""The shares and scores of finished runs, read from their `metrics.jsonl`. Runs that cannot be compared are refused."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_tools.search.laws import FEWEST_RUNS, Array
from open_llama.checkpoints.folder import CONFIG_FILE, RunFolder
from open_llama.errors import UserError
from open_llama.evaluation.metrics import BPB, LOSS, TOKENS, LanguageMetric, language_scores
from open_llama.evaluation.metrics_file import Line, by_language, read_metrics

logger = logging.getLogger("open_llama.fit")

_RESUME_HINT = ". A stopped run or sweep continues with the command that began it"
_BUDGET_TOLERANCE = 0.01
_LEAST_SPREAD = 1.2  # of a language's highest share over its lowest, or the same for all others together


@dataclass(frozen=True)
class Evidence:
    languages: list[str]
    shares: Array  # (runs, languages)
    scores: Array  # (runs, languages)
    tokens: float  # that one run trained

    @property
    def share_range(self) -> tuple[Array, Array]:
        """Return each language's lowest and highest share in the runs that trained it."""
        return np.where(self.shares > 0, self.shares, math.inf).min(0), self.shares.max(0)


@dataclass(frozen=True)
class _Result:
    folder: Path
    trained: dict[str, float]  # tokens by language
    scores: Line

    def validation(self, language: str) -> tuple[float | None, float | None]:
        """Return the tokens and the bytes of the language's validation set. The bytes follow from its two scores."""
        loss, bpb, tokens = (self.scores.get(metric.key(language)) for metric in (LOSS, BPB, TOKENS))
        return tokens, loss * tokens / math.log(2) / bpb if loss and bpb and tokens else None


def read_evidence(folders: Sequence[Path], metric: LanguageMetric) -> Evidence:
    if len(folders) < FEWEST_RUNS:
        raise UserError(
            f"too few runs: a law and its error need at least {FEWEST_RUNS}, and there are {len(folders)}{_RESUME_HINT}"
        )
    results = list(map(_read_result, folders))
    languages = list(dict.fromkeys(name for each in results for name, tokens in each.trained.items() if tokens))
    if len(languages) < 2:
        raise UserError("there is no mixture to fit: the runs trained fewer than two languages")
    for result in results:
        _check_scores(result, languages, metric)
    for result in results[1:]:
        _check_comparable(results[0], result, languages)
    _warn_of_other_models(folders)
    if untrained := [name for name in by_language(results[0].scores, metric.key("{}")) if name not in languages]:
        logger.warning("no run trained %s, so the fit leaves that out", ", ".join(untrained))

    tokens = np.array([[each.trained.get(name, 0) for name in languages] for each in results], dtype=float)
    shares = tokens / tokens.sum(1, keepdims=True)
    for name, column in zip(languages, shares.T, strict=True):
        if len(seen := column[column > 0]) < FEWEST_RUNS:
            raise UserError(f"too few runs trained {name}: {len(seen)}, and its law needs {FEWEST_RUNS}")
        if seen.max() < _LEAST_SPREAD * seen.min() and 1 - seen.min() < _LEAST_SPREAD * (1 - seen.max()):
            raise UserError(
                f"the mixtures do not differ enough: the share of {name} is from {seen.min():.2%} to {seen.max():.2%} "
                "in every run. `open-llama sweep` designs runs that differ"
            )
    scores = np.array([[each.scores[metric.key(name)] for name in languages] for each in results], dtype=float)
    return Evidence(languages, shares, scores, tokens.sum(1).mean())


def _read_result(folder: Path) -> _Result:
    lines = read_metrics(folder)
    scored = [line for line in lines if any(by_language(line, each.key("{}")) for each in language_scores())]
    logs = [line for line in lines if by_language(line, "tokens_seen_{}")]
    if not (scored and logs):
        raise UserError(f"{folder} has no {'token counts' if scored else 'validation scores'} yet{_RESUME_HINT}")
    if scored[-1]["step"] < logs[-1]["step"]:
        step = logs[-1]["step"]
        raise UserError(
            f"{folder} is unfinished: it has trained to step {step}, and has no scores of that step{_RESUME_HINT}"
        )
    trained = by_language(logs[-1], "tokens_seen_{}")
    if not all(isinstance(tokens, int | float) and 0 <= tokens < math.inf for tokens in trained.values()):
        raise UserError(f"{folder}: its last token counts are not all numbers")
    return _Result(folder, trained, scored[-1])


def _check_scores(result: _Result, languages: Sequence[str], metric: LanguageMetric) -> None:
    for name in languages:
        score = result.scores.get(metric.key(name))
        if score is None and LOSS.key(name) in result.scores:
            raise UserError(f"{result.folder} has no {metric.label} for {name}; fit its loss with --metric loss")
        if score is None:
            raise UserError(f"{result.folder} has no validation set for {name}, and every language needs the same one")
        if not (isinstance(score, int | float) and 0 < score < math.inf):
            raise UserError(f"{result.folder}: {metric.key(name)} is {score}; leave that run out")


def _check_comparable(first: _Result, other: _Result, languages: Sequence[str]) -> None:
    """Refuse two runs that differ in their validation sets, their tokenizers or their numbers of tokens."""
    pair = f"{first.folder} and {other.folder}"
    for name in languages:
        (tokens, size), (other_tokens, other_size) = first.validation(name), other.validation(name)
        if tokens != other_tokens:
            same_text = size and other_size and math.isclose(size, other_size, rel_tol=1e-5)
            cause = "tokenizers" if same_text else "validation sets, and perhaps tokenizers"
            raise UserError(f"{pair} have different {cause}: {name} is scored on {tokens} and {other_tokens} tokens")
    budgets = sum(first.trained.values()), sum(other.trained.values())
    if not math.isclose(*budgets, rel_tol=_BUDGET_TOLERANCE):
        raise UserError(
            f"{pair} have different budgets, or one is unfinished: {budgets[0]:,} and {budgets[1]:,} tokens"
        )


def _warn_of_other_models(folders: Sequence[Path]) -> None:
    models = {each: RunFolder(each).saved_config().model for each in folders if (each / CONFIG_FILE).exists()}
    first = next(iter(models), None)
    if first and (other := next((each for each in models if models[each] != models[first]), None)):
        logger.warning("%s and %s trained different models, which the fit puts down to their mixtures", first, other)
