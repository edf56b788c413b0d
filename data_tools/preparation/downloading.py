"""The download stage fetches whole shards. Under a budget it fetches a seeded choice of as few as the budget needs."""

import itertools
import logging
import posixpath
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import fsspec

from data_tools.preparation.outputs import Job, Result, write_documents
from data_tools.preparation.settings import AMOUNT_SETTINGS
from data_tools.preparation.workspace import Workspace
from open_llama.config.source_keys import Split
from open_llama.data.listing import listed_shards, remote_splits
from open_llama.data.records import Skipped
from open_llama.data.selection import with_copies
from open_llama.data.shards import Shard, confirmed_stamp
from open_llama.data.shuffling import hash64, permutation
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError, as_user_error, retried

logger = logging.getLogger("open_llama.download")

_THREADS = 8
# A shard is fetched beside earlier ones only if it is needed even when those hold this much more text than expected.
_MARGIN = 1.25
_CHOICE_SETTINGS = (
    *AMOUNT_SETTINGS,
    "training.seed",
)  # they decide which shards are fetched, but not what a shard holds


class Download:
    """The jobs that download one source."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name, self._data = workspace, name, workspace.config.data
        self._output = workspace.outputs["download"][name]
        self._splits = remote_splits(self._data.source(name))
        self._max_documents = self._data.sources[name].max_documents

    def listing(self) -> list[Job]:
        """Return the job that lists the shards. It pins the Hub's commit, so a later launch gets the same files."""
        return [self._output.job("list", self._list, _CHOICE_SETTINGS)]

    def measuring(self) -> list[Job]:
        """Return the job that measures the first shard, if the budget needs the source's size.

        That shard is kept whatever the amount, so fetching it early wastes nothing.
        """
        budget = self._workspace.config.corpus.budget
        if budget is None or self._name in budget.sizes or "train" not in self._splits:
            return []
        return [self._size_job("train", self._order[0])]

    def estimated_size(self) -> float:
        """Return the source's bytes of text, going by the first shard's ratio of text to stored bytes."""
        shards, first = self._shards["train"], self._order[0]
        scale = 1 if self._max_documents else sum(shard.size for shard in shards) / shards[first].size
        return self._size_job("train", first).run()["text_bytes"] * scale

    def fetching(self) -> list[Job]:
        return [self._output.job(split, partial(self._fetch, split)) for split in self._splits]

    def publish(self) -> None:
        results = {split: self._output.result(split) for split in self._splits}
        jobs: dict[str, list[str]] = {
            split: [self._shard_job(split, i).name for i in result["fetched"]] for split, result in results.items()
        }
        # A whole download serves any budget.
        ignores = _CHOICE_SETTINGS if all(result["whole"] for result in results.values()) else ()
        self._output.publish(jobs, {"source_bytes": self._output.result("keep")["source_bytes"]}, ignores)

    def _list(self, _: Path) -> Result:
        source = self._data.source(self._name)
        found = retried(lambda: {split: listed_shards(source, split) for split in self._splits})
        for split, shards in found.items():
            if not shards:
                raise UserError(f"data.sources.{self._name}: the source has no {split} documents")
        return {split: [shard.saved() for shard in shards] for split, shards in found.items()}

    @cached_property
    def _shards(self) -> dict[str, list[Shard]]:
        listed = self._output.result("list")
        return {split: [Shard.from_saved(shard) for shard in listed[split]] for split in self._splits}

    @cached_property
    def _order(self) -> list[int]:
        """Return the seeded order in which training shards are fetched.

        Under `max_documents` there is only one, which is cut from the beginning of the source.
        """
        count = 1 if self._max_documents else len(self._shards["train"])
        return permutation(count, hash64(self._workspace.config.seed, self._name, "download"))

    def _fetch(self, split: Split, _: Path) -> Result:
        if split == "validation":
            order = list(range(1 if self._max_documents else len(self._shards[split])))
            unit, need = "documents", self._data.max_validation_documents
        else:
            order, unit, need = self._order, "text_bytes", self._output.result("keep")["keep"]
        with ThreadPoolExecutor(_THREADS) as pool:
            if need is None or len(order) == 1:
                fetched = order
                list(pool.map(lambda index: self._shard_job(split, index).run(), order))
            else:
                fetched = self._fetch_enough(pool, split, order, unit, need)
        return {"fetched": sorted(fetched), "whole": split == "validation" or len(fetched) == len(order)}

    def _fetch_enough(
        self, pool: ThreadPoolExecutor, split: Split, order: Sequence[int], unit: str, need: float
    ) -> list[int]:
        """Fetch and return the shortest beginning of `order` that holds `need` documents or bytes of text."""
        sizes = [self._shards[split][index].size for index in order]
        count = have = 0
        while count < len(order):
            rate = _MARGIN * have / sum(sizes[:count]) if have else need
            expected = itertools.accumulate(sizes[count:-1], initial=0)
            wave = order[count : count + sum(have + rate * size < need for size in expected)]
            for result in pool.map(lambda index: self._size_job(split, index).run(), wave):
                count, have = count + 1, have + result[unit]
                if have >= need:
                    return list(order[:count])
        return list(order)

    def _shard_job(self, split: Split, index: int) -> Job:
        work = (
            partial(self._copy_first_documents, split)
            if self._max_documents
            else partial(self._copy_shard, split, index)
        )
        return self._output.job(f"{split}-{index:05}", work, _CHOICE_SETTINGS)

    def _size_job(self, split: Split, index: int) -> Job:
        def measure(_: Path) -> Result:
            job = self._shard_job(split, index)
            shards = [
                Shard.from_saved(shard | {"url": str(job.folder / shard["url"])}) for shard in job.run()["shards"]
            ]
            documents = text_bytes = 0
            for text, times in self._workspace.downloaded(self._name, split, shards).counted_texts(Skipped()):
                documents, text_bytes = documents + times, text_bytes + len(text.encode()) * times
            return {"documents": documents, "text_bytes": text_bytes}

        return self._output.job(f"{split}-{index:05}-size", measure, _CHOICE_SETTINGS)

    def _copy_first_documents(self, split: Split, folder: Path) -> Result:
        """Write the split's first documents as one shard. They are streamed, because a shard may be gigabytes."""
        texts = TextSource.of(self._data.source(self._name), self._shards[split], split)
        count = self._max_documents if split == "train" else self._data.max_validation_documents
        return write_documents(folder, 0, with_copies(itertools.islice(texts.counted_texts(Skipped()), count), folder))

    def _copy_shard(self, split: Split, index: int, folder: Path) -> Result:
        shard = self._shards[split][index]
        # The index keeps the order, and files of one name in several folders apart.
        name = f"{index:05}-" + re.sub(r"[^\w.-]", "_", posixpath.basename(shard.url.partition("::")[0]))[-100:]
        retried(partial(_copy, shard.url, folder / name))
        retried(partial(confirmed_stamp, shard))  # if the file changed meanwhile, the copy may mix two versions
        logger.info("download %s: %s (%.1f MB)", self._name, name, shard.size / 1e6)
        return {"shards": [replace(shard, url=name, size=(folder / name).stat().st_size).saved()]}


def _copy(url: str, path: Path) -> None:
    from huggingface_hub import HfFileSystem, hf_hub_download

    with as_user_error(f"cannot download {url}"):
        if url.startswith("hf://") and not url.startswith("hf://buckets/"):
            file: Any = HfFileSystem().resolve_path(url)
            scratch = path.with_name("hub")
            where = {"repo_type": file.repo_type, "revision": file.revision, "local_dir": scratch}
            Path(hf_hub_download(file.repo_id, file.path_in_repo, **where)).replace(path)
            shutil.rmtree(scratch)
        else:
            with fsspec.open(url, "rb", expand=False) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, 1 << 22)
