"""Keeping a model from learning a repeated source by heart.

docs/training.md gives the rule in words, and docs/performance.md its evidence.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from open_llama.config.schema import Config
from open_llama.data.data_plan import DataPlan
from open_llama.loader import Batch
from open_llama.mixture.plan import repeat_strength, rows_by_source
from open_llama.model import Model

_AT_NO_RATE = 0.4  # the part of the noise that is left once the learning rate has decayed
_FADING_EPOCHS = 15  # beyond these the noise fades later, or there would be time to learn the source by heart after all
# The weight decay of the embeddings and the output layer is this, times the rows' mean of sqrt(epochs) - 1.
_DECAY_UNDER_MUON, _DECAY_UNDER_ADAMW = 0.3, 1.5
_DECAY_OF_OTHER_MATRICES = 0.2  # as a part of that
_MOST_DECAYED_EPOCHS = 100
_DRAWS = 1 << 17  # a token's noise is a stretch of so many numbers, which begins in their first half


class Noise:
    """What happens to each input embedding of one forward pass. It is no dataclass, which FSDP would take apart."""

    def __init__(self, blank: Tensor, deviation: Tensor, first_draw: Tensor) -> None:
        self.blank, self.deviation, self.first_draw = blank, deviation, first_draw


class RepeatRegulariser:
    """Adds noise to the input embeddings of repeated rows, and decays the weights of a model from scratch.

    The noise of a token depends on the seed, the step and its place in the global batch alone. It is added before the
    first layer, so compiling, checkpointing and sharding the layers do not touch it.
    """

    def __init__(self, model: Model, config: Config, args: TrainingArguments, plan: DataPlan, decays: bool) -> None:
        """`decays` is false if the optimizer is a user's, or keeps a copy of the weights that we cannot shrink."""
        self._plan, self._device, factors = plan, args.device, config.regularisation(plan.regularises_repeats)
        self._stages, self._epoch_rows = plan.full_stages, np.array([each.size.epoch_rows for each in plan.sources])
        self._factors = np.array([factors.get(source.name, 0) for source in plan.sources])
        self._step, self._strengths, self._shrinkage = 0, np.zeros(len(plan.sources)), 0.0
        optim = config.training.optim or args.optim.value
        decay = _DECAY_UNDER_MUON if optim == "muon" else _DECAY_UNDER_ADAMW if optim.startswith("adamw") else 0
        self._decay = decay if decays and not isinstance(config.model, str) else 0
        self._model = model
        self._noise: Noise | None = None
        draws = np.random.default_rng(plan.seed).standard_normal(_DRAWS, np.float32)
        self._draws = torch.from_numpy(draws).to(args.device)
        model.register_forward_pre_hook(self._take_noise, with_kwargs=True)
        for name, layer in model.named_modules():
            if layer is model.get_input_embeddings() or name.endswith(".embed_tokens_per_layer"):  # as in Gemma 4
                layer.register_forward_hook(self._disturbed)

    def begin_step(self, step: int, group: dict[str, Any]) -> None:
        """Set the strengths for the step after so many, given the optimizer's first parameter group."""
        rows = rows_by_source(self._stages, self._plan.global_batch_size, 0, step)
        epochs = np.array(list(rows.values()) or 0) / self._epoch_rows
        strengths, rate = np.array(list(map(repeat_strength, epochs))) * self._factors, float(group["lr"])
        of_peak = min(1, rate / peak) if (peak := float(group.get("initial_lr", 0))) else 1
        fading = of_peak ** np.sqrt(_FADING_EPOCHS / epochs.clip(_FADING_EPOCHS))
        self._step, self._strengths = step, strengths * (_AT_NO_RATE + (1 - _AT_NO_RATE) * fading)
        shares = np.array([*next(each for each in reversed(self._stages) if each.start_step <= step).shares.values()])
        repeats = np.sqrt(epochs.clip(1, _MOST_DECAYED_EPOCHS)) - 1
        self._shrinkage = self._decay * rate * float(shares @ (repeats * self._factors))

    def noise(self, batch: Batch, origin: Tensor) -> Noise | None:
        """Return the noise for a batch on the host, unless none of its rows is repeated. Starts get none."""
        if not (strengths := self._strengths[origin[:, 0].numpy()]).any():
            return None
        rows, length = batch["input_ids"].shape
        uniform = np.ones((2, rows, length), dtype=np.float32)
        for row in np.flatnonzero(strengths):
            _, slot, first = origin[row].tolist()
            drawn = np.random.default_rng([self._plan.seed, self._step, slot]).random((first + length, 2), np.float32)
            uniform[:, row] = drawn[first:].T
        positions = batch["position_ids"].numpy() if "position_ids" in batch else np.arange(length)
        strengths = (strengths[:, None] * (positions > 0)).astype(np.float32)
        parts = uniform[0] < strengths, np.sqrt(strengths / (1 - strengths)), (uniform[1] * (_DRAWS // 2)).astype(int)
        return Noise(*(torch.from_numpy(each).to(self._device) for each in parts))

    @torch.no_grad()
    def decay_weights(self) -> None:
        if self._shrinkage:
            ends = {self._model.get_input_embeddings().weight, self._model.get_output_embeddings().weight}
            for weight in (each for each in self._model.parameters() if each.ndim > 1):
                weight.mul_(np.exp(-self._shrinkage * (1 if weight in ends else _DECAY_OF_OTHER_MATRICES)))

    def _take_noise(self, model: nn.Module, args: object, inputs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        self._noise = inputs.pop("noise", None)
        return args, inputs

    @torch.compiler.disable
    def _disturbed(self, layer: nn.Module, args: object, embedded: Tensor) -> Tensor:
        """Multiply by noise that has the mean and the variance of dropout's, and blank some tokens altogether."""
        if (noise := self._noise) is None or embedded.shape[:2] != noise.blank.shape:
            return embedded
        factors = self._draws.unfold(0, embedded.shape[-1], 1)[noise.first_draw].mul_(noise.deviation[..., None])
        return (embedded * factors.add_(1).to(embedded.dtype)).masked_fill_(noise.blank[..., None], 0)
