"""Choosing each language's validation documents, and cutting them into the windows that are scored."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from open_llama.config.schema import Data
from open_llama.console import listed, with_progress
from open_llama.sources.source import Source, TokenDocument
from open_llama.tokenizer.encoding import Ids
from open_llama.tokenizer.loading import RunTokenizer

logger = logging.getLogger(__name__)

ValidationDocuments = dict[str, list[str | TokenDocument]]  # by source
_Drawn = tuple[Source, str | TokenDocument]


def validation_documents(data: Data, sources: Mapping[str, Source | None], quiet: bool = False) -> ValidationDocuments:
    """Return the documents of each language, up to `max_validation_documents`, from its sources in turn."""
    chosen: ValidationDocuments = {name: [] for name in sources}
    # Sources of one language that name the same validation files must not have them scored twice.
    distinct: dict[str, dict[object, Source]] = {language: {} for language in data.source_languages}
    for name, source in sources.items():
        if source:
            distinct[data.language_of(name)][source.identity] = source
    most = data.max_validation_documents
    for of_language in with_progress(distinct.values(), "reading the validation of languages"):
        with ExitStack() as opened:
            streams = [
                zip(itertools.repeat(source), opened.enter_context(closing(source.validation_documents(most))))
                for source in of_language.values()
            ]
            documents = (document for turn in itertools.zip_longest(*streams) for document in turn if document)
            for source, document in itertools.islice(_without_copies(documents), most):
                chosen[source.name].append(document)
    scored = {data.language_of(name) for name, documents in chosen.items() if documents}
    if not quiet and (unscored := [language for language in distinct if language not in scored]):
        logger.warning("no validation documents, so no scores, for: %s (see data.validation)", listed(unscored))
    return chosen


def _without_copies(documents: Iterable[_Drawn]) -> Iterator[_Drawn]:
    """Leave out a held-out text that another source has given already."""
    seen = set()
    for source, document in documents:
        if not (source.scores_each_text_once and document in seen):
            yield source, document
        if isinstance(document, str):
            seen.add(document)


@dataclass(frozen=True)
class ValidationSet:
    """The validation documents, cut into windows of at most `seq_length` tokens.

    Each window is a row of its own, so no model has to keep documents apart. The longest come first, so that batches
    need little padding.
    """

    windows: list[tuple[int, Ids, Ids]]  # language code, inputs, targets
    text_bytes: list[int | None]  # by language code; None where a token folder does not record them

    @classmethod
    def build(
        cls, data: Data, documents: ValidationDocuments, languages: Sequence[str], tokenizer: RunTokenizer
    ) -> "ValidationSet":
        windows = []
        sizes: list[list[int | None]] = [[] for _ in languages]
        for name, chosen in with_progress(documents.items(), "tokenizing the validation of sources"):
            language = data.language_of(name)
            code, ids = languages.index(language), tokenizer.delimiters[language]
            for tokens, size in _tokenized(chosen, tokenizer):
                sizes[code].append(size)
                inputs = np.insert(tokens, 0, ids.start)[:-1]
                if ids.start_opens_rows:
                    inputs[:: data.seq_length] = ids.start
                for start in range(0, len(tokens), data.seq_length):
                    window = slice(start, start + data.seq_length)
                    windows.append((code, inputs[window], tokens[window]))
        text_bytes = [None if None in each else sum(filter(None, each)) for each in sizes]
        return cls(sorted(windows, key=lambda window: -len(window[1])), text_bytes)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        code, inputs, targets = self.windows[index]
        return {"input_ids": inputs, "shift_labels": targets, "lang_code": code}


def _tokenized(documents: Sequence[str | TokenDocument], tokenizer: RunTokenizer) -> Iterator[TokenDocument]:
    encoded = tokenizer.encode.each([document for document in documents if isinstance(document, str)])
    for document in documents:
        yield TokenDocument(next(encoded), len(document.encode())) if isinstance(document, str) else document
