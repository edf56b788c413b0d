"""Compare one step of the run with the stock model, which gets the same documents one at a time in fp32.

The step's gradient is read from what plain SGD does to the weights. So it is the one that an optimizer really gets,
after accumulation, the loss scale and the ranks' averaging, under DDP, FSDP and DeepSpeed alike.
"""

import gc
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from transformers import (
    PreTrainedModel,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)

from open_llama.checkpoints.checkpoint import UnloggedProgress
from open_llama.config.resolving import ResolvedConfig
from open_llama.config.schema import with_training
from open_llama.data.cursor import Cursor
from open_llama.data.documents import IGNORED
from open_llama.data.packing import document_spans
from open_llama.errors import UserError
from open_llama.model.building import initial_model
from open_llama.model.loss import takes_lang_code
from open_llama.run_data import RunData
from open_llama.training.fast_path import documents_leak
from open_llama.training.launch import (
    fit_to_batch,
    from_first_rank,
    frozen_base_device,
    matmul_dtype,
    training_arguments,
)
from open_llama.training.logs import Progress
from open_llama.training.stops import StopRequests, explaining_out_of_memory, is_out_of_memory
from open_llama.training.trainer import MixtureTrainer
from open_llama.training.weights import load_for_training

_RATE = 1024.0  # so large that the update dwarfs the rounding of the weights
SGD_STEP: dict[str, object] = {
    **{"optim": "sgd", "optim_args": None, "learning_rate": _RATE, "weight_decay": 0, "max_grad_norm": 0},
    **{"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {}, "warmup_steps": 0, "neftune_noise_alpha": None},
    "repeat_regularization": False,
}
_Load = Callable[[], PreTrainedModel]
_MOST_ROWS = 128  # the most that rank 0 gives to the stock model, unless there are more than 32 ranks


class Errors(NamedTuple):
    """Differences from the stock model in fp32, relative to its loss and to the norm of its whole gradient."""

    loss: float
    gradient: float


_ALLOWED_IN_FP32 = Errors(1e-4, 1e-3)
_ALLOWED_IN_16_BITS = Errors(2e-3, 0.05)
# A trained model, or one with experts, may round worse. So this multiple of the stock model's own error is allowed too.
_TIMES_THE_STOCK_ERROR = 3


@dataclass(frozen=True)
class Comparison:
    """How far one step is from the stock model's, how far it may be, and whether its documents see each other."""

    errors: Errors
    allowed: Errors
    leaks: bool
    rows: int
    layers: int | None  # those that both models were cut to, or None if they kept all
    depth: int  # the layers of the whole model


class Done(Exception):
    """Raised on every rank to leave the Trainer's loop, once a callback of the check has seen enough."""


def free_memory() -> None:
    """Free the memory of a Trainer that is no longer used. Hooks keep its model in a cycle."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def compare(
    config: ResolvedConfig, data: RunData, requests: StopRequests, parameters: int, layer_parameters: list[int]
) -> Comparison:
    """Compare the first step of a `config` that has the settings in `SGD_STEP`.

    If the stock model does not fit, both get fewer layers. The counts of parameters tell how many to begin with.
    """
    args = training_arguments(config)
    config, data = _with_small_batch(config, args, data)
    layers = from_first_rank(args, lambda: _layers_that_fit(parameters, layer_parameters, args))
    while True:
        args, step = training_arguments(config), _OwnStep()
        load = partial(_comparable_model, config, data, layers, frozen_base_device(args))
        step.take(load, config, args, data, requests)
        if found := from_first_rank(args, partial(_errors_if_it_fits, load, step, args, data)):
            return Comparison(*found, step.leaks, data.plan.global_batch_size, layers, len(layer_parameters))
        layers = (layers or len(layer_parameters)) // 2
        if not layers:
            raise UserError("out of memory for the stock model with one layer: check with a lower data.seq_length")


def _with_small_batch(config: ResolvedConfig, args: TrainingArguments, data: RunData) -> tuple[ResolvedConfig, RunData]:
    """Return the config and the data with a global batch that is small enough for the stock model.

    It keeps every rank, the size of a micro-batch if that is affordable, and two micro-batches of any accumulation.
    """
    fit_to_batch(args, config)
    accumulation, rows = min(2, args.gradient_accumulation_steps), args.per_device_train_batch_size
    rows = min(rows, max(2, _MOST_ROWS // (args.world_size * accumulation)))
    batch, plan = args.world_size * accumulation * rows, data.plan
    sources = tuple(replace(source, lanes=math.gcd(source.lanes, batch)) for source in plan.sources)
    config = with_training(config, per_device_train_batch_size=rows, gradient_accumulation_steps=accumulation)
    lora = config.lora and config.lora.model_copy(update={"rows_only_steps": 0})
    plan = replace(plan, global_batch_size=batch, sources=sources)
    return config.replaced(batch_size=batch, lora=lora), replace(data, plan=plan)


def _layers_that_fit(parameters: int, layer_parameters: list[int], args: TrainingArguments) -> int | None:
    """Return how many layers fit in half of the free memory, or None if all do.

    That memory holds the stock model's fp32 weights and gradients, and a copy of our weights.
    """
    room = psutil.virtual_memory().available / 2 / (12 * (args.world_size if args.device.type == "cpu" else 1))
    if args.device.type == "cuda":
        room = min(room, torch.cuda.mem_get_info(args.device)[0] / 2 / 8)
    if parameters <= room:
        return None
    room -= parameters - sum(layer_parameters)
    return max(1, sum(total <= room for total in itertools.accumulate(layer_parameters)))


def _comparable_model(
    config: ResolvedConfig, data: RunData, layers: int | None, device: torch.device | None
) -> PreTrainedModel:
    """Return the run's first model, cut to so many layers, and with no loss that depends on a whole micro-batch."""
    model = initial_model(config, data, device)
    text = model.config.get_text_config()
    if hasattr(text, "router_aux_loss_coef"):
        text.router_aux_loss_coef = 0.0
    if layers and layers < (depth := text.num_hidden_layers):
        for blocks in [each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == depth]:
            del blocks[layers:]
        by_layer = {key: value for key, value in vars(text).items() if isinstance(value, list) and len(value) == depth}
        vars(text).update({key: value[:layers] for key, value in by_layer.items() if "layer" in key})
        text.num_hidden_layers = layers
    return model


def _turn_off_dropout(model: PreTrainedModel) -> None:
    """Turn dropout off, though the model stays in training mode, which compiling and checkpointing depend on."""
    for holder in (*model.modules(), model.config.get_text_config()):
        for key, value in list(vars(holder).items()):
            is_rate = key == "p" and isinstance(holder, nn.Dropout)
            if isinstance(value, float) and (is_rate or any(word in key for word in ("drop", "jitter"))):
                setattr(holder, key, 0.0)


class _OwnStep(TrainerCallback):
    """Takes the run's first step whose gradient is finite. In fp16 the loss scale may first have to come down."""

    number, loss, leaks = 0, math.nan, False

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}  # after the step, on rank 0

    def take(
        self, load: _Load, config: ResolvedConfig, args: TrainingArguments, data: RunData, requests: StopRequests
    ) -> None:
        fit_to_batch(args, config)
        with explaining_out_of_memory(config, args):
            loaded = load_for_training(load, config, args, data.plan.packs_documents)
            _turn_off_dropout(loaded.model)  # only now, since the probes choose another path for dropout
            trained = [name for name, weight in loaded.model.named_parameters() if weight.requires_grad]
            self._trainer = MixtureTrainer(loaded, config, args, data, Cursor(), requests, UnloggedProgress())
            self._plan = data.plan
            self._trainer.remove_callback(Progress)  # it would show this step, and its huge rate, as one of the run
            self._trainer.add_callback(self)
            with suppress(Done):
                self._trainer.train_to_the_end(None)
            weights = self._trainer.accelerator.get_state_dict(self._trainer.model_wrapped)
            self.weights = {name: weights[name].cpu() for name in trained if args.process_index == 0}
        del self._trainer, loaded, weights
        free_memory()

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.leaks = self._trainer.fast.packed and documents_leak(self._trainer, self._plan.seq_length)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: dict[str, float], **__: object
    ) -> None:
        if "loss" in logs and not self._trainer.accelerator.optimizer_step_was_skipped:
            self.number, self.loss = state.global_step - 1, logs["loss"]
            raise Done
        if state.global_step >= state.max_steps - 1:
            raise UserError(
                "training.fp16: the gradients overflow at every loss scale; train this model in bf16 or fp32"
            )


