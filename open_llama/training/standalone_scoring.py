"""Scoring a model outside of training, on the validation data of a config and exactly as a run would."""

import copy
import gc
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from transformers import TrainingArguments

from open_llama.base_model import (
    EXTENSION_FIELD,
    adapter_base,
    base_location,
    language_list,
    saved_fields,
    saved_languages,
    tokenizer_choice,
)
from open_llama.checkpoints.checkpoint import newest_checkpoint
from open_llama.checkpoints.folder import CONFIG_FILE, RunFolder, as_stored
from open_llama.checkpoints.migrate import rules_in, unrecorded_base
from open_llama.config.schema import Config, with_data
from open_llama.console import listed
from open_llama.data.cursor import Cursor
from open_llama.data.sources import validation_documents, validation_split
from open_llama.errors import UserError
from open_llama.evaluation.results import RESULTS_FILE, SAMPLES_FILE, TEXTS, Sample, ScoredModel, save_results
from open_llama.evaluation.score_tables import score_table
from open_llama.evaluation.task_languages import asked_languages, check_asked_languages
from open_llama.evaluation.tasks import TaskSet, task_items
from open_llama.evaluation.validation import ValidationSet
from open_llama.fingerprint import base_difference, is_local
from open_llama.model.building import scored_model, scored_overrides
from open_llama.model.lora import model_checksum
from open_llama.run_data import Rules
from open_llama.tokenizer.run_tokenizer import NamedTokenizer, RunTokenizer, load_tokenizer, missing_language_tokens
from open_llama.training.fast_path import FastPath, ModelTraits
from open_llama.training.launch import closing_group_at_exit, evaluation_arguments, from_first_rank, wants
from open_llama.training.scoring import ScoringTrainer
from open_llama.training.stops import explaining_out_of_memory

logger = logging.getLogger(__name__)


class _Evaluation(NamedTuple):
    model: ScoredModel
    languages: tuple[str, ...]
    scores: dict[str, float]
    samples: list[Sample]
    texts: dict[str, str]


def evaluate(config: Config, model_is_named: bool) -> None:
    """Score a model on the config's validation data as training would, and save and print the scores.

    `model_is_named` says that the command line has set `model`, which is then scored even if it is the run's base.
    """
    with closing_group_at_exit():
        args = evaluation_arguments(config)
        folder = RunFolder(Path(args.output_dir))
        name, trained_here = from_first_rank(args, lambda: _chosen_model(config, folder, model_is_named))
        config, rules = as_stored(config.model_copy(update={"model": name}))
        from_first_rank(args, lambda: check_asked_languages(config, folder.saved_config() if trained_here else None))
        if args.process_index == 0:
            _warn_of_trained_holdouts(config, Path(name).expanduser())
        found = _evaluation(config, args, name, rules, quantize=bool(adapter_base(name)))
    if args.process_index == 0:
        print(score_table(found.languages, found.scores), flush=True)
        changes = (config.config_overrides and scored_overrides(config, name)) or None
        model = found.model._replace(seq_length=config.data.seq_length, config_overrides=changes)
        saved = save_results(folder.path, model, {**found.scores, TEXTS: found.texts}, found.samples, trained_here)
        logger.info("the scores of %s are in %s", name, saved / RESULTS_FILE)
        if found.samples:
            logger.info("the samples are in %s", saved / SAMPLES_FILE)


def _chosen_model(config: Config, run: RunFolder, is_named: bool) -> tuple[str, bool]:
    """Return the name of the model to score, and whether that is the one which the run in `output_dir` has trained."""
    name = config.model
    if isinstance(name, str):
        if not (run.path / CONFIG_FILE).exists():
            return name, False
        if Path(name).expanduser().resolve() == run.path.resolve():
            if run.has_final_model():
                return name, True
        elif is_named or not _began_from(run, config):
            logger.warning("these scores are of %s; for the model trained in %s, set model=null", name, run.path)
            return name, False
    final = Cursor.load(run.path).step if run.has_final_model() else 0
    if checkpoint := newest_checkpoint(run.path, after=final, verify_checksums=False):
        logger.warning("the run is not finished, so these scores are of its newest checkpoint, %s", checkpoint)
    return str(checkpoint or run.final_model()), True


def _began_from(run: RunFolder, config: Config) -> bool:
    """Return whether the config names the run's base, which may have moved, or the model that was extended to it."""
    before = run.saved_config()
    if not isinstance(before.model, str):
        return False
    base, model = base_location(before.model), base_location(str(config.model))
    if model == base or (os.path.isdir(base) and model == saved_fields(base).get(EXTENSION_FIELD, {}).get("base")):
        return True
    recorded = run.plan().base or unrecorded_base(before, config)
    return is_local(config) and not base_difference(before, config, recorded)


