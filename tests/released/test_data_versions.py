"""What was stored under each later `data.version` goes on with the rows that its release gave."""

import shutil
from pathlib import Path

import pytest
from open_llama.data.source import DATA_VERSION

from tests.released import data_versions as stored
from tests.released.observations import read_json
from tests.released.stored import assert_holds
from tests.support import mostly_slow, tool


@pytest.fixture(params=range(2, DATA_VERSION + 1), ids="version {}".format)
def results(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored.FIXTURES / f"data_version_{request.param}", tmp_path / "project"))
    stored.write_text()
    return read_json("results.json")


@pytest.mark.parametrize("packing", mostly_slow(stored.PACKINGS))
def test_a_loaders_state_goes_on_with_the_same_rows(results, packing):
    loader, state = stored.new_loader(packing), results[packing]["state"]
    loader.load_state_dict(state)
    assert list(map(stored.digest, loader)) == results[packing]["rows"][state["step"] :]


def test_a_stopped_run_has_the_same_rows_and_ends_in_the_same_scores(results):
    assert list(map(stored.digest, stored.loader())) == results["concat"]["rows"]
    tool("report", "run")
    assert ">om<" in Path("run/report.html").read_text(encoding="utf-8")
    assert_holds(stored.train(), results["metrics"])
    assert read_json("run/resumes.json")["steps"] == [stored.STOP]
