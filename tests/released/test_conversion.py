"""What 451f59d and 69585a7 stored is converted and goes on. make_stores.py has recorded what they make of it."""

import itertools
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from open_llama import evaluate
from tests.released import observations as seen
from tests.released.stored import assert_holds, contents, go_on, only
from tests.support import mostly_slow, tool

COMMITS = ("69585a7", "451f59d")
RUNS = ("stopped", "lora", "branch", "finished")
LONGER = f"training.max_steps={seen.EXTENDED}"
NOTICE = "is from an earlier release, and is converted"
STREAMED = {f"s{number}" for number in range(150)}
# `make test` takes the newest release, and `make test-slow` the other.
once = pytest.mark.parametrize("results", mostly_slow(COMMITS), indirect=True)


@pytest.fixture(params=COMMITS)
def results(request, work_in):
    return seen.read_json(work_in(request.param) / "results.json")


def scores_of(run):
    return only(run["scores"], "_loss", "_bpb", "_tokens")


def assert_same_division(now, released):
    """The releases never trained what filled no last row of a token folder, which is three documents at most."""
    assert now["scored"] == released["scored"] != []
    assert not set(now["trained"]) & set(released["scored"])
    added = set(now["trained"]) - set(released["trained"])
    assert set(now["trained"]) >= set(released["trained"])
    by_source = Counter(mark[0] for mark in added)
    assert by_source.keys() <= {"t", "m"} and max(by_source.values(), default=0) <= 3


def outcome(folder):
    files = ("model.safetensors", "cursor.json", "data_plan.json", "run_config.yaml")
    return [Path(folder, name).read_bytes() for name in files], seen.metrics(folder)


def restore(folder, copy):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


@pytest.mark.parametrize("name", mostly_slow(RUNS))
def test_a_run_goes_on_with_its_state_schedule_shares_counts_and_scores(results, name):
    run, config, longer = results["runs"][name], f"{name}.yaml", [LONGER] if name == "finished" else []
    if name != "lora":  # whose checkpoint looks for its base where that was. It is exported and scored below.
        assert_holds(seen.scores(config, folder=name), scores_of(run))
    assert seen.sources_from(run["step"], config, *longer) == run["sources"]
    rows = seen.printed("preview", config, *longer, "--jsonl", "--start-step", run["step"], "--steps", 1)
    go_on(config, f"{name}/checkpoint-{run['step']}", *longer)

    now = seen.metrics(name)
    assert now.keys() == run["metrics"].keys()
    # The padded rows of these runs hold other numbers of tokens in another order.
    kept = ("learning_rate", "tokens_seen_om") if name in ("stopped", "branch") else ("learning_rate", "tokens_seen")
    for step, released in run["metrics"].items():
        assert_holds(now[step], released if int(step) <= run["step"] else only(released, *kept), f"step {step}")
    targets = sum(token != -100 for row in rows for token in row["shift_labels"])
    assert now[str(run["step"] + 1)]["tokens_seen"] == run["metrics"][str(run["step"])]["tokens_seen"] + targets
    assert_holds(now[max(now, key=int)], scores_of(run))
    assert_holds(seen.scores(config, *longer, folder=name), scores_of(run))
    assert_same_division(seen.division(config), run)


@pytest.mark.parametrize("name", ["stopped", "lora"])
def test_the_rest_of_a_streams_epoch_is_the_text_that_it_has_not_trained(results, name):
    """Under 69585a7 a stream of packed rows stood at the start of 64 documents, some of which it had trained."""
    from transformers import AutoTokenizer

    run, tokenizer = results["runs"][name], AutoTokenizer.from_pretrained("base")
    before, epoch = STREAMED & set(run["before"]), STREAMED & set(run["trained"])
    rows = seen.printed("preview", f"{name}.yaml", "--jsonl", "--start-step", run["step"], "--steps", 60)
    marks = [seen.marks_in(tokenizer, [row["shift_labels"]]) for row in rows if row["source"] == "streamed"]
    end = next(row for row, since in enumerate(itertools.accumulate(marks)) if before | set(since) == epoch)
    rest = list(itertools.chain(*marks[: end + 1]))
    assert len(before) > 5
    if name == "stopped":  # whose rows hold one document each
        assert sorted(rest) == sorted(epoch - before)
    elif "451f59d" in Path("lora/data_plan.json").read_text():
        assert len(before & set(rest)) <= 3  # those that the first and the last row cut


