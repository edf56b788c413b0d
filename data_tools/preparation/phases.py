"""The phases of each stage, and how much text each source keeps.

A phase lists the jobs of all sources. All jobs of one phase end before the next phase begins.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from data_tools.preparation.budget import RULES, Wording
from data_tools.preparation.config import STAGES, Stage
from data_tools.preparation.downloading import Download
from data_tools.preparation.outputs import Job, Output, Result, locked
from data_tools.preparation.sampling import Sample
from data_tools.preparation.tokenizer_copy import TokenizerCopy, training_settings
from data_tools.preparation.tokenizing import Tokenize, check_tokenizer, write_run_config
from data_tools.preparation.workspace import Workspace
from open_llama.base_model import tokenizer_choice
from open_llama.config.resolving import resolve
from open_llama.data.listing import remote_splits
from open_llama.data.mixed_text import mixture_tokenizer
from open_llama.errors import UserError

logger = logging.getLogger("open_llama.prepare")

GB = 1e9  # the rules are given GB, which matters because BigScience's depends on the unit


@dataclass(frozen=True)
class Action:
    """A piece of work that, unlike a `Job`, has no folder of its own."""

    name: str
    done: bool
    run: Callable[[], None]
    output: Output | None = None


Work = Job | Action
_STAGE_JOBS: dict[Stage, Any] = {"download": Download, "sample": Sample, "tokenize": Tokenize}


@dataclass(frozen=True)
class Phase:
    stage: Stage
    name: str
    work: Callable[[Workspace], list[Work]]
    light: bool = False  # whether it is only a moment's work, which one process does

    def run(self, workspace: Workspace, rank: int = 0, world_size: int = 1) -> None:
        """Do this task's part of the phase: every `world_size`-th job, from the one at `rank`."""
        work = self.work(workspace)
        for item in work[rank::world_size]:
            if not item.done:
                with _unless_overtaken(item.output):
                    item.run()
                if not self.light:
                    source = f" {item.output.name}" if item.output else ""
                    logger.info("%s%s: %s is done, one of %d jobs", self.stage, source, item.name, len(work))


@contextmanager
def _unless_overtaken(output: Output | None) -> Iterator[None]:
    """Ignore an error if a second copy of the command has finished `output`, and so removed its jobs."""
    try:
        yield
    except (UserError, OSError):
        if not (output and output.finished):
            raise


def _each(stage: Stage, workspace: Workspace, work: Callable[[str], Sequence[Work]]) -> list[Work]:
    found: list[Work] = []
    for name in workspace.todo[stage]:
        with _unless_overtaken(workspace.outputs[stage][name]):
            found += work(name)
    return found


def _jobs(stage: Stage, method: Callable[[Any], list[Job]], workspace: Workspace) -> list[Work]:
    """Return the jobs that a method of the stage's class lists, for every unfinished source."""
    return _each(stage, workspace, lambda name: method(_STAGE_JOBS[stage](workspace, name)))


def _measuring(workspace: Workspace) -> list[Work]:
    """Return the jobs that measure the sizes which the budget needs before it can say how much to download."""
    amounts, work = Amounts(workspace), []
    for name in workspace.config.data.sources:
        if amounts.needs_counting(name):
            with _unless_overtaken(workspace.outputs["sample"][name]):
                work += Sample(workspace, name).counting()
    return [*work, *_jobs("download", Download.measuring, workspace)]


def _deciding(stage: Stage, workspace: Workspace) -> list[Work]:
    return _each(stage, workspace, partial(Amounts(workspace).deciding, stage))


def _checking_the_tokenizer(workspace: Workspace) -> list[Work]:
    """One that is trained here is byte-level, and so loses nothing."""
    needless = not (workspace.todo["tokenize"] and isinstance(tokenizer_choice(workspace.config)[1], str))
    return [Action("the check", needless, partial(check_tokenizer, workspace))]


def _training_the_tokenizer(workspace: Workspace) -> list[Work]:
    config, copy = workspace.config, TokenizerCopy(workspace.config.root)

    def train() -> None:
        choice = tokenizer_choice(config)[1]
        with locked(config.root, "tokenizer"):
            if copy.record is None and not isinstance(choice, str):
                sources = {name: workspace.final_texts(name) for name in config.data.sources}
                tokenizer = mixture_tokenizer(resolve(config), choice, sources)
                name = copy.name_of(choice, config.data)
                copy.store(tokenizer, name, config.data, training_settings(workspace).values)

    return [Action("the tokenizer", copy.record is not None, train)]


