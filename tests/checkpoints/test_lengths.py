"""What follows a run's length when that changes: the rate, its schedule, and stages and budgets of the mixture."""

import json

import pytest

from tests.support import documents, mostly_slow, tool, weights
from tests.support.runs import go_back


@pytest.fixture
def muon(trilingual):
    """A tiny step, so that the rule's rate is below its ceiling at 40 steps and not at 10."""
    del trilingual.training["learning_rate"]
    trilingual.data.update(global_batch_size=1, seq_length=4, mixture={"weights": {"en": 1}})
    trilingual.data["stages"] = [{"start_step": 0.8, "weights": {"fr": 1}}]
    trilingual.config["model"]["config"]["hidden_size"] = 64
    trilingual.training.update(max_steps=40, eval_strategy="no", eval_on_start=False)
    return trilingual


def logged(project, key, folder="out"):
    return [line[key] for line in project.metrics("loss", folder)]


def languages(project, *overrides, steps=40):
    return [row["lang"] for row in project.preview(steps, *overrides)]


@pytest.mark.parametrize("how", mostly_slow(["resume", "branch", "max_tokens"], 2))
def test_after_a_trial_the_steps_to_come_are_those_of_the_config_as_written(muon, how):
    muon.train("training.output_dir=fresh")
    muon.train("training.max_steps=10", f"training.output_dir={'trial' if how == 'branch' else 'out'}")
    real = {"branch": ["branch_from=trial/checkpoint-10"], "max_tokens": ["training.max_steps=null"]}.get(how, [])
    real += ["training.max_tokens=160"] * (how == "max_tokens")
    expected = ["en"] * 8 + ["fr"] * 2 + ["en"] * 22 + ["fr"] * 8
    assert languages(muon, *real) == expected
    assert json.loads(tool("plan", muon.path, *real, "--json"))["tokens"]["fr"] == 10 * 4
    muon.train(*real, "time_limit=0.001")
    muon.train(*real)
    rates, fresh = logged(muon, "learning_rate"), logged(muon, "learning_rate", "fresh")
    assert rates[10:] == fresh[10:] and max(rates[:10]) > max(fresh)
    assert logged(muon, "tokens_seen_fr") == [4 * expected[: step + 1].count("fr") for step in range(40)]


def test_what_a_launch_has_given_stays_when_the_run_grows(muon):
    given = ["training.optim=muon", "training.learning_rate=0.01", "training.lr_scheduler_kwargs.num_decay_steps=2"]
    muon.train("training.max_steps=10", *given)
    muon.train("training.max_steps=12")
    muon.train("training.max_steps=16")
    assert logged(muon, "learning_rate")[12:] == pytest.approx([0.01, 0.01, 0.01, 0.01 * (0.02 + 0.98 / 2)])


def test_a_run_that_was_cut_short_gets_its_decay_back_and_its_stage_follows_both_ways(muon):
    muon.train("training.output_dir=fresh")
    muon.train("time_limit=0.001")
    muon.train("training.max_steps=5")
    muon.train()
    assert logged(muon, "learning_rate")[5:] == logged(muon, "learning_rate", "fresh")[5:]
    assert languages(muon) == ["en"] * 4 + ["fr"] + ["en"] * 27 + ["fr"] * 8


def test_a_branch_from_inside_the_trials_stage_leaves_that_stage(muon):
    muon.train("training.max_steps=10", "training.save_steps=9")
    muon.train("time_limit=0.001")
    muon.data["stages"].append({"start_step": 38, "weights": {"om": 1}})
    found = languages(muon, "branch_from=out/checkpoint-9", "training.output_dir=branch")
    assert found == ["en"] * 8 + ["fr"] + ["en"] * 23 + ["fr"] * 6 + ["om"] * 2


def test_the_budget_of_unimax_follows_and_its_cap_holds(trilingual):
    trilingual.data["mixture"] = {"policy": "unimax", "max_epochs": 1}
    trilingual.training.update(max_steps=25, eval_strategy="no", eval_on_start=False)
    fresh = json.loads(tool("plan", trilingual.path, "--json"))
    for steps in (1, 3):
        trilingual.train(f"training.max_steps={steps}")
    extended = json.loads(tool("plan", trilingual.path, "--json"))
    assert extended["stages"][0]["shares"]["om"] == pytest.approx(1 / 3) and fresh["epochs"]["om"] == pytest.approx(1)
    assert extended["epochs"] == pytest.approx(fresh["epochs"])


def test_a_stage_that_has_not_begun_moves_and_changes_no_row_before_it(trilingual):
    trilingual.data["stages"] = [{"start_step": 0.75, "weights": {"fr": 1}}]
    trilingual.training.update(max_steps=8, save_steps=2, lr_scheduler_type="constant")
    trilingual.train("training.output_dir=fresh")
    trilingual.train("training.max_steps=4")
    go_back("out", 2)
    trilingual.train()
    assert weights("out") == weights("fresh")


def test_a_finished_run_refuses_another_corpus_and_outlasts_its_own(trilingual, refusal, capsys, tmp_path):
    trilingual.train()
    other = trilingual.file("other/train.jsonl", (tmp_path / "om/train-0000.jsonl").read_bytes()[:-1])
    for overrides, message in [
        ([f"data.sources.fr.files={other}"], "fr/train-0000.jsonl has changed or gone"),
        (["data.sources.fr.files=mistyped/*"], "no file matches"),
        ([f"data.sources.fr.validation.files={other}"], "validation.jsonl has changed or gone"),
        ([f"data.sources.sw.files={other}"], "data.sources.sw: is new, and the run has ended at step 4"),
    ]:
        assert message in refusal(trilingual.train, *overrides)
    trilingual.source("fr", documents("other", 60), validation=documents("fr validation", 4))
    assert "train-0000.jsonl has changed" in refusal(trilingual.train)
    (tmp_path / "fr/train-0000.jsonl").unlink()
    trilingual.train()
    assert "is finished" in capsys.readouterr().err
