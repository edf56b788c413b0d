"""FSDP2, several nodes and the Slurm script, as far as a CPU allows."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.forks import wait_until
from tests.support import ROOT, free_port, weights
from tests.training.test_faults import steps_saved
from tests.training.test_ranks import assert_same_run

FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": 2, "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
FSDP2 |= {"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT", "FSDP_RESHARD_AFTER_FORWARD": "true"}


def assert_same_weights(folder, tolerance=1e-4):
    expected = AutoModelForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected, atol=tolerance, rtol=0
    )


def go_back(folder, step):
    os.remove(f"{folder}/cursor.json")
    for later in (each for each in steps_saved(folder) if each > step):
        shutil.rmtree(f"{folder}/checkpoint-{later}")


@pytest.fixture
def plain(trilingual):
    trilingual.training.update(
        max_steps=6, save_steps=2, eval_steps=3, learning_rate=1e-3, per_device_train_batch_size=2
    )
    return trilingual


@pytest.mark.parametrize("tied", [False, True])
def test_fsdp2_matches_one_rank_and_a_run_moves_between_them(plain, forks, tied):
    plain.config["model"]["config"]["tie_word_embeddings"] = tied
    plain.train()
    sharded = [plain.path, "training.output_dir=sharded", f"training.activation_checkpointing={tied}"]
    assert "sharded by FSDP" in forks.run(*sharded, ranks=2, env=FSDP2).stderr
    assert_same_run(plain, "sharded")
    assert_same_weights("sharded")
    unbroken = weights("sharded")
    go_back("sharded", 4)
    forks.run(*sharded, ranks=2, env=FSDP2)
    assert weights("sharded") == unbroken

    go_back("sharded", 2)
    plain.train("training.output_dir=sharded", "time_limit=0.001")
    forks.run(*sharded, ranks=2, env=FSDP2)
    assert_same_run(plain, "sharded")
    assert_same_weights("sharded")


def test_under_fsdp2_bf16_keeps_fp32_weights_and_sums(plain, forks):
    plain.training.update(bf16=True, max_steps=2)
    plain.train()
    forks.run(plain.path, "training.output_dir=sharded", ranks=2, env=FSDP2)
    for key in ("loss", "eval_om_loss"):
        sharded, expected = ([line[key] for line in plain.metrics(key, folder)] for folder in ("sharded", "out"))
        assert sharded == pytest.approx(expected, abs=1e-3)  # a sum rounded to bf16 would be off by 1e-2
    assert AutoModelForCausalLM.from_pretrained("sharded").dtype == torch.float32


def test_one_rank_then_two_then_one_with_other_workers(plain, forks):
    plain.train()
    elastic = [plain.path, "training.output_dir=elastic", "time_limit=0.001", "training.eval_on_start=false"]
    plain.train(*elastic[1:])
    forks.run(*elastic, "training.dataloader_num_workers=2", ranks=2)
    plain.train("training.output_dir=elastic", "training.dataloader_num_workers=1")
    assert steps_saved("elastic") == [1, 2, 4, 6]
    for line, expected in zip(plain.metrics("loss", "elastic"), plain.metrics("loss"), strict=True):
        assert (line["loss"], line["tokens_seen_om"]) == (
            pytest.approx(expected["loss"], abs=1e-4),
            expected["tokens_seen_om"],
        )


SLURM = {
    # Two tasks on the loopback interface stand for two nodes.
    "srun": 'shift 2; trap "" USR1; for node in 0 1; do SLURM_NODEID=$node "$@" & pids+=($!); done\n'
    'echo "${pids[@]}" > launchers; for pid in "${pids[@]}"; do wait "$pid" || exit; done',
    "scancel": "for pid in $(< launchers); do kill -USR1 $pid $(cat /proc/$pid/task/*/children); done",
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
}


def test_the_slurm_script_on_two_nodes_saves_and_requeues_before_its_time_is_up(plain):
    plain.training.update(
        max_steps=100_000, warmup_steps=0, lr_scheduler_type="constant", eval_steps=1000, save_steps=1000
    )
    for name, script in SLURM.items():
        os.chmod(plain.file(f"bin/{name}", f"#!/bin/bash\n{script}\n".encode()), 0o755)
    Path("accelerate_configs").symlink_to(ROOT / "accelerate_configs")
    env = {"PATH": f"{plain.folder / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    job = str(free_port() % 10_000)
    env |= {"SLURM_JOB_ID": job, "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "a,b", "SLURM_CPUS_ON_NODE": "1"}
    command = [
        "bash",
        ROOT / "recipes/slurm/pretrain.sbatch",
        plain.path,
        "training.output_dir=two nodes; $(touch ran)",
    ]
    folder = command[-1].partition("=")[2]
    with subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True) as script:
        try:
            wait_until(
                lambda: (
                    script.poll() is not None
                    or (Path(folder, "metrics.jsonl").exists() and len(plain.metrics("loss", folder)) > 5)
                )
            )
        finally:
            script.send_signal(signal.SIGUSR1)
        errors = script.communicate(timeout=120)[1]
    assert script.returncode == 0, errors
    assert "ranks 2" in errors
    assert Path("requeued").read_text() == f"requeue {job}\n"
    assert not Path("ran").exists()
    [step] = steps_saved(folder)
    plain.train(f"training.max_steps={step}")
    losses, expected = ([line["loss"] for line in plain.metrics("loss", name)] for name in (folder, "out"))
    assert losses == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("path", sorted((ROOT / "accelerate_configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_config(path):
    from accelerate.commands.config.config_args import load_config_from_file

    kinds = {"single_device": "NO", "fsdp2": "FSDP", "deepspeed_zero2": "DEEPSPEED"}
    assert load_config_from_file(str(path)).distributed_type == kinds.get(path.stem, "MULTI_GPU")
