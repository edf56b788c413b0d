"""Every speed target as a ratio to its peer. The rows for bf16 and for a GPU appear on a machine that has them."""

import torch

from benchmarks import gpu, step, streaming, token_batches
from benchmarks.corpus import corpus_parser
from benchmarks.ratios import ratio_table


def main() -> None:
    args = corpus_parser(__doc__).parse_args()
    ratios = [*streaming.measure(args.corpus, args.model), *token_batches.measure(args.corpus, args.model)]
    ratios += step.measure(args.corpus)
    if torch.cuda.is_available():
        ratios += gpu.measure(args.corpus)
    print(ratio_table(ratios))


if __name__ == "__main__":
    main()
