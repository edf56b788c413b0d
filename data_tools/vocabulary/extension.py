"""Extending a BPE vocabulary with tokens learnt from a config's languages."""

import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers.models import BPE

from data_tools.vocabulary.editing import Edit, Outcome
from data_tools.vocabulary.new_merges import GAP, MIN_OCCURRENCES, Places, merges
from data_tools.vocabulary.portability import KnownTokenizer, known_tokenizer, with_every_merge
from data_tools.vocabulary.spec import (
    BYTE_LEVEL_WORDS,
    BYTE_TOKEN,
    Spec,
    backend_of,
    encodings,
    is_byte_level,
    is_text,
    piece_bytes,
)
from data_tools.vocabulary.text import Portion, judged_documents, mixture_sample, text_languages
from open_llama.config.schema import Config
from open_llama.errors import UserError, under_key
from open_llama.tokenizer.bpe import WORDS

logger = logging.getLogger("open_llama.extend")

_BLOCK = 128  # a script's combining marks lie together in a block of this many code points


def extend_vocabulary(
    config: Config, languages: Sequence[str], output: Path, new_tokens: int, max_bytes: int, portable: bool = False
) -> Outcome:
    """Write the config's tokenizer and model to `output`, with `new_tokens` more tokens and embeddings."""
    edit = Edit.begin(config, output, "extend", ["BPE"])
    if portable and isinstance(reason := known_tokenizer(edit.spec), str):
        raise UserError(f"--portable: llama.cpp gives other ids than the base's tokenizer already: {reason}")
    portions = [portion for portion in mixture_sample(config, languages, max_bytes) if portion.weight]
    judged = judged_documents(config, text_languages(config.data))
    if not any(re.match(r"(en|eng|english)(?![a-z])", language.lower()) for language in judged):
        judged["(English: Python's manual)"] = _english()
    characters = {portion.language: Counter[str]() for portion in portions}
    for portion in portions:
        characters[portion.language].update("".join(portion.texts))
    own_script = {language for language, found in characters.items() if _has_own_script(found)}
    if own_script and (latin := [language for language in characters if language not in own_script]):
        logger.warning(
            "tokens are also learnt from %s, so English text will get other ids; to avoid that, add --languages %s",
            *(", ".join(latin), " ".join(sorted(own_script))),
        )
    spec = edit.spec
    for language, found in characters.items():
        spec = _with_whole_words(edit, spec, language, found)
    logger.info("learning %d tokens from %s", new_tokens, ", ".join(characters))
    spec, replaced = _extended(spec, portions, own_script, new_tokens)
    free = {}
    if portable:
        free = {language: sum(map(len, encodings(backend_of(spec), texts))) for language, texts in judged.items()}
        if isinstance(known_tokenizer(spec), str):
            old = [text for language, texts in judged.items() if language not in characters for text in texts]
            with under_key("--portable, under which words are shorter"):
                spec, replaced = _extended(_with_known_pattern(edit, characters, old), portions, own_script, new_tokens)
            spec = spec if is_byte_level(spec) else with_every_merge(spec)
    elif isinstance(known_tokenizer(spec), str) and not isinstance(known_tokenizer(edit.spec), str):
        logger.info("llama.cpp cannot read the result; if it has to, add --portable")
    return edit.with_new_tokens(replaced).finish(spec, judged)._replace(if_not_portable=free)


def _with_known_pattern(edit: Edit, characters: Mapping[str, Counter[str]], old_texts: Sequence[str]) -> Spec:
    """Return the base's spec, with a pattern that keeps combining marks if llama.cpp has one that cuts old text alike.

    Only Qwen 2's has such a twin. Under it, other bases would get their spaces, lines or digits cut anew.
    """
    marks = [mark for found in characters.values() for mark in _cut_marks(edit.spec, found)]
    if marks and known_tokenizer(edit.spec) == KnownTokenizer("gpt2", "qwen2"):
        split = {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": False}
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        twin = edit.spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]}}
        before, after = ([each.ids for each in encodings(backend_of(spec), old_texts)] for spec in (edit.spec, twin))
        if before == after and edit.would_load(twin, [f"a{mark}a" for mark in marks]):
            logger.info("--portable: the pattern is Qwen 3.5's, which keeps every script's combining marks in words")
            return twin
    if marks:
        logger.info("--portable: the pattern stays the base's, which cuts words at each combining mark")
    return edit.spec


def _with_whole_words(edit: Edit, spec: Spec, language: str, characters: Counter[str]) -> Spec:
    """Return the spec with a pre-tokenizer that keeps the language's combining marks in its words, if possible."""
    marks = _cut_marks(spec, characters)
    if not marks:
        return spec
    mended = _keeping_marks(spec, marks)
    if edit.would_load(mended, [f"a{mark}a" for mark in marks]) and not _cut_marks(mended, characters):
        logger.info("the base cuts words of %s at each combining mark; a pattern of ours keeps them whole", language)
        return mended
    logger.warning(
        "the pre-tokenizer cuts words of %s at each combining mark, and cannot be changed for this type of model; "
        "the new tokens will be short",
        language,
    )
    return spec


def _english() -> list[str]:
    """Return real English text that every installation of Python has."""
    from pydoc_data.topics import topics

    return [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 300]


class NewToken(NamedTuple):
    gain: float  # tokens saved, for each byte of the mixture
    piece: str
    merge: tuple[str, str] | None  # None for a character that the vocabulary lacked


def _extended(
    spec: Spec, portions: Sequence[Portion], own_script: set[str], count: int
) -> tuple[Spec, list[list[int]]]:
    """Return the spec with the `count` most useful new tokens, and for each the ids of the old tokens that it replaces.

    The text of a language in `own_script` gives no token that English could hold.
    """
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


