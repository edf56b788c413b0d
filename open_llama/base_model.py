"""The tokenizer and the languages of the model that a config names, found without loading its weights."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open

from open_llama import compat
from open_llama.config.schema import Config, FromScratch, TrainedTokenizer
from open_llama.errors import UserError, as_user_error, from_folder_or_hub
from open_llama.storage import read_text, read_versioned, write_versioned

logger = logging.getLogger(__name__)

# Our two fields in a model's config.json.
LANGUAGES_FIELD = "open_llama_languages"  # the list that `lang_code` indexes
EXTENSION_FIELD = "open_llama_extension"  # `base`, and the untrained token ids from `first_row` up to `end_row`
ADAPTER_BASE_FILE = "adapter_base.json"
_PEFT_FILE = "adapter_config.json"
_VERSION = 1
# The fields of `AdapterBase` in their order, as that file names them.
_STORED_KEYS = ("model", "revision", "digest", "rows", "languages", "config", "overrides")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")


@dataclass(frozen=True)
class AdapterBase:
    """The model that an adapter was trained on.

    It is saved beside the adapter in place of a `config.json`, with which transformers would look for whole weights.
    Of a plain adapter, which peft saved elsewhere, only the base's name and revision are known.
    """

    model: str
    revision: str | None
    checksum: str = ""  # of its weights
    vocab_size: int = 0  # the number of embeddings, language tokens included
    languages: list[str] = field(default_factory=list)
    config: str | None = None  # its `config_text`, which earlier releases did not record
    overrides: dict[str, Any] | None = None  # the fields of that config which the adapter was trained with otherwise

    @property
    def is_plain(self) -> bool:
        return not self.checksum

    def save(self, folder: Path) -> None:
        write_versioned(folder / ADAPTER_BASE_FILE, _VERSION, dict(zip(_STORED_KEYS, astuple(self), strict=True)))

    @classmethod
    def load(cls, folder: Path) -> "AdapterBase | None":
        """Return the base of the adapter in `folder`, or None if the folder holds no adapter."""
        if not (folder / ADAPTER_BASE_FILE).exists():
            return None
        with as_user_error(f"{folder / ADAPTER_BASE_FILE} is damaged"):
            saved = read_versioned(folder / ADAPTER_BASE_FILE, _VERSION)
            saved = {"config": None, "overrides": None} | saved
            return cls(*(saved[key] for key in _STORED_KEYS))


def given_model(config: Config) -> str | dict[str, Any] | None:
    """Return the name of the config's model or, for one from scratch, the name or the fields of its config."""
    return config.model.config if isinstance(config.model, FromScratch) else config.model


def tokenizer_choice(config: Config) -> tuple[str, str | TrainedTokenizer]:
    """Return the config key that decides the tokenizer, and the tokenizer's name or how to train it."""
    if isinstance(config.model, str) and isinstance(config.tokenizer, TrainedTokenizer):
        logger.warning("tokenizer.train is ignored: the weights of %s need their own tokenizer", config.model)
    elif config.tokenizer is not None:
        return "tokenizer", config.tokenizer
    name = given_model(config)
    if not isinstance(name, str):
        raise UserError("tokenizer: required, as a name, a folder or {train: {vocab_size: N}}")
    return "model", name


def model_type(config: Config) -> str | None:
    """Return the `model_type` of the config's model, or of an adapter's base, if it has a model."""
    given = given_model(config)
    if not isinstance(given, str):
        return None if given is None else str(given.get("model_type", "llama"))
    if given.endswith(".json"):
        with as_user_error(f"model.config: cannot load {given}"):
            return json.loads(read_text(Path(given).expanduser())).get("model_type")
    return saved_fields(base.model if (base := adapter_base(given)) else given).get("model_type")


