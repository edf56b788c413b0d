"""Checkpoints that are written while training goes on."""

import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, PreTrainedModel, TrainerCallback

from benchmarks.faults import outcome
from open_llama import load_config, train
from tests.support import FSDP2, mostly_slow, weights
from tests.support.forks import wait_until
from tests.support.runs import assert_same_run, at_step, go_back, steps_saved


@pytest.fixture
def run(trilingual):
    del trilingual.training["learning_rate"]
    trilingual.config["model"]["config"].update(intermediate_size=47, tie_word_embeddings=True)
    trilingual.training.update(max_steps=9, save_steps=3, eval_strategy="no", lr_scheduler_type="constant")
    return trilingual


@pytest.mark.device
@pytest.mark.parametrize("room", [True, False])
def test_a_checkpoint_has_the_state_of_its_step_however_late_it_is_written(run, monkeypatch, room):
    moved_on, seen, save = threading.Event(), {}, PreTrainedModel.save_pretrained

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 3:
                seen["weights"] = {name: each.tolist() for name, each in model.named_parameters()}
                seen["momentum"] = optimizer.state_dict()["state"][0]["momentum"].tolist()
            if state.global_step == 5:
                seen["saved"] = steps_saved()
                moved_on.set()

    def late(self, *arguments, **options):
        assert not room or moved_on.wait(60)
        return save(self, *arguments, **options)

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", late)
    if not room:
        monkeypatch.setattr("open_llama.training.saving._free_host_memory", lambda _: 1000)
    train(load_config(run.path), [Watch()])
    assert seen["saved"] == ([] if room else [3])
    assert weights("out/checkpoint-3") == seen["weights"]
    assert torch.load("out/checkpoint-3/optimizer.pt")["state"][0]["momentum"].tolist() == seen["momentum"]


def test_a_users_callback_finds_the_checkpoint_when_it_is_told_of_it(run):
    found = []

    class Copy(TrainerCallback):
        def on_save(self, *_, **__):
            found.append(steps_saved())

    train(load_config(run.path), [Copy()])
    assert found == [[3], [3, 6], [3, 6, 9]]


def test_saves_by_the_clock_replace_only_each_other_and_change_nothing(run, forks):
    run.training.update(save_steps=4, save_total_limit=1, save_minutes=1e-9)
    forks.run(run.path, before=at_step(range(9), "state.global_step == 7 and os._exit(9)"), status=9)
    assert steps_saved() == [4, 7]
    run.train()
    assert steps_saved() == [9]
    run.train("training.output_dir=unbroken", "training.save_minutes=0")
    assert outcome(run.output) == outcome(Path("unbroken"))


@pytest.mark.parametrize("model_type", mostly_slow(["llama", "mixtral"]))
def test_each_rank_writes_its_shard_and_any_world_size_goes_on_from_them(run, forks, model_type):
    run.config["model"]["config"].update(model_type=model_type, intermediate_size=40, num_key_value_heads=2)
    run.data["global_batch_size"] = 6
    run.train()
    forks.run(run.path, "training.output_dir=three", ranks=3, env=FSDP2)
    files = sorted(Path("three/checkpoint-3/optimizer_shards").iterdir())
    assert [each.name for each in files] == [f"rank-0000{rank}.safetensors" for rank in range(3)]
    assert max(each.stat().st_size for each in files) < 0.45 * Path("out/checkpoint-3/optimizer.pt").stat().st_size
    stored, plain = (safe_open(f"{each}/checkpoint-3/model.safetensors", "pt") for each in ("three", "out"))
    assert stored.keys() == plain.keys()
    loaded = (AutoModelForCausalLM.from_pretrained(f"{each}/checkpoint-3").state_dict() for each in ("three", "out"))
    torch.testing.assert_close(*loaded, atol=1e-3, rtol=0)
    for folder, ranks in {"one": 1, "two": 2, "again": 3}.items():
        shutil.copytree("three", folder)
        go_back(folder, 3)
        forks.run(run.path, f"training.output_dir={folder}", ranks=ranks, env=FSDP2 if ranks > 1 else {})
        assert_same_run(run, folder)
    assert outcome(Path("again")) == outcome(Path("three"))


@pytest.mark.parametrize("env", mostly_slow([FSDP2, {}]), ids=["fsdp2", "ddp"])
def test_a_write_that_fails_on_one_rank_stops_all_and_loses_nothing_older(run, forks, env):
    run.training.update(max_steps=10_000, warmup_steps=0, learning_rate=0.01, optim="muon", save_total_limit=1)
    before = (
        "import os, torch, torch.distributed.checkpoint as dcp\n"
        "def full(save):\n"
        "    def write(state, path='', **keys):\n"
        "        if 'checkpoint-6/optimizer' in str(path or keys['storage_writer'].path):\n"
        "            open('/dev/full', 'wb', 0).write(b'x')\n"
        "        save(state, *[path] * bool(path), **keys)\n"
        "    return write\n"
        f"if os.environ['RANK'] == '{int(bool(env))}': torch.save, dcp.save = full(torch.save), full(dcp.save)"
    )
    for rank in forks.start_ranks(2, run.path, env=env, before=before):
        assert "Traceback" not in rank.wait(2).stderr
    assert "cannot write checkpoint-6" in forks.started[0].stderr
    assert (steps_saved(), Path("out/.saving").exists()) == ([3], False)


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_a_kill_inside_a_write_loses_nothing_older_and_a_stop_waits_for_it(run, forks, stop):
    run.training.update(max_steps=12, save_total_limit=1)
    before = (
        "import os, time, torch\nsave = torch.save\n"
        "def slow(state, path):\n"
        "    if 'checkpoint-6/optimizer' in str(path):\n"
        "        open('writing', 'w')\n"
        "        time.sleep(1)\n"
        "    save(state, path)\n"
        "torch.save = slow"
    )
    process = forks.start(run.path, before=before)
    wait_until(Path("writing").exists)
    process.signal(getattr(signal, stop))
    process.wait(-9 if stop == "SIGKILL" else 0)
    assert steps_saved() == [3] if stop == "SIGKILL" else steps_saved()[0] >= 6
    run.train()
    run.train("training.output_dir=unbroken")
    assert outcome(run.output) == outcome(Path("unbroken"))


@pytest.mark.device
def test_only_the_first_rank_loads_the_weights_into_host_memory(run, forks, two_ranks):
    run.train()
    before = (
        "import os, transformers\nif os.environ['RANK'] == '1': transformers.PreTrainedModel.from_pretrained = None"
    )
    for folder, ranks in {"one": 1, "two": 2}.items():
        overrides = "model=out", f"training.output_dir={folder}", "training.bf16=false", *(two_ranks * (ranks > 1))
        forks.run(run.path, *overrides, ranks=ranks, before=before * (ranks > 1))
    one, two = ([line["loss"] for line in run.metrics("loss", folder)] for folder in ("one", "two"))
    assert two == pytest.approx(one, abs=1e-4)
