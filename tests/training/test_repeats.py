"""Repeated rows get noise that depends only on the seed, the step and their place, and a rising score is reported."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

from open_llama import load_config, train
from tests.support import FSDP2, documents, mostly_slow, naive_scores, tool, weights
from tests.support.bases import save_base
from tests.support.runs import assert_same_run, go_back, history

OFF = "training.repeat_regularization=false"
HYBRID = {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
EXPERTS = {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5}


@pytest.fixture
def scarce(project):
    """An epoch of Oromo takes under two steps, and English is never repeated."""
    project.source("en", documents("en", 300), validation=documents("en validation", 3), weight=1)
    project.source("om", documents("om", 10, (8, 12)), validation=documents("om validation", 3), weight=1)
    project.training.update(max_steps=6, eval_steps=3)
    return project


class Embeddings(TrainerCallback):
    """Keeps each step's languages, positions and ids, with the embeddings as they are and as the layers get them."""

    def __init__(self):
        self.steps = []

    def on_train_begin(self, *_, model, **__):
        def note(_, __, inputs):
            self.inputs = dict(inputs)

        def keep(layer, args):
            if layer.training:
                clean = model.get_input_embeddings().weight[self.inputs["input_ids"]]
                self.steps.append((self.inputs, clean.detach(), args[0].detach()))

        model.register_forward_pre_hook(note, with_kwargs=True, prepend=True)
        model.model.layers[0].register_forward_pre_hook(keep)


def test_only_repeated_rows_get_noise_and_as_much_as_the_rule_says(scarce):
    scarce.data.update(seq_length=64, global_batch_size=32)
    scarce.source("en", documents("en", 600), weight=1)
    scarce.training.update(lr_scheduler_type="constant", warmup_steps=0, per_device_train_batch_size=32)
    train(load_config(scarce.path), [seen := Embeddings()])
    epochs_a_step, rows = json.loads(tool("plan", scarce.path, "--json"))["epochs"]["om"] / 6, scarce.preview(6)
    for step, (inputs, clean, given) in enumerate(seen.steps):
        for key in ("input_ids", "shift_labels"):
            assert inputs[key].tolist() == [row[key] for row in rows[32 * step :][:32]]
        open_to_noise = (inputs["lang_code"] == 1) & (inputs["position_ids"] > 0)
        assert torch.equal(given[~open_to_noise], clean[~open_to_noise])
        strength, factors = 0.56 * (1 - 1 / max(1, step * epochs_a_step)) ** 5, (given / clean)[open_to_noise]
        blank = (factors == 0).all(1)
        assert blank.float().mean().item() == pytest.approx(strength, abs=0.05)
        assert factors[~blank].mean().item() == pytest.approx(1, abs=0.03)
        assert factors[~blank].var().item() == pytest.approx(strength / (1 - strength), rel=0.1)
    assert len(seen.steps) == 6 and strength > 0.35


def test_after_many_epochs_tokens_are_blanked_throughout_a_row_and_the_layers_get_noise(scarce):
    scarce.data.update(seq_length=64, global_batch_size=64)
    scarce.source("en", documents("en", 900), weight=1)
    scarce.source("om", ["xy" * 60], weight=3)
    scarce.training.update(lr_scheduler_type="constant", warmup_steps=0, per_device_train_batch_size=64)
    updates = []

    def keep(layer, args, output):
        updates.extend([(output - args[0]).detach()] * layer.training)

    class Updates(Embeddings):
        def on_train_begin(self, *_, model, **__):
            super().on_train_begin(model=model)
            for first in (True, False):  # before our hook, and after it
                model.model.layers[-1].register_forward_hook(keep, prepend=first)

    train(load_config(scarce.path), [seen := Updates()])
    epochs_a_step = json.loads(tool("plan", scarce.path, "--json"))["epochs"]["om"] / 6
    for step, (inputs, _, given) in enumerate(seen.steps):
        epochs, (clean, noisy) = max(1, step * epochs_a_step), updates[2 * step : 2 * step + 2]
        late, strength = max(0, 1 - 40 / epochs), 0.56 * (1 - 1 / epochs) ** 5
        open_to_noise = (inputs["lang_code"] == 1) & (inputs["position_ids"] > 0)
        assert torch.equal(noisy[~open_to_noise], clean[~open_to_noise])
        slope = (noisy * clean)[open_to_noise].sum() / clean[open_to_noise].square().sum()
        variance = (noisy - clean)[open_to_noise].square().sum() / clean[open_to_noise].square().sum()
        assert (slope.item(), variance.item()) == pytest.approx((1, 0.36 * late / (1 - 0.36 * late)), abs=0.04)
        wholly = [
            bool((embedded[own] == 0).all())
            for embedded, ids, row in zip(given, inputs["input_ids"], open_to_noise, strict=True)
            for own in (row & (ids == each) for each in ids.unique())
            if own.sum() > 20
        ]
        assert sum(wholly) / len(wholly) == pytest.approx(strength * late / 2, abs=0.12 if late else 0)
    assert late > 0.6


