"""`filters` and `repeat`, beside plain Python, however a source is read."""

import csv
import gzip
import io
import json
import random
import statistics
from collections import Counter

import pytest

from tests.support import WAYS, WHOLE_DOCUMENTS, documents, ids, lines, parquet, texts_in, tool

FILTERS = [["quality", ">=", 0.3], ["meta.site", "not in", ["a", "b"]]]
REPEAT = {"field": "cluster", "times": {2: 2, 5: 4, 1000: 1}}


def records(count=300):
    draw = random.Random(0)
    return [
        {
            "text": text,
            "quality": draw.choice([None, 0.1, 0.3, 0.9, 1]),
            "meta": {"site": draw.choice("abcdefg")},
            "cluster": draw.choice([None, 1, 2, 4, 5, 999, 1000]),
        }
        for text in documents("web", count, (5, 12))
    ]


def is_kept(record):
    return record["quality"] in (0.3, 0.9, 1) and record["meta"]["site"] in "cdefg"


def epoch_of(given):
    return Counter(
        {each["text"]: {2: 2, 4: 2, 5: 4, 999: 4}.get(each["cluster"], 1) for each in filter(is_kept, given)}
    )


@pytest.mark.parametrize("way", WAYS)
def test_an_epoch_has_what_is_kept_as_often_as_asked_and_the_copies_apart(project, tokenizer, read_as, way):
    given, validation = records(), [each | {"text": f"held {each['text']}"} for each in records(20)]
    source = {"files": project.file("web.jsonl", lines(given)), "filters": FILTERS, "repeat": REPEAT}
    project.data["sources"]["web"] = source | {"validation": {"files": project.file("held.jsonl", lines(validation))}}
    project.data["global_batch_size"] = 1
    read_as(way)
    expected = epoch_of(given)
    trained = texts_in(project.preview(2 * expected.total(), *WHOLE_DOCUMENTS), tokenizer)
    assert Counter(trained[: expected.total()]) == Counter(trained[expected.total() :]) == expected
    twice = [[place for place, each in enumerate(trained[: expected.total()]) if each == text] for text in expected]
    assert statistics.median(each[1] - each[0] for each in twice if len(each) == 2) > expected.total() / 8

    size = json.loads(tool("plan", project.path, "--json"))["sizes"]["web"]
    assert size == pytest.approx(sum((len(ids(tokenizer, text)) + 1) * n for text, n in expected.items()), rel=0.03)
    scored = project.resolve().validation.text_bytes["web"]
    assert scored == sum(len(each["text"].encode()) for each in filter(is_kept, validation))


def test_a_stream_with_both_resumes_anywhere_on_any_ranks(project, small_lanes, no_copies):
    for number in range(3):
        project.file(f"web/{number}.jsonl", lines(records(600)[number::3]))
    project.data["sources"]["web"] = {"files": "web/*.jsonl", "filters": FILTERS, "repeat": REPEAT}
    batches = project.resolve().batches
    assert batches.plan.sources[0].lanes > 1

    def rows(step, ranks):
        parts = (next(batches.parts(batches.cursor_at(step), rank, ranks)) for rank in range(ranks))
        return sorted((slot, row.input_ids.tolist()) for part in parts for slot, _, row in part.rows)

    unbroken = project.preview(120)
    for step, ranks in ((3, 2), (47, 4), (119, 1)):
        assert [row for _, row in rows(step, ranks)] == [row["input_ids"] for row in unbroken[8 * step :][:8]]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_tables_keep_what_json_lines_do(project, tokenizer, kind):
    given = records(100)
    flat = [
        {"text": r["text"], "quality": r["quality"], "meta.site": f" {r['meta']['site']}", "cluster": r["cluster"]}
        for r in given
    ]
    csv.writer(table := io.StringIO()).writerows([flat[0], *(each.values() for each in flat)])
    columns = {key: [each[key] for each in given] for key in given[0]}
    content = parquet(columns, row_group_size=16) if kind == "parquet" else table.getvalue().encode()
    project.data["sources"]["web"] = {
        "files": project.file(f"web.{kind}", content),
        "filters": FILTERS,
        "repeat": REPEAT,
    }
    rows = project.preview(epoch_of(given).total(), *WHOLE_DOCUMENTS, "data.global_batch_size=1")
    assert Counter(texts_in(rows, tokenizer)) == epoch_of(given)


@pytest.mark.parametrize(
    ("sign", "value", "kept"),
    [
        ("=", 2, "2"),
        ("==", 2, "2"),
        ("!=", 2, "13"),
        ("<", 2, "1"),
        ("<=", 2, "12"),
        (">", 2, "3"),
        ("in", [1, 3], "13"),
    ],
)
def test_each_operator_fails_a_null(project, tokenizer, sign, value, kept):
    path = project.file("web.jsonl", lines({"text": str(each), "n": each} for each in (1, 2, 3, None)))
    project.data["sources"]["web"] = {"files": path, "filters": [["n", sign, value]]}
    assert set(texts_in(project.preview(1, *WHOLE_DOCUMENTS), tokenizer)) == set(kept)


