"""`open_llama.train`, with a user's callbacks and optimizer."""

import json
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback

import open_llama
from open_llama import UserError, load_config, train
from tests.support import FSDP2, ROOT, documents, launch, naive_scores, python, weights
from tests.support.extensions import Ask, Odd, adagrad, odd
from tests.support.runs import go_back, steps_saved


class Events(TrainerCallback):
    def __init__(self):
        self.seen = {}
        for name in (name for name in vars(TrainerCallback) if name.startswith("on_")):
            setattr(self, name, lambda *_, name=name, **given: self.seen.update({name: given}))


@pytest.fixture
def run(trilingual):
    trilingual.training.update(max_steps=6, save_steps=2, eval_steps=3, per_device_train_batch_size=2)
    return trilingual


def config(run, *overrides):
    return load_config(run.path, overrides)


def test_the_package_imports_nothing_until_a_name_is_used():
    heavy = "{'torch', 'pydantic', 'transformers'}"
    python("-c", f"import sys, open_llama; assert not {heavy} & sys.modules.keys()", cwd=ROOT)
    assert set(open_llama.__all__) <= set(dir(open_llama)) and not hasattr(open_llama, "pretraining")


@pytest.mark.parametrize("name", ["Config", "MixtureLoader", "UserError", "construct_dataset", "load_config", "train"])
def test_each_public_name_is_there(name):
    assert name in open_llama.__all__ and getattr(open_llama, name).__name__ == name


def test_train_gives_the_commands_run_and_returns_its_last_scores_also_once_finished(run, tokenizer, capsys):
    train(config(run, "training.output_dir=before", "training.bf16=true", "training.max_steps=1"))  # leaves no trace
    scores = train(config(run))
    assert "step 6/6  loss" in capsys.readouterr().err
    assert scores | {"format_version": 1} == run.metrics("eval_loss")[-1] and scores["step"] == 6
    model = AutoModelForCausalLM.from_pretrained("out")
    expected = naive_scores(model, tokenizer, documents("fr validation", 4), 32, tokenizer.eos_token_id)
    assert scores["eval_fr_bpb"] == pytest.approx(expected["bpb"], rel=1e-5)
    assert train(config(run)) == scores
    run.train("training.output_dir=command")
    assert weights("out") == weights("command")


def test_a_stopped_run_returns_its_scores_so_far_and_one_without_validation_none(run):
    events = Events()
    assert train(config(run, "training.eval_on_start=false", "time_limit=0.001"), [events]) == {}
    assert steps_saved("out") == [1] and "on_train_end" in events.seen
    assert train(config(run), [Ask("should_training_stop", 4)])["step"] == 3
    run.data["sources"] = {"en": {"files": run.data["sources"]["en"]["files"]}}
    assert train(config(run, "training.output_dir=unscored", "training.max_steps=1")) == {}
    with pytest.raises(UserError, match="a callback asks for a validation"):
        train(config(run, "training.output_dir=asked"), [Ask("should_evaluate", 1)])


def test_a_callback_gets_every_event_of_a_run_and_changes_nothing(run, tokenizer):
    train(config(run), [events := Events(), TrainerCallback])
    never = {"on_predict", "on_push_begin"}  # the Trainer neither predicts nor pushes
    assert events.seen.keys() == {name for name in vars(TrainerCallback) if name.startswith("on_")} - never
    assert events.seen["on_step_end"]["processing_class"].decode([5, 300]) == tokenizer.decode([5, 300])
    run.train("training.output_dir=command")
    assert weights("out") == weights("command")


@pytest.mark.parametrize(
    ("flag", "event", "step"),
    [
        ("should_training_stop", "on_evaluate", 3),
        ("should_training_stop", "on_substep_end", 2),
        ("should_epoch_stop", "on_step_begin", 2),
    ],
)
def test_a_callback_ends_the_run_after_a_whole_step_with_a_model_and_it_can_go_on(run, flag, event, step):
    run.training["logging_steps"] = 2
    run.train("training.output_dir=unbroken", "training.save_steps=3")
    train(config(run), [Ask(flag, step, event), Ask("should_save", 1)])
    assert steps_saved("out") == [1, 2, 3] and run.metrics("loss")[-1]["tokens_seen"] == 3 * 8 * 32
    assert weights("out") == weights("unbroken/checkpoint-3")
    run.train()
    assert weights("out") == weights("unbroken")


