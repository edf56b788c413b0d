"""Cross-entropy in chunks of whole rows of logits: a few large operations, none of which waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from open_llama.data.packing import IGNORED
from open_llama.training.logit_transform import LogitTransform

# Tokens whose logits are held at once. At a vocabulary of 250k, 128 take 128 MB. A GPU needs more to stay busy.
_CPU_CHUNK = 128
_ACCELERATOR_CHUNK = 1024


class Gradients(NamedTuple):
    """fp32 sums that a kernel adds to, before the transform's scale. None where none is wanted."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def wanted(self) -> bool:
        return any(each is not None for each in self)


def nll_by_rows(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, sums: Gradients
) -> Tensor:
    size = _CPU_CHUNK if hidden.device.type == "cpu" else _ACCELERATOR_CHUNK
    real, targets = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    hidden = hidden * real  # so padding adds nothing to the weight's gradient
    nll = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight), dtype=torch.float32)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = logits_into(buffer[: len(hidden[rows])], hidden[rows], weight, bias, transform)
        bend = transform.bend(logits) if sums.wanted else None
        nll[rows] = -torch.log_softmax(logits, dim=1, out=logits).gather(1, targets[rows])
        if not sums.wanted:
            continue
        d_logits = logits.exp_().scatter_add_(1, targets[rows], logits.new_full((len(logits), 1), -1))
        if bend is not None:
            d_logits *= bend
        if sums.bias is not None:
            sums.bias.addmv_(d_logits.T, real[rows, 0].float())
        d_logits = d_logits.to(weight.dtype)
        if sums.hidden is not None:
            sums.hidden[rows] = (d_logits @ weight) * real[rows]
        if sums.weight is not None:
            add_product_(sums.weight, d_logits.T, hidden[rows])
    return (nll * real)[:, 0]


def logits_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    """From hidden states and the weight, in either order."""
    if left.dtype == out.dtype:
        torch.mm(left, right.T, out=out)
    else:
        out.copy_(left @ right.T)
    if bias is not None:
        out += bias
    return transform.apply_(out)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
