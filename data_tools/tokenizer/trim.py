"""Cut a BPE or Unigram tokenizer down to a config's languages or to a size, and the model's embeddings with it."""

import argparse

from data_tools.vocabulary.options import add_config, add_output, config_and_languages, count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, "keep the tokens of these alone (default: all)")
    parser.add_argument("--vocab-size", "--size", type=count, metavar="N", help="default: what the text needs")
    add_output(parser, max_bytes=100_000_000)


def run(args: argparse.Namespace) -> None:
    from data_tools.vocabulary.editing import Edit  # these imports would slow `--help` down
    from data_tools.vocabulary.text import judged_documents, mixture_sample, text_languages
    from data_tools.vocabulary.trimming import kept_ids, trimmed
    from data_tools.vocabulary.weights import configured_ids, keep_rows

    config, languages = config_and_languages(args)
    edit = Edit.begin(config, args.output, "trim", ["BPE", "Unigram"])
    portions = mixture_sample(config, languages, args.max_bytes)
    judged = judged_documents(config, text_languages(config.data))
    required = {*edit.tokenizer.all_special_ids, *(() if edit.model is None else configured_ids(edit.model))}
    kept = kept_ids(edit.spec, portions, args.vocab_size, required)
    if edit.model is not None:
        keep_rows(edit.model, kept)
    print(edit.finish(trimmed(edit.spec, kept), judged, kept))
