"""Converting what earlier releases stored into today's forms. No other file knows an earlier format.

A file is converted as it is read, and the next launch saves the plan and the config in today's form, each at once. So a
kill loses nothing, and a tool that only reads a run leaves it as it is.

Those releases had a `data.version`, by which a run ordered, held out and delimited its documents. The order is not
kept. A cursor needs no conversion: a stream goes on at its place, and a store begins a newly shuffled epoch.
"""

import itertools
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from open_llama.config.loading import dump_yaml, read_yaml
from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.credentials import has_credentials, masked
from open_llama.data.data_plan import PLAN_FILE, DataPlan
from open_llama.data.mixed_text import mixture_tokenizer
from open_llama.data.records import Part
from open_llama.data.shuffling import permutation
from open_llama.data.sources import Source, SourcePair, divided
from open_llama.data.streams import Piece, TextLane
from open_llama.data.text_source import TextSource
from open_llama.errors import UserError, as_user_error
from open_llama.fingerprint import Fingerprint, has_moved, is_local
from open_llama.run_data import TODAYS_RULES, Rules
from open_llama.storage import finite, read_text, write_whole
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.run_tokenizer import NamedTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_NEW_ORDER = "the rest of its epoch comes in another order, so some text may come twice in it and some not at all"

# Configs


def without_data_version(config: Json) -> Json:
    """Return a config that a run or a sweep has saved, in today's form."""
    if isinstance(data := config.get("data"), dict):
        return config | {"data": {key: value for key, value in data.items() if key != "version"}}
    return config


def given_config(config: Json) -> Json:
    """Return a user's config in today's form, or refuse one that asks for rules which new runs no longer get."""
    version = data.get("version") if isinstance(data := config.get("data"), dict) else None
    if version == 3:
        logger.warning("data.version is ignored, and can be removed: there is one order of the rows for all runs")
    elif version is not None:
        raise UserError(
            f"data.version: {version} is no longer offered; remove the key. A run that has begun keeps its holdout "
            "and delimiters without it. To score another model on that holdout, give that run's training.output_dir"
        )
    return without_data_version(config)


# Data plans


def plan(saved: Json, run: Path) -> Json:
    """Return the content of the `data_plan.json` in `run` in today's form."""
    if "texts" not in saved["sources"][0]:
        return saved
    version, sources = saved.get("version", 2), []
    for source in saved["sources"]:
        size = source["size"] | {f"epoch_{key}": source["size"][f"pass_{key}"] for key in ("tokens", "rows")}
        splits = {"training": source["texts"], "validation": source["validation"]}
        splits = {key: split and _source(split, run) for key, split in splits.items()}
        sources.append(source | splits | {"size": size, "began_under": version})
    return saved | {"sources": sources, "balances_experts": version >= 3}


def _source(saved: Json, run: Path) -> Json:
    shards = [shard | {"checksum": shard.get("digest")} for shard in saved["shards"]]
    if "folder" in saved:  # whose `.loss` files, and the config's packing, were ignored
        folder = saved | {"path": saved["folder"], "shards": shards, "tokenizer_checksum": saved["fingerprint"]}
        source = {"name": saved["name"], "folder": folder, "packing": "concat"}
        if saved.get("spread"):
            counts = [stop - first for first, stop in (shard["documents"] for shard in shards)]
            most = read_yaml(run / "run_config.yaml")["data"]["max_validation_documents"]
            source |= {"holdout": _scored_tails(counts, most), "held_out": True}
        return source
    unit = "file" if saved["whole_file"] else "paragraph" if saved.get("paragraphs") else "line"
    reading = {"text_field": saved["text_field"], "template": saved.get("templates") or None, "text_unit": unit}
    version = saved.get("version", 1)
    source = saved | {"shards": shards, "reading": reading, "newline": None if version == 1 else "\n"}
    # Before version 3 all text was streamed. With these stretches each lane has the shards that it had, in their order.
    return source if version >= 3 else source | {"stream": {"remote": False, "stretches": 8}, "spread": False}


def announce(run: Path) -> None:
    """Say what changes for a run that is about to go on, if it is still in an earlier format."""
    if '"texts":' in read_text(run / PLAN_FILE):
        logger.warning("the run in %s is from an earlier release, and is converted: %s", run, _NEW_ORDER)


# Runs that belong with stored ones: those that a sweep still lacks, a loader that goes on, and evaluations


def rules_of_version(version: int | None, names: Collection[str] | None = None, most: int | None = None) -> Rules:
    """Return the rules of a `data.version`, for the sources with these `names` or else for all."""
    if version is None:
        return TODAYS_RULES
    rules = Rules(divide=partial(_divided, version, names, most), began_under=version)
    train = partial(mixture_tokenizer, pattern=_WORDS, draw=_in_one_lane)
    return (
        rules if version >= 3 else replace(rules, usual_tokens=DocumentTokens.own, train=train, balances_experts=False)
    )


