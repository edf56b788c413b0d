"""Scores against a naive loop over the stock model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.support import TINY_LLAMA, documents, naive_scores, tool
from tests.support.bases import save_base
from tests.support.runs import go_back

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
    """Nor with what was scored. test_tasks.py has the standard errors."""
    return {
        key: value
        for key, value in scores.items()
        if not (key.endswith("_stderr") or key.startswith(("model", "seq_length", "texts")))
    }


def saved_results(folder="out"):
    """The content of each file of results, with its samples, by the name of its folder without the checksum."""
    found = {}
    for path in Path(folder).rglob("eval_results.json"):
        lines = path.with_name("samples.jsonl").read_text().splitlines() if any(path.parent.glob("samples*")) else []
        samples = [each["text"] for each in map(json.loads, lines) if each["step"] is None]
        found[path.parent.name.rsplit("-", 1)[0]] = json.loads(path.read_text()), samples
    return found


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
    published.evaluate("model=base")
    assert "these scores are of base" in capsys.readouterr().err
    published.evaluate("model=null")
    warnings = capsys.readouterr().err
    assert "go unused without data.language_tokens=true" in warnings and "these scores are of" not in warnings


@pytest.mark.parametrize("kind", ["full", "lora", "from scratch"])
def test_a_runs_config_scores_its_final_model_or_else_its_newest_checkpoint(published, refusal, kind):
    published.config |= {"lora": {"lora": {"r": 2}}, "from scratch": {"model": {"config": TINY_LLAMA}}}.get(kind, {})
    published.train("training.save_steps=2", "training.eval_steps=2")
    logged = {line["step"]: line["eval_loss"] for line in published.metrics("eval_loss")}
    assert logged[4] < logged[2] - 1e-3 < logged[0] - 2e-3
    final = published.evaluate()
    assert (final["eval_loss"], final["model"]) == (pytest.approx(logged[4], abs=1e-5), str(published.output))
    go_back("out", 2)
    early = published.evaluate()
    assert (early["eval_loss"], early["model"]) == (
        pytest.approx(logged[2], abs=1e-5),
        f"{final['model']}/checkpoint-2",
    )
    assert saved_results("out/other_models") == {"out": (final, [])}
    shutil.rmtree("out/checkpoint-2")
    assert "holds no trained model" in refusal(published.evaluate)


def test_no_models_scores_or_samples_replace_those_of_another(published, tokenizer):
    published.config["samples"] = {"fr": "fr 3 ka"}
    published.evaluate()
    base = saved_results()["out"]
    published.train()
    trained = published.evaluate()
    assert without_errors(trained) == pytest.approx(expected_scores("out", tokenizer), abs=1e-5)
    before = saved_results()
    assert before["base"] == base and base[0]["model"] == str(published.folder / "base")
    assert len(base[1]) == 1 and before["out"][1] != base[1]

    files = {path: path.read_bytes() for path in published.output.iterdir() if path.is_file()}
    shutil.rmtree("out/other_models")
    published.evaluate("model=base")
    assert saved_results() == before and files == {path: path.read_bytes() for path in files}
    published.evaluate("model=out")
    assert saved_results() == before
    published.config["model"] = shutil.copytree("out/checkpoint-4", "rival")  # which is no base of the run
    published.evaluate()
    assert saved_results()["rival"][0]["eval_loss"] == trained["eval_loss"] and published.evaluate() == trained


def test_results_that_name_no_model_or_other_weights_under_the_same_name_are_kept(published, tokenizer):
    unnamed = {"format_version": 1, "eval_loss": 1.5}
    published.file("out/eval_results.json", json.dumps(unnamed).encode())
    first, model = published.evaluate(), AutoModelForCausalLM.from_pretrained("base")
    torch.nn.init.normal_(model.lm_head.weight)
    model.save_pretrained("base")
    second = published.evaluate()
    assert without_errors(second) == pytest.approx(expected_scores("base", tokenizer), abs=1e-5)
    assert saved_results() == {"unnamed": (unnamed, []), "base": (first, []), "out": (second, [])}


def test_a_config_scores_the_run_whose_base_was_extended_or_has_moved(bilingual):
    save_base()
    tool("tokenizer", "extend", bilingual.path, "--languages=km", "--new-tokens=5", "--output=extended")
    bilingual.train("model=extended", "data.document_tokens.start=<|endoftext|>", "training.eval_on_start=false")
    expected = pytest.approx(bilingual.metrics("eval_loss")[-1]["eval_loss"], abs=1e-5)
    assert bilingual.evaluate()["eval_loss"] == expected
    bilingual.config["model"] = shutil.move("extended", "elsewhere/extended")
    Path("out/eval_results.json").unlink()
    assert bilingual.evaluate()["eval_loss"] == expected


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


def test_scores_at_another_length_or_with_overrides_stand_beside_the_earlier_ones(published, capsys):
    for change in ("seq_length=32", "seq_length=16", "seq_length=32"):
        published.evaluate(f"data.{change}")
    published.evaluate("config_overrides.rope_parameters.rope_theta=7")
    capsys.readouterr()
    tool("report", "out", "--output", "page.html")
    header, *_, contexts = capsys.readouterr().err.splitlines()
    assert header.count("base") == 3 and header.count('"rope_theta": 7') == 1
    assert sorted(contexts.split()[2:]) == ["16", "32", "32"]
