"""The text that a tokenizer is trained on: from all over each source by the run's mixture, and parallel text."""

import glob
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from open_llama.base_model import model_type
from open_llama.config.resolving import ResolvedConfig
from open_llama.config.schema import TrainedTokenizer
from open_llama.config.source_keys import SourceConfig, SourceKeys, Validation
from open_llama.data.holdout import in_turn
from open_llama.data.records import Skipped
from open_llama.data.shuffling import hash64
from open_llama.data.sources import text_of
from open_llama.data.streams import texts_of
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError
from open_llama.mixture.plan import stage_lengths
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS, Size, sources_by_language
from open_llama.tokenizer.bpe import WORDS, train_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4  # a guess for sizes, until there is a tokenizer
_PIECE_CHARACTERS = 1 << 16
_STREAM_LANES = 8


def from_all_over(source: TextSource, seed: int, wanted_bytes: float, epochs: int | None = None) -> Iterator[str]:
    """Yield the documents in an order whose first `wanted_bytes` come from all over the source."""
    found = source.measurement
    # A lane of a small source has an even sample of it. Reading one through a large source would take too long.
    count = max(1, min(1024, int(found.text_bytes / (wanted_bytes or 1))))
    if source.stream:
        count = 1 if source.stream.copied else _STREAM_LANES
    else:
        source = replace(source, shards=found.shards)
    for epoch in range(epochs) if epochs else itertools.count():
        lanes = (texts_of(source.text_lane(hash64(seed, epoch), index, count, epochs=1)) for index in range(count))
        yield from in_turn(lanes) if source.stream else itertools.chain.from_iterable(lanes)


def mixture_tokenizer(
    config: ResolvedConfig,
    choice: TrainedTokenizer,
    sources: Mapping[str, TextSource],
    pattern: str = WORDS,
    draw: Callable[[TextSource, int, float], Iterator[str]] = from_all_over,
) -> "PreTrainedTokenizerBase":
    """Train a tokenizer on text that is drawn from the sources in the run's own proportions.

    Under `parity` a language's merges come from its own text alone, so each gives as much, and none is repeated.
    """
    data, shares, parity = config.data, rough_shares(config, sources), choice.train.parity
    trained = {name: data.language_of(name) for name in shares if shares[name]}
    by_language = sources_by_language(trained)
    parallel = parallel_text(parity, by_language, "parity") if parity else None
    logger.info("training a tokenizer of %d entries on the mixture", choice.train.vocab_size)
    total = min(choice.train.max_bytes, sum(source.measurement.text_bytes for source in sources.values()))

    def drawn(name: str) -> Iterator[str]:
        left = shares[name] * total
        if parallel:
            of_language = sum(shares[each] for each in by_language[trained[name]])
            left = choice.train.max_bytes / len(by_language) * shares[name] / of_language
        documents = (partial(from_all_over, epochs=1) if parallel else draw)(sources[name], config.seed, left)
        return up_to(in_short_pieces(documents), left)

    texts = {language: itertools.chain.from_iterable(map(drawn, names)) for language, names in by_language.items()}
    return train_tokenizer(texts, choice.train.vocab_size, pattern, model_type(config), parallel)


def parallel_text(pattern: str, languages: Iterable[str], key: str) -> dict[str, list[str]]:
    """Return the documents of each language from the files that a pattern with `{lang}` names. `key` gave it."""
    if "{lang}" not in pattern:
        raise UserError(f"{key}: needs {{lang}} where the language stands, as in news/{{lang}}.jsonl")
    texts = {}
    for language in languages:
        keys = SourceKeys(files=[pattern.replace("{lang}", glob.escape(language))])
        try:
            source = text_of(SourceConfig(language, keys, Validation(holdout=0)), "train")
            texts[language] = list(map(str, source.in_order(Skipped())))
        except UserError as error:
            cause = re.sub(rf"^(data\.sources\.)?{re.escape(language)}(\.files)?: ", "", str(error))
            cause = cause.partition("; ")[0]  # the rest names keys that only a source has
            raise UserError(
                f"{key}: cannot read the parallel text of {language}: {cause}. It must be in UTF-8, as a .txt file "
                "with a document on each line, or as records with the field `text`"
            ) from None
        if not texts[language]:
            raise UserError(f"{key}: the parallel text of {language} is empty")
    fewest, most = (each(texts, key=lambda language: len(texts[language])) for each in (min, max))
    if len(texts[fewest]) < len(texts[most]):
        raise UserError(
            f"{key}: must be the same text in every language, and {fewest} has {len(texts[fewest]):,} documents "
            f"where {most} has {len(texts[most]):,}"
        )
    return texts


def up_to(texts: Iterable[str], size: float) -> Iterator[str]:
    """Yield texts until they hold `size` bytes."""
    for text in texts:
        yield text
        size -= len(text.encode())
        if size <= 0:
            return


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
    steps, shares = config.steps or 1, dict.fromkeys(sizes, 0.0)
    for stage, length in zip(stages, stage_lengths([stage.start_step for stage in stages], steps), strict=True):
        # These sizes are too rough to refuse a UniMax budget by, so the budget is lowered to what they allow.
        epoch_rows = sum(size.epoch_rows for name, size in sizes.items() if stage.source_weights[name] != 0)
        rows = min(length * config.batch_size, (stage.cap or DEFAULT_MAX_EPOCHS) * epoch_rows)
        for name, share in stage.shares(sizes, rows).items():
            shares[name] += share * length / steps
    return shares
