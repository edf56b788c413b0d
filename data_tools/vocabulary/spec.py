"""A spec is the content of a tokenizer's `tokenizer.json`, the form in which `extend` and `trim` edit it."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from open_llama.errors import UserError
from open_llama.tokenizer.delimiters import generic_tokenizer

Spec = dict[str, Any]  # a whole one, or a part such as a step of its pre-tokenizer
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # how SentencePiece spells a byte of a character that it lacks

# The pattern by which the ByteLevel pre-tokenizer cuts text into words, unless it is told not to.
BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# Byte-level BPE writes the printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {0x100 + place: byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def spec_of(tokenizer: PreTrainedTokenizerBase) -> Spec:
    """Return the spec of a loaded tokenizer. One that is written in Python has only a type, which is its class."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return json.loads(backend.to_str())
    return {"model": {"type": type(tokenizer).__name__}, "added_tokens": [], "normalizer": None, "pre_tokenizer": None}


def editable_spec(tokenizer: PreTrainedTokenizerBase, name: str, tool: str, kinds: Sequence[str]) -> Spec:
    """Return the spec of a tokenizer, which must be of one of the `kinds` that the command `tool` can edit."""
    spec = spec_of(tokenizer)
    model = spec["model"]
    affixed = model["type"] == "BPE" and (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    kind = "BPE with marked word ends" if affixed else model["type"]
    if kind not in kinds:
        raise UserError(f"tokenizer: {name} is of the type {kind}, and `{tool}` takes only {' and '.join(kinds)}")
    # Pin the ids of added tokens. A loader numbers those outside `vocab` from its size on, which is about to change.
    for token in sorted(spec["added_tokens"], key=lambda token: token["id"]):
        if kind == "BPE":
            model["vocab"].setdefault(token["content"], token["id"])
    return spec | {"truncation": None, "padding": None}


def backend_of(spec: Spec) -> Tokenizer:
    """Return a tokenizer that follows the spec, with BPE dropout off so that it always gives the same ids."""
    exact = {"dropout": None} if "dropout" in spec["model"] else {}
    return Tokenizer.from_str(json.dumps(spec | {"model": spec["model"] | exact}))


def encodings(backend: Tokenizer, texts: Sequence[str]) -> Iterator[Encoding]:
    for first in range(0, len(texts), 64):
        yield from backend.encode_batch(texts[first : first + 64], add_special_tokens=False)


def is_byte_level(spec: Spec) -> bool:
    return '"ByteLevel"' in json.dumps([spec["normalizer"], spec["pre_tokenizer"]])


def piece_bytes(piece: str, byte_level: bool) -> bytes:
    """Return the bytes of text that a vocabulary entry stands for."""
    if byte_level:
        return piece.translate(_BYTE_OF).encode("latin-1", errors="replace")
    return bytes([int(piece[3:5], 16)]) if BYTE_TOKEN.fullmatch(piece) else piece.replace("▁", " ").encode()


def is_text(content: bytes) -> bool:
    """Return whether the bytes are whole characters of UTF-8."""
    return content.decode(errors="ignore").encode() == content


def save_tokenizer(spec: Spec, like: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save the spec with the settings and special tokens of the tokenizer `like`."""
    extra = list(map(str, like.extra_special_tokens))
    generic_tokenizer(Tokenizer.from_str(json.dumps(spec)), like, extra).save_pretrained(folder)


def loads_alike(spec: Spec, folder: Path, texts: Sequence[str], trust_remote_code: bool) -> bool:
    """Return whether `AutoTokenizer` loads from `folder` a tokenizer that encodes `texts` as the spec does.

    For some types of model it uses the model's own class, whatever the folder says.
    """
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code).backend_tokenizer
    pairs = zip(encodings(loaded, texts), encodings(backend_of(spec), texts), strict=True)
    return all((one.ids, one.word_ids) == (other.ids, other.word_ids) for one, other in pairs)
