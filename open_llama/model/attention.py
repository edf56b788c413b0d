"""Attention that keeps the documents of a row apart, and the choice of its kernel.

The fast kernels build no mask, and compute no masked pair. A model that cannot use them keeps the attention of
transformers, which separates documents with a mask.
"""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from open_llama import compat
from open_llama.model import Model
from open_llama.model.loss import kernels_agree, matmul_dtype
from open_llama.model.probes import differ, logits_of, sample_tokens

# A kernel takes queries, keys and values of shape (tokens, heads, size), the documents' bounds, the length of a row,
# the scale and the sliding window. The row's length stands for the longest document's, so compiled code sees one value.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, float | None, int | None], Tensor]
Attention = Callable[..., tuple[Tensor, None]]  # an attention function of transformers

# Our attention is registered under this name. No mask function has it, so transformers builds no mask.
_NAME = "open_llama_documents"
BOUNDS = "document_bounds"  # the keyword by which the model passes the bounds on to its attention
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")
# torch 2.11 takes grouped heads as they are, and later releases only when they are told to.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}


def document_bounds(position_ids: Tensor) -> Tensor:
    """Return the offset of each document in the rows laid end to end, followed by the number of tokens."""
    starts = (position_ids.flatten() == 0).nonzero()[:, 0]
    return torch.cat([starts, starts.new_tensor([position_ids.numel()])]).int()


@contextmanager
def by_document(model: Model, attention: Attention) -> Iterator[None]:
    """Make the model use `attention`. Include the backward pass, since checkpointed layers run again in it."""
    AttentionInterface.register(_NAME, attention)
    before = compat.attention_name(model.config)
    compat.set_attention_name(model.config, _NAME)
    try:
        yield
    finally:
        compat.set_attention_name(model.config, before)


def document_attention(kernel: Kernel) -> Attention:
    """Wrap a kernel as an attention function of transformers.

    That function takes tensors of shape (rows, heads, length, size), and returns (rows, length, heads, size).
    """

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, None]:
        if attention_mask is not None or dropout or any(inputs.get(name) is not None for name in _UNSUPPORTED):
            raise NotImplementedError("this attention has a mask, dropout, a cap or a bias")
        if BOUNDS not in inputs:
            raise NotImplementedError("the model passes no keywords to its attention")
        rows, _, length, _ = query.shape
        dtype = matmul_dtype(value)
        query, key, value = (each.transpose(1, 2).flatten(0, 1).to(dtype) for each in (query, key, value))
        window = sliding_window if sliding_window and sliding_window < length else None
        return kernel(query, key, value, inputs[BOUNDS], length, scaling, window).unflatten(0, (rows, length)), None

    return attend


def flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, length: int, scale: float | None, window: int | None
) -> Tensor:
    """Attend with torch's FlashAttention, which needs 16 bits and an Ampere GPU or a later one."""
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0), **_GROUPED}
    return cast(Tensor, varlen.varlen_attn(query, key, value, bounds, bounds, length, length, **options))


def masked_kernel(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, length: int, scale: float | None, window: int | None
) -> Tensor:
    """Attend over whole rows with a mask, for a T4 and for fp32, where torch has its memory-efficient kernel.

    That kernel takes no grouped heads, so they are repeated, or torch would fall back to its slow math kernel. Its own
    way of taking documents is not used: the backward pass reserves a whole row's memory for each, however short.
    """
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    query, key, value = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in (query, key, value))
    rows, mask = len(query), None
    if window or len(bounds) > rows + 1:
        tokens = torch.arange(rows * length, device=query.device, dtype=bounds.dtype)
        documents = torch.bucketize(tokens, bounds, right=True).view(rows, 1, length, 1)
        distance = tokens[:length, None] - tokens[:length]
        mask = (documents == documents.mT) & (distance >= 0) & (distance < (window or length))
    result = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return result.transpose(1, 2).flatten(0, 1)


@torch.compiler.disable
def loop_kernel(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, length: int, scale: float | None, window: int | None
) -> Tensor:
    """Call ordinary attention once for each document, which is fastest on a CPU."""
    documents = (each[None].transpose(1, 2).split(bounds.diff().tolist(), 2) for each in (query, key, value))
    results = []
    for queries, keys, values in zip(*documents, strict=True):
        tokens, mask = queries.shape[2], None
        if window and window < tokens:
            mask = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        result = scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        results.append(result.transpose(1, 2))
    return torch.cat(results, 1)[0]


