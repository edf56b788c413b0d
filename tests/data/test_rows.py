"""What a row holds under each packing, through `open-llama preview`."""

import itertools
from collections import Counter

import pytest

from tests.support import documents, ids, rows_of


def column(rows, key):
    return [value for row in rows for value in row[key]]


@pytest.mark.parametrize("cached", [10**6, 0], ids=["cached", "streamed"])
def test_concat_keeps_each_document_in_order_and_restarts_positions(project, tokenizer, cached):
    texts, eos = documents("x", 12), tokenizer.eos_token_id
    project.source("x", texts)
    encoded = [[eos, *ids(tokenizer, text), eos] for text in texts]
    rows = project.preview(12, f"data.max_cached_bytes={cached}")
    spelt = "|".join("".join(map(chr, (1000 + token for token in tokens))) for tokens in encoded)
    for inputs, targets, positions in rows_of(rows):
        starts = [place for place in range(32) if place == 0 or targets[place - 1] == eos]
        for start, end in itertools.pairwise([*starts, 32]):
            assert positions[start:end] == tuple(range(end - start))
            assert inputs[start + 1 : end] == targets[start : end - 1]
            assert "".join(chr(1000 + token) for token in (inputs[start], *targets[start:end])) in spelt


def test_a_language_token_opens_every_row_and_document_and_changes_no_target(trilingual, tokenizer):
    plain, marked = trilingual.preview(3), trilingual.preview(3, "data.language_tokens=true")
    assert column(plain, "shift_labels") == column(marked, "shift_labels")
    for before, after in zip(plain, marked, strict=True):
        token = len(tokenizer) + ["en", "fr", "om"].index(after["lang"])
        pairs = zip(before["input_ids"], before["position_ids"], strict=True)
        assert after["input_ids"] == [token if position == 0 else old for old, position in pairs]


def test_pad_gives_one_document_a_row_and_masks_only_padding(project, tokenizer):
    texts, eos = documents("x", 16, words=(1, 25)), tokenizer.eos_token_id
    project.source("x", texts)
    rows = project.preview(2, "data.packing=pad")
    expected = [[*ids(tokenizer, text), eos, *[-100] * 32][:32] for text in texts]
    assert any(-100 in row for row in expected) and any(eos not in row for row in expected)
    assert sorted(row["shift_labels"] for row in rows) == sorted(expected)
    for row in rows:
        real = 32 - row["shift_labels"].count(-100)
        assert row["input_ids"][:real] == [eos, *row["shift_labels"][: real - 1]]


def test_a_window_is_a_true_excerpt_and_a_quarter_are_beginnings(project, tokenizer):
    [text], eos = documents("x", 1, words=(40, 40)), tokenizer.eos_token_id
    project.source("x", [text])
    targets = [*ids(tokenizer, text), eos]
    windows = [targets[start : start + 32] for start in range(len(targets) - 31)]
    rows = project.preview(250, "data.packing=window")
    offsets = Counter(windows.index(row["shift_labels"]) for row in rows)
    assert all(row["input_ids"] == [eos, *row["shift_labels"][:-1]] for row in rows)
    assert len(offsets) == len(windows)
    assert offsets[0] / 2000 == pytest.approx(0.25 + 0.75 / len(windows), abs=0.03)


def test_window_keeps_short_documents_whole(project):
    project.source("x", documents("x", 30, words=(1, 4)))
    assert project.preview(5, "data.packing=window") == project.preview(5)


def test_lang_code_indexes_the_language_list(trilingual):
    trilingual.data["sources"]["books"] = {**trilingual.data["sources"]["fr"], "lang": "fr"}
    codes = {(row["source"], row["lang_code"]) for row in trilingual.preview(5)}
    assert codes == {("en", 0), ("fr", 1), ("books", 1), ("om", 2)}
    codes = {(row["lang"], row["lang_code"]) for row in trilingual.preview(5, "data.languages=[om, sw, fr, en]")}
    assert codes == {("om", 0), ("fr", 2), ("en", 3)}


@pytest.mark.parametrize("policy", ["weights", "shards", "proportional", "alpha"])
def test_token_shares_are_as_asked_whatever_the_documents_lengths(project, tokenizer, policy):
    corpus = {f"l{i}": documents(f"l{i}", 60 - 4 * i, words=(1 + 6 * i, 2 + 12 * i)) for i in range(13)}
    sizes, asked = {}, {}
    for i, (name, texts) in enumerate(corpus.items()):
        project.source(name, *(texts[shard :: 1 + i % 4] for shard in range(1 + i % 4)), weight=13 - i)
        sizes[name] = sum(len(ids(tokenizer, text)) + 1 for text in texts)
        asked[name] = {
            "weights": 13 - i,
            "shards": 1 + i % 4,
            "proportional": sizes[name],
            "alpha": sizes[name] ** 0.3,
        }[policy]
    tokens = Counter()
    for row in project.preview(250, f"data.mixture={{policy: {policy}, alpha: 0.3}}"):
        tokens[row["lang"]] += sum(target != -100 for target in row["shift_labels"])
    for name in corpus:
        assert tokens[name] / tokens.total() == pytest.approx(asked[name] / sum(asked.values()), abs=0.002)
