"""Keeping a model from learning a repeated source by heart.

docs/training.md gives the rule in words, and docs/performance.md its evidence.
"""

from functools import partial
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
from open_llama.training.fast_path import layers_of

_AT_NO_RATE = 0.4  # the part of the noise that is left once the learning rate has decayed
_FADING_EPOCHS = 15  # beyond these the noise fades later, or there would be time to learn the source by heart after all
# Beyond these epochs more noise on the inputs would only hide the text, so other kinds grow with 1 - these / epochs:
_MANY_EPOCHS = 40
_IN_LAYERS = 0.36  # the strength of the noise on what each layer adds, which does not fade
_BY_TOKEN = 0.5  # the part of the blanking that takes every occurrence of a token in the row
# The weight decay of the embeddings and the output layer is this, times the rows' mean of sqrt(epochs) - 1.
_DECAY_UNDER_MUON, _DECAY_UNDER_ADAMW = 0.3, 1.5
_DECAY_OF_OTHER_MATRICES = 0.2  # as a part of that
_MOST_DECAYED_EPOCHS = 100
_DRAWS = 1 << 17  # a token's noise is a stretch of so many numbers, which begins in their first half


class Noise:
    """What happens to each token of one forward pass. It is no dataclass, which FSDP would take apart."""

    def __init__(self, blank: Tensor, deviation: Tensor, first_draw: Tensor, in_layers: Tensor | None = None) -> None:
        self.blank, self.deviation, self.first_draw, self.in_layers = blank, deviation, first_draw, in_layers


