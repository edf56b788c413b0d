"""`torch.compile`, layer by layer: all layers share one graph, and our hooks and the loss stay outside it."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from open_llama.training.sharding import wants

FIELDS = ("torch_compile", "torch_compile_backend", "torch_compile_mode")
_WORTH_IT = 500  # steps


@dataclass(frozen=True)
class Compiling:
    """The config's `torch_compile` fields. The Trainer never sees them, or it would compile the whole model."""

    asked: bool | None = None
    backend: str = "inductor"
    mode: str | None = None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Compiling":
        asked, backend, mode = map(fields.get, FIELDS)
        return cls(True if backend or mode else asked, backend or "inductor", mode)

    def apply(self, model: Any, args: Any, by_document: bool) -> int:
        """Returns how many layers are compiled. By default those of a long run on the flash kernel are."""
        suits = by_document and args.device.type == "cuda" and args.max_steps >= _WORTH_IT
        suits = suits and not wants("deepspeed", args) and not args.use_liger_kernel
        if not (suits and importlib.util.find_spec("triton") if self.asked is None else self.asked):
            return 0
        if not self.asked:
            torch._dynamo.config.suppress_errors = True  # it warns, and runs the layer as it is
        layers = list(_layers(model))
        for layer in layers:
            layer.forward = torch.compile(layer.forward, backend=self.backend, mode=self.mode)
        return len(layers)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)
