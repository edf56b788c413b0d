"""The recipe "add a language" in short, on Khmer with English replayed, beside plain LoRA on as many tokens."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.corpus import corpus_parser, sources
from open_llama.console import table

RECIPE = Path(__file__).parents[1] / "recipes" / "configs" / "add_language.yaml"
LANGUAGES = ("km", "en")


def python(*arguments: Any) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--steps", type=int, default=80, help="of 4 rows of 256 tokens")
    parser.add_argument("--documents", type=int, default=10, help="of each language, for validation")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work here, and leave the models and runs")
    args = parser.parse_args()
    chosen = {
        name: sources(args.corpus)[name] | {"validation": {"files": str(args.corpus / name / "validation.jsonl.zst")}}
        for name in LANGUAGES
    }
    short = [RECIPE, f"model={args.model}", f"data.sources={json.dumps(chosen)}", "data.seq_length=256"]
    short += ["data.global_batch_size=4", f"data.max_validation_documents={args.documents}"]
    short += [f"training.{key}={args.steps}" for key in ("max_steps", "eval_steps")]
    with tempfile.TemporaryDirectory() as name:
        folder = args.keep or Path(name)
        extended = folder / "extended"
        python(
            "-m",
            "data_tools",
            "tokenizer",
            "extend",
            *short,
            "--languages=km",
            "--new-tokens=2000",
            "--output",
            extended,
        )
        runs = {
            "extended, LoRA": [f"model={extended}", f"lora.rows_only_steps={args.steps // 10}"],
            "plain LoRA": ["lora.rows_only_steps=0", "training.eval_on_start=false"],
        }
        for label, overrides in runs.items():
            python("-m", "open_llama.pretrain", *short, *overrides, f"training.output_dir={folder / label}")
        lines = {label: (folder / label / "metrics.jsonl").read_text().splitlines() for label in runs}
        scores = {
            "base": json.loads((folder / "extended, LoRA" / "base_results.json").read_text()),
            "extended, untrained": json.loads(lines["extended, LoRA"][0]),
            **{label: json.loads(each[-1]) for label, each in lines.items()},
        }
    keys = [f"eval_{language}_bpb" for language in LANGUAGES]
    rows = [
        (label, *(f"{each[key]:.3f} ({each[key] / scores['base'][key] - 1:+.1%})" for key in keys))
        for label, each in scores.items()
    ]
    print(table(("bits per byte", *LANGUAGES), rows))


if __name__ == "__main__":
    main()
