"""What every command shares: results on stdout, progress on stderr, and status 2 for a user's mistake."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from open_llama.credentials import masked
from open_llama.errors import UserError

# torch reads these as it loads. By default a thread that waits for another keeps its core busy for milliseconds, which
# is ruinous where processes share the cores. And a large tensor gets its memory in pages of 4 kB, at a fault for each.
CPU_SETTINGS = {"GOMP_SPINCOUNT": "200", "THP_MEM_ALLOC_ENABLE": "1"}
# In bf16, oneDNN would keep its kernels for a thousand lengths of document, in over a gigabyte.
CPU_SETTINGS |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32", "LRU_CACHE_CAPACITY": "32"}
MANY = 50  # sources or languages. With more, a run prints and draws only some of them.
_LISTED = 10
_PROGRESS_SECONDS = 3
_LONG_READ = 32_000_000  # bytes, from which there is a progress bar

Item = TypeVar("Item")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + masked(record.getMessage())


@contextmanager
def command() -> Iterator[None]:
    """Run the body of a command: log its progress, and turn a `UserError` into one line and exit status 2."""
    for name, value in CPU_SETTINGS.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a batch job's locale may be ASCII
    try:
        with progress_on_stderr():
            yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            # An orderly exit may wait on ranks that are waiting on this one. The launcher ends them once it is gone.
            sys.stdout.flush()
            os._exit(2)
        raise SystemExit(2) from None


@contextmanager
def progress_on_stderr() -> Iterator[None]:
    """Print the package's log on stderr, without credentials. Ranks other than 0 print only warnings."""
    logger = logging.getLogger("open_llama")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    if not any(isinstance(other.formatter, _Formatter) for other in logger.handlers):
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def with_progress(items: Collection[Item], work: str) -> Iterator[Item]:
    """Yield the items, and log how far the `work` on them has come if it takes a while."""
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > _PROGRESS_SECONDS:
            last = time.monotonic()
            logging.getLogger(__name__).info("%s: %d of %d", work, done, len(items))
        yield item


@contextmanager
def progress_bar(work: str, size: int) -> Iterator[Callable[[float], object]]:
    """Yield a function that takes how many of `size` bytes are done. In a job's log the bar is drawn less often."""
    from tqdm import tqdm

    pause = 0.2 if sys.stderr.isatty() else 10 * _PROGRESS_SECONDS
    with tqdm(desc=work, total=size, unit="B", unit_scale=True, mininterval=pause, disable=size < _LONG_READ) as bar:
        yield lambda done: bar.update(round(done) - bar.n)


def listed(names: Sequence[str]) -> str:
    """Return the names for a message, without most of them if they are hundreds."""
    rest = f" and {len(names) - _LISTED:,} more" if len(names) > MANY else ""
    return ", ".join(names[:_LISTED] if rest else names) + rest


def abridged(lines: Sequence[Sequence[str]], sizes: Sequence[float]) -> list[Sequence[str]]:
    """Return the lines of a table or, if they are `MANY`, only those with the largest and the smallest sizes."""
    if len(lines) <= MANY:
        return list(lines)
    ranked = [lines[index] for index in sorted(range(len(lines)), key=lambda index: -sizes[index])]
    gap = (f"({len(lines) - 2 * _LISTED:,} more)", *[""] * (len(lines[0]) - 1))
    return [*ranked[:_LISTED], gap, *ranked[-_LISTED:]]


def table(header: Sequence[str], lines: Sequence[Sequence[str]], labels: int = 1) -> str:
    """Return a table as text. The first `labels` columns are aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(line))
        for line in (header, *lines)
    )
