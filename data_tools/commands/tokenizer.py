"""Audit, train, extend or trim a tokenizer."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from data_tools.commands.arguments import add_config, count
from open_llama.console import table
from open_llama.errors import UserError

if TYPE_CHECKING:
    from data_tools.vocabulary.audit import Findings
    from data_tools.vocabulary.editing import Outcome
    from open_llama.config.schema import Config

_PARALLEL = "the same text in each, as in news/{lang}.jsonl"


def audit_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_and_languages(parser, "default: all")
    parser.add_argument(
        "--tokenizer", "--tokenizers", nargs="+", action="extend", metavar="NAME", help="default: the config's"
    )
    parser.add_argument("--parallel", metavar="PATTERN", help=f"compare the languages' tokens on {_PARALLEL}")
    parser.add_argument("--json", action="store_true", help="print the figures by tokenizer and language")


def audit(args: argparse.Namespace) -> None:
    """Compare tokenizers on a config's languages: bytes a token, unknown and byte tokens, and a round trip."""
    from data_tools.vocabulary.audit import audit_tokenizer
    from data_tools.vocabulary.text import judged_documents
    from open_llama.base_model import tokenizer_choice
    from open_llama.data.mixed_text import parallel_text
    from open_llama.tokenizer.run_tokenizer import load_tokenizer

    config, languages = _config_and_languages(args)
    key, choice = ("--tokenizer", "") if args.tokenizer else tokenizer_choice(config)
    if not isinstance(choice, str):
        raise UserError("--tokenizer: required, since the config's is still to be trained")
    parallel = parallel_text(args.parallel, languages, "--parallel") if args.parallel else None
    documents = judged_documents(config, languages)
    audits = {
        name: audit_tokenizer(load_tokenizer(name, config.trust_remote_code, key), documents, parallel)
        for name in args.tokenizer or [choice]
    }
    print(json.dumps(audits, default=asdict) if args.json else _audit_table(audits))


def train_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_and_languages(parser, "learn from these alone (default: all)")
    parser.add_argument("--vocab-size", type=count, metavar="N", help="default: that of tokenizer.train")
    parser.add_argument("--parity", metavar="PATTERN", help=f"make the languages cost as many tokens on {_PARALLEL}")
    _add_output(parser, max_bytes=None)


def train(args: argparse.Namespace) -> None:
    """Train a byte-level BPE tokenizer on a config's mixture."""
    from data_tools.folders import checked_output, new_output
    from data_tools.vocabulary.audit import audit_tokenizer
    from data_tools.vocabulary.text import judged_documents, restricted, trained_tokenizer

    config, languages = _config_and_languages(args)
    output, judged = checked_output(args.output, config.model, config.tokenizer), judged_documents(config, languages)
    tokenizer = trained_tokenizer(restricted(config, languages), args.vocab_size, args.max_bytes, args.parity)
    with new_output(output) as folder:
        tokenizer.save_pretrained(folder)
    print(_audit_table({str(args.output): audit_tokenizer(tokenizer, judged)}))


def extend_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_and_languages(
        parser, "learn from these alone, and not from a language that is only replayed (default: all)"
    )
    parser.add_argument("--new-tokens", required=True, type=count, metavar="N")
    parser.add_argument("--portable", action="store_true", help="so that `export --gguf` works; it may cost tokens")
    _add_output(parser, max_bytes=20_000_000)


def extend(args: argparse.Namespace) -> None:
    """Give a model's BPE tokenizer new tokens, learnt from a config's mixture, and the model an embedding for each."""
    from data_tools.vocabulary.extension import extend_vocabulary

    config, languages = _config_and_languages(args)
    outcome = extend_vocabulary(config, languages, args.output, args.new_tokens, args.max_bytes, args.portable)
    print(_outcome_table(outcome))


def trim_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_and_languages(parser, "keep the tokens of these alone (default: all)")
    parser.add_argument("--vocab-size", "--size", type=count, metavar="N", help="default: what the text needs")
    _add_output(parser, max_bytes=100_000_000)