def test_a_run_without_repeats_is_the_same_to_the_bit_and_one_with_them_only_in_its_first_epoch(scarce):
    for steps in (1, 6):
        scarce.train(f"training.max_steps={steps}", f"training.output_dir=on{steps}")
        scarce.train(f"training.max_steps={steps}", f"training.output_dir=off{steps}", OFF)
    assert weights("on1") == weights("off1") and weights("on6") != weights("off6")
    on, off = (scarce.metrics("loss", folder) for folder in ("on6", "off6"))
    assert [one["loss"] == other["loss"] for one, other in zip(on, off, strict=True)] == [True] * 2 + [False] * 4
    assert [line["tokens_seen_om"] for line in on] == [line["tokens_seen_om"] for line in off]


@pytest.mark.device
def test_a_resume_is_identical_and_validation_scores_the_plain_model(scarce, tokenizer):
    scarce.train("training.save_steps=4", "training.bf16=false", "training.fp16=false")
    unbroken = history(scarce, "out"), weights("out")
    model, texts = AutoModelForCausalLM.from_pretrained("out"), documents("om validation", 3)
    expected = naive_scores(model, tokenizer, texts, 32, tokenizer.eos_token_id)["loss"]
    assert scarce.metrics("eval_loss")[-1]["eval_om_loss"] == pytest.approx(expected, rel=1e-5)
    go_back("out", 4)
    scarce.train("training.save_steps=4", "training.bf16=false", "training.fp16=false")
    assert (history(scarce, "out"), weights("out")) == unbroken


@pytest.mark.parametrize(
    ("model", "ranks", "env", "setting"),
    mostly_slow(
        [
            (HYBRID, 2, {}, "gradient_checkpointing=true"),
            (HYBRID, 1, {}, "activation_checkpointing_kwargs={use_reentrant: true}"),
            ({}, 2, FSDP2, "gradient_checkpointing=true"),
            (EXPERTS, 2, {}, "dataloader_num_workers=1"),
            ({}, 1, {}, "torch_compile_backend=aot_eager"),
        ],
        several=True,
    ),
)
def test_the_layout_changes_only_rounding(scarce, forks, model, ranks, env, setting):
    scarce.config["model"]["config"] |= model
    scarce.source("om", documents("om", 2, (2, 3)), validation=documents("om validation", 3), weight=3)
    scarce.training["max_steps"] = 9
    assert json.loads(tool("plan", scarce.path, "--json"))["epochs"]["om"] > 60  # so the layers get noise too
    scarce.train()
    layout = "training.output_dir=other", "training.per_device_train_batch_size=2", f"training.{setting}"
    layout += ("training.activation_checkpointing=true",) * ("reentrant" in setting)
    forks.run(scarce.path, *layout, ranks=ranks, env=env)
    assert_same_run(scarce, "other")


