"""What a model learns from the same rows with our defaults and with other optimizers and rates, in bits per byte.

A rival with several rates tries each on the first seed, and its best goes on to the other seeds. The same command
again continues.
"""

import contextlib
import json
import multiprocessing
import os
import statistics
import sysconfig
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.corpus import corpus_parser, sources
from open_llama import load_config
from open_llama.console import table
from open_llama.demo import TASK_FILE, demo_files, write_new
from open_llama.model.architecture import ModelSize
from open_llama.training.muon import muon_rate
from open_llama.training.optimizers import adamw_rate

Settings = dict[str, Any]
DEFAULT = "the default"
LANGUAGES = ("en", "zh", "es", "fr", "ru", "ja", "pt", "id", "ca", "hi", "vi", "km", "om")
SMALL_PRETRAINED = "EleutherAI/pythia-14m"


class Case(NamedTuple):
    config: Settings
    rivals: dict[str, list[Settings]]  # each with its choices of `training` fields
    seeds: int = 3


def config(model: Any, vocabulary: int | None, data: Settings, rows: int, length: int, steps: int) -> Settings:
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": 2 * rows}
    once = {"max_steps": steps, "eval_steps": steps, "eval_on_start": False, "save_strategy": "no"}
    return {
        "model": {"config": model} if vocabulary else model,
        "tokenizer": {"train": {"vocab_size": vocabulary}} if vocabulary else None,
        "data": {"seq_length": length, "global_batch_size": rows, "mixture": {"alpha": 0.3}, **data},
        "training": sizes | once,
    }


def decoder(width: int, inner: int, depth: int, heads: int, **more: Any) -> Settings:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    return sizes | {"num_attention_heads": heads, **more}


def scored(corpus: Path, languages: tuple[str, ...], documents: int) -> Settings:
    found = sources(corpus)
    files = {
        name: found[name] | {"validation": {"files": f"{corpus}/{name}/validation.jsonl.zst"}} for name in languages
    }
    return {"sources": files, "max_validation_documents": documents}


def at_rates(optim: str, *rates: float) -> list[Settings]:
    return [{"optim": optim, "learning_rate": float(f"{rate:.2g}")} for rate in rates]


def against_other_rates(config: Settings, lowest: float) -> Case:
    """The default beside its own rates times a third to three, and AdamW from `lowest` times its default rate on."""
    model, data = config["model"]["config"], config["data"]
    size = ModelSize(model["hidden_size"], model["num_hidden_layers"], 0)
    muon = muon_rate(size, data["global_batch_size"] * data["seq_length"], config["training"]["max_steps"])
    rivals: dict[str, list[Settings]] = {
        DEFAULT: [{}],
        "Muon at other rates": at_rates("muon", *(muon * 3**power for power in (-1, -0.5, 0.5, 1))),
        "AdamW": at_rates("adamw_torch_fused", *(adamw_rate(size.width) * lowest * 2**power for power in range(4))),
    }
    return Case(config, rivals)


