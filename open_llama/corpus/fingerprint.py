"""Telling tokenizers apart by the ids that they give to text. Control tokens, language tokens too, play no part."""

import hashlib
import json

import numpy as np

from open_llama.corpus.encoder import Encoder

# Stands in for the normalizer and the pre-tokenizer, whose saved form changes between releases of `tokenizers`.
# Manifests hold fingerprints, so this text and the method below can never change.
_PROBE = (
    "Hello World, it's 1234567 o'clock: DON'T pay $3.50!?",
    "  two  spaces,\ta tab,\r\nlines\n\n\n    and CamelCase_names() ",
    "\u00c9t\u00e9 e\u0301te\u0301 \ufb01n \uff21\u2460\u00a0\u00df \u0130\u0131 \u200b\u00ad\x07 \U0001f600\u200d",
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u65e5\u672c\u8a9e\u3067\u3059\u3002 \ud55c\uad6d\uc5b4",
    "\u0939\u093f\u0928\u094d\u0926\u0940 \u1781\u17d2\u1798\u17c2\u179a \u0639\u064e\u0631\u0628\u064a",
)


def fingerprint(encoder: Encoder, eos: int) -> str:
    rules = encoder.rules()
    # Unigram scores were single floats once. A save and a load may move their last double digit.
    scores = np.array(rules.scores, dtype="<f4").tobytes().hex()
    probe = [ids.tolist() for ids in encoder(_PROBE)]
    content = json.dumps([sorted(rules.pieces.items()), rules.merges, scores, eos, probe])
    return hashlib.sha256(content.encode()).hexdigest()
