"""Reading a shard as numbered records, in any format: from a place on, for one lane, and across lost connections."""

import io
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple, cast

import fsspec

from open_llama import errors
from open_llama.config.source_keys import TextUnit
from open_llama.data.shards import Shard, line_start, lines_before, open_shard
from open_llama.errors import UserError, as_user_error

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_DOCUMENT_CHARACTERS = 50_000_000  # of a document, and of the line that holds it; War and Peace has 3 million
NOT_UTF_8 = "this is not UTF-8"
TOO_LONG = f"longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters for a document"

# `zstd --long=31` needs this, and large dumps are made with it.
_LONG_WINDOW = {int(zstd.DecompressionParameter.window_log_max): 31}

# How files begin that would otherwise be read as text, or fail with a message that does not name the cause.
_NOT_TEXT = {
    rb"\xff\xfe|\xfe\xff|\x00?([ -~]\x00){4}": "this file is not UTF-8",
    rb".{257}ustar(\x0000|  \x00)": "this is a tar archive; unpack it, and name the files in it",
    rb"WARC/\d\.\d+\r?\nWARC-": "this is a raw crawl, which datatrove's WarcReader turns into documents",
    rb"version https://git-lfs\S+\r?\noid ": "this is a Git LFS pointer to a file never fetched; run `git lfs pull`",
}
_COUNTED_BYTES = 100_000_000_000  # take a minute or two
SAMPLED_BYTES = 256_000  # that a sample takes up as stored, at least, since a file's start compresses worse
_HEAD = 512  # bytes, which hold all of that, and the whole of a pointer

# A record is its index in the shard; its place for a message, as a word and a number such as "line" and 7; and its
# content, which is a text, a dict of fields or a `Malformed`.
Record = tuple[int, str, int, Any]


@dataclass(frozen=True)
class Malformed:
    """Stands for a record that cannot be parsed. The run stops at it, or skips it under `skip_bad_rows`."""

    reason: str


@dataclass
class Skipped:
    """Counts the records that were not documents."""

    blank: int = 0
    bad: int = 0
    copies: int = 0  # of validation documents. They are documents, and so no part of the total.
    filtered: int = 0  # by the source's `filters` or `repeat`, and no part of the total either
    quiet: bool = False  # for a second reading, whose bad records have been reported already

    @property
    def total(self) -> int:
        return self.blank + self.bad

    def __str__(self) -> str:
        return (
            f"skipped {self.total} rows ({self.blank} blank, {self.bad} bad)"
            + f", and filtered out {self.filtered:,}" * bool(self.filtered)
        )


class RowGroup(NamedTuple):
    """Rows of a Parquet file, which can be read without the others."""

    number: int
    row: int  # its first, counted through the file
    rows: int
    size: int  # bytes of the columns that are needed, uncompressed
    record: int  # the index of its first. Records are numbered in the order in which they are read.


class Part:
    """Some of a shard's records, such as those that fall to one of several lanes. This class has them all."""

    span = (0.0, 1.0)  # of a file's bytes. Only an uncompressed file with a record on each line may have another.
    groups_end_blocks = False  # whether a lane's block of documents ends with each row group

    def __contains__(self, number: int) -> bool:
        return True

    def row_groups(self, groups: list[RowGroup]) -> tuple[list[RowGroup], bool]:
        """Return the row groups to read, in order, and whether they are taken whole and not row by row."""
        return groups, True


class Layout(NamedTuple):
    """What a format needs to know of its source."""

    fields: tuple[str, ...]  # the only ones that are needed. A dot may lead into a nested field.
    text_unit: TextUnit  # what a record is in plain text
    newline: str | None  # as `open` takes it, for plain text
    column_names: list[str] | None = None  # of a table that has no header

    def needs(self, column: str) -> bool:
        return any(f"{field}.".startswith(f"{column}.") for field in self.fields)


