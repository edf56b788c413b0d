"""A plan and a cursor that format version 1 wrote, and the rows that followed them then.

The files in `format_1` stand for users' runs, so never write them again.
"""

import itertools
import json
import shutil
from pathlib import Path

from open_llama.checkpoints import migrate
from open_llama.checkpoints.folder import RunFolder
from open_llama.data.batches import Batches
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import DataPlan
from open_llama.data.records import Skipped
from open_llama.data.streams import TextLane

STORED = Path(__file__).with_name("format_1")
TEXTS = [f"{number}:" + "abcdefg"[number % 7] * (number * 37 % 23) for number in range(60_000)]


def test_a_run_stored_in_format_1_goes_on_with_its_shares_and_counts_and_a_single_lane_at_its_place(project):
    project.source("en", TEXTS[:500], TEXTS[500:50_000], TEXTS[50_000:])
    project.source("om", TEXTS[:9])
    shutil.copytree(STORED, "stored")
    plan, cursor = RunFolder(Path("stored")).plan(), Cursor.load(Path("stored"))
    released = json.loads((STORED / "rows.json").read_text())  # with bytes for tokens, and $ for the end token

    tokenizer = project.resolve("data.sources.en.max_documents=9").tokenizer
    parts = list(itertools.islice(Batches(plan, tokenizer).parts(cursor), len(released)))
    assert [sum(row.source for row in part.rows) for part in parts] == [1, 1, 1, 2, 2, 2]  # rows of om
    for part in parts:
        cursor.positions |= part.positions
    assert sum(position.tokens for position in cursor.positions.values()) == (19_000 + len(released)) * 4 * 16

    place = Cursor.load(Path("stored")).positions["om", 0]
    *_, block = next(TextLane(plan.sources[1].training, plan.seed).portions(place.block, 0))
    assert f"${block[place.document + 1]}${block[place.document + 2]}$" in released[0][3]


def test_a_source_stored_in_format_1_keeps_its_ends_of_lines(project):
    path = project.file("a.txt", b"one\rtwo\n")
    stored = json.loads((STORED / "data_plan.json").read_text())
    source = stored["sources"][0]["texts"]
    source.update(holdout=0, shards=[{"url": path, "size": 8, "format": "text"}])

    def documents():
        return list(DataPlan.from_json(migrate.plan(stored, STORED)).sources[0].training.in_order(Skipped()))

    assert documents() == ["one", "two"]
    source["version"] = 2
    assert documents() == ["one\rtwo"]
