"""Source weights within a language, stages that change them, and the cap on epochs, beside plain arithmetic."""

import json
import random
from collections import Counter

import pytest

from open_llama.errors import UserError
from open_llama.mixture.caps import capped
from tests.support import documents, tool

SIZES = {"web.en": 900_000, "books.en": 100_000, "web.ga": 6_000, "books.ga": 4_000}


@pytest.fixture
def plan(project):
    """Plans a run of 256,000 tokens from declared sizes."""
    project.training["max_steps"] = 1000
    for name, size in SIZES.items():
        project.data["sources"][name] = {"files": "unread", "lang": name[-2:], "size": size}

    def planned(weights=(), **data):
        for name, weight in dict(weights).items():
            project.data["sources"][name]["weight"] = weight
        project.data.update(data)
        return json.loads(tool("plan", project.path, "--json"))

    return planned


WEIGHTS = dict(zip(SIZES, (3, 1, 3, 1), strict=True))


@pytest.mark.parametrize(
    ("mixture", "english"),
    [
        ({"alpha": 0.5}, 10 / 11),
        ({"policy": "proportional"}, 100 / 101),
        ({"weights": {"en": 1, "ga": 4}}, 0.2),
        ({}, 0.5),
    ],
)
def test_weights_divide_the_share_of_their_language_under_any_policy(plan, mixture, english):
    expected = [0.75 * english, 0.25 * english, 0.75 * (1 - english), 0.25 * (1 - english)]
    assert list(plan(WEIGHTS, mixture=mixture)["shares"].values()) == pytest.approx(expected)


def test_a_weight_of_zero_drops_a_source_from_its_languages_size_too(plan):
    shares = plan({"web.en": 0}, mixture={"alpha": 1})["shares"]
    assert list(shares.values()) == pytest.approx([0, 100 / 110, 6 / 110, 4 / 110])


def test_a_stage_changes_weights_from_then_on_and_keeps_the_mixture(plan, project):
    stages = [
        {"start_step": 0.5, "sources": {"web.ga": 0, "books": 9, "web": 1}},
        {"start_step": 0.8, "weights": {"en": 3, "ga": 1}},
    ]
    found = [list(each["shares"].values()) for each in plan(WEIGHTS, mixture={"alpha": 0}, stages=stages)["stages"]]
    assert found[1:] == [pytest.approx([0.05, 0.45, 0, 0.5]), pytest.approx([0.075, 0.675, 0, 0.25])]
    assert "500 to 799  en        books.en  45.00%  34,560    0.35" in " ".join(tool("plan", project.path).split("\n"))


def test_what_a_source_cannot_take_goes_to_its_language_and_then_to_the_others(plan):
    mixture = {"weights": {"en": 9, "ga": 1}, "max_epochs": 3}
    tokens = plan(WEIGHTS, mixture=mixture)["tokens"]  # Irish asks for 19,200 and 6,400
    assert list(tokens.values()) == pytest.approx([172_800, 57_600, 18_000, 7_600])
    tokens = plan(mixture={"alpha": 0, "max_epochs": 3})["tokens"]
    assert list(tokens.values()) == pytest.approx([0.75 * 226_000, 0.25 * 226_000, 18_000, 12_000])


@pytest.mark.parametrize("mixture", [{"alpha": 0, "max_epochs": 2}, {"max_epochs": 2}])
def test_the_cap_holds_over_all_stages_and_leaves_a_late_one_its_part(plan, mixture):
    found = plan(WEIGHTS, mixture=mixture, stages=[{"start_step": 0.9, "weights": {"en": 1, "ga": 9}}])
    assert [found["epochs"][name] for name in ("web.ga", "books.ga")] == pytest.approx([2, 2])
    early, late = (each["languages"]["shares"]["ga"] for each in found["stages"])
    assert late > 2 * early > 0


def test_a_cap_that_cannot_be_kept_and_other_mistakes_are_refused(plan, refusal):
    only_irish = [{"start_step": 0.5, "weights": {"ga": 1}}]
    assert "a stage needs more rows" in refusal(lambda: plan(mixture={"alpha": 0, "max_epochs": 2}, stages=only_irish))
    assert "the run needs 8,000 more rows" in refusal(lambda: plan(mixture={"alpha": 0, "max_epochs": 0.1}, stages=[]))
    stages = [{"start_step": 5, "sources": {"book": 1}}]
    assert "did you mean data.stages.0.sources.books" in refusal(lambda: plan(mixture={}, stages=stages))
    stages = [{"start_step": 5, "sources": {"books": 1}}]
    assert "data.sources.web.en.weight: required from step 5 on" in refusal(lambda: plan(stages=stages))


