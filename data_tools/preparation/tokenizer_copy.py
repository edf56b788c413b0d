"""The corpus keeps its own copy of its tokenizer, so that tasks and the later run need no network."""

import json
import logging
import os
import shutil
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter
from tokenizers import Tokenizer

from data_tools.preparation.outputs import SETTINGS_FILE, UNFINISHED, locked
from data_tools.preparation.settings import Settings, tokenizer_settings
from data_tools.preparation.workspace import FOLDERS, Workspace
from open_llama.base_model import tokenizer_choice
from open_llama.config.schema import Data, TrainedTokenizer
from open_llama.data.data_plan import checksum
from open_llama.data.mixed_text import parallel_text
from open_llama.data.token_folder import TokenizerRecord
from open_llama.errors import UserError, as_user_error
from open_llama.run_data import TODAYS_RULES
from open_llama.storage import read_text, read_versioned, whole_folder, write_versioned
from open_llama.tokenizer.delimiters import DocumentTokens, default_template
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.fidelity import FidelityCheck
from open_llama.tokenizer.run_tokenizer import delimiters, load_tokenizer, stock_encoder_if_alike

logger = logging.getLogger("open_llama.prepare")

_ORIGIN_FILE = "origin.json"
_SENTENCEPIECE_FILE = "original.spm"  # the model that the copy was converted from, if it was
_RECORD = TypeAdapter(TokenizerRecord)
_VERSION = 1


