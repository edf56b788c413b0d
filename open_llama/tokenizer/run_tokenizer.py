"""Loading a tokenizer, and what a run keeps of it."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from tokenizers import Tokenizer, models

from open_llama import compat
from open_llama.errors import UserError, as_user_error, from_folder_or_hub
from open_llama.tokenizer.delimiters import DocumentTokens, control_tokens, default_template, named_tokens
from open_llama.tokenizer.encoding import PROBE, Encoder

logger = logging.getLogger(__name__)

LANGUAGE_TOKEN_PREFIX = "<|lang:"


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

    @classmethod
    def of(cls, tokenizer: Any, language: str, tokens: DocumentTokens, language_tokens: bool) -> "DocumentStart":
        token = language_token(language) if language_tokens else tokens.start
        default, index = tokenizer.convert_tokens_to_ids([DocumentTokens.own(tokenizer).start or tokens.end, token])
        return cls(language, token, index, default, tuple(tokenizer("")["input_ids"]))


def load_tokenizer(name: str, trust_remote_code: bool = False, key: str = "tokenizer", stock: bool = False) -> Any:
    """Return the tokenizer at `name`. Unless `stock` is set, a class that would misread its files is passed over."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    empty = UserError(f"{key}: {name} holds no tokenizer vocabulary; name one with the tokenizer key")
    with from_folder_or_hub(key, name, "cannot load a tokenizer from") as path:
        if os.path.isdir(path) and not any(re.search("token|vocab|tekken|.model$", file) for file in os.listdir(path)):
            raise empty
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        if not stock and (file := _lone_sentencepiece_model(tokenizer, path)):
            from open_llama.tokenizer.sentencepiece_model import from_sentencepiece

            tokenizer = from_sentencepiece(tokenizer, file, key)
        elif not stock and type(tokenizer) is not PreTrainedTokenizerFast:
            # transformers forces Qwen2's class on its models, whatever they trained with.
            if _is_generic_in_a_run(path):
                tokenizer = PreTrainedTokenizerFast.from_pretrained(path)
            elif _is_unigram_read_as_bpe(tokenizer, path):
                logger.warning("%s is a Unigram tokenizer, so its class %s is not used", name, type(tokenizer).__name__)
                tokenizer = PreTrainedTokenizerFast.from_pretrained(path, **named_tokens(tokenizer))
    # From a folder with a model config and no vocabulary, transformers builds an empty tokenizer without a word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise empty
    return tokenizer


def _lone_sentencepiece_model(tokenizer: Any, path: str) -> str | None:
    """Return the SentencePiece model that transformers has converted, if it has.

    The classes of other names of files, as ALBERT's and XLM-R's, change the text or the ids on purpose.
    """
    file = getattr(tokenizer, "vocab_file", None) or ""
    usual = os.path.basename(file) == "tokenizer.model" or type(tokenizer).__name__ == "T5Tokenizer"
    if not (file and usual and tokenizer.is_fast) or compat.optional_model_file(path, "tokenizer.json"):
        return None
    return None if Path(file).read_bytes().isascii() else file  # tiktoken's files have the same name


def _is_generic_in_a_run(path: str) -> bool:
    """Return whether a run has saved this tokenizer under the generic class. Only a run's models have a cursor."""
    cursor, settings = Path(path, "cursor.json"), Path(path, "tokenizer_config.json")
    return cursor.is_file() and settings.is_file() and b'"TokenizersBackend"' in settings.read_bytes()


def _is_unigram_read_as_bpe(tokenizer: Any, path: str) -> bool:
    """Return whether a class such as Llama's has made BPE of the vocabulary of a Unigram model."""
    if not isinstance(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None), models.BPE):
        return False
    file = compat.optional_model_file(path, "tokenizer.json")
    return bool(file and re.search(rb'"vocab":\s*\[', Path(file).read_bytes()))  # only Unigram has a list there


def stock_encoder_if_alike(name: str, encoder: Encoder) -> Encoder | None:
    """Return an encoder by the stock class of the tokenizer at `name`, unless it cuts text otherwise than `encoder`.

    Earlier releases made token folders with it. Llama's class may differ only in a space that opens a document.
    """
    with suppress(UserError):
        stock, texts = Encoder(load_tokenizer(name, stock=True)), [text.strip() for text in PROBE]
        if all(map(np.array_equal, stock(texts), encoder(texts))) and stock.rules().pieces == encoder.rules().pieces:
            return stock
    return None


def loaded_by_stock_code(folder: str, model_type: str, trust_remote_code: bool) -> Any:
    """Return what `AutoTokenizer` makes of a temporary folder's tokenizer, once a model of this type lies beside it."""
    Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
    return load_tokenizer(folder, trust_remote_code, stock=True)


def language_token(language: str) -> str:
    return f"{LANGUAGE_TOKEN_PREFIX}{language}|>"


def missing_language_tokens(tokenizer: Any, languages: Sequence[str]) -> list[str]:
    present = tokenizer.get_added_vocab()
    return [token for token in map(language_token, languages) if token not in present]


