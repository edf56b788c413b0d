"""`construct_dataset`: Open-Llama's entry point, which gives a mixture as a finite `datasets.IterableDataset`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import datasets
import numpy as np
from pydantic import Field

from open_llama.config.loading import validated
from open_llama.config.source_keys import Reading
from open_llama.data.documents import IGNORED, DocumentMaker
from open_llama.data.listing import file_shards
from open_llama.data.packing import Packer, Position
from open_llama.data.streams import LANE_DOCUMENTS, Stream, TextLane, TokenizedLane, texts_of
from open_llama.data.text_copy import CopyLane
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError
from open_llama.mixture.schedule import Schedule, largest_divisor
from open_llama.sections import Count, Globs, Name, Packing, Section
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.run_tokenizer import Delimiters, delimiters

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SEED = 42
_MAX_LANES = 32
_CHECKED_BYTES = 16_000_000  # a source up to this size is read whole at once, which finds its bad records


class _DatasetConfig(Section):
    mode: Literal["pretrain"]
    data: Annotated[dict[Name, Globs], Field(min_length=1)]
    seq_length: Count | None = None
    concat_multiple_sequence: bool = False
    text_field: Name = "text"
    skip_bad_rows: bool = False
    # Open-Llama's configs hold these. Nothing here needs them.
    num_sequences: Count | None = None
    split_by_shard: bool | None = None
    tokenizer_model_path: str | None = None


class _RowsInOrder(TokenizedLane):
    window = (1, 1)  # so that a document goes on in the next row


@dataclass(frozen=True)
class _Rows:
    encoder: Encoder
    delimiters: Delimiters
    packing: Packing
    length: int

    def of(self, text: TextLane | CopyLane) -> Iterator[dict[str, Any]]:
        lane = _RowsInOrder(text, DocumentMaker(self.encoder, self.delimiters.eos, text.source.reading))
        packer = Packer(lane, self.delimiters, self.packing, self.length, Position(), every_row=True)
        while rows := packer.take(1, wanted=[0]):
            labels = rows[0].shift_labels.astype(np.int64)  # stock models shift for themselves
            yield {"input_ids": np.where(labels == IGNORED, self.delimiters.pad, labels), "labels": labels}


def construct_dataset(
    dataset_config: Mapping[str, Any], tokenizer: "PreTrainedTokenizerBase | None", return_raw_text: bool = False
) -> datasets.IterableDataset:
    """Stream a shuffled mixture of local files, until its first source ends.

    Args:
        dataset_config: `mode` ("pretrain"), `data` (name to glob, weighted by shard count), `seq_length`,
            `concat_multiple_sequence` (true packs by `window`, false by `pad`) and `num_sequences` (unused).
            `text_field` and `skip_bad_rows` are as in a run config.
        tokenizer: a transformers tokenizer. It is not changed, and may be None with `return_raw_text`.
        return_raw_text: give each document as `text`, instead of rows of tokens.

    Returns:
        Rows of `text`, or of the tensors `input_ids` (text tokens and EOS) and `labels` (a copy, -100 on padding).

    Raises:
        UserError: for a bad config or file.
    """
    config, sources, counts = validated(_DatasetConfig, dataset_config), [], []
    for name, globs in config.data.items():
        shards = tuple(file_shards(globs, f"data.{name}"))
        source = TextSource(name, shards, Reading(text_field=config.text_field), config.skip_bad_rows)
        source = source.with_checksums().cached_if_small(_CHECKED_BYTES, len(config.data))
        found = source.measurement
        stream, count = (source.stream or Stream(remote=False)).dealt(source, _MAX_LANES)
        sources.append(replace(source, shards=found.shards, stream=stream))
        counts.append(largest_divisor(count, int(found.documents / LANE_DOCUMENTS)))
    if return_raw_text:
        rows = None
    elif config.seq_length is None:
        raise UserError("seq_length: required")
    elif tokenizer is None or not hasattr(tokenizer, "eos_token_id"):
        raise UserError(
            f"tokenizer: expected the result of AutoTokenizer.from_pretrained, not {type(tokenizer).__name__}"
        )
    else:
        packing: Packing = "window" if config.concat_multiple_sequence else "pad"
        rows = _Rows(
            Encoder(tokenizer), delimiters(tokenizer, DocumentTokens.own(tokenizer)), packing, config.seq_length
        )
    # `datasets` deals the items of a list argument to workers and nodes.
    arguments = {"lanes": list(range(min(counts))), "count": min(counts), "sources": tuple(sources), "rows": rows}
    dataset = datasets.IterableDataset.from_generator(_mixed, gen_kwargs=arguments)
    return dataset if return_raw_text else dataset.with_format("torch")


def _mixed(lanes: list[int], count: int, sources: Sequence[TextSource], rows: _Rows | None) -> Iterator[dict[str, Any]]:
    """Yield the items of each of these lanes, weighted by shard count, until the lane's first source ends."""
    schedule = Schedule([len(source.shards) for source in sources], batch_size=1)
    for index in lanes:
        parts = [source.text_lane(_SEED, index, count, epochs=1) for source in sources]
        streams = [rows.of(lane) if rows else ({"text": text} for text in texts_of(lane)) for lane in parts]
        for step in itertools.count():
            item = next(streams[schedule.sources(step)[0]], None)
            if item is None:
                break
            yield item
