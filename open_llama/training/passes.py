"""The forward passes of a step, with any teacher's lesson and any noise.

A micro-batch is one pass, unless the model would carry its state from one document into the next. Then each document
gets a row of its own.
"""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from open_llama.data.documents import IGNORED
from open_llama.data.packing import document_spans
from open_llama.loader import Batch, collate
from open_llama.training.fast_path import FastPath
from open_llama.training.repeats import RepeatRegulariser
from open_llama.training.teacher import Teacher

_PADDING_OF_A_GROUP = 1 / 16  # at most, as a part of the micro-batch's tokens
_KEYS = ("input_ids", "shift_labels", "position_ids", "lang_code", "origin")


def forward_passes(
    batches: list[Batch],
    accelerator: Accelerator,
    fast: FastPath,
    teacher: Teacher | None,
    regulariser: RepeatRegulariser | None,
) -> list[list[dict[str, Any]]]:
    """Return for each of this rank's micro-batches the inputs of its passes. Every rank must call this."""

    def on_device(batch: Batch) -> dict[str, Any]:
        origin, batch = batch["origin"], {key: each for key, each in batch.items() if key != "origin"}
        lesson = teacher and teacher.lesson(batch, origin[:, 0])
        extras = {"lesson": lesson, "noise": regulariser and regulariser.noise(batch, origin)}
        return fast.on_device(batch) | {key: each for key, each in extras.items() if each}

    if not fast.unpacks:
        return [[on_device(batch)] for batch in batches]
    groups = list(map(documents_by_length, batches))
    counts = accelerator.gather(torch.tensor([list(map(len, groups))], device=accelerator.device)).amax(0).tolist()
    even = (each + [_empty_group()] * (count - len(each)) for each, count in zip(groups, counts, strict=True))
    return [list(map(on_device, each)) for each in even]


def documents_by_length(batch: Batch) -> list[Batch]:
    """Return a micro-batch's documents in groups of like length, each of which is padded for one forward pass."""
    documents = []
    for inputs, targets, positions, code, origin in zip(*map(batch.__getitem__, _KEYS), strict=True):
        for first, end in document_spans(targets.numpy(), positions.numpy()):
            documents.append(_document(inputs[first:end], targets[first:end], code, (*origin[:2].tolist(), first)))
    if not documents:
        return [_empty_group()]
    documents.sort(key=lambda document: -len(document["input_ids"]))
    groups, padding = [[documents[0]]], 0
    for document in documents[1:]:
        padding += len(groups[-1][0]["input_ids"]) - len(document["input_ids"])
        if padding > _PADDING_OF_A_GROUP * batch["input_ids"].numel():
            groups, padding = [*groups, []], 0
        groups[-1].append(document)
    return list(map(_collated, groups))


def _empty_group() -> Batch:
    """Return a group with nothing to learn, since every rank must make as many forward passes as the others."""
    return _collated([_document(torch.zeros(2), torch.full((2,), IGNORED), torch.zeros(1), (0, 0, 0))])


def _document(inputs: Tensor, targets: Tensor, code: Tensor, origin: tuple[int, ...]) -> dict[str, Any]:
    return {"input_ids": inputs.numpy(), "shift_labels": targets.numpy(), "lang_code": int(code), "origin": origin}


def _collated(documents: list[dict[str, Any]]) -> Batch:
    return collate(documents) | {"origin": torch.tensor([each["origin"] for each in documents])}
