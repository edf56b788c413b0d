"""The text that a tokenizer is trained on: the run's mixture, with bytes standing in for tokens."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from open_llama.config.schema import Config, TrainedTokenizer
from open_llama.corpus.survey import Survey
from open_llama.corpus.tokenizer import train_tokenizer
from open_llama.data.blocks import Lane
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS, source_shares
from open_llama.mixture.size import Size
from open_llama.mixture.stages import stage_lengths

logger = logging.getLogger(__name__)
_BYTES_PER_TOKEN = 4
_PIECE = 1 << 16


def mixture_tokenizer(config: Config, choice: TrainedTokenizer, surveys: Mapping[str, Survey], batch_size: int) -> Any:
    logger.info("training a tokenizer of %d entries on the mixture", choice.train.vocab_size)
    return train_tokenizer(_mixed_text(config, surveys, batch_size, choice.train.max_bytes), choice.train.vocab_size)


def in_pieces(documents: Iterable[str]) -> Iterator[str]:
    """Encoding a whole book at once would take gigabytes."""
    return (text[first : first + _PIECE] for text in documents for first in range(0, len(text), _PIECE))


def _mixed_text(config: Config, surveys: Mapping[str, Survey], batch_size: int, max_bytes: int) -> Iterator[str]:
    total = min(max_bytes, sum(found.text_bytes for found in surveys.values()))
    for name, share in rough_shares(config, surveys, batch_size).items():
        left = share * total
        pieces = in_pieces(Lane(surveys[name].texts, config.seed).documents())
        while left > 0:
            piece = next(pieces)
            left -= len(piece.encode())
            yield piece


def rough_shares(config: Config, surveys: Mapping[str, Survey], batch_size: int) -> dict[str, float]:
    """Over the whole run, so that a language that only a late stage trains is in the vocabulary too."""
    data, sizes = config.data, {}
    for name, found in surveys.items():
        tokens = data.sources[name].size or found.text_bytes / _BYTES_PER_TOKEN
        sizes[name] = Size(tokens, tokens, tokens / data.seq_length, len(found.texts.shards))
    steps, one_pass = config.training.get("max_steps", 1), sum(size.pass_rows for size in sizes.values())
    lengths = stage_lengths([start for _, start, _ in data.mixtures], steps)
    shares = dict.fromkeys(sizes, 0.0)
    for (_, _, mixture), length in zip(data.mixtures, lengths, strict=True):
        # These sizes are too rough to refuse a UniMax budget by.
        rows = min(length * batch_size, (mixture.max_epochs or DEFAULT_MAX_EPOCHS) * one_pass)
        for name, share in source_shares(data, mixture, sizes, rows).items():
            shares[name] += share * length / steps
    return shares
