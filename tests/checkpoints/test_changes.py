"""What may and may not differ when a run goes on."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.faults import outcome
from tests.support import documents, jsonl, save_tokenizer, texts_in, tool
from tests.support.corpora import datatrove


@pytest.fixture
def begun(trilingual, tokenizer_folder):
    """Stopped at step 4 of 8. `unbroken` is the whole run."""
    trilingual.config["tokenizer"] = str(shutil.copytree(tokenizer_folder, trilingual.folder / "words"))
    trilingual.data["sources"]["es"] = {"tokens": datatrove("es", "words", documents("es", 30), documents("x", 9))}
    trilingual.data["sources"]["es"]["validation"] = {"holdout": 0.1}
    trilingual.data["stages"] = [{"start_step": 2, "mixture": {"alpha": 0.5}}]
    trilingual.training.update(max_steps=8, save_steps=4, eval_steps=8)
    trilingual.train()
    shutil.copytree("out", "unbroken")
    shutil.rmtree("out/checkpoint-8")
    for name in ("cursor.json", "model.safetensors"):
        os.remove(f"out/{name}")
    return trilingual


def test_moving_the_data_the_tokenizer_and_the_run_is_no_difference(begun):
    Path("elsewhere").mkdir()
    for name in ("en", "fr", "om", "es", "words", "out"):
        os.rename(name, f"elsewhere/{name}")
    os.rename("elsewhere/en/train-0000.jsonl", "elsewhere/en/train-renamed.jsonl")
    moved = (
        json.dumps(begun.config)
        .replace(f"{begun.folder}/", "elsewhere/")
        .replace('"tokens": "es', '"tokens": "elsewhere/es')
    )
    begun.config = json.loads(moved)
    begun.train()
    assert outcome(Path("elsewhere/out")) == outcome(Path("unbroken"))


def edit(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:100] + content[102:104] + content[100:102] + content[104:])


CHANGES = {
    "a file of the same size": (lambda: edit("fr/train-0000.jsonl"), [], "fr/train-0000.jsonl has changed"),
    "validation": (lambda: edit("en/validation.jsonl"), [], "en/validation.jsonl has changed"),
    "tokens": (lambda: edit("es/00001_unshuffled.ds"), [], "00001_unshuffled.ds has changed"),
    "another source's files": (None, ["data.sources.fr.files=en/train*"], "fr/train-0000.jsonl has changed or gone"),
    "more files": (
        None,
        ["data.sources.fr.files=[fr/train*, om/train*]"],
        "om/train-0000.jsonl was not among its files",
    ),
    "the tokenizer in place": (lambda: save_tokenizer("words", documents("a", 9)), [], "words has changed"),
    "another tokenizer": (
        lambda: save_tokenizer("other", documents("a", 9)),
        ["tokenizer=other"],
        "tokenizer: is other",
    ),
    "lanes": (None, ["data.lanes=2"], "data.lanes: is 2, and was 8"),
    "packing": (None, ["data.packing=window"], "data.packing: is window, and was concat"),
    "language tokens": (None, ["data.language_tokens=true"], "data.language_tokens: is True, and was False"),
    "language codes": (None, ["data.languages=[fr, en, om, es]"], "data.languages: is"),
    "a past stage": (None, ["data.stages.0.start_step=3"], "data.stages.0.start_step: is 3 (only steps from 4 on"),
    "a source less": (None, ["data.sources={en: {files: en/train*}}"], "data.sources.fr: is not set"),
}


def test_a_change_to_the_past_is_refused_with_the_difference(begun, refusal):
    for name, (change, overrides, message) in CHANGES.items():
        before = {path: path.read_bytes() for path in Path().glob("[efw]*/*") if path.is_file()}
        if change:
            change()
        assert message in refusal(begun.train, *overrides), name
        for path, content in before.items():
            path.write_bytes(content)
    begun.train()
    assert outcome(begun.output) == outcome(Path("unbroken"))


def test_a_file_that_appears_under_the_same_pattern_is_named_and_not_read(begun, capsys):
    begun.file("fr/train-0001.jsonl", jsonl(documents("new", 9)))
    begun.train()
    assert "train-0001.jsonl was not among its files" in capsys.readouterr().err
    assert outcome(begun.output) == outcome(Path("unbroken"))


def test_a_stage_and_a_source_can_be_added_for_the_steps_to_come(begun):
    past, old_future = begun.preview(4), begun.preview(20, "--start-step=4")
    begun.source("sw", documents("sw", 200), validation=documents("sw validation", 2))
    begun.data["sources"] = {"sw": begun.data["sources"].pop("sw"), **begun.data["sources"]}
    begun.data["stages"].append({"start_step": 6, "weights": {"sw": 1, "om": 1}})
    planned = json.loads(tool("plan", begun.path, "--json"))["stages"]
    assert [(stage["start_step"], stage["shares"]["sw"] > 0) for stage in planned] == [(0, 0), (2, 0), (4, 1), (6, 1)]
    rows = begun.preview(8)
    assert rows[:32] == past
    assert Counter(row["source"] for row in rows[48:]) == {"sw": 8, "om": 8}
    oromo = [[row["shift_labels"] for row in each if row["source"] == "om"] for each in (rows[32:], old_future)]
    assert oromo[0] == oromo[1][: len(oromo[0])]  # it carries on where it was

    begun.train("time_limit=0.001")
    begun.train()
    assert begun.preview(8) == rows
    assert begun.metrics("loss")[:4] == begun.metrics("loss", "unbroken")[:4]
    assert begun.metrics("loss")[-1]["tokens_seen_sw"] == 32 * sum(row["source"] == "sw" for row in rows)
    assert "eval_sw_bpb" in begun.metrics("eval_loss")[-1]
    assert json.loads(Path("out/config.json").read_text())["open_llama_languages"] == ["en", "fr", "om", "es", "sw"]


def test_a_new_source_brings_no_held_out_document_into_training(project, tokenizer, refusal):
    texts = documents("en", 40)
    project.source("en", texts, validation=None)
    project.data["sources"]["en"]["validation"] = {"holdout": 0.3}
    project.data.update(language_tokens=True, packing="pad", seq_length=256)
    project.train()
    trained = set(texts_in(project.preview(40), tokenizer))
    project.source("copy", texts, lang="en")
    project.data["sources"]["copy"]["files"] = "copy/*"
    copied = set(texts_in([row for row in project.preview(90) if row["source"] == "copy"], tokenizer))
    assert copied == trained < set(texts)
    assert "cannot gain one" in refusal(project.train, "training.max_steps=9", "data.sources.copy.lang=sw")


def test_a_run_from_before_checksums_and_digests_goes_on(begun):
    """Format 1 had no `checkpoint.json` and no card, and knew a file by its size."""
    for name in ("checkpoint-4/checkpoint.json", "checkpoint-4/README.md", "README.md", ".lock"):
        os.remove(f"out/{name}")
    plan = json.loads(Path("out/data_plan.json").read_text())
    for source in plan["sources"]:
        for split in (source["training"], source["validation"]):
            for shard in split.get("folder", split)["shards"]:
                del shard["checksum"]
    Path("out/data_plan.json").write_text(json.dumps(plan))
    os.rename("fr", "french")
    begun.train("data.sources.fr={files: french/train*, validation: {files: french/validation.jsonl}}")
    assert outcome(begun.output) == outcome(Path("unbroken"))
