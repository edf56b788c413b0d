"""How fast does data become batches of 32 x 2,048 tokens? Beside the usual tools, or beside another commit."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from benchmarks.harness import ROOT, Bench, Line, Settings, compared, run_cases, use_cache, write_token_folders

if TYPE_CHECKING:
    from open_llama import MixtureLoader

Batches = Iterator[Mapping[str, torch.Tensor]]
AHEAD = 6  # more batches than our loader makes in advance
TOKENIZER_ALONE = "encode_batch_fast"


class Timing(NamedTuple):
    tokens: int
    seconds: float
    cpu_seconds: float


Rounds = Iterator[Timing]  # a contender, which does one round of its work for each item
_processes: dict[int, ProcessPoolExecutor] = {}  # one for each checkout, which all cases share
_ours: list[Rounds] = []  # in such a process, the contender of the current case


def timed(work: Callable[[], int]) -> Timing:
    start, cpu = time.perf_counter(), time.process_time()
    return Timing(work(), time.perf_counter() - start, time.process_time() - cpu)


def taken(batches: Batches, count: int) -> int:
    return sum(batch["input_ids"].numel() for batch in itertools.islice(batches, count))


def shape(bench: Bench) -> tuple[int, int]:
    return bench.size((32, 2048), (4, 64))


def new_loader(bench: Bench, data: Settings, **training: int) -> "MixtureLoader":
    from open_llama import MixtureLoader, load_config

    rows, length = shape(bench)
    data = {"seq_length": length, "global_batch_size": rows, **data}
    return MixtureLoader(load_config({"tokenizer": bench.model(), "data": data, "training": training}))


def reading(bench: Bench, data: Settings, count: int) -> Rounds:
    """Time `count` batches in a round. Those that were made in advance, between the rounds, do not count."""
    loader = new_loader(bench, data)
    while True:
        taken(loader, AHEAD)
        timing = timed(partial(taken, loader, count))
        time.sleep(timing.seconds / count * AHEAD)  # so that its thread leaves the cores to the next contender
        yield timing


def starting(bench: Bench, tokens: int) -> Rounds:
    """Time all that a first launch does with the text, from an empty cache. Eight steps reach every source."""
    while True:
        use_cache(bench.folder / f"cache {time.time_ns()}")
        yield timed(lambda: taken(new_loader(bench, {"sources": bench.sources()}, max_steps=8), 8))._replace(
            tokens=tokens
        )


def resuming(bench: Bench, data: Settings, step: int) -> Rounds:
    """Time a new loader from `load_state_dict` to its first batch."""
    taken(first := new_loader(bench, data, max_steps=step), step)

    def resume(loader: "MixtureLoader") -> int:
        loader.load_state_dict(first.state_dict())
        return taken(loader, 1)

    while True:
        yield timed(partial(resume, new_loader(bench, data, max_steps=step + 1)))


def _begin(checkout: Path, cache: Path, work: Callable[..., Rounds], *arguments: object) -> None:
    """Make this process take open_llama from the checkout, and give it its work."""
    sys.path.insert(0, str(checkout))
    import open_llama.loader

    if not Path(open_llama.loader.__file__).is_relative_to(checkout):
        raise SystemExit(f"{checkout} is not a checkout of open_llama")
    use_cache(cache)
    _ours[:] = [work(*arguments)]


def _next_round() -> Timing:
    return next(_ours[0])


def contest(
    bench: Bench, label: str, ours: partial[Rounds], peers: list[tuple[str, str, Rounds]], rounds: int
) -> Iterator[Line]:
    """Let the contenders take turns, after a round that warms them up, and yield their medians.

    A peer is a name, our target against it and its rounds. Of those with one name the fastest counts. Under
    `--against`, the other checkout is the only peer.
    """
    against, rounds = bench.options.against, bench.options.rounds or bench.size(rounds, 1)
    others = [] if against else peers
    contenders: list[Rounds] = []
    for number, checkout in enumerate([ROOT, against.resolve()] if against else [ROOT]):
        process = _processes[number] = _processes.get(number) or bench.processes()
        process.submit(_begin, checkout, bench.folder / f"cache {number}", ours.func, *ours.args).result()
        contenders.append(each.result() for each in map(process.submit, itertools.repeat(_next_round)))
    turns = zip(*contenders, *(each for _, _, each in others), strict=True)
    own, *theirs = zip(*itertools.islice(turns, 1, 1 + rounds), strict=True)

    def figure(timings: tuple[Timing, ...]) -> float:
        return statistics.median(t.seconds if unit == "s" else t.tokens / t.seconds / 1e6 for t in timings)

    unit = "s" if ours.func is resuming else "M tokens/s"
    if against:
        pairs = list(zip(own, theirs[0], strict=True))
        ratios = [other.seconds / one.seconds for one, other in pairs]
        by_cpu = sum(other.cpu_seconds for _, other in pairs) / sum(one.cpu_seconds for one, _ in pairs)
        spread = {"over the rounds": f"{min(ratios):.2f} to {max(ratios):.2f}", "by CPU time": f"{by_cpu:.2f}"}
        yield compared(label, str(against), figure(own), figure(theirs[0]), unit) | spread
    elif not others:
        yield {"work": label, "open_llama": f"{figure(own):.3g} {unit}"}
    for name, target in dict.fromkeys(peer[:2] for peer in others):
        named = [timings for peer, timings in zip(others, theirs, strict=True) if peer[0] == name]
        by_cpu = _per_cpu_second(own) / max(map(_per_cpu_second, named))
        yield compared(label, name, figure(own), max(map(figure, named)), unit, target) | {
            "by CPU time": f"{by_cpu:.2f}"
        }


def _per_cpu_second(timings: tuple[Timing, ...]) -> float:
    return sum(each.tokens for each in timings) / sum(each.cpu_seconds for each in timings)


def tokenizer_alone(bench: Bench, texts: list[str], size: int) -> Rounds:
    """Time text that is in memory already, with no offsets, and with ids that never reach Python."""
    encode = partial(bench.tokenizer().backend_tokenizer.encode_batch_fast, add_special_tokens=False)
    batches = [texts[first : first + size] for first in range(0, len(texts), size)]
    while True:
        yield timed(lambda: sum(len(encoding) for batch in batches for encoding in encode(batch)))


def interleaved(bench: Bench, count: int) -> Rounds:
    """Time `interleave_datasets`, then a batched `map` that tokenizes and packs."""
    import datasets

    tokenizer, (rows, length) = bench.tokenizer(), shape(bench)

    def pack(batch: Mapping[str, list[str]]) -> dict[str, list[list[int]]]:
        documents = tokenizer(batch["text"], verbose=False)["input_ids"]
        ids = [token for document in documents for token in (*document, tokenizer.eos_token_id)]
        return {"input_ids": [ids[first : first + length] for first in range(0, len(ids) - length + 1, length)]}

    load = partial(datasets.load_dataset, "json", split="train", streaming=True)
    streams = [load(data_files=bench.files(language)).shuffle(seed=0) for language in bench.languages]
    mixed = datasets.interleave_datasets(streams, stopping_strategy="all_exhausted").select_columns("text")
    packed = mixed.map(pack, batched=True, remove_columns="text")
    # Tensors are made here: `with_format("torch")` would convert token by token, many times slower.
    batches = (
        {"input_ids": torch.tensor(batch["input_ids"])} for _ in itertools.count() for batch in packed.iter(rows)
    )
    while True:
        yield timed(partial(taken, batches, count))


def datatroves(bench: Bench, shuffle: bool, workers: int) -> Rounds:
    from datatrove.utils.dataset import DatatroveFolderDataset

    (rows, length), folder = shape(bench), str(bench.folder / "tokens")
    dataset = DatatroveFolderDataset(folder, length, filename_pattern="**/*.ds", return_positions=True)
    loader = torch.utils.data.DataLoader(dataset, rows, shuffle=shuffle, num_workers=workers)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    while True:
        yield timed(partial(taken, batches, bench.size(40 if shuffle else 300, 10)))


def from_text(bench: Bench, label: str, streams: bool) -> Iterator[Line]:
    """Give every contender a quarter of the corpus in a round."""
    texts, (rows, length) = bench.texts()[::4], shape(bench)
    count = max(1, next(tokenizer_alone(bench, texts, 1000)).tokens // (rows * length))
    peers = [(TOKENIZER_ALONE, "4" * streams, tokenizer_alone(bench, texts, size)) for size in (256, 2048)]
    peers += [("interleave_datasets and map", "", interleaved(bench, count))] if streams else []
    data = {"sources": bench.sources(), "max_cached_bytes": 0 if streams else None}
    return contest(bench, label, partial(reading, bench, data, count), peers, 5 if bench.options.against else 11)


def from_folders(bench: Bench, label: str, count: int, longest: int | None, target: str) -> Iterator[Line]:
    sources = write_token_folders(bench, {language: bench.texts(language) for language in bench.languages}, longest)
    peers = [
        (f"DatatroveFolderDataset, {order}", aim, datatroves(bench, order == "shuffled", workers))
        for order, aim in (("shuffled", target), ("in order", ""))
        for workers in (0, 2)
    ]
    return contest(bench, label, partial(reading, bench, {"sources": sources}, bench.size(count, 10)), peers, 5)


def streamed(bench: Bench) -> Iterator[Line]:
    """Streamed text, from compressed files."""
    return from_text(bench, "streamed text", streams=True)


def cached(bench: Bench) -> Iterator[Line]:
    """Text that is in the cache."""
    return from_text(bench, "cached text", streams=False)


def filling(bench: Bench) -> Iterator[Line]:
    """Filling the cache, with counting the text and loading the tokenizer."""
    alone = tokenizer_alone(bench, bench.texts(), 2048)
    ours = partial(starting, bench, next(alone).tokens)
    return contest(bench, "filling the cache", ours, [(TOKENIZER_ALONE, "", alone)], 2 if bench.options.against else 3)


def folders(bench: Bench) -> Iterator[Line]:
    """Token folders, with a file of 50 MB for each language."""
    return from_folders(bench, "token folders", 300 if bench.options.against else 1500, None, "20")


def short_documents(bench: Bench) -> Iterator[Line]:
    """Token folders whose documents have up to 16 tokens."""
    return from_folders(bench, "token folders of short documents", 100, 15, "")


def resume(bench: Bench) -> Iterator[Line]:
    """The first batch after a resume at step 50, from each kind of source in three languages."""
    languages = bench.languages[:3]
    kinds: dict[str, Settings] = {
        "streamed text": {"sources": bench.sources(*languages), "max_cached_bytes": 0},
        "cached text": {"sources": bench.sources(*languages)},
        "token folders": {"sources": write_token_folders(bench, {each: bench.texts(each) for each in languages})},
    }
    for kind, data in kinds.items():
        yield from contest(bench, f"a resume, {kind}", partial(resuming, bench, data, 50), [], 3)


if __name__ == "__main__":
    flags: dict[str, Settings] = {
        "--against": {"type": Path, "metavar": "FOLDER", "help": "a checkout of another commit, in place of the peers"},
        "--rounds": {"type": int, "help": "default: 2 to 11, by the case"},
    }
    run_cases(__doc__, [streamed, cached, filling, folders, short_documents, resume], flags)
    for process in _processes.values():
        process.shutdown()
