"""Tools for the data of multilingual pretraining."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from data_tools.commands import corpus, mixture, runs, tokenizer
from open_llama.console import command


class Command(NamedTuple):
    run: Callable[[argparse.Namespace], None]  # its docstring is the command's help
    add_arguments: Callable[[argparse.ArgumentParser], None]

    @property
    def help(self) -> str | None:
        return self.run.__doc__


class Group(NamedTuple):
    help: str | None
    commands: dict[str, "Command | Group"]


_TOKENIZER_COMMANDS: dict[str, Command | Group] = {
    "audit": Command(tokenizer.audit, tokenizer.audit_arguments),
    "train": Command(tokenizer.train, tokenizer.train_arguments),
    "extend": Command(tokenizer.extend, tokenizer.extend_arguments),
    "trim": Command(tokenizer.trim, tokenizer.trim_arguments),
}
_COMMANDS: dict[str, Command | Group] = {
    "demo": Command(runs.demo, runs.demo_arguments),
    "preview": Command(runs.preview, runs.preview_arguments),
    "plan": Command(mixture.plan, mixture.plan_arguments),
    "prepare": Command(corpus.prepare, corpus.stage_arguments),
    "download": Command(corpus.download, corpus.stage_arguments),
    "budget": Command(corpus.budget, corpus.budget_arguments),
    "sample": Command(corpus.sample, corpus.stage_arguments),
    "tokenize": Command(corpus.tokenize, corpus.stage_arguments),
    "stats": Command(corpus.stats, corpus.stats_arguments),
    "verify": Command(corpus.verify, corpus.verify_arguments),
    "tokenizer": Group(tokenizer.__doc__, _TOKENIZER_COMMANDS),
    "export": Command(runs.export, runs.export_arguments),
    "merge": Command(runs.merge, runs.merge_arguments),
    "push": Command(runs.push, runs.push_arguments),
    "overlap": Command(runs.overlap, runs.overlap_arguments),
    "report": Command(runs.report, runs.report_arguments),
    "sweep": Command(mixture.sweep, mixture.sweep_arguments),
    "fit": Command(mixture.fit, mixture.fit_arguments),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command that `argv` names, by default from the command line."""
    words = list(sys.argv[1:] if argv is None else argv)
    prog, chosen = _chosen("open-llama", Group(__doc__, _COMMANDS), words)
    parser = argparse.ArgumentParser(prog=prog, description=chosen.help)
    chosen.add_arguments(parser)
    try:
        with command():
            chosen.run(parser.parse_intermixed_args(words))
            sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _chosen(prog: str, group: Group, words: list[str]) -> tuple[str, Command]:
    """Take a command's name off the front of `words`, and return its full name and the command.

    Subparsers serve only for the help and the errors, because they do not let overrides follow flags.
    """
    if words and words[0] in group.commands:
        prog, found = f"{prog} {words[0]}", group.commands[words.pop(0)]
        return _chosen(prog, found, words) if isinstance(found, Group) else (prog, found)
    parser = argparse.ArgumentParser(prog=prog, description=group.help)
    choices = parser.add_subparsers(dest="tool", metavar="TOOL", required=True)
    for name, each in group.commands.items():
        choices.add_parser(name, help=each.help)
    parser.parse_args(words)
    parser.error("name the tool first")


if __name__ == "__main__":
    main()
