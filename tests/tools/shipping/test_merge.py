import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from tests.support import mostly_slow, tool
from tests.support.bases import contents, khmer, save_base
from tests.support.families import CHAT_ML, chat_tokenizer, logits, save_family, stock


def merge(*arguments):
    tool("merge", *arguments, "--output=merged")
    return stock("merged")


def state(folder):
    return stock(folder)[1].state_dict()


@pytest.mark.parametrize("family", ["qwen 2.5", "gemma 4", "mixtral"])
def test_a_chat_vector_brings_the_template_and_leaves_new_tokens_alone(bilingual, family):
    """Qwen's new tokens lie in spare rows, which the other models have too."""
    chat, instruct = save_family(family, "instruct", seed=1, dtype=torch.float32)
    plain = stock("instruct")[0]
    plain.chat_template, plain.eos_token = None, plain.pad_token or "<unk>"
    save_family(family, tokenizer=plain, dtype=torch.float32)
    Path("base/generation_config.json").write_text("{}")
    tool("tokenizer", "extend", bilingual.path, "--languages=km", "--new-tokens=20", "--output=ours")
    before = contents("ours")
    tokenizer, model = merge("ours", "instruct", "base", "--weights", 1, 0.5, -0.5)
    ours, base = state("ours"), state("base")
    for key, weight in model.state_dict().items():
        rows = slice(len(chat) if "embed_tokens" in key or "lm_head" in key else None)
        expected = ours[key].clone()
        torch.atleast_1d(expected)[rows] += 0.5 * torch.atleast_1d(instruct.state_dict()[key])[rows]
        torch.atleast_1d(expected)[rows] -= 0.5 * torch.atleast_1d(base[key])[rows]
        torch.testing.assert_close(weight, expected)
    assert tokenizer.get_vocab() == stock("ours")[0].get_vocab() and contents("ours") == before
    assert tokenizer.chat_template.endswith(CHAT_ML) and tokenizer.eos_token == chat.eos_token
    assert model.generation_config.eos_token_id == instruct.generation_config.eos_token_id
    assert model.generation_config.temperature == 0.6
    card = ModelCard.load("merged/README.md")
    assert card.data.license_name == "tiny-licence" and "-0.5 times the local folder base" in card.text


def test_checkpoints_are_averaged_and_an_adapter_is_blended_with_its_base(bilingual):
    save_family("llama 3")
    bilingual.training.update(save_steps=2, eval_strategy="no", eval_on_start=False)
    bilingual.train()
    _, mean = merge("out/checkpoint-2", "out")
    one, other = state("out/checkpoint-2"), state("out")
    torch.testing.assert_close(dict(mean.state_dict()), {key: (one[key] + other[key]) / 2 for key in one})
    assert mean.config.open_llama_languages == ["km", "en"] and not Path("merged/cursor.json").exists()

    shutil.rmtree("merged")
    bilingual.train("lora.r=2", "training.output_dir=lora", "data.language_tokens=true")
    tool("export", "lora", "--output=plain")
    _, blend = merge("lora", "base", "--weights", 0.75, 0.25)
    plain, base = state("plain"), state("base")
    for key, weight in blend.state_dict().items():
        shared = len(base[key])
        torch.testing.assert_close(weight[:shared], 0.75 * plain[key][:shared] + 0.25 * base[key])
        assert torch.equal(weight[shared:], plain[key][shared:])


def test_any_layout_of_files_and_a_tied_model_with_an_untied_one(project):
    _, tied = save_family("llama 3", "tied", tie_word_embeddings=True)
    tokenizer, untied = save_family("llama 3", "untied", seed=1)
    untied.save_pretrained("shards", max_shard_size="100KB")
    untied.config.save_pretrained("pickle")
    torch.save(untied.state_dict(), "pickle/pytorch_model.bin")
    for folder in ("shards", "pickle"):
        tokenizer.save_pretrained(folder)
    _, model = merge("tied", "shards", "pickle", "--weights", 0.5, 0.25, 0.25)
    assert {each.dtype for each in load_file("merged/model.safetensors").values()} == {torch.bfloat16}
    for key, weight in model.state_dict().items():
        expected = (tied.state_dict()[key] + untied.state_dict()[key]) / 2
        torch.testing.assert_close(weight, expected, rtol=2**-8, atol=1e-7)
    tool("merge", "untied", "tied", "--dtype=float32", "--output=wide")
    torch.testing.assert_close(
        state("wide"), {k: (v + untied.state_dict()[k]) / 2 for k, v in tied.state_dict().items()}
    )


