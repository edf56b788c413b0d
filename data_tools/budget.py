"""Decide how much of each language to keep, so that a corpus fits a total."""

import argparse
import json
import logging
import math
from pathlib import Path

from data_tools.sizes import SIZES_HELP, non_negative, positive, read_sizes
from open_llama.console import table
from open_llama.errors import UserError
from open_llama.mixture.budget import bigscience_budget, clipped_budget

logger = logging.getLogger("open_llama.budget")
_RULES = {"clip": clipped_budget, "bigscience": bigscience_budget}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", type=Path, required=True, metavar="FILE", help=SIZES_HELP)
    parser.add_argument("--total", type=positive, required=True, metavar="T", help="what to keep in all, in that unit")
    parser.add_argument("--alpha", type=non_negative, required=True, metavar="A", help="amounts follow size ** A")
    parser.add_argument("--min", type=non_negative, default=0, metavar="LO", help="the floor for a language")
    parser.add_argument("--max", type=positive, default=math.inf, metavar="HI", help="the ceiling for a language")
    parser.add_argument("--rule", choices=_RULES, default="clip", help="bigscience reproduces that project's corpus")
    parser.add_argument("--json", action="store_true", help='print {"keep": {name: size}}')


def run(args: argparse.Namespace) -> None:
    if args.min > args.max:
        raise UserError(f"--min: {args.min:g} is above --max")
    sizes = read_sizes(args.sizes)
    keep = _RULES[args.rule](sizes, args.total, args.alpha, args.min, args.max)
    total = sum(keep.values())
    if not math.isclose(total, args.total, rel_tol=1e-6):
        logger.warning("this rule keeps %.10g, not the total of %.10g", total, args.total)
    if above := [name for name, amount in keep.items() if amount > args.max * (1 + 1e-9)]:
        logger.warning("this rule exceeds --max for: %s", ", ".join(above))
    if args.json:
        print(json.dumps({"keep": keep}))
        return
    lines = [*((name, sizes[name], keep[name]) for name in sizes), ("total", sum(sizes.values()), total)]
    rows = [
        (name, f"{size:,.2f}", f"{kept:,.2f}", f"{kept / size:.1%}", f"{kept / total:.2%}")
        for name, size, kept in lines
    ]
    print(table(("language", "size", "keep", "of its size", "share"), rows))
