"""A stopped run and the states of a MixtureLoader under one `data.version`, and the rows that follow them.

The release that brings a version writes its folder in fixtures/, once:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/data_versions.py

Version 2 is from commit 451f59d. A folder is never written again: when its test fails, mend the product.
"""

import hashlib
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

FIXTURES = Path(__file__).resolve().with_name("fixtures")
SCRATCH = Path("/tmp/open_llama_release")  # the stored files hold absolute paths
STOP, END, PREVIEWED = 3, 6, 60
PACKINGS = ("concat", "window", "pad")
# Under version 3, web and news are streamed, the first in two lanes. The small sources pass through several epochs.
CONFIG = """
model: base
data:
  seq_length: 24
  global_batch_size: 12
  lanes: 4
  max_validation_documents: 3
  mixture: {policy: alpha, alpha: 0.1}
  sources:
    web: {files: text/web-*.jsonl, lang: en, validation: {holdout: 0.01}}
    news: {files: news.parquet, validation: {holdout: 0.1}}
    small: {files: "text/small/{lang}.txt", text_unit: paragraph, validation: {holdout: 0.2}}
    tweets: {files: text/tweets.txt}
    pairs: {files: text/pairs.tsv, template: ["{en} = {fr}", "{fr} = {en}"], lang: fr}
    chat: {files: text/chat.jsonl, text_field: messages}
training: {output_dir: run, learning_rate: 0.01, logging_steps: 1, max_steps: 6, eval_steps: 6}
"""
_WORDS = ("ka", "lomi", "ne", "suta", "rié", "жа", "語", "हि")


def text(number, words):
    return " ".join([str(number), *(_WORDS[(number * place + place**2) % 97 % 8] for place in range(words))])


def write_text():
    """The text is too large to be stored, and follows from arithmetic alone."""

    def write(name, lines):
        Path("text", name).parent.mkdir(parents=True, exist_ok=True)
        Path("text", name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    bodies = [text(number, 400 if number % 5 == 0 else 5 + number % 17) for number in range(50)]
    for shard, count in enumerate((24_000, 3_000, 15_000)):
        write(f"web-{shard}.jsonl", (f'{{"text": "{shard}.{n} {bodies[n % 50]}"}}' for n in range(count)))
    for language, count in (("fr", 14), ("om", 19)):
        write(f"small/{language}.txt", (f"{language} {text(n, n * 7 % 30)}\n{text(n, 2)}\n" for n in range(count)))
    write("tweets.txt", (text(number, number % 3) for number in range(2500)))
    write("pairs.tsv", ["en\tfr", *(f"{text(number, 3)}\t{text(number + 50, 4)}" for number in range(12))])
    turns = ([{"role": role, "content": text(n, 3)} for role in ("user", "assistant")] for n in range(8))
    write("chat.jsonl", (json.dumps({"messages": each}) for each in turns))


def digest(batch):
    keys = ("input_ids", "shift_labels", "position_ids", "lang_code")
    return hashlib.sha256(json.dumps([batch[key].tolist() for key in keys]).encode()).hexdigest()[:12]


def loader(*overrides):
    from open_llama import MixtureLoader, load_config

    return MixtureLoader(load_config("run.yaml", [f"training.max_steps={PREVIEWED}", *overrides]))


def new_loader(packing):
    return loader("training.output_dir=none", f"data.packing={packing}")


def train(stop=None):
    from transformers import TrainerCallback

    import open_llama

    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step + 1 == stop:
                signal.raise_signal(signal.SIGUSR1)

    open_llama.train(open_llama.load_config("run.yaml"), callbacks=[Stop()])
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line if key.endswith(("loss", "_bpb", "_acc", "_bits"))} for line in lines]


def _write_inputs(version):
    import pyarrow.parquet
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "project" / "tokenizer")
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    tokenizer.save_pretrained("base")
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(**shape, vocab_size=len(tokenizer), tie_word_embeddings=True)).save_pretrained("base")
    table = pyarrow.table({"text": [text(number, 300 if number % 40 == 0 else number % 20) for number in range(160)]})
    pyarrow.parquet.write_table(table, "news.parquet", row_group_size=2, compression="none")
    config = CONFIG.lstrip()
    if version >= 3:
        config = config.replace("  lanes: 4\n", "  lanes: 4\n  max_cached_bytes: 25000\n")
        config += "tasks: {order: {files: task.jsonl, lang: fr}}\nsamples: {om: ka lomi}\n"
        items = ({"choices": [text(number, 4), text(number, 4)[::-1]], "answer": 0} for number in range(6))
        Path("task.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    Path("run.yaml").write_text(config)


def main():
    os.environ.update(HF_HOME=str(SCRATCH / "cache"), HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    from open_llama.sources import source

    version = getattr(source, "DATA_VERSION", 2)
    if (target := FIXTURES / f"data_version_{version}").exists():
        raise SystemExit(f"{target} exists, and is never written again")
    (SCRATCH / "project").mkdir(parents=True)
    try:
        os.chdir(SCRATCH / "project")
        write_text()
        _write_inputs(version)
        results = {}
        for packing in PACKINGS:
            batches = new_loader(packing)
            rows = list(map(digest, itertools.islice(batches, 7)))
            results[packing] = {"state": batches.state_dict(), "rows": rows + list(map(digest, batches))}
        train(stop=STOP)
        shutil.copytree(".", target, ignore=shutil.ignore_patterns("text"))
        results["metrics"] = train()
        (target / "results.json").write_text(json.dumps(results) + "\n")
    finally:
        shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
