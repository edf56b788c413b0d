"""The Trainer with our optimizer, loss and logs. Its training loop is the stock one."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import (
    TrainerCallback,
    TrainingArguments,
)
from transformers.integrations import WandbCallback
from transformers.trainer_callback import ExportableState

from open_llama.checkpoints.checkpoint import UnloggedProgress
from open_llama.config.schema import SOURCE, Config
from open_llama.console import MANY
from open_llama.data.cursor import Cursor
from open_llama.data.documents import IGNORED
from open_llama.errors import UserError
from open_llama.evaluation.metrics import language_keys
from open_llama.evaluation.results import add_samples, save_item_scores
from open_llama.loader import Batch
from open_llama.mixture.policies import with_company
from open_llama.model.balance import ExpertBalance
from open_llama.model.frozen import release_free_memory
from open_llama.model.lora import weights_besides_embeddings
from open_llama.model.probes import ModelFlops
from open_llama.run_data import RunData
from open_llama.storage import finite
from open_llama.training.alarm import RiseAlarm
from open_llama.training.divergence import Step
from open_llama.training.fast_path import FastPath, NamedAttentionProbe
from open_llama.training.launch import configure_fsdp, flattens_weights, matmul_dtype, set_wrapper_defaults
from open_llama.training.logs import (
    MetricsFile,
    Throughput,
    WandbLog,
    peak_flops,
    token_counts,
    tokens_and_pairs,
)
from open_llama.training.optimizer_state import (
    ConfiguredSettings,
    OptimizerFactory,
)
from open_llama.training.optimizers import own_optimizer
from open_llama.training.passes import forward_passes
from open_llama.training.repeats import RepeatRegulariser
from open_llama.training.resumable import ResumableTrainer
from open_llama.training.stops import (
    CallbackRequests,
    DataFault,
    StopRequests,
)
from open_llama.training.teacher import Teacher
from open_llama.training.weights import LoadedModel

logger = logging.getLogger(__name__)


class MixtureTrainer(ResumableTrainer):
    """The Trainer of a run. A step's loss is the mean over the targets of the whole global batch."""

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        loaded: LoadedModel,
        config: Config,
        args: TrainingArguments,
        data: RunData,
        start: Cursor,
        requests: StopRequests,
        unlogged: UnloggedProgress,
        callbacks: Sequence[TrainerCallback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        model = loaded.model
        # Padding has no gradient anyway, and where the pad token is EOS this would freeze the start token.
        model.get_input_embeddings().padding_idx = None
        set_wrapper_defaults(args, loaded.traits.unused_weights, model.num_parameters(only_trainable=True))
        self._teacher = Teacher(config, args, data, loaded) if config.teacher_weights else None
        unpacks = loaded.traits.unpacks or bool(self._teacher and self._teacher.traits.unpacks)
        fast = FastPath(model, replace(loaded.traits, unpacks=unpacks), config, args, data.plan.packs_documents)
        find_peak = partial(peak_flops, args.device, matmul_dtype(args))
        self._throughput = Throughput(data.plan, ModelFlops.of(model), find_peak)
        self._balance = ExpertBalance.of(model, by_default=data.plan.balances_experts)
        super().__init__(model, config, args, data, fast, start, requests, unlogged, callbacks, optimizer)
        if self.is_fsdp_enabled:
            configure_fsdp(self.accelerator.state.fsdp_plugin)
            logger.info("the model is sharded by FSDP")
        series = [*data.plan.languages, *(SOURCE + name for name in with_company(data.plan.language_of_sources))]
        self._unsaved_keys = language_keys(series if len(series) > MANY else ())
        self._rows_only_steps = config.lora.rows_only_steps if config.lora else 0
        self._loaded, self._described, self._lacked_targets = loaded, False, False
        self._held_back = weights_besides_embeddings(model) if self._rows_only_steps else []
        regularises = data.plan.mixture_plan(args.max_steps, config).regularised
        decays = not (optimizer or flattens_weights(args))
        self._regulariser = RepeatRegulariser(model, config, args, data.plan, decays) if regularises else None
        if regularises and unpacks and args.activation_checkpointing_kwargs:  # the other kind loses a pass's noise
            args.activation_checkpointing_kwargs["use_reentrant"] = False
        self._own_optimizer, self._pretrained = own_optimizer(config.training), isinstance(config.model, str)
        self._settings = ConfiguredSettings(self._own_optimizer.title if self._own_optimizer else args.optim.value)
        # The watch waits for the device, so the clock is read after it.
        for callback in (self._settings, MetricsFile(self.run_folder), self.watch, self._throughput):
            self.add_callback(callback)
        self.add_callback(RiseAlarm(self.run_folder, data.plan, config))
        if config.attn_implementation and fast.packed:
            self.add_callback(NamedAttentionProbe(self, data.plan.seq_length, config.attn_implementation))
        if "wandb" in args.report_to:
            self.remove_callback(WandbCallback)
            self.add_callback(WandbLog(data.plan.languages))
        if self.user_optimizer:
            self.add_callback(self.user_optimizer)
        if callbacks:  # they expect a tokenizer of transformers, which ours is not
            self.callback_handler.processing_class = data.tokenizer.load(config.trust_remote_code)

    def create_optimizer(self, model: torch.nn.Module | None = None) -> Optimizer:
        """Return the config's optimizer, or an empty stand-in for a user's, which needs the weights to be sharded."""
        if self.user_optimizer:
            self.optimizer: Optimizer = torch.optim.SGD([{"params": []}])
        elif self._own_optimizer:
            self.optimizer = self._own_optimizer.build(self.model, self.args, self._pretrained)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        """Finish the set-up. The Trainer calls this once it has sharded the model and restored the callbacks."""
        if self.accelerator.is_fsdp2:
            self._loaded.fill(self.args, isinstance(self.accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy))
        if self.user_callbacks:
            self.add_callback(CallbackRequests(can_validate=not self.eval_dataset.is_empty))
            for each in self.callback_handler.callbacks:
                if isinstance(each, ExportableState):  # the Trainer could not save one that the checkpoint lacks
                    self.state.stateful_callbacks.setdefault(type(each).__name__, each.state())
        if self.user_optimizer:
            built = self.user_optimizer.build(self.model)
            self.optimizer = self.accelerator.prepare_optimizer(built, device_placement=False)
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if not self.user_optimizer:
            self._settings.remember(optimizer or self.optimizer)
        return scheduler

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], Tensor]:
        """Return this rank's micro-batches of a step, and the number of targets in the whole global batch.

        Each holds the inputs of its forward `passes`, which are several if the documents have to be unpacked. The
        Trainer counts its `input_ids`.
        """
        start = time.perf_counter()
        try:
            batches, fault = [next(epoch_iterator) for _ in range(num_batches)], ""
        except UserError as error:
            batches, fault = [], str(error)
        waited = time.perf_counter() - start
        own = sum(int((batch["shift_labels"] != IGNORED).sum()) for batch in batches)  # on the host
        # The device is idle here, since the last step has waited for it.
        sums = self.accelerator.reduce(torch.tensor([own, bool(fault), *self.saves.flags()], device=device), "sum")
        all_targets, faults, writing, failed, save_is_due = sums.tolist()
        if faults:
            raise DataFault(next(filter(None, gather_object([fault]))))
        self.saves.go_on(writing, failed)
        if save_is_due and not (writing or self.watch.is_saved(self.state)):
            self.save_checkpoint(interim=True)
        if not (all_targets or self._lacked_targets):
            self._lacked_targets = True
            logger.warning("step %d has no targets, because all its tokens are masked", self.state.global_step + 1)
        targets = sums[0].clamp(min=1)
        self.loader.begin_step()
        work = (tokens_and_pairs(batch, padded=self.loader.plan.packing == "pad") for batch in batches)
        self._throughput.add(waited, *map(sum, zip(*work, strict=True)))
        if self._regulariser:
            self._regulariser.begin_step(self.state.global_step, self.optimizer.param_groups[0])
        passes = forward_passes(batches, self.accelerator, self.fast, self._teacher, self._regulariser)
        self.watch.step = step = Step([each for group in passes for each in group], targets)
        if self._balance:
            with self.fast.running(), self.compute_loss_context_manager():
                self._balance.begin_step(self.model_wrapped, step.passes[1:])
        inputs = [{"input_ids": each["input_ids"], "passes": own} for each, own in zip(batches, passes, strict=True)]
        return inputs, targets

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = 1) -> Any:
        """Return this micro-batch's share of the step's mean loss.

        DDP averages gradients over the ranks, so the share is multiplied by the world size.
        """
        outputs = {"nll": sum(self._summed_loss(model, each) for each in inputs["passes"])}
        loss = outputs["nll"] / num_items_in_batch * self.args.world_size
        return (loss, outputs) if return_outputs else loss

    def _summed_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if self._balance is None:
            return model(**inputs)["nll"]
        output = model(**inputs, output_router_logits=True)
        return output["nll"] + self._balance.summed_loss(output["router_logits"], inputs["shift_labels"])

    def training_step(self, *args: object, **kwargs: object) -> Tensor:
        with self.fast.running():
            loss = super().training_step(*args, **kwargs)
        if not self._described:
            self._described = True
            logger.info("%s", self.fast.describe())
            release_free_memory()  # that the probes and the first use of the tokenizer have left
        self.watch.add_loss(loss)
        if self.state.global_step < self._rows_only_steps:
            for weight in self._held_back:  # clipping and the optimizer pass over a weight with no gradient
                weight.grad = None
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the token counts and the speed to a log of training, with a mean loss that spans launches.

        With that of a validation, save its samples and the scores of its items.
        """
        if "loss" in logs:
            logs["loss"] = self.watch.take_mean_loss()
            logs |= token_counts(self.loader.plan, self.loader.gather_cursor()) | self._throughput.read(self.args)
            logs |= {"skipped_steps": self.spikes.skipped} if self.spikes.enabled else {}
        elif "eval_runtime" in logs and self.args.process_index == 0:
            save_item_scores(self.run_folder, self.state.global_step, self.scores)
            add_samples(self.run_folder, self.samples)
        super().log(logs, start_time)
        # Each checkpoint saves the history as JSON. With many languages, only metrics.jsonl has their own figures.
        entry = finite(self.state.log_history[-1])
        self.state.log_history[-1] = {key: value for key, value in entry.items() if key not in self._unsaved_keys}

    def before_update(self, gradient_norm: Tensor | float) -> None:
        """Drop the gradient if it is a spike. An optimizer passes over weights that have none.

        Otherwise decay the weights, if repeats call for that.
        """
        if self.spikes.enabled and self.spikes.is_spike(self.state.global_step, float(gradient_norm)):
            self.model.zero_grad()
        elif self._regulariser:
            self._regulariser.decay_weights()
