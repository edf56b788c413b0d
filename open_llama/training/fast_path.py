"""The fastest way to take a step that this model and this device allow. It is chosen once, and logged."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from open_llama.data.plan import Plan
from open_llama.errors import blame
from open_llama.training.arguments import product_dtype
from open_llama.training.attention import BOUNDS, by_document, document_bounds
from open_llama.training.attention_probe import obstacle
from open_llama.training.compiling import Compiling
from open_llama.training.loss import KERNELS, chosen_kernel
from open_llama.training.probes import logit_transform

logger = logging.getLogger(__name__)


class FastPath:
    def __init__(self, model: Any, args: Any, plan: Plan, compiling: Compiling) -> None:
        self._model, self._device, dtype = model, args.device, product_dtype(args)
        self._pinned = args.device.type == "cuda" and args.dataloader_pin_memory
        self.transform = logit_transform(model)
        self.kernel = chosen_kernel(args.device, dtype, self.transform) if self.transform else None
        reason = obstacle(model, plan.seq_length, args.device, dtype) if plan.packs_documents else None
        self._by_document = plan.packs_documents and reason is None
        with blame("training.torch_compile"):
            self._compiled = compiling.apply(model, args, self._by_document)
        choices = [
            f"loss {KERNELS[self.kernel] if self.kernel else 'from whole logits'}",
            "attention " + (f"with a mask ({reason})" if reason else "by document" if self._by_document else "by row"),
            f"{self._compiled or 'no'} layers compiled",
        ]
        logger.info("%s", "; ".join(choices))

    def on_device(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """From pinned memory, the copies do not hold the host up."""
        if self._by_document:
            batch = {**batch, BOUNDS: document_bounds(batch["position_ids"])}
        batch = {
            key: (value.pin_memory() if self._pinned else value).to(self._device, non_blocking=self._pinned)
            for key, value in batch.items()
        }
        if self._by_document and self._compiled:
            torch._dynamo.maybe_mark_dynamic(batch[BOUNDS], 0)  # or another number of documents would compile anew
        return batch

    def step(self) -> AbstractContextManager[Any]:
        """Around a forward and a backward pass."""
        return by_document(self._model) if self._by_document else nullcontext()

    def scoring(self) -> AbstractContextManager[Any]:
        """Batches of validation differ in length, and would each be compiled."""
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()
