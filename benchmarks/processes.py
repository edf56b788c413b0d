"""Running a command, for its time and the peak memory of its processes. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    peak: int  # resident bytes of the command's own process
    child_peak: int  # of its largest descendant


def cost_of(*arguments: Any, open_files: int | None = None, until: str | None = None) -> Cost:
    """Runs Python with these arguments: to its end, or `until` it has printed this text."""
    command = [sys.executable, *map(str, arguments)]
    if open_files:
        command = ["bash", "-c", f'ulimit -n {open_files}; exec "$@"', "-", *command]
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for each in (process, *process.children(recursive=True)):
                    # A fork that has not started a program of its own shares its parent's pages.
                    if each is process or each.cmdline() != process.cmdline():
                        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())
                        peaks[each.pid] = int(found[1]) * 1024 if found else peaks.get(each.pid, 0)
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.1)
            if until and until.encode() in os.pread(log.fileno(), 1 << 24, 0):
                process.kill()
                process.wait()
                return Cost(time.perf_counter() - start, peaks.pop(process.pid), max(peaks.values(), default=0))
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-3000:])
    return Cost(seconds, peaks.pop(process.pid), max(peaks.values(), default=0))
