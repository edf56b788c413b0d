"""Runs that go on from another's checkpoint, and lengths and stages that are not given in steps."""

import json
import shutil
from pathlib import Path

import pytest

from open_llama import MixtureLoader, load_config
from open_llama.checkpoints.slurm import _progress
from tests.support import FSDP2, ROOT, documents, tool, weights
from tests.support.hub_server import TOKEN
from tests.support.runs import assert_same_run, go_back, history, steps_saved

DECAY = {
    "lr_scheduler_type": "warmup_stable_decay",
    "lr_scheduler_kwargs": {"num_decay_steps": 4, "decay_type": "linear"},
}


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def rates(project, folder):
    return [line["learning_rate"] / 0.01 for line in project.metrics("loss", folder)]


def branch(step, *overrides, folder="branch"):
    return f"branch_from=out/checkpoint-{step}", f"training.output_dir={folder}", *overrides


@pytest.fixture
def parent(trilingual):
    """Ten steps with dropout. From step 6 on, the rate decays and the mixture is another."""
    trilingual.config["model"]["config"]["attention_dropout"] = 0.1
    trilingual.data.update(mixture={"weights": {"en": 1}}, stages=[{"start_step": 0.6, "weights": {"fr": 1}}])
    trilingual.training.update(max_steps=10, save_steps=4, eval_steps=5, warmup_steps=0, **DECAY)
    trilingual.train()
    return trilingual


@pytest.mark.parametrize("step", [4, 8, 10])
def test_a_branch_with_the_same_config_ends_as_its_parent_and_only_reads_it(parent, step):
    before = contents("out")
    parent.train(*branch(step))
    assert weights("branch") == weights("out") and history(parent, "branch") == history(parent, "out")
    assert contents("out") == before


def test_a_branch_resumes_without_its_parent_or_the_key_and_on_other_ranks(parent, forks):
    parent.train(*branch(4, "time_limit=0.001"))
    shutil.copytree("branch", "copy")
    shutil.move("out", "gone")
    parent.train(*branch(4))
    parent.train("training.output_dir=copy")
    assert weights("branch") == weights("copy") == weights("gone")
    assert load_config("copy/run_config.yaml").branch_from == str(parent.output / "checkpoint-4")


@pytest.mark.slow
def test_a_branch_begins_on_two_sharded_ranks(trilingual, forks):
    trilingual.training.update(save_steps=2)
    trilingual.train()
    forks.run(trilingual.path, *branch(2), ranks=2, env=FSDP2)
    assert_same_run(trilingual, "branch")


def test_a_longer_branch_keeps_a_given_rate_and_decay_and_moves_its_stages(parent):
    del parent.training["lr_scheduler_kwargs"], parent.training["learning_rate"]  # a run keeps what it began with
    parent.data["stages"].append({"start_step": 16, "weights": {"en": 1}})
    parent.data["stages"].append({"start_step": 0.9, "weights": {"om": 1}})
    longer = branch(6, "training.max_steps=20", "training.save_total_limit=1")
    expected = ["en"] * 12 + ["fr"] * 4 + ["en"] * 2 + ["om"] * 2
    assert [row["lang"] for row in parent.preview(20, *longer)[::8]] == expected
    parent.train(*longer)
    assert rates(parent, "branch") == pytest.approx([1] * 17 + [0.75, 0.5, 0.25])
    last = parent.metrics("loss", "branch")[-1]
    assert [last[f"tokens_seen_{name}"] / 256 for name in ("en", "fr", "om")] == [14, 4, 2]
    assert steps_saved("branch") == [16, 20]


def test_a_shorter_branch_decays_from_where_it_begins_on_another_mixture(parent):
    del parent.training["lr_scheduler_kwargs"]
    parent.source("sw", documents("sw", 30))
    parent.train(*branch(4, "training.max_steps=6", "data.stages=[{start_step: 4, weights: {sw: 1}}]"))
    assert rates(parent, "branch") == pytest.approx([1, 1, 1, 1, 1, 0.5])
    assert parent.metrics("loss", "branch")[-1]["tokens_seen_sw"] == 2 * 256


def test_the_checkpoint_before_the_decay_is_saved_and_outlasts_rotation(trilingual):
    trilingual.training.update(max_steps=9, save_steps=2, save_total_limit=2, **DECAY)
    trilingual.train()
    assert steps_saved() == [5, 8, 9]


def test_a_branch_ends_on_a_best_model_from_before_it(trilingual):
    trilingual.training.update(eval_steps=1, load_best_model_at_end=True, greater_is_better=True, warmup_steps=0)
    trilingual.training["metric_for_best_model"] = "eval_loss"
    trilingual.train()
    trilingual.train(*branch(3))
    assert weights("branch") == weights("out") == weights("out/checkpoint-1")