def rules_of_run(stored: DataPlan, most: int | None) -> Rules:
    """Return the rules that give a run's holdout again, with `most` as its `data.max_validation_documents`."""
    versions = {source.name: source.began_under for source in stored.sources if source.began_under}
    return rules_of_version(max(versions.values(), default=None), versions.keys(), most)


def rules_in(output_dir: str, most: int | None) -> Rules:
    """Return the rules of a new run. In a stored sweep it must be scored on the same documents as the others."""
    run = Path(output_dir).absolute()
    if not (run.name.startswith("run-") and (path := run.with_name("sweep.json")).is_file()):
        return TODAYS_RULES
    with as_user_error(f"{path} is damaged"):
        saved = json.loads(read_text(path))
        version = saved["settings"].get("data.version") or saved.get("data_version", 2)
        return rules_of_version(version if saved["format_version"] <= 3 else None, None, most)


def _divided(
    version: int,
    names: Collection[str] | None,
    most: int | None,
    source: Source,
    fraction: float,
    tokenizer: NamedTokenizer | None,
) -> SourcePair:
    """Before version 3 the first documents of a holdout were scored, and that of a token folder was the folder's end.

    Under version 3 it was the end of each of its files.
    """
    if names is not None and source.name not in names:
        return divided(source, fraction, tokenizer)
    if isinstance(source, TextSource):
        return divided(
            replace(source, spread=version >= 3, newline=None if version == 1 else "\n"), fraction, tokenizer
        )
    shards = [replace(shard, masked=False) for shard in source.shards]
    counts = [shard.count for shard in shards]
    held = max(1, round(sum(counts) * fraction)) if fraction else 0
    later = [sum(counts[number + 1 :]) for number in range(len(counts))] if version < 3 else []
    tails = [min(max(0, held - after), count) for after, count in zip(later, counts, strict=False)] or _shares(
        counts, held
    )
    ends = [(shard, *shard.documents, shard.documents[1] - tail) for shard, tail in zip(shards, tails, strict=True)]
    parts = (
        tuple(shard.between(first, middle) for shard, first, _, middle in ends if middle > first),
        tuple(shard.between(middle, stop) for shard, _, stop, middle in ends if stop > middle),
    )
    training, rest = (replace(source, folder=replace(source.folder, shards=each), packing="concat") for each in parts)
    if version >= 3:
        rest = replace(rest, holdout=_scored_tails(list(filter(None, tails)), most), held_out=True)
    return training, rest if held else None


