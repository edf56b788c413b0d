"""Orthogonalising the updates of a step: each matrix on one rank, and those of one shape together.

Both ways of sharing the work take the shapes of the weights, and a function that returns an update from a weight's
number and a range of this rank's tensor along its first dimension. They yield that number, a range and its result.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

# Each iteration applies a·s + b·s³ + c·s⁵ to every singular value s. Five bring them between about 0.7 and 1.2.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_BATCH_VALUES = 1 << 25  # a batch is closed once it has so many

Shapes = tuple[tuple[int, ...], ...]
Update = Callable[[int, slice], Tensor]
Results = Iterator[tuple[int, slice, Tensor]]


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return each matrix with its singular vectors kept, and its singular values near 1."""
    x = _in_working_precision(matrices).reshape(-1, *matrices.shape[-2:])
    x, tall = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20), x.shape[1] > x.shape[2]
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((x, factor) if tall else (factor, x)), beta=a)
    return x.view(matrices.shape)


def of_whole_weights(shapes: Shapes, update: Update, ranks: int) -> Results:
    """Share the work among ranks that all hold every weight. That takes one collective."""
    by_rank, rank = dealt(shapes, ranks), dist.get_rank() if ranks > 1 else 0
    results = _in_batches(update(job.weight, job.part) for job in by_rank[rank])
    if ranks == 1:
        yield from ((job.weight, job.part, result) for job, result in zip(by_rank[0], results, strict=True))
        return
    sizes = [[math.prod(job.shape) for job in jobs] for jobs in by_rank]
    gathered = _in_working_precision(update(0, slice(0))).new_empty(ranks, max(map(sum, sizes)))
    places = [row[: sum(own)].split(own) if own else () for row, own in zip(gathered, sizes, strict=True)]
    for place, result in zip(places[rank], results, strict=True):
        place.copy_(result.flatten())
    dist.all_gather(list(gathered), gathered[rank])
    for job, place in zip(itertools.chain(*by_rank), itertools.chain(*places), strict=True):
        yield job.weight, job.part, place.view(job.shape)


def of_shards(shapes: Shapes, update: Update, group: dist.ProcessGroup) -> Results:
    """Share the work among ranks that each hold a chunk of every weight's first dimension. That takes two collectives.

    The first brings each matrix to the rank that orthogonalises it, and the second takes the result's chunks back.
    """
    by_rank, rank = dealt(shapes, group.size()), group.rank()
    held, own = _held(shapes, group.size()), by_rank[rank]
    sent, received = [int(each[:, rank].sum()) for each in held], held[rank].sum(0).tolist()
    counts = zip(itertools.chain(*by_rank), np.concatenate(held)[:, rank], strict=True)
    numbers = [job.weight for job, count in counts if count]  # of the weights that this rank has a part of
    parts = [_in_working_precision(update(number, slice(None))) for number in numbers]
    outgoing = torch.cat([_in_working_precision(update(0, slice(0))).flatten(), *map(torch.flatten, parts)])
    local_shapes, incoming = [part.shape for part in parts], outgoing.new_empty(sum(received))
    del parts
    dist.all_to_all_single(incoming, outgoing, received, sent, group)

    pieces = incoming.split(held[rank].T.flatten().tolist()) if own else ()
    wholes = (torch.cat(pieces[index :: len(own)]).view(job.shape) for index, job in enumerate(own))
    for index, result in enumerate(_in_batches(wholes)):
        torch.split_with_sizes_copy(result.flatten(), held[rank][index].tolist(), out=pieces[index :: len(own)])
    dist.all_to_all_single(outgoing, incoming, sent, received, group)
    results = outgoing.split([shape.numel() for shape in local_shapes]) if numbers else ()
    for number, shape, result in zip(numbers, local_shapes, results, strict=True):
        yield number, slice(None), result.view(shape)


class Job(NamedTuple):
    """A matrix, or one rank's chunk of a stack of experts."""

    weight: int
    part: slice
    shape: tuple[int, ...]

    @property
    def cost(self) -> int:
        """A multiple of its floating-point operations."""
        short, long = sorted(self.shape[-2:])
        return math.prod(self.shape[:-2]) * short * short * (2 * long + short)


@lru_cache(4)
def dealt(shapes: Shapes, ranks: int) -> list[list[Job]]:
    """Return the jobs of each rank. From the dearest down, each goes to the rank that has the least work so far."""
    jobs = []
    for number, shape in enumerate(shapes):
        bounds = _chunk_bounds(shape[0], ranks if len(shape) == 3 else 1).tolist()
        jobs += [Job(number, slice(a, b), (b - a, *shape[1:])) for a, b in itertools.pairwise(bounds) if a < b]
    by_rank: list[list[Job]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for job in sorted(jobs, key=lambda job: (-job.cost, job.shape)):
        load, rank = loads[0]
        by_rank[rank].append(job)
        heapq.heapreplace(loads, (load + job.cost, rank))
    return by_rank


@lru_cache(4)
def _held(shapes: Shapes, ranks: int) -> list[NDArray[np.int64]]:
    """Return a table for each rank's jobs, of how many of a job's values lie on each rank."""

    def values(job: Job) -> NDArray[np.int64]:
        bounds = _chunk_bounds(shapes[job.weight][0], ranks).clip(job.part.start, job.part.stop)
        return np.diff(bounds) * math.prod(job.shape[1:])

    return [np.array(list(map(values, jobs)), dtype=np.int64).reshape(-1, ranks) for jobs in dealt(shapes, ranks)]


def _chunk_bounds(length: int, count: int) -> NDArray[np.int64]:
    """Return where `torch.chunk` and FSDP2 cut a dimension. The last chunks may be empty."""
    return (np.arange(count + 1) * -(-length // count)).clip(max=length)


def _in_batches(updates: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield each update orthogonalised. Neighbours of one shape are multiplied together, in bounded memory."""
    for shape, alike in itertools.groupby(map(_in_working_precision, updates), lambda each: each.shape):
        while batch := list(itertools.islice(alike, -(-_BATCH_VALUES // shape.numel()))):
            yield from orthogonalised(torch.stack(batch) if len(batch) > 1 else batch[0][None])


def _in_working_precision(values: Tensor) -> Tensor:
    """Return the values in bf16 on a GPU that has it. It is slow on a CPU and on a T4."""
    return values.bfloat16() if values.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else values
