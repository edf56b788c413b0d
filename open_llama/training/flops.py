"""The arithmetic that a model needs for its tokens, and the most that a device can do."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from open_llama.data.packing import IGNORED

# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. The first name that is part of the device's counts.
_PEAKS = {
    **{"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250},
    **{"A100": 312, "L40S": 362, "L4": 121, "V100": 125, "T4": 65},
}


@dataclass(frozen=True)
class ModelFlops:
    """Of a forward and a backward pass. Nothing that is recomputed, masked or padded counts."""

    per_token: float
    per_pair: float  # of a token and one that it attends to

    @classmethod
    def of(cls, model: Any) -> "ModelFlops":
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        looked_up = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
        looked_up -= set(head.parameters())
        per_token = 0.0
        for weight in model.parameters():
            if weight.ndim > 1 and weight not in looked_up:
                used = getattr(config, "num_experts_per_tok", len(weight)) / len(weight) if weight.ndim == 3 else 1
                per_token += (6 if weight.requires_grad else 4) * weight.numel() * used
        heads = getattr(config, "num_attention_heads", 0)
        width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        return cls(per_token, 12 * getattr(config, "num_hidden_layers", 0) * width)


def tokens_and_pairs(batch: dict[str, Tensor]) -> tuple[int, int]:
    """A sliding window is not taken into account."""
    real = batch["shift_labels"].numpy() != IGNORED
    positions = batch["position_ids"].numpy() if "position_ids" in batch else np.arange(real.shape[1])
    return int(real.sum()), int(((positions + 1) * real).sum())


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet, or else the speed of the device's fastest matrix product in a short trial."""
    if device.type == "cuda" and dtype != torch.float32:
        name = f" {torch.cuda.get_device_name(device).replace('-', ' ')} "
        if known := next((peak for part, peak in _PEAKS.items() if f" {part} " in name and " MIG " not in name), None):
            return known * 1e12
    rates, size = [], 128
    while size <= 8192:
        matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
        for _ in range(3):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        rates.append(2 * size**3 / min(seconds))
        if min(seconds) > 0.002:
            break
        size *= 2
    return max(rates)
