"""What the tests share: made-up text, a small project on disk, launching, and naive reference code."""

import contextlib
import io
import json
import math
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EOS = "<|endoftext|>"
TINY_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
# What `accelerate launch` sets for FSDP2, with a state dict type that the product has to override.
FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": 2, "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
FSDP2 |= {"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT", "FSDP_RESHARD_AFTER_FORWARD": "true"}
WHOLE_DOCUMENTS = ("data.packing=pad", "data.seq_length=256")  # one in each row
WAYS = ["cached", "copied", "from its files", "prepared", "prepared unsampled"]  # in which a source is read
_SYLLABLES = ("ka", "lo", "mi", "ne", "su", "ta", "ri", "é", "жа", "語", "हि")


def documents(name, count, words=(3, 40)):
    """Distinct documents of random syllables, each beginning with `name` and its number."""
    draw = random.Random(name)

    def word():
        return "".join(draw.choices(_SYLLABLES, k=draw.randint(1, 3)))

    return [f"{name} {i} " + " ".join(word() for _ in range(draw.randint(*words))) for i in range(count)]


def mostly_slow(values, quick=1, several=False):
    """Parameters of which `make test` takes the first few, and `make test-slow` the others.

    With `several`, each value is a tuple for several names.
    """
    import pytest

    later = list(values)[quick:]
    slow = [pytest.param(*(each if several else [each]), marks=pytest.mark.slow) for each in later]
    return [*list(values)[:quick], *slow]


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def lines(records):
    return "".join(json.dumps(each) + "\n" for each in records).encode()


def zstd(content):
    import pyarrow

    return pyarrow.compress(content, codec="zstd", asbytes=True)


def parquet(columns, **options):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


def arrow(columns, kind="stream", batch_rows=2):
    import pyarrow.ipc

    content, new = pyarrow.table(columns), {"stream": pyarrow.ipc.new_stream, "file": pyarrow.ipc.new_file}[kind]
    with new(file := io.BytesIO(), content.schema) as writer:
        writer.write_table(content, max_chunksize=batch_rows)
    return file.getvalue()


def save_tokenizer(folder, texts):
    """Like GPT-2's: byte-level, with no BOS or pad token, and appending nothing."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=400, special_tokens=[EOS], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token=EOS).save_pretrained(folder)
    return folder


def ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def texts_in(rows, tokenizer):
    """The documents in rows that hold them whole, as under `WHOLE_DOCUMENTS`."""
    targets = [token for row in rows for token in row["shift_labels"] if token != -100]
    return tokenizer.decode(targets).split(tokenizer.eos_token)[:-1]


class Project:
    """A config and its files in one folder, and the commands that take it."""

    def __init__(self, folder, tokenizer_folder):
        self.folder, self.output = folder, folder / "out"
        self.data = {"seq_length": 32, "global_batch_size": 8, "sources": {}}
        self.training = {"output_dir": str(self.output), "max_steps": 4, "logging_steps": 1, "learning_rate": 0.01}
        self.config = {
            "model": {"config": dict(TINY_LLAMA)},
            "tokenizer": str(tokenizer_folder),
            "data": self.data,
            "training": self.training,
        }

    def file(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return str(path)

    def source(self, name, *shards, validation=None, **keys):
        for number, texts in enumerate(shards):
            self.file(f"{name}/train-{number:04}.jsonl", jsonl(texts))
        if validation:
            keys["validation"] = {"files": self.file(f"{name}/validation.jsonl", jsonl(validation))}
        self.data["sources"][name] = {"files": f"{self.folder}/{name}/train-*.jsonl", **keys}

    @property
    def path(self):
        return self.file("run.yaml", json.dumps(self.config).encode())

    def resolve(self, *overrides):
        from open_llama import load_config
        from open_llama.run_data import new_run_data

        return new_run_data(load_config(self.path, overrides), ranks=1)

    def preview(self, steps, *arguments):
        output = tool("preview", self.path, "--jsonl", "--steps", steps, *arguments)
        return [json.loads(line) for line in output.splitlines()]

    def train(self, *overrides):
        from open_llama.pretrain import main

        main([self.path, *overrides])

    def evaluate(self, *overrides):
        from open_llama.evaluate import main

        main([self.path, *overrides])
        return json.loads((self.output / "eval_results.json").read_text())

    def check(self, *overrides, status=0):
        """What `--json` prints."""
        from open_llama.check import main

        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                code = main([self.path, "--json", *overrides]) or 0
            except SystemExit as exit:
                code = exit.code
        assert code == status, output.getvalue()
        return json.loads(output.getvalue())

    def metrics(self, key, folder="out"):
        """The lines that have `key`."""
        lines = map(json.loads, (self.folder / folder / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if key in line]


def tool(*arguments):
    from data_tools.__main__ import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, arguments)))
    return output.getvalue()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*arguments, env=None, status=0, cwd=None):
    """Run a real process. `status=None` accepts any failure."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=400)
    assert done.returncode != 0 if status is None else done.returncode == status, done.stderr[-4000:]
    return done


