"""The run folder (`training.output_dir`): what a launch finds there.

data_plan.json, run_config.yaml   the order of the rows, and the config with its defaults filled in
checkpoint-N/                     see checkpoint.py
metrics.jsonl                     see metrics_file.py; beside it lie samples.jsonl and item_scores.json
model files, cursor.json          the final model, with checksums.json; the cursor is written last
"""

import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from open_llama.base_model import model_file
from open_llama.checkpoints import migrate
from open_llama.checkpoints.checkpoint import (
    STAGING,
    best_step,
    checkpoint_fault,
    checkpoints_in,
    newest_checkpoint,
    whole_checkpoints,
)
from open_llama.checkpoints.damage import final_model_fault, verify_model
from open_llama.checkpoints.history import (
    HISTORY_FILE,
    History,
    history_of_run,
    joined,
    load_history,
    public_name,
    save_history,
)
from open_llama.checkpoints.resume import SavedRun, differences, resolve_in_run, resumed_run_data, stored_form
from open_llama.config.loading import dump_yaml, stored_config
from open_llama.config.schema import Config, DocumentTokenKeys, with_data
from open_llama.console import listed
from open_llama.data.cursor import CURSOR_FILE, Cursor
from open_llama.data.data_plan import PLAN_FILE, PLAN_VERSION, DataPlan, Phase
from open_llama.errors import UserError, as_user_error
from open_llama.evaluation.metrics_file import FORMAT_VERSION, METRICS_FILE, metrics_lines, write_lines
from open_llama.evaluation.results import samples_up_to, write_samples
from open_llama.run_data import TODAYS_RULES, Rules, RunData, new_run_data
from open_llama.storage import read_versioned, whole_folder, write_versioned, write_whole

logger = logging.getLogger(__name__)

