"""Which of llama.cpp's tokenizers gives the ids of one of ours.

llama.cpp reads a vocabulary and its merges, but no pre-tokenizer: it takes one of a fixed list, by name.
"""

from collections.abc import Iterator
from typing import NamedTuple

from data_tools.vocabulary.spec import BYTE_LEVEL_WORDS, BYTE_TOKEN, Spec, backend_of, is_byte_level
from open_llama.tokenizer.bpe import WORDS
from open_llama.tokenizer.delimiters import MARKUP

_QWEN_2_WORDS = WORDS.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
_LLAMA_3_WORDS = _QWEN_2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# By the patterns that cut text in turn, and whether a word in the vocabulary is taken whole. Those that llama.cpp only
# approximates, such as Tekken's and GPT-4o's, are left out: they cut other scripts otherwise.
_PRE_TOKENIZERS = {
    ((BYTE_LEVEL_WORDS,), False): "gpt-2",
    ((r"\p{N}", BYTE_LEVEL_WORDS), False): "smollm",
    ((_LLAMA_3_WORDS,), True): "llama-bpe",
    ((_LLAMA_3_WORDS,), False): "smaug-bpe",
    ((_QWEN_2_WORDS,), False): "qwen2",
    ((WORDS,), False): "qwen35",
}
_CONTRACTIONS = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PROBE = "a  B\nc e\u0301 \ufb01"


class KnownTokenizer(NamedTuple):
    """A tokenizer of llama.cpp, in the words of a GGUF file."""

    model: str
    pre: str = "default"
    adds_space: bool = False


def known_tokenizer(spec: Spec, adds_bos: bool = True) -> KnownTokenizer | str:
    """Return the tokenizer of llama.cpp that gives the spec's ids, or the reason why there is none."""
    if spec["model"]["type"] != "BPE":
        return f"it is of the type {spec['model']['type']}, and only BPE is written"
    if reason := unwritable_token(spec):
        return reason
    if not is_byte_level(spec):
        return _like_sentencepiece(spec, adds_bos)
    if {step["type"] for step in _steps(spec["normalizer"])} - {"NFC"}:
        return "llama.cpp does not apply its normaliser"
    patterns = tuple(pattern for step in _steps(spec["pre_tokenizer"]) for pattern in _patterns(step))
    name = _PRE_TOKENIZERS.get((patterns, spec["model"]["ignore_merges"]))
    return KnownTokenizer("gpt2", name) if name else "llama.cpp has no pre-tokenizer with its pattern"


def unwritable_token(spec: Spec) -> str | None:
    """Return why an added token cannot be written to a GGUF file, or None if all can."""
    for token in spec["added_tokens"]:
        if flags := [flag for flag in ("lstrip", "rstrip", "single_word") if token[flag]]:
            return f"its token {token['content']!r} has {' and '.join(flags)} set, which a GGUF file cannot say"
    return None


def _steps(step: Spec | None) -> Iterator[Spec]:
    if step and step["type"] == "Sequence":
        for inner in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(inner)
    elif step:
        yield step


def _patterns(step: Spec) -> list[str]:
    """Return the pattern by which a step of a pre-tokenizer cuts text, if it does, or a stand-in that is none."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return [BYTE_LEVEL_WORDS] * step["use_regex"]
    if step["type"] == "Digits" and step["individual_digits"]:
        return [r"\p{N}"]
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return [step["pattern"].get("Regex", "").replace(*_CONTRACTIONS)]
    return [step["type"]]


def _like_sentencepiece(spec: Spec, adds_bos: bool) -> KnownTokenizer | str:
    """Gemma's kind is read with its merges. Llama 2's has only scores, and joins any two tokens that make a third."""
    backend = backend_of(spec | {"model": spec["model"] | {"vocab": {}, "merges": []}, "added_tokens": []})
    text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    plain = _PROBE.replace(" ", "▁")
    has_rules = any(step["type"] == "Precompiled" for step in _steps(spec["normalizer"]))
    if has_rules or words not in ([plain], [f"▁{plain}"]) or not spec["model"]["byte_fallback"]:
        return "llama.cpp prepares text in another way"
    made = {"".join(pair) for pair in spec["model"]["merges"]}
    if spec["model"]["ignore_merges"] and (whole := [p for p in _text_pieces(spec) if len(p) > 1 and p not in made]):
        return f"llama.cpp would not find its symbol {whole[0]!r}"
    words_of_its_own = [token["content"] for token in spec["added_tokens"] if not _is_markup(token)]
    if words != [plain] and words_of_its_own:
        return f"llama.cpp would put a space after its added token {words_of_its_own[0]!r}"
    spans_lines = any("\n" in piece and piece.strip("\n") for piece in _text_pieces(spec))
    if words == [plain] and adds_bos and not spans_lines:
        return KnownTokenizer("gemma4")
    if len(with_every_merge(spec)["model"]["merges"]) > len(spec["model"]["merges"]):
        return "llama.cpp would join tokens that it has no merge for"
    return KnownTokenizer("llama", adds_space=words != [plain])


def _is_markup(token: Spec) -> bool:
    return token["special"] or bool(MARKUP.fullmatch(token["content"]))


def _text_pieces(spec: Spec) -> list[str]:
    added = {token["content"] for token in spec["added_tokens"]}
    return [piece for piece in spec["model"]["vocab"] if piece not in added and not BYTE_TOKEN.fullmatch(piece)]


def with_every_merge(spec: Spec) -> Spec:
    """Return the spec with a merge for each way to make a token of two others, as SentencePiece has them.

    A token's new merges come right after its first.
    """
    model, pieces = spec["model"], set(_text_pieces(spec))
    listed, merges = {tuple(pair) for pair in model["merges"]}, []

    def missing(piece: str) -> list[list[str]]:
        pairs = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece) if piece in unseen else 0))
        return [list(pair) for pair in pairs if pieces.issuperset(pair) and pair not in listed]

    unseen = set(pieces)
    for pair in model["merges"]:
        merges += [pair, *missing("".join(pair))]
        unseen.discard("".join(pair))
    merges += [pair for piece in sorted(unseen, key=model["vocab"].get) for pair in missing(piece)]
    return spec | {"model": model | {"merges": merges}}
