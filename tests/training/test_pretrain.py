"""Whole runs in this process."""

import json
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from open_llama.pretrain import main
from tests.support import TINY_LLAMA, documents, ids, weights
from tests.support.language_model import LanguageLlama


@pytest.fixture
def base_model(project, tokenizer):
    """A published model, stored in bf16."""
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=64, initializer_range=0.2, **TINY_LLAMA)
    LlamaForCausalLM(config).bfloat16().save_pretrained("base")
    tokenizer.save_pretrained("base")
    project.config.update(model="base", tokenizer=None)
    return AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)


def test_a_run_learns_and_stock_code_opens_what_it_wrote(trilingual, capsys):
    trilingual.train("training.max_steps=20", "training.save_steps=10")
    first, *_, last = trilingual.metrics("eval_loss")
    assert all(last[f"eval_{language}_loss"] < first[f"eval_{language}_loss"] - 0.3 for language in ("en", "fr", "om"))
    assert [line["step"] for line in trilingual.metrics("eval_loss")] == list(range(0, 21, 2))
    printed = capsys.readouterr().out
    assert "epochs" in printed and f"{last['eval_om_bpb']:.4f}" in printed
    for folder in ("out", "out/checkpoint-10"):
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        assert model.generate(**tokenizer("en 1", return_tensors="pt"), min_new_tokens=5, max_new_tokens=5).shape[1] > 5
        assert model.config.use_cache and model.config.open_llama_languages == ["en", "fr", "om"]


