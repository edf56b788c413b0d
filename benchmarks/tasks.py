"""Multiple-choice tasks, scored by `evaluate.py` on one rank and on two, and by lm-evaluation-harness itself."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from benchmarks.corpus import corpus_parser, read_texts, write_texts
from benchmarks.processes import cost_of
from open_llama.console import table

LENGTH = 512
TASKS: dict[str, dict[str, Any]] = {  # in the forms of XStoryCloze, Belebele and MultiBLiMP
    "endings": {"doc_to_text": "{{start}}", "doc_to_choice": "endings", "doc_to_target": "gold"},
    "letters": {
        "doc_to_text": "{{start}}\nThen?\n{% for e in endings %}{{'ABCD'[loop.index0]}}: {{e}}\n{% endfor %}So:",
        **{"doc_to_choice": list("ABCD"), "doc_to_target": "gold"},
    },
    "pairs": {"doc_to_text": "", "doc_to_choice": "pair", "doc_to_target": 0, "target_delimiter": ""},
}
# `evaluate.py`, which here also saves the score of every choice.
OURS = """
import numpy, sys
from open_llama.evaluate import main
from open_llama.training import scoring as scores
real, path = scores.log_likelihoods, sys.argv.pop()
scores.log_likelihoods = lambda *arguments: (numpy.save(path, found := real(*arguments)), found)[1]
main()
"""


def write_tasks(folder: Path, corpus: Path, count: int) -> None:
    draw, rows = random.Random(0), []
    pages = [
        page.split() for name in ("en", "es", "fr") for page in read_texts([corpus / name / "validation.jsonl.zst"])
    ]
    pages = [words for words in pages if len(words) > 60]
    for number, words in enumerate(draw.sample(pages, count)):
        endings = [" ".join(other[30:36]) for other in draw.sample(pages, 4)]
        endings[number % 4] = " ".join(words[30:36])
        pair = [" ".join(words[40:50]), " ".join([*words[40:44], words[45], words[44], *words[46:50]])]
        rows.append({"start": " ".join(words[:30]), "endings": endings, "gold": number % 4, "pair": pair})
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{folder}/items.jsonl"}}}
    for name, keys in TASKS.items():
        task = {"task": name, **data, "test_split": "test", "output_type": "multiple_choice", **keys}
        (folder / f"{name}.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--items", type=int, default=40, help="in each of three tasks (default: %(default)s)")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder, args.corpus, args.items)
        tasks = {task: {"lm_eval": f"{folder}/{task}.yaml", "lang": "en"} for task in TASKS}
        data = {"seq_length": LENGTH, "sources": {"en": {"files": str(write_texts(folder / "en.jsonl", ["unused"]))}}}
        config = {"model": args.model, "data": data, "tasks": tasks, "training": {"output_dir": name}}
        (folder / "run.json").write_text(json.dumps(config))
        (folder / "ours.py").write_text(OURS)

        model = f"pretrained={args.model},dtype=float32,max_length={LENGTH},add_bos_token=False"
        harness = ["-m", "lm_eval", "--model_args", model, "--tasks", *(task["lm_eval"] for task in tasks.values())]
        harness += ["--system_instruction", tokenizer.bos_token, "--device=cpu", "--batch_size=8", "--log_samples"]
        seconds = cost_of(*harness, "--output_path", folder / "harness").seconds
        logged = [list(map(json.loads, next(folder.glob(f"harness/*/samples_{task}_*")).open())) for task in TASKS]
        expected = np.array(
            [float(choice[0]) for items in logged for item in items for choice in item["filtered_resps"]]
        )
        accuracies = [np.mean([item["acc"] for item in items]) for items in logged]
        lines = [("the harness", *(f"{each:.1%}" for each in accuracies), "", f"{seconds:.0f}", "1")]

        two_ranks = ["-m", "accelerate.commands.launch", "--config_file", "accelerate_configs/cpu_ddp.yaml"]
        for label, launcher in {"ours, one rank": [], "ours, two ranks": two_ranks}.items():
            ours = cost_of(*launcher, folder / "ours.py", folder / "run.json", folder / "scores.npy").seconds
            results = json.loads((folder / "eval_results.json").read_text())
            error = np.abs(np.load(folder / "scores.npy") - expected).max()
            cells = (f"{results[f'eval_task_{task}_acc']:.1%}" for task in TASKS)
            lines.append((label, *cells, f"{error:.1e}", f"{ours:.0f}", f"{ours / seconds:.2f}"))
    print(table(("scored by", *TASKS, "largest difference of a log-likelihood", "seconds", "ratio"), lines))


if __name__ == "__main__":
    main()
