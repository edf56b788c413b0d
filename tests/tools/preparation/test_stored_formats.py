"""A corpus that format version 1 prepared, and the plan, cursor and next rows of a run on it.

The files in `format_1` stand for users' folders, so never write them again.
"""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from open_llama import load_config
from open_llama.checkpoints.folder import RunFolder
from open_llama.data.batches import Batches
from open_llama.data.cursor import Cursor
from open_llama.run_data import new_run_data
from tests.support import tool

STORED = Path(__file__).with_name("format_1")
ROWS = json.loads((STORED / "rows.json").read_text())


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def assert_begins_with_an_epoch(rows):
    stored = np.fromfile(STORED / "data/tokens/x/train/00000_00000.ds", "<u2").tolist()
    assert {len(row) for row in rows} == {len(row) for row in ROWS}
    assert sorted(list(itertools.chain(*rows))[: len(stored)]) == sorted(stored)


def test_a_stored_corpus_counts_as_finished_and_fits_its_tokenizer(capsys):
    tool("prepare", "corpus.yaml")
    assert "nothing is left" in capsys.readouterr().err
    assert tool("verify", "data", "--tokenizer=letters").count("ok  ") == 4
    lines = tool("preview", "data/run.yaml", "--jsonl", "--steps=6").splitlines()
    assert_begins_with_an_epoch([json.loads(line)["shift_labels"] for line in lines])


def test_a_stored_run_on_token_folders_goes_on_with_its_count_and_every_token():
    tool("prepare", "corpus.yaml")
    batches = Batches(RunFolder(Path()).plan(), new_run_data(load_config("data/run.yaml"), ranks=1).tokenizer)
    parts = list(itertools.islice(batches.parts(Cursor.load(Path())), 6))
    assert parts[-1].positions["x", 0].tokens == (3 + 6) * 4 * 8
    assert_begins_with_an_epoch([row.shift_labels.tolist() for part in parts for _, _, row in part.rows])
