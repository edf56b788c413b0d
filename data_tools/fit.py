"""Fit each language's score to its share in some runs, and solve for the best mixture."""

import argparse
import json
import logging
import math
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.run_folders import RUNS_HELP, run_folders
from data_tools.search import laws
from data_tools.search.evidence import Evidence, gathered
from data_tools.search.laws import Array, Law
from data_tools.search.optimum import Objective, best_shares
from data_tools.search.real_run import RealRun
from data_tools.sizes import non_negative, positive
from open_llama.command_line import config_at
from open_llama.config.loading import dump_yaml
from open_llama.console import table
from open_llama.errors import UserError, under_key
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS

logger = logging.getLogger("open_llama.fit")

_LOWEST_SHARE = 1e-3  # or a tenth of the lowest that was seen, if that is less


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help=f"{RUNS_HELP}; or key.path=value, for CONFIG")
    parser.add_argument("--config", type=Path, help="the real run, whose size sets a cap on each share")
    cap = f"that cap (default: the config's max_epochs, or {DEFAULT_MAX_EPOCHS})"
    parser.add_argument("--max-epochs", type=positive, metavar="E", help=cap)
    parser.add_argument("--objective", choices=("mean", "worst"), default="mean", help="default: %(default)s")
    parser.add_argument(
        "--weight", action="append", default=[], type=_weight, metavar="LANG=W", help="in the mean; the others have 1"
    )
    parser.add_argument("--metric", choices=("bpb", "loss"), default="bpb", help="default: %(default)s")
    parser.add_argument("--json", action="store_true")


@dataclass(frozen=True)
class Answer:
    evidence: Evidence
    errors: dict[Law, Array]
    law: Law
    objective: Objective
    shares: Array
    scores: dict[str, Array]  # predicted, by mixture
    epochs: Array | None
    over_cap: list[str]  # mixtures


def run(args: argparse.Namespace) -> None:
    if args.max_epochs and not args.config:
        raise UserError("--max-epochs needs --config, which gives the sizes")
    overrides = [word for word in args.runs if args.config and "=" in word and not os.path.exists(word)]
    folders = run_folders([Path(word) for word in args.runs if word not in overrides])
    evidence = gathered(folders, args.metric)
    objective, languages = _objective(args, evidence), evidence.languages
    if args.config:
        with under_key("--config"):
            real: RealRun | None = RealRun.of_config(config_at(args.config, overrides), languages, args.max_epochs)
    else:
        real = RealRun.like(folders[0], languages, evidence.tokens)
    answer = _answer(evidence, objective, real, capped=bool(args.config))
    _warn_of_extrapolation(answer)
    if real is None:
        logger.info("to compare with alpha, UniMax and proportional, give the sizes with --config")
    print(json.dumps(_as_json(answer)) if args.json else _as_text(answer, args.metric))


def _answer(evidence: Evidence, objective: Objective, real: RealRun | None, capped: bool) -> Answer:
    errors = laws.tried(evidence.shares, evidence.scores)
    law, ones = laws.best(errors), np.ones(len(evidence.languages))
    curves = law.curves(evidence.shares, evidence.scores)
    high = np.minimum(1, real.max_epochs / real.epochs(ones)) if real and capped else ones
    low = np.minimum(np.minimum(_LOWEST_SHARE, _range(evidence)[0] / 10), high / 2)
    best_run = min(range(len(evidence.scores)), key=lambda run: objective(evidence.scores[run]))
    uniform = ones / len(ones)
    shares = best_shares(curves, objective, low, high, np.array([uniform, evidence.shares[best_run]]))
    mixtures = {"fitted": shares, **(real.heuristics() if real else {}), "uniform": uniform}
    scores = {label: laws.predicted(curves, mixture) for label, mixture in mixtures.items()}
    over_cap = [label for label, mixture in mixtures.items() if (mixture > high * (1 + 1e-6)).any()]
    return Answer(evidence, errors, law, objective, shares, scores, real.epochs(shares) if real else None, over_cap)


def _weight(text: str) -> tuple[str, float]:
    name, equals, number = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError("has the form LANG=W")
    return name, non_negative(number)


def _objective(args: argparse.Namespace, evidence: Evidence) -> Objective:
    given = dict(args.weight)
    if args.objective == "worst":
        if given:
            raise UserError("--weight goes with the mean, not with --objective worst")
        return Objective("worst / its best", 1 / evidence.scores.min(0), worst=True)
    for name in given.keys() - evidence.languages:
        raise UserError(f"--weight: the runs have no language {name}, only {', '.join(evidence.languages)}")
    weights = np.array([given.get(name, 1.0) for name in evidence.languages])
    if not weights.any():
        raise UserError("--weight: every weight is zero")
    return Objective("weighted mean" if given else "mean", weights / weights.sum())


def _range(evidence: Evidence) -> tuple[Array, Array]:
    return np.where(evidence.shares > 0, evidence.shares, math.inf).min(0), evidence.shares.max(0)


def _warn_of_extrapolation(answer: Answer) -> None:
    outside = [
        f"{name} {share:.2%} (seen: {low:.2%} to {high:.2%})"
        for name, share, low, high in zip(
            answer.evidence.languages, answer.shares, *_range(answer.evidence), strict=True
        )
        if not low * 0.999 <= share <= high * 1.001
    ]
    if outside:
        logger.warning(
            "the answer lies outside the shares of the runs, where the law is untested: %s", "; ".join(outside)
        )


def _as_json(answer: Answer) -> dict[str, Any]:
    def named(values: Array) -> dict[str, float]:
        return dict(zip(answer.evidence.languages, values.tolist(), strict=True))

    return {
        "shares": named(answer.shares),
        "law": answer.law.name,
        "held_out_error": {law.name: laws.overall(errors) for law, errors in answer.errors.items()},
        "predicted": {label: named(scores) for label, scores in answer.scores.items()},
    }


def _as_text(answer: Answer, metric: str) -> str:
    languages = answer.evidence.languages
    tried = [
        (law.name + " (chosen)" * (law == answer.law), law.formula, f"{laws.overall(errors):.2%}")
        for law, errors in answer.errors.items()
    ]
    columns: dict[str, Sequence[str]] = {
        "language": [*languages, answer.objective.name],
        "share": [*(f"{share:.2%}" for share in answer.shares), ""],
        **({} if answer.epochs is None else {"epochs": [*(f"{each:.2f}" for each in answer.epochs), ""]}),
        "error": [*(f"{each:.2%}" for each in answer.errors[answer.law]), ""],
        **{label: [f"{x:.4f}" for x in (*each, answer.objective(each))] for label, each in answer.scores.items()},
    }
    weights = {name: float(f"{share:.5g}") for name, share in zip(languages, answer.shares, strict=True)}
    block = dump_yaml({"mixture": {"policy": "weights", "weights": weights}}).rstrip()
    return "\n\n".join(
        [
            table(("law", "of share s", "leave-one-run-out error"), tried, labels=2),
            f"Predicted {metric}, for the model and the tokens of these {len(answer.evidence.shares)} runs:",
            table(list(columns), list(zip(*columns.values(), strict=True))),
            *([f"Over the cap on epochs: {', '.join(answer.over_cap)}."] if answer.over_cap else []),
            "# Under data, in place of its mixture:\n" + textwrap.indent(block, "  "),
        ]
    )
