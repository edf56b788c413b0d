"""How fast is a training step, and in how much memory, beside the stock Trainer? Does it compute the same?"""

import importlib.util
import itertools
import os
import statistics
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
import torch
import transformers
from torch.nn import functional

from benchmarks.harness import (
    LLAMA_1B,
    XLM_R,
    Bench,
    Line,
    Settings,
    command,
    compared,
    decoder,
    launcher,
    memory,
    read_records,
    run_cases,
    write_texts,
)
from open_llama.console import CPU_SETTINGS

SMALL_LLAMA = decoder(128, 512, 4, 4, tie_word_embeddings=True)
STOCK = "stock Trainer"
# Our defaults for AdamW, spelt out for both sides.
SETTINGS: Settings = {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 0.05, "adam_beta2": 0.95}
SETTINGS |= {"weight_decay": 0.1, "logging_steps": 1, "save_strategy": "no"}
UNTIL_THE_FIRST_STEP = """
import os, time, torch, transformers
from open_llama.pretrain import main

def end(*_, **__):
    torch.distributed.barrier()
    time.sleep(1)
    os._exit(0)

transformers.DefaultFlowCallback.on_step_begin = end
main()
"""
_STARTING = threading.Lock()


class Outcome(NamedTuple):
    steps: list[float]  # seconds
    scoring: float  # seconds, or 0 without validation
    peak: float  # GB: of the process on a CPU, else of the device
    logs: list[dict[str, float]]

    def step(self, skipped: int = 1) -> float:
        return statistics.median(self.steps[skipped:])


