"""The tokens at which a model stops generating."""

from collections.abc import Iterable
from dataclasses import replace

from transformers import GenerationConfig

from open_llama.model.saved import SavedModel


def add_stop_tokens(settings: GenerationConfig, ids: Iterable[int]) -> None:
    """Make generation stop at these tokens too. The settings' own stay, and stay first."""
    own = [settings.eos_token_id] if isinstance(settings.eos_token_id, int) else settings.eos_token_id or []
    if new := [index for index in dict.fromkeys(ids) if index not in own]:
        settings.eos_token_id = [*own, *new]


def stopping_at(model: SavedModel, ids: list[int]) -> SavedModel:
    """Return the model with these among its stop tokens. One without generation settings gets its config's."""
    if not ids:
        return model
    add_stop_tokens(settings := model.generation_config or GenerationConfig.from_model_config(model.config), ids)
    return replace(model, generation_config=settings)
