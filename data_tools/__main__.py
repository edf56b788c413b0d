"""Tools for the data of multilingual pretraining."""

import argparse
import os
import sys
from collections.abc import Sequence

from data_tools import demo, preview
from open_llama.console import command

_TOOLS = {"demo": demo, "preview": preview}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="open-llama", description=__doc__)
    choices = parser.add_subparsers(dest="tool", metavar="TOOL", required=True)
    for name, tool in _TOOLS.items():
        tool.add_arguments(choices.add_parser(name, help=tool.__doc__, description=tool.__doc__))
    name = argv[0] if argv and argv[0] in _TOOLS else parser.parse_args(argv).tool
    try:
        with command():
            # Intermixed, so that overrides may follow flags.
            _TOOLS[name].run(choices.choices[name].parse_intermixed_args(argv[1:]))
            sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    main()
