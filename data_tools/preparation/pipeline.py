"""Running the stages of a corpus config. Every check that needs no work comes before the first job."""

import logging
import os
from collections.abc import Sequence

from data_tools.preparation.config import STAGES, CorpusConfig, Stage
from data_tools.preparation.executors import check_executor, run_phases
from data_tools.preparation.phases import COUNTING, GB, LISTING, MEASURING, PHASES, Amounts
from data_tools.preparation.tokenizer_copy import TokenizerCopy
from data_tools.preparation.workspace import Workspace
from open_llama.base_model import tokenizer_choice
from open_llama.errors import UserError

logger = logging.getLogger("open_llama.prepare")


def run_stages(config: CorpusConfig, stages: Sequence[Stage], dry_run: bool = False) -> bool:
    """Run what is left of `stages`. Return whether they are done, which they are not if Slurm has only queued them."""
    if list(stages) == ["sample"] and not config.corpus.sample:
        raise UserError("corpus.sample: is false, so there is nothing to sample")
    check_executor(config)
    workspace = Workspace.open(config, stages[-1], dry_run)
    for earlier in STAGES[: STAGES.index(stages[0])]:
        if missing := workspace.todo[earlier]:
            other = ", or corpus.sample=false for the text as it is" if earlier == "sample" else ""
            raise UserError(
                f"data.sources.{missing[0]}: needs `open-llama {earlier}` first; use `prepare` for all stages{other}"
            )
    _check_budget(workspace)
    if "tokenize" in stages:
        workspace = workspace.with_tokenizer(TokenizerCopy(config.root).provide(workspace))
    elif "download" in stages and _tokenizer_is_remote(config):
        TokenizerCopy(config.root).provide(workspace)
    # The run config is written even where every token folder is there.
    wanted = [stage for stage in stages if workspace.todo[stage] or stage == "tokenize"]
    if not any(workspace.todo[stage] for stage in stages):
        logger.info("nothing is left to %s", stages[-1])
    done = run_phases(workspace, [phase for phase in PHASES if phase.stage in wanted])
    if done:
        workspace.check()
    return done


def budget_in_gb(config: CorpusConfig) -> tuple[dict[str, float], dict[str, float]]:
    """Return the size of each source and the amount that it keeps, in GB.

    Sizes that the config does not give are measured, and later stages reuse that work.
    """
    if config.corpus.budget is None:
        raise UserError("corpus.budget: required")
    if config.corpus.budget.sizes.keys() == config.data.sources.keys():
        workspace = Workspace(config, {}, {}, {})
    else:
        workspace = Workspace.open(config, "sample")
        if not run_phases(workspace, [LISTING, MEASURING] if workspace.todo["download"] else [COUNTING]):
            raise UserError("corpus.budget.sizes: are being measured; run this again when the job has ended")
    amounts = Amounts(workspace)
    sizes, keep = ({name: size / GB for name, size in each.items()} for each in (amounts.sizes, amounts.keep))
    return sizes, keep


def _check_budget(workspace: Workspace) -> None:
    """Refuse a total that cannot be met, if the config gives all the sizes that this follows from."""
    budget = workspace.config.corpus.budget
    if budget and budget.sizes.keys() == workspace.config.data.sources.keys():
        _ = Amounts(workspace).keep


def _tokenizer_is_remote(config: CorpusConfig) -> bool:
    try:
        choice = tokenizer_choice(config)[1]
    except UserError:  # downloading text needs none
        return False
    return isinstance(choice, str) and not os.path.exists(os.path.expanduser(choice))