@dataclass(frozen=True)
class Contest:
    """One model on the same rows, under our Trainer and under the stock one, each in a new process.

    `ours` comes first, and leaves the model's config, the tokenizer and the rows for `stock`.
    """

    bench: Bench
    name: str
    model: str | Settings
    tokenizer: str | int | None  # a name, or the size of one to train
    steps: int
    length: int = 512
    rows: int = 4
    scored_documents: int = 0  # of each language
    training: Settings = field(default_factory=dict)
    sources: Settings | None = None  # in place of the whole corpus

    def ours(self, **training: object) -> Outcome:
        with self.bench.processes() as process:
            with _STARTING, patch.dict(os.environ, CPU_SETTINGS):  # torch is loaded before the command could set them
                outcome = process.submit(self._ours, training)
            return outcome.result()

    def stock(
        self, packed: bool = False, loss: Callable[..., torch.Tensor] | None = None, **training: object
    ) -> Outcome:
        """Train with the stock Trainer, whose `compute_loss_func` is `loss`.

        Unless `packed`, it attends across documents, which needs no mask and is its fastest setting.
        """
        return self.bench.apart(self._stock, packed, loss, training)

    @property
    def _settings(self) -> Settings:
        sizes = {f"per_device_{kind}_batch_size": self.rows for kind in ("train", "eval")}
        return {**SETTINGS, **sizes, "max_steps": self.steps, **self.training}

    def _ours(self, training: Settings) -> Outcome:
        from open_llama import MixtureLoader, load_config

        bench, tokenizer, length = self.bench, self.tokenizer, self.bench.size(self.length, 32)
        data = {"sources": self.sources or bench.sources(validated=self.scored_documents > 0), "seq_length": length}
        path = bench.config(
            self.name,
            model=self.model if isinstance(self.model, str) else {"config": self.model},
            tokenizer={"train": {"vocab_size": bench.size(tokenizer, 400)}}
            if isinstance(tokenizer, int)
            else tokenizer,
            data=data | {"max_validation_documents": self.scored_documents or None},
            training=self._settings | {"eval_steps": self.steps, "eval_on_start": False, **training},
        )
        command("pretrain", path)
        peak, lines = _peak(), read_records(bench.folder / self.name / "metrics.jsonl")
        torch.save(list(MixtureLoader(load_config(str(path)))), bench.folder / f"{self.name}.pt")
        logs = [line for line in lines if "loss" in line]
        steps = [self.rows * length / line["tokens_per_second"] for line in logs]
        return Outcome(steps, lines[-1].get("eval_runtime", 0), peak, logs)

    def _stock(self, packed: bool, loss: Callable[..., torch.Tensor] | None, training: Settings) -> Outcome:
        times, bench, made = [], self.bench, self.bench.folder / self.name

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_: object, **__: object) -> None:
                times.append(clock())

            on_train_begin = on_step_end

        def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
            def padded(key: str, value: int) -> torch.Tensor:
                return torch.nn.utils.rnn.pad_sequence([row[key] for row in rows], True, value)

            batch = {
                "input_ids": padded("input_ids", 0),
                "labels": padded("shift_labels" if packed else "input_ids", -100),
            }
            return batch | (
                {"shift_labels": batch["labels"], "position_ids": padded("position_ids", 0)} if packed else {}
            )

        batches, tokenizer = torch.load(f"{made}.pt"), transformers.AutoTokenizer.from_pretrained(made)
        auto = transformers.AutoModelForCausalLM
        fixed = {"train_sampling_strategy": "sequential", "remove_unused_columns": False, "prediction_loss_only": True}
        args = transformers.TrainingArguments(f"{made} stock", **self._settings | fixed | training)
        with args.device:
            config = transformers.AutoConfig.from_pretrained(made)
            model = auto.from_pretrained(self.model) if isinstance(self.model, str) else auto.from_config(config)
        trainer = transformers.Trainer(
            model,
            args,
            collate,
            train_dataset=[{key: batch[key][row] for key in batch} for batch in batches for row in range(self.rows)],
            processing_class=tokenizer,
            compute_loss_func=loss,
            callbacks=[Clock()],
        )
        trainer.train()
        if args.device.type == "cpu":  # as our run does, which counts in the host's peak
            trainer.save_model()
        peak, logs = _peak(), [line for line in trainer.state.log_history if "loss" in line]
        # It scores the windows that we do, with the longest first.
        texts = (
            text for each in bench.languages for text in bench.texts(each, split="validation")[: self.scored_documents]
        )
        documents = ([tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)[:-1]] for text in texts)
        windows = [window for ids in documents for window in torch.tensor(ids).split(batches[0]["input_ids"].shape[1])]
        windows.sort(key=len, reverse=True)
        scoring = trainer.evaluate([{"input_ids": ids} for ids in windows])["eval_runtime"] if windows else 0
        return Outcome([end - start for start, end in itertools.pairwise(times)], scoring, peak, logs)


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak() -> float:
    # Not `ru_maxrss`, which a new process inherits from the one that started it.
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else memory("VmHWM")) / 1e9


