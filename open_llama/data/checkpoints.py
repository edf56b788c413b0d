"""Finding the newest checkpoint that a run can go on from, and removing old ones."""

import json
import logging
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from open_llama.config.base_model import ADAPTER_BASE_FILE
from open_llama.data.checkpoint_files import CheckpointRecord, checkpoints_in, checksum, discard
from open_llama.data.cursor import CURSOR_FILE, CURSOR_VERSION
from open_llama.errors import UserError

logger = logging.getLogger(__name__)

STATE_FILE = "trainer_state.json"  # the Trainer writes it last


def newest_checkpoint(run: Path, after: int = 0, thorough: bool = True) -> Path | None:
    """Among those of a step above `after`. Only a `thorough` search reads whole files, for their checksums."""
    damage = None
    for step, folder in checkpoints_in(run).items():
        if step <= after:
            break
        if not _is_whole(folder / STATE_FILE):
            logger.warning("%s is passed over: it was not written to its end", folder)
        elif fault := _fault(folder, thorough):
            logger.warning("%s is passed over: %s", folder, fault)
            damage = damage or f"{folder} cannot be resumed: {fault}"
        else:
            return folder
    if damage:  # starting again would overwrite weights that the user may want
        raise UserError(f"{damage}. Restore it, or delete the checkpoints to start again")
    return None


def whole_checkpoints(run: Path) -> list[Path]:
    """The newest first."""
    return [folder for folder in checkpoints_in(run).values() if not _fault(folder, thorough=False)]


def rotate(newest: Path, limit: int | None, best: Path | None) -> None:
    """Keep `newest`, the best, and the whole ones before it up to the limit. Damaged ones do not count."""
    if not limit or limit < 0:
        return
    folders = list(checkpoints_in(newest.parent).values())
    kept = {newest, best or newest}
    for folder in folders[folders.index(newest) :]:
        if folder not in kept and len(kept) >= limit:
            discard(folder)
        elif not _fault(folder, thorough=False):
            kept.add(folder)


def model_fault(folder: Path) -> str | None:
    """What keeps a final model from loading. It has no checksums, since its owner may convert or edit it."""
    weights = [*folder.glob("*model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if not weights:
        return "it has no weights"
    described = [path for name in ("config.json", "adapter_config.json") if (path := folder / name).exists()]
    files = [*weights, *(described or [folder / "config.json"]), *folder.glob("tokenizer*.json")]
    return next((f"{path.name} is missing or damaged" for path in files if not _is_whole(path)), None)


def _fault(folder: Path, thorough: bool) -> str | None:
    # Without its optimizer state, the Trainer would silently start a new optimizer and schedule.
    deepspeed = any(folder.glob("global_step*"))
    if not (deepspeed or (any(folder.glob("optimizer*")) and (folder / "scheduler.pt").exists())):
        return "it has no optimizer state"
    if not (deepspeed or any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))):
        return "it has no weights"
    described = ADAPTER_BASE_FILE if (folder / "adapter_config.json").exists() else "config.json"
    for path in sorted({folder / CURSOR_FILE, folder / described, folder / STATE_FILE, *folder.iterdir()}):
        if not _is_whole(path):
            return f"{path.name} is missing or damaged"
    if (version := json.loads((folder / CURSOR_FILE).read_bytes()).get("format_version")) != CURSOR_VERSION:
        raise UserError(f"{folder / CURSOR_FILE} has format version {version}: upgrade open_llama")
    # The card is for people, who may edit it.
    recorded = {name: entry for name, entry in CheckpointRecord.load(folder).files.items() if name != "README.md"}
    for name, (size, digest) in recorded.items():
        path = folder / name
        if not (path.is_file() and path.stat().st_size == size) or (thorough and checksum(path) != digest):
            return f"{name} is missing or damaged"
    return None


def _is_whole(path: Path) -> bool:
    """As far as can be told without reading any tensor."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, framework="numpy")
        elif path.suffix in (".pt", ".pth"):
            return zipfile.is_zipfile(path)
    except (OSError, ValueError, SafetensorError):
        return False
    return True
