"""The cross-entropy loss of a batch, computed inside the model without ever holding all of its logits.

In this file `hidden` has the shape (tokens, width), and a target may be `IGNORED`.
"""

import importlib.util
import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.hooks import RemovableHandle
from transformers.utils import ModelOutput

from open_llama.data.documents import IGNORED
from open_llama.model import Model
from open_llama.model.loss_kernels import Gradients, LogitTransform, SoftTargets, nll_by_chunks, nll_by_tiles

if TYPE_CHECKING:
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.utils.other import TrainableTokensWrapper

logger = logging.getLogger(__name__)


LossKernel = Literal["tiles", "chunks", "fused", "liger"]
LOSS_KERNELS: dict[LossKernel, str] = {
    "tiles": "in tiles of tokens and vocabulary",
    "chunks": "in chunks of tokens",
    "fused": "in chunks of tokens, compiled",
    "liger": "by Liger's fused kernel",
}
_OUR_KERNELS: dict[LossKernel, Callable[..., Tensor]] = {"tiles": nll_by_tiles, "chunks": nll_by_chunks}
_LIGER_CHUNK = 1024  # tokens. Liger's default is as few as 64, and it rewrites the weight's gradient for each chunk.


class Lesson(Protocol):
    """What a teacher has to say about a batch."""

    taught: Tensor  # the numbers of the rows that it speaks of
    others: Tensor

    def soft_targets(self) -> SoftTargets: ...


