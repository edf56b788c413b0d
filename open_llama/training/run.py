"""A run from start to end: `train`, which begins, resumes or branches it."""

import gc
import logging
import shlex
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import broadcast_object_list
from transformers import (
    PreTrainedModel,
    TrainerCallback,
    TrainingArguments,
)

from open_llama.base_model import model_type
from open_llama.checkpoints import migrate
from open_llama.checkpoints.checkpoint import CheckpointRecord, UnloggedProgress
from open_llama.checkpoints.folder import RunFolder, history_of
from open_llama.checkpoints.hub.restore import check_own_repository, restore
from open_llama.checkpoints.lock import only_launch
from open_llama.checkpoints.origin import files_kept_in, inherited_files
from open_llama.checkpoints.resume import SavedRun, check_same_corpus, resumed_run_data
from open_llama.config.resolving import ResolvedConfig, resolve, with_defaults
from open_llama.config.schema import Config, with_training
from open_llama.console import listed, progress_on_stderr
from open_llama.data.batches import warn_of_repeated_work
from open_llama.data.cursor import Cursor
from open_llama.errors import UserError
from open_llama.evaluation.metrics import MACRO, SCORES, is_higher_better, parsed_key, score_keys
from open_llama.evaluation.metrics_file import last_with
from open_llama.evaluation.score_tables import run_table
from open_llama.evaluation.task_languages import check_asked_languages
from open_llama.evaluation.tasks import TaskSet, task_items
from open_llama.fingerprint import kept_fingerprint
from open_llama.model.architecture import check_architecture
from open_llama.model.building import check_overrides, initial_model, resumed_model
from open_llama.run_data import RunData, new_run_data
from open_llama.training.fast_path import check_attention_name
from open_llama.training.launch import (
    OTHER_LAUNCHERS,
    check_launcher,
    closing_group_at_exit,
    dry_run_settings,
    fit_to_batch,
    flattens_weights,
    from_first_rank,
    frozen_base_device,
    provisional_arguments,
    training_arguments,
)
from open_llama.training.optimizer_state import OptimizerFactory, check_resumable
from open_llama.training.optimizers import chosen_settings, new_settings, own_optimizer, resumed_settings, with_settings
from open_llama.training.standalone_scoring import scores_of_unextended_base
from open_llama.training.stops import Stopped, StopRequests, explaining_out_of_memory
from open_llama.training.teacher import announce_teacher
from open_llama.training.trainer import MixtureTrainer
from open_llama.training.weights import ForgetBest, HubPush, load_for_training, save_final_model

logger = logging.getLogger(__name__)


def train(
    config: Config,
    callbacks: Sequence[TrainerCallback] = (),
    optimizer: OptimizerFactory | None = None,
    *,
    started: float | None = None,
) -> dict[str, float]:
    """Train the run in `training.output_dir`, or resume it, as the command does. Every rank must call this.

    Args:
        config: what `load_config` returns.
        callbacks: `transformers.TrainerCallback`s. What they set in `control`, on any rank, holds for all ranks once
            the step under way is done. `should_training_stop` ends the run there, with a checkpoint and a final model.
        optimizer: a function from the model to a torch optimizer, in place of `training.optim`. The model is already on
            its device, and sharded under FSDP2. The optimizer has its own learning rates and weight decay, and the
            config's schedule and clipping apply. Its `state_dict()` is saved with each checkpoint, and a resume needs
            the same class and parameter groups. DeepSpeed does not take one.
        started: the `time.time()` from which `time_limit` counts, by default that of this call.

    Returns:
        The last validation in `metrics.jsonl`, with keys such as `step`, `eval_loss` and `eval_fr_bpb`, also if the run
        was already finished. The dict is empty if there has been no validation. A run that a signal, `time_limit` or
        a callback has stopped returns its last validation so far, and the same call continues it.

    Raises:
        UserError: for a mistake in the arguments, the config, its files or the run folder.
    """
    with progress_on_stderr(), closing_group_at_exit(), ExitStack() as held:
        callbacks = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
        _check_arguments(config, callbacks, optimizer)
        requests = StopRequests(config.time_limit, started or time.time())
        held.enter_context(requests.listening())
        args = provisional_arguments(config)
        if optimizer and flattens_weights(args):
            raise UserError(f"optimizer: DeepSpeed and FSDP 1 take only training.optim; {OTHER_LAUNCHERS}")
        folder = RunFolder(Path(args.output_dir))
        hubs: list[HubPush] = []  # rank 0 may have one
        saved = from_first_rank(args, lambda: _open(config, folder, held, hubs))
        resolved = launch_config(config, saved, args, user_optimizer=optimizer is not None)
        args = training_arguments(resolved)
        finished = True
        try:
            _continue(resolved, args, saved, requests, hubs, callbacks, optimizer)
        except Stopped as stop:
            finished = False
            logger.info("%s; the same command continues the run", stop)
        requests.training = False
        # Not by `from_first_rank`, which needs the store of a launcher whose end may have stopped the run.
        [scores] = broadcast_object_list([_last_scores(folder) if args.process_index == 0 else {}])
        if args.process_index == 0 and finished:
            _report_end(resolved, folder)
        for hub in hubs:
            hub.finish(final_model=finished)
    if args.device.type != "cpu":
        gc.collect()  # hooks keep the model in a cycle, and the next run needs its room on the device
    return scores


