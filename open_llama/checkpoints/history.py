"""A model's history, for its card: the runs, branches and tools that it has come through. Its folder carries that."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from open_llama.config.schema import Config
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import DataPlan, Phase
from open_llama.errors import as_user_error
from open_llama.sections import type_adapter
from open_llama.storage import read_versioned, write_versioned

HISTORY_FILE, _VERSION = "history.json", 1
_BRANCHED = "branched"

History = tuple[Phase, ...]


def history_of_run(config: Config, plan: DataPlan, cursor: Cursor, name: str, identity: str | None) -> History:
    """Return what came before a run, and then its own phase up to the cursor. A branch counts only its own tokens."""
    tokens, first = Counter(plan.tokens_seen(cursor)), 0
    for phase in reversed(plan.earlier) if config.branch_from else ():
        first = max(first, phase.steps[1] if phase.steps else 0)
        for by_source in phase.tokens.values():
            tokens.subtract(by_source)
        if phase.how != _BRANCHED:
            break
    by_language: dict[str, dict[str, int]] = {}
    for source in (source for source in plan.sources if tokens[source.name]):
        by_language.setdefault(source.language, {})[source.name] = tokens[source.name]
    parent = config.branch_from or (config.model if isinstance(config.model, str) else None)
    how = _BRANCHED if config.branch_from else "continued" if parent else "pretrained"
    parents = (public_name(parent),) if parent else ()
    own = Phase(
        name, how, parents, (first, cursor.step), plan.seq_length, by_language, identity, config.config_overrides or {}
    )
    return plan.earlier if first == cursor.step else (*plan.earlier, own)


def joined(histories: Iterable[History]) -> History:
    """Return the phases of several models. A run that more than one has come through stands once, as far as any got."""
    phases: dict[object, Phase] = {}
    for phase in (phase for history in histories for phase in history):
        key = phase.identity or (phase.name, phase.how, phase.parents)
        phases[key] = max(phases.get(key, phase), phase, key=lambda each: each.steps or ())
    return tuple(phases.values())


def public_name(model: str) -> str:
    """Return a model's name without the folders above it, which may tell of the user. A checkpoint keeps its run's."""
    if not (os.path.isabs(path := os.path.expanduser(model)) or os.path.exists(path)):
        return model
    folder = Path(os.path.abspath(path))
    return f"{folder.parent.name}/{folder.name}" if folder.name.startswith("checkpoint-") else folder.name


def save_history(model: Path, history: History) -> None:
    write_versioned(model / HISTORY_FILE, _VERSION, {"phases": list(map(asdict, history))})


def load_history(file: Path) -> History:
    with as_user_error(f"{file} is damaged"):
        return tuple(map(type_adapter(Phase).validate_python, read_versioned(file, _VERSION)["phases"]))
