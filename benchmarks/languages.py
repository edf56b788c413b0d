"""A run on a thousand small local sources: the time to its first step, its memory, its files and its report."""

import json
import random
from pathlib import Path

from benchmarks.corpus import corpus_parser, empty_cache, read_texts, training_files, write_texts
from benchmarks.processes import cost_of
from open_llama.console import table

MODEL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_sources(folder: Path, corpus: Path, count: int, mean_bytes: int) -> None:
    """Write sources whose sizes follow Zipf's law, as those of languages do, with at least a fifth of the mean."""
    pages, draw = [read_texts(paths) for paths in training_files(corpus).values()], random.Random(0)
    zipf = [1 / rank for rank in range(1, count + 1)]
    for number, weight in enumerate(zipf):
        own, left = pages[number % len(pages)], mean_bytes * (0.2 + 0.8 * count * weight / sum(zipf))
        texts: list[str] = []
        while left > 0:
            texts.append(f"{number} {len(texts)} {draw.choice(own)[:4000]}")
            left -= len(texts[-1].encode())
        write_texts(folder / f"l{number:04}" / "train.jsonl.zst", texts)
        write_texts(folder / f"l{number:04}" / "validation.jsonl", [draw.choice(own)[:100]])


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--languages", type=int, default=1000)
    parser.add_argument("--kilobytes", type=int, default=100, help="of text in the mean source (default: %(default)s)")
    args = parser.parse_args()
    with empty_cache() as folder:
        write_sources(folder, args.corpus, args.languages, 1000 * args.kilobytes)
        source = {"files": f"{folder}/{{lang}}/train.*", "validation": {"files": f"{folder}/{{lang}}/validation.*"}}
        data = {"sources": {"web": source}, "seq_length": 128, "global_batch_size": 32, "mixture": {"alpha": 0.3}}
        training = {"output_dir": str(folder / "run"), "max_steps": 20, "logging_steps": 1, "eval_steps": 20}
        config = {"model": {"config": MODEL}, "tokenizer": args.model, "data": data, "training": training}
        (folder / "run.yaml").write_text(json.dumps(config))
        launch = ("-m", "open_llama.pretrain", folder / "run.yaml")
        costs = {
            "first launch, to step 1": cost_of(*launch, until="step 1/20  loss", open_files=256),
            "the whole run of 20 steps": cost_of(*launch, open_files=256),
            "resume, to step 21": cost_of(*launch, "training.max_steps=40", until="step 21/40  loss"),
            "report": cost_of("-m", "data_tools", "report", folder / "run"),
        }
        lines = [(label, f"{cost.seconds:.0f}", f"{cost.peak / 1e9:.2f}") for label, cost in costs.items()]
        print(table(("work", "seconds", "peak GB"), lines))
        for name in ("report.html", "metrics.jsonl", "README.md", "checkpoint-20/trainer_state.json"):
            print(f"{name}: {(folder / 'run' / name).stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
