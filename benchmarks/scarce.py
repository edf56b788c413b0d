"""What does a model learn from a language that the run has to repeat, and what does its tokenizer charge for it?

Scores are mean bits per byte. The rule for repeats was tuned on `tuned`, `longer`, `few-epochs` and
`many-epochs`, and on no other case.
"""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.harness import LANGUAGES, Bench, Line, Settings, command, decoder, read_records, run_cases, write_texts
from benchmarks.learning import ADAMW, from_scratch, run_of, trained

NOVELS, SCRIPTURE = ("en", "es", "fr", "pt"), ("eu", "gu", "sw", "uk", "wo", "zu")
OFF: Settings = {"repeat_regularization": False}
LLAMA = decoder(128, 344, 2, 2)
Runs = Mapping[str, Settings]  # configs by their labels


def literature(bench: Bench, name: str) -> str:
    if not (bench.options.literature and (bench.options.literature / name).is_file()):
        raise SystemExit(f"--literature: must hold {name}")
    return str((bench.options.literature / name).absolute())


def books(bench: Bench, *languages: str, **keys: object) -> Settings:
    """Return `data.sources` for the novels or the New Testament of these languages."""

    def files(language: str, split: str) -> object:
        if bench.options.tiny:
            return bench.files(LANGUAGES[(*NOVELS, *SCRIPTURE).index(language)], split)
        return literature(bench, f"{'novels' if language in NOVELS else 'scripture'}/{language}/{split}.jsonl.zst")

    keys = keys and bench.size(keys, {"max_documents": 1})
    return {n: {"files": files(n, "train"), "validation": {"files": files(n, "validation")}, **keys} for n in languages}


def run_on(bench: Bench, sources: Settings, steps: int, rows: int, length: int, **data: object) -> Settings:
    """Return the `data` and `training` of a run with equal shares, which is scored five times."""
    data = {"sources": sources, "mixture": {"alpha": 0}, "max_validation_documents": 8, **data}
    run = run_of(bench, data, rows, length, steps)
    run["training"]["eval_steps"] //= 5
    return run


def with_training(config: Settings, **keys: object) -> Settings:
    return config | {"training": config["training"] | keys}


def off_and_on(label: str, config: Settings) -> Runs:
    return {f"{label}, the default": config, f"{label}, off": with_training(config, **OFF)}


def scores(bench: Bench, runs: Runs, scarce: Sequence[str], seeds: Sequence[int] = (42,)) -> Iterator[Line]:
    """Train each config with each seed, and give the scores of the `scarce` languages and of the others."""
    paths = {
        label: [bench.config(f"{label}, {seed}", **with_training(config, seed=seed)) for seed in seeds]
        for label, config in runs.items()
    }
    with bench.processes(bench.size(None, 1)) as workers:
        list(workers.map(trained, [path for each in paths.values() for path in each]))
    for label, config in runs.items():
        languages, planned = list(config["data"]["sources"]), json.loads(command("plan", paths[label][0], "--json"))
        logs = (read_records(path.with_suffix("") / "metrics.jsonl") for path in paths[label])
        curves = [[line for line in log if "eval_loss" in line] for log in logs]
        plentiful = [language for language in languages if language not in scarce]
        yield {
            "run": label,
            "epochs": f"{statistics.mean(planned['epochs'][language] for language in scarce):.1f}",
            "scarce": ", ".join(f"{mean_of(curve[-1], scarce):.3f}" for curve in curves),
            "at their best": ", ".join(f"{min(mean_of(line, scarce) for line in curve):.3f}" for curve in curves),
            "plentiful": ", ".join(f"{mean_of(curve[-1], plentiful):.3f}" for curve in curves if plentiful),
            "all": ", ".join(f"{mean_of(curve[-1], languages):.3f}" for curve in curves),
        }


def mean_of(validation: Settings, languages: Sequence[str]) -> float:
    return statistics.mean(validation[f"eval_{language}_bpb"] for language in languages)


def beside_novels(bench: Bench, chapters: int, steps: int, **data: object) -> Settings:
    sources = books(bench, "en", "fr") | books(bench, "eu", "sw", "zu", max_documents=chapters)
    config = from_scratch(bench, LLAMA, 2048) | run_on(bench, sources, steps, 16, 128, **data)
    config["tokenizer"]["train"]["max_bytes"] = 5_000_000
    return config


def tuned(bench: Bench) -> Iterator[Line]:
    """A Llama of 0.92M parameters on English and French novels, and on 16 chapters of scripture in three languages."""
    runs, tokenizer = (
        dict(off_and_on("equal shares", equal := beside_novels(bench, 16, 600))),
        bench.folder / "tokenizer",
    )
    if not tokenizer.exists():
        command("tokenizer", "train", bench.config("equal", **equal), f"--output={tokenizer}")
    for label, weight, keys in (("a cap on epochs, off", 0.12, OFF), ("a looser cap, the default", 0.3, {})):
        mixture = {"weights": {"en": 1, "fr": 1} | dict.fromkeys(("eu", "sw", "zu"), weight)}
        runs[label] = with_training(beside_novels(bench, 16, 600, mixture=mixture), **keys) | {
            "tokenizer": str(tokenizer)
        }
    return scores(bench, runs, ("eu", "sw", "zu"))


def longer(bench: Bench) -> Iterator[Line]:
    """The same with equal shares, for ten and three times the steps."""
    runs = {f"{times} times the steps": beside_novels(bench, 16, 600 * times) for times in (3, 10)}
    return scores(bench, runs, ("eu", "sw", "zu"))


