"""File formats: each reads one shard as numbered records.

To add a format, write a function like `_read_text` and list it in `FORMATS`. Only a JSON array, or a file that is one
document, is ever held in memory whole.
"""

import csv
import itertools
import json
import posixpath
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any, NamedTuple

from open_llama.data.parquet import read_parquet
from open_llama.data.records import (
    MAX_DOCUMENT_CHARACTERS,
    NOT_UTF_8,
    TOO_LONG,
    Malformed,
    Record,
    ShardReader,
)
from open_llama.data.shards import Shard, confirmed_stamp
from open_llama.errors import UserError

MAX_ARRAY_CHARACTERS = 100_000_000
_BATCH_RECORDS = 64
_REMOTE_RECORDS_PER_CHECK = 1024  # a check is a request
_ARROW_FILE = b"ARROW1\0\0"  # opens Arrow's file format. What follows is its stream format.


def _read_text(reader: ShardReader) -> Iterator[Record]:
    """Read plain text, in which a record is a line, a paragraph or the whole file."""
    if reader.layout.text_unit == "file":
        if reader.wants(0):
            with reader.open_text(newline="") as file:
                yield 0, "line", 1, file.read(MAX_DOCUMENT_CHARACTERS + 1)
        return
    with reader.open_text(reader.layout.newline) as file:
        lines = ((number, _without_end(line)) for number, line in _lines(file, MAX_DOCUMENT_CHARACTERS))
        units = _paragraphs(lines) if reader.layout.text_unit == "paragraph" else lines
        for index, (number, text) in reader.wanted_items(units):
            yield index, "line", number, text


def _paragraphs(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Join lines whose numbers follow each other. A paragraph over the limit is cut short, to be refused."""
    for _, paragraph in itertools.groupby(enumerate(lines), lambda pair: pair[1][0] - pair[0]):
        kept: list[tuple[int, str]] = []
        size = -1
        for _, line in paragraph:
            kept.append(line)
            if (size := size + 1 + len(line[1])) > MAX_DOCUMENT_CHARACTERS:
                break
        yield kept[0][0], "\n".join(text for _, text in kept)


def _read_json(reader: ShardReader) -> Iterator[Record]:
    """Read JSON Lines, or one JSON array of objects."""
    with reader.open_text() as file:
        lines = _lines(file, MAX_ARRAY_CHARACTERS)
        number, line = next(lines, (0, ""))
        if line.lstrip().startswith("["):
            line = "\n" * (number - 1) + line + file.read(max(0, MAX_ARRAY_CHARACTERS + 1 - len(line)))
            records, line = _array_records(reader, line), ""
            lines.close()
            yield from records
        elif line:
            for index, (place, text) in reader.wanted_items(itertools.chain([(number, line)], lines)):
                yield index, "line", place, _parsed(text)


def _array_records(reader: ShardReader, text: str) -> list[Record]:
    url = reader.shard.url
    if len(text) > MAX_ARRAY_CHARACTERS:
        raise UserError(f"{url}: a JSON array may have {MAX_ARRAY_CHARACTERS:,} characters; save it as JSON Lines")
    try:
        items = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{url}, line {error.lineno}: not a valid JSON array ({error.msg})") from None
    reader.count = reader.count or len(items)
    return [(index, "item", index + 1, _object(item)) for index, item in reader.wanted_items(items)]


def _read_arrow(reader: ShardReader) -> Iterator[Record]:
    """Read the needed columns of an Arrow stream, as `datasets` saves them, or of an Arrow file."""
    import pyarrow.ipc

    with reader.open() as binary:
        if binary.peek(len(_ARROW_FILE)).startswith(_ARROW_FILE):  # type: ignore[attr-defined]
            binary.read(len(_ARROW_FILE))
        stream = pyarrow.ipc.open_stream(binary)
        columns, others = list(filter(reader.layout.needs, stream.schema.names)), dict.fromkeys(stream.schema.names)
        rows = ((batch, row) for batch in (each.select(columns) for each in stream) for row in range(len(batch)))
        for index, (batch, row) in reader.wanted_items(rows):
            yield index, "row", index + 1, others | {name: batch[name][row].as_py() for name in columns}


def _read_csv(reader: ShardReader) -> Iterator[Record]:
    """Read a table with quoted cells. Its separator is the commonest in its header of comma, semicolon and tab."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    with reader.open_text(newline="") as file:
        lines = iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 2), "")
        number, header = next(((n, line) for n, line in enumerate(lines) if not line.isspace()), (0, ""))
        separator = max(",;\t", key=header.count)
        if header.lower().startswith("sep="):  # a line for Excel
            number, header = number + 1, next(lines, "")
        parser = csv.reader(itertools.chain([header], lines), delimiter=separator, strict=True)

        def rows() -> Iterator[tuple[int, list[str] | Malformed]]:
            while True:
                first = number + parser.line_num + 1
                try:
                    if cells := next(parser):
                        yield first, cells
                except csv.Error as error:
                    problem = f"not valid CSV ({error}); look for a stray quote"
                    if (last := number + parser.line_num) > first:  # skipping it could drop the rest of the file
                        raise UserError(f"{reader.shard.url}, lines {first} to {last}: {problem}") from None
                    yield first, Malformed(problem)
                except StopIteration:
                    return

        yield from _table_records(reader, rows())


