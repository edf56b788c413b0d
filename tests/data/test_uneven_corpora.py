"""Books beside pages, sorted files and copies: an epoch is an epoch, and the plan says what is trained."""

import bz2
import gzip
import json
import random
import re
from collections import Counter

import pytest

from tests.support import WHOLE_DOCUMENTS, arrow, documents, ids, jsonl, parquet, texts_in, tool, zstd

LETTERS = "ABCDEFGHIJKL"  # each is a token of its own, and in no other text
STREAMED = "data.max_cached_bytes=0"


def books(length):
    return [letter * length for letter in LETTERS]


def plan(project, *overrides):
    return json.loads(tool("plan", project.path, "--json", *overrides))


def tokens_of(tokenizer, texts):
    return sum(map(len, tokenizer(texts)["input_ids"])) + len(texts)


def sorted_by_language(count):
    """The second half takes three times as many tokens for a byte."""
    draw = random.Random(0)
    return documents("a", count) + [f"b {i} " + "".join(draw.choices(LETTERS, k=150)) for i in range(count)]


@pytest.mark.parametrize("measured", [10**8, 100_000], ids=["counted", "sampled"])
def test_an_epoch_of_pages_and_books_has_each_once(project, tokenizer, monkeypatch, measured):
    monkeypatch.setattr("open_llama.run_data._MEASURED_BYTES", measured)
    pages = [f"#{number}# {text}" for number, text in enumerate(documents("x", 1500, words=(3, 20)))]
    project.source("x", pages[:1000], books(6000), pages[1000:])
    project.data.update(seq_length=64, global_batch_size=1)
    rows = project.preview(round(plan(project)["sizes"]["x"] / 64))
    seen = Counter(token for row in rows for token in row["shift_labels"])
    tolerance = 0.001 if measured == 10**8 else 0.03
    assert [seen[ids(tokenizer, letter)[0]] for letter in LETTERS] == pytest.approx([6000] * 12, rel=10 * tolerance)
    assert seen[tokenizer.eos_token_id] == pytest.approx(1512, rel=tolerance)
    numbers = Counter(re.findall(r"#(\d+)#", " ".join(tokenizer.batch_decode([row["shift_labels"] for row in rows]))))
    assert sum(count > 1 for count in numbers.values()) <= 1500 * tolerance