def few_epochs(bench: Bench) -> Iterator[Line]:
    """The same with more chapters, and that model on one language alone, for 2 and 4 epochs."""
    for chapters in (112, 56):
        yield from scores(
            bench, off_and_on(f"{chapters} chapters", beside_novels(bench, chapters, 600)), ("eu", "sw", "zu")
        )
    for steps in (200, 400):
        config = from_scratch(bench, LLAMA, 2048) | run_on(bench, books(bench, "wo"), steps, 16, 128)
        yield from scores(bench, off_and_on(f"Wolof alone, {steps} steps", config), ("wo",))


def help_pages(bench: Bench) -> Iterator[Line]:
    """A Qwen3 of 0.55M parameters with tied embeddings, on help pages of which three languages have only a few."""
    sources, scarce = bench.sources("en", "id", "ru", "vi", validated=True), ("id", "ru", "vi")
    for language in scarce:
        sources[language]["max_documents"] = bench.size(40, 1)
    qwen = decoder(96, 256, 4, 3, model_type="qwen3", head_dim=32, num_key_value_heads=1, tie_word_embeddings=True)
    config = from_scratch(bench, qwen, 1536) | run_on(bench, sources, 500, 8, 192, max_validation_documents=30)
    return scores(bench, off_and_on("help pages", config), scarce, (1, 2))


def _one_book(bench: Bench, chapters: int, steps: int) -> Settings:
    gpt2 = {"model_type": "gpt2", "hidden_size": 160, "num_hidden_layers": 3, "num_attention_heads": 4}
    gpt2 |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {"max_position_embeddings": 64}
    config = {"model": {"config": gpt2}, "tokenizer": {"train": {"vocab_size": bench.size(1024, 300)}}}
    config |= run_on(bench, books(bench, "pt", max_documents=chapters), steps, 16, 64)
    return with_training(config, optim=ADAMW)


def one_book(bench: Bench) -> Iterator[Line]:
    """A GPT-2 of 1.1M parameters without dropout, under AdamW, on ten chapters of Portuguese novels alone."""
    return scores(bench, off_and_on("one book", _one_book(bench, 10, 1000)), ("pt",), (1, 2))


def _on_swahili(bench: Bench, chapters: int) -> Settings:
    sources = books(bench, "en") | books(bench, "sw", max_documents=chapters)
    run = run_on(bench, sources, 240, 8, 128, mixture={"weights": {"en": 1, "sw": 3}}, max_validation_documents=3)
    return {"model": bench.model("EleutherAI/pythia-14m")} | run


def continued(bench: Bench) -> Iterator[Line]:
    """Pythia-14M, continued on eight chapters of Swahili beside English novels, whole and with LoRA."""
    config = _on_swahili(bench, 8)
    runs = {**off_and_on("whole", config), **off_and_on("LoRA", config | {"lora": {"r": 16, "lora_alpha": 32}})}
    return scores(bench, runs, ("sw",))


def many_epochs(bench: Bench) -> Iterator[Line]:
    """That GPT-2 on three chapters, and that Pythia on one, for over a hundred epochs."""
    yield from scores(bench, off_and_on("GPT-2", _one_book(bench, 3, 1200)), ("pt",))
    yield from scores(bench, off_and_on("Pythia", _on_swahili(bench, 1)), ("sw",))


def parity(bench: Bench) -> Iterator[Line]:
    """The dearest language's tokens over the cheapest one's, on the half of the news that chose no merge."""
    for label, sources in {"books": books(bench, *NOVELS, *SCRIPTURE), "help pages": bench.sources()}.items():
        for number, language in enumerate(sources):
            if bench.options.tiny:
                news = bench.texts(LANGUAGES[number], split="validation")
            else:
                news = [each["text"] for each in read_records(literature(bench, f"news/{language}.jsonl.zst"))]
            write_texts(bench.folder / f"first/{language}.jsonl", news[: len(news) // 2])
            write_texts(bench.folder / f"second/{language}.jsonl", news[len(news) // 2 :])
        config = bench.config(label, data={"sources": sources, "mixture": {"alpha": 0.3}})
        for kind, flags in {"plain": [], "parity": [f"--parity={bench.folder}/first/{{lang}}.jsonl"]}.items():
            folder, size = bench.folder / f"{label}, {kind}", bench.size(8192, 300)
            command("tokenizer", "train", config, f"--vocab-size={size}", f"--output={folder}", *flags)
            audit = ("audit", config, f"--tokenizer={folder}", f"--parallel={bench.folder}/second/{{lang}}.jsonl")
            [found] = json.loads(command("tokenizer", *audit, "--json")).values()
            dearest = max(found, key=lambda language: found[language]["premium"])
            line = {"text": label, "languages": str(len(sources)), "merges": kind}
            yield line | {"premium": f"{found[dearest]['premium']:.3f}", "of": dearest}


if __name__ == "__main__":
    layout = "holds novels/LANG/SPLIT.jsonl.zst, scripture/LANG/SPLIT.jsonl.zst and news/LANG.jsonl.zst"
    flags: dict[str, Settings] = {
        "--literature": {"type": Path, "metavar": "FOLDER", "help": layout},
        "--keep": {"type": Path, "metavar": "FOLDER", "help": "keep the runs here, so that a case continues"},
    }
    run_cases(__doc__, [tuned, longer, few_epochs, help_pages, one_book, continued, many_epochs, parity], flags)
