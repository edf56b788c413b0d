"""The config of a run's model: made from the run's own or loaded, and checked against the tokenizer and the rows."""

import inspect
import os
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from open_llama.base_model import adapter_base
from open_llama.config.schema import Config, FromScratch
from open_llama.errors import UserError, as_user_error, from_folder_or_hub, unknown_key
from open_llama.model.frozen import check_quantizer
from open_llama.model.lora import lora_config
from open_llama.model.overrides import Fields, with_fields
from open_llama.model.saved import auto_class
from open_llama.model.vocabulary import set_vocabulary_size
from open_llama.sections import merged_fields
from open_llama.tokenizer.run_tokenizer import RunTokenizer

_POSITIONS = "max_position_embeddings"
# The config classes of transformers accept these fields without listing them.
_UNLISTED_FIELDS = {
    *("rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim", "torch_dtype", "attn_implementation"),
    *("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"),
}


class ModelSize(NamedTuple):
    width: int
    depth: int
    parameters: int  # besides the embeddings and the output layer


def check_architecture(config: Config) -> None:
    """Refuse a bad model config now, before measuring the data and training a tokenizer take their minutes."""
    if isinstance(config.model, FromScratch):
        check_fit(_given_architecture(config, config.model.config), 0, config.data.seq_length)
    elif config.lora:
        lora_config(config.lora)
        if config.lora.quantize:
            check_quantizer()
        if adapter_base(str(config.model)):
            raise UserError(f"model: {config.model} is an adapter itself; merge it first, with `open-llama export`")


def model_size(config: Config) -> ModelSize | None:
    """Return the size of a model from scratch or of an adapter's base, and else None. It needs no tokenizer."""
    if isinstance(config.model, FromScratch):
        architecture = _given_architecture(config, config.model.config)
    elif config.lora and config.model:
        check_architecture(config)
        architecture = named_config(config, config.model, "model")
    else:
        return None
    text = architecture.get_text_config()
    text.pad_token_id = None  # its default may lie beyond the config's vocabulary
    with torch.device("meta"):
        model = new_model(config, architecture)
    embeddings = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    hidden = set(model.parameters()) - embeddings - {model.get_output_embeddings().weight}
    return ModelSize(text.hidden_size, text.num_hidden_layers, sum(each.numel() for each in hidden))


def check_fit(architecture: PreTrainedConfig, vocabulary: int, seq_length: int) -> None:
    """Refuse a model config with too few embeddings for the vocabulary, or too few positions for a row."""
    text = architecture.get_text_config()
    if vocabulary > text.vocab_size:
        raise UserError(f"tokenizer: it has {vocabulary} entries, and the model's embeddings only {text.vocab_size}")
    if 0 < (limit := getattr(text, _positions_key(text), None) or 0) < seq_length:
        raise UserError(f"data.seq_length: {seq_length} is above the model's limit of {limit} positions")


def _positions_key(text: PreTrainedConfig) -> str:
    return "max_seq_len" if hasattr(text, "max_seq_len") else text.attribute_map.get(_POSITIONS, _POSITIONS)


def changed_fields(config: Config, architecture: PreTrainedConfig, trains: bool, has_weights: bool = True) -> Fields:
    """Return the fields that the run changes in a model's config. Refuse any that change the shape of loaded weights.

    If it `trains` on longer rows than the model's limit, that is raised too, unless positions are learnt weights.
    """

    def shapes(changes: Fields) -> dict[str, torch.Size]:
        with as_user_error("config_overrides"), torch.device("meta"):
            changed = with_fields(architecture, changes)
            model = auto_class(changed, whole=False).from_config(changed, trust_remote_code=config.trust_remote_code)
        return {name: each.shape for name, each in model.named_parameters()}

    changes, text = config.config_overrides or {}, architecture.get_text_config()
    if changes and has_weights and (before := shapes({})) != (after := shapes(changes)):
        name = next(name for name in before | after if before.get(name) != after.get(name))
        raise UserError(f"config_overrides: would change the shape of the model's weights, such as {name}")
    key = _positions_key(text)
    if trains and 0 < (getattr(text, key, None) or 0) < config.data.seq_length and not {key, _POSITIONS} & {*changes}:
        raised = changes | {key: config.data.seq_length}
        return raised if not has_weights or shapes(raised) == shapes({}) else changes
    return changes