def delimiters(tokenizer: Any, tokens: DocumentTokens, language: str | None = None) -> Delimiters:
    """Return the ids of the delimiters. A document starts with the token of `language` if one is given."""
    if not tokens.end:
        raise UserError(
            f"tokenizer: {tokenizer.name_or_path} has no EOS token to end documents with; name one as "
            "data.document_tokens.end"
        )
    start, end = tokenizer.convert_tokens_to_ids([language_token(language) if language else tokens.start, tokens.end])
    pad = end if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return Delimiters(start, end, pad, start_opens_rows=language is not None)


@dataclass(frozen=True)
class RunTokenizer:
    """What a run keeps of its tokenizer.

    A Unigram model of 250k entries takes 300 MB on every rank. So the transformers object is let go before the encoder
    builds its own copy, and only its files are kept for checkpoints.
    """

    encode: Encoder
    delimiters: dict[str, Delimiters]  # by language
    size: int  # embeddings that it needs, which are more than its length if its ids have gaps
    used_size: int  # without the control tokens at its end that no row can hold, such as Gemma 3's for images
    special_ids: dict[str, int | None]  # named as in a model's config
    eos: int  # its own, which need not end the run's documents
    control_ids: frozenset[int]  # without the unknown token, which stands for text
    added_words: frozenset[int]  # the ids of added tokens that are text, and no markup such as <think>
    files: dict[Path, bytes]
    document_tokens: DocumentTokens
    plain: Delimiters  # their ids, which hold where there are no language tokens
    endings: tuple[int, ...]  # the ids that a token folder of ours may end its documents with
    starts: dict[str, DocumentStart]  # by language

    @classmethod
    def of(
        cls, tokenizer: Any, languages: Sequence[str], language_tokens: bool, tokens: DocumentTokens | None = None
    ) -> "RunTokenizer":
        """Without `tokens`, documents get the tokenizer's own BOS and EOS."""
        if not language_tokens and len(missing_language_tokens(tokenizer, languages)) < len(languages):
            logger.warning("the tokenizer has language tokens, which go unused without data.language_tokens=true")
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
        tokens = tokens or DocumentTokens.own(tokenizer)
        plain, usual_end = delimiters(tokenizer, tokens), DocumentTokens.for_plain_text(tokenizer).end or tokens.end
        by_language = {name: delimiters(tokenizer, tokens, name) if language_tokens else plain for name in languages}
        special = {tokenizer.convert_tokens_to_ids(token): token for token in control_tokens(tokenizer)}
        special_ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        eos = plain.eos if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        template = default_template(tokenizer) or ""
        unused = {index for index, token in special.items() if token not in template} - {*special_ids.values()}
        unused -= {tokenizer.unk_token_id, plain.start, plain.eos, *(each.start for each in by_language.values())}
        ids = set(tokenizer.get_vocab().values())
        return cls(
            encode=Encoder(tokenizer, tokens),
            delimiters=by_language,
            size=max(ids) + 1,
            used_size=max(ids - unused) + 1,
            special_ids=special_ids,
            eos=eos,
            control_ids=frozenset(special.keys() - {tokenizer.unk_token_id} | {eos}),
            added_words=frozenset(
                i for text, i in tokenizer.get_added_vocab().items() if re.match(r"\s*[^\W\d_]", text)
            )
            - special.keys(),
            files=files,
            document_tokens=tokens,
            plain=plain,
            endings=tuple(dict.fromkeys([plain.eos, eos, tokenizer.convert_tokens_to_ids(usual_end)])),
            starts={name: DocumentStart.of(tokenizer, name, tokens, language_tokens) for name in languages},
        )

    def document_start(self, language: str) -> DocumentStart:
        return self.starts[language]

    def check_stock_loading(self, model_type: str, trust_remote_code: bool) -> None:
        """Refuse a tokenizer that transformers would load with other ids, once it is saved with this type of model."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            loaded = loaded_by_stock_code(folder, model_type, trust_remote_code)
        kind, encoder = type(loaded).__name__, Encoder(loaded)
        del loaded
        if encoder.checksum(self.eos) != self.encode.checksum(self.eos):
            raise UserError(
                f"tokenizer: transformers loads that of every {model_type} model as {kind}, which gives other ids than "
                "this one, so the trained model would be unusable. Use the model's own tokenizer or, from scratch, "
                "tokenizer.train or a model_type such as llama or qwen3"
            )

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
    _checksums: dict[int, str] = field(default_factory=dict)

    def ending_under(self, checksum: str) -> int | None:
        """Return the id that ends the documents of a folder with this checksum, or None for another tokenizer's."""
        for end in self.tokenizer.endings:
            if end not in self._checksums:
                self._checksums[end] = self.tokenizer.encode.checksum(end)
            if self._checksums[end] == checksum:
                return end
        return next((end for each, end in self._earlier_checksums if each == checksum), None)

    @cached_property
    def _earlier_checksums(self) -> list[tuple[str, int]]:
        stock = stock_encoder_if_alike(self.name, self.tokenizer.encode)
        return [(stock.checksum(end), end) for end in self.tokenizer.endings] if stock else []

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