CONFIG_FILE = "run_config.yaml"
BASE_SCORES_FILE = "base_results.json"
ID_FILE = "run_id.json"
RESUMES_FILE = "resumes.json"
WANDB_FILE = "wandb_run.json"
# What a new run would overwrite in a folder that is not ours.
_OVERWRITTEN = ("checkpoint-*", "config.json", "*.safetensors", "tokenizer.json", METRICS_FILE, CONFIG_FILE)
_ID_VERSION = _RESUMES_VERSION = 1
_IN_A_BRANCH = {
    "data.stages": ". Its list of stages replaces the parent's, and so must begin with those",
    "data.sources": ". It can add a source under another name, and a stage that gives this one the weight 0",
}
_ELSEWHERE = "choose another training.output_dir"


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run. It need not exist yet."""

    path: Path

    def saved_run(self, config: Config) -> SavedRun | None:
        """Return the run that `config` continues, or None if it starts at step 0.

        Whatever would overwrite or corrupt a run is refused, such as a config that changes the rows trained so far.
        """
        if not (self.path / PLAN_FILE).exists():
            for found in (found for pattern in _OVERWRITTEN for found in self.path.glob(pattern)):
                raise UserError(f"training.output_dir: {found} would be overwritten; {_ELSEWHERE}")
        if not (self.has_final_model() or checkpoints_in(self.path)):
            self._check_requested_checkpoint(config, None)
            return None
        plan = self.plan()
        if late := config.late_matches({source.name for source in plan.sources}):
            logger.warning(
                "{lang} did not match %s when the run began, so that is not read. To add it, give the entry languages",
                listed(late),
            )
        before = self.saved_config()
        config = resolve_in_run(config, before, plan)
        steps, final = config.training.max_steps, Cursor.load(self.path) if self.has_final_model() else Cursor()
        if final.step >= steps and (fault := final_model_fault(self.path)):
            if self.source_of_final_model(final.step, best=False) is None:
                raise UserError(
                    f"the final model in {self.path} is damaged, and has no checkpoint of its step: {fault}"
                )
            logger.warning("the final model is written again from its checkpoint: %s", fault)
            final = Cursor()
        # A finished run is extended from the checkpoint of its last step. Otherwise only a later one matters.
        checkpoint = newest_checkpoint(self.path, after=final.step - 1 if final.step < steps else final.step)
        if final.step < steps:
            self._check_requested_checkpoint(config, checkpoint)
        if not (checkpoint or self.has_final_model()):
            return None
        migrate.warn_of_credentials(self.path, before)
        cursor = Cursor.load(checkpoint) if checkpoint else final
        if config.branch_from and last_names(config.branch_from) != last_names(before.branch_from):
            origin = f"branched from {before.branch_from}" if before.branch_from else "is no branch"
            raise UserError(f"branch_from: the run in {self.path} {origin}; remove the key to go on, or {_ELSEWHERE}")
        for difference in differences(before, config, plan, cursor.step):
            raise UserError(f"{difference} in the run in {self.path}; restore it, or {_ELSEWHERE}")

        if final.step >= steps and checkpoint is None:
            return SavedRun(before, config, plan, self.path, final, finished=True)
        if checkpoint is None:
            raise UserError(
                f"training.max_steps: the run in {self.path} ended at step {final.step} and has no checkpoint of that "
                f"step. To train its model further, set model={self.path} and {_ELSEWHERE}"
            )
        if cursor.step > steps:
            raise UserError(f"training.max_steps: {steps} is below the step of {checkpoint}")
        _check_optimizer(before, config, self.path)
        return SavedRun(before, config, plan, checkpoint, cursor)

    def _check_requested_checkpoint(self, config: Config, newest: Path | None) -> None:
        """Refuse a `resume_from_checkpoint` that asks for anything but the newest checkpoint."""
        requested = config.training.resume_from_checkpoint
        if isinstance(requested, str) and not (newest and Path(requested).resolve() == newest.resolve()):
            raise UserError(
                "training.resume_from_checkpoint: a run resumes from the newest checkpoint in its output_dir; "
                f"to start from other weights, set model={requested}"
            )
        if requested is False and newest:
            raise UserError(
                f"training.resume_from_checkpoint: a new start would overwrite {newest}; remove the key to go on from "
                f"there, or {_ELSEWHERE}"
            )

    def started_run(self, config: Config) -> SavedRun | None:
        """Return the run in this folder if `config` describes it, or the one that it is about to branch from.

        Its checksums are not verified.
        """
        final = Cursor.load(self.path).step if self.has_final_model() else 0
        folder = newest_checkpoint(self.path, after=final, verify_checksums=False) or (self.path if final else None)
        saved = self.run_at(folder, config) if folder else None
        if saved and not any(differences(saved.config, saved.now, saved.plan, saved.cursor.step)):
            return saved
        return parent_run(config, verify_checksums=False) if config.branch_from else None

    def run_at(self, folder: Path, config: Config, branching: bool = False) -> SavedRun:
        """Return the run at a checkpoint or at its final model, whether or not `config` can go on from there."""
        before, plan = self.saved_config(), self.plan()
        before = before.replaced(branch_from=os.path.abspath(folder)) if branching else before
        return SavedRun(before, resolve_in_run(config, before, plan), plan, folder, Cursor.load(folder))

    def branch(self, config: Config) -> None:
        """Make this folder a copy of the run in `branch_from` as it was at that checkpoint, ready to be resumed."""
        saved = parent_run(config, verify_checksums=True)
        parent, step = RunFolder(saved.folder.parent), saved.cursor.step
        # The best checkpoint so far may become the final model.
        best = parent.source_of_final_model(step, best=True) if config.training.load_best_model_at_end else None
        verify_model(best or saved.folder, "branch_from")
        logger.info("branching from %s", saved.folder)
        migrate.announce(parent.path)
        self.save(saved.config, replace(saved.plan, earlier=parent.history(saved.cursor)))
        write_lines(self.path, (line for line in metrics_lines(parent.path) if line.step <= step))
        write_samples(self.path, [each for each in samples_up_to(parent.path, step) if each.step is not None])
        self.save_base_scores(parent.base_scores())
        self._take_new_id()
        for checkpoint in dict.fromkeys([saved.folder, best or saved.folder]):
            with whole_folder(self.path / checkpoint.name, self.path / STAGING / checkpoint.name) as staged:
                shutil.copytree(checkpoint, staged, dirs_exist_ok=True, copy_function=shutil.copyfile)

    def check_writable(self) -> None:
        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if os.path.exists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"training.output_dir: {nearest} is not a folder that can be written")

    def create(self) -> None:
        with as_user_error(f"training.output_dir: cannot create {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)

    def save(self, config: Config, plan: DataPlan) -> None:
        """Write the data plan and the config. The plan goes first, because it marks the folder as ours."""
        self.create()
        plan.save(self.path)
        write_whole(self.path / CONFIG_FILE, dump_yaml(stored_form(config, plan)))

    def saved_config(self) -> Config:
        return stored_config(self.path / CONFIG_FILE, migrate.without_data_version)

    def plan(self) -> DataPlan:
        saved = read_versioned(self.path / PLAN_FILE, PLAN_VERSION)
        with as_user_error(f"{self.path / PLAN_FILE} is damaged"):
            return DataPlan.from_json(migrate.plan(saved, self.path))

    def history(self, cursor: Cursor) -> History:
        return history_of_run(self.saved_config(), self.plan(), cursor, self.path.resolve().name, self.id())

    def has_final_model(self) -> bool:
        return (self.path / CURSOR_FILE).exists()

    def final_model(self) -> Path:
        """Return the folder of the final model, or raise a `UserError` if the run has none yet."""
        if not self.has_final_model():
            raise UserError(f"model: {self.path} holds no trained model; name one with model=NAME_OR_FOLDER")
        return self.path

    def source_of_final_model(self, step: int, best: bool) -> Path | None:
        """Return the checkpoint to copy as the final model: that of `step`, or with `best` the best one up to it."""
        whole = {at: each for at, each in whole_checkpoints(self.path).items() if at <= step}
        wanted = best_step(whole[max(whole)]) if best and whole else None
        return whole[wanted] if wanted in whole else whole.get(step)

    def step_of_final_model(self) -> int:
        """Return the step of the final model's weights, which `load_best_model_at_end` can put before the last."""
        step = Cursor.load(self.path).step
        source = self.source_of_final_model(step, self.saved_config().training.load_best_model_at_end)
        return Cursor.load(source).step if source else step

    def base_scores(self) -> dict[str, float]:
        """Return the scores of the base model before its vocabulary was extended, or {} if none were taken."""
        path = self.path / BASE_SCORES_FILE
        return read_versioned(path, FORMAT_VERSION) if path.exists() else {}

    def save_base_scores(self, scores: dict[str, float] | None) -> None:
        if scores:
            write_versioned(self.path / BASE_SCORES_FILE, FORMAT_VERSION, scores)
        else:
            (self.path / BASE_SCORES_FILE).unlink(missing_ok=True)

    def resumes(self) -> list[int]:
        """Return the steps at which the run was resumed. Its metrics hide them: they equal an unbroken run's."""
        path = self.path / RESUMES_FILE
        return read_versioned(path, _RESUMES_VERSION).get("steps", []) if path.exists() else []

    def note_launch(self, step: int) -> None:
        """Record that a launch starts at `step`, and forget the resumes at later steps."""
        try:
            earlier = [each for each in self.resumes() if each < step]
        except UserError:  # only the report reads this file, so damage to it must not stop a run
            earlier = []
        if step:
            write_versioned(self.path / RESUMES_FILE, _RESUMES_VERSION, {"steps": [*earlier, step]})
        else:
            (self.path / RESUMES_FILE).unlink(missing_ok=True)
            self._take_new_id()

    def id(self) -> str | None:
        """Return what tells this run from all others on the Hub, or None if the run has no id."""
        path = self.path / ID_FILE
        return read_versioned(path, _ID_VERSION).get("id") if path.exists() else None

    def _take_new_id(self) -> None:
        write_versioned(self.path / ID_FILE, _ID_VERSION, {"id": uuid.uuid4().hex})


