"""A source that is tokenized already: a folder that `open-llama tokenize` or plain datatrove has written."""

import logging
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from open_llama.config.source_keys import SourceConfig, Split
from open_llama.data.documents import Document
from open_llama.data.holdout import ONLY_COPIES, ScoredIds, held_out_numbers
from open_llama.data.shards import at_present_paths, report_new_file, with_checksums
from open_llama.data.shuffling import hash64
from open_llama.data.sizes import Measured, SizeRequest, stored_size
from open_llama.data.store import Ranges, Store, StoreLane
from open_llama.data.token_folder import TokenFolder, TokenShard, open_token_folder
from open_llama.errors import UserError, under_key
from open_llama.sections import Packing
from open_llama.tokenizer.run_tokenizer import NamedTokenizer, RunTokenizer

logger = logging.getLogger(__name__)

_SAMPLED_DOCUMENTS = 64


@dataclass(frozen=True)
class TokenSource:
    """The documents of a token folder. It has the methods of a `TextSource` that a run needs."""

    description: ClassVar[str] = "a token folder"
    is_streamed: ClassVar[bool] = False

    name: str
    folder: TokenFolder
    holdout: tuple[int, ...] = ()  # the numbers of the documents that are held out, in the order of their scoring
    held_out: bool = False  # whether to read those instead of the rest
    copies: tuple[int, ...] = ()  # the numbers of other documents that are copies of scored ones
    packing: Packing | None = None  # in place of `data.packing`

    @classmethod
    def find(cls, config: SourceConfig, split: Split) -> Self:
        if split == "train" and config.kind("validation") != "files":
            for key in config.keys.reading.model_dump(exclude_defaults=True):
                logger.warning("%s.%s is ignored, because a token folder is past that step", config.key(split), key)
        with under_key(f"{config.key(split)}.tokens"):
            return cls(config.name, open_token_folder(config.names(split).tokens or ""))

    @property
    def shards(self) -> tuple[TokenShard, ...]:
        return self.folder.shards

    @property
    def identity(self) -> Hashable:
        return self.shards, self.holdout

    def first(self, count: int) -> Self:
        return replace(self, folder=self.folder.first(count))

    def split_off(self, fraction: float, tokenizer: RunTokenizer) -> tuple[Self, Self]:
        numbers = held_out_numbers(Store(self.folder, tokenizer.plain.eos), fraction, tokenizer.encode)
        if len(numbers) == self.folder.documents:
            raise UserError(f"data.sources.{self.name}.tokens: {self.folder.path} has no documents outside the holdout")
        return replace(self, holdout=numbers), replace(self, holdout=numbers, held_out=True)

    def without_copies(self, scored: ScoredIds, tokenizer: RunTokenizer) -> Self:
        copies = set(scored.copies_in(Store(self.folder, tokenizer.plain.eos), self.name)) - set(self.holdout)
        if len(copies) + len(self.holdout) == self.folder.documents:
            raise UserError(f"data.sources.{self.name}: the source has no documents{ONLY_COPIES}")
        return replace(self, copies=tuple(sorted(copies)))

    def store(self, tokenizer: RunTokenizer) -> Store:
        return Store(self.folder, tokenizer.plain.eos, self.holdout + self.copies)

    def with_checksums(self) -> Self:
        return replace(self, folder=replace(self.folder, shards=with_checksums(self.shards)))

    def measured(self, request: SizeRequest) -> Measured[Self]:
        store, packing = Store(self.folder, request.tokenizer.plain.eos), self.packing or request.packing
        size = stored_size(store, packing, request.length, self.holdout + self.copies)
        return Measured(self, size, copies=len(self.copies))

    def lane(self, index: int, count: int, seed: int, tokenizer: RunTokenizer) -> StoreLane:
        return StoreLane(partial(self.store, tokenizer), hash64(seed, self.name))

    @property
    def scores_each_text_once(self) -> bool:
        return self.held_out

    def scored_documents(self, count: int | None) -> Iterator[Document]:
        """Yield its documents as they are scored, which is without the end token."""
        store = Store(replace(self.folder, swaps_eos=True), end := -1, () if self.held_out else self.holdout)
        for document in store.documents(self.holdout if self.held_out else range(len(store))):
            yield document.without_end() if end in document.ids[-1:] else document

    def relocated(self, config: SourceConfig, split: Split, pinned: bool, renamed: bool | None) -> Self:
        now = self.find(config, split).folder
        shards, others = at_present_paths(self.shards, now.shards, config.key(split))
        partly_read = split == "train" and (config.keys.max_documents or config.validation.holdout)
        if others and not partly_read:
            report_new_file(others[0].url, config.key(split), refuse=now.path != self.folder.path)
        return replace(self, folder=replace(self.folder, path=now.path, shards=shards))

    def checked_against(self, tokenizer: NamedTokenizer) -> Self:
        """Return the source ready to be read in a run with this tokenizer, or refuse one that does not fit it."""
        folder = self.folder
        checksum, name = folder.tokenizer_checksum, tokenizer.name
        fits = folder.token_size == 4 or max(tokenizer.pieces) < 1 << 16
        ending = tokenizer.ending_under(checksum) if checksum else None
        if not (fits and (ending is not None if checksum else tokenizer.matches(folder.tokenizer, folder.path))):
            made = folder.tokenizer if folder.tokenizer != name else f"an earlier state of {name}"
            copy = Path(os.path.normpath(f"{folder.path}/../../../tokenizer"))  # where `tokenize` keeps its own
            if copy.is_dir() and os.path.isdir(name) and copy.samefile(name):
                raise UserError(
                    f"{folder.path} has other ids than {name} gives: either that has changed, or an earlier release "
                    "took some of its symbols, such as digits, for control tokens. Tokenize the text again"
                )
            raise UserError(
                f"{folder.path} was made with another tokenizer ({made or 'unnamed'}, {folder.token_size} bytes a "
                f"token) than {name}; use {copy if copy.is_dir() else 'that one'}, or tokenize the text again"
            )
        run = tokenizer.tokenizer
        if folder.chat_checksum and run.encode.chat_checksum not in (None, folder.chat_checksum):
            logger.warning(
                "%s: its conversations were rendered with another chat template or other data.document_tokens than "
                "this run's; to train on today's form, prepare them again",
                folder.path,
            )
        folder = replace(
            folder, vocab_size=run.size, swaps_eos=run.plain.eos != (run.eos if ending is None else ending)
        )
        return replace(self, folder=_with_delimiters(folder, run) if ending is None else replace(folder, eos=(ending,)))


