"""Tokens a second from compressed files to collated batches, as a ratio to the tokenizer alone on the same cores."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import AutoTokenizer, TrainingArguments

from benchmarks.corpus import corpus_parser, read_texts, sources, training_files
from open_llama.config.schema import Config
from open_llama.console import table
from open_llama.data.cursor import Cursor
from open_llama.data.resolve import RunData, resolve
from open_llama.training.loader import RankLoader

LENGTH, BATCH = 2048, 32


def bare(tokenizer: Any, texts: list[str]) -> int:
    """Text that is already in memory, in the large batches that suit the tokenizer best."""
    encode = tokenizer.backend_tokenizer.encode_batch
    batches = (encode(texts[first : first + 1000], add_special_tokens=False) for first in range(0, len(texts), 1000))
    return sum(len(encoding) for batch in batches for encoding in batch)


def ours(data: RunData, tokens: int) -> int:
    loader = RankLoader(data.batches, Cursor(), TrainingArguments(use_cpu=True))
    return sum(batch["input_ids"].numel() for batch in itertools.islice(loader, tokens // (LENGTH * BATCH)))


def usual(tokenizer: Any, files: dict[str, list[Path]], tokens: int) -> int:
    """`interleave_datasets`, then a batched `map` that tokenizes and packs."""

    def pack(batch: dict[str, Any]) -> dict[str, Any]:
        encoded = tokenizer(batch["text"], verbose=False)["input_ids"]
        ids = [token for document in encoded for token in (*document, tokenizer.eos_token_id)]
        return {"input_ids": [ids[first : first + LENGTH] for first in range(0, len(ids) - LENGTH + 1, LENGTH)]}

    streams = [
        datasets.load_dataset("json", data_files=list(map(str, paths)), split="train", streaming=True).shuffle(seed=0)
        for paths in files.values()
    ]
    mixed = datasets.interleave_datasets(streams, stopping_strategy="all_exhausted").select_columns("text")
    # Tensors are made here: `with_format("torch")` would convert token by token, many times slower.
    batches: Iterator[Any] = mixed.map(pack, batched=True, remove_columns="text").iter(BATCH)
    return sum(
        torch.tensor(batch["input_ids"]).numel() for batch in itertools.islice(batches, tokens // (LENGTH * BATCH))
    )


def rate(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    files = training_files(args.corpus)
    settings = {"sources": sources(args.corpus), "seq_length": LENGTH, "global_batch_size": BATCH}
    data = resolve(Config.model_validate({"tokenizer": args.model, "data": settings}), ranks=1)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = read_texts(itertools.chain(*files.values()))
    tokens = bare(tokenizer, texts)  # so each contender does one pass over the corpus
    contenders = {
        "encode_batch alone": lambda: bare(tokenizer, texts),
        "open_llama": lambda: ours(data, tokens),
        "interleave_datasets and map": lambda: usual(tokenizer, files, tokens),
    }
    rounds = [[rate(work) for work in contenders.values()] for _ in range(args.repeats)]
    rows = []
    for index, name in enumerate(contenders):
        ratios = [rates[index] / rates[0] for rates in rounds]
        speed = statistics.median(rates[index] for rates in rounds)
        rows.append(
            (name, f"{speed:,.0f}", f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}")
        )
    print(table(("pipeline", "tokens/s", "ratio", "range"), rows))


if __name__ == "__main__":
    main()