def test_early_stopping_keeps_the_best_model_even_if_it_joins_at_a_resume(run):
    # With this threshold no validation counts as better, so the patience ends at the second after the first.
    run.training.update(max_steps=20, eval_steps=2, load_best_model_at_end=True, eval_on_start=False)
    run.train("time_limit=0.001")
    scores = train(config(run), [EarlyStoppingCallback(2, early_stopping_threshold=100)])
    best = min(run.metrics("eval_loss"), key=lambda line: line["eval_loss"])["step"]
    assert scores["step"] == 6 and weights("out") == weights(f"out/checkpoint-{best}")


def test_a_users_optimizer_follows_the_configs_schedule_and_clipping(run, capsys):
    run.training.update(max_steps=2, save_steps=1, warmup_steps=0, lr_scheduler_type="linear", max_grad_norm=0.01)
    train(config(run), optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=8.0))
    assert "the optimizer is torch.optim.sgd.SGD" in capsys.readouterr().err
    assert [line["learning_rate"] for line in run.metrics("loss")] == [8.0, 4.0]
    before, after = (load_file(f"out/checkpoint-{step}/model.safetensors") for step in (1, 2))
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before]).norm()
    assert moved.item() == pytest.approx(4.0 * 0.01, rel=1e-3)
    assert not list(run.output.glob("optimizer*"))


@pytest.mark.parametrize("overrides", [[], ["training.fp16=true"], ["model=base", "lora={r: 2}"]], ids=str)
def test_a_users_optimizer_resumes_bit_for_bit(run, overrides):
    if "model=base" in overrides:
        run.train("training.output_dir=base", "training.max_steps=1")
    train(config(run, *overrides), optimizer=odd)
    [file] = run.output.glob("*.safetensors")
    unbroken = file.read_bytes()
    assert unbroken != (run.output / "checkpoint-2" / file.name).read_bytes()
    go_back("out", 2)
    train(config(run, *overrides), optimizer=odd)
    assert file.read_bytes() == unbroken


def test_at_a_resume_only_the_settings_that_the_user_changed_replace_the_saved_ones(run):
    run.training.update(lr_scheduler_type="constant_with_warmup", warmup_steps=1)
    train(config(run, "training.max_steps=2"), optimizer=odd)
    train(config(run, "training.max_steps=3"), optimizer=lambda model: odd(model, lr=0.2, pull=0.7))
    groups = torch.load("out/checkpoint-3/optimizer.pt")["param_groups"]
    assert [(group["lr"], group["pull"]) for group in groups] == [(0.2, 0.7), (0.03, 0.9)]
    assert groups[0]["weight_decay"] == pytest.approx(0.03)
    assert [line["learning_rate"] for line in run.metrics("loss")] == [0, 0.1, 0.2]


