"""How far the scores of `recipes/evaluate.py`, on one rank and on two, are from a loop over single documents."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.corpus import corpus_parser, read_texts, training_files
from open_llama.console import table

ROOT = Path(__file__).parents[1]
LENGTH = 256


@torch.no_grad()
def naive_scores(model: Any, tokenizer: Any, texts: list[str]) -> dict[str, float]:
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    nll, tokens = 0.0, 0
    for text in texts:
        ids = torch.tensor([start, *tokenizer(text, add_special_tokens=False)["input_ids"]])
        for inputs, targets in zip(ids[:-1].split(LENGTH), ids[1:].split(LENGTH), strict=True):
            logits = model(inputs[None]).logits[0].double()  # in fp32, torch's softmax is off by 1e-5 on some CPUs
            nll += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            tokens += len(targets)
    return {"loss": nll / tokens, "bpb": nll / math.log(2) / len("".join(texts).encode()), "tokens": tokens}


def main() -> None:
    args = corpus_parser(__doc__).parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as name:
        folder, sources = Path(name), {}
        expected: dict[str, float] = {}
        for number, language in enumerate(training_files(args.corpus)):
            # One to three documents a language, so some have a single one.
            texts = read_texts([args.corpus / language / "validation.jsonl.zst"])[: 1 + number % 3]
            path = folder / f"{language}.jsonl"
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            sources[language] = {"files": str(path), "validation": {"files": str(path)}}
            expected |= {
                f"eval_{language}_{key}": value for key, value in naive_scores(model, tokenizer, texts).items()
            }
        config = {
            "model": args.model,
            "data": {"seq_length": LENGTH, "sources": sources},
            "training": {"output_dir": name, "use_cpu": True},
        }
        (folder / "run.yaml").write_text(json.dumps(config))
        rows = []
        for layout in ("single_device", "cpu_ddp"):
            launcher = [
                sys.executable,
                "-m",
                "accelerate.commands.launch",
                f"--config_file={ROOT}/accelerate_configs/{layout}.yaml",
            ]
            subprocess.run(
                [*launcher, ROOT / "recipes/evaluate.py", folder / "run.yaml"], check=True, stdout=sys.stderr
            )
            scores = json.loads((folder / "eval_results.json").read_text())
            rows.append((layout, f"{max(abs(scores[key] - value) for key, value in expected.items()):.1e}"))
    print(table(("accelerate config", "largest difference in a loss, bpb or token count"), rows))


if __name__ == "__main__":
    main()
