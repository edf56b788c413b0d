"""What is trained on uneven corpora, against what the plan says: by default, streamed, and under `data.version=2`."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from benchmarks.corpus import corpus_parser, empty_cache, read_texts, training_files, write_texts
from open_llama import load_config
from open_llama.console import table
from open_llama.data.cursor import Cursor
from open_llama.data.packing import Row
from open_llama.run_data import RunData, new_run_data

LENGTH, BATCH, BOOK_BYTES = 2048, 32, 1_000_000
RULES = {"version 2": {"version": 2}, "default": {}, "streamed": {"max_cached_bytes": 0}}
MARKS = "\U000f0000"  # the first of the characters that number the documents
Line = tuple[str, ...]


@dataclass
class Bench:
    folder: Path
    pages: dict[str, list[str]]  # by language
    tokenizer: Any  # with a token for each digit of a mark
    scale: int
    rules: list[dict[str, Any]]  # of each column

    def run(self, files: str, rules: dict[str, Any], **keys: Any) -> RunData:
        data = {"seq_length": LENGTH, "global_batch_size": BATCH, "sources": {"x": {"files": f"{self.folder}/{files}"}}}
        return new_run_data(load_config({"tokenizer": str(self.folder / "tokenizer"), "data": data | rules | keys}), 1)

    def drawn(self, count: int, languages: Sequence[str], seed: int = 0) -> list[str]:
        return random.Random(seed).choices([page for language in languages for page in self.pages[language]], k=count)

    def book(self, number: int) -> str:
        """A megabyte of pages, with the book's number after every kilobyte."""
        text = "\n".join(self.drawn(2000, ["en", "es", "fr"], number))[:BOOK_BYTES]
        return mark(number).join(text[start : start + 1000] for start in range(0, len(text), 1000))

    def marks(self, rows: Sequence[Row]) -> list[int]:
        """Return the numbers that stand whole in these rows."""
        first, found = self.tokenizer.token_to_id(MARKS), []
        for row in rows:
            places = np.flatnonzero((row.shift_labels[:-1] >= first) & (row.shift_labels[1:] >= first + 1000))
            found += (1000 * (row.shift_labels[places] - first) + row.shift_labels[places + 1] - first - 1000).tolist()
        return found

    def tokens(self, texts: Sequence[str]) -> list[int]:
        """Return each text's targets, by the tokenizer alone."""
        distinct = list(set(texts))
        counts = dict(zip(distinct, map(len, self.tokenizer.encode_batch_fast(distinct)), strict=True))
        return [counts[text] + 1 for text in texts]


