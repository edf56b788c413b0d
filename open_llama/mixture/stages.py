"""The shares of each stage of a run. The printed plan and the run both come from `planned_stages`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from open_llama.config.schema import Data
from open_llama.errors import UserError
from open_llama.mixture.policies import source_shares
from open_llama.mixture.size import Size


@dataclass(frozen=True)
class PlannedStage:
    start_step: int
    shares: dict[str, float]  # by source


def stage_lengths(starts: Sequence[int], steps: int) -> list[int]:
    """The steps of each stage in a run of `steps`: none for a stage that the run does not reach."""
    return [max(0, min(end, steps) - start) for start, end in zip(starts, [*starts[1:], steps], strict=True)]


def planned_stages(
    data: Data, sizes: Mapping[str, Size], batch_size: int, steps: int | None, first: int = 0, joins: bool = False
) -> tuple[PlannedStage, ...]:
    """Those that begin at step `first` or later. With `joins`, the rest of the one in force there is a stage too."""
    mixtures = [each for each in data.mixtures if each[1] >= first]
    if joins and not (mixtures and mixtures[0][1] == first):
        key, _, mixture = data.mixtures[-len(mixtures) - 1]
        mixtures.insert(0, (key, first, mixture))
    if not mixtures:
        return ()
    lengths = stage_lengths([start for _, start, _ in mixtures], steps or 0)
    stages = []
    for (key, start, mixture), length in zip(mixtures, lengths, strict=True):
        if steps is None and data.policy_of(mixture) == "unimax":
            raise UserError(f"training.max_steps: required, because it sets the budget of unimax in {key}")
        try:
            stages.append(PlannedStage(start, source_shares(data, mixture, sizes, length * batch_size)))
        except UserError as error:
            raise UserError(f"{key}.max_epochs: {error} (the budget follows from training.max_steps)") from None
    return tuple(stages)