def _check_arguments(config: object, callbacks: Sequence[object], optimizer: object) -> None:
    if not isinstance(config, Config):
        raise UserError(f"config: expected what open_llama.load_config returns, not {type(config).__name__}")
    for each in callbacks:
        if not issubclass(each if isinstance(each, type) else type(each), TrainerCallback):
            raise UserError(f"callbacks: {each!r} is not a transformers.TrainerCallback")
    if optimizer is None:
        return
    if not callable(optimizer) or (isinstance(optimizer, type) and optimizer.__module__.startswith("torch.optim")):
        raise UserError("optimizer: expected a function, such as lambda model: torch.optim.SGD(model.parameters())")
    if (own := own_optimizer(config.training)) and own.initialise:
        raise UserError(
            f"training.optim: {config.training.optim} sets the starting weights too; "
            "remove it to train with your own optimizer"
        )
    for key in config.training.keys() & {"optim", "optim_args"}:
        logger.warning("training.%s is ignored, because train was given an optimizer", key)


def _open(config: Config, folder: RunFolder, held: ExitStack, hubs: list[HubPush]) -> SavedRun | None:
    """Lock the folder, and find the run in it, or else on the Hub, or else in `branch_from`."""
    folder.check_writable()
    held.enter_context(only_launch(folder.path))
    saved = folder.saved_run(config)
    afresh = config.training.resume_from_checkpoint is False
    if config.training.push_to_hub:
        if config.branch_from and saved is None:
            check_own_repository(config, folder.path)
        hubs.append(HubPush(config.training, folder.path, begun=saved is not None))
        if saved is None:
            if not afresh and restore(hubs[0].repository, config):
                return folder.saved_run(config)
            hubs[0].repository.start_afresh(replacing=afresh)
    if config.branch_from and saved is None:
        folder.branch(config)
        # A branch that starts afresh goes on from the checkpoint that it has just copied.
        return folder.saved_run(with_training(config, resume_from_checkpoint=None) if afresh else config)
    return saved


def launch_config(
    config: Config, saved: SavedRun | None, args: TrainingArguments, user_optimizer: bool = False
) -> ResolvedConfig:
    """Return the config of this launch, in steps and with all defaults. A saved run has those of its last launch."""
    chosen = chosen_settings(config.training).union(saved.plan.chosen_settings if saved else ())
    config = saved.now.replaced(branch_from=saved.config.branch_from) if saved else resolve(config, args.world_size)
    config = config.replaced(chosen_settings=tuple(sorted(chosen)))
    if saved:
        settings = resumed_settings(config, saved.config.training, saved.cursor.step)
    else:
        settings = new_settings(config, flattens_weights(args), user_optimizer)
    training = with_defaults(config, with_settings(config.training, settings))
    if (best := training.metric_for_best_model) and "greater_is_better" not in training:
        training |= {"greater_is_better": is_higher_better(best)}  # the Trainer would seek the highest bits per byte
    return config.replaced(training=training)


