"""Validation: the Trainer that runs a model on the documents, the choices of tasks and the prompts of samples."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput

from open_llama.data.documents import IGNORED
from open_llama.evaluation.metrics import TASK_METRICS, Documents, Floats, Scores
from open_llama.evaluation.results import Sample
from open_llama.evaluation.tasks import ChoiceBatch, Prompt, TaskSet, padded
from open_llama.evaluation.validation import ValidationSet
from open_llama.loader import Batch, collate
from open_llama.model.frozen import round_frozen_layers
from open_llama.model.loss import LossHooks
from open_llama.tokenizer.encoding import Encoder
from open_llama.training.fast_path import FastPath
from open_llama.training.logs import Progress

Work = TypeVar("Work")
Result = TypeVar("Result")

_EMPTY_ROW = {"input_ids": [0, 0], "shift_labels": [IGNORED] * 2, "lang_code": 0}


class ScoringTrainer(Trainer):
    """A Trainer that scores each language. `lang_code` reaches any model whose `forward` names it."""

    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        validation: ValidationSet,
        languages: Sequence[str],
        fast: FastPath,
        encoder: Encoder,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        self.fast, self._encoder, self._languages = fast, encoder, languages
        self.scores = Scores()  # of the last validation, as are the samples
        self.samples: list[Sample] = []
        LossHooks(model, fast.transform, fast.loss_kernel)
        if args.bf16 or args.fp16:
            round_frozen_layers(model, torch.bfloat16 if args.bf16 else torch.float16)
        use_cache = getattr(model.config, "use_cache", True)
        if not hasattr(model, "adapter_base"):
            model.is_quantized = False  # or the Trainer would refuse even to score a model in 4 bits
        super().__init__(model, args, data_collator=collate, eval_dataset=validation, callbacks=list(callbacks))
        model.config.use_cache = use_cache  # the Trainer turns it off, and a model saved so generates slowly
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.add_callback(Progress())

    def get_eval_dataloader(self, *_: object) -> DataLoader[Batch]:
        """Return a loader without workers: the rows are in memory already, and a signal to stop would kill one."""
        # With tasks alone, a row that scores nothing leads the Trainer to prepare its model all the same.
        rows = self.eval_dataset if len(self.eval_dataset) else [_EMPTY_ROW]
        return self.accelerator.prepare(DataLoader(cast(Dataset, rows), self.args.eval_batch_size, collate_fn=collate))

    def prediction_step(self, model: nn.Module, inputs: Batch, *_: object, **__: object) -> tuple[None, Tensor, None]:
        """Return each row's summed loss and targets. Sums give exact scores at any batch or world size."""
        self._scored_model = model
        nll = self._forward(inputs)["nll"]
        return None, torch.stack([nll, (inputs["shift_labels"] != IGNORED).sum(1).to(nll)], dim=1), None

    def evaluation_loop(self, *args: object, **kwargs: object) -> EvalLoopOutput:
        """Score the documents, and then the tasks and samples with the model as the Trainer has prepared it."""
        output = super().evaluation_loop(*args, **kwargs)
        self.scores = _document_scores(self.eval_dataset, self._languages, output.predictions)
        if tasks := self.eval_dataset.tasks:
            self.callback_handler.eval_dataloader, started = None, time.perf_counter()
            self._score_tasks(tasks)
            self.samples = list(self._samples(tasks))
            output.metrics["eval_tasks_runtime"] = time.perf_counter() - started
        return output._replace(metrics=self.scores.values | output.metrics)

    def _score_tasks(self, tasks: TaskSet) -> None:
        def losses(batch: ChoiceBatch) -> Floats:
            inputs = {key: torch.from_numpy(value) for key, value in batch.inputs.items()}
            return self._forward(inputs)["nll"].float().cpu().numpy()[batch.choices >= 0]

        if not tasks.tasks:
            return
        choices = np.concatenate([batch.choices[batch.choices >= 0] for batch in tasks.batches])
        nll = np.bincount(choices, np.concatenate(self._on_all_ranks(losses, tasks.batches))).astype(np.float64)
        for task in tasks.tasks:
            items = task.scored_items(-nll)
            for metric in TASK_METRICS:
                self.scores.add(metric, task.name, items, task.checksum)

    def _samples(self, tasks: TaskSet) -> Iterator[Sample]:
        """Continue each prompt greedily, up to its first EOS."""
        step, decode = self.state.global_step, self._encoder.decode
        continued = self._on_all_ranks(lambda prompts: self._continued(prompts, tasks.new_tokens), tasks.prompts)
        for prompts, results in zip(tasks.prompts, continued, strict=True):
            for prompt, new in zip(prompts, results, strict=True):
                # Decoded alone, a continuation could lose the space before its first word.
                given, new = prompt.ids[1:].tolist(), new[: [*new, prompt.eos].index(prompt.eos)]
                yield Sample(step, prompt.language, prompt.text, decode(given + new)[len(decode(given)) :])

    def _continued(self, prompts: Sequence[Prompt], count: int) -> list[list[int]]:
        """Return the `count` likeliest tokens after each prompt, one after another.

        There is no cache of keys and values, which not every model and wrapper takes. Samples are too short to miss it.
        """
        lengths = torch.tensor([len(prompt.ids) for prompt in prompts])[:, None]
        longest, codes = int(lengths.max()), torch.tensor([prompt.code for prompt in prompts])[:, None]
        rows = torch.from_numpy(padded([prompt.ids for prompt in prompts], 0, longest + count))
        for done in range(count):
            inputs = {"input_ids": rows[:, : longest + done], "lang_code": codes, "scored_places": lengths + done - 1}
            rows.scatter_(1, lengths + done, self._forward(inputs).logits.argmax(-1).cpu())
        return rows.gather(1, lengths + torch.arange(count)).tolist()

    def _on_all_ranks(self, work: Callable[[Work], Result], batches: Sequence[Work]) -> list[Result]:
        """Return the result of `work` on every batch. The ranks take them in turn.

        All do equally many, since a sharded model needs them all for each forward pass.
        """
        own, ranks = [], self.args.world_size
        for index in range(self.args.process_index, -(-len(batches) // ranks) * ranks, ranks):
            own.append((index, work(batches[min(index, len(batches) - 1)])))
            # A callback may raise here, on all ranks together, to stop the run.
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        found = dict(gather_object(own))
        return [found[index] for index in range(len(batches))]

    def _forward(self, inputs: Batch) -> ModelOutput:
        with torch.no_grad(), self.fast.running(), self.compute_loss_context_manager():
            return self._scored_model(**self.fast.on_device(inputs))


def _document_scores(validation: ValidationSet, languages: Sequence[str], sums: Floats) -> Scores:
    """Return the scores of the languages. `sums` has the loss and the targets of each window, in their order."""
    if not validation.windows:
        return Scores()
    codes, numbers = np.array([(window.series, window.document) for window in validation.windows]).T
    firsts = np.cumsum([0, *map(len, validation.document_bytes)])
    by_document = np.array([np.bincount(firsts[codes] + numbers, each, firsts[-1]) for each in sums.T], dtype=float)
    nll, tokens = (np.split(each, firsts[1:-1]) for each in by_document)
    sizes = (np.array(each, dtype=float) for each in validation.document_bytes)  # in which None becomes NaN
    documents = dict(zip(validation.series, map(Documents, nll, tokens, sizes), strict=True))
    scored = {name: each.with_targets() for name, each in documents.items() if each.tokens.any()}
    return Scores.of_series(scored, dict(zip(validation.series, validation.checksums, strict=True)), set(languages))
