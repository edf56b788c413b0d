import json
from collections import Counter
from pathlib import Path

import pytest

from data_tools.__main__ import main
from tests.support import ROOT, documents, python, tool

PUBLISHED = json.loads(Path(__file__).with_name("bigscience.json").read_text())["alpha"]


@pytest.fixture
def sizes(project):
    return project.file("sizes.json", b'\xef\xbb\xbf{"en": 900, "no": 90, "om": 10}')


def plan(*arguments):
    return json.loads(tool("plan", *arguments, "--json"))


def test_alpha_reproduces_the_published_tables(project):
    path, expected = (
        project.file("sizes.json", json.dumps(PUBLISHED["size_gb"]).encode()),
        PUBLISHED["published_share_by_alpha"],
    )
    results = plan("--sizes", path, "--policy", "alpha", "--alpha", *expected)["alphas"]
    assert len(expected) == 9
    for alpha, shares in expected.items():
        assert results[alpha]["shares"] == pytest.approx(shares, abs=1e-10)
    assert plan("--sizes", path, "--alpha", 0.3) == results["0.3"]


def test_unimax_caps_small_languages_and_shares_the_rest_equally(sizes):
    # Oromo's cap is 20. An equal part of the other 480 is 240, so Norwegian stops at 180.
    shares = plan("--sizes", sizes, "--policy=unimax", "--budget=500", "--max-epochs=2")["shares"]
    assert shares == pytest.approx({"en": 0.6, "no": 0.36, "om": 0.04})


def test_alphas_stand_side_by_side_and_repeats_are_warned_of(sizes, capsys):
    lines = tool("plan", "--sizes", sizes, "--alpha", 0, 1, "--budget", 300).splitlines()
    assert lines[3].split() == ["om", "10", "33.33%", "10.00", "1.00%", "0.30"]
    [warning] = capsys.readouterr().err.splitlines()
    assert "alpha 0: over 4 epochs" in warning and warning.endswith(": om (10.0)")


def test_plan_of_sizes_imports_nothing_heavy(sizes):
    imports = python("-X", "importtime", "-m", "data_tools", "plan", "--sizes", sizes).stderr.split()
    assert "open_llama.mixture.policies" in imports
    assert {"torch", "transformers", "datasets", "numpy"}.isdisjoint(imports)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy=unimax", "--budget=2001", "--max-epochs=2"], "above the 2,000 that 2 epochs"),
        (["--policy=unimax"], "needs --budget"),
        (["--policy=alpha"], "--alpha"),
        (["--alpha=nan"], "--alpha"),
        (["run.yaml"], "either CONFIG or --sizes"),
    ],
)
def test_an_impossible_request_is_refused(sizes, refusal, arguments, message):
    assert message in refusal(main, ["plan", "--sizes", sizes, *arguments])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"en": 1, "en": 2}', "en is given twice"),
        (b'{"en": "1"}', "size of en"),
        (b'{"en": -1}', "size of en"),
        (b'{"en": NaN}', "size of en"),
        (b'{"en": true}', "size of en"),
        (b"{}", "expected JSON"),
        (b"[1]", "expected JSON"),
        (b'{"en": 1,\n}', "line 2"),
        ('{"en": 1}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_sizes_file_is_named_with_its_cause(project, refusal, content, message):
    error = refusal(main, ["plan", "--sizes", project.file("sizes.json", content)])
    assert message in error and "sizes.json" in error


@pytest.mark.parametrize("packing", ["concat", "window", "pad"])
def test_the_plan_of_a_config_is_what_training_gets_in_each_stage(trilingual, packing):
    trilingual.source("books", documents("books", 30), lang="fr")
    trilingual.data.update(
        packing=packing, mixture={"alpha": 0.3}, stages=[{"start_step": 200, "weights": {"om": 1, "fr": 2}}]
    )
    trilingual.training["max_steps"] = 300
    planned, rows = plan(trilingual.path), trilingual.preview(300)
    for part, steps in (
        (planned, range(300)),
        (planned["stages"][0], range(200)),
        (planned["stages"][1], range(200, 300)),
    ):
        for key, figures in (("source", part), ("lang", part["languages"])):
            tokens = Counter(dict.fromkeys(figures["tokens"], 0))
            for row in rows[8 * steps.start : 8 * steps.stop]:
                tokens[row[key]] += 32 - row["shift_labels"].count(-100)
            assert figures["tokens"] == pytest.approx(dict(tokens), abs=100)
    assert planned["epochs"]["om"] == pytest.approx(sum(stage["epochs"]["om"] for stage in planned["stages"]))
    assert ["200", "to", "299", "fr", "all", "66.67%"] in [
        line.split()[:6] for line in tool("plan", trilingual.path).splitlines()
    ]


@pytest.mark.parametrize("packing", ["concat", "window", "pad"])
def test_under_unimax_the_smallest_language_is_read_as_often_as_its_cap(trilingual, tokenizer, packing):
    trilingual.data.update(packing=packing, mixture={"policy": "unimax", "max_epochs": 3})
    trilingual.training["max_steps"] = steps = 60
    lengths = [len(ids) + 1 for ids in tokenizer(documents("om", 20))["input_ids"]]
    one_pass = sum(lengths if packing == "concat" else (min(length, 32) for length in lengths))
    trained = sum(32 - row["shift_labels"].count(-100) for row in trilingual.preview(steps) if row["lang"] == "om")
    assert trained == pytest.approx(3 * one_pass, abs=70)


def test_a_run_longer_than_unimax_allows_is_refused(trilingual, refusal):
    error = refusal(trilingual.train, "data.mixture={policy: unimax, max_epochs: 1}", "training.max_steps=1000")
    assert "data.mixture.max_epochs: a budget of 8,000 rows is above" in error


def test_declared_sizes_need_no_files_and_alphas_replace_the_mixture(project):
    project.data["sources"] = {"en": {"path": "absent/c4", "size": 6400}, "om": {"files": "absent/*", "size": 400}}
    results = plan(project.path, "training.max_steps=25", "--alpha", 0.5, 1)["alphas"]
    assert results["0.5"]["shares"] == pytest.approx({"en": 0.8, "om": 0.2})
    assert results["0.5"]["epochs"] == pytest.approx({"en": 0.8, "om": 3.2})
    assert results["1"]["epochs"] == pytest.approx({"en": 64 / 68, "om": 64 / 68})
    assert tool("plan", project.path, "--alpha", 0.5, 1).splitlines()[2].split() == [
        "om",
        "20.00%",
        "0.51",
        "5.88%",
        "0.15",
    ]


def test_the_fineweb_recipe_keeps_its_cap_and_ends_on_the_small_languages():
    first, last = (planned := plan(ROOT / "recipes/configs/fineweb2_unimax.yaml"))["stages"]
    assert len(planned["shares"]) == 50
    assert max(planned["epochs"].values()) == pytest.approx(2)
    assert last["shares"]["mkd_Cyrl"] > first["shares"]["mkd_Cyrl"]
