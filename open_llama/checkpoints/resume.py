"""Resuming a run: what its config may no longer change, and its data for the steps to come.

Whatever decided the steps that are done must stay as it was. Files may move, and stages and sources may be added.
"""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from open_llama.base_model import tokenizer_choice
from open_llama.checkpoints.migrate import unrecorded_base
from open_llama.config.resolving import ResolvedConfig, resolve
from open_llama.config.schema import Config, Data, with_data
from open_llama.config.source_keys import LOCATIONS, SourceConfig, Split
from open_llama.console import with_progress
from open_llama.credentials import has_credentials
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import DataPlan, PlannedSource
from open_llama.data.holdout import ONLY_COPIES
from open_llama.data.listing import remote_splits
from open_llama.data.records import Skipped
from open_llama.data.sources import Scored, Source, ValidationDocuments, both_splits, source_type, validation_documents
from open_llama.data.streams import Demand
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError
from open_llama.evaluation.validation import ValidationSet
from open_llama.fingerprint import base_difference, is_local, model_name
from open_llama.mixture.plan import Shape, planned_stages
from open_llama.mixture.policies import Size
from open_llama.run_data import RunData, as_planned, planned_sources, report_copies, size_request
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.run_tokenizer import NamedTokenizer, RunTokenizer, load_tokenizer, missing_language_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_FREE_IN_A_BRANCH = ("data.seq_length", "data.global_batch_size", "config_overrides")


@dataclass(frozen=True)
class SavedRun:
    """A run that has begun, as its newest checkpoint or its final model has it."""

    config: Config  # of its last launch
    now: ResolvedConfig  # the config that goes on with it, from `resolve_in_run`
    plan: DataPlan
    folder: Path  # holds the model and the tokenizer
    cursor: Cursor
    finished: bool = False


def resolve_in_run(config: Config, before: Config, plan: DataPlan) -> ResolvedConfig:
    """Return the config as it counts from here on, in the run that has this plan and was last launched with `before`.

    It lacks the sources that `{lang}` matches only now. A stage that starts at a fraction keeps its step, unless the
    length of the run changes.
    """
    late = set(config.late_matches({source.name for source in plan.sources}))
    sources = {name: source for name, source in config.data.sources.items() if name not in late}
    config = with_data(config, sources=sources)
    batch_size, first = config.data.global_batch_size or plan.global_batch_size, before.branch_step
    done = first, plan.places_before(first)
    steps = config.training.in_steps(batch_size * config.data.seq_length, done).max_steps
    fixed = plan.fixed_fractions if steps in (0, before.training.max_steps) else None
    return resolve(config, batch_size=batch_size, fixed=fixed, done=done)


def stored_form(config: Config, plan: DataPlan) -> dict[str, Any]:
    """Return the config with its defaults and derived values filled in. The result is a valid config itself."""
    tree = config.model_dump(mode="json", exclude_none=True)
    derived = {"global_batch_size": plan.global_batch_size, "lanes": plan.lanes, "languages": list(plan.languages)}
    tree["data"] = derived | tree["data"] | {"max_validation_documents": config.data.max_validation_documents}
    if plan.document_tokens:
        tree["data"]["document_tokens"] = plan.document_tokens._asdict() | tree["data"].get("document_tokens", {})
    tree["data"]["mixture"]["policy"] = config.data.policy_of(config.data.mixture)
    return tree


def differences(before: Config, now: ResolvedConfig, plan: DataPlan, step: int) -> Iterator[str]:
    """Yield a message for each key that would have changed the steps before `step`.

    Local files and the tokenizer are left out, because they are compared by content when they are read. A local base
    model is compared by content here.
    """
    # In the steps that are done, a stage at a fraction began where the plan has it, whatever the length is now.
    began: dict[float, int] = {new: plan.fixed_fractions.get(each, new) for each, new in now.fixed_fractions.items()}
    stages = [each.replaced(start_step=began.get(each.start_step, each.start_step)) for each in now.data.stages]
    now = with_data(now, stages=stages)
    for name in plan.sources_before(step):
        if name not in now.data.sources:
            yield f"data.sources.{name}: is not set (a stage can end its share), and was a source"
            return
    listed = now.data.languages or []
    if listed[: len(plan.languages)] != list(plan.languages[: len(listed)]):
        yield f"data.languages: is {listed}, and began with {list(plan.languages)}"
    old, new = (dict(leaves(_past(each, before, now, plan, step))) for each in (before, now))
    for key in new | old:
        is_free = key.startswith(_FREE_IN_A_BRANCH) and step == before.branch_step
        if old.get(key) != new.get(key) and not (is_free or has_credentials(old.get(key))):
            hint = f" (only steps from {step} on can change)" if key.startswith(("data.stages", "data.mixture")) else ""
            kept = " (only a new branch can change that)" * key.startswith(_FREE_IN_A_BRANCH)
            yield f"{key}: is {new.get(key, 'not set')}{hint}, and was {old.get(key, 'not set')}{kept}"
    if difference := base_difference(before, now, plan.base or unrecorded_base(before, now)):
        yield difference


