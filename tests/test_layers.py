"""The code is laid out as docs/contributing.md says, and can be extended as it says."""

import ast
import json
import math
import re
import shutil

import pytest
import torch

from tests.support import ROOT, documents, mostly_slow, python, texts_in, zstd

PAGE = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_a_layer_imports_only_from_those_below_it():
    lines = PAGE.partition("## Layers")[2].split("```")[1].strip().splitlines()
    depth = {name.rstrip("/"): number for number, line in enumerate(lines) for name in line.split("  ")[0].split()}
    for path in (ROOT / "open_llama").rglob("*.py"):
        own = path.relative_to(ROOT / "open_llama").parts[0].removesuffix(".py")
        for name in imported(path):
            package, layer, *_ = [*name.split("."), ""]
            assert package != "data_tools", path
            assert package != "open_llama" or layer == own or depth[layer] > depth[own], (path, name)


def test_the_lower_layers_import_no_torch_and_the_loader_no_trainer():
    loaded = "import sys, open_llama.{}; assert {!r} not in sys.modules"
    python("-c", loaded.format("checkpoints.folder, open_llama.checkpoints.hub.uploads", "torch"), cwd=ROOT)
    python("-c", loaded.format("loader", "transformers.trainer"), cwd=ROOT)


def test_no_test_imports_another():
    names = (name for path in (ROOT / "tests").rglob("*.py") for name in imported(path))
    assert [name for name in names if ".test_" in name] == []


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`(\w[\w/]*/\w+\.py)`", PAGE)
    assert (
        named
        and [name for name in named if not ((ROOT / name).exists() or (ROOT / "open_llama" / name).exists())] == []
    )


@pytest.mark.slow
def test_a_format_a_policy_a_metric_and_an_optimizer_are_each_added_in_one_file(project, tokenizer):
    for package in ("open_llama", "data_tools"):
        shutil.copytree(ROOT / package, package)
    examples = re.findall(r"\nIn `([\w/]+\.py)`.*?```python\n(.*?)```", PAGE, re.DOTALL)
    assert len(examples) == 4
    for name, code in examples:
        with open(f"open_llama/{name}", "a", encoding="utf-8") as file:
            file.write(code)
    texts = {"fi": documents("fi", 30), "sw": documents("sw", 5)}
    treebank = "".join(f"# sent_id = 1\n# text = {text}\n1\tword\t_\n\n" for text in texts["fi"])
    project.source("sw", texts["sw"], validation=documents("validation", 2))
    project.data["sources"]["fi"] = {"files": project.file("fi.conllu.zst", zstd(treebank.encode()))}
    project.data.update(mixture={"policy": "log"}, packing="pad", seq_length=256)
    output = python("-m", "data_tools", "preview", project.path, "--jsonl", "--steps=50", cwd=project.folder).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    sizes = {
        name: math.log1p(sum(len(ids) + 1 for ids in tokenizer(each)["input_ids"])) for name, each in texts.items()
    }
    for name, expected in texts.items():
        own = [row for row in rows if row["source"] == name]
        assert sorted(texts_in(own, tokenizer)[: len(expected)]) == sorted(expected)
        assert len(own) == pytest.approx(400 * sizes[name] / sum(sizes.values()), abs=3)
    training = "from open_llama.pretrain import main; main()"
    python("-c", training, project.path, "training.optim=adamax", "training.save_steps=4", cwd=project.folder)
    scores = project.metrics("eval_loss")[-1]
    assert scores["eval_sw_ppl"] == pytest.approx(math.exp(scores["eval_sw_loss"]))
    assert "exp_inf" in torch.load("out/checkpoint-4/optimizer.pt")["state"][0]


@pytest.mark.parametrize("name", mostly_slow(["pretrain", "evaluate", "check"]))
def test_a_command_sets_how_threads_wait_before_torch_loads(name):
    """OpenMP reads its settings once. It prints them on request."""
    code = f"from open_llama.{name} import main\ntry: main(['--help'])\nexcept SystemExit: import torch"
    shown = python("-c", code, env={"OMP_DISPLAY_ENV": "verbose"}, cwd=ROOT).stderr
    if "GOMP_SPINCOUNT" not in shown:
        pytest.skip("this build of torch has another OpenMP")
    assert "GOMP_SPINCOUNT = '200'" in shown
