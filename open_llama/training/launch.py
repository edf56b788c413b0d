"""Set up one launch of a run: its `TrainingArguments`, its ranks, and how DDP, FSDP or DeepSpeed wrap the model."""

import atexit
import logging
import math
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed
import transformers
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import DistributedType, broadcast_object_list, gather_object
from torch.distributed.fsdp import CPUOffloadPolicy
from transformers import (
    PreTrainedModel,
    Trainer,
    TrainingArguments,
    get_scheduler,
)
from transformers.dynamic_module_utils import init_hf_modules
from transformers.integrations import get_reporting_integration_callbacks
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from open_llama import compat
from open_llama.base_model import model_type
from open_llama.config.resolving import ResolvedConfig, check_trainable, with_defaults
from open_llama.config.schema import Config, global_batch_size, micro_batches
from open_llama.config.training_fields import OWN_FIELDS, Training
from open_llama.errors import UserError, as_user_error
from open_llama.training.optimizers import own_optimizer

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

OTHER_LAUNCHERS = "launch with multi_gpu.yaml or fsdp2.yaml"
# The Trainer is not told of these. It would compile the whole model, where `LayerCompiler` takes layer after layer.
_WITHHELD = (*OWN_FIELDS, "num_train_epochs", "torch_compile", "torch_compile_backend", "torch_compile_mode")
# The fields of `accelerator_config` that divide validation among the ranks, with the only values that score it exactly.
_SHARDING = {"split_batches": False, "dispatch_batches": False, "even_batches": True}
_TRAINING_ONLY = (
    *("eval_strategy", "eval_on_start", "load_best_model_at_end", "lr_scheduler_type", "save_strategy"),
    *("fsdp", "fsdp_config", "deepspeed"),
)
# How the model types begin whose published weights are reported to overflow fp16, by Unsloth or by vLLM.
_BEYOND_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "qwen3_5")
_DONE = "done"
_GRADIENT_PART = 0.1  # of a device's memory, up to which FSDP2 keeps the gradient whole and exchanges it once a step


def training_arguments(config: Config) -> TrainingArguments:
    """Return the `TrainingArguments` of a config, with defaults for this machine and for its model.

    Building them opens the process group that joins this process to the other ranks, unless one is open.
    """
    # Keep transformers from loading an empty or sharded model, on which the probes could not run.
    os.environ.update(FSDP_CPU_RAM_EFFICIENT_LOADING="false", ACCELERATE_DEEPSPEED_ZERO3_INIT="false")
    logging.getLogger("transformers.trainer_utils").addFilter(_is_not_about_intervals)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    # `HubPush` does the pushing, because the Trainer would upload whatever lies in the run folder.
    fixed = {"remove_unused_columns": False, "push_to_hub": False}
    training = config.training
    given = training.without(*_WITHHELD, *(["optim"] if own_optimizer(training) else []))  # our Trainer builds that one
    defaults = _machine_defaults(training)
    if defaults.get("fp16") and (family := model_type(config) or "").startswith(_BEYOND_FP16):
        logger.info("computing in fp32: this GPU has no bf16, and a %s model's activations overflow fp16", family)
        del defaults["fp16"]
    with as_user_error("training"):
        args = TrainingArguments(**{"logging_nan_inf_filter": False, **defaults, **given, **fixed})
    unset_hf_deepspeed_config()  # or ZeRO-3 would shard the model while it loads, before the probes have run on it
    for key, allowed in _SHARDING.items():
        if bool(getattr(args.accelerator_config, key)) != allowed:
            raise UserError(f"training.accelerator_config.{key}: refused, because scores would no longer be exact")
    if args.n_gpu > 1:
        _warn_of_idle_gpus(args.n_gpu)
        compat.use_one_gpu(args)
    return args


@cache  # a launch builds its arguments more than once
def _warn_of_idle_gpus(count: int) -> None:
    logger.warning("one process uses one of the %d GPUs; to use all, launch with --multi_gpu", count)


def provisional_arguments(config: Config) -> TrainingArguments:
    """Return `TrainingArguments` that serve until the ranks and any saved run are known, on which the steps depend."""
    check_trainable(config)
    training = config.training.in_steps(global_batch_size(config, ranks=1) * config.data.seq_length)
    return training_arguments(config.replaced(model=None, training=with_defaults(config, training)))  # opens no model


def evaluation_arguments(config: Config) -> TrainingArguments:
    """Return `TrainingArguments` for scoring only. They shard nothing, whatever the launcher asks for."""
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
        os.environ.pop(name, None)
    return training_arguments(
        config.replaced(training=config.training.without(*_TRAINING_ONLY) | {"report_to": "none"})
    )


