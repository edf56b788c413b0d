"""The files of a source, which are known by their content: they may move or be touched, but not change.

A plan stores each local file's checksum. A launch also takes the file's stamp, which is its size and times. Readers
compare the stamp at every read, and only a new stamp costs a new checksum. A remote file is known by its size alone.
"""

import io
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import IO, Annotated, Any, NamedTuple, TypeVar, cast

import fsspec
import xxhash
from pydantic import Field, TypeAdapter

from open_llama.data.hub_files import HubFile, HubPath
from open_llama.errors import UserError, as_user_error, is_transient
from open_llama.storage import SeekableFile

logger = logging.getLogger(__name__)

Stamp = tuple[tuple[int, ...], ...]  # the size and times of each of a shard's paths
AnyShard = TypeVar("AnyShard", bound="StoredFile")

# A source up to this size is read whole. Of a larger one, only some blocks of each file count, since reading terabytes
# at every launch would take hours. Plans hold the checksums, so these numbers can never change.
_WHOLE_BYTES = 64_000_000
_BLOCK = 1 << 16
_BLOCKS = 4

_confirmed: dict[tuple[str, str | None], Stamp] = {}  # by path and checksum: the last new stamp with the right content
_READ_BYTES = 1 << 18
_TRIES = 8


@dataclass(frozen=True)
class StoredFile:
    """A shard of any kind of source. The stamp is never stored, because a copy of the data has other times."""

    url: str
    size: int  # bytes as stored
    checksum: str | None = field(default=None, kw_only=True)
    stamp: Annotated[Stamp | None, Field(exclude=True)] = field(default=None, kw_only=True, compare=False)

    @property
    def paths(self) -> list[str]:
        """The files that the checksum covers."""
        return [self.url]


class SoundPart(NamedTuple):
    """What could be read of a faulty shard."""

    records: int
    bad: tuple[int, ...]  # the indices of those among them that may change
    checksum: int  # of the others


@dataclass(frozen=True)
class Shard(StoredFile):
    """A file of text."""

    format: str  # a key of `FORMATS`, or with `options` the name of a `datasets` builder
    compression: str | None = None
    options: dict[str, Any] | None = None  # set when `datasets` reads the file: its builder's arguments
    limit: int | None = None  # records to read, where `max_documents` ends the source
    text_bytes: int | None = None  # known once the shard has been read whole
    cut_at: int | None = None  # its size when the run began, if it has been mended since
    sound: SoundPart | None = None  # noted when a run stops at a fault in it

    @property
    def weight(self) -> int:
        """The best known measure of its length, by which shards are dealt to lanes."""
        return (self.cut_at or self.size) if self.text_bytes is None else self.text_bytes

    def saved(self) -> dict[str, Any]:
        """Return the shard as the JSON object that `from_saved` takes."""
        return _SHARD.dump_python(self, mode="json")

    @staticmethod
    def from_saved(fields: dict[str, Any]) -> "Shard":
        return _SHARD.validate_python(fields)


_SHARD = TypeAdapter(Shard)


def with_checksums(shards: Sequence[AnyShard]) -> tuple[AnyShard, ...]:
    """Return the shards with a checksum and a stamp for each local one. A checksum that is there already must hold."""
    method = "whole" if sum(shard.size for shard in shards) <= _WHOLE_BYTES else "blocks"
    return tuple(shard if "://" in shard.url else _stamped(shard, method) for shard in shards)


def has_its_checksum(shard: StoredFile) -> bool:
    return shard.checksum is None or _checksum(shard, shard.checksum.partition(":")[0]) == shard.checksum


def confirmed_stamp(shard: StoredFile) -> Stamp:
    """Return the shard's present stamp, or refuse a shard that has changed.

    One with no checksum is known by its stamp or, if it lacks that too, by its size.
    What is read between two calls that return the same stamp is the content that the launch found.
    """
    stamp = _stamp(shard)
    if (shard.checksum or shard.stamp) and stamp not in (shard.stamp, _confirmed.get((shard.url, shard.checksum))):
        if not (shard.checksum and has_its_checksum(shard)):
            before = shard.stamp or [None] * len(stamp)
            paths = [path for path, old, new in zip(shard.paths, before, stamp, strict=True) if old != new]
            raise _changed(" or ".join(paths), "has other content")
        _confirmed[shard.url, shard.checksum] = stamp
        if shard.stamp and shard.checksum.startswith("blocks"):
            _warn_of_sampling(os.path.dirname(shard.url))
    return stamp


