"""No source trains on an exact copy of a scored document, and a series keeps its documents when a source joins."""

import json
import re

import pytest
from transformers import AutoTokenizer

from open_llama import UserError
from tests.support import documents, mostly_slow, texts_in, tool
from tests.support.corpora import datatrove
from tests.support.runs import history

SCORED, OTHERS = documents("scored", 12, words=(2, 6)), documents("other", 60, words=(2, 6))
LOOKALIKES = [text[:-1] + "A" for text in SCORED]
MIXED = sorted([*OTHERS, *SCORED[:5] * 2, *LOOKALIKES], key=lambda text: text[::-1])
FORMS = ("cached", "copied", "streamed", "folder", "folder without ends")


@pytest.fixture
def add(project, tokenizer_folder, request):
    """Adds a source in one of the forms."""
    project.data.update(packing="pad", seq_length=64)

    def added(name, texts, form, **keys):
        if form.startswith("folder"):
            options = {"eos_token": None} if "without" in form else {}
            folder = datatrove(f"{name}-tokens", tokenizer_folder, texts[:7], texts[7:], **options)
            project.data["sources"][name] = {"tokens": folder, **keys}
        else:
            project.source(name, texts, **keys)
        if form in ("copied", "streamed"):
            project.data["max_cached_bytes"] = 0
        if form == "streamed":
            request.getfixturevalue("no_copies")

    return added


def trained(project, tokenizer, source, *arguments):
    return texts_in([row for row in project.preview(60, *arguments) if row["source"] == source], tokenizer)


@pytest.mark.parametrize("validation", ["files", "tokens"])
@pytest.mark.parametrize("form", FORMS)
def test_copies_are_left_out_of_any_source_and_counted(
    project, tokenizer, tokenizer_folder, add, caplog, form, validation
):
    project.source("sw", ["text"], validation=SCORED, weight=1)
    if validation == "tokens":
        project.data["sources"]["sw"]["validation"] = {"tokens": datatrove("scored", tokenizer_folder, SCORED)}
    add("web", MIXED, form, weight=9)
    epoch = trained(project, tokenizer, "web")[:72]
    assert sorted(epoch) == sorted(OTHERS + LOOKALIKES)
    if form != "streamed":
        assert "exact copies of validation documents, and are left out: web (10)" in caplog.text
        size = json.loads(tool("plan", project.path, "--json"))["sizes"]["web"]
        assert size == pytest.approx(sum(len(ids) + 1 for ids in tokenizer(epoch)["input_ids"]), rel=0.01)


def test_a_stream_that_is_not_read_whole_counts_the_copies_that_it_passes(project, add, capsys):
    add("web", MIXED, "streamed", validation=SCORED)
    project.train("training.max_steps=10")
    assert project.metrics("loss")[-1]["validation_copies"] == 10
    assert re.search("step 10/10 .* copies of validation left out 10", capsys.readouterr().err)


def test_a_large_folder_leaves_out_the_copies_of_its_own_holdout(project, tokenizer, add, monkeypatch):
    monkeypatch.setattr("open_llama.data.holdout._DECODED_BYTES", 0)
    monkeypatch.setattr("open_llama.data.holdout._SCANNED_DOCUMENTS", 50)
    monkeypatch.setattr("open_llama.data.holdout._SCANNED_TOKENS", 100)
    add("x", OTHERS * 3, "folder", validation={"holdout": 0.1})
    scored = {tokenizer.decode(row["shift_labels"]) for row in project.resolve().validation}
    assert set(trained(project, tokenizer, "x")) == set(OTHERS) - scored != set(OTHERS)


def test_a_validation_document_beyond_the_limit_is_not_scored_and_so_is_trained(project, tokenizer, add):
    add("x", OTHERS + SCORED, "cached", validation=SCORED)
    assert set(trained(project, tokenizer, "x", "data.max_validation_documents=4")) == {*OTHERS, *SCORED[4:]}


@pytest.mark.parametrize("form", FORMS[:4])
def test_a_source_of_nothing_but_copies_is_refused(project, add, form):
    project.source("sw", ["text"], validation=SCORED)
    add("mirror", SCORED, form)
    with pytest.raises(UserError, match=r"data\.sources\.mirror: the source has no documents but copies of validation"):
        project.resolve()


