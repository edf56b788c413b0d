"""The promises about rows, on seeded random corpora and for every way to hold a source, against a naive reference."""

import itertools
import json
import random
import shutil
from collections import Counter

import pytest

from open_llama import MixtureLoader, load_config
from open_llama.data.cursor import Cursor
from tests.support import documents, ids, mostly_slow
from tests.support.corpora import datatrove, read_batches

PACKINGS = ("concat", "window", "pad")
FORMS = ("cached", "copied", "streamed", "folder")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a few hundred documents span several blocks, pages and chunks."""
    monkeypatch.setattr("open_llama.data.streams._BLOCK_DOCUMENTS", 7)
    monkeypatch.setattr("open_llama.data.streams._FIRST_CHUNK", 200)
    monkeypatch.setattr("open_llama.data.store._BLOCK_DOCUMENTS", 48)
    monkeypatch.setattr("open_llama.data.text_copy._BLOCK_DOCUMENTS", 64)
    monkeypatch.setattr("open_llama.data.text_copy._LANE_DOCUMENTS", 1)
    monkeypatch.setattr("open_llama.data.text_copy.CHUNK_CHARACTERS", 300)
    monkeypatch.setattr("open_llama.data.streams._READERS", 3)


@pytest.fixture
def form(request):
    if request.param == "streamed":
        request.getfixturevalue("no_copies")
    return request.param


def corpus(draw, name, most):
    """Short pages, with now and then a book of several rows."""
    books = documents(f"{name} book", draw.randint(0, 3), words=(60, 120))
    texts = documents(name, draw.randint(1, most), words=(1, 12)) + books
    return draw.sample(texts, len(texts))


def add(project, name, texts, form, draw, **keys):
    """Add the texts as a source, in some files. A form holds for the whole config, unless it is a folder."""
    cuts = sorted(draw.choices(range(len(texts) + 1), k=draw.randint(0, 3)))
    files = [texts[start:end] for start, end in itertools.pairwise([0, *cuts, len(texts)])]
    if form == "folder":
        project.data["sources"][name] = {"tokens": datatrove(f"{name}-tokens", project.config["tokenizer"], *files)}
    else:
        project.source(name, *filter(None, files))
    project.data["sources"][name] |= keys
    if form in ("copied", "streamed"):
        project.data["max_cached_bytes"] = 0


def naive_pairs(tokenizer, texts, most=None):
    """Each input with its target, for one epoch. With `most`, of the first so many tokens of each document."""
    eos = tokenizer.eos_token_id
    encoded = ([eos, *ids(tokenizer, text), eos] for text in texts)
    return Counter(pair for tokens in encoded for pair in list(itertools.pairwise(tokens))[:most])


def pairs_of(rows):
    """The same of rows from `read_batches`, in their order and without padding."""
    columns = (zip(*row[:2], strict=True) for _, (_, row) in sorted(rows.items()))
    return [pair for pairs in columns for pair in pairs if pair[1] != -100]


@pytest.mark.parametrize("packing", ["concat", "pad"])
@pytest.mark.parametrize("form", FORMS, indirect=True)
@pytest.mark.parametrize("seed", mostly_slow(range(12), 3))
def test_every_token_is_trained_once_an_epoch(project, tokenizer, seed, form, packing):
    draw = random.Random(seed)
    texts, length = corpus(draw, "x", (3, 40, 200)[seed % 3]), draw.choice([2, 7, 32, 100])
    add(project, "x", texts, form, draw)
    project.data.update(packing=packing, seq_length=length, global_batch_size=1)
    expected = naive_pairs(tokenizer, texts, length if packing == "pad" else None)
    size = expected.total()
    steps = 3 * len(texts) if packing == "pad" else -(-3 * size // length)
    seen = pairs_of(read_batches(project.resolve(f"training.seed={seed}").batches, Cursor(), steps)[0])
    assert [Counter(seen[epoch * size : (epoch + 1) * size]) for epoch in range(3)] == [expected] * 3
    assert len(texts) < 10 or seen[:size] != seen[size : 2 * size]


@pytest.mark.parametrize("seed", mostly_slow(range(8), 2))
def test_tokens_are_shared_as_asked_at_every_step(project, seed):
    draw, weights = random.Random(seed), {}
    for number in range(5):
        weights[name := f"l{number}"] = draw.uniform(0.1, 10)
        add(project, name, corpus(draw, name, 30), draw.choice(FORMS), draw, weight=weights[name])
    batch = draw.choice([1, 6, 16])
    data = project.resolve(f"data.global_batch_size={batch}")
    rows, cursor = read_batches(data.batches, Cursor(), 200)
    seen = Counter()
    for (step, slot), (source, (_, targets, _)) in sorted(rows.items()):
        seen[f"l{source}"] += len(targets) - targets.count(-100)
        for name, weight in weights.items() if slot == batch - 1 else ():
            assert abs(seen[name] - (step + 1) * batch * 32 * weight / sum(weights.values())) < 4 * 32
    assert {name: position.tokens for (name, _), position in cursor.positions.items()} == seen


@pytest.mark.parametrize("seed", mostly_slow(range(18), 2))
def test_rows_are_the_same_after_resumes_on_any_ranks_workers_and_cache(
    project, small_lanes, either_stream, monkeypatch, seed
):
    monkeypatch.setattr("open_llama.data.streams._READERS", 60)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(project.folder / "assets"))
    draw, project.data["max_cached_bytes"] = random.Random(seed), 12_000
    project.source("large", *(["", *documents(f"large {shard}", 100)] for shard in range(3)), weight=3)
    for name, form, most in (("medium", "cached", 80), ("tiny", "cached", 3), ("folder", "folder", 200)):
        add(project, name, corpus(draw, name, most), form, draw, weight=draw.randint(1, 5))
    if seed % 2:
        stages = [{"start_step": 30, "weights": {"tiny": 1}}, {"start_step": 37, "mixture": {"alpha": 0.5}}]
        project.data["stages"] = stages
    project.data.update(packing=PACKINGS[seed % 3], global_batch_size=24)
    batches = project.resolve(f"training.seed={seed}").batches
    assert batches.plan.sources[0].lanes > 1
    unbroken, end = read_batches(batches, Cursor(), 80)

    monkeypatch.setattr("open_llama.data.streams._FIRST_CHUNK", draw.choice([1, 10**6]))
    monkeypatch.setattr("open_llama.data.streams._AHEAD_FROM", draw.choice([1000, 10**6]))
    rows, cursor = {}, Cursor()
    while cursor.step < 80:
        if draw.random() < 0.3:
            shutil.rmtree(project.folder / "assets", ignore_errors=True)
        steps = min(draw.randint(1, 25), 80 - cursor.step)
        more, cursor = read_batches(batches, cursor, steps, draw.choice([1, 2, 3, 4, 6, 8]), draw.randint(1, 3))
        rows |= more
        cursor.save(project.folder)
        cursor = Cursor.load(project.folder)
    assert rows == unbroken and len(rows) == 80 * 24
    assert cursor == end == batches.cursor_at(80)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("seed", mostly_slow(range(8), 2))
def test_a_late_step_of_a_store_is_found_without_reading_up_to_it(project, seed, packing):
    draw = random.Random(seed)
    add(project, "x", corpus(draw, "x", (2, 120)[seed % 2]), draw.choice(["cached", "folder"]), draw)
    batches = project.resolve(f"data.packing={packing}", f"data.seq_length={draw.choice([16, 200])}").batches
    cursor = Cursor()
    for steps in (1, 30, 7, 150, 1):
        _, cursor = read_batches(batches, cursor, steps)
        assert batches.cursor_at(cursor.step) == cursor
    assert batches.cursor_at(10**12).positions["x", 0].tokens >= 8 * 10**12


@pytest.mark.parametrize("form", FORMS, indirect=True)
def test_a_loader_resumes_bit_for_bit_from_its_state_at_any_step(project, form):
    draw = random.Random(form)
    add(project, "x", corpus(draw, "x", 100), form, draw)
    config = load_config(project.path, ["training.max_steps=30"])
    loader, resumed, batches, states = MixtureLoader(config), MixtureLoader(config), [], []
    for batch in loader:
        batches.append({key: value.tolist() for key, value in batch.items()})
        states.append(json.dumps(loader.state_dict()))
    for step in draw.sample(range(29), 6):
        resumed.load_state_dict(json.loads(states[step]))
        assert [{key: value.tolist() for key, value in batch.items()} for batch in resumed] == batches[step + 1 :]
        assert json.dumps(resumed.state_dict()) == states[-1]


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("seed", mostly_slow(range(6), 2))
def test_a_token_folder_gives_the_rows_the_size_and_the_holdout_of_its_text(project, seed, packing):
    draw = random.Random(seed)
    texts = corpus(draw, "x", 150) + documents("copy", 10) * 2
    keys = {"validation": {"holdout": 0.2}, "max_documents": len(texts) - 3} if seed % 2 else {}
    project.data.update(packing=packing, max_validation_documents=5, language_tokens=seed > 3)
    found = []
    for form in ("cached", "folder"):
        add(project, "x", texts, form, draw, **keys)
        data = project.resolve()
        scored = [(window.inputs.tolist(), window.targets.tolist()) for window in data.validation.windows]
        size = data.plan.sources[0].size
        found.append((read_batches(data.batches, Cursor(), 50), scored, size.tokens, size.epoch_rows))
    assert found[0] == found[1]
    assert bool(found[0][1]) == bool(keys)


@pytest.mark.parametrize("form", FORMS, indirect=True)
@pytest.mark.parametrize("seed", mostly_slow(range(6), 2))
def test_a_position_holds_under_other_lengths(project, tokenizer, seed, form):
    draw = random.Random(seed)
    texts = corpus(draw, "x", 40) + documents("y", 60)
    add(project, "x", texts, form, draw)
    expected, seen, cursor = naive_pairs(tokenizer, texts), [], Cursor()
    lengths = [draw.choice([8, 16, 50]), 24, 9, 24]
    for turn, length in enumerate(lengths):
        # A change of length passes over less than a row. So the last turn stops that far before the epoch's end.
        tokens = expected.total() - len(seen) - sum(lengths) if turn == 3 else draw.randint(50, expected.total() // 4)
        batches = project.resolve(f"data.seq_length={length}", "data.global_batch_size=1").batches
        rows, cursor = read_batches(batches, cursor, tokens // length)
        seen += pairs_of(rows)
        cursor = Cursor.from_json(json.loads(json.dumps(cursor.to_json())))
    assert not Counter(seen) - expected
    assert cursor.positions["x", 0].tokens == len(seen) > expected.total() - 2 * sum(lengths)
