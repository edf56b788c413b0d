"""Cross-entropy over the output layer without a batch's logits, and the choice of the kernel that computes it.

`hidden` is (tokens, width) throughout, and a target may be `IGNORED`.
"""

import importlib.util
import logging
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from open_llama.data.packing import IGNORED
from open_llama.training.logit_transform import LogitTransform
from open_llama.training.row_loss import Gradients, nll_by_rows
from open_llama.training.tile_loss import nll_by_tiles

__all__ = ["KERNELS", "Kernel", "LogitTransform", "chosen_kernel", "summed_nll", "token_nll"]

logger = logging.getLogger(__name__)

Kernel = Literal["tiles", "rows", "liger"]
KERNELS: dict[Kernel, str] = {
    "tiles": "in tiles of tokens and vocabulary",
    "rows": "in chunks of tokens",
    "liger": "by Liger's fused kernel",
}
_OURS = {"tiles": nll_by_tiles, "rows": nll_by_rows}
_LIGER_CHUNK = 1024  # tokens. By default it takes as few as 64, and rewrites the weight's gradient for each chunk.


def chosen_kernel(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> Kernel:
    """For training. docs/performance.md compares them, and torch's own `linear_cross_entropy`."""
    # Liger rounds the weight's gradient before any loss scale is applied, so in fp16 no scale could stop an overflow.
    if device.type == "cuda" and dtype != torch.float16 and importlib.util.find_spec("liger_kernel"):
        try:
            _check_liger(device, dtype, transform)
            return "liger"
        except Exception as error:  # Triton has no common class for what it cannot compile
            logger.warning("Liger's loss is not used, because it fails here: %s", str(error).partition("\n")[0])
    return _our_kernel(device, dtype)


def token_nll(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """Each target's negative log-likelihood, without gradients. Scores never depend on an optional library."""
    dtype = _product_dtype(weight)
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        kernel = _OURS[_our_kernel(hidden.device, dtype)]
        return kernel(hidden.to(dtype), weight.to(dtype), bias, targets, transform, Gradients())


def summed_nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    kernel: Kernel | None = None,
) -> Tensor:
    """The sum of `token_nll`, with gradients."""
    kernel = kernel or _our_kernel(hidden.device, _product_dtype(weight))
    # Liger gives no gradient at all if `hidden` needs none, as when only the output layer is trained.
    if kernel == "liger" and hidden.requires_grad:
        return _by_liger(hidden, weight, bias, targets, transform)
    return _SummedNll.apply(hidden, weight, bias, targets, transform, _OURS.get(kernel, nll_by_rows))


class _SummedNll(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand. Recomputing them later would cost a third more."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        kernel: Any,
    ) -> Tensor:
        ctx.scale = transform.scale
        ctx.sums = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        dtype = _product_dtype(weight)
        with torch.autocast(hidden.device.type, enabled=False):
            return kernel(hidden.to(dtype), weight.to(dtype), bias, targets, transform, Gradients(*ctx.sums)).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor | None, ...]:
        sums = ctx.sums
        del ctx.sums  # autograd adopts a tensor that nothing else holds, and would copy this one
        return *(None if each is None else each.mul_(d_sum * ctx.scale) for each in sums), None, None, None


def _our_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """The factors of tiles are too small for fp16."""
    return "tiles" if device.type == "cpu" and dtype != torch.float16 else "rows"


def _product_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _by_liger(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as fused

    if transform.scale != 1:
        hidden, bias = hidden * transform.scale, None if bias is None else bias * transform.scale
    dtype = _product_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return fused(
            hidden.to(dtype),
            weight.to(dtype),
            targets,
            bias=None if bias is None else bias.to(dtype),
            ignore_index=IGNORED,
            reduction="sum",
            softcap=transform.cap,
            accum_dtype=torch.float32,
            chunk_mem_const=max(1, _LIGER_CHUNK * len(weight) // hidden.numel()),
        )


def _check_liger(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> None:
    draw = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 16, generator=draw).div(2).to(device).requires_grad_() for rows in (8, 256))
    targets = torch.tensor([IGNORED, *range(0, 252, 36)], device=device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        arguments = hidden, weight, None, targets, transform
        losses = summed_nll(*arguments, "liger"), summed_nll(*arguments, "rows")
    theirs, ours = ((loss, *torch.autograd.grad(loss, (hidden, weight))) for loss in losses)
    if not all(
        (given - expected).norm() <= 0.03 * expected.norm() for given, expected in zip(theirs, ours, strict=True)
    ):
        raise ArithmeticError("its loss or its gradients are wrong")
