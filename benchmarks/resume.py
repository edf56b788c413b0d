"""Seconds from the start of a resumed run to its first training batch, at step N and at 10 N, beside stock Trainer.

Every launch is a fresh process. The clock starts after the imports, so it includes loading the checkpoint.
"""

import contextlib
import io
import itertools
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.corpus import corpus_parser, sources
from open_llama.console import table

ROWS, LENGTH = 8, 512
MODEL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TRAINING = {"per_device_train_batch_size": ROWS, "use_cpu": True, "eval_strategy": "no", "save_steps": 10**6}
TRAINING |= {"logging_steps": 10**6, "lr_scheduler_type": "constant", "warmup_steps": 0}


def ours(folder: Path, kind: str, steps: int) -> None:
    from open_llama.pretrain import main

    config = folder / ("data/run.yaml" if kind == "tokens" else "run.yaml")
    main([str(config), f"training.output_dir={folder / kind}", f"training.max_steps={steps}"])


def stock(folder: Path, kind: str, steps: int) -> None:
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    tokenizer = AutoTokenizer.from_pretrained(folder / "tokens")

    def pack(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        ids = list(itertools.chain.from_iterable(tokenizer(batch["text"])["input_ids"]))
        rows = [ids[first : first + LENGTH] for first in range(0, len(ids) - LENGTH, LENGTH)]
        return {"input_ids": rows, "labels": rows}

    config = json.loads((folder / "run.yaml").read_text())
    files = [path for source in config["data"]["sources"].values() for path in source["files"]]
    texts = load_dataset("json", data_files=files, split="train", streaming=True).select_columns("text")
    Trainer(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "tokens")),
        TrainingArguments(str(folder / kind), max_steps=steps, disable_tqdm=True, **TRAINING),
        train_dataset=texts.map(pack, batched=True, remove_columns="text"),
    ).train(resume_from_checkpoint=(folder / kind / "checkpoint-1").exists() or None)


def seconds_to_first_batch(launch: Callable[[Path, str, int], None], *arguments: Any) -> float:
    import datasets  # noqa: F401
    import torch._dynamo
    import transformers.models.llama.modeling_llama  # noqa: F401

    import open_llama.training.run  # noqa: F401

    times = []

    def note(module: torch.nn.Module, inputs: Any) -> None:
        if isinstance(module, torch.nn.Embedding) and module.training:
            times.append(time.perf_counter())

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        launch(*arguments)
    return times[0] - start


def prepare(folder: Path) -> None:
    from data_tools.__main__ import main

    with contextlib.redirect_stdout(io.StringIO()):
        main(["prepare", str(folder / "run.yaml"), "corpus.sample=false", f"--output={folder / 'data'}"])


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--steps", type=int, default=200, metavar="N")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, stops = Path(name), (1, args.steps, 10 * args.steps, 10 * args.steps + 1)
        tokenizer = {"train": {"vocab_size": 512, "max_bytes": 10**6}}
        config: dict[str, Any] = {"model": {"config": MODEL}, "tokenizer": tokenizer}
        data = {"sources": sources(args.corpus), "seq_length": LENGTH, "max_cached_bytes": 0}
        config |= {"data": data, "training": TRAINING}
        (folder / "run.yaml").write_text(json.dumps(config))
        prepare(folder)
        rows = []
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            for kind, launch in (("tokens", ours), ("streams", ours), ("stock", stock)):
                seconds = [fresh.submit(seconds_to_first_batch, launch, folder, kind, n).result() for n in stops]
                rows.append((kind, *(f"{each:.2f}" for each in seconds[1:])))
    print(table(("run", *(f"at step {step:,}" for step in stops[:-1])), rows))


if __name__ == "__main__":
    main()
