"""A training step, its peak memory and an evaluation beside the stock Trainer: a small Llama on 4 x 512 tokens."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.corpus import corpus_parser
from benchmarks.ratios import Ratio, ratio_table
from benchmarks.trainers import SMALL_LLAMA, TOKENIZER_32K, Contest

XLM_R = "FacebookAI/xlm-roberta-base"
PEER = "stock Trainer"


def has_bf16() -> bool:
    """Without these instructions bf16 is emulated, many times slower than fp32."""
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def measure(corpus: Path) -> Iterator[Ratio]:
    # label: tokenizer, bf16, steps, and the targets of the step, its memory and the evaluation
    cases = {
        "250k, fp32": (XLM_R, False, 6, ("2", "0.25", "2")),
        **({"250k, bf16": (XLM_R, True, 6, ("3", "0.25", "2"))} if has_bf16() else {}),
        "32k, fp32": (TOKENIZER_32K, False, 12, ("1", "", "1")),
    }
    for label, (tokenizer, bf16, steps, targets) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            training = {"use_cpu": True, "bf16": bf16}
            model = {"config": SMALL_LLAMA}
            contest = Contest(Path(folder, "run"), corpus, model, tokenizer, 4, 512, steps, 2, training)
            ours, stock = contest.ours(), contest.stock()
        assert ours.scoring and stock.scoring
        yield Ratio(f"a step, {label}", PEER, ours.step(), stock.step(), "s", targets[0])
        yield Ratio(f"peak memory, {label}", PEER, ours.peak / 1e9, stock.peak / 1e9, "GB", targets[1])
        yield Ratio(f"evaluation, {label}", PEER, ours.scoring, stock.scoring, "s", targets[2])


if __name__ == "__main__":
    print(ratio_table(measure(corpus_parser(__doc__).parse_args().corpus)))