def language_list(config: Config) -> tuple[str, ...]:
    """Return the languages that `lang_code` indexes. A continued model keeps its codes, and new ones follow them."""
    saved = saved_languages(config.model) if isinstance(config.model, str) else []
    listed = config.data.languages
    if listed is not None and listed[: len(saved)] != saved[: len(listed)]:
        raise UserError(f"data.languages: must begin with the languages of {config.model}: {', '.join(saved)}")
    return tuple(dict.fromkeys([*saved, *(listed or config.data.source_languages)]))


def saved_languages(model: str) -> list[str]:
    """Return the languages that a model or an adapter was trained on here, or [] for a model from elsewhere."""
    base = adapter_base(model)
    return base.languages if base else saved_fields(model).get(LANGUAGES_FIELD, [])


def saved_fields(model: str, revision: str | None = None) -> dict[str, Any]:
    """Return the content of a model's `config.json`, or {} if it has none."""
    from transformers import PreTrainedConfig

    with from_folder_or_hub("model", model) as path:
        return PreTrainedConfig.get_config_dict(path, revision=revision)[0]


def config_text(model: str, revision: str | None = None) -> str:
    """Return the config in a model's folder, its repository or a JSON file, as JSON without notes on its place."""
    if os.path.isfile(model):
        with as_user_error(f"model.config: cannot load {model}"):
            fields = json.loads(read_text(Path(model)))
    else:
        fields = saved_fields(model, revision)
    return json.dumps({key: fields[key] for key in sorted(fields.keys() - {"_name_or_path", "_commit_hash"})})


def model_file(model: str, name: str, key: str = "model", revision: str | None = None) -> str | None:
    """Return the local path of a file in a model's folder or repository, or None if there is no such file."""
    with from_folder_or_hub(key, model) as path:
        return compat.optional_model_file(path, name, revision)


def weight_files(model: str, stem: str = "model", key: str = "model", revision: str | None = None) -> tuple[str, ...]:
    """Return the files that hold a model's weights, or with the stem `adapter_model` an adapter's.

    A model may have none. One that has only some of its shards is refused.
    """
    for name in (f"{stem}.safetensors", "pytorch_model.bin" if stem == "model" else f"{stem}.bin"):
        if single := model_file(model, name, key, revision):
            return (single,)
        if index := model_file(model, f"{name}.index.json", key, revision):
            with as_user_error(f"{index} is damaged"):
                shards = sorted(set(json.loads(read_text(Path(index)))["weight_map"].values()))
            paths = [model_file(model, shard, key, revision) for shard in shards]
            if any(paths) and not all(paths):
                raise UserError(f"{key}: {model} lacks its file {shards[paths.index(None)]}")
            return tuple(filter(None, paths))
    return ()


def tensors_in(path: str) -> Iterator[tuple[str, str, tuple[int, ...], range]]:
    """Yield the name, the dtype's code, the shape and the place in bytes of each tensor in a safetensors file."""
    safe_open(path, framework="numpy", backend="pread")  # which refuses a damaged file
    with open(path, "rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        yield name, entry["dtype"], tuple(entry["shape"]), range(*(start + each for each in entry["data_offsets"]))


def adapter_base(model: str, key: str = "model") -> AdapterBase | None:
    """Return the base of `model` if that is an adapter, of a LoRA run or from elsewhere, and else None."""
    settings = model_file(model, _PEFT_FILE, key)
    if not settings or (saved_fields(model) and weight_files(model)):
        return None
    if found := model_file(model, ADAPTER_BASE_FILE):
        return AdapterBase.load(Path(found).parent)
    with as_user_error(f"{settings} is damaged"):
        fields = json.loads(read_text(Path(settings)))
        return AdapterBase(fields.get("base_model_name_or_path") or "", fields.get("revision"))


def has_tokenizer(model: str) -> bool:
    return any(model_file(model, name) for name in _VOCABULARY_FILES)


def base_location(name: str) -> str:
    """Return a name for the base that holds in any working directory: an absolute path, or its name on the Hub."""
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name
