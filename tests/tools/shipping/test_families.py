"""Each of today's families goes through every tool, and is compared with the stock model at each step."""

import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import ids, mostly_slow, tool
from tests.support.bases import khmer, prose
from tests.support.families import FAMILIES, logits, save_family, stock, stock_loss
from tests.support.runs import go_back


def tower(folder):
    return {k: v.float() for k, v in load_file(f"{folder}/model.safetensors").items() if "vis" in k or "projector" in k}


def assert_inherits(folder, base="base"):
    torch.testing.assert_close(tower(folder), tower(base), rtol=0, atol=0)
    for name in {"LICENSE", "preprocessor_config.json", "chat_template.jinja"} & {p.name for p in Path(base).iterdir()}:
        assert Path(folder, name).read_bytes() == Path(base, name).read_bytes()
    ours, theirs = (json.loads(Path(each, "generation_config.json").read_text()) for each in (folder, base))
    vocabulary, trained = stock(folder)[0].get_vocab(), folder != "extended"
    ends = [vocabulary["<|endoftext|>"]] if trained and "<|endoftext|>" in vocabulary else []
    assert [ours[key] for key in ("temperature", "eos_token_id")] == [0.6, theirs["eos_token_id"] + ends]
    card = ModelCard.load(Path(folder, "README.md"))
    assert (card.data.license, card.data.license_name) == ("other", "tiny-licence")
    assert "apply_chat_template" in card.text and "not tuned to follow" not in card.text
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1].replace("PATH_OF_THIS_FOLDER", folder), {})


def train_and_resume(project, model, file):
    """The first loss is the stock model's on each document alone, and a resume ends in the same weights."""
    project.training.update(save_steps=2, warmup_steps=0, eval_strategy="no", eval_on_start=False, max_steps=3)
    project.data["global_batch_size"] = 4
    expected = stock_loss(model, project.preview(1))
    project.train()
    balance = 0.02 if hasattr(model.config, "router_aux_loss_coef") else 0
    assert -1e-5 <= project.metrics("loss")[0]["loss"] - expected <= 1e-5 + balance
    unbroken = Path("out", file).read_bytes()
    go_back("out", 2)
    project.train()
    assert Path("out", file).read_bytes() == unbroken


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, quick=3))
def test_extend_lora_resume_and_export(bilingual, family):
    old, base = save_family(family)
    tool("tokenizer", "extend", bilingual.path, "--languages=km", "--new-tokens=25", "--output=extended")
    new, extended = stock("extended")
    english, known = ids(new, prose("unseen", 1)[0]), min(len(old), base.config.get_text_config().vocab_size)
    assert english == ids(old, prose("unseen", 1)[0])
    torch.testing.assert_close(logits(extended, english)[:, :known], logits(base, english)[:, :known])
    last = len(new) - 1
    parts = [token.id for token in old.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(last))]
    tables = [key for key in extended.state_dict() if "embed_tokens" in key or "lm_head" in key]
    for key in tables:
        expected = base.state_dict()[key][parts].mean(0)
        torch.testing.assert_close(extended.state_dict()[key][last], expected, atol=2e-3, rtol=0)
    assert_inherits("extended")

    bilingual.config.update(model="extended", lora={"r": 4, "rows_only_steps": 1})
    train_and_resume(bilingual, extended, "adapter_model.safetensors")
    assert not [name for name in load_file("out/adapter_model.safetensors") if "vis" in name or "projector" in name]
    tool("export", "out", "--output=plain")
    assert_inherits("plain")
    (tokenizer, plain), before = stock("plain"), {key: extended.state_dict()[key].clone() for key in tables}
    text = ids(tokenizer, khmer("unseen", 1)[0])
    assert text == ids(new, khmer("unseen", 1)[0])
    untrained = logits(extended, text)
    torch.testing.assert_close(
        logits(plain, text), logits(PeftModel.from_pretrained(extended, "out"), text), atol=2e-4, rtol=0
    )
    assert (logits(plain, text) - untrained).abs().max() > 0.1
    for key in tables:
        moved = (plain.state_dict()[key] != before[key]).any(1)
        assert not moved[: len(old) - 1].any() and moved[len(old) : len(new)].sum() > 10


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_trim_full_training_resume_and_export(bilingual, family):
    old, base = save_family(family, texts=[*prose("base", 200), *khmer("base", 200)])
    tool("tokenizer", "trim", bilingual.path, "--languages=en", "--output=trimmed")
    new, trimmed = stock("trimmed")
    former = [old.get_vocab()[new.convert_ids_to_tokens(index)] for index in range(len(new))]
    former = [index for index in former if index < base.config.get_text_config().vocab_size]
    text = prose("en", 1)[0]
    assert len(new) < len(old) - 20 and [former[index] for index in ids(new, text)] == ids(old, text)
    torch.testing.assert_close(
        logits(trimmed, ids(new, text))[:, : len(former)], logits(base, ids(old, text))[:, former]
    )

    bilingual.config["model"] = "trimmed"
    train_and_resume(bilingual, trimmed, "model.safetensors")
    tool("export", "out", "--output=plain")
    for folder in ("out", "plain"):
        assert_inherits(folder, "trimmed")
    torch.testing.assert_close(*(logits(stock(folder)[1], ids(new, text)) for folder in ("out", "plain")))


