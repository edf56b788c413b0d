"""Scoring a model outside of training, on the validation data of a config and exactly as a run would."""

import copy
import gc
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from open_llama.config.base_model import (
    EXTENSION_FIELD,
    adapter_base,
    language_list,
    saved_fields,
    saved_languages,
    tokenizer_choice,
)
from open_llama.config.schema import Config, with_data
from open_llama.console import listed
from open_llama.data.tasks import TaskSet, task_items
from open_llama.data.validation import ValidationSet, validation_documents
from open_llama.errors import UserError
from open_llama.model.loading import scored_model
from open_llama.run.folder import CONFIG_FILE, RunFolder, as_stored
from open_llama.run.metrics import FORMAT_VERSION
from open_llama.run.samples import SAMPLES_FILE, Sample, add_samples
from open_llama.storage import write_versioned
from open_llama.tokenizer.loading import NamedTokenizer, RunTokenizer, load_tokenizer, missing_language_tokens
from open_llama.training.fast_path import FastPath, ModelTraits
from open_llama.training.launch import (
    closing_group_at_exit,
    evaluation_arguments,
    from_first_rank,
    wants,
)
from open_llama.training.scores import ScoringTrainer, score_table
from open_llama.training.stops import explaining_out_of_memory

logger = logging.getLogger(__name__)


def evaluate(config: Config) -> None:
    """Score a model on the config's validation data as training would, write `eval_results.json`, and print it."""
    with closing_group_at_exit():
        args = evaluation_arguments(config)
        folder = RunFolder(Path(args.output_dir))
        name = config.model if isinstance(config.model, str) else str(folder.final_model())
        if args.process_index == 0 and folder.has_final_model() and Path(name).resolve() != folder.path.resolve():
            logger.warning(
                "these scores are of %s; for the model trained in %s, add model=%s", name, *[folder.path] * 2
            )
        if args.process_index == 0:
            _warn_of_trained_holdouts(config, Path(name).expanduser())
        languages, results, samples = _scores(as_stored(config), args, name, quantize=bool(adapter_base(name)))
    if args.process_index == 0:
        write_versioned(folder.path / "eval_results.json", FORMAT_VERSION, results)
        add_samples(folder.path, [each._replace(step=None) for each in samples])
        print(score_table(languages, results), flush=True)
        if samples:
            logger.info("the samples are in %s", folder.path / SAMPLES_FILE)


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


def scores_of_unextended_base(config: Config, args: Any) -> dict[str, float] | None:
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
    try:
        scores = _scores(plain, quiet, base, quantize=True)[1]
    except UserError as error:
        logger.warning("the closing table will lack the scores of %s: %s", base, error)
        return None
    gc.collect()  # hooks keep that model in a cycle, and on the device
    return scores


def _scores(
    config: Config, args: Any, name: str, quantize: bool
) -> tuple[tuple[str, ...], dict[str, float], list[Sample]]:
    """Return the list of languages, and the scores and samples of the model at `name`.

    `quantize` says whether the config's `lora.quantize` applies to it.
    """
    config = config.model_copy(update={"model": name})
    tokenizer, languages, validation = from_first_rank(args, lambda: _validation(config, name))
    model = scored_model(
        name, config, tokenizer.used_size, args.device, bool(quantize and config.lora and config.lora.quantize)
    )
    fast = FastPath(model, ModelTraits.of(model, config.data.seq_length, packed=False), config, args, packed=False)
    RunFolder(Path(args.output_dir)).create()
    with explaining_out_of_memory(config, args):
        trainer = ScoringTrainer(model, args, validation, languages, fast, tokenizer.encode)
        scores = trainer.evaluate()
    kept = (
        key for key in scores if key.endswith(("_loss", "_bpb", "_stderr", "_tokens")) or key.startswith("eval_task_")
    )
    return languages, {key: scores[key] for key in kept}, trainer.samples


def _validation(config: Config, model: str) -> tuple[RunTokenizer, tuple[str, ...], ValidationSet]:
    """Return the model's tokenizer, its list of languages, and all that is to be scored."""
    data, items = config.data, task_items(config)
    asked = [*(task.lang for task in (config.tasks or {}).values()), *(config.samples or ())]
    needed = list(dict.fromkeys([*data.source_languages, *asked]))
    sources = {name: data.source(name).validation_source() for name in data.sources}
    nothing = UserError("data.validation: there are no documents to score; give a split, files, tokens or a holdout")
    if not (asked or any(sources.values())):
        raise nothing
    # A model of ours has the tokenizer that it was trained with, which may differ from the one that its run began with.
    key, choice = ("model", model) if saved_languages(model) else tokenizer_choice(config)
    logger.info("scoring %s with the tokenizer of %s", model, choice)
    tokenizer = load_tokenizer(str(choice), config.trust_remote_code, key)
    if data.language_tokens and (missing := missing_language_tokens(tokenizer, needed)):
        raise UserError(
            f"data.language_tokens: {model} has no token {missing[0]}; score it with data.language_tokens=false"
        )
    tokenizer = RunTokenizer.of(tokenizer, needed, data.language_tokens, data.tokens_around_documents(tokenizer))
    named = NamedTokenizer(tokenizer, str(choice))
    documents = validation_documents(
        data, {name: each and each.checked_against(named) for name, each in sources.items()}
    )
    if not (asked or any(documents.values())):
        raise nothing
    languages = language_list(config)
    tasks = TaskSet.build(config, items, languages, tokenizer)
    return tokenizer, languages, replace(ValidationSet.build(data, documents, languages, tokenizer), tasks=tasks)
