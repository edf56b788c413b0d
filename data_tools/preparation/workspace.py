"""A corpus config bound to its folder: the stages that each source goes through, and the text that each stage reads."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from data_tools.preparation.config import STAGES, CorpusConfig, Stage
from data_tools.preparation.outputs import Output, stored_shards
from data_tools.preparation.settings import stage_settings
from open_llama.config.schema import Data
from open_llama.config.source_keys import Reading, Split
from open_llama.data.listing import remote_splits
from open_llama.data.records import Skipped
from open_llama.data.shards import Shard
from open_llama.data.sources import text_of, training_text
from open_llama.data.streams import Stream
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError

FOLDERS = {"download": "download", "sample": "sample", "tokenize": "tokens"}


@dataclass(frozen=True)
class Workspace:
    """The state of a corpus at the start of a launch. Every task gets a pickle of it."""

    config: CorpusConfig
    local: dict[str, dict[str, TextSource]]  # by source and split: files that need no download
    outputs: dict[Stage, dict[str, Output]]  # by stage and source
    todo: dict[Stage, list[str]]  # unfinished sources, fixed at the launch so that all tasks list the same jobs
    dry_run: bool = False

    @classmethod
    def open(cls, config: CorpusConfig, last: Stage, dry_run: bool = False) -> "Workspace":
        """Find what is left to do up to the stage `last`. Settings that do not fit the folder's content are refused."""
        workspace = cls(config, {}, {stage: {} for stage in STAGES}, {stage: [] for stage in STAGES}, dry_run)
        for name in config.data.sources:
            remote = remote_splits(config.data.source(name))
            used = {"download": bool(remote), "sample": config.corpus.sample}
            stages = [stage for stage in STAGES if used.get(stage, last == "tokenize")]
            asked = [stage for stage in stages if STAGES.index(stage) <= STAGES.index(last)]
            # Earlier folders, and the user's own files, may be removed once a later stage has what it needs.
            finished = [stage for stage in asked if (config.root / FOLDERS[stage] / name).exists()]
            try:
                workspace.local[name] = _local_texts(config.data, name)
            except UserError:
                if finished in ([], ["download"]):
                    raise
            shards = {split: texts.shards for split, texts in workspace.local.get(name, {}).items()}
            for stage in stages:
                settings = stage_settings(config, name, stage, remote, shards)
                workspace.outputs[stage][name] = Output(config.root, FOLDERS[stage], name, settings)
            for stage in asked[asked.index(finished[-1]) + 1 if finished else 0 :]:
                workspace.todo[stage].append(name)
        workspace.check()
        return workspace

    def with_tokenizer(self, identity: str) -> "Workspace":
        """Return a copy whose token folders also depend on the tokenizer that `identity` stands for."""
        tokens = {
            name: replace(output, settings=output.settings.plus({"tokenizer": identity}))
            for name, output in self.outputs["tokenize"].items()
        }
        workspace = replace(self, outputs=self.outputs | {"tokenize": tokens})
        workspace.check()
        return workspace

    def check(self) -> None:
        for outputs in self.outputs.values():
            for output in outputs.values():
                output.check()

    def original(self, name: str, split: Split) -> TextSource | None:
        """Return a split's documents as a streaming run would read them, but from the user's files or the download."""
        data = self.config.data
        if split == "validation" and data.source(name).validation.holdout:
            texts = self.training(name)  # read whole, it gives what its copy would, and needs no room in the cache
            return replace(texts, held_out=True, stream=None if texts.is_read_whole else texts.stream)
        if split not in remote_splits(data.source(name)):
            return self.local[name].get(split)
        return self.downloaded(name, split, stored_shards(self.outputs["download"][name].folder / split))

    def training(self, name: str) -> TextSource:
        return self.original(name, "train") or TextSource(name, ())

    def validation_documents(self, name: str) -> Iterator[str]:
        texts = self.original(name, "validation") or TextSource(name, ())
        count = self.config.data.max_validation_documents
        return itertools.islice(texts.scored_documents(count) if texts.shards else (), count)

    def downloaded(self, name: str, split: Split, shards: list[Shard]) -> TextSource:
        """Return the documents in downloaded shards. Under `max_documents` the shards are in our own format."""
        source = self.config.data.source(name)
        texts = self._written(name, shards) if source.keys.max_documents else TextSource.of(source, shards, split)
        return replace(texts, holdout=source.validation.holdout or 0) if split == "train" else texts

    def sampled(self, name: str, split: str) -> TextSource:
        texts = self._written(name, stored_shards(self.outputs["sample"][name].folder / split))
        return replace(texts, stream=texts.stream and Stream(remote=False))  # it is shuffled, so it needs no copy

    def _written(self, name: str, shards: list[Shard]) -> TextSource:
        """Return the documents in shards that `write_documents` made."""
        source = self.config.data.source(name)
        texts = TextSource(name, tuple(shards), Reading(train_on=source.keys.train_on), source.skip_bad_rows)
        return texts.cached_if_small(source.max_cached_bytes)

    def final_texts(self, name: str) -> TextSource:
        """Return the training documents that are tokenized: the sample, or all if the corpus is not sampled."""
        return self.sampled(name, "train") if self.config.corpus.sample else self.training(name)

    def shard_groups(self, texts: TextSource) -> Iterator[range]:
        """Yield the indices of the neighbouring shards that one job reads, about `shard_size` bytes of text.

        A compressed byte is taken to hold four bytes of text.
        """
        first = size = 0
        for index, shard in enumerate(texts.shards, 1):
            size += shard.size
            if size * 4 >= self.config.corpus.shard_size or index == len(texts.shards):
                yield range(first, index)
                first, size = index, 0


def _local_texts(data: Data, name: str) -> dict[str, TextSource]:
    """Return the source's splits that need no download, after reading one document of each."""
    source, found = data.source(name), {}
    if "train" not in remote_splits(source):
        found["train"] = training_text(source)
    if "validation" not in remote_splits(source) and source.kind("validation"):
        found["validation"] = text_of(source, "validation")
    for split, texts in found.items():  # a wrong text_field or encoding shows before any job is submitted
        if next(replace(texts, holdout=0).in_order(skipped := Skipped(quiet=True)), None) is None:
            raise UserError(f"data.sources.{name}: the source has no {split} documents; {skipped}")
    return {split: texts.with_checksums() for split, texts in found.items()}
