"""From the sources that a config names to their training documents, and to those that are scored."""

import itertools
import logging
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import cast

from open_llama.config.schema import SOURCE, Data
from open_llama.config.source_keys import SourceConfig, Split
from open_llama.console import listed, with_progress
from open_llama.data.documents import Document, ids_hash
from open_llama.data.holdout import ScoredIds, content_hash, in_turn
from open_llama.data.text_source import TextSource
from open_llama.data.token_source import TokenSource
from open_llama.errors import UserError
from open_llama.tokenizer.run_tokenizer import NamedTokenizer, RunTokenizer

logger = logging.getLogger(__name__)

Source = TextSource | TokenSource
SourcePair = tuple[Source, Source | None]  # the training and the validation documents
ValidationDocuments = dict[str, list[str | Document]]  # by source. Those of a token folder lack their end token.
Divide = Callable[[Source, float, NamedTokenizer | None], SourcePair]


def source_type(config: SourceConfig, split: Split) -> type[Source]:
    return TokenSource if config.kind(split) == "tokens" else TextSource


def find(config: SourceConfig, split: Split, tokenizer: NamedTokenizer | None = None) -> Source:
    """Return the documents of a split that has files of its own, before any holdout.

    A token folder is checked against the `tokenizer`, and without one it is refused.
    """
    source = source_type(config, split).find(config, split)
    if split == "train" and config.keys.max_documents:
        source = source.first(config.keys.max_documents)
        if isinstance(source, TextSource):
            return source.cached_if_small(config.max_cached_bytes, config.sources)
    if isinstance(source, TextSource):
        return source
    if tokenizer is None:
        raise UserError(
            f"{config.key(split)}: is a token folder, which is tokenized already, and this needs text; "
            "give its files, or name its tokenizer in place of one to be trained"
        )
    return source.checked_against(tokenizer)


def divided(source: Source, fraction: float, tokenizer: NamedTokenizer | None) -> SourcePair:
    """Return the documents that are left for training, and those that a holdout of this fraction takes."""
    if not fraction:
        return source, None
    if isinstance(source, TextSource):
        return replace(source, holdout=fraction), replace(source, holdout=fraction, held_out=True)
    assert tokenizer, "`find` has refused it"
    return source.split_off(fraction, tokenizer.tokenizer)


def both_splits(config: SourceConfig, tokenizer: NamedTokenizer | None = None, divide: Divide = divided) -> SourcePair:
    """Return the training and the validation documents, finding each file only once."""
    training, validation = divide(find(config, "train", tokenizer), config.validation.holdout or 0, tokenizer)
    if config.kind("validation"):
        validation, _ = divide(find(config, "validation", tokenizer), 0, tokenizer)
        for url in sorted({each.url for each in training.shards} & {each.url for each in validation.shards})[:1]:
            logger.warning("%s: %s is among the training files too", config.key("validation"), url)
    return training, validation


def validation_split(
    config: SourceConfig, tokenizer: NamedTokenizer | None = None, divide: Divide = divided
) -> Source | None:
    """Return the validation documents, if there are any. Only a holdout needs the training files for that."""
    if config.validation.holdout:
        return both_splits(config, tokenizer, divide)[1]
    return divide(find(config, "validation", tokenizer), 0, tokenizer)[0] if config.kind("validation") else None


def text_of(config: SourceConfig, split: Split) -> TextSource:
    """Return a split's documents for work that token ids cannot serve."""
    return cast(TextSource, find(config, split))


def training_text(config: SourceConfig) -> TextSource:
    return replace(text_of(config, "train"), holdout=config.validation.holdout or 0)


def text_sources(sources: Mapping[str, Source | None]) -> dict[str, TextSource]:
    return {name: source for name, source in sources.items() if isinstance(source, TextSource)}


def series_of(data: Data, name: str, apart: Collection[str]) -> str:
    """Return the name under which a source's documents are scored: its language's, unless it is scored `apart`."""
    return SOURCE + name if name in apart else data.language_of(name)


def validation_documents(
    data: Data, sources: Mapping[str, Source | None], apart: Collection[str] = (), quiet: bool = False
) -> ValidationDocuments:
    """Return the documents of each series, up to `max_validation_documents`, from its sources in turn."""
    chosen: ValidationDocuments = {name: [] for name in sources}
    # Sources of one language that name the same validation files must not have them scored twice.
    distinct: dict[str, dict[object, Source]] = {language: {} for language in data.source_languages}
    for name, source in sorted(sources.items(), key=lambda item: item[0] in apart):
        if source and not (name in apart and source.identity in distinct[data.language_of(name)]):
            distinct.setdefault(series_of(data, name, apart), {})[source.identity] = source
    most = data.max_validation_documents
    for of_language in with_progress(distinct.values(), "reading the validation of languages"):
        with ExitStack() as opened:
            streams = [opened.enter_context(closing(_scored(source, most))) for source in of_language.values()]
            for source, document in itertools.islice(_without_copies(in_turn(streams)), most):
                chosen[source.name].append(document)
    scored = {data.language_of(name) for name, documents in chosen.items() if documents}
    if not quiet and (unscored := [language for language in data.source_languages if language not in scored]):
        logger.warning("no validation documents, so no scores, for: %s (see data.validation)", listed(unscored))
    return chosen


def _scored(source: Source, count: int | None) -> Generator[tuple[Source, str | Document], None, None]:
    document = None
    for document in source.scored_documents(count):
        yield source, document
    if document is None:
        logger.warning("%s: its holdout selects none of its documents", source.name)


def _without_copies(documents: Iterable[tuple[Source, str | Document]]) -> Iterator[tuple[Source, str | Document]]:
    """Leave out a held-out document that has been given already."""
    seen = set()
    for source, document in documents:
        content = document if isinstance(document, str) else document.ids.tobytes()
        if not (source.scores_each_text_once and content in seen):
            yield source, document
        seen.add(content)


class Scored:
    """The validation documents, as each kind of source knows its copies of them: by their text, or by their ids."""

    def __init__(self, documents: ValidationDocuments, tokenizer: RunTokenizer | None) -> None:
        self._documents, self._tokenizer = [each for chosen in documents.values() for each in chosen], tokenizer

    @cached_property
    def hashes(self) -> frozenset[int]:
        decode = self._tokenizer.encode.decode if self._tokenizer else str
        return frozenset(content_hash(d if isinstance(d, str) else decode(d.ids.tolist())) for d in self._documents)

    @cached_property
    def of_folders(self) -> frozenset[int]:
        """The hashes of the ids of those from token folders. Decoding cannot give back a conversation, for one."""
        return frozenset(ids_hash(each.ids) for each in self._documents if isinstance(each, Document) and len(each.ids))

    @cached_property
    def ids(self) -> ScoredIds:
        assert self._tokenizer, "a run with token folders names one"
        encoded = self._tokenizer.encode.each([each for each in self._documents if isinstance(each, str)])
        return ScoredIds(itertools.chain(encoded, (each.ids for each in self._documents if isinstance(each, Document))))

    def left_out_of(self, source: Source) -> Source:
        """Return a source that has not been measured yet, without its copies."""
        if isinstance(source, TextSource):
            return source.withholding(self.hashes)
        assert self._tokenizer, "`find` has refused it"
        return source.without_copies(self.ids, self._tokenizer)
