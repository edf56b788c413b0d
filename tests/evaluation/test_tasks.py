"""Tasks and samples, against a stock model that is given one choice or one prompt at a time."""

import json
import math
import re
import statistics
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from open_llama.command_line import config_at
from open_llama.config.loading import SMOKE_RECIPE
from tests.support import FSDP2, documents, ids, naive_scores, tool, weights
from tests.support.corpora import word_order_task
from tests.support.runs import go_back, history

CONTEXTS = documents("fr", 24, words=(1, 20))
ITEMS = [
    {"context": context, "choices": [" ka", " lo", " mine suta", " 語"][: 2 + number % 3], "answer": number % 2}
    for number, context in enumerate(CONTEXTS)
]


def lines(items):
    return "\n".join(map(json.dumps, items)).encode()


@pytest.fixture
def run(trilingual):
    quiz = {"files": trilingual.file("quiz.jsonl", lines(ITEMS)), "lang": "fr"}
    trilingual.config["tasks"] = {"quiz": quiz, "pairs": word_order_task(trilingual)}
    trilingual.config["samples"] = {"fr": ["fr 3 ka", ""], "om": "om"}
    trilingual.training.update(max_steps=6, eval_steps=3, save_steps=3)
    return trilingual


@torch.no_grad()
def likelihood(model, tokenizer, start, context, choice, opens_rows):
    tokens = ids(tokenizer, context + choice)
    count, inputs = len(tokens) - len(ids(tokenizer, context)), [start, *tokens][-33:-1]
    logits = model(input_ids=torch.tensor([[start if opens_rows else inputs[0], *inputs[1:]]])).logits[0, -count:]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[-count:]), reduction="sum").item()


def samples(folder="out"):
    return [json.loads(line) for line in Path(folder, "samples.jsonl").read_text(encoding="utf-8").splitlines()]


def of_tasks(line):
    return {key: value for key, value in line.items() if key.startswith("eval_task_")}


