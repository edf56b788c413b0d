"""Scores against a naive loop over the stock model."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.support import TINY_LLAMA, documents, naive_scores

VALIDATION = {language: documents(f"{language} validation", n) for language, n in (("en", 7), ("fr", 4), ("om", 1))}


def expected_scores(folder, tokenizer, language_tokens=False):
    model, scores = AutoModelForCausalLM.from_pretrained(folder), {}
    for code, (language, texts) in enumerate(VALIDATION.items()):
        start = len(tokenizer) + code if language_tokens else tokenizer.eos_token_id
        scores[language] = naive_scores(model, tokenizer, texts, 32, start, language_tokens)
    tokens = sum(score["tokens"] for score in scores.values())
    return {
        **{f"eval_{language}_{key}": value for language, score in scores.items() for key, value in score.items()},
        "eval_loss": sum(score["loss"] * score["tokens"] for score in scores.values()) / tokens,
        "eval_macro_loss": sum(score["loss"] for score in scores.values()) / 3,
        "eval_macro_bpb": sum(score["bpb"] for score in scores.values()) / 3,
        "format_version": 1,
    }


def without_errors(scores):
    """test_tasks.py has the standard errors."""
    return {key: value for key, value in scores.items() if not key.endswith("_stderr")}


@pytest.fixture
def published(trilingual, tokenizer):
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **TINY_LLAMA)).save_pretrained(
        "base"
    )
    trilingual.config["model"] = "base"
    return trilingual


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_scores_are_exact_at_any_batch_size(published, tokenizer, batch_size):
    scores = published.evaluate(f"training.per_device_eval_batch_size={batch_size}", "data.packing=pad")
    assert without_errors(scores) == pytest.approx(expected_scores("base", tokenizer), abs=1e-5)


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 3), (3, 64)])
def test_scores_are_exact_when_a_rank_has_no_row_of_a_language(published, tokenizer, forks, ranks, batch_size):
    override = f"training.per_device_eval_batch_size={batch_size}"
    forks.run(published.path, override, module="open_llama.evaluate", ranks=ranks)
    scores = json.loads((published.output / "eval_results.json").read_text())
    assert without_errors(scores) == pytest.approx(expected_scores("base", tokenizer), abs=1e-5)
    assert "".join(rank.stdout for rank in forks.started).count(f"{scores['eval_om_bpb']:.4f}") == 1


@pytest.mark.parametrize("language_tokens", [False, True])
def test_a_training_config_scores_the_model_that_it_trained_as_the_run_did(trilingual, tokenizer, language_tokens):
    trilingual.data["language_tokens"] = language_tokens
    trilingual.train()
    logged, expected = trilingual.metrics("step"), expected_scores("out", tokenizer, language_tokens)
    assert {key: logged[-1][key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert without_errors(trilingual.evaluate()) == pytest.approx(expected, abs=1e-5)
    assert trilingual.metrics("step") == logged


def test_scoring_warns_where_the_user_probably_meant_something_else(published, capsys):
    published.train("data.language_tokens=true")
    published.evaluate()
    assert f"add model={published.output}" in capsys.readouterr().err
    published.evaluate("model=out")
    warnings = capsys.readouterr().err
    assert "go unused without data.language_tokens=true" in warnings and "add model=" not in warnings


def test_scoring_needs_no_training_files_or_steps(published, tokenizer):
    scores = published.evaluate("data.sources.en.files=gone/*", "training={output_dir: out}")
    assert without_errors(scores) == pytest.approx(expected_scores("base", tokenizer), abs=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model={config: {}}", "holds no trained model"),
        ("data.language_tokens=true", "data.language_tokens=false"),
        ("data.sources={x: {files: en/train*}}", "no documents to score"),
    ],
)
def test_what_cannot_be_scored_is_refused(published, refusal, override, message):
    assert message in refusal(published.evaluate, override)
