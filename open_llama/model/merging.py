"""Merging an adapter into its base. Each merged weight is made only when it is written, and none is kept."""

import copy
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_llama import compat
from open_llama.base_model import EXTENSION_FIELD, LANGUAGES_FIELD
from open_llama.errors import UserError, as_user_error
from open_llama.model.frozen import forward_with
from open_llama.model.loss import trained_rows
from open_llama.model.probes import differ, logits_of, sample_tokens
from open_llama.model.saved import SavedModel, Weight, untie
from open_llama.model.vocabulary import set_vocabulary_size, vocabulary_size

if TYPE_CHECKING:
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer

_CHANGES_RESULTS = "lora: merging an adapter with these settings changes its results; load it with peft instead"


@torch.no_grad()
def merged(adapted: "PeftModel", base: SavedModel) -> SavedModel:
    """Return the `base` with the adapter merged into it, after checking that the logits stay. `adapted` is used up.

    What the adapter's model has not loaded, such as a vision tower, stays as it is. Tied embeddings stay tied, unless
    the adapter treats them and the output layer differently.
    """
    model: PreTrainedModel = adapted.get_base_model()
    trained = [trained_rows(layer)[0][-1:] for layer in model.modules() if hasattr(layer, "trainable_tokens_delta")]
    tokens = torch.cat([sample_tokens(model, 8), *trained])
    expected, changed = logits_of(model, tokens), dict[str, Weight]()
    for name, wrapper in list(_adapted_layers(model)):
        layer, weights = _merged_layer(wrapper)
        model.set_submodule(name, layer)
        changed |= {f"{name}.{key}": weight for key, weight in weights.items()}
    if differ(expected, logits_of(model, tokens)):
        raise UserError(_CHANGES_RESULTS)

    names, state = compat.names_in_model(model, base.weights), model.state_dict(keep_vars=True)
    resized = {
        key for name, (key, stacked) in names.items() if not stacked and state[key].shape != base.weights[name].shape
    }
    # A plain adapter may have brought any weight anew, such as the embeddings, whether or not it trained that.
    anew = {key for key, stacked in names.values() if not stacked} if adapted.adapter_base.is_plain else resized
    changed = {key: Weight.of(each) for key, each in state.items() if each.requires_grad or key in anew} | changed
    config, weights = copy.deepcopy(base.config), _under_saved_names(model, base, names, changed)
    if any(getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config())):
        keys = {layer: f"{name}.weight" for name, layer in model.named_modules()}
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        embeddings, head = (changed.get(keys[layer]) or Weight.of(layer.weight) for layer in ends)
        if not all(map(torch.equal, embeddings.to(torch.float32).parts(), head.to(torch.float32).parts())):
            weights[untie(model, config)[0]] = head
    if vocabulary_size(model) != config.get_text_config().vocab_size:
        set_vocabulary_size(config, vocabulary_size(model))
    if not adapted.adapter_base.is_plain:
        vars(config).pop(EXTENSION_FIELD, None)
        setattr(config, LANGUAGES_FIELD, adapted.adapter_base.languages)
    return base.with_weights(weights, config)


def _adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if type(child).__module__.startswith("peft."):
            yield prefix + name, child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _merged_layer(wrapper: Any) -> tuple[nn.Module, dict[str, Weight]]:
    """Return the plain layer in one of peft's, which now computes with the merged weights, and those weights."""
    if hasattr(wrapper, "modules_to_save"):
        return wrapper.modules_to_save["default"], {}
    adapter = getattr(wrapper, "token_adapter", wrapper)
    layer = adapter.get_base_layer()
    if adapter is not wrapper:
        rows = partial(_with_trained_rows, layer.weight, *trained_rows(adapter))
    elif type(wrapper.base_layer) is nn.Linear and _is_ordinary_lora(wrapper):
        rows = partial(_with_low_rank_update, layer.weight, wrapper)
    else:
        weights = {
            key: _merged_by_peft(wrapper, key, each.shape) for key, each in layer.named_parameters(recurse=False)
        }
        plain = copy.copy(layer)  # since the wrapper is still to be merged into `layer`
        vars(plain)["forward"] = lambda *args, **kwargs: _merged_copy(wrapper)(*args, **kwargs)
        return plain, weights
    weight = Weight(tuple(layer.weight.shape), torch.float32, rows)
    layer.forward = partial(forward_with, layer, weight)
    return layer, {"weight": weight}


def _is_ordinary_lora(wrapper: nn.Module) -> bool:
    from peft.tuners.lora import Linear

    return type(wrapper) is Linear and not (wrapper.lora_variant or wrapper.lora_bias["default"])


def _with_low_rank_update(weight: Tensor, wrapper: "LoraLayer", span: slice) -> Tensor:
    down, up = (each["default"].get_parameter("weight").detach() for each in (wrapper.lora_A, wrapper.lora_B))
    return weight[span].float() + up[span] @ down * wrapper.scaling["default"]


def _with_trained_rows(weight: Tensor, ids: Tensor, rows: Tensor, span: slice) -> Tensor:
    inside = (ids >= span.start) & (ids < span.stop)
    return weight[span].float().index_copy(0, ids[inside] - span.start, rows.detach()[inside])


def _merged_by_peft(wrapper: nn.Module, key: str, shape: torch.Size) -> Weight:
    return Weight(tuple(shape), torch.float32, lambda span: getattr(_merged_copy(wrapper), key).detach()[span])


@lru_cache(1)
@torch.no_grad()
def _merged_copy(wrapper: Any) -> nn.Module:
    """Return a copy of the layer in a wrapper, in fp32, into which peft has merged it. Wrappers may be nested."""
    layer = copy.deepcopy(wrapper).float()
    while hasattr(layer, "base_layer"):
        with as_user_error("lora: peft cannot merge this adapter"):
            layer.merge(safe_merge=False)
        layer = layer.base_layer
    vars(layer).pop("forward", None)
    return layer


def _under_saved_names(
    model: PreTrainedModel, base: SavedModel, names: dict[str, tuple[str, bool]], changed: dict[str, Weight]
) -> dict[str, Weight]:
    """Return the changed weights as the base's files have them. Those may hold each expert of a stack by itself."""

    @lru_cache(2)  # the files take turns between the two stacks of a layer
    def unstacked(key: str) -> dict[str, Tensor]:
        return compat.as_in_files(model, {key: changed[key].whole()})

    def rows(key: str, name: str, span: slice) -> Tensor:
        if name not in unstacked(key):
            raise UserError(_CHANGES_RESULTS)
        return unstacked(key)[name][span]

    return {
        name: Weight(base.weights[name].shape, torch.float32, partial(rows, key, name)) if stacked else changed[key]
        for name, (key, stacked) in names.items()
        if key in changed
    }
