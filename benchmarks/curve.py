"""200 steps from the same weights on the same packed rows: our losses beside the stock Trainer's."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.corpus import corpus_parser
from benchmarks.trainers import SMALL_LLAMA, TOKENIZER_32K, Contest
from open_llama.console import table


def loss_in_fp64(outputs: Any, labels: Any, **_: Any) -> Any:
    """Return the mean loss of a whole batch of shifted labels. The stock loss differs from it only by rounding."""
    from torch.nn.functional import cross_entropy

    return cross_entropy(outputs.logits.flatten(0, 1).double(), labels.flatten()).float()


def main() -> None:
    corpus = corpus_parser(__doc__).parse_args().corpus
    with tempfile.TemporaryDirectory() as folder:
        Contest(Path(folder, "start"), corpus, {"config": SMALL_LLAMA}, TOKENIZER_32K, steps=1).ours(learning_rate=0)
        contest = Contest(Path(folder, "run"), corpus, f"{folder}/start/ours", None, 4, 128, 200)
        outcomes = contest.ours(), contest.stock(packed=True), contest.stock(packed=True, loss=loss_in_fp64)
    losses = list(zip(*([line["loss"] for line in outcome.logs] for outcome in outcomes), strict=True))
    rows = [(str(step), *(f"{loss:.6f}" for loss in losses[step - 1])) for step in (1, 25, 50, 100, 150, 200)]
    print(table(("step", "open_llama", "stock Trainer", "stock, loss in fp64"), rows))
    for label, one, other in (("open_llama and stock", 0, 1), ("open_llama and fp64", 0, 2), ("stock and fp64", 1, 2)):
        print(f"the largest difference between {label}: {max(abs(step[one] - step[other]) for step in losses):.1e}")


if __name__ == "__main__":
    main()
