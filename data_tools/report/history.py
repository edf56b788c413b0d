"""What a run has done so far, read from whichever of its files are there. It may still be writing them."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from open_llama.checkpoints.folder import CONFIG_FILE, RunFolder
from open_llama.config.schema import SOURCE
from open_llama.data.data_plan import PLAN_FILE, DataPlan, PlannedSource
from open_llama.evaluation.metrics import BPB, ERROR, LOSS, SCORES, Floats, ItemScores, language_scores
from open_llama.evaluation.metrics_file import BEST_STEP, Line, best_scores, by_language, read_metrics
from open_llama.evaluation.results import Sample, load_item_scores, samples_up_to
from open_llama.mixture.plan import stage_lengths

# Of a long run in many languages, only some lines are read.
_MOST_VALUES = 200_000
_FEWEST_LINES = 200


@dataclass(frozen=True)
class History:
    name: str
    lines: list[Line]  # of metrics.jsonl
    plan: DataPlan | None
    max_steps: int | None
    resumes: list[int]  # the steps at which later launches began
    base_scores: dict[str, float]  # of the model whose tokenizer was extended for this run
    folder: Path
    branch_from: Path | None  # the parent's checkpoint
    branch_step: int  # up to which the run's metrics are its parent's, or 0 if it is no branch

    @cached_property
    def languages(self) -> list[str]:
        planned = [source.language for source in self.plan.sources] if self.plan else []
        logged = [*by_language(self.latest, "tokens_seen_{}"), *by_language(self.latest, LOSS.key("{}"))]
        return list(dict.fromkeys([*planned, *logged]))

    @property
    def step(self) -> int:
        return self.latest.get("step", 0)

    @property
    def stages(self) -> list[int]:
        """Return the steps at which the stages after the first have begun."""
        stages = self.plan.stages if self.plan else ()
        return [stage.start_step for stage in stages if 0 < stage.start_step <= self.step]

    def parent_among(self, runs: Sequence["History"]) -> "History | None":
        """Return the run that this one branched from. It is known by its name, since folders may move together."""
        name = self.branch_from.parent.name if self.branch_from else None
        shared = [line for line in self.lines if line["step"] <= self.branch_step][:1]
        return next(
            (run for run in runs if run.folder.name == name and run is not self and run.lines[: len(shared)] == shared),
            None,
        )

    def last(self, key: str) -> float:
        return _number(self.latest.get(key))

    def median(self, key: str) -> float:
        known = [value for value in self.series(key)[1] if not math.isnan(value)]
        return statistics.median(known) if known else math.nan

    def series(self, key: str) -> tuple[list[int], list[float]]:
        """Return the steps at which a metric was logged, and its values."""
        lines = [line for line in self.lines if key in line]
        return [line["step"] for line in lines], [_number(line[key]) for line in lines]

    def tokens_at(self, steps: Sequence[int]) -> Floats:
        """Return the tokens trained up to each step. A step that was not logged is taken to be like its neighbours."""
        logged, tokens = self._tokens
        if not logged:
            per_step = self.plan.global_batch_size * self.plan.seq_length if self.plan else 1
            return np.array(steps, dtype=float) * per_step
        return np.array(steps) * np.interp(steps, logged, np.array(tokens) / np.maximum(logged, 1))

    def realised(self, language: str) -> tuple[list[int], list[float]]:
        """Return the logged steps, and the language's share of all tokens up to each."""
        steps, tokens = self.series(f"tokens_seen_{language}")
        return steps, (np.array(tokens) / np.maximum(self.tokens_at(steps), 1)).tolist()

    def asked(self, language: str, step: int) -> float:
        """Return the share of the rows up to `step` that the plan gives the language, over all stages."""
        if not (self.plan and language in self._sources):
            return math.nan
        lengths = stage_lengths([stage.start_step for stage in self.plan.stages], max(1, step))
        rows = [length * stage.scale for stage, length in zip(self.plan.stages, lengths, strict=True)]
        shares = [sum(stage.shares.get(each.name, 0) for each in self._sources[language]) for stage in self.plan.stages]
        return float(np.average(shares, weights=rows))

    def sources_of(self, language: str) -> list[str]:
        """Return the sources of a language that has several, by the names that they have in the metrics."""
        own = self._sources.get(language, [])
        return [SOURCE + each.name for each in own if len(own) > 1]

    @cached_property
    def _sources(self) -> dict[str, list[PlannedSource]]:
        """The sources behind the name of each language, and of each single source."""
        found: dict[str, list[PlannedSource]] = {}
        for source in self.plan.sources if self.plan else ():
            found.setdefault(source.language, []).append(source)
            found[SOURCE + source.name] = [source]
        return found

    @cached_property
    def scored_step(self) -> int | None:
        """The step of the last validation."""
        return next((line["step"] for line in self.lines[::-1] if any(key.startswith(SCORES) for key in line)), None)

    def figures(self, language: str) -> dict[str, float]:
        """Return the latest figures of a language or a source, with NaN for those that are not known."""
        steps, shares = self.realised(language)
        size = sum(each.size.epoch_tokens for each in self._sources.get(language, ()))
        tokens = self.last(f"tokens_seen_{language}")
        return {
            "asked": self.asked(language, steps[-1] if steps else 0),
            "realised": shares[-1] if shares else math.nan,
            "tokens": tokens,
            "epochs": tokens / (size or math.nan),
            **{
                each.name + end: self.last(each.key(language) + end)
                for each in language_scores()
                for end in ("", ERROR)
            },
            **{f"best {each.name}": _number(self._best.get(each.key(language))) for each in language_scores()},
            "best step": _number(self._best.get(BEST_STEP.format(language))),
            "base": _number(self.base_scores.get(BPB.key(language))),
        }

    @cached_property
    def latest(self) -> Line:
        """The last value of every key."""
        return {key: value for line in self.lines for key, value in line.items()}

    @cached_property
    def _last_validation(self) -> tuple[dict[str, ItemScores], dict[str, str]]:
        return load_item_scores(self.folder, self.scored_step)

    @property
    def texts(self) -> dict[str, str]:
        """What each score of the last validation was taken on, as far as that is known."""
        return self._last_validation[1]

    @property
    def item_scores(self) -> dict[str, ItemScores]:
        """The score of each document and item in the last validation, by the key of their metric."""
        return self._last_validation[0]

    @cached_property
    def samples(self) -> list[Sample]:
        return samples_up_to(self.folder, self.step)

    @cached_property
    def _best(self) -> Line:
        return best_scores(self.folder)

    @cached_property
    def _tokens(self) -> tuple[list[int], list[float]]:
        return self.series("tokens_seen")


def histories(folders: Sequence[Path]) -> list[History]:
    """Read the runs, and name each by as much of its path as tells it from the others."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths] or [Path()])
    return [_history(str(path.relative_to(shared)), RunFolder(path)) for path in paths]


def _history(name: str, run: RunFolder) -> History:
    config = run.saved_config() if (run.path / CONFIG_FILE).exists() else None
    plan = run.plan() if (run.path / PLAN_FILE).exists() else None
    history = History(
        name,
        read_metrics(run.path, most=max(_FEWEST_LINES, _MOST_VALUES // (len(plan.languages) if plan else 1))),
        plan,
        config.training.max_steps if config else None,
        run.resumes(),
        run.base_scores(),
        run.path,
        Path(config.branch_from) if config and config.branch_from else None,
        config.branch_step if config else 0,
    )
    return replace(history, resumes=[step for step in history.resumes if step != history.branch_step])


def _number(value: object) -> float:
    return value if isinstance(value, int | float) and math.isfinite(value) else math.nan
