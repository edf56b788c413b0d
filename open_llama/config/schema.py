"""The schema of a run config, without the keys of a source and of a mixture. docs/config.md is the users' reference."""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from open_llama.config.source_keys import SourceConfig, SourceKeys, Templates, Validation
from open_llama.config.training_fields import Training
from open_llama.console import listed
from open_llama.errors import UserError, unknown_key
from open_llama.mixture.policies import POLICIES, ConfiguredStage, Mixture
from open_llama.mixture.schedule import largest_divisor
from open_llama.sections import Count, Duration, Globs, Name, Packing, Section, Step, StepOrFraction, Weight

SOURCE = "source_"  # stands before the name of a source where a key of the metrics has that of a language


class Stage(Section):
    """One entry of `data.stages`."""

    start_step: StepOrFraction
    weights: dict[Name, Weight] | None = None  # by language
    mixture: Mixture | None = None
    sources: dict[Name, Weight] | None = None  # new weights, by source or by the entry that has `{lang}`

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weights is not None and self.mixture:
            raise ValueError("give weights or mixture, not both")
        if self.weights is None and not (self.mixture or self.sources):
            raise ValueError("give weights, mixture or sources")
        return self


class DocumentTokenKeys(Section):
    """`data.document_tokens`."""

    start: Name | None = None
    end: Name | None = None


class Data(Section):
    """The `data` section."""

    sources: Annotated[dict[Name, SourceKeys], Field(min_length=1)]
    seq_length: Annotated[Count, Field(ge=2)] = 1024
    global_batch_size: Count | None = None
    packing: Packing = "concat"
    mixture: Mixture = Mixture()
    stages: list[Stage] = Field(default_factory=list)
    languages: list[Name] | None = None
    language_tokens: bool = False
    document_tokens: DocumentTokenKeys | None = None
    validation: Validation | None = None  # for sources with none of their own
    max_validation_documents: Count | None = 1000  # per language
    skip_bad_rows: bool = False
    lanes: Count | None = None
    max_cached_bytes: Step | None = None  # of a source as it is stored. A larger one is streamed.

    def language_of(self, name: str) -> str:
        return self.sources[name].lang or name

    def sources_called(self, name: str) -> list[str]:
        """Return the source of this name, or else the sources of this language or of this entry with `{lang}`."""
        if name in self.sources:
            return [name]
        return [each for each, keys in self.sources.items() if name == keys.lang or each == f"{name}.{keys.lang}"]

    def source(self, name: str) -> SourceConfig:
        """Return all that this config says about one source."""
        validation = self.sources[name].validation or self.validation or Validation(holdout=0)
        shared = self.skip_bad_rows, self.max_cached_bytes, len(self.sources)
        return SourceConfig(name, self.sources[name], validation, *shared)

    @property
    def source_languages(self) -> list[str]:
        """The languages that have a source, in order of first appearance."""
        return list(dict.fromkeys(map(self.language_of, self.sources)))

    @property
    def language_of_sources(self) -> dict[str, str]:
        return {name: self.language_of(name) for name in self.sources}

    @property
    def configured_stages(self) -> list[ConfiguredStage]:
        """Every stage of the run. The first one is `data.mixture`, unless one of `data.stages` starts at step 0.

        Their steps mean nothing until `resolve` has replaced any fractions.
        """
        languages, weights = self.language_of_sources, {name: source.weight for name, source in self.sources.items()}
        mixture, weighted = self.mixture, any(weights.values())
        stages = [ConfiguredStage("data.mixture", 0, mixture, languages, weights, weighted, mixture.max_epochs)]
        for index, stage in enumerate(self.stages):
            now = replace(stages[-1], start_step=math.ceil(stage.start_step))
            if stage.mixture or stage.weights is not None:
                key, mixture = (
                    f"data.stages.{index}{'.mixture' if stage.mixture else ''}",
                    stage.mixture or Mixture(weights=stage.weights),
                )
                now = replace(now, key=key, mixture=mixture, cap=mixture.max_epochs or now.cap)
            # The weight of one source holds over that of its entry.
            given = sorted((stage.sources or {}).items(), key=lambda item: item[0] in self.sources)
            weights = weights | {source: weight for name, weight in given for source in self.sources_called(name)}
            stages.append(replace(now, source_weights=weights))
        return stages[bool(self.stages and self.stages[0].start_step == 0) :]

    def policy_of(self, mixture: Mixture) -> str:
        return replace(self.configured_stages[0], mixture=mixture).policy

    @model_validator(mode="after")
    def _check_languages(self) -> Self:
        present = self.source_languages
        if "macro" in present:
            raise ValueError("data.sources: a language named macro would collide with eval_macro_loss")
        if self.languages is not None:
            if len(set(self.languages)) < len(self.languages):
                raise ValueError("data.languages: a language is listed twice")
            if missing := [lang for lang in present if lang not in self.languages]:
                raise ValueError(f"data.languages: lacks {', '.join(missing)}")
        for name in (name for name in self.sources if SOURCE + name in present):
            raise ValueError(f"data.sources: a language named {SOURCE}{name} would collide with the scores of {name}")
        for name, source in self.sources.items():
            if self.source(name).validation.split and source.path is None:
                raise ValueError(
                    f"data.sources.{name}: validation.split needs a source with path; use files or holdout"
                )
        return self

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        starts = itertools.pairwise(stage.start_step for stage in self.stages)
        if any(type(one) is type(following) and one >= following for one, following in starts):
            raise ValueError("data.stages: each start_step must be above the one before")
        for index, name in ((index, name) for index, each in enumerate(self.stages) for name in each.sources or ()):
            if not self.sources_called(name):
                entries = (each.removesuffix(f".{self.language_of(each)}") for each in self.sources)
                raise ValueError(
                    unknown_key(f"data.stages.{index}.sources", name, [*dict.fromkeys(entries), *self.sources])
                )
        for stage in self.configured_stages:
            POLICIES[stage.policy].check(stage)
        return self