class RepeatRegulariser:
    """Adds noise to the inputs and the layers' updates in repeated rows, and decays a model from scratch.

    The noise of a token depends on the seed, the step and its place in the global batch alone. It is added by hooks
    around the layers, so compiling and sharding those do not touch it.
    """

    def __init__(self, model: Model, config: Config, args: TrainingArguments, plan: DataPlan, decays: bool) -> None:
        """`decays` is false if the optimizer is a user's, or keeps a copy of the weights that we cannot shrink."""
        self._plan, self._device, factors = plan, args.device, config.regularisation(plan.regularises_repeats)
        self._stages, self._epoch_rows = plan.full_stages, np.array([each.size.epoch_rows for each in plan.sources])
        self._factors = np.array([factors.get(source.name, 0) for source in plan.sources])
        self._step, self._shrinkage = 0, 0.0
        self._strengths = np.zeros((3, len(plan.sources)))  # on the inputs, their part by token, and in the layers
        optim = config.training.optim or args.optim.value
        decay = _DECAY_UNDER_MUON if optim == "muon" else _DECAY_UNDER_ADAMW if optim.startswith("adamw") else 0
        self._decay = decay if decays and not isinstance(config.model, str) else 0
        self._model = model
        self._noise: Noise | None = None
        self._layer_factors: Tensor | None = None  # of this pass. Each layer takes them from another column on.
        draws = np.random.default_rng(plan.seed).standard_normal(_DRAWS, np.float32)
        self._draws = torch.from_numpy(draws).to(args.device)
        model.register_forward_pre_hook(self._take_noise, with_kwargs=True)
        for name, layer in model.named_modules():
            if layer is model.get_input_embeddings() or name.endswith(".embed_tokens_per_layer"):  # as in Gemma 4
                layer.register_forward_hook(self._disturbed)
        self._layers = list(layers_of(model))
        for number, layer in enumerate(self._layers):
            layer.register_forward_hook(partial(self._with_noisy_update, number))

    def begin_step(self, step: int, group: dict[str, Any]) -> None:
        """Set the strengths for the step after so many, given the optimizer's first parameter group."""
        rows = rows_by_source(self._stages, self._plan.global_batch_size, 0, step)
        epochs = np.array(list(rows.values()) or 0) / self._epoch_rows
        strengths, rate = np.array(list(map(repeat_strength, epochs))) * self._factors, float(group["lr"])
        of_peak = min(1, rate / peak) if (peak := float(group.get("initial_lr", 0))) else 1
        fading = of_peak ** np.sqrt(_FADING_EPOCHS / epochs.clip(_FADING_EPOCHS))
        late = 1 - _MANY_EPOCHS / epochs.clip(_MANY_EPOCHS)
        strengths *= _AT_NO_RATE + (1 - _AT_NO_RATE) * fading
        self._strengths = np.stack([strengths, strengths * _BY_TOKEN * late, self._factors * _IN_LAYERS * late])
        self._step = step
        shares = np.array([*next(each for each in reversed(self._stages) if each.start_step <= step).shares.values()])
        repeats = np.sqrt(epochs.clip(1, _MOST_DECAYED_EPOCHS)) - 1
        self._shrinkage = self._decay * rate * float(shares @ (repeats * self._factors))

    def noise(self, batch: Batch, origin: Tensor) -> Noise | None:
        """Return the noise for a batch on the host, unless none of its rows is repeated. Starts get none."""
        if not (strengths := self._strengths[:, origin[:, 0].numpy()]).any():
            return None
        rows, length = (ids := batch["input_ids"].numpy()).shape
        uniform, of_row = np.ones((2, rows, length), dtype=np.float32), np.zeros((rows, 1))
        for row in np.flatnonzero(strengths.any(0)):
            _, slot, first = origin[row].tolist()
            drawn = np.random.default_rng([self._plan.seed, self._step, slot]).random((first + length, 2), np.float32)
            uniform[:, row], of_row[row] = drawn[first:].T, drawn[0, 1]
        positions = batch["position_ids"].numpy() if "position_ids" in batch else np.arange(length)
        inputs, by_token, layers = (strengths[..., None] * (positions > 0)).astype(np.float32)
        of_token = (ids + 1) * of_row  # whose fractional part is uniform, and the same wherever the token stands
        blank = (uniform[0] < inputs - by_token) | (of_token - np.floor(of_token) < by_token)
        parts = [blank, np.sqrt(inputs / (1 - inputs)), (uniform[1] * (_DRAWS // 2)).astype(int)]
        parts += [np.sqrt(layers / (1 - layers))] if layers.any() else []
        return Noise(*(torch.from_numpy(each).to(self._device) for each in parts))

    @torch.no_grad()
    def decay_weights(self) -> None:
        if self._shrinkage:
            ends = {self._model.get_input_embeddings().weight, self._model.get_output_embeddings().weight}
            for weight in (each for each in self._model.parameters() if each.ndim > 1):
                weight.mul_(np.exp(-self._shrinkage * (1 if weight in ends else _DECAY_OF_OTHER_MATRICES)))

    def _take_noise(self, model: nn.Module, args: object, inputs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        self._noise, self._layer_factors = inputs.pop("noise", None), None
        return args, inputs

    @torch.compiler.disable
    def _disturbed(self, layer: nn.Module, args: object, embedded: Tensor) -> Tensor:
        """Multiply by noise that has the mean and the variance of dropout's, and blank some tokens altogether."""
        if (noise := self._noise) is None or embedded.shape[:2] != noise.blank.shape:
            return embedded
        factors = self._factors_of(noise.first_draw, noise.deviation, embedded.shape[-1])
        return (embedded * factors.to(embedded.dtype)).masked_fill_(noise.blank[..., None], 0)

    @torch.compiler.disable
    def _with_noisy_update(self, number: int, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """Multiply what a layer has added to the hidden states by noise like that of the inputs."""
        if (noise := self._noise) is None or noise.in_layers is None or not args:
            return output
        before, after = args[0], output[0] if isinstance(output, tuple) else output
        if not (before.shape == after.shape and after.shape[:-1] == noise.blank.shape):
            return output
        width = after.shape[-1]
        if self._layer_factors is None:
            first = _DRAWS // 2 - noise.first_draw  # another stretch than that of the inputs
            self._layer_factors = self._factors_of(first, noise.in_layers, width + len(self._layers)).to(after.dtype)
        # Activation checkpointing may run this again when another pass's noise is here, so it must keep these factors.
        with torch.autograd.graph.saved_tensors_hooks(_same, _same):
            after = before.to(after.dtype).lerp(
                after, self._layer_factors[..., number : number + width].to(after.dtype)
            )
        return (after, *output[1:]) if isinstance(output, tuple) else after

    def _factors_of(self, first_draw: Tensor, deviation: Tensor, count: int) -> Tensor:
        return self._draws.unfold(0, count, 1)[first_draw].mul_(deviation[..., None]).add_(1)


def _same(tensor: Tensor) -> Tensor:
    return tensor
