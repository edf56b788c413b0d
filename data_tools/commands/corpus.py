"""The commands that prepare a corpus and inspect it: prepare, download, sample, tokenize, budget, stats and verify."""

import argparse
import json
import logging
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from data_tools.commands.arguments import (
    SIZES_HELP,
    add_config,
    add_overrides,
    count,
    non_negative,
    positive,
    read_sizes,
)
from data_tools.preparation.budget import RULES, Amounts
from open_llama.console import table
from open_llama.errors import UserError

if TYPE_CHECKING:
    from data_tools.preparation.config import Stage

logger = logging.getLogger("open_llama.prepare")

_READ_BYTES = 1_000_000_000
_COUNTS = ("documents", "text_bytes", "tokens", "disk_bytes")
_Figures = Mapping[str, int | None]  # of a folder, with None for what is not known


def stage_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a corpus config; overrides alone may stand for it")
    add_overrides(parser)
    parser.add_argument("--output", metavar="DIR", help="short for corpus.output_dir=DIR")
    parser.add_argument("--max-documents", type=int, metavar="N", help="only the first N documents of each source")
    parser.add_argument("--rehearse", action="store_true", help="try it on two tiny languages, in DIR/rehearsal")


def prepare(args: argparse.Namespace) -> None:
    """Run download, sample and tokenize for a whole corpus. After any stop, the same command continues."""
    _run_stages(args, ["download", "sample", "tokenize"])


def download(args: argparse.Namespace) -> None:
    """Fetch a corpus's shards and tokenizer: the only stage that needs the network."""
    _run_stages(args, ["download"])


def sample(args: argparse.Namespace) -> None:
    """Shuffle each source, cut it to its budget, and set its validation documents aside."""
    _run_stages(args, ["sample"])


def tokenize(args: argparse.Namespace) -> None:
    """Write a token folder for each source, and a config that trains on them."""
    _run_stages(args, ["tokenize"])


def _run_stages(args: argparse.Namespace, stages: Sequence["Stage"]) -> None:
    from data_tools.preparation.config import dry_run_config, load_corpus_config
    from data_tools.preparation.inspection import folder_figures
    from data_tools.preparation.pipeline import run_stages
    from data_tools.preparation.tokenizing import RUN_FILE

    if args.config is None:
        raise UserError("give a CONFIG, or its keys as key.path=value")
    if args.max_documents is not None and args.max_documents < 1:
        raise UserError("--max-documents: must be 1 or more")
    only_overrides = "=" in args.config and not os.path.exists(args.config)
    overrides = [args.config, *args.overrides] if only_overrides else list(args.overrides)
    overrides += [f"corpus.output_dir={json.dumps(args.output, ensure_ascii=False)}"] if args.output else []
    config = load_corpus_config(None if only_overrides else Path(args.config), overrides)
    if args.max_documents:
        config = config.with_max_documents(args.max_documents)
    if args.rehearse:
        config = dry_run_config(config)
    if not run_stages(config, stages, args.rehearse):
        print("The jobs are submitted. Once they have left the queue, the same command reports or continues.")
    elif stages[-1] == "tokenize":
        print(_stats_tables(folder_figures([config.root / "tokens" / name for name in config.data.sources])))
        print(f"\nTo train: accelerate launch -m open_llama.pretrain {shlex.quote(str(config.root / RUN_FILE))}")
    elif (folder := config.root / stages[-1]).exists():
        print(_stats_tables(folder_figures([folder])))


def budget_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, "a corpus config; amounts are in GB", optional=True)
    parser.add_argument("--json", action="store_true", help='print {"keep": {name: size}}')
    sizes = parser.add_argument_group("instead of CONFIG")
    sizes.add_argument("--sizes", type=Path, metavar="FILE", help=SIZES_HELP)
    sizes.add_argument("--total", type=positive, metavar="T", help="what to keep in all, in that unit")
    sizes.add_argument("--alpha", type=non_negative, metavar="A", help="amounts follow size ** A")
    sizes.add_argument("--min", type=non_negative, metavar="LO", help="the floor for a language")
    sizes.add_argument("--max", type=positive, metavar="HI", help="the ceiling for a language")
    sizes.add_argument("--rule", choices=RULES, help="bigscience reproduces that project's corpus (default: clip)")


