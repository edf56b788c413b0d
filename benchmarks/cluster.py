"""What do the costs that grow with the ranks and with the model come to: Muon's work, and the wait for a save?"""

import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import LLAMA_1B, ROOT, Bench, Line, compared, decoder, run_cases

# What the calculation takes an H100 to do: FLOP/s and bytes/s. The peak and the memory's rate are near its data sheet.
PEAK, PRODUCTS, ATTENTION, MEMORY = 989e12, 650e12, 300e12, 3e12
WITHIN_A_NODE, BETWEEN_NODES = 400e9, 300e9  # of a collective, over NVLink and over eight InfiniBand links


def muon_work(bench: Bench) -> Iterator[Line]:
    """The operations of Muon's busiest rank in one step, on a Llama with the proportions of that of 1.2B."""
    alone = 0
    for ranks, sharded in [(1, False), *itertools.product(bench.size((2, 4, 8), (2,)), (False, True))]:
        meeting = f"file://{bench.folder}/{ranks}-{sharded}"
        with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
            jobs = [pool.submit(_counted_step, meeting, rank, ranks, sharded) for rank in range(ranks)]
            operations, collectives = max(job.result() for job in jobs)
        alone = alone or operations
        line = {
            "ranks": str(ranks),
            "under": "FSDP2" if sharded else "DDP",
            "of an even share": f"{operations * ranks / alone:.3f}",
        }
        yield line | {"target": "1.2", "collectives": str(collectives)}


def _counted_step(meeting: str, rank: int, ranks: int, sharded: bool) -> tuple[int, int]:
    from open_llama.training.muon import Muon

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    config = transformers.AutoConfig.for_model(**decoder(64, 256, 16, 4, num_key_value_heads=1, vocab_size=64))
    model = transformers.AutoModelForCausalLM.from_config(config)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    settings = {"learning_rate": 0.01, "weight_decay": 0, "adam_beta1": 0.8, "adam_beta2": 0.99, "adam_epsilon": 1e-10}
    optimizer = Muon.of(model, SimpleNamespace(**settings, optim="", world_size=ranks))
    with FlopCounterMode(display=False) as work, CommDebugMode() as talk:
        optimizer.step()
    return work.get_total_flops(), talk.get_total_counts()


def saving(bench: Bench) -> Iterator[Line]:
    """How long training waits for a checkpoint of 77M weights, beside the checkout in `--against`."""
    model = bench.size(decoder(768, 2048, 10, 12), decoder(32, 64, 1, 2))
    data = {"sources": bench.sources("en"), "seq_length": 32, "global_batch_size": 1}
    training = {"max_steps": 17, "save_steps": 4, "save_total_limit": 1, "optim": "adamw_torch_fused", "use_cpu": True}
    tokenizer = {"train": {"vocab_size": bench.size(4096, 300), "max_bytes": 500_000}}
    from open_llama.console import CPU_SETTINGS  # here, since another process imports this file and the other checkout

    waits = []
    for number, checkout in enumerate(filter(None, [ROOT, bench.options.against])):
        path = bench.config(str(number), model={"config": model}, tokenizer=tokenizer, data=data, training=training)
        with patch.dict(os.environ, CPU_SETTINGS):  # as the command sets them
            waits.append(bench.apart(_wait_for_a_save, checkout, path, bench.size(1.5, 0)))
    yield compared("the wait for a save", str(bench.options.against or "itself"), waits[0], waits[-1], "s", "3")


def _wait_for_a_save(checkout: Path, config: Path, step_seconds: float) -> float:
    """Each step first sleeps, as a host does while its GPU works, so that a save has ended before the next."""
    sys.path.insert(0, str(checkout))
    from open_llama import load_config, train

    ends, waits = [time.perf_counter()], list[float]()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            waits.append(time.perf_counter() - ends[-1])
            time.sleep(step_seconds)

        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    train(load_config(str(config)), [Clock()])
    return statistics.median(waits[4::4])


def budget(bench: Bench) -> Iterator[Line]:
    """A CALCULATION of a step of the Llama of 1.2B on 1M tokens under DDP, in milliseconds. It measures nothing."""
    from open_llama.training.muon import hidden_matrices
    from open_llama.training.orthogonal import dealt

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config := transformers.AutoConfig.for_model(**LLAMA_1B))
    shapes = tuple(tuple(each.weight.shape) for each in hidden_matrices(model))
    weights, hidden, length, micro_batch = model.num_parameters(), sum(map(math.prod, shapes)), 2048, 16_384
    attended = 6 * config.num_hidden_layers * config.hidden_size * length
    # The bytes that norms, rotations, gates and sums move for a token, and twice as many in the backward pass.
    between = 3 * config.num_hidden_layers * (33 * config.hidden_size + 6 * config.intermediate_size)
    for gpus in (1, 8, 64):
        tokens, link = 2**20 / gpus, (gpus - 1) / gpus / (WITHIN_A_NODE if gpus <= 8 else BETWEEN_NODES)
        parts = {
            "products": tokens * 6 * weights / PRODUCTS,
            "attention": tokens * attended * 7 / 6 / ATTENTION,
            "between them": (tokens * between + tokens / micro_batch * 24 * weights) / MEMORY,
            "softmax": tokens * 6 * config.vocab_size / MEMORY,
            "gradients, if a quarter is not overlapped": 2 * 4 * weights * link / 4,
            "orthogonalising": 10 * max(sum(job.cost for job in jobs) for jobs in dealt(shapes, gpus)) / PRODUCTS,
            "its exchange": 2 * hidden * link,
            "other optimizer work": 38 * weights / MEMORY,
        }
        step = sum(parts.values())
        speed = {
            "tokens/s on each": f"{tokens / step:,.0f}",
            "MFU": f"{tokens * (6 * weights + attended) / step / PEAK:.0%}",
        }
        yield (
            {"GPUs": str(gpus)}
            | {name: f"{1000 * each:,.1f}" for name, each in (parts | {"step": step}).items()}
            | speed
        )


if __name__ == "__main__":
    against = {"type": Path, "metavar": "FOLDER", "help": "a checkout of another commit, for `saving`"}
    run_cases(__doc__, [muon_work, saving, budget], {"--against": against})
