"""Validation: the Trainer that runs a model on the documents, the choices of tasks and the prompts of samples."""

import itertools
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
from open_llama.evaluation.metrics import Documents, Floats, Scores, Translation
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
            self._score_translations(tasks)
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
            self.scores.add_task(task.name, items, task.checksum)

    def _score_translations(self, tasks: TaskSet) -> None:
        for task in tasks.translations:
            batches = task.batches
            found = self._on_all_ranks(self._continued, [[task.prompts[number] for number in each] for each in batches])
            texts = dict(zip(itertools.chain(*batches), itertools.chain(*found), strict=True))
            items = list(map(Translation, map(texts.__getitem__, sorted(texts)), task.references, task.truncated))
            self.scores.add_task(task.name, items, task.checksum)

    def _samples(self, tasks: TaskSet) -> Iterator[Sample]:
        for prompts, texts in zip(tasks.prompts, self._on_all_ranks(self._continued, tasks.prompts), strict=True):
            for prompt, text in zip(prompts, texts, strict=True):
                yield Sample(self.state.global_step, prompt.language, prompt.text, text)

    def _continued(self, prompts: Sequence[Prompt]) -> list[str]:
        """Return the likeliest tokens after each prompt, one after another, as text. The end token ends that.

        There is no cache of keys and values, which not every model and wrapper takes. Every rank makes as many forward
        passes as the one that needs the most.
        """
        rows, decode = [prompt.ids.tolist() for prompt in prompts], self._encoder.decode
        going = list(range(len(prompts)))
        while self.accelerator.reduce(torch.tensor(len(going), device=self.args.device), "sum"):
            own = [rows[number] for number in going or [0]]
            inputs = {"input_ids": torch.from_numpy(padded(own, 0)[:, : None if going else 1])}
            inputs["lang_code"] = torch.tensor([[prompts[number].code] for number in going or [0]])
            inputs["scored_places"] = torch.tensor([[len(row) - 1 if going else 0] for row in own])
            tokens = self._forward(inputs).logits.argmax(-1)[:, 0].tolist()
            for number, token in zip(list(going), tokens, strict=False):
                prompt, row = prompts[number], rows[number]
                row += [token] * (token != prompt.eos)
                if (
                    token == prompt.eos
                    or len(row) - len(prompt.ids) == prompt.room
                    or (prompt.is_line and "\n" in decode([token]))
                ):
                    going.remove(number)
        # Decoded alone, a continuation could lose the space before its first word.
        texts = (decode(row[1:])[len(decode(each.ids[1:].tolist())) :] for each, row in zip(prompts, rows, strict=True))
        return [text.partition("\n")[0] if each.is_line else text for each, text in zip(prompts, texts, strict=True)]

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
    numbers, count = [window.document for window in validation.windows], len(validation.document_bytes)
    nll, tokens = (np.bincount(numbers, each, count).astype(float) for each in sums.T)
    sizes = np.array(validation.document_bytes, dtype=float)  # in which None becomes NaN
    documents = {name: Documents(nll[own], tokens[own], sizes[own]) for name, own in validation.series.items()}
    scored = {name: each.with_targets() for name, each in documents.items() if each.tokens.any()}
    return Scores.of_series(scored, validation.checksums, set(languages))
