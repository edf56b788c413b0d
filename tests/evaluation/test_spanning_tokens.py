"""Items in which a token spans the context and a choice, against the stock model's likelihood of the whole text."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import ids, mostly_slow
from tests.support.bases import save_base

SYLLABLES = ["កា", "ខ្មែ", "រី", "です", "日本", "語", "ภา", "ษา", "ไทย"]
LENGTH = 48


def text(draw, least, most):
    """Nonsense in scripts without spaces between words. A few stand between phrases."""
    return "".join(draw.choices([*SYLLABLES, "ន ន"], k=draw.randint(least, most)))


def endings(draw, number):
    """A context that ends anywhere in a word, and choices of unequal length. Every sixth is longer than a row."""
    whole = text(draw, 70, 80) if number % 6 == 0 else text(draw, 4, 7)
    context = whole[: -draw.randint(1, 2)].rstrip()
    rest = whole.removeprefix(context)
    return [(context, choice) for choice in dict.fromkeys([rest, rest + text(draw, 1, 1), text(draw, 1, 2)])]


def beginnings(draw, number):
    """As in XWinograd, the contexts differ and what follows them is the same."""
    start, rest = text(draw, 1, 3), draw.choice(["本", "す", "ษา"]) + text(draw, 1, 2)
    return [(start + word, rest) for word in draw.sample(["日", "で", "ไทย"], 2)]


@torch.no_grad()
def naive(model, tokenizer, pairs):
    """For each choice: whether a token spans, the whole text's log-likelihood, and the scored part's with its bytes."""
    contexts = [ids(tokenizer, context) for context, _ in pairs]
    wholes = [tokenizer("".join(pair), add_special_tokens=False, return_offsets_mapping=True) for pair in pairs]
    heads = [whole.input_ids[:-1] for whole in wholes]
    spans = any(head[: len(context)] != context for context, head in zip(contexts, heads, strict=True))
    for pair, context, whole in zip(pairs, contexts, wholes, strict=True):
        tokens, offsets, first, start = whole.input_ids, whole.offset_mapping, len(context), len(pair[0])
        if spans:
            boundaries = [n for n in range(len(tokens)) if n == 0 or offsets[n - 1][1] <= offsets[n][0]]
            first = max(n for n in boundaries if all(each[:n] == tokens[:n] for each in contexts + heads))
            start = offsets[first][0]
        row = torch.tensor([tokenizer.bos_token_id, *tokens][-LENGTH - 1 :])
        each = model(row[None, :-1]).logits[0].double().log_softmax(-1)[range(len(row) - 1), row[1:]]
        yield spans, each.sum().item(), each[first - len(tokens) :].sum().item(), len("".join(pair)[start:].encode())


@pytest.mark.parametrize(
    ("kind", "form", "by_harness"),
    mostly_slow(
        [("gpt2", endings, False), ("llama2", endings, True), ("llama3", beginnings, True), ("llama2", endings, False)],
        quick=3,
        several=True,
    ),
)
def test_the_choice_with_the_likeliest_whole_text_wins(project, kind, form, by_harness):
    draw = random.Random(0)
    tokenizer, model = save_base(kind, [text(draw, 5, 30) for _ in range(200)], initializer_range=0.3)
    items, varied = [form(draw, number) for number in range(30)], int(form is endings)
    rows = [
        {"context": pairs[0][1 - varied], "choices": [pair[varied] for pair in pairs], "answer": number % 2}
        for number, pairs in enumerate(items)
    ]
    task = {"files": project.file("items.jsonl", "\n".join(map(json.dumps, rows)).encode())}
    if by_harness:
        keys = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": task["files"]}}}
        keys |= {"test_split": "test", "output_type": "multiple_choice", "target_delimiter": ""}
        fields = ("context", "answer") if form is endings else ("answer", "context")
        keys |= {"doc_to_text": fields[0], "doc_to_target": fields[1], "doc_to_choice": "choices"}
        task = {"lm_eval": project.file("quiz.yaml", json.dumps(keys).encode())}
    project.source("km", ["unused"])
    project.config.update(model="base", tokenizer=None, tasks={"quiz": task | {"lang": "km"}})
    scores = project.evaluate(f"data.seq_length={LENGTH}")

    sums = Counter()
    for pairs, row in zip(items, rows, strict=True):
        (spans, *_), wholes, parts, sizes = map(np.array, zip(*naive(model, tokenizer, pairs), strict=True))
        cut, answer = any(len(ids(tokenizer, "".join(pair))) > LENGTH for pair in pairs), row["answer"]
        ranked = parts if cut or (form is beginnings and not spans) else wholes
        by_bytes = parts / (sizes if spans else [len(choice.encode()) for choice in row["choices"]])
        sums.update(acc=int(ranked.argmax() == answer), acc_bytes=int(by_bytes.argmax() == answer), truncated=int(cut))
        sums.update(bits=-parts[answer] / math.log(2), bytes=sizes[answer], spans=int(spans))
    expected = {"acc": sums["acc"] / 30, "acc_bytes": sums["acc_bytes"] / 30, "truncated": sums["truncated"]}
    expected["answer_bits"] = sums["bits"] / sums["bytes"]
    assert {key: scores[f"eval_task_quiz_{key}"] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert sums["spans"] > 5 and (sums["truncated"] or form is beginnings)


def test_choices_in_a_script_without_spaces_are_not_told_to_begin_with_one(project, capsys):
    save_base()
    item = {"context": "วันนี้ อากาศ ดีมา", "choices": ["ก", "ย"], "answer": 0}
    project.source("th", ["unused"])
    task = {"files": project.file("items.jsonl", json.dumps(item).encode()), "lang": "th"}
    project.config.update(model="base", tokenizer=None, tasks={"quiz": task})
    assert project.evaluate()["eval_task_quiz_items"] == 1 and "are joined" not in capsys.readouterr().err
