"""The commands of docs/project.md, in both forms, with a small part of the steps on made-up text."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from open_llama import load_config, train
from open_llama.config.loading import dump_yaml, read_yaml
from tests.support import ROOT, TINY_LLAMA, documents, jsonl, lines, tool

RECIPES = ROOT / "recipes/project"
COMMANDS = "".join(re.findall(r"^```bash\n(.*?)```", (ROOT / "docs/project.md").read_text(), re.DOTALL | re.MULTILINE))


def test_the_script_has_the_commands_of_the_page():
    script = re.sub(r"test -d \w+ \|\| ", "", (RECIPES / "small.sh").read_text())
    assert script.endswith(COMMANDS) and COMMANDS.count("\n") == 13


def test_a_config_is_laid_over_the_one_that_it_extends(project, refusal):
    project.source("en", ["a"])
    project.source("fr", ["b"])
    changes = "data: {seq_length: 8, sources: {fr: null, en: {weight: 2}}}"
    project.file("more/a.yaml", f"extends: ../{Path(project.path).name}\n{changes}".encode())
    config = load_config(project.file("more/b.yaml", b"extends: a.yaml\ntraining: {max_steps: 9}"))
    assert (config.data.seq_length, config.data.global_batch_size, config.training.max_steps) == (8, 8, 9)
    assert [(name, each.weight, bool(each.files)) for name, each in config.data.sources.items()] == [("en", 2, True)]
    assert "extends itself" in refusal(tool, "plan", project.file("loop.yaml", b"extends: loop.yaml"))


def test_one_language_of_an_entry_can_have_keys_of_its_own(project, refusal):
    for language in ("en", "fr"):
        project.file(f"web/{language}.jsonl", jsonl(["a"]))
    entries = b"data: {sources: {web.fr: {weight: 2}, web: {files: 'web/{lang}.jsonl', weight: 5}}}"
    sources = load_config(project.file("own.yaml", entries)).data.sources
    assert {name: each.weight for name, each in sources.items()} == {"web.en": 5, "web.fr": 2}
    given = ["data.sources.web.en.weight=3", "data.stages=[{start_step: 2, sources: {web: 1}}]"]
    data = load_config("own.yaml", [*given, "data.stages.0.sources.web.fr=0"]).data
    assert [each.source_weights for each in data.configured_stages] == [
        {"web.en": 3, "web.fr": 2},
        {"web.en": 1, "web.fr": 0},
    ]
    assert "validaton: unknown key" in refusal(tool, "plan", "own.yaml", "data.sources.web.validaton.files=a")
    for override, message in {
        "data.sources.web.en.wieght=1": "did you mean data.sources.web.en.weight?",
        "data.sources.web.fx.weight=1": "is no language of an entry: web.en, web.fr",
        "data.sources.web.files.1=a": "is no mapping",
    }.items():
        assert message in refusal(tool, "plan", "own.yaml", override)
    assert "has 1 entries" in refusal(tool, "plan", "own.yaml", *given, "data.stages.1.sources.web.fr=0")
    assert "data.sources.web.de" in refusal(tool, "plan", project.file("own.yaml", entries.replace(b".fr", b".de")))
    bare = b"data: {sources: {en: {files: web/en.jsonl, template: {text}}}}"
    assert "template: a text that begins with { needs quotes" in refusal(tool, "plan", project.file("own.yaml", bare))


def test_branches_are_planned_before_their_parents_have_run_as_they_then_train(project, refusal, caplog):
    project.source("en", documents("en", 200))
    project.source("sw", documents("sw", 6))
    project.data["mixture"] = {"alpha": 0, "max_epochs": 1}
    project.training.update(max_steps=6, eval_strategy="no")
    project.file("ga.jsonl", jsonl(documents("ga", 50)))
    second = f"""{{extends: {Path(project.path).name}, branch_from: out/checkpoint-6,
        training: {{output_dir: second, max_steps: 12}}, data: {{sources: {{ga: {{files: ga.jsonl}}}},
        stages: [{{start_step: 6, mixture: {{alpha: 0, max_epochs: 1.5}}}}]}}}}"""
    third = """{extends: second.yaml, branch_from: second/checkpoint-12, training: {output_dir: third, max_steps: 16},
        data: {seq_length: 64, global_batch_size: 4}}"""
    paths = [project.path, project.file("second.yaml", second.encode()), project.file("third.yaml", third.encode())]
    for override, message in {
        "data.packing=pad": "a branch cannot change that",
        "branch_from=second/checkpoint-13": "ends at step 12",
        "branch_from=other/checkpoint-12": "does not exist, so train its run first",
        "training.output_dir=second": "a folder of its own",
        "training.max_steps=900": "data.stages.0.mixture.max_epochs: the run needs",
        "--alpha=1": "a branch cannot change",
    }.items():
        assert message in refusal(tool, "plan", paths[2], override)
    tool("plan", paths[2], "branch_from=second/checkpoint-11")
    assert "at step 11 only if" in caplog.text
    assert json.loads(tool("plan", paths[0], "--alpha=0", "--json"))["epochs"]["sw"] == pytest.approx(1)
    plans = []
    for path in paths:
        plans.append(json.loads(tool("plan", paths[2], "--json")))
        train(load_config(path))
    assert plans == [json.loads(tool("plan", paths[2], "--json"))] * 3
    assert plans[0]["epochs"]["sw"] == pytest.approx(1.5)
    for language, tokens in plans[0]["tokens"].items():
        assert project.metrics("loss", "third")[-1][f"tokens_seen_{language}"] == pytest.approx(tokens, abs=128)


def test_a_stage_at_a_fraction_pauses_in_a_longer_run_with_a_warning_whose_remedy_keeps_it(trilingual, caplog):
    trilingual.data["stages"] = [{"start_step": 0.5, "weights": {"fr": 1}}]
    trilingual.train("training.eval_strategy=no")
    tool("plan", trilingual.path, "training.max_steps=20")
    assert "it pauses until step 10. To keep it, give it start_step: 2" in caplog.text
    rows = trilingual.preview(10, "training.max_steps=20", "data.stages.0.start_step=2")
    assert {row["source"] for row in rows if row["step"] >= 2} == {"fr"}


def test_conversations_are_duplicates_in_any_order_of_keys_and_their_targets_give_no_ratio(project):
    chats = [[("role", "user"), ("content", "hi")], [("role", "assistant"), ("content", "hello")]]
    records = [{"text": [dict(each[::order]) for each in chats]} for order in (1, -1)]
    project.data["sources"]["chat"] = {"files": project.file("chat.jsonl", lines(records))}
    assert json.loads(tool("stats", project.path, "--json"))["sources"]["chat"]["duplicates"] == 1
    pairs = {"files": project.file("pairs.jsonl", lines([{"a": "one", "b": "moja"}])), "template": "{a}: {b}"}
    project.data["sources"] = {"sw": pairs | {"train_on": ["b"]}}
    printed = tool("prepare", project.path, "--output=prepared")
    assert re.search(r"train +1 +4 +\d+ +[\d,]+ +- +-\n", printed) and "of the targets alone" in printed


def scaled_down(folder, steps):
    """Divides every count of steps, and shrinks the model."""
    for path in folder.glob("*.yaml"):
        counts = r"((?:_steps?: |checkpoint-))(\d+)"
        text = re.sub(counts, lambda found: f"{found[1]}{-(-int(found[2]) // steps)}", path.read_text())
        path.write_text(re.sub(r"config: \{model_type.*", f"config: {json.dumps(TINY_LLAMA)}", text))


def run(project, *command, **variables):
    project.source("en", documents("en", 50))
    project.train("training.output_dir=work/EleutherAI/pythia-14m", "model.config.max_position_embeddings=512")
    env = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])} | variables
    done = subprocess.run(["bash", "-e", *command], cwd="work", env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    card, scores = Path("work/release/README.md").read_text(), Path("work/scores.html").read_text()
    assert re.findall(r"^\| (\w+) \| \w+ed \|", card, re.MULTILINE) == ["pretrain", "anneal", "lengthen", "average"]
    assert (
        all(f"<th>{name}</th>" in scores for name in ("average", "anneal", "pythia-14m"))
        and "other texts" not in scores
    )
    return AutoModelForCausalLM.from_pretrained("work/release").config, card, scores


@pytest.mark.slow
def test_the_small_form(project):
    scaled_down(Path(shutil.copytree(RECIPES, "recipes"), "small"), 20)
    Path("recipes/small.sh").write_text((RECIPES / "small.sh").read_text().replace("vocabulary=4096", "vocabulary=400"))
    for domain, language in (("novels", "en"), ("scripture", "sw")):
        for name, count in (
            (f"{domain}/{language}/train", 3000),
            (f"{domain}/{language}/validation", 3),
            (f"news/{language}", 3),
        ):
            project.file(f"my text/{name}.jsonl", jsonl(documents(name, count)))
    config, card, _ = run(project, "../recipes/small.sh", "../my text", ".")
    assert (config.max_position_embeddings, config.rope_parameters["rope_theta"]) == (512, 50_000)
    assert "lengthen set rope_parameters.rope_theta to 50000." in card and "max_length=512" in card


@pytest.mark.slow
def test_the_real_form_on_local_files_with_the_same_fields(project):
    form, draw = Path(shutil.copytree(RECIPES / "real", "real")).absolute(), random.Random(0)
    scaled_down(form, 200)
    tree = read_yaml(form / "pretrain.yaml")
    for name, source in tree["data"]["sources"].items():
        for language in source.pop("languages", [""]):
            records = [
                {"text": text, "translation": {"en": text[:9], "is": text[-9:]}, "language_score": draw.uniform(0.8, 1)}
                | {"minhash_cluster_size": draw.randint(1, 9), "score": draw.uniform(2, 5)}
                for text in documents(name + language, 200)
            ]
            project.file(f"work/{name}{language}.jsonl", lines(records))
        own = {key: value for key, value in source.items() if key not in ("path", "name", "split", "validation")}
        tree["data"]["sources"][name] = own | {"files": f"{name}{'{lang}' * (name == 'web')}.jsonl"}
    tree["data"] |= {
        "seq_length": 64,
        "global_batch_size": 32,
        "validation": {"holdout": 0.1},
        "max_validation_documents": 6,
    }
    tree["tasks"]["to_icelandic"] |= {"files": "pairs.jsonl", "max_items": 3}
    (form / "pretrain.yaml").write_text(dump_yaml(tree))
    for path in (form / "lengthen.yaml", form / "compare.yaml"):
        path.write_text(path.read_text().replace("8192", "256").replace("batch_size: 64", "batch_size: 8"))
    variables = {
        "form": str(form),
        "launch": "python",
        "vocabulary": "400",
        "short": "64",
        "baseline": "EleutherAI/pythia-14m",
    }
    config, card, scores = run(project, "-c", COMMANDS, **variables)
    assert config.max_position_embeddings == 256 and "chrF++" in scores
    assert re.search(r"\| isl_Latn \| pairs \| 0 \| [1-9]", card)
