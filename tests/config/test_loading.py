import dataclasses
import os
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from open_llama import UserError, load_config
from open_llama.config.loading import stored_config
from open_llama.config.resolving import resolve
from open_llama.config.schema import global_batch_size, lane_count, micro_batches
from open_llama.config.training_fields import OWN_FIELDS, Training

BASE = """
model: some/model
data:
  sources:
    no: {files: no.jsonl}
    en: {files: [en.jsonl]}
training: {max_steps: 10, learning_rate: 3e-4}
"""


@pytest.fixture
def load(tmp_path):
    def run(*overrides, content=None):
        path = tmp_path / "run.yaml"
        path.write_bytes(BASE.encode() if content is None else content)
        return load_config(path, overrides)

    return run


def test_norwegian_is_a_language_and_3e_4_a_number(load):
    config = load("data.languages=[en, no]", "training.adam_epsilon=1e-6")
    assert list(config.data.sources) == ["no", "en"]
    assert config.data.languages == ["en", "no"]
    assert config.training == {"max_steps": 10, "learning_rate": 0.0003, "adam_epsilon": 0.000001}


def test_overrides_reach_any_depth_and_add_keys(load):
    config = load("data.sources.sw.files=sw/*.txt", "data.mixture.alpha=0.3", "training.output_dir=2026-01-02")
    assert config.data.sources["sw"].files == ["sw/*.txt"]
    assert (config.data.policy_of(config.data.mixture), config.output_dir) == ("alpha", "2026-01-02")


def test_an_override_reaches_into_a_list_by_index(load):
    config = load("data.stages=[{start_step: 5, weights: {en: 1}}]", "data.stages.0.start_step=7")
    assert (config.data.stages[0].start_step, config.data.stages[0].weights) == (7, {"en": 1})


def test_an_override_removes_a_named_entry_with_null(load):
    added = ("data.sources={a: {files: a.txt}, b: {files: b.txt}}", "tasks.t={files: t.jsonl, lang: a}")
    config = load(*added, "samples={a: x, b: y}", "data.sources.a=null", "tasks.t=null", "samples.b=null")
    assert (list(config.data.sources), config.tasks, config.samples) == (["b"], {}, {"a": ["x"]})
    with pytest.raises(UserError, match=r"data\.sources\.c: there is no such entry to remove, only a, b"):
        load(*added, "data.sources.c=null")


def test_an_override_does_not_spread_through_a_yaml_anchor(load):
    config = load("data.sources.a.lang=x", content=b"data: {sources: {a: &same {files: f.txt}, b: *same}}")
    assert config.data.source_languages == ["x", "b"]


def test_a_number_in_quotes_is_a_number(load):
    assert (
        load("training.max_steps='10'", "training.learning_rate='3e-4'", "data.seq_length='1024'").model_dump()
        == load().model_dump()
    )