def test_a_run_resumes_only_with_the_optimizer_that_it_began_with(run, refusal):
    train(config(run, "training.max_steps=1"), optimizer=odd)
    assert f"by open_llama.train, given the optimizer {Odd.__module__}.Odd" in refusal(run.train)
    with pytest.raises(UserError, match=r"with the optimizer .*Odd, and this is torch.optim.adagrad.Adagrad"):
        train(config(run), optimizer=adagrad)
    with pytest.raises(UserError, match="the same weights in each of the optimizer's parameter groups"):
        train(config(run), optimizer=lambda model: Odd(model.parameters()))
    assert steps_saved("out") == [1] and train(config(run), optimizer=odd)["step"] == 6
    run.train("training.output_dir=ours", "training.max_steps=1")
    with pytest.raises(UserError, match="with the config's own optimizer"):
        train(config(run, "training.output_dir=ours"), optimizer=odd)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "run.yaml"}, "config: expected what open_llama.load_config returns, not str"),
        ({"callbacks": [print]}, "callbacks: .* is not a transformers.TrainerCallback"),
        ({"optimizer": torch.optim.SGD}, "optimizer: expected a function"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "optimizer: expected a function"),
        ({"optimizer": lambda model: None}, "must return a torch optimizer, not NoneType"),
        ({"optimizer": lambda model: torch.optim.SGD([torch.zeros(1)])}, "holds weights of another model"),
        ({"optimizer": lambda model: Odd(model.parameters(), lr=None)}, "needs an lr"),
        ({"optimizer": lambda model: Odd([{"params": model.parameters(), "log": deque([1])}])}, "could not be resumed"),
    ],
)
def test_a_mistake_raises_a_user_error_before_anything_is_saved(run, arguments, message):
    with pytest.raises(UserError, match=message):
        train(**{"config": config(run)} | arguments)
    assert steps_saved("out") == []


def test_deepspeed_refuses_a_users_optimizer(run, monkeypatch):
    launched = SimpleNamespace(deepspeed="ds.json")  # real arguments would need the package
    monkeypatch.setattr("open_llama.training.run.provisional_arguments", lambda _: launched)
    with pytest.raises(UserError, match=r"DeepSpeed and FSDP 1 take only training\.optim"):
        train(config(run), optimizer=lambda model: torch.optim.SGD(model.parameters()))


ON_RANKS = """
import os, torch, torch.distributed as dist
from open_llama import UserError, load_config, train
from tests.support.extensions import Ask, Odd, adagrad, odd

def config(folder):
    return load_config("run.yaml", [f"training.output_dir={folder}"])

dist.init_process_group("gloo")
group = dist.group.WORLD
for optimizer in (odd, adagrad):
    name = optimizer.__name__
    unbroken = train(config(name), optimizer=optimizer)
    train(config(f"{name}-resumed"), [Ask("should_training_stop", 3, "on_evaluate"), Ask("should_save", 1)], optimizer)
    assert train(config(f"{name}-resumed"), optimizer=optimizer)["eval_loss"] == unbroken["eval_loss"]
try:
    train(config("apart"), optimizer=lambda model: Odd([{"params": model.parameters(), "rank": dist.get_rank()}]))
except UserError as error:
    print(error, flush=True)
assert dist.group.WORLD is group
dist.barrier()
os._exit(0)
"""


@pytest.mark.parametrize("env", [{}, FSDP2], ids=["ddp", "fsdp2"])
@pytest.mark.slow
def test_on_two_ranks_callbacks_and_optimizers_hold_and_the_callers_group_stays(run, forks, env):
    train(config(run), optimizer=adagrad)
    assert "its state differs between the ranks" in forks.run(ranks=2, env=env, before=ON_RANKS).stdout
    for name in ("odd", "adagrad"):
        assert steps_saved(f"{name}-resumed") == [1, 2, 3, 4, 6] and weights(name) == weights(f"{name}-resumed")
    go_back("adagrad", 2)
    train(config(run, "training.output_dir=adagrad"), optimizer=adagrad)
    torch.testing.assert_close(
        *(load_file(f"{each}/model.safetensors") for each in ("adagrad", "out")), atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_a_script_trains_twice_under_the_launcher(run):
    script = """
import json, os
from open_llama import load_config, train
scores = [train(load_config("run.yaml", [f"training.output_dir={n}", "training.max_steps=2"])) for n in ("a", "b")]
with open(f"rank-{os.environ['RANK']}.json", "w") as file:
    json.dump(scores, file)
"""
    assert run.path
    launch(run.file("script.py", script.encode()), ranks=2)
    expected = [run.metrics("eval_loss", folder)[-1]["eval_loss"] for folder in "ab"]
    for rank in (0, 1):
        assert [scores["eval_loss"] for scores in json.loads(Path(f"rank-{rank}.json").read_text())] == expected
    assert weights("a") == weights("b")
