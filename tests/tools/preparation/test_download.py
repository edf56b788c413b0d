"""The real Hub client, against a loopback server."""

import gzip
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, documents, jsonl, python
from tests.support.corpora import C4_CARD
from tests.support.hub_server import COMMIT, Hub

ENGLISH = [[f"en {shard:02} {number:02} ".ljust(100, "x") for number in range(10)] for shard in range(20)]
NORWEGIAN, VALIDATION = documents("no", 30), documents("validation", 6)


def shard(number):
    return f"en/c4-train.{number:05}-of-00020.json.gz"


@pytest.fixture
def hub(corpus):
    files = {shard(number): texts for number, texts in enumerate(ENGLISH)}
    files["en/c4-validation.00000-of-00002.json.gz"] = VALIDATION[:3]
    files["en/c4-validation.00001-of-00002.json.gz"] = VALIDATION[3:]
    files["multilingual/c4-no.tfrecord-00000-of-00001.json.gz"] = NORWEGIAN
    files["multilingual/c4-no-validation.tfrecord-00000-of-00001.json.gz"] = VALIDATION
    corpus.project.data["validation"] = {"split": "validation"}
    corpus.project.data["sources"] = {name: {"path": "allenai/c4", "name": name} for name in ("en", "no")}
    with Hub() as server:
        # Stored, not compressed, so that equal shards have equal sizes.
        server.datasets["allenai/c4"] = {path: gzip.compress(jsonl(texts), 0) for path, texts in files.items()}
        server.datasets["allenai/c4"]["README.md"] = C4_CARD
        server.environment = server.env(corpus.project.folder / "hf") | {"USE_TORCH": "0"}
        yield server


def fetched_english(hub):
    return sorted(path for path in hub.fetched if path.startswith("en/c4-train"))


@pytest.mark.slow
def test_two_copies_fetch_each_shard_once_and_the_rest_needs_no_network(corpus, hub):
    hub.faults = {shard(3): ["drop"], shard(4): [500]}
    command = [sys.executable, *corpus.command("download")]
    copies = [subprocess.Popen(command, env=os.environ | hub.environment, stderr=subprocess.PIPE) for _ in range(2)]
    errors = [copy.communicate(timeout=120)[1] for copy in copies]
    assert [copy.returncode for copy in copies] == [0, 0], errors
    assert fetched_english(hub) == [shard(number) for number in range(20)]
    assert {revision for revision, path in hub.downloads if path.endswith(".gz")} == {COMMIT}
    stored = sorted((corpus.root / "download/en/train").glob("*.gz"))
    assert [path.read_bytes() for path in stored] == [hub.datasets["allenai/c4"][shard(n)] for n in range(20)]
    assert corpus.texts("download/en/validation") == VALIDATION

    # This process is offline. A whole download serves a budget that is chosen afterwards.
    corpus.run("prepare", "corpus.budget={total: 4KB, alpha: 0}")
    assert len(corpus.tokens("en/train")) == 20
    assert len(corpus.tokens("no/validation")) == 6


@pytest.mark.slow
def test_a_budget_fetches_a_seeded_choice_of_no_more_shards_than_it_needs(corpus, hub, refusal):
    corpus.project.source("om", ["o" * 500])
    corpus.project.data["sources"]["om"]["validation"] = {"holdout": 0}
    del corpus.project.data["sources"]["no"]
    corpus.project.data["max_validation_documents"] = 2
    corpus.section["budget"] = {"total": "7KB", "alpha": 0}
    python(*corpus.command("download"), env=hub.environment)
    first, hub.fetched = fetched_english(hub), []
    assert len(first) == 7  # for 6,500 bytes, at 1,000 a shard
    assert first != [shard(number) for number in range(7)]
    assert corpus.texts("download/en/validation") == VALIDATION[:3]
    assert "corpus.budget.total: is 9000, and was" in refusal(corpus.run, "sample", "corpus.budget.total=9KB")
    corpus.run("sample")
    assert len(corpus.texts("sample/en/train")) == 65

    hub.faults = {first[-1]: [403]}
    failed = python(*corpus.command("download", "--output=again"), env=hub.environment, status=2)
    assert f"cannot download hf://datasets/allenai/c4@{COMMIT}/{first[-1]}" in failed.stderr
    assert not (corpus.project.folder / "again/download").exists()
    python(*corpus.command("download", "--output=again"), env=hub.environment)
    assert fetched_english(hub) == first


@pytest.mark.slow
def test_the_c4_recipe_with_max_documents_reads_only_the_first_shards(corpus, hub):
    overrides = ["data.sources={en: {path: allenai/c4, name: en}}", "tokenizer.train.vocab_size=300", "training={}"]
    overrides += ["data.mixture={}"]
    recipe = ROOT / "recipes/corpora/c4_en_es_fr.yaml"
    python(
        "-m", "data_tools", "prepare", recipe, *overrides, "--max-documents=15", "--output=data", env=hub.environment
    )
    assert corpus.texts("download/en/train") == [*ENGLISH[0], *ENGLISH[1][:5]]
    assert {path for _, path in hub.downloads if "c4-train" in path} == {shard(0), shard(1)}
    assert (len(corpus.tokens("en/train")), len(corpus.tokens("en/validation"))) == (15, 6)


def test_a_later_stage_does_not_reach_for_the_network(corpus, hub, refusal):
    assert "data.sources.en: needs `open-llama download` first" in refusal(corpus.run, "sample")