def has_bf16() -> bool:
    """Return whether the CPU has instructions for bf16. Without them it is many times slower than fp32."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def cpu(bench: Bench) -> Iterator[Line]:
    """A step of a small Llama on 4 x 512 tokens, its peak memory and an evaluation."""
    # The tokenizer, the steps, and the targets for the step, the memory and the evaluation.
    settings: dict[str, tuple[str | int, int, tuple[str, str, str]]] = {
        "250k, fp32": (bench.model(XLM_R), 6, ("2", "0.25", "2")),
        **({"250k, bf16": (bench.model(XLM_R), 6, ("4.5", "0.25", "2"))} if has_bf16() else {}),
        "32k, fp32": (32_000, 12, ("1", "", "1")),
    }
    for label, (tokenizer, steps, targets) in settings.items():
        training = {"use_cpu": True, "bf16": "bf16" in label}
        contest = Contest(
            bench,
            label,
            SMALL_LLAMA,
            tokenizer,
            bench.size(steps, 2),
            scored_documents=bench.size(2, 1),
            training=training,
        )
        ours, stock = contest.ours(optim="muon"), contest.stock()
        yield compared(f"a step, {label}", STOCK, ours.step(), stock.step(), "s", targets[0])
        yield compared(f"peak memory, {label}", STOCK, ours.peak, stock.peak, "GB", targets[1])
        yield compared(f"evaluation, {label}", STOCK, ours.scoring, stock.scoring, "s", targets[2])


def shared_cores(bench: Bench) -> Iterator[Line]:
    """A step while another run of the same kind uses the same cores."""
    pair = [Contest(bench, name, SMALL_LLAMA, 2048, bench.size(20, 2)) for name in "ab"]
    with ThreadPoolExecutor(2) as both:
        ours = min(each.step() for each in both.map(partial(Contest.ours, optim="muon"), pair))
        stock = min(each.step() for each in both.map(Contest.stock, pair))
    yield compared("a step, two runs on the same cores", STOCK, ours, stock, "s")


def muon(bench: Bench) -> Iterator[Line]:
    """A stock model's step of 256 times as many tokens as it is wide, with Muon and with AdamW.

    Its parts are timed apart, since the difference is below the noise of a whole step.
    """
    from open_llama.training.muon import Muon

    def backward() -> None:
        model(ids, labels=ids).loss.backward()

    ids = torch.randint(2048, (4, bench.size(512, 16)))
    for width in bench.size((128, 512), (64,)):
        config = transformers.AutoConfig.for_model(**decoder(width, 4 * width, 2, width // 64, vocab_size=2048))
        model = transformers.AutoModelForCausalLM.from_config(config)
        gradient = min(timeit.repeat(backward, number=1, repeat=4)) * 256 * width / ids.numel()
        optimizers = (
            Muon.of(model, transformers.TrainingArguments(use_cpu=True)),
            torch.optim.AdamW(model.parameters(), fused=True),
        )
        ours, adamw = (gradient + min(timeit.repeat(each.step, backward, number=1, repeat=4)) for each in optimizers)
        yield compared(f"a step with Muon, width {width}", "the same with AdamW", ours, adamw, "s", "0.95")


def noise(bench: Bench) -> Iterator[Line]:
    """A step with and without the regularisation of repeats. They take turns, since the difference is small."""
    from open_llama import load_config, train
    from open_llama.training.repeats import RepeatRegulariser

    begin, sources = RepeatRegulariser.begin_step, {"en": {"files": bench.files("en"), "max_documents": 3}}

    def in_turn(self: RepeatRegulariser, step: int, group: Settings) -> None:
        begin(self, step * (step % 2), group)  # at step 0 nothing has been repeated

    length, steps = bench.size((128, 300), (16, 8))
    data = {"sources": sources, "seq_length": length, "global_batch_size": 16}
    model = {
        "model": {"config": decoder(128, 344, 2, 2)},
        "tokenizer": {"train": {"vocab_size": bench.size(2048, 300)}},
    }
    path = bench.config(
        "run", **model, data=data, training={"max_steps": steps, "logging_steps": 1, "save_strategy": "no"}
    )
    with patch.object(RepeatRegulariser, "begin_step", in_turn):
        train(load_config(path))
    seconds = [16 * length / each["tokens_per_second"] for each in read_records(bench.folder / "run/metrics.jsonl")]
    noisy, plain = statistics.median(seconds[5::2]), statistics.median(seconds[4::2])
    yield compared("a step with noise and decay", "one without", noisy, plain, "s", "0.95")


def loss(bench: Bench) -> Iterator[Line]:
    """The loss and its gradients alone, by each kernel, beside the output layer's three matrix products."""
    from open_llama.model.loss import LogitTransform, LossKernel, summed_nll

    (tokens, vocabulary), device = (
        bench.size((2048, 250_002), (64, 1000)),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    dtype = torch.bfloat16 if bench.options.bf16 else torch.float32
    hidden = torch.randn(tokens, 128, device=device).requires_grad_()
    weight = torch.randn(vocabulary, 128, device=device).mul(0.02).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)

    def seconds(loss: Callable[[], torch.Tensor | None]) -> float:
        start = clock()
        with torch.autocast(device, dtype, enabled=bench.options.bf16):
            total = loss()
        if total is not None:
            torch.autograd.grad(total, (hidden, weight))
        return clock() - start

    def torchs_own(rows: int) -> torch.Tensor:
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
        return functional.linear_cross_entropy(hidden.to(dtype), weight.to(dtype), targets, options=options)

    @torch.no_grad()
    def products() -> None:
        """Multiply on a CPU in tiles that stay in its cache, so that they wait for no memory."""
        rows, columns = (256, 2048) if device == "cpu" else (tokens, vocabulary)
        for part, states in itertools.product(weight.to(dtype).split(columns), hidden.to(dtype).split(rows)):
            logits = states @ part.T
            _ = logits @ part, logits.T @ states

    kernels: list[LossKernel] = ["chunks"] if device == "cpu" else ["chunks", "fused"]
    if device == "cpu" or importlib.util.find_spec("liger_kernel"):
        kernels.append("tiles" if device == "cpu" else "liger")
    chunk_sizes = (128, 1024) if hasattr(functional, "linear_cross_entropy") else ()  # new in torch 2.13
    losses: dict[str, Callable[[], torch.Tensor | None]] = {
        "stock": lambda: functional.cross_entropy((hidden @ weight.T).float(), targets),
        **{f"linear_cross_entropy, {rows} rows": partial(torchs_own, rows) for rows in chunk_sizes},
        **{each: partial(summed_nll, hidden, weight, None, targets, LogitTransform(), each) for each in kernels},
        "the products alone": products,
    }
    best = np.min([list(map(seconds, losses.values())) for _ in range(9)], axis=0)
    for name, each in zip(losses, best, strict=True):
        yield {"loss": name, "seconds": f"{each:.3g}", "speed": f"{best[0] / each:.2f}"}


