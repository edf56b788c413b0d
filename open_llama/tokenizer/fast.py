"""Encoding with `fastokens`, which is many times faster than `tokenizers`, for the tokenizers that it encodes alike.

Those are byte-level BPEs with no normaliser but NFC. One must also pass a trial, and is compared again as it works.
"""

import itertools
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.models import BPE

from open_llama.errors import UserError

logger = logging.getLogger(__name__)

_TRIED_TOKENS = 200  # of those that were added
_CHECKED_CHARACTERS = 2000  # of a text in each of the first calls, and then in one call of so many
_CHECKED_CALLS = 16


class FastEncoder:
    def __init__(self, fast: Any, stock: Tokenizer) -> None:
        self._fast, self._stock, self._calls = fast, stock, itertools.count()

    @classmethod
    def of(cls, spec: str, stock: Tokenizer, probe: Sequence[str]) -> "FastEncoder | None":
        """Return the encoder for a tokenizer's JSON, or None if it cannot be trusted to give the ids of `stock`."""
        if not isinstance(stock.model, BPE):
            return None
        fields = json.loads(spec)
        steps = (fields["pre_tokenizer"] or {}).get("pretokenizers") or [fields["pre_tokenizer"] or {}]
        normalizer = fields["normalizer"] or {"normalizers": []}
        is_plain = all(each.get("type") == "NFC" for each in normalizer.get("normalizers", [normalizer]))
        if not (is_plain and steps[-1].get("type") == "ByteLevel"):
            return None
        added = [each["content"] for each in fields["added_tokens"]]
        kinds = {repr(each | {"id": 0, "content": ""}): each["content"] for each in fields["added_tokens"]}
        around = [f"a{each}b  {each} \n{each}{each}" for each in (*added[-_TRIED_TOKENS:], *kinds.values())]
        try:
            import fastokens

            encoder = cls(fastokens.Tokenizer.from_json_str(spec), stock)
        except (ImportError, ValueError) as error:
            logger.debug("fastokens is not used: %s", error)
            return None
        return encoder if all(map(encoder._agrees, [*probe, *around])) else None

    def __call__(self, texts: Sequence[str]) -> list[NDArray[np.int32] | None]:
        """Return the ids of each text, or None for one that it refuses, as for a byte that the vocabulary lacks."""
        call = next(self._calls)
        if texts and (call < _CHECKED_CALLS or call % _CHECKED_CALLS == 0):
            text = texts[call % len(texts)][:_CHECKED_CHARACTERS]
            if not self._agrees(text):
                raise UserError(
                    f"tokenizer: fastokens gives other ids than tokenizers for a text that begins {text[:60]!r}. "
                    "After `pip uninstall fastokens` the slower library does all the work; also delete the cache"
                )
        return list(map(self._ids, texts))

    def _ids(self, text: str) -> NDArray[np.int32] | None:
        try:
            return np.frombuffer(self._fast.encode_batch_flat([text])[0], np.int32)
        except ValueError:
            return None

    def _agrees(self, text: str) -> bool:
        return (ids := self._ids(text)) is None or ids.tolist() == self._stock.encode(text).ids
