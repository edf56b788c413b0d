"""`export`: a run, an adapter or any model as a plain folder, and with `--gguf` as a file for llama.cpp too."""

import gc
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerBase

from data_tools.folders import checked_output, new_output
from data_tools.shipping.gguf_file import check_portable, write_gguf
from open_llama.base_model import adapter_base, has_tokenizer, model_file, saved_languages
from open_llama.checkpoints import migrate
from open_llama.checkpoints.checkpoint import checkpoints_in
from open_llama.checkpoints.folder import RunFolder, note_derivation, stored_plan
from open_llama.checkpoints.model_card import (
    CARD_FILE,
    derived_card,
    is_users_card,
    run_card,
    trained_start,
)
from open_llama.checkpoints.origin import ORIGIN_FILE, inherited_files, write_files
from open_llama.data.cursor import Cursor
from open_llama.data.data_plan import PLAN_FILE
from open_llama.errors import UserError, from_folder_or_hub
from open_llama.model.building import plain_model, saved_base
from open_llama.model.saved import SavedModel
from open_llama.storage import read_text
from open_llama.tokenizer.delimiters import DocumentTokens
from open_llama.tokenizer.run_tokenizer import load_tokenizer

logger = logging.getLogger("open_llama.export")

GGUF_FILE = "model.gguf"
_TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]


def export_model(
    run: str, output: Path, moved_base: str | None, dtype: str, trust_remote_code: bool, gguf: str | None
) -> Path:
    """Write the model of `run` with any adapter merged into its base, and return the folder that holds it."""
    folder = Path(run).expanduser()
    check_finished(folder)
    if folder.resolve() == output.expanduser().resolve():
        raise UserError(f"--output: {output} is the input, which is never changed; name a new folder")
    tokenizer, base = saved_tokenizer(run, trust_remote_code, "RUN_DIR", moved_base), adapter_base(run)
    output = checked_output(output, moved_base or (base and base.model))
    if gguf:
        unmerged = saved_base(run, base, trust_remote_code, moved_base) if base else None
        check_portable(unmerged or SavedModel.open(run, trust_remote_code, key="RUN_DIR"), tokenizer)
    model = plain_model(run, trust_remote_code, moved_base, "RUN_DIR")
    *_, source = sources = lineage(run, model)
    model = model.stopping_at(end_tokens(sources, tokenizer))
    if base:
        logger.info("the merged model gives the logits of the adapter")
    inherited = _inherited(sources, model.name if base else None)
    with new_output(output) as staged:
        model.save(staged, None if model.is_quantized else getattr(torch, dtype))
        tokenizer.save_pretrained(staged)
        write_files(staged, inherited)
        note_derivation(staged, output.name, "exported", [run])
        _write_card(run, source, staged, tokenizer)
        del model
        gc.collect()  # an adapter's base, which hooks keep in a cycle
        if gguf:
            plain, start = SavedModel.open(str(staged), trust_remote_code), trained_start(source, tokenizer)
            write_gguf(staged / GGUF_FILE, plain, tokenizer, start, gguf, output.name)
    return output


def saved_tokenizer(
    model: str, trust_remote_code: bool, key: str, moved_base: str | None = None
) -> PreTrainedTokenizerBase:
    """Return a model's tokenizer, with the record of its delimiters. An adapter without one has that of its base."""
    if (base := adapter_base(model, key)) and base.is_plain and not has_tokenizer(model):
        name = _at_revision(saved_base(model, base, trust_remote_code, moved_base))
        tokenizer = saved_tokenizer(name, trust_remote_code, key)
        if template := model_file(model, "chat_template.jinja"):
            tokenizer.chat_template = read_text(Path(template))
        return tokenizer
    tokenizer = load_tokenizer(model, trust_remote_code, key)
    if plan := stored_plan(Path(model).expanduser()):
        migrate.record_delimiters(tokenizer, plan.document_tokens)
    return tokenizer


def _at_revision(base: SavedModel) -> str:
    """Return a name under which the tokenizer of the base's own revision is found."""
    if base.revision is None or Path(base.name).expanduser().is_dir():
        return base.name
    with from_folder_or_hub("--base", base.name):
        return snapshot_download(base.name, revision=base.revision, allow_patterns=_TOKENIZER_FILES)


def lineage(name: str, model: SavedModel) -> list[str]:
    """Return `name`, and after a plain adapter its base, which has the licence and any record of training here."""
    return [name, model.name] if (base := adapter_base(name)) and base.is_plain else [name]


def end_tokens(sources: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids that a model with this `lineage` has learnt to end with, beyond its base's stop tokens."""
    ends = [DocumentTokens.as_trained(tokenizer).end] if saved_languages(sources[-1]) else []
    if len(sources) > 1 and has_tokenizer(sources[0]):  # it may have another EOS, such as that of a new chat template
        ends.append(tokenizer.eos_token)
    return tokenizer.convert_tokens_to_ids([token for token in ends if token])


def check_finished(folder: Path) -> None:
    """Refuse the folder of a run that has no final model yet."""
    if (folder / PLAN_FILE).exists() and not RunFolder(folder).has_final_model():
        newest = next(iter(checkpoints_in(folder).values()), None)
        hint = f"; to take it as it is, give {newest}" if newest else ""
        raise UserError(f"the run in {folder} is not finished{hint}")


def _inherited(sources: Sequence[str], base: str | None) -> dict[Path, bytes]:
    """Return the files that the export takes over. A run that names no origin has at most its base's."""
    if model_file(sources[0], ORIGIN_FILE) or not saved_languages(sources[0]):
        return inherited_files(sources, "RUN_DIR")
    return inherited_files([base], "--base") if base else {}


def _write_card(run: str, source: str, staged: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the card of the run or its checkpoint. Any other model keeps its own, unless it is a plain adapter."""
    folder = Path(run).expanduser()
    if (folder / PLAN_FILE).exists():
        card = run_card(folder, RunFolder(folder).step_of_final_model(), None, staged)
    elif (folder.parent / PLAN_FILE).exists() and folder in checkpoints_in(folder.parent).values():
        card = run_card(folder.parent, Cursor.load(folder).step, None, staged)
    else:
        own = model_file(run, CARD_FILE) if source == run else None
        if own and (is_users_card(Path(own).parent) or not adapter_base(run)):
            shutil.copyfile(own, staged / CARD_FILE)
            return
        card = derived_card(staged, "exported", source, tokenizer)
    (staged / CARD_FILE).write_text(card, encoding="utf-8")
