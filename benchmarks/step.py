"""Time and peak memory of training a small Llama with a 250k vocabulary on 4 x 512 tokens, beside the stock Trainer.

Each side is a whole process, tokenizer and final save included. Both get the same model and the same rows, in fp32.
"""

import contextlib
import io
import itertools
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.corpus import corpus_parser, sources
from open_llama.console import table

ROWS, LENGTH, STEPS = 4, 512, 5
MODEL = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
TRAINING = {
    "max_steps": STEPS,
    "logging_steps": 1,
    "save_strategy": "no",
    "per_device_train_batch_size": ROWS,
    "use_cpu": True,
}


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB


def ours(folder: Path) -> tuple[list[float], int]:
    from open_llama.pretrain import main

    with contextlib.redirect_stdout(io.StringIO()):
        main([str(folder / "run.yaml")])
    lines = map(json.loads, (folder / "ours" / "metrics.jsonl").read_text().splitlines())
    return [ROWS * LENGTH / line["tokens_per_second"] for line in lines], peak_bytes()


def write_rows(folder: Path) -> None:
    from data_tools.__main__ import main

    with (folder / "rows.jsonl").open("w") as file, contextlib.redirect_stdout(file):
        main(["preview", str(folder / "run.yaml"), "--jsonl", f"--steps={STEPS}"])


def stock(folder: Path) -> tuple[list[float], int]:
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        AutoTokenizer,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    trainer = Trainer(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "ours")),
        TrainingArguments(str(folder / "stock"), **TRAINING),
        train_dataset=[{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows],
        processing_class=AutoTokenizer.from_pretrained(folder / "ours"),
        callbacks=[Clock()],
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    trainer.save_model()
    return [end - start for start, end in itertools.pairwise(times)], peak_bytes()


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.set_defaults(model="FacebookAI/xlm-roberta-base")  # only its tokenizer is used
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = {
            "model": {"config": MODEL},
            "tokenizer": args.model,
            "data": {"sources": sources(args.corpus), "seq_length": LENGTH},
            "training": {"output_dir": str(folder / "ours"), **TRAINING},
        }
        (folder / "run.yaml").write_text(json.dumps(config))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            results = {"open_llama": fresh.submit(ours, folder).result()}
            fresh.submit(write_rows, folder).result()
            results["stock Trainer"] = fresh.submit(stock, folder).result()
    figures = {name: (statistics.median(seconds[1:]), peak) for name, (seconds, peak) in results.items()}
    stock_seconds, stock_peak = figures["stock Trainer"]
    rows = [
        (name, f"{seconds:.2f}", f"{stock_seconds / seconds:.2f}", f"{peak / 1e9:.2f}", f"{peak / stock_peak:.2f}")
        for name, (seconds, peak) in figures.items()
    ]
    print(table(("trainer", "seconds a step", "speed ratio", "peak GB", "memory ratio"), rows))


if __name__ == "__main__":
    main()
