"""The defaults for a GPU, chosen from what torch reports. No GPU is used."""

import pytest
import torch

from open_llama.config.training_fields import Training
from open_llama.training.launch import _machine_defaults
from tests.support.families import save_family


@pytest.mark.parametrize(
    ("capability", "fields", "launcher", "expected"),
    [
        ((7, 5), {}, "no", {"fp16"}),  # a T4
        ((8, 0), {}, "no", {"bf16"}),
        ((8, 0), {"bf16": False}, "no", set()),
        ((8, 0), {}, "fp16", set()),
        ((8, 0), {"use_cpu": True}, "no", set()),
    ],
)
def test_a_gpu_gets_the_best_mixed_precision_that_it_has_unless_the_user_chose(
    monkeypatch, capability, fields, launcher, expected
):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    assert _machine_defaults(Training(fields)).keys() & {"bf16", "fp16"} == expected


@pytest.mark.parametrize(("family", "precision"), [("gemma 3", "fp32"), ("llama 3", "fp16 mixed precision")])
def test_on_a_t4_a_model_that_overflows_fp16_is_trained_and_scored_in_fp32(
    trilingual, monkeypatch, capsys, family, precision
):
    """The run gets a T4's precision, and computes on the CPU. The Gemma's activations are as large as reported."""
    _, model = save_family(family)
    if precision == "fp32":
        model.get_decoder().layers[0].pre_feedforward_layernorm.weight.data.fill_(1000)
        model.save_pretrained("base")
    monkeypatch.setattr("open_llama.training.launch._machine_defaults", lambda _: {"use_cpu": True, "fp16": True})
    trilingual.config.update(model="base", tokenizer=None, lora={"r": 2})
    trilingual.train("training.max_steps=1", "training.eval_on_start=false")
    log = capsys.readouterr().err
    assert f"; {precision}\n" in log and ("activations overflow fp16" in log) == (precision == "fp32")
    expected = trilingual.metrics("eval_loss")[-1]["eval_loss"]
    assert trilingual.evaluate("model=out")["eval_loss"] == pytest.approx(expected, rel=1e-3)