def parent_run(config: Config, verify_checksums: bool) -> SavedRun:
    """Return the run at the checkpoint in `branch_from`, or refuse a config that could not resume it there."""
    checkpoint = Path(config.branch_from or "").expanduser()
    parent = RunFolder(checkpoint.parent)
    if not ((parent.path / PLAN_FILE).exists() and checkpoint in checkpoints_in(parent.path).values()):
        there = [*checkpoints_in(checkpoint).values(), *checkpoints_in(parent.path).values()]
        hint = f"; there are {', '.join(map(str, there[:10]))}" if there and checkpoint not in there else ""
        if not (hint or checkpoint.exists()):
            raise UserError(
                f"branch_from: {checkpoint} does not exist, so train its run first. Before that only `open-llama plan` "
                "shows a branch, if its config extends that of the run"
            )
        raise UserError(f"branch_from: {checkpoint} is no checkpoint-N inside the folder of its run{hint}")
    if fault := checkpoint_fault(checkpoint, verify_checksums):
        raise UserError(f"branch_from: {checkpoint} cannot be resumed: {fault}")
    saved = parent.run_at(checkpoint, config, branching=True)
    check_branch(saved)
    return saved


def check_branch(saved: SavedRun) -> None:
    """Refuse a config that could not go on from the parent's checkpoint, which need not exist yet."""
    own = Path(saved.now.output_dir).resolve()
    if own == saved.folder.parent.resolve() or own.is_relative_to(saved.folder.resolve()):
        raise UserError(f"branch_from: a branch needs a folder of its own; {_ELSEWHERE}")
    _check_optimizer(saved.config, saved.now, saved.folder.parent)
    for difference in differences(saved.config, saved.now, saved.plan, saved.cursor.step):
        remedy = next((text for key, text in _IN_A_BRANCH.items() if difference.startswith(key)), "")
        raise UserError(f"{difference} in the run in {saved.folder.parent}; a branch cannot change that{remedy}")
    if (steps := saved.now.steps) and steps < saved.cursor.step:
        raise UserError(
            f"training.max_steps: {steps} is below the step of {saved.folder}; it counts from the parent's start"
        )