def test_streamed_shards_that_compress_unevenly_end_their_epoch_together(
    project, tokenizer, small_lanes, either_stream
):
    draw = random.Random(0)
    for shard in range(10):
        fill = [("ka " * 12) if shard % 3 else f"{draw.getrandbits(144):x}" for _ in range(300)]
        project.file(f"x/{shard}.jsonl.gz", gzip.compress(jsonl(f"{shard} {i} {text}" for i, text in enumerate(fill))))
    project.data.update(sources={"x": {"files": "x/*"}}, packing="pad", seq_length=64)
    assert project.resolve().plan.sources[0].lanes == 8
    assert len(set(texts_in(project.preview(3000 // 8), tokenizer))) >= 0.99 * 3000


@pytest.mark.parametrize("overrides", [(), (STREAMED,)], ids=["cached", "streamed"])
def test_a_batch_of_books_comes_from_about_as_many_as_a_full_shuffle_gives(project, small_lanes, overrides):
    project.source("x", books(8000))
    project.data.update(global_batch_size=32, max_cached_bytes=None)
    rows = project.preview(20, *overrides)
    drawn_on = [len({row["shift_labels"][16] for row in rows if row["step"] == step}) for step in range(20)]
    assert sum(drawn_on) / 20 >= 0.9 * 12 * (1 - (11 / 12) ** 32)


def test_each_epoch_gives_a_document_new_neighbours(project, tokenizer):
    project.source("x", [f"#{number}#" for number in range(3000)])
    text = tokenizer.batch_decode([row["shift_labels"] for row in project.preview(40, "data.seq_length=128")])
    pairs = Counter(re.findall(r"(?=#(\d+)#<[^>]+>#(\d+)#)", " ".join(text)))
    assert pairs.total() > 5000 and len(pairs) > 0.99 * pairs.total()


def test_a_sorted_file_is_mixed_from_the_first_step_and_its_size_is_right(project, tokenizer, monkeypatch):
    monkeypatch.setattr("open_llama.run_data._MEASURED_BYTES", 64_000)
    texts = sorted_by_language(3000)
    project.source("x", texts)
    assert plan(project)["sizes"]["x"] == pytest.approx(tokens_of(tokenizer, texts), rel=0.05)
    assert "~" in tool("plan", project.path) and plan(project)["rough"] == []
    first = Counter(text[0] for text in texts_in(project.preview(8, *WHOLE_DOCUMENTS), tokenizer))
    assert 20 <= first["a"] <= 44 and first.total() == 64


@pytest.mark.parametrize("name", ["x.jsonl", "x.txt", "x.parquet"])
@pytest.mark.slow
def test_a_large_sorted_file_is_sampled_in_several_places_and_marked(project, tokenizer, no_copies, monkeypatch, name):
    monkeypatch.setattr("open_llama.data.sizes._PLACE_BYTES", 100_000)
    monkeypatch.setattr("open_llama.data.sizes._MOST_PLACES", 12)
    texts = sorted_by_language(6000)
    content = {"jsonl": jsonl(texts), "txt": "\n".join(texts).encode()}.get(name[2:])
    project.data["sources"]["x"] = {
        "files": project.file(name, content or parquet({"text": texts}, row_group_size=100))
    }
    project.data["max_cached_bytes"] = 100_000
    planned = plan(project)
    assert planned["sizes"]["x"] == pytest.approx(tokens_of(tokenizer, texts), rel=0.1) and planned["rough"] == ["x"]
    assert "rough for x" in tool("plan", project.path)
    assert plan(project, "data.max_cached_bytes=1e7")["sizes"]["x"] == tokens_of(tokenizer, texts)


def test_a_bad_line_in_the_middle_of_a_large_file_is_named_by_its_number(project, no_copies, refusal):
    content = jsonl(documents("x", 500)) + b"{broken\n" + jsonl(documents("y", 500))
    project.data["sources"]["x"] = {"files": project.file("x.jsonl", content)}
    assert "x.jsonl, line 501: not valid JSON" in refusal(plan, project, STREAMED)


@pytest.mark.parametrize("files", [1, 10])
@pytest.mark.parametrize("overrides", [(), (STREAMED,)], ids=["cached", "streamed"])
def test_a_holdout_comes_from_all_over_and_has_each_text_once(project, tokenizer, no_copies, overrides, files):
    texts = [text for part in range(10) for text in (*documents(str(part), 200), *documents("copy", 8) * 30)]
    project.source("x", *(texts[i * len(texts) // files : (i + 1) * len(texts) // files] for i in range(files)))
    project.source("mirror", documents("copy", 8), lang="x")
    project.data.update(seq_length=256, validation={"holdout": 0.4}, max_validation_documents=100)
    scored = [tokenizer.decode(row["shift_labels"]) for row in project.resolve(*overrides).validation]
    origins = Counter(text.split()[0] for text in scored)
    assert len(set(scored)) == len(scored) == 100
    assert len(origins.keys() - {"copy"}) >= (8 if overrides and files == 1 else 10) and max(origins.values()) <= 20


def test_pad_says_what_it_cuts_and_what_the_shares_of_the_tokens_are(project, tokenizer, capsys):
    project.source("long", ["A" * 99] * 10, weight=1)
    project.source("short", ["B" * 7] * 10, weight=1)
    project.data.update(packing="pad", seq_length=24)
    planned = plan(project)
    assert planned["tokens_cut"] == {"long": 760, "short": 0}
    assert planned["shares"] == {"long": 0.5, "short": 0.5} and planned["token_shares"] == {"long": 0.75, "short": 0.25}
    capsys.readouterr()
    project.train()
    printed, log = capsys.readouterr()
    assert re.search(r"long .* 50.00% .* 75.00% +760\n", printed)
    assert "long (760, or 76.0%)" in log and "long (75.00%, not 50.00%), short (25.00%, not 50.00%)" in log
    assert project.metrics("loss")[-1]["share_long"] == 0.75
    assert "cut" not in tool("plan", project.path, "data.packing=concat", "training.output_dir=other")


def test_a_shard_that_compresses_very_well_does_not_inflate_the_size_of_a_stream(project, tokenizer, either_stream):
    shards = [documents(str(shard), 400) if shard % 3 else documents("same", 2) * 200 for shard in range(16)]
    for number, texts in enumerate(shards):
        project.file(f"x/{number}.jsonl.gz", gzip.compress(jsonl(texts)))
    project.data["sources"]["x"] = {"files": "x/*"}
    expected = sum(tokens_of(tokenizer, texts) for texts in shards)
    assert plan(project, STREAMED)["sizes"]["x"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("name", "distinct", "save"),
    [
        ("x.jsonl.zst", 5, lambda texts: zstd(jsonl(texts))),
        ("x.jsonl.gz", 5, lambda texts: gzip.compress(jsonl(texts))),
        ("x.jsonl.bz2", 10_000, lambda texts: bz2.compress(jsonl(texts))),
        ("x.arrow", 10_000, lambda texts: arrow({"text": texts}, batch_rows=1000)),
    ],
    ids=["zstd of copies", "gzip of copies", "blocks of bzip2", "batches of Arrow"],
)
@pytest.mark.slow
def test_what_a_reader_has_fetched_ahead_does_not_shrink_the_size_of_a_stream(
    project, tokenizer, no_copies, name, distinct, save
):
    draw = random.Random(0)
    pages = ["".join(draw.choices(LETTERS, k=800)) for _ in range(distinct)]
    project.data["sources"]["x"] = {"files": project.file(name, save(pages * (10_000 // distinct)))}
    assert plan(project, STREAMED)["sizes"]["x"] == pytest.approx(10_000 * tokens_of(tokenizer, pages[:1]), rel=0.01)
