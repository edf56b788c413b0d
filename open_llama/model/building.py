"""Build or load a model: to be trained, whole or with an adapter, to be scored, or to be exported."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig, PreTrainedModel, set_seed

from open_llama.base_model import (
    EXTENSION_FIELD,
    LANGUAGES_FIELD,
    AdapterBase,
    adapter_base,
    base_location,
    config_text,
)
from open_llama.checkpoints.damage import verify_model
from open_llama.config.model_fields import field_differences
from open_llama.config.schema import Config, FromScratch, Lora
from open_llama.errors import UserError, as_user_error
from open_llama.fingerprint import is_local
from open_llama.model import Model
from open_llama.model.architecture import architecture_for, changed_fields, check_fit, named_config, new_model
from open_llama.model.frozen import load_as_saved, widen_on_use
from open_llama.model.lora import (
    grow_base,
    model_checksum,
    with_new_adapter,
    with_saved_adapter,
)
from open_llama.model.merging import merged
from open_llama.model.overrides import Fields, with_fields
from open_llama.model.plain_adapters import PlainAdapter
from open_llama.model.saved import SavedModel, add_stop_tokens, auto_class, generation_settings
from open_llama.model.vocabulary import (
    Parts,
    add_rows,
    first_untrained,
    parts_of_tokens,
    set_vocabulary_size,
    vocabulary_size,
)
from open_llama.run_data import RunData
from open_llama.sections import merged_fields

if TYPE_CHECKING:
    from peft import PeftModel

logger = logging.getLogger(__name__)


def initial_model(config: Config, data: RunData, device: torch.device | None = None) -> Model:
    """Return the model at step 0, which is the same on every rank.

    Given a `device`, the base of an adapter goes straight there and stays in its own precision. All else is in fp32.
    """
    set_seed(config.seed)
    tokenizer, languages = data.tokenizer, list(data.plan.languages)
    if isinstance(config.model, FromScratch):
        architecture = architecture_for(config, config.model.config, tokenizer)
        known = tokenizer.size - data.new_tokens
        check_fit(architecture, min(tokenizer.used_size, known), config.data.seq_length)
        model = new_model(config, architecture)
        if tokenizer.used_size > vocabulary_size(model):
            add_rows(model, known, [()] * data.new_tokens)
    else:
        name = str(config.model)
        architecture, changes = _fitting_architecture(config, name, 0)
        first = _first_untrained(config, data, architecture)
        if config.lora:
            return _stopping(_with_new_adapter(config, config.lora, data, first, device, changes), data)
        model = _trainable_model(name, config.trust_remote_code, changes)
        add_rows(model, first, _new_tokens(config, data, first))
    vars(model.config).pop(EXTENSION_FIELD, None)  # its new tokens are about to be trained
    setattr(model.config, LANGUAGES_FIELD, languages)
    return _stopping(model, data)


def _stopping(model: Model, data: RunData) -> Model:
    """Return the model, which now also stops generating at the token that ends its documents."""
    if model.can_generate():
        settings, tokenizer = model.generation_config, data.tokenizer
        add_stop_tokens(settings, [tokenizer.eos] * (settings.eos_token_id is None) + [tokenizer.plain.eos])
    return model


def _with_new_adapter(
    config: Config, lora: Lora, data: RunData, first: int, device: torch.device | None, changes: Fields
) -> "PeftModel":
    saved = SavedModel.open(str(config.model), config.trust_remote_code).with_fields(changes)
    model = _frozen_model(saved, device, bool(lora.quantize))
    originals = saved.originals(model)
    checksum = model_checksum(model, originals)
    grow_base(model, first, _new_tokens(config, data, first), originals)
    extension = getattr(saved.config, EXTENSION_FIELD, {})
    new_ids = {*range(extension.get("first_row", 0), extension.get("end_row", 0)), *range(first, data.tokenizer.size)}
    new_ids |= {ids.start for ids in data.tokenizer.delimiters.values() if ids.start_opens_rows}
    size, languages = vocabulary_size(model), list(data.plan.languages)
    base = AdapterBase(
        base_location(saved.name), None, checksum, size, languages, config_text(saved.name), changes or None
    )
    return with_new_adapter(model, lora, base, new_ids, data.tokenizer.added_words)


def _first_untrained(config: Config, data: RunData, architecture: PreTrainedConfig) -> int:
    """Return the id from which on tokens need new rows. Unused control tokens of the model's own get none."""
    rows, tokenizer = architecture.get_text_config().vocab_size, data.tokenizer
    if isinstance(config.tokenizer, str) and config.tokenizer != config.model:
        return first_untrained(config, tokenizer.load(config.trust_remote_code), rows, data.new_tokens)
    first = min(rows, tokenizer.size - data.new_tokens)
    return first if tokenizer.used_size > first else tokenizer.size


