"""The real `datasets` and Hub clients, against repositories laid out like C4 and FineWeb-2."""

import gzip
import json

import pytest

from tests.support import documents, free_port, jsonl, parquet, python, texts_in
from tests.support.corpora import C4_CARD
from tests.support.hub_server import COMMIT

FINEWEB_CARD = b"""---
configs:
- config_name: swh_Latn
  data_files:
  - {split: train, path: data/swh_Latn/train/*}
  - {split: test, path: data/swh_Latn/test/*}
---
"""
TRAIN = {language: documents(language, 30, words=(3, 9)) for language in ("en", "no", "sw")}
VALIDATION = {language: documents(f"{language} validation", 3) for language in TRAIN}


@pytest.fixture
def hub(project, forks, fork_server):
    c4 = {f"en/c4-train.0000{i}-of-00003.json.gz": TRAIN["en"][i::3] for i in range(3)}
    c4["en/c4-validation.00000-of-00001.json.gz"] = VALIDATION["en"]
    c4["multilingual/c4-no.tfrecord-00000-of-00001.json.gz"] = TRAIN["no"]
    c4["multilingual/c4-no-validation.tfrecord-00000-of-00001.json.gz"] = VALIDATION["no"]
    project.data.update(validation={"split": "validation"}, packing="pad", seq_length=64)
    project.data["sources"] = {
        "en": {"path": "allenai/c4", "name": "en"},
        "no": {"path": "allenai/c4", "name": "no", "max_documents": 20},
        "sw": {"path": "HuggingFaceFW/fineweb-2", "name": "swh_Latn", "validation": {"split": "test"}},
    }
    server = fork_server[1]
    server.datasets["allenai/c4"] = {"README.md": C4_CARD} | {k: gzip.compress(jsonl(v)) for k, v in c4.items()}
    server.datasets["HuggingFaceFW/fineweb-2"] = {
        "README.md": FINEWEB_CARD,
        "data/swh_Latn/train/000_00000.parquet": parquet({"text": TRAIN["sw"], "id": range(30)}, row_group_size=7),
        "data/swh_Latn/test/000_00000.parquet": parquet({"text": VALIDATION["sw"]}),
    }
    return server


def test_each_language_streams_its_own_shards_at_a_pinned_commit(project, hub, forks, tokenizer):
    project.data["sources"]["glob"] = {
        "files": "hf://datasets/allenai/c4/en/c4-train.*.gz",
        "validation": {"holdout": 0},
    }
    done = forks.run("preview", project.path, "--jsonl", "--steps=24", module="data_tools")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    for name, expected in {**TRAIN, "no": TRAIN["no"][:20], "glob": TRAIN["en"]}.items():
        first_pass = texts_in([row for row in rows if row["source"] == name], tokenizer)[: len(expected)]
        assert sorted(first_pass) == sorted(expected)
    assert {revision for revision, path in hub.downloads if path != "README.md"} == {COMMIT}


def test_a_run_streams_through_workers_and_scores_the_validation_splits(project, hub, forks, tokenizer):
    env = {"TOKENIZERS_PARALLELISM": "true"}  # which must not hang a forked worker
    forks.run(project.path, "training.dataloader_num_workers=2", env=env)
    scores = project.metrics("eval_loss")[-1]
    for language, texts in VALIDATION.items():
        assert scores[f"eval_{language}_tokens"] == sum(map(len, tokenizer(texts)["input_ids"]))


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("data.sources.en.name=xx", "data.sources.en.path"),
        ("data.sources.en.path=allenai/c5", "allenai/c5"),
        ("data.validation.split=dev", "has no split dev, only train, validation"),
    ],
)
def test_what_the_hub_lacks_is_named(project, hub, forks, override, named):
    done = forks.run("preview", project.path, override, module="data_tools", status=2)
    assert named in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_an_unreachable_hub_is_an_error_with_the_key(project, hub):
    env = hub.env(project.folder) | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    impatient = "import time; time.sleep = lambda seconds: None; import data_tools.__main__ as m; m.main()"
    done = python("-c", impatient, "preview", project.path, env=env | {"USE_TORCH": "0"}, status=2)
    assert "data.sources.en.path: cannot open the dataset allenai/c4" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"path": "allenai/c4", "name": "{lang}"}, ["en", "no"]),
        ({"path": "allenai/c4", "name": "{lang}", "languages": ["no"]}, ["no"]),
        ({"path": "HuggingFaceFW/fineweb-2", "data_dir": "data/{lang}/train"}, ["swh_Latn"]),
        ({"files": "hf://datasets/HuggingFaceFW/fineweb-2/data/{lang}/train/*.parquet"}, ["swh_Latn"]),
    ],
)
def test_one_entry_names_every_language_of_a_dataset(project, hub, forks, tokenizer, keys, names):
    project.data.update(sources={"web": keys}, validation={"holdout": 0})
    done = forks.run("preview", project.path, "--jsonl", "--steps=3", module="data_tools")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert sorted({row["source"] for row in rows}) == [f"web.{name}" for name in names]
    for name in names:
        texts = texts_in([row for row in rows if row["source"] == f"web.{name}"], tokenizer)
        assert texts and set(texts) <= set(TRAIN[name[:2]])


@pytest.mark.slow
@pytest.mark.parametrize("files", ["en/c4-train.00000-of-00003.json.gz", {"train": "en/c4-train.00000-*"}])
def test_a_dataset_in_the_cache_opens_offline(project, hub, tokenizer, files):
    env = hub.env(project.folder / "home") | {"USE_TORCH": "0"}
    python("-c", f"import datasets; datasets.load_dataset('allenai/c4', data_files={files!r})", env=env)
    project.data.update(sources={"en": {"path": "allenai/c4", "data_files": files}}, validation={"holdout": 0})
    done = python(
        "-m", "data_tools", "preview", project.path, "--jsonl", "--steps=4", env=env | {"HF_HUB_OFFLINE": "1"}
    )
    assert set(texts_in(map(json.loads, done.stdout.splitlines()), tokenizer)) == set(TRAIN["en"][::3])
    other = "data.sources.en.data_files=en/c4-train.00001-*"
    done = python("-m", "data_tools", "preview", project.path, other, env=env | {"HF_HUB_OFFLINE": "1"}, status=2)
    assert "cannot open the dataset allenai/c4" in done.stderr