def _errors_if_it_fits(
    load: _Load, own: _OwnStep, args: TrainingArguments, data: RunData
) -> tuple[Errors, Errors] | None:
    """Return the step's errors and those that rounding explains, or None if the stock model does not fit."""
    try:
        return _errors(load(), own, args, data)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    free_memory()
    return None


def _errors(model: PreTrainedModel, own: _OwnStep, args: TrainingArguments, data: RunData) -> tuple[Errors, Errors]:
    """Return how far our step is from this stock model's in fp32, and how far it may be."""
    _turn_off_dropout(model)
    model.get_input_embeddings().padding_idx = None  # as in a run, where the start token may have that id
    if args.device.type == "cuda" and model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable()  # attention in fp32 may keep a square of every document's length
    weights = {name: weight for name, weight in model.to(args.device).named_parameters() if name in own.weights}
    documents, dtype = list(_documents(data, own.number)), matmul_dtype(args)

    def errors(loss: float, gradients: Iterator[Tensor]) -> Errors:
        pairs = zip(gradients, exact, strict=True)
        squares = [(_square(given - wanted.to(given.device)), _square(wanted)) for given, wanted in pairs]
        off, whole = np.sqrt(np.sum(squares, axis=0)).tolist()
        return Errors(abs(loss - exact_loss) / exact_loss, off / whole)

    exact_loss = _stock_step(model, documents, torch.float32)
    exact = [gradient.cpu() for gradient in _taken_gradients(weights)]
    updates = (weight.detach() - own.weights.pop(name).to(weight) for name, weight in weights.items())
    ours = errors(own.loss, (update / _RATE for update in updates))
    allowed = _ALLOWED_IN_FP32 if dtype == torch.float32 and not args.tf32 else _ALLOWED_IN_16_BITS
    if dtype != torch.float32 and (ours.loss > allowed.loss or ours.gradient > allowed.gradient):
        stock = errors(_stock_step(model, documents, dtype), _taken_gradients(weights))
        scaled = (_TIMES_THE_STOCK_ERROR * each if math.isfinite(each) else 0 for each in stock)
        allowed = Errors(*map(max, allowed, scaled))
    return ours, allowed


