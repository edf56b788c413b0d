"""A training run from start to end."""

import logging
from pathlib import Path
from typing import Any

from open_llama.config.batch import global_batch_size
from open_llama.config.schema import Config
from open_llama.config.training_fields import with_training_defaults
from open_llama.data.cursor import Cursor
from open_llama.data.resolve import RunData, reopen, resolve
from open_llama.data.run_folder import RunFolder, SavedRun
from open_llama.errors import UserError
from open_llama.training.arguments import fit_to_batch, rehearse, training_arguments
from open_llama.training.hub import HubPush
from open_llama.training.metrics import read_metrics
from open_llama.training.model import check_architecture, initial_model, load_model
from open_llama.training.probes import check_attention
from open_llama.training.ranks import from_first_rank, leaving_together
from open_llama.training.scores import run_table
from open_llama.training.trainer import MixtureTrainer

logger = logging.getLogger(__name__)


def train(config: Config) -> None:
    """Start the run in `training.output_dir`, or continue it."""
    config = with_training_defaults(config)
    args = training_arguments(config.training)
    folder = RunFolder(Path(args.output_dir))
    with leaving_together(args):
        saved = from_first_rank(args, lambda: folder.saved_run(config))
        if saved and saved.finished:
            logger.info("the run in %s is finished, at step %d: nothing to train", folder.path, saved.cursor.step)
            hub = _hub(config, args)
        else:
            hub = _train(config, args, folder, saved)
    if args.process_index == 0:
        print(run_table(config.data.source_languages, read_metrics(folder.path)), flush=True)
        logger.info("the model and its tokenizer are in %s", folder.path)
    if hub:
        hub.push_final()


def _train(config: Config, args: Any, folder: RunFolder, saved: SavedRun | None) -> HubPush | None:
    fit_to_batch(args, config, saved.plan.global_batch_size if saved else global_batch_size(config, args.world_size))
    if saved:
        data = from_first_rank(args, lambda: reopen(config, saved.plan, saved.folder))
        model = load_model(str(saved.folder), config, data.tokenizer.size)
        logger.info("resuming from %s", saved.folder)
    else:
        check_architecture(config)
        data = from_first_rank(args, lambda: resolve(config, args.world_size))
        model = initial_model(config, data)
    check_attention(model, config.data.seq_length, packed=config.data.packs_documents)
    rehearse(args, model)
    _fit_to_validation(args, data, resumed=saved is not None)
    hub = _hub(config, args)

    if args.process_index == 0:
        folder.save(config, data.plan)
        forecast = data.plan.forecast(args.max_steps)
        print(forecast.describe(), flush=True)
        forecast.warn()
    logger.info(
        "%s parameters; a step is %d rows of %d tokens: ranks %d × micro-batches %d × rows %d",
        f"{model.num_parameters():,}",
        *(data.plan.global_batch_size, data.plan.seq_length),
        *(args.world_size, args.gradient_accumulation_steps, args.per_device_train_batch_size),
    )
    start = saved.cursor if saved else Cursor()
    trainer = MixtureTrainer(model, args, data, start)
    if hub:
        trainer.add_callback(hub)
    if start.step < args.max_steps:  # else only the final save is missing, and the Trainer would add a step
        trainer.train(resume_from_checkpoint=str(saved.folder) if saved else None)
    trainer.save_model()
    return hub


def _hub(config: Config, args: Any) -> HubPush | None:
    made: list[HubPush] = []
    if config.training.get("push_to_hub"):
        from_first_rank(args, lambda: made.append(HubPush(args)))
    return made[0] if made else None


def _fit_to_validation(args: Any, data: RunData, resumed: bool) -> None:
    sizes = zip(data.plan.languages, data.validation.text_bytes, strict=True)
    scored = {language: size is not None for language, size in sizes if size != 0}  # and whether its bytes are known
    with_macro = scored | {"macro": all(scored.values())}
    names = [f"{name}_loss" for name in with_macro] + [f"{name}_bpb" for name, known in with_macro.items() if known]
    best = args.metric_for_best_model
    if best and not scored:
        raise UserError("data.validation: required, because the training settings choose by a validation score")
    if best and best.removeprefix("eval_") not in ("loss", *names):
        raise UserError(f"training.metric_for_best_model: this run has no score {best}")
    if not scored:
        args.eval_strategy = type(args.eval_strategy).NO
    if resumed or not scored:
        args.eval_on_start = False
