"""`MixtureLoader`, against what `preview` prints and what the recipe trains."""

import copy
import gc
import itertools
import json
import random
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch

from open_llama import MixtureLoader, UserError, load_config
from open_llama.tokenizer.encoding import Encoder
from tests.support import ROOT, documents, jsonl, mostly_slow, tool
from tests.support.corpora import datatrove

STEPS = 12


@pytest.fixture
def mixed(project, tokenizer_folder, small_lanes):
    """A stream with several lanes, a cached source, and a token folder that only a later stage trains."""
    project.source("en", documents("en", 150), documents("more", 50, words=(100, 200)), validation=documents("v", 2))
    project.source("om", documents("om", 4))
    project.data["sources"]["fr"] = {"tokens": datatrove("tokens", tokenizer_folder, documents("fr", 30))}
    project.data.update(global_batch_size=12, mixture={"weights": {"en": 3, "om": 1}})
    project.data["stages"] = [{"start_step": 3, "weights": {"en": 2, "om": 1, "fr": 1}}]
    project.training["max_steps"] = STEPS
    return project


def loaders(project, world_size, *overrides):
    return [MixtureLoader(load_config(project.path, overrides), rank, world_size) for rank in range(world_size)]


def rows(ranks, steps=None):
    """The rows of these ranks' next steps in global order, as `preview` prints them."""
    return [
        {key: column[line].squeeze().tolist() for key, column in batch.items()}
        for batches in itertools.islice(zip(*ranks, strict=True), steps)
        for line in range(len(batches[0]["input_ids"]))
        for batch in batches
    ]


def previewed(project, *overrides):
    keys = ("input_ids", "shift_labels", "position_ids", "lang_code")
    return [{key: row[key] for key in keys} for row in project.preview(STEPS, *overrides)]


def states(ranks):
    return json.loads(json.dumps([loader.state_dict() for loader in ranks], allow_nan=False))


@pytest.mark.parametrize("packing", mostly_slow(["concat", "window", "pad"]))
def test_the_ranks_share_the_rows_of_the_preview(mixed, packing):
    mixed.data.update(packing=packing)
    assert mixed.resolve().plan.sources[0].lanes > 1
    for world_size in (1, 4):
        assert rows(loaders(mixed, world_size)) == previewed(mixed)
    [loader] = loaders(mixed, 1)
    shapes = {key: (tensor.dtype, *tensor.shape) for key, tensor in next(loader).items()}
    assert shapes == dict.fromkeys(shapes, (torch.int64, 12, 32)) | {"lang_code": (torch.int64, 12, 1)}
    assert loader.languages == ["en", "om", "fr"] and not mixed.output.exists()


@pytest.mark.parametrize("seed", mostly_slow(range(4)))
def test_it_resumes_on_any_world_size(mixed, seed):
    draw, seen, saved = random.Random(seed), [], None
    for steps in (draw.randint(0, 3), draw.randint(1, 3), draw.randint(1, 3), None):
        ranks = loaders(mixed, draw.choice([1, 2, 3, 4, 6]))
        for loader in ranks if saved else ():
            next(loader)  # what it has read ahead must be dropped
            own = len(saved) == len(ranks) and draw.random() < 0.5
            loader.load_state_dict(saved[ranks.index(loader)] if own else draw.sample(saved, len(saved)))
        seen += rows(ranks, steps)
        saved = states(ranks)
    assert seen == previewed(mixed)
    assert rows(ranks) == []


def test_a_state_of_format_version_1_goes_on(mixed):
    ranks = loaders(mixed, 3)
    for loader in ranks:
        loader.load_state_dict(json.loads((ROOT / "tests/data/format_1/loader_states.json").read_text()))
    seen, [again] = rows(ranks, 2), loaders(mixed, 1)
    again.load_state_dict(states(ranks))
    later = rows([again])
    assert later == rows(ranks)
    assert [row["lang_code"] for row in seen + later] == [row["lang_code"] for row in previewed(mixed)[5 * 12 :]]


def test_files_may_move_and_the_future_may_change(mixed):
    first = loaders(mixed, 2)
    seen = rows(first, 5)
    shutil.move("en", "moved")
    shutil.move("tokens", "moved_tokens")
    mixed.data["sources"]["en"] = {"files": "moved/train*", "validation": {"files": "moved/valid*"}}
    mixed.data["sources"]["fr"]["tokens"] = "moved_tokens"
    mixed.source("sw", documents("sw", 9))
    mixed.data["stages"].append({"start_step": 7, "weights": {"sw": 1, "en": 1}})
    [loader] = loaders(mixed, 1)
    loader.load_state_dict(states(first))
    assert seen + rows([loader]) == previewed(mixed)


