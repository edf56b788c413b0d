"""The arguments that the `tokenizer` tools share."""

import argparse
from pathlib import Path

from open_llama.command_line import config_at
from open_llama.config.schema import Config
from open_llama.errors import UserError


def count(text: str) -> int:
    if not (float(text) >= 1 and float(text).is_integer()):
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(float(text))


def add_config(parser: argparse.ArgumentParser, languages_help: str) -> None:
    parser.add_argument("config", metavar="CONFIG", type=Path, help="a training config")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="replaces a key of CONFIG")
    parser.add_argument("--languages", nargs="+", action="extend", metavar="LANG", help=languages_help)


def add_output(parser: argparse.ArgumentParser, max_bytes: int | None) -> None:
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new folder")
    text = f"how much text to read (default: {f'{max_bytes:,}' if max_bytes else 'that of tokenizer.train'})"
    parser.add_argument("--max-bytes", type=count, default=max_bytes, metavar="B", help=text)


def config_and_languages(args: argparse.Namespace) -> tuple[Config, list[str]]:
    given = [word for words in args.languages or () for word in words.split(",") if word]
    config = config_at(args.config, [*args.overrides, *(word for word in given if "=" in word)])
    known, chosen = config.data.source_languages, [word for word in given if "=" not in word]
    for language in chosen:
        if language not in known:
            raise UserError(f"--languages: the config has no {language}, only {', '.join(known)}")
    return config, [language for language in known if language in (chosen or known)]
