"""Looking into run folders, turning them back, making them up, and acting inside a step."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest


def steps_saved(folder="out"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def at_step(step, code, hook="on_step_begin"):
    """For `before`: runs `code` inside that step, counted from 1, or in each of a range of steps.

    It first waits for what the rank is saving in the background, so a test does not depend on the speed of the disk.
    """
    steps = step if isinstance(step, range) else [step]
    return (
        "import os, signal, threading, time, torch\nfrom transformers import DefaultFlowCallback as Flow\n"
        f"def hook(self, args, state, control, model, **_):\n    if state.global_step + 1 in {steps}:\n"
        "        [each.join() for each in threading.enumerate() if each.name == 'checkpoint']\n"
        f"        {code}\n"
        f"Flow.{hook} = hook"
    )


def assert_same_run(project, folder):
    for key in ("loss", "eval_loss"):
        for line, expected in zip(project.metrics(key, folder), project.metrics(key), strict=True):
            compared = [name for name in expected if not name.endswith(("_per_second", "_runtime"))]
            assert {name: line[name] for name in compared} == pytest.approx(
                {n: expected[n] for n in compared}, abs=1e-4
            )


def history(project, folder):
    """The lines of a run's metrics, without their timings."""
    timings = ("_per_second", "_runtime")
    return [{k: v for k, v in line.items() if not k.endswith(timings)} for line in project.metrics("step", folder)]


def go_back(folder, step):
    os.remove(f"{folder}/cursor.json")
    for later in (each for each in steps_saved(folder) if each > step):
        shutil.rmtree(f"{folder}/checkpoint-{later}")


def write_run(
    folder, shares, scores, budget=10**6, tokens=1000, text_bytes=3000, languages=("en", "no", "zh_Hans", "sw")
):
    trained = {f"tokens_seen_{name}": round(share * budget) for name, share in zip(languages, shares, strict=True)}
    scored = {"eval_loss": 3, "eval_macro_loss": 3, "eval_macro_bpb": 1}
    for name, bpb in zip(languages, scores, strict=True):
        loss = bpb * math.log(2) * text_bytes / tokens
        scored |= {f"eval_{name}_loss": loss, f"eval_{name}_bpb": bpb, f"eval_{name}_tokens": tokens}
    untrained = {key: value if key.endswith("tokens") else 9 for key, value in scored.items()}
    lines = [{"step": 0, **untrained}, {"step": 9, "tokens_seen": budget, **trained}, {"step": 9, **scored}]
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def in_an_earlier_sweep(project):
    """Return a folder in which a new run gets the delimiters, holdout and losses that runs of 451f59d have."""
    project.file("sweep/sweep.json", b'{"format_version": 2, "settings": {}}')
    return str(project.folder / "sweep" / "run-00")
