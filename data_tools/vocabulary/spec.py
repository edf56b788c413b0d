"""A tokenizer as the content of its `tokenizer.json`, which `extend` and `trim` edit."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer

from open_llama.errors import UserError

Spec = dict[str, Any]
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's fallback

# Byte-level BPE writes the printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {0x100 + place: byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_KEPT_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "model_input_names", "chat_template")


def spec_of(tokenizer: Any, name: str, tool: str, kinds: Sequence[str]) -> Spec:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec: Spec = json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
    model = spec["model"]
    affixed = model["type"] == "BPE" and (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    kind = "BPE with marked word ends" if affixed else model["type"]
    if kind not in kinds:
        raise UserError(f"tokenizer: {name} is of the type {kind}, and `{tool}` takes only {' and '.join(kinds)}")
    # A loader numbers the added tokens that the model lacks from the model's size on, which is about to change.
    for token in sorted(spec["added_tokens"], key=lambda token: token["id"]):
        if kind == "BPE":
            model["vocab"].setdefault(token["content"], token["id"])
    return spec | {"truncation": None, "padding": None}


def backend_of(spec: Spec) -> Tokenizer:
    exact = {"dropout": None} if "dropout" in spec["model"] else {}
    return Tokenizer.from_str(json.dumps(spec | {"model": spec["model"] | exact}))


def encodings(backend: Tokenizer, texts: Sequence[str]) -> Iterator[Encoding]:
    for first in range(0, len(texts), 64):
        yield from backend.encode_batch(texts[first : first + 64], add_special_tokens=False)


def is_byte_level(spec: Spec) -> bool:
    return '"ByteLevel"' in json.dumps([spec["normalizer"], spec["pre_tokenizer"]])


def piece_bytes(piece: str, byte_level: bool) -> bytes:
    """The text that a vocabulary entry stands for."""
    if byte_level:
        return piece.translate(_BYTE_OF).encode("latin-1", errors="replace")
    return bytes([int(piece[3:5], 16)]) if BYTE_TOKEN.fullmatch(piece) else piece.replace("▁", " ").encode()


def is_text(content: bytes) -> bool:
    """Whether it is made of whole characters."""
    return content.decode(errors="ignore").encode() == content


def save_tokenizer(spec: Spec, like: Any, folder: Path) -> None:
    """Under the generic class: a model's own would rebuild its steps from code, and drop what was edited."""
    from transformers import PreTrainedTokenizerFast

    settings = {key: getattr(like, key) for key in _KEPT_SETTINGS} | like.special_tokens_map
    settings["extra_special_tokens"] = list(map(str, like.extra_special_tokens))
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)), **settings).save_pretrained(folder)


def loads_alike(spec: Spec, folder: Path, texts: Sequence[str], trust_remote_code: bool) -> bool:
    """Whether `AutoTokenizer` follows the file. For some model types it uses the model's class whatever that says."""
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code).backend_tokenizer
    pairs = zip(encodings(loaded, texts), encodings(backend_of(spec), texts), strict=True)
    return all((one.ids, one.word_ids) == (other.ids, other.word_ids) for one, other in pairs)