class FromScratch(Section):
    config: Name | dict[str, Any]  # a name or folder, or the fields themselves


class TokenizerTraining(Section):
    vocab_size: Annotated[Count, Field(gt=258)] = 32768  # 256 bytes, BOS and EOS come first
    max_bytes: Count = 200_000_000  # of text drawn from the mixture
    parity: Name | None = None  # parallel text, with `{lang}`, that is to cost the same in each language


class TrainedTokenizer(Section):
    train: TokenizerTraining


class Lora(BaseModel):
    """The `lora` section. Any other key is a field of peft's `LoraConfig`, which `model.lora` checks."""

    model_config = ConfigDict(extra="allow", frozen=True)

    target_modules: Name | list[Name] = "all-linear"
    rows_only_steps: Step = 0
    quantize: Literal["nf4"] | None = None


class Teacher(Section):
    """The `teacher` section."""

    model: Name | None = None  # by default the one that the run began with
    weight: Annotated[Weight, Field(le=1)] = 0.9
    sources: Globs | None = None  # by default all


class Task(Section):
    """One entry of `tasks`."""

    lm_eval: Name | None = None  # the name of a task of lm-evaluation-harness, or the path of its YAML
    files: Globs | None = None
    lang: Name
    max_items: Count | None = None
    context: Templates | None = None  # with the next, it makes items to translate of any records
    reference: Templates | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("lm_eval", "files")
        if bool(self.context) != bool(self.reference) or (self.context and self.lm_eval):
            raise ValueError("context and reference need each other, and files")
        return self


