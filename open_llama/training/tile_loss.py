"""Cross-entropy for a CPU, in tiles of logits that are small enough to stay in its cache.

A tile holds exp(logit - its row's largest logit in that tile), and is never normalised: the factor that would do it is
one number a row, so it is put on the small side of each product. The target's entry is kept apart in fp32, because
its gradient is a difference that rounding to bf16 would lose.
"""

import torch
from torch import Tensor

from open_llama.data.packing import IGNORED
from open_llama.training.logit_transform import LogitTransform
from open_llama.training.row_loss import Gradients, add_product_, logits_into

_TILE = 1 << 19  # logits
# With gradients a chunk's tiles are all kept, in the memory of this many fp32 rows. A wider output layer gets as many
# rows as it is wide: they take no more than it does, and its gradient is rewritten less often.
_KEPT_ROWS = 128
_SCORED_ROWS = 512


def nll_by_tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, sums: Gradients
) -> Tensor:
    real = (targets != IGNORED).nonzero()[:, 0]
    nll = hidden.new_zeros(len(targets), dtype=torch.float32)
    if not len(real):
        return nll
    size = max(_KEPT_ROWS, weight.shape[1]) * 4 // weight.element_size() if sums.wanted else _SCORED_ROWS
    chunks = real.tensor_split(-(-len(real) // size))
    layer = _TiledLayer(weight, bias, transform, len(chunks[0]), sums)
    for rows in chunks:
        nll[rows], d_hidden = layer.chunk(hidden[rows], targets[rows])
        if sums.hidden is not None:
            sums.hidden[rows] = d_hidden
    return nll


class _TiledLayer:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, transform: LogitTransform, rows: int, sums: Gradients
    ) -> None:
        self._weight, self._bias, self._transform, self._sums = weight, bias, transform, sums
        self._width = min(len(weight), max(64, _TILE // rows // 64 * 64))
        self._columns = [slice(first, first + self._width) for first in range(0, len(weight), self._width)]
        self._scratch = weight.new_empty(rows * self._width, dtype=torch.float32)
        self._kept = weight.new_empty(rows * len(weight)) if sums.wanted else None

    def chunk(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and the gradient of `hidden`. The layer's own gradients are added to the sums."""
        count, sums = len(hidden), self._sums
        peaks, totals, picked = hidden.new_empty(3, len(self._columns), count, 1, dtype=torch.float32)
        home, column = targets // self._width, (targets % self._width)[:, None]
        tiles = []
        for number, columns in enumerate(self._columns):
            weight, bias = self._weight[columns], None if self._bias is None else self._bias[columns]
            kept = None if self._kept is None else self._kept[count * columns.start :][: count * len(weight)]
            memory = kept if kept is not None and kept.dtype == torch.float32 else self._scratch
            tile = memory[: count * len(weight)].view(count, -1)
            logits_into(tile, hidden, weight, bias, self._transform)
            torch.gather(tile, 1, column.clamp(max=len(weight) - 1), out=picked[number])
            bend = None if kept is None else self._transform.bend(tile)
            tile.sub_(torch.amax(tile, 1, keepdim=True, out=peaks[number])).exp_()
            torch.sum(tile, 1, keepdim=True, out=totals[number])
            if kept is not None:
                here = home == number
                tile[here, column[here, 0]] = 0
                tiles.append(kept.view_as(tile).copy_(tile if bend is None else tile.mul_(bend)))

        normaliser = (peaks + totals.log()).logsumexp(0)
        logit = picked[home, torch.arange(count)]
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        if not tiles:
            return (normaliser - logit)[:, 0], d_hidden

        for tile, factor, columns in zip(tiles, (peaks - normaliser).exp(), self._columns, strict=True):
            if sums.hidden is not None:
                d_hidden.addcmul_(tile @ self._weight[columns], factor)
            if sums.weight is not None:
                add_product_(sums.weight[columns], tile.T, (hidden * factor).to(tile.dtype))
            if sums.bias is not None:
                sums.bias[columns].addmv_(tile.T.float(), factor[:, 0])
        d_logit = (logit - normaliser).expm1()
        if (bend := self._transform.bend(logit)) is not None:
            d_logit *= bend
        if sums.weight is not None:
            sums.weight.index_add_(0, targets, d_logit * hidden)
        if sums.bias is not None:
            sums.bias.index_add_(0, targets, d_logit[:, 0])
        return (normaliser - logit)[:, 0], d_hidden.addcmul_(d_logit, self._weight[targets])