def future_differs(saved: SavedRun) -> bool:
    """Return whether the steps to come have other stages, sources or rows, or a larger budget where that counts."""
    known, before, now = saved.plan.sources_before(saved.cursor.step), saved.config, saved.now
    grows = now.training.max_steps > before.training.max_steps
    if grows and any(stage.needs_budget for stage in now.data.configured_stages):
        return True
    if saved.plan.shape != (now.batch_size, now.data.seq_length):
        return True
    old, new = (
        (
            [(stage.start_step, stage.mixture, stage.source_weights) for stage in data.configured_stages[1:]],
            {name: source for name, source in data.sources.items() if name not in known},
        )
        for data in (before.data, now.data)
    )
    return old != new or (bool(new[1]) and before.data.mixture.weights != now.data.mixture.weights)


def pinned_splits(before: Data, now: Data, name: str) -> list[Split]:
    """Return the splits of a source that are read from the URLs in the plan. The files of the others may move.

    URLs that were saved with credentials have to move, because a config can no longer hold them.
    """
    source, validation = before.sources[name].model_dump(exclude={"validation"}), before.source(name).validation
    saved = {"train": source, "validation": source if validation.split else validation.files}
    return [split for split in remote_splits(now.source(name)) if not has_credentials(saved[split])]


def _past(config: Config, before: Config, now: Config, plan: DataPlan, step: int) -> dict[str, Any]:
    """Return the keys of `config`, which is `before` or `now`, that decided the steps before `step`."""
    tree, known = stored_form(config, plan), plan.sources_before(step)
    data = tree["data"]
    for key in ("trust_remote_code", "attn_implementation", "time_limit", "branch_from", "teacher", "tasks", "samples"):
        tree.pop(key, None)
    for key in ("skip_bad_rows", "languages", "max_cached_bytes"):  # the plan says which sources are cached
        data.pop(key, None)
    tree["training"] = {"seed": config.seed}

    data["sources"] = {name: data["sources"][name] for name in known}
    data["stages"] = {str(i): stage for i, stage in enumerate(data["stages"]) if stage["start_step"] < step}
    languages = {before.data.language_of(name) for name in known}
    for holder in (data["mixture"], *(stage.get("mixture", stage) for stage in data["stages"].values())):
        holder["weights"] = {key: value for key, value in holder.get("weights", {}).items() if key in languages}

    default = data.pop("validation", {"holdout": 0})
    for name, source in data["sources"].items():
        remote, validation = pinned_splits(before.data, now.data, name), dict(source.get("validation", default))
        if "train" not in remote:
            source = {key: value for key, value in source.items() if key not in LOCATIONS}
        if "validation" not in remote:
            validation |= {key: "local" for key in validation if key in LOCATIONS}
        data["sources"][name] = source | {"validation": validation}

    if all(isinstance(each.tokenizer, str | None) for each in (before, now)):
        tree.pop("tokenizer", None)
    if model_name(before) and is_local(now):
        tree["model"] = type(config.model).__name__
    return tree


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested dicts."""
    for key, value in tree.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def resumed_run_data(saved: SavedRun, foreseen: RunTokenizer | None = None) -> RunData:
    """Return the data of a begun run: its saved plan, with what the config adds for the steps to come.

    A checkpoint that does not exist yet will have the `foreseen` tokenizer.
    """
    config = saved.now
    data, plan, step = config.data, saved.plan, saved.cursor.step
    replanned = future_differs(saved)
    known = set(plan.sources_before(step))
    kept = [source for source in plan.sources if not replanned or source.name in known]
    sources = tuple(relocated(source, data, saved.config.data) for source in with_progress(kept, "checking sources"))
    languages = tuple(dict.fromkeys([*plan.languages, *(data.languages or data.source_languages)]))
    plan = replace(plan, sources=sources, languages=languages)
    for fraction, start in config.fixed_fractions.items():
        if plan.fixed_fractions.get(fraction, start) < step < start:
            logger.warning(
                "data.stages: the stage at %g of the run had begun, and in this longer run it pauses until step %d. "
                "To keep it, give it start_step: %d",
                *(fraction, start, plan.fixed_fractions[fraction]),
            )
    plan = replace(plan, fixed_fractions=plan.fixed_fractions | config.fixed_fractions)
    tokenizer = _saved_tokenizer(saved, languages, foreseen)
    plan = replace(plan, start=tokenizer.document_start(plan.sources[0].language))
    if plan.shape != (shape := Shape(config.batch_size, data.seq_length)):
        sized = (replace(each, size=_size_in(config, plan, each, tokenizer)) for each in plan.sources)
        plan = replace(plan.reshaped(shape), sources=tuple(sized))
    plan, documents = _with_new_sources(config, plan, tokenizer)
    if replanned:
        plan = _with_future_stages(config, plan, step)
    validation = ValidationSet.build(data, documents, languages, tokenizer, plan.scored_apart)
    return RunData(plan, tokenizer, validation, config.steps, cursor=saved.cursor)


def _size_in(config: ResolvedConfig, plan: DataPlan, source: PlannedSource, tokenizer: RunTokenizer) -> Size:
    """Return the size of a source under the config's length of row, which may not be the plan's."""
    size, length = source.size, config.data.seq_length
    if plan.packing_of(source) == "concat" or length == plan.seq_length:
        return replace(size, epoch_rows=size.epoch_rows * (plan.seq_length / length))
    request = size_request(config, tokenizer, Demand(source.lanes, plan.global_batch_size, len(plan.streams)))
    return plan.training_of(source).measured(request).size.scaled_to(config.data.sources[source.name].size)


def check_same_corpus(saved: SavedRun) -> None:
    """Refuse a config whose sources or tokenizer are not those of a run that has no step left to train.

    A source that is named as it was may have been deleted since.
    """
    data, before, trained = saved.now.data, saved.config.data, saved.plan.sources_before(saved.cursor.step)
    for name in (name for name in data.sources if name not in before.sources):
        raise UserError(
            f"data.sources.{name}: is new, and the run has ended at step {saved.cursor.step} without it; "
            "raise training.max_steps, or choose another training.output_dir"
        )
    for source in with_progress([each for each in saved.plan.sources if each.name in trained], "checking sources"):
        try:
            relocated(source, data, before)
        except UserError:
            now = data.source(source.name)
            if now.keys.model_dump() != before.source(source.name).keys.model_dump() or _is_there(now):
                raise
    _saved_tokenizer(saved, saved.plan.languages)


def _is_there(source: SourceConfig) -> bool:
    try:
        return bool(source_type(source, "train").find(source, "train"))
    except UserError:
        return False


def relocated(source: PlannedSource, data: Data, before: Data) -> PlannedSource:
    """Return a source with its files where `data` has them now. `before` is the config of the last launch."""
    now, then, pinned = data.source(source.name), before.source(source.name), pinned_splits(before, data, source.name)

    def found(saved: Source, split: Split, renamed: bool | None) -> Source:
        if not (now.kind(split) and isinstance(saved, source_type(now, split))):
            raise UserError(f"{now.key(split)}: was {saved.description} when the run began")
        return saved.relocated(now, split, split in pinned, renamed)

    training, validation = found(source.training, "train", now.keys.files != then.keys.files), source.validation
    if validation and now.validation.holdout:
        validation = found(validation, "train", None)
    elif validation:
        validation = found(validation, "validation", now.validation != then.validation)
    return replace(source, training=training, validation=validation)


def _saved_tokenizer(saved: SavedRun, languages: Sequence[str], foreseen: RunTokenizer | None = None) -> RunTokenizer:
    """Return the checkpoint's tokenizer. The one that the config names must still give the same ids."""
    config = saved.now
    trust = config.trust_remote_code
    loaded = foreseen.load(trust) if foreseen else load_tokenizer(str(saved.folder), trust)
    if saved.plan.language_tokens and (missing := missing_language_tokens(loaded, languages)):
        raise UserError(
            f"data.language_tokens: the model has no token {missing[0]}, and cannot gain one in the middle of a run; "
            f"start another run with model={saved.folder}"
        )
    tokenizer = RunTokenizer.of(loaded, languages, saved.plan.language_tokens, saved.plan.document_tokens)
    del loaded
    (key, name), (_, before) = tokenizer_choice(config), tokenizer_choice(saved.config)
    if isinstance(name, str) and (name != before or os.path.isdir(os.path.expanduser(name))):
        # An earlier release may have begun the run with a tokenizer that transformers misreads.
        named = (load_tokenizer(name, trust, key, stock) for stock in (False, True))
        identity = tokenizer.encode.checksum(tokenizer.eos), tokenizer.special_ids["bos_token_id"]
        if identity not in (_identity(each, tokenizer.eos) for each in named):
            change = f"is {name}, and was {before}" if name != before else f"the tokenizer in {name} has changed"
            raise UserError(f"{key}: {change}; it gives other ids than the one in {saved.folder}")
    return tokenizer


