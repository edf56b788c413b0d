"""What one stage makes of one source, as jobs that each appear whole or not at all.

A job fills a folder under `unfinished/` and is done once that folder has its final name. When all jobs are done, their
files are gathered and published as the output's folder. Each folder records the settings that it depends on.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock

from data_tools.preparation.settings import Settings
from open_llama.credentials import has_credentials
from open_llama.data.fields import as_record
from open_llama.data.shards import Shard
from open_llama.data.token_folder import FileRecord, Manifest
from open_llama.errors import UserError, as_user_error
from open_llama.storage import publish_folder, read_versioned, whole_folder, write_versioned

Result = dict[str, Any]  # what a job returns, which is stored as JSON beside its files
SETTINGS_FILE = "settings.json"
UNFINISHED = "unfinished"
_VERSION = 1


@dataclass(frozen=True)
class Output:
    """The folder that one stage makes of one source, and the jobs that lead to it."""

    root: Path
    stage_folder: str
    name: str  # of the source
    settings: Settings = field(repr=False)

    @property
    def folder(self) -> Path:
        return self.root / self.stage_folder / self.name

    @property
    def work(self) -> Path:
        """Return the folder that holds the jobs until the output is published."""
        return self.root / UNFINISHED / self.stage_folder / self.name

    @property
    def finished(self) -> bool:
        return self.folder.exists()

    def check(self) -> None:
        """Refuse what an earlier launch made with other settings, and a finished folder that is no longer whole."""
        try:
            for job in self.work.glob(f"[!.]*/{SETTINGS_FILE}"):
                self._read(job.parent)
        except (UserError, OSError):
            if not self.finished:  # otherwise a second copy of the command has just removed the jobs
                raise
        if not self.finished:
            return
        if not (self.folder / SETTINGS_FILE).exists():
            raise UserError(f"corpus.output_dir: {self.folder} is in the way; move it, or choose another folder")
        for split in self.summary()["splits"]:
            try:
                Manifest.load(self.folder / split)
            except UserError as error:
                raise UserError(f"{error}; remove {self.folder} to have it made again") from None
        self._remove_jobs()

    def summary(self) -> Result:
        """Return the summary that the finished output was published with."""
        return self._read(self.folder)

    def result(self, job: str) -> Result:
        return self._read(self.work / job)

    def job(self, name: str, fill: Callable[[Path], Result], ignores: tuple[str, ...] = ()) -> "Job":
        return Job(self, name, fill, ignores)

    def publish(
        self,
        splits: Mapping[str, Sequence[str]],
        summary: Result,
        ignores: tuple[str, ...] = (),
        manifest: Result | None = None,
    ) -> None:
        """Gather the files of the jobs that `splits` names into a folder for each split, and publish the output.

        `manifest` has fields for the manifest of every split. After a kill, the next call goes on where this one
        stopped.
        """
        with locked(self.root, f"{self.stage_folder}-{self.name}"), as_user_error(f"cannot write {self.folder}"):
            if not self.finished:
                gathered = self.work / ".gathered"
                results = {split: {job: self.result(job) for job in jobs} for split, jobs in splits.items()}
                filled = {split: each for split, each in results.items() if any(r["files"] for r in each.values())}
                if "train" not in filled:
                    raise UserError(f"data.sources.{self.name}: the source has no documents to train on")
                for split, each in filled.items():
                    self._gather(each, gathered / split, dict(manifest or {}))
                self._write(gathered, {**summary, "splits": list(filled)}, ignores)
                publish_folder(gathered, self.folder)
            self._remove_jobs()

    def _gather(self, results: Mapping[str, Result], folder: Path, fields: Result) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = {}
        for job, result in results.items():
            for name, record in result["files"].items():
                files[name] = FileRecord(**record)
                if (self.work / job / name).exists():  # otherwise it was moved before a kill
                    (self.work / job / name).replace(folder / name)
        for key in ("documents", "text_bytes", "tokens"):
            if all(key in result for result in results.values()):
                fields[key] = sum(result[key] for result in results.values())
        shards = tuple(Shard.from_saved(shard) for result in results.values() for shard in result.get("shards", ()))
        for leftover in {path.name for path in folder.iterdir()} - files.keys():
            (folder / leftover).unlink()
        Manifest(**fields, shards=shards, files=files).save(folder)
        Manifest.load(folder)  # checks that every file is there

    def _remove_jobs(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        for folder in (self.work.parent, self.work.parent.parent):
            with suppress(OSError):  # other outputs are still unfinished
                folder.rmdir()

    def _write(self, folder: Path, result: Result, ignores: tuple[str, ...]) -> None:
        write_versioned(folder / SETTINGS_FILE, _VERSION, {"settings": self.settings.without(ignores), **result})

    def _read(self, folder: Path) -> Result:
        """Return the result that is stored in `folder`, unless it was made with other settings."""
        result = read_versioned(folder / SETTINGS_FILE, _VERSION)
        stored = result.pop("settings")
        for setting, (key, before, now) in self.settings.changes_from(stored).items():
            # What was made without meeting a bad row is the same with skipping turned on.
            # A stored URL with credentials has to change, because a config can no longer hold them.
            if (key, before) != ("data.skip_bad_rows", False) and not has_credentials(stored.get(setting)):
                made = self.folder if self.finished else self.work
                raise UserError(
                    f"{key}: is {_shown(now)}, and was {_shown(before)} for {made}; "
                    "restore it, choose another corpus.output_dir, or remove that folder to have it made again"
                )
        return result


@dataclass(frozen=True)
class Job:
    """A piece of an output's work, which one process does and which is never repeated once it is done."""

    output: Output
    name: str
    fill: Callable[[Path], Result]  # writes the job's files into the folder that it is given
    ignores: tuple[str, ...]  # prefixes of the settings that it does not depend on

    @property
    def folder(self) -> Path:
        return self.output.work / self.name

    @property
    def done(self) -> bool:
        return self.folder.exists() or self.output.finished  # in this order, since publishing removes the job

    def run(self) -> Result:
        """Do the job unless it is done, and return its result. A second process waits for the first."""
        output = self.output
        with locked(output.root, f"{output.stage_folder}-{output.name}-{self.name}"):
            if not self.done:
                with whole_folder(self.folder, staged=self.folder.with_name(f".{self.name}")) as staged:
                    self._fill_and_record(staged)
        return output.result(self.name)

    def _fill_and_record(self, staged: Path) -> None:
        try:
            result = self.fill(staged)
            files = {path.name: asdict(FileRecord.of(path)) for path in sorted(staged.iterdir())}
        except OSError as error:
            reason = error.strerror or error
            raise UserError(f"cannot write {self.folder}: {reason}; the same command continues") from error
        self.output._write(staged, {**result, "files": files}, self.ignores)


