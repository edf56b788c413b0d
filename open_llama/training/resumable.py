"""The Trainer that stops, saves checkpoints which resume exactly, and ends a run with its final model."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from transformers import (
    PreTrainedModel,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer import TRAINING_ARGS_NAME

from open_llama.checkpoints.checkpoint import STAGING, STATE_FILE, UnloggedProgress, commit, rotate
from open_llama.checkpoints.folder import RunFolder
from open_llama.compat import TrainerHooks
from open_llama.config.schema import Config
from open_llama.data.cursor import Cursor
from open_llama.errors import UserError
from open_llama.evaluation.metrics_file import METRICS_FILE
from open_llama.run_data import RunData
from open_llama.storage import sync
from open_llama.training.divergence import Divergence, Step
from open_llama.training.fast_path import FastPath
from open_llama.training.launch import flattens_weights
from open_llama.training.logs import (
    WandbLog,
)
from open_llama.training.optimizer_state import (
    OptimizerFactory,
    UserOptimizer,
    load_state,
    needs_our_loading,
    save_state,
)
from open_llama.training.rank_loader import RankLoader
from open_llama.training.saving import Saves
from open_llama.training.scoring import ScoringTrainer
from open_llama.training.spikes import GradientSpikes
from open_llama.training.stops import (
    DataFault,
    EvaluationInterrupted,
    StepWatch,
    Stopped,
    StopRequests,
)
from open_llama.training.weights import SaveAt, save_final_model, write_card


class ResumableTrainer(TrainerHooks, ScoringTrainer):
    """A Trainer that takes the plan's rows from the cursor `start` on. Its subclass says what a step does with them."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: Config,
        args: TrainingArguments,
        data: RunData,
        fast: FastPath,
        start: Cursor,
        requests: StopRequests,
        unlogged: UnloggedProgress,
        callbacks: Sequence[TrainerCallback],
        optimizer: OptimizerFactory | None,
    ) -> None:
        super().__init__(model, args, data.validation, data.plan.languages, fast, data.tokenizer.encode, callbacks)
        self.processing_class = data.tokenizer  # saved with every model
        self.run_folder, self._adapter_base = Path(args.output_dir), getattr(model, "adapter_base", None)
        self.loader = RankLoader(data.batches, start, args)
        starts = {stage.start_step for stage in data.plan.stages}
        self.spikes = GradientSpikes(config.training.skip_gradient_spikes, starts)
        self.user_optimizer = UserOptimizer(optimizer) if optimizer else None
        self.user_callbacks = tuple(each if isinstance(each, type) else type(each) for each in callbacks)
        self._decay_start = config.training.decay_start
        if self._decay_start and args.save_strategy != "no":
            self.add_callback(SaveAt(self._decay_start))
        self.saves = Saves(args, config.training.save_minutes)
        self.after_saves: list[Callable[[Path], object]] = []  # each gets a checkpoint, in the thread that wrote it
        divergence = Divergence(data.tokenizer.size, self._loss_on)
        self.watch = StepWatch(self.loader, requests, unlogged, divergence, self.saves)

    def train_to_the_end(self, checkpoint: str | None) -> None:
        """Train, and save the final model. Raise `Stopped` if the run was asked to stop before that."""
        if checkpoint:
            self.spikes.load(Path(checkpoint))
        with ExitStack() as closing:
            closing.callback(self.loader.close)
            closing.push(self.saves.leave)
            for wandb in (each for each in self.callback_handler.callbacks if isinstance(each, WandbLog)):
                closing.push(partial(_close_wandb, wandb))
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
                handler.callbacks = [each for each in handler.callbacks if type(each) in self.user_callbacks]
                handler.on_train_end(self.args, self.state, self.control)
                self.watch.raise_if_stopped(self.state)
            save_final_model(self.args, self.loader.gather_cursor(), self.save_model)

    def _after_saving(self, fault: DataFault) -> UserError:
        """Save the last whole step, and return the error that ends the launch."""
        if not self.watch.is_saved(self.state):
            self.save_checkpoint()
        self.saves.wait()
        if self.args.process_index == 0:
            RunFolder(self.run_folder).plan().after_fault(str(fault)).save(self.run_folder)
        self.accelerator.wait_for_everyone()  # the launcher kills all ranks once one has ended
        saved = f". Step {self.state.global_step} is saved, and the run goes on from there once this is mended"
        return DataFault(f"{fault}{saved if self.state.global_step else ''}")

    def get_train_dataloader(self) -> RankLoader:
        return self.loader

    def get_resumed_dataloader(self, dataloader: RankLoader, num_batches: int) -> RankLoader:
        return dataloader  # it begins at the cursor, so there is nothing to replay

    @torch.no_grad()
    def _loss_on(self, step: Step) -> float:
        """Return the mean loss of the weights as they are now on the rows of a step. Every rank must call this."""
        model = self.model_wrapped.eval()
        with self.fast.running(), self.compute_loss_context_manager():
            nll = sum(model(**each)["nll"].sum() for each in step.passes)
        return float(self.accelerator.reduce(nll, reduction="sum") / step.targets)

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        """Evaluate without advancing the random state, so that a resumed run gets the same dropout masks."""
        with torch.random.fork_rng(devices=[]):
            return super().evaluate(*args, **kwargs)

    def save_model(self, output_dir: str, *_: object, **of_a_checkpoint: object) -> None:
        """Save the model with the cursor and, for an adapter, the record of its base.

        A checkpoint's weights are written later, except for an adapter, which is small, and under DeepSpeed or FSDP 1.
        """
        cursor, folder = self.loader.gather_cursor(), Path(output_dir)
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

    def staging_folder(self) -> Path:
        """Return where the Trainer is to write checkpoints. There it finds none of ours to delete."""
        return self.run_folder / STAGING

    @contextmanager
    def saving_checkpoint(self, interim: bool) -> Iterator[None]:
        """Make the checkpoint that the Trainer begins in this block appear whole, and then remove old ones."""
        args, state, step, unlogged = self.args, self.state, self.state.global_step, self.watch.unlogged
        self.saves.wait()
        self.watch.check_weights(args, state, self.model)
        spoilt, best, staged = (
            self.watch.is_spoilt(state),
            self._best_checkpoint(),
            self.run_folder / STAGING / f"checkpoint-{step}",
        )

        def finish() -> None:
            if staged.exists():
                write_card(staged, self.run_folder, step)
                if args.process_index == 0:
                    sync(self.run_folder / METRICS_FILE)
                newest = commit(staged, args.world_size, unlogged, spoilt, interim)
                rotate(newest, args.save_total_limit, best, spared_step=self._decay_start)
                for use in () if interim else self.after_saves:
                    use(newest)

        with self.saves.saving(staged.name, self.model, finish, sharded=self.accelerator.is_fsdp2):
            yield
            state.best_model_checkpoint = best and str(best)
            if args.should_save:
                state.save_to_json(str(staged / STATE_FILE))
                self.spikes.save(staged)
        if not interim and any(map(_may_read_checkpoints, self.callback_handler.callbacks)):
            self.saves.wait()

    def _best_checkpoint(self) -> Path | None:
        """Return the best checkpoint so far, if any. It is found by its step, since the run folder may have moved."""
        state = self.state
        for name in (f"checkpoint-{state.best_global_step}", Path(state.best_model_checkpoint or "").name):
            if name and (name == f"checkpoint-{state.global_step}" or (self.run_folder / name).exists()):
                return self.run_folder / name
        return None

    def save_optimizer(self, folder: Path) -> bool:
        """Have the optimizer's state written. Return False to leave it to the Trainer, under DeepSpeed or FSDP 1."""
        if flattens_weights(self.args):
            return False
        layouts = save_state(self.optimizer, self.lr_scheduler, folder, self.args, self.saves)
        if self.user_optimizer and self.args.should_save:
            self.user_optimizer.save(folder, layouts)
        return True

    def load_optimizer(self, checkpoint: Path) -> bool:
        """Load a user's optimizer, or one that FSDP2 has sharded. Return False to leave it to the Trainer."""
        if self.user_optimizer:
            self.user_optimizer.load(self.optimizer, self.lr_scheduler, checkpoint)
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
        self.watch.raise_if_stopped(self.state)
        self.watch.check_final_model(self.args, self.state, self.model)


def _close_wandb(wandb: WandbLog, error: type[BaseException] | None, *_: object) -> None:
    wandb.close(failed=error not in (None, Stopped))


def _may_read_checkpoints(callback: TrainerCallback) -> bool:
    """Return whether this is a user's or a service's callback with an `on_save`, which expects the files."""
    if isinstance(callback, WandbLog):
        return os.environ.get("WANDB_LOG_MODEL") == "checkpoint"
    is_ours = type(callback).__module__.startswith("open_llama.")
    return not is_ours and type(callback).on_save is not TrainerCallback.on_save


class _Finished(Exception):
    """Raised to leave the Trainer before its loop, which always takes at least one step."""
