"""Knowing the model that a run began with by its content, so that it may move but not change."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import xxhash

from open_llama.base_model import config_text, given_model, tensors_in, weight_files
from open_llama.config.model_fields import field_differences
from open_llama.config.schema import Config, FromScratch
from open_llama.errors import as_user_error

_BLOCK = 1 << 22


@dataclass(frozen=True)
class Fingerprint:
    """The content of a base model, or of the named config of a model from scratch. A run's plan stores it."""

    config: str  # in JSON
    weights: str | None = None  # their checksum
    stamp: str | None = None  # of the sizes and times of their files, which are read again only if it changes

    @classmethod
    def of(cls, config: Config, known: "Fingerprint | None" = None) -> "Fingerprint | None":
        """Return that of the config's model, or None if it names none or its files are not there."""
        if (name := model_name(config)) is None:
            return None
        text = config_text(name)
        if isinstance(config.model, FromScratch):
            return None if text == "{}" else cls(text)
        files = weight_files(name) or weight_files(name, "adapter_model")
        if not files:
            return None
        with as_user_error(f"model: cannot read the weights of {name}"):
            times = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, files)]
            stamp = xxhash.xxh3_64_hexdigest(repr(times).encode())
            return cls(text, known.weights if known and known.stamp == stamp else _checksum(files, stamp), stamp)

    def difference(self, before: "Fingerprint") -> str | None:
        """Return how this is not the model of `before`, in words that follow its name."""
        for key, now, then in field_differences(self.config, before.config):
            return f"has {key} {now}, which was {then}"
        if self.weights != before.weights:
            return "has other weights than the base had"
        if self.weights is None:  # a model from scratch also takes its dropout, tying and vocabulary from there
            new, old = (json.loads(each.config) | {"transformers_version": None} for each in (self, before))
            for key in (key for key in new.keys() & old.keys() if new[key] != old[key]):
                return f"has {key} {new[key]}, which was {old[key]}"
        return None


def model_name(config: Config) -> str | None:
    """Return the name of the config's base model, or of the config that its model from scratch is built from."""
    name = given_model(config)
    return os.path.expanduser(name) if isinstance(name, str) else None


def is_local(config: Config) -> bool:
    return os.path.exists(model_name(config) or "")


def has_moved(before: Config, now: Config) -> bool:
    return os.path.realpath(model_name(now) or "") != os.path.realpath(model_name(before) or "")


def base_difference(before: Config, now: Config, recorded: Fingerprint | None) -> str | None:
    """Return why the local model that `now` names is not the one that the run of `before` began with, or None."""
    name, former, moved = model_name(now), model_name(before), has_moved(before, now)
    if not (former and is_local(now)):
        return None
    if (found := Fingerprint.of(now, recorded) if recorded or moved else None) is None:
        return f"model: is {name}, which holds no model, and was {former}" if moved else None
    if not (difference := recorded and found.difference(recorded)):
        return None
    if moved:
        return f"model: is {name}, the wrong base: it {difference}. It was {former}"
    return f"model: the wrong base: {name} {difference}"


def kept_fingerprint(config: Config, recorded: Fingerprint | None, begun: bool) -> Fingerprint | None:
    """Return the fingerprint that a launch stores. A run that has `begun` downloads no model for it."""
    return (Fingerprint.of(config, recorded) if is_local(config) or not begun else None) or recorded


@lru_cache(4)  # a launch compares it, and then stores it
def _checksum(files: tuple[str, ...], stamp: str) -> str:
    """Return a checksum of the names and the bytes of the weights in these files. A pickle counts as one weight."""

    def blocks(path: str, name: str, place: range) -> Iterator[bytes]:
        yield name.encode()
        with open(path, "rb") as file:
            file.seek(place.start)
            yield from (file.read(min(_BLOCK, place.stop - position)) for position in place[::_BLOCK])

    pickles = [path for path in files if not path.endswith(".safetensors")]
    weights = [blocks(path, "", range(os.path.getsize(path))) for path in pickles]
    weights += [
        blocks(path, name, place) for path in files if path not in pickles for name, *_, place in tensors_in(path)
    ]
    return weights_checksum(weights)


def weights_checksum(weights: Iterable[Iterable[bytes | memoryview]]) -> str:
    """Return a checksum of weights that each come in blocks. It depends neither on their order nor on their shards."""
    digests = []
    for blocks in weights:
        digest = xxhash.xxh3_128()
        for block in blocks:
            digest.update(block)
        digests.append(digest.digest())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))
