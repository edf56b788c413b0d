"""The text that a vocabulary is learnt from, and the text that it is judged on."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from open_llama.config.resolving import resolve
from open_llama.config.schema import Config, Data, TokenizerTraining, TrainedTokenizer, with_data
from open_llama.data.mixed_text import from_all_over, in_short_pieces, mixture_tokenizer, rough_shares, up_to
from open_llama.data.records import Skipped
from open_llama.data.sources import Scored, ValidationDocuments, training_text, validation_documents, validation_split
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError
from open_llama.mixture.policies import normalised

_JUDGED_DOCUMENTS = 1000
_JUDGED_BYTES = 5_000_000
_BYTES_AND_CONTROL_TOKENS = 258


@dataclass(frozen=True)
class Portion:
    """Text of one source, with a weight that makes it count as much as the source's share.

    The text is weighted and not repeated, because repeating it would make a word that occurs once look common.
    """

    language: str
    texts: list[str]
    weight: float  # of each of its bytes


def restricted(config: Config, languages: Sequence[str]) -> Config:
    """Return the config with only the sources of these languages, which must be text and not token folders."""
    data = config.data
    sources = {name: source for name, source in data.sources.items() if data.language_of(name) in languages}
    for name, source in sources.items():
        if source.tokens:
            raise UserError(f"data.sources.{name}: is a token folder, and this tool needs text; give its files")
    for stage in data.configured_stages:
        given = stage.mixture.weights
        if stage.policy == "weights" and not any(
            map(given.get, languages) if given else map(stage.source_weights.get, sources)
        ):
            raise UserError(f"--languages: {stage.key} gives {', '.join(languages)} no weight")
    return with_data(config, sources=sources)


def trained_tokenizer(
    config: Config, size: int | None, max_bytes: int | None, parity: str | None
) -> PreTrainedTokenizerBase:
    """Return a tokenizer trained on the config's mixture as a run would. `tokenizer.train` gives the defaults."""
    given = config.tokenizer.train if isinstance(config.tokenizer, TrainedTokenizer) else TokenizerTraining()
    size, max_bytes = size or given.vocab_size, max_bytes or given.max_bytes
    if size <= _BYTES_AND_CONTROL_TOKENS:
        raise UserError(f"--vocab-size: must be above {_BYTES_AND_CONTROL_TOKENS}, the bytes with BOS and EOS")
    scored = Scored(_validation_text(config.data), None).hashes
    sources = {name: source.withholding(scored) for name, source in _training_text(config.data).items()}
    too_small = f"--vocab-size: the sample is too small for {size:,} entries"
    most = min(max_bytes, sum(source.measurement.text_bytes for source in sources.values()))
    if size > most + _BYTES_AND_CONTROL_TOKENS:
        raise UserError(f"{too_small}: it has {most:,.0f} bytes")
    choice = TrainedTokenizer(
        train=TokenizerTraining(vocab_size=size, max_bytes=max_bytes, parity=parity or given.parity)
    )
    tokenizer = mixture_tokenizer(resolve(config), choice, sources)
    if len(tokenizer) < size:
        raise UserError(f"{too_small}: it gives only {len(tokenizer):,}. Ask for fewer, or give more text")
    return tokenizer


def mixture_sample(config: Config, languages: Sequence[str], max_bytes: int) -> list[Portion]:
    """Return about `max_bytes` of training documents, as a portion for each source.

    Half of the bytes are divided equally, so a source with a small share is still read. It only weighs less.
    """
    config = restricted(config, languages)
    sources = _training_text(config.data)
    shares, portions = rough_shares(resolve(config), sources), []
    if not any(shares.values()):
        raise UserError(f"--languages: the mixture gives {', '.join(languages)} no weight")
    for name, share in normalised(shares).items():
        wanted = max_bytes * (share + 1 / len(shares)) / 2
        texts = list(up_to(in_short_pieces(from_all_over(sources[name], config.seed, wanted, epochs=1)), wanted))
        portions.append(Portion(config.data.language_of(name), texts, share / sum(len(t.encode()) for t in texts)))
    return portions


def judged_documents(config: Config, languages: Sequence[str]) -> dict[str, list[str]]:
    """Return each language's first validation documents or, if it has none as text, its first training documents."""
    data = restricted(config, languages).data
    chosen, judged = _validation_text(data), {}
    for language in languages:
        names = [name for name in data.sources if data.language_of(name) == language]
        documents: Iterable[object] = [document for name in names for document in chosen[name]]
        if not documents:
            turns = itertools.zip_longest(*(training_text(data.source(name)).in_order(Skipped()) for name in names))
            documents = itertools.islice(itertools.chain.from_iterable(turns), _JUDGED_DOCUMENTS * len(names))
        texts = (str(text) for text in documents if isinstance(text, str))  # of a conversation, only what is said
        judged[language] = list(up_to(texts, _JUDGED_BYTES))
        if not judged[language]:
            raise UserError(f"data.sources.{names[0]}: the source has no documents")
    return judged


def text_languages(data: Data) -> list[str]:
    """Return the languages that have no token folder among their sources."""
    tokenized = {data.language_of(name) for name, source in data.sources.items() if source.tokens}
    return [language for language in data.source_languages if language not in tokenized]


def _validation_text(data: Data) -> ValidationDocuments:
    configured = map(data.source, data.sources)
    sources = {each.name: None if each.validation.tokens else validation_split(each) for each in configured}
    return validation_documents(data, sources, quiet=True)


def _training_text(data: Data) -> dict[str, TextSource]:
    return {name: training_text(data.source(name)) for name in data.sources}
