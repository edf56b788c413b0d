"""Files as people have them: each gives the same documents as a clean one, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import tracemalloc

import pytest

from open_llama import UserError
from open_llama.config.schema import Data
from open_llama.data import formats, records
from open_llama.data.records import Skipped
from open_llama.data.sources import training_text
from tests.support import arrow, documents, jsonl, parquet, zstd

TEXTS = ["123", "null", "2020-01-02T03:04:05", "  spaces stay \u2028 \x85 ", "ខ្មែរ 😀"]
CLEAN = jsonl(TEXTS)
BOM = b"\xef\xbb\xbf"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def read(files, skipped=None, skip_bad_rows=False, **source):
    data = Data(sources={"x": source if "path" in source else {"files": files, **source}}, skip_bad_rows=skip_bad_rows)
    return list(training_text(data.source("x")).in_order(skipped or Skipped()))


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode()


def with_long_window(content):
    """As `zstd --long=31` writes from a pipe, where it cannot know that the content is short."""
    compressor = records.zstd.ZstdCompressor(options={records.zstd.CompressionParameter.window_log: 31})
    return compressor.compress(content) + compressor.flush()


ROWS = [("id", "text"), *enumerate(TEXTS)]
SAME = {
    "table.csv": table(ROWS),
    "excel.csv": BOM + table([*ROWS, ("", "")], delimiter=";"),
    "named_separator.csv": b"sep=;\r\n" + table(ROWS, delimiter=";"),
    "one_column.csv.gz": gzip.compress(table(row[1:] for row in ROWS)),
    "table.tsv": BOM + table(ROWS, delimiter="\t"),
    "stream.arrow": arrow({"id": range(5), "text": TEXTS}),
    "file.arrow.zst": zstd(arrow({"text": TEXTS}, kind="file")),
    "long_window.jsonl.zst": with_long_window(CLEAN),
    "clean.jsonl": CLEAN,
    "UPPER.NDJSON": CLEAN,
    "name [1].jsonl": CLEAN,
    "bom_crlf.jsonl": BOM + CLEAN.replace(b"\n", b"\r\n"),
    "blank_lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \n"),
    "no_last_newline.jsonl": CLEAN[:-1],
    "c4.00000-of-00001.json.gz": gzip.compress(CLEAN),
    "frames.jsonl.zst": zstd(jsonl(TEXTS[:2])) + zstd(jsonl(TEXTS[2:])),
    "old.jsonl.bz2": bz2.compress(CLEAN),
    "array.json": BOM + json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "drift.jsonl": lines(
        {"text": text, "meta": meta} for text, meta in zip(TEXTS, [1, "a", {}, [], None], strict=True)
    ),
    "table.parquet": parquet({"id": range(5), "text": TEXTS}, row_group_size=2),
    "lines.txt": BOM + "\r\n\r\n".join(TEXTS).encode(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_its_documents_unchanged(project, name):
    assert read(project.file(name, SAME[name])) == TEXTS


@pytest.mark.parametrize(
    ("name", "named"),
    [("clean.jsonl", "jsonl"), ("lines.txt", "text"), ("table.tsv", "tsv"), ("stream.arrow", "arrow")],
)
def test_a_file_whose_name_does_not_say_its_format_needs_it_named(project, name, named):
    path = project.file("wiki_00", SAME[name])
    with pytest.raises(UserError, match=r"cannot tell the format of .*wiki_00.*`format: jsonl`"):
        read(path)
    assert read(path, format=named) == read(None, path="text", data_files=path, format=named) == TEXTS
    assert read([project.file("a.txt", SAME[name]), project.file("b.jsonl", CLEAN)], format=named) == TEXTS * 2


@pytest.mark.parametrize("way", ["files", "folder", "builder"])
def test_a_quote_in_a_tsv_is_text(project, way):
    texts = ['"Kom inn, sa hun.', "Det regner.", 'Vi venter."', '"Ja",\rsvarte han.']
    path = project.file("no/train.tsv", "".join(f"1\t{text}\n" for text in ["sentence", *texts]).encode())
    keys = {"files": {}, "folder": {"path": "no"}, "builder": {"path": "csv", "data_files": path}}[way]
    assert read(path, text_field="sentence", **keys) == texts


def test_a_csv_cell_may_be_long_and_hold_lines_quotes_and_separators(project):
    texts = ['He said "no",\r\n\nand left; quickly', "word " * 100_000]
    assert read(project.file("a.csv", table([("text", "id"), *zip(texts, "12", strict=True)]))) == texts


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [("a.csv", "2,a,b", "this row has 3"), ("a.csv", '2,"a" b', "stray quote"), ("a.tsv", "2", "this row has 1")],
)
def test_a_bad_row_of_a_table_is_refused_with_its_line_or_skipped(project, name, row, cause):
    content = f"id,text\n1,one\n\n{row}\n3,two\n".replace(",", "," if name == "a.csv" else "\t")
    with pytest.raises(UserError, match=f"{name}, line 4: .*{cause}"):
        read(project.file(name, content.encode()))
    assert read(name, skip_bad_rows=True) == ["one", "two"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_paragraph_ends_at_a_blank_line_and_a_line_at_a_line_feed(project, end):
    path = project.file("sw", "\na\nb\rc\n \nd\n\n\ne\nf".replace("\n", end).encode())
    for keys in ({"format": "text"}, {"path": "text", "data_files": path}):
        assert read(path, text_unit="paragraph", **keys) == ["a\nb\rc", "d", "e\nf"]
        assert read(path, **keys) == ["a", "b\rc", "d", "e", "f"]


@pytest.mark.parametrize("builder", ["text", "json"])
def test_a_builder_without_files_does_not_read_the_working_directory(project, builder):
    project.file("notes.txt", b"private")
    with pytest.raises(UserError, match="give data_files or data_dir"):
        read(None, path=builder)


def test_a_saved_dataset_is_read_without_its_cached_copies(project):
    import datasets

    splits = {"train": datasets.Dataset.from_dict({"text": TEXTS}), "test": datasets.Dataset.from_dict({"text": ["t"]})}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("saved").map(lambda row: row)
    assert list(project.folder.glob("saved/train/cache-*.arrow"))
    assert read(None, path="saved") == read(None, path="saved/train") == read("saved/train/*.arrow") == TEXTS
    assert read(None, path="saved", split="test") == ["t"]


def test_a_row_without_text_is_title_newline_content(project):
    assert read(project.file("a.jsonl", lines([{"title": "T", "content": "C"}, {"text": "own"}]))) == ["T\nC", "own"]
    assert read(project.file("a.parquet", parquet({"title": ["T"], "content": ["C"]}))) == ["T\nC"]


def test_a_text_file_can_be_one_document(project):
    assert read(project.file("book.txt", b"one\n\ntwo\n"), text_unit="file") == ["one\n\ntwo\n"]


def test_null_and_blank_texts_are_skipped_and_counted(project):
    skipped = Skipped()
    assert read(project.file("a.jsonl", jsonl([None, "kept", " \n"])), skipped) == ["kept"]
    assert skipped == Skipped(blank=2)


def test_another_field_is_listed_and_can_be_named(project):
    path = project.file("a.jsonl", lines([{"id": 1, "body": "kept"}]))
    with pytest.raises(UserError, match=r"'id', 'body'.*text_field"):
        read(path)
    assert read(path, text_field="body") == ["kept"]


@pytest.mark.parametrize(
    "row", [b'{"text": 12}', b'{"text": "cut', b'"bare"', b'{"text": "\\ud83d"}', b'{"text": ["a"]}']
)
def test_a_bad_row_is_refused_with_its_line_or_skipped_by_a_setting(project, row):
    path, skipped = project.file("a.jsonl", jsonl(["one"]) + b"\n" + row + b"\n" + jsonl(["two"])), Skipped()
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: .*data\.skip_bad_rows"):
        read(path)
    assert read(path, skipped, skip_bad_rows=True) == ["one", "two"]
    assert skipped == Skipped(bad=1)


LONG = jsonl(documents("x", 3000))
DAMAGED = {
    "cut.jsonl.zst": (zstd(LONG)[:-500], "this file is truncated"),
    "cut.json.gz": (gzip.compress(LONG)[:-500], "this file is truncated"),
    "cut.parquet": (parquet({"text": TEXTS})[:-20], "if it is truncated, fetch it again"),
    "cut_array.json": (b'[{"text": "a"},\n{"te', "line 2: not a valid JSON array"),
    "utf16.jsonl": (CLEAN.decode().encode("utf-16"), "this file is not UTF-8"),
    "utf16.txt": ("text".encode("utf-16"), "this file is not UTF-8"),
    "no_mark.txt": ("some text".encode("utf-16-le"), "this file is not UTF-8"),
    "packed.jsonl": (gzip.compress(LONG), "this file is compressed"),
    "cut.arrow": (arrow({"text": TEXTS})[:-20], "cannot read"),
    "old_mac.txt": (b"one\rtwo\rthree\r", "its lines end in carriage returns"),
    "open_quote.csv": (b'id,text\n1,"one\n2,two\n3,three\n', "lines 2 to 4: not valid CSV"),
    "twice.csv": (b"text,text\na,b", "several columns are named 'text'"),
    "sheet.xlsx": (b"PK", "cannot tell the format"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_refused_even_when_bad_rows_are_skipped(project, name):
    content, message = DAMAGED[name]
    with pytest.raises(UserError, match=message) as error:
        read(project.file(name, content), skip_bad_rows=True)
    assert name in str(error.value)


def test_an_empty_file_is_ignored_beside_others_and_refused_alone(project):
    project.source("en", [], ["only"], [" "])
    assert len(project.resolve().plan.sources[0].training.shards) == 1
    project.source("fr", [])
    with pytest.raises(UserError, match=r"data\.sources\.fr: the source has no documents"):
        project.resolve()


def test_a_field_of_plain_text_and_a_validation_file_that_is_trained_on_are_warned_of(project, caplog):
    path = project.file("pairs.txt", b"en\tsw\nhello\tjambo\n")
    project.file("more.txt", b"one\tmoja\n")
    project.data["sources"]["x"] = {"files": "*.txt", "text_field": "sw", "validation": {"files": path}}
    project.resolve()
    assert "x.text_field is ignored" in caplog.text and f"{path} is among the training files too" in caplog.text


def test_a_glob_without_a_match_is_named():
    with pytest.raises(UserError, match=r"data\.sources\.x\.files: no file matches absent/\*\.jsonl"):
        read("absent/*.jsonl")


def test_a_file_that_two_globs_match_is_read_once(project):
    project.file("a.jsonl", CLEAN)
    assert read(["*.jsonl", "./a.*"]) == TEXTS


def test_files_are_read_through_fsspec(project):
    import zipfile

    with zipfile.ZipFile("texts.zip", "w") as archive:
        archive.writestr("a.jsonl", CLEAN)
    assert read(f"zip://*.jsonl::{project.folder}/texts.zip") == TEXTS


def test_input_over_a_limit_is_refused(project, monkeypatch):
    with pytest.raises(UserError, match=r"line 1: .*limit of 50,000,000 characters"):
        read(project.file("a.txt.gz", gzip.compress(b"a" * 50_000_001, 1)))
    monkeypatch.setattr(formats, "MAX_ARRAY_CHARACTERS", 100)
    with pytest.raises(UserError, match="save it as JSON Lines"):
        read(project.file("a.json", json.dumps([{"text": "a"}] * 20, indent=1).encode()))


def test_a_large_file_is_not_held_whole(project):
    data = Data(sources={"x": {"files": project.file("a.jsonl.zst", zstd(jsonl(["word " * 2000]) * 4000))}})
    tracemalloc.start()
    characters = sum(map(len, training_text(data.source("x")).in_order(Skipped())))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert characters == 40_000_000
    assert peak < 4_000_000


def test_max_documents_takes_the_first_across_shards(project):
    project.source("x", ["a", "", "b"], ["c", "d"], ["e"])
    assert read("x/train-*", max_documents=3) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.jsonl", CLEAN),
        ("data/train-00000-of-00001.parquet", parquet({"text": TEXTS})),
        ("train.csv", "\n".join(["id,text", *(f'1,"{text}"' for text in TEXTS)]).encode()),
    ],
    ids=["jsonl", "parquet", "csv"],
)
def test_a_local_dataset_folder_gives_its_texts_unchanged(project, name, content):
    project.file(f"dataset/{name}", content)
    assert read(None, path="dataset") == TEXTS


def test_a_csv_column_that_changes_type_does_no_harm(project):
    rows = [f"{number if number < 15_000 else 'n/a'},text {number}" for number in range(25_000)]
    project.file("dataset/train.csv", "\n".join(["id,text", *rows]).encode())
    assert read(None, path="dataset") == [f"text {number}" for number in range(25_000)]
