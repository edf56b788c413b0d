"""The tokenize stage writes a token folder for each source, and `run.yaml`, a config that trains on them.

The documents are those that a run makes of the text, and the writer is the one that fills the cache.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from data_tools.preparation.outputs import Job, Result
from data_tools.preparation.tokenizer_copy import TokenizerCopy
from data_tools.preparation.workspace import Workspace
from open_llama.config.loading import dump_yaml
from open_llama.config.schema import global_batch_size
from open_llama.data.documents import DocumentMaker
from open_llama.data.records import Skipped
from open_llama.data.selection import with_copies
from open_llama.data.sizes import spread_places, stored_size
from open_llama.data.store import Store
from open_llama.data.token_folder import open_token_folder, token_size, write_documents
from open_llama.errors import UserError
from open_llama.storage import read_text, write_whole
from open_llama.tokenizer.chat import Conversation
from open_llama.tokenizer.fidelity import MOST_SAMPLED_CHARACTERS

logger = logging.getLogger("open_llama.tokenize")

_CHECKED_CHARACTERS, _CHECKED_PLACES = 2_000_000, 4  # of all sources, and in each
RUN_FILE = "run.yaml"
_SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}


class Tokenize:
    """The jobs that tokenize one source."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name, self._output = workspace, name, workspace.outputs["tokenize"][name]
        self._copy = TokenizerCopy(workspace.config.root)
        self._texts = workspace.final_texts(name)

    def tokenizing(self) -> list[Job]:
        jobs = [
            self._output.job(f"train-{i:05}", partial(self._tokenize, i, partial(self._training, group)))
            for i, group in enumerate(self._workspace.shard_groups(self._texts))
        ]
        return [*jobs, self._output.job("validation", partial(self._tokenize, 0, self._validation))]

    def publish(self) -> None:
        *train, validation = jobs = [job.name for job in self.tokenizing()]
        record = self._copy.record
        results = [self._output.result(job) for job in jobs]
        if record is None or any(result["fingerprint"] != record.checksum for result in results):
            raise UserError(f"tokenizer: {self._output.work} was begun with another; remove that folder")
        chat = next((result["chat_checksum"] for result in results if result.get("chat_checksum")), None)
        fields = {"tokenizer": record, "token_size": token_size(record.vocab_size), "chat_checksum": chat}
        sample = self._workspace.outputs["sample"].get(self._name)
        summary = {"source_bytes": sample.summary()["source_bytes"] if sample else None}
        self._output.publish({"train": train, "validation": [validation]}, summary, manifest=fields)

    def _training(self, shards: range, scratch: Path) -> Iterator[str]:
        skipped = Skipped()
        own = replace(self._texts, shards=self._texts.shards[shards.start : shards.stop])
        yield from with_copies(own.counted_texts(skipped), scratch)
        if skipped.total:
            logger.warning("%s: %s", self._name, skipped)

    def _validation(self, _: Path) -> Iterator[str]:
        if self._workspace.config.corpus.sample:
            return self._workspace.sampled(self._name, "validation").in_order(Skipped())
        return self._workspace.validation_documents(self._name)

    def _tokenize(self, number: int, read: Callable[[Path], Iterator[str]], folder: Path) -> Result:
        encoder, record = self._copy.encoder(self._workspace.config.trust_remote_code)
        result: Result = {"fingerprint": record.checksum}

        def texts() -> Iterator[str]:
            for text in read(folder):
                if isinstance(text, Conversation):
                    result["chat_checksum"] = encoder.chat_checksum
                yield text

        reading = self._workspace.config.data.sources[self._name].reading
        documents = DocumentMaker(encoder, record.eos_token_id, reading).each(texts())
        return write_documents(folder / f"{number:05}.ds", documents, record.vocab_size, record.name)._asdict() | result


def check_tokenizer(workspace: Workspace) -> None:
    """Try the corpus's tokenizer on documents from several places in each source that is still to be tokenized."""
    config, names = workspace.config, workspace.todo["tokenize"]
    fidelity = TokenizerCopy(config.root).fidelity_check(config.trust_remote_code)
    characters = min(max(_CHECKED_CHARACTERS / len(names), 2000), MOST_SAMPLED_CHARACTERS)
    for name in names:
        sampled = name not in workspace.todo["sample"]  # if so, the original files may be gone
        source = replace(workspace.final_texts(name) if sampled else workspace.training(name), skip_bad_rows=True)
        texts, places = [], spread_places(source, _CHECKED_PLACES)
        for place in places:
            left = characters / len(places)
            for text in place.documents(source, Skipped(quiet=True)):
                texts.append(text)
                if (left := left - len(text)) <= 0:
                    break
        source.check_roles(texts)
        fidelity.check(name, texts, characters)
    fidelity.report()


def write_run_config(workspace: Workspace) -> None:
    """Write `run.yaml`, unless the user has edited it. A checksum in its first line shows whether they have."""
    workspace.check()
    path, body = workspace.config.root / RUN_FILE, dump_yaml(_run_config(workspace))
    if path.exists() and (text := read_text(path)) != _with_checksum(text.partition("\n")[2]):
        logger.warning("%s has been edited, so it is left as it is; remove it to have it written again", path)
    else:
        write_whole(path, _with_checksum(body))


def _with_checksum(body: str) -> str:
    checksum = hashlib.sha256(body.encode()).hexdigest()[:12]
    return f"# Written by open-llama tokenize, which will not replace it once it is edited ({checksum}).\n{body}"


def _run_config(workspace: Workspace) -> dict[str, Any]:
    """Return the corpus config with its sources replaced by their token folders."""
    config = workspace.config
    tree = config.model_dump(mode="json", exclude_unset=True, exclude={"corpus"})
    data = {key: value for key, value in tree["data"].items() if key not in ("validation", "skip_bad_rows")}
    rows = 0.0
    for name, output in workspace.outputs["tokenize"].items():
        source = {key: value for key, value in data["sources"][name].items() if key in ("lang", "weight")}
        data["sources"][name] = {"tokens": str(output.folder / "train"), **source}
        folder = open_token_folder(str(output.folder / "train"))
        rows += stored_size(Store(folder, end=folder.eos[0]), config.data.packing, config.data.seq_length).epoch_rows
        if (output.folder / "validation").exists():
            data["sources"][name]["validation"] = {"tokens": str(output.folder / "validation")}
        else:
            logger.warning("%s has no validation documents (see data.validation)", name)
    training = tree.get("training", {})
    if not (
        training.get("max_steps") or training.get("max_tokens")
    ):  # train one epoch, with a global batch that the world size does not change
        data["global_batch_size"] = batch_size = global_batch_size(config, ranks=1)
        training["max_steps"] = max(1, int(rows / batch_size))
    return tree | {
        "model": tree.get("model") or {"config": _SMALL_LLAMA},
        "tokenizer": str(TokenizerCopy(config.root).folder),
        "data": data,
        "training": {"output_dir": str(Path("runs", config.root.name)), **training},
    }