@once
def test_the_conversion_is_announced_once_and_a_second_resume_is_bit_identical(results, capsys):
    shutil.copytree("stopped", "copy")
    seen.train("stopped.yaml")
    unbroken = outcome("stopped")
    restore("stopped", "copy")
    capsys.readouterr()
    seen.train_until(5, "stopped.yaml")
    assert capsys.readouterr().err.count(NOTICE) == 1
    seen.train("stopped.yaml")
    assert NOTICE not in capsys.readouterr().err
    assert outcome("stopped") == unbroken


@pytest.mark.parametrize("results", mostly_slow(COMMITS, quick=0), indirect=True)
def test_a_kill_at_any_write_of_the_conversion_loses_nothing(results, monkeypatch):
    """A copy of the folder just before a file takes its name is what a kill leaves there."""
    copies, rename = {}, os.replace

    def copy_and_rename(source, target):
        if Path(target).resolve().parent == Path("stopped").resolve() and Path(target).name not in copies:
            copies[Path(target).name] = shutil.copytree("stopped", f"copies/{len(copies)}")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_rename)
        seen.train_until(seen.STOP + 1, "stopped.yaml")
    seen.train("stopped.yaml")
    unbroken = outcome("stopped")
    assert copies.keys() >= {"data_plan.json", "run_config.yaml", "resumes.json"}
    for name, copy in copies.items():
        restore("stopped", copy)
        seen.train("stopped.yaml")
        assert outcome("stopped") == unbroken, name


@once
def test_a_new_branch_takes_over_the_state_and_holdout_and_leaves_its_parent_alone(results):
    before, run = contents(Path("stopped")), results["runs"]["stopped"]
    go_on("branch.yaml", f"stopped/checkpoint-{seen.STOP}", "training.output_dir=new", f"training.max_steps={seen.END}")
    now = seen.metrics("new")
    assert_holds(now, {step: only(line, "learning_rate", "tokens_seen_om") for step, line in run["metrics"].items()})
    assert_holds(now[str(seen.END)], scores_of(run))
    assert contents(Path("stopped")) == before


@once
def test_tools_that_read_a_run_leave_it_as_it_is(results):
    before = {name: contents(Path(name)) for name in (*RUNS, "sweep")}
    for name in RUNS:
        shares = json.loads(Path(name, "data_plan.json").read_text())["stages"][0]["shares"]
        planned = seen.printed("plan", f"{name}.yaml", "--json")
        assert name in ("stopped", "branch") or planned["shares"] == pytest.approx(shares)
        tool("preview", f"{name}.yaml")
        tool("report", name, "--output", f"{name}.html")
        assert ">om<" in Path(f"{name}.html").read_text(encoding="utf-8")
    assert seen.printed("fit", "sweep", "--metric", "loss", "--json")["shares"].keys() == {"en", "om", "fr"}
    seen.train("finished.yaml")
    tool("export", f"lora/checkpoint-{seen.STOP}", "--base", "base", "--output", "exported")
    for model, name in (("finished", "finished"), (f"stopped/checkpoint-{seen.STOP}", "stopped")):
        assert_holds(
            seen.scores(f"{name}.yaml", f"model={model}", folder=f"of-{name}"), scores_of(results["runs"][name])
        )
    assert {name: contents(Path(name)) for name in before} == before
    # The way to score any other model on a run's holdout. The scores are saved in the run's folder.
    evaluate.main(["lora.yaml", "model=exported"])
    [saved] = Path("lora").rglob("eval_results.json")
    assert_holds(seen.read_json(saved), scores_of(results["runs"]["lora"]))