def new_model(config: Config, architecture: PreTrainedConfig) -> PreTrainedModel:
    with as_user_error("model.config: cannot build a causal language model"):
        return auto_class(architecture, whole=False).from_config(
            architecture, dtype=torch.float32, trust_remote_code=config.trust_remote_code
        )


def _given_architecture(config: Config, given: str | dict[str, Any]) -> PreTrainedConfig:
    """Return the config of a model that starts from scratch, as far as it is known without the tokenizer."""
    if not isinstance(given, str):
        return _inline_config(config, given)
    named = named_config(config, given)
    # A vision tower would take some ids of another vocabulary for its images.
    text_alone = config.tokenizer is not None and type(named.get_text_config()) in MODEL_FOR_CAUSAL_LM_MAPPING
    named = named.get_text_config() if text_alone else named
    return with_fields(named, changed_fields(config, named, trains=True, has_weights=False))


def architecture_for(config: Config, given: str | dict[str, Any], tokenizer: RunTokenizer) -> PreTrainedConfig:
    """Return the config of a model that starts from scratch, with the tokenizer's size and special ids."""
    from_tokenizer = {"vocab_size": tokenizer.size, **tokenizer.special_ids}
    if from_tokenizer["pad_token_id"] in (from_tokenizer["bos_token_id"], from_tokenizer["eos_token_id"]):
        from_tokenizer["pad_token_id"] = None  # or the start token's embedding would begin as zeros
    if isinstance(given, str):
        named = _given_architecture(config, given)
        if config.tokenizer is not None:
            named.get_text_config().update(from_tokenizer)
            set_vocabulary_size(named, tokenizer.size)
        return named
    inline = _inline_config(config, from_tokenizer | given)
    if not any(key.startswith("vocab_size_") for key in given):
        set_vocabulary_size(inline, inline.get_text_config().vocab_size)
    return inline


def named_config(config: Config, name: str, key: str = "model.config") -> PreTrainedConfig:
    """Return the model config in a JSON file, a folder or a repository on the Hub."""
    if name.endswith(".json") and key == "model.config":
        if not os.path.isfile(file := os.path.expanduser(name)):
            raise UserError(f"model.config: there is no file {name}")
        with as_user_error(f"model.config: cannot load {name}"):
            return AutoConfig.from_pretrained(file, trust_remote_code=config.trust_remote_code)
    with from_folder_or_hub(key, name) as path:
        return AutoConfig.from_pretrained(path, trust_remote_code=config.trust_remote_code)


def _inline_config(config: Config, given: dict[str, Any]) -> PreTrainedConfig:
    """Return the model config with these fields. Unless they set a higher limit, it gets the positions of a row."""
    overrides = config.config_overrides or {}
    fields = merged_fields(given, {key: value for key, value in overrides.items() if not key.startswith("rope_")})
    model_type = str(fields.pop("model_type", "llama"))
    if model_type not in CONFIG_MAPPING:
        raise UserError(f"model.config.model_type: transformers has no model type {model_type}")
    config_class = CONFIG_MAPPING[model_type]
    with as_user_error("model.config"):
        default = config_class()
        known = {*default.to_dict(), *default.attribute_map, *inspect.signature(config_class).parameters}
        for key in fields.keys() - known - _UNLISTED_FIELDS:
            raise UserError(unknown_key("config_overrides" if key in overrides else "model.config", key, known))
        if (getattr(default, positions := _positions_key(default), None) or 0) > 0 and _POSITIONS not in fields:
            fields.setdefault(positions, config.data.seq_length)
        built = config_class(**fields)
    return with_fields(built, changed_fields(config, built, trains=True, has_weights=False))
