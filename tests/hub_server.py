"""A Hub on the loopback interface, with the routes that the real clients use to stream datasets and push models."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_madeUpForTheTests"
COMMIT = "a1" * 20


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answering = threading.Event()  # commits wait for it
        self.reset()

    def reset(self):
        self.datasets = {}  # repository: {path: bytes}
        self.models = {}
        self.commits = []  # the message of each
        self.downloads = []  # (revision, path)
        self.fetched = []  # paths of files that were asked for whole
        self.faults = {}  # path: what its next requests get, each "drop" or a status
        self.revisions = {}  # commit: {path: bytes}
        self.tags = {}
        self.large_files = {}  # by SHA-256
        self.failures = {}  # a pattern for a request's method and path: the statuses that the next ones get
        self.answering.set()
        self.refused_commits = ""  # a pattern for the messages of commits that fail

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def env(self, home):
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _route(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        repo = r"([^/]+/[^/]+)"
        routes = {
            rf"/api/datasets/{repo}(?:/revision/[^/]+)?": self._dataset_info,
            rf"/api/datasets/{repo}/tree/[^/]+/?(.*)": self._tree,
            rf"/api/datasets/{repo}/paths-info/[^/]+": self._paths_info,
            rf"/datasets/{repo}/resolve/([^/]+)/(.+)": self._download,
            r"/api/repos/create": self._create,
            rf"/api/models/{repo}/preupload/[^/]+": self._preupload,
            rf"/api/models/{repo}/commit/[^/]+": self._commit,
            rf"/{repo}\.git/info/lfs/objects/batch": self._large_files,
            rf"/api/models/{repo}/tag/([^/]+)": self._tag,
            rf"/{repo}/resolve/([^/]+)/(.+)": self._model_file,
            r"/api/validate-yaml": lambda: self._send({"errors": [], "warnings": []}),
        }
        for pattern, statuses in self.server.failures.items():
            if statuses and re.search(pattern, f"{self.command} {url.path}"):
                return self._send({"error": "Injected"}, statuses.pop(0), Retry_After=0)
        if url.path.startswith("/storage/"):
            self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
            return self._send({})
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, unquote(url.path)):
                if "datasets" in pattern and match[1] not in self.server.datasets:
                    return self._missing("RepoNotFound")
                if "datasets" not in pattern and self.headers.get("Authorization") != f"Bearer {TOKEN}":
                    return self._send({"error": "Invalid credentials"}, 401)
                return answer(*match.groups())
        return self._missing("EntryNotFound")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _route

    def _send(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _missing(self, code):
        self._send({"error": code}, 404, X_Error_Code=code)

    def _entries(self, repo):
        entries = {}
        for path, content in self.server.datasets[repo].items():
            entries[path] = {
                "type": "file",
                "path": path,
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
            }
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "size": 0, "oid": COMMIT}
        return entries

    def _dataset_info(self, repo):
        self._send(
            {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": path} for path in self.server.datasets[repo]]}
        )

    def _tree(self, repo, folder):
        entries, prefix = self._entries(repo), f"{folder}/" if folder else ""
        if folder and entries.get(folder, {}).get("type") != "directory":
            return self._missing("EntryNotFound")
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        below = {path.removeprefix(prefix): entry for path, entry in entries.items() if path.startswith(prefix)}
        return self._send([entry for name, entry in below.items() if recursive or "/" not in name])

    def _paths_info(self, repo):
        entries = self._entries(repo)
        self._send([entries[path] for path in parse_qs(self.body.decode())["paths"] if path in entries])

    def _download(self, repo, revision, path):
        content = self.server.datasets[repo].get(path)
        if content is None:
            return self._missing("EntryNotFound")
        self.server.downloads.append((revision, path))
        if self.command == "GET" and self.server.faults.get(path):
            return self._fail(self.server.faults[path].pop(0), content)
        if self.command == "GET" and "Range" not in self.headers:
            self.server.fetched.append(path)
        etag = f'"{hashlib.sha1(content).hexdigest()}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self._send(content[int(span[1]) : int(span[2] or len(content)) + 1], 206, ETag=etag)
        return self._send(content, ETag=etag)

    def _fail(self, fault, content):
        if fault != "drop":
            return self._send({"error": "Try later"}, fault)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.close_connection = True

    def _create(self):
        request = json.loads(self.body)
        repo = f"{request.get('organization') or 'me'}/{request['name']}"
        self.server.models.setdefault(repo, {})
        self._send({"url": f"http://127.0.0.1:{self.server.server_port}/{repo}"})

    def _preupload(self, repo):
        files = [
            {"path": file["path"], "uploadMode": "lfs" if file["size"] > 50_000 else "regular", "shouldIgnore": False}
            for file in json.loads(self.body)["files"]
        ]
        self._send({"files": files})

    def _large_files(self, repo):
        upload = {"actions": {"upload": {"href": f"http://127.0.0.1:{self.server.server_port}/storage/file"}}}
        objects = json.loads(self.body)["objects"]
        self._send({"objects": [each | ({} if each["oid"] in self.server.large_files else upload) for each in objects]})

    def _commit(self, repo):
        self.server.answering.wait()
        header, *files = (json.loads(line)["value"] for line in self.body.splitlines())
        if self.server.refused_commits and re.search(self.server.refused_commits, header["summary"]):
            return self._send({"error": "Storage quota exceeded"}, 403)
        self.server.models[repo] |= {
            file["path"]: self.server.large_files[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            for file in files
        }
        self.server.commits.append(header["summary"])
        commit = f"{len(self.server.commits):040x}"
        self.server.revisions[commit] = dict(self.server.models[repo])
        url = f"http://127.0.0.1:{self.server.server_port}/{repo}/commit/{commit}"
        return self._send({"commitUrl": url, "commitOid": commit})

    def _tag(self, repo, name):
        if self.command == "DELETE":
            del self.server.tags[name]
        elif (tag := json.loads(self.body)["tag"]) in self.server.tags:
            return self._send({"error": "Tag exists"}, 409)
        else:
            self.server.tags[tag] = name
        return self._send({})

    def _model_file(self, repo, revision, path):
        commit = self.server.tags.get(revision, revision)
        content = self.server.revisions.get(commit, self.server.models.get(repo, {})).get(path)
        if content is None:
            return self._missing("EntryNotFound")
        commit = commit if commit in self.server.revisions else f"{len(self.server.commits):040x}"
        return self._send(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=commit)
