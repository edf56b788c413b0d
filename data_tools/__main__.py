"""Tools for the data of multilingual pretraining."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from open_llama.console import command

_TOOLS = ("demo", "preview", "plan", "prepare", "download", "budget", "sample", "tokenize", "stats", "verify", "push")
_MODULES = {"tokenize": "tokenize_text"}  # a file named tokenize.py would shadow the standard library's


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="open-llama", description=__doc__)
    choices = parser.add_subparsers(dest="tool", metavar="TOOL", required=True)
    # Only the tool that is asked for is imported, so that the light ones answer at once.
    names = argv[:1] if argv and argv[0] in _TOOLS else _TOOLS
    tools = {name: importlib.import_module(f"data_tools.{_MODULES.get(name, name)}") for name in names}
    for name, tool in tools.items():
        tool.add_arguments(choices.add_parser(name, help=tool.__doc__, description=tool.__doc__))
    name = argv[0] if len(tools) == 1 else parser.parse_args(argv).tool
    try:
        with command():
            # Intermixed, so that overrides may follow flags.
            tools[name].run(choices.choices[name].parse_intermixed_args(argv[1:]))
            sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    main()