class LossHooks:
    """Hooks that make `model(**batch)` return `{"nll": ...}` for a batch with `shift_labels`.

    That is the sum over the batch when gradients are on, and else a sum for each row. Every other call, such as
    `generate`, runs as it did. The loss has to be computed inside the model's own forward pass, because DDP and FSDP
    wrap that and nothing else.

    A batch may have `scored_places`, which lists places in each row. The output layer then sees only those. With
    `shift_labels` of the same shape the result is each one's loss, and without them their logits.

    With a `lesson` in the batch, the result is the sum of the loss that includes the teacher.

    With a `transform`, the kernel that `kernel` names at that moment computes the loss in place of the output layer.
    With None it comes from the logits.

    The result also has the `router_logits` of a mixture of experts that was asked for them.
    """

    def __init__(
        self, model: Model, transform: LogitTransform | None, kernel: Callable[[], LossKernel | None] = lambda: None
    ) -> None:
        self._transform, self._kernel = transform, kernel
        self._takes_lang_code = takes_lang_code(model)
        self._targets: Tensor | None = None
        self._places: Tensor | None = None
        self._lesson: Lesson | None = None
        self._nll: Tensor | None = None
        self._hook: RemovableHandle | None = None
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after)
        if transform is not None:
            self._head = model.get_output_embeddings()
            self._plain_forward, self._head.forward = self._head.forward, self._head_forward

    def _before(self, model: nn.Module, args: object, inputs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        """Take the targets, and whatever else the model does not accept, out of its inputs."""
        self._targets, self._places = inputs.pop("shift_labels", None), inputs.pop("scored_places", None)
        self._lesson = inputs.pop("lesson", None)
        if self._targets is None and self._places is None:
            return args, inputs
        if self._transform is not None and self._hook is None:
            # Added late, so that it runs after the hooks by which ZeRO-3 fetches the layer for the backward pass.
            self._hook = self._head.register_forward_hook(self._take_nll)
        if not self._takes_lang_code:
            inputs.pop("lang_code", None)
        # Restarting positions keep documents apart only without a cache and without an attention mask.
        return args, {**inputs, "use_cache": False}

    @torch.compiler.disable
    def _head_forward(self, hidden: Tensor) -> Tensor:
        """Stand in for the output layer: return the loss while there are targets, and else the logits."""
        targets, transform, hidden = self._targets, self._transform, _at_places(hidden, self._places)
        if targets is None or transform is None:
            return self._plain_forward(hidden)
        parameters = head_parameters(self._head)
        assert parameters is not None, "the output layer has changed since its transform was measured"
        weight, bias, trained = parameters(matmul_dtype(hidden))

        def summed(rows: Tensor | slice, kernel: LossKernel | None, soft: SoftTargets | None = None) -> Tensor:
            own = hidden[rows].flatten(0, 1), weight, bias, targets[rows].flatten()
            return summed_nll(*own, transform, kernel, trained, soft)

        if lesson := self._lesson:
            nll = summed(lesson.taught, "chunks", lesson.soft_targets())
            return nll + summed(lesson.others, self._kernel()) if len(lesson.others) else nll
        if torch.is_grad_enabled():
            return summed(slice(None), self._kernel())
        nll = token_nll(hidden.flatten(0, 1), weight, bias, targets.flatten(), transform).view_as(targets)
        return nll.sum(1) if self._places is None else nll

    def _take_nll(self, head: nn.Module, args: object, nll: Tensor) -> Tensor | None:
        """Keep the loss that the output layer returned, so that the model does not transform it."""
        if self._targets is None:
            return None
        self._nll = nll
        return nll.new_zeros(*self._targets.shape, 1)  # a stand-in that the model treats as its logits

    def _after(self, model: nn.Module, args: object, output: ModelOutput) -> ModelOutput | dict[str, object]:
        """Replace the model's output with the loss."""
        targets, places, nll = self._targets, self._places, self._nll
        self._targets = self._places = self._lesson = self._nll = None
        if places is not None and self._transform is None:
            output.logits = _at_places(output.logits, places)
        if targets is None:
            return output
        if nll is None:
            logits = output.logits.float().flatten(0, 1)
            nll = nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
            nll = nll.sum() if torch.is_grad_enabled() else nll.view_as(targets)
            nll = nll.sum(1) if nll.ndim and places is None else nll
        return {"nll": nll, "router_logits": output.get("router_logits") or ()}


def _at_places(values: Tensor, places: Tensor | None) -> Tensor:
    return values if places is None else values.take_along_dim(places[..., None], dim=1)


def takes_lang_code(model: Model) -> bool:
    """Return whether the model's `forward` has a parameter `lang_code`."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "lang_code" in inspect.signature(inner.forward).parameters


class OutputLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    trained: tuple[int, Tensor] | None = None  # if only some consecutive rows are: the first one's number, and those


def head_parameters(head: Any) -> Callable[[torch.dtype], OutputLayer] | None:
    """Return a function that gives the output layer as one matrix and a bias, whether it is plain or wrapped by peft.

    It takes the precision of the matmul. Gradients flow from its parts to whatever is trained. Return None for a layer
    that is no such map, as under dropout.
    """
    if getattr(type(head), "forward", None) is nn.Linear.forward:  # by its method, since FSDP gives it a subclass
        return lambda _: OutputLayer(head.weight, head.bias)
    if not type(head).__module__.startswith("peft."):
        return None
    if hasattr(head, "token_adapter"):
        return partial(_head_with_trained_rows, head) if type(head.original_module) is nn.Linear else None
    if hasattr(head, "modules_to_save"):
        return head_parameters(head.modules_to_save["default"])
    plain = hasattr(head, "lora_A") and not (head.lora_variant or head.lora_bias["default"])
    if plain and type(head.base_layer) is nn.Linear and type(head.lora_dropout["default"]) is nn.Identity:
        return lambda _: OutputLayer(head.base_layer.weight + head.get_delta_weight("default"), head.base_layer.bias)
    return None


def trained_rows(adapter: "TrainableTokensLayer") -> tuple[Tensor, Tensor]:
    """Return the ids of the tokens that one of peft's `TrainableTokensLayer`s trains, and their rows."""
    rows = adapter.trainable_tokens_delta["default"]
    return torch.tensor(adapter.token_indices["default"], device=rows.device), rows


def _head_with_trained_rows(head: "TrainableTokensWrapper", dtype: torch.dtype) -> OutputLayer:
    """Write the trained rows into the frozen weight, whose own are never used, or into a copy in another precision."""
    layer, (ids, rows) = head.original_module, trained_rows(head.token_adapter)
    first, end = min(head.token_adapter.token_indices["default"]), max(head.token_adapter.token_indices["default"]) + 1
    weight = layer.weight.data if layer.weight.dtype == rows.dtype else layer.weight.data.to(dtype)
    weight.index_copy_(0, ids, rows.detach().to(weight.dtype))
    return OutputLayer(weight, layer.bias, (first, weight[first:end].to(rows.dtype).index_copy(0, ids - first, rows)))


def chosen_kernel(
    device: torch.device, dtype: torch.dtype, transform: LogitTransform, head: nn.Module | None = None
) -> LossKernel:
    """Return the kernel to train with. docs/performance.md compares them, and torch's own `linear_cross_entropy`."""
    # Liger rounds the weight's gradient before any loss scale is applied, so in fp16 no scale could stop an overflow.
    # And it takes that gradient for all rows, where LoRA needs those of new tokens.
    suits = dtype != torch.float16 and not hasattr(head, "token_adapter")
    if device.type == "cuda" and suits and importlib.util.find_spec("liger_kernel"):
        try:
            _check_liger(device, dtype, transform)
            return "liger"
        except Exception as error:  # Triton has no common class for what it cannot compile
            logger.warning("Liger's loss is not used, because it fails here: %s", str(error).partition("\n")[0])
    return _our_kernel(device, dtype)


def token_nll(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """Return each target's negative log-likelihood, without gradients.

    This always uses our own kernels, so that scores never depend on an optional library.
    """
    dtype = matmul_dtype(hidden)
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        kernel = _OUR_KERNELS[_our_kernel(hidden.device, dtype)]
        return kernel(hidden.to(dtype), weight, bias, targets, transform, Gradients())


def summed_nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    kernel: LossKernel | None = None,
    trained: tuple[int, Tensor] | None = None,
    soft: SoftTargets | None = None,
) -> Tensor:
    """Return the sum of the targets' negative log-likelihoods, with gradients. `trained` is that of `OutputLayer`.

    Only the kernel of chunks takes `soft` targets.
    """
    kernel = kernel or _our_kernel(hidden.device, matmul_dtype(hidden))
    # Liger gives no gradient at all if `hidden` needs none, as when only the output layer is trained.
    if kernel == "liger" and hidden.requires_grad and trained is None:
        return _by_liger(hidden, weight, bias, targets, transform)
    first, rows = trained or (0, weight)
    function = nll_by_tiles if kernel == "tiles" else partial(nll_by_chunks, soft=soft, fused=kernel == "fused")
    return _SummedNll.apply(hidden, rows, bias, weight.detach(), first, targets, transform, function)


class _SummedNll(torch.autograd.Function):
    """The summed loss, whose forward pass takes the gradients while each chunk's logits are at hand.

    Recomputing the logits in the backward pass would cost a third more.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        rows: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        first_row: int,
        targets: Tensor,
        transform: LogitTransform,
        kernel: Callable[..., Tensor],
    ) -> Tensor:
        ctx.scale = transform.scale
        ctx.sums = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, rows, bias), ctx.needs_input_grad, strict=False)
        ]
        dtype = matmul_dtype(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            sums = Gradients(*ctx.sums)._replace(first_row=first_row)
            return kernel(hidden.to(dtype), weight, bias, targets, transform, sums).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor | None, ...]:
        sums = ctx.sums
        del ctx.sums  # autograd adopts a tensor that nothing else holds, and would copy this one
        return *(None if each is None else each.mul_(d_sum * ctx.scale) for each in sums), *[None] * 5


def _our_kernel(device: torch.device, dtype: torch.dtype) -> LossKernel:
    """Return the better of our own two kernels. Tiles suit a CPU, but their factors are too small for fp16."""
    return "tiles" if device.type == "cpu" and dtype != torch.float16 else "chunks"


def matmul_dtype(hidden: Tensor) -> torch.dtype:
    """Return the dtype in which mixed precision, if it is on, would multiply these values."""
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def _by_liger(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """Return `summed_nll` from Liger's fused kernel."""
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as fused

    if transform.scale != 1:
        hidden, bias = hidden * transform.scale, None if bias is None else bias * transform.scale
    dtype = matmul_dtype(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return fused(
            hidden.to(dtype),
            weight.to(dtype),
            targets,
            bias=None if bias is None else bias.to(dtype),
            ignore_index=IGNORED,
            reduction="sum",
            softcap=transform.cap,
            accum_dtype=torch.float32,
            chunk_mem_const=max(1, _LIGER_CHUNK * len(weight) // hidden.numel()),
        )


def _check_liger(device: torch.device, dtype: torch.dtype, transform: LogitTransform) -> None:
    """Raise unless Liger's loss and gradients match ours on a small example, on this device."""
    draw = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(size, 16, generator=draw).div(2).to(device).requires_grad_() for size in (8, 256))
    targets = torch.tensor([IGNORED, *range(0, 252, 36)], device=device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        arguments = hidden, weight, None, targets, transform
        losses = summed_nll(*arguments, "liger"), summed_nll(*arguments, "chunks")
    theirs, ours = ((loss, *torch.autograd.grad(loss, (hidden, weight))) for loss in losses)
    if not kernels_agree(theirs, ours):
        raise ArithmeticError("its loss or its gradients are wrong")


def kernels_agree(given: Sequence[Tensor], exact: Sequence[Tensor]) -> bool:
    """Return whether a kernel's result and gradients are the exact ones, but for the rounding of 16 bits."""
    return all((one - other).norm() <= 0.03 * other.norm() for one, other in zip(given, exact, strict=True))
