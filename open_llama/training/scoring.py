"""Validation: the Trainer that scores each language and task, its sums, and their tables."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from open_llama.console import MANY, abridged, table
from open_llama.data.rows import IGNORED
from open_llama.evaluation.item_scores import ItemScores
from open_llama.evaluation.metrics_file import SCORES, first_and_last, last_with, task_names, with_error
from open_llama.evaluation.samples import Sample
from open_llama.evaluation.validation import ValidationSet
from open_llama.loader import Batch, collate
from open_llama.model.frozen import round_frozen_layers
from open_llama.model.loss import LossHooks
from open_llama.tokenizer.encoding import Encoder
from open_llama.training.fast_path import FastPath
from open_llama.training.logs import Progress
from open_llama.training.task_scoring import Ranks, log_likelihoods, samples, task_scores

_KINDS = ("loss", "bpb")
_EMPTY_ROW: Any = {"input_ids": [0, 0], "shift_labels": [IGNORED] * 2, "lang_code": 0}


class ScoringTrainer(Trainer):
    """A Trainer that scores each language. `lang_code` reaches any model whose `forward` names it."""

    def __init__(
        self,
        model: Any,
        args: Any,
        validation: ValidationSet,
        languages: Sequence[str],
        fast: FastPath,
        encoder: Encoder,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        self.fast, self._encoder = fast, encoder
        self._language_scores = LanguageScores(languages, validation)
        self.samples: list[Sample] = []  # of the last validation
        self.item_scores: dict[str, ItemScores] = {}
        LossHooks(model, fast.transform, fast.loss_kernel)
        if args.bf16 or args.fp16:
            round_frozen_layers(model, torch.bfloat16 if args.bf16 else torch.float16)
        use_cache = getattr(model.config, "use_cache", True)
        if not hasattr(model, "adapter_base"):
            model.is_quantized = False  # or the Trainer would refuse even to score a model in 4 bits
        super().__init__(
            model=model,
            args=args,
            data_collator=collate,
            eval_dataset=validation,
            compute_metrics=self._language_scores,
            callbacks=list(callbacks),
        )
        model.config.use_cache = use_cache  # the Trainer turns it off, and a model saved so generates slowly
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.add_callback(Progress())

    def get_eval_dataloader(self, *_: Any) -> Any:
        """Return a loader without workers: the rows are in memory already, and a signal to stop would kill one."""
        # With tasks alone, a row that scores nothing leads the Trainer to prepare its model all the same.
        rows: Any = self.eval_dataset if len(self.eval_dataset) else [_EMPTY_ROW]
        return self.accelerator.prepare(DataLoader(rows, self.args.eval_batch_size, collate_fn=collate))

    def prediction_step(self, model: Any, inputs: Batch, *_: Any, **__: Any) -> tuple[None, Tensor, Tensor]:
        """Return each row's summed loss and tokens, with its language, for `LanguageScores`.

        The batch gets no loss of its own, or the Trainer would overwrite `eval_loss` with a mean of batch means.
        """
        self._scored_model = model
        nll = self._forward(inputs)["nll"]
        tokens = (inputs["shift_labels"] != IGNORED).sum(1).to(nll)
        return None, torch.stack([nll, tokens], dim=1), inputs["lang_code"].to(nll.device)

    def evaluation_loop(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Score the documents, and then the tasks and samples with the model as the Trainer has prepared it."""
        tasks = self.eval_dataset.tasks
        output = super().evaluation_loop(loader, *args, **kwargs)
        self.item_scores = dict(self._language_scores.by_document)
        if not tasks:
            return output
        self.callback_handler.eval_dataloader, started = None, time.perf_counter()
        after_batch = partial(self.callback_handler.on_prediction_step, self.args, self.state, self.control)
        ranks = Ranks(self._forward, after_batch, self.args.process_index, self.args.world_size)
        likelihoods = log_likelihoods(tasks, ranks) if tasks.tasks else np.empty(0)
        for task in tasks.tasks:
            metrics, credits = task_scores(task, likelihoods)
            output.metrics.update(metrics)
            self.item_scores[f"eval_task_{task.name}_acc"] = ItemScores(credits, [1] * len(credits), task.checksum)
        self.samples = list(samples(tasks, ranks, self._encoder, self.state.global_step))
        output.metrics["eval_tasks_runtime"] = time.perf_counter() - started
        return output

    def _forward(self, inputs: Batch) -> Any:
        with torch.no_grad(), self.fast.running(), self.compute_loss_context_manager():
            return self._scored_model(**self.fast.on_device(inputs))


