"""How llama.cpp lays out each family of models: the names and the order of its tensors, and its settings.

The facts are those of llama.cpp's build 9222. tests/tools/shipping compares each family's logits with transformers'.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from open_llama.errors import UserError
from open_llama.model.saved import SavedModel, Weight

_Settings = dict[str, Any]  # by the name of the `GGUFWriter`'s method, without `add_`
_Tensors = dict[str, Weight]
_OF_PLAIN_YARN = ("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings")
_NOT_OF_SCALING = ("mrope_section", "mrope_interleaved", "partial_rotary_factor")  # among the rope_parameters


@dataclass(frozen=True)
class Layout:
    architecture: str
    settings: _Settings
    tensors: _Tensors


def layout_of(model: SavedModel) -> Layout:
    """Return the model as llama.cpp reads it, or refuse one that it would run otherwise than transformers."""
    config = model.config.get_text_config()
    if config.model_type not in _FAMILIES or model.is_quantized:
        kinds = ", ".join(kind.removesuffix("_text") for kind in _FAMILIES)
        raise UserError(f"writes unquantized models of the types {kinds}, and this one is {model.config.model_type}")
    architecture, adapt = _FAMILIES[config.model_type]
    activation = "gelu_pytorch_tanh" if "gemma" in architecture else "silu"
    _require(
        config, hidden_act=activation, hidden_activation=activation, use_bidirectional_attention=(None, False, "vision")
    )
    tensors, layer = _language_tensors(model), config.per_layer_config[-1]
    head = getattr(layer, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": layer.num_key_value_heads,
        **dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), head),
        "layer_norm_rms_eps": getattr(config, "rms_norm_eps", None) or config.norm_eps,
        "vocab_size": config.vocab_size,
        **_rope(config, architecture),
    }
    adapt(config, settings, tensors)
    return Layout(architecture, settings, _renamed(tensors, architecture, config.num_hidden_layers))


def _require(config: PreTrainedConfig, **allowed: object) -> None:
    for key, values in allowed.items():
        values = values if isinstance(values, tuple) else (values,)
        if getattr(config, key, values[0]) not in values:
            raise UserError(f"llama.cpp cannot run a {config.model_type} model whose {key} is {getattr(config, key)}")


def _language_tensors(model: SavedModel) -> _Tensors:
    """Return the weights of the decoder and the output layer, named as in a model for text. Experts are stacked."""
    skeleton, tensors, experts = model.skeleton, {}, dict[str, dict[int, Weight]]()
    places = {module: name for name, module in skeleton.named_modules()}
    decoder, head = places[skeleton.get_decoder()], skeleton.get_output_embeddings()
    for name, (key, converted) in model.model_names.items():
        expert = re.search(r"(layers\.\d+\.\w+\.experts)\.(\d+)(\..+)", name)
        if converted and expert:
            experts.setdefault(f"model.{expert[1]}{expert[3]}", {})[int(expert[2])] = model.weights[name]
        elif key.startswith(f"{decoder}."):
            tensors["model" + key.removeprefix(decoder)] = model.weights[name]
        elif key.startswith(f"{places[head]}."):
            tensors["lm_head" + key.removeprefix(places[head])] = model.weights[name]
    if head.weight is skeleton.get_input_embeddings().weight and (tied := tensors.pop("lm_head.weight", None)):
        tensors.setdefault("model.embed_tokens.weight", tied)
    for name, each in experts.items():
        tensors[name] = _stacked([each[number] for number in range(len(each))])
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:  # saved as the model holds them
        both, prefix = tensors.pop(name), name.removesuffix("gate_up_proj")
        tensors |= {f"{prefix}{part}_proj.weight": _half(both, half) for half, part in enumerate(("gate", "up"))}
        tensors[f"{prefix}down_proj.weight"] = tensors.pop(f"{prefix}down_proj")
    return tensors


def _stacked(parts: list[Weight]) -> Weight:
    shape = len(parts), *parts[0].shape
    return Weight(shape, parts[0].dtype, lambda span: torch.stack([each.whole() for each in parts[span]]))


def _half(both: Weight, half: int) -> Weight:
    shape = both.shape[0], both.shape[1] // 2, both.shape[2]
    return Weight(shape, both.dtype, lambda span: both.rows(span).chunk(2, 1)[half])


def _renamed(tensors: _Tensors, architecture: str, layers: int) -> _Tensors:
    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, renamed = gguf.get_tensor_name_map(kind, layers), {}
    for name, weight in tensors.items():
        known = name if name == "rope_freqs.weight" else names.get_name(name, try_suffixes=(".weight", ".bias"))
        if known is None or (known.endswith("attn_output.bias") and architecture != "llama"):
            raise UserError(f"llama.cpp has no place for the weight {name} in a {architecture} model")
        renamed[known] = weight
    return renamed


def _change(tensors: _Tensors, ending: str, change: Callable[[Tensor], Tensor]) -> None:
    """Apply `change` to each whole tensor whose name has this ending, which is a regular expression."""

    def changed(weight: Weight) -> Weight:
        shape = change(torch.empty(weight.shape, device="meta")).shape
        return Weight(tuple(shape), torch.float32, lambda span: _whole_changed(weight, change)[span])

    tensors |= {name: changed(weight) for name, weight in tensors.items() if re.search(f"{ending}$", name)}


@lru_cache(2)  # its parts are asked for one after the other, and two changes may be chained
def _whole_changed(weight: Weight, change: Callable[[Tensor], Tensor]) -> Tensor:
    return change(weight.whole().float())


def _rename(tensors: _Tensors, pattern: str, replacement: str) -> None:
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)


def _rope(config: PreTrainedConfig, architecture: str) -> _Settings:
    rope = config.rope_parameters.get("full_attention") or config.rope_parameters
    local = config.rope_parameters.get("sliding_attention") or {}
    kind, settings = rope["rope_type"], {"rope_freq_base": rope["rope_theta"]}
    settings |= {"rope_freq_base_swa": local["rope_theta"]} if local else {}
    if kind == "linear" or (kind == "yarn" and rope.keys() <= {*_OF_PLAIN_YARN, *_NOT_OF_SCALING}):
        settings |= {"rope_scaling_type": gguf.RopeScalingType(kind), "rope_scaling_factor": rope["factor"]}
        if kind == "yarn":
            settings["rope_scaling_orig_ctx_len"] = rope["original_max_position_embeddings"]
    elif kind != {"llama": "llama3", "gemma4": "proportional"}.get(architecture) and kind != "default":
        raise UserError(f"cannot write the rope_parameters {rope}")
    if local.get("rope_type", "default") != "default":
        raise UserError(f"cannot write the rope_parameters {local}")
    return settings


def _tiled(tensor: Tensor, groups: int, each: int, first: int = 0) -> Tensor:
    """Reorder the rows from `first` on, which are `groups` of `each` blocks, so that the groups take turns."""
    blocks = tensor[first:].unflatten(0, (groups, each, -1))
    return torch.cat([tensor[:first], blocks.transpose(0, 1).flatten(0, 2)])


def _qwen(config: PreTrainedConfig, settings: _Settings, tensors: _Tensors) -> None:
    """llama.cpp has no sliding window for these, so the context ends where the window would begin to matter."""
    if getattr(config, "sliding_window", None):
        settings["context_length"] = min(settings["context_length"], config.sliding_window)
    if experts := getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None):
        _require(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=([], None))
        settings |= {"expert_count": experts, "expert_used_count": config.num_experts_per_tok}
        settings["expert_feed_forward_length"] = getattr(config, "moe_intermediate_size", config.intermediate_size)


def _llama(config: PreTrainedConfig, settings: _Settings, tensors: _Tensors) -> None:
    """It rotates neighbouring entries of a head, where transformers pairs the head's two halves."""
    _qwen(config, settings, tensors)
    size = settings["key_length"]
    _change(
        tensors, r"[qk]_proj\.\w+", lambda each: each.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
    )
    _rename(tensors, r"^model\.(layers\.\d+)\.\w+\.experts\.(w\d)", r"\1.feed_forward.experts.\2")
    if config.rope_parameters["rope_type"] == "llama3":
        usual = settings["rope_freq_base"] ** -(torch.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = Weight.of(usual / ROPE_INIT_FUNCTIONS["llama3"](config)[0])  # the divisors


def _require_two_kinds_of_layer(config: PreTrainedConfig) -> None:
    if len(set(config.layer_types)) == 1:
        raise UserError(f"llama.cpp cannot run a {config.model_type} model whose layer_types are all alike")


def _period(config: PreTrainedConfig) -> int:
    """Return how many layers there are for each one with full attention. llama.cpp knows only a regular mix."""
    _require_two_kinds_of_layer(config)
    full = [kind == "full_attention" for kind in config.layer_types]
    period = [*full, True].index(True) + 1
    if full != [(number + 1) % period == 0 for number in range(len(full))]:
        raise UserError(f"llama.cpp cannot run a {config.model_type} model with these layer_types")
    return period


def _qwen_3_5(config: PreTrainedConfig, settings: _Settings, tensors: _Tensors) -> None:
    keys, values, size = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim
    _require(config, linear_value_head_dim=size)
    settings |= {"ssm_conv_kernel": config.linear_conv_kernel_dim, "ssm_state_size": size, "ssm_group_count": keys}
    settings |= {"ssm_time_step_rank": values, "ssm_inner_size": size * values}
    settings["full_attention_interval"] = _period(config)
    settings["rope_dimension_count"] = int(settings["key_length"] * config.rope_parameters["partial_rotary_factor"])
    settings["rope_dimension_sections"] = [*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0]
    _change(tensors, r"(?<!linear_attn\.)norm\.weight", lambda each: each + 1)
    _change(tensors, "A_log", lambda each: -each.exp())
    _change(tensors, r"conv1d\.weight", lambda each: each.squeeze(1))
    # The value heads that share a key head lie together in transformers, and take turns in llama.cpp.
    _change(tensors, r"(in_proj_qkv|conv1d)\.weight", lambda each: _tiled(each, keys, values // keys, 2 * keys * size))
    _change(tensors, r"(in_proj_[zab]\.weight|A_log|dt_bias)", lambda each: _tiled(each, keys, values // keys))
    _change(tensors, r"out_proj\.weight", lambda each: _tiled(each.T, keys, values // keys).T.contiguous())
    _rename(tensors, "dt_bias$", "dt_proj.bias")


def _gemma_3(config: PreTrainedConfig, settings: _Settings, tensors: _Tensors) -> None:
    _require(config, attn_logit_softcapping=None)
    if set(config.layer_types) == {"sliding_attention"}:  # which llama.cpp can run only as far as the window reaches
        rope = config.rope_parameters["sliding_attention"]
        settings |= {"rope_freq_base": rope["rope_theta"], "context_length": config.sliding_window}
        settings["rope_scaling_type"] = gguf.RopeScalingType.NONE
    elif "sliding_attention" in config.layer_types:
        settings |= {"sliding_window": config.sliding_window, "sliding_window_pattern": _period(config)}
    settings["final_logit_softcapping"] = config.final_logit_softcapping or 0.0
    _change(tensors, r"norm\.weight", lambda each: each + 1)
    # llama.cpp scales queries by the size of a head, except in the model of 62 layers. Their norm makes up for that.
    assumed = config.hidden_size // config.num_attention_heads if config.num_hidden_layers == 62 else config.head_dim
    _change(tensors, r"q_norm\.weight", lambda each: each * (assumed / config.query_pre_attn_scalar) ** 0.5)


def _gemma_4(config: PreTrainedConfig, settings: _Settings, tensors: _Tensors) -> None:
    _require(config, enable_moe_block=False)
    _require_two_kinds_of_layer(config)
    layers, local = range(config.num_hidden_layers), [kind == "sliding_attention" for kind in config.layer_types]
    size = config.per_layer_config[[*local, True].index(True) % len(local)].head_dim
    settings |= dict.fromkeys(("key_length_swa", "value_length_swa", "rope_dimension_count_swa"), size)
    settings |= {"sliding_window": config.sliding_window, "sliding_window_pattern": local}
    settings["head_count_kv"] = [config.per_layer_config[layer].num_key_value_heads for layer in layers]
    settings["feed_forward_length"] = [len(tensors[f"model.layers.{layer}.mlp.up_proj.weight"]) for layer in layers]
    settings["shared_kv_layers"] = config.num_kv_shared_layers
    settings["embedding_length_per_layer_input"] = config.hidden_size_per_layer_input or 0
    settings["final_logit_softcapping"] = config.final_logit_softcapping or 0.0
    rope = config.rope_parameters["full_attention"]
    divisors = torch.full((settings["key_length"] // 2,), 1e30)  # a huge divisor stops the rotation
    divisors[: int(rope.get("partial_rotary_factor", 1) * settings["key_length"]) // 2] = rope.get("factor", 1)
    tensors["rope_freqs.weight"] = Weight.of(divisors)
    _rename(tensors, "layer_scalar$", "layer_scalar.weight")


def _lfm2(config: PreTrainedConfig, settings: _Settings, tensors: _Tensors) -> None:
    _require(config, conv_bias=False)
    _require_two_kinds_of_layer(config)
    settings["head_count_kv"] = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
    settings["feed_forward_length"] = len(tensors["model.layers.0.feed_forward.w1.weight"])
    settings["shortconv_l_cache"] = config.conv_L_cache
    _change(tensors, r"conv\.conv\.weight", lambda each: each.squeeze(1))


# By the `model_type` of the text config: llama.cpp's name for it, and what it needs besides the common settings.
_FAMILIES: dict[str, tuple[str, Callable[[PreTrainedConfig, _Settings, _Tensors], None]]] = {
    "llama": ("llama", _llama),
    "mistral": ("llama", _llama),
    "mixtral": ("llama", _llama),
    "qwen2": ("qwen2", _qwen),
    "qwen3": ("qwen3", _qwen),
    "qwen3_moe": ("qwen3moe", _qwen),
    "qwen3_5_text": ("qwen35", _qwen_3_5),
    "gemma3_text": ("gemma3", _gemma_3),
    "gemma4_text": ("gemma4", _gemma_4),
    "lfm2": ("lfm2", _lfm2),
}
