"""The loss and its gradients alone, by each kernel, beside the output layer's three matrix products."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from open_llama.console import table
from open_llama.model.loss import LOSS_KERNELS, LogitTransform, summed_nll


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 2048), ("width", 128), ("vocabulary", 250_002), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    hidden = torch.randn(args.tokens, args.width, device=device).requires_grad_()
    weight = torch.randn(args.vocabulary, args.width, device=device).mul(0.02).requires_grad_()
    targets = torch.randint(args.vocabulary, (args.tokens,), device=device)

    def with_gradients(loss: Callable[[], torch.Tensor]) -> None:
        with torch.autocast(device.type, dtype, enabled=args.bf16):
            total = loss()
        torch.autograd.grad(total, (hidden, weight))

    def torchs_own(rows: int) -> torch.Tensor:
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
        return functional.linear_cross_entropy(hidden.to(dtype), weight.to(dtype), targets, options=options)

    @torch.no_grad()
    def products() -> None:
        """On a CPU in tiles that stay in its cache, so that they wait for no memory."""
        rows, columns = (256, 2048) if device.type == "cpu" else (args.tokens, args.vocabulary)
        for part in weight.to(dtype).split(columns):
            for tokens in hidden.to(dtype).split(rows):
                logits = tokens @ part.T
                _ = logits @ part, logits.T @ tokens

    kernels = ["tiles"] if device.type == "cpu" else ["liger"] if importlib.util.find_spec("liger_kernel") else []
    chunk_sizes = (128, 1024) if hasattr(functional, "linear_cross_entropy") else ()  # new in torch 2.13
    losses: dict[str, Any] = {
        "stock": lambda: functional.cross_entropy((hidden @ weight.T).float(), targets),
        **{f"linear_cross_entropy, {rows} rows": partial(torchs_own, rows) for rows in chunk_sizes},
        **{
            LOSS_KERNELS[kernel]: partial(summed_nll, hidden, weight, None, targets, LogitTransform(), kernel)
            for kernel in LOSS_KERNELS
            if kernel in ("chunks", *kernels)
        },
    }
    works: dict[str, Any] = {
        **{name: partial(with_gradients, loss) for name, loss in losses.items()},
        "the products alone": products,
    }
    rounds = [[seconds(work, device) for work in works.values()] for _ in range(args.rounds)]
    best = list(map(min, zip(*rounds, strict=True)))
    rows = [(name, f"{each:.3f}", f"{best[0] / each:.2f}") for name, each in zip(works, best, strict=True)]
    print(table(("loss", "seconds", "speed"), rows))


if __name__ == "__main__":
    main()
