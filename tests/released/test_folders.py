"""Folders that commit 9ade557 wrote go on as they did under it. If one fails, mend the product and not the fixture."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import observations as seen
from tests.released.stored import FIXTURES, RESULTS, assert_holds
from tests.support import tool

pytestmark = pytest.mark.usefixtures("moved")

TOLERANCE = 2e-5  # of any one weight. Other CPUs round differently, and a step moves a weight by up to 0.01.
CHECKPOINT = Path(f"stopped/text/checkpoint-{seen.STOP}")


def distance(path, name):
    from safetensors.torch import load_file

    now, released = load_file(path), load_file(FIXTURES / "weights" / f"{name}.safetensors")
    assert {key: (t.shape, t.dtype) for key, t in now.items()} == {k: (t.shape, t.dtype) for k, t in released.items()}
    assert all(tensor.isfinite().all() for tensor in now.values())
    return max((now[key] - released[key]).abs().max().item() for key in released)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def need_the_same_dropout():
    if seen.dropout_mask() != RESULTS["dropout_mask"]:
        pytest.skip("this build of torch draws other dropout masks from a seed")


@pytest.mark.parametrize("config", seen.STOPPED)
def test_a_stopped_run_previews_the_same_rows(config):
    assert_holds(seen.rows_to_come(config), RESULTS["runs"][config]["rows"])


@pytest.mark.parametrize("config", seen.STOPPED)
def test_a_stopped_run_resumes_to_the_same_weights_losses_and_token_counts(config):
    folder, weights = seen.STOPPED[config]
    seen.train(seen.ready(config))
    assert seen.read_json(f"{folder}/resumes.json")["steps"] == [seen.STOP]
    if config == "text.yaml":
        need_the_same_dropout()
    assert distance(f"{folder}/{weights}", Path(folder).name) < TOLERANCE
    assert_holds(seen.metrics(folder), RESULTS["runs"][config]["metrics"])


def forget_the_optimizer_state():
    import torch

    torch.save(torch.load(CHECKPOINT / "optimizer.pt") | {"state": {}}, CHECKPOINT / "optimizer.pt")


def move_one_lane_by_one_token():
    cursor = seen.read_json(CHECKPOINT / "cursor.json")
    next(lane for lane in cursor["lanes"] if lane["offset"] > 1)["offset"] -= 1
    (CHECKPOINT / "cursor.json").write_text(json.dumps(cursor))


@pytest.mark.parametrize("fault", [forget_the_optimizer_state, move_one_lane_by_one_token])
def test_the_tolerance_lets_no_faulty_resume_pass(fault):
    import xxhash

    need_the_same_dropout()
    fault()
    record = seen.read_json(CHECKPOINT / "checkpoint.json")
    files = contents(CHECKPOINT)
    record["files"] = {name: [len(files[name]), xxhash.xxh3_64_hexdigest(files[name])] for name in record["files"]}
    (CHECKPOINT / "checkpoint.json").write_text(json.dumps(record))
    seen.train("text.yaml")
    assert seen.read_json("stopped/text/resumes.json")["steps"] == [seen.STOP]
    assert distance("stopped/text/model.safetensors", "text") > 20 * TOLERANCE


@pytest.mark.parametrize("command", ["prepare", "download", "sample", "tokenize", "verify"])
def test_a_prepared_corpus_is_accepted_and_only_its_paths_are_written_again(command, moved):
    tool(command, "corpus.yaml")
    now, released = contents(moved / "corpus"), contents(FIXTURES / "project" / "corpus")
    config, before = (files.pop("run.yaml").decode().partition("\n")[2] for files in (now, released))
    assert {name: content for name, content in now.items() if not name.startswith("logs/")} == released
    home = "/tmp/open_llama_release/project"
    assert config == (before.replace(home, str(moved)) if command in ("prepare", "tokenize") else before)


def test_the_same_text_is_prepared_into_the_same_tokens(moved):
    tool("prepare", "corpus.yaml", "data.version=2", "--output", "new")  # whose holdout is the first documents
    now, released = (contents(moved / name / "tokens") for name in ("new", "corpus"))
    tokens = [name for name in released if name.endswith((".ds", ".index", ".bytes"))]
    assert tokens
    assert [name for name in tokens if now[name] != released[name]] == []


def test_a_resumed_adapter_scores_the_same_and_exports_to_the_same_model():
    seen.train("lora.yaml")
    tool("export", "stopped/lora", "--output", "exported")
    assert distance("exported/model.safetensors", "exported") < TOLERANCE
    assert_holds(seen.scores("lora.yaml", "model=stopped/lora", folder="new"), RESULTS["adapter_scores"])


def test_a_finished_run_scores_the_same():
    assert_holds(seen.scores("text.yaml", folder="finished"), RESULTS["scores"])


def test_a_finished_run_is_left_as_it_is(moved):
    before = contents(moved / "finished")
    seen.train(*seen.FINISHED)
    assert contents(moved / "finished").items() >= before.items()


@pytest.mark.parametrize("folder", ["finished", "stopped/text", "stopped/tokens", "stopped/lora", "sweep"])
def test_a_report_opens_every_kind_of_run(folder):
    tool("report", folder)
    page = Path(folder, "report.html").read_text(encoding="utf-8")
    assert "<svg" in page
    assert ">fr<" in page


def test_a_sweep_goes_on_with_the_run_that_it_lacks(moved):
    shutil.rmtree("sweep/run-02")
    before = contents(moved / "sweep")
    tool("sweep", "proxy.yaml", "--runs", 3, "--output", "sweep")
    now = contents(moved / "sweep")
    assert [name for name in before if now[name] != before[name] and not name.startswith("configs/")] == []
    last, released = (seen.metrics(root / "sweep" / "run-02")["10"] for root in (moved, FIXTURES / "project"))
    assert_holds(last, {key: released[key] for key in ("tokens_seen_en", "tokens_seen_fr", "eval_fr_tokens")})
