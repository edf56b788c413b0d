"""Training on 100 sources of 20 shards of 50 MB under `ulimit -n 256`, and a late step in a trillion tokens."""

import json
import tempfile
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from transformers import AutoTokenizer

from benchmarks.corpus import corpus_parser, read_texts, training_files
from benchmarks.processes import cost_of
from open_llama.console import table

SHARD_BYTES = 50_000_000
MODEL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_tokens(path: Path, documents: list[list[int]], tokenizer: str) -> None:
    documents = documents * (SHARD_BYTES // 2 // sum(map(len, documents)) + 1)
    np.concatenate(documents).astype("<u2").tofile(path)
    np.cumsum([len(ids) for ids in documents]).astype("<u8").tofile(f"{path}.index")
    Path(f"{path}.metadata").write_text(f"{tokenizer}|2\n")


def write_text(path: Path, texts: list[str]) -> None:
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()
    with path.open("wb") as raw, fsspec.compression.compr["zstd"](raw, mode="wb") as file:
        while raw.tell() < SHARD_BYTES:
            file.write(lines)


def write_sparse(folder: Path, tokenizer: str) -> None:
    folder.mkdir()
    for number in range(1000):
        with (folder / f"{number}.ds").open("wb") as file:
            file.truncate(2 * 10**9)
        (np.arange(1, 1001, dtype="<u8") * 10**6).tofile(folder / f"{number}.ds.index")
        (folder / f"{number}.ds.metadata").write_text(f"{tokenizer}|2\n")


def config(folder: Path, name: str, tokenizer: str, **data: Any) -> Path:
    training = {"output_dir": str(folder / name), "max_steps": 40, "per_device_train_batch_size": 64}
    content = {"model": {"config": MODEL}, "tokenizer": tokenizer, "training": training}
    content["data"] = {"seq_length": 32, "global_batch_size": 128, **data}
    (folder / f"{name}.yaml").write_text(json.dumps(content))
    return folder / f"{name}.yaml"


def main() -> None:
    args = corpus_parser(__doc__).parse_args()
    texts = read_texts(path for paths in training_files(args.corpus).values() for path in paths)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
        write_tokens(folder / "shard.ds", [[*ids, tokenizer.eos_token_id] for ids in encoded], args.model)
        write_text(folder / "shard.jsonl.zst", texts)
        for source in range(100):
            (folder / f"s{source}").mkdir()
            for shard in range(20):
                for suffix in (".ds", ".ds.index", ".ds.metadata", ".jsonl.zst"):
                    (folder / f"s{source}" / f"{shard}{suffix}").symlink_to(folder / f"shard{suffix}")
        folders = {f"s{source}": {"tokens": f"{folder}/s{source}"} for source in range(100)}
        streams = {f"s{source}": {"files": f"{folder}/s{source}/*.zst"} for source in range(100)}
        runs = {
            "token folders": config(folder, "tokens", args.model, sources=folders),
            "streams, one lane": config(folder, "one", args.model, sources=streams, lanes=1),
            "streams, default lanes": config(folder, "default", args.model, sources=streams),
        }
        costs = {label: cost_of("-m", "open_llama.pretrain", path, open_files=256) for label, path in runs.items()}
        write_sparse(folder / "sparse", args.model)
        sources = {"x": {"tokens": f"{folder}/sparse"}}
        path = config(folder, "trillion", args.model, sources=sources, seq_length=2048, global_batch_size=256)
        for step in (0, 10**9):
            command = ["-m", "data_tools", "preview", path, "--jsonl", "--start-step", step]
            costs[f"a trillion tokens, preview of step {step:,}"] = cost_of(*command, open_files=256)
    rows = [(label, f"{cost.seconds:.0f}", f"{cost.peak / 1e9:.2f}") for label, cost in costs.items()]
    print(table(("run", "seconds", "peak GB"), rows))


if __name__ == "__main__":
    main()
