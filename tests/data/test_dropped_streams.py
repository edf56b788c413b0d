"""A stream over real HTTP whose connection drops, or whose file changes."""

import pytest
from fsspec.spec import AbstractBufferedFile

from open_llama import UserError
from open_llama import errors as retries
from open_llama.data.records import Skipped
from open_llama.data.shards import Shard
from open_llama.data.text_source import TextSource
from tests.support import documents, jsonl, parquet, zstd
from tests.support.file_server import serving

TEXTS = documents("x", 3000)
WITH_BLANKS = [each for text in TEXTS for each in (text, "")]
FILES = {
    ("json", None): jsonl(WITH_BLANKS),
    ("json", "zstd"): zstd(jsonl(WITH_BLANKS)),
    ("parquet", None): parquet({"text": WITH_BLANKS}, row_group_size=500),
}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retries, "STREAM_PAUSES", (0.001,) * 3)
    monkeypatch.setattr(AbstractBufferedFile, "DEFAULT_BLOCK_SIZE", 4096)
    monkeypatch.setattr("fsspec.implementations.http.DEFAULT_BLOCK_SIZE", 4096)
    monkeypatch.setattr("fsspec.implementations.http.HTTPFileSystem.cachable", False)
    with serving("file") as server:
        yield server


@pytest.fixture
def stream(server):
    def read(kind, faults):
        server.content, server.faults, skipped = FILES[kind], faults, Skipped()
        shard = Shard(server.url, len(server.content), *kind)
        return list(TextSource("x", (shard,)).in_order(skipped)), skipped.blank

    return read


@pytest.mark.parametrize("kind", FILES, ids=str)
def test_no_row_is_lost_or_repeated(stream, kind):
    faults = [(0.2, "drop"), (0.2, 503), (0.5, "drop"), (0.7, 429), (0.8, "drop")][: 3 if kind[1] else 5]
    assert stream(kind, faults) == (TEXTS, len(TEXTS))
    assert not faults


@pytest.mark.parametrize(("faults", "left"), [([(0.5, 503)] * 9, 5), ([(0.5, 403)] * 2, 1)])
def test_a_lasting_fault_or_a_refusal_ends_the_stream_with_an_error(stream, faults, left):
    with pytest.raises(UserError, match="cannot read http"):
        stream(("json", None), faults)
    assert len(faults) == left


@pytest.mark.parametrize("kind", [("text",), ("csv", None, {})], ids=["ours", "datasets"])
@pytest.mark.parametrize(("taken", "gone"), [(0, False), (5, False), (0, True)])
def test_a_file_that_gets_another_size_is_not_read(server, kind, taken, gone):
    server.content = "\n".join(["text", *TEXTS] if "csv" in kind else TEXTS).encode()
    texts = TextSource("x", (Shard(server.url, len(server.content), *kind),)).in_order(Skipped())
    read = [next(texts) for _ in range(taken)]
    server.content = None if gone else server.content.upper() + b"more"
    with pytest.raises(UserError, match=f"{server.url} has changed"):
        for text in texts:
            read.append(text)
    assert read == TEXTS[: len(read)]