@contextmanager
def locked(root: Path, name: str) -> Iterator[None]:
    """Hold the lock `name` of the corpus in `root`. The system releases it if the process dies."""
    lock = FileLock(root / "logs" / "locks" / name, fallback_to_soft=False)
    with as_user_error(f"corpus.output_dir: cannot lock a file in {root}"):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def stored_shards(folder: Path) -> list[Shard]:
    """Return the text files in the folder of a finished split, or none if the split has no folder."""
    shards = Manifest.load(folder).shards if folder.exists() else ()
    return [replace(shard, url=str(folder / shard.url)) for shard in shards]


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)[:200]


def write_documents(folder: Path, number: int, texts: Iterable[str]) -> Result:
    """Write documents as one shard of JSON Lines in zstd, and return its counts. No documents leave no file."""
    path, documents, text_bytes = folder / f"{number:05}.jsonl.zst", 0, 0
    with path.open("wb") as raw, fsspec.compression.compr["zstd"](raw, mode="wb") as file:
        for text in texts:
            file.write(json.dumps(as_record(text), ensure_ascii=False).encode() + b"\n")
            documents += 1
            text_bytes += len(text.encode())
    shards = [Shard(path.name, path.stat().st_size, "json", "zstd").saved()] if documents else []
    if not documents:
        path.unlink()
    return {"documents": documents, "text_bytes": text_bytes, "shards": shards}
