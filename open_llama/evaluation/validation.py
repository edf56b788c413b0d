"""Choosing each language's validation documents, and cutting them into the windows that are scored."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from open_llama.config.schema import Data
from open_llama.console import listed, with_progress
from open_llama.data.data_plan import checksum
from open_llama.data.source import Source, TokenDocument
from open_llama.evaluation.tasks import TaskSet
from open_llama.tokenizer.encoding import Ids
from open_llama.tokenizer.run_tokenizer import RunTokenizer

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


class Window(NamedTuple):
    code: int  # of its language
    inputs: Ids
    targets: Ids
    document: int  # its number in that language


@dataclass(frozen=True)
class ValidationSet:
    """The validation documents, cut into windows of at most `seq_length` tokens, and any tasks that go with them.

    Each window is a row of its own, so no model has to keep documents apart. The longest come first, so that batches
    need little padding.
    """

    windows: list[Window]
    document_bytes: list[list[int | None]]  # by language code; None where a token folder does not record them
    checksums: list[str | None]  # of each language's texts, unless some are tokens
    tasks: TaskSet = field(default_factory=TaskSet)

    @classmethod
    def build(
        cls, data: Data, documents: ValidationDocuments, languages: Sequence[str], tokenizer: RunTokenizer
    ) -> "ValidationSet":
        windows = []
        sizes: list[list[int | None]] = [[] for _ in languages]
        texts: list[list[object]] = [[] for _ in languages]
        for name, chosen in with_progress(documents.items(), "tokenizing the validation of sources"):
            language = data.language_of(name)
            code, ids = languages.index(language), tokenizer.delimiters[language]
            texts[code] += chosen
            for tokens, size in _tokenized(chosen, tokenizer):
                inputs = np.insert(tokens, 0, ids.start)[:-1]
                if ids.start_opens_rows:
                    inputs[:: data.seq_length] = ids.start
                for start in range(0, len(tokens), data.seq_length):
                    window = slice(start, start + data.seq_length)
                    windows.append(Window(code, inputs[window], tokens[window], len(sizes[code])))
                sizes[code].append(size)
        checksums = [checksum(each) if all(isinstance(text, str) for text in each) else None for each in texts]
        return cls(sorted(windows, key=lambda window: -len(window.inputs)), sizes, checksums)

    @property
    def text_bytes(self) -> list[int | None]:
        """The bytes of each language, by its code."""
        return [None if None in each else sum(filter(None, each)) for each in self.document_bytes]

    @property
    def is_empty(self) -> bool:
        return not (self.windows or self.tasks)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        code, inputs, targets, _ = self.windows[index]
        return {"input_ids": inputs, "shift_labels": targets, "lang_code": code}


def _tokenized(documents: Sequence[str | TokenDocument], tokenizer: RunTokenizer) -> Iterator[TokenDocument]:
    encoded = tokenizer.encode.each([document for document in documents if isinstance(document, str)])
    for document in documents:
        yield TokenDocument(next(encoded), len(document.encode())) if isinstance(document, str) else document
