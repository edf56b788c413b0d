"""Probes that find out how a model behaves and what it costs, so that no list of architectures has to be kept.

Most are tiny forward passes in fp32, on the CPU unless the model was loaded straight to its device.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from open_llama.errors import UserError, as_user_error
from open_llama.model import Model
from open_llama.model.loss import head_parameters, takes_lang_code
from open_llama.model.loss_kernels import LogitTransform

logger = logging.getLogger(__name__)

# The difference between logits that counts, relative to their spread. Rounding gives about 1e-6, and attention that
# leaks at least 1e-2, even before training.
_TOLERANCE = 1e-3


@torch.no_grad()
def check_causal(model: Model, length: int) -> None:
    """Refuse a model that attends to later tokens."""
    first, second = sample_tokens(model, 2 * min(length // 2, 6)).chunk(2)
    one, other = (logits_of(model, torch.cat([second, later]))[: len(second)] for later in (first, second))
    if differ(one, other):
        raise UserError(
            f"model: this {model.config.model_type} model attends to later tokens, so it is not a causal language model"
        )


def keeps_documents_apart(model: Model, length: int) -> bool:
    """Return whether a document of a packed row gets the logits that it would get alone.

    A small or untrained model may leak less than it rounds. But its gradient is exactly zero only if nothing leaks.
    """
    first, second = sample_tokens(model, 2 * min(length // 2, 6)).chunk(2)
    half, embedded = len(first), []

    def watched(module: nn.Module, args: object, result: Tensor) -> Tensor:
        embedded.append(result.detach().requires_grad_())
        return embedded[-1].clone()

    positions = torch.arange(half, device=model.device).repeat(1, 2)
    with model.get_input_embeddings().register_forward_hook(watched), torch.enable_grad():
        try:
            packed = logits_of(model, torch.cat([first, second]), position_ids=positions)[half:]
        except UserError:  # it takes no positions
            return False
        gradients = torch.autograd.grad(packed.square().sum(), embedded, allow_unused=True) if embedded else ()
    if any(each is not None and each.reshape(2 * half, -1)[:half].any() for each in gradients):
        return False
    with torch.no_grad():
        return not differ(logits_of(model, second), packed)


def logit_transform(model: Model) -> LogitTransform | None:
    """Return what the model does to its output layer's result, or None if our loss kernels cannot reproduce it."""
    head, transform = model.get_output_embeddings(), None
    if head_parameters(head):
        size = next(layer for layer in head.modules() if isinstance(layer, nn.Linear)).out_features
        transform = _measured_transform(model, head, size)
    if transform is None:
        logger.warning(
            "the output layer of this model is unusual, so the loss holds whole logits and needs more memory"
        )
    return transform


def towers(model: Model) -> list[str]:
    """Return the names of the parts that text never reaches, such as a vision tower and its projector."""
    if model.config.get_text_config() is model.config:
        return []
    inside = {model.get_decoder(), model.get_output_embeddings()}

    def others(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if inside.isdisjoint(child.modules()):
                yield prefix + name
            elif child not in inside:
                yield from others(child, f"{prefix}{name}.")

    return list(others(model, ""))


def idle_weights(model: Model) -> set[Tensor]:
    return {weight for name in towers(model) for weight in model.get_submodule(name).parameters()}


def leaves_weights_unused(model: Model) -> bool:
    """Return whether a step may give some weight no gradient. DDP then has to search for those at every step."""
    if getattr(model.config.get_text_config(), "layerdrop", 0):
        return True
    with torch.enable_grad():  # one token reaches only some experts, and one language only its own layers
        waiting, seen = [logits_of(model, sample_tokens(model, 1)).grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    used = {node.variable for node in seen if hasattr(node, "variable")}
    return any(weight.requires_grad and weight not in used for weight in model.parameters())


def _measured_transform(model: Model, head: nn.Module, size: int) -> LogitTransform | None:
    """Measure the transform by replacing the output layer's result with known values. Return None if none fits."""
    values = torch.linspace(-40, 40, 2 * size, device=model.device).view(2, -1)
    values[0, :2] = torch.tensor([2.0**-12, 2.0**24])  # too small for any cap to change, and above any cap
    hook = head.register_forward_hook(lambda *_: values[None].clone())
    try:
        with torch.enable_grad():
            seen = logits_of(model, sample_tokens(model, 2))
    finally:
        hook.remove()
    if seen.requires_grad or seen.shape != values.shape:  # other weights act after the layer, or beside it
        return None
    scale, top = seen[0, 0].item() * 2**12, seen[0, 1].item()
    transform = LogitTransform(scale, top if top < scale * 2**23 else None)
    return transform if torch.allclose(transform.apply_(values), seen, rtol=1e-5, atol=1e-5) else None


def sample_tokens(model: Model, count: int) -> Tensor:
    """Return `count` distinct token ids, away from the control tokens at either end of the vocabulary."""
    size = model.config.get_text_config().vocab_size
    return torch.linspace(size // 4, 3 * size // 4, count, device=model.device).long()


def logits_of(model: Model, tokens: Tensor, **inputs: Tensor) -> Tensor:
    """Return the fp32 logits of one row of tokens. The model is left in evaluation mode."""
    if takes_lang_code(model):
        inputs["lang_code"] = tokens.new_zeros(1, 1)
    with as_user_error("model: its forward pass fails, so check that the sizes in its config fit together"):
        return model.eval()(input_ids=tokens[None], use_cache=False, **inputs).logits[0].float()


def differ(logits: Tensor, others: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """Return whether two sets of logits differ by more than `tolerance` times the spread of the first."""
    return bool((logits - others).square().mean().sqrt() > tolerance * logits.std())


def true_size(weight: Tensor) -> int:
    """Return the number of a weight's entries. One in 4 bits holds two in each of its own."""
    return getattr(weight, "quant_state", weight).shape.numel()


@dataclass(frozen=True)
class ModelFlops:
    """The arithmetic of a forward and a backward pass. Nothing that is recomputed, masked or padded counts."""

    per_token: float
    per_pair: float  # for each pair of a token and one that it attends to

    @classmethod
    def of(cls, model: Model) -> "ModelFlops":
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        looked_up = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
        looked_up -= set(head.parameters())
        per_token, idle = 0.0, idle_weights(model)
        for weight in model.parameters():
            if weight.ndim > 1 and weight not in looked_up and weight not in idle:
                used = getattr(config, "num_experts_per_tok", len(weight)) / len(weight) if weight.ndim == 3 else 1
                per_token += (6 if weight.requires_grad else 4) * true_size(weight) * used
        layers = (
            config.per_layer_config if config.is_heterogeneous else [config] * getattr(config, "num_hidden_layers", 0)
        )
        return cls(per_token, 12 * sum(map(_attention_width, layers)))


def _attention_width(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    return heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
