"""The settings that a stage's files were made with, which are stored beside them and compared at every launch.

A config key that is absent counts as being at its default. So a release that adds a key stores the same settings as
before, and accepts the folders of earlier releases, as long as the user leaves the new key alone.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from data_tools.preparation.config import CorpusConfig, Stage
from open_llama.config.schema import Data
from open_llama.data.shards import Shard
from open_llama.errors import as_user_error

AMOUNT_SETTINGS = ("corpus.budget", "corpus.keep")  # prefixes of the settings that say how much text is kept

# Format version 1 stores these keys even at their defaults. Never add to them.
_LOCATION_KEYS = ("files", "path", "data_files")
_SOURCE_KEYS = (*_LOCATION_KEYS, "name", "split", "revision", "data_dir", "text_field", "text_unit", "max_documents")
_BUDGET_KEYS = ("total", "alpha", "min", "max", "rule")
_MIXTURE_KEYS = ("policy", "alpha", "weights", "max_epochs")
_STAGE_KEYS = ("start_step", "weights", "mixture")

_TRAINING_KEYS = ("lang", "weight", "size", "tokens")  # of a source; they do not change its prepared files
_EDGE_BYTES = 1 << 16


class Change(NamedTuple):
    key: str  # dotted, down to the value that differs
    before: Any
    now: Any


@dataclass(frozen=True)
class Settings:
    """The settings of this launch and the defaults of their config keys, both by dotted key."""

    values: dict[str, Any]
    defaults: dict[str, Any]

    def plus(self, values: dict[str, Any]) -> "Settings":
        return replace(self, values=self.values | values)

    def without(self, prefixes: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if not key.startswith(prefixes)}

    def changes_from(self, stored: Mapping[str, Any]) -> dict[str, Change]:
        """Return the first difference in each setting that is not as it was stored.

        A setting that has no default is compared only if both sides have it. A job stores only what it depends on,
        and a launch may not know the tokenizer yet, or the local files any more.
        """
        changes = {}
        for key in {**stored, **self.values}:
            if key in self.defaults or (key in stored and key in self.values):
                default = self.defaults.get(key)
                changes[key] = self._change(key, stored.get(key, default), self.values.get(key, default))
        return {key: change for key, change in changes.items() if change}

    def _change(self, key: str, before: Any, now: Any) -> Change | None:
        if not (isinstance(before, dict) and isinstance(now, dict)):
            return None if before == now else Change(key, before, now)
        for name in now | before:
            default = self.defaults.get(f"{key}.{name}")
            if change := self._change(f"{key}.{name}", before.get(name, default), now.get(name, default)):
                return change
        return None


def stage_settings(
    config: CorpusConfig, name: str, stage: Stage, remote: Sequence[str], local: Mapping[str, Sequence[Shard]]
) -> Settings:
    """Return everything that the files of a source's stage follow from, through all earlier stages too.

    `remote` names the source's splits that are downloaded, and `local` has the shards of the others.
    """
    data, corpus, budget, key = config.data, config.corpus, config.corpus.budget, f"data.sources.{name}"
    left_out = (*_TRAINING_KEYS, "validation")
    source, validation = _dump(data.sources[name], _SOURCE_KEYS, left_out), _dump(data.source(name).validation)
    # A local file is known by its content and not by its path, so that it may move.
    if "train" not in remote:
        source |= dict.fromkeys(_LOCATION_KEYS)
    if "files" in validation and "validation" not in remote:
        validation["files"] = "local"
    values = {f"{key}.{field}": value for field, value in source.items()} | {
        f"{key}.validation": validation,
        "data.max_validation_documents": data.max_validation_documents,
        "data.skip_bad_rows": data.skip_bad_rows,
        f"corpus.keep.{name}": corpus.keep.get(name),
        "corpus.budget": budget and _dump(budget, _BUDGET_KEYS, ["sizes"]),
        "corpus.budget.sizes": budget and budget.model_dump(mode="json")["sizes"],
        "corpus.budget's sources": budget and [f"{each} ({data.language_of(each)})" for each in data.sources],
        "training.seed": config.seed if corpus.sample else None,
    }
    if stage != "download":
        values |= {"corpus.sample": corpus.sample, "corpus.shard_size": corpus.shard_size}
        values |= {f"{key}'s {split} data": _size_and_checksum(shards) for split, shards in local.items()}
    defaults = _defaults(key, data.sources[name], left_out) | _defaults(
        f"{key}.validation", data.source(name).validation
    )
    return Settings(values, defaults | (_defaults("corpus.budget", budget, ["sizes"]) if budget else {}))


def tokenizer_settings(data: Data, of_sources: Iterable[Settings]) -> Settings:
    """Return the settings that decide the text on which a tokenizer is trained."""
    values: dict[str, Any] = {
        "data.mixture": _dump(data.mixture, _MIXTURE_KEYS),
        "data.stages": [
            _dump(stage, _STAGE_KEYS) | {"mixture": stage.mixture and _dump(stage.mixture, _MIXTURE_KEYS)}
            for stage in data.stages
        ],
        "data.sources": [[name, data.language_of(name), each.weight, each.size] for name, each in data.sources.items()],
    }
    defaults = _defaults("data.mixture", data.mixture)
    for settings in of_sources:
        values |= settings.without(("tokenizer",))
        defaults |= settings.defaults
    return Settings(values, defaults)


def _dump(section: BaseModel, always: Sequence[str] = (), left_out: Sequence[str] = ()) -> dict[str, Any]:
    """Return as JSON the keys of a config section that are in `always`, or are not at their defaults."""
    changed = section.model_dump(mode="json", exclude_defaults=True, exclude=set(left_out))
    return section.model_dump(mode="json", include=set(always)) | changed


def _defaults(prefix: str, section: BaseModel, left_out: Sequence[str] = ()) -> dict[str, Any]:
    defaults = type(section).model_construct().model_dump(mode="json", exclude=set(left_out))
    return {f"{prefix}.{key}": value for key, value in defaults.items()}


def _size_and_checksum(shards: Sequence[Shard]) -> str:
    """Describe local shards by their sizes and both their ends. Reading terabytes at every launch would take hours."""
    checksum = hashlib.sha256()
    for shard in shards:
        with as_user_error(f"cannot read {shard.url}"), open(shard.url, "rb") as file:
            checksum.update(b"%d:" % shard.size + file.read(_EDGE_BYTES))
            file.seek(max(_EDGE_BYTES, shard.size - _EDGE_BYTES))
            checksum.update(file.read(_EDGE_BYTES))
    return f"{sum(shard.size for shard in shards):,} bytes in {len(shards)} file(s), hash {checksum.hexdigest()[:16]}"
