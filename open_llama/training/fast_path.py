"""The fastest way to run a model that it and the device allow. It is chosen once, and logged after the first step."""

import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    PreTrainedModel,
    TrainerCallback,
    TrainingArguments,
)

from open_llama import compat
from open_llama.config.schema import Config
from open_llama.config.training_fields import Training
from open_llama.errors import UserError, as_user_error, near_matches
from open_llama.model.attention import (
    BOUNDS,
    Layout,
    attention_layouts,
    by_document,
    document_attention,
    document_bounds,
    fastest_kernel,
)
from open_llama.model.loss import LOSS_KERNELS, LossKernel, chosen_kernel, takes_lang_code
from open_llama.model.loss_kernels import LogitTransform
from open_llama.model.probes import check_causal, differ, keeps_documents_apart, leaves_weights_unused, logit_transform
from open_llama.training.launch import matmul_dtype, wants

if TYPE_CHECKING:
    from open_llama.training.trainer import MixtureTrainer

logger = logging.getLogger(__name__)

# On these devices even rows of one document, as in validation, use our attention. On a T4, that of transformers would
# leave their grouped heads to the slow math kernel.
_ALL_ROWS_BY_DOCUMENT = {"cuda"}
_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16 mixed precision", torch.float16: "fp16 mixed precision"}
_BACKEND = "inductor"
_STEPS_WORTH_COMPILING = 500
_PROBE_TOKENS = 8  # in each document that `documents_leak` tries
# Its two forward passes have the same shapes, so they round nearly alike. Experts round by the other tokens too.
_LEAK_TOLERANCE = 0.02


@dataclass(frozen=True)
class ModelTraits:
    """What the probes find out about a model. Under FSDP2 only rank 0 has the weights to run them."""

    transform: LogitTransform | None
    layouts: set[Layout] | str  # or the reason why it cannot attend by document
    unused_weights: bool
    unpacks: bool  # whether the documents of packed rows have to be given to it in rows of their own

    @classmethod
    def of(cls, model: PreTrainedModel, length: int, packed: bool) -> "ModelTraits":
        """Probe the model, and refuse it if it is not causal. A `packed` row may hold several documents."""
        check_causal(model, length)
        unpacks = packed and not keeps_documents_apart(model, length)
        return cls(logit_transform(model), attention_layouts(model, length), leaves_weights_unused(model), unpacks)


