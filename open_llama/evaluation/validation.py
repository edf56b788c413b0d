"""The validation documents of each language, cut into the windows that are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from open_llama.config.schema import Data
from open_llama.console import with_progress
from open_llama.data.data_plan import checksum
from open_llama.data.documents import IGNORED, Document, DocumentMaker
from open_llama.data.sources import ValidationDocuments, series_of
from open_llama.evaluation.tasks import TaskSet
from open_llama.tokenizer.encoding import Ids
from open_llama.tokenizer.run_tokenizer import RunTokenizer


class Window(NamedTuple):
    code: int  # of its language
    inputs: Ids
    targets: Ids
    series: int  # the same, unless its source is scored apart
    document: int  # its number in that series


@dataclass(frozen=True)
class ValidationSet:
    """The validation documents, cut into windows of at most `seq_length` tokens, and any tasks that go with them.

    Each window is a row of its own, so no model has to keep documents apart. The longest come first, so that batches
    need little padding.
    """

    windows: list[Window]
    series: tuple[str, ...]  # the names of the scores: all languages, and then the sources that are scored apart
    document_bytes: list[list[int | None]]  # by series; None where a token folder does not record them
    checksums: list[str | None]  # of each one's texts, unless some are tokens
    tasks: TaskSet = field(default_factory=TaskSet)

    @classmethod
    def build(
        cls,
        data: Data,
        documents: ValidationDocuments,
        languages: Sequence[str],
        tokenizer: RunTokenizer,
        apart: Sequence[str] = (),
    ) -> "ValidationSet":
        windows, series = [], (*languages, *(series_of(data, name, apart) for name in apart if name in documents))
        sizes: list[list[int | None]] = [[] for _ in series]
        texts: list[list[object]] = [[] for _ in series]
        for name, chosen in with_progress(documents.items(), "tokenizing the validation of sources"):
            language = data.language_of(name)
            code, ids = languages.index(language), tokenizer.delimiters[language]
            texts[index := series.index(series_of(data, name, apart))] += chosen
            for document in _tokenized(chosen, DocumentMaker.of(tokenizer, data.sources[name].reading)):
                inputs, labels = np.insert(document.ids, 0, ids.start)[:-1], document.labels
                if ids.start_opens_rows:
                    inputs[:: data.seq_length] = ids.start
                for start in range(0, len(labels), data.seq_length):
                    if (labels[window := slice(start, start + data.seq_length)] != IGNORED).any():
                        windows.append(Window(code, inputs[window], labels[window], index, len(sizes[index])))
                sizes[index].append(document.text_bytes)
        checksums = [checksum(each) if all(isinstance(text, str) for text in each) else None for each in texts]
        return cls(sorted(windows, key=lambda window: -len(window.inputs)), series, sizes, checksums)

    @property
    def text_bytes(self) -> list[int | None]:
        """The bytes of each series."""
        return [None if None in each else sum(filter(None, each)) for each in self.document_bytes]

    @property
    def is_empty(self) -> bool:
        return not (self.windows or self.tasks)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        code, inputs, targets, *_ = self.windows[index]
        return {"input_ids": inputs, "shift_labels": targets, "lang_code": code}


def _tokenized(documents: Sequence[str | Document], make: DocumentMaker) -> Iterator[Document]:
    made = make.each(document for document in documents if isinstance(document, str))
    return (next(made).without_end() if isinstance(document, str) else document for document in documents)
