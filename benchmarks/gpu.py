"""A Llama of 1.2B parameters and 128k tokens in bf16 on one GPU, beside the stock Trainer, plain and tuned."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.corpus import corpus_parser
from benchmarks.ratios import Ratio, ratio_table
from benchmarks.trainers import SMALL_LLAMA, TOKENIZER_32K, Contest

LLAMA_1B = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True},
}
PEERS: dict[str, tuple[dict[str, Any], str]] = {
    "stock Trainer": ({}, "1.5"),
    "Trainer with torch.compile": ({"torch_compile": True}, ""),
    "Trainer with Liger": ({"use_liger_kernel": True}, "1"),
}
_WARM_UP = 5


def measure(corpus: Path, rows: int = 4, rehearsal: bool = False) -> Iterator[Ratio]:
    model, length, steps = (SMALL_LLAMA, 64, 8) if rehearsal else (LLAMA_1B, 2048, 30)
    case = "rehearsal" if rehearsal else "1B on a GPU"
    with tempfile.TemporaryDirectory() as folder:
        settings = {"bf16": not rehearsal}
        contest = Contest(
            Path(folder, "run"), corpus, {"config": model}, TOKENIZER_32K, rows, length, steps, 0, settings
        )
        ours = contest.ours(torch_compile=True)  # as a long run does by default
        for key, work, target in (("mfu", "model FLOP utilisation", "0.45"), ("data_wait", "waiting for data", "0.01")):
            mean = statistics.mean(line[f"{key}_over_runtime"] for line in ours.logs[_WARM_UP:])
            yield Ratio(work, "the whole", 100 * mean, 100, "%", target)
        for peer, (tuning, target) in list(PEERS.items())[: 2 if rehearsal else None]:
            stock = contest.stock(**tuning)
            yield Ratio(f"a step, {case}", peer, ours.step(_WARM_UP), stock.step(_WARM_UP), "s", target)
            yield Ratio(f"peak memory, {case}", peer, ours.peak / 1e9, stock.peak / 1e9, "GB")


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--rows", type=int, default=4, help="of 2,048 tokens in a step (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="try the script on a tiny model, with no GPU or Liger")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("this needs a CUDA GPU")
    print(ratio_table(measure(args.corpus, args.rows, args.rehearse)))


if __name__ == "__main__":
    main()
