"""The order of the data: how streams are dealt to lanes, and what stages and seeds change."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from open_llama.config.schema import Data
from open_llama.data.cursor import Cursor
from open_llama.data.packing import BlockStart
from open_llama.data.sources import training_text
from open_llama.data.streams import Stream
from open_llama.tokenizer.encoding import Encoder
from tests.support import WHOLE_DOCUMENTS, documents, jsonl, parquet, texts_in
from tests.support.corpora import read_batches


@pytest.mark.parametrize("seed", range(15))
def test_each_pass_deals_every_document_to_exactly_one_lane(project, seed):
    draw, texts = random.Random(seed), documents("x", 2000, words=(1, 3))
    cuts = sorted(draw.sample(range(1, 2000), draw.choice([0, 1, 5, 300])))
    for number, (start, end) in enumerate(itertools.pairwise([0, *cuts, 2000])):
        if draw.random() < 0.5:
            project.file(f"x/{number}.jsonl", jsonl(texts[start:end]))
        else:
            project.file(
                f"x/{number}.parquet", parquet({"text": texts[start:end]}, row_group_size=draw.choice([2, 500]))
            )
    source, count = training_text(Data(sources={"x": {"files": "x/*"}}).source("x")), draw.choice([2, 3, 8])
    stream = Stream(remote=seed % 3 == 1, stretches=draw.choice([1, 8, 256]), readers=draw.choice([1, 32]))
    stream = replace(stream, copied=seed % 5 == 0, spans=draw.choice([0, 40]) * (not stream.remote))
    source = replace(source, stream=stream)
    passes = defaultdict(list)
    for index in range(count):
        for start, _, block in source.text_lane(seed, index, count, epochs=2).portions(BlockStart(), 0):
            passes[start.epoch] += block
    assert sorted(passes[0]) == sorted(passes[1]) == sorted(texts)
    assert passes[0] != passes[1]


def first_lines(rows, tokenizer):
    """The name and number of each document that begins in these `pad` rows."""
    return [tuple(text.split()[:2]) for text in tokenizer.batch_decode([row["input_ids"][1:] for row in rows])]


@pytest.mark.slow
def test_no_document_of_a_stream_repeats_before_two_thirds_of_it_have_come(
    project, tokenizer, small_lanes, either_stream
):
    uneven, many = documents("uneven", 4200, words=(1, 9)), documents("many", 5000, words=(1, 9))
    project.source("uneven", uneven[:40], uneven[40:80], uneven[80:200], uneven[200:], weight=30)
    project.source("many", *(many[shard::1000] for shard in range(1000)), weight=37)
    project.source("single", documents("single", 4200, words=(1, 9)), weight=30)
    project.source("rare", documents("rare", 300, words=(1, 9)), weight=2)
    project.source("three", documents("three", 3), weight=1)
    project.data.update(packing="pad", seq_length=16, global_batch_size=32, max_cached_bytes=50_000)
    assert [source.lanes for source in project.resolve().plan.sources] == [32, 32, 32, 1, 1]
    seen = first_lines(project.preview(600), tokenizer)
    for name, size in (("uneven", 4200), ("many", 5000), ("single", 4200), ("rare", 300), ("three", 3)):
        numbers = [number for source, number in seen if source == name]
        assert len(set(numbers)) == size
        assert max(Counter(numbers[: 2 * size // 3]).values()) == 1


def test_a_source_of_three_documents_gives_each_once_a_pass(project, tokenizer):
    texts = documents("x", 3)
    project.source("x", texts)
    read = texts_in(project.preview(5, *WHOLE_DOCUMENTS), tokenizer)
    passes = [tuple(read[start : start + 3]) for start in range(0, len(read) - 2, 3)]
    assert all(sorted(one) == texts for one in passes)
    assert len(set(passes)) > 3


def test_a_stage_changes_the_shares_and_each_source_carries_on_where_it_was(trilingual):
    trilingual.data["mixture"] = {"weights": {"en": 1, "fr": 1}}
    unstaged = trilingual.preview(30, "data.mixture.weights.om=1")
    trilingual.data["stages"] = [
        {"start_step": 5, "weights": {"fr": 1, "om": 3}},
        {"start_step": 8, "weights": {"en": 1}},
    ]
    rows = trilingual.preview(10)
    counts = [Counter(row["lang"] for row in rows[8 * step : 8 * step + 8]) for step in range(10)]
    assert counts == [{"en": 4, "fr": 4}] * 5 + [{"fr": 2, "om": 6}] * 3 + [{"en": 8}] * 2
    for language in ("en", "fr", "om"):
        staged, expected = ([row["input_ids"] for row in each if row["lang"] == language] for each in (rows, unstaged))
        assert staged == expected[: len(staged)]


def test_the_seed_decides_the_order(trilingual):
    assert trilingual.preview(2) == trilingual.preview(2)
    assert trilingual.preview(2) != trilingual.preview(2, "training.seed=1")


def test_a_resume_tokenizes_nothing_that_it_skips(project, tokenizer, monkeypatch):
    project.source("x", documents("x", 2000))
    project.data.update(max_cached_bytes=0, packing="pad", seq_length=256)
    batches, encoded, encode = project.resolve().batches, [], Encoder.__call__
    _, cursor = read_batches(batches, Cursor(), 100)
    done = texts_in(project.preview(100), tokenizer)

    monkeypatch.setattr(Encoder, "__call__", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    read_batches(batches, cursor, 1)
    assert encoded and set(encoded).isdisjoint(done)


def test_epochs_are_tokens_trained_over_the_tokens_of_a_pass(project):
    project.source("x", documents("x", 50), size=1000)
    project.source("y", documents("y", 50), size=3000)
    table = [line.split() for line in project.resolve().plan.mixture_plan(steps=125).describe().splitlines()]
    assert table[1:] == [
        ["x", "x", "1", "1,000", "25.00%", "8,000", "8.00"],
        ["y", "y", "1", "3,000", "75.00%", "24,000", "8.00"],
    ]
