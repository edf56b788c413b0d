"""Write fixtures/COMMIT: the folders and loader states that a release leaves, and what it makes of them itself.

Each of 9ade557, 451f59d and 69585a7 has run this once, with its own code:

    mkdir /tmp/release && git archive COMMIT | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/released/make_stores.py COMMIT

A folder is never written again: when its test fails, mend the product. fixtures/project is 9ade557's too, and the
script that wrote it is tests/released/make_fixtures.py in commit 69585a7.
"""

import itertools
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import observations as seen

from tests.support import documents, jsonl, parquet, tool

FIXTURES = Path(__file__).resolve().with_name("fixtures")
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MODEL = {"config": SHAPE | {"tie_word_embeddings": True}}
TEXT = {
    "cached": {"files": "text/cached.jsonl", "lang": "en", "validation": {"holdout": 0.3}},
    "streamed": {"files": "text/streamed-*", "lang": "fr", "validation": {"holdout": 0.2}},
}
TOKENS = {
    "tokens": {"tokens": "tokens/en", "lang": "en", "validation": {"holdout": 0.3}},
    "masked": {"tokens": "tokens/om", "lang": "om", "validation": {"tokens": "tokens/om-validation"}},
}


def marked(name, count, first=0):
    """Documents that begin and end with a mark such as [t17], by which they are known in rows."""
    texts = documents(f"{name}{first}", count, words=(1, 2))
    return [f"[{name}{n}] {text.split(' ', 2)[2]} [{name}{n}]" for n, text in enumerate(texts, first)]


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode() + b"\n")