@pytest.mark.parametrize("results", COMMITS[:1], indirect=True)
def test_an_earlier_data_version_is_refused_with_the_upgrade_step_and_a_saved_config_launches(results, refusal, capsys):
    for version in (1, 2):
        message = refusal(seen.train, "stopped.yaml", f"data.version={version}")
        assert f"data.version: {version} is not offered; remove the key" in message
    shutil.copy("stopped/run_config.yaml", "saved.yaml")
    assert seen.read_yaml("saved.yaml")["data"]["version"] == 3
    seen.train("saved.yaml")
    assert "data.version is ignored" in capsys.readouterr().err
    assert seen.read_json("stopped/cursor.json")["step"] == seen.END
    assert "version" not in seen.read_yaml("stopped/run_config.yaml")["data"]


def test_a_new_run_is_not_taken_for_an_earlier_one_by_the_name_of_a_source(project, capsys):
    project.source("texts", ["kalo mi"] * 40)
    project.train("training.max_steps=1")
    project.train("training.max_steps=2")
    assert NOTICE not in capsys.readouterr().err


def test_a_run_of_9ade557_that_read_the_cached_copies_and_lone_carriage_returns_goes_on(work_in):
    results = seen.read_json(work_in("9ade557") / "results.json")
    assert "cache-" in Path("stopped/data_plan.json").read_text()
    go_on("stopped.yaml", f"stopped/checkpoint-{seen.STOP}")
    last, scores = seen.metrics("stopped")[str(seen.END)], only(results["scores"], "_loss", "_bpb", "_tokens")
    assert_holds(last, scores | only(results["metrics"][str(seen.END)], "tokens_seen"))
    assert_holds(seen.scores("stopped.yaml", folder="stopped"), scores)
    trained = seen.division("stopped.yaml")["trained"]
    assert {f"{name}{number}" for name in "cd" for number in range(12)} < set(trained)


@once
def test_the_run_that_a_sweep_lacks_is_scored_on_the_same_documents(results):
    before, released = contents(Path("sweep")), results["sweep"]
    tool("sweep", "proxy.yaml", "--runs", 4, "--output", "sweep")
    now = contents(Path("sweep"))
    assert [name for name in before if now[name] != before[name] and not name.startswith("configs/")] == []
    kept = {step: only(line, "learning_rate", "tokens") for step, line in released["metrics"].items()}
    assert_holds(seen.metrics("sweep/run-03"), kept)
    assert_same_division(seen.division("sweep/configs/run-03.yaml"), released)
    assert seen.printed("fit", "sweep", "--metric", "loss", "--json").keys() >= results["fit"].keys()


@pytest.mark.parametrize("config", mostly_slow(["trained.yaml", "proxy.yaml"]))
def test_the_states_of_two_ranks_go_on_with_their_tokenizer_shares_and_holdout(results, config, caplog):
    released, loader = results["loaders"][config], seen.loader(config)
    loader.load_state_dict(released["states"])
    assert (loader.step, seen.vocabulary(loader)) == (seen.STOP, released["vocabulary"])
    batches = list(itertools.islice(loader, 5))
    assert [batch["lang_code"].flatten().tolist() for batch in batches] == released["lang_codes"]

    second = seen.loader(config, rank=1, ranks=2)
    second.load_state_dict(released["states"][1])
    assert next(second)["input_ids"].tolist() == batches[0]["input_ids"][1::2].tolist()
    assert caplog.text.count(NOTICE) == 2
    assert_same_division(seen.division(config, json.loads(json.dumps(loader.state_dict()))), released)
    assert caplog.text.count(NOTICE) == 2


def test_a_corpus_that_was_interrupted_is_finished_with_the_same_tokens(results):
    tool("prepare", "corpus.yaml")
    tool("verify", "corpus")
    assert seen.token_files("corpus") == results["corpus"]["tokens"]
    assert_holds(seen.read_yaml("corpus/run.yaml"), results["corpus"]["run"])