@pytest.mark.parametrize("form", mostly_slow(FORMS[:4]))
def test_a_source_that_joins_is_scored_apart_and_neither_trains_on_the_others_documents(
    project, tokenizer, add, capsys, form
):
    first = documents("first", 6, words=(2, 6))
    add("web", MIXED, form, lang="sw", weight=1)
    project.source("news", ["text"], validation=first, lang="sw", weight=0.1)
    project.data["max_validation_documents"] = 6
    project.training.update(max_steps=2, learning_rate=0, eval_steps=2, save_steps=2)
    project.train()
    before = project.metrics("eval_loss")[-1]

    project.source("books", first + OTHERS[:9], validation=SCORED, lang="sw", weight=1)
    project.data["sources"] = dict(reversed(project.data["sources"].items()))
    project.training["max_steps"] = 4
    assert project.evaluate()["eval_sw_tokens"] == before["eval_sw_tokens"]
    capsys.readouterr()
    project.train()
    after, (printed, log) = project.metrics("eval_loss")[-1], capsys.readouterr()
    for key in ("eval_sw_tokens", "eval_sw_bpb", "eval_loss", "eval_macro_bpb"):
        assert after[key] == pytest.approx(before[key], abs=1e-5)
    assert after["eval_source_books_tokens"] == sum(map(len, tokenizer(SCORED[:6])["input_ids"]))
    assert "source_books" in printed and (form == "streamed" or ("books (6)" in log and "web (10)" in log))
    assert "books | " in (project.output / "README.md").read_text()

    rows = project.preview(60, "--start-step=4")
    assert set(texts_in(rows, tokenizer)) == {"text", *OTHERS, *LOOKALIKES}
    assert json.loads(tool("overlap", project.path, "--json"))["validation"].keys() == {"sw", "source_books"}
    again = project.evaluate()
    assert (again["eval_sw_bpb"], again["eval_source_books_bpb"]) == pytest.approx(
        (after["eval_sw_bpb"], after["eval_source_books_bpb"]), abs=1e-5
    )
    project.train("training.max_steps=6")
    assert history(project, "out")[-1]["eval_source_books_tokens"] == after["eval_source_books_tokens"]


def test_the_best_model_is_chosen_anew_when_a_language_joins_the_mean(project):
    project.source("en", documents("en", 50), validation=documents("held", 4))
    project.training.update(max_steps=6, eval_steps=2, save_steps=2, learning_rate=0.02)
    project.training.update(load_best_model_at_end=True, metric_for_best_model="macro_loss")
    project.train()
    project.source("km", ["ក"], validation=["ឃ្ញ" * 9])
    project.train("training.max_steps=8", "training.learning_rate=0")
    losses = [line["eval_macro_loss"] for line in project.metrics("eval_loss")]
    state = json.loads((project.output / "checkpoint-8/trainer_state.json").read_text())
    assert losses[-1] > losses[-2] and state["best_global_step"] == 8


@pytest.mark.parametrize("cached_bytes", [None, 0])
def test_conversations_that_a_token_folder_validates_on_are_not_trained_as_text(
    project, tokenizer_folder, cached_bytes
):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.chat_template = "{% for each in messages %}{{each.role}}: {{each.content}}{% endfor %}"
    tokenizer.save_pretrained("chat")
    project.config["tokenizer"] = str(project.folder / "chat")
    lines = [json.dumps({"messages": [{"role": "user", "content": text}]}) for text in SCORED + OTHERS]
    validation = {"tokens": datatrove("scored", project.folder / "chat", [f"user: {text}" for text in SCORED])}
    files = project.file("chats.jsonl", "\n".join(lines).encode())
    project.data.update(packing="pad", seq_length=64, max_cached_bytes=cached_bytes)
    project.data["sources"]["x"] = {"files": files, "text_field": "messages", "validation": validation}
    assert set(trained(project, tokenizer, "x")) == {f"user: {text}" for text in OTHERS}


def test_a_trained_tokenizer_learns_nothing_from_a_copy(project):
    project.source("sw", OTHERS, validation=[planted := "zqzq " * 200])
    project.source("web", [*documents("web", 200), planted])
    tool("tokenizer", "train", project.path, "--vocab-size=280", "--output=trained")
    assert not [piece for piece in AutoTokenizer.from_pretrained("trained").get_vocab() if "zq" in piece]
