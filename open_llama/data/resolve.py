"""From a config to the data of a run: its plan, tokenizer and validation set. Training and `preview` both come here."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from open_llama.config.base_model import language_list, tokenizer_choice
from open_llama.config.batch import global_batch_size, lane_count
from open_llama.config.schema import Config, TrainedTokenizer
from open_llama.corpus.documents import Texts, content_hash, training_texts, validation_texts
from open_llama.corpus.run_tokenizer import RunTokenizer
from open_llama.corpus.survey import Survey, survey
from open_llama.corpus.tokenizer import load_tokenizer, missing_language_tokens, train_tokenizer
from open_llama.data.batches import Batches
from open_llama.data.lanes import source_lanes
from open_llama.data.measure import measured_size
from open_llama.data.plan import Plan, PlannedSource
from open_llama.data.tokenizer_text import mixed_text
from open_llama.data.validation import Documents, ValidationSet, validation_documents
from open_llama.mixture.policies import ignored_keys
from open_llama.mixture.stages import planned_stages

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    plan: Plan
    tokenizer: RunTokenizer
    validation: ValidationSet
    new_tokens: int = 0  # language tokens that were added to the tokenizer just now

    @property
    def batches(self) -> Batches:
        return Batches(self.plan, self.tokenizer.encode, self.tokenizer.delimiters)


def resolve(config: Config, ranks: int) -> RunData:
    """Find and measure the sources of a new run. Nothing is written."""
    data = config.data
    for key in ignored_keys(data):
        logger.warning("%s is ignored: the policy does not read it", key)
    batch_size = global_batch_size(config, ranks)
    lanes = lane_count(config, batch_size)
    key, choice = tokenizer_choice(config)  # refuses a missing one before any data is read
    texts = {name: training_texts(data, name) for name in data.sources}
    validation = {name: validation_texts(data, name, texts[name]) for name in data.sources}
    languages = language_list(config)
    documents = validation_documents(data, validation)
    withheld = _withheld(texts, documents)
    surveys = {name: survey(replace(texts[name], withheld=withheld)) for name in data.sources}

    tokenizer, new_tokens = _tokenizer(config, key, choice, languages, surveys, batch_size)
    measured = {
        name: measured_size(surveys[name], tokenizer.encode, data.packing, data.seq_length) for name in data.sources
    }
    sizes = {name: size.declared(data.sources[name].size) for name, size in measured.items()}
    stages = planned_stages(data, sizes, batch_size, config.training.get("max_steps"))
    sources = tuple(
        PlannedSource(
            language=data.language_of(name),
            texts=replace(surveys[name].texts, withheld=frozenset()),
            validation=validation[name],
            size=sizes[name],
            lanes=source_lanes(lanes, size.pass_rows, surveys[name].documents, size.tokens),
        )
        for name, size in measured.items()
    )
    plan = Plan(
        config.seed,
        data.seq_length,
        data.packing,
        batch_size,
        lanes,
        languages,
        data.language_tokens,
        sources,
        stages,
        withheld,
    )
    scored = ValidationSet.build(data, documents, languages, tokenizer)
    return RunData(plan, tokenizer, scored, new_tokens)


def reopen(config: Config, plan: Plan, checkpoint: Path) -> RunData:
    """The data of a run that has begun, from its saved plan and the tokenizer in its checkpoint."""
    plan = replace(plan, sources=tuple(_skipping(source, config.data.skip_bad_rows) for source in plan.sources))
    tokenizer = RunTokenizer.of(
        load_tokenizer(str(checkpoint), config.trust_remote_code), plan.languages, plan.language_tokens
    )
    documents = validation_documents(config.data, {source.name: source.validation for source in plan.sources})
    scored = ValidationSet.build(config.data, documents, plan.languages, tokenizer)
    return RunData(plan, tokenizer, scored)


def _tokenizer(
    config: Config,
    key: str,
    choice: str | TrainedTokenizer,
    languages: Sequence[str],
    surveys: Mapping[str, Survey],
    batch_size: int,
) -> tuple[RunTokenizer, int]:
    """And how many language tokens were added to it."""
    if isinstance(choice, str):
        tokenizer = load_tokenizer(choice, config.trust_remote_code, key)
    else:
        logger.info("training a tokenizer of %d entries on the mixture", choice.train.vocab_size)
        tokenizer = train_tokenizer(
            mixed_text(config, surveys, batch_size, choice.train.max_bytes), choice.train.vocab_size
        )
    added = missing_language_tokens(tokenizer, languages) if config.data.language_tokens else []
    tokenizer.add_tokens(added, special_tokens=True)
    return RunTokenizer.of(tokenizer, languages, config.data.language_tokens), len(added)


def _skipping(source: PlannedSource, skip_bad_rows: bool) -> PlannedSource:
    """A run that stopped at a bad row can go on with skipping turned on: the rows before it stay the same."""
    validation = source.validation and replace(source.validation, skip_bad_rows=skip_bad_rows)
    return replace(source, texts=replace(source.texts, skip_bad_rows=skip_bad_rows), validation=validation)


def _withheld(texts: Mapping[str, Texts], documents: Documents) -> frozenset[int]:
    """Held-out documents whose copies the smallest holdout would let into training."""
    smallest = min(source.holdout for source in texts.values()) * 2**64
    hashes = (content_hash(text) for name, source in texts.items() if source.holdout for text in documents[name])
    return frozenset(digest for digest in hashes if digest >= smallest)