class FastPath:
    """Chooses the loss kernel, the attention and compiling for a model, and prepares its batches to match.

    `packed` says whether a row may hold several documents.
    """

    def __init__(
        self, model: PreTrainedModel, traits: ModelTraits, config: Config, args: TrainingArguments, packed: bool
    ) -> None:
        self._model, self._device, self._dtype = model, args.device, matmul_dtype(args)
        self.unpacks, self.packed = traits.unpacks, packed and not traits.unpacks  # as the model gets its rows
        self._pinned = args.device.type == "cuda" and args.dataloader_pin_memory
        self.transform = traits.transform
        self._loss_kernel = (
            chosen_kernel(args.device, self._dtype, self.transform, model.get_output_embeddings())
            if self.transform
            else None
        )
        self.named_attention = config.attn_implementation
        self._attention, self._attention_in_words = None, "by row"
        if self.named_attention:
            self._attention_in_words = _set_attention(model, self.named_attention, args.device, self._dtype)
        elif self.packed or args.device.type in _ALL_ROWS_BY_DOCUMENT:
            layouts = traits.layouts
            found = layouts if isinstance(layouts, str) else fastest_kernel(layouts, args.device, self._dtype)
            if not isinstance(found, str):
                self._attention, self._attention_in_words = document_attention(found[1]), found[0]
            elif self.packed:
                self._attention_in_words = f"with a mask ({found})"
        self._compiler = LayerCompiler(config.training)
        self._compiler.apply(model, args, by_document=self._attention is not None and not self.unpacks)

    def loss_kernel(self) -> LossKernel | None:
        """Return the kernel of the loss. On a GPU it is compiled too, once the layers have shown that this works."""
        fuses = self._loss_kernel and self._device.type == "cuda" and self._compiler.generates_code
        return "fused" if fuses else self._loss_kernel

    def on_device(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Return the batch on the device, with what its attention needs. A copy from pinned memory does not block."""
        inputs: dict[str, Any] = {key: self._moved(value) for key, value in batch.items()}
        rows, length = batch["input_ids"].shape
        # Told by `position_ids` alone, FlashAttention keeps documents apart only in a batch of one row.
        flash = "flash" in (self.named_attention or "") and "position_ids" in batch
        if self._attention or flash:
            bounds = self._moved(document_bounds(batch.get("position_ids", torch.arange(length).repeat(rows))))
            if self._compiler.enabled:
                compat.mark_length_as_dynamic(bounds)  # the number of documents differs from batch to batch
            lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": length, "max_length_k": length}
            inputs |= lengths if flash else {BOUNDS: bounds}
        return inputs

    def running(self) -> AbstractContextManager[object]:
        """Return the context for a forward pass and its backward pass, on a batch from `on_device`."""
        return by_document(self._model, self._attention) if self._attention else nullcontext()

    def describe(self) -> str:
        """Return a line on what the steps so far have run. Only after one is it known whether the layers compile."""
        checkpointed = sum(
            compat.has_checkpoint_wrapper(layer) or getattr(layer, "gradient_checkpointing", False)
            for layer in layers_of(self._model)
        )
        choices = [
            f"loss {LOSS_KERNELS[kernel] if (kernel := self.loss_kernel()) else 'from whole logits'}",
            f"attention {self._attention_in_words}",
            *(["each document in a row of its own"] if self.unpacks else []),
            self._compiler.describe(),
            f"{checkpointed or 'no'} layers checkpointed",
            _PRECISIONS[self._dtype],
        ]
        return "; ".join(choices)

    def _moved(self, tensor: Tensor) -> Tensor:
        if self._pinned and tensor.device.type == "cpu":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def check_attention_name(name: str | None) -> None:
    """Refuse a misspelt `attn_implementation` at once. A kernel from the Hub has a slash in its name."""
    known = ["eager", *(each for each in AttentionInterface() if "|" not in each)]
    if name and name not in known and not {"/", "|"} & set(name):
        guess = "".join(f"; did you mean {each}?" for each in near_matches(name, known)[:1])
        raise UserError(f"attn_implementation: {name} is none of {', '.join(known)}{guess}")


def _set_attention(model: PreTrainedModel, name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Give the model the attention that the config names, and return words for the log.

    This has to wait until the probes are done, because they run on the CPU.
    """
    _refuse_unfit_device(name, device, dtype)
    before, saved_dtype = compat.attention_name(model.config), model.config.dtype
    model.config.dtype = dtype  # or transformers warns that FlashAttention cannot run in fp32
    with as_user_error("attn_implementation"):
        model.set_attn_implementation(name)
    model.config.dtype = saved_dtype
    if compat.attention_name(model.config) == before != name:
        raise UserError(f"attn_implementation: a {model.config.model_type} model cannot change to {name}")
    return f"by {compat.attention_name(model.config)} of transformers"


def _refuse_unfit_device(name: str, device: torch.device, dtype: torch.dtype) -> None:
    if "flash" in name and (device.type == "cpu" or dtype == torch.float32):
        raise UserError(f"attn_implementation: {name} needs a GPU and mixed precision; remove the key to run here")
    if name == "flex_attention" and device.type == "cpu":
        raise UserError("attn_implementation: flex_attention has no backward pass on a CPU; remove the key to run here")


class LayerCompiler:
    """Applies `torch.compile` layer by layer: all layers share one graph, and our hooks and the loss stay outside."""

    def __init__(self, training: Training) -> None:
        backend, mode = training.torch_compile_backend, training.torch_compile_mode
        self._asked = True if backend or mode else training.torch_compile
        self._options: dict[str, Any] = {"backend": backend or _BACKEND, "mode": mode}
        self._by_launcher = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
        self.enabled = False
        self._layers: set[int] = set()  # the ids of those that have really run as compiled code

    def apply(self, model: PreTrainedModel, args: TrainingArguments, by_document: bool) -> None:
        """Compile the layers if that was asked for, or by default in a long run that attends by document on CUDA."""
        suits = by_document and not self._by_launcher and suits_by_default(args)
        self.enabled = suits if self._asked is None else self._asked
        layers = list(layers_of(model)) if self.enabled else []
        with as_user_error("training.torch_compile"):
            subclasses = {kind: self._subclass(kind) for kind in map(type, layers)}
        for layer in layers:
            layer.__class__ = subclasses[type(layer)]

    @property
    def generates_code(self) -> bool:
        return bool(self._layers) and self._options["backend"] == _BACKEND

    def describe(self) -> str:
        return (
            "the model compiled by Accelerate" if self._by_launcher else f"{len(self._layers) or 'no'} layers compiled"
        )

    def _subclass(self, kind: type[nn.Module]) -> type:
        """Return a layer class whose `forward` is compiled.

        transformers puts activation checkpointing around the `forward` of a layer's outermost class, and FSDP2 adds a
        class of its own. In a subclass the compiled code lies inside both. Set on the instance, it would replace them.
        """

        @torch.compile(**self._options)
        def compiled(layer: nn.Module, *args: object, **kwargs: object) -> tuple[object, bool]:
            return kind.forward(layer, *args, **kwargs), torch.compiler.is_compiling()

        def forward(layer: nn.Module, *args: object, **kwargs: object) -> object:
            if self.enabled and layer.training:  # validation batches differ in length, and would each be compiled
                try:
                    output, was_compiled = compiled(layer, *args, **kwargs)
                except compat.compile_error() as error:
                    self._give_up(" ".join(str(error).split())[:300])
                else:
                    (self._layers.add if was_compiled else self._layers.discard)(id(layer))
                    return output
            return kind.forward(layer, *args, **kwargs)

        return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})

    def _give_up(self, reason: str) -> None:
        """Go on without compiling, or raise if the config asked for it."""
        if self._asked:
            raise UserError(f"training.torch_compile: the layers do not compile here, so set it to false: {reason}")
        logger.warning("the layers run as they are, because compiling fails here: %s", reason)
        self.enabled = False
        self._layers.clear()


