"""The tokens around plain text under a chat model, and tokenizers that transformers would load with other ids."""

import json
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from open_llama import MixtureLoader, load_config
from open_llama.tokenizer.delimiters import DocumentTokens
from tests.support import WHOLE_DOCUMENTS, documents, ids, naive_scores, tool
from tests.support.bases import from_sentencepiece, khmer, prose
from tests.support.families import chat_tokenizer, save_family, stock
from tests.support.runs import go_back, in_an_earlier_sweep

END = "<|endoftext|>"
TURN_MARKERS = "data.document_tokens={start: <|im_start|>, end: <|im_end|>}"  # as the releases before 69585a7 had it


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
        ([TURN_MARKERS], "<|im_start|>", "<|im_end|>"),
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
    smol.train(*overrides)
    assert Path("out/model.safetensors").read_bytes() == unbroken


@pytest.mark.parametrize("override", ["data.document_tokens.start=<|im_start|>", TURN_MARKERS])
def test_the_tokens_that_a_model_was_trained_with_follow_it_through_every_tool(smol, override):
    smol.train(override, "lora.r=2")
    if override == TURN_MARKERS:  # as those releases saved it
        shutil.copy("base/tokenizer_config.json", "out")
    tool("export", "out", "--output=plain")
    tool("merge", "out", "plain", "--output=mean")
    smol.source("km", khmer("km", 30))
    tool("tokenizer", "extend", smol.path, "model=mean", "--languages=km", "--new-tokens=5", "--output=extended")
    tokenizer, model = stock("plain")
    expected = naive_scores(model, tokenizer, prose("validation", 3), 32, tokenizer.bos_token_id)["loss"]
    for folder in ("plain", "mean"):
        smol.output, smol.training["output_dir"] = smol.folder / f"of-{folder}", f"of-{folder}"
        assert smol.evaluate(f"model={folder}")["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert controls(smol.preview(3, "model=extended"))[0] == {"<|im_start|>"}
    assert controls(smol.preview(3, "model=extended", f"data.document_tokens.start={END}"))[0] == {END}


def chat_source(project):
    messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "or"}]
    file = project.file("chat.jsonl", (json.dumps({"messages": messages}) + "\n").encode() * 20)
    project.data["sources"]["chat"] = {"files": file, "text_field": "messages"}
    return messages


def test_a_chat_models_cards_begin_a_prompt_as_training_did_under_language_tokens(smol):
    chat_source(smol)
    smol.data |= {"language_tokens": True, "sources": {"chat": smol.data["sources"]["chat"]}}
    smol.train()
    tool("merge", "out", "base", "--output=blend")
    trained = smol.preview(1, *WHOLE_DOCUMENTS, "training.output_dir=other")[0]["input_ids"][:4]
    for folder in ("out", "blend"):
        card, names = Path(folder, "README.md").read_text(), {}
        exec(card.split("```python")[1].split("```")[0].replace("PATH_OF_THIS_FOLDER", folder), names)
        assert names["inputs"]["input_ids"][0, :4].tolist() == trained
        assert f"prefix_token_id={trained[0]}" in card


def test_conversations_that_were_rendered_otherwise_do_not_pass_in_silence(smol, capsys):
    chat_source(smol)
    tool("prepare", smol.path, "--output=data", "corpus.jobs.tasks=1")
    state = MixtureLoader(load_config(smol.path)).state_dict()
    template = Path(shutil.copytree("base", "other"), "chat_template.jinja")
    template.write_text(template.read_text().replace("m.role", "m.role | upper"))
    with pytest.raises(ValueError, match="chat template: has changed"):
        MixtureLoader(load_config(smol.path, ["model=other"])).load_state_dict(state)
    tool("prepare", smol.path, "model=other", "--output=data", "corpus.jobs.tasks=1")
    assert "keeps its chat template" in capsys.readouterr().err
    for override, warned in (
        ("model=base", []),
        ("tokenizer=other", ["chat"]),
        ("data.document_tokens.start=<|im_start|>", ["chat"]),
    ):
        tool("preview", "data/run.yaml", override)
        assert re.findall(r"(\w+)/train: its conversations were rendered", capsys.readouterr().err) == warned


def test_other_tokens_are_refused_if_unknown_or_if_the_run_has_begun(smol, refusal):
    assert f"did you mean {END}?" in refusal(smol.train, "data.document_tokens.end=<|endoftxt|>")
    state = MixtureLoader(load_config(smol.path)).state_dict()
    with pytest.raises(ValueError, match="document_tokens: has changed"):
        MixtureLoader(load_config(smol.path, ["data.document_tokens.end=<|im_end|>"])).load_state_dict(state)
    smol.train()
    assert "data.document_tokens.end: is <|im_end|>" in refusal(smol.train, "data.document_tokens.end=<|im_end|>")


@pytest.mark.parametrize("overrides", [[], ["data.language_tokens=true"]])
def test_a_conversation_keeps_every_marker(smol, overrides):
    messages = chat_source(smol)
    [row, *_] = smol.preview(1, "data.sources.en=null", *WHOLE_DOCUMENTS, *overrides)
    tokenizer = AutoTokenizer.from_pretrained("base")
    expected = ids(tokenizer, tokenizer.apply_chat_template(messages, tokenize=False) + END)
    assert row["shift_labels"][: len(expected) + 1] == [*expected, -100]


@pytest.mark.parametrize("made_under", [[TURN_MARKERS], []])
def test_a_token_folder_gets_the_runs_tokens_whichever_it_was_made_with(smol, made_under):
    tool("prepare", smol.path, *made_under, "--output=data", "corpus.jobs.tasks=1")
    smol.data["sources"] = {"en": {"tokens": "data/tokens/en/train"}}
    rows, earlier = smol.preview(6), smol.preview(6, f"training.output_dir={in_an_earlier_sweep(smol)}")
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
    monkeypatch.setattr("open_llama.tokenizer.run_tokenizer.RunTokenizer.check_stock_loading", lambda *_: None)
    project.source("x", documents("x", 100))
    project.config["model"]["config"] |= {"model_type": "qwen2", "num_key_value_heads": 2}
    project.train("training.save_steps=2")
    shutil.copytree("out", "unbroken")
    go_back("out", 2)
    project.train("training.save_steps=2")
    assert Path("out/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()
