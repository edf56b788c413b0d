"""A corpus config is a run config with text sources and a `corpus` section. docs/config.md is the reference."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, model_validator

from open_llama.base_model import tokenizer_choice
from open_llama.config.loading import read_yaml, validated
from open_llama.config.schema import Config, Count, Name, Section, Weight
from open_llama.errors import UserError, unknown_key
from open_llama.run_config import config_from

Stage = Literal["download", "sample", "tokenize"]
STAGES: tuple[Stage, ...] = ("download", "sample", "tokenize")
DRY_RUN_FOLDER = "rehearsal"
_DRY_RUN_DOCUMENTS = 2000
_DRY_RUN_MODEL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def _with_unit(value: Any) -> Any:
    if not (isinstance(value, str) and re.fullmatch(r"[\d.]+ ?([kKMGTP]i?)?B", value)):
        raise ValueError("give bytes with a unit, such as 576GB or 20MB")
    return value


def _slurm_word(value: str) -> str:
    if not re.fullmatch(r"[\w.,:@+][\w.,:@+-]*", value, re.ASCII):
        raise ValueError("may hold only letters, digits and . , : @ + - _")
    return value


def _duration(value: str) -> str:
    if not re.fullmatch(r"(\d+-)?\d+:\d\d:\d\d", value, re.ASCII):
        raise ValueError("expected HH:MM:SS or D-HH:MM:SS")
    return value


def _local_folder(value: str) -> str:
    if not value.isprintable() or "::" in value or "://" in value:
        raise ValueError("expected a local folder, with no control characters in its name")
    return value


Bytes = Annotated[ByteSize, BeforeValidator(_with_unit)]
PositiveBytes = Annotated[Bytes, Field(gt=0)]
SlurmWord = Annotated[str, AfterValidator(_slurm_word)]


class Budget(Section):
    total: PositiveBytes
    alpha: Weight
    min: Bytes | None = None
    max: PositiveBytes | None = None
    rule: Literal["clip", "bigscience"] = "clip"
    sizes: dict[Name, PositiveBytes] = Field(default_factory=dict)  # by source; measured when absent

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min and self.max and self.min > self.max:
            raise ValueError("min is above max")
        return self


class Resources(Section):
    tasks: Annotated[Count, Field(le=1000)] | None = None  # at one time; 1,001 is Slurm's usual limit for an array
    cpus_per_task: Count = 1
    mem_per_cpu_gb: Count = 2
    time: Annotated[str, AfterValidator(_duration)] | None = None
    partition: SlurmWord | None = None
    account: SlurmWord | None = None
    qos: SlurmWord | None = None

    @property
    def seconds(self) -> int | None:
        parts = reversed(re.split("[-:]", self.time)) if self.time else ()
        return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)) or None


class Jobs(Resources):
    """The resources of all stages, and under a stage's name those in which it differs."""

    download: Resources = Resources()
    sample: Resources = Resources()
    tokenize: Resources = Resources()

    def of(self, stage: Stage) -> Resources:
        return self.model_copy(update=getattr(self, stage).model_dump(exclude_unset=True))


class Corpus(Section):
    output_dir: Annotated[Name, AfterValidator(_local_folder)]
    budget: Budget | None = None
    keep: dict[Name, PositiveBytes] = Field(default_factory=dict)  # by source
    sample: bool = True
    shard_size: Annotated[Bytes, Field(ge=1000)] = ByteSize(256_000_000)
    executor: Literal["local", "slurm", "ray"] = "local"
    jobs: Jobs = Jobs()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.budget and self.keep:
            raise ValueError("give budget or keep, not both")
        if (self.budget or self.keep) and not self.sample:
            raise ValueError("budget and keep need the sample stage, which sample: false leaves out")
        return self


class CorpusConfig(Config):
    corpus: Corpus

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        sources, corpus = self.data.sources, self.corpus
        for name, source in sources.items():
            if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
                raise ValueError(f"data.sources.{name}: the name of a folder here; use letters, digits and . + - _")
            if source.tokens or self.data.source(name).validation.tokens:
                raise ValueError(f"data.sources.{name}: is tokenized already; add it to the run config afterwards")
        for key, names in (("keep", corpus.keep), ("budget.sizes", corpus.budget.sizes if corpus.budget else {})):
            for name in names:
                if name not in sources:
                    raise ValueError(unknown_key(f"corpus.{key}", name, sources))
        return self

    @property
    def root(self) -> Path:
        return Path(self.corpus.output_dir).expanduser().absolute()

    def with_max_documents(self, count: int) -> Self:
        """Return a copy that reads only the first `count` documents of each source.

        A budget is refused, because the sizes that it was given are those of the whole sources.
        """
        if self.corpus.budget:
            raise UserError("--max-documents: does not go with a budget; add corpus.budget=null")
        sources = {
            name: source.model_copy(update={"max_documents": min(count, source.max_documents or count)})
            for name, source in self.data.sources.items()
        }
        return self.model_copy(update={"data": self.data.model_copy(update={"sources": sources})})


def load_corpus_config(path: Path | None, overrides: Sequence[str]) -> CorpusConfig:
    return config_from(CorpusConfig, {"corpus": {}} | (read_yaml(path) if path else {}), overrides)


def dry_run_config(config: CorpusConfig) -> CorpusConfig:
    """Return a tiny version of `config`, to try its data, tokenizer and executor before the real run.

    It has the first documents of two languages, the smallest if sizes are given. Its budget keeps half of each.
    """
    data, corpus, root = config.data, config.corpus, config.root / DRY_RUN_FOLDER
    sizes = corpus.budget.sizes if corpus.budget else corpus.keep
    by_language = {data.language_of(name): name for name in reversed(data.sources)}
    first_sources = [name for name in data.sources if name in by_language.values()]
    chosen = sorted(first_sources, key=lambda name: sizes.get(name, math.inf))
    sources = {
        name: data.sources[name].model_dump(mode="json", exclude_unset=True, exclude={"weight", "size"})
        | {"max_documents": min(_DRY_RUN_DOCUMENTS, data.sources[name].max_documents or math.inf)}
        | {"validation": data.source(name).validation.model_dump(mode="json", exclude_none=True)}
        for name in chosen[:2]
    }
    jobs: dict[str, Any] = corpus.jobs.model_dump(mode="json", exclude_unset=True) | {"tasks": 2}
    for stage in STAGES:
        jobs.get(stage, {}).pop("tasks", None)
    tree = config.model_dump(mode="json", exclude_unset=True, include={"tokenizer", "trust_remote_code"})
    if config.tokenizer is None or isinstance(config.model, str):
        tree["tokenizer"] = tokenizer_choice(config)[1]
    tree["model"] = {"config": {"model_type": "llama", "tie_word_embeddings": True, **_DRY_RUN_MODEL}}
    tree["data"] = {"seq_length": 128, "global_batch_size": 8, "max_validation_documents": 10, "sources": sources}
    tree["data"] |= {"skip_bad_rows": data.skip_bad_rows, "language_tokens": data.language_tokens}
    tree["corpus"] = {"output_dir": str(root), "executor": corpus.executor, "sample": corpus.sample, "jobs": jobs}
    tree["corpus"] |= {"shard_size": "1MB"} | ({"budget": {"total": "1GB", "alpha": 1}} if corpus.sample else {})
    training = {"output_dir": str(root / "run"), "max_steps": 10, "eval_steps": 10, "seed": config.seed}
    return validated(CorpusConfig, tree | {"training": training})
