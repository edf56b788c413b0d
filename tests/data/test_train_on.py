"""`train_on`: only replies, or some fields of a template, are targets."""

import itertools
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import EOS, WAYS, WHOLE_DOCUMENTS, documents, ids, lines, mostly_slow

# Written for these tests, each with a habit of published templates.
TEMPLATES = {
    "a marker ends each turn": "{% for m in messages %}<s>{{m.role}}\n{{m.content}}<e>\n{% endfor %}",
    "trims, and ends with EOS": (
        "{% for m in messages %}{% if m.role == 'user' %}[Q] {{m.content | trim}} [A]"
        "{% else %} {{m.content | trim}} {{eos_token}}{% endif %}{% endfor %}"
    ),
    "has no marker": "{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}",
    "drops earlier reasoning": (
        "{% for m in messages %}<s>{{m.role}}\n{% if loop.last and '</t>' not in m.content %}<t></t>{% endif %}"
        "{{m.content if loop.last else m.content.split('</t>')[-1]}}<e>\n{% endfor %}"
    ),
    "calls tools": (
        "{% for m in messages %}<s>{{m.role}}\n{% if m.tool_calls %}CALL {{m.tool_calls[0].name}}"
        "{% elif m.role == 'tool' and not loop.previtem.tool_calls %}{{raise_exception('no call')}}"
        "{% else %}{{m.content}}{% endif %}<e>\n{% endfor %}"
    ),
}


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


