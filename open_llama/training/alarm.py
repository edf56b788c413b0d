"""Warning during training when a language's validation score turns for the worse."""

import logging
from pathlib import Path

from transformers import TrainerCallback, TrainerState, TrainingArguments

from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.data.data_plan import DataPlan
from open_llama.evaluation.metrics import LOSS
from open_llama.evaluation.metrics_file import BEST_STEP, Line, best_scores, note_best
from open_llama.evaluation.score_tables import Values
from open_llama.mixture.plan import rows_by_source

logger = logging.getLogger(__name__)

_CLEAR_RISE = 0.03


class RiseAlarm(TrainerCallback):
    """Warns when a language's validation loss lies clearly above its best: once, and again after a new best."""

    def __init__(self, run: Path, plan: DataPlan, config: Config) -> None:
        self._run, self._plan, self._config = run, plan, config
        self._best: Line = {}
        self._warned: set[tuple[str, float]] = set()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, *_: object, metrics: Values, **__: object
    ) -> None:
        if not (state.is_world_process_zero and state.global_step):
            return
        best = self._best = self._best or best_scores(self._run, state.global_step)
        note_best(best, {**metrics, "step": state.global_step})
        amounts = self._plan.mixture_plan(state.global_step).whole.sources
        by_epochs = sorted(self._plan.sources, key=lambda source: amounts[source.name].epochs)
        by_remedy: dict[str, list[str]] = {}
        for language, name in {source.language: source.name for source in by_epochs}.items():  # its most repeated
            key, step, epochs = LOSS.key(language), best.get(BEST_STEP.format(language), 0), amounts[name].epochs
            if metrics.get(key, 0) > best.get(key, 0) * (1 + _CLEAR_RISE) and (language, step) not in self._warned:
                self._warned.add((language, step))
                figures = f"{metrics[key]:.3f} after {epochs:.1f} epochs of {name}, {best[key]:.3f} at step {step}"
                since = rows_by_source(self._plan.stages, 1, int(step), state.global_step).get(name)
                by_remedy.setdefault(self._remedy(name, epochs, bool(since)), []).append(f"{language} ({figures})")
        for remedy, languages in by_remedy.items():
            logger.warning("the validation loss has risen from its best in %s. %s", listed(languages), remedy)

    def _remedy(self, source: str, epochs: float, trained_since: bool) -> str:
        if not trained_since:
            return "That source has not been trained since, so the model may be forgetting it: give it a share"
        if source in self._config.teacher_weights:
            return "The teacher may be worse at it than the model: lower teacher.weight, or change teacher.sources"
        if epochs <= 1:
            return (
                "Its text has not been repeated yet. If all languages have risen, the learning rate may be too high. "
                "Or else the model may be forgetting it: raise its share, or give it a teacher"
            )
        is_off = source not in self._config.regularisation(self._plan.regularises_repeats)
        return (
            f"The model may be learning it by heart: {'set training.repeat_regularization=auto, ' * is_off}lower its "
            "share, or cap its epochs with max_epochs: 4. A run that has begun takes those two in a new stage"
        )
