"""Branches with other rows or another model config, and the history that a card tells."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import documents, mostly_slow, tool
from tests.support.runs import assert_same_run

ROPE = "config_overrides={rope_parameters: {rope_theta: 1e6}}"


def branch(step, *overrides, folder="long", parent="out"):
    return f"branch_from={parent}/checkpoint-{step}", f"training.output_dir={folder}", *overrides


@pytest.mark.parametrize(
    ("way", "length", "batch"),
    mostly_slow(
        [("cached", 128, 4), ("lanes", 64, 2), ("cached", 24, 16), ("lanes", 80, 3), ("pad", 64, 4)], 2, several=True
    ),
)
def test_a_branch_has_the_text_that_its_epoch_has_not_had(project, tokenizer, request, way, length, batch):
    if way == "lanes":
        request.getfixturevalue("small_lanes")
    project.data["packing"] = "pad" if way == "pad" else "concat"
    project.source("en", [f"<{number}> " * 6 for number in range(1500)])
    project.training.update(max_steps=20, eval_strategy="no")
    project.train()
    overrides = branch(20, f"data.seq_length={length}", f"data.global_batch_size={batch}", "training.max_steps=1000")
    epochs = [each["epochs"]["en"] for each in json.loads(tool("plan", project.path, *overrides, "--json"))["stages"]]
    steps = 20 + int((1 - epochs[0]) / (epochs[1] / 980))
    rows = project.preview(steps, *overrides)
    assert [len(row["input_ids"]) for row in rows] == [32] * 160 + [length] * batch * (steps - 20)
    text = "|".join(tokenizer.decode([each for each in row["shift_labels"] if each != -100]) for row in rows)
    seen = Counter(re.findall(r"<\d+>", text))
    assert sum(max(0, count - 6) for count in seen.values()) < 0.01 * 9000 and len(seen) > 0.98 * 1500
    assert project.preview(2, *overrides, "--start-step=31") == rows[160 + 11 * batch :][: 2 * batch]


@pytest.fixture
def parent(trilingual):
    del trilingual.training["max_steps"]
    trilingual.training.update(max_tokens=1024, save_steps=2, eval_steps=100)
    trilingual.train()
    return trilingual


def test_a_longer_branch_counts_its_tokens_resumes_and_is_the_same_on_two_ranks(parent, forks, refusal):
    stage = "data.stages=[{start_step: 0.8, weights: {om: 1}}]"
    longer = "data.seq_length=128", "data.global_batch_size=4", "training.max_tokens=5120", stage, ROPE
    parent.train(*branch(4, *longer, folder="unbroken"))
    logs = parent.metrics("loss", "unbroken")
    assert [line["tokens_seen"] for line in logs] == [*range(256, 1025, 256), *range(1536, 5121, 512)]
    assert logs[-1]["tokens_seen_om"] - logs[-3]["tokens_seen_om"] == 1024 > logs[-3]["tokens_seen_om"]
    configs = [AutoConfig.from_pretrained(each) for each in ("out", "unbroken")]
    assert [(each.max_position_embeddings, each.rope_parameters["rope_theta"]) for each in configs] == [
        (32, 1e4),
        (128, 1e6),
    ]

    parent.train(*branch(4, *longer, "time_limit=0.001"))
    assert "only a new branch can change that" in refusal(parent.train, *branch(4, *longer, "data.seq_length=64"))
    forks.run(parent.path, *branch(4, *longer), ranks=2)
    Path("out").rename("parent")
    Path("unbroken").rename("out")
    assert_same_run(parent, "long")


def test_overrides_reach_the_computation_of_a_continued_model_and_of_an_adapter(parent):
    ids = torch.arange(32)[None]
    expected = AutoModelForCausalLM.from_pretrained("out", rope_parameters={"rope_type": "default", "rope_theta": 3.0})
    for folder, lora in {"whole": "null", "adapter": "{r: 2}"}.items():
        frozen = "training.learning_rate=0", "data.seq_length=64", "config_overrides={rope_theta: 3}"
        parent.train("model=out", f"lora={lora}", f"training.output_dir={folder}", *frozen)
        tool("export", folder, f"--output={folder}-plain")
        model = AutoModelForCausalLM.from_pretrained(f"{folder}-plain")
        assert model.config.max_position_embeddings == 64
        torch.testing.assert_close(model(ids).logits, expected(ids).logits)
    whole, adapter = (parent.metrics("eval_loss", each)[0]["eval_loss"] for each in ("whole", "adapter"))
    assert whole == pytest.approx(adapter)


def test_overrides_that_cannot_hold_are_refused(parent, refusal):
    for given, message in {
        "{hidden_size: 64}": "would change the shape of the model's weights",
        "{num_hidden_layers: 7}": "would change the shape",
        "{rope_parameters: {rope_teta: 5}}": "rope_theta",
        "{rms_norm_epsilon: 0.1}": "rms_norm_eps",
        "{rope_parameters: {rope_type: yarm}}": "expected one of default",
        "{max_position_embeddings: 16}": "above the model's limit of 16",
    }.items():
        assert message in refusal(parent.train, *branch(2, f"config_overrides={given}"))
    assert "only a new branch" in refusal(parent.train, ROPE, "training.max_tokens=2048")


def test_learnt_positions_are_not_lengthened(trilingual, refusal):
    trilingual.config["model"]["config"] = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}
    trilingual.train("training.max_steps=1")
    assert "above the model's limit of 32" in refusal(trilingual.train, *branch(1, "data.seq_length=64"))


def test_a_card_tells_of_every_run_before_it(parent):
    parent.source("books", documents("books", 30), lang="fr")
    parent.train(*branch(2, "data.seq_length=64", "training.max_tokens=2560"))
    tool("merge", "long/checkpoint-4", "long/checkpoint-6", "--output=mean")
    parent.train("model=mean", "lora={r: 2}", "training.output_dir=adapter")
    tool("export", "adapter", "--output=release")
    card = Path("release/README.md").read_text()
    assert re.findall(r"^\| (\w+) \| (\w+ed) \| (.*) \|$", card, re.MULTILINE) == [
        ("out", "pretrained", "- | 0 to 2 | 32 | 512"),
        ("long", "branched", "out/checkpoint-2 | 2 to 6 | 64 | 2,048"),
        ("mean", "merged", "long/checkpoint-4, long/checkpoint-6 | - | - | -"),
        ("adapter", "continued", "mean | 0 to 4 | 32 | 1,024"),
        ("release", "exported", "adapter | - | - | -"),
    ]
    books = [parent.metrics("loss", each)[-1]["tokens_seen_source_books"] for each in ("long", "adapter")]
    assert f"| fr | books | 0 | {books[0]:,} | {books[1]:,} |" in card and str(parent.folder) not in card