def _read_tsv(reader: ShardReader) -> Iterator[Record]:
    """Read a table whose cells are separated by tabs and are never quoted, so that a quote is text."""
    with reader.open_text(newline="\n") as file:
        rows = (
            (number, Malformed(f"the line is {TOO_LONG}") if _too_long(line) else _without_end(line).split("\t"))
            for number, line in _lines(file, MAX_DOCUMENT_CHARACTERS)
        )
        yield from _table_records(reader, rows)


def _table_records(reader: ShardReader, rows: Iterator[tuple[int, list[str] | Malformed]]) -> Iterator[Record]:
    """Take each row's line number and cells. Unless the source names the columns, the first row does, in any case."""
    given = reader.layout.column_names
    number, header = (0, given) if given else next(rows, (0, []))
    if isinstance(header, Malformed):
        raise UserError(f"{reader.shard.url}, line {number}: {header.reason}")
    names = [name.strip() for name in header]
    wanted = {field.casefold(): field for field in reader.layout.fields if field not in names}
    names = [name if reader.layout.needs(name) else wanted.get(name.casefold(), name) for name in names]
    shown = ", ".join(map(repr, names[:20]))[:200]
    if names and not (given or any(map(reader.layout.needs, names))):
        raise UserError(
            f"{reader.shard.url}: has no column {reader.layout.fields[0]!r}, and its first line names "
            f"{shown}. Choose among those with text_field or template. "
            "If the file lacks a header, give the source column_names"
        )
    for name in filter(reader.layout.needs, names):
        if names.count(name) > 1:
            raise UserError(f"{reader.shard.url}: several columns are named {name!r}")
    for index, (number, cells) in reader.wanted_items(rows):
        if isinstance(cells, Malformed):
            yield index, "line", number, cells
        elif len(cells) == len(names) or not "".join(cells).strip() or (given and cells[len(names) :] == [""]):
            yield index, "line", number, dict(itertools.zip_longest(names, cells[: len(names)]))
        else:
            columns = f"{'column_names' if given else 'the first line'} names {len(names)} columns ({shown})"
            hint = "; if its cells are quoted, set format: csv" if reader.shard.format == "tsv" else ""
            yield index, "line", number, Malformed(f"{columns}, and this row has {len(cells)}{hint}")


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    read: Callable[[ShardReader], Iterator[Record]]


# Plans store these names. Where `datasets` has a builder for a format, the name is that builder's.
FORMATS = {
    "arrow": Format(("arrow",), _read_arrow),
    "csv": Format(("csv",), _read_csv),
    "json": Format(("jsonl", "ndjson", "json"), _read_json),
    "parquet": Format(("parquet",), read_parquet),
    "text": Format(("txt", "text"), _read_text),
    "tsv": Format(("tsv",), _read_tsv),
}
COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}


def reading_function(shard: Shard) -> Callable[[ShardReader], Iterator[Record]]:
    return FORMATS[shard.format].read if shard.options is None else _read_through_datasets


