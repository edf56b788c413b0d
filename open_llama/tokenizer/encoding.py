"""Text to token ids, with no control token, truncation or padding, whatever the tokenizer was saved with."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import Tokenizer

from open_llama.errors import UserError
from open_llama.tokenizer.chat import ChatTemplate, Conversation
from open_llama.tokenizer.delimiters import TWO_ROUNDS, DocumentTokens, control_tokens
from open_llama.tokenizer.fast import FastEncoder

Ids = NDArray[np.int32]

# Encoding takes about 160 bytes a byte of text, so a long document goes in overlapping pieces.
_PIECE = 1 << 17
_OVERLAP = 1 << 12
_BATCH_DOCUMENTS = 256
_RENAMED = "\U0010ffff"  # opens the new name of a control token

# In a checksum, the ids of this text stand in for the normalizer and the pre-tokenizer, whose saved form changes
# between releases of `tokenizers`. Manifests hold checksums, so this text and the method can never change.
PROBE = (
    "Hello World, it's 1234567 o'clock: DON'T pay $3.50!?",
    "  two  spaces,\ta tab,\r\nlines\n\n\n    and CamelCase_names() ",
    "\u00c9t\u00e9 e\u0301te\u0301 \ufb01n \uff21\u2460\u00a0\u00df \u0130\u0131 \u200b\u00ad\x07 \U0001f600\u200d",
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u65e5\u672c\u8a9e\u3067\u3059\u3002 \ud55c\uad6d\uc5b4",
    "\u0939\u093f\u0928\u094d\u0926\u0940 \u1781\u17d2\u1798\u17c2\u179a \u0639\u064e\u0631\u0628\u064a",
)

# A forked worker has lost the tokenizer's threads. With TOKENIZERS_PARALLELISM=true it would wait for them for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


class Rules(NamedTuple):
    """A tokenizer's vocabulary, BPE merges and Unigram scores, without its control tokens."""

    pieces: dict[int, str]
    merges: list[list[str]]
    scores: list[float]


