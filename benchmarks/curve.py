"""200 steps from the same weights on the same packed rows: our losses beside the stock Trainer's."""

import tempfile
from pathlib import Path

from benchmarks.corpus import corpus_parser
from benchmarks.trainers import SMALL_LLAMA, TOKENIZER_32K, Contest
from open_llama.console import table


def main() -> None:
    corpus = corpus_parser(__doc__).parse_args().corpus
    with tempfile.TemporaryDirectory() as folder:
        Contest(Path(folder, "start"), corpus, {"config": SMALL_LLAMA}, TOKENIZER_32K, steps=1).ours(learning_rate=0)
        contest = Contest(Path(folder, "run"), corpus, f"{folder}/start/ours", None, 4, 128, 200)
        outcomes = contest.ours(), contest.stock(packed=True)
    losses = list(zip(*([line["loss"] for line in outcome.logs] for outcome in outcomes), strict=True))
    rows = [(str(step), *(f"{loss:.6f}" for loss in losses[step - 1])) for step in (1, 25, 50, 100, 150, 200)]
    print(table(("step", "open_llama", "stock Trainer"), rows))
    print(f"the largest difference at any step: {max(abs(ours - stock) for ours, stock in losses):.1e}")


if __name__ == "__main__":
    main()