@dataclass
class LanguageScores:
    """The Trainer's `compute_metrics`. It adds up sums by row, so scores are exact at any batch or world size."""

    languages: Sequence[str]
    validation: ValidationSet
    by_document: dict[str, ItemScores] = field(default_factory=dict)  # of the last call, by the key of the metric

    def __call__(self, prediction: Any) -> dict[str, float]:
        """Return the scores. `predictions` has the summed loss and the tokens of each window, in their order."""
        validation, text_bytes = self.validation, self.validation.text_bytes
        if not validation.windows:
            return {}
        codes, documents = np.array([(window.code, window.document) for window in validation.windows]).T
        nll, tokens = (np.bincount(codes, weights=column) for column in prediction.predictions.T)
        firsts = np.cumsum([0, *map(len, validation.document_bytes)])
        bits = np.bincount(firsts[codes] + documents, prediction.predictions[:, 0], firsts[-1]) / math.log(2)
        scored, scores = np.flatnonzero(tokens).tolist(), {}
        for code in scored:
            prefix = f"eval_{self.languages[code]}"
            scores[f"{prefix}_loss"] = nll[code] / tokens[code]
            if size := text_bytes[code]:  # which a foreign token folder does not tell
                sizes = [each or 0 for each in validation.document_bytes[code]]
                each = ItemScores(bits[firsts[code] : firsts[code + 1]].tolist(), sizes, validation.checksums[code])
                scores |= {f"{prefix}_bpb": nll[code] / math.log(2) / size, f"{prefix}_bpb_stderr": each.error}
                self.by_document[f"{prefix}_bpb"] = each
            scores[f"{prefix}_tokens"] = int(tokens[code])
        overall = {"eval_loss": nll.sum() / tokens.sum(), "eval_macro_loss": (nll[scored] / tokens[scored]).mean()}
        if None not in text_bytes:
            errors = [each.error for each in self.by_document.values()]
            overall["eval_macro_bpb"] = np.mean([scores[key] for key in self.by_document])
            overall["eval_macro_bpb_stderr"] = np.linalg.norm(errors) / len(errors)
        # A single document has no standard error.
        return {
            key: value for key, value in (overall | scores).items() if not (key.endswith("_stderr") and np.isnan(value))
        }


def score_table(languages: Sequence[str], scores: Mapping[str, float]) -> str:
    """Return the table of each language's tokens, loss and bits per byte, and that of any tasks."""
    body = [
        (
            name,
            *(_cell(scores, f"eval_{name}_{kind}", style) for kind, style in (("tokens", ","), ("loss", ".4f"))),
            *(_cell(scores, f"eval_{name}_{kind}") for kind in ("bpb", "bpb_stderr")),
        )
        for name in (*languages, "macro")
        if f"eval_{name}_loss" in scores
    ]
    tables = [body and table(("language", "tokens", *_KINDS, "stderr"), body), _task_table({"": scores})]
    return "\n\n".join(each for each in tables if each)


def _task_table(validations: Mapping[str, Mapping[str, float]]) -> str:
    """Return a table of the tasks, with their scores in each of these validations, or nothing if there are none."""
    last = list(validations.values())[-1] if validations else {}
    kinds = {"acc": ".1%", "answer_bits": ".4f"}
    body = [
        (
            name,
            *(_cell(last, f"eval_task_{name}_{kind}", style) for kind, style in (("items", ","), ("chance", ".1%"))),
            *(
                with_error(each, f"eval_task_{name}_{kind}", kinds[kind])
                for kind in kinds
                for each in validations.values()
            ),
        )
        for name in task_names(last)
    ]
    headings = [f"{kind.replace('_', ' ')} {when}".strip() for kind in kinds for when in validations]
    return table(("task", "items", "chance", *headings), body) if body else ""


def run_table(languages: Sequence[str], run: Path, base: Mapping[str, float]) -> str:
    """Return the closing table: each language's tokens, and its first and last scores beside those of the `base`.

    Of many languages, it has those with the most and the fewest tokens.
    """
    trained, evaluations = last_with(run, "tokens_seen"), first_and_last(run, SCORES)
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
    tasks = _task_table(({"of base": base} if base else {}) | {f"at {line['step']}": line for line in evaluations})
    text = table(("language", "tokens seen", "share", *headings), [*lines, *body[len(languages) :]]) + note
    return f"{text}\n\n{tasks}" if tasks else text


def _cell(values: Mapping[str, float], key: str, style: str = ".4f") -> str:
    return format(values[key], style) if values.get(key) is not None else "-"
