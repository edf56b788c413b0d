"""The commands that choose a mixture: plan, sweep and fit."""

import argparse
import json
import logging
import os
import shlex
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from data_tools.commands.arguments import RUNS_HELP, SIZES_HELP, add_config, non_negative, positive, read_sizes
from open_llama.console import table
from open_llama.errors import UserError, under_key
from open_llama.mixture.plan import Amount, MixturePlan, Period, cells, warn_of_repeats
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS, alpha_shares, normalised, sources_by_language, unimax_shares

if TYPE_CHECKING:
    from data_tools.search.laws import Array
    from data_tools.search.solution import Solution
    from data_tools.search.sweep import Sweep
    from open_llama.evaluation.metrics import LanguageMetric

logger = logging.getLogger("open_llama.mixture")

_MOST_RUNS = 1000  # Slurm's usual limit for an array


def plan_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, optional=True)
    parser.add_argument("--alpha", nargs="+", action="extend", type=non_negative, metavar="A", help="alphas to compare")
    parser.add_argument("--json", action="store_true")
    sizes = parser.add_argument_group("instead of CONFIG")
    sizes.add_argument("--sizes", type=Path, metavar="FILE", help=SIZES_HELP)
    sizes.add_argument("--policy", choices=("proportional", "alpha", "unimax"), help="default: alpha if one is given")
    sizes.add_argument("--budget", type=positive, metavar="B", help="how much is trained, in the unit of the sizes")
    sizes.add_argument("--max-epochs", type=positive, metavar="E", help=f"for unimax (default: {DEFAULT_MAX_EPOCHS})")


def plan(args: argparse.Namespace) -> None:
    """Show the share, tokens and epochs that a mixture gives, without training."""
    if (args.config is None) == (args.sizes is None):
        raise UserError("give either CONFIG or --sizes")
    if args.sizes:
        _plan_sizes(args)
    elif args.policy or args.budget or args.max_epochs:
        raise UserError("--policy, --budget and --max-epochs go with --sizes; with CONFIG, override data.mixture")
    else:
        _plan_config(args)


def _plan_sizes(args: argparse.Namespace) -> None:
    policy = args.policy or ("alpha" if args.alpha else "proportional")
    if (policy == "alpha") != bool(args.alpha):
        raise UserError("--alpha and --policy alpha need each other")
    if (policy == "unimax" and not args.budget) or (policy != "unimax" and args.max_epochs):
        raise UserError("--policy unimax needs --budget, and only it takes --max-epochs")
    sizes = read_sizes(args.sizes)
    if policy == "alpha":
        mixtures = {f"alpha {alpha:g}": alpha_shares(sizes, alpha) for alpha in args.alpha}
    elif policy == "unimax":
        mixtures = {policy: unimax_shares(sizes, args.budget, args.max_epochs or DEFAULT_MAX_EPOCHS)}
    else:
        mixtures = {policy: normalised(sizes)}

    columns = {"name": list(sizes), "size": [f"{size:,.15g}" for size in sizes.values()]}
    for label, shares in mixtures.items():
        columns[label] = [f"{share:.2%}" for share in shares.values()]
        if args.budget:
            epochs = {name: share * args.budget / sizes[name] for name, share in shares.items()}
            columns[f"epochs ({label})"] = [f"{count:.2f}" for count in epochs.values()]
            warn_of_repeats(epochs, f"{label}: ")
    figures = {label: {"shares": shares} for label, shares in mixtures.items()}
    print(_plans_json(figures) if args.json else _table_of_columns(columns))


def _plan_config(args: argparse.Namespace) -> None:
    from data_tools.planning import mixture_plans
    from open_llama.command_line import config_at

    results = mixture_plans(config_at(args.config, args.overrides), args.alpha, Path(args.config).expanduser())
    for label, planned in results.items():
        planned.warn(f"{label}: " if args.alpha else "")
    if args.json:
        print(_plans_json({label: _plan_figures(planned) for label, planned in results.items()}))
    elif len(results) > 1:
        print(_side_by_side(results))
    else:
        [planned] = results.values()
        print(planned.describe())
        if planned.steps and (len(planned.stages) > 1 or planned.whole.languages.keys() != planned.sizes.keys()):
            print("\n" + _by_stage(planned))


