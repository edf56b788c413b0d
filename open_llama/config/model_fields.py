"""Comparing two models' configs in the fields that decide what their weights mean."""

import inspect
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from open_llama.errors import as_user_error

# A field counts unless it is known to be harmless, so that those of a new architecture count too.
_HARMLESS = re.compile(
    # notes on the file, and heads for other tasks
    r"_name_or_path|open_llama_.*|.*_version|architectures|auto_map|.*dtype|id2label|label2id|problem_type|summary_.*"
    # the vocabulary, learnt positions and tying, which the weights show themselves
    r"|vocab_size.*|.*_token_(id|ids|index)|n_positions|n_ctx|tie_word_embeddings|num_nextn_predict_layers|mtp_.*"
    # what only training reads
    r"|.*(dropout|pdrop|layerdrop|drop_path|jitter).*|.*_loss_(coef.*|alpha|weight)|.*initializer_.*|init_std"
    # how the same result is computed and returned
    r"|use_cache|cache_implementation|output_(attentions|hidden_states|router_logits)|return_dict|pretraining_tp"
    r"|num_logits_to_keep|chunk_size_feed_forward|use_mamba_kernels|reorder_and_upcast_attn|max_window_layers"
)
# Models read these even where their config's class does not declare them. Any other such field is a stray note.
_UNDECLARED = {"model_type", "rope_parameters", "layer_types", "sliding_window", "per_layer_config", "is_causal"}
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}


def field_differences(one: str, other: str) -> list[tuple[str, str, str]]:
    """Return each field that counts and differs between two configs in JSON, with its two values."""
    if one == other:
        return []
    first, second = (dict(_meaning(json.loads(text))) for text in (one, other))
    pairs = ((key, first.get(key), second.get(key)) for key in first | second)
    return [(key, _shown(a), _shown(b)) for key, a, b in pairs if not _equal(a, b)]


def _equal(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)  # some converters round to fp32
    return _SYNONYMS.get(str(one), one) == _SYNONYMS.get(str(other), other)


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)


def _meaning(fields: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield the fields that count, with defaults filled in and in today's spelling if transformers has their class."""
    from transformers import CONFIG_MAPPING

    if fields.get("model_type") not in CONFIG_MAPPING:
        return _counted(fields, None, "")
    with as_user_error("model: cannot read its config"):
        config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    return _counted(config.to_dict(), None if "auto_map" in fields else config, "")


def _counted(fields: Mapping[str, Any], config: object, prefix: str) -> Iterator[tuple[str, object]]:
    declared = {*inspect.signature(type(config)).parameters, *_UNDECLARED} if hasattr(config, "to_dict") else fields
    idle = {"partial_rotary_factor"} if fields.get("partial_rotary_factor") == 1 else set()
    if "rope_type" in fields:
        idle.add("type")  # its former name
    if not re.search("dynamic|longrope|yarn", str(fields.get("rope_parameters") or fields.get("rope_scaling"))):
        idle |= {"max_position_embeddings"}  # only those scale by it
    width, heads = fields.get("head_dim"), fields.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and width * heads == fields.get("hidden_size"):
        idle.add("head_dim")  # the default, which some files spell out
    for key, value in fields.items():
        if key in declared and key not in idle and not _HARMLESS.fullmatch(str(key)):
            if isinstance(value, dict):
                yield from _counted(value, getattr(config, "__dict__", {}).get(key), f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value
