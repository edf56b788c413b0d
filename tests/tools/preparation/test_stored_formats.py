"""A corpus that format version 1 prepared, and the plan, cursor and next rows of a run on it.

The files in `format_1` stand for users' folders, so never write them again.
"""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from open_llama.data.batches import Batches
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import DataPlan
from open_llama.tokenizer.run_tokenizer import Delimiters
from tests.support import tool

STORED = Path(__file__).with_name("format_1")
ROWS = json.loads((STORED / "rows.json").read_text())


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_a_stored_corpus_counts_as_finished_and_fits_its_tokenizer(capsys):
    tool("prepare", "corpus.yaml")
    assert "nothing is left" in capsys.readouterr().err
    assert tool("verify", "data", "--tokenizer=letters").count("ok  ") == 4
    lines = tool("preview", "data/run.yaml", "--jsonl", "--start-step=3", "--steps=4").splitlines()
    assert [json.loads(line)["shift_labels"] for line in lines] == ROWS


def test_a_stored_run_on_token_folders_goes_on_with_the_same_rows():
    batches = Batches(DataPlan.load(Path()), None, {"x": Delimiters(0, 0, 0, start_opens_rows=False)})
    parts = itertools.islice(batches.parts(Cursor.load(Path())), 4)
    assert [row.shift_labels.tolist() for part in parts for _, _, row in part.rows] == ROWS
