"""What the data side needs to know about the model that a config names."""

import logging

from open_llama.config.schema import Config, FromScratch, TrainedTokenizer
from open_llama.errors import UserError, blame, folder_or_hub_name

logger = logging.getLogger(__name__)

LANGUAGES_FIELD = "open_llama_languages"  # in the model's config.json: `lang_code` indexes this list


def tokenizer_choice(config: Config) -> tuple[str, str | TrainedTokenizer]:
    """The key that decides the tokenizer, and the name that it gives or how to train one."""
    if isinstance(config.model, str) and isinstance(config.tokenizer, TrainedTokenizer):
        logger.warning("tokenizer.train is ignored: the weights of %s need their own tokenizer", config.model)
    elif config.tokenizer is not None:
        return "tokenizer", config.tokenizer
    name = config.model.config if isinstance(config.model, FromScratch) else config.model
    if not isinstance(name, str):
        raise UserError("tokenizer: required, as a name, a folder or {train: {vocab_size: N}}")
    return "model", name


def language_list(config: Config) -> tuple[str, ...]:
    """A continued model keeps its codes, and new languages come after them."""
    saved = saved_languages(config.model) if isinstance(config.model, str) else []
    listed = config.data.languages
    if listed is not None and listed[: len(saved)] != saved[: len(listed)]:
        raise UserError(f"data.languages: must begin with the languages of {config.model}: {', '.join(saved)}")
    return tuple(dict.fromkeys([*saved, *(listed or config.data.source_languages)]))


def saved_languages(model: str) -> list[str]:
    from transformers import PreTrainedConfig

    with blame(f"model: cannot load {model}"):
        fields, _ = PreTrainedConfig.get_config_dict(folder_or_hub_name("model", model))
    return fields.get(LANGUAGES_FIELD, [])
