"""A run's output folder: what was resolved at its first launch, and where it can go on from."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_llama.config.loading import dump_yaml, read_yaml, validated
from open_llama.config.schema import Config
from open_llama.data.checkpoints import newest_checkpoint
from open_llama.data.cursor import CURSOR_FILE, Cursor
from open_llama.data.plan import PLAN_FILE, Plan
from open_llama.errors import UserError, blame
from open_llama.storage import write_whole

CONFIG_FILE = "run_config.yaml"
METRICS_FILE = "metrics.jsonl"
_RUN_FILES = ("checkpoint-*", "config.json", "*.safetensors", "tokenizer.json", METRICS_FILE, CONFIG_FILE)
_ELSEWHERE = "choose another training.output_dir"


@dataclass(frozen=True)
class SavedRun:
    plan: Plan
    folder: Path  # holds the model and the tokenizer
    cursor: Cursor
    finished: bool = False


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def create(self) -> None:
        with blame(f"training.output_dir: cannot create {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)

    def save(self, config: Config, plan: Plan) -> None:
        """The plan goes first, because it marks the folder as ours."""
        self.create()
        plan.save(self.path)
        write_whole(self.path / CONFIG_FILE, dump_yaml(_resolved(config, plan)))

    def saved_run(self, config: Config) -> SavedRun | None:
        """What `config` continues, or None to start at step 0. Refuses whatever would overwrite or corrupt a run."""
        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if os.path.exists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"training.output_dir: {nearest} is not a folder that can be written")
        if not (self.path / PLAN_FILE).exists():
            for found in (found for pattern in _RUN_FILES for found in self.path.glob(pattern)):
                raise UserError(f"training.output_dir: {found} would be overwritten; {_ELSEWHERE}")
        steps, final = config.training["max_steps"], Cursor.load(self.path) if self.has_final_model() else Cursor()
        # To extend a finished run needs the checkpoint of its last step. Otherwise only a later one matters.
        checkpoint = newest_checkpoint(self.path, after=final.step - 1 if final.step < steps else final.step)
        if final.step < steps:
            self._check_requested_checkpoint(config, checkpoint)
        if not (checkpoint or self.has_final_model()):
            return None
        plan = Plan.load(self.path)
        for difference in self._differences(config, plan):
            raise UserError(f"{difference} in the run in {self.path}; restore it, or {_ELSEWHERE}")

        cursor = Cursor.load(checkpoint) if checkpoint else Cursor()
        if final.step >= steps and checkpoint is None:
            return SavedRun(plan, self.path, final, finished=True)
        if checkpoint is None:
            raise UserError(
                f"training.max_steps: the run in {self.path} ended at step {final.step} and has no checkpoint of that "
                f"step. To train its model further, set model={self.path} and {_ELSEWHERE}"
            )
        if cursor.step > steps:
            raise UserError(f"training.max_steps: {steps} is below the step of {checkpoint}")
        self._check_optimizer(config)
        _check_files(plan)
        return SavedRun(plan, checkpoint, cursor)

    def begun_with(self, config: Config) -> tuple[Plan, Path] | None:
        """The plan of the run here and a folder with its tokenizer, if `config` describes that run."""
        folder = self.path if self.has_final_model() else newest_checkpoint(self.path)
        if folder is None:
            return None
        plan = Plan.load(self.path)
        return None if any(self._differences(config, plan)) else (plan, folder)

    def final_model(self) -> Path:
        if not self.has_final_model():
            raise UserError(f"model: {self.path} holds no trained model; name one with model=NAME_OR_FOLDER")
        return self.path

    def has_final_model(self) -> bool:
        return (self.path / CURSOR_FILE).exists()  # written after the model

    def _check_requested_checkpoint(self, config: Config, newest: Path | None) -> None:
        requested = config.training.get("resume_from_checkpoint")
        if isinstance(requested, str) and not (newest and Path(requested).resolve() == newest.resolve()):
            raise UserError(
                "training.resume_from_checkpoint: a run resumes from the newest checkpoint in its output_dir; "
                f"to start from other weights, set model={requested}"
            )
        if requested is False and newest:
            raise UserError(f"training.resume_from_checkpoint: a new start would overwrite {newest}; {_ELSEWHERE}")

    def _saved_config(self) -> Config:
        return validated(Config, read_yaml(self.path / CONFIG_FILE))

    def _check_optimizer(self, config: Config) -> None:
        saved = self._saved_config().training
        for key in ("optim", "optim_args"):
            before = saved.get(key)
            if config.training.get(key) != before:
                raise UserError(f"training.{key}: the optimizer state in {self.path} needs it {before or 'not set'}")

    def _differences(self, config: Config, plan: Plan) -> Iterator[str]:
        before, now = (dict(_leaves(_identity(each, plan))) for each in (self._saved_config(), config))
        for key in now | before:
            if before.get(key) != now.get(key):
                yield f"{key}: is {now.get(key, 'not set')}, and was {before.get(key, 'not set')}"


def _resolved(config: Config, plan: Plan) -> dict[str, Any]:
    """The config with its defaults and derived values filled in. It is a valid config itself."""
    tree = config.model_dump(mode="json", exclude_none=True)
    derived = {"global_batch_size": plan.global_batch_size, "lanes": plan.lanes, "languages": list(plan.languages)}
    tree["data"] = derived | tree["data"] | {"max_validation_documents": config.data.max_validation_documents}
    tree["data"]["mixture"]["policy"] = config.data.policy_of(config.data.mixture)
    return tree


def _identity(config: Config, plan: Plan) -> dict[str, Any]:
    """The keys that a resume may not change."""
    tree = _resolved(config, plan)
    del tree["trust_remote_code"], tree["data"]["skip_bad_rows"]
    return tree | {"training": {"seed": config.seed}}


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _check_files(plan: Plan) -> None:
    for source in plan.sources:
        for shard in (*source.texts.shards, *(source.validation.shards if source.validation else ())):
            if "://" not in shard.url and not (os.path.isfile(shard.url) and os.path.getsize(shard.url) == shard.size):
                raise UserError(f"data.sources.{source.name}: {shard.url} has changed or gone since the run began")
