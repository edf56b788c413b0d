"""Run download, sample and tokenize for a whole corpus. After any stop, the same command continues."""

import argparse

from data_tools.preparation.command import add_arguments, run_command

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    run_command(args, ["download", "sample", "tokenize"])
