"""From a config to the data of a run: its plan, tokenizer and validation set. Training and `preview` both come here."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from open_llama.config.base_model import language_list, tokenizer_choice
from open_llama.config.batch import global_batch_size, lane_count
from open_llama.config.schema import Config, Data
from open_llama.corpus.digests import with_digests
from open_llama.corpus.documents import Texts, content_hash
from open_llama.corpus.run_tokenizer import RunTokenizer
from open_llama.corpus.sources import Documents, training_source, validation_source
from open_llama.corpus.survey import Survey, survey
from open_llama.corpus.token_folder import TokenizedTexts
from open_llama.corpus.token_match import TokenMatch
from open_llama.corpus.tokenizer import load_tokenizer, missing_language_tokens
from open_llama.data.batches import Batches
from open_llama.data.lanes import source_lanes
from open_llama.data.measure import measured_size, token_folder_size
from open_llama.data.plan import Plan, PlannedSource
from open_llama.data.tokenizer_text import mixture_tokenizer
from open_llama.data.validation import Chosen, ValidationSet, validation_documents
from open_llama.errors import UserError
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
    training = {name: training_source(data, name) for name in data.sources}
    validation = {name: validation_source(data, name, training[name]) for name in data.sources}
    languages = language_list(config)
    if isinstance(choice, str):
        tokenizer, new_tokens = _for_run(load_tokenizer(choice, config.trust_remote_code, key), data, languages)
        match = TokenMatch(tokenizer, choice)
        training, validation = match.all(training), match.all(validation)
    else:
        _refuse_token_folders([*training.values(), *validation.values()])
    documents = validation_documents(data, validation)
    texts = {name: source for name, source in training.items() if isinstance(source, Texts)}
    withheld = _withheld(texts, documents)
    surveys = {name: survey(replace(source, withheld=withheld)) for name, source in texts.items()}
    if not isinstance(choice, str):
        tokenizer, new_tokens = _for_run(mixture_tokenizer(config, choice, surveys, batch_size), data, languages)

    sources = tuple(
        planned_source(
            data,
            source if isinstance(source, TokenizedTexts) else _without_withheld(surveys[name]),
            validation[name],
            tokenizer,
            lanes,
        )
        for name, source in training.items()
    )
    sizes = {source.name: source.size for source in sources}
    stages = planned_stages(data, sizes, batch_size, config.training.get("max_steps"))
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


def planned_source(
    data: Data, found: Survey | TokenizedTexts, validation: Documents | None, tokenizer: RunTokenizer, run_lanes: int
) -> PlannedSource:
    if isinstance(found, TokenizedTexts):
        size, lanes = token_folder_size(found, data.seq_length), 1
    else:
        size = measured_size(found, tokenizer.encode, data.packing, data.seq_length)
        lanes = source_lanes(run_lanes, size.pass_rows, found.documents, size.tokens)
    texts = _with_digests(found if isinstance(found, TokenizedTexts) else found.texts)
    size = size.declared(data.sources[texts.name].size)
    return PlannedSource(data.language_of(texts.name), texts, validation and _with_digests(validation), size, lanes)


def _with_digests(source: Documents) -> Documents:
    if isinstance(source, Texts):
        return replace(source, shards=with_digests(source.shards))
    return replace(source, shards=with_digests(source.shards))


def _without_withheld(found: Survey) -> Survey:
    """The plan holds those hashes once, for all the sources that it begins with."""
    return replace(found, texts=replace(found.texts, withheld=frozenset()))


def _for_run(tokenizer: Any, data: Data, languages: Sequence[str]) -> tuple[RunTokenizer, int]:
    """And how many language tokens were added to it."""
    added = missing_language_tokens(tokenizer, languages) if data.language_tokens else []
    tokenizer.add_tokens(added, special_tokens=True)
    return RunTokenizer.of(tokenizer, languages, data.language_tokens), len(added)


def _refuse_token_folders(sources: Sequence[Documents | None]) -> None:
    for source in sources:
        if isinstance(source, TokenizedTexts):
            raise UserError(f"tokenizer.train: {source.folder} is tokenized already; name its tokenizer instead")


def _withheld(texts: Mapping[str, Texts], documents: Chosen) -> frozenset[int]:
    """Held-out documents whose copies the smallest holdout would let into training."""
    smallest = min((source.holdout for source in texts.values()), default=0) * 2**64
    held_out = (text for name, source in texts.items() if source.holdout for text in documents[name])
    hashes = (content_hash(text) for text in held_out if isinstance(text, str))
    return frozenset(digest for digest in hashes if digest >= smallest)
