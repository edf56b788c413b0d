"""Converting what earlier releases stored into today's forms. No other file knows an earlier format."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from open_llama.config.loading import dump_yaml, read_yaml
from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.credentials import has_credentials, masked
from open_llama.fingerprint import Fingerprint, has_moved, is_local
from open_llama.storage import finite, read_text, write_whole
from open_llama.tokenizer.delimiters import DocumentTokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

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
