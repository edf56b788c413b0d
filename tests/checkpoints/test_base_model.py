"""A run knows a local base model by its content."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support import mostly_slow, tool
from tests.support.bases import load, save_base
from tests.support.runs import go_back


@pytest.fixture(params=[None, {"r": 2}], ids=["full", "lora"])
def trained(bilingual, request):
    save_base()
    bilingual.config["lora"] = request.param
    bilingual.training.update(max_steps=2, save_steps=1, eval_strategy="no", eval_on_start=False)
    bilingual.train()
    return bilingual


def nudged(folder):
    """Save the base there, with one entry of one weight changed."""
    tokenizer, model = load("base")
    model.model.layers[1].mlp.up_proj.weight.data[20, 7] += 1e-3
    for each in (tokenizer, model):
        each.save_pretrained(folder)


def edit(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def final_weights():
    return next(Path("out").glob("*model.safetensors")).read_bytes()


def test_another_base_is_refused_whatever_its_name_and_the_same_may_move(trained, refusal):
    unbroken = final_weights()
    nudged("other/base")
    edit(shutil.copytree("base", "relu/base") + "/config.json", hidden_act="relu")
    branch = ("branch_from=out/checkpoint-1", "training.output_dir=branch")
    assert "other weights" in refusal(trained.train, "model=other/base")
    assert "other weights" in refusal(trained.train, "model=other/base", *branch)
    assert not Path("branch").exists()
    go_back("out", 1)
    assert "other weights" in refusal(trained.train, "model=other/base")
    assert "hidden_act relu, which was silu" in refusal(trained.train, "model=relu/base")

    os.rename("base", "renamed")
    assert "other weights" in refusal(trained.train, "model=other/base")
    os.rename("other/base", "base")
    assert "the wrong base: base has other weights" in refusal(trained.train)
    tokenizer, model = load("renamed")
    model.config.use_cache = False
    model.save_pretrained("shards", max_shard_size="20KB")
    tokenizer.save_pretrained("shards")
    trained.train("model=shards")
    assert final_weights() == unbroken
    trained.train("model=renamed")


@pytest.mark.parametrize("trained", [{"r": 2}], indirect=True)
def test_an_adapter_is_not_exported_onto_a_base_with_another_config(trained, refusal):
    edit("base/config.json", rms_norm_eps=0.1)
    assert "base has rms_norm_eps 0.1, which was 1e-06" in refusal(tool, "export", "out", "--output=plain")


@pytest.mark.parametrize("trained", mostly_slow([None, {"r": 2}], quick=0), indirect=True)
def test_a_run_without_a_record_is_compared_with_its_former_base_and_then_gets_one(trained, refusal):
    go_back("out", 1)
    edit("out/data_plan.json", base=None)
    nudged("other/base")
    assert "other weights" in refusal(trained.train, "model=other/base")
    os.rename("base", "moved")
    trained.train("model=moved")
    shutil.rmtree("moved")
    assert "other weights" in refusal(trained.train, "model=other/base")


@pytest.mark.slow
@pytest.mark.parametrize("trained", [None], indirect=True)
def test_full_training_goes_on_without_its_base(trained):
    unbroken = final_weights()
    for remove in (lambda: os.remove("base/model.safetensors"), lambda: shutil.rmtree("base")):
        go_back("out", 1)
        remove()
        trained.train()
        assert final_weights() == unbroken


@pytest.mark.slow
def test_a_named_config_is_known_by_its_content_too(bilingual, refusal):
    save_base()
    bilingual.config["model"] = {"config": "base"}
    bilingual.train()
    edit(shutil.copytree("base", "other/base") + "/config.json", tie_word_embeddings=True)
    assert "tie_word_embeddings True, which was False" in refusal(bilingual.train, "model.config=other/base")
    os.rename("base", "renamed")
    bilingual.train("model.config=renamed")


@pytest.mark.slow
@pytest.mark.parametrize("trained", [None], indirect=True)
def test_weights_whose_files_are_untouched_are_not_read_again(trained, forks):
    watch = "import sys\nsys.addaudithook(lambda event, args: event == 'open' and print('opened', args[0]))"
    for folder, is_read in (("renamed", False), ("copied", True)):
        os.rename("base", folder) if folder == "renamed" else shutil.copytree("renamed", folder)
        done = forks.run(trained.path, f"model={folder}", before=watch)
        assert (f"{folder}/model.safetensors" in done.stdout) == is_read


def test_a_model_that_lacks_a_shard_is_refused_with_its_name(project, refusal):
    save_base()
    tokenizer, model = load("base")
    tokenizer.save_pretrained("shards")
    model.save_pretrained("shards", max_shard_size="20KB")
    (lost := max(Path("shards").glob("*.safetensors"))).unlink()
    assert f"shards lacks its file {lost.name}" in refusal(tool, "export", "shards", "--output=plain")
