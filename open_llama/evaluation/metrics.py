"""The table of metrics: how each is computed, its key, how it is shown, and whether higher is better.

A metric is a function of what the model made of one language's documents, or of one task's items. Scoring, the choice
of the best model, the logs, the tables, the card, `report` and `fit` all read the two lists in this file.
"""

import math
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from open_llama.config.schema import SOURCE

Floats = NDArray[np.float64]
Scored = TypeVar("Scored")
Place = Literal["terminal", "card", "model-index"]

SCORES = "eval_"  # opens each key of a validation
ERROR = "_stderr"  # follows the key of a score in that of its standard error
MACRO = "macro"  # stands for a language in the key of a mean over languages


class Documents(NamedTuple):
    """The sums over the targets of each validation document."""

    nll: Floats  # the negative log-likelihood, in nats
    tokens: Floats
    bytes: Floats  # NaN where a token folder does not record them

    def with_targets(self) -> "Documents":
        """Return those of which something was scored, so that no others' bytes count."""
        return Documents(*(column[self.tokens > 0] for column in self))


class ScoredItem(NamedTuple):
    """One question of a multiple-choice task. Each array has a value for each choice."""

    likelihoods: Floats  # their logarithms
    bytes: Floats  # of the text that was scored
    sizes: Floats  # the bytes that `acc_bytes` divides by, which the harness counts without a leading space
    answers: list[int]  # the choices that are right
    first_wins_ties: bool  # as in the harness
    truncated: bool  # its context has lost its beginning


class Translation(NamedTuple):
    """One item of a translation task, with what the model made of it."""

    text: str
    reference: str
    truncated: bool  # its context has lost its beginning


@dataclass(frozen=True)
class ItemScores:
    """A score that is the ratio of two sums over documents or items, and so has a standard error."""

    amounts: list[float]  # the bits of each document, or the credit for each item of a task
    sizes: list[int]  # its bytes, or 1
    checksum: str | None = None  # of the texts, unless they come from a token folder

    @classmethod
    def of(cls, amounts: ArrayLike, sizes: ArrayLike = 1) -> "ItemScores":
        """Return the sum of `amounts` over the sum of `sizes`, or without those the mean of `amounts`."""
        amounts = np.asarray(amounts, dtype=float)
        return cls(amounts.tolist(), np.broadcast_to(sizes, amounts.shape).tolist())

    def __float__(self) -> float:
        return float(np.sum(self.amounts) / sum(self.sizes))

    @property
    def error(self) -> float:
        """The standard error, by the delta method. It is NaN for a single document or item."""
        if (count := len(self.sizes)) < 2:
            return math.nan
        residuals = np.array(self.amounts, dtype=float) - float(self) * np.array(self.sizes)
        return float(np.sqrt(count / (count - 1) * (residuals**2).sum()) / sum(self.sizes))

    def minus(self, other: "ItemScores") -> "ItemScores | None":
        """Return the paired difference of two scores, or None if they are not of the same documents or items."""
        if self.sizes != other.sizes or (self.checksum and other.checksum and self.checksum != other.checksum):
            return None
        return ItemScores.of(np.array(self.amounts, dtype=float) - np.array(other.amounts, dtype=float), self.sizes)


@dataclass(frozen=True)
class Metric(Generic[Scored]):
    name: str  # ends its keys, and heads its column in the terminal
    label: str  # in the card and the report
    compute: Callable[[Scored], float | ItemScores]  # `ItemScores` give it a standard error too
    better: Literal["lower", "higher"] | None  # None for a fact about the data, such as a count, which is no score
    style: str = ".4f"
    heading: str = ""  # of its column in the card and the report, if the label is too long for that
    is_main: bool = False  # it is in the log of progress, and runs are compared on it item by item
    hidden_in: tuple[Place, ...] = ()
    prefix: ClassVar[str] = SCORES

    def key(self, subject: str) -> str:
        """Return the key of its value for a language or a task."""
        return f"{self.prefix}{subject}_{self.name}"


@dataclass(frozen=True)
class LanguageMetric(Metric[Documents]):
    """A metric with the keys `eval_LANGUAGE_NAME`. A score also has the mean over languages, `eval_macro_NAME`."""

    needs_bytes: bool = False  # so a language whose bytes are not known goes without it
    is_pooled: bool = False  # it is also taken over the documents of all languages together, as `eval_NAME`


@dataclass(frozen=True)
class TaskMetric(Metric[Sequence[Any]]):
    """A metric with the keys `eval_task_TASK_NAME`."""

    of: tuple[type, ...] = (ScoredItem,)  # the items of the tasks that have it
    prefix: ClassVar[str] = f"{SCORES}task_"