def suits_by_default(args: TrainingArguments) -> bool:
    """Return whether compiling is likely to work and to pay off, for a config that does not say."""
    if wants("deepspeed", args) or args.use_liger_kernel:
        return False
    return (
        args.device.type == "cuda"
        and args.max_steps >= _STEPS_WORTH_COMPILING
        and bool(importlib.util.find_spec("triton"))
    )


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a model's repeated blocks: the members of its outermost module lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


@torch.no_grad()
def documents_leak(trainer: "MixtureTrainer", length: int) -> bool:
    """Return whether the second document of a row changes with the first, in the run's own precision and kernels.

    Every rank must call this, once training has begun.
    """
    size, ids = min(_PROBE_TOKENS, length // 2), trainer.processing_class.size
    first, other, second = torch.linspace(ids // 4, 3 * ids // 4, 6 * size).long().view(3, 2, size)
    inputs = {"position_ids": torch.arange(size).repeat(2, 2)}  # two rows, since one is a special case to some kernels
    if takes_lang_code(trainer.model):
        inputs["lang_code"] = torch.zeros(2, 1, dtype=torch.int64)

    trainer.model_wrapped.eval()

    def logits_after(document: Tensor) -> Tensor:
        batch = trainer.fast.on_device({**inputs, "input_ids": torch.cat([document, second], 1)})
        with trainer.fast.running():
            return trainer.model_wrapped(**batch, use_cache=False).logits[:, size:].float()

    return differ(logits_after(first), logits_after(other), _LEAK_TOLERANCE)


class NamedAttentionProbe(TrainerCallback):
    """Refuses an `attn_implementation` that attends across documents. The probes on the CPU could not run it."""

    def __init__(self, trainer: "MixtureTrainer", length: int, name: str) -> None:
        self._trainer, self._length, self._name = trainer, length, name

    def on_train_begin(self, *_: object, **__: object) -> None:
        with as_user_error(f"attn_implementation: {self._name} does not run here"):
            leaks = documents_leak(self._trainer, self._length)
        if leaks:
            raise UserError(
                f"attn_implementation: with {self._name}, this model attends across the documents of a packed row; "
                "remove the key, or set data.packing=pad"
            )
