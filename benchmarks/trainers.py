"""One model on the same rows, through `open_llama.pretrain` and through the stock Trainer, each in a new process."""

import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.corpus import sources
from open_llama.console import CPU_SETTINGS

SMALL_LLAMA = {
    **{"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4},
    "tie_word_embeddings": True,
}
TOKENIZER_32K = {"train": {"vocab_size": 32_000}}
_STARTING = threading.Lock()
# Our defaults for AdamW, spelt out for both sides.
_SETTINGS = {
    **{"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 0.05, "adam_beta2": 0.95},
    **{"weight_decay": 0.1, "logging_steps": 1, "save_strategy": "no"},
}


class Outcome(NamedTuple):
    steps: list[float]  # seconds
    scoring: float | None  # seconds
    peak: int  # bytes: of the process on a CPU, else of the device
    logs: list[dict[str, float]]

    def step(self, skipped: int = 1) -> float:
        return statistics.median(self.steps[skipped:])


@dataclass(frozen=True)
class Contest:
    """`ours` comes first, and leaves the model's config and the tokenizer for `stock`."""

    folder: Path
    corpus: Path
    model: Any
    tokenizer: Any
    rows: int = 4
    length: int = 512
    steps: int = 6
    scored_documents: int = 0  # of each language
    training: dict[str, Any] = field(default_factory=dict)

    def ours(self, **training: Any) -> Outcome:
        data: dict[str, Any] = {"sources": sources(self.corpus), "seq_length": self.length}
        if self.scored_documents:
            data["max_validation_documents"] = self.scored_documents
            for language, source in data["sources"].items():
                source["validation"] = {"files": str(self.corpus / language / "validation.jsonl.zst")}
        own = {"output_dir": str(self.folder / "ours"), "eval_steps": self.steps, "eval_on_start": False, **training}
        config = {"model": self.model, "tokenizer": self.tokenizer, "data": data, "training": self._settings | own}
        self.folder.mkdir(parents=True)
        (self.folder / "run.yaml").write_text(json.dumps(config))
        outcome = _apart(self._ours, environment=CPU_SETTINGS)  # a new process may load torch before the command begins
        _apart(self._write_rows)
        return outcome

    def stock(self, packed: bool = False, loss: Callable[..., Any] | None = None, **training: Any) -> Outcome:
        """Unless `packed`, it attends across documents, which needs no mask and is its fastest setting.

        `loss` is the Trainer's `compute_loss_func`.
        """
        return _apart(self._stock, packed, loss, training)

    @property
    def _settings(self) -> dict[str, Any]:
        sizes = {f"per_device_{kind}_batch_size": self.rows for kind in ("train", "eval")}
        return {**_SETTINGS, **sizes, "max_steps": self.steps, **self.training}

    def _ours(self) -> Outcome:
        from open_llama.pretrain import main

        main([str(self.folder / "run.yaml")])
        lines = list(map(json.loads, (self.folder / "ours" / "metrics.jsonl").read_text().splitlines()))
        logs = [line for line in lines if "loss" in line]
        steps = [self.rows * self.length / line["tokens_per_second"] for line in logs]
        return Outcome(steps, lines[-1].get("eval_runtime"), _peak(), logs)

    def _write_rows(self) -> None:
        from open_llama import load_config
        from open_llama.data.cursor import Cursor
        from open_llama.run_data import new_run_data

        config = load_config(str(self.folder / "run.yaml"), [f"tokenizer={self.folder / 'ours'}"])
        data = new_run_data(config, ranks=1)
        parts = itertools.islice(data.batches.parts(Cursor()), self.steps)
        rows = [{key: ids.tolist() for key, ids in row._asdict().items()} for part in parts for *_, row in part.rows]
        windows = [inputs.tolist() for _, inputs, _, _ in data.validation.windows]
        (self.folder / "rows.json").write_text(json.dumps([rows, windows]))

    def _stock(self, packed: bool, loss: Callable[..., Any] | None, training: dict[str, Any]) -> Outcome:
        import torch
        import transformers

        times = []

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                times.append(time.perf_counter())

            on_train_begin = on_step_end

        def collate(rows: list[dict[str, list[int]]]) -> dict[str, Any]:
            def padded(key: str, value: int) -> Any:
                return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, value)

            extra = (
                {"shift_labels": padded("shift_labels", -100), "position_ids": padded("position_ids", 0)}
                if packed
                else {}
            )
            labels = extra.get("shift_labels", padded("input_ids", -100))
            return {"input_ids": padded("input_ids", 0), "labels": labels, **extra}

        rows, windows = json.loads((self.folder / "rows.json").read_text())
        auto, made = transformers.AutoModelForCausalLM, self.folder / "ours"
        fixed = {"train_sampling_strategy": "sequential", "remove_unused_columns": False, "prediction_loss_only": True}
        trainer = transformers.Trainer(
            auto.from_pretrained(self.model)
            if isinstance(self.model, str)
            else auto.from_config(transformers.AutoConfig.from_pretrained(made)),
            transformers.TrainingArguments(str(self.folder / "stock"), **self._settings | fixed | training),
            collate,
            train_dataset=rows,
            processing_class=transformers.AutoTokenizer.from_pretrained(made),
            compute_loss_func=loss,
            callbacks=[Clock()],
        )
        trainer.train()
        trainer.save_model()
        peak, logs = _peak(), [line for line in trainer.state.log_history if "loss" in line]
        scoring = trainer.evaluate([{"input_ids": ids} for ids in windows])["eval_runtime"] if windows else None
        return Outcome([end - start for start, end in itertools.pairwise(times)], scoring, peak, logs)


def _apart(work: Callable[..., Any], *arguments: Any, environment: dict[str, str] | None = None) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with _STARTING, mock.patch.dict(os.environ, environment or {}):
            result = process.submit(_quietly, work, *arguments)
        return result.result()


def _quietly(work: Callable[..., Any], *arguments: Any) -> Any:
    multiprocessing.set_start_method(None, force=True)  # so that loaders start workers as they do in a real run
    with contextlib.redirect_stdout(sys.stderr):
        return work(*arguments)


def _peak() -> int:
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # Not `ru_maxrss`, which a new process inherits from the one that started it.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
