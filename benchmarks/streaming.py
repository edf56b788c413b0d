"""Tokens a second from compressed files to collated batches, as a ratio to the tokenizer alone on the same cores."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import AutoTokenizer, TrainingArguments

from benchmarks.corpus import corpus_parser, empty_cache, read_texts, sources, training_files
from benchmarks.ratios import Ratio, median_rates, ratio_table
from open_llama.config.schema import Config
from open_llama.data.cursor import Cursor
from open_llama.run_data import new_run_data
from open_llama.training.rank_loader import RankLoader

LENGTH, BATCH = 2048, 32


def bare(tokenizer: Any, texts: list[str], size: int) -> int:
    """Text that is already in memory, with no offsets, and with ids that never reach Python."""
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    batches = (encode(texts[first : first + size], add_special_tokens=False) for first in range(0, len(texts), size))
    return sum(len(encoding) for batch in batches for encoding in batch)


def our_batches(given: dict[str, Any], tokenizer: str, **keys: Any) -> Iterator[Any]:
    settings = {"sources": given, "seq_length": LENGTH, "global_batch_size": BATCH, **keys}
    data = new_run_data(Config.model_validate({"tokenizer": tokenizer, "data": settings}), ranks=1)
    return iter(RankLoader(data.batches, Cursor(), TrainingArguments(use_cpu=True)))


def filled_cache(corpus: Path, tokenizer: str) -> int:
    """All that a first launch does with the text, from an empty cache. It includes loading the tokenizer."""
    with empty_cache():
        config = Config.model_validate({"tokenizer": tokenizer, "data": {"sources": sources(corpus)}})
        data = new_run_data(config, ranks=1)
        for _ in itertools.islice(data.batches.parts(Cursor()), 8):  # so that every source is tokenized
            pass
        return round(sum(source.size.tokens for source in data.plan.sources))


def taken(batches: Iterator[Any], count: int) -> int:
    return sum(batch["input_ids"].numel() for batch in itertools.islice(batches, count))


def usual(tokenizer: Any, files: dict[str, list[Path]]) -> Iterator[Any]:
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
    packed = mixed.map(pack, batched=True, remove_columns="text")
    while True:
        yield from ({"input_ids": torch.tensor(batch["input_ids"])} for batch in packed.iter(BATCH))


def measure(corpus: Path, name: str) -> Iterator[Ratio]:
    files, tokenizer = training_files(corpus), AutoTokenizer.from_pretrained(name)
    texts = read_texts(itertools.chain(*files.values()))[::4]
    count = bare(tokenizer, texts, 1000) // (LENGTH * BATCH)  # so that all do the same work in a round
    contenders = {
        **{str(size): partial(bare, tokenizer, texts, size) for size in (256, 2048)},
        "ours": partial(taken, our_batches(sources(corpus), name, max_cached_bytes=0), count),
        "cached": partial(taken, our_batches(sources(corpus), name), count),
        "usual": partial(taken, usual(tokenizer, files), count),
    }
    rates = median_rates(contenders, rounds=11)
    ours, cached, theirs = rates.pop("ours"), rates.pop("cached"), rates.pop("usual")
    yield Ratio("streamed text", "encode_batch_fast", ours, max(rates.values()), "M/s", "0.9")
    yield Ratio("streamed text", "interleave_datasets and map", ours, theirs, "M/s")
    yield Ratio("cached text", "encode_batch_fast", cached, max(rates.values()), "M/s")
    everything = read_texts(itertools.chain(*files.values()))
    contenders = {"bare": partial(bare, tokenizer, everything, 2048), "ours": partial(filled_cache, corpus, name)}
    rates = median_rates(contenders, rounds=3)
    yield Ratio("filling the cache", "encode_batch_fast", rates["ours"], rates["bare"], "M/s")


if __name__ == "__main__":
    args = corpus_parser(__doc__).parse_args()
    print(ratio_table(measure(args.corpus, args.model)))
