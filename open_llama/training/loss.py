"""Cross-entropy over the output layer, a few rows at a time, so that a batch's logits never exist all at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Tokens whose logits are held at once. At a vocabulary of 250k, 128 take 128 MB. A GPU needs more to stay busy.
_CPU_CHUNK = 128
_ACCELERATOR_CHUNK = 1024


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output layer's result: Cohere scales it, and Gemma 2 caps it softly."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | None:
        """The derivative at each logit, or None where it is one throughout."""
        if self.cap is not None:
            return (transformed / self.cap).square_().neg_().add_(1).mul_(self.scale)
        return None if self.scale == 1 else transformed.new_tensor(self.scale)


def token_nll(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """Each target's negative log-likelihood, without gradients. `hidden` is (tokens, width)."""
    nll = hidden.new_empty(len(targets), dtype=torch.float32)
    dtype = _product_dtype(weight)
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        for rows, logits in _logit_chunks(hidden.to(dtype), weight.to(dtype), bias, transform):
            nll[rows] = _nll_(logits, targets[rows])
    return nll


def summed_nll(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """The sum of `token_nll`, with gradients."""
    return _SummedNll.apply(hidden, weight, bias, targets, transform)


class _SummedNll(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand. Recomputing them later would cost a third more."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> Tensor:
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        nll = hidden.new_empty(len(targets), dtype=torch.float32)
        dtype = _product_dtype(weight)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, logits in _logit_chunks(hidden, weight, bias, transform):
                slope = transform.slope(logits)
                nll[rows] = _nll_(logits, targets[rows])
                d_logits = logits.exp_().scatter_add_(1, targets[rows, None], logits.new_full((len(logits), 1), -1))
                if slope is not None:
                    d_logits *= slope
                if d_bias is not None:
                    d_bias += d_logits.sum(0)
                d_logits = d_logits.to(dtype)
                if d_hidden is not None:
                    d_hidden[rows] = d_logits @ weight
                if d_weight is not None and dtype == d_weight.dtype:
                    d_weight.addmm_(d_logits.T, hidden[rows])
                elif d_weight is not None:
                    d_weight += d_logits.T @ hidden[rows]
        ctx.gradients = [d_hidden, d_weight, d_bias]
        return nll.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # autograd adopts a tensor that nothing else holds, and would copy this one
        return *(None if gradient is None else gradient.mul_(d_sum) for gradient in gradients), None, None


def _product_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _logit_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform
) -> Iterator[tuple[slice, Tensor]]:
    """Logits in fp32, each chunk in the memory of the one before."""
    size = _CPU_CHUNK if hidden.device.type == "cpu" else _ACCELERATOR_CHUNK
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight), dtype=torch.float32)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = buffer[: len(hidden[rows])]
        if hidden.dtype == logits.dtype:
            torch.mm(hidden[rows], weight.T, out=logits)
        else:
            logits.copy_(hidden[rows] @ weight.T)
        if bias is not None:
            logits += bias
        yield rows, transform.apply_(logits)


def _nll_(logits: Tensor, targets: Tensor) -> Tensor:
    """Leaves log-probabilities in `logits`."""
    torch.log_softmax(logits, dim=1, out=logits)
    return -logits.gather(1, targets[:, None])[:, 0]
