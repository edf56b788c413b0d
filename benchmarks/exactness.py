"""Are the rows what the plan says, and the scores what a naive loop and lm-evaluation-harness give?"""

import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import (
    ROOT,
    SMOLLM2,
    Bench,
    Line,
    Settings,
    command,
    encoded,
    launcher,
    read_records,
    run_cases,
    write_records,
    write_texts,
)
from open_llama import MixtureLoader, load_config
from open_llama.run_data import new_run_data

FIRST_DIGIT = 0xF0000  # of the 2,000 characters that number the documents
TASKS: dict[str, Settings] = {  # in the forms of XStoryCloze, Belebele and MultiBLiMP
    "endings": {"doc_to_text": "{{start}}", "doc_to_choice": "endings", "doc_to_target": "gold"},
    "letters": {
        "doc_to_text": "{{start}}\nThen?\n{% for e in endings %}{{'ABCD'[loop.index0]}}: {{e}}\n{% endfor %}So:",
        **{"doc_to_choice": list("ABCD"), "doc_to_target": "gold"},
    },
    "pairs": {"doc_to_text": "", "doc_to_choice": "pair", "doc_to_target": 0, "target_delimiter": ""},
}
# `evaluate.py`, which here also saves the score of every choice.
SAVING_CHOICES = """
import numpy, sys
from open_llama.evaluate import main
from open_llama.evaluation.tasks import EncodedTask
real, path = EncodedTask.scored_items, sys.argv.pop()
EncodedTask.scored_items = lambda task, likelihoods: numpy.save(path, likelihoods) or real(task, likelihoods)
main()
"""


def trained_rows(config: Settings, steps: int) -> dict[str, list[tuple[list[int], list[int]]]]:
    """Return the inputs and the targets of each language's rows, in the order trained."""
    loader = MixtureLoader(load_config(config, [f"training.max_steps={steps}"]))
    rows: dict[str, list[tuple[list[int], list[int]]]] = {language: [] for language in loader.languages}
    for batch in loader:
        for [code], inputs, targets in zip(
            *(batch[key].tolist() for key in ("lang_code", "input_ids", "shift_labels")), strict=True
        ):
            rows[loader.languages[code]].append((inputs, [target for target in targets if target >= 0]))
    return rows


def odd_texts(count: int, draw: random.Random) -> list[str]:
    """Return texts of the characters that splitting patterns treat apart, and of any others."""
    odd = " \t\n\r\x0b\x0c\x1c\x85\xa0\u180e\u2028\u3000\u200b\u200d\ufeff\x00"
    odd += "'sStdmLrevſK1²٣a-_.é\u0301\u0323İ語ក\u17d2😀"

    def character() -> str:
        code = draw.randrange(draw.choice((0x800, 0x10000, 0x34000)))
        return draw.choice(odd) if draw.random() < 0.7 or 0xD800 <= code < 0xE000 else chr(code)

    return ["".join(character() for _ in range(draw.randint(1, 30))) for _ in range(count)]


def encoder(bench: Bench) -> Iterator[Line]:
    """Our ids, which come from fastokens, beside those of tokenizers: on all text, and on seeded odd Unicode."""
    from open_llama.tokenizer.bpe import train_tokenizer
    from open_llama.tokenizer.encoding import Encoder

    more = sorted(bench.options.more_text.rglob("*.jsonl.zst")) if bench.options.more_text else []
    real = [
        *bench.texts(),
        *bench.texts(split="validation"),
        *(each["text"] for path in more for each in read_records(path)),
    ]
    kinds = {"real": real, "odd": odd_texts(bench.size(200_000, 500), random.Random(0))}
    tokenizers = {"ours": train_tokenizer({"all": real[::20]}, bench.size(16_000, 400))}
    tokenizers |= {name: bench.tokenizer(name) for name in bench.size((SMOLLM2, "EleutherAI/pythia-14m"), ("made up",))}
    for (name, tokenizer), (kind, texts) in itertools.product(tokenizers.items(), kinds.items()):
        ours, stock, differ = Encoder(tokenizer), tokenizer.backend_tokenizer, 0
        for first in range(0, len(texts), 256):
            expected = stock.encode_batch_fast(batch := texts[first : first + 256], add_special_tokens=False)
            differ += sum(ids.tolist() != each.ids for ids, each in zip(ours(batch), expected, strict=True))
        size = f"{sum(len(text.encode()) for text in texts) / 1e6:.1f}"
        yield {"tokenizer": name, "text": kind, "texts": f"{len(texts):,}", "MB": size, "with other ids": str(differ)}


