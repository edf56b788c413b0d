"""The mixture of a whole run: the share, tokens and epochs of each source and language, by stage and in all."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from open_llama.console import MANY, abridged, listed, table
from open_llama.errors import UserError
from open_llama.mixture.policies import (
    DEFAULT_MAX_EPOCHS,
    POLICIES,
    ConfiguredStage,
    Size,
    Sizes,
    normalised,
    sources_by_language,
)

logger = logging.getLogger(__name__)

_NOTABLE_CUT = 0.001  # of a source's tokens
_NOTABLE_SKEW = 0.01  # of its share


def repeat_strength(epochs: float) -> float:
    """Return the strength of a source's noise after so many epochs, as the fraction of its inputs that is blanked."""
    return 0.56 * (1 - 1 / max(1, epochs)) ** 5


class Shape(NamedTuple):
    """What a step holds."""

    rows: int
    length: int


@dataclass(frozen=True)
class PlannedStage:
    start_step: int
    shares: dict[str, float]  # by source
    shape: Shape | None = None  # of its steps, if a branch has since gone on with another
    scale: float = 1  # what one of its steps takes of an epoch, over what one takes now


def planned_stages(
    stages: Sequence[ConfiguredStage],
    sizes: Sizes,
    batch_size: int,
    steps: int | None,
    past: Sequence[PlannedStage] = (),
    step: int = 0,
) -> tuple[PlannedStage, ...]:
    """Return the shares of each stage from `step` on, in a run of so many steps that has had the `past`.

    The printed plan and the run both come from here.
    """
    all_stages, stages = stages, stages[sum(stage.start_step <= step for stage in stages) - 1 :]
    starts, asked = [max(stage.start_step, step) for stage in stages], []
    rows = [length * batch_size for length in stage_lengths(starts, steps or 0)]
    for stage, to_come in zip(stages, rows, strict=True):
        policy, done = POLICIES[stage.policy], rows_by_source(past, batch_size, stage.start_step, step)
        if steps is None and stage.needs_budget:
            raise UserError(
                f"training.max_steps: required, because it sets the budget of max_epochs or unimax in {stage.key}"
            )
        try:
            shares = stage.shares(sizes, budget := sum(done.values()) + to_come)
        except UserError as error:
            key = f"{stage.key}.{policy.key}" if policy.key else stage.key
            hint = " (the budget follows from training.max_steps)" if policy.needs_budget else ""
            raise UserError(f"{key}: {error}{hint}") from None
        if policy.needs_budget and done and to_come and sizes.keys() <= done.keys():
            # The rest of the stage makes up for its past, so that as a whole it has its own shares.
            shares = normalised({name: max(0, share * budget - done[name]) for name, share in shares.items()})
        asked.append(shares)
    had = Counter(rows_by_source(past, batch_size, 0, step))
    for cap, numbers in itertools.groupby(range(len(stages)), lambda number: stages[number].cap):
        own = [number for number in numbers if rows[number]]
        if cap and own:
            from open_llama.mixture.caps import capped  # NumPy would slow `--help` down

            allowed = {name: max(0, cap * size.epoch_rows - had[name]) for name, size in sizes.items()}
            try:
                found = capped([asked[n] for n in own], [rows[n] for n in own], allowed, stages[0].languages)
            except UserError as error:
                key = next(each.key for each in all_stages if each.mixture.max_epochs == cap)
                where = f" in a stage from step {step} on" * bool(step)
                raise UserError(f"{key}.max_epochs: {error}; raise it{where}, or lower training.max_steps") from None
            cut = (
                name
                for n, shares in zip(own, found, strict=True)
                for name in shares
                if shares[name] < asked[n][name] / 2
            )
            if spent := [name for name in dict.fromkeys(cut) if had[name] > allowed[name]]:
                message = "the steps before %d use up most of max_epochs, so these get under half of their share: %s"
                logger.warning(message, starts[own[0]], listed(spent))
            asked[own[0] : own[-1] + 1] = found
        for number in own:
            had.update({name: share * rows[number] for name, share in asked[number].items()})
    return tuple(map(PlannedStage, starts, asked))


