"""Merging `config_overrides` into a model's config. transformers would accept a misspelt field, and ignore it."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from open_llama.errors import UserError, as_user_error, unknown_key
from open_llama.sections import merged_fields

_KEY, _ROPE = "config_overrides", "rope_parameters"
Fields = dict[str, Any]


def with_fields(architecture: PreTrainedConfig, changes: Mapping[str, Any]) -> PreTrainedConfig:
    """Return a copy of a model's config with these changes. In a model with a vision tower, its text part gets them."""
    changed = copy.deepcopy(architecture)
    text = changed.get_text_config()
    for key, value in changes.items():
        if key in ("rope_theta", "rope_scaling"):  # as transformers 4 named them
            key, value = _ROPE, {key: value} if key == "rope_theta" else value
        known = {*text.to_dict(), *text.attribute_map} - {"model_type"}
        if key not in known:
            raise UserError(unknown_key(_KEY, key, known))
        if key == _ROPE:
            _check_rope(getattr(text, key) or {}, value, f"{_KEY}.{key}")
        with as_user_error(f"{_KEY}.{key}"):
            setattr(text, key, merged_fields({key: getattr(text, key)}, {key: value})[key])
            if key == _ROPE:
                text.standardize_rope_params()
                text.validate_rope()
    return changed


def _check_rope(present: Mapping[str, Any], given: object, path: str) -> None:
    """A model such as Gemma 3 has parameters for each type of layer."""
    if not isinstance(given, dict):
        raise UserError(f"{path}: expected a mapping, such as {{rope_theta: 1e6}}")
    by_layer = any(isinstance(each, dict) for each in present.values())
    known = {*present} if by_layer else {*present, *RopeParameters.__annotations__}
    for key, value in given.items():
        if key not in known:
            raise UserError(unknown_key(path, key, known) + f"; this model has {', '.join(present)}" * by_layer)
        if by_layer:
            _check_rope(present[key] or {}, value, f"{path}.{key}")
        elif key == "rope_type" and value not in (kinds := ("default", *ROPE_INIT_FUNCTIONS)):
            raise UserError(f"{path}.{key}: expected one of {', '.join(kinds)}")
        elif key in ("rope_theta", "factor") and not (type(value) in (int, float) and value > 0):
            raise UserError(f"{path}.{key}: expected a number above 0")