def mixture(bench: Bench) -> Iterator[Line]:
    """How far each language's share of the tokens strays over 2,000 rows, and whether an epoch loses a token."""
    tokenizer, length = bench.tokenizer(), bench.size(512, 64)
    documents = {language: encoded(tokenizer, bench.texts(language)) for language in bench.languages}
    sizes = {language: sum(len(ids) + 1 for ids in own) for language, own in documents.items()}

    def rows_under(steps: int, **mixture: object) -> dict[str, list[tuple[list[int], list[int]]]]:
        data = {"sources": bench.sources(), "seq_length": length, "global_batch_size": 16, "mixture": mixture}
        return trained_rows({"tokenizer": bench.model(), "data": data}, steps)

    policies: dict[str, tuple[Settings, Settings]] = {  # the weights that it should give, and its keys
        "weights": (dict.fromkeys(sizes, 1), {"weights": dict.fromkeys(sizes, 1)}),
        "shards": ({language: len(bench.files(language)) for language in sizes}, {}),
        "proportional": (sizes, {}),
        "alpha": ({language: size**0.3 for language, size in sizes.items()}, {"alpha": 0.3}),
    }
    for policy, (weights, keys) in policies.items():
        tokens = {
            name: sum(len(row[1]) for row in rows) for name, rows in rows_under(125, policy=policy, **keys).items()
        }
        errors = [tokens[name] / sum(tokens.values()) - weights[name] / sum(weights.values()) for name in sizes]
        yield {"policy": policy, "largest error, in points": f"{100 * max(map(abs, errors)):.3f}"}

    # Rows are shuffled, so an epoch is compared with the documents as pairs of a token and the one after it.
    rows = rows_under(sum(sizes.values()) // (16 * length) + 10, policy="proportional")
    end, surplus, left = tokenizer.eos_token_id, 0, []
    for language, own in documents.items():
        written = Counter(pair for ids in own for pair in itertools.pairwise([end, *ids, end]))
        trained = Counter(
            pair for row in rows[language][: sizes[language] // length] for pair in zip(*row, strict=True)
        )
        surplus += (trained - written).total()
        left.append((written - trained).total())
    line = {"tokens in an epoch": f"{sum(sizes.values()):,}", "repeated or altered": f"{surplus:,}"}
    yield line | {"most left of a language": f"{max(left):,}", "tokens in a row": str(length)}


def mark(number: int) -> str:
    return chr(FIRST_DIGIT + number // 1000) + chr(FIRST_DIGIT + 1000 + number % 1000)


class UnevenCorpora:
    """Corpora that are made from the pages, with a number planted in each document, and what is trained of them.

    Each method yields a label and its cells: one for the default, and one for a source that is forced to stream.
    """

    def __init__(self, bench: Bench) -> None:
        self.bench, self.folder, self.scale = bench, bench.folder, bench.size(bench.options.scale, 0.02)
        self.pages = {language: bench.texts(language) for language in bench.languages}
        self.tokenizer, self.length = bench.tokenizer(), bench.size(2048, 512)
        self.tokenizer.add_tokens([chr(FIRST_DIGIT + digit) for digit in range(2000)])
        self.tokenizer.save_pretrained(self.folder / "tokenizer")
        self.first = self.tokenizer.convert_tokens_to_ids(chr(FIRST_DIGIT))

    def configs(self, files: str, **keys: object) -> Iterator[Settings]:
        data = {
            "seq_length": self.length,
            "global_batch_size": 32,
            "sources": {"x": {"files": f"{self.folder}/{files}"}},
        }
        for rules in ({}, {"max_cached_bytes": 0}):
            yield {"tokenizer": f"{self.folder}/tokenizer", "data": {**data, **rules, **keys}}

    def plan(self, config: Settings) -> Settings:
        return json.loads(command("plan", self.bench.config("plan", **config), "--json"))

    def rows(self, config: Settings, count: int) -> Iterator[np.ndarray]:
        loader = MixtureLoader(load_config(config, [f"training.max_steps={-(-count // 32)}"]))
        return itertools.islice((row for batch in loader for row in batch["shift_labels"].numpy()), count)

    def drawn(self, count: float, languages: Iterable[str], seed: int = 0) -> list[str]:
        return random.Random(seed).choices([page for each in languages for page in self.pages[each]], k=round(count))

    def marks(self, rows: Iterable[np.ndarray]) -> Iterator[int]:
        """Yield the numbers that stand whole in these rows."""
        for digits in (row.astype(int) - self.first for row in rows):
            places = np.flatnonzero((digits[:-1] >= 0) & (digits[1:] >= 1000))
            yield from (1000 * digits[places] + digits[places + 1] - 1000).tolist()

    def tokens(self, texts: Sequence[str]) -> list[int]:
        """Return each text's number of targets, by the tokenizer alone."""
        distinct = list(set(texts))
        counts = dict(
            zip(distinct, map(len, self.tokenizer.backend_tokenizer.encode_batch_fast(distinct)), strict=True)
        )
        return [counts[text] + 1 for text in texts]

    def one_epoch(self, files: str, pages: int, first: int) -> Iterator[str]:
        """Count the marks of the pages, which are numbered from `first`, in as many rows as the plan gives an epoch."""
        for config in self.configs(files):
            rows = self.rows(config, round(self.plan(config)["sizes"]["x"] / self.length))
            seen = Counter(number for number in self.marks(rows) if number >= first)
            yield f"{1 - len(seen) / pages:.1%}, {sum(count > 1 for count in seen.values()) / pages:.1%}"

    def books(self) -> Iterator[tuple[str, Iterable[str]]]:
        books = []
        for number in range(math.ceil(12 * max(self.scale, 1))):  # a megabyte of pages, with a mark in each kilobyte
            text = "\n".join(self.drawn(2000, ["en", "es", "fr"], number))[: self.bench.size(1_000_000, 10_000)]
            books.append(mark(number).join(text[start : start + 1000] for start in range(0, len(text), 1000)))
        pages = [mark(1000 + number) + page for number, page in enumerate(self.drawn(9000 * self.scale, self.pages))]
        random.Random(0).shuffle(texts := pages + books)
        for shard in range(4):
            write_texts(self.folder / f"both/{shard}.jsonl.zst", texts[shard::4])
        yield "pages and books: pages missed, repeated", self.one_epoch("both/*", len(pages), first=1000)

        write_texts(self.folder / "books.jsonl.zst", books)
        full = len(books) * (1 - (1 - 1 / len(books)) ** 32)
        runs = (self.rows(config, 30 * 32) for config in self.configs("books.jsonl.zst"))
        means = (np.mean([len(set(self.marks(itertools.islice(rows, 32)))) for _ in range(30)]) for rows in runs)
        yield f"books in a batch, of a full shuffle's {full:.1f}", (f"{mean:.1f}" for mean in means)

    def shards(self) -> Iterator[tuple[str, Iterable[str]]]:
        count = round(1000 * self.scale)
        for shard in range(16):  # a third of them repeat a few pages, and so compress far better
            pages = (
                self.drawn(count, ["en", "es", "fr"], shard)
                if shard % 3
                else self.drawn(5, ["en"], shard) * (count // 5)
            )
            write_texts(
                self.folder / f"uneven/{shard}.jsonl.zst", (mark(shard * count + n) + p for n, p in enumerate(pages))
            )
        yield "shards that compress unevenly: pages missed, repeated", self.one_epoch("uneven/*", 16 * count, first=0)

    def sorted_file(self) -> Iterator[tuple[str, Iterable[str]]]:
        texts = [mark(n) + page for n, each in enumerate(self.pages) for page in self.drawn(1100 * self.scale, [each])]
        write_texts(path := self.folder / "sorted.jsonl", texts)
        tokens, configs = sum(self.tokens(texts)), list(self.configs(path.name))
        errors = (f"{self.plan(config)['sizes']['x'] / tokens - 1:+.1%}" for config in configs)
        yield f"a sorted file of {path.stat().st_size / 1e6:.0f} MB: error of its size", errors
        found = (str(len(set(self.marks(self.rows(config, 32))))) for config in configs)
        yield f"its languages in the first step, of {len(self.pages)}", found

    def holdout(self) -> Iterator[tuple[str, Iterable[str]]]:
        for shard in range(20):  # two thirds of each file are copies of a few texts
            pages = enumerate(self.drawn(2000 * self.scale, ["en"], shard))
            triples = ([f"{mark(shard)}{n} {page[:200]}", *[f"Page not found {n % 10}"] * 2] for n, page in pages)
            write_texts(self.folder / f"held/{shard}.jsonl.zst", itertools.chain.from_iterable(triples))
        cells = []
        for config in self.configs("held/*", validation={"holdout": 0.2}):
            rows = [window.targets for window in new_run_data(load_config(config), ranks=1).validation.windows]
            cells.append(f"{len(set(self.marks(rows)))}, {len({row.tobytes() for row in rows})}")
        yield "a holdout of up to 1,000 from 20 files: files, distinct texts", cells

    def padding(self) -> Iterator[tuple[str, Iterable[str]]]:
        pages, length = self.drawn(9000 * self.scale, ["en"]), self.bench.size(256, 128)
        texts = {"long": pages, "short": [page[:300] for page in pages]}
        sources = {
            n: {"files": write_texts(self.folder / f"{n}.jsonl", each), "weight": 1} for n, each in texts.items()
        }
        cut, cuts, shares = sum(max(0, count - length) for count in self.tokens(pages)), [], []
        for config in self.configs("", sources=sources, packing="pad", seq_length=length):
            plan, rows = self.plan(config), trained_rows(config, self.bench.size(500, 20))
            long, short = (sum(len(targets) for _, targets in rows[name]) for name in texts)
            cuts.append(f"{plan['tokens_cut']['long'] / cut - 1:+.1%}")
            shares.append(f"{plan['token_shares']['long']:.1%}, {long / (long + short):.1%}")
        yield "pad: error of the tokens cut", cuts
        yield "pad at 50:50: share of the tokens planned, trained", shares


def epochs(bench: Bench) -> Iterator[Line]:
    """What is trained of uneven corpora, against what `plan` says: by default, and when they are streamed."""
    corpora = UnevenCorpora(bench)
    for lines in (corpora.books, corpora.shards, corpora.sorted_file, corpora.holdout, corpora.padding):
        for label, cells in lines():
            yield dict(zip(("case", "default", "streamed"), (label, *cells), strict=True))


@torch.no_grad()
def scores(bench: Bench) -> Iterator[Line]:
    """How far the scores of `recipes/evaluate.py`, on one rank and on two, are from a loop over single documents."""
    tokenizer, model = bench.tokenizer(), AutoModelForCausalLM.from_pretrained(bench.model(), dtype=torch.float32)
    expected: dict[str, float] = {}
    sources, length = {}, 256
    for number, language in enumerate(bench.languages):
        texts = bench.texts(language, split="validation")[: 1 + number % 3]  # so that some have a single document
        path = write_texts(bench.folder / f"{language}.jsonl", texts)
        sources[language], nll, tokens = {"files": path, "validation": {"files": path}}, 0.0, 0
        for ids in (torch.tensor([tokenizer.bos_token_id, *each]) for each in encoded(tokenizer, texts)):
            for inputs, targets in zip(ids[:-1].split(length), ids[1:].split(length), strict=True):
                logits = model(inputs[None]).logits[0].double()  # in fp32, torch's softmax is off by 1e-5 on some CPUs
                nll += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
                tokens += len(targets)
        own = {"loss": nll / tokens, "bpb": nll / math.log(2) / len("".join(texts).encode()), "tokens": tokens}
        expected |= {f"eval_{language}_{key}": value for key, value in own.items()}
    data = {"seq_length": length, "sources": sources}
    for layout in ("single_device", "cpu_ddp"):
        config = bench.config(layout, model=bench.model(), data=data, training={"use_cpu": True})
        bench.run(*launcher(layout), ROOT / "recipes/evaluate.py", config)
        found = json.loads((bench.folder / layout / "eval_results.json").read_text())
        error = max(abs(found[key] - value) for key, value in expected.items())
        yield {"accelerate config": layout, "largest difference in a loss, bpb or count": f"{error:.1e}"}


def tasks(bench: Bench) -> Iterator[Line]:
    """Multiple-choice tasks, scored by lm-evaluation-harness and by `evaluate.py` on one rank and on two."""
    folder, draw, items, length = bench.folder, random.Random(0), [], 512
    pages = [words for page in bench.texts("en", "es", "fr", split="validation") if len(words := page.split()) > 60]
    for number, words in enumerate(draw.sample(pages, bench.size(40, 4))):
        endings = [" ".join(other[30:36]) for other in draw.sample(pages, 4)]
        endings[number % 4] = " ".join(words[30:36])
        pair = [" ".join(words[40:50]), " ".join([*words[40:44], words[45], words[44], *words[46:50]])]
        items.append({"start": " ".join(words[:30]), "endings": endings, "gold": number % 4, "pair": pair})
    files = {"data_files": {"test": write_records(folder / "items.jsonl", items)}, "cache_dir": f"{folder}/datasets"}
    for name, keys in TASKS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **keys}
        task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
        (folder / f"{name}.yaml").write_text(json.dumps(task))

    model = f"pretrained={bench.model()},dtype=float32,max_length={length},add_bos_token=False"
    harness = ["-m", "lm_eval", "--model_args", model, "--tasks", *(f"{folder}/{task}.yaml" for task in TASKS)]
    harness += ["--system_instruction", bench.tokenizer().bos_token, "--device=cpu", "--batch_size=8", "--log_samples"]
    theirs = bench.run(*harness, "--output_path", folder / "harness").seconds
    logged = {task: read_records(next(folder.glob(f"harness/*/samples_{task}_*"))) for task in TASKS}
    expected = [float(choice[0]) for own in logged.values() for item in own for choice in item["filtered_resps"]]

    def line(label: str, accuracies: Iterable[float], error: str, seconds: float) -> Line:
        cells = {"scored by": label, "accuracies": ", ".join(f"{each:.1%}" for each in accuracies)}
        return cells | {"largest difference": error, "seconds": f"{seconds:.0f}", "ratio": f"{seconds / theirs:.2f}"}

    yield line("the harness", (sum(item["acc"] for item in own) / len(own) for own in logged.values()), "", theirs)
    data = {"seq_length": length, "sources": {"en": {"files": write_texts(folder / "en.jsonl", ["unused"])}}}
    named = {task: {"lm_eval": f"{folder}/{task}.yaml", "lang": "en"} for task in TASKS}
    config = partial(bench.config, model=bench.model(), data=data, tasks=named, training={"use_cpu": True})
    for label, launch in {"one rank": [], "two ranks": launcher("cpu_ddp")}.items():
        seconds = bench.run(*launch, bench.script(SAVING_CHOICES), config(label), folder / "choices.npy").seconds
        results = json.loads((folder / label / "eval_results.json").read_text())
        error = f"{np.abs(np.load(folder / 'choices.npy') - expected).max():.1e}"
        yield line(f"evaluate.py, {label}", (results[f"eval_task_{task}_acc"] for task in TASKS), error, seconds)


if __name__ == "__main__":
    scale = {"type": int, "default": 1, "help": "makes the corpora of `epochs` so many times as large"}
    more = {"type": Path, "metavar": "FOLDER", "help": "of .jsonl.zst files, for `encoder`"}
    run_cases(__doc__, [mixture, epochs, encoder, scores, tasks], {"--scale": scale, "--more-text": more})