def _side_by_side(results: Mapping[str, MixturePlan]) -> str:
    """Return a table with each language's share and epochs under every plan."""
    columns: dict[str, list[str]] = {}
    for label, planned in results.items():
        amounts = planned.whole.languages
        shares, _, epochs = zip(*(cells(amount, bool(planned.steps)) for amount in amounts.values()), strict=True)
        columns |= {"language": list(amounts), label: list(shares), f"epochs ({label})": list(epochs)}
    return _table_of_columns(columns)


def _by_stage(planned: MixturePlan) -> str:
    """Return a table of the share, tokens and epochs in every stage that the run reaches, by language and source."""
    sources = sources_by_language(planned.language_of)
    lines, divided = [], len(sources) < len(planned.language_of)
    for period in (period for period in planned.periods if period.steps):
        steps = f"{period.start_step} to {period.start_step + period.steps - 1}"
        for language, amount in period.languages.items():
            own = sources[language]
            lines.append((steps, language, *["all" if len(own) > 1 else own[0]] * divided, *cells(amount)))
            lines += [(steps, language, name, *cells(period.sources[name])) for name in own if len(own) > 1]
    return table(("steps", "language", *["source"] * divided, *Amount._fields), lines, labels=2 + divided)


def _plan_figures(planned: MixturePlan) -> dict[str, object]:
    def figures(amounts: Mapping[str, Amount]) -> dict[str, object]:
        keys = ("shares", "tokens", "epochs") if planned.steps else ("shares",)
        return {key: {name: amount[index] for name, amount in amounts.items()} for index, key in enumerate(keys)}

    def period(part: Period) -> dict[str, object]:
        of_sources = figures(part.sources) | {"token_shares": planned.token_shares(part.sources)}
        return {"start_step": part.start_step, **of_sources, "languages": figures(part.languages)}

    sizes = {name: size.tokens for name, size in planned.sizes.items()}
    measured = {"sizes": sizes, "tokens_cut": planned.cut, "rough": [n for n, s in planned.sizes.items() if s.rough]}
    return (
        period(planned.whole)
        | measured
        | {"regularised": planned.regularised, "stages": list(map(period, planned.periods))}
    )


def _plans_json(results: Mapping[str, object]) -> str:
    if len(results) == 1:
        return json.dumps(*results.values())
    return json.dumps({"alphas": {label.removeprefix("alpha "): result for label, result in results.items()}})


def _table_of_columns(columns: Mapping[str, Sequence[str]]) -> str:
    return table(list(columns), list(zip(*columns.values(), strict=True)))


def sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, "a training config with a small model")
    parser.add_argument("--runs", type=int, default=12, metavar="N", help="default: %(default)s")
    parser.add_argument("--budget", type=positive, metavar="TOKENS", help="of all runs; default: max_steps for each")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: training.output_dir, then -sweep")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--slurm", metavar="OPTIONS", help="submit an array, with these options of sbatch in one string")
    how.add_argument("--write-only", action="store_true", help="write the configs, and train nothing")


def sweep(args: argparse.Namespace) -> None:
    """Train small runs on a designed set of mixtures, for `fit`. The same command again continues."""
    from data_tools.search.laws import FEWEST_RUNS
    from data_tools.search.sweep import Sweep
    from open_llama.command_line import config_at

    started = time.time()
    if not FEWEST_RUNS <= args.runs <= _MOST_RUNS:
        raise UserError(f"--runs: must be from {FEWEST_RUNS} to {_MOST_RUNS:,}")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("a sweep trains on one device; to use more, launch the configs that --write-only writes")
    config = config_at(args.config, args.overrides)
    folder = (args.output or Path(f"{os.path.abspath(config.output_dir)}-sweep")).expanduser().absolute()
    opened = Sweep.open(folder, config, args.runs, args.budget)
    left = {number: opened.write_config(number) for number in range(args.runs) if not opened.finished(number)}
    print(_design_table(opened), flush=True)
    if args.write_only:
        logger.info("the configs are in %s", folder / "configs")
    elif left and args.slurm is not None:
        opened.submit(left, args.slurm)
    elif opened.train(left, started):
        logger.info("all runs are finished; next: open-llama fit %s", shlex.quote(str(folder)))


def _design_table(sweep: "Sweep") -> str:
    design = sweep.design
    shares = {name: [mixture[name] for mixture in design.mixtures] for name in design.mixtures[0]}
    lines = [(name, f"{min(each):.2%}", f"{max(each):.2%}") for name, each in shares.items()]
    runs, tokens = len(design.mixtures), design.steps * design.batch_size * sweep.config.data.seq_length
    total = f"{runs} runs of {design.steps:,} steps and {tokens:,} tokens: {runs * tokens:,} in all"
    return f"{table(('language', 'lowest share', 'highest'), lines)}\n{total}"


def fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help=f"{RUNS_HELP}; or key.path=value, for CONFIG")
    parser.add_argument("--config", type=Path, help="the real run, whose size sets a cap on each share")
    cap = f"that cap (default: the config's max_epochs, or {DEFAULT_MAX_EPOCHS})"
    parser.add_argument("--max-epochs", type=positive, metavar="E", help=cap)
    parser.add_argument("--objective", choices=("mean", "worst"), default="mean", help="default: %(default)s")
    parser.add_argument(
        "--weight", action="append", default=[], type=_weight, metavar="LANG=W", help="in the mean; the others have 1"
    )
    parser.add_argument("--metric", choices=sorted(_fitted_metrics()), default="bpb", help="default: %(default)s")
    parser.add_argument("--json", action="store_true")


def fit(args: argparse.Namespace) -> None:
    """Fit each language's score to its share in some runs, and solve for the best mixture."""
    from data_tools.folders import run_folders
    from data_tools.search.evidence import read_evidence
    from data_tools.search.solution import RealRun, objective_of, solve
    from open_llama.command_line import config_at

    if args.max_epochs and not args.config:
        raise UserError("--max-epochs needs --config, which gives the sizes")
    overrides = [word for word in args.runs if args.config and "=" in word and not os.path.exists(word)]
    folders = run_folders([Path(word) for word in args.runs if word not in overrides])
    evidence = read_evidence(folders, _fitted_metrics()[args.metric])
    objective, languages = objective_of(evidence, dict(args.weight), args.objective == "worst"), evidence.languages
    if args.config:
        with under_key("--config"):
            real: RealRun | None = RealRun.of_config(config_at(args.config, overrides), languages, args.max_epochs)
    else:
        real = RealRun.of_proxy(folders[0], languages, evidence.tokens)
    solution = solve(evidence, objective, real, capped=bool(args.config))
    if real is None:
        logger.info("to compare with alpha, UniMax and proportional, give the sizes with --config")
    print(json.dumps(_solution_figures(solution)) if args.json else _solution_text(solution, args.metric))


def _fitted_metrics() -> dict[str, "LanguageMetric"]:
    from open_llama.evaluation.metrics import LANGUAGE_METRICS

    return {metric.name: metric for metric in LANGUAGE_METRICS if metric.better == "lower"}


def _weight(text: str) -> tuple[str, float]:
    name, equals, number = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError("has the form LANG=W")
    return name, non_negative(number)


def _solution_figures(solution: "Solution") -> dict[str, object]:
    def named(values: "Array") -> dict[str, float]:
        return dict(zip(solution.evidence.languages, values.tolist(), strict=True))

    return {
        "shares": named(solution.shares),
        "law": solution.law.name,
        "held_out_error": {law.name: error for law, error in solution.overall_errors.items()},
        "predicted": {label: named(scores) for label, scores in solution.scores.items()},
    }


def _solution_text(solution: "Solution", metric: str) -> str:
    from open_llama.config.loading import dump_yaml

    languages = solution.evidence.languages
    tried = [
        (law.name + " (chosen)" * (law == solution.law), law.formula, f"{error:.2%}")
        for law, error in solution.overall_errors.items()
    ]
    columns: dict[str, Sequence[str]] = {
        "language": [*languages, solution.objective.name],
        "share": [*(f"{share:.2%}" for share in solution.shares), ""],
        **({} if solution.epochs is None else {"epochs": [*(f"{each:.2f}" for each in solution.epochs), ""]}),
        "error": [*(f"{each:.2%}" for each in solution.errors), ""],
        **{label: [f"{x:.4f}" for x in (*each, solution.objective(each))] for label, each in solution.scores.items()},
    }
    weights = {name: float(f"{share:.5g}") for name, share in zip(languages, solution.shares, strict=True)}
    block = dump_yaml({"mixture": {"policy": "weights", "weights": weights}}).rstrip()
    return "\n\n".join(
        [
            table(("law", "of share s", "leave-one-run-out error"), tried, labels=2),
            f"Predicted {metric}, for the model and the tokens of these {len(solution.evidence.shares)} runs:",
            _table_of_columns(columns),
            *([f"Over the cap on epochs: {', '.join(solution.over_cap)}."] if solution.over_cap else []),
            "# Under data, in place of its mixture:\n" + textwrap.indent(block, "  "),
        ]
    )
