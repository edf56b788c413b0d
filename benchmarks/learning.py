"""What does a model learn, in bits per byte, with our defaults and with other optimizers, rates and mixtures?"""

import contextlib
import json
import os
import random
import statistics
import sysconfig
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    LANGUAGES,
    SMOLLM2,
    Bench,
    Line,
    Settings,
    command,
    decoder,
    read_records,
    run_cases,
    write_texts,
)
from open_llama import demo

ADAMW, DEFAULT = "adamw_torch_fused", "the default"
KILOBYTES = {"en": 2800, "fr": 1900, "es": 1300, "ru": 1000, "zh": 600, "ja": 450, "km": 400, "pt": 300, "id": 200}
KILOBYTES |= {"ca": 130, "vi": 90, "hi": 70, "om": 40}
HEURISTICS: dict[str, Settings] = {
    "proportional": {"policy": "proportional"},
    "alpha 0.3": {"alpha": 0.3},
    "uniform": {"alpha": 0},
    "UniMax": {"policy": "unimax"},
}


def from_scratch(bench: Bench, fields: Settings, vocabulary: int) -> Settings:
    fields = fields | bench.size({}, {"hidden_size": 60, "intermediate_size": 32, "num_hidden_layers": 1})
    return {"model": {"config": fields}, "tokenizer": {"train": {"vocab_size": bench.size(vocabulary, 300)}}}


def run_of(bench: Bench, data: Settings, rows: int, length: int, steps: int) -> Settings:
    """Return the `data` and `training` of a run that is scored once, at its end."""
    steps, data = bench.size(steps, 6), data | bench.size({}, {"max_validation_documents": 1})
    training = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": 2 * rows, "save_strategy": "no"}
    return {
        "data": {"seq_length": bench.size(length, 32), "global_batch_size": rows, "mixture": {"alpha": 0.3}, **data},
        "training": training | {"max_steps": steps, "eval_steps": steps, "eval_on_start": False},
    }


def at_rates(optim: str, *rates: float) -> list[Settings]:
    return [{"optim": optim, "learning_rate": rate} for rate in rates]


