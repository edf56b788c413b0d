"""Give a model's BPE tokenizer new tokens, learnt from a config's mixture, and the model a row for each."""

import argparse
import logging
import re
from collections import Counter
from typing import TYPE_CHECKING

from data_tools.vocabulary.options import add_config, add_output, config_and_languages, count
from data_tools.vocabulary.scripts import cut_marks, has_own_script, keeping_marks
from data_tools.vocabulary.spec import Spec

if TYPE_CHECKING:
    from data_tools.vocabulary.editing import Edit

logger = logging.getLogger("open_llama.extend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, "learn from these alone, and not from a language that is only replayed (default: all)")
    parser.add_argument("--new-tokens", required=True, type=count, metavar="N")
    add_output(parser, max_bytes=20_000_000)


def run(args: argparse.Namespace) -> None:
    from data_tools.vocabulary.editing import Edit  # these imports would slow `--help` down
    from data_tools.vocabulary.extension import extended
    from data_tools.vocabulary.text import judged_documents, mixture_sample, text_languages
    from data_tools.vocabulary.weights import add_rows

    config, languages = config_and_languages(args)
    edit = Edit.begin(config, args.output, "extend", ["BPE"])
    portions = [portion for portion in mixture_sample(config, languages, args.max_bytes) if portion.weight]
    judged = judged_documents(config, text_languages(config.data))
    if not any(re.match(r"(en|eng|english)(?![a-z])", language.lower()) for language in judged):
        judged["(English: Python's manual)"] = _english()
    characters = {portion.language: Counter[str]() for portion in portions}
    for portion in portions:
        characters[portion.language].update("".join(portion.texts))
    own_script = {language for language, found in characters.items() if has_own_script(found)}
    if own_script and (latin := [language for language in characters if language not in own_script]):
        logger.warning(
            "tokens are also learnt from %s, so English text will get other ids; to avoid that, add --languages %s",
            *(", ".join(latin), " ".join(sorted(own_script))),
        )
    spec = edit.spec
    for language, found in characters.items():
        spec = _with_whole_words(edit, spec, language, found)
    logger.info("learning %d tokens from %s", args.new_tokens, ", ".join(characters))
    spec, replaced = extended(spec, portions, own_script, args.new_tokens)
    if edit.model is not None:
        add_rows(edit.model, str(config.model), max(edit.spec["model"]["vocab"].values()) + 1, replaced)
    print(edit.finish(spec, judged))


def _with_whole_words(edit: "Edit", spec: Spec, language: str, characters: Counter[str]) -> Spec:
    marks = cut_marks(spec, characters)
    if not marks:
        return spec
    mended = keeping_marks(spec, marks)
    if edit.would_load(mended, [f"a{mark}a" for mark in marks]) and not cut_marks(mended, characters):
        logger.info("the pre-tokenizer cut words of %s at each combining mark, and now keeps them whole", language)
        return mended
    logger.warning(
        "the pre-tokenizer cuts words of %s at each combining mark, and cannot be changed for this type of model; "
        "the new tokens will be short",
        language,
    )
    return spec


def _english() -> list[str]:
    """Real English that every installation has."""
    from pydoc_data.topics import topics

    return [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 300]
