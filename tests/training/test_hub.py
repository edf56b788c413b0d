"""Pushing, with the real Hub client."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hub_server import TOKEN, Hub
from tests.support import ids, launch, python, weights


@pytest.fixture
def hub(trilingual):
    trilingual.training.update(push_to_hub=True, hub_model_id="lab/tri", hub_token=TOKEN, save_steps=2)
    with Hub() as server:
        yield server


def train(project, hub, *overrides, **options):
    return python("-m", "open_llama.pretrain", project.path, *overrides, env=hub.env(project.folder / "hf"), **options)


def test_checkpoints_and_the_final_model_arrive_and_no_secret_does(trilingual, hub, tokenizer):
    for name in ("notes.txt", "wandb/debug.log", "models/other.safetensors"):
        trilingual.file(f"out/{name}", b"private")
    settings = ["training.hub_strategy=all_checkpoints", "training.save_total_limit=1"]
    done = launch(
        "-m", "open_llama.pretrain", trilingual.path, *settings, ranks=2, env=hub.env(trilingual.folder / "hf")
    )
    pushed = hub.models["lab/tri"]
    for name, content in pushed.items():
        trilingual.file(f"pushed/{name}", content)
    assert weights("pushed") == weights("out") != weights("pushed/checkpoint-2")
    for folder in ("pushed", "pushed/checkpoint-2"):
        assert AutoModelForCausalLM.from_pretrained(folder).config.open_llama_languages == ["en", "fr", "om"]
        assert ids(AutoTokenizer.from_pretrained(folder), "kalo mi") == ids(tokenizer, "kalo mi")
    assert b"private" not in pushed.values()
    written = [path.read_bytes() for path in trilingual.output.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in [*pushed.values(), *written, done.stderr.encode()])


def test_bad_credentials_fail_before_the_first_step(trilingual, hub):
    assert "training.push_to_hub" in train(trilingual, hub, "training.hub_token=hf_wrong", status=2).stderr
    assert not trilingual.output.exists()


def test_a_failed_push_is_reported_and_the_same_command_makes_up_for_it(trilingual, hub):
    hub.refused_commits = "."
    done = train(trilingual, hub, status=2)
    assert "checkpoint-2 did not reach the Hub" in done.stderr
    assert "the same command will upload it" in done.stderr
    hub.refused_commits = ""
    train(trilingual, hub)
    assert hub.models["lab/tri"]["model.safetensors"] == (trilingual.output / "model.safetensors").read_bytes()
