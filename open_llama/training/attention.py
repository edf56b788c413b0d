"""Attention over the documents of packed rows, each by itself: no mask is built, and no masked pair is computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

# With no mask function under this name, transformers makes no mask.
_NAME = "open_llama_documents"
BOUNDS = "document_bounds"  # the model's keyword that reaches the attention
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


def document_bounds(position_ids: Tensor) -> Tensor:
    """Where documents begin in the rows laid end to end, and lastly where those end."""
    starts = (position_ids.flatten() == 0).nonzero()[:, 0]
    return torch.cat([starts, starts.new_tensor([position_ids.numel()])]).int()


@contextmanager
def by_document(model: Any, attention: Any = None) -> Iterator[None]:
    """Has to last through the backward pass, in which checkpointed layers run again."""
    AttentionInterface.register(_NAME, attention or document_attention)
    config = model.config
    before, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = before


def document_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **inputs: Any,
) -> tuple[Tensor, None]:
    """Takes (rows, heads, length, size), and gives (rows, length, heads, size), as transformers expects."""
    if attention_mask is not None or dropout or any(inputs.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("this attention has a mask, dropout, a cap or a bias")
    if BOUNDS not in inputs:
        raise NotImplementedError("the model passes no keywords to its attention")
    rows, _, length, _ = query.shape
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    tokens = [each.transpose(1, 2).flatten(0, 1).to(dtype) for each in (query, key, value)]
    window = sliding_window if sliding_window and sliding_window < length else None
    return kernel_for(device)(*tokens, inputs[BOUNDS], length, scaling, window).unflatten(0, (rows, length)), None


def kernel_for(device: str) -> Any:
    return in_a_loop if device == "cpu" else by_flash


def by_flash(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None, window: int | None
) -> Tensor:
    """`longest` is the length of a row, not of the longest document, so that compiled code sees one value."""
    from torch.nn.attention.varlen import varlen_attn

    options = {"scale": scale, "window_size": (window - 1 if window else -1, 0), "enable_gqa": True}
    result: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)  # type: ignore[arg-type]
    return result


@torch.compiler.disable
def in_a_loop(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None, window: int | None
) -> Tensor:
    """(tokens, heads, size) in and out."""
    documents = (each[None].transpose(1, 2).split(bounds.diff().tolist(), 2) for each in (query, key, value))
    results = []
    for queries, keys, values in zip(*documents, strict=True):
        length, mask = queries.shape[2], None
        if window and window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        result = scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        results.append(result.transpose(1, 2))
    return torch.cat(results, 1)[0]
