"""What the releases gave, and how to compare with it. Today's code may add to a result, and reorder rows to come."""

from pathlib import Path

import pytest

from tests.released.observations import read_json

FIXTURES = Path(__file__).with_name("fixtures")
RESULTS = read_json(FIXTURES / "results.json")
INTERFACE = read_json(FIXTURES / "interface.json")


def assert_holds(now, released, where="the result"):
    """Whole numbers and text are equal, and other numbers equal up to rounding."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in now, f"{where} has lost {key}"
            assert_holds(now[key], value, f"{where}[{key!r}]")
    elif isinstance(released, list):
        assert len(now) == len(released), where
        for index, value in enumerate(released):
            assert_holds(now[index], value, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(released, rel=1e-4) if isinstance(released, float) else released), where


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def only(line, *parts):
    """The metrics whose names have one of these parts."""
    return {key: value for key, value in line.items() if any(part in key for part in parts)}


def weights_in(checkpoint):
    [path] = Path(checkpoint).glob("*.safetensors")
    return path


def go_on(config, checkpoint, *overrides, ends_with=None):
    """Resume a run, and check that its first step begins with the checkpoint's weights, optimizer and random state.

    Each step then ends with the weights in the file `ends_with`, or else the checkpoint's. So the run's scores can be
    compared with those that the release gave these weights, whatever the order of the rows.
    """
    import peft
    import torch
    from safetensors.torch import load_file
    from transformers import TrainerCallback

    from open_llama import load_config, train

    first, last = load_file(weights_in(checkpoint)), load_file(ends_with or weights_in(checkpoint))
    moments = torch.load(Path(checkpoint, "optimizer.pt"))["state"]
    random_state = torch.load(Path(checkpoint, "rng_state.pth"), weights_only=False)["cpu"]
    steps = []

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            if not steps:
                is_adapter = isinstance(model, peft.PeftModel)
                weights = peft.get_peft_model_state_dict(model) if is_adapter else model.state_dict()
                torch.testing.assert_close({name: weights[name] for name in first}, first, rtol=0, atol=0)
                torch.testing.assert_close(optimizer.state_dict()["state"], moments, rtol=0, atol=0)
                assert torch.equal(torch.get_rng_state(), random_state)
            steps.append(state.global_step)

        def on_step_end(self, args, state, control, model, **_):
            if isinstance(model, peft.PeftModel):
                peft.set_peft_model_state_dict(model, dict(last))
            else:
                model.load_state_dict(last, strict=False)

    train(load_config(config, overrides), callbacks=[Watch()])
    assert moments and f"checkpoint-{steps[0]}" == Path(checkpoint).name


def without_order(rows):
    """What previewed rows keep in any order of the documents: their step, source and language, and their shape."""
    return [{key: len(value) if isinstance(value, list) else value for key, value in row.items()} for row in rows]
