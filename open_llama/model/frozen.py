"""A frozen model that is held as it was saved, in 16 bits, or else in 4, and that computes as if it were in fp32.

A weight is widened only while it is used, which is exact. So the results are those of the model loaded in fp32.
"""

import copy
import ctypes
import importlib.util
import logging
import platform
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig, PreTrainedModel

from open_llama import compat
from open_llama.errors import UserError
from open_llama.model import Model
from open_llama.model.loss import matmul_dtype, trained_rows
from open_llama.model.probes import idle_weights, logits_of, sample_tokens, true_size
from open_llama.model.saved import PART_SIZE, SavedModel, Weight, set_dtype
from open_llama.model.vocabulary import vocabulary_size

if TYPE_CHECKING:
    from peft.tuners.trainable_tokens import TrainableTokensLayer

logger = logging.getLogger(__name__)

_NARROW = (torch.bfloat16, torch.float16)


def check_quantizer() -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("lora.quantize: needs bitsandbytes; install open_llama with its extra `nf4`")


def load_as_saved(
    load: Callable[..., PreTrainedModel], saved: SavedModel, device: torch.device, quantize: bool
) -> PreTrainedModel:
    """Call `load` with the arguments of `from_pretrained` that keep the weights small, and send them to the device."""
    names = saved.model_names
    odd = [name for name in names if saved.weights[name].dtype.is_floating_point]
    odd = [name for name in odd if saved.weights[name].dtype != saved.dtype]
    narrow = saved.dtype in _NARROW and not (saved.is_quantized or any(names[name][1] for name in odd))
    options: dict[str, object] = {"dtype": saved.dtype if narrow else torch.float32}
    options |= {"device_map": {"": device}} if quantize or device.type == "cuda" else {}
    if quantize:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.float32}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    copied = "device_map" in options or any(converted for _, converted in names.values())
    with compat.reading_without_mapping() if copied else nullcontext():
        model = _with_tidy_heap(load, options) if quantize and device.type == "cpu" else load(**options)
    for layer in filter(is_quantized, model.modules()):
        layer.support_avx512bf16_for_cpu = False  # or a validation would repack it into a form that cannot be trained
    if narrow:
        _undo_rounding(model, {name: saved.weights[name] for name in odd})
    if quantize:
        small = sum(true_size(layer.weight) for layer in filter(is_quantized, model.modules()))
        logger.info("%.0f%% of the base is held in 4 bits", 100 * small / sum(map(true_size, model.parameters())))
    return model.requires_grad_(False)


def _with_tidy_heap(load: Callable[..., PreTrainedModel], options: dict[str, object]) -> PreTrainedModel:
    """Give free memory back after each weight. Quantizing on a CPU would leave more holes than the model is large."""
    with nn.modules.module.register_module_parameter_registration_hook(lambda *_: release_free_memory()):
        return load(**options)


def release_free_memory() -> None:
    """Give the holes in the heap back to the system. glibc keeps them, and large tensors never fill them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_quantized(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit"


def _undo_rounding(model: PreTrainedModel, in_other_precision: dict[str, Weight]) -> None:
    """Restore what loading in 16 bits has rounded: tensors that the files hold in fp32, and computed constants."""
    state = model.state_dict(keep_vars=True)
    for name, (key, _) in compat.names_in_model(model, in_other_precision).items():
        if state[key].is_floating_point():
            state[key].data = in_other_precision[name].whole().to(state[key].device, torch.float32)
    rounded = {name: each for name, each in model.named_buffers() if each.dtype in _NARROW and name not in state}
    if rounded:
        set_dtype(config := copy.deepcopy(model.config), torch.float32)
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            exact = dict(type(model)(config).named_buffers())
        for name, buffer in rounded.items():
            buffer.data = exact[name].to(buffer.device, torch.float32)


def widen_on_use(model: Model) -> None:
    """Make a model with 16-bit weights compute in fp32, or in the precision of autocast. It may have an adapter.

    Its matrices, token embeddings and experts stay as they are. Small and trained weights are widened for good.
    """
    owners: dict[nn.Module, list[str]] = {
        layer: _large_weights(layer, vocabulary_size(model)) for layer in model.modules()
    }
    large = {getattr(layer, name) for layer, names in owners.items() for name in names}
    _widen(model, keep=large | idle_weights(model))
    # Bound methods let all layers share one compiled graph. Dynamo would tell each `partial` from the others.
    for layer, names in owners.items():
        inner = _innermost(layer)
        if names and isinstance(inner, nn.Linear | nn.Embedding):
            layer.forward = MethodType(_forward_with_own_weight, layer)
        elif hasattr(layer, "trainable_tokens_delta") and owners[inner]:
            layer.forward = MethodType(
                _forward_with_trained_rows, layer
            )  # peft would round them, in a copy of the weight
        elif owners.get(inner) and not isinstance(inner, nn.Linear | nn.Embedding):
            layer.forward = MethodType(_forward_with_wide_experts, layer)
    if large:
        try:
            with torch.no_grad():
                logits_of(model, sample_tokens(model, 2))
        except UserError:  # it reaches into a layer for its weight
            logger.warning("this model cannot keep its weights in 16 bits, so it takes twice the memory")
            _widen(model, keep=set())


def _widen(model: Model, keep: set[Tensor]) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in _NARROW and tensor not in keep:
            tensor.data = tensor.data.float()


def _large_weights(layer: nn.Module, tokens: int) -> list[str]:
    """Return the names of the layer's own weights that are worth keeping in 16 bits."""
    frozen = {name: each for name, each in layer.named_parameters(recurse=False) if not each.requires_grad}
    narrow = {name: each for name, each in frozen.items() if each.dtype in _NARROW}
    if type(layer).forward is nn.Linear.forward or (isinstance(layer, nn.Embedding) and len(layer.weight) == tokens):
        return list(narrow.keys() & {"weight"})
    return [name for name, each in narrow.items() if each.ndim == 3] if "Experts" in type(layer).__name__ else []


