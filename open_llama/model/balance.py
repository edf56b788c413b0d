"""The load-balancing loss of a mixture of experts, taken over the whole global batch.

It is that of transformers: the sum over the experts of their share of the tokens, times their mean probability. That
is not a mean over tokens. So every pass of a step is given the shares of the whole step, which have no gradient.
"""

from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed
from torch import Tensor

from open_llama.data.documents import IGNORED
from open_llama.errors import UserError
from open_llama.model import Model


class ExpertBalance:
    """Gives each forward pass its part of a step's balance loss, whatever the micro-batches and the ranks are."""

    def __init__(self, weight: float, experts_per_token: int) -> None:
        self._weight, self._experts_per_token = weight, experts_per_token
        self._counted: Tensor | int = 0  # the tokens of each expert in this rank's later passes
        self._shares: Tensor | None = None

    @classmethod
    def of(cls, model: Model, by_default: bool) -> Self | None:
        """Return the balance of a model that has one. Unless `by_default`, its config must ask for it."""
        config = model.config.get_text_config()
        weight = getattr(config, "router_aux_loss_coef", 0)
        if not (weight and (by_default or getattr(config, "output_router_logits", False))):
            return None
        return cls(weight, getattr(model, "num_experts_per_tok", None) or config.num_experts_per_tok)

    @torch.no_grad()
    def begin_step(self, model: Model, later_passes: Sequence[dict[str, Tensor]]) -> None:
        """Count where the tokens of all passes but the first will go. That takes a forward pass, without the loss."""
        self._counted, self._shares = 0, None
        for inputs in map(dict, later_passes):
            targets = inputs.pop("shift_labels")
            output = model.eval()(**inputs, scored_places=torch.zeros_like(targets[:, :1]), output_router_logits=True)
            self._counted = self._counted + self._sums(output.router_logits or (), targets)[0]

    def summed_loss(self, router_logits: Sequence[Tensor], targets: Tensor) -> Tensor | float:
        """Return what a pass adds to its targets' summed loss. In a step's first pass, every rank must call this."""
        if not router_logits:  # the config has the weight, and the layers are dense
            return 0.0
        counts, probabilities = self._sums(router_logits, targets)
        if self._shares is None:
            counts += self._counted
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(counts)
            self._shares = counts / counts.sum().clamp(min=1) * self._experts_per_token
        return self._weight * len(counts) * (self._shares * probabilities).sum() / len(router_logits)

    def _sums(self, router_logits: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens of each expert and their probabilities for it, over all layers and without padding."""
        real = (targets != IGNORED).view(-1, 1)
        counts = probabilities = torch.zeros((), dtype=torch.int64, device=targets.device)
        for logits in router_logits:
            if logits.shape[:-1] != (len(real),):
                raise UserError("model: its kind of router cannot be balanced; set router_aux_loss_coef to 0")
            layer = logits.float().softmax(-1)
            chosen = layer.topk(self._experts_per_token).indices
            counts = counts + (torch.zeros_like(layer, dtype=torch.bool).scatter_(1, chosen, True) & real).sum(0)
            probabilities = probabilities + (layer * real).sum(0)
        return counts, probabilities