def versions(shards: Sequence[StoredFile]) -> list[object]:
    """Return JSON that changes whenever these shards may have, for the key of what the cache derives from them."""

    def version(shard: StoredFile) -> object:
        if "://" not in shard.url or ((where := HubPath.of(shard.url)) and where.pinned):
            return confirmed_stamp(shard)
        with as_user_error(f"cannot read {shard.url}"):
            filesystem, path = fsspec.url_to_fs(shard.url)
            return confirmed_stamp(shard), filesystem.checksum(path)  # of all that its server says, such as an ETag

    return [(repr(replace(shard, checksum=None, stamp=None)), version(shard)) for shard in shards]


@contextmanager
def unchanged_meanwhile(shards: Sequence[StoredFile], before: Sequence[object]) -> Iterator[None]:
    """Refuse the body's work if the local shards no longer have these `versions`, so that the cache never gets it."""
    yield
    for shard, version in zip(shards, before, strict=True):
        if "://" not in shard.url and versions([shard]) != [version]:
            raise UserError(f"{shard.url} changed while it was read; wait until it has been written, and try again")


def _changed(url: str, how: str) -> UserError:
    return UserError(
        f"{url} has changed since the run began: it {how}. Put the original back and run the same command again, "
        "or start anew in another output_dir"
    )


def file_stamp(file: str | int) -> tuple[int, int, int]:
    """Return the size and times of a path or a descriptor. A copy can keep the mtime, but nothing keeps the ctime."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stamped(shard: AnyShard, method: str) -> AnyShard:
    stamp = confirmed_stamp(replace(shard, stamp=None))  # first, so that a change during the checksum is seen later
    return replace(shard, stamp=stamp, checksum=shard.checksum or _checksum(shard, method))


def _stamp(shard: StoredFile) -> Stamp:
    stamp: list[tuple[int, ...]] = []
    for path in shard.paths:
        with as_user_error(f"cannot read {path}"):
            try:
                stamp.append((_remote_size(path, shard.size),) if "://" in path else file_stamp(path))
            except FileNotFoundError as error:
                # Over HTTP, fsspec raises this for a refusal and a lost connection too.
                if is_transient(error) or getattr(error.__cause__, "status", 404) != 404:
                    raise
                raise _changed(path, "is gone") from None
    if (size := stamp[0][0]) != shard.size:
        raise _changed(shard.url, f"has {size:,} bytes, not {shard.size:,}")
    return tuple(stamp)


def _remote_size(url: str, listed: int) -> int:
    """Ask for the size anew, except in a repository on the Hub, where a commit cannot change."""
    if url.startswith("hf://") and not url.startswith("hf://buckets/"):
        return listed
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.invalidate_cache(path)
    size = filesystem.size(path)
    return listed if size is None else size


@cache
def _warn_of_sampling(folder: str) -> None:
    logger.warning(
        "files in %s were touched or written since the run began. Their sizes and sampled blocks are the same, so the "
        "run goes on; an edit between those blocks would not be seen",
        folder,
    )


def _checksum(shard: StoredFile, method: str) -> str:
    """Of the shard's own file, only its first `size` bytes count."""
    checksum = xxhash.xxh3_64()
    for path in shard.paths:
        with as_user_error(f"cannot read {path}"), open(path, "rb") as file:
            size = shard.size if path == shard.url else file.seek(0, 2)
            for block in range(1 if method == "whole" else _BLOCKS):
                file.seek(max(0, size - _BLOCK) * block // (_BLOCKS - 1))
                checksum.update(file.read(size if method == "whole" else min(size, _BLOCK)))
    return f"{method}:{checksum.hexdigest()}"


def as_they_are(shards: Sequence[Shard]) -> list[Shard]:
    """Return the shards that are still there, with their present sizes. A remote one is asked if it was faulty."""

    def size(shard: Shard) -> int:
        if "://" not in shard.url:
            return os.path.getsize(shard.url)
        with as_user_error(f"cannot read {shard.url}"):
            return _remote_size(shard.url, shard.size) if shard.sound else shard.size

    return [replace(each, size=size(each)) for each in shards if "://" in each.url or os.path.isfile(each.url)]


def at_present_paths(
    saved: Sequence[AnyShard], now: Sequence[AnyShard], key: str
) -> tuple[tuple[AnyShard, ...], list[AnyShard]]:
    """Find each saved shard among the files that are there `now`. Return those, and the files that are left over."""
    unused = {shard.url: shard for shard in now}
    by_size: dict[int, list[AnyShard]] = {}
    for shard in now:
        by_size.setdefault(shard.size, []).append(shard)
    found = []
    for shard in saved:
        name = file_name(shard.url)
        candidates = [unused[shard.url]] if shard.url in unused else by_size.get(shard.size, [])
        # A file that has only its size on record must keep its name.
        candidates = [each for each in candidates if shard.checksum or file_name(each.url) == name]
        candidates.sort(key=lambda each: file_name(each.url) != name)
        moved = (replace(shard, url=each.url) for each in candidates if each.url in unused and each.size == shard.size)
        match = next(filter(has_its_checksum, moved), None)
        if match is None:
            raise UserError(
                f"{key}: {shard.url} has changed or gone since the run began, and no file given is its copy. "
                "Put the original back, or start anew in another output_dir"
            )
        found.append(match)
        del unused[match.url]
    return with_checksums(found), list(unused.values())


def file_name(url: str) -> str:
    """Return the name of a file, without the archive that holds it or the query of its URL."""
    return os.path.basename(url.partition("::")[0].partition("?")[0] if "://" in url else url)


def report_new_file(url: str, key: str, refuse: bool) -> None:
    message = f"{key}: {url} was not among its files when the run began; to train on it, add it as another source"
    if refuse:
        raise UserError(message)
    logger.warning("%s. It is not read", message)


class CheckedFile:
    """A local shard's file, or the one beside it that has `suffix`, which is checked for changes at every read.

    It stays open until this object is dropped. It is not memory-mapped, because a process dies of
    SIGBUS when a mapped file is truncated under it.
    """

    def __init__(self, shard: StoredFile, suffix: str = "", scattered: bool = False) -> None:
        self._shard, self._path, self._scattered = shard, shard.url + suffix, scattered
        self._open()

    def read(self, starts: Sequence[int], counts: Sequence[int]) -> bytes:
        """Return so many bytes from each start. After a `touch` or an identical copy, open the file anew."""
        problem = None
        for _ in range(_TRIES):
            try:
                content = b"".join(map(partial(os.pread, self._descriptor), counts, starts))
                if file_stamp(self._descriptor) == self._stamp:
                    if len(content) < sum(counts):
                        raise _changed(self._path, "is truncated")
                    return content
            except OSError as error:  # as on NFS, once another machine has replaced the file
                problem = error
            self._close()
            self._open()
        raise UserError(f"cannot read {self._path}: {problem or 'it keeps changing; wait until it has been written'}")

    def _open(self) -> None:
        with as_user_error(f"cannot read {self._path}"):
            try:
                self._descriptor = os.open(self._path, os.O_RDONLY)
            except FileNotFoundError:
                raise _changed(self._path, "is gone") from None
            self._close: Callable[[], object] = weakref.finalize(self, os.close, self._descriptor)
            self._stamp = file_stamp(self._descriptor)
        confirmed_stamp(self._shard)
        if self._scattered and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # or a read would fetch what follows it


class _Reopened(SeekableFile):
    """Some bytes of a local file, which is open only while a block of it is read. A run may have thousands of lanes."""

    def __init__(self, shard: Shard, start: int, stop: int) -> None:
        super().__init__(stop - start)
        self._shard, self._start = shard, start

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), _READ_BYTES, self.size - self.position))
        buffer[:count] = CheckedFile(self._shard).read([self._start + self.position], [count])
        self.position += count
        return count


