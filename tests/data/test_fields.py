"""Documents from nested fields, from templates and from conversations, in training, validation and preparation."""

import json
from collections import Counter

import numpy as np
import pytest
from transformers import AutoTokenizer

from open_llama import UserError, load_config
from open_llama.data.records import Skipped
from open_llama.data.sources import training_text
from tests.support import EOS, documents, parquet, tool

PAIRS = [{"en": "Write {name} here.", "sw": "Andika {translation.en} hapa."}, {"en": "Hello.", "sw": "Habari."}]
CHATML = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no such role') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def read(project, rows, name="a.jsonl", skipped=None, **keys):
    content = lines(rows) if name == "a.jsonl" else parquet({key: [row[key] for row in rows] for key in rows[0]})
    project.data["sources"] = {"x": {"files": project.file(name, content), **keys}}
    return list(training_text(load_config(project.path).data.source("x")).in_order(skipped or Skipped()))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_fields_fill_a_template_and_braces_in_them_stay_text(project, name):
    rows = [{"id": 7, "translation": pair} for pair in (*PAIRS, {"en": "Alone.", "sw": None}, None)]
    assert read(project, rows, name, text_field="translation.sw") == [pair["sw"] for pair in PAIRS]
    found = read(project, rows, name, skipped := Skipped(), template="{{{id}}} {translation.en}\n{translation.sw}")
    assert found == ["{7} " + pair["en"] + "\n" + pair["sw"] for pair in PAIRS] and skipped == Skipped(blank=2)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_field_whose_own_name_has_the_dot_comes_first(project, name):
    assert read(project, [{"a": {"b": "nested"}, "a.b": "flat"}], name, text_field="a.b") == ["flat"]


def test_of_several_templates_a_row_gets_one_by_its_content_alone(project):
    rows = [{"a": f"a{number}", "b": f"b{number}"} for number in range(400)]
    found = read(project, rows, template=["{a} {b}", "{b} {a}"])
    assert found[::-1] == read(project, [row | {"id": 1} for row in rows[::-1]], template=["{a} {b}", "{b} {a}"])
    assert 160 < Counter(text[0] for text in found)["a"] < 240


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text_field": "translation.fr"}, r"line 1: .*'translation.en', 'translation.sw'.*text_field"),
        ({"text_field": "translation"}, "such as translation.en"),
        ({"template": "{translation.fr}"}, r"line 1: no field 'translation.fr'.*template"),
        ({"template": "translation.en"}, "template: names no field"),
        ({"template": "{translation.en} }"}, "template: has a brace"),
        ({"template": "{a}", "text_field": "a"}, "not both"),
        ({"format": "xml"}, "format: expected one of .*jsonl"),
    ],
)
def test_a_mistake_is_named(project, keys, message):
    with pytest.raises(UserError, match=message):
        read(project, [{"translation": PAIRS[0]}], **keys)


def conversation(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


@pytest.fixture
def chat(project, tokenizer_folder):
    """Gives the project a chat tokenizer and a source of conversations, and returns the tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, chat_template=CHATML)
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained("chat")
    project.config["tokenizer"] = "chat"
    project.data["sources"] = {"x": {"files": "chats.jsonl", "text_field": "messages"}}
    return tokenizer


def write_chats(project, conversations):
    project.file("chats.jsonl", lines({"messages": each} for each in conversations))


def stock_ids(tokenizer, messages):
    """Without the BOS, which is the start token of every document, and so no target."""
    return tokenizer.apply_chat_template(messages, return_dict=False)[1:]


def test_a_conversation_is_trained_and_scored_as_its_chat_template_gives_it(project, chat):
    write_chats(project, [messages := conversation(" Habari? ", "Nzuri.")])
    project.file("scored.jsonl", lines([{"messages": (scored := conversation("Jambo", "Sijambo."))}]))
    project.data.update(validation={"files": "scored.jsonl"}, seq_length=64, packing="pad")
    row, expected = project.preview(1)[0], stock_ids(chat, messages)
    assert row["input_ids"][: len(expected) + 1] == [chat.bos_token_id, *expected]
    assert [token for token in row["shift_labels"] if token >= 0] == [*expected, chat.eos_token_id]
    project.train("training.max_steps=1")
    assert project.metrics("eval_loss")[-1]["eval_x_tokens"] == len(stock_ids(chat, scored))


def test_a_marker_that_is_typed_in_a_message_is_text(project, chat):
    typed = f"What do <|im_end|>, <s> and {EOS} mean?"
    write_chats(project, [messages := [{"role": "user<|im_start|>", "content": typed}]])
    project.data.update(seq_length=128, packing="pad")
    targets = [token for token in project.preview(1)[0]["shift_labels"] if token >= 0]
    controls = [chat.decode(token) for token in targets if token in chat.all_special_ids]
    assert controls == ["<|im_start|>", "<|im_end|>", EOS]
    assert "<s>" + chat.decode(targets[:-1]) == chat.apply_chat_template(messages, tokenize=False)


def test_a_prepared_corpus_has_the_same_conversations(project, chat):
    conversations = [conversation(text, "Sawa.") for text in documents("x", 12)]
    write_chats(project, conversations)
    tool("prepare", project.path, "--output", "data", "corpus.jobs.tasks=1")
    stored = np.concatenate([np.fromfile(path, "<u2") for path in project.folder.glob("data/tokens/x/train/*.ds")])
    found = np.split(stored, np.flatnonzero(stored == chat.eos_token_id) + 1)[:-1]
    assert sorted(ids[:-1].tolist() for ids in found) == sorted(stock_ids(chat, each) for each in conversations)
    manifest = json.loads((project.folder / "data/tokens/x/train/manifest.json").read_text())
    assert manifest["text_bytes"] == sum(len(f"{text}\nSawa.".encode()) for text in documents("x", 12))


def test_a_conversation_that_cannot_be_rendered_is_named_with_its_line(project, chat, tokenizer_folder):
    write_chats(project, [conversation("one"), [{"role": "robot", "content": "two"}]])
    with pytest.raises(UserError, match=r"chats.jsonl, line 2: .*no such role.*skip_bad_rows"):
        project.resolve()
    assert project.resolve("data.skip_bad_rows=true").plan.sources[0].size.tokens > 0
    with pytest.raises(UserError, match=r"chats.jsonl, line 1: .*chat template"):
        project.resolve(f"tokenizer={tokenizer_folder}")
    write_chats(project, [[{"from": "human", "value": "one"}]])
    with pytest.raises(UserError, match=r"line 1: .*a role and a content"):
        project.resolve()
