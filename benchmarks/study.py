"""Does a fitted mixture beat the heuristics? Fits on small proxies, then trains a larger model with each mixture.

The corpus is cut to sizes that differ by 70 times. Its validation pages are halved: the fit sees one half, and the
larger models are scored on the other. The same command again continues.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from benchmarks.corpus import corpus_parser, read_texts, training_files
from open_llama.console import table
from open_llama.evaluation.metrics_file import read_metrics

KILOBYTES = {"en": 2800, "fr": 1900, "es": 1300, "ru": 1000, "zh": 600, "ja": 450, "km": 400, "pt": 300, "id": 200}
KILOBYTES |= {"ca": 130, "vi": 90, "hi": 70, "om": 40}
HEURISTICS = {
    "proportional": {"policy": "proportional"},
    "alpha 0.3": {"alpha": 0.3},
    "uniform": {"alpha": 0},
    "UniMax": {"policy": "unimax"},
}
STEPS, SCORED = 720, 24  # steps of 16 rows of 128 tokens, and documents of a language in either half


def write_lines(path: Path, texts: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def cut_corpus(corpus: Path, folder: Path) -> None:
    for language, paths in training_files(corpus).items():
        texts = read_texts(paths)
        random.Random(language).shuffle(texts)
        ends = np.cumsum([len(text.encode()) for text in texts])
        write_lines(folder / language / "train.jsonl", texts[: ends.searchsorted(KILOBYTES[language] * 1000) + 1])
        with fsspec.open(str(corpus / language / "validation.jsonl.zst"), "rt", compression="infer") as file:
            pages = {zlib.crc32(str(row["id"]).encode()): row["text"] for row in map(json.loads, file)}
        # By the page's id, so that no translation of a scored page is in the other half.
        for parity, half in enumerate(("fit", "test")):
            write_lines(folder / language / f"{half}.jsonl", (pages[key] for key in sorted(pages) if key % 2 == parity))


def config(folder: Path, width: int, layers: int, half: str, **training: Any) -> dict[str, Any]:
    model = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_hidden_layers": layers}
    sources = {
        name: {"files": f"{folder}/{name}/train.jsonl", "validation": {"files": f"{folder}/{name}/{half}.jsonl"}}
        for name in KILOBYTES
    }
    data = {"seq_length": 128, "global_batch_size": 16, "max_validation_documents": SCORED, "mixture": {"alpha": 0.3}}
    return {
        "model": {"config": model | {"num_attention_heads": width // 32, "tie_word_embeddings": True}},
        "tokenizer": {"train": {"vocab_size": 2048}},
        "data": data | {"sources": sources},
        "training": {
            "max_steps": STEPS,
            "per_device_train_batch_size": 16,
            "per_device_eval_batch_size": 32,
            **training,
        },
    }


def saved(path: Path, content: dict[str, Any]) -> Path:
    path.write_text(json.dumps(content))
    return path


def python(*arguments: Any) -> str:
    command, single = [sys.executable, "-m", *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=single, stdout=subprocess.PIPE, text=True, check=True).stdout


def train(configs: Iterable[Path]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda path: python("open_llama.pretrain", path), configs))


def results(runs: dict[str, list[Path]]) -> str:
    curves = {
        label: [[line["eval_macro_bpb"] for line in read_metrics(run) if "eval_loss" in line] for run in folders]
        for label, folders in runs.items()
    }
    goal = statistics.mean(curve[-1] for curve in curves["proportional"])
    rows = []
    for label, each in curves.items():
        finals, mean = [curve[-1] for curve in each], np.mean(each, 0)
        reached = np.interp(-goal, -mean, np.linspace(0, 1, len(mean) + 1)[1:], right=np.nan)
        spread = f"{min(finals):.4f} to {max(finals):.4f}"
        rows.append((label, f"{mean[-1]:.4f}", spread, "-" if np.isnan(reached) else f"{reached:.0%}"))
    return table(("mixture", "mean bpb", "over the seeds", "tokens to proportional's final score"), rows)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/study"), help="default: %(default)s")
    parser.add_argument("--proxies", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    folder = args.output.absolute()
    text, sweep = folder / "text", folder / "sweep"
    cut_corpus(args.corpus, text)
    proxy = saved(folder / "proxy.yaml", config(text, 32, 2, "fit"))
    python("data_tools", "sweep", proxy, "--runs", args.proxies, "--output", sweep, "--write-only")
    train(sorted(sweep.glob("configs/*.yaml")))

    large = config(text, 96, 2, "test", eval_steps=STEPS // 6, eval_on_start=False)
    large["tokenizer"] = str(sweep / "tokenizer")
    fit = ["data_tools", "fit", sweep, "--config", saved(folder / "large.yaml", large)]
    print(python(*fit), flush=True)
    mixtures = {"fitted": {"weights": json.loads(python(*fit, "--json"))["shares"]}, **HEURISTICS}
    runs: dict[str, list[Path]] = {label: [] for label in mixtures}
    configs = []
    for seed in range(1, args.seeds + 1):
        for label, mixture in mixtures.items():
            runs[label].append(run := folder / f"{label}, seed {seed}")
            large["data"]["mixture"] = mixture
            large["training"] |= {"seed": seed, "output_dir": str(run)}
            configs.append(saved(Path(f"{run}.yaml"), large))
    train(configs)
    print(results(runs))


if __name__ == "__main__":
    main()