def _with_delimiters(folder: TokenFolder, tokenizer: RunTokenizer) -> TokenFolder:
    """Find out from a sample which BOS and EOS, if any, plain datatrove has put around the documents."""
    store, bos = Store(folder, tokenizer.eos), tokenizer.special_ids["bos_token_id"]
    shards, starts, stops = store.places(np.arange(_SAMPLED_DOCUMENTS) * len(store) // _SAMPLED_DOCUMENTS).T
    telling = stops > starts + 1  # a lone token may be the BOS or the EOS of an empty document
    firsts, closing = (store.stored(Ranges.at(shards, each, telling)).tolist() for each in (starts, stops - 1))
    opening = [token == bos for token in firsts]
    has_bos = bool(opening) and all(opening)
    if not has_bos and bos != tokenizer.eos and sum(opening) > len(opening) / 4:
        raise UserError(f"{folder.path}: some documents of this folder open with BOS, and some do not")
    # Any control token may have been given as datatrove's `eos_token`. Chunk shuffling leaves some ends without.
    ends = [token for token in closing if token in tokenizer.control_ids]
    eos = tuple(sorted({*ends, tokenizer.eos})) if len(ends) >= len(closing) / 4 else ()
    return replace(folder, bos=bos if has_bos else None, eos=eos)
