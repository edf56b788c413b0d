"""Kills, full disks and changed settings."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from pydantic import create_model

from data_tools.preparation import config
from data_tools.preparation.sampling import Sample
from tests.support import documents, jsonl, python, save_tokenizer, tool

# Runs the command again and again in forks. Each gets one rename further, and is killed just before the next.
KILLED_AT_EVERY_RENAME = """
import os, signal, sys
import data_tools.preparation.pipeline, transformers.models.auto.tokenization_auto
from data_tools.__main__ import main

def kill_at_second_rename(event, arguments, renames=[]):
    if event == "os.rename" and not str(arguments[1]).endswith((".json", ".yaml")):
        renames.append(arguments)
        if len(renames) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

for kills in range(500):
    if os.fork() == 0:
        sys.addaudithook(kill_at_second_rename)
        main(sys.argv[1:])
        os._exit(0)
    if (status := os.wait()[1]) != signal.SIGKILL:
        print(kills)
        sys.exit(status)
"""


@pytest.fixture
def unbroken(bilingual):
    bilingual.run("prepare", "--output=unbroken")
    return bilingual.files("unbroken")


@pytest.mark.slow
def test_a_kill_at_every_step_repeats_no_finished_job_and_ends_in_the_same_bytes(bilingual, unbroken):
    done = python("-c", KILLED_AT_EVERY_RENAME, "prepare", bilingual.path)
    assert int(done.stdout.split()[-1]) > 40
    assert bilingual.files() == unbroken
    finished = [line for line in done.stderr.splitlines() if " is done" in line]
    assert len(finished) == len(set(finished)) > 15


@pytest.mark.slow
def test_two_copies_with_two_workers_each_and_a_kill_of_a_launcher(bilingual, unbroken):
    command = [sys.executable, *bilingual.command("sample", "corpus.jobs.tasks=2")]
    victim = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    assert "is done" in victim.stderr.readline()
    os.kill(victim.pid, signal.SIGKILL)
    victim.wait()
    victim.communicate(timeout=30)  # the pipe closes once its workers have gone too
    copies = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    errors = [copy.communicate(timeout=120)[1] for copy in copies]
    assert [copy.returncode for copy in copies] == [0, 0], errors
    bilingual.run("tokenize", "corpus.jobs.tasks=2")
    assert bilingual.files() == unbroken


def test_a_full_disk_is_named_and_loses_nothing(bilingual, unbroken):
    full = "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv.pop(1)),) * 2)"
    for limit in (10, 3000, 7000):
        done = python(
            "-c", f"{full}; import data_tools.__main__ as m; m.main()", limit, "sample", bilingual.path, status=2
        )
        assert "File too large" in done.stderr
        assert "Traceback" not in done.stderr
        assert not (bilingual.root / "sample").exists()
    bilingual.run("prepare")
    assert bilingual.files() == unbroken


@pytest.mark.parametrize(
    "override",
    [
        "training.seed=1",
        "corpus.budget.alpha=0.4",
        "corpus.budget=null",
        "corpus.shard_size=5KB",
        "data.sources.om.max_documents=9",
        "data.max_validation_documents=2",
    ],
)
def test_other_settings_are_refused_by_key(bilingual, refusal, override):
    bilingual.run("sample")
    before = bilingual.files()
    assert override.partition("=")[0] + ": is " in refusal(bilingual.run, "prepare", override)
    assert bilingual.files() == before


def add_keys_to_the_config(monkeypatch):
    """Act as a later release, in which a source, the mixture and the budget each have a new key with a default."""

    def grown(section, **fields):
        return create_model(section.__name__, __base__=section, **fields)

    def type_of(section, key):
        return section.model_fields[key].annotation

    data, new = type_of(config.CorpusConfig, "data"), {"novelty": (str, "off")}
    source, mixture = grown(get_args(type_of(data, "sources"))[1], **new), grown(type_of(data, "mixture"), **new)
    data = grown(data, sources=(dict[str, source], ...), mixture=(mixture, mixture()))
    corpus = grown(config.Corpus, budget=(grown(config.Budget, **new) | None, None))
    monkeypatch.setattr(config, "CorpusConfig", grown(config.CorpusConfig, data=(data, ...), corpus=(corpus, ...)))


def test_a_release_that_adds_keys_with_defaults_accepts_and_stores_the_same_settings(bilingual, monkeypatch, capsys):
    bilingual.project.config["tokenizer"] = {"train": {"vocab_size": 300}}
    bilingual.run("prepare")
    add_keys_to_the_config(monkeypatch)
    capsys.readouterr()
    bilingual.run("prepare", "data.sources.om.novelty='off'")
    assert "was trained before" not in capsys.readouterr().err
    bilingual.run("prepare", "--output=later")
    assert bilingual.files("later") == bilingual.files()


@pytest.mark.parametrize("key", ["data.sources.om.novelty", "corpus.budget.novelty"])
def test_a_new_key_counts_as_a_change_once_it_leaves_its_default(bilingual, refusal, monkeypatch, key):
    bilingual.run("sample")
    add_keys_to_the_config(monkeypatch)
    assert f"{key}: is much, and was off" in refusal(bilingual.run, "sample", f"{key}=much")
    bilingual.run("sample", f"{key}=much", "--output=later")
    assert f"{key}: is off, and was much" in refusal(bilingual.run, "sample", "--output=later")


def test_changed_files_and_another_tokenizer_are_refused_until_their_outputs_are_removed(bilingual, refusal):
    bilingual.run("prepare")
    before = bilingual.files()
    other = save_tokenizer(bilingual.project.folder / "other", documents("other words", 30))
    assert "is another tokenizer" in refusal(bilingual.run, "prepare", f"tokenizer={other}")
    source = Path("om/train-0000.jsonl")
    source.write_bytes(source.read_bytes().replace(b"om 1 ", b"om X "))
    assert "data.sources.om's train data: is" in refusal(bilingual.run, "prepare")
    assert bilingual.files() == before

    shutil.rmtree("om")  # the text is in the sample now
    shutil.rmtree("data/tokens")
    bilingual.run("tokenize", f"tokenizer={other}")
    assert bilingual.files()["tokenizer/tokenizer.json"] != before["tokenizer/tokenizer.json"]
    shutil.rmtree("data/sample")
    bilingual.run("prepare", f"tokenizer={other}")
    assert not Path("data/sample").exists()


def test_a_file_that_changes_between_two_phases_stops_the_command(bilingual, unbroken, refusal, monkeypatch):
    source, cut = Path("om/train-0000.jsonl"), Sample.cut
    original = source.read_bytes()

    def cut_and_change(*arguments):
        source.write_bytes(original.replace(b"om 1 ", b"om X "))
        return cut(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Sample, "cut", cut_and_change)
        assert f"{source} has changed" in refusal(bilingual.run, "prepare")
    source.write_bytes(original)
    bilingual.run("prepare")
    assert bilingual.files() == unbroken


def test_a_bad_row_stops_a_stage_that_goes_on_with_skipping_and_no_other_change(corpus, refusal, capsys):
    texts = documents("x", 60)
    corpus.project.source("x", texts[:30], texts[30:])
    corpus.project.file("x/train-0001.jsonl", jsonl(texts[30:]) + b"{broken\n")
    assert "train-0001.jsonl, line 31: not valid JSON" in refusal(corpus.run, "sample", "corpus.jobs.tasks=1")
    assert "training.seed: is 1, and was 42" in refusal(corpus.run, "sample", "training.seed=1")
    assert "unfinished/sample/x is unfinished" in refusal(corpus.run, "verify")
    corpus.run("sample", "data.skip_bad_rows=true")
    assert "x: skipped 1 rows (0 blank, 1 bad)" in capsys.readouterr().err
    assert sorted(corpus.texts("sample/x/train")) == sorted(texts)


def test_a_source_can_be_added_and_a_stage_asks_for_those_before_it(corpus, refusal):
    corpus.project.source("x", documents("x", 9))
    assert "needs `open-llama sample` first" in refusal(corpus.run, "tokenize")
    corpus.run("prepare")
    stamp = Path("data/tokens/x/train/00000.ds").stat().st_mtime_ns
    corpus.project.source("y", documents("y", 9))
    corpus.run("prepare")
    assert len(corpus.tokens("y/train")) == 9
    assert Path("data/tokens/x/train/00000.ds").stat().st_mtime_ns == stamp


@pytest.mark.parametrize("folder", ["tokenizer", "sample/en", "tokens/om"])
def test_a_folder_of_the_users_is_never_replaced(bilingual, refusal, folder):
    bilingual.project.file(f"data/{folder}/mine.txt", b"mine")
    assert f"{folder} is in the way" in refusal(bilingual.run, "prepare")
    assert bilingual.files() == {f"{folder}/mine.txt": b"mine"}


def test_a_trained_tokenizer_follows_its_mixture_unless_tokens_were_made_with_it(corpus, refusal, capsys):
    corpus.project.config["tokenizer"] = {"train": {"vocab_size": 300}}
    corpus.project.source("x", documents("x", 30))
    corpus.run("prepare")
    corpus.project.source("y", [f"{i} wwwwwwww" for i in range(400)])
    capsys.readouterr()
    corpus.run("prepare")
    assert "was trained before data.sources changed, and is kept" in capsys.readouterr().err
    assert b"wwww" not in corpus.files()["tokenizer/tokenizer.json"]

    shutil.rmtree("data/tokens")
    corpus.run("prepare")
    corpus.run("prepare", "--output=afresh")
    assert corpus.files() == corpus.files("afresh")
    assert b"wwww" in corpus.files()["tokenizer/tokenizer.json"]

    shutil.rmtree("data/tokenizer")
    assert "data/tokenizer has gone" in refusal(corpus.run, "prepare")
    assert "data/tokenizer is missing" in refusal(tool, "verify", "data")


def test_verify_misses_no_source(bilingual, refusal):
    bilingual.run("sample")
    assert "ok " in tool("verify", "data")
    assert "tokens/en is missing" in refusal(bilingual.run, "verify")
    bilingual.run("tokenize")
    shutil.rmtree("data/tokens/om")
    assert "tokens/om is missing" in refusal(tool, "verify", "data")


def test_plan_names_the_way_round_a_corpus_config(bilingual, refusal):
    assert "add corpus=null" in refusal(bilingual.run, "plan")
    assert json.loads(bilingual.run("plan", "corpus=null", "--json"))["shares"].keys() == {"en", "om"}
