"""A Hub on the loopback interface, with the routes that the real clients use to stream datasets and push models."""

import base64
import hashlib
import json
import math
import re
import threading
import time
from collections import Counter
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from tests.support.hub_repo import LARGE, Repo, oid

TOKEN = "hf_madeUpForTheTests"
COMMIT = "a1" * 20
DATE = "2026-01-02T03:04:05.000Z"


@lru_cache(4096)
def _sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answering = threading.Event()  # commits wait for it
        self.counting = threading.Lock()
        self.reset()

    def reset(self):
        self.datasets = {}  # repository: {path: bytes}
        self.repos = {}  # of models, by name
        self.quota = float("inf")  # bytes, for each of them
        self.before_request = lambda request: None  # gets the method and path
        self.downloads = []  # (revision, path)
        self.fetched = []  # paths of files that were asked for whole
        self.faults = {}  # path: what its next requests get, each "drop" or a status
        self.failures = {}  # a pattern for a request's method and path: the statuses that the next ones get
        self.limits = {}  # for "api" and "resolvers", which are files: so many requests in so many seconds
        self.requests = Counter()  # of those two kinds that were answered, and "refused"
        self.sent = Counter()  # bytes, by the path of a dataset's file
        self._windows = {}  # when each began, and its requests so far
        self.answering.set()
        self.refused_commits = ""  # a pattern for the messages of commits that fail

    def seconds_to_wait(self, kind):
        """Count a request in a fixed window, as the Hub does. None if it may be answered."""
        with self.counting:
            quota, seconds = self.limits.get(kind, (math.inf, 1))
            began, count = self._windows.get(kind, (-math.inf, 0))
            began, count = (time.monotonic(), 0) if time.monotonic() >= began + seconds else (began, count)
            self._windows[kind] = began, count + 1
            self.requests[kind if count < quota else "refused"] += 1
            return None if count < quota else math.ceil(began + seconds - time.monotonic())

    @property
    def models(self):
        """The files on the main branch of each repository."""
        return {name: repo.files("main") for name, repo in self.repos.items()}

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
        datasets = {
            rf"/api/datasets/{repo}(?:/revision/[^/]+)?": self._dataset_info,
            rf"/api/datasets/{repo}/tree/[^/]+/?(.*)": self._tree,
            rf"/api/datasets/{repo}/paths-info/[^/]+": self._paths_info,
            rf"/datasets/{repo}/resolve/([^/]+)/(.+)": self._download,
        }
        accounts = {
            r"/api/repos/create": self._create,
            r"/api/validate-yaml": lambda: self._send({"errors": [], "warnings": []}),
        }
        models = {
            rf"/api/models/{repo}(?:/revision/([^/]+))?": self._model_info,
            rf"/api/models/{repo}/preupload/([^/]+)": self._preupload,
            rf"/api/models/{repo}/commit/([^/]+)": self._commit,
            rf"/api/models/{repo}/commits/([^/]+)": self._log,
            rf"/api/models/{repo}/tree/([^/]+)/?(.*)": self._model_tree,
            rf"/api/models/{repo}/(tag|branch)/([^/]+)": self._ref,
            rf"/api/models/{repo}/refs": self._refs,
            rf"/api/models/{repo}/lfs-files": self._stored,
            rf"/api/models/{repo}/lfs-files/batch": self._delete_stored,
            rf"/{repo}\.git/info/lfs/objects/batch": self._large_files,
            rf"/{repo}/resolve/([^/]+)/(.+)": self._model_file,
        }
        self.server.before_request(f"{self.command} {url.path}")
        kind = "api" if url.path.startswith("/api/") else "resolvers"
        if (wait := self.server.seconds_to_wait(kind)) is not None:
            policy = '"fixed window";"{}";q={};w={}'.format(kind, *self.server.limits[kind])
            return self._send({"error": "Slow down"}, 429, RateLimit=f'"{kind}";r=0;t={wait}', RateLimit_Policy=policy)
        for pattern, statuses in self.server.failures.items():
            if statuses and re.search(pattern, f"{self.command} {url.path}"):
                return self._send({"error": "Injected"}, statuses.pop(0), Retry_After=0)
        if url.path.startswith("/storage/"):
            self.server.repos[url.path.removeprefix("/storage/")].large_files[oid(self.body)] = self.body
            return self._send({})
        for pattern, answer in (datasets | accounts | models).items():
            if match := re.fullmatch(pattern, url.path):
                parts = [part and unquote(part) for part in match.groups()]
                if pattern in datasets:
                    return answer(*parts) if parts[0] in self.server.datasets else self._missing("RepoNotFound")
                if self.headers.get("Authorization") != f"Bearer {TOKEN}":
                    return self._send({"error": "Invalid credentials"}, 401)
                return self._in_repo(answer, *parts) if pattern in models else answer()
        return self._missing("EntryNotFound")

    def _in_repo(self, answer, name, *parts):
        self.repo_name = name
        if name not in self.server.repos:
            return self._missing("RepoNotFound")
        try:
            return answer(self.server.repos[name], *parts)
        except KeyError:
            return self._missing("RevisionNotFound")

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
                "oid": _sha1(content),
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
        return self._send_page([entry for name, entry in below.items() if recursive or "/" not in name], 1000)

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
        etag = f'"{_sha1(content)}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            content = content[int(span[1]) : int(span[2] or len(content)) + 1]
        with self.server.counting:
            self.server.sent[path] += len(content) * (self.command == "GET")
        return self._send(content, 206 if span else 200, ETag=etag)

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
        self.server.repos.setdefault(repo, Repo())
        self._send({"url": f"http://127.0.0.1:{self.server.server_port}/{repo}"})

    def _preupload(self, repo, branch):
        held = repo.files(branch)  # with their hashes, the client leaves unchanged files out of its commit
        files = [
            {"path": file["path"], "uploadMode": "lfs" if file["size"] > LARGE else "regular", "shouldIgnore": False}
            | ({"oid": oid(held[file["path"]])} if file["path"] in held else {})
            for file in json.loads(self.body)["files"]
        ]
        self._send({"files": files})

    def _large_files(self, repo):
        upload = {"href": f"http://127.0.0.1:{self.server.server_port}/storage/{self.repo_name}"}
        objects = json.loads(self.body)["objects"]
        new = [each for each in objects if each["oid"] not in repo.large_files]
        if new and repo.used + sum({each["oid"]: each["size"] for each in new}.values()) > self.server.quota:
            return self._send({"error": "Private repository storage limit reached"}, 403)
        return self._send(
            {"objects": [each | ({"actions": {"upload": upload}} if each in new else {}) for each in objects]}
        )

    def _commit(self, repo, branch):
        self.server.answering.wait()
        header, *lines = map(json.loads, self.body.splitlines())
        header, files = header["value"], {}
        if self.server.refused_commits and re.search(self.server.refused_commits, header["summary"]):
            return self._send({"error": "Storage quota exceeded"}, 403)
        head = repo.refs[f"refs/heads/{branch}"]
        if header.get("parentCommit", head) != head:
            return self._send({"error": "A commit has happened since"}, 412)
        for kind, file in ((line["key"], line["value"]) for line in lines):
            if kind.startswith("deleted"):
                pattern = re.escape(file["path"].rstrip("/")) + ("/.*" if kind == "deletedFolder" else "")
                if not (gone := [path for path in repo.files(branch) if re.fullmatch(pattern, path)]):
                    return self._missing("EntryNotFound")
                files |= dict.fromkeys(gone)
            else:
                files[file["path"]] = (
                    repo.large_files[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                )
        commit = repo.commit(header["summary"], files, f"refs/heads/{branch}", header["description"])
        url = f"http://127.0.0.1:{self.server.server_port}/{self.repo_name}/commit/{commit}"
        return self._send({"commitUrl": url, "commitOid": commit})

    def _ref(self, repo, kind, name):
        prefix = "refs/tags/" if kind == "tag" else "refs/heads/"
        if self.command == "DELETE":
            del repo.refs[prefix + name]  # which frees no storage
            return self._send({})
        request = json.loads(self.body)
        name, revision = (request["tag"], name) if kind == "tag" else (name, request.get("startingPoint", "main"))
        if prefix + name in repo.refs:
            return self._send({"error": "Reference already exists"}, 409)
        repo.refs[prefix + name] = repo.resolve(revision)
        return self._send({})

    def _refs(self, repo):
        kinds = {"branches": "heads", "tags": "tags", "converts": "convert"}
        kinds |= {"pullRequests": "pr"} if "include_prs" in self.query else {}
        refs = [{"name": ref.split("/", 2)[2], "ref": ref, "targetCommit": at} for ref, at in repo.refs.items()]
        self._send({key: [each for each in refs if each["ref"].split("/")[1] == kind] for key, kind in kinds.items()})

    def _log(self, repo, revision):
        fixed = {"authors": [{"user": "me"}], "date": DATE}
        self._send_page([{"id": c.id, "title": c.title, "message": c.description, **fixed} for c in repo.log(revision)])

    def _model_info(self, repo, revision):
        siblings = [{"rfilename": path} for path in repo.files(revision or "main")]
        self._send({"id": self.repo_name, "sha": repo.resolve(revision or "main"), "siblings": siblings})

    def _model_tree(self, repo, revision, folder):
        entries = {}
        for path, content in repo.files(revision).items():
            entries[path] = {"type": "file", "path": path, "size": len(content), "oid": oid(content)}
            if len(content) > LARGE:  # Git holds a pointer
                large = {"oid": oid(content), "size": len(content), "pointerSize": 130}
                entries[path] |= {"oid": oid(oid(content).encode()), "lfs": large}
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "oid": COMMIT}
        if folder and folder not in entries:
            return self._missing("EntryNotFound")
        recursive, prefix = self.query.get("recursive", [""])[0].lower() == "true", f"{folder}/" if folder else ""
        below = {path.removeprefix(prefix): entry for path, entry in entries.items() if path.startswith(prefix)}
        return self._send_page([entry for name, entry in below.items() if recursive or "/" not in name], 1000)

    def _stored(self, repo):
        names = {oid(content): path for commit in repo.commits.values() for path, content in commit.files.items()}
        self._send_page(
            [
                {
                    "fileOid": key,
                    "oid": oid(key.encode()),
                    "filename": names.get(key),
                    "size": len(content),
                    "pushedAt": DATE,
                }
                for key, content in repo.large_files.items()
            ]
        )

    def _delete_stored(self, repo):
        request = json.loads(self.body)["deletions"]
        repo.delete_large_files(request["sha"], request["rewriteHistory"])
        self._send({})

    def _model_file(self, repo, revision, path):
        commit, content = repo.resolve(revision), repo.files(revision).get(path)
        if content is None:
            return self._send({"error": "EntryNotFound"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if not repo.has(content):
            return self._send({"error": "The large file has been deleted"}, 403)
        return self._send(content, ETag=f'"{oid(content)}"', X_Repo_Commit=commit)

    def _send_page(self, items, size=5):
        start = int(self.query.get("cursor", [0])[0])
        query = urlencode(self.query | {"cursor": [start + size]}, doseq=True)
        following = f'<http://127.0.0.1:{self.server.server_port}{urlsplit(self.path).path}?{query}>; rel="next"'
        self._send(items[start : start + size], **({"Link": following} if items[start + size :] else {}))
