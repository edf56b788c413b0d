"""Move a run's weights between the ranks, the disk and the Hub: load them, save them whole, and push them."""

import logging
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from open_llama.checkpoints.checkpoint import clear_staging, commit_final, copy_model, is_spoilt
from open_llama.checkpoints.damage import damaged_model_files, verify_model
from open_llama.checkpoints.folder import RunFolder
from open_llama.checkpoints.history import HISTORY_FILE, save_history
from open_llama.checkpoints.hub.repository import Repository
from open_llama.checkpoints.hub.snapshots import checkpoint_snapshot, final_snapshot
from open_llama.checkpoints.hub.uploads import FREE_PRIVATE_BYTES, ExpectedSize, Uploads
from open_llama.checkpoints.model_card import CARD_FILE, is_users_card, run_card
from open_llama.checkpoints.origin import INHERITED_FILES, ORIGIN_FILE
from open_llama.config.schema import Config
from open_llama.config.training_fields import Training
from open_llama.data.cursor import Cursor
from open_llama.errors import UserError, as_user_error, is_transient
from open_llama.model.frozen import release_free_memory
from open_llama.model.saved import auto_class
from open_llama.training.fast_path import ModelTraits
from open_llama.training.launch import flattens_weights, from_first_rank, shards_by_fsdp2, validations_and_saves
from open_llama.training.saving import on_saving_ranks, staging

logger = logging.getLogger(__name__)

_ALIGNMENT = 64  # bytes, as torch allocates


@dataclass(frozen=True)
class LoadedModel:
    """A model and what the probes found out about it.

    On several ranks its parameters are on the meta device, and rank 0 keeps their values in `weights` until `fill`.
    """

    model: PreTrainedModel
    traits: ModelTraits
    weights: list[Tensor] = field(default_factory=list)

    def fill(self, args: TrainingArguments, offloaded: bool = False) -> None:
        """Give every rank each weight or, once FSDP2 has sharded the model, its part. Rank 0 frees them as it goes.

        Accelerate's `cpu_ram_efficient_loading` would keep the whole copy to the end, and send all of it to each rank.
        """
        for parameter in (each for each in self.model.parameters() if each.is_meta):
            if args.process_index == 0:
                part = _aligned(self.weights.pop(0).to(args.device).contiguous())
            else:
                part = torch.empty(parameter.shape, dtype=parameter.dtype, device=args.device)
            if isinstance(parameter, DTensor):
                part = distribute_tensor(part, parameter.device_mesh, parameter.placements)
                part = part.cpu() if offloaded else part
            else:
                torch.distributed.broadcast(part, 0)
            # In place, because the optimizer and FSDP hold this very object.
            torch.utils.swap_tensors(parameter, nn.Parameter(part, parameter.requires_grad))


def _aligned(weight: Tensor) -> Tensor:
    """A weight that is mapped from its file is aligned by chance, and a CPU's kernels would round otherwise for it."""
    return weight.clone() if weight.data_ptr() % _ALIGNMENT else weight


def load_for_training(
    load: Callable[[], PreTrainedModel], config: Config, args: TrainingArguments, packed: bool
) -> LoadedModel:
    """Call `load` and probe the model on rank 0, so that no other holds it in host memory.

    Every rank loads for itself under DeepSpeed and FSDP 1, and under LoRA, whose base goes straight to the device.
    """

    def probed() -> LoadedModel:
        model = load()
        return LoadedModel(model, ModelTraits.of(model, config.data.seq_length, packed))

    release_free_memory()  # checking a large tokenizer leaves hundreds of megabytes
    if args.world_size == 1 or config.lora or flattens_weights(args):
        loaded = probed()
        for weight in loaded.model.parameters() if args.device.type == "cpu" else ():
            if weight.requires_grad:
                weight.data = _aligned(weight.data)
        return loaded
    own: list[LoadedModel] = []

    def outline() -> tuple[ModelTraits, _Outline]:
        own.append(probed())
        own[0].weights.extend(parameter.detach() for parameter in own[0].model.parameters())
        return own[0].traits, _Outline.of(own[0].model)

    traits, found = from_first_rank(args, outline)
    loaded = own[0] if own else LoadedModel(found.build(config.trust_remote_code), traits)
    found.put_into(loaded.model)
    if not shards_by_fsdp2(args):
        loaded.fill(args)
    return loaded


@dataclass(frozen=True)
class _Outline:
    """A model without the values of its parameters. Tied parameters stay one object, also after pickling."""

    config: PreTrainedConfig
    generation_config: GenerationConfig
    tensors: dict[str, Tensor]  # parameters on the meta device, and real buffers

    @classmethod
    def of(cls, model: PreTrainedModel) -> "_Outline":
        empty = {each: nn.Parameter(each.to("meta"), each.requires_grad) for each in model.parameters()}
        parameters = {name: empty[each] for name, each in model.named_parameters(remove_duplicate=False)}
        return cls(
            model.config, model.generation_config, parameters | dict(model.named_buffers(remove_duplicate=False))
        )

    def build(self, trust_remote_code: bool) -> PreTrainedModel:
        with torch.device("meta"):
            model = auto_class(self.config, whole=True).from_config(self.config, trust_remote_code=trust_remote_code)
        model.generation_config = self.generation_config
        return model

    def put_into(self, model: PreTrainedModel) -> None:
        for name, tensor in self.tensors.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)