def budget(args: argparse.Namespace) -> None:
    """Decide how much of each language to keep, so that a corpus fits a total."""
    given = [flag for flag in ("sizes", "total", "alpha", "min", "max", "rule") if getattr(args, flag) is not None]
    if args.config and given:
        raise UserError(f"--{given[0]} does not go with CONFIG; override corpus.budget instead")
    if not args.config and (missing := [f"--{flag}" for flag in ("sizes", "total", "alpha") if flag not in given]):
        raise UserError(f"{', '.join(missing)}: required, unless a CONFIG is given")
    sizes, keep = _budget_of_config(args) if args.config else _budget_of_sizes(args)
    if args.json:
        print(json.dumps({"keep": keep}))
        return
    total = sum(keep.values())
    amounts = [*((name, sizes[name], keep[name]) for name in sizes), ("total", sum(sizes.values()), total)]
    style = ",.2f" if min(keep.values()) >= 0.1 else ".3g"
    lines = [
        (name, format(size, style), format(kept, style), f"{kept / size:.1%}", f"{kept / total:.2%}")
        for name, size, kept in amounts
    ]
    names = ("source", "size in GB", "keep in GB") if args.config else ("language", "size", "keep")
    print(table((*names, "of its size", "share"), lines))


def _budget_of_sizes(args: argparse.Namespace) -> tuple[Amounts, Amounts]:
    floor, ceiling = args.min or 0, args.max or math.inf
    if floor > ceiling:
        raise UserError(f"--min: {floor:g} is above --max")
    sizes = read_sizes(args.sizes)
    keep = RULES[args.rule or "clip"](sizes, args.total, args.alpha, floor, ceiling)
    if not math.isclose(total := sum(keep.values()), args.total, rel_tol=1e-6):
        logger.warning("this rule keeps %.10g, not the total of %.10g", total, args.total)
    if above := [name for name, amount in keep.items() if amount > ceiling * (1 + 1e-9)]:
        logger.warning("this rule exceeds --max for: %s", ", ".join(above))
    return sizes, keep


def _budget_of_config(args: argparse.Namespace) -> tuple[Amounts, Amounts]:
    from data_tools.preparation.config import load_corpus_config
    from data_tools.preparation.pipeline import budget_in_gb

    return budget_in_gb(load_corpus_config(args.config, args.overrides))


def stats_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a run config, with any key.path=value; or token folders, folders above some, or corpus configs"
    parser.add_argument("paths", nargs="+", metavar="CONFIG_OR_PATH", help=text)
    parser.add_argument("--max-bytes", type=count, metavar="N", help="of a run's text to read (default: 1e9)")
    parser.add_argument("--json", action="store_true", help="print the figures of each source or folder")


def stats(args: argparse.Namespace) -> None:
    """Describe the sources of a run, or count what prepared folders hold and what takes the space on disk."""
    from open_llama.config.loading import read_yaml

    first = Path(args.paths[0]).expanduser()
    if first.is_file() and first.suffix.lower() in (".yaml", ".yml") and "corpus" not in read_yaml(first):
        _stats_of_sources(first, args)
    elif args.max_bytes:
        raise UserError("--max-bytes: goes with a run config; prepared folders have their counts on record")
    else:
        _stats_of_folders(list(map(Path, args.paths)), args)


def _stats_of_sources(config: Path, args: argparse.Namespace) -> None:
    from data_tools.source_statistics import source_figures, statistics_table
    from open_llama.command_line import config_at

    figures = source_figures(config_at(config, args.paths[1:]), args.max_bytes or _READ_BYTES)
    by_name = {name: vars(each) for name, each in figures.items()}
    print(json.dumps({"sources": by_name}) if args.json else statistics_table(figures))
    if empty := [name for name, each in figures.items() if not each.documents]:
        raise UserError(f"data.sources.{empty[0]}: no document is kept, so a run would refuse it")


