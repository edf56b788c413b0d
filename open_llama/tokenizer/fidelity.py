"""The check, before any work, that a sample of a source gets the stock tokenizer's ids and that none of it vanishes."""

import logging
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from open_llama.console import listed
from open_llama.errors import UserError
from open_llama.tokenizer.delimiters import control_tokens
from open_llama.tokenizer.encoding import Encoder

logger = logging.getLogger(__name__)

MOST_SAMPLED_CHARACTERS = 200_000  # of one source
_EXCERPT = 1000  # characters
# Of the characters. Published vocabularies lack a rare byte or two, or the script of a quotation, which is warned of.
_MOST_LOST = {"dropped": 0.01, "unknown": 0.25}
_LOSSES = {"dropped": "drops", "unknown": "has only its unknown token for"}
_ROUNDING = 1e-6  # of a sum of scores in single precision
_SHOWN = 8


class FidelityCheck:
    """Compares `encoder` with the transformers `tokenizer` that it was made of, or with `sentencepiece` itself."""

    def __init__(self, tokenizer: Any, encoder: Encoder) -> None:
        self.encoder, self._tokenizer, self._lock = encoder, tokenizer, threading.Lock()
        self._fates: dict[str, str] = {}
        self._losses: dict[str, dict[str, Counter[str]]] = {"dropped": {}, "unknown": {}}  # each by source
        self._backend, self._scores = getattr(tokenizer, "backend_tokenizer", None), list[float]()
        if self._backend and getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None
        self._name = "transformers"
        self._stock: Callable[[list[str]], list[list[int]]] = self._by_transformers
        apart, words = control_tokens(tokenizer), set(tokenizer.get_added_vocab())
        if model := getattr(tokenizer, "sentencepiece_model", None):
            self._name, self._stock = "sentencepiece", SentencePieceProcessor(model_proto=model).encode
            proto, apart = ModelProto.FromString(model), apart | words  # it knows no added tokens
            words = {piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED}
            if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:
                self._scores = [piece.score for piece in proto.pieces]
        self._apart, self._words = _pattern(apart), _pattern(words - control_tokens(tokenizer))

    def check(self, source: str, documents: Sequence[str], characters: float = MOST_SAMPLED_CHARACTERS) -> None:
        """Refuse the tokenizer if it mistreats excerpts from all over the documents, of so many characters in all."""
        total = sum(min(len(text), _EXCERPT) for text in documents)
        texts = [text[:_EXCERPT] for text in documents[:: 1 + int(total / min(characters, MOST_SAMPLED_CHARACTERS))]]
        with self._lock:
            self._compare(source, texts)
            self._find_losses(source, Counter(self._words.sub("", "".join(texts))))  # those are tokens as a whole

    def report(self) -> None:
        """Warn of the losses that were not refused."""
        for fate, by_source in self._losses.items():
            if by_source:
                logger.warning(
                    "the tokenizer %s characters of %s, such as %s; `open-llama tokenizer audit` shows how many",
                    *(_LOSSES[fate], listed(sorted(by_source)), _commonest(sum(by_source.values(), Counter()))),
                )

    def _by_transformers(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _compare(self, source: str, texts: Sequence[str]) -> None:
        """A control token that a document spells out stays text on purpose, so only the text around it counts."""
        parts = [part for text in texts for part in self._apart.split(text) if part]
        for text, ids, expected in zip(
            parts, self.encoder.each(parts), self._stock(parts) if parts else [], strict=True
        ):
            ours = ids.tolist()
            if ours != expected and not (self._becomes_control(text) or self._is_a_tie(ours, expected)):
                at = next((i for i, (a, b) in enumerate(zip(ours, expected, strict=False)) if a != b), None)
                at = max(0, (min(len(ours), len(expected)) if at is None else at) - 2)
                cuts = (self._tokenizer.convert_ids_to_tokens(each[at : at + _SHOWN]) for each in (ours, expected))
                raise UserError(
                    f"tokenizer: a text of data.sources.{source} would be trained as {next(cuts)}, where {self._name} "
                    f"gives {next(cuts)}. The text begins {text[:60]!r}. Name another tokenizer, or train one with "
                    "tokenizer.train"
                )

    def _becomes_control(self, text: str) -> bool:
        normalizer = self._backend and self._backend.normalizer
        return bool(normalizer and self._apart.search(normalizer.normalize_str(text)))

    def _is_a_tie(self, ours: list[int], expected: list[int]) -> bool:
        """Return whether these are two equally likely cuts of a Unigram model, between which rounding decides."""
        if not self._scores:
            return False
        texts = {"".join(self._tokenizer.convert_ids_to_tokens(ids)) for ids in (ours, expected)}
        one, other = (sum(self._scores[index] for index in ids) for ids in (ours, expected))
        return len(texts) == 1 and abs(one - other) <= _ROUNDING * abs(other)

    def _find_losses(self, source: str, counts: Counter[str]) -> None:
        self._try_characters([each for each in counts if each not in self._fates])
        for fate, by_source in self._losses.items():
            if lost := Counter({each: count for each, count in counts.items() if self._fates[each] == fate}):
                by_source[source] = lost
            visible = Counter({each: count for each, count in lost.items() if not each.isspace()})
            if visible.total() > _MOST_LOST[fate] * counts.total():
                raise UserError(
                    f"tokenizer: it {_LOSSES[fate]} {visible.total() / counts.total():.0%} of the characters in a "
                    f"sample of data.sources.{source}, such as {_commonest(visible)}. Name one that covers this text, "
                    "or train one with tokenizer.train"
                )

    def _try_characters(self, characters: list[str]) -> None:
        """Find out whether each is kept, unknown or dropped. A normaliser is free to remove invisible ones."""
        encoder, unknown = self.encoder, self._tokenizer.unk_token_id
        # Between letters, because a lone space may be stripped.
        bare, *between = (encoder.decode(ids.tolist()) for ids in encoder.each([f"a{c}a" for c in ["", *characters]]))
        for character, alone, back in zip(characters, encoder.each(characters), between, strict=True):
            invisible = character not in "\t\n" and unicodedata.category(character) in ("Cc", "Cf")
            lacks_a_byte = "\ufffd" in back and character != "\ufffd"
            dropped = (back == bare or lacks_a_byte) and not invisible
            self._fates[character] = "unknown" if unknown in alone.tolist() else "dropped" if dropped else "kept"


def _pattern(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _commonest(characters: Counter[str]) -> str:
    return ", ".join(repr(character) for character, _ in characters.most_common(_SHOWN))
