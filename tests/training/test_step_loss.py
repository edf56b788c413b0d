"""The loss and gradient of a step are the stock model's, however its rows are packed, read and shared out."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import documents, mostly_slow
from tests.support.corpora import datatrove


@pytest.mark.parametrize("kinds", mostly_slow(["text and tokens", "text", "tokens"]))
@pytest.mark.parametrize("packing", mostly_slow(["pad", "concat", "window"]))
def test_every_pairing_of_packing_source_kind_ranks_and_accumulation(project, tokenizer_folder, forks, packing, kinds):
    if "text" in kinds:
        project.source("en", documents("en", 30, words=(1, 3)) + documents("long", 5), weight=1)
    if "tokens" in kinds:
        project.data["sources"]["es"] = {"tokens": datatrove("es", tokenizer_folder, documents("es", 30)), "weight": 1}
    project.data["packing"] = packing
    project.training.update(max_steps=1, warmup_steps=0, max_grad_norm=0)
    project.train("training.learning_rate=0", "training.output_dir=start")

    model, rows, nll, count = AutoModelForCausalLM.from_pretrained("start"), project.preview(1), 0, 0
    for row in rows:
        starts = [place for place, position in enumerate(row["position_ids"]) if position == 0][1:]
        parts = (torch.tensor(row[key]).tensor_split(starts) for key in ("input_ids", "shift_labels"))
        for inputs, targets in zip(*parts, strict=True):
            nll += torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum")
            count += (targets != -100).sum().item()
    assert (count < 8 * 32) == (packing == "pad")
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(nll / count, list(model.parameters()))])

    for ranks, rows_at_once in [(1, 8), (1, 2), (2, 4), (2, 1)]:
        folder = f"{ranks} ranks of {rows_at_once}"
        layout = [f"training.output_dir={folder}", f"training.per_device_train_batch_size={rows_at_once}"]
        project.train(*layout) if ranks == 1 else forks.run(project.path, *layout, ranks=ranks)
        [line] = project.metrics("loss", folder)
        assert (line["loss"], line["grad_norm"]) == pytest.approx(
            (nll.item() / count, gradient.norm().item()), rel=1e-5
        )