def python_sources(folder: Path) -> Settings:
    """The standard library of this Python, in documents of up to 60 lines. Every fortieth module is held out."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files = {}
    for name, chosen in (("train", [each for i, each in enumerate(modules) if i % 40]), ("test", modules[::40])):
        lines = (each.read_text(encoding="utf-8").splitlines(keepends=True) for each in chosen)
        texts = ("".join(each[start : start + 60]) for each in lines for start in range(0, len(each), 60))
        files[folder / f"{name}.jsonl"] = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    write_new(files)
    train, test = map(str, files)
    return {"sources": {"python": {"files": train, "validation": {"files": test}}}}


def cases(corpus: Path, folder: Path, pretrained: str) -> dict[str, Case]:
    messages = demo_files(folder / "messages")
    del messages[folder / "messages" / TASK_FILE]
    write_new(messages)
    django = {"sources": {path.stem: {"files": str(path)} for path in messages}, "validation": {"holdout": 0.1}}
    qwen = decoder(48, 144, 4, 3, model_type="qwen3", head_dim=16, num_key_value_heads=1, tie_word_embeddings=True)
    race = config(decoder(128, 344, 2, 2), 2048, scored(corpus, LANGUAGES, 200), 16, 128, 800)
    shorter = [{"max_steps": 160, "eval_steps": 160}]
    two_languages = scored(corpus, ("id", "en"), 6) | {"mixture": {"weights": {"id": 3, "en": 1}}}
    continued = config(pretrained, None, two_languages, 4, 64, 30)
    adamw = at_rates("adamw_torch_fused", 3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
    return {
        "race": Case(race, {DEFAULT: [{}], "the default in a fifth of the steps": shorter, "AdamW": adamw[2:3]}),
        "smaller": against_other_rates(config(qwen, 1024, django, 12, 64, 300), 1),
        "larger": against_other_rates(config(decoder(320, 864, 4, 5), 8192, python_sources(folder), 4, 256, 150), 0.25),
        "continued": Case(continued, {"AdamW": adamw[:3]}, seeds=1),
        "lora": Case(
            continued | {"lora": {"r": 16, "lora_alpha": 32}},
            {"AdamW": adamw[2:], "Muon": at_rates("muon", 3e-3, 1e-2)},
            seeds=1,
        ),
        "continued-small": Case(
            config(SMALL_PRETRAINED, None, two_languages, 4, 128, 60),
            {"AdamW": adamw[:3], "Muon": at_rates("muon", 3e-4, 1e-3, 3e-3)},
            seeds=1,
        ),
    }


def score(config: Settings, folder: Path) -> float:
    """Train a run unless it is finished, with its log beside its folder, and return its mean bits per byte."""
    from open_llama import train

    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.log", "a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        return train(load_config(config, [f"training.output_dir={folder}"]))["eval_macro_bpb"]


def contest(case: Case, rival: str, folder: Path, workers: ProcessPoolExecutor) -> tuple[str, ...]:
    """Return a rival's line of the table."""

    def scores(runs: list[tuple[Settings, int]]) -> list[float]:
        trainings = [case.config["training"] | choice | {"seed": seed} for choice, seed in runs]
        folders = [folder / "-".join(map(str, [*choice.values(), "seed", seed])) for choice, seed in runs]
        return list(workers.map(score, [case.config | {"training": each} for each in trainings], folders))

    choices = case.rivals[rival]
    first = scores([(choice, 42) for choice in choices])
    best = choices[first.index(min(first))]
    own = [min(first), *scores([(best, 42 + number) for number in range(1, case.seeds)])]
    tried = [
        f"{each['learning_rate']}: {bits:.3f}" for each, bits in zip(choices, first, strict=True) if "optim" in each
    ]
    return folder.name, rival, f"{statistics.mean(own):.3f}", f"{min(own):.3f} to {max(own):.3f}", ", ".join(tried)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/learning"), help="default: %(default)s")
    parser.add_argument("--cases", nargs="+", help="as the table names them (default: all)")
    args = parser.parse_args()
    known = cases(args.corpus.absolute(), args.output.absolute(), args.model)
    if unknown := set(args.cases or ()) - known.keys():
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(known)}")
    entries = [(name, rival) for name in args.cases or known for rival in known[name].rivals]
    os.environ["OMP_NUM_THREADS"] = "1"  # a run on each core is faster than one on all
    with (
        ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as workers,
        ThreadPoolExecutor(len(entries)) as waiting,
    ):
        lines = [waiting.submit(contest, known[name], rival, args.output / name, workers) for name, rival in entries]
        header = ("case", "optimizer", "mean bits per byte", "over the seeds", "each rate on the first seed")
        print(table(header, [line.result() for line in lines], labels=2))


if __name__ == "__main__":
    main()
