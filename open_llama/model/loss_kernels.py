"""Our two kernels for cross-entropy over the output layer: chunks of tokens for a GPU, and tiles for a CPU.

Each returns every target's negative log-likelihood, and adds the gradients of their sum to `sums`. It multiplies in the
precision of `hidden`.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_llama import compat
from open_llama.data.documents import IGNORED


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: Cohere scales it, and Gemma 2 caps it softly."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        """Transform the logits in place, and return them."""
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def cap_slope(self, transformed: Tensor) -> Tensor | None:
        """Return the derivative of the soft cap at each transformed logit, or None if there is no cap."""
        return None if self.cap is None else (transformed / self.cap).square_().neg_().add_(1)


# The tokens whose logits are held at once. At a vocabulary of 250k, 128 take 128 MB. A GPU needs more to stay busy.
_CPU_CHUNK = 128
_ACCELERATOR_CHUNK = 1024
_FUSED_CHUNK = 4096  # in as much memory, since no logit is ever stored in fp32
_ALIGNED_VOCABULARY = {"cuda": 64}  # a GPU's fastest matrix kernels need rows of logits that are a multiple of this


class Gradients(NamedTuple):
    """The fp32 gradients that a kernel adds to, without the transform's scale. One that is not wanted is None."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    first_row: int = 0  # of those that `weight` is for. Under LoRA only the rows of new tokens are trained.

    @property
    def wanted(self) -> bool:
        return any(each is not None for each in (self.hidden, self.weight, self.bias))

    def add_to_weight(self, first: int, d_logits: Tensor, hidden: Tensor) -> None:
        """Add the gradient of the vocabulary's rows from `first` on. `d_logits` has a row for each."""
        assert self.weight is not None
        low, high = max(first, self.first_row), min(first + len(d_logits), self.first_row + len(self.weight))
        if low < high:
            total = self.weight[low - self.first_row : high - self.first_row]
            _add_matmul_(total, d_logits[low - first : high - first], hidden)