def rows_by_source(stages: Sequence[PlannedStage], batch_size: int, start: int, stop: int) -> dict[str, float]:
    """Return the rows that the stages give each source in these steps, as rows of today's length."""
    rows: dict[str, float] = {}
    for stage, steps in zip(stages, stage_lengths([max(each.start_step, start) for each in stages], stop), strict=True):
        for name, share in stage.shares.items() if steps else ():
            rows[name] = rows.get(name, 0) + share * steps * stage.scale * batch_size
    return rows


def stage_lengths(starts: Sequence[int], steps: int) -> list[int]:
    """Return the number of steps in each stage, which is 0 for a stage that the run does not reach."""
    return [max(0, min(end, steps) - start) for start, end in itertools.pairwise([*starts, steps])]


class Amount(NamedTuple):
    """How much of a source or a language is trained."""

    share: float
    tokens: float
    epochs: float


class Period(NamedTuple):
    """A stage, or the whole run."""

    start_step: int
    steps: int
    sources: dict[str, Amount]
    languages: dict[str, Amount]


@dataclass(frozen=True)
class MixturePlan:
    """What a run will train on, as `open-llama plan` and the start of a run print it."""

    sizes: Mapping[str, Size]
    language_of: Mapping[str, str]
    stages: Sequence[PlannedStage]
    batch_size: int
    steps: int | None  # without it, only the shares are known
    regularisation: Mapping[str, float] = field(default_factory=dict)  # the factors of `Config.regularisation`

    @property
    def periods(self) -> list[Period]:
        """The period of each stage."""
        lengths = stage_lengths([stage.start_step for stage in self.stages], self.steps or 0)
        return [
            self._period(each.start_step, n, each.shares, n * each.scale * self.batch_size)
            for each, n in zip(self.stages, lengths, strict=True)
        ]

    @cached_property
    def whole(self) -> Period:
        if not self.steps:
            return self.periods[0]
        rows = rows_by_source(self.stages, self.batch_size, 0, self.steps)
        return self._period(0, self.steps, dict.fromkeys(self.sizes, 0.0) | normalised(rows), sum(rows.values()))

    @cached_property
    def regularised(self) -> dict[str, float]:
        """The strength that each source reaches by the end of the run, without those that never get any."""
        epochs, factors = {name: each.epochs for name, each in self.whole.sources.items()}, self.regularisation
        repeated = (name for name in epochs if name in factors and round(epochs[name], 9) > 1)
        return {name: factors[name] * repeat_strength(epochs[name]) for name in repeated}

    @cached_property
    def cut(self) -> dict[str, float]:
        """The tokens of each source that an epoch leaves out, as `pad` and `window` do of a long document."""
        return {name: max(0, size.tokens - size.epoch_tokens) for name, size in self.sizes.items()}

    def token_shares(self, amounts: Mapping[str, Amount]) -> dict[str, float]:
        """Return each source's share of the tokens. Under `pad` that is not its share of the rows."""
        sizes = self.sizes
        return normalised(
            {name: each.share * sizes[name].epoch_tokens / sizes[name].epoch_rows for name, each in amounts.items()}
        )

    def describe(self, whole: bool = True) -> str:
        """Return a table of the run, with a column of shares for each stage if there are several.

        Unless it is to be `whole`, a table of many sources has only those with the largest and smallest shares.
        """
        reached = [stage for stage in self.stages if not self.steps or stage.start_step < self.steps]
        sizes, amounts = self.sizes.values(), self.whole.sources
        columns = {
            "source": list(self.sizes),
            "language": [self.language_of[name] for name in self.sizes],
            "shards": [str(size.shards or "-") for size in sizes],
            "size": [f"{'~' if size.estimated else ''}{size.tokens:,.0f}" for size in sizes],
        }
        for stage in reached if len(reached) > 1 else ():
            columns[f"from step {stage.start_step}"] = [f"{stage.shares[name]:.2%}" for name in self.sizes]
        figures = zip(*(cells(amount, bool(self.steps)) for amount in amounts.values()), strict=True)
        columns |= dict(zip(Amount._fields, map(list, figures), strict=True))
        notes = []
        if self._skewed or self._cut_sources:
            columns["token share"] = [f"{share:.2%}" for share in self.token_shares(amounts).values()]
            columns["tokens cut"] = [f"{cut:,.0f}" for cut in self.cut.values()]
            notes.append("share is of the rows, and token share of what they hold; tokens cut is of each epoch")
        if self.regularised:
            notes.append(f"regularised from their second epoch on: {listed(list(self.regularised))}")
        if any(size.estimated for size in sizes):
            notes.append("~ an estimate, from a sample")
        if rough := [name for name, size in self.sizes.items() if size.rough]:
            notes.append(
                f"~ is only rough for {listed(rough)}, since a source of that size is not read whole. To count it, use "
                "`open-llama prepare`; if you know its tokens, give them as its size"
            )
        lines: Sequence[Sequence[str]] = list(zip(*columns.values(), strict=True))
        if not whole and len(lines) > MANY:
            lines = abridged(lines, [amount.share for amount in amounts.values()])
            notes.append(f"`open-llama plan` lists all {len(amounts):,} sources")
        return "\n".join([table(list(columns), lines, labels=2), *notes])

    def warn(self, context: str = "") -> None:
        """Warn of stages that the run never reaches, of sources that it repeats often, and of what packing does."""
        for stage in self.stages[1:]:
            if self.steps and stage.start_step >= self.steps:
                logger.warning("data.stages: the run ends before the stage at step %d", stage.start_step)
        warn_of_repeats({name: amount.epochs for name, amount in self.whole.sources.items()}, context)
        if cut := self._cut_sources:
            logger.warning("%stokens that fit no row are cut from each epoch: %s", context, listed(cut))
        if skewed := self._skewed:
            logger.warning(
                "%sdata.packing: under pad the shares are of rows, and the true shares of the tokens differ: %s. "
                "Under concat they are the same",
                *(context, listed(skewed)),
            )

    @cached_property
    def _cut_sources(self) -> list[str]:
        parts = {name: cut / self.sizes[name].tokens for name, cut in self.cut.items()}
        return [f"{name} ({self.cut[name]:,.0f}, or {part:.1%})" for name, part in parts.items() if part > _NOTABLE_CUT]

    @cached_property
    def _skewed(self) -> list[str]:
        amounts = self.whole.sources
        return [
            f"{name} ({share:.2%}, not {amounts[name].share:.2%})"
            for name, share in self.token_shares(amounts).items()
            if abs(share - amounts[name].share) > _NOTABLE_SKEW * amounts[name].share
        ]

    def _period(self, start: int, steps: int, shares: Mapping[str, float], rows: float) -> Period:
        def amount(names: Sequence[str]) -> Amount:
            share = sum(shares[name] for name in names)
            tokens = sum(
                rows * shares[name] * self.sizes[name].epoch_tokens / self.sizes[name].epoch_rows for name in names
            )
            return Amount(share, tokens, tokens / sum(self.sizes[name].epoch_tokens for name in names))

        by_language = {language: amount(names) for language, names in sources_by_language(self.language_of).items()}
        return Period(start, steps, {name: amount([name]) for name in self.sizes}, by_language)


def cells(amount: Amount, counted: bool = True) -> tuple[str, ...]:
    """Return an amount as the cells of a table. Tokens and epochs are left out unless they were `counted`."""
    return f"{amount.share:.2%}", *((f"{amount.tokens:,.0f}", f"{amount.epochs:.2f}") if counted else "--")


def warn_of_repeats(epochs: Mapping[str, float], context: str = "") -> None:
    repeated = [f"{name} ({count:.1f})" for name, count in epochs.items() if round(count, 1) > DEFAULT_MAX_EPOCHS]
    if repeated:
        logger.warning(
            "%sover %d epochs, where repeats begin to teach less: %s", context, DEFAULT_MAX_EPOCHS, listed(repeated)
        )