def test_what_cannot_be_added_up_is_refused_and_leaves_nothing(project, refusal):
    save_family("llama 3")
    save_family("llama 3", "other words", texts=khmer("x", 200))
    save_family("llama 3", "deeper", num_hidden_layers=3)
    save_family("llama 3", "wider", intermediate_size=128)
    save_family("qwen 3", "qwen", tokenizer=chat_tokenizer("llama3"))
    shutil.copytree("base", "cut")
    Path("cut/model.safetensors").write_bytes(Path("base/model.safetensors").read_bytes()[:-9])
    for arguments, message in (
        (["other words"], "the vocabularies disagree: id 25"),
        (["deeper"], "base has 2 layers, and deeper 3"),
        (["wider"], "intermediate_size is 96 in base, and 128 in wider"),
        (["qwen"], "a Qwen3ForCausalLM"),
        (["cut"], "cannot load cut"),
        (["./absent"], "there is no folder ./absent"),
        (["base", "--weights", 1], "give 2 numbers"),
        (["base", "--weights", 1, "nan"], "give 2 numbers"),
    ):
        assert message in refusal(merge, "base", *arguments)
    assert "is the input" in refusal(tool, "merge", "base", "deeper", "--output=deeper")
    assert not list(Path().glob("*merged*"))


def edited(folder, **fields):
    """A copy of the base, with these fields in its text config."""
    config = json.loads(Path(shutil.copytree("base", folder), "config.json").read_text())
    config.get("text_config", config).update(fields)
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


OTHER_MEANINGS = {
    "mistral": [
        (
            {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8},
            "num_attention_heads is 4 in base, and 8",
        ),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, "rope_theta is 10000.0 in base, and 50.0"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type is default in base, and linear"),
        ({"hidden_act": "relu"}, "hidden_act is silu in base, and relu"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps is 1e-06 in base, and 0.1"),
        ({"sliding_window": 4}, "sliding_window is not set in base, and 4"),
    ],
    "gemma 3": [
        ({"query_pre_attn_scalar": 2}, "text_config.query_pre_attn_scalar is 24 in base, and 2"),
        ({"layer_types": ["full_attention"] * 2}, "text_config.layer_types is"),
    ],
    "mixtral": [({"num_experts_per_tok": 1}, "num_experts_per_tok is 2 in base, and 1")],
}


@pytest.mark.parametrize("family", mostly_slow(OTHER_MEANINGS, quick=2))
def test_weights_of_the_same_shapes_that_mean_other_things_are_refused(project, refusal, family):
    _, base = save_family(family)
    for number, (fields, message) in enumerate(OTHER_MEANINGS[family]):
        other, tokens = edited(f"other{number}", **fields), list(range(10, 30))
        assert not torch.allclose(logits(stock(other)[1], tokens), logits(base, tokens), atol=1e-3)
        assert message in refusal(merge, "base", other)
    assert not list(Path().glob("*merged*"))


@pytest.mark.parametrize("family", mostly_slow(["qwen 2.5", "mixtral", "gemma 4"]))
def test_fields_that_leave_the_logits_alone_do_not_stop_a_merge(project, family):
    _, base = save_family(family)
    fields = {"dtype": "float16", "transformers_version": "4.40.0", "use_cache": False, "attention_dropout": 0.1}
    fields |= {"_name_or_path": "lab/other", "eos_token_id": [3, 4], "initializer_range": 1.0, "unsloth_fixed": True}
    fields |= {"max_position_embeddings": 64, "max_window_layers": 1, "router_aux_loss_coef": 0.5, "head_dim": 16}
    if family != "gemma 4":  # as transformers 4 wrote it
        fields |= {"rope_parameters": None, "rope_theta": int(base.config.rope_parameters["rope_theta"])}
    other, tokens = edited("other", **fields), list(range(10, 30))
    for model in (stock(other)[1], merge("base", other)[1]):
        torch.testing.assert_close(logits(model, tokens), logits(base, tokens))


def test_a_template_whose_tokens_the_first_model_lacks_is_refused(project, refusal):
    tokenizer, _ = save_base()
    Path("base/chat_template.jinja").unlink()
    shutil.copytree("base", "chat")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHAT_ML
    tokenizer.save_pretrained("chat")
    assert "needs the token <|im_start|>" in refusal(merge, "base", "chat")


def test_the_card_of_a_merge_opens_a_text_with_the_token_of_training(bilingual):
    save_base()
    Path("base/chat_template.jinja").unlink()
    bilingual.train("data.language_tokens=true", "training.save_steps=2")
    shutil.copytree("out/checkpoint-2", "copied")
    merge("copied", "out")
    assert "start = '<|lang:km|>'" in Path("merged/README.md").read_text()