def _machine_defaults(training: Training) -> dict[str, bool | int]:
    """Return the defaults that depend on the device: the CPU or not, a data loader worker, and mixed precision."""
    if (
        training.use_cpu
        or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        or not torch.accelerator.is_available()
    ):
        # Without `use_cpu`, each CPU rank would believe that it is alone.
        return {"use_cpu": True}
    if not torch.cuda.is_available():
        return {}
    defaults: dict[str, bool | int] = {"dataloader_num_workers": 1}
    if training.keys().isdisjoint({"bf16", "fp16"}) and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no":
        # torch reports bf16 on a T4 too, where it is emulated and slow.
        defaults["bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"] = True
    return defaults


def _is_not_about_intervals(record: logging.LogRecord) -> bool:
    """Drop the Trainer's warning about a checkpoint's intervals, since `ConfiguredSettings` replaces them."""
    return "do not match the ones in the `trainer_state.json`" not in record.getMessage()


def matmul_dtype(args: TrainingArguments) -> torch.dtype:
    """Return the dtype of the model's matmuls. Mixed precision may come from the config or from the launcher."""
    name = "bf16" if args.bf16 else "fp16" if args.fp16 else os.environ.get("ACCELERATE_MIXED_PRECISION")
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name or "", torch.float32)


def fit_to_batch(args: TrainingArguments, config: ResolvedConfig) -> None:
    """Set the size and the number of micro-batches in `args`, so that a step has the rows of the global batch."""
    per_device, accumulation = micro_batches(config, config.batch_size, args.world_size)
    if config.training.get("gradient_accumulation_steps", accumulation) != accumulation:
        logger.warning("training.gradient_accumulation_steps is %d: it follows from the global batch", accumulation)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = per_device, accumulation
    if "per_device_eval_batch_size" not in config.training:
        args.per_device_eval_batch_size = min(args.per_device_eval_batch_size, 4 * per_device)


def validations_and_saves(args: TrainingArguments) -> tuple[int, int]:
    """Return how many validations and saves follow a run's first step. An interval below 1 is a fraction of it."""

    def times(strategy: str, interval: float) -> int:
        if strategy == "no":
            return 0
        return math.ceil(args.max_steps / (math.ceil(interval * args.max_steps) if interval < 1 else interval))

    validations = times(args.eval_strategy, args.eval_steps or args.max_steps)
    if args.save_strategy == "best":
        return validations, validations
    return validations, times(args.save_strategy, args.save_steps or args.max_steps)


def check_reporting(args: TrainingArguments) -> None:
    """Refuse a service in `report_to` that is unknown or not installed."""
    with as_user_error("training.report_to"):
        for callback in get_reporting_integration_callbacks(args.report_to):
            callback()


def dry_run_settings(args: TrainingArguments, model: PreTrainedModel) -> None:
    """Try the reporting, optimizer and scheduler settings, which the Trainer would use only once it has begun."""
    check_reporting(args)
    with as_user_error("training.optim"):
        Trainer.get_optimizer_cls_and_kwargs(args, model)
    with as_user_error("training.lr_scheduler_kwargs"):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
        warmup = args.get_warmup_steps(args.max_steps)
        get_scheduler(args.lr_scheduler_type, optimizer, warmup, args.max_steps, args.lr_scheduler_kwargs)


def wants(kind: str, args: TrainingArguments) -> bool:
    """Return whether the config or the launcher asks for `kind`, which is "fsdp" or "deepspeed"."""
    return bool(getattr(args, kind)) or os.environ.get(f"ACCELERATE_USE_{kind.upper()}", "").lower() == "true"


def shards_by_fsdp2(args: TrainingArguments) -> bool:
    """Return whether FSDP2 will shard the model over several ranks."""
    if not (wants("fsdp", args) and args.world_size > 1):
        return False
    return FullyShardedDataParallelPlugin(**args.fsdp_plugin_args or {}).fsdp_version == 2


def flattens_weights(args: TrainingArguments) -> bool:
    """Return whether DeepSpeed or FSDP 1 will flatten the weights, which only their own optimizers can work on."""
    return wants("deepspeed", args) or (wants("fsdp", args) and args.world_size > 1 and not shards_by_fsdp2(args))


def set_wrapper_defaults(args: TrainingArguments, unused_weights: bool, trained_weights: int) -> None:
    """Choose how DDP and FSDP behave where the config is silent. Call this before the Accelerator is made."""
    if args.ddp_find_unused_parameters is None:
        args.ddp_find_unused_parameters = unused_weights
    if not wants("fsdp", args):
        return
    # Without `sync_each_batch`, every rank holds the whole model's gradient in fp32 between micro-batches.
    plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args or {})
    fits = 4 * trained_weights <= _GRADIENT_PART * _memory_of_a_rank(args.device)
    holds = fits and plugin.fsdp_version == 2 and not isinstance(plugin.cpu_offload, CPUOffloadPolicy)
    given = args.accelerator_config.gradient_accumulation_kwargs or {}
    args.accelerator_config.gradient_accumulation_kwargs = {"sync_each_batch": not holds, **given}
    if args.distributed_state.distributed_type == DistributedType.MULTI_CPU:  # for which Accelerate would choose DDP
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU


