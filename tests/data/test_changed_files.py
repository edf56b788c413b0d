"""Files that change under a run. What is expected is what the run gave while they were left alone."""

import gzip
import itertools
import os
import shutil
from pathlib import Path

import pytest

from open_llama import UserError
from open_llama.data import shards as checked_files
from open_llama.data import shards as digests
from open_llama.data.cursor import Cursor
from open_llama.data.records import Skipped
from tests.support import documents, jsonl, parquet, zstd
from tests.support.corpora import datatrove
from tests.support.forks import wait_until

TEXTS = documents("x", 300, words=(3, 9))
FILES = {
    "train.jsonl": jsonl(TEXTS),
    "train.jsonl.gz": gzip.compress(jsonl(TEXTS)),
    "train.jsonl.zst": zstd(jsonl(TEXTS)),
    "train.txt": "\n".join(TEXTS).encode(),
    "train.parquet": parquet({"text": TEXTS}, row_group_size=50),
    "train.csv": "\n".join(["text", *TEXTS]).encode(),  # read by `datasets`
}


def edited(path):
    content = bytearray(path.read_bytes())
    content[-8] ^= 1
    return bytes(content)


def replace_with(path, content):
    Path("new").write_bytes(content)
    os.replace("new", path)


def overwrite(path):
    """In place, with the same size and the same mtime."""
    before, content = path.stat(), edited(path)
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "replaced": lambda path: replace_with(path, edited(path)),
    "overwritten": overwrite,
    "grown": lambda path: os.truncate(path, path.stat().st_size + 8),
    "truncated": lambda path: os.truncate(path, 0),
    "deleted": Path.unlink,
}
HARMLESS = (os.utime, lambda path: replace_with(path, path.read_bytes()), lambda path: path.chmod(0o600))


@pytest.fixture(params=[*FILES, "00000_unshuffled.ds", "00000_unshuffled.ds.index"])
def launched(request, project, tokenizer_folder, monkeypatch):
    """Return a file of a launched run, and a function that reads the documents or the rows of that run."""
    monkeypatch.setattr(checked_files, "_READ_BYTES", 256)
    path = project.folder / "x" / request.param
    if request.param in FILES:
        project.file(f"x/{request.param}", FILES[request.param])
        project.data["sources"]["x"] = {"path": "x"} if path.suffix == ".csv" else {"files": str(path)}
    else:
        project.data["sources"]["x"] = {"tokens": datatrove("x", tokenizer_folder, TEXTS)}
    data = project.resolve()

    def epoch():
        if request.param in FILES:
            return data.plan.sources[0].training.in_order(Skipped())
        parts = itertools.islice(data.batches.parts(Cursor()), 20)
        return (placed.row.shift_labels.tolist() for part in parts for placed in part.rows)

    return path, epoch


def test_no_change_is_read_before_the_first_read_in_the_middle_or_in_a_later_epoch(launched):
    path, epoch = launched
    content, expected = path.read_bytes(), list(epoch())
    for change, taken in itertools.product(CHANGES.values(), (0, 5)):
        path.write_bytes(content)
        items = epoch()
        read = list(itertools.islice(items, taken))
        change(path)
        with pytest.raises(UserError, match="Put the original back") as refusal:
            for item in itertools.chain(items, epoch()):
                read.append(item)
        assert str(path) in str(refusal.value)
        assert read == expected[: len(read)]


def test_a_touch_or_an_identical_copy_changes_nothing(launched, caplog):
    path, epoch = launched
    expected, items, read = list(epoch()), epoch(), []
    for change in HARMLESS:
        read += itertools.islice(items, 40)
        change(path)
    assert [*read, *items] == list(epoch()) == expected
    assert "touched" not in caplog.text


def test_a_touch_of_files_that_are_too_large_to_digest_whole_gives_one_warning(project, monkeypatch, caplog):
    monkeypatch.setattr(digests, "_WHOLE_BYTES", 0)
    project.source("x", TEXTS[:100], TEXTS[100:])
    texts = project.resolve().plan.sources[0].training
    assert "touched" not in caplog.text
    for time in (1, 2):
        for path in Path("x").iterdir():
            os.utime(path, (time, time))
        assert list(texts.in_order(Skipped())) == TEXTS
    assert caplog.text.count("touched") == 1


def test_a_saved_plan_does_not_depend_on_the_times_of_files(project, tokenizer_folder):
    project.source("x", TEXTS[:9])
    project.data["sources"]["y"] = {"tokens": datatrove("y", tokenizer_folder, TEXTS[:9])}
    saved = set()
    for time in (1, 2):
        for path in Path().glob("[xy]/*"):
            os.utime(path, (time, time))
        project.resolve().plan.save(Path())
        saved.add(Path("data_plan.json").read_text())
    assert len(saved) == 1 and "stamp" not in saved.pop()


def test_a_run_ends_when_its_loader_worker_meets_a_change_and_resumes_on_the_original(project, forks):
    project.source("x", TEXTS[:20])
    project.training.update(max_steps=10**6, save_steps=2, dataloader_num_workers=1)
    path = project.folder / "x/train-0000.jsonl"
    shutil.copy(path, "original")
    for _ in ("launched", "resumed"):
        saved = set(project.output.glob("checkpoint-*"))
        run = forks.start(project.path)
        wait_until(lambda run=run, saved=saved: run.status or set(project.output.glob("checkpoint-*")) - saved)
        overwrite(path)
        assert f"error: {path} has changed" in run.wait(2).stderr
        shutil.copy("original", path)
    assert "resuming from" in run.stderr