def line_start(shard: Shard, fraction: float) -> int:
    """Return where the first line begins that does not begin before this fraction of a local file."""
    place = shard.size if fraction == 1 else round(fraction * (shard.cut_at or shard.size))
    if not 0 < place < shard.size:
        return place
    with io.BufferedReader(_Reopened(shard, place - 1, shard.size)) as file:
        while (piece := file.readline(_READ_BYTES)) and not piece.endswith(b"\n"):
            pass
        return place - 1 + file.tell()


def lines_before(shard: Shard, byte: int) -> int:
    with _Reopened(shard, 0, byte) as file:
        return sum(block.count(b"\n") for block in iter(partial(file.read, _READ_BYTES), b""))


@contextmanager
def open_shard(shard: Shard, scattered: bool = False, span: tuple[float, float] = (0, 1)) -> Iterator[IO[bytes]]:
    """Open a text shard as it is stored. A remote one that may change is asked for its size after each block.

    Args:
        scattered: whether it is read at chosen places, so that nothing should be downloaded ahead.
        span: of a local file, the fractions between which the lines begin that are read.
    """
    if "://" not in shard.url:
        with io.BufferedReader(_Reopened(shard, *(line_start(shard, end) for end in span)), _READ_BYTES) as file:
            yield file
        return
    if (where := HubPath.of(shard.url)) and where.pinned:
        raw = HubFile(where, shard.size, scattered)
        yield cast(IO[bytes], raw) if scattered else io.BufferedReader(raw)
        return
    confirmed_stamp(shard)
    with fsspec.open(shard.url, "rb", expand=False) as remote:
        if fetch := getattr(getattr(remote, "cache", None), "fetcher", None):  # a single stream has none

            def checked_fetch(start: int, end: int) -> bytes:
                block = fetch(start, end)
                confirmed_stamp(shard)
                return block

            remote.cache.fetcher = checked_fetch
            if scattered:
                remote.cache = fsspec.caching.BaseCache(remote.blocksize, checked_fetch, shard.size)
        yield remote