def _publishing(stage: Stage, workspace: Workspace) -> list[Work]:
    def action(name: str) -> list[Work]:
        output = workspace.outputs[stage][name]
        return [Action("publish", output.finished, lambda: _STAGE_JOBS[stage](workspace, name).publish(), output)]

    last = [Action("run.yaml", False, partial(write_run_config, workspace))] if stage == "tokenize" else []
    return [*_each(stage, workspace, action), *last]


LISTING = Phase("download", "list", partial(_jobs, "download", Download.listing), light=True)
MEASURING = Phase("download", "measure", _measuring)
COUNTING = Phase("sample", "count", partial(_jobs, "sample", Sample.counting))
TRAINING_THE_TOKENIZER = Phase("tokenize", "train", _training_the_tokenizer)
PHASES = (
    LISTING,
    MEASURING,
    Phase("download", "budget", partial(_deciding, "download"), light=True),
    Phase("download", "fetch", partial(_jobs, "download", Download.fetching)),
    Phase("download", "publish", partial(_publishing, "download"), light=True),
    Phase("tokenize", "check", _checking_the_tokenizer, light=True),  # as soon as the text is there
    COUNTING,
    Phase("sample", "budget", partial(_deciding, "sample"), light=True),
    Phase("sample", "scatter", partial(_jobs, "sample", Sample.scattering)),
    Phase("sample", "gather", partial(_jobs, "sample", Sample.gathering)),
    Phase("sample", "publish", partial(_publishing, "sample"), light=True),
    TRAINING_THE_TOKENIZER,
    Phase("tokenize", "encode", partial(_jobs, "tokenize", Tokenize.tokenizing)),
    Phase("tokenize", "publish", partial(_publishing, "tokenize"), light=True),
)


class Amounts:
    """How many bytes of text each source has and keeps, by `corpus.budget` or `corpus.keep`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._corpus, self._data = workspace, workspace.config.corpus, workspace.config.data
        self._samples: dict[str, Sample] = {}

    def deciding(self, stage: Stage, name: str) -> list[Job]:
        """Return the job that stores the source's amount, so that the stage's later jobs all go by the same one."""

        def decide(_: Path) -> Result:
            size = self.sizes[name] if self._corpus.budget else None
            keep = self.keep[name] if self._corpus.budget else self._corpus.keep.get(name)
            if size and keep and keep >= size * (1 - 1e-9):
                keep = None  # keep everything, even if the size was estimated too low
            keep = keep and max(1, round(keep))
            return {"keep": keep, "source_bytes": size, **(self._sample(name).cut(keep) if stage == "sample" else {})}

        return [self._workspace.outputs[stage][name].job("keep", decide)]

    @cached_property
    def sizes(self) -> dict[str, float]:
        return {name: self._size(name) for name in self._data.sources}

    @cached_property
    def keep(self) -> dict[str, float]:
        """Return the bytes to keep by source. A budget weighs languages, and splits each by its sources' sizes."""
        budget, language_of = self._corpus.budget, self._data.language_of
        if budget is None or self._workspace.dry_run:
            return {name: size / 2 for name, size in self.sizes.items()}
        languages = dict.fromkeys(self._data.source_languages, 0.0)
        for name, size in self.sizes.items():
            languages[language_of(name)] += size / GB
        limits = budget.total / GB, budget.alpha, (budget.min or 0) / GB, (budget.max or math.inf) / GB
        kept = RULES[budget.rule](languages, *limits, Wording("corpus.budget.", " GB"))
        return {
            name: size * kept[language_of(name)] / languages[language_of(name)] for name, size in self.sizes.items()
        }

    def needs_counting(self, name: str) -> bool:
        return self._corpus.budget is not None and not (self._known(name) or self._awaits_download(name))

    def _size(self, name: str) -> float:
        if known := self._known(name):
            return known
        if self._awaits_download(name):
            return Download(self._workspace, name).estimated_size()
        return self._sample(name).size()

    def _known(self, name: str) -> float | None:
        """Return the size that the config gives, or else the one that a finished stage went by."""
        if self._corpus.budget and name in self._corpus.budget.sizes:
            return self._corpus.budget.sizes[name]
        outputs = (self._workspace.outputs[stage].get(name) for stage in reversed(STAGES))
        return next((output.summary()["source_bytes"] for output in outputs if output and output.finished), None)

    def _awaits_download(self, name: str) -> bool:
        return (
            "train" in remote_splits(self._data.source(name)) and not self._workspace.outputs["download"][name].finished
        )

    def _sample(self, name: str) -> Sample:
        if name not in self._samples:
            self._samples[name] = Sample(self._workspace, name)
        return self._samples[name]