def _innermost(layer: Any) -> Any:
    """Return the layer that peft has wrapped, or else the layer itself."""
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def forward_with(layer: nn.Linear | nn.Embedding, weight: Weight | Tensor, inputs: Tensor) -> Tensor:
    """Return the result of a linear layer or an embedding, with this weight in place of its own."""
    if isinstance(layer, nn.Embedding):
        ids = inputs.flatten()
        return _looked_up(layer, weight[ids] if isinstance(weight, Tensor) else weight.at(ids), inputs.shape)
    dtype = matmul_dtype(inputs.float() if inputs.dtype in _NARROW else inputs)
    if isinstance(weight, Tensor) and (weight.dtype == dtype or weight.requires_grad):
        return nn.functional.linear(inputs.to(dtype), weight.to(dtype), layer.bias)
    result = _matmul(inputs.to(dtype), weight)
    return result if layer.bias is None else result + layer.bias.to(dtype)


def _forward_with_own_weight(layer: nn.Linear | nn.Embedding, inputs: Tensor) -> Tensor:
    return forward_with(layer, layer.weight, inputs)


def _looked_up(layer: nn.Embedding, rows: Tensor, shape: torch.Size) -> Tensor:
    """Return what an embedding makes of these rows. Its class may scale them."""
    small = copy.copy(layer)
    vars(small).update(weight=rows.float(), padding_idx=None)
    return type(layer).forward(small, torch.arange(len(rows), device=rows.device).view(shape))


@torch.compiler.disable
def _matmul(inputs: Tensor, weight: Weight | Tensor) -> Tensor:
    return _Matmul.apply(inputs, Weight.of(weight) if isinstance(weight, Tensor) else weight)


class _Matmul(torch.autograd.Function):
    """Multiplies by a frozen weight that is converted part by part. Autograd would keep a converted copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        result = inputs.new_empty(*inputs.shape[:-1], len(weight))
        for span in weight.spans():
            result[..., span] = inputs @ _converted(weight.rows(span), inputs.dtype).T
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, None]:
        total = d_result.new_zeros(*d_result.shape[:-1], ctx.weight.shape[1], dtype=torch.float32)
        for span in ctx.weight.spans():
            total += d_result[..., span] @ _converted(ctx.weight.rows(span), d_result.dtype)
        return total.to(d_result.dtype), None


def _converted(part: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a part of a weight in `dtype`, until the next call. A new tensor for each would fragment a CPU's heap."""
    if part.device.type != "cpu" or part.numel() > PART_SIZE:
        return part.to(dtype)
    return _scratch(dtype, threading.get_ident())[: part.numel()].view_as(part).copy_(part)


@lru_cache(4)
def _scratch(dtype: torch.dtype, thread: int) -> Tensor:
    return torch.empty(PART_SIZE, dtype=dtype)


def _forward_with_trained_rows(adapter: "TrainableTokensLayer", inputs: Tensor) -> Tensor:
    layer, (ids, rows) = cast(nn.Linear | nn.Embedding, adapter.base_layer), trained_rows(adapter)
    if isinstance(layer, nn.Embedding):
        tokens = inputs.flatten()
        places = ids.new_full((len(layer.weight),), -1).index_copy_(0, ids, torch.arange(len(ids)).to(ids))[tokens]
        trained = nn.functional.embedding(places.clamp(min=0), rows)
        return _looked_up(layer, torch.where(places[:, None] < 0, layer.weight[tokens], trained), inputs.shape)
    logits = layer(inputs)
    trained = nn.functional.linear(inputs.to(logits.dtype), rows, None if layer.bias is None else layer.bias[ids])
    return logits.index_copy(-1, ids, trained.to(logits.dtype))


def _forward_with_wide_experts(layer: nn.Module, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Run a stack of experts, or peft's wrapper of one, on converted weights. The backward pass converts them again."""
    experts, dtype = _innermost(layer), matmul_dtype(hidden)
    narrow = {name: weight for name in _large_weights(experts, 0) if (weight := getattr(experts, name)).dtype != dtype}

    def run(hidden: Tensor) -> Tensor:
        try:
            for name, weight in narrow.items():
                setattr(experts, name, nn.Parameter(weight.to(dtype), requires_grad=False))
            return type(layer).forward(layer, hidden, *args, **kwargs)
        finally:
            for name, weight in narrow.items():
                setattr(experts, name, weight)

    return checkpoint(run, hidden, use_reentrant=False) if narrow and torch.is_grad_enabled() else run(hidden)


def round_frozen_layers(model: Model, dtype: torch.dtype) -> None:
    """Store the frozen linear layers and experts in `dtype`, and make those in 4 bits compute in it.

    Mixed precision would round them at every step. Doing it once gives the same results in less time or memory.
    """
    if hasattr(model, "peft_config") and model.peft_config["default"].use_dora:  # it takes their norm in fp32
        return
    ends = {*model.get_input_embeddings().modules(), *model.get_output_embeddings().modules()}
    for layer in model.modules():
        if is_quantized(layer):
            layer.compute_dtype = dtype
        elif type(layer) is nn.Linear and layer not in ends and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.to(dtype)
        elif not isinstance(layer, nn.Linear | nn.Embedding):
            for weight in map(layer.get_parameter, _large_weights(layer, 0)):
                weight.data = weight.data.to(dtype)
