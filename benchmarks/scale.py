"""Does it hold up with many ranks, many languages and much text, on a disk and on the Hub?"""

import io
import itertools
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet

from benchmarks.harness import (
    Bench,
    Cost,
    Line,
    Settings,
    decoder,
    run_cases,
    write_texts,
    write_token_folders,
)
from open_llama import MixtureLoader, load_config
from tests.support.hub_server import Hub

MODEL = {"config": decoder(16, 32, 1, 2)}
PRETRAIN, TOOL = ("-m", "open_llama.pretrain"), ("-m", "data_tools")
REPOSITORY = "someone/web"
# One rank, which reads its rows and prints how many documents end in them. It needs no model.
RANK = """
import sys
from open_llama import MixtureLoader, load_config
loader = MixtureLoader(load_config(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
print(sum(int((batch["shift_labels"] == loader.tokenizer.eos_token_id).sum()) for batch in loader))
"""
PLAIN_DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
text, tokenizer, eos, output, workers = sys.argv[1:]
step = DocumentTokenizer(output, tokenizer, eos_token=eos, shuffle_documents=False, batch_size=1000)
if __name__ == "__main__":
    LocalPipelineExecutor([JsonlReader(text), step], tasks=int(workers), logging_dir=f"{output}/logs").run()
"""


def cost_line(work: str, cost: Cost) -> Line:
    return {"work": work, "seconds": f"{cost.seconds:.0f}", "peak GB": f"{cost.peak / 1e9:.2f}"}


def large_shard(bench: Bench) -> Path:
    """Write the corpus again and again into a compressed file of 50 MB."""
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in bench.texts()).encode()
    with (
        (path := bench.folder / "shard.jsonl.zst").open("wb") as raw,
        fsspec.compression.compr["zstd"](raw, "wb") as file,
    ):
        while raw.tell() < bench.size(50_000_000, 1):
            file.write(lines)
    return path


def linked(folder: Path, files: list[Path], shards: int) -> str:
    """Fill a folder with shards that are links to the same files."""
    folder.mkdir()
    for shard, path in itertools.product(range(shards), files):
        (folder / f"{shard}{''.join(path.suffixes)}").symlink_to(path)
    return str(folder)


def world(bench: Bench) -> Iterator[Line]:
    """One rank's CPU time for its 8 rows of a step, in simulated worlds of up to 1,024 ranks."""

    def milliseconds(sources: Settings, ranks: int, steps: int) -> float:
        data = {"sources": sources, "seq_length": bench.size(2048, 64), "global_batch_size": 8 * ranks, "lanes": ranks}
        config = {"tokenizer": bench.model(), "data": data | {"max_cached_bytes": 0}}
        # The loader has ended when the clock stops, so that no batch is being made in advance.
        config["training"] = {"max_steps": steps // 4 + steps}
        loader = MixtureLoader(load_config(config), ranks // 2, ranks)
        assert all(len(batch["input_ids"]) == 8 for batch in itertools.islice(loader, steps // 4))
        start = time.process_time()
        assert all(len(batch["input_ids"]) == 8 for batch in loader)
        return (time.process_time() - start) / steps * 1000

    folders = write_token_folders(bench, {language: bench.texts(language) for language in bench.languages})
    kinds, shard = {f"{len(folders)} token folders": (folders, 8000)}, large_shard(bench)
    for count in bench.size((1024, 64), (2,)):
        files = linked(bench.folder / str(count), [shard], count)
        kinds[f"a stream of {count:,} shards"] = {"x": {"files": f"{files}/*"}}, 240
    for kind, (sources, steps) in kinds.items():
        times = {n: milliseconds(sources, n, bench.size(steps, 20)) for n in bench.size((1, 8, 64, 1024), (1, 8))}
        yield {"sources": kind} | {f"ms, {ranks:,} ranks": f"{each:.2f}" for ranks, each in times.items()}


def languages(bench: Bench) -> Iterator[Line]:
    """A run on 1,000 small sources: its start, its memory, its report and the sizes of its files."""
    count, mean_bytes = bench.size(1000, 4), 1000 * bench.size(bench.options.kilobytes, 5)
    pages, draw = [bench.texts(language) for language in bench.languages], random.Random(0)
    zipf = [1 / rank for rank in range(1, count + 1)]  # as the sizes of languages are, but at least a fifth of the mean
    for number, weight in enumerate(zipf):
        own, left = pages[number % len(pages)], mean_bytes * (0.2 + 0.8 * count * weight / sum(zipf))
        texts: list[str] = []
        while left > 0:
            texts.append(f"{number} {len(texts)} {draw.choice(own)[:4000]}")
            left -= len(texts[-1].encode())
        write_texts(bench.folder / f"l{number:04}" / "train.jsonl.zst", texts)
        write_texts(bench.folder / f"l{number:04}" / "validation.jsonl", [draw.choice(own)[:100]])
    source = {"files": f"{bench.folder}/{{lang}}/train.*", "validation": {"files": f"{bench.folder}/{{lang}}/valid*"}}
    data = {"sources": {"web": source}, "seq_length": 128, "global_batch_size": 32, "mixture": {"alpha": 0.3}}
    training = {"max_steps": 20, "logging_steps": 1, "eval_steps": 20}
    launch = (*PRETRAIN, bench.config("run", model=MODEL, tokenizer=bench.model(), data=data, training=training))
    yield cost_line("the first launch, to step 1", bench.run(*launch, until="step 1/20  loss", open_files=256))
    yield cost_line("the whole run of 20 steps", bench.run(*launch, open_files=256))
    yield cost_line(
        "a resume, to its first step", bench.run(*launch, "training.max_steps=40", until="step 21/40  loss")
    )
    yield cost_line("report", bench.run(*TOOL, "report", bench.folder / "run"))
    for name in ("report.html", "metrics.jsonl", "README.md", "checkpoint-20/trainer_state.json"):
        yield {"file": name, "MB": f"{(bench.folder / 'run' / name).stat().st_size / 1e6:.3f}"}


def large_sources(bench: Bench) -> Iterator[Line]:
    """Forty steps on 100 sources of 20 shards of 50 MB."""

    def config(name: str, **data: object) -> Path:
        training = {"max_steps": bench.size(40, 2), "per_device_train_batch_size": 64}
        data = {"seq_length": 32, "global_batch_size": 128, "max_cached_bytes": 0, **data}
        return bench.config(name, model=MODEL, tokenizer=bench.model(), data=data, training=training)

    (count, shards), shard = bench.size((100, 20), (2, 2)), large_shard(bench)
    tokens = list(Path(write_token_folders(bench, {"all": bench.texts()})["all"]["tokens"]).iterdir())
    folders = {f"s{n}": {"tokens": linked(bench.folder / f"tokens-{n}", tokens, shards)} for n in range(count)}
    streams = {f"s{n}": {"files": linked(bench.folder / f"text-{n}", [shard], shards) + "/*"} for n in range(count)}
    for work, path in {
        "token folders": config("folders", sources=folders),
        "streams, one lane": config("one", sources=streams, lanes=1),
        "streams, the default lanes": config("default", sources=streams),
    }.items():
        yield cost_line(work, bench.run(*PRETRAIN, path, open_files=256))


def late_step(bench: Bench) -> Iterator[Line]:
    """`preview` of the first step and of the billionth, on a trillion tokens in sparse files."""

    def give_up(_: object) -> None:
        if time.perf_counter() > deadline:
            raise SystemExit(f"the preview of step {step:,} takes over five minutes")

    (sparse := bench.folder / "sparse").mkdir()
    (files, document), (length, rows) = bench.size((1000, 10**6), (2, 100)), bench.size((2048, 256), (32, 4))
    for number in range(files):
        with (sparse / f"{number}.ds").open("wb") as file:
            file.truncate(2 * 1000 * document)
        (np.arange(1, 1001, dtype="<u8") * document).tofile(sparse / f"{number}.ds.index")
        (sparse / f"{number}.ds.metadata").write_text(f"{bench.model()}|2\n")
    data = {"sources": {"x": {"tokens": str(sparse)}}, "seq_length": length, "global_batch_size": rows}
    path = bench.config("run", tokenizer=bench.model(), data=data)
    for step in (0, bench.size(10**9, 10**4)):
        deadline = time.perf_counter() + 300
        cost = bench.run(*TOOL, "preview", path, "--jsonl", "--start-step", step, open_files=256, watch=give_up)
        yield cost_line(f"preview of step {step:,} in {files * 1000 * document:,} tokens", cost)


def hub(bench: Bench) -> Iterator[Line]:
    """Bytes and requests for streaming Parquet from a local server with the limits of the Hub's anonymous users."""
    pages, group = bench.texts("en", "es", "fr"), bench.size(1000, 20)  # documents in a row group, as in FineWeb-2
    bench.tokenizer().save_pretrained(bench.folder / "tokenizer")

    def parquet_file(documents: int, seed: int) -> bytes:
        draw, file = random.Random(seed), io.BytesIO()
        texts = [f"{number} {page}" for number, page in enumerate(draw.choices(pages, k=documents))]
        columns = {"text": texts, "url": [f"{draw.getrandbits(400):x}" for _ in texts], "id": range(documents)}
        pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=group)
        return file.getvalue()

    def streamed(files: dict[str, list[bytes]], ranks: int, steps: int) -> tuple[int, Line]:
        """Read a run's rows in a process for each rank, from an empty cache. Return its documents and its traffic."""
        configs = [
            {"config_name": name, "data_files": [{"split": "train", "path": f"data/{name}/*"}]} for name in files
        ]
        content = {f"data/{name}/{number}.parquet": file for name in files for number, file in enumerate(files[name])}
        data = {"sources": {"web": {"path": REPOSITORY, "name": "{lang}"}}, "mixture": {"alpha": 0}}
        data |= {"seq_length": bench.size(2048, 64), "global_batch_size": 64}
        path = bench.config("run", tokenizer=f"{bench.folder}/tokenizer", data=data, training={"max_steps": steps})
        with Hub() as server:
            server.datasets[REPOSITORY] = content | {
                "README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()
            }
            server.limits = {"api": (500, 300), "resolvers": (3000, 300)}
            home = bench.folder / f"home-{len(files)}-{ranks}"
            start, env = time.perf_counter(), os.environ | server.env(home) | {"HF_ASSETS_CACHE": f"{home}/assets"}
            commands = ([sys.executable, "-c", RANK, str(path), str(rank), str(ranks)] for rank in range(ranks))
            processes = [subprocess.Popen(each, env=env, stdout=subprocess.PIPE) for each in commands]
            documents = sum(int(process.communicate()[0]) for process in processes)
        kinds = {"API calls": "api", "requests for files": "resolvers", "told to wait": "refused"}
        line = {"fetched": f"{server.sent.total() / 1e6:.2f}"} | {c: str(server.requests[k]) for c, k in kinds.items()}
        return documents, line | {"seconds": f"{time.perf_counter() - start:.0f}"}

    parts = [parquet_file(40 * group, seed) for seed in range(4)]
    metadata = pyarrow.parquet.read_metadata(io.BytesIO(parts[0]))
    group_bytes = statistics.mean(metadata.row_group(number).column(0).total_compressed_size for number in range(40))
    files = {"large": parts * 4, "medium": parts[:2], "small": [parquet_file(6 * group, 4)]}
    # A source has up to 8 lanes, in a power of two: one for each 8 MB and for each 16 row groups.
    most = (
        min(8, sum(map(len, own)) // 8_000_000, n // 16) for own, n in zip(files.values(), (640, 80, 6), strict=True)
    )
    lanes = sum(2 ** int(math.log2(max(1, each))) for each in most)
    for ranks in bench.size((1, 8), (2,)):
        documents, traffic = streamed(files, ranks, bench.size(100, 3))
        used = documents / group * group_bytes / 1e6
        allowance = 1.5 * used + lanes * group_bytes / 1e6
        yield {
            "run": f"3 languages, {ranks} ranks",
            "MB used": f"{used:.2f}",
            "allowance": f"{allowance:.2f}",
        } | traffic
    files = {f"l{seed:04}": [parquet_file(30, seed)] for seed in range(bench.size(1000, 5))}
    yield {"run": f"{len(files):,} languages, to step 1", "MB used": "", "allowance": ""} | streamed(files, 1, 1)[1]


def tokenize(bench: Bench) -> Iterator[Line]:
    """`open-llama tokenize` beside plain datatrove: whole commands, on the same files and cores."""
    (text := bench.folder / "text").mkdir()
    for language in bench.languages:
        for number, path in enumerate(bench.files(language) * bench.size(4, 1)):
            shutil.copy(path, text / f"{language}-{number:04}.jsonl.zst")
    tokenizer, output, cores = bench.tokenizer(), bench.folder / "output", len(os.sched_getaffinity(0))
    tokenizer.save_pretrained(saved := bench.folder / "tokenizer")
    sources = {language: {"files": f"{text}/{language}-*"} for language in bench.languages}
    ours = bench.config("run", tokenizer=str(saved), data={"sources": sources}, corpus={"sample": False})
    peer = [bench.script(PLAIN_DATATROVE), text, saved / "tokenizer.json", tokenizer.eos_token, output]
    commands = {f"datatrove, {count} processes": [*peer, count] for count in (1, cores)}
    commands["open-llama tokenize"] = [*TOOL, "tokenize", ours, "--output", output]
    seconds: dict[str, list[float]] = {label: [] for label in commands}
    stored = {}
    for _, (label, words) in itertools.product(range(bench.size(3, 1)), commands.items()):
        seconds[label].append(bench.run(*words).seconds)
        stored[label] = sum(path.stat().st_size for path in output.rglob("*.ds"))
        shutil.rmtree(output)
    best = min(statistics.median(times) for label, times in seconds.items() if label.startswith("datatrove"))
    for label, times in seconds.items():
        line = {"command": label, "bytes of ids": f"{stored[label]:,}", "seconds": f"{statistics.median(times):.1f}"}
        yield line | {
            "range": f"{min(times):.1f} to {max(times):.1f}",
            "speed": f"{best / statistics.median(times):.2f}",
        }


def preparation_memory(bench: Bench) -> Iterator[Line]:
    """The peak memory of `sample` and `tokenize`, on the corpus as one file and on ten times as much."""
    texts = bench.texts()
    for copies in bench.size((1, 10), (1,)):
        path = write_texts(bench.folder / "text.jsonl", (f"{copy} {text}" for copy in range(copies) for text in texts))
        keys = [f"data.sources.x.files={path}", f"tokenizer={bench.model()}", "data.validation.holdout=0.01"]
        keys += ["--output", f"{bench.folder}/{copies}"]
        sample = bench.run(*TOOL, "sample", *keys, "corpus.jobs.tasks=1")
        cost = bench.run(*TOOL, "tokenize", *keys, "corpus.jobs.tasks=2")
        sizes = {"MB of text": copies * len("".join(texts).encode()), "sample": sample.peak}
        sizes |= {"tokenize, a worker": cost.child_peak, "tokenize, the launcher": cost.peak}
        yield {column: f"{size / 1e6:.1f}" for column, size in sizes.items()}


if __name__ == "__main__":
    kilobytes = {"type": int, "default": 100, "help": "of text in the mean source of `languages` (default: 100)"}
    run_cases(
        __doc__,
        [world, languages, large_sources, hub, tokenize, preparation_memory, late_step],
        {"--kilobytes": kilobytes},
    )
