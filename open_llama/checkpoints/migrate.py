"""Converting what earlier releases stored into today's forms. No other file knows an earlier format.

A file is converted as it is read, and the next launch saves the plan and the config in today's form, each at once. So a
kill loses nothing, and a tool that only reads a run leaves it as it is.

Those releases had a `data.version`, by which a run ordered, held out and delimited its documents. The order is not
kept. A cursor needs no conversion: a stream goes on at its place, and a store begins a newly shuffled epoch.
Commit 9ade557 has version 1, 451f59d has version 2, and 69585a7 has version 3.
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
from open_llama.data.shuffling import permutation
from open_llama.data.sources import Source, SourcePair, divided
from open_llama.data.streams import Stream, TextLane, texts_of
from open_llama.data.text_source import TextSource
from open_llama.data.token_folder import TokenShard
from open_llama.data.token_source import TokenSource
from open_llama.errors import UserError, as_user_error
from open_llama.fingerprint import Fingerprint, has_moved, is_local
from open_llama.run_data import TODAYS_RULES, Rules
from open_llama.sections import Packing
from open_llama.storage import finite, read_text, write_whole
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.run_tokenizer import NamedTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_NEW_ORDER = "the rest of its epoch comes in another order, so some text may come twice in it and some not at all"
_TOKEN_PACKING: Packing = "concat"  # of every token folder, whatever `data.packing` was
_STREAM_BEFORE_VERSION_3: Json = {"stretches": 8, "in_order": True}  # so each lane has the shards that it had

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
            f"data.version: {version} is not offered; remove the key. A run that has begun keeps its holdout "
            "and delimiters without it. To score another model on that holdout, give that run's training.output_dir"
        )
    return without_data_version(config)


# Data plans


def plan(saved: Json, run: Path) -> Json:
    """Return the content of the `data_plan.json` in `run` in today's form."""
    if not _is_earlier(saved):
        return saved
    version = saved.get("version", 2)  # a plan without one may have sources of version 1

    def converted(source: Json | None) -> Json | None:
        if source is None:
            return None
        source = source | {"shards": [shard | {"checksum": shard.get("digest")} for shard in source["shards"]]}
        return _token_source(source, run) if "folder" in source else _text_source(source)

    def size(source: Json) -> Json:
        """The tails of a token folder, which an epoch left out, are trained now."""
        found = {key.replace("pass_", "epoch_"): value for key, value in source["size"].items()}
        whole = {"epoch_tokens": found["tokens"], "epoch_rows": found["tokens"] / saved["seq_length"]}
        return found | whole if "folder" in source["texts"] else found

    sources = [
        source
        | {
            "training": converted(source["texts"]),
            "validation": converted(source["validation"]),
            "size": size(source),
            "began_under": version if "folder" in source["texts"] else source["texts"].get("version", 1),
        }
        for source in saved["sources"]
    ]
    return saved | {"sources": sources, "balances_experts": version >= 3, "regularises_repeats": False}


def _is_earlier(saved_plan: Json) -> bool:
    return "texts" in saved_plan["sources"][0]


def _text_source(saved: Json) -> Json:
    """Return a source of text in today's form. Before version 3 each was a stream, however small."""
    unit = "file" if saved["whole_file"] else "paragraph" if saved.get("paragraphs") else "line"
    reading = {"text_field": saved["text_field"], "template": saved.get("templates") or None, "text_unit": unit}
    version = saved.get("version", 1)
    stream = saved["stream"] if version >= 3 else {"remote": False, **_STREAM_BEFORE_VERSION_3}
    return saved | {"reading": reading, "stream": stream, **_text_rules(version)}


def _text_rules(version: int) -> Json:
    """Return the fields of a `TextSource` that give it the documents and the validation of this version.

    Under version 1 a lone carriage return ended a line. Before version 3 the first documents of a holdout were scored.
    Under all, a conversation lost its tools, and one in a string of JSON was text.
    """
    return {"newline": None if version == 1 else "\n", "spread": version >= 3, "whole_chats": False}


def _token_source(saved: Json, run: Path) -> Json:
    """Return a token folder in today's form. Its shards leave out the holdout, and name no `.loss` file."""
    folder = saved | {"path": saved["folder"], "tokenizer_checksum": saved["fingerprint"]}
    source = {"name": saved["name"], "folder": folder, "packing": _TOKEN_PACKING}
    if not saved.get("spread"):
        return source
    counts = [stop - first for first, stop in (shard["documents"] for shard in saved["shards"])]
    most = read_yaml(run / "run_config.yaml")["data"]["max_validation_documents"]
    return source | {"holdout": _scored_numbers(counts, most), "held_out": True}


def announce(run: Path) -> None:
    """Say what changes for a run whose plan is about to be saved, if that is still in an earlier format."""
    if (path := run / PLAN_FILE).exists() and _is_earlier(json.loads(read_text(path))):
        logger.warning("the run in %s is from an earlier release, and is converted: %s", run, _NEW_ORDER)


# Data that belongs with a stored run: of its evaluation, of a run that its sweep lacks, or of a loader that goes on


def rules_of_version(version: int | None, most: int | None) -> Rules:
    """Return the rules of a `data.version`, with `most` as `data.max_validation_documents`. None stands for today's."""
    if version is None:
        return TODAYS_RULES
    rules = Rules(divide=partial(_divided, version, most), regularises_repeats=False, began_under=version, most_lanes=8)
    if version >= 3:
        return rules
    train = partial(mixture_tokenizer, pattern=_WORDS, draw=_in_one_lane)
    return replace(rules, usual_tokens=DocumentTokens.own, train=train, balances_experts=False)