def _credit(item: ScoredItem, ranked: Floats) -> float:
    """Return 1 if the choice that ranks highest is right, and 0 if it is not.

    Choices tie where a tokenizer cannot tell them apart. Taking the first could then look like skill, so they share.
    """
    best = [ranked.argmax()] if item.first_wins_ties else np.flatnonzero(ranked == ranked.max())
    return float(np.isin(best, item.answers).mean()) if np.isfinite(ranked).all() else math.nan


def _accuracy(items: Sequence[ScoredItem]) -> ItemScores:
    return ItemScores.of([_credit(item, item.likelihoods) for item in items])


def _accuracy_by_bytes(items: Sequence[ScoredItem]) -> ItemScores:
    return ItemScores.of([_credit(item, item.likelihoods / item.sizes) for item in items])


def _answer_bits(items: Sequence[ScoredItem]) -> float:
    nll = -sum(item.likelihoods[item.answers[0]] for item in items)
    return float(nll / math.log(2) / sum(item.bytes[item.answers[0]] for item in items))


def _chance(items: Sequence[ScoredItem]) -> float:
    return float(np.mean([len(item.answers) / len(item.likelihoods) for item in items]))


def _chrf(items: Sequence[Translation]) -> float:
    from sacrebleu.metrics import CHRF

    return CHRF(word_order=2).corpus_score([each.text for each in items], [[each.reference for each in items]]).score


def _truncated(items: Sequence[ScoredItem | Translation]) -> int:
    return sum(item.truncated for item in items)


def _loss(documents: Documents) -> float:
    return float(documents.nll.sum() / documents.tokens.sum())


def _bits_per_byte(documents: Documents) -> ItemScores:
    return ItemScores.of(documents.nll / math.log(2), documents.bytes.astype(int))


# The lists are in the order of the tables' columns. A metric has a name here if some code is about that very metric.
LANGUAGE_METRICS = [
    TOKENS := LanguageMetric("tokens", "tokens scored", lambda documents: int(documents.tokens.sum()), None, ","),
    LOSS := LanguageMetric("loss", "validation loss", _loss, "lower", is_pooled=True),
    BPB := LanguageMetric("bpb", "bits per byte", _bits_per_byte, "lower", is_main=True, needs_bytes=True),
]
_ANY_ITEM = (ScoredItem, Translation)
TASK_METRICS = [
    ITEMS := TaskMetric("items", "items", len, None, ",", hidden_in=("model-index",), of=_ANY_ITEM),
    TaskMetric(
        "truncated", "cut short", _truncated, None, ",", hidden_in=("terminal", "card", "model-index"), of=_ANY_ITEM
    ),
    CHANCE := TaskMetric("chance", "chance", _chance, None, ".1%"),
    ACCURACY := TaskMetric("acc", "accuracy", _accuracy, "higher", ".1%", is_main=True),
    TaskMetric(
        "acc_bytes", "accuracy by bytes", _accuracy_by_bytes, "higher", ".1%", "by bytes", hidden_in=("terminal",)
    ),
    TaskMetric("answer_bits", "answer's bits per byte", _answer_bits, "lower", hidden_in=("model-index",)),
    CHRF := TaskMetric("chrf", "chrF++", _chrf, "higher", ".2f", is_main=True, of=(Translation,)),
]


@dataclass
class Scores:
    """The outcome of one validation."""

    values: dict[str, float] = field(default_factory=dict)  # by their keys in `metrics.jsonl`
    by_item: dict[str, ItemScores] = field(default_factory=dict)  # of the main metrics, by the same keys
    texts: dict[str, str] = field(default_factory=dict)  # what `texts_of` gives, for the same keys

    def add(self, metric: Metric[Scored], subject: str, scored: Scored, checksum: str | None) -> None:
        """Compute a metric for one language or task. `checksum` is that of its texts."""
        key, found = metric.key(subject), metric.compute(scored)
        self.values[key] = found if isinstance(found, int) else float(found)
        if metric.is_main:
            self.texts[key] = texts_of(found.sizes if isinstance(found, ItemScores) else [], checksum)
        if isinstance(found, ItemScores):
            self.values[key + ERROR] = found.error
            if metric.is_main:
                self.by_item[key] = ItemScores(found.amounts, found.sizes, checksum)

    def add_task(self, name: str, items: Sequence[ScoredItem | Translation], checksum: str) -> None:
        for metric in (metric for metric in TASK_METRICS if isinstance(items[0], metric.of)):
            self.add(metric, name, items, checksum)

    @classmethod
    def of_series(
        cls, series: Mapping[str, Documents], checksums: Mapping[str, str | None], languages: Container[str]
    ) -> "Scores":
        """Return every metric of each series, which must all have targets, and those over all that are `languages`."""
        scores, pooled = cls(), [name for name in series if name in languages]
        for metric in LANGUAGE_METRICS:
            able = dict.fromkeys(n for n, each in series.items() if each.bytes.sum() > 0 or not metric.needs_bytes)
            for name in able:
                scores.add(metric, name, series[name], checksums[name])
            if not (pooled and able.keys() >= set(pooled)):
                continue
            if metric.is_pooled:
                together = Documents(*map(np.concatenate, zip(*map(series.__getitem__, pooled), strict=True)))
                scores.values[SCORES + metric.name] = float(metric.compute(together))
            if metric.better:
                errors = [scores.values.get(metric.key(name) + ERROR, math.nan) for name in pooled]
                scores.values[metric.key(MACRO)] = float(np.mean([scores.values[metric.key(name)] for name in pooled]))
                scores.values[metric.key(MACRO) + ERROR] = float(np.linalg.norm(errors) / len(errors))
        known = {key: value for key, value in scores.values.items() if not (key.endswith(ERROR) and math.isnan(value))}
        return cls(known, scores.by_item, scores.texts)