def _stats_of_folders(paths: Sequence[Path], args: argparse.Namespace) -> None:
    from data_tools.preparation.inspection import folder_figures, missing_parts, roots

    found = roots(paths)
    for missing in missing_parts(paths):
        logger.warning("%s, so it is not counted", missing)
    figures = folder_figures(found)
    print(json.dumps({str(folder): each for folder, each in figures.items()}) if args.json else _stats_tables(figures))


def _stats_tables(figures: Mapping[Path, _Figures]) -> str:
    """Return a table for each kind of folder, since a corpus may hold one text as a download, a sample and tokens."""
    base = Path(os.path.commonpath([folder.absolute().parent for folder in figures]))
    kinds: dict[str, dict[str, _Figures]] = {}
    for folder, each in figures.items():
        kind = "tokens" if each["tokens"] else folder.absolute().parent.parent.name
        kinds.setdefault(kind, {})[str(folder.absolute().relative_to(base))] = each
    return "\n\n".join(map(_stats_table, kinds.values()))


def _stats_table(figures: dict[str, _Figures]) -> str:
    columns = {key: [each[key] for each in figures.values()] for key in _COUNTS}
    total = {key: None if None in column else sum(filter(None, column)) for key, column in columns.items()}
    total["only_targets"] = any(each.get("only_targets") for each in figures.values())
    lines = [
        (
            name,
            *("-" if each[key] is None else f"{each[key]:,}" for key in _COUNTS),
            _ratio(whole_text := None if each.get("only_targets") else each["text_bytes"], each["tokens"], ".2f"),
            _ratio(each["disk_bytes"], whole_text, ".0%"),
        )
        for name, each in [*figures.items(), *([("total", total)] if len(figures) > 1 else [])]
    ]
    text = table(("folder", "documents", "text bytes", "tokens", "bytes on disk", "bytes/token", "disk/text"), lines)
    text += "\nUnder train_on, the text bytes are those of the targets alone." * bool(total["only_targets"])
    if not total["tokens"]:
        return text
    ids = sum((each["tokens"] or 0) * (each["token_size"] or 0) for each in figures.values())
    sizes = {2: "2 bytes, for a vocabulary of up to 65,536", 4: "4 bytes, for a vocabulary over 65,536"}
    why = " or ".join(
        reason for size, reason in sizes.items() if size in {each["token_size"] for each in figures.values()}
    )
    return (
        f"{text}\nOn disk, ids take {ids:,} bytes: a token is {why}, with no compression.\n"
        f"The other {(total['disk_bytes'] or 0) - ids:,} are the ends of documents, and metadata."
    )


def _ratio(top: int | None, bottom: int | None, style: str) -> str:
    return format(top / bottom, style) if top and bottom else "-"


def verify_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a token folder, a folder above some, or a corpus config"
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=text)
    parser.add_argument("--tokenizer", metavar="NAME_OR_FOLDER", help="also check that the tokens were made with it")


def verify(args: argparse.Namespace) -> None:
    """Read prepared folders whole, and check their checksums, indexes and ids."""
    from data_tools.preparation.inspection import missing_parts, named_tokenizer, prepared_folders, roots, verify_folder

    found = roots(args.paths)
    folders = [folder for root in found for folder in prepared_folders(root)]
    faults = missing_parts(args.paths)
    if not (folders or faults):
        raise UserError(f"{found[0]} holds no folder of tokens or text")
    tokenizer = named_tokenizer(args.tokenizer) if args.tokenizer else None
    for folder in folders:
        try:
            print(f"ok      {folder}: {verify_folder(folder, tokenizer)}", flush=True)
        except UserError as error:
            print(f"FAILED  {folder}", flush=True)
            faults.append(str(error))
    if faults:
        raise UserError("\nerror: ".join(faults))
