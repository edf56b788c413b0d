"""`open-llama overlap` on made-up text with planted copies."""

import json
import random

import pytest

from tests.support import tool
from tests.support.corpora import datatrove

KANA = [chr(code) for code in range(0x3042, 0x3094)]


def prose(seed, count, words=60):
    draw = random.Random(seed)
    vocabulary = ["".join(random.Random(n).choices("abcdefghijklmnoprstu", k=2 + n % 7)) for n in range(3000)]
    return [" ".join(draw.choices(vocabulary, [1 / (n + 1) for n in range(3000)], k=words)) + "." for _ in range(count)]


def japanese(seed, count):
    draw = random.Random(seed)
    return ["。".join("".join(draw.choices(KANA, k=20)) for _ in range(8)) for _ in range(count)]


def overlap(project, *arguments):
    return json.loads(tool("overlap", project.path, "--json", *arguments))


def edited(text):
    """With another case and spacing, and every fifteenth word replaced."""
    return "\n".join("XYZ" if number % 15 == 7 else word.upper() for number, word in enumerate(text.split()))


@pytest.fixture
def planted(project):
    en, ja = prose("validation", 20), japanese("validation", 10)
    copies = [
        en[0],
        f"{prose(1, 1)[0]} {en[1]} {prose(2, 1)[0]}",
        edited(en[2]),
        edited(en[3]),
        en[4][: len(en[4]) // 4],
    ]
    words = en[5].split()
    sentences = [" ".join(words[first : first + 20]) for first in (40, 0, 20)]
    project.source("en", prose("train", 300) + copies + sentences, validation=en)
    light = "".join("亜" if place % 40 == 20 else letter for place, letter in enumerate(ja[1]))
    project.source("ja", [*japanese("train", 300), ja[0].replace("。", "、"), light], validation=ja)
    project.source("sw", prose("clean", 300), validation=prose("clean validation", 20))
    return project


@pytest.mark.parametrize("setting", [None, ("_CHUNK_LETTERS", 700), ("_MOST_GRAMS", 2000)])
def test_copies_are_found_also_edited_or_in_japanese_and_none_in_clean_text(planted, monkeypatch, setting):
    if setting:
        monkeypatch.setattr(f"data_tools.overlap.{setting[0]}", setting[1])
    assert overlap(planted) == {"validation": {"en": 0.25, "ja": 0.2, "sw": 0}, "tasks": {}, "read": 1}


def test_the_items_of_a_task_are_found_in_text_and_in_token_folders(project, tokenizer_folder, caplog):
    questions, short = prose("questions", 4, words=20), ["wewe ni mwalimu wangu", "mimi ni mwanafunzi wako", "ndiyo"]
    items = [{"context": text, "choices": [" no", " yes"], "answer": 1} for text in questions]
    items += [{"choices": [text, text[::-1]], "answer": 0} for text in [*short, "hapana"]]
    project.source(
        "en", [*prose("train", 50), f"Q: {questions[0]} A: yes", "Wewe ni mwalimu wangu!", "mimi ni mwanafunzi wao"]
    )
    project.data["sources"]["tokens"] = {"tokens": datatrove("tokens", tokenizer_folder, [questions[1], "ndiyo"])}
    project.config["tasks"] = {"quiz": {"files": project.file("quiz.jsonl", json.dumps(items).encode()), "lang": "en"}}
    assert overlap(project)["tasks"] == {"quiz": 3 / 8}
    assert "count as clean: quiz (2 of 8)" in caplog.text
    project.file("quiz.jsonl", json.dumps(items[-2:]).encode())
    assert overlap(project)["tasks"] == {"quiz": None} and "0.0%\n" not in tool("overlap", project.path)


def test_a_holdout_is_not_found_in_its_own_source_or_in_a_mirror(project):
    for name in ("x", "mirror"):
        project.source(name, prose("x", 100))
    project.data["sources"]["x"]["validation"] = {"holdout": 0.2}
    assert overlap(project)["validation"] == {"x": 0}


def test_a_limit_reads_that_part_from_all_over(project, refusal):
    texts = prose("x", 400)
    project.source("x", texts, validation=texts[300:])
    found = overlap(project, "--max-bytes", sum(map(len, texts)) // 4)
    assert found["read"] == pytest.approx(0.25, abs=0.01) and found["validation"]["x"] == pytest.approx(0.25, abs=0.05)
    assert "100.0% of the sources' text was read" in tool("overlap", project.path, "--max-bytes=1e9")
    assert "nothing to look for" in refusal(overlap, project, "data.sources.x.validation=null")
