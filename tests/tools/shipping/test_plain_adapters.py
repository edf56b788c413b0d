"""Adapters that peft alone has made are exported and merged, and give the logits that peft gives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import ids, mostly_slow, tool
from tests.support.bases import contents, khmer, prose, save_base
from tests.support.families import CHAT_ML, FAMILIES, logits, save_family, stock
from tests.support.hub_server import TOKEN
from tests.support.llama_cpp import served

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.filterwarnings("ignore::UserWarning")]

ENDS = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapt(config=None, more_rows=0, kind=AutoModelForCausalLM, saving=None, **lora):
    """Save an adapter with random values as `adapter`, and return what peft loads from there onto the base."""

    def base():
        torch.manual_seed(1)
        model = kind.from_pretrained("base", dtype=torch.float32)
        if more_rows:
            model.resize_token_embeddings(model.config.get_text_config().vocab_size + more_rows, mean_resizing=False)
        return model

    config = config or LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM", "target_modules": "all-linear", **lora})
    adapted = get_peft_model(base(), config)
    for weight in adapted.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained("adapter", **saving or {})
    return PeftModel.from_pretrained(base(), "adapter")


def assert_same_logits(folder, adapted):
    tokens = list(range(adapted.config.get_text_config().vocab_size))[::-1][:500]
    torch.testing.assert_close(logits(stock(folder)[1], tokens), logits(adapted, tokens), atol=2e-4, rtol=0)


def export(*arguments):
    tool("export", "adapter", "--output=plain", *arguments)
    return stock("plain")


# The base's fields, and the arguments of `adapt`.
CASES = {
    "rsLoRA with patterns": ({}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
    "more rows, tied": (TIED, {"more_rows": 3}),
    "fewer rows": ({}, {"more_rows": -3}),
    "a tied head": (TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "PiSSA": ({}, {"init_lora_weights": "pissa"}),
    "more rows": ({}, {"more_rows": 3}),
    "more rows and a bias": ({"model_type": "phi"}, {"more_rows": 3}),
    "more rows, saved whole": ({}, {"more_rows": 3, "modules_to_save": ENDS}),
    "more rows, adapted": ({}, {"more_rows": 3, "target_modules": ENDS}),
    "more rows, trained": (TIED, {"more_rows": 3, "trainable_token_indices": [5, 355, 356]}),
    "fewer rows, tied": (TIED, {"more_rows": -3, "modules_to_save": ENDS}),
    "DoRA": ({}, {"use_dora": True}),
    "DoRA on tied embeddings": (TIED, {"use_dora": True, "target_modules": ["embed_tokens", "o_proj"]}),
    "OLoRA": ({}, {"init_lora_weights": "olora"}),
    "MiCA": ({}, {"init_lora_weights": "mica"}),
    "KaSA": ({}, {"kasa_config": {"beta": 1e-4}}),
    "Conv1D": ({"model_type": "gpt2"}, {"bias": "all"}),
    "Conv1D with DoRA and more rows": ({"model_type": "gpt2"}, {"use_dora": True, "more_rows": 2}),
    "Pythia with more rows": ({"model_type": "gpt_neox"}, {"more_rows": 2, "bias": "lora_only"}),
    "lora_bias": ({"model_type": "phi"}, {"lora_bias": True}),
    "tied embeddings": (TIED, {"target_modules": ["embed_tokens"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a tied head, saved whole": (TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "tied embeddings, saved whole": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved whole and kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "trained tokens": ({}, {"trainable_token_indices": {"embed_tokens": [1, 7], "lm_head": [9]}}),
    "one layer, no task": ({}, {"target_modules": ["q_proj"], "layers_to_transform": [1], "task_type": None}),
    "a pickle": ({}, {"saving": {"safe_serialization": False}, "lora_dropout": 0.5}),
    "IA3": ({}, {"config": IA3Config(task_type="CAUSAL_LM")}),
}


@pytest.mark.parametrize("case", mostly_slow(CASES, quick=5))
def test_the_export_has_the_logits_of_peft(case):
    fields, arguments = CASES[case]
    tokenizer, base = save_base(**fields)
    base.to(torch.bfloat16).save_pretrained("base")
    adapted, before = adapt(**arguments), contents("base")
    assert export()[0].get_vocab() == tokenizer.get_vocab()
    assert_same_logits("plain", adapted)
    assert contents("base") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        *((family, {}) for family in FAMILIES if family not in ("gemma 4", "mistral 3")),
        ("mixtral", EXPERTS),
        ("qwen 3 moe", EXPERTS | {"modules_to_save": ["gate"]}),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
        ("gemma 3", {"target_modules": ["embed_tokens", "q_proj", "patch_embedding"], "more_rows": 2}),
        (
            "gemma 4",
            {"target_modules": r".*language_model.*q_proj", "more_rows": -2, "saving": {"save_embedding_layers": True}},
        ),
        ("gemma 4", {"target_modules": r".*language_model.*_proj"}),
        ("gemma 3", {"more_rows": 2, "trainable_token_indices": [385, 386]}),
        ("qwen 3.5", {"kind": AutoModelForImageTextToText}),
        ("qwen 3.5", {"more_rows": -100, "modules_to_save": ENDS}),
        ("mistral 3", {"kind": AutoModelForImageTextToText}),
    ],
)
def test_each_family(family, arguments):
    save_family(family)
    adapted = adapt(**arguments)
    export()
    assert_same_logits("plain", adapted)


def test_it_takes_what_it_lacks_from_its_base_and_merges_like_its_export():
    tokenizer, base = save_family("llama 3")
    adapted = adapt()
    tool("merge", "adapter", "base", "--weights", 0.75, 0.25, "--output=merged")
    whole = adapted.merge_and_unload().state_dict()
    expected = {key: 0.75 * whole[key] + 0.25 * weight for key, weight in base.state_dict().items()}
    torch.testing.assert_close(dict(stock("merged")[1].state_dict()), expected)
    shutil.move("base", "moved")
    export("--base=moved")
    for folder in ("merged", "plain"):
        own, model = stock(folder)
        assert own.chat_template == tokenizer.chat_template and Path(folder, "LICENSE").exists()
        assert model.generation_config.to_diff_dict() == base.generation_config.to_diff_dict()
        card = ModelCard.load(f"{folder}/README.md").data
        assert (card.library_name, card.license_name) == ("transformers", "tiny-licence")


def test_its_own_tokenizer_brings_new_tokens_and_a_stop_token():
    tokenizer, base = save_base()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template, new = CHAT_ML, [len(tokenizer) - 2, len(tokenizer) - 1]
    rows = dict.fromkeys(ENDS, new)
    adapted = adapt(more_rows=2, trainable_token_indices=rows, saving={"save_embedding_layers": False})
    tokenizer.save_pretrained("adapter")
    base.config.save_pretrained("adapter")  # as some trainers do
    own, model = export()
    assert_same_logits("plain", adapted)
    assert own.get_vocab() == tokenizer.get_vocab() and own.chat_template == CHAT_ML
    assert model.generation_config.eos_token_id == [base.config.eos_token_id, tokenizer.eos_token_id]


@pytest.mark.slow
def test_llama_cpp_has_the_logits_of_peft():
    tokenizer, _ = save_family("llama 3")
    adapted, tokens = adapt(more_rows=2, use_dora=True), ids(tokenizer, prose("unseen", 1)[0])
    export("--gguf")
    with served("plain/model.gguf") as ask:
        reply = ask("completion", prompt=tokens, n_predict=1, n_probs=20, temperature=0, grammar='root ::= "a"')
    best = reply["completion_probabilities"][0]["top_logprobs"]
    expected = logits(adapted, tokens)[-1].log_softmax(0)[[each["id"] for each in best]]
    torch.testing.assert_close(torch.tensor([each["logprob"] for each in best]), expected, atol=0.02, rtol=0)


@pytest.mark.slow
def test_an_adapter_on_the_hub_gets_the_revision_of_its_base_that_it_names(forks):
    save_base()
    adapted = adapt()
    save_base(folder="later", texts=khmer("later", 200), seed=1)
    file = Path("adapter/adapter_config.json")
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "lab/base", "revision": "v1"})
    )
    uploads = "from huggingface_hub import *\ncreate_repo('lab/base'), create_repo('lab/adapter')\n"
    uploads += "upload_folder(repo_id='lab/base', folder_path='base'), create_tag('lab/base', tag='v1')\n"
    uploads += "upload_folder(repo_id='lab/base', folder_path='later')\n"
    uploads += "upload_folder(repo_id='lab/adapter', folder_path='adapter')"
    forks.run("export", "lab/adapter", "--output=plain", module="data_tools", env={"HF_TOKEN": TOKEN}, before=uploads)
    assert stock("plain")[0].get_vocab() == stock("base")[0].get_vocab()
    assert_same_logits("plain", adapted)


@pytest.mark.slow
def test_it_is_scored_and_trained_further_like_its_export(bilingual):
    save_base()
    adapt(more_rows=2)
    export()
    losses = [bilingual.evaluate(f"model={name}", "tokenizer=base")["eval_loss"] for name in ("adapter", "plain")]
    bilingual.train("model=adapter", "tokenizer=base", "training.output_dir=further")
    assert [losses[0], bilingual.metrics("eval_loss", "further")[0]["eval_loss"]] == pytest.approx([losses[1]] * 2)


def test_what_does_not_fit_its_base_or_cannot_be_merged_is_refused(refusal):
    save_base()
    save_base(folder="shallow", num_hidden_layers=1)
    save_base(folder="deep", num_hidden_layers=3)
    adapt(target_modules=["q_proj"])
    assert "does not fit shallow: it has no layer for" in refusal(export, "--base=shallow")
    assert "does not fit deep: it lacks" in refusal(export, "--base=deep")
    file = Path("adapter/adapter_config.json")
    settings = json.loads(file.read_text())
    for fields, message in (
        ({"base_model_name_or_path": None}, "takes --base"),
        ({"base_model_name_or_path": "./gone"}, "takes --base"),
        ({"task_type": "SEQ_CLS"}, "is for SEQ_CLS"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens, which cannot be merged"),
    ):
        file.write_text(json.dumps(settings | fields))
        assert message in refusal(export)
    adapt(lora_bias=True)
    assert "the base layer has no bias" in refusal(export)
    adapt(PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "PROMPT_TUNING, which cannot be merged" in refusal(export)
    assert not list(Path().glob("*plain*"))