def _old_ids(spec: Spec, model: BPE, piece: str) -> list[int]:
    vocabulary = spec["model"]["vocab"]
    return [vocabulary[piece]] if piece in vocabulary else [token.id for token in model.tokenize(piece)]


def _with_tokens(spec: Spec, tokens: Sequence[NewToken]) -> Spec:
    """Return the spec with these tokens added. Their merges come last, so they act on what the old ones have made."""
    model = spec["model"]
    first = max(model["vocab"].values()) + 1
    vocabulary = model["vocab"] | {token.piece: index for index, token in enumerate(tokens, first)}
    pairs = [*model["merges"], *(list(token.merge) for token in tokens if token.merge)]
    return spec | {"model": model | {"vocab": vocabulary, "merges": pairs}}


def _missing_characters(spec: Spec, portions: Sequence[Portion], latin: Sequence[bool]) -> list[NewToken]:
    """Return a token for each repeated character that the vocabulary lacks.

    SentencePiece spells such a character in byte tokens, which cannot be merged.
    """
    normalizer, seen = backend_of(spec).normalizer, Counter[str]()
    gains: dict[str, float] = {}
    for portion, is_latin in zip(portions, latin, strict=True):
        texts = map(normalizer.normalize_str, portion.texts) if normalizer else portion.texts
        for character, count in Counter("".join(texts)).items():
            missing = character not in spec["model"]["vocab"] and not character.isascii()
            if missing and (is_latin or not _is_western(character)):
                seen[character] += count
                gains[character] = gains.get(character, 0) + count * portion.weight * (len(character.encode()) - 1)
    return [NewToken(gain, piece, None) for piece, gain in gains.items() if seen[piece] >= MIN_OCCURRENCES]


class _Learner:
    """Learns new merges from the portions. `latin` says which of them may give tokens that English could hold."""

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
        if _is_western((head + tail).decode(errors="replace")):
            counts = counts * self._latin
        return float(counts @ self._weights) if counts.sum() >= MIN_OCCURRENCES else 0

    def _may_join(self, head: bytes, tail: bytes) -> bool:
        if self._byte_level:  # characters are completed first, so that no token ends with half of the next one
            return tail[0] & 0xC0 == 0x80 or (is_text(head) and is_text(tail))
        # SentencePiece has no pre-tokenizer to keep words, digits and punctuation apart.
        text = (head + tail).decode().removeprefix(" ").removeprefix("\u200b")
        kinds = {unicodedata.category(character)[0] for character in text if character not in "\u200c\u200d"}
        return kinds <= {"L", "M"} or kinds <= {"P", "S"}


def _is_western(text: str) -> bool:
    """Return whether English may hold the text: it has only Latin letters, punctuation and common symbols."""
    return not re.search("[^\x00-\u024f\u2010-\u2bff]", text)


def _has_own_script(characters: Counter[str]) -> bool:
    """Return whether over a fifth of the letters are not Latin. A fifth is enough, as much text quotes English."""
    letters = {character: count for character, count in characters.items() if character.isalpha()}
    own = sum(count for letter, count in letters.items() if "LATIN" not in unicodedata.name(letter, ""))
    return own > sum(letters.values()) / 5


def _cut_marks(spec: Spec, characters: Counter[str]) -> list[str]:
    """Return the common combining marks that the pre-tokenizer parts from their letter, so no merge can join them."""
    cutter = backend_of(spec).pre_tokenizer
    marks = [c for c, count in characters.items() if _is_mark(c) and count > characters.total() / 2000]
    return [mark for mark in marks if cutter and len(cutter.pre_tokenize_str(f"a{mark}a")) > 1]


def _keeping_marks(spec: Spec, marks: Sequence[str]) -> Spec:
    """Return the spec with a pre-tokenizer that keeps the combining marks of these scripts inside words.

    Each pattern first tries to match a word with such a mark, so text that has none is cut as it was.
    """
    blocks = sorted({ord(mark) // _BLOCK * _BLOCK for mark in marks})
    ranges = _character_ranges(code for block in blocks for code in range(block, block + _BLOCK) if _is_mark(chr(code)))
    # Khmer, Thai and Burmese may have a zero-width space between words.
    word = rf"[ \x{{200b}}]?\p{{L}}*[{ranges}][\p{{L}}{ranges}\x{{200c}}\x{{200d}}]*"
    return spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": _steps_keeping(spec["pre_tokenizer"], word)}}


def _steps_keeping(step: Spec, word: str) -> list[Spec]:
    """Return the steps that replace a step of the pre-tokenizer, so that it tries the pattern `word` first."""
    if step["type"] == "Sequence":
        return [each for inner in step["pretokenizers"] for each in _steps_keeping(inner, word)]
    if step["type"] == "ByteLevel" and step["use_regex"]:
        space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
        pattern = {"Regex": f"{word}|{BYTE_LEVEL_WORDS}"}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        # After the split, ByteLevel would put its space before every word.
        return [*[space] * step["add_prefix_space"], split, step | {"use_regex": False, "add_prefix_space": False}]
    if step["type"] == "Split" and r"\p{L" in step["pattern"].get("Regex", ""):
        return [step | {"pattern": {"Regex": f"{word}|{step['pattern']['Regex']}"}}]
    return [step]


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def _character_ranges(codes: Iterable[int]) -> str:
    """Return ascending code points as the content of a regular expression's character class."""
    runs = ([code for _, code in run] for _, run in itertools.groupby(enumerate(codes), lambda at: at[1] - at[0]))
    return "".join(rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in runs)
