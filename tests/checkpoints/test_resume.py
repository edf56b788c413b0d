import shutil
from pathlib import Path

import pytest

from tests.support import jsonl, mostly_slow, weights
from tests.support.runs import history


@pytest.fixture
def finished(trilingual):
    """A run of nine steps with dropout, saved every three, and a copy of it as `unbroken`."""
    trilingual.config["model"]["config"]["attention_dropout"] = 0.1
    trilingual.data["stages"] = [{"start_step": 5, "weights": {"fr": 1, "om": 3}}]
    trilingual.training.update(max_steps=9, save_steps=3, eval_steps=3)
    trilingual.train()
    shutil.copytree("out", "unbroken")
    return trilingual


def as_if_killed(folder, while_saving):
    """What a kill in the middle of a save leaves behind."""
    for name in ("cursor.json", "model.safetensors", f"checkpoint-{while_saving}/trainer_state.json"):
        Path(folder, name).unlink()
    for checkpoint in Path(folder).glob("checkpoint-*"):
        if int(checkpoint.name.partition("-")[2]) > while_saving:
            shutil.rmtree(checkpoint)
    with Path(folder, "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "lo')


@pytest.mark.parametrize("step", [3, 6, 9])
def test_the_same_command_ends_in_the_same_weights_and_metrics(finished, step):
    as_if_killed("out", while_saving=step)
    finished.train()
    assert weights("out") == weights("unbroken")
    assert history(finished, "out") == history(finished, "unbroken")


def test_a_kill_during_the_final_save_costs_no_step(finished):
    Path("out/cursor.json").unlink()
    Path("out/model.safetensors").write_bytes(b"half")
    finished.train()
    assert weights("out") == weights("unbroken")
    assert finished.metrics("step") == finished.metrics("step", "unbroken")


def test_a_finished_run_says_so_and_a_larger_max_steps_extends_it(finished, capsys):
    finished.train()
    assert "is finished" in capsys.readouterr().err
    assert weights("out") == weights("unbroken")
    finished.train("training.max_steps=12", "training.save_steps=5")
    assert [line["step"] for line in finished.metrics("loss")] == list(range(1, 13))
    assert finished.metrics("loss")[-1]["tokens_seen"] == 12 * 8 * 32
    assert Path("out/checkpoint-10").exists()


def test_a_resume_that_would_differ_is_refused(finished, refusal):
    as_if_killed("out", while_saving=9)
    for override, message in [
        ("data.seq_length=16", "data.seq_length: is 16, and was 32"),
        ("data.global_batch_size=4", "data.global_batch_size: is 4, and was 8"),
        ("data.mixture.alpha=0.3", "data.mixture"),
        ("training.optim=adafactor", "training.optim"),
        ("model=out", "model: is out"),
        ("training.seed=1", "training.seed"),
        ("model.config.hidden_size=16", "model.config.hidden_size"),
        ("training.max_steps=4", "training.max_steps: 4 is below"),
        ("training.resume_from_checkpoint=out/checkpoint-3", "newest checkpoint"),
        ("training.resume_from_checkpoint=false", "would overwrite"),
    ]:
        assert message in refusal(finished.train, override)


def test_a_changed_file_is_refused(finished, refusal):
    as_if_killed("out", while_saving=9)
    finished.file("fr/train-0000.jsonl", jsonl(["other"]))
    assert "train-0000.jsonl has changed" in refusal(finished.train)


@pytest.mark.parametrize("name", mostly_slow(["optimizer.pt", "scheduler.pt", "model.safetensors", "cursor.json"], 2))
@pytest.mark.parametrize("cut", [False, True], ids=["deleted", "truncated"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished, capsys, name, cut):
    as_if_killed("out", while_saving=9)
    path = Path("out/checkpoint-6", name)
    path.write_bytes(path.read_bytes()[:-50]) if cut else path.unlink()
    finished.train()
    assert "checkpoint-6 is passed over" in capsys.readouterr().err
    assert weights("out") == weights("unbroken")


def test_checkpoints_without_optimizer_state_are_neither_resumed_nor_overwritten(finished, refusal, capsys):
    for path in Path("out").glob("*/optimizer.pt"):
        path.unlink()
    finished.train()
    assert "is finished" in capsys.readouterr().err
    as_if_killed("out", while_saving=9)
    assert "checkpoint-6 cannot be resumed: it has no optimizer state" in refusal(finished.train)


def test_optimizer_settings_that_change_on_a_resume_apply_from_its_first_step(finished, capsys):
    import torch

    as_if_killed("out", while_saving=9)
    changes = ["learning_rate=1e-5", "lr_scheduler_type=constant", "weight_decay=0.5", "adam_beta2=0.8"]
    finished.train(*(f"training.{change}" for change in changes))
    assert "the learning rate jumps" in capsys.readouterr().err
    assert [line["learning_rate"] for line in finished.metrics("loss")[6:]] == [1e-5] * 3
    groups = torch.load("out/checkpoint-9/optimizer.pt")["param_groups"]
    assert [(group["weight_decay"], group["betas"][1]) for group in groups] == [(0.5, 0.8), (0, 0.8)]
    before, after = (torch.tensor(weights(folder)["lm_head.weight"]) for folder in ("out/checkpoint-6", "out"))
    assert 0 < (after - before).abs().max() < 1e-4  # Adam moves a weight by about the rate in a step


def test_a_cursor_from_a_later_release_is_refused(finished, refusal):
    finished.file("out/cursor.json", b'{"format_version": 99}')
    assert "upgrade open_llama" in refusal(finished.train)
