"""Fetch a corpus's shards and tokenizer: the only stage that needs the network."""

import argparse

from data_tools.preparation.command import add_arguments, run_command

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    run_command(args, ["download"])
