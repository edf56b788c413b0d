"""Checking the languages that tasks and samples name. They may be ones that the run does not train, but no typos."""

import logging
import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from open_llama.config.base_model import language_list
from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.errors import UserError

logger = logging.getLogger(__name__)

# The two-letter codes of ISO 639, each with its three-letter code.
_CODES = """
aa:aar ab:abk ae:ave af:afr ak:aka am:amh an:arg ar:ara as:asm av:ava ay:aym az:aze ba:bak be:bel bg:bul bi:bis bm:bam
bn:ben bo:bod br:bre bs:bos ca:cat ce:che ch:cha co:cos cr:cre cs:ces cu:chu cv:chv cy:cym da:dan de:deu dv:div dz:dzo
ee:ewe el:ell en:eng eo:epo es:spa et:est eu:eus fa:fas ff:ful fi:fin fj:fij fo:fao fr:fra fy:fry ga:gle gd:gla gl:glg
gn:grn gu:guj gv:glv ha:hau he:heb hi:hin ho:hmo hr:hrv ht:hat hu:hun hy:hye hz:her ia:ina id:ind ie:ile ig:ibo ii:iii
ik:ipk io:ido is:isl it:ita iu:iku ja:jpn jv:jav ka:kat kg:kon ki:kik kj:kua kk:kaz kl:kal km:khm kn:kan ko:kor kr:kau
ks:kas ku:kur kv:kom kw:cor ky:kir la:lat lb:ltz lg:lug li:lim ln:lin lo:lao lt:lit lu:lub lv:lav mg:mlg mh:mah mi:mri
mk:mkd ml:mal mn:mon mr:mar ms:msa mt:mlt my:mya na:nau nb:nob nd:nde ne:nep ng:ndo nl:nld nn:nno no:nor nr:nbl nv:nav
ny:nya oc:oci oj:oji om:orm or:ori os:oss pa:pan pi:pli pl:pol ps:pus pt:por qu:que rm:roh rn:run ro:ron ru:rus rw:kin
sa:san sc:srd sd:snd se:sme sg:sag sh:hbs si:sin sk:slk sl:slv sm:smo sn:sna so:som sq:sqi sr:srp ss:ssw st:sot su:sun
sv:swe sw:swa ta:tam te:tel tg:tgk th:tha ti:tir tk:tuk tl:tgl tn:tsn to:ton tr:tur ts:tso tt:tat tw:twi ty:tah ug:uig
uk:ukr ur:urd uz:uzb ve:ven vi:vie vo:vol wa:wln wo:wol xh:xho yi:yid yo:yor za:zha zh:zho zu:zul
"""
_LONG_CODES = {code: pair[3:] for pair in _CODES.split() for code in pair.split(":")}


def asked_languages(config: Config) -> dict[str, str]:
    """Return the language of each task and of each list of prompts, by the key that names it."""
    tasks = {f"tasks.{name}.lang": task.lang for name, task in (config.tasks or {}).items()}
    return tasks | {f"samples.{language}": language for language in config.samples or ()}


def check_asked_languages(config: Config, before: Config | None = None) -> None:
    """Refuse a name that is neither a language of the run or its model, nor clearly the code of another.

    `before` is the config of a run's last launch, whose names stay valid.
    """
    data = config.data
    accepted = {*(data.languages or data.source_languages), *(asked_languages(before).values() if before else ())}
    for key, name in asked_languages(config).items():
        if name in accepted or name in (known := language_list(config)):
            continue
        if name in data.sources:
            raise UserError(f"{key}: {name} is a source, and no language; did you mean {data.language_of(name)}?")
        if not _is_another_language(name, known):
            nearest = max(known, key=lambda each: _likeness(name, each))
            raise UserError(
                f"{key}: the run has no language {name}; did you mean {nearest}? It has {listed(known)}. If {name} is "
                "another language, list it after those in data.languages"
            )
        logger.info("%s: %s is none of the run's languages, which are %s", key, name, listed(known))


def _is_another_language(name: str, known: Sequence[str]) -> bool:
    """Return whether `name` is a code such as en or eng_Latn, and no other spelling of a known language."""
    if not re.fullmatch(r"[a-z]{2,3}([_-][A-Za-z0-9]+)*", name) or _language(name) in map(_language, known):
        return False
    code, others = _code(name), list(map(_code, known))
    if code in _LONG_CODES:  # unless it shortens a name, as sw does swh_Latn
        return not any(each.startswith(code) and each not in _LONG_CODES for each in others)
    # Nearly half of all sets of three letters are a code, so a rarer one must be unlike the known ones.
    return len(code) == 3 and all(SequenceMatcher(None, code, each).ratio() < 0.6 for each in others)


def _likeness(name: str, other: str) -> tuple[bool, bool, bool, float]:
    """Rank by the same language, swapped letters, the same first letter, and then any common letters."""
    name, other = name.lower(), other.lower()
    ratio = SequenceMatcher(None, name, other).ratio()
    return _language(name) == _language(other), sorted(name) == sorted(other), name[0] == other[0], ratio


def _code(name: str) -> str:
    """Return a language's name without its script or region."""
    return re.split("[_-]", name.lower())[0]


def _language(name: str) -> str:
    """Return the same value for es, spa and spa_Latn."""
    return _LONG_CODES.get(_code(name), _code(name))