def texts_of(sizes: Sequence[int], checksum: str | None) -> str:
    """Return what tells the documents or items of a score from others: their sizes and, if known, their text."""
    return f"{xxhash.xxh3_64_hexdigest(repr(list(sizes)).encode())}-{checksum or ''}"


def same_texts(one: str | None, other: str | None) -> bool:
    return bool(one and other and (one.startswith(other) or other.startswith(one)))


def language_scores() -> list[LanguageMetric]:
    """Return the metrics of a language that are scores, without the facts about its documents."""
    return [metric for metric in LANGUAGE_METRICS if metric.better]


def score_keys(text_bytes: Mapping[str, int | None], tasks: Mapping[str, bool]) -> list[str]:
    """Return the keys of the scores that a validation will have, given the bytes of each language's documents.

    `tasks` says of each whether it is one of translation.
    """
    scored, keys = [name for name, size in text_bytes.items() if size != 0], []
    for metric in language_scores() if scored else ():
        able = [name for name in scored if text_bytes[name] or not metric.needs_bytes]
        overall = [SCORES + metric.name] * metric.is_pooled + [metric.key(MACRO)]
        keys += [*(overall if able == scored else ()), *map(metric.key, able)]
    kinds = {task: Translation if translates else ScoredItem for task, translates in tasks.items()}
    return keys + [each.key(task) for task in tasks for each in TASK_METRICS if each.better and kinds[task] in each.of]


def parsed_key(key: str) -> tuple[LanguageMetric | TaskMetric, str] | None:
    """Return the metric of a key, which may lack its `eval_`, and its language or task, which is empty if pooled."""
    key = SCORES + key.removeprefix(SCORES)
    metrics: list[LanguageMetric | TaskMetric] = [*TASK_METRICS, *LANGUAGE_METRICS]
    for metric in sorted(metrics, key=lambda each: (-len(each.prefix), -len(each.name))):
        if found := re.fullmatch(f"{metric.prefix}(?:(.+)_)?{re.escape(metric.name)}", key, re.DOTALL):
            return metric, found[1] or ""
    return None


def is_higher_better(key: str) -> bool:
    """Return whether the best model is the one with the highest value of this key."""
    found = parsed_key(key)
    return found is not None and found[0].better == "higher"


def task_names(*lines: Iterable[str]) -> list[str]:
    """Return the tasks that these lines of the metrics have scores of."""
    pattern = re.compile(ITEMS.key("(.+)"), re.DOTALL)
    return list(dict.fromkeys(found[1] for line in lines for key in line if (found := pattern.fullmatch(key))))


def task_metrics_in(*lines: Mapping[str, object]) -> list[TaskMetric]:
    """Return the metrics that any task has in these lines of the metrics."""
    names = task_names(*lines)
    return [each for each in TASK_METRICS if any(each.key(name) in line for name in names for line in lines)]


def source_series(line: Iterable[str]) -> list[str]:
    """Return the series in a line of the metrics that are of one source, and not of a language."""
    pattern = re.compile(LOSS.key(f"({SOURCE}.+)"), re.DOTALL)
    return [found[1] for key in line if (found := pattern.fullmatch(key))]


def language_keys(languages: Iterable[str]) -> set[str]:
    """Return the keys of a line of the metrics that are about one of these languages."""
    patterns = [metric.key("{}") + ending for metric in LANGUAGE_METRICS for ending in ("", ERROR)]
    return {pattern.format(name) for name in languages for pattern in ("tokens_seen_{}", "share_{}", *patterns)}