@dataclass(frozen=True)
class TokenizerCopy:
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / "tokenizer"

    @property
    def record(self) -> TokenizerRecord | None:
        """Return the name, checksum and sizes of the copy, or None if there is no copy yet."""
        if not self.folder.exists():
            return None
        if not (self.folder / _ORIGIN_FILE).exists():
            raise UserError(f"corpus.output_dir: {self.folder} is in the way; move it, or choose another folder")
        return _RECORD.validate_python(self._origin()["tokenizer"])

    def provide(self, workspace: Workspace) -> str:
        """Copy the config's tokenizer here, unless it is still to be trained.

        Return what tells it from other tokenizers: its checksum, or for one that is trained here its `name_of`.
        """
        config = workspace.config
        key, choice = tokenizer_choice(config)
        with locked(self.root, "tokenizer"):
            record = self.record
            if not isinstance(choice, str):
                name = self.name_of(choice, config.data)
                if record is None or record.name != name:
                    self._discard(name)
                elif changed := self._changed_since_training(workspace):
                    if self._tokens_made() is None:
                        self._discard(name)
                    else:
                        logger.warning(
                            "%s was trained before %s changed, and is kept; to train it again, remove %s",
                            *(self.folder, changed, self.root / FOLDERS["tokenize"]),
                        )
                return name
            local = os.path.exists(os.path.expanduser(choice))
            if record and record.name == choice and not (local or config.data.document_tokens):
                return record.checksum
            return self.store(load_tokenizer(choice, config.trust_remote_code, key), choice, config.data).checksum

    @staticmethod
    def name_of(choice: TrainedTokenizer, data: Data) -> str:
        parallel = choice.train.parity and parallel_text(choice.train.parity, data.source_languages, "parity")
        parity = f" for parity on text with the checksum {checksum(parallel)}" if parallel else ""
        return f"trained with vocab_size {choice.train.vocab_size} and max_bytes {choice.train.max_bytes}{parity}"

    def store(self, tokenizer: Any, name: str, data: Data, trained_on: dict[str, Any] | None = None) -> TokenizerRecord:
        """Make `tokenizer` the copy, unless the copy has its checksum already. The caller holds the lock."""
        before, tokens = self.record, TODAYS_RULES.document_tokens(data, tokenizer)
        if before and not data.document_tokens and "document_tokens" not in self._origin():
            tokens = DocumentTokens.own(tokenizer)  # as the release that began the corpus had it
        eos = delimiters(tokenizer, tokens).eos
        size = max(tokenizer.get_vocab().values()) + 1
        record = TokenizerRecord(name, (encoder := Encoder(tokenizer)).checksum(eos), eos, size)
        if before and before.checksum != record.checksum and self._tokens_made():
            stock = stock_encoder_if_alike(name, encoder)
            if stock and stock.checksum(eos) == before.checksum:
                return before
        if before and before.checksum == record.checksum:
            if self._chat_template() == default_template(tokenizer):
                return before
            if made := self._tokens_made():
                message = "%s keeps its chat template, which %s does not share; to use the new one, remove %s"
                logger.warning(message, self.folder, name, made[1])
                return before
        if before:
            self._discard(name)
        with whole_folder(self.folder, self._staged) as staged, as_user_error(f"cannot write {self.folder}"):
            tokenizer.save_pretrained(staged)
            if model := getattr(tokenizer, "sentencepiece_model", None):
                (staged / _SENTENCEPIECE_FILE).write_bytes(model)
            origin = {
                "tokenizer": _RECORD.dump_python(record, by_alias=True),
                "special_tokens": sorted(tokenizer.all_special_tokens),
                "document_tokens": tokens,
            }
            write_versioned(staged / _ORIGIN_FILE, _VERSION, origin | {"trained_on": trained_on or {}})
        return record

    def encoder(self, trust_remote_code: bool) -> tuple[Encoder, TokenizerRecord]:
        record = self.record
        if record is None:
            raise UserError(f"{self.folder} has gone; the same command makes it again")
        return _encoder(self, record, trust_remote_code), record

    def fidelity_check(self, trust_remote_code: bool) -> FidelityCheck:
        encoder, tokenizer = self.encoder(trust_remote_code)[0], load_tokenizer(str(self.folder), trust_remote_code)
        if (file := self.folder / _SENTENCEPIECE_FILE).exists():
            tokenizer.sentencepiece_model = file.read_bytes()
        return FidelityCheck(tokenizer, encoder)

    @property
    def _staged(self) -> Path:
        """Return where a copy is while it is written or removed. The next `store` clears what a kill leaves there."""
        return self.root / ".tokenizer"

    def _chat_template(self) -> str | None:
        file = self.folder / "chat_template.jinja"
        return read_text(file) if file.exists() else None

    def _origin(self) -> dict[str, Any]:
        return read_versioned(self.folder / _ORIGIN_FILE, _VERSION)

    def _changed_since_training(self, workspace: Workspace) -> str | None:
        """Return the first setting that has changed since the copy was trained, if any has."""
        stored = self._origin().get("trained_on")
        return next(iter(training_settings(workspace).changes_from(stored)), None) if stored else None

    def _tokens_made(self) -> tuple[Path, Path] | None:
        """Return a folder of tokens that were made with this copy, and the folder to remove to be rid of them all."""
        tokens = FOLDERS["tokenize"]
        for pattern in (f"{tokens}/*/{SETTINGS_FILE}", f"{UNFINISHED}/{tokens}/*/[!.]*/{SETTINGS_FILE}"):
            for found in self.root.glob(pattern):
                return found.parent, self.root / pattern.partition("/*")[0]
        return None

    def _discard(self, successor: str) -> None:
        """Remove the copy to make room for `successor`. That is refused while tokens that it made exist."""
        record = self.record
        if tokens := self._tokens_made():
            fault = (
                f"{successor} is another tokenizer than the one that made {tokens[0]} ({record.name}), or an "
                "earlier release misread it"
                if record
                else f"{self.folder} has gone, and {tokens[0]} was made with it"
            )
            raise UserError(
                f"tokenizer: {fault}; restore it, choose another corpus.output_dir, "
                f"or remove {tokens[1]} to tokenize again"
            )
        if record:
            with as_user_error(f"cannot remove {self.folder}"):
                shutil.rmtree(self._staged, ignore_errors=True)
                shutil.rmtree(self.folder.rename(self._staged))


def training_settings(workspace: Workspace) -> Settings:
    outputs = workspace.outputs["tokenize"].values()
    return tokenizer_settings(workspace.config.data, [output.settings for output in outputs])


@lru_cache(1)
def _encoder(copy: TokenizerCopy, record: TokenizerRecord, trust_remote_code: bool) -> Encoder:
    if (file := copy.folder / "tokenizer.json").exists():  # saves each task the 400 MB of importing transformers
        with as_user_error(f"cannot read {file}"):
            backend = Tokenizer.from_file(str(file))
            saved = json.loads(read_text(copy.folder / "tokenizer_config.json"))
        tokenizer = SimpleNamespace(
            backend_tokenizer=backend,
            added_tokens_decoder=backend.get_added_tokens_decoder(),
            all_special_tokens=copy._origin()["special_tokens"],
            chat_template=copy._chat_template(),
            special_tokens_map={key: value for key, value in saved.items() if key.endswith("_token")},
        )
        del backend
    else:
        tokenizer = load_tokenizer(str(copy.folder), trust_remote_code)
    tokens = copy._origin().get("document_tokens")
    encoder = Encoder(tokenizer, tokens and DocumentTokens(*tokens))
    del tokenizer
    if encoder.checksum(record.eos_token_id) != record.checksum:
        raise UserError(f"{copy.folder} has been changed; remove it, and the same command makes it again")
    return encoder