def _new_tokens(config: Config, data: RunData, first: int) -> Parts:
    """Return the parts of each token from the id `first` on. A language token has none."""
    if (count := data.tokenizer.size - first) <= data.new_tokens:
        return [()] * count
    logger.info("the tokenizer has %d tokens that are new to the model; each starts as the mean of its parts", count)
    return parts_of_tokens(data.tokenizer.load(config.trust_remote_code), first)


def resumed_model(config: Config, checkpoint: Path, data: RunData, device: torch.device | None = None) -> Model:
    """Return the model in a checkpoint, ready to be trained further. An adapter stays apart from its base."""
    languages, base = list(data.plan.languages), AdapterBase.load(checkpoint)
    if base:
        saved = saved_base(str(checkpoint), base, config.trust_remote_code, str(config.model))
        saved, base = _overridden(saved, base, changed_fields(config, saved.config, trains=True))
        check_fit(saved.config, 0, config.data.seq_length)
        quantize = bool(config.lora and config.lora.quantize)
        known = data.plan.base is not None and is_local(config)  # rank 0 has compared it with that fingerprint
        model = _with_adapter(saved, str(checkpoint), replace(base, languages=languages), device, quantize, known)
        return _stopping(model, data)
    _, changes = _fitting_architecture(config, str(checkpoint), data.tokenizer.used_size)
    model = _trainable_model(str(checkpoint), config.trust_remote_code, changes)
    setattr(model.config, LANGUAGES_FIELD, languages)
    return _stopping(model, data)


def scored_model(name: str, config: Config, vocabulary: int, device: torch.device, quantize: bool) -> Model:
    """Return the model or adapter at `name`, frozen and in its own precision. It must fit the data."""
    if changes := scored_overrides(config, name, vocabulary):
        logger.warning("config_overrides: %s is not used as it was saved; for that, set config_overrides=null", name)
    if base := adapter_base(name):
        saved, base = _overridden(saved_base(name, base, config.trust_remote_code), base, changes)
        return _with_adapter(saved, name, base, device, quantize)
    model = _frozen_model(SavedModel.open(name, config.trust_remote_code).with_fields(changes), device, quantize)
    widen_on_use(model)
    return model


def _overridden(saved: SavedModel, base: AdapterBase, changes: Fields) -> tuple[SavedModel, AdapterBase]:
    return saved.with_fields(changes), replace(base, overrides=merged_fields(base.overrides or {}, changes) or None)


def plain_model(name: str, trust_remote_code: bool, base_name: str | None = None, key: str = "model") -> SavedModel:
    """Return the model at `name`. An adapter is merged into its base, which is at `base_name` if it has moved."""
    base = adapter_base(name)
    if base is None:
        return SavedModel.open(name, trust_remote_code, key=key).complete()
    saved = saved_base(name, base, trust_remote_code, base_name)
    if saved.is_quantized:
        raise UserError(
            f"{key}: the base of {name} is quantized in its files, so the adapter cannot be merged into it"
            + "; give `open-llama export` the original model as --base" * base.is_plain
        )
    saved = replace(saved, generation_config=generation_settings(name, key) or saved.generation_config)
    return merged(_with_adapter(saved, name, base, torch.device("cpu"), quantize=False), saved)


def saved_base(adapter: str, base: AdapterBase, trust_remote_code: bool, moved: str | None = None) -> SavedModel:
    """Return the files of an adapter's base, which are at `moved` if that is given."""
    if moved is not None:
        return SavedModel.open(moved, trust_remote_code, base.revision if moved == base.model else None).with_fields(
            base.overrides
        )
    if not base.model or (os.path.isabs(base.model) and not os.path.isdir(base.model)):
        fate = f"was {base.model}, which has gone" if base.model else "is not named in it"
        raise UserError(f"model: the base of {adapter} {fate}; `open-llama export` takes --base")
    key = f"model: the base of {adapter} (`open-llama export` takes --base)"
    return SavedModel.open(base.model, trust_remote_code, base.revision, key).with_fields(base.overrides)


