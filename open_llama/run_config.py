"""From a file or a dict to the config of a run: `load_config`, which also lists what `{lang}` matches."""

import os
from collections.abc import Sequence

from open_llama.checkpoints import migrate
from open_llama.config.loading import ConfigInput, check_training_keys, config_tree, validated
from open_llama.config.schema import AnyConfig, Config
from open_llama.config.training_fields import checked_training
from open_llama.data.language_patterns import expand_languages
from open_llama.errors import UserError


def load_config(config: ConfigInput, overrides: Sequence[str] = ()) -> Config:
    """Return the checked config of a run, for `train` or `MixtureLoader`.

    `config` is the path of a YAML file, a dict with the same keys, or a config that was loaded before. It is not
    changed. A dict may hold any mappings, tuples and paths. `overrides` are applied in order, and are written as on
    the command line: `["data.seq_length=256", "data.mixture={alpha: 0.5}"]`. A single string is one override.

    A mistake raises a `UserError` that names the key. No data or model is opened yet, but what `{lang}` matches is
    listed. `training.hub_token` is moved out of the config, into the environment variable HF_TOKEN.
    """
    tree = config_tree(config, overrides)
    if tree.pop("corpus", None) is not None:
        name = config if isinstance(config, str | os.PathLike) else "this config"
        raise UserError(
            f"corpus: {name} is for `open-llama prepare`, which writes a run.yaml to use here. "
            "To stream the whole text instead, with no budget, add corpus=null"
        )
    return config_from(Config, tree)


def config_from(schema: type[AnyConfig], given: ConfigInput, overrides: Sequence[str] = ()) -> AnyConfig:
    """Return a config as `load_config` does, for a `schema` that may have more sections than `Config`."""
    tree = migrate.given_config(config_tree(given, overrides))
    matched_by = expand_languages(tree)
    config = validated(schema, tree)
    check_training_keys(config.training)
    return config.replaced(training=checked_training(config.training), matched_by=matched_by)
