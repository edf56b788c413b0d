"""The Trainer, with our rows, loss, scores and cursor. The training loop is the stock one."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from open_llama.data.cursor import Cursor
from open_llama.data.packing import IGNORED
from open_llama.data.resolve import RunData
from open_llama.data.validation import ValidationSet
from open_llama.training.collator import collate
from open_llama.training.loader import RankLoader
from open_llama.training.metrics import Counters, MetricsFile, Progress
from open_llama.training.objective import Objective
from open_llama.training.probes import logit_transform
from open_llama.training.scores import LanguageScores
from open_llama.training.settings import ConfiguredSettings

Batch = dict[str, Tensor]


class ScoringTrainer(Trainer):
    """Evaluates by language. `lang_code` reaches any model whose `forward` names it."""

    def __init__(self, model: Any, args: Any, validation: ValidationSet, languages: Sequence[str]) -> None:
        Objective(model, logit_transform(model))
        use_cache = getattr(model.config, "use_cache", True)
        super().__init__(
            model=model,
            args=args,
            data_collator=collate,
            eval_dataset=validation,
            compute_metrics=LanguageScores(languages, validation.text_bytes),
        )
        model.config.use_cache = use_cache  # the Trainer turns it off, and a model saved so generates slowly
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.add_callback(Progress())

    def prediction_step(self, model: Any, inputs: Batch, *_: Any, **__: Any) -> tuple[None, Tensor, Tensor]:
        """With a loss here, the Trainer would overwrite `eval_loss` with a mean of batch means."""
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            nll = model(**inputs)["nll"]
        tokens = (inputs["shift_labels"] != IGNORED).sum(1)
        return None, torch.stack([nll, tokens.float()], dim=1), inputs["lang_code"]


class MixtureTrainer(ScoringTrainer):
    """Also trains, on the plan's rows from `start` on."""

    loss_is_scaled_for_ga = True

    def __init__(self, model: Any, args: Any, data: RunData, start: Cursor) -> None:
        # Padding has no gradient anyway, and where the pad token is EOS this would freeze the start token.
        model.get_input_embeddings().padding_idx = None
        super().__init__(model, args, data.validation, data.plan.languages)
        self.processing_class = data.tokenizer  # saved with every model
        self._loader = RankLoader(data.batches, start, args)
        self._counters = Counters(data.plan, start)
        self._settings = ConfiguredSettings()
        for callback in (self._counters, self._settings, MetricsFile(Path(args.output_dir)), _LogLastStep()):
            self.add_callback(callback)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        self._settings.remember(optimizer or self.optimizer)
        return scheduler

    def get_train_dataloader(self) -> RankLoader:
        return self._loader

    def get_resumed_dataloader(self, dataloader: RankLoader, num_batches: int) -> RankLoader:
        return dataloader  # it begins at the cursor, so there is nothing to replay

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any
    ) -> tuple[list[Batch], Any]:
        """A step's micro-batches, and the number of targets in the global batch."""
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        plan = self._loader.plan
        if plan.packs_documents:
            return batches, plan.global_batch_size * plan.seq_length
        targets = torch.stack([(batch["shift_labels"] != IGNORED).sum() for batch in batches]).sum()
        return batches, self.accelerator.reduce(targets.to(device), reduction="sum")

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = 1) -> Any:
        """The factor undoes the averaging over ranks, so a step's loss is the mean over all its targets."""
        outputs = model(**inputs)
        loss = outputs["nll"] / num_items_in_batch * self.args.world_size
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._counters.read(self._loader.gather_cursor())
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        cursor = self._loader.gather_cursor()
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            cursor.save(Path(output_dir or self.args.output_dir))


class _LogLastStep(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_log = True  # so the last line has the whole run's token counts
