"""A source that is too large for the token cache is mixed, measured and validated as a small one is."""

import gzip
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from open_llama import MixtureLoader, UserError, load_config
from open_llama.data.cursor import Cursor
from open_llama.data.records import ShardReader
from open_llama.data.sources import training_text
from open_llama.data.streams import Demand, Stream
from open_llama.tokenizer.encoding import Encoder
from tests.support import arrow, documents, jsonl, mostly_slow, parquet, texts_in, tool, zstd
from tests.support.corpora import read_batches

SITES = [documents(f"site{site}", 400, words=(2, 6)) for site in range(10)]
SORTED = [text for site in SITES for text in site]
UNMIXED = {  # none of these can be entered in the middle
    "x.jsonl.gz": lambda texts: gzip.compress(jsonl(texts)),
    "x.jsonl.zst": lambda texts: zstd(jsonl(texts)),
    "x.csv": lambda texts: "\n".join(["text", *texts]).encode(),
    "x.parquet": lambda texts: parquet({"text": texts}),
    "x.arrow": lambda texts: arrow({"text": texts}),
}


@pytest.fixture(autouse=True)
def large(project, monkeypatch):
    """Every source is streamed, each row is a document, and a block is a small part of a source."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(project.folder / "assets"))
    monkeypatch.setattr("open_llama.data.streams._BLOCK_DOCUMENTS", 64)
    monkeypatch.setattr("open_llama.data.text_copy._BLOCK_DOCUMENTS", 1280)
    project.data.update(max_cached_bytes=0, packing="pad", seq_length=64, global_batch_size=32)


@pytest.fixture
def over_budget(monkeypatch):
    """A source is copied only if it cannot be mixed otherwise."""
    for name, value in {"COPIED_BYTES": 0, "LEAST_COPIED_BYTES": 0, "SPAN_BYTES": 1000}.items():
        monkeypatch.setattr(f"open_llama.data.streams._{name}", value)


def sites(texts):
    return Counter(text.split()[0] for text in texts)


def scored(data, tokenizer):
    return sorted(tokenizer.decode(row["shift_labels"]) for row in data.validation)


def copies(project):
    return list(project.folder.glob("assets/open_llama/tokens/*/text"))


def one_file(project, name, content):
    project.data["sources"]["x"] = {"files": project.file(name, content)}


@pytest.mark.parametrize("name", mostly_slow(UNMIXED, 2))
def test_a_sorted_file_is_mixed_from_the_start_and_has_the_holdout_of_a_small_one(
    project, tokenizer, over_budget, name
):
    one_file(project, name, UNMIXED[name](SORTED))
    project.data.update(validation={"holdout": 0.1}, max_validation_documents=100)
    assert len(sites(texts_in(project.preview(4), tokenizer))) >= 9
    held = scored(project.resolve(), tokenizer)
    assert len(sites(held)) == 10 and held == scored(project.resolve("data.max_cached_bytes=1e9"), tokenizer)


@pytest.mark.parametrize(
    ("name", "content"),
    [("x.jsonl", jsonl(SORTED)), ("x.parquet", parquet({"text": SORTED}, row_group_size=20))],
    ids=["lines", "row groups"],
)
def test_a_huge_file_that_can_be_entered_anywhere_is_mixed_with_no_pass(project, tokenizer, over_budget, name, content):
    one_file(project, name, content)
    project.data.update(validation={"holdout": 0.1}, max_validation_documents=100)
    assert len(sites(texts_in(project.preview(2), tokenizer))) >= 8
    assert len(sites(scored(project.resolve(), tokenizer))) == 10
    assert not copies(project)


@pytest.mark.parametrize("budget", ["within", "over"])
def test_a_batch_comes_from_many_shards(project, tokenizer, request, budget):
    if budget == "over":
        request.getfixturevalue("over_budget")
    for shard in range(60):
        project.file(f"x/{shard}.jsonl.gz", gzip.compress(jsonl(documents(f"site{shard}", 64, words=(2, 6)))))
    project.data["sources"]["x"] = {"files": "x/*"}
    texts = texts_in(project.preview(10), tokenizer)
    assert min(len(sites(texts[first : first + 32])) for first in range(0, 320, 32)) >= 13
    assert bool(copies(project)) == (budget == "within")


def test_the_pass_is_made_once_for_all_ranks_and_later_launches_and_shows_a_bar(project, monkeypatch, capsys):
    monkeypatch.setattr("open_llama.console._LONG_READ", 0)
    one_file(project, "x.jsonl.gz", gzip.compress(jsonl(SORTED)))
    passes, read = [], ShardReader.__iter__
    monkeypatch.setattr(ShardReader, "__iter__", lambda self: passes.append(self) or read(self))
    for overrides in (["data.validation.holdout=0.1"], ["training.seed=3", "data.seq_length=16"]):
        read_batches(project.resolve(*overrides).batches, Cursor(), 200, ranks=2, workers=2)
    assert len(passes) == 1
    assert "x: reading it once: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("seed", mostly_slow(range(4), 0))
def test_a_planned_epoch_of_pages_books_and_uneven_shards_misses_and_repeats_under_a_percent(
    project, tokenizer, monkeypatch, seed
):
    monkeypatch.setattr("open_llama.data.streams._LANE_BYTES", 100_000)
    monkeypatch.setattr("open_llama.data.text_copy._BLOCK_DOCUMENTS", 1 << 14)
    monkeypatch.setattr("open_llama.data.sizes._WHOLLY_TOKENIZED_BYTES", 0)
    draw = random.Random(seed)
    for shard in range(12):  # a third of them compress far better, and have more tokens in a byte
        pages = documents(f"{shard}", 1500, words=(3, 20)) if shard % 3 else ["A" * 40] * 1500
        book = " ".join(documents("book", draw.randint(1, 60)))
        project.file(f"x/{shard}.jsonl.gz", gzip.compress(jsonl([*pages, book])))
    project.data.update(sources={"x": {"files": "x/*"}}, packing="concat", seq_length=128, global_batch_size=8)
    batches = project.resolve(f"training.seed={seed}").batches
    tokens = json.loads(tool("plan", project.path, "--json"))["sizes"]["x"]
    true = json.loads(tool("plan", project.path, "--json", "data.max_cached_bytes=1e9"))["sizes"]["x"]
    assert tokens == pytest.approx(true, rel=0.006)
    rows, _ = read_batches(batches, Cursor(), round(tokens / 128 / 8))
    ends = sum(row[1].count(tokenizer.eos_token_id) for _, row in rows.values())
    assert ends == pytest.approx(12 * 1501, rel=0.01)


def test_a_shard_that_is_tiny_as_stored_does_not_overfill_one_lane(project, tokenizer, over_budget, small_lanes):
    for shard in range(16):
        project.file(f"x/{shard:02}.jsonl", jsonl(documents(f"site{shard:02}", 200, words=(4, 4))))
    project.file("x/same.jsonl.zst", zstd(jsonl(documents("site16", 1, words=(4, 4)) * 1600)))
    project.data.update(sources={"x": {"files": "x/*"}}, lanes=8)
    assert len(set(texts_in(project.preview(4800 // 32), tokenizer))) >= 0.98 * 3200


@pytest.mark.parametrize("ranks", mostly_slow([32, 4]))
def test_no_rank_tokenizes_for_another_though_no_lanes_are_set(project, monkeypatch, ranks):
    for name, value in {"LANE_BYTES": 1000, "FIRST_CHUNK": 1, "AHEAD_FROM": 10**6}.items():
        monkeypatch.setattr(f"open_llama.data.streams._{name}", value)
    project.source("x", [f"{number:05}" for number in range(25_000)])
    batches, encoded, encode = project.resolve().batches, [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    read_batches(batches, Cursor(), 40, ranks)
    assert len(set(encoded)) == len(encoded) >= 40 * 32


@pytest.mark.parametrize(
    ("batch", "streams", "header", "lanes"),
    [(512, 1, b"\0\x50", 256), (512, 200, b"\0\x50", 16), (512, 1, b"\0\xa8", 8), (24, 1, b"\0\x50", 24)],
    ids=["one stream", "many streams", "a window of 2 GB", "a small batch"],
)
def test_lanes_are_as_many_as_memory_allows(project, batch, streams, header, lanes):
    for shard in range(16):  # sparse files, each with the header of a zstd frame
        os.truncate(project.file(f"x/{shard}.jsonl.zst", b"\x28\xb5\x2f\xfd" + header), 10**9)
    project.data["sources"]["x"] = {"files": "x/*"}
    source = training_text(load_config(project.path).data.source("x"))
    assert source.stream == Stream(remote=False, readers=32, places=32)
    assert source.stream.for_demand(source, Demand(None, batch, streams), 10**6)[1] == lanes


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", mostly_slow([flip_a_bit, Path.unlink, lambda path: os.truncate(path, 5)]))
@pytest.mark.parametrize("name", ["text", "index", "summary.json"])
def test_a_copy_that_is_lost_or_damaged_is_made_again(project, damage, name):
    project.source("x", SORTED)
    config = load_config(project.path, ["training.max_steps=130"])
    expected, loader = [batch["input_ids"].tolist() for batch in MixtureLoader(config)], MixtureLoader(config)
    seen = [next(loader)["input_ids"].tolist()]
    damage(copies(project)[0].with_name(name))
    assert seen + [batch["input_ids"].tolist() for batch in loader] == expected
    assert next(MixtureLoader(config))["input_ids"].tolist() == expected[0]


def test_an_edit_that_the_checksum_of_a_large_file_misses_is_refused(project, monkeypatch):
    monkeypatch.setattr("open_llama.data.shards._WHOLE_BYTES", 0)
    monkeypatch.setattr("open_llama.data.shards._BLOCK", 4)
    project.source("x", SORTED)
    loader = MixtureLoader(load_config(project.path))
    project.file("x/train-0000.jsonl", jsonl([SORTED[0].replace("site", "SITE"), *SORTED[1:]]))
    with pytest.raises(UserError, match="its text has changed since the run began"):
        next(loader)


@pytest.mark.parametrize("cached_bytes", [0, 10**9], ids=["its copy", "its holdout"])
def test_a_file_that_changes_while_it_is_read_leaves_nothing_in_the_cache(
    project, tokenizer, monkeypatch, cached_bytes
):
    monkeypatch.setattr("open_llama.data.holdout._REMEMBERED_BYTES", 0)
    project.data.update(max_cached_bytes=cached_bytes, validation={"holdout": 0.1})
    project.source("x", SORTED[:500], SORTED[500:1000])
    read = ShardReader.__iter__

    def changing(reader):
        shutil.copy("edited", "x/train-0001.jsonl")
        return read(reader)

    project.file("edited", jsonl(text.upper() for text in SORTED[500:1000]))
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"train-0001\.jsonl changed while it was read"):
        patch.setattr(ShardReader, "__iter__", changing)
        project.resolve()
    assert not [path for path in project.folder.glob("assets/open_llama/*/*") if path.suffix != ".lock"]
