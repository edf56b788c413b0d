"""Makes a causal model answer `model(**batch)` with the batch's loss, for the batches that our collator makes.

The loss has to be computed inside the model's own forward, because DDP and FSDP wrap that and nothing else.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from open_llama.data.packing import IGNORED
from open_llama.training.head import head_parameters
from open_llama.training.loss import Kernel, LogitTransform, summed_nll, token_nll


def takes_lang_code(model: nn.Module) -> bool:
    inner: Any = model
    inner = inner.get_base_model() if hasattr(inner, "peft_config") else inner
    return "lang_code" in inspect.signature(inner.forward).parameters


class Objective:
    """Hooks that act on calls with `shift_labels` only. Every other call, such as `generate`, runs as it did.

    Such a call returns `{"nll": ...}`: the sum over the batch when gradients are on, else a sum for each row.
    With a `transform` the loss is taken in chunks, in place of the output layer. With None it is taken from the logits.
    """

    def __init__(self, model: Any, transform: LogitTransform | None, kernel: Kernel | None = None) -> None:
        self._transform, self._kernel = transform, kernel
        self._takes_lang_code = takes_lang_code(model)
        self._balance_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
        self._targets: Tensor | None = None
        self._nll: Tensor | None = None
        self._hook: Any = None
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after)
        if transform is not None:
            self._head = model.get_output_embeddings()
            self._logits, self._head.forward = self._head.forward, self._head_forward

    def _before(self, model: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._targets = inputs.pop("shift_labels", None)
        if self._targets is None:
            return args, inputs
        if self._transform is not None and self._hook is None:
            # Only now, so that it comes after the hooks by which ZeRO-3 fetches the layer for the backward pass.
            self._hook = self._head.register_forward_hook(self._take_nll)
        if not self._takes_lang_code:
            inputs.pop("lang_code", None)
        # Restarting positions keep documents apart only without a cache and without an attention mask.
        return args, {**inputs, "use_cache": False}

    @torch.compiler.disable
    def _head_forward(self, hidden: Tensor) -> Tensor:
        targets = self._targets
        if targets is None or self._transform is None:
            return self._logits(hidden)
        parameters = head_parameters(self._head)
        assert parameters is not None, "the output layer has changed since its transform was measured"
        arguments = hidden.flatten(0, 1), *parameters, targets.flatten(), self._transform
        if torch.is_grad_enabled():
            return summed_nll(*arguments, self._kernel)
        return token_nll(*arguments).view_as(targets).sum(1)

    def _take_nll(self, head: nn.Module, args: Any, nll: Tensor) -> Tensor | None:
        if self._targets is None:
            return None
        self._nll = nll
        return nll.new_zeros(*self._targets.shape, 1)  # for the model to take as logits

    def _after(self, model: nn.Module, args: Any, output: Any) -> Any:
        targets, nll = self._targets, self._nll
        self._targets = self._nll = None
        if targets is None:
            return output
        if nll is None:
            logits = output.logits.float().flatten(0, 1)
            nll = nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
            nll = nll.sum() if torch.is_grad_enabled() else nll.view_as(targets).sum(1)
        if torch.is_grad_enabled() and (balance := output.get("aux_loss")) is not None:  # a mixture of experts
            nll = nll + self._balance_weight * balance * (targets != IGNORED).sum()
        return {"nll": nll}