def test_a_branch_that_cannot_be_is_refused_before_anything_is_written(parent, refusal):
    Path("out/checkpoint-8/optimizer.pt").write_bytes(b"")
    for overrides, message in [
        (branch(5), "is no checkpoint-N inside the folder of its run; there are out/checkpoint-10, out/checkpoint-8"),
        (("branch_from=out", "training.output_dir=branch"), "there are out/checkpoint-10"),
        (branch(8), "optimizer.pt is missing or damaged"),
        (branch(4, "data.packing=pad"), "data.packing: is pad"),
        (branch(4, "training.optim=sgd"), "training.optim"),
        (branch(6, "training.max_steps=5"), "it counts from the parent's start"),
        (branch(4, folder="out"), "is no branch"),
    ]:
        assert message in refusal(parent.train, *overrides)
        assert not Path("branch").exists()
    parent.train(*branch(4, "time_limit=0.001"))
    assert "branched from" in refusal(parent.train, *branch(6))


def test_a_branch_does_not_take_its_parents_repository(trilingual, forks):
    trilingual.training.update(push_to_hub=True, hub_model_id="lab/a", save_steps=2, eval_strategy="no")
    env = {"HF_TOKEN": TOKEN}
    forks.run(trilingual.path, env=env)
    assert "holds the parent run" in forks.run(trilingual.path, *branch(2), env=env, status=2).stderr
    forks.run(trilingual.path, *branch(2, "training.hub_model_id=lab/b"), env=env)
    assert weights("branch") == weights("out")


@pytest.mark.parametrize(("tokens", "steps"), [("1024", 4), ("1025", 5), ("1e3", 4)])
def test_max_tokens_gives_the_fewest_steps_with_room_for_them(trilingual, tokens, steps):
    overrides = ["training.max_steps=null", f"training.max_tokens={tokens}"]
    assert len(list(MixtureLoader(load_config(trilingual.path, overrides)))) == steps
    assert sum(json.loads(tool("plan", trilingual.path, *overrides, "--json"))["tokens"].values()) == pytest.approx(
        steps * 256
    )
    trilingual.train(*overrides)
    assert steps_saved() == [steps] and _progress([trilingual.path, *overrides]) == "finished"


def test_max_tokens_counts_in_the_batch_of_the_first_launch(trilingual, forks):
    del trilingual.data["global_batch_size"], trilingual.training["max_steps"]
    trilingual.training.update(max_tokens=1000, per_device_train_batch_size=4, save_steps=2)
    trilingual.data["stages"] = [{"start_step": 0.7, "weights": {"om": 1}}]
    forks.run(trilingual.path, ranks=2)
    go_back("out", 2)
    trilingual.train()
    assert steps_saved() == [2, 4] and load_config("out/run_config.yaml").data.stages[0].start_step == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.max_tokens=100"], "clear one, as with training.max_steps=null"),
        (["training.max_steps=null", "training.max_tokens=0"], "training.max_tokens"),
        (["data.stages=[{start_step: 1.5, weights: {en: 1}}]"], "or a fraction of the run between 0 and 1"),
        (["data.stages=[{start_step: 0.7, weights: {en: 1}}, {start_step: 3, weights: {om: 1}}]"], "come to [3, 3]"),
        (["training.max_steps=null", "data.stages=[{start_step: 0.5, weights: {en: 1}}]"], "max_steps: required"),
    ],
)
def test_a_length_that_makes_no_sense_is_refused(trilingual, refusal, overrides, message):
    assert message in refusal(tool, "preview", trilingual.path, *overrides)


@pytest.mark.slow
def test_the_recipes_branch_from_the_smoke_run(project):
    from open_llama.pretrain import main

    tiny = ["model.config.hidden_size=16", "model.config.num_hidden_layers=1", "tokenizer.train.vocab_size=300"]
    tiny += ["data.seq_length=8", "data.max_validation_documents=2"]
    main(tiny)
    for name, steps in (("smoke_early_decay", 150), ("smoke_longer", 450)):
        main([str(ROOT / "recipes" / "configs" / f"{name}.yaml"), *tiny])
        rates = [line["learning_rate"] for line in project.metrics("loss", f"runs/{name}")]
        assert project.metrics("eval_loss", f"runs/{name}")[-1]["step"] == steps and rates[-1] < 0.05 * max(rates)
    assert (project.folder / "runs/smoke_longer/checkpoint-158").is_dir()