def _warn_of_trained_holdouts(config: Config, model: Path) -> None:
    """Warn if the model is of a run that held out less of a source than is now scored."""
    for run in (each for each in (model, model.parent) if (each / CONFIG_FILE).exists()):
        now, then = config.data, RunFolder(run).saved_config().data
        shared = [name for name in now.sources if name in then.sources]
        larger = [
            n for n in shared if (now.source(n).validation.holdout or 0) > (then.source(n).validation.holdout or 0)
        ]
        if larger:
            message = "the run in %s trained on documents that are now held out, so these scores are too good: %s"
            logger.warning(message, run, listed(larger))
        return


def scores_of_unextended_base(config: Config, args: TrainingArguments) -> dict[str, float] | None:
    """Score the model whose vocabulary was extended for this run, if there is one, for the closing table.

    The scores at step 0 cannot stand in for it, because the new tokens are untrained then.
    """
    base = isinstance(config.model, str) and saved_fields(config.model).get(EXTENSION_FIELD, {}).get("base")
    if not (base and args.eval_on_start) or wants("fsdp", args) or wants("deepspeed", args):
        return None
    quiet = copy.copy(args)
    quiet.report_to = []
    plain = with_data(config, language_tokens=False, languages=None).model_copy(
        update={"tokenizer": None, "samples": None}
    )
    rules = rules_in(config.output_dir, config.data.max_validation_documents)
    try:
        scores = _evaluation(plain, quiet, base, rules, quantize=True).scores
    except UserError as error:
        logger.warning("the closing table will lack the scores of %s: %s", base, error)
        return None
    gc.collect()  # hooks keep that model in a cycle, and on the device
    return scores


def _evaluation(config: Config, args: TrainingArguments, name: str, rules: Rules, quantize: bool) -> _Evaluation:
    """Score the model at `name`. `quantize` says whether the config's `lora.quantize` applies to it."""
    config = config.model_copy(update={"model": name})
    tokenizer, languages, validation = from_first_rank(args, lambda: _validation(config, name, rules))
    model = scored_model(
        name, config, tokenizer.used_size, args.device, bool(quantize and config.lora and config.lora.quantize)
    )
    identity = ScoredModel(base_location(name), model_checksum(model, {}))
    fast = FastPath(model, ModelTraits.of(model, config.data.seq_length, packed=False), config, args, packed=False)
    RunFolder(Path(args.output_dir)).create()
    with explaining_out_of_memory(config, args):
        trainer = ScoringTrainer(model, args, validation, languages, fast, tokenizer.encode)
        trainer.evaluate()
    return _Evaluation(identity, languages, trainer.scores.values, trainer.samples, trainer.scores.texts)


def _validation(config: Config, model: str, rules: Rules) -> tuple[RunTokenizer, tuple[str, ...], ValidationSet]:
    """Return the model's tokenizer, its list of languages, and all that is to be scored."""
    data, items = config.data, task_items(config)
    asked = asked_languages(config).values()
    needed = list(dict.fromkeys([*data.source_languages, *asked]))
    sources = list(map(data.source, data.sources))
    nothing = UserError("data.validation: there are no documents to score; give a split, files, tokens or a holdout")
    if not (asked or any(each.validation.holdout != 0 for each in sources)):
        raise nothing
    # A model of ours has the tokenizer that it was trained with, which may differ from the one that its run began with.
    key, choice = ("model", model) if saved_languages(model) else tokenizer_choice(config)
    logger.info("scoring %s with the tokenizer of %s", model, choice)
    tokenizer = load_tokenizer(str(choice), config.trust_remote_code, key)
    if data.language_tokens and (missing := missing_language_tokens(tokenizer, needed)):
        raise UserError(
            f"data.language_tokens: {model} has no token {missing[0]}; score it with data.language_tokens=false"
        )
    tokenizer = RunTokenizer.of(tokenizer, needed, data.language_tokens, rules.document_tokens(data, tokenizer))
    named = NamedTokenizer(tokenizer, str(choice))
    splits = {each.name: validation_split(each, named, rules.divide) for each in sources}
    documents = validation_documents(data, splits, rules.scored_apart)
    if not (asked or any(documents.values())):
        raise nothing
    languages = language_list(config)
    tasks = TaskSet.build(config, items, languages, tokenizer)
    validation = ValidationSet.build(data, documents, languages, tokenizer, rules.scored_apart)
    return tokenizer, languages, replace(validation, tasks=tasks)
