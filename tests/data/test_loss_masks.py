"""datatrove's `.loss` files: a masked token is context, in the rows, the loss, the scores and the check."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from datatrove.data import Document as Text
from datatrove.pipeline.tokens import DocumentTokenizer
from transformers import AutoModelForCausalLM

from open_llama.data.documents import Document
from open_llama.data.store import Store
from open_llama.data.token_folder import open_token_folder, write_documents
from tests.support import EOS, documents, ids, mostly_slow
from tests.support.families import save_family

PROMPTS, REPLIES = documents("prompt", 24, words=(1, 9)), documents("reply", 24, words=(1, 4))


def masked_folder(name, tokenizer_folder, eos=EOS):
    texts = [
        Text(f"{prompt} {reply}", prompt, metadata={"no_loss_ranges": [(0, len(prompt))]})
        for prompt, reply in zip(PROMPTS, REPLIES, strict=True)
    ]
    options = {"eos_token": eos, "shuffle_documents": False, "save_loss_metadata": True}
    DocumentTokenizer(os.path.abspath(name), str(tokenizer_folder / "tokenizer.json"), **options).run(iter(texts))
    return name


def pairs(tokenizer):
    return [
        (ids(tokenizer, prompt), ids(tokenizer, f" {reply}")) for prompt, reply in zip(PROMPTS, REPLIES, strict=True)
    ]


def naive_loss(model, tokenizer, with_end):
    nll, count, eos = 0, 0, tokenizer.eos_token_id
    for prompt, reply in pairs(tokenizer):
        targets = [*reply, eos] if with_end else reply
        logits = model(input_ids=torch.tensor([[eos, *prompt, *targets[:-1]]])).logits[0, len(prompt) :]
        nll += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
        count += len(targets)
    return nll / count, count


@pytest.mark.parametrize("eos", [EOS, None])
def test_a_masked_token_is_an_input_and_no_target(project, tokenizer_folder, tokenizer, eos):
    project.data["sources"]["x"] = {"tokens": masked_folder("x", tokenizer_folder, eos)}
    end = tokenizer.eos_token_id
    documents = [([end, *prompt, *reply], [*[-100] * len(prompt), *reply, end]) for prompt, reply in pairs(tokenizer)]
    expected = sorted(pair for inputs, labels in documents for pair in zip(inputs, labels, strict=True))
    rows = project.preview(-(-len(expected) // 7), "data.seq_length=7", "data.global_batch_size=1")
    seen = [pair for row in rows for pair in zip(row["input_ids"], row["shift_labels"], strict=True)]
    assert sorted(seen[: len(expected)]) == expected


@pytest.mark.parametrize("family", mostly_slow(["lfm2", "mistral"]))
def test_the_loss_and_the_scores_are_the_mean_over_the_targets(project, tokenizer_folder, tokenizer, family):
    """LFM2 has convolutions, so its rows are unpacked."""
    folder = masked_folder("x", tokenizer_folder)
    length = sum(len(prompt) + len(reply) + 1 for prompt, reply in pairs(tokenizer))
    save_family(family, tokenizer=tokenizer, dtype=torch.float32, max_position_embeddings=1024)
    project.config["model"] = "base"
    project.data.update(seq_length=length, global_batch_size=1)
    project.data["sources"]["x"] = {"tokens": folder}
    scores = project.evaluate("model=base", f"data.validation.tokens={folder}")
    project.train("training.max_steps=1")
    model = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32).eval()
    assert project.metrics("loss")[0]["loss"] == pytest.approx(naive_loss(model, tokenizer, True)[0], abs=1e-4)
    assert (scores["eval_x_loss"], scores["eval_x_tokens"]) == pytest.approx(
        naive_loss(model, tokenizer, False), abs=1e-4
    )


@pytest.mark.parametrize("family", mostly_slow(["lfm2", "mistral", "mixtral"]))
def test_a_step_with_no_target_does_no_harm(project, tokenizer_folder, tokenizer, family):
    save_family(family, tokenizer=tokenizer, dtype=torch.float32, max_position_embeddings=1024)
    project.config["model"] = "base"
    project.data.update(
        sources={"x": {"tokens": masked_folder("x", tokenizer_folder)}}, seq_length=3, global_batch_size=1
    )
    empty = [row["shift_labels"] == [-100] * 3 for row in project.preview(8)]
    project.train("training.max_steps=8")
    assert any(empty) and [line["loss"] == 0 for line in project.metrics("loss")] == empty
    assert all(weight.isfinite().all() for weight in AutoModelForCausalLM.from_pretrained("out").parameters())


@pytest.mark.slow
def test_the_check_passes_on_masked_rows(project, tokenizer_folder):
    project.data["sources"]["x"] = {"tokens": masked_folder("x", tokenizer_folder)}
    assert project.check()["problems"] == []


def test_the_writer_keeps_a_mask_that_only_some_documents_have(tmp_path):
    masks = [None, [False, True, True], None, [True, False, False]]
    written = [Document(np.array([5, 6, 0], np.int32), mask and np.array(mask), 2) for mask in masks]
    write_documents(tmp_path / "0.ds", written, vocab_size=10)
    Path(tmp_path, "0.ds.bytes").unlink()
    store = Store(replace(open_token_folder(str(tmp_path)), vocab_size=10, eos=(0,)), end=0)
    labels = [document.labels.tolist() for document in store.documents(range(4))]
    assert labels == [[5, 6, 0], [-100, 6, 0], [5, 6, 0], [5, -100, -100]]