@pytest.mark.parametrize(
    ("model_type", "language_tokens", "chunked"),
    [("llama", False, True), ("gemma2", True, True), ("gpt2", True, False), ("mixtral", False, True)],
)
def test_scores_and_samples_are_those_of_the_stock_model(
    run, monkeypatch, capsys, model_type, language_tokens, chunked
):
    if not chunked:
        monkeypatch.setattr("open_llama.training.fast_path.logit_transform", lambda model: None)
    run.config["model"]["config"] |= {"model_type": model_type, "num_key_value_heads": 2, "head_dim": 16}
    if model_type == "gpt2":
        run.config["model"]["config"] = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2}
    run.train(f"data.language_tokens={language_tokens}")
    printed, scores = capsys.readouterr(), run.metrics("eval_loss")[-1]
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out").eval(), AutoTokenizer.from_pretrained("out")
    start = tokenizer.convert_tokens_to_ids("<|lang:fr|>") if language_tokens else tokenizer.eos_token_id
    right, by_bytes, nll = [], [], 0
    for item in ITEMS:
        each = {c: likelihood(model, tokenizer, start, item["context"], c, language_tokens) for c in item["choices"]}
        answer = item["choices"][item["answer"]]
        right.append(max(each, key=each.get) == answer)
        by_bytes.append(max(each, key=lambda choice: each[choice] / len(choice.encode())) == answer)
        nll -= each[answer]
    too_long = sum(max(len(ids(tokenizer, item["context"] + c)) for c in item["choices"]) > 32 for item in ITEMS)
    expected = {"acc": sum(right) / 24, "acc_bytes": sum(by_bytes) / 24, "answer_bits": nll / math.log(2) / (3 * 24)}
    expected |= {"acc_stderr": statistics.stdev(right) / 24**0.5, "chance": 13 / 36, "items": 24, "truncated": too_long}
    assert {key: scores[f"eval_task_quiz_{key}"] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert 0 < too_long < 24 and f"tasks.quiz: {too_long} of 24 items" in printed.err
    assert f"{expected['acc']:.1%} ± {expected['acc_stderr']:.1%}" in printed.out.partition("acc at 6")[2]
    assert of_tasks(run.evaluate(f"data.language_tokens={language_tokens}")) == of_tasks(scores)

    assert [each["step"] for each in samples()] == [step for step in (0, 3, 6, None) for _ in range(3)]
    for sample in samples()[6:8]:
        given = torch.tensor([[start, *ids(tokenizer, sample["prompt"])]])
        new = model.generate(given, max_new_tokens=16, do_sample=False)[0, given.shape[1] :]
        assert (sample["lang"], sample["text"]) == ("fr", tokenizer.decode(new, skip_special_tokens=True))
    results = {
        (each.dataset_name, each.metric_type): each.metric_value
        for each in ModelCard.load("out/README.md").data.eval_results
    }
    assert results["quiz", "acc"] == round(expected["acc"], 4) and results["pairs", "chance"] == 0.5


def test_they_change_no_bit_of_training_and_survive_a_resume(run):
    run.config["model"]["config"]["attention_dropout"] = 0.1
    run.train()
    run.train("tasks=null", "samples=null", "training.output_dir=plain")
    assert weights("out") == weights("plain")
    before = history(run, "out"), samples()
    go_back("out", 3)
    run.train("training.per_device_eval_batch_size=8")
    assert (history(run, "out"), samples()) == before
    run.train("training.output_dir=plain", "training.max_steps=9")
    assert [line["step"] for line in run.metrics("eval_task_quiz_acc", "plain")] == [9]


@pytest.mark.parametrize("layout", [{"env": FSDP2}, {}], ids=["fsdp2", "ddp"])
@pytest.mark.slow
def test_two_ranks_and_another_batch_size_give_the_same_scores(run, forks, layout):
    run.train("training.learning_rate=0")
    smaller = "import open_llama.evaluation.tasks as t; t._BATCH_TOKENS = 40"  # an odd number of batches of prompts
    overrides = ["training.output_dir=two", "training.learning_rate=0", "training.per_device_eval_batch_size=3"]
    forks.run(run.path, *overrides, ranks=2, before=smaller, **layout)
    for one, two in zip(run.metrics("eval_loss"), run.metrics("eval_loss", "two"), strict=True):
        assert of_tasks(two) == pytest.approx(of_tasks(one), abs=1e-5)
        assert two["eval_en_bpb_stderr"] == pytest.approx(one["eval_en_bpb_stderr"], abs=1e-5)
    assert samples("two") == samples()


def test_an_adapter_starts_at_the_scores_of_its_base_and_ends_at_those_of_its_export(run):
    run.train("training.output_dir=base")
    run.train("model=base", "tokenizer=null", "lora={r: 2}")
    first, *_, last = run.metrics("eval_loss")
    assert of_tasks(first) == pytest.approx(of_tasks(run.metrics("eval_loss", "base")[-1]), abs=1e-5)
    tool("export", "out", "--output", "merged")
    assert of_tasks(run.evaluate("model=merged")) == pytest.approx(of_tasks(last), abs=1e-5) != of_tasks(first)


def test_the_best_model_has_the_highest_accuracy_and_tasks_need_no_documents(run):
    for source in run.data["sources"].values():
        del source["validation"]
    run.training.update(metric_for_best_model="task_quiz_acc", load_best_model_at_end=True, max_steps=12)
    run.train("training.eval_on_start=false", "training.learning_rate=0.05")
    accuracies = {line["step"]: line["eval_task_quiz_acc"] for line in run.metrics("eval_task_quiz_acc")}
    assert len(set(accuracies.values())) > 1 and not run.metrics("eval_loss")
    assert weights("out") == weights(f"out/checkpoint-{max(accuracies, key=accuracies.get)}")


def test_choices_that_tie_share_the_credit_and_one_that_melts_into_its_context_is_scored(project, tokenizer):
    assert len(ids(tokenizer, " k")) >= len(ids(tokenizer, " ka"))
    project.source("en", documents("en", 9))
    items = {
        "tie": {"choices": ["ka", "ka"], "answer": 0},
        "melts": {"context": " k", "choices": ["a", "é"], "answer": 0},
    }
    project.config["tasks"] = {n: {"files": project.file(f"{n}.jsonl", lines([items[n]])), "lang": "sw"} for n in items}
    project.train("training.max_steps=1")
    scores = project.metrics("eval_task_tie_acc")[0]
    assert scores["eval_task_tie_acc"] == 0.5
    assert scores["eval_task_melts_answer_bits"] == pytest.approx(math.log2(400) / len(" ka"), rel=0.05)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            b'{"choices": ["a", "b"], "answer": 2}',
            "line 2: answer must be the index of the right choice, a number from 0 to 1",
        ),
        (b'{"question": "Why?", "choices": ["a", "b"], "answer": 1.0}', "line 2: question would not be read"),
        (b'{"choices": ["a", "b"], "answer": true}', "line 2: answer must be"),
        (b'{"choices": "ab", "answer": 0}', "line 2: choices must be a list"),
        (b'{"choices": ["a", ""], "answer": 0}', "line 2: choices must be a list"),
        (b'{"context": 7, "choices": ["a", "b"], "answer": 0}', "line 2: context must be a string"),
        (b'{"choices": ["a", "\\ud800"], "answer": 0}', "line 2: the text holds half"),
        (b'{"choices": [', "line 2: not valid JSON"),
    ],
)
def test_a_bad_item_is_named_before_the_first_step(run, refusal, line, message):
    path = run.file("quiz.jsonl", lines(ITEMS[:1]) + b"\n" + line)
    assert f"tasks.quiz: {path}, {message}" in refusal(run.train)
    assert not run.output.exists()