def _continue(
    config: ResolvedConfig,
    args: TrainingArguments,
    saved: SavedRun | None,
    requests: StopRequests,
    hubs: list[HubPush],
    callbacks: Sequence[TrainerCallback],
    optimizer: OptimizerFactory | None,
) -> None:
    """Do what is left of the run: nothing, only the final save, or training and then that."""
    if saved and saved.cursor.step >= args.max_steps:
        from_first_rank(args, lambda: check_same_corpus(saved))
    if saved and saved.finished:
        logger.info("the run in %s is finished, at step %d: nothing to train", args.output_dir, saved.cursor.step)
        return
    last = saved and saved.cursor.step == args.max_steps
    if saved and last and not CheckpointRecord.load(saved.folder).unlogged.evaluation:  # only the final save is left
        for hub in hubs:
            hub.push_checkpoint(saved.folder)
        save_final_model(args, saved.cursor, None)
        return
    if saved:
        check_resumable(saved.folder, args, user_optimizer=optimizer is not None)
    data = run_data(config, args, saved)
    with explaining_out_of_memory(config, args):
        trainer = ready_trainer(config, args, data, saved, requests, callbacks, optimizer)
        for hub in hubs:
            trainer.add_callback(hub)
            trainer.after_saves.append(hub.push_checkpoint)
        trainer.train_to_the_end(str(saved.folder) if saved else None)
    if (step := trainer.state.global_step) < args.max_steps:
        logger.info("a callback ended the run after step %d of %d", step, args.max_steps)


def run_data(config: ResolvedConfig, args: TrainingArguments, saved: SavedRun | None) -> RunData:
    """Return the data of a new or a saved run, after the checks that take no time. `args` is fitted to its batch."""
    fit_to_batch(args, config)
    check_attention_name(config.attn_implementation)
    check_launcher(args, config)
    if config.lora and config.lora.rows_only_steps >= args.max_steps and args.process_index == 0:
        logger.warning("lora.rows_only_steps: covers the whole run, so only new tokens are trained")
    if not saved:
        check_architecture(config)
    if saved or isinstance(config.model, str):
        from_first_rank(args, lambda: check_overrides(config, str(saved.folder if saved else config.model)))
    return from_first_rank(args, lambda: _data_and_tasks(config, args.world_size, saved))


def _data_and_tasks(config: ResolvedConfig, ranks: int, saved: SavedRun | None) -> RunData:
    check_asked_languages(config, saved.config if saved else None)
    items = task_items(config)  # first, since a mistake in them is found sooner than the sources are measured
    rules = migrate.rules_in(config.output_dir, config.data.max_validation_documents)
    data = resumed_run_data(saved) if saved else new_run_data(config, ranks, rules)
    if config.teacher_weights:  # before any weights are loaded
        data = replace(data, first_untaught=announce_teacher(config, data.tokenizer.load(config.trust_remote_code)))
    if not saved and (kind := model_type(config)):
        data.tokenizer.check_stock_loading(kind, config.trust_remote_code)
    tasks = TaskSet.build(config, items, data.plan.languages, data.tokenizer)
    identities = {task.name: f"{task.checksum}-{task.start}" for task in tasks.of_both_kinds}
    for name in (name for name, now in identities.items() if data.plan.tasks.get(name, now) != now):
        raise UserError(f"tasks.{name}: has other items or another lang than its earlier scores; give it a new name")
    plan = replace(data.plan, tasks=data.plan.tasks | identities, chosen_settings=config.chosen_settings)
    pretrained = [config.model] if isinstance(config.model, str) else []
    plan = replace(plan, earlier=history_of(pretrained)) if pretrained and not saved else plan
    inherited = files_kept_in(saved.folder) if saved else inherited_files(pretrained) if pretrained else {}
    tokenizer = replace(data.tokenizer, files=inherited | data.tokenizer.files)  # so that every checkpoint has them
    return replace(data, plan=plan, tokenizer=tokenizer, validation=replace(data.validation, tasks=tasks))


