"""Finding damage in a model that we wrote, before it is trained, scored or shipped."""

from pathlib import Path

from open_llama.checkpoints import migrate
from open_llama.checkpoints.checkpoint import RECORD_FILE, SPOILT, CheckpointRecord, checkpoint_fault, is_spoilt
from open_llama.checkpoints.checksums import (
    CHECKSUMS_FILE,
    Checksums,
    ModelRecord,
    checksum,
    is_whole,
    read_record,
    unedited,
)
from open_llama.data.data_plan import PLAN_FILE
from open_llama.errors import UserError


def verify_model(model: Path, key: str) -> None:
    """Refuse a spoilt checkpoint, and a model that has been damaged since we wrote it, as a mistake in `key`."""
    if is_spoilt(model):
        raise UserError(f"{key}: {model} is spoilt, since {SPOILT}; take an earlier checkpoint")
    for name in damaged_model_files(model):
        remedy = "the run's training command mends it" if (model / PLAN_FILE).exists() else "restore it from a copy"
        raise UserError(
            f"{key}: {model / name} is damaged, as the checksums show; {remedy}. "
            "If you changed the model on purpose, save it in a new folder"
        )


def final_model_fault(run: Path) -> str | None:
    """Return how the final model of a run is damaged, or None. Its owner may convert it, and edit its settings."""
    weights = [*run.glob("*model*.safetensors"), *run.glob("pytorch_model*.bin")]
    if not weights:
        return "it has no weights"
    configs = [path for name in ("config.json", "adapter_config.json") if (path := run / name).exists()]
    files = [*weights, *(configs or [run / "config.json"]), *run.glob("tokenizer*.json")]
    damaged = [path.name for path in files if not is_whole(path)] or damaged_model_files(run)
    return f"{damaged[0]} is missing or damaged" if damaged else None


def damaged_model_files(model: Path) -> list[str]:
    """Return the files of a model or a checkpoint's model that are not as we wrote them. Others' models have none."""
    if (model / RECORD_FILE).exists():
        checkpoint = CheckpointRecord.read(model)
        return _changed_files(model, checkpoint.model_files) if checkpoint else [RECORD_FILE]
    if (model / CHECKSUMS_FILE).exists():
        record = read_record(model / CHECKSUMS_FILE, ModelRecord)
        return _changed_files(model, record.files) if record else [CHECKSUMS_FILE]
    if (source := migrate.checkpoint_of_final_model(model)) and not checkpoint_fault(source, verify_checksums=False):
        files = CheckpointRecord.load(source).files
        return _changed_files(model, {name: files[name] for name in unedited(files)})
    return []


def _changed_files(folder: Path, recorded: Checksums) -> list[str]:
    """Return the files that have their recorded size and another content.

    Damage leaves a file its size, or else leaves it unreadable. So one of another size is its owner's conversion.
    """
    return [
        name
        for name, (size, expected) in recorded.items()
        if (path := folder / name).is_file() and path.stat().st_size == size and checksum(path) != expected
    ]