def test_a_mistyped_language_is_refused_before_any_work_unless_the_run_began_with_it(run, refusal):
    assert "tasks.quiz.lang: the run has no language frr; did you mean fr?" in refusal(run.train, "tasks.quiz.lang=frr")
    assert "samples.mo_: the run has no language mo_" in refusal(run.train, "samples.mo_=om")
    assert not run.output.exists()
    run.training.update(max_steps=1, eval_strategy="no", eval_on_start=False)
    run.train()
    assert "did you mean fr?" in refusal(run.evaluate, "tasks.quiz.lang=French")
    only_english = ("data.sources.fr=null", "data.sources.om=null", "tasks.quiz.lang=fr", "samples.eng_Latn=en")
    assert "samples.eng_Latn: the run has no language eng_Latn; did you mean en?" in refusal(
        run.evaluate, *only_english
    )
    stored = Path("out/run_config.yaml")
    stored.write_text(stored.read_text().replace("lang: fr", "lang: frr"))  # as an earlier release accepted it
    run.train("tasks.quiz.lang=frr", "training.max_steps=2")
    assert run.metrics("loss")[-1]["step"] == 2


def test_mistakes_in_the_keys_are_named(run, refusal):
    assert "tasks.quiz.lang: there is no language token for sw" in refusal(
        run.train, "data.language_tokens=true", "tasks.quiz.lang=sw"
    )
    assert "give exactly one of lm_eval, files" in refusal(run.train, "tasks.quiz.lm_eval=xcopa_sw")
    assert "task_quiz_acc" in refusal(run.train, "training.metric_for_best_model=task_quizz_acc")


def test_the_standard_error_of_bits_per_byte_is_over_documents(trilingual, tokenizer):
    trilingual.train()
    model, texts = AutoModelForCausalLM.from_pretrained("out"), documents("en validation", 7)
    sizes = [len(text.encode()) for text in texts]
    bits = [
        naive_scores(model, tokenizer, [text], 32, tokenizer.eos_token_id)["bpb"] * len(text.encode()) for text in texts
    ]
    # The jackknife is another way to the error of a ratio, and agrees to first order.
    without_one = [(sum(bits) - each) / (sum(sizes) - size) for each, size in zip(bits, sizes, strict=True)]
    scores = trilingual.metrics("eval_loss")[-1]
    assert scores["eval_en_bpb_stderr"] == pytest.approx(statistics.pstdev(without_one) * 6**0.5, rel=0.15)
    assert "eval_om_bpb_stderr" not in scores


def test_a_task_needs_a_new_name_for_another_language_token(run, refusal):
    run.data["language_tokens"] = True
    run.train("tasks.quiz.lang=en", "training.max_steps=1")
    assert "another lang" in refusal(run.train, "tasks.quiz.lang=fr")


def test_other_items_need_a_new_name_and_another_metric_a_new_best_model(run, refusal):
    run.training.update(metric_for_best_model="eval_loss", load_best_model_at_end=True)
    run.train()
    assert "tasks.quiz: has other items" in refusal(run.train, "training.max_steps=9", "tasks.quiz.max_items=5")
    run.train("training.max_steps=9", "training.metric_for_best_model=task_quiz_acc")  # which is far below any loss
    state = json.loads(Path("out/checkpoint-9/trainer_state.json").read_text())
    assert (state["best_global_step"], state["best_metric"]) == (9, run.metrics("eval_loss")[-1]["eval_task_quiz_acc"])


def test_choices_without_their_space_and_a_holdout_that_was_trained_on_get_a_warning(run, capsys):
    run.training.update(max_steps=1, eval_strategy="no", eval_on_start=False)
    run.train()
    run.evaluate()
    assert not re.search("are joined|too good", capsys.readouterr().err)
    run.file("quiz.jsonl", lines(item | {"choices": ["ka", "lo"]} for item in ITEMS))
    run.evaluate("data.sources.en.validation={holdout: 0.1}")
    warnings = capsys.readouterr().err
    assert "tasks.quiz: the choices are joined" in warnings and "too good: en" in warnings


def test_a_choice_that_is_longer_than_a_row_is_scored_whole(run, tokenizer):
    context, choice = "fr 3", " " + "ABCDEFG" * 10
    run.file("quiz.jsonl", lines([{"context": context, "choices": [choice, " ka"], "answer": 0}]))
    run.train("training.max_steps=1", "training.eval_on_start=false")
    model, tokens = (
        AutoModelForCausalLM.from_pretrained("out"),
        [tokenizer.eos_token_id, *ids(tokenizer, context + choice)],
    )
    count, nll = len(tokens) - 1 - len(ids(tokenizer, context)), 0
    for end, scored in ((len(tokens), 32), (len(tokens) - 32, 32), (len(tokens) - 64, count - 64)):
        logits = model(input_ids=torch.tensor([tokens[: end - 1][-32:]])).logits[0, -scored:]
        nll += torch.nn.functional.cross_entropy(
            logits, torch.tensor(tokens[end - scored : end]), reduction="sum"
        ).item()
    scores = run.metrics("eval_loss")[-1]
    assert scores["eval_task_quiz_answer_bits"] == pytest.approx(nll / math.log(2) / len(choice), rel=1e-5)
    assert scores["eval_task_quiz_truncated"] == 1


def test_the_smoke_recipe_takes_other_languages_with_their_tokens(trilingual):
    sources = f"data.sources={json.dumps(trilingual.data['sources'])}"
    config = config_at(SMOKE_RECIPE, [sources, "data.language_tokens=true"])
    assert (config.tasks, config.samples) == (None, None) and config_at(SMOKE_RECIPE, []).tasks