class ShardReader:
    """Yields a shard's records from index `start` on that are in `part`. The others are not even parsed."""

    def __init__(
        self,
        shard: Shard,
        read: Callable[["ShardReader"], Iterator[Record]],
        layout: Layout,
        start: int = 0,
        part: Part | None = None,
    ) -> None:
        self.shard, self._read, self.layout, self.start, self.part = shard, read, layout, start, part
        self.count = shard.limit  # the number of records, which a format sets if it knows
        self.most_records = math.inf  # of a sample, which ends soon after so many
        self.ended_at: float | None = None  # the `fraction_read` by then
        self._raw: IO[bytes] | None = None
        self._index = -1
        self._groups: list[RowGroup] = []
        self._group_bytes = 0  # of all row groups
        self._block_ends: set[int] = set()

    def __iter__(self) -> Iterator[Record]:
        """If the connection to a remote shard drops, open it again and go on after the last record."""
        failures, pauses = 0, errors.STREAM_PAUSES
        while True:
            before = self._index
            try:
                yield from self._records()
                return
            except UserError as error:
                failures = 0 if self._index > before else failures
                if "://" not in self.shard.url or not errors.is_transient(error) or failures == len(pauses):
                    raise
                errors.pause_after(error, pauses[failures])
            self.start, failures = max(self.start, self._index + 1), failures + 1

    def _records(self) -> Iterator[Record]:
        with self.reporting_faults():
            fraction = None
            for count, record in enumerate(self._read(self)):
                if count >= self.most_records:  # a file is fetched ahead, so go on until it is fetched again
                    if fraction and fraction * self.shard.size > SAMPLED_BYTES and self.fraction_read() != fraction:
                        self.ended_at = fraction
                        return
                    fraction = self.fraction_read()
                self._index = record[0]
                yield record

    def place(self, unit: str, number: int, counted: bool = False) -> str:
        """Return where a record is, for a message. The lines before this reader's part are read if it is `counted`."""
        if counted and 0 < self._first_byte <= _COUNTED_BYTES:
            return f"{self.shard.url}, {unit} {lines_before(self.shard, self._first_byte) + number}"
        return f"{self.shard.url}, {unit} {number}" + (f" after byte {self._first_byte:,}" if self._first_byte else "")

    @cached_property
    def _first_byte(self) -> int:
        return line_start(self.shard, (self.part or Part).span[0])

    @property
    def ends_block(self) -> bool:
        """Whether the last record should end a block of documents, because the next would have to be downloaded."""
        return self._index in self._block_ends

    def fraction_read(self) -> float | None:
        """Return how much of the shard the records so far take up, if that can be told."""
        if self.part and self._groups:
            read = (
                min(1, max(0, self._index + 1 - each.record) / (each.rows or 1)) * each.size for each in self._groups
            )
            return sum(read) / self._group_bytes
        if self.count:
            return (self._index + 1) / self.count
        return self._raw.tell() / self.shard.size if self._raw else None

    # What follows is for the formats.

    @contextmanager
    def reporting_faults(self) -> Iterator[None]:
        with as_user_error(f"cannot read {self.shard.url}"):
            try:
                yield
            except UnicodeDecodeError:  # in a file that `datasets` reads
                raise UserError(f"{self.shard.url}: this file is not UTF-8") from None
            except EOFError:
                raise UserError(f"{self.shard.url}: this file is truncated; fetch it again") from None

    @contextmanager
    def open(self, scattered: bool = False) -> Iterator[IO[bytes]]:
        """Open the shard's decompressed bytes. If they are read at `scattered` places, nothing is fetched ahead."""
        compression = self.shard.compression
        with open_shard(self.shard, scattered and not compression, (self.part or Part).span) as raw:
            self._raw = raw
            if "://" not in self.shard.url and (self.shard.size < _HEAD or (compression and scattered)):
                head = self._checked_head(raw)
                compression = None if head.startswith(b"PAR1") else compression  # pandas names gzipped pages so
            if compression == "zstd":
                yield cast(IO[bytes], zstd.ZstdFile(raw, options=_LONG_WINDOW))
            else:
                yield fsspec.compression.compr[compression](raw, mode="rb") if compression else raw

    @contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """A byte that is not UTF-8 becomes a surrogate, and so spoils only its record."""
        with self.open() as opened:
            binary = opened if hasattr(opened, "peek") else io.BufferedReader(opened)  # type: ignore[type-var]
            if self._checked_head(binary).startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
                raise UserError(f"{self.shard.url}: this file is compressed, so its name must end in .gz or .zst")
            yield io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape", newline=newline)

    def _checked_head(self, binary: IO[bytes]) -> bytes:
        """Return the first bytes of the file without moving on, or refuse a file that these show to be no text."""
        head = cast(io.BufferedReader, binary).peek(_HEAD) if (self.part or Part).span[0] == 0 else b""
        for pattern, problem in _NOT_TEXT.items():
            if re.match(pattern, head, re.DOTALL):
                raise UserError(f"{self.shard.url}: {problem}")
        return head

    def choose_row_groups(self, groups: list[RowGroup]) -> tuple[list[RowGroup], bool]:
        """Take all of the shard's row groups, and return those to read, and whether they are taken whole."""
        self.count = self.count or sum(group.rows for group in groups)
        if self.part is None or self.shard.limit or self.shard.compression or not groups:
            return groups, self.part is None
        self._group_bytes = sum(group.size for group in groups)
        self._groups, whole = self.part.row_groups(groups)
        if self.part.groups_end_blocks:
            self._block_ends = {group.record + group.rows - 1 for group in self._groups}
        return self._groups, whole

    def wants_row(self, group: RowGroup, row: int, whole: bool) -> bool:
        number, in_range = group.row + row, group.record + row >= self.start
        return in_range and number < (self.count or 0) and (whole or self.part is None or number in self.part)

    def wants(self, index: int) -> bool:
        return index >= self.start and (self.part is None or index in self.part)

    def wanted_items(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Take all of the shard's items, and yield the index and the item of those that are to be read."""
        return (pair for pair in enumerate(itertools.islice(items, self.shard.limit)) if self.wants(pair[0]))
