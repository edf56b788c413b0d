"""The cache is derived data: whatever lies in it, the rows are the same."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from open_llama import MixtureLoader, UserError, load_config
from open_llama.data import cache
from open_llama.data.records import ShardReader
from open_llama.tokenizer.encoding import Encoder
from tests.support import documents, jsonl, save_tokenizer, tool


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets" / "open_llama"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, flip_a_bit, lambda path: os.truncate(path, 160)])
@pytest.mark.parametrize("name", ["00000.ds", "00000.ds.index"])
def test_a_file_that_is_lost_or_damaged_in_the_middle_of_a_run_is_made_again(project, folder, damage, name):
    project.source("x", documents("x", 100))
    config = load_config(project.path, ["training.max_steps=60"])
    expected, loader = [batch["input_ids"].tolist() for batch in MixtureLoader(config)], MixtureLoader(config)
    seen = [next(loader)["input_ids"].tolist()]
    [file] = (folder / "tokens").glob(f"*/{name}")
    whole = file.read_bytes()
    damage(file)
    assert seen + [batch["input_ids"].tolist() for batch in loader] == expected
    assert file.read_bytes() == whole


def test_other_text_or_another_tokenizer_never_gets_stale_tokens(project, folder):
    texts = documents("x", 30)
    project.source("x", texts)
    first = project.preview(2)
    other = f"tokenizer={save_tokenizer(project.folder / 'other', documents('other', 20))}"
    project.source("x", [text.replace("ka", "ak") for text in texts])
    changed = project.preview(2), project.preview(2, other)
    shutil.rmtree(folder)
    assert changed == (project.preview(2), project.preview(2, other)) and first != changed[0] != changed[1]


def test_an_edit_that_the_checksum_of_a_large_file_misses_is_seen_when_it_is_tokenized(project, folder, monkeypatch):
    monkeypatch.setattr("open_llama.data.shards._WHOLE_BYTES", 0)
    monkeypatch.setattr("open_llama.data.shards._BLOCK", 4)
    texts = documents("x", 30)
    project.source("x", texts)
    loader = MixtureLoader(load_config(project.path))
    shutil.rmtree(folder)
    project.file("x/train-0000.jsonl", jsonl([texts[0].replace("x", "y"), *texts[1:]]))
    with pytest.raises(UserError, match="its text has changed since the run began"):
        next(loader)


def test_a_resume_neither_reads_nor_tokenizes_the_training_text(project, monkeypatch):
    monkeypatch.setattr("open_llama.data.holdout._REMEMBERED_BYTES", 0)
    project.source("x", documents("x", 60))
    project.data.update(validation={"holdout": 0.2}, max_validation_documents=3)
    project.train("training.save_steps=4")
    encoded, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    monkeypatch.setattr(ShardReader, "__iter__", None)
    project.train("training.max_steps=6")
    assert project.metrics("loss")[-1]["step"] == 6
    assert sum(text.startswith("x ") for text in encoded) == 3


@pytest.mark.skipif(not Path("/proc").exists(), reason="needs a folder that even root cannot write")
def test_a_cache_that_cannot_be_written_costs_only_a_warning(project, monkeypatch, caplog):
    project.source("x", documents("x", 30))
    expected = project.preview(2)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "/proc/nowhere")
    assert project.preview(2) == expected
    assert "set HF_ASSETS_CACHE" in caplog.text


def test_readers_at_the_same_time_make_an_entry_once():
    made = []

    def make():
        made.append(time.sleep(0.2))
        return b"content"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cache.cached_bytes("holdouts", "key", make), range(4))) == [b"content"] * 4
    assert len(made) == 1


def test_a_damaged_entry_is_made_again(folder):
    cache.cached_bytes("holdouts", "key", lambda: b"the content")
    flip_a_bit(*(folder / "holdouts").iterdir())
    assert cache.cached_bytes("holdouts", "key", lambda: b"the content") == b"the content"


def test_the_folder_may_be_deleted_while_an_entry_is_written(folder):
    deletions = [folder]

    def write(path):
        path.mkdir()
        while deletions:
            shutil.rmtree(deletions.pop())
        (path / "file").write_text("whole")

    assert cache.cached("tokens", "key", write, lambda path: (path / "file").read_text()) == "whole"


def test_an_entry_is_a_token_folder_like_that_of_prepare(project, folder):
    project.source("x", documents("x", 30))
    rows = project.preview(9)
    tool("prepare", project.path, "corpus={output_dir: corpus, sample: false}")
    [entry] = (folder / "tokens").iterdir()
    for name in ("00000.ds", "00000.ds.index", "00000.ds.bytes"):
        assert (entry / name).read_bytes() == Path("corpus/tokens/x/train", name).read_bytes()
    assert project.preview(9, f"data.sources.x={{tokens: {entry}}}") == rows


def test_old_downloads_make_room_for_new_ones(folder, monkeypatch):
    monkeypatch.setattr(cache, "_KEPT_DOWNLOADS", 20_000)
    for number in range(50):
        assert cache.cached_bytes("downloads", number, lambda n=number: bytes([n]) * 1000) == bytes([number]) * 1000
    assert 15_000 < sum(path.stat().st_size for path in (folder / "downloads").iterdir()) <= 21_000
    assert cache.cached_bytes("downloads", 49, None) == bytes([49]) * 1000


def test_the_tokens_used_least_recently_make_room_unless_a_job_is_reading_them(project, folder, monkeypatch):
    def use(name, hours_ago):
        project.data["sources"] = {}
        project.source(name, documents(name, 200))
        project.preview(1)
        newest = max((folder / "tokens").iterdir(), key=lambda entry: entry.stat().st_mtime)
        os.utime(newest, (time.time() - 3600 * hours_ago,) * 2)
        return newest

    first, second = use("a", 9), use("b", 8)
    assert use("a", 7) == first
    monkeypatch.setenv("OPEN_LLAMA_CACHE_GB", f"{1.5 * sum(each.stat().st_size for each in first.iterdir()) / 1e9:f}")
    third = use("c", 6)
    assert set((folder / "tokens").iterdir()) == {first, third} and not second.exists()
    use("a", 0.1)
    monkeypatch.setenv("OPEN_LLAMA_CACHE_GB", "0")
    assert {use("d", 0), first} == set((folder / "tokens").iterdir())


def test_text_that_changes_while_it_is_tokenized_leaves_no_entry(project, folder, monkeypatch):
    monkeypatch.setattr("open_llama.run_data._MEASURED_BYTES", 0)
    monkeypatch.setattr("open_llama.run_data._FEWEST_MEASURED_BYTES", 1000)
    monkeypatch.setattr("open_llama.data.documents.CHUNK_CHARACTERS", 100)
    texts = documents("x", 200)
    project.source("x", texts[:100], texts[100:])
    loader, encode = MixtureLoader(load_config(project.path)), Encoder.__call__

    def editing(self, chunk):
        project.file("x/train-0001.jsonl", jsonl(text.replace("ka", "ak") for text in texts[100:]))
        return encode(self, chunk)

    monkeypatch.setattr(Encoder, "__call__", editing)
    with pytest.raises(UserError, match="has changed since the run began"):
        next(loader)
    assert [entry for entry in (folder / "tokens").iterdir() if entry.suffix != ".lock"] == []
