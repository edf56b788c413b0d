"""A SentencePiece model's normaliser, as steps of `tokenizers` that give the very same text.

SentencePiece applies the longest rule that matches at each place, and leaves user-defined symbols alone. The stock
`Precompiled` step applies the shortest rule to a whole grapheme and knows no symbols, so it drops or fails to compose
combining marks, and turns a newline that is a symbol into a space. Here it gets only the rules for single characters.
The longer ones compose characters, which NFC does as well once it is confined to what they match.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from sentencepiece import SentencePieceNormalizer, set_min_log_level
from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec
from tokenizers import Regex
from tokenizers.normalizers import NFC, Normalizer, Precompiled, Replace

# Two unassigned characters that end a grapheme, and that nothing composes across.
_BETWEEN_CHARACTERS, _BETWEEN_RULES = "\ufff0", "\ufff1"
_JOINING = r"\p{M}\n\x{200c}\x{200d}\x{e33}\x{eb3}\x{ff9e}\x{ff9f}"  # these continue a grapheme
_FIRST_STAND_IN = 0x10E000  # of private characters, each of which stands for a text that no other rule may touch


def character_steps(charsmap: bytes, symbols: Sequence[str]) -> list[Normalizer]:
    """Return the steps that apply a model's compiled rules to everything but its user-defined `symbols`."""
    if not charsmap:
        return []
    single, composed, other = _rules(charsmap)
    single = {source: target for source, target in single.items() if source not in symbols}
    touched = [each for each in symbols if not single.keys().isdisjoint(each)]
    sources = defaultdict(list)  # by what they become, the longest first
    for source, target in sorted((other | {each: each for each in touched}).items(), key=lambda rule: -len(rule[0])):
        sources[target].append(source)
    steps, rules = list[Normalizer](), single | {_BETWEEN_CHARACTERS: ""}
    for code, (target, texts) in enumerate(sources.items(), _FIRST_STAND_IN):
        steps.append(Replace(Regex(any_of(texts)), chr(code)))
        rules[chr(code)] = target
    set_min_log_level(1)  # or compiling prints its progress
    compiled = SentencePieceNormalizer(norm_map=list(rules.items())).serialized_normalizer_spec()
    by_character = [
        Replace(Regex(rf"[\s\S]\K(?=[{_JOINING}])"), _BETWEEN_CHARACTERS),
        Precompiled(NormalizerSpec.FromString(compiled).precompiled_charsmap),
    ]
    if not composed:
        return [*steps, *by_character]
    borders = rf"(?:{any_of(symbols)})\K|{composed}" if symbols else composed
    return [*steps, Replace(Regex(borders), _BETWEEN_RULES), *by_character, NFC(), Replace(_BETWEEN_RULES, "")]


@lru_cache(4)
def _rules(charsmap: bytes) -> tuple[dict[str, str], str, dict[str, str]]:
    """Return the rules for one character, a pattern for the places that NFC must not cross, and the remaining rules.

    Left out are the few that compose letters of scripts which are newer than the Unicode tables of `tokenizers`.
    """
    rules = dict(SentencePieceNormalizer(normalizer_spec=NormalizerSpec(precompiled_charsmap=charsmap)).decompile())
    single = {source: rules.pop(source) for source in list(rules) if len(source) == 1}
    by_nfc = NFC().normalize_str("\0".join(rules).translate(str.maketrans(single) | {0: 0})).split("\0")
    other = {source: target for (source, target), nfc in zip(rules.items(), by_nfc, strict=False) if nfc != target}
    composed = sorted(rules.keys() - other.keys())
    later = _escaped(sorted(set("".join(source[1:] for source in composed))))
    pattern = rf"(?=[\s\S][{_JOINING}{later}])(?:{_longest_of(composed)}|[\s\S])\K" if composed else ""
    return single, pattern, _without_new_scripts(other)


def _without_new_scripts(rules: Mapping[str, str]) -> dict[str, str]:
    return {source: target for source, target in rules.items() if not "\U00010000" <= target < "\U0001d000"}


def _longest_of(texts: Sequence[str]) -> str:
    """Return a pattern for the longest of these sorted texts. Characters with the same sequels share a class."""
    firsts = defaultdict(list)
    for first, group in itertools.groupby(filter(None, texts), key=lambda text: text[0]):
        rests = [text[1:] for text in group]
        firsts[_longest_of(rests) if any(rests) else ""].append(first)
    pattern = "|".join(f"[{_escaped(characters)}]{rest}" for rest, characters in firsts.items())
    return f"(?:{pattern})" + "?" * (texts[0] == "")


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches the longest of a few texts."""
    return "|".join(map(_escaped, sorted(texts, key=len, reverse=True)))


def _escaped(characters: Iterable[str]) -> str:
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in characters)