def chosen_format(by_suffix: str | None, named: str | None) -> str | None:
    """Return the format of a file whose source may name one. Names such as `.txt` and `.csv` are given to anything."""
    if named is None or by_suffix not in (None, "text", "csv", "tsv"):
        return by_suffix
    return next(key for key, each in FORMATS.items() if named in (key, *each.suffixes))


def format_suffixes() -> list[str]:
    return [suffix for each in FORMATS.values() for suffix in each.suffixes]


def format_and_compression(url: str) -> tuple[str | None, str | None]:
    """Return the format and the compression that a file's name shows."""
    path = url.partition("::")[0]
    path = path.partition("?")[0] if path.startswith(("http://", "https://")) else path  # as in ?download=true
    suffixes = posixpath.basename(path).lower().split(".")[1:]
    compression = COMPRESSIONS[suffixes.pop()] if suffixes and suffixes[-1] in COMPRESSIONS else None
    named = (name for name, each in FORMATS.items() if suffixes and suffixes[-1] in each.suffixes)
    return next(named, None), compression


def _read_through_datasets(reader: ShardReader) -> Iterator[Record]:
    """Read a file of a dataset that has no format of ours, or whose card sets options for its reader."""
    for index, row in reader.wanted_items(_checked_records(reader)):
        yield index, "row", index + 1, row


def _checked_records(reader: ShardReader) -> Iterator[dict[str, Any]]:
    """Yield rows only after a check of the file, which `datasets` opens itself. A new stamp opens it again."""
    shard, given = reader.shard, 0
    count = _REMOTE_RECORDS_PER_CHECK if "://" in shard.url else _BATCH_RECORDS
    stamp, rows = confirmed_stamp(shard), _dataset_records(reader)
    while True:
        try:
            batch = list(itertools.islice(rows, count))
        finally:  # a change also explains an error of the parser
            before, stamp = stamp, confirmed_stamp(shard)
        if stamp != before:
            rows = itertools.islice(_dataset_records(reader), given, None)
        elif batch:
            yield from batch
            given += len(batch)
        else:
            return


def _dataset_records(reader: ShardReader) -> Iterator[dict[str, Any]]:
    import datasets

    shard = reader.shard
    options = dict(shard.options or {})
    if shard.format == "csv":  # or pandas would read the text "123" as a number and "null" as missing
        options.update(converters=dict.fromkeys(reader.layout.fields, str), na_filter=False)
        options |= {"column_names": names} if (names := reader.layout.column_names) else {}
    dataset = datasets.load_dataset(shard.format, data_files=[shard.url], split="train", streaming=True, **options)
    # Inside a DataLoader worker, `for row in dataset` would shard the file once more. `iter` does not.
    batches = dataset.decode(False).iter(_BATCH_RECORDS) if dataset.features else dataset.iter(_BATCH_RECORDS)
    for batch in batches:
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _lines(file: IO[str], limit: int) -> Generator[tuple[int, str], None, None]:
    """Yield the number and text of each line that is not blank. One over `limit` is cut short, to be refused."""
    number = 0
    while line := file.readline(limit + 2):
        number += 1
        if number == 1 and not line.endswith("\n") and line.count("\r") > 1:
            raise ValueError("its lines end in carriage returns alone; save it with line feeds")
        if not line.isspace():
            yield number, line
        while len(line) > limit and not line.endswith("\n"):
            line = file.readline(limit + 2)


def _without_end(line: str) -> str:
    return line[:-2] if line.endswith("\r\n") else line.removesuffix("\n")


def _too_long(line: str) -> bool:
    return len(line) > MAX_DOCUMENT_CHARACTERS + 1


def _parsed(line: str) -> Any:
    if _too_long(line):
        return Malformed(f"the line is {TOO_LONG}")
    try:
        line.encode()
        return _object(json.loads(line))
    except UnicodeEncodeError:
        return Malformed(NOT_UTF_8)
    except (ValueError, RecursionError) as error:
        return Malformed(f"not valid JSON ({getattr(error, 'msg', error)}); JSON Lines has one whole object a line")


def _object(value: Any) -> Any:
    return value if isinstance(value, dict) else Malformed(f"expected a JSON object, found {type(value).__name__}")