def _documents(data: RunData, step: int) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    """Yield the inputs and targets of each document in the step's rows, as `preview` shows those rows."""
    plan = data.plan
    for _, source, (inputs, targets, positions) in next(
        itertools.islice(data.batches.parts(Cursor()), step, None)
    ).rows:
        language = plan.sources[source].language
        ids, code = data.tokenizer.delimiters[language], torch.tensor([[plan.languages.index(language)]])
        # The delimiters count too, so that wrong positions cannot hide a leak.
        begins = (positions == 0) | ((inputs == ids.start) & (np.roll(targets, 1) == ids.eos))
        for first, end in document_spans(targets, np.where(begins, 0, 1)):
            yield (
                {"input_ids": torch.tensor(inputs[None, first:end]).long(), "lang_code": code},
                torch.tensor(targets[first:end]).long(),
            )


def _stock_step(model: PreTrainedModel, documents: list[tuple[dict[str, Tensor], Tensor]], dtype: torch.dtype) -> float:
    """Return the mean loss over all targets, and leave its gradient in the model."""
    count, total, device = max(1, sum(int((targets != IGNORED).sum()) for _, targets in documents)), 0.0, model.device
    keys = ["input_ids", "lang_code"] if takes_lang_code(model) else ["input_ids"]
    for inputs, targets in documents:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = model.train()(**{key: inputs[key].to(device) for key in keys}, use_cache=False).logits[0]
        nll = nn.functional.cross_entropy(logits.float(), targets.to(device), reduction="sum")
        nll.backward()  # of the sum, which serves as a loss scale in fp16
        total += nll.item()
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad /= count
    return total / count


def _taken_gradients(weights: dict[str, nn.Parameter]) -> Iterator[Tensor]:
    """Yield each weight's gradient, or zeros if it has none, and clear it."""
    for weight in weights.values():
        gradient, weight.grad = weight.grad, None
        yield torch.zeros_like(weight) if gradient is None else gradient


def _square(tensor: Tensor) -> float:
    return tensor.square().sum().item()
