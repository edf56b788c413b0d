"""Converting what earlier releases stored into today's forms. No other file knows an earlier format."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from open_llama.config.loading import dump_yaml, read_yaml
from open_llama.config.schema import Config
from open_llama.console import listed
from open_llama.fingerprint import Fingerprint, has_moved, is_local
from open_llama.storage import finite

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
