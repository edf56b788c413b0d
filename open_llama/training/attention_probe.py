"""Whether a model can attend by document on this device. What cannot keeps the mask that transformers builds."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_llama.training.attention import BOUNDS, by_document, by_flash, document_attention, document_bounds, in_a_loop
from open_llama.training.probes import differ, logits_of, sample_tokens


class Layout(NamedTuple):
    """Of one layer's attention."""

    heads: tuple[tuple[int, int], ...]  # the number and the size of the heads of queries, keys and values
    window: int | None


def obstacle(model: Any, length: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why it cannot, or None. The model must still be on the CPU."""
    config = model.config.get_text_config()
    if model.config._attn_implementation != "sdpa":
        return f"the model uses {model.config._attn_implementation}"
    if device.type != "cpu" and (device.type != "cuda" or dtype == torch.float32):
        return "the kernel needs a CUDA GPU and mixed precision"
    if (getattr(config, "attention_chunk_size", None) or length) < length:
        return "the model attends in chunks"
    try:
        layouts = _layouts(model, min(length, 12))
        # The trial is too short to show a window.
        if (getattr(config, "sliding_window", None) or length) < length and not any(each.window for each in layouts):
            return "the model has its sliding window only in the mask"
        for layout in layouts if device.type != "cpu" else ():
            check_flash(layout, device, dtype)
    except Exception as error:  # whatever the model or the kernel raises, the mask still works
        return str(error.__context__ or error).partition("\n")[0]
    return None


@torch.no_grad()
def _layouts(model: Any, length: int) -> set[Layout]:
    """From a trial on a row of two documents, which must give the logits that the mask gives."""
    layers, layouts = set(), set()

    def watched(module: Any, *arguments: Any, **inputs: Any) -> Any:
        layouts.add(Layout(tuple(tuple(each.shape[1::2]) for each in arguments[:3]), inputs.get("sliding_window")))
        layers.add(module)
        return document_attention(module, *arguments, **inputs)

    tokens, positions = sample_tokens(model, length), torch.arange(length)[None] % (length // 2 + 1)
    inputs: dict[str, Any] = {"position_ids": positions, BOUNDS: document_bounds(positions)}
    expected = logits_of(model, tokens, position_ids=positions)
    with by_document(model, watched):
        if differ(expected, logits_of(model, tokens, **inputs)) or not layouts:
            raise NotImplementedError("the model gives other results without one")
        with ExitStack() as trial:  # dropout shows only in training mode, which the rest of the model is spared
            trial.callback(model.eval)
            trial.enter_context(torch.random.fork_rng(devices=[]))
            for layer in layers:
                trial.enter_context(layer.register_forward_pre_hook(lambda each, _: setattr(each, "training", True)))
            logits_of(model, tokens, **inputs)
    return layouts


def check_flash(layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
    """The kernel's results and gradients beside the loop's."""
    draw, bounds = torch.Generator().manual_seed(0), torch.tensor([0, 70, 71, 128], dtype=torch.int32)
    values = [torch.randn(128, *heads, generator=draw).to(dtype) for heads in layout.heads]

    def outcome(kernel: Any, place: torch.device, precision: torch.dtype) -> list[Tensor]:
        inputs = [each.to(place, precision, copy=True).requires_grad_() for each in values]
        result = kernel(*inputs, bounds.to(place), 128, 0.1, layout.window and 4).float()
        return [each.cpu().float() for each in (result, *torch.autograd.grad(result.square().sum(), inputs))]

    exact = outcome(in_a_loop, torch.device("cpu"), torch.float32)
    for given, expected in zip(outcome(by_flash, device, dtype), exact, strict=True):
        if not (given - expected).norm() <= 0.03 * expected.norm():
            raise ArithmeticError("the kernel's results are wrong here")
