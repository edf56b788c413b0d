"""What the fixtures record of a release, and the tests then ask of today's code.

Every function expects a copy of that release's folder in fixtures/ as the working directory.
"""

import hashlib
import itertools
import json
import re
import signal
from pathlib import Path
from unittest import mock

from tests.support import tool

# By its config: a stopped run's folder, and the file of its final weights.
STOPPED = {
    "text.yaml": ("stopped/text", "model.safetensors"),
    "corpus/run.yaml": ("stopped/tokens", "model.safetensors"),
    "lora.yaml": ("stopped/lora", "adapter_model.safetensors"),
}
STOP, END, EXTENDED = 3, 8, 12
FINISHED = ("text.yaml", "training.output_dir=finished")


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_yaml(path):
    from ruamel.yaml import YAML

    return YAML(typ="safe", pure=True).load(Path(path).read_text(encoding="utf-8").replace(f"{Path.cwd()}/", ""))


def printed(*arguments):
    """The JSON that a command prints, a value for each line if it is `--jsonl`."""
    output = tool(*arguments).replace(f"{Path.cwd()}/", "")
    return list(map(json.loads, output.splitlines())) if "--jsonl" in arguments else json.loads(output)


def written(*arguments):
    """The files that a command leaves in the folder that it is given last."""
    tool(*arguments)
    return sorted(path.name for path in Path(arguments[-1]).iterdir())


def train(*arguments):
    from open_llama.pretrain import main

    main(list(arguments))


def train_until(step, *arguments):
    """Stop the run with a signal in this step, if one is given."""
    from transformers import DefaultFlowCallback

    def stop(self, args, state, control, **_):
        if state.global_step + 1 == step:
            signal.raise_signal(signal.SIGUSR1)

    with mock.patch.object(DefaultFlowCallback, "on_step_begin", stop):
        train(*arguments)


def ready(config):
    """A corpus that has moved needs its run.yaml written again."""
    if config == "corpus/run.yaml":
        tool("prepare", "corpus.yaml")
    return config


def rows_to_come(config):
    return printed("preview", ready(config), "--jsonl", "--start-step", STOP, "--steps", END - STOP)


def metrics(folder):
    """By step, without what depends on the clock."""
    steps = {}
    for line in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()):
        kept = {key: value for key, value in line.items() if not key.endswith(("_per_second", "_runtime", "_flos"))}
        steps.setdefault(str(line["step"]), {}).update(kept)
    return steps


def scores(*arguments, folder):
    from open_llama.evaluate import main

    main([*arguments, f"training.output_dir={folder}"])
    return read_json(Path(folder, "eval_results.json"))


def filled_in(config, *overrides):
    """The run_config.yaml of a new run."""
    train(config, *overrides)
    return read_yaml(Path(read_yaml(config)["training"].get("output_dir", "trainer_output"), "run_config.yaml"))


def constructed(config, raw):
    from transformers import AutoTokenizer

    from open_llama import construct_dataset

    tokenizer = AutoTokenizer.from_pretrained("tokenizer")
    dataset = construct_dataset(dataset_config=config, tokenizer=tokenizer, return_raw_text=raw)
    rows = [{key: value if raw else value.tolist() for key, value in row.items()} for row in dataset]
    return {"count": len(rows), "first": rows[:3], "last": rows[-1]}


def dropout_mask():
    """Torch draws other masks from one seed where it is built without MKL, as on ARM."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return "".join(str(int(kept > 0)) for kept in torch.nn.functional.dropout(torch.ones(100), 0.5).tolist())


def loader(config, rank=0, ranks=1):
    """One that goes on for many epochs."""
    from open_llama import MixtureLoader, load_config

    return MixtureLoader(load_config(config, ["training.max_steps=1000"]), rank, ranks)


def marks_in(tokenizer, rows):
    """The documents whose marks, such as [t17], are in these rows of targets."""
    texts = (tokenizer.decode([token for token in row if token != -100]) for row in rows)
    return sorted({mark for text in texts for mark in re.findall(r"\[([a-z]\d+)\]", text)})


def marks(loader, batches):
    return marks_in(loader.tokenizer, (row for batch in batches for row in batch["shift_labels"].tolist()))


def division(config, state=None):
    """The documents that are scored, which no public function names, and those that 150 steps train."""
    batches = loader(config)
    if state:
        batches.load_state_dict(state)
    scored = marks_in(batches.tokenizer, (window[2].tolist() for window in batches._data.validation.windows))
    return {"scored": scored, "trained": marks(batches, itertools.islice(batches, 150))}


def vocabulary(loader):
    return hashlib.sha256(json.dumps(sorted(loader.tokenizer.get_vocab().items())).encode()).hexdigest()[:12]


def sources_from(step, *arguments):
    """The source of each row of the next four steps."""
    return [row["source"] for row in printed("preview", *arguments, "--jsonl", "--start-step", step, "--steps", 4)]


def token_files(corpus):
    """A checksum of the ids in each token folder, whatever its files are called."""
    folders = {
        path.relative_to(corpus).as_posix(): sorted(path.glob("*.ds")) for path in Path(corpus).glob("tokens/*/*/")
    }
    ids = {name: b"".join(path.read_bytes() for path in files) for name, files in folders.items() if files}
    return {name: hashlib.sha256(content).hexdigest()[:12] for name, content in ids.items()}
