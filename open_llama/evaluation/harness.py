"""The items of a multiple-choice task of lm-evaluation-harness, with the requests that the harness would make."""

import itertools
import os
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from open_llama.errors import UserError, as_user_error, near_matches
from open_llama.storage import read_text

if TYPE_CHECKING:
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks import TaskManager

_GROUP = re.compile(r"""^group:\s*["']?([\w.-]+)""", re.MULTILINE)
_PYTHON_SEED, _OTHER_SEED = 0, 1234  # the harness's defaults, which choose a task's examples


class Item(NamedTuple):
    choices: list[tuple[str, str]]  # each one's context and text
    sizes: list[int]  # the bytes by which `acc_bytes` divides their scores
    answers: list[int]  # the choices that are right
    origin: str  # for a message
    as_harness: bool = False  # which takes the first of choices that tie

    @property
    def right_text(self) -> str:
        return "".join(self.choices[self.answers[0]])


def harness_items(name: str, most: int | None, examples: bool) -> Iterator[Item]:
    """Return the first items of the task with this name or YAML file. A group's tasks give theirs in turn."""
    path = os.path.expanduser(name)
    if name.endswith((".yaml", ".yml")) and not os.path.isfile(path):
        raise UserError(f"there is no file {name}")
    with _seeded_as_the_harness():
        # A group's YAML can only be loaded by its name, with the tasks that it lists.
        group = _GROUP.search(read_text(Path(path))) if os.path.isfile(path) else None
        folder, path = (os.path.dirname(os.path.abspath(path)), group[1]) if group else (None, path)
        manager = _manager(folder, with_its_own_tasks=not os.path.isfile(path))
        if not (os.path.isfile(path) or path in manager.task_index):
            hint = "".join(f"; did you mean {near}?" for near in near_matches(name, manager.all_tasks)[:1])
            raise UserError(f"lm-evaluation-harness has no task {name}{hint}")
        if entry := manager.task_index.get(name):  # refused before its data is downloaded, where its own file tells
            _check_kind(name, (entry.cfg or {}).get("output_type", "multiple_choice"))
        with as_user_error(f"cannot load {name}"):
            tasks = [list(_items(task, most, examples)) for task in manager.load(path)["tasks"].values()]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*tasks)))


@cache  # listing its own tasks takes seconds
def _manager(folder: str | None, with_its_own_tasks: bool) -> "TaskManager":
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise UserError("lm_eval needs the tasks extra: pip install lm-eval") from None
    return TaskManager(include_path=folder, include_defaults=with_its_own_tasks)


@contextmanager
def _seeded_as_the_harness() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _check_kind(name: str, kind: str) -> None:
    if kind != "multiple_choice":
        words = "generative" if kind == "generate_until" else "not multiple-choice"
        raise UserError(f"{name} is {words} (its output_type is {kind}); only multiple-choice tasks are scored here")


def _items(task: "ConfigurableTask", most: int | None, examples: bool) -> Iterator[Item]:
    name = task.task_name
    _check_kind(name, task.OUTPUT_TYPE)
    if task.config.process_results:
        raise UserError(f"{name} has a metric of its own (process_results), and only accuracy is taken here")
    task.set_fewshot_seed(_OTHER_SEED)
    shots = task.config.num_fewshot or 0 if examples else 0
    for number, document in task.doc_iterator(limit=most):
        origin = f"{name}, item {number + 1}"
        with as_user_error(origin):
            context = task.fewshot_context(document, num_fewshot=shots, gen_prefix=task.doc_to_prefix(document))
            requests = task.construct_requests(doc=document, ctx=context, metadata=(name, number, 1))
            choices = task.doc_to_choice(document)
            gold = task.doc_to_text(document) if task.multiple_input else task.doc_to_target(document)
        golds = [choices.index(each) if each in choices else each for each in (gold if type(gold) is list else [gold])]
        if not (answers := [int(each) for each in golds if each in range(len(choices))]):
            raise UserError(f"{origin}: its target, {gold!r}, is none of its {len(choices)} choices")
        pairs = [_with_spaces_moved(*request.args) for request in requests[: len(choices)]]
        yield Item(pairs, [max(1, len(choice.encode())) for choice in choices], answers, origin, as_harness=True)


def _with_spaces_moved(context: str, choice: str) -> tuple[str, str]:
    """The spaces at the end of a context belong to the first token of the choice."""
    kept = context.rstrip()
    return kept, context[len(kept) :] + choice