def _shares(counts: list[int], total: int) -> list[int]:
    """Return how many of `total` documents fall to each file, in proportion to its own."""
    bounds = [total * bound // sum(counts) for bound in itertools.accumulate(counts, initial=0)]
    return [high - low for low, high in itertools.pairwise(bounds)]


def _scored_tails(counts: list[int], most: int | None) -> tuple[int, ...]:
    """Return the documents that were scored of a token folder's holdout, whose files have so many."""
    chosen = _shares(counts, min(most or sum(counts), sum(counts))) if counts else []
    firsts = itertools.accumulate(counts, initial=0)
    numbers = [first + number for first, count in zip(firsts, chosen, strict=False) for number in range(count)]
    return tuple(numbers[index] for index in permutation(len(numbers), seed=0))


# A loader's state has no tokenizer, so one that the config trains must come out as it did before version 3.
_WORDS = r" ?[\p{L}\p{M}\x{200c}\x{200d}]{1,64}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|\s{1,64}(?!\S)|\s{1,64}"


class _WholeShards(TextLane):
    def pieces(self, epoch: int) -> list[Piece]:
        shards = self.source.shards
        return [(shards[index], Part()) for index in permutation(len(shards), self.hash("pass", epoch))]


def _in_one_lane(source: TextSource, seed: int, wanted_bytes: float) -> Iterator[str]:
    return _WholeShards(replace(source, shards=source.measurement.shards), seed).documents()


# Sweeps and loader states


def sweep(saved: Json, from_scratch_or_lora: bool) -> Json:
    """Return the content of a `sweep.json` in today's form. Version 1 had fixed rates, which keep its runs on AdamW."""
    settings = {key: value for key, value in saved["settings"].items() if key != "data.version"}
    optimizer = saved.get("optimizer")
    if optimizer is None:
        optimizer = {"learning_rate": 3e-4 if from_scratch_or_lora else 1e-4}
    return {key: value for key, value in saved.items() if key != "data_version"} | {
        "settings": settings,
        "optimizer": optimizer,
    }


def loader_states(states: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the states of a `MixtureLoader` in today's form.

    Their checksums of the sources and the shares cannot be taken again, so each source need only still be there.
    """
    if all(state["format_version"] > 2 for state in states):
        return states
    logger.warning("the loader's state is from an earlier release, and is converted: %s", _NEW_ORDER)

    def settings(saved: Json) -> Json:
        kept = {key: value for key, value in saved.items() if key not in ("data.mixture", "data.validation")}
        return {key: ... if key.startswith("data.sources.") else value for key, value in kept.items()}

    return [
        {**state, "began_under": state.get("data_version", 2), "settings": settings(state["settings"])}
        for state in states
    ]


# Final models


def checkpoint_of_final_model(run: Path) -> Path | None:
    """Return the checkpoint that a final model without `checksums.json` is a copy of, since that has its checksums.

    The checkpoint may have been removed. Return None if the folder is no run, or no longer shows which one it was.
    """
    if not (run / "run_config.yaml").exists():
        return None
    try:
        last = run / f"checkpoint-{json.loads((run / 'cursor.json').read_bytes())['step']}"
        if not read_yaml(run / "run_config.yaml")["training"].get("load_best_model_at_end"):
            return last
        best = json.loads((last / "trainer_state.json").read_bytes())["best_model_checkpoint"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return run / Path(best).name if best else last


def record_delimiters(tokenizer: "PreTrainedTokenizerBase", planned: DocumentTokens | None) -> None:
    """Note the delimiters of a run in the tokenizer of its model. A plan that names none used the tokenizer's own."""
    (planned or DocumentTokens.own(tokenizer)).record_in(tokenizer)


# A run's metrics


def metrics_line(text: str) -> str:
    """Return a line of `metrics.jsonl` with null for NaN and Infinity, which earlier releases wrote."""
    return json.dumps(finite(json.loads(text))) if "NaN" in text or "Infinity" in text else text


# A run's base model and tokenizer


def unrecorded_base(before: Config, now: Config) -> Fingerprint | None:
    """Return what stands for the base of a run that recorded none: the model at its former place, if it has moved."""
    return Fingerprint.of(before) if is_local(before) and is_local(now) and has_moved(before, now) else None


def warn_of_lost_symbols(run: Path, symbols: Sequence[str]) -> None:
    """Warn if the run has no id: the release that began it dropped these symbols from the text that it trained."""
    if symbols and not (run / "run_id.json").exists():
        lost = listed(list(map(repr, symbols)))
        logger.warning("an earlier release began this run without %s, which are trained from now on", lost)


# The folder of `open-llama demo`


def is_demo_config(path: Path, recipe: dict[str, object]) -> bool:
    """Return whether the file is today's `recipe` as an earlier release wrote it, which had no tasks or samples."""
    earlier = dump_yaml({key: value for key, value in recipe.items() if key not in ("tasks", "samples")})
    return path.is_file() and path.read_bytes() == earlier.encode()


# Runs on the Hub

# What is pushed beside the model of a checkpoint that has no `checkpoint.json` to name its files.
UNRECORDED_STATE = ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth", "trainer_state.json", "cursor.json")


def is_unsigned_push(title: str, written: Collection[str]) -> bool:
    """Return whether an earlier release, which signed nothing, made the commit that wrote these files.

    A user may choose one of our titles, but would not also write our files.
    """
    titled = re.fullmatch(r"Add (checkpoint-\d+|the final model)", title)
    return bool(titled) and ("resume.json" in written or "metrics.jsonl" in written)


def began_alike(own: Iterable[str], held: Iterable[str], branch_from: str | None) -> bool:
    """Return whether the lines of metrics that the Hub holds are those of a run that has no `run_id.json`.

    Such a run is known by the first line that it added to its own, whose timings no other run repeats.
    """
    inherited = int(branch_from.rstrip("/").rpartition("-")[2]) if branch_from else -1

    def first_added(lines: Iterable[str]) -> object:
        return next((finite(line) for line in map(json.loads, lines) if line["step"] > inherited), None)

    try:
        theirs = first_added(held)
    except (ValueError, KeyError, TypeError):  # some other program's file
        return False
    return theirs == first_added(own)


def mask_credentials(folder: Path) -> None:
    """Replace a run's config and plan, in which an earlier release may have saved credentials, by masked copies."""
    config, plan = folder / "run_config.yaml", folder / "data_plan.json"
    write_whole(config, dump_yaml(masked(read_yaml(config))))
    write_whole(plan, json.dumps(masked(json.loads(read_text(plan))), indent=1) + "\n")


def warn_of_credentials(run: Path, saved: Config) -> None:
    if has_credentials(saved.model_dump()):
        logger.warning(
            "an earlier release saved a URL's credentials with the run in %s. They are not pushed any more, but "
            "revoke them if the run was ever pushed or shared",
            run,
        )