def trained(config: Path) -> list[float]:
    """Train a run unless it is finished, with its log beside its config. Return the mean score of each validation."""
    from open_llama import load_config, train

    with open(f"{config}.log", "a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        train(load_config(str(config)))
    lines = read_records(Path(json.loads(config.read_text())["training"]["output_dir"], "metrics.jsonl"))
    return [line["eval_macro_bpb"] for line in lines if "eval_loss" in line]


def contest(bench: Bench, config: Settings, rivals: Mapping[str, Sequence[Settings]], seeds: int = 3) -> Iterator[Line]:
    """Train each rival's choices of `training` fields on the first seed, and the best of them on the other seeds."""

    def scores(runs: list[tuple[Settings, int]]) -> list[float]:
        trainings = [config["training"] | choice | {"seed": seed} for choice, seed in runs]
        names = ["-".join(map(str, [*choice.values(), "seed", seed])) for choice, seed in runs]
        paths = [bench.config(name, **config | {"training": each}) for name, each in zip(names, trainings, strict=True)]
        return [curve[-1] for curve in workers.map(trained, paths)]

    def line(rival: str) -> Line:
        choices = rivals[rival][: bench.size(None, 2)]
        first = scores([(choice, 42) for choice in choices])
        best = choices[first.index(min(first))]
        own = [min(first), *scores([(best, 42 + number) for number in range(1, bench.size(seeds, min(seeds, 2)))])]
        tried = [
            f"{bits:.3f} at {each['learning_rate']}"
            for each, bits in zip(choices, first, strict=True)
            if "optim" in each
        ]
        cells = {"optimizer": rival, "mean bits per byte": f"{statistics.mean(own):.3f}"}
        return cells | {"over the seeds": f"{min(own):.3f} to {max(own):.3f}", "on the first seed": ", ".join(tried)}

    with bench.processes(bench.size(None, 1)) as workers, ThreadPoolExecutor(len(rivals)) as waiting:
        yield from waiting.map(line, rivals)


def race(bench: Bench) -> Iterator[Line]:
    """A Llama of 0.92M parameters on the corpus."""
    data = {"sources": bench.sources(*LANGUAGES, validated=True), "max_validation_documents": 200}
    config = from_scratch(bench, decoder(128, 344, 2, 2), 2048) | run_of(bench, data, 16, 128, 800)
    shorter = dict.fromkeys(("max_steps", "eval_steps"), config["training"]["max_steps"] // 5)
    rivals = {DEFAULT: [{}], "the default in a fifth of the steps": [shorter], "AdamW": at_rates(ADAMW, 3e-4)}
    return contest(bench, config, rivals)


def smaller(bench: Bench) -> Iterator[Line]:
    """A Qwen3 of 0.16M parameters on the demo corpus."""
    command("demo", bench.folder / "demo")
    sources = {name: {"files": f"{bench.folder}/demo/{name}.jsonl"} for name in demo.LANGUAGES[: bench.size(None, 2)]}
    qwen = decoder(48, 144, 4, 3, model_type="qwen3", head_dim=16, num_key_value_heads=1, tie_word_embeddings=True)
    config = from_scratch(bench, qwen, 1024) | run_of(
        bench, {"sources": sources, "validation": {"holdout": 0.1}}, 12, 64, 300
    )
    muon, adamw = at_rates("muon", 0.017, 0.03, 0.09, 0.16), at_rates(ADAMW, 0.003, 0.006, 0.012, 0.024)
    return contest(bench, config, {DEFAULT: [{}], "Muon at other rates": muon, "AdamW": adamw})


def larger(bench: Bench) -> Iterator[Line]:
    """A Llama of 10.2M parameters on the source of this Python's standard library."""
    modules, files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[: bench.size(None, 5)], {}
    for name, chosen in (("train", [each for n, each in enumerate(modules) if n % 40]), ("test", modules[::40])):
        lines = (each.read_text(encoding="utf-8").splitlines(keepends=True) for each in chosen)
        texts = ("".join(each[start : start + 60]) for each in lines for start in range(0, len(each), 60))
        files[name] = write_texts(bench.folder / f"{name}.jsonl", texts)
    data = {"sources": {"python": {"files": files["train"], "validation": {"files": files["test"]}}}}
    config = from_scratch(bench, decoder(320, 864, 4, 5), 8192) | run_of(bench, data, 4, 256, 150)
    muon, adamw = at_rates("muon", 0.011, 0.018, 0.055, 0.096), at_rates(ADAMW, 0.0004, 0.0008, 0.0016, 0.0032)
    return contest(bench, config, {DEFAULT: [{}], "Muon at other rates": muon, "AdamW": adamw})


def continuing(bench: Bench, model: str, length: int, steps: int) -> Settings:
    """Return the config that continues a model on three parts Indonesian to one of English."""
    data = {"sources": bench.sources("id", "en", validated=True), "max_validation_documents": 6}
    data["mixture"] = {"weights": {"id": 3, "en": 1}}
    return {"model": bench.model(model)} | run_of(bench, data, 4, length, steps)


def smollm2(bench: Bench) -> Iterator[Line]:
    """SmolLM2-135M, continued on Indonesian."""
    return contest(bench, continuing(bench, SMOLLM2, 64, 30), {"AdamW": at_rates(ADAMW, 3e-5, 1e-4, 3e-4)}, seeds=1)


def lora(bench: Bench) -> Iterator[Line]:
    """The same with LoRA."""
    config = continuing(bench, SMOLLM2, 64, 30) | {"lora": {"r": 16, "lora_alpha": 32}}
    return contest(bench, config, {"AdamW": at_rates(ADAMW, 3e-4, 1e-3, 3e-3), "Muon": at_rates("muon", 3e-3, 1e-2)}, 1)


def pythia(bench: Bench) -> Iterator[Line]:
    """Pythia-14M, continued on Indonesian."""
    rivals = {"AdamW": at_rates(ADAMW, 3e-5, 1e-4, 3e-4), "Muon": at_rates("muon", 3e-4, 1e-3, 3e-3)}
    return contest(bench, continuing(bench, "EleutherAI/pythia-14m", 128, 60), rivals, seeds=1)


def fitted_mixture(bench: Bench) -> Iterator[Line]:
    """A mixture that `fit` finds from small runs beside the heuristics, on sources that differ by 70 times in size."""
    text, sweep, languages = bench.folder / "text", bench.folder / "sweep", list(KILOBYTES)[:: bench.size(1, 6)]
    for language in languages:
        random.Random(language).shuffle(texts := bench.texts(language))
        ends = np.cumsum([len(each.encode()) for each in texts])
        write_texts(
            text / language / "train.jsonl", texts[: ends.searchsorted(KILOBYTES[language] * bench.size(1000, 10)) + 1]
        )
        records = (record for path in bench.files(language, "validation") for record in read_records(path))
        pages = {zlib.crc32(str(record["id"]).encode()): record["text"] for record in records}
        # The fit sees one half of these. They are halved by id, so that no translation of a page is in the other half.
        for parity, half in enumerate(("fit", "test")):
            write_texts(text / language / f"{half}.jsonl", (pages[key] for key in sorted(pages) if key % 2 == parity))

    def config(width: int, half: str) -> Settings:
        sources = {
            n: {"files": f"{text}/{n}/train.jsonl", "validation": {"files": f"{text}/{n}/{half}.jsonl"}}
            for n in languages
        }
        model = from_scratch(bench, decoder(width, 8 * width // 3, 2, width // 32, tie_word_embeddings=True), 2048)
        return model | run_of(bench, {"sources": sources, "max_validation_documents": 24}, 16, 128, 720)

    proxy = bench.config("proxy", **config(32, "fit"))
    command("sweep", proxy, "--runs", bench.size(16, 3), "--output", sweep, "--write-only")
    with bench.processes(bench.size(None, 1)) as workers:
        for run in [workers.submit(command, "pretrain", path) for path in sorted(sweep.glob("configs/*.yaml"))]:
            run.result()
        large: Settings = config(96, "test") | {"tokenizer": str(sweep / "tokenizer")}
        large["training"]["eval_steps"] //= 6
        fit = json.loads(command("fit", sweep, "--config", bench.config("large", **large), "--json"))
        runs = {}
        for label, mixture in {"fitted": {"weights": fit["shares"]}, **HEURISTICS}.items():
            large["data"]["mixture"] = mixture
            seeded = {
                seed: large | {"training": large["training"] | {"seed": seed}} for seed in bench.size((1, 2, 3), (1,))
            }
            runs[label] = workers.map(trained, [bench.config(f"{label}-{seed}", **seeded[seed]) for seed in seeded])
        curves = {label: np.array(list(each)) for label, each in runs.items()}
    for law, error in fit["held_out_error"].items():
        yield {"law": law + " (chosen)" * (law == fit["law"]), "held-out error": f"{error:.1%}"}
    yield {"shares": "fitted"} | {language: f"{share:.1%}" for language, share in fit["shares"].items()}
    goal = curves["proportional"].mean(0)[-1]
    for label, each in curves.items():
        mean, finals = each.mean(0), each[:, -1]
        reached = np.interp(-goal, -mean, np.linspace(0, 1, len(mean) + 1)[1:], right=np.nan)
        line = {"mixture": label, "mean bits per byte": f"{mean[-1]:.3f}"}
        line["over the seeds"] = f"{finals.min():.3f} to {finals.max():.3f}"
        yield line | {"tokens to proportional's final score": "-" if np.isnan(reached) else f"{reached:.0%}"}


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # a run on each core is faster than one on all
    keep = {"type": Path, "metavar": "FOLDER", "help": "keep the runs here, so that the same command again continues"}
    run_cases(__doc__, [race, smaller, larger, smollm2, lora, pythia, fitted_mixture], {"--keep": keep})
