"""Which of a run's languages are languages to the Hub. A source with no `lang` counts as one under its own name."""

import re
from collections.abc import Container, Iterable

from langcodes import tag_is_valid

_TAG = re.compile(r"([a-z]{2,3})(-[a-z]{4})?(-[a-z]{2}|-\d{3})?")  # a language, its script and its region
_NO_LANGUAGE = re.compile(r"und|mul|mis|zxx|q[a-t][a-z]")  # ISO 639's special and private codes
# Most words of three letters are some language's code. As a source's name, these are taken for the word.
_WORDS = re.compile(
    "ads|all|alt|api|app|art|asr|aug|aux|bad|bbc|big|bin|bio|biz|bot|cli|cot|cpp|css|csv|dev|doc|dup|etc|ext|geo|git|"
    "hub|lab|law|lex|lib|lit|log|low|map|mat|max|med|mid|mix|net|new|old|one|org|par|pre|pro|pub|qna|raw|res|run|sci|"
    "set|sms|src|std|sub|sum|syn|tab|tag|tar|ted|tex|tmp|top|toy|tsv|two|txt|uni|val|wet|www|xml"
)


def iso_codes(languages: Iterable[str], declared: Container[str]) -> list[str]:
    """Return the ISO 639 codes of the languages that have one, without script or region.

    A language that is `declared`, by `lang` or `{lang}`, has only to begin with a code. A source's name must be a
    language tag as a whole, so that `my_books` is not Burmese.
    """
    codes = []
    for language in languages:
        tag = language.lower().replace("_", "-")
        tag = tag.partition("-")[0] if language in declared else tag
        if (found := _TAG.fullmatch(tag)) and tag_is_valid(tag) and not _NO_LANGUAGE.fullmatch(found[1]):
            codes += [found[1]] if language in declared or not _WORDS.fullmatch(tag) else []
    return list(dict.fromkeys(codes))
