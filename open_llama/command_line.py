"""The arguments `[CONFIG] [key.path=value ...]` of the commands that train, evaluate and check."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from open_llama.config.loading import SMOKE_RECIPE
from open_llama.config.schema import Config
from open_llama.demo import demo_files, write_new
from open_llama.run_config import load_config

_SMOKE_CORPUS = Path("runs/demo")  # where the smoke recipe looks


def parse_command_line(
    argv: Sequence[str] | None,
    description: str | None,
    config_required: bool = True,
    switches: Mapping[str, str] | None = None,
) -> argparse.Namespace:
    """Return a command's arguments, with the loaded `Config` as `.config`.

    Where no CONFIG is required, the default is the smoke recipe. `switches` has the help text of each on/off flag.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs=None if config_required else "?", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="replaces a key of CONFIG")
    for flag, text in (switches or {}).items():
        parser.add_argument(flag, action="store_true", help=text)
    given, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        parser.error(
            f"{unknown[0].partition('=')[0]}: no such flag; give the YAML file first, and then settings as "
            "key.path=value, such as training.max_steps=100"
        )
    if not config_required and given.config is None:
        given.config = SMOKE_RECIPE
    elif not config_required and "=" in given.config and not os.path.exists(given.config):
        given.config, given.overrides = SMOKE_RECIPE, [given.config, *given.overrides]
    given.config = config_at(Path(given.config), given.overrides)
    return given


def config_at(path: Path, overrides: Sequence[str]) -> Config:
    """Return `load_config(path, overrides)`. For the smoke recipe, also write the demo corpus that it reads.

    Its task and its samples are in the demo's languages, and so go when other sources replace those.
    """
    if path.resolve() != SMOKE_RECIPE.resolve():
        return load_config(path, overrides)
    other_languages = any(each.startswith(("data=", "data.sources=")) for each in overrides)
    config = load_config(path, [*("tasks=null", "samples=null") * other_languages, *overrides])
    write_new(demo_files(_SMOKE_CORPUS))
    return config
