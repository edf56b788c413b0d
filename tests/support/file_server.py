"""One file over real HTTP, whose `content` a test sets, and whose connection has the `faults` that it lists."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.server.content is None:
            return self.send_error(404)
        content, span = self.server.content, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start = int(span[1]) if span else 0
        body = content[start : int(span[2]) + 1] if span else content
        # A fault waits for the request that covers its part of the file.
        faults = self.server.faults
        due = span and faults and start <= faults[0][0] * len(content) < start + len(body)
        fault = faults.pop(0)[1] if due else None
        self.send_response(fault if isinstance(fault, int) else 206 if span else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    do_HEAD = do_GET


@contextmanager
def serving(name):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        server.faults, server.url = [], f"http://127.0.0.1:{server.server_port}/{name}"
        yield server
        server.shutdown()
