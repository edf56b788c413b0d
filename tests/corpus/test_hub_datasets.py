"""The real `datasets` and Hub clients, against repositories laid out like C4 and FineWeb-2."""

import gzip
import json

import pytest

from tests.hub_server import COMMIT, Hub
from tests.support import documents, free_port, jsonl, parquet, python, texts_in

C4_CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/c4-train.*.json.gz}
  - {split: validation, path: en/c4-validation.*.json.gz}
- config_name: 'no'
  data_files:
  - {split: train, path: multilingual/c4-no.*.json.gz}
  - {split: validation, path: multilingual/c4-no-validation.*.json.gz}
---
"""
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
def hub(project):
    c4 = {f"en/c4-train.0000{i}-of-00003.json.gz": TRAIN["en"][i::3] for i in range(3)}
    c4["en/c4-validation.00000-of-00001.json.gz"] = VALIDATION["en"]
    c4["multilingual/c4-no.tfrecord-00000-of-00001.json.gz"] = TRAIN["no"]
    c4["multilingual/c4-no-validation.tfrecord-00000-of-00001.json.gz"] = VALIDATION["no"]
    project.data["validation"] = {"split": "validation"}
    project.data["sources"] = {
        "en": {"path": "allenai/c4", "name": "en"},
        "no": {"path": "allenai/c4", "name": "no", "max_documents": 20},
        "sw": {"path": "HuggingFaceFW/fineweb-2", "name": "swh_Latn", "validation": {"split": "test"}},
    }
    with Hub() as server:
        server.datasets["allenai/c4"] = {"README.md": C4_CARD} | {k: gzip.compress(jsonl(v)) for k, v in c4.items()}
        server.datasets["HuggingFaceFW/fineweb-2"] = {
            "README.md": FINEWEB_CARD,
            "data/swh_Latn/train/000_00000.parquet": parquet({"text": TRAIN["sw"], "id": range(30)}, row_group_size=7),
            "data/swh_Latn/test/000_00000.parquet": parquet({"text": VALIDATION["sw"]}),
        }
        yield server


def test_each_language_streams_its_own_shards_at_a_pinned_commit(project, hub, tokenizer):
    project.data["sources"]["glob"] = {
        "files": "hf://datasets/allenai/c4/en/c4-train.*.gz",
        "validation": {"holdout": 0},
    }
    done = python("-m", "data_tools", "preview", project.path, "--jsonl", "--steps=20", env=hub.env(project.folder))
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    for name, expected in {**TRAIN, "no": TRAIN["no"][:20], "glob": TRAIN["en"]}.items():
        first_pass = texts_in([row for row in rows if row["source"] == name], tokenizer)[: len(expected)]
        assert sorted(first_pass) == sorted(expected)
    assert {revision for revision, path in hub.downloads if path != "README.md"} == {COMMIT}


def test_a_run_streams_through_workers_and_scores_the_validation_splits(project, hub, tokenizer):
    env = hub.env(project.folder) | {"TOKENIZERS_PARALLELISM": "true"}  # which must not hang a forked worker
    python("-m", "open_llama.pretrain", project.path, "training.dataloader_num_workers=2", env=env)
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
def test_what_the_hub_lacks_is_named(project, hub, override, named):
    done = python("-m", "data_tools", "preview", project.path, override, env=hub.env(project.folder), status=2)
    assert named in done.stderr
    assert "Traceback" not in done.stderr


def test_an_unreachable_hub_is_an_error_with_the_key(project, hub):
    env = hub.env(project.folder) | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    done = python("-m", "data_tools", "preview", project.path, env=env, status=2)
    assert "data.sources.en.path: cannot open the dataset allenai/c4" in done.stderr
    assert "Traceback" not in done.stderr
