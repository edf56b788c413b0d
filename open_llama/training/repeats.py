"""Keeping a model from learning a repeated source by heart, and saying so when a language's score turns for the worse.

docs/training.md gives the rule in words, and docs/performance.md its evidence.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState, TrainingArguments

from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.data.data_plan import DataPlan
from open_llama.evaluation.metrics import LOSS
from open_llama.evaluation.metrics_file import BEST_STEP, Line, best_scores, note_best
from open_llama.evaluation.score_tables import Values
from open_llama.loader import Batch
from open_llama.mixture.plan import repeat_strength, stage_lengths
from open_llama.model import Model

logger = logging.getLogger(__name__)

_AT_NO_RATE = 0.4  # the part of the noise that is left once the learning rate has decayed
_FADING_EPOCHS = 15  # beyond these the noise fades later, or there would be time to learn the source by heart after all
# The weight decay of the embeddings and the output layer is this, times the rows' mean of sqrt(epochs) - 1.
_DECAY_UNDER_MUON, _DECAY_UNDER_ADAMW = 0.3, 1.5
_DECAY_OF_OTHER_MATRICES = 0.2  # as a part of that
_MOST_DECAYED_EPOCHS = 100
_DRAWS = 1 << 17  # a token's noise is a stretch of so many numbers, which begins in their first half
_CLEAR_RISE = 0.03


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
        self._starts = [stage.start_step for stage in plan.stages]
        self._shares = np.array([list(stage.shares.values()) for stage in plan.full_stages])
        self._epochs_a_step = plan.global_batch_size / np.array([source.size.epoch_rows for source in plan.sources])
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
        epochs = np.array(stage_lengths(self._starts, step)) @ self._shares * self._epochs_a_step
        strengths, rate = np.array(list(map(repeat_strength, epochs))) * self._factors, float(group["lr"])
        of_peak = min(1, rate / peak) if (peak := float(group.get("initial_lr", 0))) else 1
        fading = of_peak ** np.sqrt(_FADING_EPOCHS / epochs.clip(_FADING_EPOCHS))
        self._step, self._strengths = step, strengths * (_AT_NO_RATE + (1 - _AT_NO_RATE) * fading)
        shares = self._shares[np.searchsorted(self._starts, step, "right") - 1]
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


class RiseAlarm(TrainerCallback):
    """Warns when a language's validation loss lies clearly above its best: once, and again after a new best."""

    def __init__(self, run: Path, plan: DataPlan, config: Config) -> None:
        self._run, self._plan, self._config = run, plan, config
        self._best: Line = {}
        self._warned: set[tuple[str, float]] = set()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, *_: object, metrics: Values, **__: object
    ) -> None:
        if not (state.is_world_process_zero and state.global_step):
            return
        best = self._best = self._best or best_scores(self._run, state.global_step)
        note_best(best, {**metrics, "step": state.global_step})
        amounts = self._plan.mixture_plan(state.global_step).whole.sources
        by_epochs = sorted(self._plan.sources, key=lambda source: amounts[source.name].epochs)
        by_remedy: dict[str, list[str]] = {}
        for language, name in {source.language: source.name for source in by_epochs}.items():  # its most repeated
            key, step, epochs = LOSS.key(language), best.get(BEST_STEP.format(language), 0), amounts[name].epochs
            if metrics.get(key, 0) > best.get(key, 0) * (1 + _CLEAR_RISE) and (language, step) not in self._warned:
                self._warned.add((language, step))
                figures = f"{metrics[key]:.3f} after {epochs:.1f} epochs of {name}, {best[key]:.3f} at step {step}"
                by_remedy.setdefault(self._remedy(name, epochs), []).append(f"{language} ({figures})")
        for remedy, languages in by_remedy.items():
            logger.warning("the validation loss has risen from its best in %s. %s", listed(languages), remedy)

    def _remedy(self, source: str, epochs: float) -> str:
        if source in self._config.teacher_weights:
            return "The teacher may be worse at it than the model: lower teacher.weight, or change teacher.sources"
        if epochs <= 1:
            return "Its text is not repeated, so the model may be forgetting it: raise its share, or give it a teacher"
        is_off = source not in self._config.regularisation(self._plan.regularises_repeats)
        return (
            f"The model may be learning it by heart: {'set training.repeat_regularization=auto, ' * is_off}lower its "
            "share, or cap its epochs with data.mixture={policy: unimax, max_epochs: 4}"
        )
