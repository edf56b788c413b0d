"""Tools for the data of multilingual pretraining."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from open_llama.console import command

_TOOLS = (
    *("demo", "preview", "plan", "prepare", "download", "budget", "sample", "tokenize", "stats", "verify"),
    *("tokenizer", "export", "push", "report", "sweep", "fit"),
)
_GROUPS = {"tokenizer": ("audit", "train", "extend", "trim")}
_MODULES = {"tokenize": "tokenize_text"}  # a file named tokenize.py would shadow the standard library's


def _tool(words: Sequence[str]) -> Any:
    return importlib.import_module(".".join(["data_tools", *(_MODULES.get(word, word) for word in words)]))


def _chosen(argv: Sequence[str]) -> Sequence[str]:
    """The words that name the tool. Only that one is imported, so that the light ones answer at once."""
    group = argv[:1] if argv and argv[0] in _GROUPS else []
    names = _GROUPS[argv[0]] if group else _TOOLS
    if len(argv) > len(group) and argv[len(group)] in names:
        return argv[: len(group) + 1]
    parser = argparse.ArgumentParser(prog=" ".join(["open-llama", *group]), description=_tool(group).__doc__)
    choices = parser.add_subparsers(dest="tool", metavar="TOOL", required=True)
    for name in names:
        choices.add_parser(name, help=_tool([*group, name]).__doc__)
    parser.parse_args(argv[len(group) :])
    parser.error("name the tool first")


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    words = _chosen(argv)
    tool = _tool(words)
    parser = argparse.ArgumentParser(prog=" ".join(["open-llama", *words]), description=tool.__doc__)
    tool.add_arguments(parser)
    try:
        with command():
            # Intermixed, so that overrides may follow flags.
            tool.run(parser.parse_intermixed_args(argv[len(words) :]))
            sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    main()