def trim(args: argparse.Namespace) -> None:
    """Cut a BPE or Unigram tokenizer down to a config's languages or to a size, and the model's embeddings with it."""
    from data_tools.vocabulary.trimming import trim_vocabulary

    config, languages = _config_and_languages(args)
    print(_outcome_table(trim_vocabulary(config, languages, args.output, args.vocab_size, args.max_bytes)))


def _add_config_and_languages(parser: argparse.ArgumentParser, languages_help: str) -> None:
    add_config(parser)
    parser.add_argument("--languages", nargs="+", action="extend", metavar="LANG", help=languages_help)


def _add_output(parser: argparse.ArgumentParser, max_bytes: int | None) -> None:
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new folder")
    text = f"how much text to read (default: {f'{max_bytes:,}' if max_bytes else 'that of tokenizer.train'})"
    parser.add_argument("--max-bytes", type=count, default=max_bytes, metavar="B", help=text)


def _config_and_languages(args: argparse.Namespace) -> tuple["Config", list[str]]:
    """Return the config, and the chosen languages in its order. Overrides that follow `--languages` count as such."""
    from open_llama.command_line import config_at

    given = [word for words in args.languages or () for word in words.split(",") if word]
    config = config_at(args.config, [*args.overrides, *(word for word in given if "=" in word)])
    known, chosen = config.data.source_languages, [word for word in given if "=" not in word]
    for language in chosen:
        if language not in known:
            raise UserError(f"--languages: the config has no {language}, only {', '.join(known)}")
    return config, [language for language in known if language in (chosen or known)]


def _audit_table(audits: Mapping[str, Mapping[str, "Findings"]]) -> str:
    """Return a table in which the tokenizers of one language stand together, then an example of each failure."""
    entries = [(lang, name, each[lang]) for lang in next(iter(audits.values())) for name, each in audits.items()]
    lines = [
        (
            *(language, name, f"{found.bytes_per_token:.2f}", f"{found.unknown_rate:.2%}"),
            *(f"{found.byte_fallback_rate:.2%}", f"{found.vocabulary_used:,} of {found.vocabulary_size:,}"),
            *map(str, found.round_trip.values()),
            *([f"{found.premium:.2f}"] if found.premium is not None else []),
        )
        for language, name, found in entries
    ]
    header = ("language", "tokenizer", "bytes/token", "unknown", "byte fallback", "vocabulary used")
    last = ("exact", "normalised", "lost", *(["premium"] if entries[0][2].premium is not None else []))
    examples = [
        f"\n{language}, {name}, {outcome}:\n  text     {example['text']!r}\n  decoded  {example['decoded']!r}"
        for language, name, found in entries
        for outcome, example in found.examples.items()
    ]
    return "\n".join([table((*header, *last), lines, labels=2), *examples])


def _outcome_table(outcome: "Outcome") -> str:
    header: tuple[str, ...] = ("language", "documents", "tokens before", "tokens after", "ratio", "unchanged documents")
    lines: list[tuple[str, ...]] = [
        (language, f"{documents:,}", f"{before:,}", f"{after:,}", f"{after / before:.3f}", f"{unchanged:.1%}")
        for language, (documents, before, after, unchanged) in outcome.effects.items()
    ]
    if outcome.if_not_portable:
        header += ("without --portable", "cost")
        free = (outcome.if_not_portable[language] for language in outcome.effects)
        costs = zip(lines, free, outcome.effects.values(), strict=True)
        lines = [(*line, f"{count:,}", f"{each.tokens_after / count - 1:+.1%}") for line, count, each in costs]
    what = "the model and its tokenizer" if outcome.has_model else "the tokenizer"
    summary = f"{outcome.size_after:,} entries, from {outcome.size_before:,}. {outcome.output} holds {what}."
    return f"{table(header, lines)}\n\n{summary}"
