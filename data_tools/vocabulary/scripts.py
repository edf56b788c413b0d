"""What `extend` has to know of a language's script, and a pre-tokenizer that keeps its combining marks in words."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from data_tools.vocabulary.spec import Spec, backend_of

# What the ByteLevel step cuts text by, unless it is told not to.
_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOCK = 128  # code points; a script's marks lie together


def is_western(text: str) -> bool:
    """Whether English may hold it: Latin letters, punctuation and common symbols."""
    return not re.search("[^\x00-\u024f\u2010-\u2bff]", text)


def has_own_script(characters: Counter[str]) -> bool:
    """Text in any script quotes much English, so a fifth of its letters decide."""
    letters = {character: count for character, count in characters.items() if character.isalpha()}
    own = sum(count for letter, count in letters.items() if "LATIN" not in unicodedata.name(letter, ""))
    return own > sum(letters.values()) / 5


def cut_marks(spec: Spec, characters: Counter[str]) -> list[str]:
    """The common combining marks that the pre-tokenizer parts from their letter, so that no merge could join them."""
    cutter = backend_of(spec).pre_tokenizer
    marks = [c for c, count in characters.items() if _is_mark(c) and count > characters.total() / 2000]
    return [mark for mark in marks if cutter and len(cutter.pre_tokenize_str(f"a{mark}a")) > 1]


def keeping_marks(spec: Spec, marks: Sequence[str]) -> Spec:
    """Each pattern first tries for a word with a mark of these scripts. Text that has none is cut as it was."""
    blocks = sorted({ord(mark) // _BLOCK * _BLOCK for mark in marks})
    ranges = _ranges(code for block in blocks for code in range(block, block + _BLOCK) if _is_mark(chr(code)))
    # Khmer, Thai and Burmese may have a zero-width space between words.
    word = rf"[ \x{{200b}}]?\p{{L}}*[{ranges}][\p{{L}}{ranges}\x{{200c}}\x{{200d}}]*"
    return spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": _steps(spec["pre_tokenizer"], word)}}


def _steps(step: dict[str, Any], word: str) -> list[dict[str, Any]]:
    if step["type"] == "Sequence":
        return [each for inner in step["pretokenizers"] for each in _steps(inner, word)]
    if step["type"] == "ByteLevel" and step["use_regex"]:
        space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
        pattern = {"Regex": f"{word}|{_BYTE_LEVEL_WORDS}"}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        # After the split, ByteLevel would put its space before every word.
        return [*[space] * step["add_prefix_space"], split, step | {"use_regex": False, "add_prefix_space": False}]
    if step["type"] == "Split" and r"\p{L" in step["pattern"].get("Regex", ""):
        return [step | {"pattern": {"Regex": f"{word}|{step['pattern']['Regex']}"}}]
    return [step]


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def _ranges(codes: Iterable[int]) -> str:
    runs = ([code for _, code in run] for _, run in itertools.groupby(enumerate(codes), lambda at: at[1] - at[0]))
    return "".join(rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in runs)
