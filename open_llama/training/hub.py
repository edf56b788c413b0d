"""Pushing checkpoints and the final model to the Hub."""

import logging
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import TrainerCallback

from open_llama.errors import UserError, blame

logger = logging.getLogger(__name__)

# Nothing else leaves the run folder, where users keep logs, notes and keys.
_MODEL_FILES = [
    *("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "sentencepiece*.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "metrics.jsonl"),
]


class HubPush(TrainerCallback):
    """Follows `hub_strategy` as the Trainer does. Only rank 0 has one."""

    def __init__(self, args: Any) -> None:
        """Creates the repository, so that bad credentials fail before the first step."""
        self._api, self._folder, self._revision = HfApi(), Path(args.output_dir), args.hub_revision
        self._snapshots = self._folder / "_uploads"
        self._uploads = ThreadPoolExecutor(max_workers=1)
        self._latest: Future[None] | None = None
        name = args.hub_model_id or self._folder.absolute().name
        with blame(f"training.push_to_hub: cannot create {name} on the Hub"):
            self._repo = self._api.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
            if self._revision:
                self._api.create_branch(self._repo, branch=self._revision, exist_ok=True)
        shutil.rmtree(self._snapshots, ignore_errors=True)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.hub_strategy == "end":
            return
        name = f"checkpoint-{state.global_step}"
        whole_at = {"checkpoint": "last-checkpoint", "all_checkpoints": name}.get(args.hub_strategy.value)
        # On a slow line, a checkpoint that still waits its turn gives way to this one.
        if self._latest and not (args.hub_always_push or whole_at == name):
            self._latest.cancel()
        # Rotation may delete the checkpoint before its turn. Hard links keep the files, at no cost.
        snapshot = shutil.copytree(self._folder / name, self._snapshots / name, copy_function=_link)
        self._latest = self._uploads.submit(self._push_checkpoint, snapshot, whole_at)
        self._latest.add_done_callback(lambda _: shutil.rmtree(snapshot, ignore_errors=True))

    def push_final(self) -> None:
        self._uploads.shutdown()
        shutil.rmtree(self._snapshots, ignore_errors=True)
        with blame(f"the model is saved in {self._folder}, and the same command will upload it; the Hub failed"):
            self._push_model(self._folder, "Final model")
        logger.info("pushed the model to %s", self._repo)

    def _push_checkpoint(self, snapshot: Path, whole_at: str | None) -> None:
        try:
            with blame(f"{snapshot.name} did not reach the Hub"):
                self._push_model(snapshot, f"Model of {snapshot.name}")
                if whole_at:
                    self._upload(snapshot, f"All of {snapshot.name}", path_in_repo=whole_at)
        except UserError as error:
            logger.warning("%s", error)

    def _push_model(self, folder: Path, message: str) -> None:
        # A pattern's * would also match the files of subfolders.
        self._upload(folder, message, allow_patterns=_MODEL_FILES, ignore_patterns="*/*")

    def _upload(self, folder: Path, message: str, **options: Any) -> None:
        self._api.upload_folder(
            repo_id=self._repo, folder_path=folder, commit_message=message, revision=self._revision, **options
        )


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Google Drive, for one, has no hard links
        shutil.copyfile(source, target)
