"""The mistakes of a new user. Each message must name the cause."""

import re
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants

from open_llama import UserError, evaluate, load_config, pretrain
from tests.support import documents, jsonl, tool
from tests.support.hub_server import TOKEN, Hub

YAML = """\
model:
  config: {hidden_size: 32, intermediate_size: 48, num_hidden_layers: 1, num_attention_heads: 2}
tokenizer: models/tokenizer
data:
  seq_length: 32
  sources:
    en: {files: texts/en.jsonl}
training:
  max_steps: 2
  output_dir: out
"""


@pytest.fixture(autouse=True)
def folder(project, tokenizer_folder):
    project.file("run.yaml", YAML.encode())
    project.file("texts/en.jsonl", jsonl(documents("en", 20)))
    project.file("runs/main/config.json", b"{}")
    Path("models").mkdir()
    Path("models/tokenizer").symlink_to(tokenizer_folder)


def command(line, main=pretrain.main):
    return lambda: main(line.split())


def override(*overrides):
    return lambda: pretrain.main(["run.yaml", *overrides])


def edit(old, new):
    def run():
        assert old in YAML
        Path("run.yaml").write_text(YAML.replace(old, new))
        pretrain.main(["run.yaml"])

    return run


MISTAKES = [
    # Guessed and misplaced keys.
    (override("training.max_tokens=2e9"), "training.max_tokens: takes the place of max_steps"),
    (override("training.epochs=3"), "use training.max_steps, since a run is measured in steps"),
    (override("lr=1e-3"), "lr: unknown key; use training.learning_rate"),
    (override("training.batch_size=4"), "use data.global_batch_size or training.per_device_train_batch_size"),
    (override("data.max_length=64"), "use data.seq_length"),
    (override("dataset=allenai/c4"), "use data.sources.NAME.path for a dataset"),
    (override("data.train=texts/en.jsonl"), "use data.sources.NAME.files"),
    (override("data.sources.en.text_column=body"), "use data.sources.NAME.text_field"),
    (override("max_steps=5"), "max_steps: unknown key; it belongs at training.max_steps"),
    (override("training.seq_length=64"), "it belongs at data.seq_length"),
    (override("training.time_limit=60"), "it belongs at the top of the config"),
    (override("data.files=texts/en.jsonl"), "it belongs at data.sources.NAME.files"),
    (override("data.alpha=0.3"), "it belongs at data.mixture.alpha"),
    (override("tokenizer={vocab_size: 500}"), "it belongs at tokenizer.train.vocab_size"),
    (override("training.max-steps=5"), "did you mean training.max_steps?"),
    (override("training.warmup=5"), "did you mean training.warmup_steps?"),
    (override("training.patience=5"), "error: training.patience: unknown key\n"),
    (override("data.shuffle=true"), "data.shuffle: unknown key; the keys here are sources, seq_length"),
    (override("model={name: gpt2}"), "model.name: unknown key; write model: NAME_OR_FOLDER, or"),
    (override("model=runs/main", "lora.rank=4"), "lora.rank: unknown key; did you mean lora.r?"),
    # The YAML.
    (edit("training:\n  max_steps: 2\n  output", "  training:\n    max_steps: 2\n    output"), "at the top of the"),
    (edit("  config: {", "  hidden_size: 32\n  config: {"), "model.hidden_size: unknown key; write model: NAME_OR"),
    (edit("  output_dir", " output_dir"), "line 10: not valid YAML: expected <block end>"),
    (edit("  output_dir", "   output_dir"), "check the indentation"),
    (edit("  max_steps", "\tmax_steps"), "indent with spaces, not tabs"),
    (edit("max_steps: 2", "max_steps:2"), "a colon and a space"),
    (edit("files: texts", "files:texts"), "data.sources.en.files: write it as `key: value`"),
    (edit("training:\n", "training.seed: 1\ntraining:\n"), "training.seed: unknown key; dots are for overrides"),
    (edit("texts/en.jsonl", "*.jsonl"), "put a value that starts with * in quotes"),
    (edit("texts/en.jsonl", r'"C:\data\en.jsonl"'), "put a value with backslashes in single quotes"),
    (edit("{files: texts/en.jsonl}", "texts/en.jsonl"), "data.sources.en: expected a mapping; write sources as"),
    (edit("en: {files", "- {files"), "data.sources: expected a mapping; write sources as"),
    (edit("seq_length: 32", "seq_length:"), "data.seq_length: has no value"),
    (edit("max_steps: 2", "max_steps: 10k"), "training.max_steps: Input should be a valid integer"),
    (edit("max_steps: 2", "max_steps: true"), "training.max_steps: expected a number"),
    (edit(YAML, f"```yaml\n{YAML}```"), "remove the ``` lines around it"),
    (edit(YAML, ""), "run.yaml: is empty"),
    (edit("tokenizer: ", "tokenizer:\xa0"), "it has no-break spaces"),
    (edit("  output_dir", "\xa0\xa0output_dir"), "output_dir: it has no-break spaces"),
    # The command line.
    (command("run.yml"), "run.yml: No such file or directory"),
    (command("."), ". is a folder; give a YAML file, such as run.yaml"),
    (command("--config run.yaml"), "--config: no such flag; give the YAML file first"),
    (command("run.yaml --learning_rate 1e-3"), "settings as key.path=value"),
    (command("run.yaml training.max_steps = 5"), "with no spaces around the ="),
    (command("training.max_steps=5 run.yaml"), "run.yaml: give one YAML file, before the overrides"),
    (command("run.yaml data.languages=en,fr"), "data.languages: expected a list, as in [a, b]"),
    (command("model=runs/main", evaluate.main), "model=...: give the config's YAML file before its overrides"),
    (command("run.yaml", evaluate.main), "out holds no trained model"),
    (lambda: tool("preview", "texts/en.jsonl"), "texts/en.jsonl is data; give a YAML config"),
    # Paths. The Hub is offline.
    (override("model=runs/mian"), "there is no folder runs/mian in . (did you mean runs/main?)"),
    (override("model=models/typo", "tokenizer=null"), "there is no folder models/typo"),
    (override("model=my model"), "there is no folder my model"),
    (override("model=runs/mine/"), "model: there is no folder runs/mine/"),
    (override("model=runs/main/config.json"), "is a file; give a folder"),
    (override("model=https://huggingface.co/lab/base"), "give the name on the Hub, as ACCOUNT/NAME"),
    (override("model={config: models/typo}"), "model.config: cannot load models/typo: there is no folder"),
    (override("model={config: tiny.json}"), "model.config: there is no file tiny.json"),
    (command("run.yaml model=runs/x data.validation.holdout=0.5", evaluate.main), "there is no folder runs/x"),
    (override("tokenizer=models/tokeniser"), "(did you mean models/tokenizer?)"),
    (override("tokenizer=lab/words"), "it is not in the cache, and offline mode (HF_HUB_OFFLINE) is on"),
    (override("data.sources.en={path: texts/english}"), "dataset texts/english: there is no folder texts/english"),
    (override("data.sources.en={path: text_s}"), "(did you mean texts?). If it is a name on the Hub: it is not in"),
    (override("data.sources.en.files=texts"), "it is a folder, so try texts/*.jsonl"),
    (override("data.sources.en.text_field=body"), "no field 'body' (fields found: 'text')"),
    # Python.
    (lambda: load_config(YAML), "the path of a YAML file or a dict, not the text of one"),
    (lambda: load_config(["run.yaml"]), "the path of a YAML file or a dict, not list"),
    (lambda: load_config("run.yaml", {"training.max_steps": 5}), "a list of strings of the form key.path=value"),
    (lambda: load_config("run.yaml", [("training.max_steps", 5)]), "a string of the form key.path=value, not tuple"),
    (lambda: load_config({"model": "runs/main", "data": {}}), "data.sources: required"),
]


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES, ids=[cause.strip() for _, cause in MISTAKES])
def test_the_message_names_the_cause(capsys, mistake, cause):
    with pytest.raises((SystemExit, UserError)) as error:
        mistake()
    if error.type is SystemExit:
        assert error.value.code == 2
    assert cause in f"{capsys.readouterr().err}{error.value}".replace(str(Path.cwd()), ".")


@pytest.fixture(scope="module")
def server():
    with Hub() as hub:
        yield hub


@pytest.mark.parametrize(
    ("status", "answer"),
    [(None, "no such repository"), (503, "the Hub cannot be reached"), (403, "the Hub does not give it")],
)
@pytest.mark.parametrize("setting", ["model=%s", "model={config: %s}", "tokenizer=%s", "data.sources.en={path: %s}"])
def test_online_a_missing_folder_is_named_before_the_hubs_answer(server, monkeypatch, refusal, setting, status, answer):
    server.failures = {"": [status] * 100} if status else {}
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    address = f"http://127.0.0.1:{server.server_port}"
    for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
        monkeypatch.setattr(constants, name, re.sub(r"^\w+://[^/]+", address, getattr(constants, name)))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert re.search(f"there is no folder runs/mine .*{answer}", refusal(override(setting % "runs/mine")))
