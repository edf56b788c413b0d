"""The Trainer with our rows, loss, scores and checkpoints. Its training loop is the stock one."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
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
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState

from open_llama.checkpoints.checkpoint import STAGING, STATE_FILE, UnloggedProgress, commit, rotate
from open_llama.checkpoints.folder import RunFolder
from open_llama.compat import TrainerHooks
from open_llama.config.schema import SOURCE, Config
from open_llama.console import MANY
from open_llama.data.cursor import Cursor
from open_llama.data.documents import IGNORED
from open_llama.errors import UserError
from open_llama.evaluation.metrics import language_keys
from open_llama.evaluation.metrics_file import METRICS_FILE
from open_llama.evaluation.results import add_samples, save_item_scores
from open_llama.loader import Batch
from open_llama.model.balance import ExpertBalance
from open_llama.model.frozen import release_free_memory
from open_llama.model.lora import weights_besides_embeddings
from open_llama.model.probes import ModelFlops
from open_llama.run_data import RunData
from open_llama.storage import finite, sync
from open_llama.training.alarm import RiseAlarm
from open_llama.training.divergence import Divergence, Step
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
    UserOptimizer,
    load_state,
    needs_our_loading,
    save_state,
)
from open_llama.training.optimizers import own_optimizer
from open_llama.training.rank_loader import RankLoader
from open_llama.training.repeats import RepeatRegulariser
from open_llama.training.saving import Saves
from open_llama.training.scoring import ScoringTrainer
from open_llama.training.spikes import GradientSpikes
from open_llama.training.stops import (
    CallbackRequests,
    DataFault,
    EvaluationInterrupted,
    StepWatch,
    Stopped,
    StopRequests,
)
from open_llama.training.teacher import Teacher
from open_llama.training.unpacking import documents_by_length, empty_group
from open_llama.training.weights import LoadedModel, SaveAt, save_final_model, write_card

logger = logging.getLogger(__name__)


class MixtureTrainer(TrainerHooks, ScoringTrainer):
    """A Trainer that trains on the plan's rows from the cursor `start` on, and saves checkpoints that resume them."""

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
        set_wrapper_defaults(args, loaded.traits.unused_weights)
        self._teacher = Teacher(config, args, data, loaded) if config.teacher_weights else None
        unpacks = loaded.traits.unpacks or bool(self._teacher and self._teacher.traits.unpacks)
        fast = FastPath(model, replace(loaded.traits, unpacks=unpacks), config, args, data.plan.packs_documents)
        find_peak = partial(peak_flops, args.device, matmul_dtype(args))
        self._throughput = Throughput(data.plan, ModelFlops.of(model), find_peak)
        self._balance = ExpertBalance.of(model, by_default=data.plan.balances_experts)
        super().__init__(model, args, data.validation, data.plan.languages, fast, data.tokenizer.encode, callbacks)
        if self.is_fsdp_enabled:
            configure_fsdp(self.accelerator.state.fsdp_plugin)
            logger.info("the model is sharded by FSDP")
        self.processing_class = data.tokenizer  # saved with every model
        self._run = Path(args.output_dir)
        series = [*data.plan.languages, *(SOURCE + each.name for each in data.plan.sources_with_company)]
        self._unsaved_keys = language_keys(series if len(series) > MANY else ())
        self._adapter_base = getattr(model, "adapter_base", None)
        self._rows_only_steps = config.lora.rows_only_steps if config.lora else 0
        self._loaded, self._described, self._lacked_targets = loaded, False, False
        self._held_back = weights_besides_embeddings(model) if self._rows_only_steps else []
        regularises = data.plan.mixture_plan(args.max_steps, config).regularised
        decays = not (optimizer or flattens_weights(args))
        self._regulariser = RepeatRegulariser(model, config, args, data.plan, decays) if regularises else None
        self._loader = RankLoader(data.batches, start, args)
        starts = {stage.start_step for stage in data.plan.stages}
        self._spikes = GradientSpikes(config.training.skip_gradient_spikes, starts)
        self._decay_start = config.training.decay_start
        if self._decay_start and args.save_strategy != "no":
            self.add_callback(SaveAt(self._decay_start))
        self._own_optimizer, self._pretrained = own_optimizer(config.training), isinstance(config.model, str)
        self._settings = ConfiguredSettings(self._own_optimizer.title if self._own_optimizer else args.optim.value)
        self.saves = Saves(args, config.training.save_minutes)
        self.after_saves: list[Callable[[Path], object]] = []  # each gets a checkpoint, in the thread that wrote it
        divergence = Divergence(data.tokenizer.size, self._loss_on)
        self._watch = StepWatch(self._loader, requests, unlogged, divergence, self.saves)
        # The watch waits for the device, so the clock is read after it.
        for callback in (self._settings, MetricsFile(self._run), self._watch, self._throughput):
            self.add_callback(callback)
        self.add_callback(RiseAlarm(self._run, data.plan, config))
        if config.attn_implementation and fast.packed:
            self.add_callback(NamedAttentionProbe(self, data.plan.seq_length, config.attn_implementation))
        self._wandb_log = None
        if "wandb" in args.report_to:
            self.remove_callback(WandbCallback)
            self._wandb_log = WandbLog(data.plan.languages)
            self.add_callback(self._wandb_log)
        self._user_optimizer = UserOptimizer(optimizer) if optimizer else None
        if self._user_optimizer:
            self.add_callback(self._user_optimizer)
        self._user_callbacks = tuple(each if isinstance(each, type) else type(each) for each in callbacks)
        if callbacks:  # they expect a tokenizer of transformers, which ours is not
            self.callback_handler.processing_class = data.tokenizer.load(config.trust_remote_code)

    def train_to_the_end(self, checkpoint: str | None) -> None:
        """Train, and save the final model. Raise `Stopped` if the run was asked to stop before that."""
        if checkpoint:
            self._spikes.load(Path(checkpoint))
        with ExitStack() as closing:
            closing.callback(self._loader.close)
            closing.push(self.saves.leave)
            if wandb := self._wandb_log:
                closing.push(lambda kind, *_: wandb.close(failed=kind not in (None, Stopped)))
            try:
                self.train(resume_from_checkpoint=checkpoint)
            except DataFault as fault:
                raise self._after_saving(fault) from None
            except (_Finished, Stopped, EvaluationInterrupted) as ending:
                if isinstance(ending, EvaluationInterrupted):
                    self.save_checkpoint()
                self.saves.wait()
                # The Trainer did not reach its end. Tell the user's callbacks, and no service in `report_to`.
                handler = self.callback_handler
                handler.callbacks = [each for each in handler.callbacks if type(each) in self._user_callbacks]
                handler.on_train_end(self.args, self.state, self.control)
                self._watch.raise_if_stopped(self.state)
            save_final_model(self.args, self._loader.gather_cursor(), self.save_model)

    def _after_saving(self, fault: DataFault) -> UserError:
        """Save the last whole step, and return the error that ends the launch."""
        if not self._watch.is_saved(self.state):
            self.save_checkpoint()
        self.saves.wait()
        if self.args.process_index == 0:
            RunFolder(self._run).plan().after_fault(str(fault)).save(self._run)
        self.accelerator.wait_for_everyone()  # the launcher kills all ranks once one has ended
        saved = f". Step {self.state.global_step} is saved, and the run goes on from there once this is mended"
        return DataFault(f"{fault}{saved if self.state.global_step else ''}")

    def create_optimizer(self, model: torch.nn.Module | None = None) -> Optimizer:
        """Return the config's optimizer, or an empty stand-in for a user's, which needs the weights to be sharded."""
        if self._user_optimizer:
            self.optimizer: Optimizer = torch.optim.SGD([{"params": []}])
        elif self._own_optimizer:
            self.optimizer = self._own_optimizer.build(self.model, self.args, self._pretrained)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        """Finish the set-up. The Trainer calls this once it has sharded the model and restored the callbacks."""
        if self.accelerator.is_fsdp2:
            self._loaded.fill(self.args, isinstance(self.accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy))
        if self._user_callbacks:
            self.add_callback(CallbackRequests(can_validate=not self.eval_dataset.is_empty))
            for each in self.callback_handler.callbacks:
                if isinstance(each, ExportableState):  # the Trainer could not save one that the checkpoint lacks
                    self.state.stateful_callbacks.setdefault(type(each).__name__, each.state())
        if self._user_optimizer:
            built = self._user_optimizer.build(self.model)
            self.optimizer = self.accelerator.prepare_optimizer(built, device_placement=False)
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if not self._user_optimizer:
            self._settings.remember(optimizer or self.optimizer)
        return scheduler

    def get_train_dataloader(self) -> RankLoader:
        return self._loader

    def get_resumed_dataloader(self, dataloader: RankLoader, num_batches: int) -> RankLoader:
        return dataloader  # it begins at the cursor, so there is nothing to replay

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
        if save_is_due and not (writing or self._watch.is_saved(self.state)):
            self.save_checkpoint(interim=True)
        if not (all_targets or self._lacked_targets):
            self._lacked_targets = True
            logger.warning("step %d has no targets, because all its tokens are masked", self.state.global_step + 1)
        targets = sums[0].clamp(min=1)
        self._loader.begin_step()
        work = (tokens_and_pairs(batch, padded=self._loader.plan.packing == "pad") for batch in batches)
        self._throughput.add(waited, *map(sum, zip(*work, strict=True)))
        if self._regulariser:
            self._regulariser.begin_step(self.state.global_step, self.optimizer.param_groups[0])
        groups = self._unpacked(batches, device) if self.fast.unpacks else [[each] for each in batches]
        passes = [list(map(self._pass_on_device, each)) for each in groups]
        self._watch.step = step = Step([each for group in passes for each in group], targets)
        if self._balance:
            with self.fast.running(), self.compute_loss_context_manager():
                self._balance.begin_step(self.model_wrapped, step.passes[1:])
        inputs = [{"input_ids": each["input_ids"], "passes": own} for each, own in zip(batches, passes, strict=True)]
        return inputs, targets

    def _pass_on_device(self, batch: Batch) -> dict[str, Any]:
        """Return the inputs of one forward pass, with the teacher's lesson and the noise if its rows have those."""
        origin, batch = batch["origin"], {key: each for key, each in batch.items() if key != "origin"}
        lesson = self._teacher and self._teacher.lesson(batch, origin[:, 0])
        extras = {"lesson": lesson, "noise": self._regulariser and self._regulariser.noise(batch, origin)}
        return self.fast.on_device(batch) | {key: each for key, each in extras.items() if each}

    def _unpacked(self, batches: list[Batch], device: torch.device) -> list[list[Batch]]:
        passes = list(map(documents_by_length, batches))
        counts = self.accelerator.gather(torch.tensor([list(map(len, passes))], device=device)).amax(0).tolist()
        return [each + [empty_group()] * (count - len(each)) for each, count in zip(passes, counts, strict=True)]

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

    @torch.no_grad()
    def _loss_on(self, step: Step) -> float:
        """Return the mean loss of the weights as they are now on the rows of a step. Every rank must call this."""
        model = self.model_wrapped.eval()
        with self.fast.running(), self.compute_loss_context_manager():
            nll = sum(model(**each)["nll"].sum() for each in step.passes)
        return float(self.accelerator.reduce(nll, reduction="sum") / step.targets)

    def training_step(self, *args: object, **kwargs: object) -> Tensor:
        with self.fast.running():
            loss = super().training_step(*args, **kwargs)
        if not self._described:
            self._described = True
            logger.info("%s", self.fast.describe())
            release_free_memory()  # that the probes and the first use of the tokenizer have left
        self._watch.add_loss(loss)
        if self.state.global_step < self._rows_only_steps:
            for weight in self._held_back:  # clipping and the optimizer pass over a weight with no gradient
                weight.grad = None
        return loss

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        """Evaluate without advancing the random state, so that a resumed run gets the same dropout masks."""
        with torch.random.fork_rng(devices=[]):
            return super().evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the token counts and the speed to a log of training, with a mean loss that spans launches.

        With that of a validation, save its samples and the scores of its items.
        """
        if "loss" in logs:
            logs["loss"] = self._watch.take_mean_loss()
            logs |= token_counts(self._loader.plan, self._loader.gather_cursor()) | self._throughput.read(self.args)
            logs |= {"skipped_steps": self._spikes.skipped} if self._spikes.enabled else {}
        elif "eval_runtime" in logs and self.args.process_index == 0:
            save_item_scores(self._run, self.state.global_step, self.scores)
            add_samples(self._run, self.samples)
        super().log(logs, start_time)
        # Each checkpoint saves the history as JSON. With many languages, only metrics.jsonl has their own figures.
        entry = finite(self.state.log_history[-1])
        self.state.log_history[-1] = {key: value for key, value in entry.items() if key not in self._unsaved_keys}

    def save_model(self, output_dir: str, *_: object, **of_a_checkpoint: object) -> None:
        """Save the model with the cursor and, for an adapter, the record of its base.

        A checkpoint's weights are written later, except for an adapter, which is small, and under DeepSpeed or FSDP 1.
        """
        cursor, folder = self._loader.gather_cursor(), Path(output_dir)
        if self._adapter_base or flattens_weights(self.args) or not of_a_checkpoint:
            super().save_model(output_dir, **of_a_checkpoint)
        else:
            self.saves.add_model(self.accelerator.unwrap_model(self.model, keep_torch_compile=False), folder)
            if self.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                self.processing_class.save_pretrained(output_dir)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.should_save:
            for record in filter(None, (self._adapter_base, cursor)):
                record.save(folder)

    # The Trainer has no public hooks for what follows, so `TrainerHooks` calls these from its private methods.

    def before_update(self, gradient_norm: Tensor | float) -> None:
        """Drop the gradient if it is a spike. An optimizer passes over weights that have none.

        Otherwise decay the weights, if repeats call for that.
        """
        if self._spikes.enabled and self._spikes.is_spike(self.state.global_step, float(gradient_norm)):
            self.model.zero_grad()
        elif self._regulariser:
            self._regulariser.decay_weights()

    def staging_folder(self) -> Path:
        """Return where the Trainer is to write checkpoints. There it finds none of ours to delete."""
        return self._run / STAGING

    @contextmanager
    def saving_checkpoint(self, interim: bool) -> Iterator[None]:
        """Make the checkpoint that the Trainer begins in this block appear whole, and then remove old ones."""
        args, state, step, unlogged = self.args, self.state, self.state.global_step, self._watch.unlogged
        self.saves.wait()
        self._watch.check_weights(args, state, self.model)
        spoilt, best, staged = (
            self._watch.is_spoilt(state),
            self._best_checkpoint(),
            self._run / STAGING / f"checkpoint-{step}",
        )

        def finish() -> None:
            if staged.exists():
                write_card(staged, self._run, step)
                if args.process_index == 0:
                    sync(self._run / METRICS_FILE)
                newest = commit(staged, args.world_size, unlogged, spoilt, interim)
                rotate(newest, args.save_total_limit, best, spared_step=self._decay_start)
                for use in () if interim else self.after_saves:
                    use(newest)

        with self.saves.saving(staged.name, self.model, finish, sharded=self.accelerator.is_fsdp2):
            yield
            state.best_model_checkpoint = best and str(best)
            if args.should_save:
                state.save_to_json(str(staged / STATE_FILE))
                self._spikes.save(staged)
        if not interim and any(map(_may_read_checkpoints, self.callback_handler.callbacks)):
            self.saves.wait()

    def _best_checkpoint(self) -> Path | None:
        """Return the best checkpoint so far, if any. It is found by its step, since the run folder may have moved."""
        state = self.state
        for name in (f"checkpoint-{state.best_global_step}", Path(state.best_model_checkpoint or "").name):
            if name and (name == f"checkpoint-{state.global_step}" or (self._run / name).exists()):
                return self._run / name
        return None

    def save_optimizer(self, folder: Path) -> bool:
        """Have the optimizer's state written. Return False to leave it to the Trainer, under DeepSpeed or FSDP 1."""
        if flattens_weights(self.args):
            return False
        layouts = save_state(self.optimizer, self.lr_scheduler, folder, self.args, self.saves)
        if self._user_optimizer and self.args.should_save:
            self._user_optimizer.save(folder, layouts)
        return True

    def load_optimizer(self, checkpoint: Path) -> bool:
        """Load a user's optimizer, or one that FSDP2 has sharded. Return False to leave it to the Trainer."""
        if self._user_optimizer:
            self._user_optimizer.load(self.optimizer, self.lr_scheduler, checkpoint)
        elif needs_our_loading(checkpoint, self.accelerator.is_fsdp2):
            load_state(self.optimizer, self.lr_scheduler, checkpoint, layouts={})
        else:
            return False
        return True

    def after_deferred_validation(self, is_best: bool) -> None:
        """End the run if the validation that opened this launch was all that it lacked, or made a callback stop it."""
        if self.state.global_step == self.state.max_steps or self.control.should_training_stop:
            if is_best:  # the last checkpoint says which one the final model is copied from
                self.save_checkpoint()
            raise _Finished

    def after_last_step(self) -> None:
        """Raise if the loop was left for a request to stop, or if the weights must not become the final model."""
        self.saves.wait()
        self._watch.raise_if_stopped(self.state)
        self._watch.check_final_model(self.args, self.state, self.model)


def _may_read_checkpoints(callback: TrainerCallback) -> bool:
    """Return whether this is a user's or a service's callback with an `on_save`, which expects the files."""
    if isinstance(callback, WandbLog):
        return os.environ.get("WANDB_LOG_MODEL") == "checkpoint"
    is_ours = type(callback).__module__.startswith("open_llama.")
    return not is_ours and type(callback).on_save is not TrainerCallback.on_save


class _Finished(Exception):
    """Raised to leave the Trainer before its loop, which always takes at least one step."""
