"""Tokens a second from token folders to collated batches with positions, beside datatrove's dataset."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datatrove.utils.dataset import DatatroveFolderDataset
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from benchmarks.corpus import corpus_parser, read_texts, training_files
from benchmarks.ratios import Ratio, median_rates, ratio_table
from benchmarks.streaming import BATCH, LENGTH, our_batches, taken

FILE_TOKENS = 25_000_000


def write_folders(corpus: Path, name: str, folder: Path) -> dict[str, dict[str, str]]:
    """A folder for each language, with its documents repeated to fill a file of 50 MB."""
    tokenizer, sources = AutoTokenizer.from_pretrained(name), {}
    for language, paths in training_files(corpus).items():
        encoded = tokenizer(read_texts(paths), add_special_tokens=False, verbose=False)["input_ids"]
        documents = [np.array([*ids, tokenizer.eos_token_id], dtype="<u2") for ids in encoded]
        documents *= -(-FILE_TOKENS // sum(map(len, documents)))
        path = folder / language / "0.ds"
        path.parent.mkdir()
        np.concatenate(documents).tofile(path)
        np.cumsum([len(ids) for ids in documents]).astype("<u8").tofile(f"{path}.index")
        Path(f"{path}.metadata").write_text(f"{name}|2\n")
        sources[language] = {"tokens": str(path.parent)}
    return sources


def peer_batches(folder: Path, shuffle: bool, workers: int) -> Iterator[Any]:
    dataset = DatatroveFolderDataset(str(folder), LENGTH, filename_pattern="**/*.ds", return_positions=True)
    loader = DataLoader(dataset, BATCH, shuffle=shuffle, num_workers=workers)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def measure(corpus: Path, tokenizer: str) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as name:
        sources = write_folders(corpus, tokenizer, Path(name))
        contenders = {"ours": partial(taken, our_batches(sources, tokenizer), 1500)}
        for shuffle, workers in itertools.product((True, False), (0, 2)):
            batches = peer_batches(Path(name), shuffle, workers)
            contenders[f"{shuffle} {workers}"] = partial(taken, batches, 40 if shuffle else 300)
        rates = median_rates(contenders, rounds=5)
    for shuffle, order, target in ((True, "shuffled", "20"), (False, "in order", "")):
        best = max(rates[f"{shuffle} {workers}"] for workers in (0, 2))
        yield Ratio("token folders, shuffled", f"DatatroveFolderDataset, {order}", rates["ours"], best, "M/s", target)


if __name__ == "__main__":
    args = corpus_parser(__doc__).parse_args()
    print(ratio_table(measure(args.corpus, args.model)))
