"""From a config to the data of a new run: its plan, its tokenizer and its validation set."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from open_llama.base_model import language_list, model_type, tokenizer_choice
from open_llama.config.resolving import ResolvedConfig, resolve
from open_llama.config.schema import Config, Data, TrainedTokenizer, lane_count
from open_llama.console import MANY, with_progress
from open_llama.data.batches import Batches
from open_llama.data.data_plan import DataPlan, PlannedSource
from open_llama.data.holdout import content_hash
from open_llama.data.source import DATA_VERSION, SizeRequest, Source
from open_llama.data.text_source import TextSource, text_sources
from open_llama.errors import UserError
from open_llama.evaluation.validation import ValidationDocuments, ValidationSet, validation_documents
from open_llama.mixture.plan import planned_stages, stage_lengths
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS, Size, ignored_keys
from open_llama.tokenizer.bpe import EARLIER_WORDS, WORDS, train_tokenizer
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.fidelity import FidelityCheck
from open_llama.tokenizer.run_tokenizer import (
    NamedTokenizer,
    RunTokenizer,
    load_tokenizer,
    missing_language_tokens,
)

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4  # a guess for sizes, until there is a tokenizer
# Text that is tokenized before the first step, in equal parts for all sources. Those that fit have exact sizes.
_MEASURED_BYTES = 64_000_000  # half as much for many sources, each of which takes time of its own
_FEWEST_MEASURED_BYTES = 24_000
_CHECKED_PART = 1 / 32  # of that text, on which the ids are compared with those of the stock tokenizer
_MEASURING_THREADS = 3  # one source is read or downloaded while another is tokenized
_PIECE_CHARACTERS = 1 << 16

SourcePair = tuple[Source, Source | None]  # the training and the validation documents


@dataclass(frozen=True)
class RunData:
    plan: DataPlan
    tokenizer: RunTokenizer
    validation: ValidationSet
    steps: int | None  # the length of the run, if the config gives one
    new_tokens: int = 0  # language tokens that were added to the tokenizer just now

    @property
    def batches(self) -> Batches:
        return Batches(self.plan, self.tokenizer.encode, self.tokenizer.delimiters)


def new_run_data(config: Config, ranks: int) -> RunData:
    """Find and measure the sources of a new run, and plan its mixture. Training, `preview` and the loader use this."""
    config = resolve(config, ranks)
    data, steps, batch_size = config.data, config.steps, config.batch_size
    for key in ignored_keys(data.configured_stages):
        logger.warning("%s is ignored: the policy does not read it", key)
    lanes = lane_count(config, batch_size)
    key, choice = tokenizer_choice(config)  # refuses a missing one before any data is read
    found = {name: data.source(name).both_sources() for name in with_progress(data.sources, "finding sources")}
    languages = language_list(config)
    if isinstance(choice, str):
        loaded = load_tokenizer(choice, config.trust_remote_code, key)
        tokenizer, new_tokens = _run_tokenizer(loaded, data, languages)
        found = checked_against(found, NamedTokenizer(tokenizer, choice))
    else:
        _require_text(found)
    documents = validation_documents(data, {name: validation for name, (_, validation) in found.items()})
    withheld = withheld_hashes(text_sources({name: training for name, (training, _) in found.items()}), documents)
    training = {name: source.withholding(withheld) for name, (source, _) in found.items()}
    if not isinstance(choice, str):
        loaded = mixture_tokenizer(config, choice, text_sources(training))
        tokenizer, new_tokens = _run_tokenizer(loaded, data, languages)

    pairs = [(training[name], validation) for name, (_, validation) in found.items()]
    sources = planned_sources(config, pairs, FidelityCheck(loaded, tokenizer.encode), lanes)
    del loaded
    sizes = {source.name: source.size for source in sources}
    plan = DataPlan(
        seed=config.seed,
        seq_length=data.seq_length,
        packing=data.packing,
        global_batch_size=batch_size,
        lanes=lanes,
        languages=languages,
        language_tokens=data.language_tokens,
        # The plan holds the withheld hashes once, for all the sources that it begins with.
        sources=tuple(replace(source, training=source.training.withholding(frozenset())) for source in sources),
        stages=planned_stages(data.configured_stages, sizes, batch_size, steps),
        withheld=withheld,
        fixed_fractions=config.fixed_fractions,
        version=data.version or DATA_VERSION,
        start=tokenizer.document_start(sources[0].language),
        document_tokens=tokenizer.document_tokens,
    )
    return RunData(plan, tokenizer, ValidationSet.build(data, documents, languages, tokenizer), steps, new_tokens)


def checked_against(found: Mapping[str, SourcePair], tokenizer: NamedTokenizer) -> dict[str, SourcePair]:
    """Return the sources ready for a run with this tokenizer, or refuse one that was made with another."""
    return {
        name: (training.checked_against(tokenizer), validation and validation.checked_against(tokenizer))
        for name, (training, validation) in found.items()
    }


def planned_sources(
    config: Config, found: Sequence[SourcePair], fidelity: FidelityCheck, run_lanes: int
) -> tuple[PlannedSource, ...]:
    """Measure the sources, try the tokenizer on a sample of each, and take the checksums of their files."""
    data, count = config.data, len(config.data.sources)
    tokenized = max(_FEWEST_MEASURED_BYTES, _MEASURED_BYTES / count / (2 if count > MANY else 1))
    encoder, check = fidelity.encoder, partial(fidelity.check, characters=tokenized * _CHECKED_PART)
    request = SizeRequest(encoder, data.packing, data.seq_length, run_lanes, config.seed, tokenized, check)

    def planned(source: Source, validation: Source | None) -> PlannedSource:
        training, size, lanes = source.measured(request)
        size, validation = size.scaled_to(data.sources[source.name].size), validation and validation.with_checksums()
        return PlannedSource(data.language_of(source.name), training.with_checksums(), validation, size, lanes)

    if any(isinstance(source, TextSource) for source, _ in found):
        encoder([""])  # so that the threads do not each build its tokenizer
    pool = ThreadPoolExecutor(_MEASURING_THREADS)
    try:
        sources = tuple(
            each.result()
            for each in with_progress([pool.submit(planned, *each) for each in found], "measuring sources")
        )
    finally:
        pool.shutdown(cancel_futures=True)
    fidelity.report()
    return sources


def _run_tokenizer(tokenizer: Any, data: Data, languages: Sequence[str]) -> tuple[RunTokenizer, int]:
    """Return the tokenizer with any language tokens that it lacks, and how many were added."""
    added = missing_language_tokens(tokenizer, languages) if data.language_tokens else []
    tokenizer.add_tokens(added, special_tokens=True)
    tokens = data.tokens_around_documents(tokenizer)
    if tokens != DocumentTokens.own(tokenizer):
        logger.info("documents open with %s and close with %s (see data.document_tokens)", *tokens)
    tokens.record_in(tokenizer)
    return RunTokenizer.of(tokenizer, languages, data.language_tokens, tokens), len(added)


def _require_text(found: Mapping[str, SourcePair]) -> None:
    for name, pair in found.items():
        for source in pair:
            if source and not isinstance(source, TextSource):
                raise UserError(
                    f"tokenizer.train: data.sources.{name} names {source.description}, which is tokenized already; "
                    "name its tokenizer instead"
                )


def withheld_hashes(sources: Mapping[str, TextSource], documents: ValidationDocuments) -> frozenset[int]:
    """Return the hashes of held-out documents whose copies the source with the smallest holdout would train on."""
    smallest = min((source.holdout for source in sources.values()), default=0) * 2**64
    held_out = (text for name, source in sources.items() if source.holdout for text in documents[name])
    hashes = (content_hash(text) for text in held_out if isinstance(text, str))
    return frozenset(value for value in hashes if value >= smallest)


def mixture_tokenizer(config: ResolvedConfig, choice: TrainedTokenizer, sources: Mapping[str, TextSource]) -> Any:
    """Train a tokenizer on text that is drawn from the sources in the run's own proportions."""
    logger.info("training a tokenizer of %d entries on the mixture", choice.train.vocab_size)
    total = min(choice.train.max_bytes, sum(source.measurement.text_bytes for source in sources.values()))

    def mixed_text() -> Iterator[str]:
        for name, share in rough_shares(config, sources).items():
            left = share * total
            pieces = in_short_pieces(sources[name].mixed(config.seed, left))
            while left > 0:
                piece = next(pieces)
                left -= len(piece.encode())
                yield piece

    pattern = EARLIER_WORDS if config.data.follows_earlier_rules else WORDS
    return train_tokenizer(mixed_text(), choice.train.vocab_size, pattern, model_type(config))


