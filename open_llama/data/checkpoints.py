"""Finding the newest checkpoint that a run can go on from."""

import json
import logging
import re
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from open_llama.data.cursor import CURSOR_FILE
from open_llama.errors import UserError

logger = logging.getLogger(__name__)

_STATE_FILE = "trainer_state.json"  # the Trainer writes it last


def newest_checkpoint(run: Path, after: int = 0) -> Path | None:
    """Among those of a step above `after`."""
    names = (re.fullmatch(r"checkpoint-(\d+)", folder.name) for folder in run.glob("checkpoint-*"))
    folders = {int(name[1]): run / name[0] for name in names if name and int(name[1]) > after}
    damage = None
    for _, folder in sorted(folders.items(), reverse=True):
        if not _is_whole(folder / _STATE_FILE):
            logger.warning("%s is passed over: it was not written to its end", folder)
        elif fault := _fault(folder):
            logger.warning("%s is passed over: %s", folder, fault)
            damage = damage or f"{folder} cannot be resumed: {fault}"
        else:
            return folder
    if damage:  # starting again would overwrite weights that the user may want
        raise UserError(f"{damage}. Restore it, or delete the checkpoints to start again")
    return None


def _fault(folder: Path) -> str | None:
    # Without its optimizer state, the Trainer would silently start a new optimizer and schedule.
    deepspeed = any(folder.glob("global_step*"))
    if not (deepspeed or (any(folder.glob("optimizer*")) and (folder / "scheduler.pt").exists())):
        return "it has no optimizer state"
    if not (deepspeed or any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*"))):
        return "it has no weights"
    for path in sorted({folder / CURSOR_FILE, folder / "config.json", *folder.iterdir()}):
        if not _is_whole(path):
            return f"{path.name} is missing or damaged"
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
