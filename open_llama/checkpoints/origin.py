"""What a model takes over from its base besides the weights and the tokenizer: its licence, and a processor's files."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from open_llama import compat
from open_llama.errors import UserError, as_user_error, from_folder_or_hub
from open_llama.storage import read_text, read_versioned, versioned_text

logger = logging.getLogger(__name__)

ORIGIN_FILE = "base_model.json"
_VERSION = 1
INHERITED_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "chat_template.json"),
    *(name + suffix for name in ("LICENSE", "LICENCE", "NOTICE") for suffix in ("", ".txt", ".md")),
    *("Notice", "USE_POLICY.md", ORIGIN_FILE),
)
_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Origin:
    """The models from elsewhere that one of ours descends from. Each of our steps passes it on, for the model card."""

    models: list[str] = field(default_factory=list)  # their names on the Hub
    licences: list[dict[str, str]] = field(default_factory=list)  # the fields of each one's card, if they differ

    @classmethod
    def load(cls, folder: Path) -> "Origin | None":
        """Return the origin of a model of ours, or None if it began from scratch."""
        if not (folder / ORIGIN_FILE).exists():
            return None
        with as_user_error(f"{folder / ORIGIN_FILE} is damaged"):
            saved = read_versioned(folder / ORIGIN_FILE, _VERSION)
            return cls(saved["models"], saved["licences"])

    def joined(self, other: "Origin") -> "Origin":
        licences = [*self.licences, *(each for each in other.licences if each not in self.licences)]
        return Origin(list(dict.fromkeys([*self.models, *other.models])), licences)


def inherited_files(models: Iterable[str], key: str = "model") -> dict[Path, bytes]:
    """Return the files that a model which is made from these takes over. Of each name, the first model's counts."""
    files: dict[Path, bytes] = {}
    origin = Origin()
    for number, model in enumerate(models, 1):
        with from_folder_or_hub(key, model) as path:
            found = {name: compat.optional_model_file(path, name) for name in (*INHERITED_FILES, "README.md")}
            card, recorded = found.pop("README.md"), found.pop(ORIGIN_FILE)
            for name, content in ((Path(name), Path(file).read_bytes()) for name, file in found.items() if file):
                if content not in files.values() and (name not in files or name.suffix != ".json"):
                    files[name.with_stem(f"{name.stem}-{number}") if name in files else name] = content
        if not (card or recorded or os.path.isdir(path)):
            logger.warning("the licence of %s is not passed on, since its README.md is not there or not cached", model)
        named = Origin([] if os.path.isdir(path) else [model], _licence(card))
        origin = origin.joined((recorded and Origin.load(Path(recorded).parent)) or named)
    return files | {Path(ORIGIN_FILE): versioned_text(_VERSION, asdict(origin)).encode()}


def files_kept_in(checkpoint: Path) -> dict[Path, bytes]:
    """Return the inherited files of a run's checkpoint, for the next one."""
    paths = (path for name in INHERITED_FILES for path in checkpoint.glob(name))
    return {Path(path.name): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Mapping[Path, bytes]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _licence(card: str | None) -> list[dict[str, str]]:
    """Return the licence in the header of a model card, if it names one."""
    from huggingface_hub import RepoCard

    if card is None:
        return []
    try:
        with as_user_error(f"cannot read the licence in {card}"):
            text = read_text(Path(card))
            header = RepoCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
    except UserError as error:
        logger.warning("%s; name it in the new model's card yourself", error)
        return []
    fields = {key: header[key] for key in _LICENCE_KEYS if header.get(key)}
    return (
        [{key: str(value[0] if isinstance(value, list) else value) for key, value in fields.items()}] if fields else []
    )
