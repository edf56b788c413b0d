"""The run that a mixture is chosen for: how much of each language it has, and how much it trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_tools.search.laws import Array
from open_llama.command_line import config_at
from open_llama.data.outlook import forecasts
from open_llama.data.plan import PLAN_FILE, Plan
from open_llama.errors import UserError, under_key
from open_llama.mixture.forecast import Forecast
from open_llama.mixture.policies import DEFAULT_MAX_EPOCHS, alpha_shares, unimax_shares


@dataclass(frozen=True)
class RealRun:
    tokens: dict[str, float]  # by language
    pass_rows: dict[str, float]
    rows: float  # to be trained
    max_epochs: float

    @classmethod
    def of_config(cls, path: Path, languages: Sequence[str], max_epochs: float | None) -> "RealRun":
        with under_key("--config"):
            config = config_at(path, [])
            if other := set(languages) ^ set(config.data.source_languages):
                raise UserError(
                    f"it and the runs must have the same languages, but only one has {', '.join(sorted(other))}"
                )
            if "max_steps" not in config.training:
                raise UserError("training.max_steps: required, because it decides the epochs")
            [forecast] = forecasts(config, None).values()
            rows = config.training["max_steps"] * forecast.batch_size
            run = cls._of(forecast, languages, rows, max_epochs or config.data.mixture.max_epochs)
            unimax_shares(run.pass_rows, rows, run.max_epochs, unit=" rows")  # refuses a cap that cannot be kept
        return run

    @classmethod
    def like(cls, folder: Path, languages: Sequence[str], tokens: float) -> "RealRun | None":
        """That of the proxy in `folder`, if it has kept its plan."""
        if not (folder / PLAN_FILE).exists():
            return None
        plan = Plan.load(folder)
        if not set(languages) <= {source.language for source in plan.sources}:
            return None
        return cls._of(plan.forecast(None), languages, tokens / plan.seq_length, None)

    @classmethod
    def _of(cls, forecast: Forecast, languages: Sequence[str], rows: float, max_epochs: float | None) -> "RealRun":
        sizes = {
            language: [size for name, size in forecast.sizes.items() if forecast.language_of[name] == language]
            for language in languages
        }
        tokens = {language: sum(size.tokens for size in each) for language, each in sizes.items()}
        pass_rows = {language: sum(size.pass_rows for size in each) for language, each in sizes.items()}
        return cls(tokens, pass_rows, rows, max_epochs or DEFAULT_MAX_EPOCHS)

    def epochs(self, shares: Array) -> Array:
        return shares * self.rows / np.array(list(self.pass_rows.values()))

    def heuristics(self) -> dict[str, Array]:
        mixtures = {"alpha 0.3": alpha_shares(self.tokens, 0.3)}
        if self.rows <= self.max_epochs * sum(self.pass_rows.values()):
            mixtures["UniMax"] = unimax_shares(self.pass_rows, self.rows, self.max_epochs)
        mixtures["proportional"] = alpha_shares(self.tokens, 1)
        return {label: np.array(list(shares.values())) for label, shares in mixtures.items()}
