"""Pushing and resuming, with the real Hub client against a loopback server."""

import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.faults import outcome
from tests.support import documents, ids, weights
from tests.support.forks import wait_until
from tests.support.hub_server import TOKEN

QUICK = "from open_llama import errors; errors.PAUSES = (0.01,) * 5"
LOGGED_IN = {"HF_TOKEN": TOKEN}


@pytest.fixture
def hub(trilingual, forks, fork_server):
    trilingual.training.update(push_to_hub=True, hub_model_id="lab/tri", hub_token=TOKEN, save_steps=2)
    return fork_server[1]


def test_everything_arrives_from_two_ranks_through_a_failing_server_and_no_secret_does(
    trilingual, hub, forks, tokenizer
):
    for name in (
        "notes.txt",
        "README.md",
        "wandb/debug.log",
        "models/other.safetensors",
        "model_notes.safetensors.txt",
    ):
        trilingual.file(f"out/{name}", b"private")
    hub.failures = {
        "create": [503],
        "preupload": [429, 500],
        "PUT /storage": [503],
        "/commit/": [502, 429],
        "/tag/": [500],
    }
    settings = ["training.hub_strategy=all_checkpoints", "training.save_total_limit=1"]
    done = forks.run(trilingual.path, *settings, ranks=2, before=QUICK, whole_exit=True)
    assert not any(hub.failures.values())
    repo = hub.repos["lab/tri"]
    # The final model is that of the last checkpoint, and the client makes no empty commit.
    assert [each.title for each in repo.log("main")] == ["Add checkpoint-4", "Add checkpoint-2", "initial commit"]
    pushed = hub.models["lab/tri"]
    assert pushed["model.safetensors"] in repo.large_files.values()
    for name, content in pushed.items():
        trilingual.file(f"pushed/{name}", content)
    assert weights("pushed") == weights("out") != weights("pushed/checkpoint-2")
    for folder in ("pushed", "pushed/checkpoint-2"):
        assert AutoModelForCausalLM.from_pretrained(folder).config.open_llama_languages == ["en", "fr", "om"]
        assert ids(AutoTokenizer.from_pretrained(folder), "kalo mi") == ids(tokenizer, "kalo mi")
    assert b"private" not in pushed.values()
    assert Path("out/README.md").read_bytes() == b"private"
    written = [path.read_bytes() for path in trilingual.output.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in [*pushed.values(), *written, done.stderr.encode()])

    by_step = "import transformers as t, sys; t.AutoModelForCausalLM.from_pretrained('lab/tri', revision='step-2')"
    forks.run(before=f"{by_step}.save_pretrained('by_step'); sys.exit()", env=LOGGED_IN)
    assert weights("by_step") == weights("pushed/checkpoint-2")


def test_the_card_has_the_mixture_the_scores_and_code_that_loads_the_model(project, capsys):
    for name in ("no", "swh_Latn", "<b>|x"):
        project.source("x", documents("x", 20), validation=documents("valid", 2))
        project.data["sources"][name] = project.data["sources"].pop("x")
    project.data["language_tokens"] = True
    project.train()
    card, logged, scored = (
        ModelCard.load("out/README.md"),
        project.metrics("loss")[-1],
        project.metrics("eval_loss")[-1],
    )
    assert card.data.language == ["no", "swh"]
    figures = f"{logged['tokens_seen_no']} | {logged['share_no']:.2%}"
    figures += f" | {scored['eval_no_loss']:.4f} | {scored['eval_no_bpb']:.4f}"
    assert f"| no | {figures} |" in card.text
    assert "| swh_Latn |" in card.text
    assert "<b>" not in card.text
    capsys.readouterr()
    exec(card.text.split("```python")[1].split("```")[0].replace("PATH_OF_THIS_FOLDER", "out"))
    assert capsys.readouterr().out.startswith("<|lang:no|>Your text")


