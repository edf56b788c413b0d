"""What a model does to its output layer's result: Cohere scales it, and Gemma 2 caps it softly."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def bend(self, transformed: Tensor) -> Tensor | None:
        """The derivative at each logit over `scale`, or None where that is one throughout."""
        return None if self.cap is None else (transformed / self.cap).square_().neg_().add_(1)
