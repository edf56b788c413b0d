"""How well a tokenizer serves each language: its compression, its gaps, and whether decoding gives the text back."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from data_tools.vocabulary.spec import BYTE_TOKEN, is_byte_level, is_text, piece_bytes, spec_of
from open_llama.tokenizer.encoding import Encoder

Texts = Mapping[str, Sequence[str]]  # by language
_CONTEXT = 20  # characters on each side of a difference


@dataclass(frozen=True)
class Findings:
    """The figures of one tokenizer on one language, as `audit --json` prints them."""

    documents: int
    bytes: int
    tokens: int
    bytes_per_token: float
    unknown_rate: float
    byte_fallback_rate: float
    vocabulary_used: int
    vocabulary_size: int
    round_trip: dict[str, int]  # documents: exact, normalised and lost
    examples: dict[str, dict[str, str]]  # for normalised and lost: a text, and what it came back as
    premium: float | None  # its tokens on parallel text, over those of the cheapest language


def audit_tokenizer(
    tokenizer: PreTrainedTokenizerBase, documents: Texts, parallel: Texts | None = None
) -> dict[str, Findings]:
    """Return the tokenizer's findings on the documents of each language."""
    encode, findings = Encoder(tokenizer), {}
    costs = {language: sum(map(len, encode.each(texts))) for language, texts in (parallel or {}).items()}
    byte_level, added = is_byte_level(spec_of(tokenizer)), tokenizer.added_tokens_decoder
    for language, texts in documents.items():
        encoded = list(encode.each(texts))
        distinct, counts = np.unique(np.concatenate(encoded), return_counts=True)
        used = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
        pieces = {index: tokenizer.convert_ids_to_tokens(index) for index in used.keys() - added.keys()}
        in_bytes = [i for i, p in pieces.items() if BYTE_TOKEN.fullmatch(p) or not is_text(piece_bytes(p, byte_level))]
        outcomes, examples = dict.fromkeys(("exact", "normalised", "lost"), 0), dict[str, dict[str, str]]()
        for text, ids in zip(texts, encoded, strict=True):
            decoded = tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
            outcome = "exact" if decoded == text else "normalised" if _folded(decoded) == _folded(text) else "lost"
            outcomes[outcome] += 1
            if outcome != "exact" and outcome not in examples:
                examples[outcome] = _excerpts(text, decoded, outcome)
        size, tokens = sum(len(text.encode()) for text in texts), sum(used.values())
        unknown, fallback = used.get(tokenizer.unk_token_id, 0), sum(used[index] for index in in_bytes)
        ratios = (size / max(1, tokens), unknown / max(1, tokens), fallback / max(1, tokens))
        premium = costs[language] / max(1, min(costs.values())) if costs else None
        findings[language] = Findings(
            len(texts), size, tokens, *ratios, len(used), len(tokenizer), outcomes, examples, premium
        )
    return findings


def _folded(text: str) -> str:
    """Return the text without what a normaliser may change: compatibility forms, case, spaces and control codes."""
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return text.translate({ord(c): None for c in set(text) if c.isspace() or unicodedata.category(c) in ("Cc", "Cf")})


def _excerpts(text: str, decoded: str, outcome: str) -> dict[str, str]:
    """Return both texts around their first difference, or for a loss the first that is not a normalisation."""
    places = [_common_length(text, decoded)] * 2
    if outcome == "lost":
        same = _common_length(_folded(text), _folded(decoded))
        ends = (np.cumsum([len(_folded(character)) for character in each]) for each in (text, decoded))
        places = [int(np.searchsorted(each, same, side="right")) for each in ends]
    cut = (each[max(0, at - _CONTEXT) : at + _CONTEXT] for each, at in zip((text, decoded), places, strict=True))
    return dict(zip(("text", "decoded"), cut, strict=True))


def _common_length(one: str, other: str) -> int:
    """Return the length of the beginning that two texts have in common."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