def _identity(tokenizer: "PreTrainedTokenizerBase", default_eos: int) -> tuple[str, int | None]:
    eos = default_eos if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return Encoder(tokenizer).checksum(eos), tokenizer.bos_token_id


def _with_new_sources(
    config: ResolvedConfig, plan: DataPlan, tokenizer: RunTokenizer
) -> tuple[DataPlan, ValidationDocuments]:
    """Return the plan with the config's new sources, if it has any, and the validation documents of all.

    New sources come last, so that the past schedule stays the same.
    """
    data, validation = config.data, {source.name: source.validation for source in plan.sources}
    named = NamedTokenizer(tokenizer, str(tokenizer_choice(config)[1]))
    found = {name: both_splits(data.source(name), named) for name in data.sources if name not in validation}
    so_far = validation_documents(data, validation, plan.scored_apart, quiet=bool(found))
    scored = {data.language_of(name) for name, documents in so_far.items() if documents}
    apart = [*plan.scored_apart, *(name for name in found if data.language_of(name) in scored)]
    validation |= {name: each for name, (_, each) in found.items()}
    documents = validation_documents(data, validation, apart) if found else so_far
    guarded = {source.name for source in plan.sources if source.guarded}
    plan = _without_copies(plan, {name: each for name, each in documents.items() if name not in guarded}, tokenizer)
    if not found:
        return plan, documents
    leaving = Scored(documents, tokenizer)
    pairs = [(leaving.left_out_of(training), validation) for training, validation in found.values()]
    added = planned_sources(config, pairs, tokenizer, tokenizer.load(config.trust_remote_code), plan.lanes, leaving)
    for name in (name for name in found if name in apart and documents[name]):
        logger.info("%s keeps its validation documents, and those of %s are scored apart", data.language_of(name), name)
    more = leaving.hashes - plan.withheld if any(isinstance(each, TextSource) for each, _ in pairs) else frozenset()
    plan = replace(plan, withheld_ids=leaving.of_folders) if any(each.is_streamed for each, _ in pairs) else plan
    sources = (replace(as_planned(each, more), scored_apart=each.name in apart) for each in added)
    return replace(plan, sources=(*plan.sources, *sources), withheld_later=plan.withheld_later | more), documents


