"""Write a token folder for each source, and a config that trains on them."""

import argparse

from data_tools.preparation.command import add_arguments, run_command

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    run_command(args, ["tokenize"])
