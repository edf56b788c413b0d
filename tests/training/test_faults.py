"""Kills, signals, full disks and diverging losses, in real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.faults import kill_repeatedly, outcome
from tests.data.test_token_folders import datatrove
from tests.forks import wait_until
from tests.support import ROOT, documents, tool, weights


@pytest.fixture
def long(trilingual, tokenizer_folder):
    """With dropout, a token folder, a stage, and logs that fall between checkpoints."""
    trilingual.config["model"]["config"]["attention_dropout"] = 0.1
    trilingual.data["sources"]["es"] = {"tokens": datatrove("es", tokenizer_folder, documents("es", 30))}
    trilingual.data["stages"] = [{"start_step": 11, "weights": {"fr": 1, "es": 3}}]
    trilingual.training.update(max_steps=60, logging_steps=7, eval_steps=20, save_steps=1000)
    return trilingual


def steps_saved(folder="out"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def at_step(step, code, hook="on_step_begin"):
    """For `before`: runs `code` inside that step, counted from 1."""
    return (
        "import os, signal, time, torch\nfrom transformers import DefaultFlowCallback as Flow\n"
        f"def hook(self, args, state, control, model, **_):\n    if state.global_step == {step - 1}: {code}\n"
        f"Flow.{hook} = hook"
    )


def test_kills_at_random_moments_end_in_the_weights_and_metrics_of_an_unbroken_run(long, forks):
    long.training.update(max_steps=150, save_steps=2, save_total_limit=1)

    def start():
        slow = "import time, torch; save = torch.save; torch.save = lambda *a: (time.sleep(0.01), save(*a))"
        process = forks.start(long.path, before=slow)
        return lambda: process.status is None, lambda: (process.signal(signal.SIGKILL), process.wait(-9))

    assert kill_repeatedly(start, long.output, kills=5, seed=0) >= 1
    long.train("training.save_steps=1000")
    long.train("training.output_dir=unbroken", "training.save_steps=1000")
    assert outcome(long.output) == outcome(Path("unbroken"))
    assert steps_saved() == [150]
    assert not Path("out/.saving").exists()


def test_each_signal_and_a_signal_during_validation_save_and_lose_nothing(long, forks):
    long.training["dataloader_num_workers"] = 1
    stops = [("SIGTERM", 5, "on_step_begin"), ("SIGUSR1", 20, "on_step_begin"), ("SIGINT", 41, "on_prediction_step")]
    for name, step, hook in stops:
        done = forks.run(long.path, before=at_step(step, f"os.killpg(0, signal.{name})", hook))
        assert f"stopped by {name}" in done.stderr
        assert "Traceback" not in done.stderr
    assert steps_saved() == [5, 20, 40]
    assert [line["step"] for line in long.metrics("eval_loss")] == [0, 20]  # the next launch makes up for one
    assert not Path("out/model.safetensors").exists()
    long.train()
    long.train("training.output_dir=unbroken")
    assert outcome(long.output) == outcome(Path("unbroken"))


def test_a_signal_to_one_rank_makes_all_save_at_the_same_step(long, forks):
    long.training.update(max_steps=12, save_strategy="no")
    forks.run(long.path, ranks=2, before=at_step(4, "args.process_index and os.kill(os.getpid(), signal.SIGTERM)"))
    assert steps_saved() == [4]
    assert {path.name for path in Path("out/checkpoint-4").glob("rng*")} == {"rng_state_0.pth", "rng_state_1.pth"}
    forks.run(long.path, ranks=2)
    forks.run(long.path, "training.output_dir=unbroken", ranks=2)
    assert outcome(long.output) == outcome(Path("unbroken"))


def test_a_time_limit_ends_a_launch_and_can_change(long, capsys):
    long.training.update(max_steps=3, eval_on_start=False)
    for step in (1, 2):
        long.train(f"time_limit=0.00{step}")
        assert f"stopped by time_limit after step {step} of 3" in capsys.readouterr().err
    long.train("time_limit=1-00:00:00")
    assert steps_saved() == [1, 2, 3]


def test_under_a_launcher_a_second_launch_is_refused_and_sigterm_saves(long, refusal):
    config = ROOT / "accelerate_configs/single_device.yaml"
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        config,
        ROOT / "recipes/pretrain.py",
    ]
    with subprocess.Popen(
        [*command, long.path, "training.max_steps=100000"], stderr=subprocess.PIPE, text=True
    ) as launcher:
        try:
            wait_until(lambda: Path("out/metrics.jsonl").exists() and long.metrics("loss"))
            assert "out is in use by process" in refusal(long.train)
        finally:
            launcher.terminate()
        assert "stopped by SIGTERM" in launcher.communicate(timeout=60)[1]
    assert len(steps_saved()) == 1


@pytest.mark.parametrize(
    ("hook", "spoil", "message"),
    [
        (
            "on_step_begin",
            "model.lm_head.weight.data[0] = torch.nan",
            "the loss is nan at step 12, with rows of es, fr",
        ),
        ("on_pre_optimizer_step", "model.lm_head.weight.grad[0] = torch.nan", "no longer finite at step 12"),
    ],
    ids=["loss", "gradient"],
)
def test_a_diverged_step_is_named_and_replaces_no_checkpoint(long, forks, hook, spoil, message):
    long.training.update(save_steps=4, save_total_limit=1, logging_steps=1)
    assert message in forks.run(long.path, before=at_step(12, spoil, hook), status=2).stderr
    assert steps_saved() == [8]
    assert "NaN" not in json.dumps([weights("out/checkpoint-8"), long.metrics("step")])


def test_a_full_disk_during_a_save_loses_nothing_older(long, forks):
    long.training.update(max_steps=9, save_steps=3, save_total_limit=1)
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"  # the weights still fit
    done = forks.run(long.path, before=at_step(5, full), status=2)
    assert "cannot write checkpoint-6" in done.stderr
    assert "Traceback" not in done.stderr
    assert (steps_saved(), Path("out/.saving").exists()) == ([3], False)
    long.train()
    long.train("training.output_dir=unbroken")
    assert outcome(long.output) == outcome(Path("unbroken"))


def test_a_flipped_bit_is_found_and_rotation_keeps_a_good_checkpoint(long, capsys):
    long.training.update(max_steps=9, save_steps=3)
    long.train()
    shutil.copytree("out", "unbroken")
    os.remove("out/cursor.json")
    for path in (Path("out/checkpoint-9/optimizer.pt"), Path("out/checkpoint-6/model.safetensors")):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    long.train("training.save_total_limit=1", "time_limit=0.001")
    assert "checkpoint-6 is passed over: model.safetensors is missing or damaged" in capsys.readouterr().err
    assert steps_saved() == [4, 6, 9]
    long.train("training.save_total_limit=1")
    assert steps_saved() == [9]
    assert outcome(long.output) == outcome(Path("unbroken"))


def test_the_final_model_is_the_best_one_even_after_a_kill_and_a_move(long):
    long.training.update(max_steps=6, eval_steps=2, save_steps=2, save_total_limit=1, load_best_model_at_end=True)
    long.training.update(metric_for_best_model="loss", greater_is_better=True)  # so the first is the best
    for _ in range(3):
        long.train("time_limit=0.001")
    os.rename("out", "moved")
    long.train("training.output_dir=moved")
    assert steps_saved("moved") == [2, 6]
    for name in ("cursor.json", "model.safetensors"):
        os.remove(f"moved/{name}")
    long.train("training.output_dir=moved")
    assert weights("moved") == weights("moved/checkpoint-2")


def test_a_damaged_final_model_is_not_pushed_and_is_written_again(trilingual, refusal):
    trilingual.train()
    whole = weights("out")
    os.truncate("out/model.safetensors", 100)
    assert "model.safetensors is missing or damaged" in refusal(tool, "push", "out")
    trilingual.train()
    assert weights("out") == whole
    os.remove("out/config.json")
    shutil.rmtree("out/checkpoint-4")
    assert "is damaged, and has no checkpoint" in refusal(trilingual.train)
