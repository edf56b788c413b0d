"""A continued model stops at the token that ended its documents, and still at those of its base."""

import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import GenerationConfig

from tests.support import mostly_slow, tool
from tests.support.families import save_family, stock
from tests.support.llama_cpp import served
from tests.support.runs import go_back


@pytest.fixture
def continued(bilingual):
    """The ids at which the model is to stop. Its base has three of them, as Llama 3 has."""
    tokenizer, _ = save_family("llama 3")
    own = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|im_start|>", "<|begin_of_text|>"])
    GenerationConfig(eos_token_id=own).save_pretrained("base")
    bilingual.data["document_tokens"] = {"end": "~"}
    bilingual.training.update(max_steps=2, save_steps=1, eval_strategy="no", eval_on_start=False)
    return [*own, tokenizer.convert_tokens_to_ids("~")]


def stops(folder):
    return GenerationConfig.from_pretrained(folder).eos_token_id


def generated(model, token, **options):
    """What the model generates if it favours this token."""
    bias = [[[token], 100.0]]
    return model.generate(torch.tensor([[5]]), max_new_tokens=3, sequence_bias=bias, **options)[0, 1:].tolist()


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_checkpoints_the_final_model_its_export_and_its_merges_stop(bilingual, continued, lora):
    bilingual.config["lora"] = lora
    bilingual.train()
    tool("export", "out/checkpoint-1", "--output=plain")
    tool("merge", "base", "out", "--output=merged")
    for folder in ("out/checkpoint-1", "out", "plain", "merged"):
        assert stops(folder) == continued
    assert generated(stock("plain")[1], continued[-1]) == continued[-1:]
    example = re.search(r"```python\n(.*?)```", ModelCard.load("out/README.md").text, re.DOTALL)[1]
    *loading, last = example.replace("PATH_OF_THIS_FOLDER", "out").splitlines()
    call = re.search(r"model\.generate\(.*?(?=\))", last)[0] + f", sequence_bias=[[[{continued[-1]}], 100.0]])"
    exec("\n".join([*loading, f"result = {call}"]), names := {})
    assert names["result"].shape[1] == names["inputs"]["input_ids"].shape[1] + 1


@pytest.mark.parametrize("lora", mostly_slow([None, {"r": 2}], quick=0))
def test_a_run_that_was_saved_without_the_token_gains_it(bilingual, continued, lora):
    bilingual.config["lora"] = lora
    bilingual.train()
    go_back("out", 1)
    for name in ("checkpoint-1/generation_config.json", "checkpoint-1/checkpoint.json", "generation_config.json"):
        Path("out", name).unlink(missing_ok=True)
    if not lora:
        GenerationConfig(eos_token_id=continued[:-1]).save_pretrained("out/checkpoint-1")
    tool("export", "out/checkpoint-1", "--output=plain")
    bilingual.train()
    assert stops("out") == stops("plain") == continued


@pytest.mark.slow
def test_a_base_without_generation_settings_keeps_the_stop_token_of_its_config(bilingual, continued):
    Path("base/generation_config.json").unlink()
    bilingual.train("lora.r=2")
    tool("merge", "base", "out", "--output=merged")
    model = stock("merged")[1]
    assert stops("out") == stops("merged") == [continued[0], continued[-1]]
    assert generated(model, continued[-1]) == continued[-1:]


def test_llama_cpp_stops_at_each(bilingual, continued):
    bilingual.train()
    tool("export", "out", "--output=plain", "--gguf")
    with served("plain/model.gguf") as ask:
        for token in (*continued, 70):
            reply = ask("completion", prompt=[5], n_predict=3, temperature=0, logit_bias=[[token, 100]])
            assert reply["stop_type"] == ("eos" if token in continued else "limit")
