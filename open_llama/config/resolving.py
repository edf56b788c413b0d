"""Resolving a config for one launch or tool: its global batch, its length and its stages in steps, and its defaults."""

import math
from collections.abc import Mapping

from pydantic import Field

from open_llama.config.schema import Config, global_batch_size
from open_llama.config.training_fields import NO_EPOCHS, Training
from open_llama.errors import UserError


class ResolvedConfig(Config):
    """A config with `max_steps` in place of `max_tokens`, and with a whole `start_step` in every stage."""

    batch_size: int = Field(exclude=True)  # the rows in a step
    fixed_fractions: dict[float, int] = Field(exclude=True)  # the step of each stage that was given as a fraction
    chosen_settings: tuple[str, ...] = Field((), exclude=True)  # of the optimizer: a launch gave them

    @property
    def steps(self) -> int | None:
        """The length of the run, if the config gives one."""
        return self.training.max_steps or None


def resolve(
    config: Config,
    ranks: int = 1,
    batch_size: int | None = None,
    fixed: Mapping[float, int] | None = None,
    done: tuple[int, int] = (0, 0),
) -> ResolvedConfig:
    """Return the config as it counts in a new run on so many ranks. One that is resolved already stays as it is.

    Args:
        batch_size: the rows in a step, if an earlier launch has decided them.
        fixed: the steps that an earlier launch has made of fractions, which then keep them.
        done: a step, and the tokens before it. Those steps may have had another size, if this is a branch.
    """
    if isinstance(config, ResolvedConfig):
        return config
    batch_size = batch_size or global_batch_size(config, ranks)
    step_tokens, given, fractions = batch_size * config.data.seq_length, config.training, {}
    training = given.in_steps(step_tokens, done)
    lead = done[0] - done[1] / step_tokens if given.max_tokens else 0  # so that a fraction is of the tokens
    for fraction in (stage.start_step for stage in config.data.stages if isinstance(stage.start_step, float)):
        step = math.ceil(round(lead + fraction * (training.max_steps - lead), 6))
        if lead and step < done[0]:
            step = math.ceil(done[0] * fraction * given.max_tokens / done[1])
        fractions[fraction] = (fixed or {}).get(fraction) or step
        if not (training.max_steps or fractions[fraction]):
            raise UserError(f"training.max_steps: required, because a stage starts at {fraction} of the run")
    starts = [fractions.get(stage.start_step, stage.start_step) for stage in config.data.stages]
    if starts != sorted(set(starts)):
        raise UserError(f"data.stages: each start_step must be above the one before, and they come to {starts}")
    stages = [each.replaced(start_step=start) for each, start in zip(config.data.stages, starts, strict=True)]
    keys = dict(config) | {"training": training, "data": config.data.replaced(stages=stages) if stages else config.data}
    return ResolvedConfig.model_construct(
        config.model_fields_set, batch_size=batch_size, fixed_fractions=fractions, **keys
    )


def check_trainable(config: Config) -> None:
    """Refuse a config that lacks what training needs. The tools that only read its data do without that."""
    if config.model is None:
        raise UserError("model: required, as a name, a folder or {config: {model_type: llama, ...}}")
    if config.lora and not isinstance(config.model, str):
        raise UserError("lora: needs weights to adapt; give model as a name or a folder")
    if config.teacher and not (config.teacher.model or isinstance(config.model, str)):
        raise UserError("teacher.model: required, because a model from scratch has nothing to teach")
    if not (config.training.max_steps or config.training.max_tokens):
        raise UserError(f"training.max_steps: required, or max_tokens, because {NO_EPOCHS}")


def with_defaults(config: Config, given: Training) -> Training:
    """Return these `training` keys, whose length is in steps, with our defaults for pretraining.

    training/optimizers.py has those of the optimizer, and training/launch.py those that suit the machine.
    """
    defaults = {
        "output_dir": config.output_dir,
        "seed": config.seed,
        "eval_strategy": "steps",
        "eval_steps": math.ceil(given.max_steps / 10),
        "eval_on_start": given.eval_strategy != "no",
        "logging_steps": min(math.ceil(given.max_steps / 50), 100),
    }
    if given.load_best_model_at_end:
        defaults["save_steps"] = given.get("eval_steps", defaults["eval_steps"])
    return Training(defaults) | given