Prompts = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Config(Section):
    """A validated run config, as `load_config` returns it. Its attributes are the keys in docs/config.md."""

    model: Name | FromScratch | None = None
    config_overrides: dict[str, Any] | None = None  # fields of the model's config
    tokenizer: Name | TrainedTokenizer | None = None
    trust_remote_code: bool = False
    attn_implementation: Name | None = None  # as transformers names it
    time_limit: Duration | None = None  # of one launch
    data: Data
    training: Training = Field(default_factory=Training)
    lora: Lora | None = None
    teacher: Teacher | None = None
    branch_from: Name | None = None  # a checkpoint of another run
    tasks: dict[Name, Task] | None = None
    samples: dict[Name, Prompts] | None = None  # by language
    # For each source that `{lang}` has found by itself, which is without `languages`, the entry that it came from.
    matched_by: dict[str, str] = Field(default_factory=dict, exclude=True)

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        for name in (self.teacher and self.teacher.sources) or ():
            if not self.data.sources_called(name):
                raise ValueError(f"teacher.sources: there is no source {name}, only {listed(list(self.data.sources))}")
        return self

    @property
    def seed(self) -> int:
        return self.training.seed

    @property
    def output_dir(self) -> str:
        return self.training.output_dir

    @property
    def branch_step(self) -> int:
        """The step at which a run left its parent, or 0 if it is no branch."""
        return int(Path(self.branch_from).name.rpartition("-")[2]) if self.branch_from else 0

    @property
    def teacher_name(self) -> str:
        return str((self.teacher and self.teacher.model) or self.model)

    @property
    def teacher_weights(self) -> dict[str, float]:
        """The weight of the teacher in the loss of each source that has it."""
        if not (self.teacher and self.teacher.weight):
            return {}
        names = self.teacher.sources or self.data.sources
        return {source: self.teacher.weight for name in names for source in self.data.sources_called(name)}

    def regularisation(self, by_default: bool = True) -> dict[str, float]:
        """Return for each source the factor of its regularisation, should it be repeated. A teacher replaces some."""
        asked, taught = self.training.repeat_regularization, self.teacher_weights
        factors = {name: 1 - taught.get(name, 0) for name in self.data.sources}
        return {name: each for name, each in factors.items() if each and (by_default if asked is None else asked)}

    def late_matches(self, known: Collection[str]) -> list[str]:
        """Return the sources that are not `known` to a run, but were found by the same entry as one that is."""
        begun = {entry for name, entry in self.matched_by.items() if name in known}
        return [name for name, entry in self.matched_by.items() if name not in known and entry in begun]


AnyConfig = TypeVar("AnyConfig", bound=Config)


def with_data(config: AnyConfig, **keys: object) -> AnyConfig:
    """Return the config with these keys of its `data` section replaced, unchecked."""
    return config.replaced(data=config.data.replaced(**keys))


def with_training(config: AnyConfig, **keys: object) -> AnyConfig:
    """Return the config with these keys of its `training` section replaced, unchecked."""
    return config.replaced(training=config.training | keys)


def global_batch_size(config: Config, ranks: int) -> int:
    """Return the rows in one step of a new run. Only a config that does not state them makes them depend on ranks."""
    per_rank = config.training.per_device_train_batch_size * config.training.gradient_accumulation_steps
    return config.data.global_batch_size or per_rank * ranks


def lane_count(config: Config, batch_size: int, most: int | None = None) -> int:
    """Return the limit on a stream's lanes. By default it is the batch, or its largest divisor up to `most`."""
    lanes = config.data.lanes or largest_divisor(batch_size, most or batch_size)
    if batch_size % lanes:
        raise UserError(f"data.lanes: {lanes} does not divide the global batch of {batch_size} rows")
    return lanes


def micro_batches(config: Config, batch_size: int, ranks: int) -> tuple[int, int]:
    """Return the rows in a micro-batch, and the micro-batches in a step. The configured device batch is a maximum."""
    if batch_size % ranks:
        raise UserError(f"data.global_batch_size: {ranks} ranks cannot share {batch_size} rows equally")
    rows, training = batch_size // ranks, config.training
    limit = rows // training.gradient_accumulation_steps
    if "per_device_train_batch_size" in training or "gradient_accumulation_steps" not in training:
        limit = min(limit, training.per_device_train_batch_size)
    per_device = largest_divisor(rows, limit)
    return per_device, rows // per_device