def with_template(project, name):
    tokenizer = AutoTokenizer.from_pretrained(project.config["tokenizer"])
    tokenizer.add_tokens(["<s>", "<e>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.save_pretrained(folder := project.folder / "chat")
    project.config["tokenizer"] = str(folder)
    return tokenizer


def targets_of(row, tokenizer):
    runs = itertools.groupby(row["shift_labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for trained, run in runs if trained]


CALL = [*chat("ka"), {"role": "assistant", "tool_calls": [{"name": "mi"}]}, {"role": "tool", "content": "su"}]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("a marker ends each turn", chat("ka", "ka", "<e>", "語 <e> lo"), ["ka<e>", "語 <e> lo<e>"]),
        ("a marker ends each turn", chat("ka", "", "lo"), ["<e>"]),
        ("a marker ends each turn", chat("ka"), []),
        ("trims, and ends with EOS", chat("ka", "lo\n", "mi", "\nne"), [f" lo {EOS}", f" ne {EOS}"]),
        ("has no marker", chat("ka", "lo\nuser: su", "mi", "ne"), [" lo\nuser: su", f" ne\n{EOS}"]),
        ("drops earlier reasoning", chat("ka", "<t>su</t>lo", "mi", "ne"), ["lo<e>", "ne<e>"]),
        ("drops earlier reasoning", chat("ka", "lo", "mi", "<t>su</t>ne"), ["lo<e>", "su</t>ne<e>"]),
        ("calls tools", [*CALL, {"role": "assistant", "content": "ne"}], ["CALL mi<e>", "ne<e>"]),
    ],
)
def test_only_replies_and_what_ends_them_are_targets(project, template, messages, expected):
    tokenizer = with_template(project, template)
    path = project.file("chat.jsonl", lines([{"messages": messages}, {"messages": chat("other", "ri")}]))
    project.data["sources"]["chat"] = {"files": path, "text_field": "messages"}
    plain, masked = (
        next(
            row
            for row in project.preview(1, *WHOLE_DOCUMENTS, *more)
            if "other" not in tokenizer.decode(row["input_ids"])
        )
        for more in ([], ["data.sources.chat.train_on=[assistant]"])
    )
    assert masked["input_ids"] == plain["input_ids"]
    assert all(
        label in (-100, whole) for label, whole in zip(masked["shift_labels"], plain["shift_labels"], strict=True)
    )
    assert targets_of(masked, tokenizer) == expected


@pytest.fixture
def parallel(project):
    pairs = [
        {"translation": {"en": en, "sw": sw}}
        for en, sw in zip(documents("en", 24, (1, 30)), documents("sw", 24, (1, 4)), strict=True)
    ]
    project.data["sources"]["pairs"] = {
        "files": project.file("pairs.jsonl", lines(pairs[:20])),
        "validation": {"files": project.file("held.jsonl", lines(pairs[20:]))},
        "template": "{translation.en}\n{translation.sw}",
        "train_on": ["translation.sw"],
    }
    return [each["translation"] for each in pairs]


@pytest.mark.parametrize("way", WAYS[:4])
def test_a_field_and_the_end_after_it_are_targets_however_the_source_is_read(
    project, parallel, read_as, tokenizer, way
):
    read_as(way)
    rows = project.preview(5, *WHOLE_DOCUMENTS, "data.global_batch_size=4")
    assert sorted(targets_of(row, tokenizer) for row in rows) == sorted([each["sw"] + EOS] for each in parallel[:20])
    assert project.resolve().validation.text_bytes["pairs"] == sum(len(each["sw"].encode()) for each in parallel[20:])


@pytest.mark.parametrize("way", mostly_slow(["prepared", "copied"]))
def test_replies_stay_the_targets_in_a_holdout(project, read_as, way):
    tokenizer = with_template(project, "a marker ends each turn")
    chats = [{"messages": chat(text, "lo mi")} for text in documents("chat", 30, (1, 5))]
    project.data["sources"]["chat"] = {"files": project.file("chat.jsonl", lines(chats)), "text_field": "messages"}
    project.data["sources"]["chat"].update(train_on="assistant", validation={"holdout": 0.3})
    read_as(way)
    assert all(targets_of(row, tokenizer) == ["lo mi<e>"] for row in project.preview(2, *WHOLE_DOCUMENTS))
    validation = project.resolve(*WHOLE_DOCUMENTS).validation
    assert set(validation.document_bytes) == {5}
    assert all(
        targets_of(each, tokenizer) == ["lo mi<e>"] for each in map(validation.__getitem__, range(len(validation)))
    )


def test_the_end_is_no_target_after_a_field_that_is_context(project, parallel, tokenizer):
    rows = project.preview(1, *WHOLE_DOCUMENTS, "data.sources.pairs.train_on=[translation.en]")
    assert all(targets_of(row, tokenizer)[0] in [each["en"] for each in parallel] for row in rows)


def stock_loss(model, rows, teacher=None):
    """The mean loss of the rows' targets, one document at a time."""
    total, count = 0, 0
    for row in rows:
        starts = [place for place, position in enumerate(row["position_ids"]) if position == 0]
        for first, end in itertools.pairwise([*starts, None]):
            inputs, labels = (torch.tensor([row[key][first:end]]) for key in ("input_ids", "shift_labels"))
            ours, real = model(inputs).logits.log_softmax(-1), labels != -100
            loss = torch.nn.functional.nll_loss(ours[real], labels[real], reduction="sum")
            if teacher:
                theirs = teacher(inputs).logits.log_softmax(-1)[real]
                loss = 0.4 * loss + 0.6 * (theirs.exp() * (theirs - ours[real])).sum()
            total, count = total + loss.item(), count + int(real.sum())
    return total / count


@pytest.mark.parametrize(
    ("model_type", "taught"), mostly_slow([("llama", True), ("bloom", False), ("bloom", True)], 2, several=True)
)
def test_the_loss_is_the_mean_over_the_targets_and_rows_without_any_do_no_harm(
    project, parallel, tokenizer, model_type, taught
):
    if model_type == "bloom":  # whose documents are unpacked
        project.config["model"]["config"] = {"model_type": "bloom", "hidden_size": 16, "n_layer": 1, "n_head": 2}
    project.data["seq_length"], project.training["per_device_train_batch_size"] = 16, 1
    project.train("training.output_dir=teacher", "training.max_steps=3")
    project.train("training.output_dir=start", "training.max_steps=1", "training.learning_rate=0")
    overrides = ["model=start", "training.max_steps=1", *["teacher={model: teacher, weight: 0.6}"] * taught]
    rows = project.preview(1, *overrides)
    assert any(set(row["shift_labels"]) == {-100} for row in rows)
    project.train(*overrides)
    start, teacher = (AutoModelForCausalLM.from_pretrained(each) for each in ("start", "teacher"))
    assert project.metrics("loss")[0]["loss"] == pytest.approx(
        stock_loss(start, rows, teacher if taught else None), rel=1e-5
    )

    scores = project.metrics("eval_loss")[0]
    assert scores["eval_pairs_tokens"] == sum(len(ids(tokenizer, each["sw"])) for each in parallel[20:])
    size = sum(len(each["sw"].encode()) for each in parallel[20:])
    assert scores["eval_pairs_bpb"] == pytest.approx(
        scores["eval_pairs_loss"] * scores["eval_pairs_tokens"] / math.log(2) / size
    )


def test_mistakes_are_named(project, parallel, refusal):
    assert "the template has no field translation.fr" in refusal(
        project.preview, 1, "data.sources.pairs.train_on=[translation.fr]"
    )
    with_template(project, "has no marker")
    project.data["sources"] = {"chat": {"files": project.file("chat.jsonl", lines([{"text": chat("ka", "lo")}]))}}
    assert "the roles of its messages are assistant, user" in refusal(
        project.preview, 1, "data.sources.chat.train_on=[gpt]"
    )
    project.source("chat", ["Plain text."], train_on=["assistant"])
    assert "train_on needs a list of messages or a template" in refusal(project.preview, 1)