def test_a_state_that_would_give_other_rows_is_refused(mixed):
    ranks = loaders(mixed, 2)
    rows(ranks, 5)
    saved = states(ranks)
    changes = ["training.seed=1", "data.seq_length=16", "data.packing=pad", "data.mixture={alpha: 0}"]
    for change in [*changes, "data.global_batch_size=6", "data.language_tokens=true", "data.languages=[om, en, fr]"]:
        with pytest.raises(UserError, match=f"^{change.partition('=')[0]}.*has changed"):
            loaders(mixed, 1, change)[0].load_state_dict(saved)
    next(ranks[1])
    for state, message in [
        (saved[1], "rank 0 of 2 needs its own state"),
        ([saved[0], saved[0]], "or a list with that of every rank"),
        (states(ranks), r"different steps: \[5, 6\]"),
        (saved[0] | {"format_version": 99}, "format version 99"),
        ({"step": 3}, "expected what state_dict"),
        ([], "expected what state_dict"),
    ]:
        with pytest.raises(UserError, match=message):
            ranks[0].load_state_dict(state)
    Path("om/train-0000.jsonl").write_bytes(jsonl(documents("om", 4)[::-1]))
    with pytest.raises(UserError, match=r"^data\.sources\.om: has changed"):
        loaders(mixed, 1)[0].load_state_dict(saved)


def test_bad_arguments_are_named(mixed):
    config = load_config(mixed.path)
    for arguments, message in [((mixed.path,), "load_config"), ((config, 2, 2), "rank"), ((config, 0, 5), "5 ranks")]:
        with pytest.raises(UserError, match=message):
            MixtureLoader(*arguments)


def test_it_refuses_to_be_copied_or_used_in_a_worker(mixed):
    [loader] = loaders(mixed, 1)
    next(loader)

    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return loader

    workers = torch.utils.data.DataLoader(Wrapped(), None, num_workers=1, multiprocessing_context="fork", timeout=30)
    for misuse in (lambda: copy.copy(loader), lambda: list(workers)):
        with pytest.raises(UserError, match="stays in the process that made it"):
            misuse()
    assert loader.step == 1


@pytest.mark.slow
def test_a_step_that_failed_is_tried_again(mixed):
    expected, [loader], path = previewed(mixed), loaders(mixed, 1), Path("om/train-0000.jsonl")
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    with pytest.raises(UserError, match="has changed"):
        next(loader)
    path.write_bytes(content)
    assert rows([loader]) == expected


def test_it_tokenizes_ahead_on_a_thread_that_ends_with_it(mixed, monkeypatch):
    del mixed.training["max_steps"]
    mixed.data["stages"] = [{"start_step": 2, "weights": {"om": 1}}]
    mixed.data.update(mixture={"weights": {"en": 1}}, max_cached_bytes=0)
    [loader], threads, reached, encode = loaders(mixed, 1), [], threading.Event(), Encoder.__call__

    def watched(self, texts):
        threads.append(threading.current_thread())
        if texts[0].startswith("om"):
            reached.set()
        return encode(self, texts)

    monkeypatch.setattr(Encoder, "__call__", watched)
    next(loader)
    assert reached.wait(30)
    assert len(rows([loader], 2 * STEPS)) == 2 * STEPS * 12
    assert threading.main_thread() not in threads
    thread = threads[0]
    del loader
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.slow
def test_the_examples_in_the_docs_run_and_the_loop_has_the_recipes_loss(project, capsys):
    def blocks(page, language):
        return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)

    tool("demo", "runs/demo")
    Path("tiny.yaml").write_text(
        blocks("docs/config.md", "yaml")[0].replace("steps: 100", "steps: 60, logging_steps: 1")
    )
    first, extended, loop, open_llamas = blocks("docs/python.md", "python")
    assert len(loop.splitlines()) <= 25
    exec(loop, {})
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    exec(first.replace("seq_length=128", "seq_length=64"), {})
    recipe = [line["loss"] for line in project.metrics("loss", "runs/mine")]
    assert losses[:40] == pytest.approx(recipe[:40], abs=2e-4)
    assert losses == pytest.approx(recipe, abs=2e-3)  # training amplifies the differences of rounding
    assert len(losses) == 60 and losses[-1] < losses[0] - 1
    exec(extended, {})
    assert project.metrics("eval_loss", "runs/own")[-1]["eval_sw_bpb"] < 3.3
    exec(open_llamas, {})
    assert "torch.Size([8, 128])" in capsys.readouterr().out
