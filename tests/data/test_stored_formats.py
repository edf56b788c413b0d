"""A plan and a cursor that format version 1 wrote, and the rows that followed them.

The files in `format_1` stand for users' runs, so never write them again. If this fails, a stored run would resume on
other data: keep the old order for it.
"""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np

from open_llama.data.batches import Batches
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import DataPlan
from open_llama.data.listing import file_shards
from open_llama.data.records import Skipped
from open_llama.tokenizer.run_tokenizer import Delimiters

STORED = Path(__file__).with_name("format_1")


def write_corpus(project):
    texts = [f"{number}:" + "abcdefg"[number % 7] * (number * 37 % 23) for number in range(60_000)]
    project.source("en", texts[:500], texts[500:50_000], texts[50_000:])
    project.source("om", texts[:9])


def rows_after(folder, steps):
    """With bytes for tokens, so that no tokenizer release matters."""

    def encode(texts):
        return [np.array(list(text.encode()), dtype=np.int32) for text in texts]

    delimiters = dict.fromkeys(("en", "om"), Delimiters(ord("^"), ord("$"), 0, start_opens_rows=False))
    parts = Batches(DataPlan.load(folder), encode, delimiters).parts(Cursor.load(folder))
    return [
        [bytes(row.shift_labels.tolist()).decode() for _, _, row in part.rows]
        for part in itertools.islice(parts, steps)
    ]


def test_a_run_stored_in_format_1_goes_on_with_the_same_rows(project):
    write_corpus(project)
    shutil.copytree(STORED, "stored")
    expected = json.loads((STORED / "rows.json").read_text())
    assert rows_after(Path("stored"), len(expected)) == expected


def test_a_source_stored_in_format_1_keeps_its_way_of_reading(project):
    project.file("x/a.txt", b"one\rtwo\n")
    project.file("x/b.jsonl", b'{"text": [{"role": "user", "content": "three"}]}\n')
    project.data.update(sources={"x": {"files": "x/a.txt"}}, skip_bad_rows=True)
    stored = project.resolve().plan.to_json()
    source = stored["sources"][0]["texts"]
    source["shards"] += [shard.saved() for shard in file_shards(["x/b.jsonl"], "")]
    assert list(DataPlan.from_json(stored).sources[0].training.in_order(Skipped())) == ["one\rtwo", "three"]
    del source["version"], source["paragraphs"], source["templates"]
    assert list(DataPlan.from_json(stored).sources[0].training.in_order(Skipped())) == ["one", "two"]
