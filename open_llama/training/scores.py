"""Each language's validation scores: the Trainer that takes them, their sums, and their tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from open_llama.console import MANY, abridged, table
from open_llama.data.validation import ValidationSet
from open_llama.loader import Batch, collate
from open_llama.model.lora import round_frozen_layers
from open_llama.model.loss import LossHooks
from open_llama.run.metrics import first_and_last, last_with
from open_llama.sources.rows import IGNORED
from open_llama.training.fast_path import FastPath
from open_llama.training.logs import Progress

_KINDS = ("loss", "bpb")


class ScoringTrainer(Trainer):
    """A Trainer that scores each language. `lang_code` reaches any model whose `forward` names it."""

    def __init__(
        self,
        model: Any,
        args: Any,
        validation: ValidationSet,
        languages: Sequence[str],
        fast: FastPath,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        self.fast = fast
        LossHooks(model, fast.transform, fast.loss_kernel)
        if hasattr(model, "adapter_base") and (args.bf16 or args.fp16):
            round_frozen_layers(model, torch.bfloat16 if args.bf16 else torch.float16)
        use_cache = getattr(model.config, "use_cache", True)
        super().__init__(
            model=model,
            args=args,
            data_collator=collate,
            eval_dataset=validation,
            compute_metrics=LanguageScores(languages, validation.text_bytes),
            callbacks=list(callbacks),
        )
        model.config.use_cache = use_cache  # the Trainer turns it off, and a model saved so generates slowly
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.add_callback(Progress())

    def get_eval_dataloader(self, *_: Any) -> Any:
        """Return a loader without workers: the rows are in memory already, and a signal to stop would kill one."""
        return self.accelerator.prepare(DataLoader(self.eval_dataset, self.args.eval_batch_size, collate_fn=collate))

    def prediction_step(self, model: Any, inputs: Batch, *_: Any, **__: Any) -> tuple[None, Tensor, Tensor]:
        """Return each row's summed loss and tokens, with its language, for `LanguageScores`.

        The batch gets no loss of its own, or the Trainer would overwrite `eval_loss` with a mean of batch means.
        """
        inputs = self.fast.on_device(inputs)
        with torch.no_grad(), self.fast.running(), self.compute_loss_context_manager():
            nll = model(**inputs)["nll"]
        tokens = (inputs["shift_labels"] != IGNORED).sum(1)
        return None, torch.stack([nll, tokens.float()], dim=1), inputs["lang_code"]


@dataclass(frozen=True)
class LanguageScores:
    """The Trainer's `compute_metrics`. It adds up sums by row, so scores are exact at any batch or world size."""

    languages: Sequence[str]
    text_bytes: Sequence[int | None]  # by language code; None where a foreign token folder does not tell

    def __call__(self, prediction: Any) -> dict[str, float]:
        """Return the scores. `predictions` has each row's summed loss and tokens, and `label_ids` its language."""
        codes = prediction.label_ids[:, 0]
        nll, tokens = (np.bincount(codes, weights=column) for column in prediction.predictions.T)
        scored = np.flatnonzero(tokens)
        losses = nll[scored] / tokens[scored]
        bpb = nll[scored] / math.log(2) / np.array(self.text_bytes, dtype=float)[scored]
        scores = {"eval_loss": nll.sum() / tokens.sum(), "eval_macro_loss": losses.mean(), "eval_macro_bpb": bpb.mean()}
        for code, loss, bits in zip(scored.tolist(), losses, bpb, strict=True):
            prefix = f"eval_{self.languages[code]}"
            scores |= {f"{prefix}_loss": loss, f"{prefix}_bpb": bits, f"{prefix}_tokens": int(tokens[code])}
        known = {
            f"eval_{name}_bpb": size is not None for name, size in zip(self.languages, self.text_bytes, strict=True)
        }
        known["eval_macro_bpb"] = None not in self.text_bytes
        return {key: value for key, value in scores.items() if known.get(key, True)}


def score_table(languages: Sequence[str], scores: Mapping[str, float]) -> str:
    """Return the table of each language's tokens, loss and bits per byte."""
    body = [
        (name, _cell(scores, f"eval_{name}_tokens", ","), *(_cell(scores, f"eval_{name}_{kind}") for kind in _KINDS))
        for name in (*languages, "macro")
        if f"eval_{name}_loss" in scores
    ]
    return table(("language", "tokens", *_KINDS), body)


def run_table(languages: Sequence[str], run: Path, base: Mapping[str, float]) -> str:
    """Return the closing table: each language's tokens, and its first and last scores beside those of the `base`.

    Of many languages, it has those with the most and the fewest tokens.
    """
    trained, evaluations = last_with(run, "tokens_seen"), first_and_last(run, "eval_loss")
    shown: list[tuple[str, Mapping[str, float]]] = [(kind, line) for kind in _KINDS for line in evaluations]
    # A mean over other languages, after one has joined the run, would not compare.
    comparable = len({tuple(f"eval_{name}_loss" in line for name in languages) for _, line in shown}) == 1
    headings = [f"{kind} at {line['step']}" for kind, line in shown]
    if base and shown:
        shown.insert(len(shown) // 2, ("bpb", base))
        headings.insert(len(headings) // 2, "bpb of base")
    body = [
        (
            name,
            _cell(trained, f"tokens_seen_{name}", ","),
            _cell(trained, f"share_{name}", ".2%"),
            *(_cell(line, f"eval_{name}_{kind}") for kind, line in shown),
        )
        for name in (*languages, *(["macro"] if comparable else []))
    ]
    lines = abridged(body[: len(languages)], [trained.get(f"tokens_seen_{name}", 0) for name in languages])
    note = f"\n`open-llama report` shows all {len(languages):,} languages" if len(languages) > MANY else ""
    return table(("language", "tokens seen", "share", *headings), [*lines, *body[len(languages) :]]) + note


def _cell(values: Mapping[str, float], key: str, style: str = ".4f") -> str:
    return format(values[key], style) if values.get(key) is not None else "-"
