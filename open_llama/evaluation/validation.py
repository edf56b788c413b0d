"""The validation documents of each language, cut into the windows that are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from open_llama.config.schema import SOURCE, Data
from open_llama.console import with_progress
from open_llama.data.data_plan import checksum
from open_llama.data.documents import IGNORED, Document, DocumentMaker
from open_llama.data.sources import ValidationDocuments
from open_llama.evaluation.tasks import TaskSet
from open_llama.mixture.policies import with_company
from open_llama.tokenizer.encoding import Ids
from open_llama.tokenizer.run_tokenizer import RunTokenizer


class Window(NamedTuple):
    code: int  # of its language
    inputs: Ids
    targets: Ids
    document: int  # its number among all


@dataclass(frozen=True)
class ValidationSet:
    """The validation documents, cut into windows of at most `seq_length` tokens, and any tasks that go with them.

    Each window is a row of its own, so no model has to keep documents apart. The longest come first, so that batches
    need little padding.
    """

    windows: list[Window]
    series: dict[str, list[int]]  # the documents of each score: of all languages, and then of sources
    document_bytes: list[int | None]  # None where a token folder does not record them
    checksums: dict[str, str | None]  # of each series' texts, unless some are tokens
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
        windows, series, sizes = [], {language: list[int]() for language in languages}, list[int | None]()
        texts: list[object] = []
        of_source: dict[str, list[int]] = {}
        for name, chosen in with_progress(documents.items(), "tokenizing the validation of sources"):
            language = data.language_of(name)
            code, ids = languages.index(language), tokenizer.delimiters[language]
            of_source[name] = list(range(len(texts), len(texts) + len(chosen)))
            series[language] += [] if name in apart else of_source[name]
            texts += chosen
            for document in _tokenized(chosen, DocumentMaker.of(tokenizer, data.sources[name].reading)):
                inputs, labels = np.insert(document.ids, 0, ids.start)[:-1], document.labels
                if ids.start_opens_rows:
                    inputs[:: data.seq_length] = ids.start
                for start in range(0, len(labels), data.seq_length):
                    if (labels[window := slice(start, start + data.seq_length)] != IGNORED).any():
                        windows.append(Window(code, inputs[window], labels[window], len(sizes)))
                sizes.append(document.text_bytes)
        # Files that several sources of a language name are scored once, and count for each.
        shared = {_validation_files(data, name): numbers for name, numbers in of_source.items() if numbers}
        for name in (name for name in with_company(data.language_of_sources) if name in documents):
            series[SOURCE + name] = of_source[name] or shared.get(_validation_files(data, name), [])
        chosen_texts = {name: [texts[number] for number in numbers] for name, numbers in series.items()}
        checksums = {
            n: checksum(own) if all(isinstance(t, str) for t in own) else None for n, own in chosen_texts.items()
        }
        return cls(sorted(windows, key=lambda window: -len(window.inputs)), series, sizes, checksums)

    @property
    def text_bytes(self) -> dict[str, int | None]:
        """The bytes of each series."""
        sizes = {name: [self.document_bytes[number] for number in numbers] for name, numbers in self.series.items()}
        return {name: None if None in each else sum(filter(None, each)) for name, each in sizes.items()}

    @property
    def is_empty(self) -> bool:
        return not (self.windows or self.tasks)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        code, inputs, targets, *_ = self.windows[index]
        return {"input_ids": inputs, "shift_labels": targets, "lang_code": code}


def _validation_files(data: Data, name: str) -> str:
    """Return a value that is equal for two sources whose validation is the same."""
    source = data.source(name)
    own = (
        (source.validation, source.reading("validation")) if source.kind("validation") in ("files", "tokens") else name
    )
    return repr((data.language_of(name), own))


def _tokenized(documents: Sequence[str | Document], make: DocumentMaker) -> Iterator[Document]:
    made = make.each(document for document in documents if isinstance(document, str))
    return (next(made).without_end() if isinstance(document, str) else document for document in documents)
