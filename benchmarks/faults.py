"""Does a killed run end as an unbroken one does, and how soon does a resumed run train again?"""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast
from unittest.mock import patch

from benchmarks.harness import Bench, Line, Settings, command, decoder, read_records, run_cases

TRAINING: Settings = {"per_device_train_batch_size": 8, "use_cpu": True, "eval_strategy": "no", "save_steps": 10**6}
TRAINING |= {"logging_steps": 10**6, "lr_scheduler_type": "constant", "warmup_steps": 0}
LENGTH = 512
# Starts the ranks in its own process group, so that one signal reaches all. A launcher gives each a group of its own.
RANKS = """
import os, socket, subprocess, sys
with socket.create_server(("127.0.0.1", 0)) as free:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]), OMP_NUM_THREADS="1")
os.environ.update(WORLD_SIZE=sys.argv[1], LOCAL_WORLD_SIZE=sys.argv[1])
command = [sys.executable, "-m", "open_llama.pretrain", sys.argv[2]]
places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(int(sys.argv[1])))
sys.exit(any(rank.wait() for rank in [subprocess.Popen(command, env=os.environ | place) for place in places]))
"""
# Launches a config once for each size of a disk, which exists in this process's own namespace alone.
FILLING = """
config=$1 disk=$2 && shift 2 && mount -t tmpfs none "$disk"
for size; do
    mount -o remount,size=$size "$disk"
    "$0" -m open_llama.pretrain "$config" || test $? = 2
done
cp -r "$disk/run" "$disk.copy"
"""

# Starts the run, and returns its process group, whether it is still alive and a way to kill all its processes.
Start = Callable[[], tuple[int, Callable[[], bool], Callable[[], None]]]