@pytest.mark.parametrize("family", mostly_slow(["gemma 4", "qwen 3.5", "gemma 3"], quick=2))
def test_a_config_with_a_tower_trains_from_scratch_as_a_text_model_with_a_new_tokenizer(bilingual, family):
    _, base = save_family(family)
    bilingual.config.update(model={"config": "base"}, tokenizer={"train": {"vocab_size": 330}})
    bilingual.training.update(save_steps=2, eval_strategy="no", eval_on_start=False)
    bilingual.train()
    unbroken = Path("out/model.safetensors").read_bytes()
    go_back("out", 2)
    bilingual.train()
    assert Path("out/model.safetensors").read_bytes() == unbroken
    tokenizer, model = stock("out")
    assert (model.config.model_type, len(tokenizer)) == (base.config.get_text_config().model_type, 330)
    assert not tower("out") and logits(model, ids(tokenizer, "the")).shape[1] == 330


def test_gemma_3_trains_as_it_is_though_its_tokenizer_has_one_token_more(bilingual):
    tokenizer, base = save_family("gemma 3 text")
    assert len(tokenizer) == base.config.vocab_size + 1
    train_and_resume(bilingual, base, "model.safetensors")
    assert stock("out")[1].config.vocab_size == base.config.vocab_size


@pytest.mark.parametrize(
    ("family", "lora"),
    [("gemma 4", True), ("qwen 2.5", False), ("gemma 4", False), ("llama 3", True)],
)
@pytest.mark.slow
def test_a_tokenizer_that_the_user_extended_gets_rows_as_from_extend(bilingual, family, lora):
    old, base = save_family(family)
    mine = stock("base")[0]
    mine.add_tokens(["zxqv"])
    mine.save_pretrained("mine")
    bilingual.source("km", ["the zxqv or"], weight=1)
    bilingual.config.update(tokenizer="mine", lora={"r": 2} if lora else None)
    bilingual.training.update(eval_strategy="no", eval_on_start=False, max_steps=1, warmup_steps=0)
    for rate in (0, 0.1):
        bilingual.train(f"training.learning_rate={rate}", f"training.output_dir=at {rate}")
        tool("export", f"at {rate}", f"--output=plain {rate}")
    (tokenizer, start), (_, trained) = stock("plain 0"), stock("plain 0.1")
    assert ids(tokenizer, "zxqv") == [len(old)]
    for key in (key for key in base.state_dict() if "embed_tokens" in key or "lm_head" in key):
        expected = base.state_dict()[key][ids(old, "zxqv")].mean(0)
        torch.testing.assert_close(start.state_dict()[key][len(old)], expected, atol=2e-3, rtol=0)
        assert (trained.state_dict()[key][len(old)] - expected).abs().max() > 0.05


def test_another_models_larger_tokenizer_is_still_refused(bilingual, refusal, tokenizer_folder):
    save_family("llama 3")
    assert "keeps all ids of the model's own" in refusal(bilingual.train, f"tokenizer={tokenizer_folder}")


def test_trained_language_tokens_keep_their_rows_under_the_first_tokenizer_and_a_users_licence_stays(bilingual):
    save_family("llama 3")
    bilingual.data["language_tokens"] = True
    bilingual.training.update(eval_strategy="no", eval_on_start=False)
    bilingual.file("out/LICENSE", b"Mine.")
    bilingual.train()
    assert Path("out/LICENSE").read_text() == "Mine."
    bilingual.train("model=out", "tokenizer=base", "training.learning_rate=0", "training.output_dir=again")
    torch.testing.assert_close(*(stock(each)[1].state_dict() for each in ("out", "again")), rtol=0, atol=0)


def test_an_adapter_goes_on_as_a_whole_model_with_its_tower(bilingual):
    save_family("qwen 3.5")
    bilingual.training.update(eval_strategy="no", eval_on_start=False, max_steps=2, warmup_steps=0)
    bilingual.train("lora.r=2")
    tool("export", "out", "--output=plain")
    bilingual.train("model=out", "training.learning_rate=0", "training.output_dir=whole")
    assert_inherits("whole")
    torch.testing.assert_close(*(stock(each)[1].state_dict() for each in ("plain", "whole")), rtol=0, atol=0)


def test_lora_trains_a_word_that_was_added_in_the_models_own_folder(bilingual):
    tokenizer, _ = save_family("qwen 2.5")
    tokenizer.add_tokens(["<think>", " zxqv"])
    tokenizer.save_pretrained("base")
    bilingual.train("lora.r=2", "training.max_steps=1")
    trained = json.loads(Path("out/adapter_config.json").read_text())["trainable_token_indices"]
    assert trained == {"model.embed_tokens": ids(tokenizer, " zxqv")}
