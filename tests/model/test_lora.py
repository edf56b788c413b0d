import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from tests.support import ROOT, naive_scores, tool
from tests.support.bases import contents, khmer, load, save_base
from tests.support.hub_server import TOKEN
from tests.support.runs import assert_same_run, go_back


def adapter(folder="out"):
    return {name: tensor.tolist() for name, tensor in load_file(f"{folder}/adapter_model.safetensors").items()}


@pytest.fixture
def adapt(bilingual):
    """Makes a base, extends it, and sets the project to adapt that."""

    def make(**fields):
        save_base(**fields)
        tool("tokenizer", "extend", bilingual.path, "--new-tokens=40", "--languages=km", "--output=extended")
        bilingual.config.update(model="extended", lora={"r": 4})
        bilingual.training.update(save_steps=2, eval_steps=4, warmup_steps=0, per_device_train_batch_size=4)
        return bilingual

    return make


def assert_export_is_the_adapter(project, tied):
    tool("export", "out", "--output=plain")
    tokenizer, plain = load("plain")
    assert not any("adapter" in name for name in contents("plain"))
    assert plain.config.tie_word_embeddings == (plain.lm_head.weight is plain.get_input_embeddings().weight) == tied
    tokens = torch.arange(len(tokenizer))[None]
    expected = AutoPeftModelForCausalLM.from_pretrained("out").eval()(input_ids=tokens).logits
    known = slice(None) if plain.lm_head.bias is None else slice(-2)  # peft draws the bias of added rows at random
    torch.testing.assert_close(plain(tokens).logits[..., known], expected[..., known], atol=1e-4, rtol=0)
    opens = project.data.get("language_tokens", False)
    start = tokenizer.convert_tokens_to_ids("<|lang:km|>") if opens else tokenizer.bos_token_id
    scores = naive_scores(plain, tokenizer, khmer("km validation", 10), 32, start, opens)
    assert project.metrics("eval_loss")[-1]["eval_km_bpb"] == pytest.approx(scores["bpb"], abs=1e-5)
    return plain


@pytest.mark.parametrize("fields", [{"tie_word_embeddings": True}, {}, {"model_type": "phi"}])
def test_new_rows_and_language_tokens_are_trained_and_the_export_equals_the_adapter(adapt, capsys, fields):
    project = adapt(**fields)
    project.data["language_tokens"] = True
    before = contents("extended")
    project.train()
    assert "unusual" not in capsys.readouterr().err
    assert contents("extended") == before
    plain = assert_export_is_the_adapter(project, "tie_word_embeddings" in fields)
    assert plain.config.open_llama_languages == ["km", "en"]
    _, base = load("extended")
    old = base.config.vocab_size - 40
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        trained, initial = (getattr(each, layer)().weight for each in (plain, base))
        assert torch.equal(trained[:old], initial[:old])
        assert (trained[old : old + 40] - initial[old:]).abs().amax(1).median() > 0.005
    rows = [value for name, value in adapter().items() if "trainable_tokens" in name]
    assert [len(each) for each in rows] == [42] * (1 if "tie_word_embeddings" in fields else 2)
    final = project.metrics("eval_loss")[-1]["eval_loss"]
    assert project.evaluate("model=out")["eval_loss"] == pytest.approx(final, abs=1e-5)


@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"], "lora_dropout": 0.1}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["lm_head"], "use_dora": True}, True),
    ],
)
@pytest.mark.slow
def test_adapting_the_ends_of_a_tied_model_exports_right(bilingual, lora, stays_tied):
    save_base(tie_word_embeddings=True)
    bilingual.config["lora"] = lora
    bilingual.train()
    assert_export_is_the_adapter(bilingual, stays_tied)


@pytest.mark.slow
def test_rows_go_first_a_resume_is_exact_and_two_ranks_agree(adapt, forks):
    project = adapt(tie_word_embeddings=True)
    project.config["lora"]["rows_only_steps"] = 2
    project.train()
    for step in (2, 4):
        saved = load_file(f"out/checkpoint-{step}/adapter_model.safetensors")
        assert {bool(weight.any()) for name, weight in saved.items() if "lora_B" in name} == {step > 2}
    first, *_, last = project.metrics("eval_km_loss")
    assert last["eval_km_loss"] < first["eval_km_loss"]
    unbroken = adapter()
    go_back("out", 2)
    project.train()
    assert adapter() == unbroken
    forks.run(project.path, "training.output_dir=two", "training.activation_checkpointing=true", ranks=2)
    assert_same_run(project, "two")


def test_language_tokens_in_spare_rows_keep_the_bias_that_a_resume_finds(bilingual):
    save_base(model_type="phi", spare_rows=5)
    bilingual.config["lora"] = {"r": 2}
    bilingual.data["language_tokens"] = True
    bilingual.train("training.save_steps=2")
    unbroken = adapter()
    go_back("out", 2)
    bilingual.train("training.save_steps=2")
    assert adapter() == unbroken


