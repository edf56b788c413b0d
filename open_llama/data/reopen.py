"""The data of a run that has begun: its saved plan, with what the config adds for the steps to come."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from open_llama.config.base_model import tokenizer_choice
from open_llama.config.schema import Config, Data
from open_llama.corpus.documents import Texts, content_hash
from open_llama.corpus.fingerprint import fingerprint
from open_llama.corpus.run_tokenizer import RunTokenizer
from open_llama.corpus.sources import training_source, validation_source
from open_llama.corpus.survey import survey
from open_llama.corpus.token_match import TokenMatch
from open_llama.corpus.tokenizer import load_tokenizer, missing_language_tokens
from open_llama.data.differences import future_differs
from open_llama.data.plan import Plan, PlannedSource
from open_llama.data.relocation import relocated
from open_llama.data.resolve import RunData, planned_source
from open_llama.data.run_folder import SavedRun
from open_llama.data.validation import ValidationSet, validation_documents
from open_llama.errors import UserError
from open_llama.mixture.stages import planned_stages

logger = logging.getLogger(__name__)


def reopen(config: Config, saved: SavedRun) -> RunData:
    data, plan, step = config.data, saved.plan, saved.cursor.step
    replanned = future_differs(saved.config, config, plan, step)
    kept = [source for source in plan.sources if not replanned or source.name in plan.sources_before(step)]
    sources = (_skipping(relocated(source, data, saved.config.data), data.skip_bad_rows) for source in kept)
    languages = tuple(dict.fromkeys([*plan.languages, *(data.languages or data.source_languages)]))
    plan = replace(plan, sources=tuple(sources), languages=languages)
    tokenizer = _tokenizer(config, saved, languages)
    if replanned:
        plan = _with_future(config, _with_new_sources(config, plan, tokenizer), step)
    documents = validation_documents(data, {source.name: source.validation for source in plan.sources})
    return RunData(plan, tokenizer, ValidationSet.build(data, documents, languages, tokenizer))


def _tokenizer(config: Config, saved: SavedRun, languages: Sequence[str]) -> RunTokenizer:
    """The checkpoint's. The config's must still be the same one, if it is there to be compared."""
    loaded = load_tokenizer(str(saved.folder), config.trust_remote_code)
    if saved.plan.language_tokens and (missing := missing_language_tokens(loaded, languages)):
        raise UserError(
            f"data.language_tokens: the model has no token {missing[0]}, and cannot gain one in the middle of a run; "
            f"start another run with model={saved.folder}"
        )
    tokenizer = RunTokenizer.of(loaded, languages, saved.plan.language_tokens)
    del loaded
    (key, name), (_, before) = tokenizer_choice(config), tokenizer_choice(saved.config)
    if isinstance(name, str) and (name != before or os.path.isdir(os.path.expanduser(name))):
        named = RunTokenizer.of(load_tokenizer(name, config.trust_remote_code, key), [], language_tokens=False)
        if _identity(named) != _identity(tokenizer):
            change = f"is {name}, and was {before}" if name != before else f"the tokenizer in {name} has changed"
            raise UserError(f"{key}: {change}; it gives other ids than the one in {saved.folder}")
    return tokenizer


def _identity(tokenizer: RunTokenizer) -> tuple[str, int | None]:
    return fingerprint(tokenizer.encode, tokenizer.eos), tokenizer.special_ids["bos_token_id"]


def _with_new_sources(config: Config, plan: Plan, tokenizer: RunTokenizer) -> Plan:
    data, old = config.data, {source.name: source for source in plan.sources}
    match = TokenMatch(tokenizer, str(tokenizer_choice(config)[1]))
    training = match.all({name: training_source(data, name) for name in data.sources if name not in old})
    validation = match.all({name: validation_source(data, name, source) for name, source in training.items()})
    withheld = _held_out(data, plan) if training else frozenset()
    added = []
    for name, source in training.items():
        found = survey(replace(source, withheld=withheld)) if isinstance(source, Texts) else source
        added.append(planned_source(data, found, validation[name], tokenizer, plan.lanes))
    return replace(plan, sources=(*plan.sources, *added))  # last, so that the schedule of the past is the same


def _held_out(data: Data, plan: Plan) -> frozenset[int]:
    """What a new source must not bring into training."""
    holdouts = {s.name: s.validation for s in plan.sources if isinstance(s.validation, Texts) and s.validation.held_out}
    documents = validation_documents(data, holdouts, quiet=True)
    return frozenset(content_hash(text) for texts in documents.values() for text in texts if isinstance(text, str))


def _with_future(config: Config, plan: Plan, step: int) -> Plan:
    data, past = config.data, [stage for stage in plan.stages if stage.start_step < step]
    sizes = {name: next(source.size for source in plan.sources if source.name == name) for name in data.sources}
    # A new source joins the mixture that is in force. Without one, that stage goes on as it was resolved.
    joins = past[-1].shares.keys() != sizes.keys()
    future = planned_stages(data, sizes, plan.global_batch_size, config.training.get("max_steps"), step, joins)
    for name in sizes.keys() - past[-1].shares.keys():
        if not any(stage.shares[name] for stage in future):
            logger.warning("data.sources.%s: is new, but no weights give it a share", name)
    logger.info("the mixture is planned anew from step %d on", future[0].start_step if future else step)
    return replace(plan, stages=(*past, *future))


def _skipping(source: PlannedSource, skip_bad_rows: bool) -> PlannedSource:
    """A run that stopped at a bad row can go on with skipping turned on: the rows before it stay the same."""
    if isinstance(source.texts, Texts):
        source = replace(source, texts=replace(source.texts, skip_bad_rows=skip_bad_rows))
    if isinstance(source.validation, Texts):
        source = replace(source, validation=replace(source.validation, skip_bad_rows=skip_bad_rows))
    return source