def test_the_embeddings_of_a_new_model_decay_and_pretrained_ones_do_not(scarce, tokenizer):
    """A token that is never an input has no gradient, so only decay can move its row."""
    scarce.training.update(weight_decay=0, save_steps=1, lr_scheduler_type="constant", warmup_steps=0)
    save_base()
    unused, name = tokenizer.convert_tokens_to_ids("~"), "model.embed_tokens.weight"
    scarce.train()
    scarce.train("training.output_dir=continued", "model=base", "tokenizer=null")
    epochs_a_step = json.loads(tool("plan", scarce.path, "--json"))["epochs"]["om"] / 6
    before, after = (load_file(f"out/checkpoint-{step}/model.safetensors")[name][unused] for step in (5, 6))
    decay = 1.5 * 0.5 * ((5 * epochs_a_step) ** 0.5 - 1)
    torch.testing.assert_close(after, before * torch.tensor(-0.01 * decay).exp())
    assert weights("continued")[name][unused] == weights("base")[name][unused]


def test_plan_names_the_sources_that_will_be_regularised(scarce):
    assert "regularised from their second epoch on: om\n" in tool("plan", scarce.path)
    planned = json.loads(tool("plan", scarce.path, "--json"))
    assert planned["regularised"] == pytest.approx({"om": 0.56 * (1 - 1 / planned["epochs"]["om"]) ** 5})
    for override in (OFF, "training.max_steps=1", "teacher={model: any, weight: 1, sources: om}"):
        assert "regularised" not in tool("plan", scarce.path, override)


def test_learning_by_heart_is_reported_once_with_its_best_step_and_the_default_ends_better(scarce, caplog):
    scarce.training.update(max_steps=120, eval_steps=15, logging_steps=120, optim="muon", learning_rate=0.05)
    scarce.source("om", documents("om", 20, (8, 12)), validation=documents("om validation", 10), weight=7)
    scarce.train(OFF)
    curve, epochs = scarce.metrics("eval_loss"), json.loads(tool("plan", scarce.path, "--json"))["epochs"]["om"]
    best = min(curve, key=lambda line: line["eval_om_loss"])
    risen = next(
        line for line in curve if line["step"] > best["step"] and line["eval_om_loss"] > 1.03 * best["eval_om_loss"]
    )
    [warning] = [each for each in caplog.messages if "has risen" in each and "om (" in each]
    assert (
        f"after {epochs * risen['step'] / 120:.1f} epochs of om, {best['eval_om_loss']:.3f} at step {best['step']})"
        in warning
    )
    assert "repeat_regularization=auto" in warning and "max_epochs" in warning

    row = re.search(r"(?m)^\| om \|.*", Path("out/README.md").read_text())[0].strip("| ").split(" | ")
    assert float(row[-1]) == pytest.approx(epochs, abs=0.01)
    assert row[4:-1] == [
        *(f"{each:.4f}" for each in (curve[-1]["eval_om_bpb"], best["eval_om_loss"], best["eval_om_bpb"])),
        str(best["step"]),
    ]
    tool("report", "out", "--output=report.html")
    assert f">{best['eval_om_bpb']:.4f}<" in Path("report.html").read_text()

    scarce.train("training.output_dir=default")
    assert scarce.metrics("eval_loss", "default")[-1]["eval_om_loss"] < curve[-1]["eval_om_loss"] / 1.03
    noted = [
        re.findall("noise on their inputs: .*om", Path(run, "README.md").read_text()) for run in ("out", "default")
    ]
    assert list(map(len, noted)) == [0, 1]


def test_the_card_names_a_source_whose_repeats_its_language_hides(scarce):
    scarce.data["sources"]["om"]["lang"] = "en"
    scarce.data["mixture"] = {"policy": "weights"}
    scarce.train()
    epochs = json.loads(tool("plan", scarce.path, "--json"))["epochs"]["om"]
    [line] = (each for each in Path("out/README.md").read_text().splitlines() if each.startswith("| om |"))
    assert float(line.split("|")[-2]) == pytest.approx(epochs, rel=0.02)


def test_a_repeated_source_that_has_left_the_mixture_is_said_to_be_forgotten(scarce, caplog):
    scarce.source("om", ["z" * 60] * 3, validation=["z" * 61], weight=1)
    scarce.data["stages"] = [{"start_step": 10, "weights": {"en": 1}}]
    scarce.train("training.max_steps=30", "training.eval_steps=10", OFF)
    [warning] = [each for each in caplog.messages if "has risen" in each and "om (" in each]
    assert "forgetting" in warning and "by heart" not in warning