@pytest.mark.parametrize("seed", range(40))
def test_capped_shares_exist_exactly_when_a_linear_program_finds_some(seed):
    from scipy.optimize import linprog

    draw = random.Random(seed)
    languages = {f"s{number}": draw.choice("abc") for number in range(draw.randint(2, 7))}
    weights = [
        {name: draw.choice([0, 0.01, 1, 50]) or name == "s0" for name in languages} for _ in range(draw.randint(1, 3))
    ]
    asked = [{name: each / sum(own.values()) for name, each in own.items()} for own in weights]
    rows, allowed = (
        [draw.randint(1, 100) for _ in asked],
        {name: draw.choice([0, 3.3, 30.3, 200.3]) for name in languages},
    )
    pairs = [(stage, name) for stage, own in enumerate(asked) for name in own if own[name]]
    by_source, by_stage = (
        [[pair[side] == each for pair in pairs] for each in keys]
        for side, keys in ((1, languages), (0, range(len(rows))))
    )
    if not linprog([0] * len(pairs), by_source, list(allowed.values()), by_stage, rows).success:
        with pytest.raises(UserError):
            capped(asked, rows, allowed, languages)
        return
    found = capped(asked, rows, allowed, languages)
    assert [sum(each.values()) for each in found] == pytest.approx([1] * len(rows))
    assert all(
        sum(own[name] * count for own, count in zip(found, rows, strict=True)) <= most + 1e-6
        for name, most in allowed.items()
    )
    assert all(own[name] == 0 for own, given in zip(found, asked, strict=True) for name in own if not given[name])


@pytest.fixture
def domains(project):
    project.source("web", documents("web", 200), validation=documents("web held", 3), lang="en", weight=1)
    project.source("books", documents("books", 12), validation=documents("books held", 2), lang="en", weight=1)
    project.source("ga", documents("ga", 200), validation=documents("ga held", 2))
    project.data["mixture"] = {"alpha": 0, "max_epochs": 2}
    project.training.update(max_steps=10, eval_on_start=False, eval_steps=100)
    return project


def test_each_source_has_its_tokens_and_scores_and_a_resume_with_a_new_stage_keeps_the_cap(domains):
    domains.train()
    longer = "training.max_steps=20", "data.stages=[{start_step: 14, sources: {books: 9}}]"
    rows = Counter(row["source"] for row in domains.preview(20, *longer))
    domains.train(*longer)
    counts, scores = domains.metrics("loss")[-1], domains.metrics("eval_loss")[-1]
    assert [counts[f"tokens_seen_source_{name}"] for name in ("web", "books")] == [32 * rows["web"], 32 * rows["books"]]
    assert "tokens_seen_source_ga" not in counts and counts["tokens_seen_en"] == 32 * (rows["web"] + rows["books"])
    size = json.loads(tool("plan", domains.path, *longer, "--json"))["sizes"]["books"]
    assert rows["books"] == pytest.approx(2 * size / 32, abs=2)
    for name, other in (("web", "books"), ("books", "web")):
        alone = domains.evaluate(f"data.sources.{other}=null")
        for metric in ("bpb", "loss"):
            assert scores[f"eval_source_{name}_{metric}"] == pytest.approx(alone[f"eval_en_{metric}"])
    assert "| books | " in (domains.output / "README.md").read_text()
    tool("report", "out")
    assert f"{scores['eval_source_books_bpb']:.4f}" in (domains.output / "report.html").read_text()


def test_a_branch_is_told_that_its_parent_has_used_up_a_source(domains, capsys):
    domains.train("training.max_steps=40")
    branch = "branch_from=out/checkpoint-40", "training.output_dir=branch", "training.max_steps=50"
    tool("plan", domains.path, *branch, "data.stages=[{start_step: 40, sources: {books: 9}}]")
    assert "under half of their share: books" in capsys.readouterr().err