@pytest.mark.parametrize("way", WAYS[:4])
def test_a_filter_that_keeps_nothing_is_refused(project, read_as, refusal, way):
    project.data["sources"]["web"] = {
        "files": project.file("web.jsonl", lines(records())),
        "filters": [["quality", ">", 1]],
    }
    project.data["validation"] = {"holdout": 0.1}
    assert "filtered out" in refusal(lambda: (read_as(way), project.preview(1)))


def test_the_search_through_a_large_stream_gives_up_and_a_sparse_filter_is_sized(
    project, no_copies, monkeypatch, refusal
):
    monkeypatch.setattr("open_llama.data.sizes._PLACE_RECORDS", 100)
    noise = random.Random(0)
    given = ({"text": "ka lo mi", "n": number % 20, "id": noise.randbytes(32).hex()} for number in range(40_000))
    path = project.file("web.jsonl.gz", gzip.compress(lines(given), 1))
    project.data.update(max_cached_bytes=0, sources={"web": {"files": path, "filters": [["n", "=", 99]]}})
    read = refusal(project.preview, 1).partition("filtered out ")[2]
    assert int(read.replace(",", "")) < 10_000
    project.data["sources"]["web"]["filters"][0][2] = 0
    assert project.resolve("data.packing=pad").plan.sources[0].size.epoch_rows == pytest.approx(2000, rel=0.2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"filters": [["qualty", ">", 0]]}, "line 1: no field 'qualty' (fields found: 'text', 'quality', 'meta.site'"),
        ({"filters": [["meta.site", ">", 0]]}, "and filters compares it with a number"),
        ({"filters": [["cluster", "=", "2"]]}, "and filters compares it with text"),
        ({"filters": ["quality", ">", 0]}, "filters: expected a list of conditions"),
        ({"filters": [["quality", "=>", 0]]}, "=> is no operator"),
        ({"filters": [["meta.site", "in", "a"]]}, "meta.site in takes a list"),
        ({"filters": [["quality", "!=", None]]}, "must be compared with numbers"),
        ({"repeat": {"field": "size", "times": {1: 2}}}, "name the right one with repeat"),
        ({"repeat": {"field": "cluster", "times": {1: 1.5}}}, "repeat.times"),
        ({"files": None, "tokens": "x", "filters": FILTERS}, "filters needs text"),
    ],
)
def test_mistakes_are_named(project, refusal, keys, message):
    project.data["sources"]["web"] = {"files": project.file("web.jsonl", lines(records()))} | keys
    assert message in refusal(project.preview, 1)


def test_stats_counts_what_plain_python_does(project):
    given = records()
    given += [given[number] for number in range(0, 60, 3)]
    kept = [each["text"] for each in filter(is_kept, given)]
    project.data["sources"]["web"] = {
        "files": project.file("web.jsonl", lines(given) + b"{\n"),
        "filters": FILTERS,
        "repeat": REPEAT,
    }
    project.source("books", [*kept[:7], "A book."])
    web, books = json.loads(tool("stats", project.path, "--json"))["sources"].values()
    sizes = sorted(len(each.encode()) for each in kept)
    assert (web["documents"], web["bytes"], web["filtered"]) == (len(kept), sum(sizes), len(given) - len(kept))
    assert (web["duplicates"], web["skipped"], web["sampled"]) == (len(kept) - len(set(kept)), 1, False)
    assert (web["lengths"]["median"], web["lengths"]["longest"]) == (statistics.median_low(sizes), sizes[-1])
    assert (books["documents"], books["duplicates"], books["in_earlier_sources"]) == (8, 0, 7)
    assert "~" not in tool("stats", project.path, "data.sources.books=null")


def test_stats_reads_no_more_than_it_is_allowed_and_says_so(project):
    given = records(20_000)
    project.data["sources"]["web"] = {"files": project.file("web.jsonl", lines(given)), "filters": FILTERS}
    project.source("book", documents("book", 5))
    web, book = json.loads(tool("stats", project.path, "--json", "--max-bytes=200000"))["sources"].values()
    kept = sum(map(is_kept, given))
    assert (web["sampled"], book["sampled"], book["documents"]) == (True, False, 5)
    assert web["documents_read"] < kept / 2 and web["documents"] == pytest.approx(kept, rel=0.06)
    assert web["filtered"] == pytest.approx(len(given) - kept, rel=0.06)
    assert "estimated from a sample" in tool("stats", project.path, "--max-bytes=200000")
