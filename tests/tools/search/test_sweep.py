import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from data_tools.search.sweep import designed_mixtures
from open_llama import load_config
from open_llama.pretrain import main
from tests.support import ROOT, documents, tool, weights
from tests.support.forks import wait_until


@pytest.mark.parametrize("sizes", [[1, 1], [1, 100], [5, 5, 5], [1, 3, 1000], list(range(1, 101))])
@pytest.mark.parametrize("runs", [3, 12])
def test_every_language_varies_on_both_sides_of_the_heuristics(sizes, runs):
    mixtures = designed_mixtures(dict(enumerate(sizes)), runs, rows=10**5, seed=len(sizes))
    shares = np.array([list(mixture.values()) for mixture in mixtures])
    assert shares.sum(1) == pytest.approx([1] * runs, abs=1e-3)
    odds, middle = shares / (1 - shares), np.array(sizes) ** 0.5 / sum(np.array(sizes) ** 0.5)
    assert (odds.max(0) > 2 * odds.min(0)).all()
    assert runs == 3 or ((shares.min(0) < middle) & (middle < shares.max(0))).all()


@pytest.mark.slow
def test_a_killed_sweep_continues_within_its_budget_and_can_be_fitted(trilingual, forks, refusal):
    trilingual.config["tokenizer"] = {"train": {"vocab_size": 300}}
    trilingual.training.update(save_steps=4)
    command = ["sweep", trilingual.path, "--runs=3", "--budget=16000"]
    assert "3 runs of 20 steps and 5,120 tokens: 15,360 in all" in tool(*command, "--output=unbroken")

    killed = forks.start(*command, module="data_tools")
    wait_until(lambda: any(Path("out-sweep/run-01").glob("checkpoint-*")))
    killed.signal(signal.SIGKILL)
    killed.wait(-signal.SIGKILL)
    first = Path("out-sweep/run-00/model.safetensors").stat().st_mtime_ns
    tool(*command, "time_limit=0.001")
    assert not Path("out-sweep/run-02").exists()
    tool(*command)
    assert Path("out-sweep/run-00/model.safetensors").stat().st_mtime_ns == first
    for number, mixture in enumerate(json.loads(Path("out-sweep/sweep.json").read_text())["mixtures"]):
        assert weights(f"out-sweep/run-0{number}") == weights(f"unbroken/run-0{number}")
        last = trilingual.metrics("tokens_seen", f"out-sweep/run-0{number}")[-1]
        assert last["tokens_seen"] == 5120
        assert {name: last[f"share_{name}"] for name in mixture} == pytest.approx(mixture, abs=0.02)

    answer = json.loads(tool("fit", "out-sweep", "--json"))
    assert list(answer["shares"]) == ["en", "fr", "om"] and "UniMax" in answer["predicted"]
    assert "training.learning_rate: is 0.5, and was 0.01" in refusal(tool, *command, "training.learning_rate=0.5")
    assert "--runs: is 4, and was 3" in refusal(tool, *command, "--runs=4")


@pytest.mark.slow
def test_a_slurm_array_trains_what_is_unfinished(trilingual, tmp_path, monkeypatch):
    sbatch = Path(trilingual.file("bin/sbatch", f'#!/bin/sh\nexec "{sys.executable}" "$STAND_IN" "$@"\n'.encode()))
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{sbatch.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN", str(ROOT / "tests/support/sbatch.py"))
    monkeypatch.setenv("SBATCH_RECORD", str(tmp_path / "record"))
    folder = "my $(touch made) 'sweep'"
    command = ["sweep", trilingual.path, "--runs=3", "--output", folder]
    tool(*command, "--write-only")
    for number in (0, 2):
        main([f"{folder}/configs/run-0{number}.yaml"])
    for _ in range(2):
        tool(*command, "--slurm", "--partition=gpu --time=1:00:00")
    [job] = json.loads((tmp_path / "record").read_text())
    assert (job["array"], job["partition"], job["ok"]) == ("1", "gpu", True)
    assert Path(folder, "run-01/model.safetensors").exists() and not Path("made").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runs=2"], "--runs: must be from 3"),
        (["--budget=1000"], "need 30,720 tokens"),
        (["data.packing=pad"], "data.packing"),
        (["data.sources.om.validation=null"], "lacks om"),
        (["--output=en"], "is not an empty folder"),
    ],
)
def test_what_could_not_be_fitted_is_refused_before_any_run(trilingual, refusal, arguments, message):
    assert message in refusal(tool, "sweep", trilingual.path, *arguments)
    assert not Path("out-sweep").exists()


def test_one_language_is_refused(project, refusal):
    project.source("en", documents("en", 5))
    assert "two languages" in refusal(tool, "sweep", project.path)


def test_a_design_of_format_1_is_followed_with_the_optimizer_of_that_release(trilingual):
    del trilingual.training["learning_rate"]
    settings = {f"model.config.{key}": value for key, value in trilingual.config["model"]["config"].items()}
    settings |= {"tokenizer": trilingual.config["tokenizer"], "data.seq_length": 32, "data.global_batch_size": 8}
    for name, source in trilingual.data["sources"].items():
        settings[f"data.sources.{name}.files"] = [source["files"]]
        settings[f"data.sources.{name}.validation.files"] = [source["validation"]["files"]]
    settings |= {"training.max_steps": 4, "training.logging_steps": 1}
    stored = {"format_version": 1, "settings": settings | {"--runs": 3, "--budget": "not set"}, "steps": 4}
    stored |= {"batch_size": 8, "mixtures": [{"en": 0.5, "fr": 0.3, "om": 0.2}] * 3}
    trilingual.file("out-sweep/sweep.json", json.dumps(stored).encode())
    tool("sweep", trilingual.path, "--runs=3", "--write-only")
    shares = json.loads(tool("plan", "out-sweep/configs/run-02.yaml", "--json"))["shares"]
    assert shares == pytest.approx(stored["mixtures"][2])
    training = load_config("out-sweep/configs/run-02.yaml").training
    assert training["learning_rate"] == 3e-4 and "optim" not in training


def test_a_sweep_takes_the_default_optimizer_and_keeps_it(trilingual, monkeypatch):
    del trilingual.training["learning_rate"]
    tool("sweep", trilingual.path, "--runs=3", "--write-only")
    monkeypatch.setattr("open_llama.training.muon.muon_rate", lambda *_: 0.5)
    tool("sweep", trilingual.path, "--runs=3")
    training = load_config("out-sweep/run-02/run_config.yaml").training
    assert (training["optim"], training["learning_rate"]) == ("muon", 0.08)
