"""Muon for a model's hidden matrices and Adam for its other weights, with the rates and initialisation that suit them.

Muon (Jordan et al., 2024) replaces the momentum of a matrix by one with the same singular vectors, and singular
values of about 1.
`torch.optim.Muon` does not serve: it takes neither the stacked weights of experts nor weights that FSDP2 has sharded,
and it computes in bf16, which is slow on a CPU and on a T4.
"""

import itertools
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, TrainingArguments
from transformers.pytorch_utils import Conv1D

from open_llama.config.resolving import ResolvedConfig
from open_llama.config.training_fields import SCHEDULE_OPTIONS, STABLE_THEN_DECAY, Training
from open_llama.errors import UserError
from open_llama.model import local_part
from open_llama.model.architecture import ModelSize
from open_llama.training import orthogonal

_MOMENTUM = 0.9
# Adam's rates as multiples of Muon's. Large embeddings with a high rate learn fastest, but an output layer needs small
# weights and a low rate. Tied ones lie in between: their ratio holds at width 128, and falls with the width's root.
_RATE_RATIOS = {"embeddings": 5.0, "tied embeddings": 1.0, "output layer": 0.15, "other weights": 0.3}
_STARTING_STD = {"embeddings": 0.4, "output layer": 0.001}
# The starting standard deviation of these, times the root of their inputs.
_HIDDEN_GAIN, _TIED_GAIN = 0.5, 1.0


def muon_rate(size: ModelSize, batch_tokens: int, steps: int) -> float:
    """Return Muon's peak learning rate for a model that starts from scratch, to two digits."""
    for_model = (size.width / 128) ** -0.4 * (size.depth / 2) ** -0.1
    for_run = (batch_tokens / 2048) ** 0.1 * (steps / 800) ** (-1 / 3)
    return float(f"{min(0.03 * for_model * for_run, 0.08):.2g}")


def default_settings(config: ResolvedConfig, size: ModelSize | None) -> dict[str, Any]:
    """Return the rates and the schedule of a new run, which docs/training.md explains with their evidence."""
    given, steps = config.training, config.training.max_steps
    rate, decay = 3e-3 if config.lora else 5e-4, 0.02
    if size and not config.lora:
        rate = muon_rate(size, config.batch_size * config.data.seq_length, steps)
        decay = float(f"{min(0.1, size.width / 6400):.2g}")
    settings: dict[str, Any] = {
        **{"learning_rate": rate, "weight_decay": decay},
        **{"adam_beta1": 0.8, "adam_beta2": 0.99, "adam_epsilon": 1e-10, "max_grad_norm": 0.0},
        # The schedule is in whole steps, so that the warm-up stays as it is in a branch that ends early.
        **{"lr_scheduler_type": STABLE_THEN_DECAY, "warmup_steps": math.ceil(steps / 50)},
    }
    if given.lr_scheduler_type in (None, STABLE_THEN_DECAY):
        most = max(0, steps - (Training(settings) | given).whole_warmup_steps)
        if given.schedule_options.get("num_decay_steps", 0) > most:
            raise UserError(f"training.{SCHEDULE_OPTIONS}.num_decay_steps: only {most} steps follow the warm-up")
        length = min(round(0.65 * steps), most)
        settings[SCHEDULE_OPTIONS] = {"num_decay_steps": length, "decay_type": "linear", "min_lr_ratio": 0.02}
    return settings


class Matrix(NamedTuple):
    """A hidden weight, or the stacked weights of several experts."""

    weight: Tensor
    transposed: bool  # whether its shape ends in (inputs, outputs), unlike that of `nn.Linear`
    declared: bool  # whether its layer says so, which Llama 4's experts do not

    @property
    def inputs(self) -> int:
        return self.weight.shape[-2 if self.transposed else -1]


def hidden_matrices(model: PreTrainedModel) -> Iterator[Matrix]:
    """Yield the weights of the linear layers and the experts, without the output layer."""
    seen = {*model.get_output_embeddings().parameters(), *model.get_input_embeddings().parameters()}
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            linear = isinstance(module, nn.Linear | Conv1D) and weight.ndim == 2
            if weight not in seen and (linear or (weight.ndim == 3 and name.endswith("experts"))):
                seen.add(weight)
                declared = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
                yield Matrix(weight, declared or type(module).__name__ == "Llama4TextExperts", declared)


@torch.no_grad()
def initialise(model: PreTrainedModel) -> PreTrainedModel:
    """Give a new model the starting weights that the rates in `_RATE_RATIOS` are made for, and return it."""
    for matrix in hidden_matrices(model):
        matrix.weight.normal_(std=_HIDDEN_GAIN * matrix.inputs**-0.5)
    for part, weights in _adam_weights(model).items():
        for weight in weights if part != "other weights" else ():
            weight.normal_(std=_STARTING_STD.get(part) or _TIED_GAIN * weight.shape[-1] ** -0.5)
    return model