def mark(number: int) -> str:
    return chr(ord(MARKS) + number // 1000) + chr(ord(MARKS) + 1000 + number % 1000)


def steps(data: RunData) -> Iterator[list[Row]]:
    return ([placed.row for placed in part.rows] for part in data.batches.parts(Cursor()))


def one_epoch(bench: Bench, name: str, files: str, pages: int, first: int) -> Line:
    """Count the marks of the pages, which are numbered from `first`, in as many rows as the plan gives an epoch."""
    cells = []
    for rules in bench.rules:
        data, seen = bench.run(files, rules), Counter[int]()
        for row in itertools.islice(
            itertools.chain.from_iterable(steps(data)), round(data.plan.sources[0].size.epoch_rows)
        ):
            seen.update(number for number in bench.marks([row]) if number >= first)
        cells.append(f"{1 - len(seen) / pages:.1%}, {sum(count > 1 for count in seen.values()) / pages:.1%}")
    return f"{name}: pages missed, repeated", *cells


def uneven_epochs(bench: Bench) -> Iterator[Line]:
    count, books = 9000 * bench.scale, list(map(bench.book, range(12 * bench.scale)))
    texts = [mark(1000 + number) + page for number, page in enumerate(bench.drawn(count, list(bench.pages)))] + books
    random.Random(0).shuffle(texts)
    for shard in range(4):
        write_texts(bench.folder / f"both/{shard}.jsonl.zst", texts[shard::4])
    yield one_epoch(bench, "pages and books", "both/*", count, first=1000)

    count = 1000 * bench.scale
    for shard in range(16):  # a third of them repeat a few pages, and so compress far better
        pages = (
            bench.drawn(count, ["en", "es", "fr"], shard) if shard % 3 else bench.drawn(5, ["en"], shard) * (count // 5)
        )
        write_texts(
            bench.folder / f"uneven/{shard}.jsonl.zst", (mark(shard * count + n) + p for n, p in enumerate(pages))
        )
    yield one_epoch(bench, "shards that compress unevenly", "uneven/*", 16 * count, first=0)

    write_texts(bench.folder / "books.jsonl.zst", books)
    full = len(books) * (1 - (1 - 1 / len(books)) ** BATCH)
    batches = (itertools.islice(steps(bench.run("books.jsonl.zst", rules)), 30) for rules in bench.rules)
    means = [np.mean([len(set(bench.marks(rows))) for rows in each]) for each in batches]
    yield f"books in a batch, of a full shuffle's {full:.1f}", *(f"{mean:.1f}" for mean in means)


def sorted_file(bench: Bench) -> Iterator[Line]:
    by_language = [bench.drawn(1100 * bench.scale, [language]) for language in bench.pages]
    texts = [mark(number) + page for number, pages in enumerate(by_language) for page in pages]
    size = write_texts(bench.folder / "sorted.jsonl", texts).stat().st_size
    runs, tokens = [bench.run("sorted.jsonl", rules) for rules in bench.rules], sum(bench.tokens(texts))
    errors = (data.plan.sources[0].size.tokens / tokens - 1 for data in runs)
    yield f"a sorted file of {size / 1e6:.0f} MB: error of its size", *(f"{error:+.1%}" for error in errors)
    found = (len(set(bench.marks(next(steps(data))))) for data in runs)
    yield f"its languages in the first step, of {len(by_language)}", *map(str, found)


def holdout(bench: Bench) -> Iterator[Line]:
    count = 2000 * bench.scale
    for shard in range(20):  # two thirds of each file are copies of a few texts
        pages = [mark(shard) + f"{n} {page[:200]}" for n, page in enumerate(bench.drawn(count, ["en"], shard))]
        lines = (text for n, page in enumerate(pages) for text in (page, *[f"Page not found {n % 10}"] * 2))
        write_texts(bench.folder / f"held/{shard}.jsonl.zst", lines)
    cells = []
    for rules in bench.rules:
        windows = bench.run("held/*", rules, validation={"holdout": 0.2}).validation.windows
        files = set(bench.marks([Row(inputs, targets, inputs) for _, inputs, targets, _ in windows]))
        cells.append(f"{len(files)}, {len({window.targets.tobytes() for window in windows})}")
    yield "a holdout of 1,000 from 20 files: files, distinct texts", *cells


def padding(bench: Bench) -> Iterator[Line]:
    pages = bench.drawn(9000 * bench.scale, ["en"])
    texts = {"long": pages, "short": [page[:300] for page in pages]}
    sources = {
        n: {"files": str(write_texts(bench.folder / f"{n}.jsonl", each)), "weight": 1} for n, each in texts.items()
    }
    cut, cuts, shares = sum(max(0, count - 256) for count in bench.tokens(pages)), [], []
    for rules in bench.rules:
        data, seen = bench.run("", rules, sources=sources, packing="pad", seq_length=256), Counter[int]()
        for part in itertools.islice(data.batches.parts(Cursor()), 500):
            for _, source, row in part.rows:
                seen[source] += int((row.shift_labels >= 0).sum())
        plan = data.plan.mixture_plan(None)
        cuts.append(f"{plan.cut['long'] / cut - 1:+.1%}")
        shares.append(f"{plan.token_shares(plan.whole.sources)['long']:.1%}, {seen[0] / seen.total():.1%}")
    yield "pad: error of the tokens cut", *cuts
    yield "pad at 50:50: share of the tokens planned, trained", *shares


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--scale", type=int, default=1, help="how many times the usual size")
    parser.add_argument("--columns", nargs="+", choices=RULES, default=list(RULES))
    args = parser.parse_args()
    pages = {language: read_texts(paths) for language, paths in training_files(args.corpus).items()}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.add_tokens([chr(ord(MARKS) + digit) for digit in range(2000)])
    with empty_cache() as folder:
        tokenizer.save_pretrained(folder / "tokenizer")
        bench = Bench(folder, pages, tokenizer.backend_tokenizer, args.scale, [RULES[name] for name in args.columns])
        lines = [line for case in (uneven_epochs, sorted_file, holdout, padding) for line in case(bench)]
    print(table(("case", *args.columns), lines))


if __name__ == "__main__":
    main()
