"""The commands around a training run: demo and preview before it, and report, export, merge and push after it."""

import argparse
import json
import shlex
import sys
from pathlib import Path

from data_tools.commands.arguments import RUNS_HELP, add_config, count
from open_llama.console import table
from open_llama.errors import UserError

_DTYPES = ("float32", "bfloat16", "float16")


def demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="gets LANG.jsonl for each language, a task, and run.yaml"
    )


def demo(args: argparse.Namespace) -> None:
    """Write the demo corpus, 14 languages of real text, and a config that trains on it."""
    from open_llama.checkpoints import migrate
    from open_llama.config.loading import SMOKE_RECIPE, dump_yaml, read_yaml
    from open_llama.demo import LANGUAGES, TASK_FILE, demo_files, write_new

    folder = args.folder.expanduser().absolute()
    files, recipe = demo_files(folder), read_yaml(SMOKE_RECIPE)
    recipe["data"]["sources"] = {language: {"files": str(folder / f"{language}.jsonl")} for language in LANGUAGES}
    recipe["training"]["output_dir"] = str(folder / "run")
    recipe["tasks"]["word_order"]["files"] = str(folder / TASK_FILE)
    config = folder / "run.yaml"
    write_new(files if migrate.is_demo_config(config, recipe) else {**files, config: dump_yaml(recipe)})
    documents = sum(files[folder / f"{language}.jsonl"].count("\n") for language in LANGUAGES)
    print(f"{documents:,} documents in {len(LANGUAGES)} languages are in {folder}. To train on them:")
    print(f"accelerate launch -m open_llama.pretrain {shlex.quote(str(config))}")


def preview_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--start-step", type=int, default=0, metavar="S", help="the first step, from 0 (default: 0)")
    parser.add_argument("--steps", type=int, default=1, metavar="N", help="how many steps (default: 1)")
    parser.add_argument("--jsonl", action="store_true", help="print each row's ids as JSON, instead of its text")


def preview(args: argparse.Namespace) -> None:
    """Show the rows that training gets, in global order."""
    from data_tools.planning import Preview, row_text
    from open_llama.command_line import config_at

    if args.start_step < 0 or args.steps < 0:
        raise UserError("--start-step and --steps cannot be negative")
    run = Preview(config_at(args.config, args.overrides))
    tokenizer = None if args.jsonl else run.load_tokenizer()
    print(run.mixture_plan().describe(), file=sys.stderr)
    for step, slot, source, language, lang_code, row in run.rows(args.start_step, args.steps):
        if args.jsonl:
            ids = {key: column.tolist() for key, column in row._asdict().items()}
            print(json.dumps({"step": step, "source": source, "lang": language, "lang_code": lang_code, **ids}))
        else:
            print(f"--- step {step}, row {slot}: {source} (language {language})")
            print(row_text(row, tokenizer))


def overlap_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--max-bytes", type=count, metavar="N", help="of the sources' text to read; default: all")
    parser.add_argument("--json", action="store_true")


def overlap(args: argparse.Namespace) -> None:
    """Show how much of each language's validation, and of each task, stands in the training sources."""
    from data_tools.overlap import find_overlap
    from open_llama.command_line import config_at

    found = find_overlap(config_at(args.config, args.overrides), args.max_bytes)
    if args.json:
        print(json.dumps(vars(found)))
        return
    kinds = {"validation": found.validation, "task": found.tasks}
    lines = [
        (kind, name, "-" if share is None else f"{share:.1%}")
        for kind, shares in kinds.items()
        for name, share in shares.items()
    ]
    print(table(("kind", "name", "in the sources"), lines, labels=2))
    print(f"{found.read:.1%} of the sources' text was read")


def report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN_DIR", type=Path, help=f"{RUNS_HELP}; or one that evaluate.py wrote"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: report.html, in RUN_DIR if there is one")
    parser.add_argument("--languages", nargs="+", action="extend", metavar="LANG", help="the ones to draw charts for")


def report(args: argparse.Namespace) -> None:
    """Write one HTML page on runs, finished or live, and on baselines: scores, shares and epochs, and throughput."""
    from data_tools.folders import runs_and_results
    from data_tools.report.page import write_report

    path = (args.output or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html").expanduser()
    if models := write_report(*runs_and_results(args.runs), path, args.languages or ()):
        print(models, file=sys.stderr)
    print(path)


def export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN_DIR", help="a finished run, a checkpoint or any model, here or on the Hub")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument("--base", metavar="NAME_OR_FOLDER", help="where the base model is now, if it has moved")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32")
    parser.add_argument(
        "--gguf", nargs="?", const="f16", choices=("f16", "q8_0"), help="also write DIR/model.gguf, for llama.cpp"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="if the base model brings its own code")


def export(args: argparse.Namespace) -> None:
    """Merge the adapter of a LoRA run into its base, as a plain model, and with --gguf as a file for llama.cpp."""
    from data_tools.shipping.export import export_model

    print(export_model(args.run, args.output, args.base, args.dtype, args.trust_remote_code, args.gguf))


def merge_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a model, a finished run or a checkpoint")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument("--weights", nargs="+", type=float, metavar="W", help="one for each model (default: the mean)")
    parser.add_argument("--dtype", choices=_DTYPES, help="default: the first model's, or float32 for an adapter")
    parser.add_argument("--trust-remote-code", action="store_true", help="if the models bring their own code")


def merge(args: argparse.Namespace) -> None:
    """Write the weighted sum of models: an average of checkpoints, a blend with the base, or a chat vector."""
    from data_tools.shipping.merge import merge_models

    print(merge_models(args.models, args.weights, args.output, args.dtype, args.trust_remote_code))


def push_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN_DIR", type=Path, help="a run's output_dir; it may still be training")
    parser.add_argument("--repo", metavar="ACCOUNT/NAME", help="default: the run's hub_model_id, or its folder's name")
    parser.add_argument("--private", action="store_true", help="if the repository is new")
    parser.add_argument("--all-checkpoints", action="store_true", help="not only the newest")
    parser.add_argument("--replace", action="store_true", help="even if it replaces another run or a later step")
    parser.add_argument("--keep-tags", type=int, metavar="N", help="default: the run's hub_keep_tags, or else all")


def push(args: argparse.Namespace) -> None:
    """Upload a run's newest checkpoint and its final model to the Hub, such as from a login node."""
    from data_tools.shipping.push import push_run

    if args.keep_tags is not None and args.keep_tags < 1:
        raise UserError("--keep-tags: must be 1 or more")
    print(push_run(**vars(args)))
