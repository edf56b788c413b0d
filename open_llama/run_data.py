"""From a config to the data of a new run: its plan, its tokenizer and its validation set."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from open_llama.base_model import language_list, tokenizer_choice
from open_llama.config.resolving import ResolvedConfig, resolve
from open_llama.config.schema import Config, Data, DocumentTokenKeys, TrainedTokenizer, lane_count
from open_llama.console import MANY, listed, with_progress
from open_llama.data.batches import Batches
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import DataPlan, PlannedSource
from open_llama.data.holdout import ONLY_COPIES
from open_llama.data.mixed_text import mixture_tokenizer
from open_llama.data.sizes import SizeRequest
from open_llama.data.sources import (
    Divide,
    Scored,
    Source,
    SourcePair,
    both_splits,
    divided,
    text_sources,
    validation_documents,
)
from open_llama.data.streams import Demand
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError
from open_llama.evaluation.validation import ValidationSet
from open_llama.mixture.plan import planned_stages
from open_llama.mixture.policies import ignored_keys
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.fidelity import FidelityCheck
from open_llama.tokenizer.run_tokenizer import (
    NamedTokenizer,
    RunTokenizer,
    load_tokenizer,
    missing_language_tokens,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# Text that is tokenized before the first step, in equal parts for all sources. Those that fit have exact sizes.
_MEASURED_BYTES = 64_000_000  # half as much for many sources, each of which takes time of its own
_FEWEST_MEASURED_BYTES = 24_000
_CHECKED_PART = 1 / 32  # of that text, on which the ids are compared with those of the stock tokenizer
_MEASURING_THREADS = 3  # one source is read or downloaded while another is tokenized


@dataclass(frozen=True)
class Rules:
    """What a new run goes by where its config is silent. One that belongs with stored runs gets theirs instead."""

    divide: Divide = divided
    usual_tokens: Callable[["PreTrainedTokenizerBase"], DocumentTokens] = DocumentTokens.as_trained
    train: Callable[[ResolvedConfig, TrainedTokenizer, Mapping[str, TextSource]], "PreTrainedTokenizerBase"] = (
        mixture_tokenizer
    )
    balances_experts: bool = True
    regularises_repeats: bool = True
    began_under: int | None = None
    most_lanes: int | None = None  # of a stream. With None, each gets as many as suit it.
    scored_apart: tuple[str, ...] = ()

    def document_tokens(self, data: Data, tokenizer: "PreTrainedTokenizerBase") -> DocumentTokens:
        """Return the tokens that open and close documents."""
        given = data.document_tokens or DocumentTokenKeys()
        return self.usual_tokens(tokenizer).with_given(tokenizer, given.start, given.end)


TODAYS_RULES = Rules()


@dataclass(frozen=True)
class RunData:
    plan: DataPlan
    tokenizer: RunTokenizer
    validation: ValidationSet
    steps: int | None  # the length of the run, if the config gives one
    new_tokens: int = 0  # language tokens that were added to the tokenizer just now
    cursor: Cursor = field(default_factory=Cursor)  # of the checkpoint, if the run has begun
    first_untaught: int | None = None  # the first id of the tokenizer that the teacher's lacks, if any

    @property
    def batches(self) -> Batches:
        return Batches(self.plan, self.tokenizer)


def new_run_data(config: Config, ranks: int, rules: Rules = TODAYS_RULES) -> RunData:
    """Find and measure the sources of a new run, and plan its mixture. Training, `preview` and the loader use this."""
    config = resolve(config, ranks)
    data, steps, batch_size = config.data, config.steps, config.batch_size
    for key in ignored_keys(data.configured_stages):
        logger.warning("%s is ignored: the policy does not read it", key)
    for stage in data.configured_stages:
        stage.check_weights()
    lanes = lane_count(config, batch_size, rules.most_lanes)
    key, choice = tokenizer_choice(config)  # refuses a missing one before any data is read
    languages, named = language_list(config), None
    if isinstance(choice, str):
        loaded = load_tokenizer(choice, config.trust_remote_code, key)
        tokenizer, new_tokens = _run_tokenizer(loaded, data, languages, rules)
        named = NamedTokenizer(tokenizer, choice)
    names = with_progress(data.sources, "finding sources")
    found = {name: both_splits(data.source(name), named, rules.divide) for name in names}
    documents = validation_documents(data, {name: validation for name, (_, validation) in found.items()})
    scored = Scored(documents, named.tokenizer if named else None)
    training = {name: scored.left_out_of(source) for name, (source, _) in found.items()}
    if not isinstance(choice, str):
        loaded = rules.train(config, choice, text_sources(training))
        tokenizer, new_tokens = _run_tokenizer(loaded, data, languages, rules)

    pairs = [(training[name], validation) for name, (_, validation) in found.items()]
    sources = planned_sources(config, pairs, tokenizer, loaded, lanes, scored, rules)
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
        sources=tuple(replace(as_planned(source), began_under=rules.began_under) for source in sources),
        stages=planned_stages(data.configured_stages, sizes, batch_size, steps),
        withheld=scored.hashes if text_sources(training) else frozenset(),
        withheld_ids=scored.of_folders if any(each.is_streamed for each in training.values()) else frozenset(),
        fixed_fractions=config.fixed_fractions,
        start=tokenizer.document_start(sources[0].language),
        document_tokens=tokenizer.document_tokens,
        balances_experts=rules.balances_experts,
        regularises_repeats=rules.regularises_repeats,
    )
    return RunData(plan, tokenizer, ValidationSet.build(data, documents, languages, tokenizer), steps, new_tokens)


def as_planned(source: PlannedSource, withheld: frozenset[int] = frozenset()) -> PlannedSource:
    """Return a source as a plan has it, which holds the withheld hashes once. A cached one may need more of its own."""
    if isinstance(text := source.training, TextSource):
        source = replace(source, training=text.withholding(withheld if source.copies and text.counted else frozenset()))
    return replace(source, guarded=True)


def report_copies(counts: Mapping[str, int]) -> None:
    if found := [f"{name} ({count:,})" for name, count in counts.items() if count]:
        message = "%s training documents are exact copies of validation documents, and are left out: %s"
        logger.warning(message, f"{sum(counts.values()):,}", listed(found))


def size_request(config: Config, tokenizer: RunTokenizer, demand: Demand) -> SizeRequest:
    data, count = config.data, len(config.data.sources)
    tokenized = max(_FEWEST_MEASURED_BYTES, _MEASURED_BYTES / count / (2 if count > MANY else 1))
    return SizeRequest(tokenizer, data.packing, data.seq_length, demand, config.seed, tokenized, lambda *_: None)


def planned_sources(
    config: ResolvedConfig,
    found: Sequence[SourcePair],
    tokenizer: RunTokenizer,
    stock: "PreTrainedTokenizerBase",
    run_lanes: int,
    scored: Scored,
    rules: Rules = TODAYS_RULES,
) -> tuple[PlannedSource, ...]:
    """Measure the sources, compare our ids with the `stock` tokenizer's on a sample of each, and take checksums."""
    data, fidelity = config.data, FidelityCheck(stock, tokenizer.encode)
    limit = run_lanes if run_lanes < config.batch_size or rules.most_lanes else None
    request = size_request(
        config, tokenizer, Demand(limit, config.batch_size, sum(each.is_streamed for each, _ in found))
    )
    request = request._replace(check=partial(fidelity.check, characters=request.tokenized_bytes * _CHECKED_PART))

    def planned(source: Source, validation: Source | None) -> PlannedSource:
        training, size, lanes, copies = source.measured(request)
        size, validation = size.scaled_to(data.sources[source.name].size), validation and validation.with_checksums()
        found = PlannedSource(data.language_of(source.name), training.with_checksums(), validation, size, lanes)
        if not (scored.of_folders and isinstance(training, TextSource) and training.counted):
            return replace(found, copies=copies)
        if len(emptied := scored.ids.copies_in(store := training.store(tokenizer), source.name)) == len(store):
            raise UserError(f"data.sources.{source.name}: the source has no documents{ONLY_COPIES}")
        return replace(found, copies=copies + len(emptied), emptied=emptied)

    if any(isinstance(source, TextSource) for source, _ in found):
        tokenizer.encode([""])  # so that the threads do not each build its tokenizer
    pool = ThreadPoolExecutor(_MEASURING_THREADS)
    try:
        sources = tuple(
            each.result()
            for each in with_progress([pool.submit(planned, *each) for each in found], "measuring sources")
        )
    finally:
        pool.shutdown(cancel_futures=True)
    fidelity.report()
    report_copies({source.name: source.copies for source in sources})
    return sources


def _run_tokenizer(
    tokenizer: "PreTrainedTokenizerBase", data: Data, languages: Sequence[str], rules: Rules
) -> tuple[RunTokenizer, int]:
    """Return the tokenizer with any language tokens that it lacks, and how many were added."""
    added = missing_language_tokens(tokenizer, languages) if data.language_tokens else []
    tokenizer.add_tokens(added, special_tokens=True)
    tokens = rules.document_tokens(data, tokenizer)
    if tokens != DocumentTokens.own(tokenizer):
        logger.info("documents open with %s and close with %s (see data.document_tokens)", *tokens)
    tokens.record_in(tokenizer)
    return RunTokenizer.of(tokenizer, languages, data.language_tokens, tokens), len(added)
