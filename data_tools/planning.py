"""What a config will train on, found without training: its mixture plan and its rows."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from open_llama.checkpoints.folder import RunFolder, check_branch, saved_or_new_data
from open_llama.checkpoints.resume import SavedRun, future_differs, resolve_in_run, resumed_run_data
from open_llama.config.loading import extended_files, read_yaml
from open_llama.config.resolving import ResolvedConfig, resolve
from open_llama.config.schema import Config, Mixture, with_data
from open_llama.config.training_fields import Training
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import PLAN_FILE
from open_llama.data.documents import IGNORED
from open_llama.data.packing import Row
from open_llama.errors import UserError
from open_llama.mixture.plan import MixturePlan, planned_stages
from open_llama.mixture.policies import Size
from open_llama.run_config import load_config
from open_llama.run_data import RunData, new_run_data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger("open_llama.mixture")

_SAVE_STEPS = 500  # the Trainer's default
_ESCAPED = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def mixture_plans(config: Config, alphas: Sequence[float] | None, file: Path) -> dict[str, MixturePlan]:
    """Return by label a plan for each of `alphas` in place of `data.mixture`, or without any the config's own plan."""
    if not alphas:
        return {"": mixture_plan(config, file)}
    if config.branch_from:
        raise UserError("--alpha: replaces data.mixture, which a branch cannot change; override the stage's mixture")
    mixture = config.data.mixture
    cap = None if config.data.policy_of(mixture) == "unimax" else mixture.max_epochs
    configs = {f"alpha {alpha:g}": with_data(config, mixture=Mixture(alpha=alpha, max_epochs=cap)) for alpha in alphas}
    first = mixture_plan(next(iter(configs.values())))
    sizes = dict(first.sizes)
    return {label: _from_sizes(resolve(each, batch_size=first.batch_size), sizes) for label, each in configs.items()}


def mixture_plan(config: Config, file: Path | None = None) -> MixturePlan:
    """Return the mixture plan of the config's run. The sources are read only if declared sizes do not settle it.

    With the config's `file`, a branch is planned even before its parent has run.
    """
    if file and _parent_to_come(config, file):
        config, foreseen = _foreseen(config, file)
        return foreseen.plan.mixture_plan(config.steps, config)
    if begun := RunFolder(Path(config.output_dir)).started_run(config):
        plan = resumed_run_data(begun).plan if future_differs(begun) else begun.plan
        return plan.mixture_plan(begun.now.steps, config)
    config = resolve(config)
    data = config.data
    declared = {name: Size(s.size, s.size, s.size / data.seq_length) for name, s in data.sources.items() if s.size}
    counts_shards = any(stage.policy == "shards" for stage in data.configured_stages)
    streamed = not any(source.tokens for source in data.sources.values())
    if len(declared) == len(data.sources) and data.packing == "concat" and streamed and not counts_shards:
        return _from_sizes(config, declared)
    return new_run_data(config, ranks=1).plan.mixture_plan(config.steps, config)


def _parent_to_come(config: Config, file: Path) -> Path | None:
    """Return the file that the config extends and whose run will write `branch_from`, unless that is past."""
    checkpoint = Path(config.branch_from or "").expanduser()
    begun = (Path(config.output_dir) / PLAN_FILE).exists()
    if begun or checkpoint.exists() or not re.fullmatch(r"checkpoint-[1-9]\d*", checkpoint.name):
        return None
    for each in extended_files(file):
        run = Path(Training(read_yaml(each).get("training") or {}).output_dir)
        if run.resolve() == checkpoint.parent.resolve() and not RunFolder(run).has_final_model():
            return each
    return None


def _foreseen(config: Config, file: Path) -> tuple[ResolvedConfig, RunData]:
    """Return the config and the data that a run will have, once the runs that it descends from have trained."""
    if not (parent := _parent_to_come(config, file)):
        begun = RunFolder(Path(config.output_dir)).started_run(config)
        return (begun.now, resumed_run_data(begun)) if begun else (resolve(config), new_run_data(config, ranks=1))
    before, data = _foreseen(load_config(parent), parent)
    if config.branch_step > (before.steps or 0):
        raise UserError(f"branch_from: the run of {parent} ends at step {before.steps or 0}, before that checkpoint")
    interval, step = before.training.get("save_steps", _SAVE_STEPS), config.branch_step
    if interval >= 1 and step % interval and step != before.steps:
        message = "branch_from: %s saves every %d steps, and so at step %d only if its rate begins to decay there"
        logger.warning(message, parent, interval, step)
    # Which optimizer a run gets by default is known only once it begins.
    training = Training({"optim": config.training.optim}) | before.training
    before = before.replaced(branch_from=config.branch_from, training=training)
    now = resolve_in_run(config, before, data.plan)
    check_branch(saved := SavedRun(before, now, data.plan, Path(config.branch_from or ""), Cursor(step=step)))
    return now, resumed_run_data(saved, data.tokenizer)


def _from_sizes(config: ResolvedConfig, sizes: dict[str, Size]) -> MixturePlan:
    languages = {name: config.data.language_of(name) for name in sizes}
    stages = planned_stages(config.data.configured_stages, sizes, config.batch_size, config.steps)
    return MixturePlan(sizes, languages, stages, config.batch_size, config.steps, config.regularisation())


class PlacedRow(NamedTuple):
    step: int
    slot: int  # in the global batch
    source: str
    language: str
    lang_code: int
    row: Row


class Preview:
    """The rows that the config's run gets: the run that has begun in its `output_dir`, or else a new one."""

    def __init__(self, config: Config) -> None:
        self._config, self._data = config, saved_or_new_data(config)

    def mixture_plan(self) -> MixturePlan:
        return self._data.plan.mixture_plan(self._data.steps)

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._data.tokenizer.load(self._config.trust_remote_code)

    def rows(self, start_step: int, steps: int) -> Iterator[PlacedRow]:
        plan, batches = self._data.plan, self._data.batches
        for part in itertools.islice(batches.parts(batches.cursor_at(start_step, self._data.cursor)), steps):
            for slot, index, row in part.rows:
                name, language = plan.sources[index].name, plan.sources[index].language
                yield PlacedRow(part.step, slot, name, language, plan.languages.index(language), row)


def row_text(row: Row, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the targets of each document in a row as text.

    Control characters are escaped, so that no document can drive the terminal.
    """
    lines = []
    for labels in np.split(row.shift_labels, np.flatnonzero(row.position_ids == 0)[1:]):
        lines.append("")
        for ignored, run in itertools.groupby(labels.tolist(), lambda label: label == IGNORED):
            ids = list(run)
            text = "" if ignored else tokenizer.decode(ids, clean_up_tokenization_spaces=False).translate(_ESCAPED)
            lines[-1] += f"[{len(ids)} tokens of padding or context]" if ignored else text
    return "\n".join(lines)