def _adam_weights(model: PreTrainedModel, pretrained: bool = False) -> dict[str, list[Tensor]]:
    """Return the weights that are no hidden matrices, by the keys of `_RATE_RATIOS`.

    A model such as Gemma multiplies its embeddings, so it needs small ones like a model that ties them. A pretrained
    model has weights of other scales than ours, so they all count as other weights.
    """
    hidden = {each.weight for each in hidden_matrices(model)}
    if pretrained:
        return {"other weights": [weight for weight in model.parameters() if weight not in hidden]}
    inputs, output = model.get_input_embeddings(), model.get_output_embeddings().weight
    small = inputs.weight is output or getattr(inputs, "embed_scale", 1) > 1
    embeddings = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    parts: dict[str, list[Tensor]] = {}
    for weight in model.parameters():
        if weight in embeddings:
            parts.setdefault("tied embeddings" if small else "embeddings", []).append(weight)
        elif weight not in hidden:
            parts.setdefault("output layer" if weight is output else "other weights", []).append(weight)
    return parts


class Muon(torch.optim.AdamW):
    """Takes Muon's step in the parameter groups that have a `momentum`, and Adam's in the others.

    Each group has its `rate_ratio` to the config's learning rate. A checkpoint stores it, so a run keeps its own.
    """

    _transposed: list[list[bool]]  # for each weight of Muon's groups, which come first
    _ranks: int

    @classmethod
    def of(cls, model: PreTrainedModel, args: TrainingArguments, pretrained: bool = False) -> "Muon":
        """Return the optimizer of a model, with the settings in its `TrainingArguments`."""
        declared = attrgetter("declared")  # a checkpoint numbers the weights by these groups, so they can never change
        trained = sorted((each for each in hidden_matrices(model) if each.weight.requires_grad), key=declared)
        matrices = [list(group) for _, group in itertools.groupby(trained, declared)]
        muon = {"part": "hidden matrices", "rate_ratio": 1.0, "momentum": _MOMENTUM, "weight_decay": args.weight_decay}
        groups: list[dict[str, Any]] = [muon | {"params": [each.weight for each in group]} for group in matrices]
        # Only these groups are fused. To an optimizer that is fused as a whole, fp16's loss scaler hands over gradients
        # that have overflowed, and Muon would apply them.
        adam = {"weight_decay": 0.0, "fused": args.optim == "adamw_torch_fused" or None}
        for part, weights in _adam_weights(model, pretrained).items():
            ratio = _RATE_RATIOS[part] * ((weights[0].shape[-1] / 128) ** -0.5 if part == "tied embeddings" else 1)
            groups.append(adam | {"params": weights, "part": part, "rate_ratio": ratio})
        for group in groups:
            group["params"] = [weight for weight in group["params"] if weight.requires_grad]
            group["lr"] = args.learning_rate * group["rate_ratio"]
        groups = [group for group in groups if group["params"]]
        optimizer = cls(groups, args.learning_rate, (args.adam_beta1, args.adam_beta2), args.adam_epsilon)
        optimizer._transposed = [[each.transposed for each in group] for group in matrices]
        optimizer._ranks = args.world_size
        return optimizer

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Every rank must call this, since they share the work."""
        by_mesh: dict[object, list[_Moving]] = {}
        for group, layouts in zip(self.param_groups, self._transposed, strict=False):
            for weight, transposed in zip(group["params"], layouts, strict=True):
                if weight.grad is not None:
                    mesh = getattr(weight, "device_mesh", None)
                    by_mesh.setdefault(mesh, []).append(self._with_momentum(weight, transposed, group))
                    weight.grad = None  # so that Adam passes over it
        while by_mesh:
            self._update(by_mesh.popitem()[1])
        super().step()

    def _with_momentum(self, weight: Tensor, transposed: bool, group: dict[str, Any]) -> "_Moving":
        """Add a weight's gradient to its momentum, and decay the weight."""
        state, gradient = self.state[weight], local_part(cast(Tensor, weight.grad))
        if not state:  # AdamW loads no state that lacks a step
            state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
        state["step"] += 1
        momentum = local_part(state["momentum"]).lerp_(gradient, 1 - group["momentum"])
        local_part(weight).mul_(1 - group["lr"] * group["weight_decay"])
        outputs, inputs = weight.shape[-2:][:: -1 if transposed else 1]
        # The factor gives every row of a tall matrix as large an update as those of a square one.
        return _Moving(weight, gradient, momentum, group["momentum"], group["lr"] * max(1, outputs / inputs) ** 0.5)

    def _update(self, moving: list["_Moving"]) -> None:
        def nesterov(number: int, part: slice) -> Tensor:
            return moving[number].gradient[part].lerp(moving[number].momentum[part], moving[number].beta)

        shapes, first = tuple(tuple(each.weight.shape) for each in moving), moving[0].weight
        if isinstance(first, DTensor):  # where FSDP2 also replicates, the last dimension of its mesh shards
            results = orthogonal.of_shards(shapes, nesterov, first.device_mesh.get_group(first.device_mesh.ndim - 1))
        else:
            results = orthogonal.of_whole_weights(shapes, nesterov, self._ranks)
        for number, part, update in results:
            local_part(moving[number].weight)[part].sub_(update, alpha=moving[number].rate)


class _Moving(NamedTuple):
    """A weight in one step. The gradient and the momentum are this rank's parts."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    beta: float
    rate: float
