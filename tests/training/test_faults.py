"""Kills, signals, full disks and diverging losses, in real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.faults import kill_repeatedly, outcome
from tests.support import ROOT, documents, mostly_slow, tool, weights
from tests.support.corpora import datatrove
from tests.support.forks import wait_until
from tests.support.runs import assert_same_run, at_step, steps_saved


@pytest.fixture
def long(trilingual, tokenizer_folder):
    """With dropout, a token folder, a stage, and logs that fall between checkpoints."""
    trilingual.config["model"]["config"]["attention_dropout"] = 0.1
    trilingual.data["sources"]["es"] = {"tokens": datatrove("es", tokenizer_folder, documents("es", 30))}
    trilingual.data["stages"] = [{"start_step": 11, "weights": {"fr": 1, "es": 3}}]
    trilingual.training.update(max_steps=60, logging_steps=7, eval_steps=20, save_steps=1000)
    return trilingual


def test_kills_at_random_moments_end_in_the_weights_and_metrics_of_an_unbroken_run(long, forks):
    long.training.update(max_steps=150, save_steps=2, save_total_limit=1)

    def start():
        slow = "import time, torch; save = torch.save; torch.save = lambda *a: (time.sleep(0.01), save(*a))"
        process = forks.start(long.path, before=slow)
        return process.pid, lambda: process.status is None, lambda: (process.signal(signal.SIGKILL), process.wait(-9))

    assert kill_repeatedly(start, long.output, kills=5, seed=0) >= 2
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


@pytest.mark.device
@pytest.mark.parametrize(
    "settings",
    mostly_slow(
        [
            {},
            {
                "metric_for_best_model": "loss",
                "greater_is_better": True,
                "load_best_model_at_end": True,
                "save_steps": 2,
            },
            {"metric_for_best_model": "loss", "load_best_model_at_end": True, "save_steps": 2, "save_total_limit": 1},
            {
                **{"metric_for_best_model": "loss", "lr_scheduler_type": "reduce_lr_on_plateau"},
                "lr_scheduler_kwargs": {"mode": "max", "patience": 0},
            },
        ],
        2,
    ),
    ids=["plain", "the first is best", "the last is best", "plateau"],
)
def test_sigterm_to_the_group_in_any_validation_saves_at_once_and_changes_nothing(trilingual, forks, device, settings):
    trilingual.training.update(settings, max_steps=6, eval_steps=2, dataloader_num_workers=1)
    trilingual.training.update(per_device_eval_batch_size=1, bf16=False)
    # The pause lets the signal take effect on any worker while the validation is under way.
    kill = "os.killpg(0, signal.SIGTERM); time.sleep(0.2)"
    for step in (2, 6):
        done = forks.run(trilingual.path, before=at_step(step + 1, kill, "on_prediction_step"))
        assert f"stopped by SIGTERM after step {step}" in done.stderr and "Traceback" not in done.stderr
        assert steps_saved()[-1] == step > trilingual.metrics("eval_loss")[-1]["step"]
    trilingual.train("training.dataloader_num_workers=0")
    trilingual.train("training.dataloader_num_workers=0", "training.output_dir=unbroken")
    assert_same_run(trilingual, "unbroken")
    assert device == "cuda" or outcome(trilingual.output) == outcome(Path("unbroken"))


def test_a_signal_while_the_loaders_worker_starts_saves(long, forks):
    early = "import os, signal; os.register_at_fork(after_in_child=lambda: os.killpg(0, signal.SIGTERM))"
    done = forks.run(long.path, "training.dataloader_num_workers=1", before=early)
    assert "stopped by SIGTERM after step 1" in done.stderr
    assert steps_saved() == [1]


def test_a_killed_loader_worker_is_named(long, forks):
    kill = "[child.kill() for child in __import__('multiprocessing').active_children()]"
    errors = forks.run(long.path, "training.dataloader_num_workers=1", before=at_step(3, kill), status=2).stderr
    assert "error: a worker of the data loader was killed" in errors


@pytest.mark.device
def test_a_run_resumes_in_another_precision_and_on_the_cpu(trilingual, forks, device):
    trilingual.training.update(max_steps=5, learning_rate=1e-3, eval_strategy="no")
    trilingual.train("training.output_dir=unbroken", "training.bf16=false")
    stop = [trilingual.path, "time_limit=0.001"]
    forks.run(*stop, "training.fp16=true")
    if device == "cpu":  # Accelerate makes a loss scale on a GPU only
        torch.save(torch.amp.GradScaler("cpu").state_dict(), "out/checkpoint-1/scaler.pt")
    assert Path("out/checkpoint-1/scaler.pt").exists()
    forks.run(*stop, env={"CUDA_VISIBLE_DEVICES": ""}, before="import torch; torch.cuda.device_count = lambda: 0")
    forks.run(*stop, "training.fp16=true")
    forks.run(trilingual.path, "training.bf16=true")
    losses, expected = ([line["loss"] for line in trilingual.metrics("loss", each)] for each in ("out", "unbroken"))
    assert losses == pytest.approx(expected, abs=5e-3)


def test_figures_that_are_not_finite_are_written_as_json(trilingual, monkeypatch):
    def strictly(text):
        return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    # As in fp16, where an overflow skips the step and the run goes on.
    monkeypatch.setattr("accelerate.Accelerator.clip_grad_norm_", lambda *_: torch.tensor(torch.inf))
    trilingual.train("time_limit=0.001", "training.eval_on_start=false")
    path = Path("out/metrics.jsonl")
    assert strictly(path.read_text())["grad_norm"] is None
    path.write_text(path.read_text().replace("null", "NaN"))  # as earlier releases wrote it
    monkeypatch.setattr("open_llama.model.loss.token_nll", lambda *given: given[3] * torch.nan)
    trilingual.train()
    lines = list(map(strictly, path.read_text().splitlines()))
    assert [line["grad_norm"] for line in lines if "loss" in line] == [None] * 4
    assert lines[-1]["eval_loss"] is trilingual.evaluate()["eval_loss"] is None
    for each in Path("out").rglob("*.json"):
        strictly(each.read_text())
    tool("report", "out")
    assert Path("out/report.html").exists()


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


@pytest.mark.slow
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
