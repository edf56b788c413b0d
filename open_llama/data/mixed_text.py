"""Text from all over each source, in the proportions of a run's mixture, to train a tokenizer on."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from open_llama.base_model import model_type
from open_llama.config.resolving import ResolvedConfig
from open_llama.config.schema import TrainedTokenizer
from open_llama.data.holdout import in_turn
from open_llama.data.shuffling import hash64
from open_llama.data.streams import texts_of
from open_llama.data.text_source import TextSource
from open_llama.mixture.plan import stage_lengths
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS, Size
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
    """Train a tokenizer on text that is drawn from the sources in the run's own proportions."""
    logger.info("training a tokenizer of %d entries on the mixture", choice.train.vocab_size)
    total = min(choice.train.max_bytes, sum(source.measurement.text_bytes for source in sources.values()))

    def mixed_text() -> Iterator[str]:
        for name, share in rough_shares(config, sources).items():
            left = share * total
            pieces = in_short_pieces(draw(sources[name], config.seed, left))
            while left > 0:
                piece = next(pieces)
                left -= len(piece.encode())
                yield piece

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