def test_a_run_resumes_from_the_hub_on_an_empty_machine(trilingual, hub, forks):
    trilingual.training.update(eval_on_start=False, logging_steps=3)
    trilingual.config["tokenizer"] = {"train": {"vocab_size": 300}}
    forks.run(trilingual.path, "time_limit=0.001")
    shutil.rmtree("out")
    assert (
        "data.seq_length: is 16, and was 32 (only a new branch can change that) in the run in lab/tri"
        in forks.run(trilingual.path, "data.seq_length=16", status=2).stderr
    )
    assert not trilingual.output.exists()
    assert "resuming from" in forks.run(trilingual.path).stderr
    forks.run(trilingual.path, "training.output_dir=unbroken", "training.resume_from_checkpoint=false")
    assert outcome(trilingual.output) == outcome(Path("unbroken"))
    assert (
        hub.repos["lab/tri"].files("step-4")["metrics.jsonl"] == hub.models["lab/tri"]["last-checkpoint/metrics.jsonl"]
    )  # the tag has moved


def test_bad_credentials_fail_before_the_first_step(trilingual, hub, forks):
    assert "training.push_to_hub" in forks.run(trilingual.path, "training.hub_token=hf_wrong", status=2).stderr
    assert not trilingual.output.exists()


def test_a_failed_push_is_reported_and_the_same_command_makes_up_for_it(trilingual, hub, forks):
    hub.refused_commits = "."
    done = forks.run(trilingual.path, status=2)
    assert "checkpoint-2 did not reach the Hub" in done.stderr
    assert "the same command tries again" in done.stderr
    hub.refused_commits = ""
    forks.run(trilingual.path)
    assert hub.models["lab/tri"]["model.safetensors"] == (trilingual.output / "model.safetensors").read_bytes()


def test_a_server_that_never_answers_holds_up_neither_training_nor_its_end(trilingual, hub, forks):
    hub.answering.clear()
    impatient = "import open_llama.checkpoints.hub.uploads as u; u._UPLOAD_SECONDS, u._SLOW_BYTES_PER_SECOND = 1, 1e12"
    process = forks.start(trilingual.path, "training.max_steps=8", before=impatient)
    assert "did not reach the Hub" in process.wait(status=2).stderr
    assert "checkpoint-4 gives way to checkpoint-6" in process.stderr
    assert Path("out/cursor.json").exists()
    hub.answering.set()
    wait_until(lambda: hub.models["lab/tri"])  # so that the held request ends within this test


def test_push_uploads_a_run_later(trilingual, hub, forks):
    trilingual.train("training.push_to_hub=false", "training.hub_token=null")
    os.rename("out", "moved")
    assert "cannot create lab/tri" in forks.run("push", "moved", module="data_tools", status=2).stderr
    done = forks.run("push", "moved", "--repo=lab/later", "--all-checkpoints", module="data_tools", env=LOGGED_IN)
    assert (done.stdout, hub.repos["lab/later"].tags) == ("lab/later\n", {"step-2", "step-4"})
    assert hub.models["lab/later"]["model.safetensors"] == Path("moved/model.safetensors").read_bytes()
    assert b"lab/later" in hub.models["lab/later"]["README.md"]
    assert "not the folder of a run" in forks.run("push", "en", module="data_tools", status=2).stderr


def test_an_older_folder_does_not_rewind_the_hub(trilingual, hub, forks):
    trilingual.train("training.push_to_hub=false", "training.hub_token=null")
    shutil.copytree("out", "newer")
    forks.run(trilingual.path, "training.output_dir=newer", "training.max_steps=6")
    newer = dict(hub.models["lab/tri"])
    assert "lab/tri holds step 6" in forks.run(trilingual.path, status=2).stderr
    assert "lab/tri holds step 6" in forks.run("push", "out", module="data_tools", env=LOGGED_IN, status=2).stderr
    assert hub.models["lab/tri"] == newer
    forks.run("push", "out", "--replace", module="data_tools", env=LOGGED_IN)
    assert hub.models["lab/tri"]["model.safetensors"] == Path("out/model.safetensors").read_bytes()
