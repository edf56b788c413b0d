"""The real llama.cpp, from `LLAMA_CPP_BIN`, the repository's `.llama.cpp/bin` or the PATH."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
import urllib.request

import pytest

from tests.support import ROOT, free_port


def program(name):
    places = [os.environ.get("LLAMA_CPP_BIN", ""), str(ROOT / ".llama.cpp/bin"), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(filter(None, places))) or pytest.skip("needs llama.cpp")


@contextlib.contextmanager
def served(file):
    """Yield a function that asks a server of this model, on the loopback interface."""
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "512", "-t", "1", "-np", "1", "-fit", "off"]
    command = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", port, "--offline", *exact]

    def ask(route, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None
        )
        with opener.open(request) as reply:
            return json.load(reply)

    with tempfile.TemporaryFile() as log, subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server:
        try:
            while True:
                assert server.poll() is None, os.pread(log.fileno(), 1 << 20, 0).decode(errors="replace")[-2000:]
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()
