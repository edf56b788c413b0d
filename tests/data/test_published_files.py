"""Files as datasets are published: each is read as its authors meant it, or refused with its cause."""

import gzip
import io
import json
import tarfile

import pytest
from transformers import AutoTokenizer

from open_llama import UserError, load_config
from open_llama.data.records import Skipped
from open_llama.data.sources import training_text
from open_llama.tokenizer.encoding import Encoder
from tests.support import WHOLE_DOCUMENTS, documents, jsonl, parquet, texts_in, tool, zstd

TEXTS = documents("x", 9)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"
CRAWL = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 6\r\n\r\nHabari\r\n\r\n" * 20
TURNS = [{"role": "user", "content": "ka lo"}, {"role": "assistant", "content": "mi ne"}]
TOOLS = [{"type": "function", "function": {"name": "suta"}}]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{% if m.role == 'judge' %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.role }}:{{ m.content }};{% endfor %}"
)


def read(project, name, content, skipped=None, **keys):
    project.data["sources"]["x"] = {"files": project.file(name, content), **keys}
    return list(training_text(load_config(project.path).data.source("x")).in_order(skipped or Skipped()))


def tar(texts, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for number, content in enumerate(map(str.encode, texts)):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.fixture
def chats(project, tokenizer_folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, chat_template=TEMPLATE)
    tokenizer.save_pretrained("chat")
    project.config["tokenizer"] = "chat"
    return project


SAME = {
    "upper.csv": ("ID,Text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS))).encode(),
    "binary.parquet": parquet({"text": [text.encode() for text in TEXTS]}),
    "whole.parquet.gz": gzip.compress(parquet({"text": TEXTS}, row_group_size=2)),
    "pages.parquet.gz": parquet({"text": TEXTS}, compression="gzip"),
    "pages.parquet.gzip": parquet({"text": TEXTS}, compression="gzip"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_its_texts_cached_and_streamed(project, tokenizer, name):
    assert read(project, name, SAME[name]) == TEXTS
    rows = project.preview(2, *WHOLE_DOCUMENTS, "data.max_cached_bytes=0")
    assert sorted(texts_in(rows, tokenizer)[:9]) == TEXTS


REFUSED = [
    ("x.tar.gz", tar(TEXTS, "w:gz"), None, "is a tar archive"),
    ("x.tar.gz", tar(TEXTS, "w:gz"), "text", "is a tar archive"),
    ("x.txt", tar(TEXTS), None, "is a tar archive"),
    ("x.jsonl.zst", zstd(tar(TEXTS)), None, "is a tar archive"),
    ("x.wet", CRAWL, "text", "raw crawl, which datatrove"),
    ("x.warc.wet.gz", gzip.compress(CRAWL), "text", "raw crawl, which datatrove"),
    *(
        (name, POINTER, None, "Git LFS pointer")
        for name in ("x.txt", "x.jsonl.zst", "x.parquet", "x.csv.gz", "x.arrow")
    ),
    ("x.idx", b"MMIDIDX\0\0", None, "Megatron"),
    ("x.tsv", b"Thank you.\tAsante.\nYes.\tNdiyo.\n", None, "lacks a header, give the source column_names"),
]


@pytest.mark.parametrize(("name", "content", "format", "message"), REFUSED, ids=[each[0] for each in REFUSED])
def test_a_file_that_is_no_text_is_refused_even_when_bad_rows_are_skipped(project, name, content, format, message):
    project.data["skip_bad_rows"] = True
    with pytest.raises(UserError, match=message):
        read(project, name, content, format=format)


def test_megatrons_files_are_named_as_such_in_a_token_folder(project, refusal):
    project.file("x/x.bin", bytes(8)), project.file("x/x.idx", b"MMIDIDX\0\0")
    assert "Megatron" in refusal(project.preview, 1, "data.sources.x={tokens: x}")
    assert "Megatron" in refusal(project.preview, 1, "data.sources.x={files: x/x.bin, format: text}")


def test_a_dataset_in_a_tar_archive_is_unpacked(project, tokenizer):
    project.data["sources"]["x"] = {"path": "text", "data_files": project.file("x.tar.gz", tar(TEXTS, "w:gz"))}
    assert sorted(texts_in(project.preview(2, *WHOLE_DOCUMENTS), tokenizer)[:9]) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("x.jsonl", jsonl(TEXTS[:5]) + b'{"text": "caf\xe9"}\n' + jsonl(TEXTS[5:]), "line 6"),
        ("x.jsonl.gz", gzip.compress(b'{"text": "a", "url": "\xe9"}\n' + jsonl(TEXTS)), "line 1"),
        ("x.txt", "\n".join(TEXTS).encode() + b"\ncut \xe8\xaa", "line 10"),
        ("x.csv", b"text\n\xe9\n" + "\n".join(TEXTS).encode(), "line 2"),
        ("x.parquet", parquet({"text": [b"\xe9", *map(str.encode, TEXTS)]}), "row 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_byte_is_one_bad_record(project, name, content, line):
    with pytest.raises(UserError, match=f"{line}: this is not UTF-8.*skip_bad_rows"):
        read(project, name, content)
    project.data["skip_bad_rows"] = True
    assert read(project, name, content, skipped := Skipped()) == TEXTS and skipped.bad == 1


@pytest.mark.parametrize(("name", "separator"), [("x.tsv", "\t"), ("x.csv", ",")])
def test_column_names_and_replace_hold_in_training_validation_and_prepare(project, tokenizer, name, separator):
    content = "".join(f"{text}{separator}a\\nb aa\n" for text in TEXTS).encode()
    keys = {"column_names": ["en", "sw"], "template": "{en}={sw}", "replace": {"\\n": "\n", "aa": "aaa", "b a": "c"}}
    expected = [f"{text}=a\ncaa" for text in TEXTS]
    validation = {"files": project.file(f"validation/{name}", content.replace(b"\\nb", b"\\nb b"))}
    assert read(project, name, content, validation=validation, **keys) == expected
    project.data.update(packing="pad", seq_length=256)
    scored = sorted(tokenizer.decode(row["shift_labels"]) for row in project.resolve().validation)
    assert scored == [f"{text}=a\nb caa" for text in TEXTS]
    tool("prepare", project.path, "corpus={output_dir: corpus, jobs: {tasks: 1}}")
    rows = map(json.loads, tool("preview", "corpus/run.yaml", "--jsonl", "--steps", 2).splitlines())
    assert sorted(texts_in(rows, tokenizer)[:9]) == expected


def test_escaped_line_breaks_get_a_warning_whose_setting_works(project, caplog):
    project.source("x", [text.replace(" ", "\\n") for text in TEXTS])
    project.source("code", [f'print("{text}\\n")\npass' for text in TEXTS])
    project.resolve()
    [warning] = [message for message in caplog.messages if "escaped" in message]
    setting = f"data.sources.x.replace={warning.partition('replace: ')[2]}"
    source = training_text(load_config(project.path, [setting]).data.source("x"))
    assert list(source.in_order(Skipped())) == [text.replace(" ", "\n") for text in TEXTS]


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet"])
def test_a_conversation_may_be_a_string_and_keeps_its_tools(chats, tokenizer, name):
    columns = {"messages": [json.dumps(TURNS)] * 2, "tools": ["", json.dumps(TOOLS)]}
    content = lines({"messages": json.dumps(TURNS)}, {"messages": TURNS, "tools": TOOLS})
    read(chats, name, content if name == "x.jsonl" else parquet(columns), text_field="messages")
    expected = ["[suta]user:ka lo;assistant:mi ne;", "user:ka lo;assistant:mi ne;"]
    assert sorted(texts_in(chats.preview(1, *WHOLE_DOCUMENTS), tokenizer)[:2]) == expected
    tool("prepare", chats.path, *WHOLE_DOCUMENTS, "corpus={output_dir: corpus, jobs: {tasks: 1}}")
    rows = map(json.loads, tool("preview", "corpus/run.yaml", "--jsonl").splitlines())
    assert sorted(texts_in(rows, tokenizer)[:2]) == expected


def test_the_bytes_of_a_refused_conversation_are_not_scored(chats):
    content = lines({"messages": TURNS}, {"messages": [{"role": "judge", "content": "ka " * 99}]})
    validation = {"files": chats.file("v.jsonl", content)}
    read(chats, "x.jsonl", lines({"messages": TURNS * 2}), text_field="messages", validation=validation)
    assert chats.resolve("data.skip_bad_rows=true").validation.text_bytes == {"x": len("ka lo\nmi ne")}


def test_a_long_conversation_is_tokenized_once_to_be_measured(chats, monkeypatch):
    read(chats, "x.jsonl", lines({"messages": TURNS * 2000}), text_field="messages")
    encoded, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    chats.resolve("data.max_cached_bytes=0")
    assert sum(len(text) > 20_000 for text in encoded) == 1


@pytest.mark.parametrize("stored", [json.dumps(TURNS)[:-5], repr(TURNS)], ids=["cut", "as Python prints it"])
def test_a_conversation_in_a_string_that_is_not_json_is_a_bad_record(project, stored):
    with pytest.raises(UserError, match="line 1: this looks like a conversation, but is not valid JSON"):
        read(project, "x.jsonl", lines({"messages": stored}), text_field="messages")


def test_a_file_of_json_in_a_corpus_of_code_is_text(project):
    code = ['[{"name": "a", "role": "admin"}]', '[{"id": 1},']
    assert read(project, "x.jsonl", lines(*({"content": each} for each in code)), text_field="content") == code


def test_a_table_with_no_header_may_end_its_lines_with_a_separator(project):
    assert read(project, "x.tsv", b"one\tmoja\t\n", column_names=["en", "sw"], text_field="sw") == ["moja"]