def rules_of_run(stored: DataPlan, most: int | None) -> Rules:
    """Return the rules that give a run's validation documents again. A source that joined it later has its own."""
    of_run = rules_of_version(stored.sources[0].began_under, most)
    planned = {source.name: source for source in stored.sources}

    def divide(source: Source, fraction: float, tokenizer: NamedTokenizer | None) -> SourcePair:
        if (then := planned.get(source.name)) is None:
            return of_run.divide(source, fraction, tokenizer)
        if fraction and isinstance(source, TextSource) and isinstance(text := then.training, TextSource):
            source = replace(source, stream=text.stream and text.stream.undealt)  # whatever the other sources are now
        return rules_of_version(then.began_under, most).divide(source, fraction, tokenizer)

    return replace(of_run, divide=divide)


def rules_in(output_dir: str, most: int | None) -> Rules:
    """Return the rules of a new run. In a stored sweep it must be scored on the same documents as the others."""
    run = Path(output_dir).absolute()
    if not (run.name.startswith("run-") and (path := run.with_name("sweep.json")).is_file()):
        return TODAYS_RULES
    with as_user_error(f"{path} is damaged"):
        saved = json.loads(read_text(path))
        version = saved["settings"].get("data.version") or saved.get("data_version", 2)
        return rules_of_version(version if saved["format_version"] <= 3 else None, most)


def _divided(
    version: int, most: int | None, source: Source, fraction: float, tokenizer: NamedTokenizer | None
) -> SourcePair:
    """Return the training documents and the holdout of a source, as this version read and divided it."""
    if isinstance(source, TextSource):
        if source.stream:  # which was read from its files, a shard at a time
            fields = _STREAM_BEFORE_VERSION_3 if version < 3 else {}
            source = replace(source, stream=Stream(source.stream.remote, **fields))
        return divided(replace(source, **_text_rules(version)), fraction, tokenizer)

    def only(shards: Iterable[TokenShard]) -> TokenSource:
        unmasked = tuple(replace(shard, masked=False) for shard in shards if shard.count)
        return replace(source, folder=replace(source.folder, shards=unmasked), packing=_TOKEN_PACKING)

    if not fraction:
        return only(source.shards), None
    counts = [shard.count for shard in source.shards]
    if (held := max(1, round(sum(counts) * fraction))) == sum(counts):
        raise UserError(f"data.sources.{source.name}.tokens: {source.folder.path} has no documents outside the holdout")
    # The holdout was the end of each file, and before version 3 the end of the folder.
    tails = _in_proportion(counts, held) if version >= 3 else _from_the_end(counts, held)
    cuts = [(shard, shard.documents[1] - tail) for shard, tail in zip(source.shards, tails, strict=True)]
    training = only(shard.between(shard.documents[0], cut) for shard, cut in cuts)
    holdout = only(shard.between(cut, shard.documents[1]) for shard, cut in cuts)
    if version >= 3:
        holdout = replace(holdout, holdout=_scored_numbers(tails, most), held_out=True)
    return training, holdout


def _in_proportion(counts: list[int], total: int) -> list[int]:
    """Return how many of `total` documents fall to each file, in proportion to its own count."""
    bounds = [total * bound // sum(counts) for bound in itertools.accumulate(counts, initial=0)]
    return [high - low for low, high in itertools.pairwise(bounds)]


def _from_the_end(counts: list[int], total: int) -> list[int]:
    """Return how many of the last `total` documents lie in each file."""
    first = sum(counts) - total
    return [min(count, max(0, end - first)) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def _scored_numbers(counts: list[int], most: int | None) -> tuple[int, ...]:
    """Return what version 3 scored of a holdout with so many documents in each file: the first of each, shuffled."""
    chosen = _in_proportion(counts, min(most or sum(counts), sum(counts)))
    firsts = itertools.accumulate(counts, initial=0)
    numbers = [first + number for first, count in zip(firsts, chosen, strict=False) for number in range(count)]
    return tuple(numbers[index] for index in permutation(len(numbers), seed=0))


# A loader's state has no tokenizer, so one that the config trains must come out as it did before version 3.
_WORDS = r" ?[\p{L}\p{M}\x{200c}\x{200d}]{1,64}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|\s{1,64}(?!\S)|\s{1,64}"


def _in_one_lane(source: TextSource, seed: int, wanted_bytes: float) -> Iterator[str]:
    stream = Stream(remote=False, **_STREAM_BEFORE_VERSION_3)
    return texts_of(TextLane(replace(source, shards=source.measurement.shards, stream=stream), seed))


# Sweeps and loader states


def sweep(saved: Json, from_scratch_or_lora: bool) -> Json:
    """Return the content of a `sweep.json` in today's form. Version 1 had fixed rates, which keep its runs on AdamW."""
    design = {key: value for key, value in saved.items() if key != "data_version"}
    design["settings"] = {key: value for key, value in saved["settings"].items() if key != "data.version"}
    if saved.get("optimizer") is None:
        design["optimizer"] = {"learning_rate": 3e-4 if from_scratch_or_lora else 1e-4}
    return design


def loader_states(states: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the states of a `MixtureLoader` in today's form.

    Their checksums of the sources and the shares cannot be taken again, so each source need only still be there. The
    loader reads `...` as any value.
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
        step = json.loads((run / "cursor.json").read_bytes())["step"]
        last = run / f"checkpoint-{step}"
        if not read_yaml(run / "run_config.yaml")["training"].get("load_best_model_at_end"):
            return last
        states = [json.loads(path.read_bytes()) for path in run.glob("checkpoint-*/trainer_state.json")]
        newest = max((each for each in states if each["global_step"] <= step), key=lambda each: each["global_step"])
        best = newest["best_model_checkpoint"]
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
