"""A bad shard costs no work: the run saves its last whole step, and goes on once the shard is mended."""

import gzip
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.support import documents, jsonl, mostly_slow
from tests.support.file_server import serving
from tests.support.runs import at_step, history, steps_saved

# A source of many gigabytes in small: it is read from its files, and its samples do not reach the fault.
AS_IF_LARGE = """
from tests.support import use_no_copies, use_small_lanes
from open_llama.data import sizes, streams
use_no_copies(), use_small_lanes()
sizes._PLACE_BYTES = sizes._COMPRESSED_PLACE_BYTES = sizes._MOST_PLACE_BYTES = 1
streams._LARGEST_REMOTE_PART, streams._BLOCK_DOCUMENTS, streams._FIRST_CHUNK, streams._AHEAD_FROM = 2, 8, 1, 10**6
"""
TEXTS = documents("x", 160, words=(2, 6))
WHOLE = gzip.compress(jsonl(TEXTS))
CUT = WHOLE[: len(WHOLE) * 3 // 4]
FAULTS = {
    "cut": CUT,
    "filled with zeros": CUT.ljust(len(WHOLE), b"\0"),
    "a bad line": gzip.compress(jsonl(TEXTS).replace(TEXTS[100].encode(), b"\xff")),
}


@pytest.fixture(autouse=True)
def streamed(project):
    project.data.update(
        max_cached_bytes=0, packing="pad", seq_length=64, lanes=2, sources={"x": {"files": "x.jsonl.gz"}}
    )
    project.training.update(max_steps=20, save_steps=1000, per_device_train_batch_size=2)


def stopped_at(run):
    [step] = steps_saved()
    assert 0 < step < 20 and f"Step {step} is saved" in run.stderr and f"step {step}/20" in run.stderr
    assert f"step {step + 1}/20" not in run.stderr and "Traceback" not in run.stderr
    return step


@pytest.mark.parametrize(("ranks", "workers"), mostly_slow([(2, 0), (1, 0), (2, 1)], several=True))
def test_a_bad_byte_stops_all_ranks_with_a_save_and_the_resume_skips_that_line_alone(project, forks, ranks, workers):
    content = jsonl(TEXTS).replace(TEXTS[100].encode(), b"caf\xe9")  # only one rank reads it
    project.file("x.jsonl.gz", gzip.compress(content))
    project.training["dataloader_num_workers"] = workers
    launch = {"ranks": ranks, "before": AS_IF_LARGE}
    run = forks.run(project.path, status=2, **launch)
    stopped_at(run)
    assert re.search(r"error: .*x\.jsonl\.gz, line 101: this is not UTF-8.*skip_bad_rows", run.stderr)

    forks.run(project.path, "data.skip_bad_rows=true", **launch)
    forks.run(project.path, "data.skip_bad_rows=true", "training.output_dir=unbroken", **launch)
    assert history(project, "out") == history(project, "unbroken")
    assert history(project, "out")[-1]["skipped_rows"] == 1
    resumed, unbroken = (load_file(f"{folder}/model.safetensors") for folder in ("out", "unbroken"))
    assert all(torch.equal(resumed[key], unbroken[key]) for key in unbroken)


@pytest.fixture(params=mostly_slow(["local", "remote"]))
def put(request, project):
    """Gives the source's one file this content."""
    if request.param == "local":
        yield lambda content: project.file("x.jsonl.gz", content)
        return
    with serving("x.jsonl.gz") as server:
        project.data["sources"]["x"]["files"] = server.url
        yield lambda content: setattr(server, "content", content)


@pytest.mark.parametrize("fault", mostly_slow(FAULTS))
def test_a_run_goes_on_when_a_shard_is_mended_but_not_on_another_file(project, forks, tokenizer, put, fault):
    put(FAULTS[fault])
    run = forks.run(project.path, status=2, before=AS_IF_LARGE)
    step = stopped_at(run)
    assert fault != "cut" or "x.jsonl.gz: this file is truncated; fetch it again" in run.stderr

    put(gzip.compress(jsonl(["another text", *TEXTS[1:]])))
    assert "has changed" in forks.run(project.path, status=2, before=AS_IF_LARGE).stderr
    assert steps_saved() == [step]

    put(WHOLE)
    assert f"checkpoint-{step}" in forks.run(project.path, before=AS_IF_LARGE).stderr
    assert history(project, "out")[-1]["tokens_seen"] == pytest.approx(
        sum(len(ids) + 1 for ids in tokenizer(TEXTS)["input_ids"]), rel=0.01
    )


def test_a_file_that_changes_in_the_middle_of_a_run_is_never_taken_for_a_mended_one(project, forks):
    project.file("x.jsonl.gz", WHOLE)
    project.file("other.gz", gzip.compress(jsonl(["another text", *TEXTS])))
    swap = at_step(5, "os.replace('other.gz', 'x.jsonl.gz')")
    run = forks.run(project.path, "training.max_steps=60", status=2, before=AS_IF_LARGE + swap)
    assert "has changed" in run.stderr and f"Step {steps_saved()[0]} is saved" in run.stderr
    assert "has changed" in forks.run(project.path, "training.max_steps=60", status=2, before=AS_IF_LARGE).stderr
