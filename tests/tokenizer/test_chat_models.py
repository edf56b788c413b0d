"""The tokens around plain text under a chat model, and tokenizers that transformers would load with other ids."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from open_llama import MixtureLoader, load_config
from open_llama.tokenizer.documents import DocumentTokens
from tests.support import WHOLE_DOCUMENTS, documents, ids, naive_scores, tool
from tests.support.bases import from_sentencepiece, prose
from tests.support.families import chat_tokenizer, save_family, stock
from tests.support.runs import go_back

END = "<|endoftext|>"


@pytest.fixture
def smol(project):
    """Like SmolLM2-Instruct, whose BOS and EOS are the markers of a turn."""
    save_family("llama 3", tokenizer=chat_tokenizer("smollm"))
    project.source("en", prose("en", 40), validation=prose("validation", 3))
    project.config.update(model="base", tokenizer=None)
    project.training["save_steps"] = 2
    return project


def controls(rows):
    """The control tokens among the inputs, and among the targets."""
    added = AutoTokenizer.from_pretrained("base").added_tokens_decoder
    keys = ("input_ids", "shift_labels")
    return tuple({added[i].content for row in rows for i in row[key] if i in added} for key in keys)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("smollm", (END, END)), ("qwen2", (END, END)), ("llama3", ("<|begin_of_text|>", END)), ("gemma", ("<s>", "</s>"))],
)
def test_plain_text_gets_no_marker_of_a_turn(kind, expected):
    assert DocumentTokens.for_plain_text(chat_tokenizer(kind)) == expected


def test_llama_2_keeps_the_tokens_that_it_uses_for_turns_and_texts_alike():
    tokenizer = chat_tokenizer("llama2")
    tokenizer.chat_template = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}"
    assert DocumentTokens.for_plain_text(tokenizer) == ("<s>", "</s>")


@pytest.mark.parametrize(
    ("overrides", "start", "end"),
    [
        ([], END, END),
        (["data.document_tokens.start=<|im_end|>"], "<|im_end|>", END),
        (["data.version=2"], "<|im_start|>", "<|im_end|>"),
    ],
)
def test_rows_scores_and_a_resume_have_the_same_tokens(smol, overrides, start, end):
    assert controls(smol.preview(3, *overrides)) == ({start}, {end})
    smol.train(*overrides)
    tokenizer, model = stock("out")
    expected = naive_scores(model, tokenizer, prose("validation", 3), 32, tokenizer.convert_tokens_to_ids(start))
    assert smol.metrics("eval_loss")[-1]["eval_loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert smol.evaluate("model=out")["eval_loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<|im_start|>", "<|im_end|>")
    unbroken = Path("out/model.safetensors").read_bytes()
    go_back("out", 2)
    smol.train(*(each for each in overrides if "version" not in each))
    assert Path("out/model.safetensors").read_bytes() == unbroken


def test_other_tokens_are_refused_if_unknown_or_if_the_run_has_begun(smol, refusal):
    assert f"did you mean {END}?" in refusal(smol.train, "data.document_tokens.end=<|endoftxt|>")
    state = MixtureLoader(load_config(smol.path)).state_dict()
    with pytest.raises(ValueError, match="document_tokens: has changed"):
        MixtureLoader(load_config(smol.path, ["data.document_tokens.end=<|im_end|>"])).load_state_dict(state)
    smol.train()
    assert "data.document_tokens.end: is <|im_end|>" in refusal(smol.train, "data.document_tokens.end=<|im_end|>")


@pytest.mark.parametrize("overrides", [[], ["data.language_tokens=true"]])
def test_a_conversation_keeps_every_marker(smol, overrides):
    messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "or"}]
    smol.data["sources"] = {"chat": {"files": smol.file("chat.jsonl", json.dumps({"messages": messages}).encode())}}
    [row, *_] = smol.preview(1, "data.sources.chat.text_field=messages", *WHOLE_DOCUMENTS, *overrides)
    tokenizer = AutoTokenizer.from_pretrained("base")
    expected = ids(tokenizer, tokenizer.apply_chat_template(messages, tokenize=False) + END)
    assert row["shift_labels"][: len(expected) + 1] == [*expected, -100]


@pytest.mark.parametrize("made_under", ["data.version=2", "data.version=3"])
def test_a_token_folder_gets_the_runs_tokens_whichever_it_was_made_with(smol, made_under):
    tool("prepare", smol.path, made_under, "--output=data", "corpus.jobs.tasks=1")
    smol.data["sources"] = {"en": {"tokens": "data/tokens/en/train"}}
    rows, earlier = smol.preview(6), smol.preview(6, "data.version=2")
    assert (controls(rows), controls(earlier)) == (({END}, {END}), ({"<|im_start|>"}, {"<|im_end|>"}))
    assert [row["position_ids"] for row in rows] == [row["position_ids"] for row in earlier]


def test_a_unigram_tokenizer_that_names_llamas_class_keeps_its_ids(project):
    Path("t5").mkdir()
    from_sentencepiece("unigram", prose("base", 200), Path("t5")).save_pretrained("unigram")
    Path("unigram/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text = prose("unseen", 1)[0]
    expected = Tokenizer.from_file("unigram/tokenizer.json").encode(text, add_special_tokens=False).ids
    assert ids(AutoTokenizer.from_pretrained("unigram"), text) != expected
    project.source("en", [text])
    project.config["tokenizer"] = "unigram"
    assert project.preview(1, *WHOLE_DOCUMENTS)[0]["shift_labels"][: len(expected)] == expected
    project.train()
    assert ids(AutoTokenizer.from_pretrained("out"), text) == expected


def test_qwen2_from_scratch_loads_with_the_ids_that_it_was_trained_on_or_is_refused(project, refusal):
    project.source("x", documents("x", 100))
    project.config["model"]["config"] |= {"model_type": "qwen2", "num_key_value_heads": 2}
    assert "as Qwen2Tokenizer, which gives other ids" in refusal(project.train)
    assert not project.output.exists()
    project.config["tokenizer"] = {"train": {"vocab_size": 400}}
    project.train()
    tokenizer, model = stock("out")
    assert len(tokenizer) == model.config.vocab_size == 400
    for row in project.preview(1, *WHOLE_DOCUMENTS, "training.output_dir=other"):
        tokens = row["shift_labels"][: row["shift_labels"].index(tokenizer.eos_token_id)]
        assert ids(tokenizer, tokenizer.decode(tokens)) == tokens


def test_a_qwen2_run_from_before_that_check_resumes_with_its_own_ids(project, monkeypatch):
    monkeypatch.setattr("open_llama.tokenizer.loading.RunTokenizer.check_stock_loading", lambda *_: None)
    project.source("x", documents("x", 100))
    project.config["model"]["config"] |= {"model_type": "qwen2", "num_key_value_heads": 2}
    project.train("training.save_steps=2")
    shutil.copytree("out", "unbroken")
    go_back("out", 2)
    project.train("training.save_steps=2")
    assert Path("out/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()
