"""Which tokens `extend` adds to a BPE vocabulary, and the old pieces that each one replaces."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_tools.vocabulary.merging import GAP, MIN_OCCURRENCES, Places, merges
from data_tools.vocabulary.scripts import is_western
from data_tools.vocabulary.spec import BYTE_TOKEN, Spec, backend_of, encodings, is_byte_level, is_text, piece_bytes
from data_tools.vocabulary.text import Portion
from open_llama.errors import UserError


class NewToken(NamedTuple):
    gain: float  # tokens saved, for each byte of the mixture
    piece: str
    merge: tuple[str, str] | None  # None for a character that the vocabulary lacked


def extended(spec: Spec, portions: Sequence[Portion], own_script: set[str], count: int) -> tuple[Spec, list[list[int]]]:
    """Text of a language in `own_script` gives no token that English could hold."""
    latin = [portion.language not in own_script for portion in portions]
    characters = [] if is_byte_level(spec) else _missing_characters(spec, portions, latin)
    learnt = _Learner(_with_tokens(spec, characters), portions, latin).tokens(count)
    # A character saves at least as much as any merge of it, so it comes before them.
    tokens = sorted([*characters, *learnt], key=lambda token: -token.gain)[:count]
    if len(tokens) < count:
        size = sum(len(text.encode()) for portion in portions for text in portion.texts)
        raise UserError(
            f"--new-tokens: the sample of {size:,} bytes is too small for {count:,} tokens: only {len(tokens):,} occur "
            "twice or more. Ask for fewer, or give more text (see --max-bytes)"
        )
    model, replaced = backend_of(spec).model, dict[str, list[int]]()
    for token in tokens:
        parts = token.merge or (token.piece,)
        replaced[token.piece] = [i for part in parts for i in replaced.get(part) or _old_ids(spec, model, part)]
    return _with_tokens(spec, tokens), list(replaced.values())


def _old_ids(spec: Spec, model: Any, piece: str) -> list[int]:
    vocabulary = spec["model"]["vocab"]
    return [vocabulary[piece]] if piece in vocabulary else [token.id for token in model.tokenize(piece)]


def _with_tokens(spec: Spec, tokens: Sequence[NewToken]) -> Spec:
    """New merges come last, so they act on what the old ones have made."""
    model = spec["model"]
    first = max(model["vocab"].values()) + 1
    vocabulary = model["vocab"] | {token.piece: index for index, token in enumerate(tokens, first)}
    pairs = [*model["merges"], *(list(token.merge) for token in tokens if token.merge)]
    return spec | {"model": model | {"vocab": vocabulary, "merges": pairs}}


def _missing_characters(spec: Spec, portions: Sequence[Portion], latin: Sequence[bool]) -> list[NewToken]:
    """SentencePiece spells these in byte tokens, which cannot be merged."""
    normalizer, seen = backend_of(spec).normalizer, Counter[str]()
    gains: dict[str, float] = {}
    for portion, is_latin in zip(portions, latin, strict=True):
        texts = map(normalizer.normalize_str, portion.texts) if normalizer else portion.texts
        for character, count in Counter("".join(texts)).items():
            missing = character not in spec["model"]["vocab"] and not character.isascii()
            if missing and (is_latin or not is_western(character)):
                seen[character] += count
                gains[character] = gains.get(character, 0) + count * portion.weight * (len(character.encode()) - 1)
    return [NewToken(gain, piece, None) for piece, gain in gains.items() if seen[piece] >= MIN_OCCURRENCES]


class _Learner:
    def __init__(self, spec: Spec, portions: Sequence[Portion], latin: Sequence[bool]) -> None:
        model, backend = spec["model"], backend_of(spec)
        self._byte_level = is_byte_level(spec)
        self._pieces = {index: piece for piece, index in model["vocab"].items()}
        self._taken = set(model["vocab"])
        fixed = {token["content"] for token in spec["added_tokens"]} | {model["unk_token"]}
        unmergeable = [i for i, piece in self._pieces.items() if piece in fixed or BYTE_TOKEN.fullmatch(piece)]
        words = [
            np.concatenate(
                [
                    np.insert(np.array([*each.ids, GAP], np.int32), np.flatnonzero(np.diff([-1, *each.word_ids])), GAP)
                    for each in encodings(backend, portion.texts)
                ]
            )
            for portion in portions
        ]
        self._tokens = np.concatenate(words)
        self._tokens[np.isin(self._tokens, unmergeable)] = GAP
        self._edges = np.cumsum([0, *map(len, words)]).astype(np.int32)
        self._weights, self._latin = np.array([portion.weight for portion in portions]), np.array(latin)

    def tokens(self, count: int) -> list[NewToken]:
        first, found = max(self._pieces) + 1, []
        for index, merge in enumerate(itertools.islice(merges(self._tokens, first, self._gain), count), first):
            pair = self._pieces[merge.left], self._pieces[merge.right]
            self._pieces[index] = "".join(pair)
            self._taken.add("".join(pair))
            found.append(NewToken(merge.gain, "".join(pair), pair))
        return found

    def _gain(self, left: int, right: int, places: Places) -> float:
        one, other = self._pieces[left], self._pieces[right]
        head, tail = piece_bytes(one, self._byte_level), piece_bytes(other, self._byte_level)
        if one + other in self._taken or not self._may_join(head, tail):
            return 0
        counts = np.diff(np.searchsorted(places, self._edges))
        if is_western((head + tail).decode(errors="replace")):
            counts = counts * self._latin
        return float(counts @ self._weights) if counts.sum() >= MIN_OCCURRENCES else 0

    def _may_join(self, head: bytes, tail: bytes) -> bool:
        if self._byte_level:  # characters are completed first, so that no token ends with half of the next one
            return tail[0] & 0xC0 == 0x80 or (is_text(head) and is_text(tail))
        # SentencePiece has no pre-tokenizer to keep words, digits and punctuation apart.
        text = (head + tail).decode().removeprefix(" ").removeprefix("\u200b")
        kinds = {unicodedata.category(character)[0] for character in text if character not in "\u200c\u200d"}
        return kinds <= {"L", "M"} or kinds <= {"P", "S"}
