"""Translation tasks beside stock generation and sacrebleu, and the table of all models."""

import json
import re
from pathlib import Path

import pytest
import sacrebleu
import torch
from transformers import AutoModelForCausalLM

from tests.support import FSDP2, documents, ids, lines, mostly_slow, tool

WORDS = {"ka": "lo mi", "su": "ne ta ri", "ri": "ka"}


@pytest.fixture
def run(project):
    texts = [f"{one} = {other}" + ("" if one == "ri" else "\nsu su") for one, other in WORDS.items()]
    project.source("xx", texts * 20, validation=documents("held", 2, (2, 4)))
    items = [
        {"context": f"{one} =", "reference": other} for one, other in [*WORDS.items(), ("ka", "lo ne"), ("語 mi", "ta")]
    ]
    project.config["tasks"] = {"words": {"files": project.file("words.jsonl", lines(items)), "lang": "xx"}}
    project.training.update(max_steps=40, eval_steps=100, eval_on_start=False, repeat_regularization=False)
    project.train()
    project.items = items
    return project


@pytest.mark.parametrize("env", mostly_slow([FSDP2, {}]), ids=["fsdp2", "ddp"])
def test_chrf_is_sacrebleus_of_the_greedy_lines_on_any_ranks(run, tokenizer, forks, env):
    model, found = AutoModelForCausalLM.from_pretrained("out"), []
    for item in run.items:
        prompt, most = (
            [tokenizer.eos_token_id, *ids(tokenizer, item["context"])],
            2 * len(ids(tokenizer, item["reference"])) + 16,
        )
        new = model.generate(torch.tensor([prompt]), max_new_tokens=most, do_sample=False)[0, len(prompt) :]
        found.append(tokenizer.decode(new, skip_special_tokens=True).partition("\n")[0])
    assert found[:3] == [f" {each}" for each in WORDS.values()]
    expected = sacrebleu.corpus_chrf(found, [[each["reference"] for each in run.items]], word_order=2).score
    assert run.metrics("eval_loss")[-1]["eval_task_words_chrf"] == expected < 100
    assert f"{expected:.2f}" in Path("out/README.md").read_text()

    small = "import open_llama.evaluation.tasks as tasks; tasks._TRANSLATED_TOKENS = 60"
    overrides = "model=out", "training.output_dir=two", "training.max_steps=1", "training.eval_on_start=true"
    forks.run(run.path, *overrides, "training.metric_for_best_model=task_words_chrf", ranks=2, env=env, before=small)
    assert run.metrics("eval_loss", "two")[0]["eval_task_words_chrf"] == expected


def test_items_of_two_kinds_or_without_a_reference_are_refused(project, refusal):
    project.source("xx", documents("xx", 5))
    project.config["tasks"] = {"words": {"files": "words.jsonl", "lang": "xx"}}
    for second, message in [
        ({"choices": ["a", "b"], "answer": 0}, "either all items"),
        ({"reference": " "}, "context and reference must"),
    ]:
        project.file("words.jsonl", lines([{"context": "a", "reference": "b"}, {"context": "a"} | second]))
        assert f"line 2: {message}" in refusal(project.train)


def test_the_report_sets_models_side_by_side_only_on_the_same_texts(run):
    run.train("training.output_dir=short", "training.max_steps=2")
    other = run.file("other.jsonl", lines({"text": each} for each in documents("other", 2, (2, 4))))
    run.train("training.output_dir=apart", "training.max_steps=1")
    run.evaluate("model=short")  # which goes beside the run's own files
    tool_arguments = "model=apart", f"data.sources.xx.validation.files={other}", "training.output_dir=scores"
    run.output = Path("scores")
    apart = run.evaluate(*tool_arguments)
    tool("report", "out", "scores", "--output=all.html")
    table = re.search('<table class="models">(.*?)</table>', Path("all.html").read_text())[1]
    rows = {
        cells[0]: cells[2:] for row in table.split("</tr>")[:-1] if (cells := re.findall("<t[dh]>(.*?)</t[dh]>", row))
    }
    assert rows[""] == ["out", "short", "apart"]
    ours, short = (run.metrics("eval_loss", each)[-1] for each in ("out", "short"))
    shown = [re.sub("</?b>| ±.*", "", cell) for cell in (*rows["xx"], *rows["xx, on other texts"])]
    assert shown == [
        *(f"{each['eval_xx_bpb']:.4f}" for each in (ours, short)),
        "-",
        "-",
        "-",
        f"{apart['eval_xx_bpb']:.4f}",
    ]
    assert rows["words"][0] == f"<b>{ours['eval_task_words_chrf']:.2f}</b>" and "-" not in rows["words"]
    assert json.loads(Path("scores/eval_results.json").read_text())["seq_length"] == 32
    assert Path(tool("report", "scores").strip()).exists()