def save_final_model(args: TrainingArguments, cursor: Cursor, save: Callable[[str], None] | None) -> None:
    """Put the final model into the run folder, as a copy of the last checkpoint's model or of the best one's.

    Where there is no such checkpoint, `save` writes the model. Every rank must call this.
    """
    run = Path(args.output_dir)
    source = RunFolder(run).source_of_final_model(cursor.step, args.load_best_model_at_end)
    with staging(args, "the final model") as folder:
        staged = folder / "final"
        if source is None and save:
            save(str(staged))

        def finish() -> None:
            if source:
                verify_model(source, "the final model")
                copy_model(source, staged)
            if staged.exists():
                cursor.save(staged)
                write_card(staged, run, Cursor.load(source).step if source else cursor.step)
                if is_users_card(run):
                    (staged / CARD_FILE).unlink()
                for name in (name for name in INHERITED_FILES if name != ORIGIN_FILE and (run / name).exists()):
                    (staged / name).unlink(missing_ok=True)  # the user may have put a licence of their own there
                for name in damaged_model_files(run) if RunFolder(run).has_final_model() else ():
                    (run / name).replace(run / f"{name}.damaged")  # it may be its owner's edit after all
                commit_final(staged, run, source)
            clear_staging(run)

        on_saving_ranks(args, finish)


def write_card(folder: Path, run: Path, step: int) -> None:
    """Write the model card for the run at this step into `folder`, and its history unless that is there."""
    if not (folder / HISTORY_FILE).exists():
        save_history(folder, RunFolder(run).history(Cursor.load(folder)))
    (folder / CARD_FILE).write_text(run_card(run, step, None, folder), encoding="utf-8")


class SaveAt(TrainerCallback):
    """Has a checkpoint saved after one step, whatever `save_steps` is."""

    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save = control.should_save or state.global_step == self._step


class ForgetBest(TrainerCallback):
    """Starts the search for the best checkpoint anew, in a run that resumes with another metric for it."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None


class HubPush(TrainerCallback):
    """Pushes each checkpoint and the final model to the Hub in the background. Only rank 0 has one."""

    def __init__(self, training: Training, run: Path, begun: bool) -> None:
        """Fail early on bad credentials. A run that has `begun` must own the repository, and outlasts an outage."""
        self.repository, self._training, self._run = Repository.of(training, run), training, run
        self._snapshots = run / "_uploads"
        shutil.rmtree(self._snapshots, ignore_errors=True)
        try:
            self.repository.create()
            if begun:
                self.repository.check_replaces_nothing()
        except UserError as error:
            if not (begun and is_transient(error)):
                raise UserError(f"training.push_to_hub: {error}") from None
            logger.warning("%s; training goes on", error)
        pushes_all = training.hub_always_push or training.hub_strategy == "all_checkpoints"
        self._uploads = Uploads(self.repository, drops=not pushes_all)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: PreTrainedModel, **__: object
    ) -> None:
        """Say how much of the Hub's storage the whole run will take."""
        saves, decay = validations_and_saves(args)[1], Training(vars(args)).decay_start
        saves += bool(saves and decay and decay % (state.save_steps or args.max_steps))  # the save before the decay
        spared = bool(decay) + bool(args.metric_for_best_model)
        strategy, repository = self._training.hub_strategy, self.repository
        size = ExpectedSize.of(strategy, repository.keep_tags, saves, *_checkpoint_bytes(model, args), spared)
        logger.info("on the Hub, %s will take %s", repository.name, size)
        if size.peak > FREE_PRIVATE_BYTES and repository.private is not False:
            logger.warning(
                "that is more than the 100 GB that a free account has for private repositories; %s",
                "leave training.hub_strategy unset to keep fewer optimizer states"
                if strategy == "all_checkpoints"
                else "training.hub_keep_tags keeps fewer models, and hub_strategy=every_save no optimizer state",
            )

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Queue as much of the checkpoint as `hub_strategy` asks for. A failure is only a warning."""
        strategy = self._training.hub_strategy
        if strategy == "end" or is_spoilt(checkpoint):
            return
        try:
            with as_user_error(f"{checkpoint.name} cannot be pushed"):
                snapshot = checkpoint_snapshot(
                    checkpoint, self._snapshots / checkpoint.name, self.repository.name, strategy
                )
        except UserError as error:
            logger.warning("%s", error)
        else:
            self._uploads.add(snapshot)

    def finish(self, final_model: bool) -> None:
        """Push the final model if there is one, and wait for all uploads. Only a missing final model is an error."""
        if final_model:
            verify_model(self._run, "training.push_to_hub")
            with as_user_error("the final model cannot be pushed"):
                final = final_snapshot(self._run, self._snapshots / "final", self.repository.name)
            self._uploads.add(final)
        missing = self._uploads.wait()
        shutil.rmtree(self._snapshots, ignore_errors=True)
        later = f"open-llama push {shlex.quote(str(self._run))}"
        if final_model and final.title in missing:
            raise UserError(
                f"the model is saved, but did not reach the Hub (see above); the same command tries again, or {later}"
            )
        if missing:
            logger.warning("not on the Hub: %s. To try again: %s", ", ".join(missing), later)


def _checkpoint_bytes(model: PreTrainedModel, args: TrainingArguments) -> tuple[int, int]:
    """Return the size of the saved weights, and of Adam's state. Of a LoRA model only what is trained is saved."""
    weights = trained = 0
    for weight in model.parameters():
        count = getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 empties a weight; FSDP2 keeps its whole shape
        trained += count * weight.requires_grad
        if weight.requires_grad or not hasattr(model, "peft_config"):
            weights += count * weight.element_size()
    # Two moments in fp32. DeepSpeed also saves its fp32 weights, and the model once more.
    return weights, 12 * trained + weights if args.deepspeed_plugin else 8 * trained
