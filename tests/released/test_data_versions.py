"""Stores with every way to read text, and with a stream in two lanes, from 451f59d and from shortly before 69585a7."""

from pathlib import Path

import pytest

from tests.released import data_versions as stored
from tests.released import observations as seen
from tests.released.stored import assert_holds, go_on, only
from tests.support import mostly_slow, tool


@pytest.fixture(params=mostly_slow([3, 2]), ids="version {}".format)
def results(request, work_in):
    work_in(f"data_version_{request.param}")
    stored.write_text()
    return seen.read_json("results.json")


@pytest.mark.parametrize("packing", mostly_slow(stored.PACKINGS, quick=0))
def test_a_loaders_state_goes_on_to_its_end_and_can_be_saved_again(results, packing):
    loader, again, state = stored.new_loader(packing), stored.new_loader(packing), results[packing]["state"]
    loader.load_state_dict(state)
    next(loader)
    again.load_state_dict(loader.state_dict())
    rows = list(map(stored.digest, loader))
    assert len(rows) == len(results[packing]["rows"]) - state["step"] - 1
    assert list(map(stored.digest, again)) == rows


def test_a_stopped_run_goes_on_and_scores_the_same_documents(results):
    """Its base, which the release scored at step 0, is put in the place of the last weights."""
    tool("report", "run")
    assert ">om<" in Path("run/report.html").read_text(encoding="utf-8")
    go_on("run.yaml", f"run/checkpoint-{stored.STOP}", ends_with="base/model.safetensors")
    metrics = seen.metrics("run")
    assert only(results["metrics"][0], "_bpb")
    assert_holds(metrics[str(stored.END)], results["metrics"][0])
    assert_holds([metrics[str(step)] for step in range(stored.STOP + 1)], results["metrics"][: stored.STOP + 1])
    assert seen.read_json("run/resumes.json")["steps"] == [stored.STOP]