def kill_repeatedly(start: Start, run: Path, kills: int, seed: int) -> int:
    """Kill a run at seeded moments, and return how many kills left a save half written.

    Most launches first get further than the one before, and a third of the kills then fall inside a save.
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


def outcome(run: Path) -> tuple[bytes, list[Settings]]:
    """Return the weights, and every line of metrics less its timings."""
    lines = read_records(run / "metrics.jsonl")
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


def kills(bench: Bench) -> Iterator[Line]:
    """`kill -9` at random moments, saves included, must end in the weights and the metrics of an unbroken run."""
    sources = bench.sources(*bench.languages[:3])
    smallest = min(sum(map(os.path.getsize, source["files"])) for source in sources.values())  # only that is cached
    yield killed_run(bench, sources, smallest, bench.size(24, 3), 1, bench.options.seed)


def sharded_kills(bench: Bench) -> Iterator[Line]:
    """The same on two ranks under FSDP2, each of which writes its own shards."""
    with patch.dict(
        os.environ, ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP"
    ):
        yield killed_run(bench, bench.sources(*bench.languages[:3]), None, bench.size(6, 2), 2, bench.options.seed)


def _twin_runs(bench: Bench, names: Sequence[str], data: Settings, steps: int, **training: object) -> list[Path]:
    """Return the configs of like runs with dropout, a holdout and a stage, which save every three steps."""
    data = data | {"seq_length": 64, "global_batch_size": 8}
    data |= {"validation": {"holdout": bench.size(0.01, 0.2)}, "max_validation_documents": 1}
    data["stages"] = [{"start_step": steps // 10, "mixture": {"alpha": 0.3}}]
    training |= {"max_steps": steps, "save_steps": 3, "logging_steps": 2}
    training |= {"per_device_train_batch_size": 4, "dataloader_num_workers": 1, "use_cpu": True}
    tokenizer = {"train": {"vocab_size": bench.size(1000, 300), "max_bytes": 10**6}}
    config = {"model": {"config": decoder(32, 64, 2, 2, attention_dropout=0.1)}, "tokenizer": tokenizer, "data": data}
    return [bench.config(name, **config, training=training) for name in names]


def _identical(broken: Path, unbroken: Path) -> Line:
    (weights, history), expected = outcome(broken), outcome(unbroken)
    if (weights, history) != expected:
        raise SystemExit(f"{broken.name} has other {'metrics' if weights == expected[0] else 'weights'}")
    return {"identical": f"the weights, and {len(history)} lines of metrics"}


def full_disk(bench: Bench) -> Iterator[Line]:
    """A run on a tmpfs that fills up again and again must say so, and end as an unbroken one. It needs `unshare`."""
    names, data = ("disk/run", "unbroken"), {"sources": bench.sources(*bench.languages[:3])}
    (disk := bench.folder / "disk").mkdir()
    cramped, unbroken = _twin_runs(bench, names, data, 30)
    bench.run("-m", "open_llama.pretrain", unbroken)
    whole = sum(each.stat().st_size for each in (bench.folder / names[1]).rglob("*"))
    sizes = sorted(random.Random(bench.options.seed).sample(range(whole // 20, whole), bench.size(8, 2)))
    config = cramped.rename(bench.folder / "cramped.yaml")
    arguments = ["unshare", "-rm", "sh", "-ec", FILLING, sys.executable, config, disk, *sizes, 2 * whole]
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    named = [line for line in errors if "disk is full" in line or "No space left" in line]
    if done.returncode or "Traceback" in done.stderr or len(named) != len(sizes):
        raise SystemExit(f"the full disk was not named {len(sizes)} times:\n{done.stderr[-3000:]}")
    yield {"times full": str(len(named))} | _identical(bench.folder / "disk.copy", bench.folder / names[1])


def killed_run(bench: Bench, sources: Settings, cached_bytes: int | None, count: int, ranks: int, seed: int) -> Line:
    """Kill a run on these sources so many times, and compare its end with that of an unbroken one."""
    steps, names = max(150, 25 * count), (f"killed-{ranks}", f"unbroken-{ranks}")
    data = {"sources": sources, "max_cached_bytes": cached_bytes}
    killed, unbroken = _twin_runs(bench, names, data, steps, save_total_limit=1)
    numbers, program = itertools.count(1), [bench.script(RANKS), ranks] if ranks > 1 else ["-m", "open_llama.pretrain"]

    def start() -> tuple[int, Callable[[], bool], Callable[[], None]]:
        process = bench.start(*program, killed)
        group = cast(int, process.pid)

        def kill() -> None:
            os.killpg(group, signal.SIGKILL)
            process.join()
            if next(numbers) % 3 == 0:
                shutil.rmtree(Path(os.environ["HF_ASSETS_CACHE"], "open_llama"), ignore_errors=True)

        return group, process.is_alive, kill

    in_saves = kill_repeatedly(start, bench.folder / names[0], count, seed)
    saved = (bench.folder / names[0]).glob("checkpoint-*")
    reached = max((int(path.name.partition("-")[2]) for path in saved), default=0)
    for path in (killed, unbroken):
        bench.run(*program, path)
    line = {"ranks": str(ranks), "kills": str(count), "in a save": str(in_saves), "by step": f"{reached} of {steps}"}
    return line | _identical(*(bench.folder / name for name in names))


def our_launch(bench: Bench, kind: str, steps: int) -> None:
    config = bench.folder / ("data/run.yaml" if kind == "token folders" else "run.yaml")
    command("pretrain", config, f"training.output_dir={bench.folder / kind}", f"training.max_steps={steps}")


def stock_launch(bench: Bench, kind: str, steps: int) -> None:
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    tokenizer = AutoTokenizer.from_pretrained(ours := bench.folder / "token folders")

    def pack(batch: Mapping[str, list[str]]) -> dict[str, list[list[int]]]:
        ids = list(itertools.chain.from_iterable(tokenizer(batch["text"])["input_ids"]))
        rows = [ids[first : first + LENGTH] for first in range(0, len(ids) - LENGTH, LENGTH)]
        return {"input_ids": rows, "labels": rows}

    files = [path for language in bench.languages for path in bench.files(language)]
    texts = load_dataset("json", data_files=files, split="train", streaming=True).select_columns("text")
    Trainer(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(ours)),
        TrainingArguments(str(bench.folder / kind), max_steps=steps, disable_tqdm=True, **TRAINING),
        train_dataset=texts.map(pack, batched=True, remove_columns="text"),
    ).train(resume_from_checkpoint=(bench.folder / kind / "checkpoint-1").exists() or None)


def seconds_to_first_batch(launch: Callable[[Bench, str, int], None], bench: Bench, kind: str, steps: int) -> float:
    """Start the clock after the imports, so that it includes loading the checkpoint."""
    import datasets  # noqa: F401
    import torch._dynamo
    import transformers.models.llama.modeling_llama  # noqa: F401

    from open_llama import train  # noqa: F401

    times = []

    def note(module: torch.nn.Module, _: object) -> None:
        if isinstance(module, torch.nn.Embedding) and module.training:
            times.append(time.perf_counter())

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    start = time.perf_counter()
    launch(bench, kind, steps)
    return times[0] - start


def resume(bench: Bench) -> Iterator[Line]:
    """The seconds from the start of a resumed run to its first training batch, beside the stock Trainer."""
    data = {"sources": bench.sources(), "seq_length": LENGTH, "max_cached_bytes": 0}
    tokenizer = {"train": {"vocab_size": 512, "max_bytes": 10**6}}
    path = bench.config("run", model={"config": decoder(8, 8, 1, 1)}, tokenizer=tokenizer, data=data, training=TRAINING)
    bench.run("-m", "data_tools", "prepare", path, "corpus.sample=false", "--output", bench.folder / "data")
    stops = bench.size((1, 200, 2000), (1,))
    for kind, launch in {"token folders": our_launch, "streams": our_launch, "stock Trainer": stock_launch}.items():
        _, *seconds = (bench.apart(seconds_to_first_batch, launch, bench, kind, n) for n in (*stops, stops[-1] + 1))
        yield {"run": kind} | {f"at step {step:,}": f"{each:.2f}" for step, each in zip(stops, seconds, strict=True)}


if __name__ == "__main__":
    run_cases(
        __doc__,
        [kills, sharded_kills, full_disk, resume],
        {"--seed": {"type": int, "default": 0, "help": "of the moments of the kills, and of the sizes of the disk"}},
    )
