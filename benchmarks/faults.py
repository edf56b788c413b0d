"""`kill -9` at seeded random moments, saves included, must end in the weights and metrics of an unbroken run."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.corpus import corpus_parser, empty_cache, training_files

# Starts the run, and returns its process group, whether it is still alive and a way to kill all its processes.
Start = Callable[[], tuple[int, Callable[[], bool], Callable[[], None]]]


def kill_repeatedly(start: Start, run: Path, kills: int, seed: int) -> int:
    """Most launches first get further than the one before, and a third of the kills then fall inside a save.

    Returns how many left one half written.
    """
    draw, in_saves = random.Random(seed), 0
    for number in range(kills):
        changed, logged = _last_change(run / "metrics.jsonl"), _lines(run)
        group, alive, kill = start()
        while alive() and (
            _last_change(run / "metrics.jsonl") == changed if number % 5 == 4 else _lines(run) <= logged
        ):
            time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.6))
        if number % 3 == 0:
            _freeze_in_a_save(group, alive, run / ".saving", delay=draw.uniform(0, 0.02))
        if not alive():
            raise SystemExit(f"the run ended after {number} kills")
        kill()
        in_saves += (run / ".saving").exists()
    return in_saves


def _freeze_in_a_save(group: int, alive: Callable[[], bool], saving: Path, delay: float) -> None:
    """A save may be over before the signal arrives. The run then goes on, and is frozen earlier in its next save."""
    while alive():
        began = _last_change(saving)
        while alive() and _last_change(saving) in (began, None):
            time.sleep(0.0005)
        time.sleep(delay)
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGSTOP)
            time.sleep(0.1)  # for a system call that is under way
            if saving.exists():
                return
            os.killpg(group, signal.SIGCONT)
        delay /= 2


def outcome(run: Path) -> tuple[bytes, list[dict[str, Any]]]:
    """The weights, and every line of metrics less its timings."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    history = [{k: v for k, v in line.items() if not k.endswith(("_per_second", "_runtime"))} for line in lines]
    return (run / "model.safetensors").read_bytes(), history


def _lines(run: Path) -> int:
    with suppress(FileNotFoundError):
        return (run / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def _last_change(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, empty_cache() as cache:
        folder, steps = Path(name), args.kills * 25
        model = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        files = training_files(args.corpus)
        sizes = {name: sum(path.stat().st_size for path in files[name]) for name in list(files)[:3]}
        data = {
            "seq_length": 64,
            "global_batch_size": 8,
            "sources": {name: {"files": list(map(str, files[name]))} for name in sizes},
            "max_cached_bytes": min(sizes.values()),  # the smallest source is cached, and the others are streamed
            "validation": {"holdout": 0.01},
            "max_validation_documents": 1,
        }
        data["stages"] = [{"start_step": steps // 10, "mixture": {"alpha": 0.3}}]
        training = {"max_steps": steps, "save_steps": 3, "save_total_limit": 1, "logging_steps": 2}
        training |= {"per_device_train_batch_size": 4, "dataloader_num_workers": 1}
        config = {"model": {"config": {**model, "attention_dropout": 0.1}}, "data": data, "training": training}
        (folder / "run.yaml").write_text(
            json.dumps({**config, "tokenizer": {"train": {"vocab_size": 1000, "max_bytes": 10**6}}})
        )

        def launch(output: str) -> "subprocess.Popen[bytes]":
            command = [
                sys.executable,
                "-m",
                "open_llama.pretrain",
                f"{name}/run.yaml",
                f"training.output_dir={name}/{output}",
            ]
            with (folder / "log").open("ab") as log:
                return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

        kills = itertools.count(1)

        def start() -> tuple[int, Callable[[], bool], Callable[[], None]]:
            process = launch("killed")

            def kill() -> None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                if next(kills) % 3 == 0:
                    shutil.rmtree(cache / "open_llama", ignore_errors=True)

            return process.pid, lambda: process.poll() is None, kill

        in_saves = kill_repeatedly(start, folder / "killed", args.kills, args.seed)
        reached = max((int(path.name.partition("-")[2]) for path in folder.glob("killed/checkpoint-*")), default=0)
        if launch("killed").wait() or launch("unbroken").wait():
            raise SystemExit((folder / "log").read_text()[-3000:])
        (weights, history), (expected_weights, expected_history) = (
            outcome(folder / "killed"),
            outcome(folder / "unbroken"),
        )
    print(f"{args.kills} kills in the first {reached} of {steps} steps, {in_saves} of them in a save")
    print(f"weights bit-identical: {weights == expected_weights}")
    print(f"{len(history)} lines of metrics identical: {history == expected_history}")
    sys.exit((weights, history) != (expected_weights, expected_history))


if __name__ == "__main__":
    main()