def write_token_files(folder, tokenizer, *files):
    """As datatrove does. The `.loss` files mask the first half of each document."""
    import numpy as np
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    for number, texts in enumerate(files):
        keys = {"save_loss_metadata": True, "tokenizer_name_or_path": "base", "save_final_metadata": True}
        file = TokenizedFile(folder, f"{number:05}_unshuffled.ds", **keys)
        for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]:
            file.write([*ids, tokenizer.eos_token_id], np.arange(len(ids) + 1) >= len(ids) // 2)
        file.close()


def write_inputs(commit):
    from transformers import AutoTokenizer

    shutil.copytree(
        FIXTURES / "data_version_3" / "base", "base"
    )  # a chat model, whose delimiters the releases differ on
    tokenizer = AutoTokenizer.from_pretrained("base")
    write_token_files("tokens/en", tokenizer, marked("t", 20), marked("t", 9, 20), marked("t", 31, 29))
    write_token_files("tokens/om", tokenizer, marked("m", 12))
    write_token_files("tokens/om-validation", tokenizer, marked("v", 4))
    write("text/cached.jsonl", jsonl(marked("c", 40)))
    for shard in range(4):
        write(f"text/streamed-{shard}.jsonl", jsonl(marked("s", 30, 30 * shard)))
    write("text/streamed-4.parquet", parquet({"text": marked("s", 30, 120)}, row_group_size=10))

    data = {"seq_length": 32, "global_batch_size": 12, "max_validation_documents": 5, "sources": TOKENS | TEXT}
    data |= {"max_cached_bytes": 4000} if commit == "69585a7" else {}
    training = {"max_steps": seen.END, "logging_steps": 1, "eval_steps": seen.END, "per_device_train_batch_size": 12}
    stages = [{"start_step": 6, "weights": {"en": 1, "fr": 1, "om": 2}}]
    adapted = {"model": "base", "data": data, "training": training}
    scratch = adapted | {"model": MODEL, "tokenizer": "base"}
    padded = scratch | {"data": data | {"packing": "pad", "stages": stages}}
    runs = {
        "stopped": padded,
        "lora": adapted | {"lora": {"r": 2}},
        "branch": padded | {"branch_from": f"stopped/checkpoint-{seen.STOP}", "training": training | {"max_steps": 10}},
        "finished": adapted,
    }
    for name, config in runs.items():
        write(f"{name}.yaml", config | {"training": config["training"] | {"output_dir": name}})
    write("proxy.yaml", scratch | {"training": training | {"max_steps": 10, "eval_steps": 10}})
    write(
        "trained.yaml",
        {"tokenizer": {"train": {"vocab_size": 300, "max_bytes": 2000}}, "data": data | {"sources": TEXT}},
    )
    corpus = {"output_dir": "corpus", "keep": {"streamed": "2kB"}, "shard_size": "1kB", "jobs": {"tasks": 1}}
    write("corpus.yaml", scratch | {"corpus": corpus, "data": data | {"sources": TEXT, "packing": "pad"}})


def prepare_by_half():
    """Interrupt `prepare` when it has tokenized one source, and a part of the other."""
    opened = []

    def interrupt(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".ds") and "streamed" in str(arguments[0]):
            opened.append(arguments[0])
            if len(opened) == 2:
                raise KeyboardInterrupt

    sys.addaudithook(interrupt)
    with suppress(KeyboardInterrupt, SystemExit):
        tool("prepare", "corpus.yaml")
    assert len(opened) == 2 and not Path("corpus/tokens/streamed").exists()
    shutil.rmtree("corpus/logs", ignore_errors=True)


def loader_results(config):
    ranks = [seen.loader(config, rank=rank, ranks=2) for rank in range(2)]
    before = seen.marks(ranks[0], [batch for rank in ranks for batch in itertools.islice(rank, seen.STOP)])
    states, whole = [rank.state_dict() for rank in ranks], seen.loader(config)
    whole.load_state_dict(states)
    codes = [batch["lang_code"].flatten().tolist() for batch in itertools.islice(whole, 5)]
    return {"states": states, "before": before, "lang_codes": codes, "vocabulary": seen.vocabulary(whole)} | (
        seen.division(config)
    )


def run_results(name, step):
    """What the release makes of a run that has come to this step, if it goes on with it to the end."""
    config, longer = f"{name}.yaml", [f"training.max_steps={seen.EXTENDED}"] if name == "finished" else []
    scores = seen.scores(config, f"model={name}/checkpoint-{step}", folder=f"scores-of-{name}")
    results = {"step": step, "scores": scores} | seen.division(config)
    results["before"] = seen.marks(loader := seen.loader(config), itertools.islice(loader, step))
    results["sources"] = seen.sources_from(step, config, *longer)
    seen.train(config, *longer)
    return results | {"metrics": seen.metrics(name)}


def later_release(commit, target):
    write_inputs(commit)
    prepare_by_half()
    results = {"loaders": {config: loader_results(config) for config in ("proxy.yaml", "trained.yaml")}}
    steps = {"stopped": seen.STOP, "lora": seen.STOP, "branch": 5, "finished": seen.END}
    for name, step in steps.items():
        seen.train_until(None if name == "finished" else step, f"{name}.yaml")
    shutil.rmtree(f"branch/checkpoint-{seen.STOP}", ignore_errors=True)  # to save room
    tool("sweep", "proxy.yaml", "--runs", 4, "--output", "sweep")
    results["sweep"] = {"metrics": seen.metrics("sweep/run-03")} | seen.division("sweep/configs/run-03.yaml")
    results["fit"] = seen.printed("fit", "sweep", "--metric", "loss", "--json")
    for folder in ("sweep/run-03", *Path("sweep").glob("run-0[012]/checkpoint-*")):
        shutil.rmtree(folder)
    shutil.copytree(".", target)
    tool("prepare", "corpus.yaml")
    results["corpus"] = {"tokens": seen.token_files("corpus"), "run": seen.read_yaml("corpus/run.yaml")}
    return results | {"runs": {name: run_results(name, step) for name, step in steps.items()}}


def first_release(target):
    """It read the `cache-*.arrow` files that `map` leaves in a saved dataset, and ended a line at a lone CR."""
    import datasets

    shutil.copytree(FIXTURES / "data_version_3" / "base", "base")
    datasets.Dataset.from_dict({"text": marked("d", 12)}).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": row["text"].replace("[d", "[c")})
    write("lines.txt", "\r".join(marked("l", 20)).encode())
    write("validation.txt", "\r".join(marked("v", 3)).encode())
    sources = {
        "saved": {"path": "saved", "validation": {"files": "validation.txt"}},
        "lines": {"files": "lines.txt", "validation": {"holdout": 0.3}},
    }
    training = {"output_dir": "stopped", "max_steps": seen.END, "logging_steps": 1, "eval_steps": seen.END}
    data = {"seq_length": 32, "global_batch_size": 12, "sources": sources}
    write("stopped.yaml", {"model": "base", "data": data, "training": training})
    seen.train_until(seen.STOP, "stopped.yaml")
    shutil.copytree(".", target)
    results = {"scores": seen.scores("stopped.yaml", f"model=stopped/checkpoint-{seen.STOP}", folder="scores")}
    seen.train("stopped.yaml")
    return results | {"metrics": seen.metrics("stopped")}


def main(commit):
    scratch = Path("/tmp/open_llama_release", commit)  # the stored files hold absolute paths
    if (target := FIXTURES / commit).exists():
        sys.exit(f"{target} exists, and is never written again")
    (scratch / "project").mkdir(parents=True)
    os.environ.update(HF_HOME=str(scratch / "cache"), HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    try:
        os.chdir(scratch / "project")
        write(target / "results.json", first_release(target) if commit == "9ade557" else later_release(commit, target))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # a loader may still be filling the cache


if __name__ == "__main__":
    main(*sys.argv[1:])