def _without_copies(plan: DataPlan, documents: ValidationDocuments, tokenizer: RunTokenizer) -> DataPlan:
    """Return the plan in which no source trains on these documents any more. Each keeps its place in its epoch."""
    plan = replace(plan, sources=tuple(replace(source, guarded=True) for source in plan.sources))
    if not any(documents.values()):
        return plan
    scored, sources, counts = Scored(documents, tokenizer), [], {}
    hashes, ids = (scored.hashes, scored.of_folders) if plan.streams else (frozenset(), frozenset())
    later = replace(plan, withheld_later=plan.withheld_later | hashes, withheld_ids=plan.withheld_ids | ids)
    for source in with_progress(plan.sources, "looking for validation documents in sources"):
        emptied, training, copies, left = source.emptied, later.training_of(source), 0, 1
        if not training.is_streamed:
            store = training.store(tokenizer)
            emptied = tuple(sorted({*emptied, *scored.ids.copies_in(store, source.name)}))
            copies, left = len(emptied) - len(source.emptied), len(store) - len(emptied)
        elif isinstance(training, TextSource) and training.is_read_whole:
            both = (each.filter for each in (cast(TextSource, plan.training_of(source)), training))
            before, left = (sum(map(len, training.copy.kept(each, Skipped()))) for each in both)
            copies = before - left
        if not left and training.is_streamed:
            raise UserError(f"data.sources.{source.name}: the source has no documents{ONLY_COPIES}")
        if not left:  # the run has been training on them, and must still open
            logger.warning("%s has only copies of validation documents, so their scores are too good", source.name)
            emptied, copies = source.emptied, 0
        counts[source.name] = copies
        sources.append(replace(source, emptied=emptied, copies=source.copies + copies))
    report_copies(counts)
    return replace(later, sources=tuple(sources))


def _with_future_stages(config: ResolvedConfig, plan: DataPlan, step: int) -> DataPlan:
    """Return the plan with the shares from `step` on that a new run of this config would have."""
    data, past = config.data, [stage for stage in plan.stages if stage.start_step < step]
    measured = {source.name: source.size for source in plan.sources}
    sizes = {name: measured[name] for name in data.sources}
    stages, so_far = data.configured_stages, past[-1].shares
    current, *future = planned_stages(stages, sizes, plan.global_batch_size, config.steps, past, step)
    same = all(name in so_far and math.isclose(share, so_far[name]) for name, share in current.shares.items())
    if any(stage.start_step == step for stage in stages) or past[-1].shape or not same:
        future.insert(0, current)  # or else the stage under way goes on, as in an unbroken run
    for name in sizes.keys() - so_far.keys():
        if not any(stage.shares[name] for stage in future):
            logger.warning("data.sources.%s: is new, but no weights give it a share", name)
    logger.info("the mixture is planned anew from step %d on", future[0].start_step if future else step)
    return replace(plan, stages=(*past, *future))
