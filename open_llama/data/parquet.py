"""Reading Parquet: only the needed columns of the needed row groups, each in one request, and little held between."""

import io
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any

from open_llama.data.records import Record, RowGroup, ShardReader

_BATCH_RECORDS = 64
_TAIL_BYTES = 1 << 14  # hold the whole footer of a small file
_WHOLE_GROUP_BYTES = 1 << 25  # a row group that is larger, uncompressed, is read a piece at a time
_PIECE_BYTES = 1 << 22


def read_parquet(reader: ShardReader) -> Iterator[Record]:
    with reader.open(scattered=True) as binary:
        footer = _footer(binary)
        names = _metadata(footer).schema.to_arrow_schema().names
        columns = list(filter(reader.layout.needs, names))
        others = dict.fromkeys(names)  # so that an error can list every field
        groups, whole = reader.choose_row_groups(_row_groups(footer, columns))
        for group in groups:
            if group.record + group.rows <= reader.start:
                continue
            first = 0
            for batch in _batches(binary, footer, group, columns):
                rows = range(first, first + len(batch))
                wanted = [row for row in rows if reader.wants_row(group, row, whole)]
                chosen = batch if len(wanted) == len(rows) else batch.take([row - first for row in wanted] or [0])
                for row, fields in zip(wanted, chosen.to_pylist(), strict=False):
                    yield group.record + row, "row", group.row + row + 1, others | fields
                first = rows.stop
                if group.row + first >= (reader.shard.limit or float("inf")):
                    return


def row_group_count(reader: ShardReader) -> int:
    """Return the number of row groups in the reader's shard."""
    with reader.reporting_faults(), reader.open(scattered=True) as binary:
        return _metadata(_footer(binary)).num_row_groups


def _footer(binary: IO[bytes]) -> bytes:
    """Return the end of the file, with its metadata. pyarrow would fetch at least 64 kB for it."""
    size = binary.seek(0, io.SEEK_END)
    start = binary.seek(max(0, size - _TAIL_BYTES))
    tail = binary.read(size - start)
    if not tail.endswith(b"PAR1"):
        raise ValueError("it does not end as Parquet does; if it is truncated, fetch it again")
    missing = int.from_bytes(tail[-8:-4], "little") + 8 - len(tail)
    if 0 < missing <= start:
        binary.seek(start - missing)
        return binary.read(missing) + tail
    return tail


@lru_cache(4)  # parsed, the footer of a large file takes tens of megabytes, and a process may have hundreds of lanes
def _metadata(footer: bytes) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.read_metadata(pyarrow.BufferReader(footer))


def _row_groups(footer: bytes, columns: list[str]) -> list[RowGroup]:
    metadata, groups, row = _metadata(footer), [], 0
    paths = (f"{metadata.schema.column(leaf).path}." for leaf in range(metadata.num_columns))
    leaves = [leaf for leaf, path in enumerate(paths) if path.startswith(tuple(f"{name}." for name in columns))]
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        groups.append(RowGroup(number, row, group.num_rows, max(1, size), record=row))
        row += group.num_rows
    return groups


def _batches(binary: IO[bytes], footer: bytes, group: RowGroup, columns: list[str]) -> Iterable[Any]:
    import pyarrow.parquet

    whole = group.size <= _WHOLE_GROUP_BYTES
    buffer = 0 if whole else _PIECE_BYTES
    file = pyarrow.parquet.ParquetFile(binary, metadata=_metadata(footer), buffer_size=buffer, pre_buffer=False)
    batches = file.iter_batches(_BATCH_RECORDS, row_groups=[group.number], columns=columns, use_threads=False)
    return list(batches) if whole else batches
