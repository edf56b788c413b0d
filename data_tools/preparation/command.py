"""What the commands of the stages share."""

import argparse
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from data_tools.preparation.config import Stage, load_corpus_config
from open_llama.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a corpus config; overrides alone may stand for it")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="replaces a key of CONFIG")
    parser.add_argument("--output", metavar="DIR", help="short for corpus.output_dir=DIR")
    parser.add_argument("--max-documents", type=int, metavar="N", help="only the first N documents of each source")
    parser.add_argument("--rehearse", action="store_true", help="try it on two tiny languages, in DIR/rehearsal")


def run_command(args: argparse.Namespace, stages: Sequence[Stage]) -> None:
    from data_tools.preparation.pipeline import run_stages  # these imports would slow `--help` down
    from data_tools.preparation.rehearsal import in_miniature
    from data_tools.preparation.run_config import RUN_FILE
    from data_tools.stats import report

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
        config = in_miniature(config)
    if not run_stages(config, stages, args.rehearse):
        print("The jobs are submitted. Once they have left the queue, the same command reports or continues.")
    elif stages[-1] == "tokenize":
        print(report([config.root / "tokens" / name for name in config.data.sources]))
        print(f"\nTo train: accelerate launch -m open_llama.pretrain {shlex.quote(str(config.root / RUN_FILE))}")
    elif (folder := config.root / stages[-1]).exists():
        print(report([folder]))