def launch(*arguments, ranks=1, **options):
    config = ROOT / "accelerate_configs" / ("single_device.yaml" if ranks == 1 else "cpu_ddp.yaml")
    launcher = ["--config_file", config, "--num_processes", ranks, "--main_process_port", free_port()]
    return python("-m", "accelerate.commands.launch", *launcher, *arguments, **options)


def naive_scores(model, tokenizer, texts, length, start, start_opens_windows=False):
    """Loss, bits per byte and token count, from a stock forward pass over one window of one document at a time."""
    import torch

    nll, count = 0.0, 0
    for text in texts:
        tokens = ids(tokenizer, text)
        for first in range(0, len(tokens), length):
            targets = tokens[first : first + length]
            opening = start if first == 0 or start_opens_windows else tokens[first - 1]
            with torch.no_grad():
                logits = model.eval()(input_ids=torch.tensor([[opening, *targets[:-1]]])).logits[0]
            nll += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
            count += len(targets)
    return {"loss": nll / count, "bpb": nll / math.log(2) / len("".join(texts).encode()), "tokens": count}


def weights(folder):
    from safetensors.torch import load_file

    return {name: tensor.tolist() for name, tensor in load_file(Path(folder) / "model.safetensors").items()}


def naive_rows(tokenizer, texts, length, start, start_opens_rows=False):
    """The full `concat` rows of these documents in order, each as inputs, targets and positions."""
    stream = []
    for text in texts:
        tokens = ids(tokenizer, text)
        stream += zip([start, *tokens], [*tokens, tokenizer.eos_token_id], range(len(tokens) + 1), strict=True)
    rows = []
    for first in range(0, len(stream) - length + 1, length):
        inputs, targets, places = zip(*stream[first : first + length], strict=True)
        inputs = (start, *inputs[1:]) if start_opens_rows else inputs
        rows.append((inputs, targets, tuple(min(place, column) for column, place in enumerate(places))))
    return rows


def use_small_lanes():
    """Let a stream of a few kilobytes have several lanes."""
    import pytest

    patch = pytest.MonkeyPatch()
    patch.setattr("open_llama.data.streams._LANE_BYTES", 1000)
    patch.setattr("open_llama.data.text_source.LANE_DOCUMENTS", 8)
    patch.setattr("open_llama.data.streams._UNEVENNESS", 10)
    patch.setattr("open_llama.data.streams._ROWS_FOR_DRIFT", 1e-3)
    return patch


def use_no_copies():
    """Have every local stream read from its files, as one of many gigabytes is."""
    import pytest

    patch = pytest.MonkeyPatch()
    for name, value in {"COPIED_BYTES": 0, "LEAST_COPIED_BYTES": 0, "LARGEST_PART": 2, "SPAN_BYTES": 2000}.items():
        patch.setattr(f"open_llama.data.streams._{name}", value)
    return patch


def rows_of(previewed):
    return [tuple(tuple(row[key]) for key in ("input_ids", "shift_labels", "position_ids")) for row in previewed]