def loss_in_fp64(outputs: "transformers.utils.ModelOutput", labels: torch.Tensor, **_: object) -> torch.Tensor:
    """Return the mean loss of a whole batch of shifted labels. The stock loss differs from it only by rounding."""
    return functional.cross_entropy(outputs.logits.flatten(0, 1).double(), labels.flatten()).float()


def curve(bench: Bench) -> Iterator[Line]:
    """Our losses beside the stock Trainer's, for 200 steps from the same weights on the same packed rows."""
    Contest(bench, "start", SMALL_LLAMA, 32_000, steps=1).ours(learning_rate=0)
    contest = Contest(bench, "run", f"{bench.folder}/start", None, bench.size(200, 3), length=128)
    plain = contest.ours(repeat_regularization=False)
    outcomes = plain, contest.stock(packed=True), contest.stock(packed=True, loss=loss_in_fp64)
    names = ("open_llama", "stock", "stock with its loss in fp64")
    losses = {name: np.array([line["loss"] for line in each.logs]) for name, each in zip(names, outcomes, strict=True)}
    for step in bench.size((1, 25, 50, 100, 150, 200), (1, 3)):
        yield {"step": str(step)} | {name: f"{each[step - 1]:.6f}" for name, each in losses.items()}
    for one, other in itertools.combinations(names, 2):
        yield {"between": f"{one} and {other}", "largest difference": f"{abs(losses[one] - losses[other]).max():.1e}"}