def _check_optimizer(before: Config, now: Config, run: Path) -> None:
    """Refuse another optimizer than the one whose state was saved."""
    for key in ("optim", "optim_args"):
        if now.training.get(key, saved := before.training.get(key)) != saved:
            raise UserError(f"training.{key}: was {saved or 'not set'} for the optimizer state in {run}, and must stay")


def last_names(checkpoint: str | None) -> tuple[str, ...]:
    """Return the names of a checkpoint and of its run folder, which stay the same when that folder moves."""
    return Path(os.path.abspath(checkpoint)).parts[-2:] if checkpoint else ()


def as_stored(config: Config) -> tuple[Config, Rules]:
    """Return what gives the holdout of the run in `output_dir` or `model`, and the tokens around its documents."""
    model = Path(config.model).expanduser() if isinstance(config.model, str) else None
    run, of_model = RunFolder(Path(config.output_dir)), stored_plan(model) if model else None
    own = run.plan() if (run.path / PLAN_FILE).exists() else None
    if (plan := of_model if model else own) and plan.document_tokens and not config.data.document_tokens:
        config = with_data(config, document_tokens=DocumentTokenKeys(**plan.document_tokens._asdict()))
    if (plan := own or of_model) is None:
        return config, TODAYS_RULES
    data, planned = config.data, {source.name for source in plan.sources}
    scored = {source.language for source in plan.sources if source.validation and source.name in data.sources}
    joining = (name for name in data.sources if name not in planned and data.language_of(name) in scored)
    rules = migrate.rules_of_run(plan, data.max_validation_documents)
    return config, replace(rules, scored_apart=(*plan.scored_apart, *joining))


def _run_of(model: Path) -> RunFolder | None:
    """Return the run whose final model or checkpoint is in this folder, if there is one."""
    return next((RunFolder(each) for each in (model, model.parent) if (each / PLAN_FILE).exists()), None)


def stored_plan(model: Path) -> DataPlan | None:
    return run.plan() if (run := _run_of(model)) else None


def history_of(models: Iterable[str]) -> History:
    """Return the phases that these models have come through here. An earlier release's are found in its run."""

    def of(model: str) -> History:
        if file := model_file(model, HISTORY_FILE):
            return load_history(Path(file))
        run = _run_of(folder := Path(model).expanduser())
        return run.history(Cursor.load(folder)) if run and (folder / CURSOR_FILE).exists() else ()

    return joined(map(of, models))


def note_derivation(model: Path, name: str, how: str, parents: Sequence[str]) -> None:
    """Give the model in a folder, which a tool has made and which will have this name, its parents' history."""
    save_history(model, (*history_of(parents), Phase(name, how, tuple(map(public_name, parents)))))


def saved_or_new_data(config: Config, rules: Rules | None = None) -> RunData:
    """Return the data that the config's run gets: that of the run begun in its `output_dir`, or else of a new one."""
    begun = RunFolder(Path(config.output_dir)).started_run(config)
    rules = rules or migrate.rules_in(config.output_dir, config.data.max_validation_documents)
    return resumed_run_data(begun) if begun else new_run_data(config, 1, rules)
