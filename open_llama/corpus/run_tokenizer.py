"""What a run keeps of its tokenizer.

A Unigram model of 250k entries takes 300 MB, on every rank. So the transformers object is let go before the encoder
builds its own copy, and checkpoints get its files.
"""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_llama.corpus.encoder import Encoder
from open_llama.corpus.tokenizer import Delimiters, delimiters, load_tokenizer, missing_language_tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunTokenizer:
    encode: Encoder
    delimiters: dict[str, Delimiters]  # by language
    size: int  # embedding rows that it needs: more than its length if its ids have gaps
    special_ids: dict[str, int | None]  # named as in a model's config
    eos: int
    control_ids: frozenset[int]  # less the unknown token, which stands for text
    files: dict[Path, bytes]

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
        )

    def save_pretrained(self, folder: str) -> None:
        """All that the Trainer asks of a tokenizer."""
        for name, content in self.files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)

    def load(self, trust_remote_code: bool = False) -> Any:
        """The transformers object again, for decoding."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return load_tokenizer(folder, trust_remote_code)