class SoftTargets(NamedTuple):
    """A teacher's prediction for each token, before its output layer. Ids beyond that layer have probability 0."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    share: float  # of KL(teacher ‖ student) in the loss. The rest is cross-entropy.

    def log_probabilities(self, tokens: slice) -> Tensor:
        logits = self.hidden.new_empty(len(self.hidden[tokens]), len(self.weight), dtype=torch.float32)
        _logits_into(logits, self.hidden[tokens], self.weight, self.bias, self.transform)
        return torch.log_softmax(logits, dim=1, out=logits)


def nll_by_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    sums: Gradients,
    soft: SoftTargets | None = None,
    fused: bool = False,
) -> Tensor:
    """Compute the loss for a chunk of tokens at a time, in a few large operations that never wait for the device.

    If it is `fused`, all that lies between the matrix products is compiled into one kernel.
    """
    vocabulary, on_cpu = len(weight), hidden.device.type == "cpu"
    size = _CPU_CHUNK if on_cpu else _FUSED_CHUNK if fused else _ACCELERATOR_CHUNK
    if padding := -vocabulary % _ALIGNED_VOCABULARY.get(hidden.device.type, 1):
        weight, given = hidden.new_empty(vocabulary + padding, weight.shape[1]), weight
        weight[:vocabulary], weight[vocabulary:] = given, 0
        bias = None if bias is None else torch.nn.functional.pad(bias, (0, padding))
    weight = weight.to(hidden.dtype)
    real, targets = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    hidden = hidden * real  # so padding adds nothing to the weight's gradient
    nll = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        d_logits = torch.mm(hidden[chunk], weight.T, out=buffer[: len(hidden[chunk])])
        taught = (soft.log_probabilities(chunk), soft.share) if soft else ()
        nll[chunk] = (_fused if fused else _into_gradient)(
            d_logits, bias, targets[chunk], transform, vocabulary, sums.wanted, *taught
        )
        if sums.bias is not None:
            sums.bias.add_((real[chunk].T.to(weight.dtype) @ d_logits)[0, :vocabulary])
        if sums.hidden is not None:
            sums.hidden[chunk] = (d_logits @ weight) * real[chunk]
        if sums.weight is not None:
            sums.add_to_weight(0, d_logits.T, hidden[chunk])
    return (nll * real)[:, 0]


def _into_gradient(
    products: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    vocabulary: int,
    wanted: bool,
    theirs: Tensor | None = None,
    share: float = 0,
) -> Tensor:
    """Return each token's loss from the output layer's products and, if `wanted`, put its gradient in their place.

    A teacher's log-probabilities, `theirs`, have this `share` in the loss.
    """
    logits = transform.apply_(products.float() if bias is None else products.float().add_(bias))
    slope = transform.cap_slope(logits) if wanted else None
    logits[:, vocabulary:] = -torch.inf
    nll = (share - 1) * torch.log_softmax(logits, dim=1, out=logits).gather(1, targets)
    if theirs is not None:
        taught = theirs.exp()
        nll += share * theirs.sub_(logits[:, : taught.shape[1]]).mul_(taught).sum(1, keepdim=True)
    if not wanted:
        return nll
    if torch.compiler.is_compiling():  # a scatter would make it store the logits
        logits.exp_().sub_((1 - share) * (torch.arange(logits.shape[1], device=logits.device) == targets))
    else:
        logits.exp_().scatter_add_(1, targets, torch.full_like(nll, share - 1))
    if theirs is not None:
        logits[:, : taught.shape[1]].sub_(taught, alpha=share)
    products.copy_(logits if slope is None else logits.mul_(slope))
    return nll


def _fused(products: Tensor, bias: Tensor | None, targets: Tensor, *others: Any) -> Tensor:
    for tensor in (products, targets):
        compat.mark_length_as_dynamic(tensor)
    return _compiled()(products, None if bias is None else bias.detach(), targets, *others)


_compiled = cache(lambda: torch.compile(_into_gradient))


def _logits_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    """Write the transformed logits into `out`. The factors are the hidden states and the weight, in either order."""
    if left.dtype == out.dtype:
        torch.mm(left, right.T, out=out)
    else:
        out.copy_(left @ right.T)
    if bias is not None:
        out += bias
    return transform.apply_(out)


def _add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which may have a higher precision."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


# The logits in a tile. With gradients a tile costs several more small operations, and four times as many are faster.
_TILE = 1 << 20
# With gradients all tiles of a chunk are kept, in the memory of this many tokens' fp32 logits. A wider output layer
# gets as many tokens as it is wide: they take no more memory than it does, and its gradient is rewritten less often.
_TRAINED_CHUNK = 128
_SCORED_CHUNK = 512  # tokens, without gradients
# Up to this log-sum-exp, exp neither overflows nor loses anything that counts. Beyond it, as in GPT-2, each token's
# largest logit in a tile is subtracted first, which reads the tile twice more.
_SAFE_LOG_SUM = 40


def nll_by_tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, sums: Gradients
) -> Tensor:
    """Compute the loss in tiles of logits that are small enough to stay in a CPU's cache.

    A tile holds exp(logit), and is never normalised: the factor that would do it is one number for each token, so it is
    put on the small side of each matmul. The target's entry is kept apart in fp32, because its gradient is a difference
    that rounding to bf16 would lose.
    """
    real = (targets != IGNORED).nonzero()[:, 0]
    nll = hidden.new_zeros(len(targets), dtype=torch.float32)
    if not len(real):
        return nll
    size = max(_TRAINED_CHUNK, weight.shape[1]) * 4 // hidden.element_size() if sums.wanted else _SCORED_CHUNK
    chunks = real.tensor_split(-(-len(real) // size))
    # A frozen 16-bit weight is widened tile by tile, which spares a copy of twice its size.
    weight = weight if weight.element_size() < hidden.element_size() else weight.to(hidden.dtype)
    layer = _TiledLayer(weight, bias, transform, len(chunks[0]), sums, hidden.dtype)
    for chunk in chunks:
        nll[chunk], d_hidden = layer.nll(hidden[chunk], targets[chunk])
        if sums.hidden is not None:
            sums.hidden[chunk] = d_hidden
    return nll


class _TiledLayer:
    """The output layer, cut into tiles of shape (vocabulary entries, tokens). Matmuls are a tenth faster that way."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        tokens: int,
        sums: Gradients,
        dtype: torch.dtype,
    ) -> None:
        self._weight, self._bias, self._transform, self._sums = weight, bias, transform, sums
        logits = 4 * _TILE if sums.wanted else _TILE
        across = tokens if weight.dtype == dtype else max(tokens, weight.shape[1])
        self._height = min(len(weight), max(64, logits // across // 64 * 64))
        self._parts = [slice(first, first + self._height) for first in range(0, len(weight), self._height)]
        # For training, each tile is computed where it is kept, in the matmul's precision. Scores reuse one, in fp32.
        if sums.wanted:
            self._memory = weight.new_empty(len(weight) * tokens, dtype=dtype)
        else:
            self._memory = weight.new_empty(self._height * tokens, dtype=torch.float32)
        self._shifted = False

    def nll(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's loss and the gradient of `hidden`, and add the layer's own gradients to the sums."""
        tiles, peaks, normaliser, logit = self._exponentials(hidden, targets)
        if not (self._shifted or (normaliser.abs() < _SAFE_LOG_SUM).all()):
            self._shifted = True
            tiles, peaks, normaliser, logit = self._exponentials(hidden, targets)
        sums, d_hidden = self._sums, torch.zeros_like(hidden, dtype=torch.float32)
        if not sums.wanted:
            return normaliser - logit, d_hidden

        for tile, factor, part in zip(tiles, (peaks - normaliser).exp(), self._parts, strict=True):
            if sums.hidden is not None:
                d_hidden.addcmul_(tile.T @ self._weight[part].to(tile.dtype), factor[:, None])
            if sums.weight is not None:
                sums.add_to_weight(part.start, tile, (hidden * factor[:, None]).to(tile.dtype))
            if sums.bias is not None:
                sums.bias[part].addmv_(tile.float(), factor)
        d_logit = (logit - normaliser).expm1()
        if (slope := self._transform.cap_slope(logit)) is not None:
            d_logit *= slope
        if sums.weight is not None:
            rows = targets - sums.first_row
            trained = (rows >= 0) & (rows < len(sums.weight))
            sums.weight.index_add_(0, rows[trained], (d_logit[:, None] * hidden)[trained])
        if sums.bias is not None:
            sums.bias.index_add_(0, targets, d_logit)
        return normaliser - logit, d_hidden.addcmul_(d_logit[:, None], self._weight[targets])

    def _exponentials(self, hidden: Tensor, targets: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        """Return the tiles, what was subtracted from their logits, and each token's log-sum-exp and target logit."""
        count, wanted = len(hidden), self._sums.wanted
        peaks, totals = hidden.new_zeros(2, len(self._parts), count, dtype=torch.float32)
        picked, target_tile = hidden.new_zeros(count, dtype=torch.float32), targets // self._height
        tiles = []
        for number, part in enumerate(self._parts):
            weight, bias = self._weight[part], None if self._bias is None else self._bias[part, None]
            tile = self._memory[part.start * count if wanted else 0 :][: len(weight) * count].view(-1, count)
            _logits_into(tile, weight.to(hidden.dtype), hidden, bias, self._transform)
            tokens = (target_tile == number).nonzero()[:, 0]
            at_targets = targets[tokens] - part.start, tokens
            picked[tokens] = tile[at_targets].float()
            slope = self._transform.cap_slope(tile) if wanted else None
            if self._shifted:
                peaks[number] = peak = tile.amax(0)
                tile -= peak
            tile.exp_()[at_targets] = 0
            totals[number] = tile.sum(0)
            tiles.append(tile if slope is None else tile.mul_(slope))
        return tiles, peaks, (peaks + totals.log()).logsumexp(0).logaddexp(picked), picked