def gpu(bench: Bench) -> Iterator[Line]:
    """A Llama of 1.2B parameters in bf16 on one GPU, beside the stock Trainer, plain and tuned.

    `--tiny` rehearses it on any device, without Liger and with a compiler that generates no code.
    """
    if not (bench.options.tiny or torch.cuda.is_available()):
        yield {"not measured": "there is no CUDA GPU"}
        return
    model, steps, warm_up, rows = bench.size((LLAMA_1B, 6, 2, 64), (decoder(32, 64, 1, 2), 3, 1, 8))
    compiled: Settings = {"torch_compile": True} | bench.size({}, {"torch_compile_backend": "eager"})
    # Long documents, so that we attend over whole rows as the stock Trainer does.
    books = {
        "files": write_texts(bench.folder / "books.jsonl", ("\n".join(bench.texts(n)[:300]) for n in bench.languages))
    }
    contest = Contest(
        bench, "run", model, 32_000, steps, 2048, rows, 0, bench.size({"bf16": True}, {}), {"books": books}
    )

    def at_once(count: int) -> Settings:
        return {"per_device_train_batch_size": count, "gradient_accumulation_steps": rows // count}

    most = bench.options.rows
    ours = contest.ours(**compiled, **at_once(most), optim="muon", max_grad_norm=0)  # a long run's defaults
    aims = {"tokens_per_second": ("thousand tokens a second", 1e-3, 55), "mfu_over_runtime": ("MFU in %", 100, 50)}
    for key, (work, factor, aim) in aims.items():
        yield compared(
            work, "our aim", factor * statistics.median(line[key] for line in ours.logs[warm_up:]), aim, "", "1"
        )
    halved = at_once(max(1, most // 2))  # or their logits would not fit
    peers: list[tuple[str, Settings, str]] = [
        (STOCK, halved, "1.5"),
        ("Trainer with torch.compile", compiled | halved, ""),
    ]
    liger = ("Trainer with Liger", {"use_liger_kernel": True} | at_once(most), "1")
    for peer, tuning, target in bench.size([liger], []) + peers:
        stock = contest.stock(False, None, **tuning)
        yield compared("a step", peer, ours.step(warm_up), stock.step(warm_up), "s", target)
        yield compared("peak memory", peer, ours.peak, stock.peak, "GB")


def fsdp_loading(bench: Bench) -> Iterator[Line]:
    """The host memory of four FSDP2 ranks together until the first step, less that with a tiny model."""
    data = {"sources": bench.sources("en"), "seq_length": 64}
    config = partial(bench.config, data=data, training={"max_steps": 1, "use_cpu": True})
    tokenizer = {"train": {"vocab_size": bench.size(1000, 300), "max_bytes": 100_000}}
    bench.apart(command, "pretrain", config("tokenizer", model={"config": SMALL_LLAMA}, tokenizer=tokenizer))

    def peaks(name: str, model: str | Settings) -> np.ndarray:
        """Return the most that the ranks held at once: of their own, and with the pages of files that they map."""

        def watch(ranks: list[psutil.Process]) -> None:  # a page that several share is divided among them
            seen.append([sum(memory(kind, each.pid, "smaps_rollup") for each in ranks) for kind in ("Pss_Anon", "Pss")])

        seen: list[list[int]] = []
        path = config(f"from {name}", model=model, tokenizer=f"{bench.folder}/tokenizer")
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            bench.run(
                *launcher("fsdp2"),
                f"--num_processes={bench.size(4, 2)}",
                bench.script(UNTIL_THE_FIRST_STEP),
                path,
                watch=watch,
            )
        return np.max(seen, axis=0)

    fields = bench.size(decoder(2048, 5632, 10, 16), decoder(512, 1408, 4, 4))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields, vocab_size=1000))
    copy = 4 * model.num_parameters()
    model.save_pretrained(bench.folder / "fp32")
    model.to(torch.bfloat16).save_pretrained(bench.folder / "bf16")
    del model
    origins: Settings = {"a bf16 file": f"{bench.folder}/bf16"}
    origins |= bench.size({"an fp32 file": f"{bench.folder}/fp32", "its config": {"config": fields}}, {})
    floor = peaks("a tiny config", {"config": SMALL_LLAMA})
    for name, origin in origins.items():
        for kind, size in zip(("private memory", "with mapped files"), peaks(name, origin) - floor, strict=True):
            yield compared(f"from {name}, {kind}", "one copy in fp32", size / 1e9, copy / 1e9, "GB")


if __name__ == "__main__":
    flags: dict[str, Settings] = {
        "--bf16": {"action": "store_true", "help": "for `loss`, in place of fp32"},
        "--rows": {"type": int, "default": 8, "help": "of 2,048 tokens in a micro-batch of `gpu` (default: 8)"},
    }
    run_cases(__doc__, [cpu, shared_cores, muon, noise, loss, curve, gpu, fsdp_loading], flags)
