"""Peak memory of `sample` and `tokenize` on the corpus as one file of one source, and on ten times as much."""

import json
import tempfile
from pathlib import Path

from benchmarks.corpus import corpus_parser, read_texts, training_files
from benchmarks.processes import cost_of
from open_llama.console import table


def main() -> None:
    args = corpus_parser(__doc__).parse_args()
    texts = read_texts(path for paths in training_files(args.corpus).values() for path in paths)
    peaks: dict[str, list[int]] = {"sample": [], "tokenize, a worker": [], "tokenize, the launcher": []}
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "text.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(
                    json.dumps({"text": f"{copy} {text}"}) + "\n" for copy in range(copies) for text in texts
                )
            keys = [f"data.sources.x.files={folder}/text.jsonl", f"tokenizer={args.model}", "--output", f"{folder}/out"]
            keys.append("data.validation.holdout=0.01")
            peaks["sample"].append(cost_of("-m", "data_tools", "sample", *keys, "corpus.jobs.tasks=1").peak)
            cost = cost_of("-m", "data_tools", "tokenize", *keys, "corpus.jobs.tasks=2")
            peaks["tokenize, a worker"].append(cost.child_peak)
            peaks["tokenize, the launcher"].append(cost.peak)
    rows = [(label, f"{a / 1e6:.0f}", f"{b / 1e6:.0f}", f"{b / a - 1:+.1%}") for label, (a, b) in peaks.items()]
    print(table(("process", "MB", "MB at ten times", "growth"), rows))


if __name__ == "__main__":
    main()