def _memory_of_a_rank(device: torch.device) -> int:
    """Return the bytes of the smallest device, so that all ranks decide alike. CPU ranks divide their host's."""
    if device.type == "cpu":
        return min(gather_object([psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))]))
    return min(gather_object([torch.get_device_module(device).get_device_properties(device).total_memory]))


def configure_fsdp(plugin: FullyShardedDataParallelPlugin) -> None:
    """Set FSDP up so that the loss is that of one device, and a checkpoint holds a plain model."""
    if plugin.fsdp_version != 2:
        plugin.set_state_dict_type("FULL_STATE_DICT")
        return
    # A sharded state dict would write no model.safetensors.
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    plugin.set_state_dict_type("FULL_STATE_DICT")
    plugin.cpu_ram_efficient_loading = False
    if plugin.mixed_precision_policy:  # or the summed loss and the sums of gradients would be rounded to three digits
        plugin.mixed_precision_policy = replace(
            plugin.mixed_precision_policy, output_dtype=None, reduce_dtype=torch.float32
        )


def frozen_base_device(args: TrainingArguments) -> torch.device | None:
    """Return where the base of an adapter is loaded in its own precision, or None since DeepSpeed converts it."""
    return None if wants("deepspeed", args) else args.device


def check_launcher(args: TrainingArguments, config: Config) -> None:
    """Refuse the settings that do not run under FSDP or DeepSpeed, if this launch has one of those."""
    training, lora, deepspeed = config.training, config.lora, wants("deepspeed", args)
    if (own := own_optimizer(training)) and not own.takes_flat_weights and flattens_weights(args):
        raise UserError(f"training.optim: {training.optim} does not run under DeepSpeed or FSDP 1; {OTHER_LAUNCHERS}")
    if training.skip_gradient_spikes and deepspeed:
        raise UserError("training.skip_gradient_spikes: DeepSpeed updates the weights before their gradient is known")
    if lora and wants("fsdp", args):
        raise UserError("lora: does not run under FSDP; launch with multi_gpu.yaml")
    if lora and lora.rows_only_steps and deepspeed:
        raise UserError("lora.rows_only_steps: DeepSpeed cannot hold weights back; launch with multi_gpu.yaml")
    if lora and lora.quantize and deepspeed:
        raise UserError("lora.quantize: does not run under DeepSpeed; launch with multi_gpu.yaml")


def from_first_rank(args: TrainingArguments, work: Callable[[], Result]) -> Result:
    """Do `work`, which may use no collective, on rank 0. Every rank gets its result, or its `UserError`."""
    if args.world_size == 1:
        return work()
    outcome: list[Any] = [None]
    with _others_waiting(args):
        if args.process_index == 0:
            try:
                outcome[0] = work()
            except UserError as error:
                outcome[0] = error
    init_hf_modules()  # where a tokenizer with code of its own is unpickled from
    broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def _others_waiting(args: TrainingArguments) -> Iterator[None]:
    """Hold the other ranks until rank 0 has left the block, however long that takes, and raise in them if it raised.

    They watch a key in the process group's store. A collective would time out and keep a GPU busy, and a second
    group over gloo may choose a network interface that does not work. If rank 0 is killed, the store ends with it
    or with its launcher, and the next look at the key raises.
    """
    group: Any = torch.distributed.group.WORLD
    store = group.get_group_store()
    [key] = broadcast_object_list([f"open_llama/{uuid.uuid4()}"])  # a launcher's store outlives process groups
    if args.process_index == 0:
        try:
            yield
        except BaseException as error:
            with suppress(torch.distributed.DistError):
                store.set(key, repr(error)[:1000])
            raise
        store.set(key, _DONE)
        return
    yield
    began = time.monotonic()
    while not store.check([key]):  # `store.wait` would hold off Python's signal handlers
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, 1))
    if (ending := store.get(key).decode()) != _DONE:
        raise RuntimeError(f"rank 0 failed with {ending}")


@contextmanager
def closing_group_at_exit() -> Iterator[None]:
    """If the block opens the process group and succeeds, destroy that group when the process exits.

    It stays open until then for the next run: under a launcher, a second group could find the first one's addresses in
    the store. A group that the caller opened is left to the caller.
    """
    was_open = torch.distributed.is_initialized()
    yield
    if torch.distributed.is_initialized() and not was_open:
        atexit.register(_close_group)


def _close_group() -> None:
    failed = hasattr(sys, "last_value")  # after an uncaught exception, other ranks may still wait for this one
    if torch.distributed.is_initialized() and not failed:
        torch.distributed.destroy_process_group()
