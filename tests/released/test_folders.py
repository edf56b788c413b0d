"""Folders that commit 9ade557 wrote open and go on. If one fails, mend the product and not the fixture."""

import shutil
from pathlib import Path

import pytest

from tests.released import observations as seen
from tests.released.stored import FIXTURES, RESULTS, assert_holds, contents, go_on, only, without_order
from tests.support import tool

pytestmark = pytest.mark.usefixtures("moved")

TOLERANCE = 2e-5  # of any one weight, since other CPUs round differently


def distance(path, name):
    from safetensors.torch import load_file

    now, released = load_file(path), load_file(FIXTURES / "weights" / f"{name}.safetensors")
    assert {key: (t.shape, t.dtype) for key, t in now.items()} == {k: (t.shape, t.dtype) for k, t in released.items()}
    assert all(tensor.isfinite().all() for tensor in now.values())
    return max((now[key] - released[key]).abs().max().item() for key in released)


def go_on_to_the_released_weights(config):
    folder, _ = seen.STOPPED[config]
    final = FIXTURES / "weights" / f"{Path(folder).name}.safetensors"
    go_on(seen.ready(config), f"{folder}/checkpoint-{seen.STOP}", ends_with=final)
    return folder


@pytest.mark.parametrize("config", seen.STOPPED)
def test_a_stopped_run_previews_rows_of_the_same_sources_and_shape(config):
    assert_holds(without_order(seen.rows_to_come(config)), without_order(RESULTS["runs"][config]["rows"]))


@pytest.mark.parametrize("config", seen.STOPPED)
def test_a_stopped_run_goes_on_with_its_state_rates_token_counts_and_scores(config):
    folder = go_on_to_the_released_weights(config)
    assert seen.read_json(f"{folder}/resumes.json")["steps"] == [seen.STOP]
    now = seen.metrics(folder)
    for step, released in RESULTS["runs"][config]["metrics"].items():
        kept = ("learning_rate", "tokens", "epoch", *(["eval_"] if int(step) == seen.END else []))
        assert_holds(now[step], released if int(step) <= seen.STOP else only(released, *kept), f"step {step}")


@pytest.mark.parametrize("command", ["prepare", "download", "sample", "tokenize", "verify"])
def test_a_prepared_corpus_is_accepted_and_only_its_paths_are_written_again(command, moved):
    tool(command, "corpus.yaml")
    now, released = contents(moved / "corpus"), contents(FIXTURES / "project" / "corpus")
    config, before = (files.pop("run.yaml").decode().partition("\n")[2] for files in (now, released))
    assert {name: content for name, content in now.items() if not name.startswith("logs/")} == released
    home = "/tmp/open_llama_release/project"
    assert config == (before.replace(home, str(moved)) if command in ("prepare", "tokenize") else before)


def test_the_same_text_is_prepared_into_the_same_tokens():
    tool("prepare", "corpus.yaml", "--output", "new")

    def both(folder, suffix):
        return [
            b"".join(map(Path.read_bytes, Path(root, "tokens", folder).glob(f"*{suffix}")))
            for root in ("new", "corpus")
        ]

    for language in ("en", "fr"):
        for suffix in (".ds", ".index", ".bytes"):
            now, released = both(f"{language}/train", suffix)
            assert now == released != b""
        # The held-out documents come in another order. Read so, each id is a character, and the end token is 0.
        now, released = (sorted(ids.decode("utf-16-le").split("\0")) for ids in both(f"{language}/validation", ".ds"))
        assert now == released != [""]


def test_a_resumed_adapter_scores_the_same_and_exports_to_the_same_model():
    go_on_to_the_released_weights("lora.yaml")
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
