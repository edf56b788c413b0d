"""Shuffle each source, cut it to its budget, and set its validation documents aside."""

import argparse

from data_tools.preparation.command import add_arguments, run_command

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    run_command(args, ["sample"])
