"""Is a source that is too large for the token cache as right as a small one, and what does it cost to start?"""

import gzip
import itertools
import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.exactness import FIRST_DIGIT, UnevenCorpora, mark
from benchmarks.faults import killed_run
from benchmarks.harness import (
    Bench,
    Line,
    Settings,
    command,
    decoder,
    read_records,
    run_cases,
    write_records,
    write_texts,
    write_token_folders,
)
from open_llama import MixtureLoader, load_config
from open_llama.checkpoints.folder import saved_or_new_data
from open_llama.data import streams
from open_llama.tokenizer.encoding import Encoder

TEMPLATE = "{% for m in messages %}{{raise_exception('no') if m.role == 'judge'}}{{m.role}}: {{m.content}}{% endfor %}"


def stored_bytes(bench: Bench) -> int:
    return round(bench.size(300e6 * bench.options.scale, 300e3))


def packed(records: Iterable[Settings]) -> bytes:
    return gzip.compress("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records).encode(), 1)


def write_sites(bench: Bench, sites: int, files: int, size: int) -> tuple[str, int]:
    """Write gzipped files of about `size` bytes in all, sorted by site. Return their pattern and their true tokens.

    A site has the pages of one language, again and again.
    """
    (folder := bench.folder / f"web-{files}-{size}").mkdir()
    tokenizer, tokens = bench.tokenizer().backend_tokenizer, 0
    for site, language in zip(range(sites), itertools.cycle(bench.languages)):
        texts = [f"site{site}. {page}" for page in bench.texts(language)[: 20_000 // sites]]
        member = packed({"text": text} for text in texts)
        repeats = math.ceil(size / sites / len(member))
        tokens += repeats * sum(len(ids) + 1 for ids in tokenizer.encode_batch_fast(texts, add_special_tokens=False))
        with (folder / f"{site * files // sites:03}.jsonl.gz").open("ab") as file:
            file.writelines(itertools.repeat(member, repeats))
    return f"{folder}/*", tokens


def run_of(bench: Bench, sources: Settings, **data: object) -> Path:
    """Return the config of a tiny model on these sources and one small book."""
    book = write_texts(bench.folder / "book.jsonl", ["\n".join(bench.texts("en", split="validation")[:5])])
    data = {"sources": sources | {"book": {"files": book}}, "seq_length": 128, "global_batch_size": 32, **data}
    data["max_cached_bytes"], model = bench.size(None, 0), {"config": decoder(16, 32, 1, 2)}
    training = {"max_steps": 8, "logging_steps": 1, "eval_on_start": False, "eval_steps": 8, "use_cpu": True}
    return bench.config("run", model=model, tokenizer=bench.model(), data=data, training=training)


def start_of(bench: Bench, config: Path) -> Line:
    """Launch a run twice, the second time on the cache of the first."""
    first, later = (bench.run("-m", "open_llama.pretrain", config, until="step 1/8  loss") for _ in range(2))
    return {"seconds to step 1": f"{first.seconds:.0f}", "later": f"{later.seconds:.0f}"} | {
        "peak GB": f"{first.peak / 1e9:.2f}"
    }


def mixing(bench: Bench, sites: int, files: int) -> Line:
    pattern, tokens = write_sites(bench, sites, files, stored_bytes(bench))
    config = run_of(bench, {"web": {"files": pattern, "validation": {"holdout": bench.size(0.05, 0.3)}}})
    cost, data, tokenizer = start_of(bench, config), saved_or_new_data(load_config(config)), bench.tokenizer()

    def found(rows: Iterable[Iterable[int]]) -> int:
        texts = (tokenizer.decode([token for token in row if token >= 0]) for row in rows)
        return len({site for text in texts for site in re.findall(r"site(\d+)\.", text)})

    batches = MixtureLoader(load_config(config, [f"data.seq_length={bench.size(2048, 256)}"]))
    steps = [batch["shift_labels"].tolist() for batch in batches]
    planned = json.loads(command("plan", config, "data.sources.web.validation.holdout=0", "--json"))
    return {
        "read from": "a copy" if data.plan.sources[0].training.is_read_whole else "its files",  # type: ignore[union-attr]
        "sites in 8 steps": f"{found(itertools.chain(*steps))} of {sites}",
        "in one": f"{sum(map(found, steps)) / len(steps):.1f}",
        "sites validated": str(found(window.targets for window in data.validation.windows)),
        "error of its size": f"{planned['sizes']['web'] / tokens - 1:+.2%}",
    } | cost


def sorted_file(bench: Bench) -> Iterator[Line]:
    """One gzipped file that is sorted by its ten sites."""
    yield mixing(bench, sites=10, files=1)


def shards(bench: Bench) -> Iterator[Line]:
    """Sixty gzipped shards, each of one site."""
    yield mixing(bench, sites=60, files=60)


def remembering_pages() -> AbstractContextManager[object]:
    """Have each page tokenized only once, which saves most of an hour. A mark is an added token, so it stands apart."""
    encode, known = Encoder.__call__, dict[str, np.ndarray]()

    def remembered(self: Encoder, texts: list[str]) -> list[np.ndarray]:
        digits = [sum(each >= chr(FIRST_DIGIT) for each in text[:2]) for text in texts]  # an excerpt may have one
        parts = [(*text[:count], text[count:]) for text, count in zip(texts, digits, strict=True)]
        new = list({part for each in parts for part in each if part not in known})
        known.update(zip(new, encode(self, new), strict=True))
        return [np.concatenate([known[part] for part in each]) for each in parts]

    return mock.patch.object(Encoder, "__call__", remembered)


def epoch(bench: Bench) -> Iterator[Line]:
    """The pages that one planned epoch misses and repeats, beside books and in shards that compress unevenly."""
    corpora, count, numbers = UnevenCorpora(bench), round(bench.size(8000 * bench.options.scale, 60)), itertools.count()
    every = math.ceil(32 * count / 900_000)  # there are a million marks
    for shard in range(32):  # every eighth repeats a few pages, and is compressed
        pages = corpora.drawn(count, corpora.pages, shard) if shard % 8 else corpora.drawn(5, ["en"], shard) * count
        texts = [page if n % every else mark(next(numbers)) + page for n, page in enumerate(pages[:count])]
        seeds = [(shard + number) % 12 for number in range(count // 8000 * (shard % 3))]
        texts += ["\n".join(corpora.drawn(2000, ["en", "es", "fr"], seed))[:1_000_000] for seed in seeds]
        write_texts(bench.folder / "web" / f"{shard}.jsonl{'' if shard % 8 else '.zst'}", texts)
    marked, config = next(numbers), list(corpora.configs("web/*"))[bench.size(0, 1)]
    size = sum(path.stat().st_size for path in bench.folder.glob("web/*"))
    for copied in (True, False) if bench.options.scale == 1 else (True,):
        with mock.patch.multiple(streams, _COPIED_BYTES=10**12 * copied, _LEAST_COPIED_BYTES=0):
            [source] = saved_or_new_data(load_config(config)).plan.sources
            with remembering_pages():
                seen = Counter(corpora.marks(corpora.rows(config, round(source.size.epoch_rows))))
        line = {
            "MB": f"{size / 1e6:,.0f}",
            "read from": "a copy" if copied else "its files",
            "lanes": f"{source.lanes}",
        }
        repeated = sum(times > 1 for times in seen.values())
        yield line | {"missed": f"{1 - len(seen) / marked:.2%}", "repeated": f"{repeated / marked:.2%}"}


def copies(bench: Bench) -> Iterator[Line]:
    """Copies of another source's validation documents, in a token folder of plain datatrove."""
    texts = list(dict.fromkeys(bench.texts()))
    [file] = Path(write_token_folders(bench, {"all": texts})["all"]["tokens"]).glob("*.ds")
    (folder := bench.folder / "links").mkdir()
    links = math.ceil(stored_bytes(bench) / file.stat().st_size)
    for number, suffix in itertools.product(range(links), ("", ".index", ".metadata")):
        (folder / f"{number}.ds{suffix}").symlink_to(f"{file}{suffix}")
    scored = write_texts(bench.folder / "scored.jsonl", random.Random(0).sample(texts, 100))
    other = {"files": write_texts(bench.folder / "other.jsonl", ["a text"]), "validation": {"files": scored}}
    cost = start_of(bench, run_of(bench, {"web": {"tokens": str(folder)}, "other": other}))
    planted = 100 * links * Path(f"{file}.index").stat().st_size // 8 // len(texts)
    [logged] = re.findall(r"([\d,]+) training documents are exact copies", (bench.folder / "log").read_text())
    yield {"planted": f"{planted:,}", "left out": logged} | cost


def joining(bench: Bench) -> Iterator[Line]:
    """A language's series, when a source with validation files joins it on a resume."""
    pattern, _ = write_sites(bench, 60, 60, stored_bytes(bench))
    web = {"files": pattern, "lang": "x", "validation": {"holdout": bench.size(0.05, 0.3)}}
    command("pretrain", run_of(bench, {"web": web}, max_validation_documents=20))
    late = {"files": bench.files("fr"), "lang": "x", "validation": {"files": bench.files("fr", "validation")}}
    command("pretrain", run_of(bench, {"web": web, "late": late}, max_validation_documents=20), "training.max_steps=9")
    *_, before, after = (line for line in read_records(bench.folder / "run/metrics.jsonl") if "eval_loss" in line)
    figures = before["eval_x_tokens"], after["eval_x_tokens"], after["eval_source_late_tokens"]
    yield dict(zip(("tokens scored before", "after", "apart"), map("{:,}".format, figures), strict=True))


def lanes(bench: Bench) -> Iterator[Line]:
    """The tokens that one rank tokenizes for each that it trains, with no `data.lanes`, for a batch of 64 rows."""
    pattern, _ = write_sites(bench, 60, 60, stored_bytes(bench))
    config = run_of(bench, {"web": {"files": pattern}}, global_batch_size=64, seq_length=bench.size(2048, 32))
    line, encode = {}, Encoder.__call__
    for ranks in (1, 8, 64):
        loader = MixtureLoader(load_config(config, [f"training.max_steps={bench.size(60 * ranks, 8)}"]), 0, ranks)
        counts = list[int]()

        def counting(self: Encoder, texts: list[str], counts: list[int] = counts) -> object:
            counts.append(sum(map(len, found := encode(self, texts))))
            return found

        with mock.patch.object(Encoder, "__call__", counting):
            trained = sum(batch["input_ids"].numel() for batch in loader)
        line[f"{ranks} rank{'s' * (ranks > 1)}"] = f"{sum(counts) / trained:.1f}"
    yield line


def conversations(bench: Bench) -> Iterator[Line]:
    """Conversations of about 400 kB. The template refuses every other one of the validation."""
    tokenizer, pages = bench.tokenizer(), bench.texts()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(bench.folder / "tokenizer")

    def chat(seed: int, turns: int, role: str = "user") -> Settings:
        return {"messages": [{"role": role, "content": page} for page in random.Random(seed).choices(pages, k=turns)]}

    member = packed(chat(seed, bench.size(300, 3)) for seed in range(20))
    with (path := bench.folder / "chats.jsonl.gz").open("wb") as file:
        file.writelines(itertools.repeat(member, math.ceil(stored_bytes(bench) / len(member))))
    scored = [chat(100 + seed, 2, ("user", "judge")[seed % 2]) for seed in range(10)]
    validation = {"files": write_records(bench.folder / "scored.jsonl", scored)}
    config = run_of(bench, {"chat": {"files": str(path), "text_field": "messages", "validation": validation}})
    content = json.loads(config.read_text()) | {"tokenizer": str(bench.folder / "tokenizer")}
    config.write_text(json.dumps(content | {"data": content["data"] | {"skip_bad_rows": True}}))
    cost, counted = start_of(bench, config), saved_or_new_data(load_config(config)).validation.text_bytes["chat"]
    taken = sum(len("\n".join(turn["content"] for turn in each["messages"]).encode()) for each in scored[::2])
    yield {"bytes scored": f"{counted:,}", "bytes that the template takes": f"{taken:,}"} | cost


def kills(bench: Bench) -> Iterator[Line]:
    """`kill -9` on one rank and on two, with a source that is copied and one of 3 GB that is read from its files."""
    pages = itertools.cycle(bench.texts("en", "es", "fr"))
    count = round(stored_bytes(bench) / bench.options.scale / len("".join(itertools.islice(pages, 1000))) * 1000)
    one = write_texts(bench.folder / "one.jsonl", (f"{number} {next(pages)}" for number in range(count)))
    many, _ = write_sites(bench, 60, 60, bench.size(3 * 10**9, 10**5))
    sources = {"one": {"files": one, "weight": 1}, "many": {"files": many, "weight": 1}}
    for ranks in (1, 2):
        yield killed_run(bench, sources, bench.size(None, 0), bench.size(7, 2), ranks, seed=ranks)


if __name__ == "__main__":
    scale = {"type": float, "default": 1, "help": "times 300 MB as stored (default: 1). 10 needs 20 GB of disk"}
    run_cases(__doc__, [sorted_file, shards, epoch, copies, joining, lanes, conversations, kills], {"--scale": scale})
