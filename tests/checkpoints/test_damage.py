"""Weights that are damaged on the disk, or spoilt by a divergence, are never used in silence."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from open_llama import UserError, load_config, train
from tests.support import FSDP2, documents, mostly_slow, tool, weights
from tests.support.runs import at_step, go_back, steps_saved


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[-100] ^= 1
    Path(path).write_bytes(content)


@pytest.fixture
def finished(trilingual):
    trilingual.training.update(save_steps=2, eval_steps=4, eval_on_start=False)
    trilingual.train()
    return trilingual


@pytest.mark.parametrize("model", ["out", "released", "out/checkpoint-2", "exported", "adapter"])
def test_a_damaged_model_is_not_shipped_scored_or_trained_further(finished, refusal, model):
    if model == "released":  # whose checksums only its checkpoint has
        Path(shutil.copytree("out", "released"), "checksums.json").unlink(missing_ok=True)
    elif model == "exported":
        tool("export", "out", "--output", "exported")
    elif model == "adapter":
        finished.train("model=out", "lora.r=2", "training.output_dir=adapter", "training.max_steps=1")
    flip_a_bit(path := next(Path(model).glob("*model.safetensors")))
    elsewhere = f"model={model}", "training.output_dir=new"
    for command in [
        (tool, "export", model, "--output", "new"),
        (tool, "merge", "out/checkpoint-4", model, "--output", "new"),
        (finished.evaluate, *elsewhere),
        (finished.train, *elsewhere),
    ]:
        said = refusal(*command)
        assert f"{path} is damaged" in said and "written as it is" not in said
    assert not list(Path().glob("new/*.safetensors"))


def test_nor_is_it_pushed_or_branched_from(finished, refusal):
    flip_a_bit("out/checkpoint-2/model.safetensors")
    assert "checkpoint-2 cannot be pushed" in refusal(tool, "push", "out", "--all-checkpoints")
    assert "cannot be resumed" in refusal(finished.train, "branch_from=out/checkpoint-2", "training.output_dir=new")
    flip_a_bit("out/model.safetensors")
    assert "model.safetensors is missing or damaged" in refusal(tool, "push", "out")
    flip_a_bit("out/checkpoint-4/optimizer.pt")
    assert "an earlier one as branch_from" in refusal(finished.train, "training.max_steps=6")


@pytest.mark.parametrize("released", [False, True])
def test_a_rerun_mends_the_final_model_and_keeps_the_file_that_it_replaces(finished, refusal, released):
    whole = Path("out/model.safetensors").read_bytes()
    if released:
        Path("out/checksums.json").unlink(missing_ok=True)
    flip_a_bit("out/model.safetensors")
    damaged = Path("out/model.safetensors").read_bytes()
    finished.train()
    assert Path("out/model.safetensors").read_bytes() == whole
    assert Path("out/model.safetensors.damaged").read_bytes() == damaged
    flip_a_bit("out/model.safetensors")
    shutil.rmtree("out/checkpoint-4")
    assert "is damaged, and has no checkpoint" in refusal(finished.train)


def test_its_owner_may_convert_the_final_model_and_edit_its_config(finished):
    AutoModelForCausalLM.from_pretrained("out", dtype=torch.bfloat16).save_pretrained("converted")
    for name in ("model.safetensors", "config.json"):
        os.replace(f"converted/{name}", f"out/{name}")
    converted = Path("out/model.safetensors").read_bytes()
    finished.train()
    tool("export", "out", "--output", "exported")
    assert Path("out/model.safetensors").read_bytes() == converted


def test_a_damaged_best_checkpoint_does_not_become_the_final_model(trilingual, refusal):
    trilingual.training.update(eval_steps=2, load_best_model_at_end=True, metric_for_best_model="loss")
    trilingual.train("training.greater_is_better=true")
    os.remove("out/cursor.json")
    flip_a_bit("out/checkpoint-2/model.safetensors")
    for overrides in ([], ["branch_from=out/checkpoint-4", "training.output_dir=branch"]):
        assert "checkpoint-2/model.safetensors is damaged" in refusal(trilingual.train, *overrides)


def test_a_damaged_record_is_a_damaged_checkpoint(finished, refusal, capsys):
    record, expected = json.loads(Path("out/checkpoint-4/checkpoint.json").read_text()), weights("out")
    for damaged in ({}, [], record | {"files": {}}, record | {"files": None}, record | {"unreported": {"steps": "x"}}):
        go_back("out", 4)
        Path("out/checkpoint-4/checkpoint.json").write_text(json.dumps(damaged))
        assert "checkpoint.json is damaged" in refusal(tool, "export", "out/checkpoint-4", "--output", "new")
        finished.train()
        assert "checkpoint-4 is passed over: checkpoint.json is missing or damaged" in capsys.readouterr().err
        assert weights("out") == expected


class Diverge(TrainerCallback):
    """From the update of step `first` on the loss is huge, and in step 9 it is not finite."""

    def __init__(self, first):
        self.first = first

    def on_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.weight.data *= {self.first: 100, 8: torch.inf}.get(state.global_step + 1, 1)
        model.lm_head.weight.data.nan_to_num_(posinf=1e38, neginf=-1e38)


@pytest.mark.parametrize(("first", "good"), mostly_slow([(4, 2), (1, 0), (3, 2), (5, 4)], 2, several=True))
def test_a_spoilt_checkpoint_is_not_resumed_from_and_displaces_no_good_one(trilingual, refusal, first, good):
    trilingual.training.update(max_steps=10, save_steps=2, save_total_limit=1, eval_strategy="no", eval_on_start=False)
    with pytest.raises(UserError, match=f"at step 9.*goes on from (.*checkpoint-|step ){good},"):
        train(load_config(trilingual.path), [Diverge(first)])
    assert steps_saved() == [good, 8][not good :]
    assert "had diverged" in refusal(trilingual.train, "branch_from=out/checkpoint-8", "training.output_dir=branch")
    assert "is spoilt" in refusal(tool, "export", "out/checkpoint-8", "--output", "exported")
    trilingual.train()
    trilingual.train("training.output_dir=unbroken")
    assert weights("out") == weights("unbroken") and steps_saved() == [10]


def test_a_run_that_ends_diverged_has_no_final_model_and_goes_on_at_a_lower_rate(trilingual, refusal):
    trilingual.training.update(save_steps=1, save_total_limit=1, lr_scheduler_type="constant", eval_strategy="no")
    trilingual.train("time_limit=0.001")
    message = refusal(trilingual.train, "training.learning_rate=10")
    assert "has no final model" in message and "checkpoint-1, so lower" in message
    assert not Path("out/model.safetensors").exists()
    trilingual.train()
    trilingual.train("training.output_dir=unbroken")
    assert weights("out") == weights("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, FSDP2], ids=["ddp", "fsdp2"])
def test_two_ranks_agree_that_a_checkpoint_is_spoilt(trilingual, forks, env):
    trilingual.training.update(max_steps=6, save_steps=2, save_total_limit=1, lr_scheduler_type="constant")
    too_fast = at_step(4, "_['optimizer'].param_groups[0]['lr'] = 10", "on_pre_optimizer_step")
    assert "has diverged by step 4" in forks.run(trilingual.path, ranks=2, env=env, before=too_fast, status=2).stderr
    assert steps_saved() == [2, 6]


def test_a_stage_of_much_harder_text_is_no_divergence(project):
    project.source("easy", ["a " * 500] * 3)
    project.source("hard", documents("hard", 50))
    project.data.update(mixture={"weights": {"easy": 1}}, stages=[{"start_step": 19, "weights": {"hard": 1}}])
    project.train("training.max_steps=21", "training.save_steps=10", "training.save_total_limit=1")
    losses = [line["loss"] for line in project.metrics("loss")]
    assert losses[18] < 1 and min(losses[19:]) > 6 and steps_saved() == [21]
