"""The arguments that several commands share, and the types of their values."""

import argparse
import json
import math
from contextlib import suppress
from pathlib import Path

from open_llama.errors import UserError, as_user_error
from open_llama.storage import read_text

SIZES_HELP = 'JSON of the form {"name": size}, in any one unit'
RUNS_HELP = "folders with a metrics.jsonl, or a sweep's folder"


def add_config(parser: argparse.ArgumentParser, text: str = "a training config", optional: bool = False) -> None:
    """Declare `CONFIG [key.path=value ...]`."""
    parser.add_argument("config", nargs="?" if optional else None, metavar="CONFIG", type=Path, help=text)
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="replaces a key of CONFIG")


def read_sizes(path: Path) -> dict[str, float]:
    """Return the sizes by name in the JSON file that `--sizes` names."""
    with as_user_error(f"--sizes: cannot read {path}"):
        # Read pairs, since a dict would hide a name that is given twice.
        pairs = json.loads(read_text(path), object_pairs_hook=tuple, parse_int=float)
    if not (pairs and isinstance(pairs, tuple)):
        raise UserError(f"{path}: expected {SIZES_HELP}")
    sizes = {}
    for name, size in pairs:
        if name in sizes:
            raise UserError(f"{path}: {name} is given twice")
        if not (isinstance(size, float) and 0 < size < math.inf):
            raise UserError(f"{path}: the size of {name} must be a number above 0, without quotes")
        sizes[name] = size
    return sizes


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number, 0 or more")
    return float(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def count(text: str) -> int:
    """Parse a whole number above 0, which may be written as 1e6."""
    with suppress(ValueError):
        if float(text) >= 1 and float(text).is_integer():
            return int(float(text))
    raise argparse.ArgumentTypeError("must be a whole number, 1 or more, such as 500 or 2e6")
