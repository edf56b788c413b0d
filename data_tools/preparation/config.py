"""A corpus config: a run config whose sources are text, with a `corpus` section. docs/corpus.md is the reference."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, model_validator

from open_llama.config.loading import config_from, read_yaml
from open_llama.config.schema import Config, Count, Name, Section, Weight
from open_llama.errors import UserError, unknown_key

Stage = Literal["download", "sample", "tokenize"]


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


def _one_line(value: str) -> str:
    if not value.isprintable() or "::" in value or "://" in value:
        raise ValueError("expected a local folder, with no control characters in its name")
    return value


Bytes = Annotated[ByteSize, BeforeValidator(_with_unit)]
SomeBytes = Annotated[Bytes, Field(gt=0)]
SlurmWord = Annotated[str, AfterValidator(_slurm_word)]


class Budget(Section):
    total: SomeBytes
    alpha: Weight
    min: Bytes | None = None
    max: SomeBytes | None = None
    rule: Literal["clip", "bigscience"] = "clip"
    sizes: dict[Name, SomeBytes] = Field(default_factory=dict)  # by source; measured when absent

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
    download: Resources = Resources()
    sample: Resources = Resources()
    tokenize: Resources = Resources()

    def of(self, stage: Stage) -> Resources:
        return self.model_copy(update=getattr(self, stage).model_dump(exclude_unset=True))


class Corpus(Section):
    output_dir: Annotated[Name, AfterValidator(_one_line)]
    budget: Budget | None = None
    keep: dict[Name, SomeBytes] = Field(default_factory=dict)  # by source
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
            if source.tokens or self.data.validation_of(name).tokens:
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
        """Sizes that were given are those of the whole sources, so a budget cannot be kept."""
        if self.corpus.budget:
            raise UserError("--max-documents: does not go with a budget; add corpus.budget=null")
        sources = {
            name: source.model_copy(update={"max_documents": min(count, source.max_documents or count)})
            for name, source in self.data.sources.items()
        }
        return self.model_copy(update={"data": self.data.model_copy(update={"sources": sources})})


def load_corpus_config(path: Path | None, overrides: Sequence[str]) -> CorpusConfig:
    return config_from(CorpusConfig, {"corpus": {}} | (read_yaml(path) if path else {}), overrides)
