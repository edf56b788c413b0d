"""`[CONFIG] [key.path=value ...]`, as the training and evaluation commands take it."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from open_llama.config.loading import SMOKE_RECIPE, load_config
from open_llama.config.schema import Config
from open_llama.corpus.demo import demo_files, write_new

SMOKE_CORPUS = Path("runs/demo")  # where the smoke recipe looks


def parse_config(argv: Sequence[str] | None, description: str | None, config_required: bool) -> Config:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs=None if config_required else "?", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="replaces a key of CONFIG")
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(
            f"{unknown[0].partition('=')[0]}: settings are given as key.path=value, such as training.max_steps=100"
        )
    if not config_required and (given.config is None or ("=" in given.config and not os.path.exists(given.config))):
        return config_at(SMOKE_RECIPE, [given.config, *given.overrides] if given.config else [])
    return config_at(Path(given.config), given.overrides)


def config_at(path: Path, overrides: Sequence[str]) -> Config:
    """The smoke recipe also gets its corpus written."""
    config = load_config(path, overrides)
    if path.resolve() == SMOKE_RECIPE.resolve():
        write_new(demo_files(SMOKE_CORPUS))
    return config