@pytest.mark.parametrize("packing", ["concat", "pad"])
def test_the_logged_loss_and_counts_are_those_of_the_previewed_rows(trilingual, base_model, packing):
    trilingual.data["packing"] = packing
    rows = trilingual.preview(3)
    trilingual.train("training.max_steps=3", "training.learning_rate=0", "training.per_device_train_batch_size=2")
    seen = Counter()
    for step, line in enumerate(trilingual.metrics("loss")):
        losses = []
        for row in rows[8 * step : 8 * step + 8]:
            inputs, targets, positions = (
                torch.tensor(row[key]) for key in ("input_ids", "shift_labels", "position_ids")
            )
            parts = inputs.tensor_split((positions == 0).nonzero()[1:, 0])
            logits = torch.cat([base_model(part[None]).logits[0] for part in parts])
            losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != -100])
            seen[row["lang"]] += len(losses[-1])
        assert line["loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
        assert {language: line[f"tokens_seen_{language}"] for language in seen} == seen
        assert (line["tokens_seen"], line["share_en"]) == (seen.total(), seen["en"] / seen.total())
    assert step == 2


def test_lang_code_reaches_a_model_that_names_it(trilingual):
    rows = trilingual.preview(4)
    LanguageLlama.calls.clear()
    trilingual.train("model.config.model_type=language_llama")
    assert {(codes.dtype, codes.shape) for _, codes in LanguageLlama.calls} == {(torch.int64, (8, 1))}
    assert all(len(codes.unique()) > 1 for _, codes in LanguageLlama.calls)
    inputs, codes = (torch.cat(column).tolist() for column in zip(*LanguageLlama.calls, strict=True))
    assert (inputs, codes) == ([row["input_ids"] for row in rows], [[row["lang_code"]] for row in rows])


def test_logging_and_validation_have_intervals_of_their_own(trilingual):
    trilingual.train("training.max_steps=7", "training.logging_steps=2", "training.eval_steps=3")
    assert [line["step"] for line in trilingual.metrics("loss")] == [2, 4, 6, 7]
    assert [line["step"] for line in trilingual.metrics("eval_loss")] == [0, 3, 6, 7]


def test_a_run_without_validation_trains_and_says_so(project, capsys):
    project.source("km", documents("km", 5))
    project.train()
    assert "no scores, for: km" in capsys.readouterr().err
    assert (len(project.metrics("loss")), project.metrics("eval_loss")) == (4, [])


def test_language_tokens_get_new_rows_and_old_rows_stay_in_fp32(trilingual, base_model, tokenizer):
    trilingual.train("data.language_tokens=true", "training.learning_rate=0")
    saved = AutoModelForCausalLM.from_pretrained("out")
    assert ids(AutoTokenizer.from_pretrained("out"), "<|lang:om|>") == [len(tokenizer) + 2]
    assert (saved.dtype, len(saved.lm_head.weight)) == (torch.float32, len(tokenizer) + 3)
    assert torch.equal(saved.model.embed_tokens.weight[:-3], base_model.model.embed_tokens.weight)


def test_a_continued_model_keeps_its_language_codes_and_tokens(trilingual, tokenizer):
    trilingual.data["language_tokens"] = True
    trilingual.train()
    trilingual.config.update(model="out", tokenizer=None)
    trilingual.training["output_dir"] = "second"
    trilingual.data["sources"] = {"sw": trilingual.data["sources"]["en"], "om": trilingual.data["sources"]["om"]}
    openings = {(row["lang"], row["lang_code"], row["input_ids"][0] - len(tokenizer)) for row in trilingual.preview(3)}
    assert openings == {("om", 2, 2), ("sw", 3, 3)}
    trilingual.train()
    assert AutoModelForCausalLM.from_pretrained("second").config.open_llama_languages == ["en", "fr", "om", "sw"]


def test_the_saved_config_is_resolved_and_repeats_the_run(trilingual):
    from open_llama.config.loading import read_yaml

    del trilingual.data["global_batch_size"]
    trilingual.train("training.per_device_train_batch_size=3", "training.gradient_accumulation_steps=2")
    saved = read_yaml(trilingual.output / "run_config.yaml")
    assert (saved["data"]["global_batch_size"], saved["data"]["mixture"]) == (6, {"policy": "proportional"})
    assert (saved["training"]["adam_beta2"], saved["training"]["weight_decay"]) == (0.95, 0.1)
    main(["out/run_config.yaml", "training.output_dir=again"])
    assert weights("again") == weights("out")


def test_a_named_config_trains_from_scratch(trilingual, base_model):
    trilingual.train("model={config: base}", "training.learning_rate=0")
    assert trilingual.metrics("loss")[0]["loss"] > 6
    assert weights("out").keys() == weights("base").keys()
    assert not torch.allclose(torch.tensor(weights("out")["lm_head.weight"]), base_model.lm_head.weight, atol=0.01)


@pytest.mark.parametrize("packing", ["pad", "concat"])
def test_a_model_that_takes_no_positions_trains(trilingual, packing):
    trilingual.config["model"] = {"config": {"model_type": "bloom", "hidden_size": 16, "n_layer": 1, "n_head": 2}}
    trilingual.train(f"data.packing={packing}")
    assert trilingual.metrics("loss")[-1]["loss"] < trilingual.metrics("loss")[0]["loss"]


@pytest.mark.parametrize(
    "override", ["training.bf16=true", "training.activation_checkpointing=true", "training.dataloader_num_workers=2"]
)
def test_a_speed_setting_does_not_change_the_losses(trilingual, override):
    trilingual.train()
    trilingual.train(override, "training.output_dir=fast")
    expected, losses = ([line["loss"] for line in trilingual.metrics("loss", folder)] for folder in ("out", "fast"))
    assert losses == pytest.approx(expected, abs=0.01 if "bf16" in override else 1e-6)


def test_the_best_checkpoint_by_bits_per_byte_is_the_lowest(trilingual):
    trilingual.train("training.load_best_model_at_end=true", "training.metric_for_best_model=macro_bpb")
    best = min(trilingual.metrics("eval_loss")[1:], key=lambda line: line["eval_macro_bpb"])
    assert weights("out") == weights(f"out/checkpoint-{best['step']}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.config.vocab_size=300", "tokenizer: it has 400 entries, and the model's embeddings only 300"),
        ("config_overrides.max_position_embeddings=16", "data.seq_length: 32 is above the model's limit of 16"),
        ("model.config.hiden_size=8", "did you mean model.config.hidden_size?"),
        ("model.config.model_type=lama", "model.config.model_type"),
        ("model.config.num_attention_heads=5", "model.config"),
        ("model=absent/model", "cannot load absent/model"),
        ("model=./absent", "model: there is no folder ./absent"),
        ("tokenizer=./en", "holds no tokenizer vocabulary"),
        ("data.sources.en={path: en/train-0000.jsonl}", "write files instead of path"),
        ("model=null", "model: required"),
        ("tokenizer=absent", "tokenizer: cannot load"),
        ("data.sources.en.files=absent/*", "data.sources.en.files: no file matches absent/*"),
        ("data.lanes=3", "data.lanes"),
        ("training={}", "training.max_steps: required"),
        ("training.lr_scheduler_type=steep", "training"),
        ("training.lr_scheduler_type=cosine_with_min_lr", "training.lr_scheduler_kwargs"),
        ("training.optim=galore_adamw", "training.optim"),
        ("training.report_to=wnadb", "training.report_to"),
        ("training.metric_for_best_model=de_loss", "training.metric_for_best_model"),
        ("training.accelerator_config.even_batches=false", "even_batches"),
        ("training.output_dir=run.yaml", "training.output_dir"),
        ("--max_steps=3", "key.path=value"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(trilingual, refusal, override, message):
    assert message in refusal(trilingual.train, override)
    assert not trilingual.output.exists()


def test_a_folder_with_another_model_is_not_overwritten(trilingual, base_model, refusal):
    before = weights("base")
    assert "would be overwritten" in refusal(trilingual.train, "training.output_dir=base")
    assert weights("base") == before


def test_a_checkpoint_that_lacks_weights_is_refused(trilingual, base_model, refusal):
    config = json.loads((trilingual.folder / "base/config.json").read_text())
    trilingual.file("base/config.json", json.dumps(config | {"num_hidden_layers": 3}).encode())
    assert "would be left random" in refusal(trilingual.train)
