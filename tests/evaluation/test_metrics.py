"""The table of metrics, against plain arithmetic."""

import math
from pathlib import Path

import numpy as np
import pytest

from open_llama.evaluation.metrics import (
    LANGUAGE_METRICS,
    TASK_METRICS,
    Documents,
    ItemScores,
    LanguageMetric,
    Scores,
    TaskMetric,
    is_higher_better,
    score_keys,
)
from tests.support import tool, weights
from tests.support.corpora import word_order_task

LN2 = math.log(2)
FRENCH = Documents(*np.array([[2 * LN2, 10 * LN2], [1, 3], [4, 4]]))
TOKEN_FOLDER = Documents(*np.array([[6.0], [2], [math.nan]]))


def test_a_language_whose_bytes_are_unknown_has_a_loss_and_leaves_no_mean_of_bits_per_byte():
    scores = Scores.of_series({"fr": FRENCH, "om": TOKEN_FOLDER}, {"fr": "abc", "om": None}, ["fr", "om"])
    expected = {"eval_fr_loss": 3 * LN2, "eval_om_loss": 3, "eval_fr_bpb": 1.5}
    expected |= {"eval_loss": 2 * LN2 + 1, "eval_macro_loss": 1.5 * LN2 + 1.5}
    assert set(score_keys({"fr": 8, "om": None, "unscored": 0}, {})) == expected.keys()
    # The documents have 0.5 and 2.5 bits per byte, and the same size.
    assert scores.values == pytest.approx(
        expected | {"eval_fr_bpb_stderr": 1, "eval_fr_tokens": 4, "eval_om_tokens": 2}
    )
    assert scores.by_item == {"eval_fr_bpb": ItemScores(pytest.approx([2, 10]), [4, 4], "abc")}


def test_only_accuracies_are_better_when_higher_whatever_the_task_or_language_is_called():
    higher = ["task_copa_acc", "eval_task_copa_acc_bytes", "task_loss_acc"]
    lower = ["loss", "eval_macro_bpb", "task_acc_answer_bits", "acc_loss", "task_force_bpb", "unknown"]
    assert [key for key in higher + lower if is_higher_better(key)] == higher


@pytest.fixture
def two_new_metrics():
    def right_is_likely(items):
        return ItemScores.of([item.likelihoods[item.answers[0]] for item in items])

    LANGUAGE_METRICS.append(
        LanguageMetric("ppl", "perplexity", lambda each: np.exp(each.nll.sum() / each.tokens.sum()), "lower", ".2f")
    )
    TASK_METRICS.append(TaskMetric("logp", "likelihood of the answer", right_is_likely, "higher"))
    yield
    LANGUAGE_METRICS.pop()
    TASK_METRICS.pop()


def test_a_line_of_the_table_is_logged_shown_and_chooses_the_best_model(trilingual, two_new_metrics, capsys):
    trilingual.config["tasks"] = {"pairs": word_order_task(trilingual)}
    trilingual.training.update(metric_for_best_model="task_pairs_logp", load_best_model_at_end=True, eval_steps=2)
    trilingual.train()
    lines = {line["step"]: line for line in trilingual.metrics("eval_loss")}
    assert lines[4]["eval_task_pairs_logp"] > lines[2]["eval_task_pairs_logp"]
    assert weights("out") == weights("out/checkpoint-4")
    assert lines[4]["eval_fr_ppl"] == pytest.approx(math.exp(lines[4]["eval_fr_loss"]))
    assert trilingual.evaluate()["eval_macro_ppl"] == pytest.approx(lines[4]["eval_macro_ppl"], rel=1e-5)
    terminal = capsys.readouterr().out
    tool("report", "out")
    for text in (terminal, Path("out/README.md").read_text(), Path("out/report.html").read_text()):
        assert f"{lines[4]['eval_fr_ppl']:.2f}" in text
        assert f"{lines[4]['eval_task_pairs_logp']:.4f} ± {lines[4]['eval_task_pairs_logp_stderr']:.4f}" in text
