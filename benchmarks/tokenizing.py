"""`open-llama tokenize` beside plain datatrove: whole commands, on the same files and cores."""

import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.corpus import corpus_parser, training_files
from benchmarks.processes import cost_of
from open_llama.console import table


def plain_datatrove(source: str, tokenizer: str, eos: str, output: str, workers: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    step = DocumentTokenizer(output, tokenizer, eos_token=eos, shuffle_documents=False, batch_size=1000)
    LocalPipelineExecutor([JsonlReader(source), step], tasks=int(workers), logging_dir=f"{output}/logs").run()


def main() -> None:
    from transformers import AutoTokenizer

    parser = corpus_parser(__doc__)
    parser.add_argument("--copies", type=int, default=4, help="of the corpus (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, files, cores = Path(name), training_files(args.corpus), len(os.sched_getaffinity(0))
        (folder / "text").mkdir()
        for language, paths in files.items():
            for number, path in enumerate(paths * args.copies):
                shutil.copy(path, folder / "text" / f"{language}-{number:04}.jsonl.zst")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokenizer.save_pretrained(folder / "tokenizer")
        sources = json.dumps({language: {"files": f"{folder}/text/{language}-*"} for language in files})
        peer = ["-m", "benchmarks.tokenizing", "--peer", folder / "text", folder / "tokenizer/tokenizer.json"]
        peer += [tokenizer.eos_token, folder / "out"]
        ours = ["-m", "data_tools", "tokenize", "--output", folder / "out", f"tokenizer={folder / 'tokenizer'}"]
        commands = {
            "datatrove, one process": [*peer, 1],
            f"datatrove, {cores} processes": [*peer, cores],
            "open_llama": [*ours, f"data.sources={sources}", "corpus.sample=false"],
        }
        seconds: dict[str, list[float]] = {label: [] for label in commands}
        stored = {}
        for _ in range(args.rounds):
            for label, command in commands.items():
                seconds[label].append(cost_of(*command).seconds)
                stored[label] = sum(path.stat().st_size for path in (folder / "out").rglob("*.ds"))
                shutil.rmtree(folder / "out")
    best = min(statistics.median(times) for label, times in seconds.items() if label != "open_llama")
    rows = [
        (
            label,
            f"{stored[label]:,}",
            *(f"{pick(times):.1f}" for pick in (statistics.median, min, max)),
            f"{best / statistics.median(times):.2f}",
        )
        for label, times in seconds.items()
    ]
    print(table(("command", "bytes of ids", "median seconds", "least", "most", "speed"), rows))


if __name__ == "__main__":
    plain_datatrove(*sys.argv[2:]) if sys.argv[1:2] == ["--peer"] else main()
