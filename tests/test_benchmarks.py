"""Every case of every benchmark runs at a tiny size, and prints sane figures. No test depends on a timing."""

import math
import os
import re
import shutil

import pytest

from tests.support import ROOT, python
from tests.support.llama_cpp import program

pytestmark = pytest.mark.slow


def printed(script, *arguments, **options):
    """Return the lines of each case's tables, as dicts by column."""
    output = python("-m", f"benchmarks.{script}", "--tiny", *arguments, cwd=ROOT, **options).stdout
    output = re.sub(r"(?m)^[^#|\n].*\n", "", output)  # what a library prints as it is imported
    cases = {}
    for block in output.strip().split("\n\n"):
        if block.startswith("## "):
            lines = cases[block[3:]] = []
        else:
            header, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in block.splitlines())
            lines += [dict(zip(header, row, strict=True)) for row in rows]
    assert all(cases.values()) and not re.search(r"\b(nan|inf)\b", output)
    return cases


def numbers(cell):
    return [float(each.replace(",", "")) for each in re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?", cell)]


def column(lines, name):
    """Return the first number of each cell of a column, which must have some."""
    found = [numbers(line[name])[0] for line in lines if line.get(name)]
    assert found
    return found


def assert_ratios_follow_from_the_figures(lines):
    for line in lines:
        ours, theirs, ratio = (numbers(line[name])[0] for name in ("open_llama", "peer's", "ratio"))
        assert ours > 0 and theirs > 0
        assert ratio == pytest.approx(theirs / ours if line["open_llama"].endswith(" s") else ours / theirs, rel=0.02)


def test_the_loader_is_compared_with_each_peer():
    cases = printed("loader")
    assert min(column(cases.pop("resume"), "open_llama")) > 0
    peers = {"streamed": 2, "cached": 1, "filling": 1, "folders": 2, "short-documents": 2}
    assert {name: len(lines) for name, lines in cases.items()} == peers
    assert_ratios_follow_from_the_figures(line for lines in cases.values() for line in lines)


def test_the_loader_is_compared_with_the_code_of_another_checkout(tmp_path):
    shutil.copytree(ROOT / "open_llama", tmp_path / "open_llama")
    with (tmp_path / "open_llama/loader.py").open("a") as file:
        file.write(f"\nopen({str(tmp_path / 'imported')!r}, 'x').close()\n")  # by one process, or this fails
    cases = printed("loader", "cached", "resume", "--against", tmp_path)
    lines = cases["cached"] + cases["resume"]
    assert [line["peer"] for line in lines] == [str(tmp_path)] * 4 and (tmp_path / "imported").exists()
    assert_ratios_follow_from_the_figures(lines)


def test_scale_measures_every_process_and_writes_as_many_ids_as_datatrove():
    cases = printed("scale")
    assert min(column(cases["world"], "ms, 8 ranks")) > 0
    for name, count in {"languages": 4, "large-sources": 3, "late-step": 2}.items():
        assert [0.01 < peak < 4 for peak in column(cases[name], "peak GB")] == [True] * count
    assert min(column(cases["hub"], "fetched") + column(cases["hub"], "requests for files")) > 0
    assert column(cases["hub"], "told to wait") == [0, 0]
    *theirs, ours = column(cases["tokenize"], "bytes of ids")
    assert set(theirs) == {ours} != {0}
    assert all(numbers(cell)[0] > 0 for cell in cases["preparation-memory"][0].values())


def test_exactness_finds_the_shares_the_tokens_and_the_scores_exact():
    cases = printed("exactness")
    *policies, epoch = cases["mixture"]
    assert len(policies) == 4 and max(column(policies, "largest error, in points")) < 0.1
    assert epoch["repeated or altered"] == "0" and int(epoch["most left of a language"]) < int(epoch["tokens in a row"])
    for line in cases["epochs"]:
        if "missed, repeated" in line["case"]:  # a row's end can cut a mark, and one page is half a percent here
            assert max(numbers(line["default"])) < 3 and max(numbers(line["streamed"])) < 20
    assert len(cases["epochs"]) == 8
    assert [error < 1e-5 for error in column(cases["scores"], "largest difference in a loss, bpb or count")] == [
        True
    ] * 2
    harness, *ours = cases["tasks"]
    assert [line["accuracies"] for line in ours] == [harness["accuracies"]] * 2
    assert max(column(ours, "largest difference")) < 1e-3


def test_large_sources_are_mixed_validated_and_counted():
    cases = printed("large_sources")
    for line in cases["sorted-file"] + cases["shards"]:
        assert numbers(line["sites in 8 steps"])[0] >= 9 and numbers(line["sites validated"])[0] >= 9
    assert max(column(cases["epoch"], "missed")[:1] + column(cases["epoch"], "repeated")[:1]) < 3
    assert [line["left out"] for line in cases["copies"]] == [line["planted"] for line in cases["copies"]]
    [joined], [chats] = cases["joining"], cases["conversations"]
    assert joined["tokens scored before"] == joined["after"] != joined["apart"]
    assert chats["bytes scored"] == chats["bytes that the template takes"]
    assert min(column(cases["lanes"], "1 rank")) > 0 and column(cases["kills"], "ranks") == [1, 2]


def test_faults_kills_a_run_in_a_save_and_resumes_each_kind():
    cases = printed("faults")
    assert column(cases["kills"], "in a save")[0] >= 1 and column(cases["kills"], "identical")[0] > 75
    assert column(cases["full-disk"], "times full") == [2]
    assert [seconds > 0 for seconds in column(cases["resume"], "at step 1")] == [True] * 3


def test_step_gives_the_stock_trainer_the_same_model_and_rows():
    cases = printed("step")
    assert_ratios_follow_from_the_figures(cases["cpu"] + cases["shared-cores"] + cases["muon"] + cases["noise"])
    assert_ratios_follow_from_the_figures(cases["gpu"][2:] + cases["fsdp-loading"][1:])
    assert {"stock", "chunks", "tiles", "the products alone"} <= {line["loss"] for line in cases["loss"]}
    assert column(cases["curve"], "open_llama")[0] == pytest.approx(math.log(400), abs=0.2)  # an untrained model's
    assert max(column(cases["curve"], "largest difference")) < 1e-4


def test_cluster_counts_muons_work_and_its_budget_adds_up():
    cases = printed("cluster")
    assert column(cases["muon-work"], "of an even share") == pytest.approx([1, 1, 1], abs=0.2)
    assert column(cases["muon-work"], "collectives") == [0, 1, 2]
    assert_ratios_follow_from_the_figures(cases["saving"])
    for line in cases["budget"]:
        assert numbers(line["tokens/s on each"])[0] * int(line["GPUs"]) * numbers(line["step"])[0] == pytest.approx(
            2**20 * 1000, rel=0.01
        )


def test_learning_scores_each_rival_and_each_mixture():
    cases = printed("learning")
    counts = {"race": 3, "smaller": 3, "larger": 3, "smollm2": 1, "lora": 2, "pythia": 2, "fitted-mixture": 5}
    scores = {name: column(lines, "mean bits per byte") for name, lines in cases.items()}
    assert {name: len(each) for name, each in scores.items()} == counts
    assert all(0.5 < bits < 9 for each in scores.values() for bits in each)
    default, shorter, adamw = scores["race"]
    assert default < min(shorter, adamw)


def test_scarce_scores_each_run_with_and_without_the_rule():
    cases = printed("scarce")
    assert [premium >= 1 for premium in column(cases.pop("parity"), "premium")] == [True] * 4
    counts = {"tuned": 4, "longer": 2, "few-epochs": 8, "help-pages": 2, "one-book": 2, "continued": 4}
    counts["many-epochs"] = 4
    assert {name: len(lines) for name, lines in cases.items()} == counts
    for line in (line for lines in cases.values() for line in lines):
        assert 0.5 < numbers(line["at their best"])[0] <= numbers(line["scarce"])[0] < 9


def test_adapting_teaches_khmer_and_llama_cpp_gives_our_ids():
    folder = os.path.dirname(program("llama-tokenize"))
    cases = printed("adapting", env={"PATH": os.pathsep.join([folder, os.environ["PATH"]])})
    extended, *_, logits = cases["vocabulary"]
    assert float(extended["extended: part of the Khmer tokens"]) < 1
    assert extended["documents that decode exactly"] == "598 of 598"
    assert float(logits["largest difference of a kept token's logit"]) < 1e-4
    base, *adapted = column(cases["add-language"], "Khmer")
    assert len(adapted) == 6 and max(adapted) < base
    assert column(cases["add-language"] + cases["llama-cpp"], "documents with our ids") == [78] * 3
    assert [peak > 0 for peak in column(cases["tool-memory"] + cases["seven-billion"][:2], "peak GB")] == [True] * 10
