"""Tasks of lm-evaluation-harness, against the harness itself, run by the commands on our model card."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support import documents, jsonl

TEXTS = documents("fr", 12, words=(1, 4))
ROWS = [
    {"q": text, "a": TEXTS[n - 1][5:], "b": "ka", "gold": n % 2, "letter": "AB"[n % 2]} for n, text in enumerate(TEXTS)
]
KINDS = {
    "cloze": {"doc_to_text": "{{q}} ", "doc_to_choice": "{{[a, b]}}", "doc_to_target": "gold", "target_delimiter": ""},
    "letters": {"doc_to_text": "{{q}}:", "doc_to_choice": ["A", "B", "C"], "doc_to_target": "letter", "num_fewshot": 1},
    "pairs": {"doc_to_text": "", "doc_to_choice": "{{[q, a]}}", "doc_to_target": 0, "target_delimiter": ""},
    "contexts": {"doc_to_text": "gold", "doc_to_choice": "{{[q, a]}}", "doc_to_target": "b"},
}


def task_file(project, name, rows=ROWS, **keys):
    data = project.file(f"tasks/{name}.jsonl", "\n".join(map(json.dumps, rows)).encode())
    metrics = [{"metric": each, "aggregation": "mean", "higher_is_better": True} for each in ("acc", "acc_bytes")]
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}},
        "test_split": "test",
    }
    task |= {"output_type": "multiple_choice", "metric_list": metrics, "fewshot_split": "test", **keys}
    return project.file(f"tasks/{name}.yaml", json.dumps(task).encode())


def by_the_card(command, tasks):
    """Run the harness with the arguments of one of the card's commands."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    words = shlex.split(re.findall("^lm_eval .*", Path("out/README.md").read_text(), re.MULTILINE)[command])
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    options = {"system_instruction": flags.get("--system_instruction"), "device": "cpu", "bootstrap_iters": 10}
    manager, model = TaskManager(include_defaults=False), flags["--model_args"].replace("PATH_OF_THIS_FOLDER", "out")
    return simple_evaluate("hf", model, tasks, task_manager=manager, **options), flags


@pytest.mark.parametrize("setting", ["trained tokenizer", "language tokens", "tokenizer without BOS"])
@pytest.mark.slow
def test_the_cards_commands_give_our_scores(project, setting):
    project.source("fr", documents("fr", 60), validation=TEXTS)
    project.data.update(language_tokens=setting == "language tokens", seq_length=64)
    if setting != "tokenizer without BOS":
        project.config["tokenizer"] = {"train": {"vocab_size": 300}}
    files = {name: task_file(project, name, **keys) for name, keys in KINDS.items()}
    project.config["tasks"] = {name: {"lm_eval": path, "lang": "fr"} for name, path in files.items()}
    project.train("training.max_steps=8", "training.eval_steps=8")
    ours, (theirs, flags) = project.metrics("eval_loss")[-1], by_the_card(0, list(files.values()))
    assert ("--system_instruction" in flags) == (setting != "trained tokenizer")
    for name in KINDS:
        for key, other in {"acc": "acc", "acc_bytes": "acc_bytes", "acc_stderr": "acc_stderr"}.items():
            assert ours[f"eval_task_{name}_{key}"] == pytest.approx(theirs["results"][name][f"{other},none"]), name
        right = [(each, 0 if name == "pairs" else each["doc"]["gold"]) for each in theirs["samples"][name]]
        nll = -sum(each["filtered_resps"][gold][0] for each, gold in right)
        size = sum(len(each["arguments"][gold][1].encode()) + (name == "cloze") for each, gold in right)
        assert ours[f"eval_task_{name}_answer_bits"] == pytest.approx(nll / size / 0.6931472, rel=1e-5), name

    metric = [{"metric": "bits_per_byte"}]
    keys = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text", "metric_list": metric}
    rolling = task_file(project, "rolling", map(json.loads, jsonl(TEXTS).splitlines()), **keys)
    assert by_the_card(1, [rolling])[0]["results"]["rolling"]["bits_per_byte,none"] == pytest.approx(
        ours["eval_fr_bpb"], rel=1e-5
    )


def test_what_cannot_be_scored_is_refused_by_name(trilingual, refusal):
    def refused(path):
        return refusal(trilingual.train, f"tasks.mine={{lm_eval: {path}, lang: fr}}")

    keys = {
        "doc_to_text": "q",
        "doc_to_target": "a",
        "output_type": "generate_until",
        "metric_list": [{"metric": "exact_match"}],
    }
    assert "tasks.mine: writing is generative" in refused(task_file(trilingual, "writing", **keys))
    rows = [*ROWS[:2], ROWS[2] | {"gold": 5}]
    assert "bad, item 3: its target, 5, is none of its 2" in refused(
        task_file(trilingual, "bad", rows, **KINDS["cloze"])
    )
    assert "tasks.mine: there is no file absent.yaml" in refused("absent.yaml")


@pytest.mark.slow
def test_a_named_task_comes_from_the_hub_and_then_works_offline(trilingual, fork_server, refusal):
    from tests.support import parquet, python

    assert "did you mean xcopa_sw?" in refusal(trilingual.train, "tasks.copa={lm_eval: xcopa_sww, lang: om}")
    assert "gsm8k is generative" in refusal(trilingual.train, "tasks.sums={lm_eval: gsm8k, lang: en}")
    hub, columns = fork_server[1], {"premise": TEXTS, "choice1": ["Ka."] * 12, "choice2": ["Lo."] * 12}
    table = parquet(columns | {"question": ["cause"] * 12, "label": [0, 1] * 6})
    splits = [{"split": split, "path": f"sw/{split}*"} for split in ("validation", "test")]
    card = f"---\n{json.dumps({'configs': [{'config_name': 'sw', 'data_files': splits}]})}\n---\n".encode()
    hub.datasets["cambridgeltl/xcopa"] = {"README.md": card, "sw/validation.parquet": table, "sw/test.parquet": table}
    trilingual.config["tasks"] = {"copa": {"lm_eval": "xcopa_sw", "lang": "om", "max_items": 10}}
    env = hub.env(trilingual.folder / "home")
    python("-m", "open_llama.pretrain", trilingual.path, env=env)
    hub.reset()
    python("-m", "open_llama.evaluate", trilingual.path, env=env | {"HF_HUB_OFFLINE": "1"})
    offline = json.loads(Path("out/eval_results.json").read_text())
    assert offline["eval_task_copa_items"] == 10
    assert offline["eval_task_copa_answer_bits"] == pytest.approx(
        trilingual.metrics("eval_loss")[-1]["eval_task_copa_answer_bits"]
    )


@pytest.mark.slow
def test_a_group_of_ones_own_finds_its_tasks_beside_it(trilingual):
    for name in ("one", "other"):
        task_file(trilingual, name, **KINDS["cloze"])
    group = trilingual.file("tasks/both.yaml", b"group: both\ntask: [one, other]\n")
    trilingual.train(
        f"tasks.mine={{lm_eval: {group}, lang: fr}}", "training.max_steps=1", "training.eval_on_start=false"
    )
    assert trilingual.metrics("eval_loss")[-1]["eval_task_mine_items"] == 2 * len(ROWS)