def _with_adapter(
    saved: SavedModel, adapter: str, base: AdapterBase, device: torch.device | None, quantize: bool, known: bool = False
) -> "PeftModel":
    """Return the saved base with the adapter on it. Refuse other weights than it was trained on, unless `known`."""
    verify_model(Path(adapter).expanduser(), "model")
    if base.is_plain:
        return _with_plain_adapter(saved, PlainAdapter.open(adapter), base, device, quantize)
    fields = config_text(saved.name, saved.revision)
    for key, now, then in field_differences(fields, base.config or fields):
        raise UserError(f"model: the wrong base: {saved.name} has {key} {now}, which was {then} for {adapter}")
    model, location = _frozen_model(saved, device, quantize), base_location(saved.name)
    originals, size = saved.originals(model), vocabulary_size(model)
    if not known and model_checksum(model, originals) != base.checksum:
        change = "has changed since" if location == base.model else f"has other weights than {base.model}, on which"
        raise UserError(f"model: the wrong base: {saved.name} {change} the adapter in {adapter} was trained")
    grow_base(model, size, [()] * (base.vocab_size - size), originals)  # the adapter holds their trained values
    return with_saved_adapter(model, adapter, replace(base, model=location, revision=None, config=fields))


def _with_plain_adapter(
    saved: SavedModel, adapter: PlainAdapter, base: AdapterBase, device: torch.device | None, quantize: bool
) -> "PeftModel":
    """Return the base, with the vocabulary that the adapter was trained with, and the adapter on it."""
    model = _frozen_model(saved, None if adapter.needs_fp32 else device, quantize, adapter.has_tower)
    size, wanted = vocabulary_size(model), adapter.vocabulary_size(saved)
    grow_base(model, size, [()] * (wanted - size), {})
    if wanted < size:  # it was cut to the length of its tokenizer
        model.resize_token_embeddings(wanted)
    adapter.widen_replaced(model)
    return with_saved_adapter(model, adapter.name, replace(base, model=saved.name))


def _frozen_model(
    saved: SavedModel, device: torch.device | None, quantize: bool, whole: bool = False
) -> PreTrainedModel:
    """Return a model, by default in the class that peft would load. Without a `device`, it is in fp32 on the CPU."""
    load = partial(_from_files, saved, whole=whole)
    return load(dtype=torch.float32) if device is None else load_as_saved(load, saved, device, quantize)


def _trainable_model(name: str, trust_remote_code: bool, changes: Fields) -> PreTrainedModel:
    """Return a whole model in fp32, whatever it was saved in, because small updates vanish in bf16 weights."""
    if not adapter_base(name):
        return _from_files(
            SavedModel.open(name, trust_remote_code).with_fields(changes), whole=True, dtype=torch.float32
        )
    plain = plain_model(name, trust_remote_code).with_fields(changes)
    weights = {key: weight.to(torch.float32).whole() for key, weight in plain.weights.items()}
    settings = {"config": plain.config, "generation_config": plain.generation_config, "dtype": torch.float32}
    return type(plain.skeleton).from_pretrained(None, state_dict=weights, **settings)


def _from_files(saved: SavedModel, whole: bool, **options: object) -> PreTrainedModel:
    with as_user_error(f"model: cannot load {saved.name}"):
        model, report = auto_class(saved.config, whole).from_pretrained(
            os.path.expanduser(saved.name),
            revision=saved.revision or "main",
            trust_remote_code=saved.trust_remote_code,
            output_loading_info=True,
            **options | ({"config": saved.config} if saved.is_overridden else {}),
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model: {saved.name} lacks weights that would be left random: {', '.join(missing[:3])}")
    return model


def _fitting_architecture(
    config: Config, name: str, vocabulary: int, trains: bool = True
) -> tuple[PreTrainedConfig, Fields]:
    """Return the config of the model or adapter at `name`, and the fields that the run changes in it.

    A misfit is refused before any weights are downloaded.
    """
    if base := adapter_base(name):
        saved = saved_base(name, base, config.trust_remote_code)
        architecture = saved.config
        set_vocabulary_size(architecture, base.vocab_size or PlainAdapter.open(name).vocabulary_size(saved))
    else:
        architecture = named_config(config, name, "model")
    changed = with_fields(architecture, changes := changed_fields(config, architecture, trains))
    check_fit(changed, vocabulary, config.data.seq_length)
    return changed, changes if trains or changed.to_json_string() != architecture.to_json_string() else {}


def scored_overrides(config: Config, name: str, vocabulary: int = 0) -> Fields:
    """Return the `config_overrides` if they change the model at `name`, which must fit the data, and else none."""
    return _fitting_architecture(config, name, vocabulary, trains=False)[1]


def check_overrides(config: Config, name: str) -> None:
    """Refuse `config_overrides` that the model at `name` cannot take, before the data is measured."""
    if config.config_overrides and not adapter_base(name):
        _fitting_architecture(config, name, 0)