def test_rounding_the_frozen_layers_once_changes_no_result_in_bf16(adapt, monkeypatch):
    project = adapt()
    project.train("training.bf16=true")
    monkeypatch.setattr("open_llama.training.scoring.round_frozen_layers", lambda *_: None)
    project.train("training.bf16=true", "training.output_dir=fp32")
    assert adapter() == adapter("fp32")


def test_the_recipe_closes_with_the_scores_of_the_base_before_its_extension(bilingual, capsys):
    from open_llama.pretrain import main

    tokenizer, base = save_base()
    recipe, sources = ROOT / "recipes/configs/add_language.yaml", json.dumps(bilingual.data["sources"])
    small = [f"data.sources={sources}", "data.seq_length=32", "training.max_steps=4", "lora.rows_only_steps=1"]
    tool("tokenizer", "extend", recipe, "model=base", *small, "--languages=km", "--new-tokens=40", "--output=extended")
    main([str(recipe), "model=extended", *small, "training.output_dir=out"])
    header, row, *_ = capsys.readouterr().out.splitlines()[-4:]
    assert header.endswith("bpb of base  bpb at 0  bpb at 4")
    before = naive_scores(base, tokenizer, khmer("km validation", 10), 32, tokenizer.bos_token_id)["bpb"]
    run = [line["eval_km_bpb"] for line in bilingual.metrics("eval_loss")]
    assert list(map(float, row.split()[-3:])) == pytest.approx([before, run[0], run[-1]], abs=1e-4)


def test_the_wrong_base_is_refused_and_a_moved_one_is_not(adapt, refusal):
    project = adapt()
    project.train()
    go_back("out", 2)
    assert "give out/checkpoint-2" in refusal(tool, "export", "out", "--output=plain")
    shutil.move("extended", "moved")
    assert "has gone" in refusal(tool, "export", "out/checkpoint-2", "--output=plain")
    tokenizer, model = load("moved")
    model.model.norm.weight.data[0] += 1e-3
    for each in (tokenizer, model):
        each.save_pretrained("extended")
    assert "the wrong base" in refusal(project.train)
    assert "the wrong base" in refusal(tool, "export", "out/checkpoint-2", "--output=plain")
    assert not Path("plain").exists()
    shutil.rmtree("extended")
    project.train("model=moved")
    assert "is the input" in refusal(tool, "export", "out", "--output=out")
    assert "is the input" in refusal(tool, "export", "out", "--output=moved")
    shutil.move("moved", "again")
    tool("export", "out", "--output=plain", "--base=again", "--dtype=bfloat16")
    assert load("plain")[1].dtype == torch.bfloat16


def test_bad_settings_are_named_before_any_work(bilingual, refusal):
    save_base()
    for override, message in (
        ("lora.rank=4", "lora.rank: unknown key"),
        ("lora.r=many", "lora.r: Input should be a valid integer"),
        ("lora.target_modules=[qq]", "lora: Target modules {'qq'} not found"),
        ("lora.init_lora_weights=pissa", "lora.init_lora_weights: refused"),
        ("lora.rows_only_steps=3", "no new tokens and no language tokens"),
    ):
        assert message in refusal(bilingual.train, override)
    assert "lora: needs weights" in refusal(bilingual.train, "lora={}", "model={config: base}")
    assert not bilingual.output.exists()
    bilingual.train("lora={}")
    assert "lora.target_modules: is not set" in refusal(bilingual.train, "training.max_steps=6")


@pytest.mark.slow
def test_an_adapter_is_pushed_and_resumes_and_exports_from_the_hub(adapt, forks, fork_server):
    project, hub = adapt(), fork_server[1]
    project.training.update(push_to_hub=True, hub_model_id="lab/km")
    forks.run(project.path, "time_limit=0.001", "training.eval_on_start=false", env={"HF_TOKEN": TOKEN})
    shutil.rmtree("out")
    done = forks.run(project.path, env={"HF_TOKEN": TOKEN})
    assert "resuming from" in done.stderr
    files = hub.models["lab/km"]
    assert files["adapter_model.safetensors"] == Path("out/adapter_model.safetensors").read_bytes()
    card = ModelCard(files["README.md"].decode())
    assert card.data.library_name == "peft" and "AutoPeftModelForCausalLM.from_pretrained('lab/km')" in card.text
    forks.run("export", "lab/km", "--output=from_hub", module="data_tools", env={"HF_TOKEN": TOKEN})
    tool("export", "out", "--output=plain")
    assert contents("from_hub")["model.safetensors"] == contents("plain")["model.safetensors"]