class Encoder:
    """Encodes texts with a private copy of a transformers tokenizer, so the original stays as it was.

    Only a `Conversation` gets control tokens, from the chat template.
    """

    def __init__(self, tokenizer: Any, document_tokens: DocumentTokens | None = None) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._control = control_tokens(tokenizer)
        self.symbols = sorted(set(tokenizer.all_special_tokens) - self._control)  # listed as special, and yet text
        self._spec, renamed = _without_control_tokens(backend, self._control) if backend else ("", {})
        self._listed = {token for token in tokenizer.all_special_tokens if len(token) > 1}
        self.chat = ChatTemplate.of(tokenizer, renamed, document_tokens)
        self._python_tokenizer: Any = None if backend else tokenizer
        self._characters = 0  # that it has been given

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_fast"}

    @cached_property
    def _backend(self) -> Any:
        """The copy. It is built at first use, when the memory of the original may be free again."""
        return Tokenizer.from_str(self._spec)

    @cached_property
    def _fast(self) -> FastEncoder | None:
        return FastEncoder.of(self._spec, self._backend, PROBE)

    def __call__(self, texts: Sequence[str]) -> list[Ids]:
        texts = [self.chat.rendered(text) if isinstance(text, Conversation) else text for text in texts]
        if self._python_tokenizer is not None:
            return list(map(self._in_python, texts))
        self._characters += sum(map(len, texts))
        # A few short texts are not worth its memory and its trial. The ids are the same.
        fast = self._fast if self._characters > _PIECE else None
        found = fast(texts) if fast else [None] * len(texts)
        left = [text for text, ids in zip(texts, found, strict=True) if ids is None]
        short = iter(self._backend.encode_batch_fast([text for text in left if len(text) <= _PIECE]) if left else ())
        slow = (
            np.array(next(short).ids, np.int32) if len(text) <= _PIECE else self.with_places(text)[0] for text in left
        )
        return [next(slow) if ids is None else ids for ids in found]

    def each(self, texts: Sequence[str]) -> Iterator[Ids]:
        """Yield the ids of each text. It encodes in batches, to bound the memory."""
        for first in range(0, len(texts), _BATCH_DOCUMENTS):
            yield from self(texts[first : first + _BATCH_DOCUMENTS])

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, without control tokens."""
        if (tokenizer := self._python_tokenizer) is not None:
            return tokenizer.decode([each for each in ids if each < len(tokenizer)], skip_special_tokens=True)
        return self._backend.decode(ids, skip_special_tokens=True)

    def checksum(self, eos: int) -> str:
        """Return a value that tells tokenizers apart by the ids that they give to text, ignoring control tokens."""
        rules = self.rules(without=self._listed)  # as in stored checksums
        # Unigram scores were single floats once. A save and a load may move their last double digit.
        scores = np.array(rules.scores, dtype="<f4").tobytes().hex()
        probe = [ids.tolist() for ids in self(PROBE)]
        content = json.dumps([sorted(rules.pieces.items()), rules.merges, scores, eos, probe])
        return hashlib.sha256(content.encode()).hexdigest()

    @cached_property
    def cache_key(self) -> str:
        """A value that differs for any two encoders that could give other ids, and may for two that do not."""
        content = json.dumps([tokenizers.__version__, self._spec or self.checksum(0), repr(self.chat)])
        return hashlib.sha256(content.encode()).hexdigest()

    @cached_property
    def chat_checksum(self) -> str | None:
        """A value that tells apart the ways to render a conversation, or None if there is none. Manifests store it."""
        try:
            [ids] = self([Conversation.of(TWO_ROUNDS)])
        except UserError:
            return None
        return hashlib.sha256(json.dumps(ids.tolist()).encode()).hexdigest()[:16]

    def rules(self, without: Set[str] = frozenset()) -> Rules:
        if (tokenizer := self._python_tokenizer) is not None:
            special = set(tokenizer.all_special_tokens) | {
                token.content for token in tokenizer.added_tokens_decoder.values() if token.special
            }
            return Rules({i: piece for piece, i in tokenizer.get_vocab().items() if piece not in special}, [], [])
        spec = json.loads(self._spec)
        vocab = spec["model"]["vocab"]
        scored = vocab if isinstance(vocab, list) else []
        pieces = dict(enumerate(piece for piece, _ in scored)) if scored else {i: piece for piece, i in vocab.items()}
        pieces |= {token["id"]: token["content"] for token in spec["added_tokens"]}
        return Rules(
            {index: piece for index, piece in pieces.items() if not (piece.startswith(_RENAMED) or piece in without)},
            _merges_without(spec["model"].get("merges", []), without),
            [score for piece, score in scored if not (piece.startswith(_RENAMED) or piece in without)],
        )

    def _in_python(self, text: str) -> Ids:
        """Encode with a slow tokenizer. Its `split_special_tokens` ignores all added tokens, also those of text."""
        spelt_out = any(token in text for token in self._control)
        encoded = self._python_tokenizer(text, add_special_tokens=False, split_special_tokens=spelt_out)
        return np.array(encoded["input_ids"], dtype=np.int32)

    def with_places(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        """Return the ids of a text, and the characters at which each token begins and ends.

        A long one is encoded in overlapping pieces, joined at a token that both place alike, far from either's edge.
        The ids equal those of the whole text, unless a run of thousands of characters has no such token.
        """
        if self._python_tokenizer is not None:
            raise UserError("train_on: needs a fast tokenizer, which tells where its tokens lie")
        parts = []
        start = 0
        ids, spans = self._piece(text, start)
        while start + _PIECE < len(text):
            following = start + _PIECE - _OVERLAP
            next_ids, next_spans = self._piece(text, following)
            joint = _joint(spans, next_spans, following + _OVERLAP // 4, following + 3 * _OVERLAP // 4)
            if joint is None:
                following, joint = start + _PIECE, (len(ids), 0)
                next_ids, next_spans = self._piece(text, following)
            parts.append((ids[: joint[0]], spans[: joint[0]]))
            start, ids, spans = following, next_ids[joint[1] :], next_spans[joint[1] :]
        all_ids, all_spans = zip(*parts, (ids, spans), strict=True)
        return np.concatenate(all_ids), np.concatenate(all_spans)

    def _piece(self, text: str, start: int) -> tuple[Ids, NDArray[np.int64]]:
        encoding = self._backend.encode(text[start : start + _PIECE])
        return np.array(encoding.ids, dtype=np.int32), np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2) + start


def _joint(left: NDArray[np.int64], right: NDArray[np.int64], low: int, high: int) -> tuple[int, int] | None:
    """Return the index on each side of the first token that both have, among those that start from low to high."""

    def candidates(spans: NDArray[np.int64]) -> dict[tuple[int, ...], int]:
        indices = np.flatnonzero((spans[:, 0] >= low) & (spans[:, 0] < high))
        # The bytes of one character share a span. Going backwards leaves the first of them.
        return {tuple(spans[index].tolist()): int(index) for index in indices[::-1]}

    on_left, on_right = candidates(left), candidates(right)
    span = min(on_left.keys() & on_right.keys(), default=None)
    return None if span is None else (on_left[span], on_right[span])


def _without_control_tokens(backend: Tokenizer, special: set[str]) -> tuple[str, dict[str, str]]:
    """Return the tokenizer's JSON with the control tokens renamed, and their new names.

    So a document that spells one out stays text.
    `encode_special_tokens` would not do: pickling loses it, and Unigram models hold `</s>` in their own vocabulary.
    """
    spec = json.loads(backend.to_str())
    spec.update(truncation=None, padding=None, post_processor=None)
    renamed = {token: f"{_RENAMED}{number}\U0010fffe" for number, token in enumerate(sorted(special))}
    for token in spec["added_tokens"]:
        token["special"] = token["content"] in renamed
        if token["special"]:
            token.update(content=renamed[token["content"]], normalized=False)
    model = spec["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(piece, piece): index for piece, index in model["vocab"].items()}
        model["unk_token"] = renamed.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        model["merges"] = _merges_without(model["merges"], special)
        model["dropout"] = None
    return json.dumps(spec), renamed


def _merges_without(merges: list[list[str]], tokens: Set[str]) -> list[list[str]]:
    return [pair for pair in merges if tokens.isdisjoint((*pair, "".join(pair)))]
