"""How far each language's share of the tokens strays from the one asked for, and whether a pass loses any token."""

import itertools
from collections import Counter
from typing import Any

from transformers import AutoTokenizer

from benchmarks.corpus import corpus_parser, read_texts, sources, training_files
from open_llama.config.schema import Config
from open_llama.console import table
from open_llama.data.cursor import Cursor
from open_llama.run_data import new_run_data

ROWS, BATCH, LENGTH = 2000, 16, 512


def trained_rows(model: str, steps: int, **settings: Any) -> dict[str, list[Any]]:
    """Each source's rows, in the order trained."""
    settings |= {"seq_length": LENGTH, "global_batch_size": BATCH}
    data = new_run_data(Config.model_validate({"tokenizer": model, "data": settings}), ranks=1)
    rows: dict[str, list[Any]] = {source.name: [] for source in data.plan.sources}
    for part in itertools.islice(data.batches.parts(Cursor()), steps):
        for _, source, row in part.rows:
            rows[data.plan.sources[source].name].append(row)
    return rows


def main() -> None:
    args = corpus_parser(__doc__).parse_args()
    files, tokenizer = training_files(args.corpus), AutoTokenizer.from_pretrained(args.model)
    encoded = {
        language: tokenizer(read_texts(paths), add_special_tokens=False, verbose=False)["input_ids"]
        for language, paths in files.items()
    }
    sizes = {language: sum(len(ids) + 1 for ids in documents) for language, documents in encoded.items()}
    asked: dict[str, dict[str, float]] = {
        "weights": dict.fromkeys(files, 1),
        "shards": {language: len(paths) for language, paths in files.items()},
        "proportional": dict(sizes),
        "alpha": {language: size**0.3 for language, size in sizes.items()},
    }
    extra: dict[str, Any] = {"weights": {"weights": asked["weights"]}, "alpha": {"alpha": 0.3}}
    lines = []
    for policy, weights in asked.items():
        mixture = {"policy": policy, **extra.get(policy, {})}
        rows = trained_rows(args.model, ROWS // BATCH, sources=sources(args.corpus), mixture=mixture)
        tokens = {language: sum(int((row.shift_labels >= 0).sum()) for row in rows[language]) for language in files}
        errors = [tokens[name] / sum(tokens.values()) - weights[name] / sum(weights.values()) for name in files]
        lines.append((policy, f"{100 * max(map(abs, errors)):.3f}"))
    print(table(("policy", f"largest error over {ROWS:,} rows, in points"), lines))

    # Rows are shuffled, so an epoch is compared with the documents as pairs of a token and the one after it.
    rows = trained_rows(args.model, sum(sizes.values()) // (BATCH * LENGTH) + 10, sources=sources(args.corpus))
    end, surplus, left = tokenizer.eos_token_id, 0, []
    for language, documents in encoded.items():
        written = Counter(pair for ids in documents for pair in itertools.pairwise([end, *ids, end]))
        epoch = rows[language][: sizes[language] // LENGTH]
        trained = Counter(pair for row in epoch for pair in zip(row.input_ids, row.shift_labels, strict=True))
        surplus += (trained - written).total()
        left.append((written - trained).total())
    print(f"of {sum(sizes.values()):,} tokens, the whole rows of one epoch repeat or alter {surplus:,}")
    print(f"they leave at most {max(left):,} of a language to its next row of {LENGTH}")


if __name__ == "__main__":
    main()