def ready_trainer(
    config: Config,
    args: TrainingArguments,
    data: RunData,
    saved: SavedRun | None,
    requests: StopRequests,
    callbacks: Sequence[TrainerCallback] = (),
    optimizer: OptimizerFactory | None = None,
) -> MixtureTrainer:
    """Load the model, write the config and the plan into the run folder, and return a Trainer at the run's step."""
    folder = RunFolder(Path(args.output_dir))
    # The base is scored first, so that only one model is held at a time.
    base_scores = None if saved or data.validation.is_empty else scores_of_unextended_base(config, args)
    load = partial(resumed_model, config, saved.folder, data) if saved else partial(_new_model, config, data)
    loaded = load_for_training(partial(load, frozen_base_device(args)), config, args, data.plan.packs_documents)
    dry_run_settings(args, loaded.model)
    unlogged = CheckpointRecord.load(saved.folder).unlogged if saved else UnloggedProgress()
    if saved:
        logger.info("resuming from %s", saved.folder)
        args.eval_on_start = unlogged.evaluation
        if args.process_index == 0:
            migrate.announce(folder.path)
            migrate.warn_of_lost_symbols(folder.path, data.tokenizer.encode.symbols)
    _fit_to_validation(args, data)

    if args.process_index == 0:
        folder.save(config, replace(data.plan, base=kept_fingerprint(config, data.plan.base, saved is not None)))
        folder.note_launch(saved.cursor.step if saved else 0)
        if not saved:
            folder.save_base_scores(base_scores)
        mixture = data.plan.mixture_plan(args.max_steps, config)
        print(mixture.describe(whole=False), flush=True)
        mixture.warn()
        warn_of_repeated_work(data.plan, args.world_size)
    logger.info(
        "%s parameters to train; a step is %d rows of %d tokens: ranks %d × micro-batches %d × rows %d",
        f"{loaded.model.num_parameters(only_trainable=True):,}",
        *(data.plan.global_batch_size, data.plan.seq_length),
        *(args.world_size, args.gradient_accumulation_steps, args.per_device_train_batch_size),
    )
    start = saved.cursor if saved else Cursor()
    trainer = MixtureTrainer(loaded, config, args, data, start, requests, unlogged, callbacks, optimizer)
    if saved and not _best_compares(saved, config, data):
        trainer.add_callback(ForgetBest())
    return trainer


def _best_compares(saved: SavedRun, config: Config, data: RunData) -> bool:
    """Return whether the score that chose the best model so far is the same, and is of the same documents."""
    best, known = config.training.metric_for_best_model, saved.plan.sources_before(saved.cursor.step)
    joined = any(each.validation and not each.scored_apart and each.name not in known for each in data.plan.sources)
    of_all = (parsed := best and parsed_key(best)) and parsed[1] in ("", MACRO)
    same_windows = saved.plan.seq_length == data.plan.seq_length
    return best == saved.config.training.metric_for_best_model and same_windows and not (joined and of_all)


def _new_model(config: Config, data: RunData, device: torch.device | None) -> PreTrainedModel:
    model, own = initial_model(config, data, device), own_optimizer(config.training)
    if own and own.initialise and not isinstance(config.model, str):
        own.initialise(model)
    return model


def _fit_to_validation(args: TrainingArguments, data: RunData) -> None:
    """Refuse settings that need a score which this run lacks, and turn validation off if it has nothing to do."""
    text_bytes = data.validation.text_bytes
    names = [key.removeprefix(SCORES) for key in score_keys(text_bytes, data.validation.tasks.translates)]
    best = args.metric_for_best_model
    if best and not names:
        raise UserError("data.validation: required, because the training settings choose by a validation score")
    if best and best.removeprefix(SCORES) not in names:
        raise UserError(f"training.metric_for_best_model: this run has no score {best}, only {listed(names)}")
    if data.validation.is_empty:
        args.eval_strategy, args.eval_on_start = type(args.eval_strategy).NO, False


def _last_scores(folder: RunFolder) -> dict[str, float]:
    return {key: value for key, value in last_with(folder.path, SCORES).items() if key != "format_version"}


def _report_end(config: Config, folder: RunFolder) -> None:
    """Print the closing table, and say where the model is."""
    print(run_table(config.data.source_languages, folder.path, folder.base_scores()), flush=True)
    if folder.has_final_model() and (kept := folder.step_of_final_model()) != Cursor.load(folder.path).step:
        logger.info("the final model is the best one, of step %d; its card has its scores", kept)
    if config.lora:
        path = shlex.quote(str(folder.path))
        logger.info("the adapter is in %s; for a plain model: open-llama export %s --output DIR", path, path)
    else:
        logger.info("the model and its tokenizer are in %s", folder.path)
