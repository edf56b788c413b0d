"""The base of an adapter is held in its own 16 bits with the results of fp32, or else in 4 bits."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from open_llama import load_config, train
from tests.support import mostly_slow, tool
from tests.support.families import logits, save_family, stock, stock_loss
from tests.support.runs import assert_same_run, go_back

pytestmark = pytest.mark.device


class FrozenBytes(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.count = sum(each.nbytes for each in model.parameters() if not each.requires_grad)


@pytest.fixture
def adapt(bilingual):
    bilingual.config["lora"] = {"r": 4}
    bilingual.data["language_tokens"] = True
    bilingual.training.update(save_steps=2, eval_steps=4, warmup_steps=0, bf16=False, fp16=False)
    return bilingual


def frozen_share(project, *overrides):
    """The bytes of the frozen weights in training, for each of the base's file."""
    train(load_config(project.path, overrides), [watch := FrozenBytes()])
    return watch.count / Path("base/model.safetensors").stat().st_size


def adapter(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("family", "lora"),
    mostly_slow(
        [
            ("gemma 4", {}),
            ("mixtral", {}),
            ("qwen 3 moe", {"target_modules": ["q_proj"]}),
            ("qwen 2.5", {"modules_to_save": ["lm_head"], "bias": "all"}),
            ("llama 3", {"use_dora": True}),
            ("lfm2", {}),
        ],
        quick=1,
        several=True,
    ),
)
def test_an_adapter_that_began_on_a_base_in_fp32_goes_on_alike_in_16_bits(adapt, monkeypatch, family, lora):
    """Earlier releases loaded every base in fp32, as DeepSpeed still does."""
    save_family(family)
    adapt.config["lora"] |= lora
    with monkeypatch.context() as patch:
        patch.setattr("open_llama.training.run.frozen_base_device", lambda _: None)
        assert frozen_share(adapt) > 1.5
    shutil.copytree("out", "fp32")
    go_back("out", 2)
    assert frozen_share(adapt) < 1.05 or lora.keys() - {"target_modules"}
    assert_same_run(adapt, "fp32")
    torch.testing.assert_close(adapter("out"), adapter("fp32"), atol=2e-4, rtol=0)
    tool("export", "out", "--output=plain")
    assert adapt.evaluate("model=plain")["eval_loss"] == pytest.approx(
        adapt.metrics("eval_loss")[-1]["eval_loss"], abs=1e-4
    )


def test_the_digest_is_that_of_the_weights_in_fp32_whatever_the_files_mix(adapt):
    save_family("qwen 3.5", dtype=torch.float32)
    weights = load_file("base/model.safetensors")
    save_file(
        {k: v if v.ndim == 1 or "k_proj" in k else v.bfloat16() for k, v in weights.items()}, "base/model.safetensors"
    )
    digests = sorted(xxhash.xxh3_128_digest(each.detach().numpy()) for each in stock("base")[1].parameters())
    for overrides in (["training.output_dir=16"], ["training.output_dir=4", "lora.quantize=nf4"]):
        assert frozen_share(adapt, "training.max_steps=1", *overrides) < 1
        recorded = json.loads(Path(overrides[0].partition("=")[2], "adapter_base.json").read_text())
        assert recorded["digest"] == xxhash.xxh3_128_hexdigest(b"".join(digests))


@pytest.mark.parametrize("family", mostly_slow(["qwen 3 moe", "gemma 4", "qwen 3.5", "llama 3"]))
@pytest.mark.parametrize("precision", mostly_slow(["bf16", "fp16"]))
def test_mixed_precision_is_close(adapt, family, precision, device):
    if (precision, device) == ("fp16", "cpu"):
        pytest.skip("fp16 needs a GPU")
    _, model = save_family(family)
    adapt.data["language_tokens"] = False
    expected = stock_loss(model, adapt.preview(1))
    assert frozen_share(adapt, f"training.{precision}=true", "training.max_steps=2") < 1.05
    assert adapt.metrics("loss")[0]["loss"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("family", mostly_slow(["llama 3", "gemma 4", "qwen 3.5", "lfm2", "qwen 3 moe"]))
def test_nf4_trains_the_stock_quantized_model_resumes_and_exports_onto_the_original(adapt, refusal, family, device):
    save_family(family, "original")
    adapt.data["language_tokens"] = False
    tool("tokenizer", "extend", adapt.path, "model=original", "--languages=km", "--new-tokens=20", "--output=base")
    adapt.config["lora"]["quantize"] = "nf4"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    peer = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32, quantization_config=nf4, device_map=device)
    for layer in peer.modules():
        layer.support_avx512bf16_for_cpu = False
    expected = stock_loss(peer, adapt.preview(1))
    assert frozen_share(adapt) < 0.95
    first, *_, last = adapt.metrics("eval_loss")
    assert adapt.metrics("loss")[0]["loss"] == pytest.approx(expected, abs=0.003 if "moe" in family else 1e-3)
    assert last["eval_loss"] < first["eval_loss"] - 0.1 and Path("out/base_results.json").exists()
    assert adapt.evaluate("model=out")["eval_loss"] == pytest.approx(last["eval_loss"], abs=1e-5)
    unbroken = adapter("out")
    go_back("out", 2)
    assert "lora.quantize: is not set" in refusal(adapt.train, "lora.quantize=null")
    adapt.train()
    torch.testing.assert_close(adapter("out"), unbroken, atol=0, rtol=0)
    tool("export", "out", "--output=plain")
    tokens, adapted = list(range(260, 340)), PeftModel.from_pretrained(stock("base")[1], "out")
    torch.testing.assert_close(logits(stock("plain")[1], tokens), logits(adapted, tokens), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_nf4_on_two_ranks_in_bf16_and_under_the_check(adapt, forks, two_ranks):
    save_family("llama 3")
    adapt.config["lora"]["quantize"] = "nf4"
    adapt.training.update(activation_checkpointing=True, per_device_train_batch_size=2)
    adapt.train()
    forks.run(adapt.path, "training.output_dir=two", *two_ranks, ranks=2)
    assert_same_run(adapt, "two")
    assert adapt.check("training.bf16=true")["ok"]