def test_a_config_saved_on_windows_is_the_same_config(load):
    assert load(content=b"\xef\xbb\xbf" + BASE.replace("\n", "\r\n").encode()) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.seq_lenght=8", "data.seq_lenght: unknown key; did you mean data.seq_length?"),
        ("data.sources.en.wieght=1", "did you mean data.sources.en.weight?"),
        ("training.learning_rat=1", "did you mean training.learning_rate?"),
        ("tokenizer.train.vocab=500", "did you mean tokenizer.train.vocab_size?"),
        ("trainning.max_steps=1", "did you mean training?"),
        ("training.warmup_ratio=0.1", "training.warmup_steps"),
        ("training.max_steps=many", "training.max_steps"),
        ("training.max_steps=0", "training.max_steps: must be at least 1"),
        ("training.ignore_data_skip=true", "training.ignore_data_skip: refused"),
        ("training.auto_find_batch_size=true", "training.auto_find_batch_size: refused"),
        ("training.save_strategy=epoch", "training.save_strategy"),
        ("data.sources.en.weight=-1", "data.sources.en.weight"),
        ("data.sources.en.weight=.nan", "data.sources.en.weight"),
        ("data.sources.en.weight=1", "data.sources.no.weight"),
        ("data.mixture.weights={en: 0, no: 0}", "data.mixture.weights: every weight is zero"),
        ("data.mixture.weights={eng: 1}", "did you mean data.mixture.weights.en?"),
        ("data.mixture.policy=alpha", "data.mixture.alpha"),
        ("data.sources.en.path=allenai/c4", "data.sources.en: give exactly one of path, files"),
        ("data.sources.en.files=https://me:secret@host/a.jsonl", "password"),
        ("data.validation.split=test", "validation.split needs a source with path"),
        ("data.validation.holdout=1", "data.validation.holdout"),
        ("data.languages=[en]", "data.languages: lacks no"),
        ("data.stages=[{start_step: 5}]", "data.stages.0: give weights, mixture or sources"),
        ("data.stages=[{start_step: 5, wieghts: {}}]", "did you mean data.stages.0.weights?"),
        ("data.stages=[{start_step: 5, weights: {eng: 1}}]", "did you mean data.stages.0.weights.en?"),
        ("data.stages=[{start_step: 5, weights: {en: 0}}]", "data.stages.0.weights: every weight is zero"),
        ("data.stages=[{start_step: 5, mixture: {policy: alpha}}]", "data.stages.0.mixture.alpha"),
        ("data.stages=[{start_step: 5, mixture: {}}, {start_step: 5, mixture: {}}]", "above the one before"),
        ("data.packing=bins", "data.packing"),
        ("data.seq_length", "key.path=value"),
        ("model.config.hidden_size=8", "model is no mapping"),
    ],
)
def test_a_mistake_is_named_by_its_key(load, override, message):
    with pytest.raises(UserError) as error:
        load(override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"data:\n  seq_length: 8\n  seq_length: 9\n", 'line 3: not valid YAML: found duplicate key "seq_length"'),
        (b"data:\n\tseq_length: 8\n", "line 2: not valid YAML"),
        (BASE.encode("utf-16"), "not UTF-8"),
        (b"", "expected a mapping"),
        (b"model: x", "data: required"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(load, content, message):
    with pytest.raises(UserError) as error:
        load(content=content)
    assert message in str(error.value)


def test_a_hub_token_leaves_the_config(load, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    assert "hf_secret" not in load("training.hub_token=hf_secret").model_dump_json()
    assert os.environ["HF_TOKEN"] == "hf_secret"


def test_the_default_global_batch_is_device_batch_times_accumulation_times_ranks(load):
    config = load("training.per_device_train_batch_size=3", "training.gradient_accumulation_steps=5")
    assert global_batch_size(config, ranks=2) == 30
    assert lane_count(config, 30) == 30
    assert micro_batches(config, 30, ranks=2) == (3, 5)


@pytest.mark.parametrize(("ranks", "expected"), [(1, (4, 6)), (2, (4, 3)), (4, (3, 2)), (24, (1, 1))])
def test_accumulation_follows_from_the_global_batch(load, ranks, expected):
    assert micro_batches(load("training.per_device_train_batch_size=5"), 24, ranks) == expected


def test_a_dict_gives_the_config_of_its_yaml_and_is_not_changed(load):
    def given():
        sources = MappingProxyType({"no": {"files": Path("no.jsonl")}, "en": {"files": (Path("en.jsonl"),)}})
        training = {"max_steps": np.int64(10), "learning_rate": 3e-4}
        return {"model": Path("some/model"), "data": {"sources": sources}, "training": training, "corpus": None}

    tree = given()
    assert load_config(tree) == load()
    assert load_config(tree, ["data.sources.en.files.0=b.txt"]) == load("data.sources.en.files=b.txt")
    assert tree == given()


def test_a_loaded_config_takes_more_overrides_and_a_string_is_one_override(load):
    assert load_config(load("lora.r=4"), "data.seq_length=8") == load("lora.r=4", "data.seq_length=8")


def test_a_saved_config_is_read_as_its_file_now_is(tmp_path):
    path = tmp_path / "run_config.yaml"
    path.write_text(BASE.replace("max_steps: 10", "max_steps: 10, report_to: [wandb]"))
    stored_config(path, convert=dict).training["report_to"].clear()
    assert stored_config(path, convert=dict).training["report_to"] == ["wandb"]

    before = path.stat()
    path.write_text(path.read_text().replace("max_steps: 10", "max_steps: 20"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stored_config(path, convert=dict).training["max_steps"] == 20


def test_training_has_defaults_as_attributes_and_only_the_given_keys_as_a_mapping(load):
    training = load("training.seed=7", "training.hub_model_id=null").training
    assert (training.seed, training.per_device_train_batch_size, training.hub_model_id) == (7, 8, None)
    assert dict(training) == {"max_steps": 10, "learning_rate": 3e-4, "seed": 7, "hub_model_id": None}
    with pytest.raises(UserError, match=r"training\.warmup_steps: Input should be a valid number"):
        load("training.warmup_steps=null")


def test_every_declared_training_key_is_the_trainers_or_ours_and_a_default_is_the_trainers():
    from transformers import TrainingArguments

    stock = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
    assert Training.__annotations__.keys() - stock.keys() == set(OWN_FIELDS)
    for key in Training.__annotations__.keys() - {*OWN_FIELDS, "max_steps", "output_dir"}:
        assert getattr(Training(), key) in (None, stock[key]), key


def test_resolving_counts_tokens_and_fractions_in_the_steps_of_the_ranks_global_batch(load):
    stages = "data.stages=[{start_step: 0.5, weights: {en: 1}}]"
    config = load("training={max_tokens: 1000, per_device_train_batch_size: 3}", "data.seq_length=10", stages)
    resolved = resolve(config, ranks=2)
    assert (resolved.batch_size, resolved.steps, resolved.data.stages[0].start_step) == (6, 17, 9)
    assert (resolved.fixed_fractions, resolved.training) == (
        {0.5: 9},
        {"per_device_train_batch_size": 3, "max_steps": 17},
    )
    assert config.data.stages[0].start_step == 0.5 and resolve(resolved, ranks=4) is resolved


def test_what_loading_derives_is_no_key_of_a_config(load):
    with pytest.raises(UserError, match="matched_by: unknown key; the keys here are model") as error:
        load("matched_by={}")
    assert str(error.value).count("matched_by") == 1
