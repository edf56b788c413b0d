"""Listing and reading the files of a repository on the Hub, in few requests.

In five minutes the Hub allows an anonymous user 500 calls of its API and 3,000 requests for files. So a repository is
looked up once for all its sources, a file at a commit is read with no call of the API, and what is fetched goes through
the cache, which the ranks and workers of a machine share.
"""

import json
import posixpath
import re
import time
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from fsspec.utils import glob_translate

from open_llama.data.cache import cached_bytes
from open_llama.errors import as_user_error, retried
from open_llama.storage import SeekableFile

Result = TypeVar("Result")

_URL = re.compile(r"hf://(?!buckets/)(?:(dataset|space|model)s/)?([^/@*]+/[^/@*]+)(?:@(refs/\w+/\w+|[^/]+))?/(.*)")
# Bytes in a request, for a file that is read from end to end. They double, since a run opens many files at once.
_FIRST_BLOCK, _BLOCK = 1 << 19, 1 << 22
_FOLDERS_LISTED_SINGLY = 8  # after that the whole repository is listed, at one call for a thousand files
_COMMIT_SECONDS = 300  # how long a process takes a branch to be at the commit where it found it


class HubPath(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    path: str

    @classmethod
    def of(cls, url: str) -> "HubPath | None":
        """Return the parts of a URL, unless it is of another kind, in a bucket, or inside an archive."""
        found = None if "::" in url else _URL.fullmatch(url)
        return cls(found[1] or "model", found[2], found[3] and unquote(found[3]), found[4]) if found else None

    @property
    def pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision or ""))


class Repository:
    """A repository at one commit."""

    def __init__(self, kind: str, name: str, commit: str) -> None:
        self._kind, self._name, self._commit = kind, name, commit
        self._listings: dict[tuple[str, bool], list[tuple[str, int]]] = {}

    @staticmethod
    def at(kind: str, name: str, revision: str | None) -> "Repository":
        return _repository(kind, name, _commit(kind, name, revision, time.monotonic() // _COMMIT_SECONDS))

    def matches(self, pattern: str) -> dict[str, int]:
        """Return the URL and the size of each file that a glob matches, by name."""
        start = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
        folder, deep = posixpath.dirname(start), bool(re.search(r"/|\*\*", pattern[len(start) :]))
        files, expression = self._listing(folder, deep), re.compile(glob_translate(pattern))
        near = takewhile(lambda file: file[0].startswith(start), islice(files, bisect_left(files, (start,)), None))
        root = f"hf://{'' if self._kind == 'model' else f'{self._kind}s/'}{self._name}@{self._commit}"
        return {f"{root}/{path}": size for path, size in near if expression.match(path)}

    @cached_property
    def configurations(self) -> dict[str, dict[str, Any]]:
        """The entries of `configs` in a dataset's card, by name."""
        from huggingface_hub import DatasetCard, hf_hub_download

        card = hf_hub_download(self._name, "README.md", repo_type=self._kind, revision=self._commit)
        return {entry["config_name"]: entry for entry in DatasetCard.load(card).data.get("configs") or ()}

    def _listing(self, folder: str, deep: bool) -> list[tuple[str, int]]:
        key = (folder, deep)
        if key not in self._listings and (
            len(self._listings) >= _FOLDERS_LISTED_SINGLY or ("", True) in self._listings
        ):
            key = ("", True)
        if key not in self._listings:
            stored = cached_bytes("downloads", [_endpoint(), self._name, self._commit, *key], partial(self._list, *key))
            self._listings[key] = sorted(map(tuple, json.loads(stored)))
        return self._listings[key]

    def _list(self, folder: str, deep: bool) -> bytes:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import EntryNotFoundError

        where = {"recursive": deep, "revision": self._commit, "repo_type": self._kind}
        try:
            entries: list[Any] = list(HfApi().list_repo_tree(self._name, folder or None, **where))  # type: ignore[arg-type]
        except EntryNotFoundError:
            entries = []
        return json.dumps([(entry.path, entry.size) for entry in entries if hasattr(entry, "size")]).encode()


_repository = lru_cache(16)(Repository)


@lru_cache(64)
def _commit(kind: str, name: str, revision: str | None, period: float) -> str:
    from huggingface_hub import HfApi

    only_the_commit: Any = ["sha"]  # and not the name of every file
    return str(HfApi().repo_info(name, repo_type=kind, revision=revision, expand=only_the_commit).sha)


def _endpoint() -> str:
    from huggingface_hub import constants

    return constants.ENDPOINT


def within_rate_limit(subject: str, work: Callable[[], Result]) -> Result:
    """Return the result of `work`, waiting whenever the Hub asks for that. Another failure is a `UserError`."""

    def attempt() -> Result:
        with as_user_error(subject):
            return work()

    return retried(attempt, only_if_asked=True)


class HubFile(SeekableFile):
    """A file at a commit. It is fetched in large blocks or, if it is read at `scattered` places, just as it is read."""

    def __init__(self, where: HubPath, size: int, scattered: bool) -> None:
        super().__init__(size)
        self._where, self._scattered, self._start, self._block = where, scattered, 0, b""

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size or not len(buffer):
            return 0
        if self._scattered:
            content = self._range(self.position, len(buffer))
        else:
            if not 0 <= self.position - self._start < len(self._block):
                size = min(max(_FIRST_BLOCK, 1 << self.position.bit_length() >> 1), _BLOCK)
                start = self.position // size * size
                self._start, self._block = start, self._range(start, size)
            content = self._block[self.position - self._start : self.position - self._start + len(buffer)]
        memoryview(buffer).cast("B")[: len(content)] = content
        self.position += len(content)
        return len(content)

    def _range(self, start: int, count: int) -> bytes:
        stop = min(start + count, self.size)
        return cached_bytes("downloads", [_endpoint(), *self._where, start, stop], partial(self._fetch, start, stop))

    def _fetch(self, start: int, stop: int) -> bytes:
        """The Hub's client waits out a 429 as its headers say."""
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        kind, name, commit, path = self._where
        url = hf_hub_url(name, path, repo_type=kind, revision=commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        response = http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(response)
        content = response.content if response.status_code == 206 else response.content[start:stop]
        if len(content) != stop - start:
            raise ConnectionError(f"the Hub sent {len(content):,} bytes of the {stop - start:,} that were asked for")
        return content