# The kernels of each type of device, under their names in the log. The fastest comes first.
KERNELS: dict[str, dict[str, Kernel]] = {
    "cpu": {"by document": loop_kernel},
    "cuda": {"by document (flash kernel)": flash_kernel, "by document (masked kernel)": masked_kernel},
}


class Layout(NamedTuple):
    """The shape of one layer's attention."""

    heads: tuple[tuple[int, int], ...]  # the number and the size of the heads of queries, keys and values
    window: int | None


def attention_layouts(model: Model, length: int) -> set[Layout] | str:
    """Return the layouts of a model, or the reason why it cannot attend by document."""
    config = model.config.get_text_config()
    if (name := compat.attention_name(model.config)) != "sdpa":
        return f"the model uses {name}"
    if (getattr(config, "attention_chunk_size", None) or length) < length:
        return "the model attends in chunks"
    try:
        layouts = _probed_layouts(model, min(length, 12))
    except Exception as error:  # whatever the model raises, the mask still works
        return _first_line(error.__context__ or error)
    # The probe is too short to reach beyond a window, so it would not notice that one is missing.
    if (getattr(config, "sliding_window", None) or length) < length and not any(each.window for each in layouts):
        return "the model has its sliding window only in the mask"
    return layouts


def fastest_kernel(layouts: Collection[Layout], device: torch.device, dtype: torch.dtype) -> tuple[str, Kernel] | str:
    """Return the first kernel that passes a trial on this device, with its name, or the reason why none does."""
    reason = f"there is no kernel for {device.type}"
    for name, kernel in KERNELS.get(device.type, {}).items():
        try:
            with warnings.catch_warnings(action="ignore"):
                for layout in layouts if kernel is not loop_kernel else ():
                    check_kernel(kernel, layout, device, dtype)
            return name, kernel
        except Exception as error:  # such as for a GPU that is too old, or heads that are too large
            reason = _first_line(error)
    return reason


def check_kernel(kernel: Kernel, layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernel's results and gradients are those of ordinary attention in fp32."""
    draw, bounds = torch.Generator().manual_seed(0), torch.tensor([0, 70, 71, 128], dtype=torch.int32)
    values = [torch.randn(128, *heads, generator=draw).to(dtype) for heads in layout.heads]

    def outcome(kernel: Kernel, where: torch.device, precision: torch.dtype) -> list[Tensor]:
        query, key, value = inputs = [each.to(where, precision, copy=True).requires_grad_() for each in values]
        result = kernel(query, key, value, bounds.to(where), 128, 0.1, layout.window and 4).float()
        return [each.cpu().float() for each in (result, *torch.autograd.grad(result.square().sum(), inputs))]

    if not kernels_agree(outcome(kernel, device, dtype), outcome(loop_kernel, torch.device("cpu"), torch.float32)):
        raise ArithmeticError("the kernel's results are wrong here")


@torch.no_grad()
def _probed_layouts(model: Model, length: int) -> set[Layout]:
    """Return the layouts seen on a row of two documents. Raise unless its logits are those that the mask gives."""
    layers, layouts, attend = set(), set(), document_attention(loop_kernel)

    def recording(module: nn.Module, *arguments: Tensor, **inputs: Any) -> tuple[Tensor, None]:
        layouts.add(
            Layout(tuple((each.shape[1], each.shape[3]) for each in arguments[:3]), inputs.get("sliding_window"))
        )
        layers.add(module)
        return attend(module, *arguments, **inputs)

    tokens = sample_tokens(model, length)
    positions = torch.arange(length, device=model.device)[None] % (length // 2 + 1)
    inputs = {"position_ids": positions, BOUNDS: document_bounds(positions)}
    expected = logits_of(model, tokens, position_ids=positions)
    with by_document(model, recording):
        if differ(expected, logits_of(model, tokens, **inputs)) or not layouts:
            raise NotImplementedError("the model gives other results without one")
        with ExitStack() as trial:  # dropout shows only in training mode, so put the attention layers alone in it
            trial.callback(model.eval)
            trial.enter_context(torch.random.fork_rng(devices=[]))
            for layer in layers:
                trial.enter_context(layer.register_forward_pre_hook(lambda each, _: setattr(each, "training", True)))
            logits_of(model, tokens, **inputs)
    return layouts


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
