"""The check: it passes on sound setups, its figures are right, and it fails on planted faults."""

import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from open_llama.data.cursor import Cursor
from open_llama.model import attention
from open_llama.training import check_comparison, fast_path
from open_llama.training.trainer import MixtureTrainer
from tests.support import FSDP2, ROOT, TINY_LLAMA, launch

FEW_STEPS = "from open_llama.training import preflight; preflight._TIMED_SECONDS = 0"
GROUPED = {**TINY_LLAMA, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture
def run(trilingual, monkeypatch):
    """With grouped heads, accumulation and several documents in a row."""
    monkeypatch.setattr("open_llama.training.preflight._TIMED_SECONDS", 0)
    trilingual.config["model"]["config"] = dict(GROUPED)
    trilingual.data["seq_length"] = 128
    trilingual.training.update(max_steps=100, per_device_train_batch_size=2, learning_rate=1e-3)
    return trilingual


def assert_holds(found, exact=False):
    assert found["ok"] and found["resumes"] and not found["problems"]
    assert 0 < found["gradient_error"] < (1e-4 if exact else 0.05)
    assert found["loss_error"] < (1e-5 if exact else 1e-3)


def test_the_figures_are_those_of_the_real_run_and_nothing_is_left_behind(run, monkeypatch):
    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", "scratch")
    run.training.update(max_steps=30_000, save_steps=10_000, eval_strategy="no")
    run.file("out/notes.txt", b"mine")
    found = run.check("training.push_to_hub=true", "training.report_to=wandb")  # the Hub is out of reach here
    assert_holds(found, exact=True)
    assert os.listdir("out") == ["notes.txt"] and not list(Path("scratch").glob("open_llama*"))
    assert found["hours"] == pytest.approx(30_000 * 8 * 128 / found["tokens_per_second"] / 3600, rel=0.05)
    assert 2e8 < found["peak_memory_bytes"] < 2e10
    run.train("training.max_steps=3", "training.save_steps=1")
    sizes = [sum(path.stat().st_size for path in folder.iterdir()) for folder in Path("out").glob("checkpoint-*")]
    assert found["checkpoint_bytes"] == pytest.approx(sizes[0], rel=0.02)
    assert found["disk_bytes"] == pytest.approx(sum(sizes) + os.path.getsize("out/model.safetensors"), rel=0.02)


@pytest.mark.slow
def test_the_recipe_under_a_launcher_prints_its_findings_in_words(run):
    lines = launch(ROOT / "recipes/check.py", run.path, "training.max_steps=2").stdout.splitlines()
    headings = ["devices", "path", "speed", "time", "memory", "disk", "resume", "loss", "gradient", "documents", "All"]
    assert [line.split()[0] for line in lines] == headings and "2 steps in" in lines[3] and "1 save in" in lines[3]


def test_an_interrupted_check_still_prints_its_object_and_no_score_of_its_sample(run, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("open_llama.training.preflight.compare", interrupt)
    found = run.check(status=130)
    assert found["resumes"] and not found["ok"] and found["problems"] == ["the check was interrupted"]
    assert "bpb" not in capsys.readouterr().err


CUDA = pytest.mark.cuda


@pytest.mark.device
@pytest.mark.parametrize(
    "overrides",
    [
        "data.packing=pad training.bf16=true",
        "model.config.attention_dropout=0.2 data.language_tokens=true training.neftune_noise_alpha=5",
        "model.config.model_type=mixtral model.config.output_router_logits=true",
        "attn_implementation=eager",
        pytest.param("training.bf16=false", marks=CUDA),
        pytest.param("training.fp16=true model.config.tie_word_embeddings=true", marks=CUDA),
        pytest.param("training.max_steps=500", marks=CUDA),
        pytest.param("training.max_steps=500 training.activation_checkpointing=true", marks=CUDA),
        pytest.param("model.config.model_type=gemma3_text model.config.sliding_window=16", marks=CUDA),
        pytest.param("model.config.model_type=qwen3 data.packing=window", marks=CUDA),
        pytest.param("attn_implementation=sdpa", marks=CUDA),
        pytest.param("attn_implementation=flex_attention", marks=CUDA),
    ],
)
def test_a_sound_setup_holds(run, overrides):
    assert_holds(run.check(*overrides.split()))


@pytest.mark.cuda
@pytest.mark.parametrize("overrides", ["training.max_steps=500", "data.packing=pad"])
def test_a_gpu_without_flash_attention_has_the_masked_kernel(run, overrides, monkeypatch, capsys):
    def too_old(*_, **__):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")

    monkeypatch.setattr(attention.varlen, "varlen_attn", too_old)
    assert_holds(run.check("training.fp16=true", overrides))
    errors = capsys.readouterr().err
    assert "(masked kernel)" in errors and ("2 layers compiled" in errors) == ("500" in overrides)


@pytest.mark.device
def test_lora_holds(run):
    run.train("training.max_steps=2", "training.output_dir=base")
    assert_holds(run.check("model=base", "lora={r: 4, lora_dropout: 0.1}"))


@pytest.mark.device
@pytest.mark.parametrize("env", [{}, FSDP2], ids=["ddp", "fsdp2"])
@pytest.mark.slow
def test_two_ranks_hold_and_print_one_object(run, forks, two_ranks, env, device):
    overrides = [*two_ranks, "model.config.tie_word_embeddings=true", "training.activation_checkpointing=true"]
    overrides += ["training.torch_compile=true"] * (device == "cuda")
    done = forks.run(run.path, "--json", *overrides, ranks=2, module="open_llama.check", env=env, before=FEW_STEPS)
    assert_holds(json.loads(done.stdout), exact=device == "cpu")
    assert forks.started[1].stdout == ""


def test_the_log_names_the_slurm_deadline_once_and_shows_no_step_of_sgd(run, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    assert_holds(run.check(), exact=True)
    trial, comparison = capsys.readouterr().err.split("checking, 2 of 2")
    assert (trial + comparison).count("the Slurm job has") == 1
    assert "tokens/s" in trial and "tokens/s" not in comparison


@pytest.mark.slow
def test_where_the_stock_model_does_not_fit_both_have_fewer_layers(run, monkeypatch, capsys):
    real, depths = check_comparison._stock_step, []

    def cramped(model, *arguments):
        depths.append(len(model.model.layers))
        if depths[-1] > 2:
            raise torch.OutOfMemoryError
        return real(model, *arguments)

    monkeypatch.setattr(check_comparison, "_stock_step", cramped)
    assert_holds(run.check("model.config.num_hidden_layers=5", "model.config.model_type=qwen3"), exact=True)
    free = check_comparison.psutil.virtual_memory()._replace(
        available=2 * 12 * 80_000
    )  # embeddings and one layer: 73,000
    monkeypatch.setattr(check_comparison.psutil, "virtual_memory", lambda: free)
    assert_holds(run.check("model.config.num_hidden_layers=5"), exact=True)
    assert depths == [5, 2, 1]


@pytest.mark.device
def test_a_wrong_loss_fails(run, monkeypatch):
    real = MixtureTrainer.compute_loss
    monkeypatch.setattr(MixtureTrainer, "compute_loss", lambda *args, **kwargs: 1.1 * real(*args, **kwargs))
    found = run.check(status=1)
    assert not found["ok"] and found["resumes"]
    assert (found["loss_error"], found["gradient_error"]) == pytest.approx((0.1, 0.1), abs=0.005)


@pytest.mark.device
@pytest.mark.parametrize("long_documents", [False, True])
def test_a_leak_between_documents_fails(run, monkeypatch, long_documents):
    def rows_only(positions):
        return torch.arange(0, positions.numel() + 1, positions.shape[-1], dtype=torch.int32)

    if long_documents:  # no row of the comparison then has two
        run.data["sources"].clear()
        run.source("en", ["kalo mine " * 5000])
    monkeypatch.setattr(fast_path, "document_bounds", rows_only)
    found = run.check(status=1)
    assert "in a packed row, a document attends to the one before it" in found["problems"]
    assert (found["gradient_error"] > 0.05) != long_documents


def test_positions_that_do_not_restart_fail(run, monkeypatch):
    from open_llama.data.packing import Packer

    def unbroken(self, *arguments):
        return [row._replace(position_ids=np.arange(len(row.position_ids))) for row in real(self, *arguments)]

    real = Packer._rows
    monkeypatch.setattr(Packer, "_rows", unbroken)
    assert run.check(status=1)["gradient_error"] > 0.05


@pytest.mark.device
def test_a_wrong_cursor_fails(run, monkeypatch):
    def some_rows_back(cursor):
        moved = {lane: at._replace(taken=()) for lane, at in cursor.positions.items()}
        return replace(cursor, positions=moved)

    real = Cursor.load
    monkeypatch.setattr(Cursor, "load", lambda folder: some_rows_back(real(folder)))
    found = run.check(status=1)
    assert not found["resumes"] and "rows" in found["problems"][0]


def test_a_lost_optimizer_state_fails_even_in_a_long_warm_up(run, monkeypatch):
    real = torch.optim.AdamW.load_state_dict
    monkeypatch.setattr(torch.optim.AdamW, "load_state_dict", lambda self, saved: real(self, saved | {"state": {}}))
    assert run.check("training.max_steps=1000000", status=1)["problems"][0].endswith("differ: optimizer states")


@pytest.mark.device
@pytest.mark.parametrize(
    ("hook", "setting"),
    [("compute_loss", "per_device_train_batch_size from 2"), ("prediction_step", "per_device_eval_batch_size from 8")],
)
def test_out_of_memory_names_the_setting_to_lower(run, refusal, monkeypatch, device, hook, setting):
    monkeypatch.setattr(MixtureTrainer, hook, lambda *_, **__: torch.empty(1 << 46, device=device))
    found = run.check(status=2)
    assert not found["ok"] and found["tokens_per_second"] is None
    assert f"lower training.{setting}" in found["problems"][0]
    assert f"lower training.{setting}" in refusal(run.train)