def in_short_pieces(documents: Iterable[str]) -> Iterator[str]:
    """Cut long documents into pieces, because a tokenizer's trainer would need gigabytes for a whole book."""
    size = _PIECE_CHARACTERS
    return (text[first : first + size] for text in documents for first in range(0, len(text), size))


def rough_shares(config: ResolvedConfig, sources: Mapping[str, TextSource]) -> dict[str, float]:
    """Return each source's share of the whole run, with bytes standing in for tokens.

    All stages count, so that a language which only a late stage trains is in the vocabulary too.
    """
    data, sizes, stages = config.data, {}, config.data.configured_stages
    for name, source in sources.items():
        tokens = data.sources[name].size or source.measurement.text_bytes / _BYTES_PER_TOKEN
        sizes[name] = Size(tokens, tokens, tokens / data.seq_length, len(source.measurement.shards))
    steps, epoch_rows = config.steps or 1, sum(size.epoch_rows for size in sizes.values())
    shares = dict.fromkeys(sizes, 0.0)
    for stage, length in zip(stages, stage_lengths([stage.start_step for stage in stages], steps), strict=True):
        # These sizes are too rough to refuse a UniMax budget by, so the budget is lowered to what they allow.
        rows = min(length * config.batch_size, (stage.mixture.max_epochs or DEFAULT_MAX_EPOCHS) * epoch_rows)
        for name, share in stage.shares(sizes, rows).items():
            shares[name] += share * length / steps
    return shares
