"""Loading or training a tokenizer, the tokens that open and close a document, and what a run keeps of it."""

import logging
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from open_llama.errors import UserError, as_user_error, from_folder_or_hub
from open_llama.tokenizer.encoding import Encoder

logger = logging.getLogger(__name__)

# Combining marks (\p{M}) stay with their letters. GPT-2's pattern would cut Hindi or Khmer at every vowel sign.
_WORDS = r" ?[\p{L}\p{M}\x{200c}\x{200d}]{1,64}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|\s{1,64}(?!\S)|\s{1,64}"
_BOS, _EOS = "<s>", "</s>"


@dataclass(frozen=True)
class Delimiters:
    """The ids around one language's documents."""

    start: int
    eos: int
    pad: int
    start_opens_rows: bool  # a language token also stands first in a row that begins mid-document


@dataclass(frozen=True)
class DocumentStart:
    """What another program needs to know to begin a language's documents as training did."""

    language: str
    token: str
    id: int
    default_id: int  # the tokenizer's BOS, or else its EOS
    added: tuple[int, ...]  # the ids that the tokenizer puts around a text unasked


def load_tokenizer(name: str, trust_remote_code: bool = False, key: str = "tokenizer") -> Any:
    from transformers import AutoTokenizer

    empty = UserError(f"{key}: {name} holds no tokenizer vocabulary; name one with the tokenizer key")
    with from_folder_or_hub(key, name, "cannot load a tokenizer from") as path:
        if os.path.isdir(path) and not any(re.search("token|vocab|tekken|.model$", file) for file in os.listdir(path)):
            raise empty
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    # From a folder with a model config and no vocabulary, transformers builds an empty tokenizer without a word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise empty
    return tokenizer


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Any:
    """Train a byte-level BPE with no normalisation, so that any text survives a round trip."""
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_BOS, _EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{_BOS} $A", special_tokens=[(_BOS, backend.token_to_id(_BOS))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=_BOS, eos_token=_EOS, model_input_names=["input_ids", "attention_mask"]
    )


def language_token(language: str) -> str:
    return f"<|lang:{language}|>"


def missing_language_tokens(tokenizer: Any, languages: Sequence[str]) -> list[str]:
    present = tokenizer.get_added_vocab()
    return [token for token in map(language_token, languages) if token not in present]


def delimiters(tokenizer: Any, language: str | None = None) -> Delimiters:
    """Return the delimiters. A document starts with the token of `language` if one is given, else with BOS or EOS."""
    eos, bos, pad = tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id
    if eos is None:
        raise UserError(f"tokenizer: {tokenizer.name_or_path} has no EOS token to end documents with")
    start = tokenizer.convert_tokens_to_ids(language_token(language)) if language else eos if bos is None else bos
    return Delimiters(start, eos, eos if pad is None else pad, start_opens_rows=language is not None)


@dataclass(frozen=True)
class RunTokenizer:
    """What a run keeps of its tokenizer.

    A Unigram model of 250k entries takes 300 MB on every rank. So the transformers object is let go before the encoder
    builds its own copy, and only its files are kept for checkpoints.
    """

    encode: Encoder
    delimiters: dict[str, Delimiters]  # by language
    size: int  # embeddings that it needs, which are more than its length if its ids have gaps
    special_ids: dict[str, int | None]  # named as in a model's config
    eos: int
    control_ids: frozenset[int]  # without the unknown token, which stands for text
    files: dict[Path, bytes]
    default_start: tuple[str, int]  # the token that opens a document where there are no language tokens, and its id
    added_ids: tuple[int, ...]  # what the transformers object puts around a text

    @classmethod
    def of(cls, tokenizer: Any, languages: Sequence[str], language_tokens: bool) -> "RunTokenizer":
        if not language_tokens and len(missing_language_tokens(tokenizer, languages)) < len(languages):
            logger.warning("the tokenizer has language tokens, which go unused without data.language_tokens=true")
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
        control = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        eos = delimiters(tokenizer).eos
        return cls(
            Encoder(tokenizer),
            {language: delimiters(tokenizer, language if language_tokens else None) for language in languages},
            max(tokenizer.get_vocab().values()) + 1,
            {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
            eos,
            frozenset({*control, *tokenizer.all_special_ids} - {tokenizer.unk_token_id} | {eos}),
            files,
            (tokenizer.convert_ids_to_tokens(start := delimiters(tokenizer).start), start),
            tuple(tokenizer("")["input_ids"]),
        )

    def document_start(self, language: str) -> DocumentStart:
        found, (token, default) = self.delimiters[language], self.default_start
        token = language_token(language) if found.start_opens_rows else token
        return DocumentStart(language, token, found.start, default, self.added_ids)

    def save_pretrained(self, folder: str) -> None:
        """Write the tokenizer's files, which is all that the Trainer asks of a tokenizer."""
        for name, content in self.files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)

    def load(self, trust_remote_code: bool = False) -> Any:
        """Return the transformers object again, for decoding."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return load_tokenizer(folder, trust_remote_code)


@dataclass
class NamedTokenizer:
    """A run's tokenizer with its name in the config, to be compared with whichever made the token folders."""

    tokenizer: RunTokenizer
    name: str
    _matches: dict[str | None, bool] = field(default_factory=dict)

    @cached_property
    def checksum(self) -> str:
        return self.tokenizer.encode.checksum(self.tokenizer.eos)

    @cached_property
    def pieces(self) -> dict[int, str]:
        return self.tokenizer.encode.rules().pieces

    def matches(self, name: str | None, folder: str) -> bool:
        """Return whether this is the tokenizer that the metadata of `folder` names. If that is not known, warn."""
        if name not in self._matches:
            self._matches[name] = name == self.name or self._compare(name, folder)
        return self._matches[name]

    def _compare(self, name: str | None, folder: str) -> bool:
        """Compare the vocabularies if the other tokenizer can be loaded, and otherwise the names."""
        other = _load_as_datatrove_does(name) if name else None
        if other is not None:
            vocabulary = {index: piece for piece, index in other.get_vocab().items()}
            added = other.get_added_tokens_decoder()
            control = self.tokenizer.control_ids | {index for index, token in added.items() if token.special}
            ids = (vocabulary.keys() | self.pieces.keys()) - control
            return all(vocabulary.get(index) == self.pieces.get(index) for index in ids)
        if name and _on_hub(name) and _on_hub(self.name) and name.split("/")[-1] != self.name.split("/")[-1]:
            return False
        reason = f"its metadata names {name}, which cannot be loaded" if name else "it has no metadata"
        logger.warning("%s: cannot check that it was made with %s: %s", folder, self.name, reason)
        return True


def _on_hub(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not (os.path.exists(name) or name.endswith(".json"))


def _load_as_datatrove_does(name: str) -> Tokenizer | None:
    try:
        with as_user_error(name):
            return Tokenizer.from_pretrained(name) if _on_hub(name) else Tokenizer.from_file(name)
    except UserError:
        return None
