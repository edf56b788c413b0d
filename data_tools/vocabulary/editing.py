"""What `extend` and `trim` share: loading a tokenizer and its model, resizing the embeddings, and saving both."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from data_tools.folders import checked_output, new_output
from data_tools.vocabulary.spec import Spec, editable_spec, loads_alike, save_tokenizer
from open_llama.base_model import EXTENSION_FIELD, adapter_base, base_location, tokenizer_choice
from open_llama.checkpoints.folder import note_derivation
from open_llama.checkpoints.model_card import CARD_FILE, derived_card
from open_llama.checkpoints.origin import inherited_files, write_files
from open_llama.config.schema import Config
from open_llama.errors import UserError
from open_llama.model.saved import SavedModel
from open_llama.model.vocabulary import (
    Parts,
    first_untrained,
    parts_of_tokens,
    with_new_rows,
    with_only_rows,
    with_other_tokens,
)
from open_llama.tokenizer.encoding import Encoder
from open_llama.tokenizer.run_tokenizer import load_tokenizer

_ID_FIELDS = ("_token_id", "_token_index", "suppress_tokens")  # endings of the settings of a model that hold token ids


class Effect(NamedTuple):
    """What an edit does to the judged documents of one language."""

    documents: int
    tokens_before: int
    tokens_after: int
    unchanged: float  # the fraction of the documents that are cut into the same tokens as before


class Outcome(NamedTuple):
    effects: dict[str, Effect]  # by language
    size_before: int  # of the vocabulary
    size_after: int
    output: Path
    has_model: bool
    if_not_portable: Mapping[str, int] = {}  # with --portable, each language's tokens without it


@dataclass(frozen=True)
class Edit:
    """The tokenizer and the model that an edit starts from, and the folder that it ends in."""

    config: Config
    output: Path
    tokenizer: PreTrainedTokenizerBase
    spec: Spec
    model: SavedModel | None  # None where the config names no weights

    @classmethod
    def begin(cls, config: Config, output: Path, tool: str, kinds: Sequence[str]) -> "Edit":
        """Check `--output`, and load the config's tokenizer and model for the command `tool`."""
        key, name = tokenizer_choice(config)
        if not isinstance(name, str):
            raise UserError(f"tokenizer: `{tool}` needs one that exists; name it, or a model")
        output = checked_output(output, config.model, name)
        tokenizer = load_tokenizer(name, config.trust_remote_code, key)
        edit = cls(config, output, tokenizer, editable_spec(tokenizer, name, tool, kinds), None)
        if not isinstance(config.model, str):
            return edit
        model = _opened(config.model, config.trust_remote_code)
        first = first_untrained(config, tokenizer, model.config.get_text_config().vocab_size)
        return replace(edit, model=model)._with_rows(first, parts_of_tokens(tokenizer, first))

    @property
    def configured_ids(self) -> set[int]:
        """The token ids that the model's settings name, such as the end of a turn."""
        values = [value for _, _, value in _id_settings(self.model)] if self.model else []
        return {index for value in values for index in ([value] if isinstance(value, int) else value)}

    def with_new_tokens(self, replaced: Parts) -> Self:
        """Give the model rows for tokens after the tokenizer's own, each the mean of those that the token replaces."""
        return self._with_rows(max(self.spec["model"]["vocab"].values()) + 1, replaced)

    def _with_rows(self, first: int, replaced: Parts) -> Self:
        """The model's config records the new ids, and its base."""
        if self.model is None or not replaced:
            return self
        model = with_other_tokens(self.model, partial(with_new_rows, first=first, parts=replaced))
        origin = {"base": base_location(model.name), "first_row": first}
        origin |= getattr(model.config, EXTENSION_FIELD, {})  # the embeddings of an earlier extension are untrained too
        setattr(model.config, EXTENSION_FIELD, origin | {"end_row": first + len(replaced)})
        return replace(self, model=model)

    def with_only_tokens(self, kept: Sequence[int]) -> Self:
        """Keep only the model's rows for the ids in `kept`, and renumber the ids in its settings."""
        if self.model is None:
            return self
        model = with_other_tokens(self.model, partial(with_only_rows, kept=kept))
        new = {old: index for index, old in enumerate(kept)}
        for settings, key, value in _id_settings(model):
            if isinstance(value, list):
                setattr(settings, key, [new[i] for i in value if i in new])
            elif value in new or key == "pad_token_id":  # the others name no token, and some configs require a number
                setattr(settings, key, new.get(value))
        if extension := getattr(model.config, EXTENSION_FIELD, None):
            extension |= {key: sum(old < extension[key] for old in kept) for key in ("first_row", "end_row")}
        return replace(self, model=model)

    def would_load(self, spec: Spec, texts: Sequence[str]) -> bool:
        """Return whether transformers, given this type of model, would load `spec` so that it encodes `texts` alike."""
        with tempfile.TemporaryDirectory() as name:
            if self.model is not None:
                self.model.config.save_pretrained(name)
            save_tokenizer(spec, self.tokenizer, Path(name))
            return loads_alike(spec, Path(name), texts, self.config.trust_remote_code)

    def finish(self, spec: Spec, judged: Mapping[str, list[str]], old_ids: Sequence[int] | None = None) -> Outcome:
        """Write the model and the tokenizer `spec`, and return what has changed for the `judged` documents.

        `old_ids` has the former id of each token, if the ids have moved.
        """
        with new_output(self.output) as folder:
            if self.model is not None:
                self.model.save(folder)
                write_files(folder, inherited_files([self.model.name]))
            save_tokenizer(spec, self.tokenizer, folder)
            if self.model is not None:
                note_derivation(folder, self.output.name, "given another vocabulary", [self.model.name])
                card = derived_card(folder, "given another vocabulary", self.model.name, self.tokenizer)
                (folder / CARD_FILE).write_text(card, encoding="utf-8")
            texts = [text[:2000] for documents in judged.values() for text in documents[:20]]
            if not loads_alike(spec, folder, texts, self.config.trust_remote_code):
                raise UserError("tokenizer: for this type of model, transformers would not load the result as it is")
        new = load_tokenizer(str(self.output), self.config.trust_remote_code)
        before, after, effects = Encoder(self.tokenizer), Encoder(new), {}
        former = np.array(old_ids or range(max(new.get_vocab().values()) + 1))
        for language, texts in judged.items():
            pairs = list(zip(before.each(texts), after.each(texts), strict=True))
            old, now = (max(1, sum(map(len, column))) for column in zip(*pairs, strict=True))
            same = sum(np.array_equal(one, former[other]) for one, other in pairs) / len(pairs)
            effects[language] = Effect(len(texts), old, now, same)
        return Outcome(effects, len(self.tokenizer), len(new), self.output, self.model is not None)


def _opened(name: str, trust_remote_code: bool) -> SavedModel:
    if adapter_base(name):
        raise UserError(f"model: {name} is an adapter; merge it first, with `open-llama export`")
    return SavedModel.open(name, trust_remote_code).complete()


def _id_settings(model: SavedModel) -> list[tuple[PreTrainedConfig | GenerationConfig, str, int | list[int]]]:
    """Return the holder, the name and the value of each of the model's settings that holds token ids."""
    holders = (model.config, model.config.get_text_config(), model.generation_config)
    return [
        (settings, key, value)
        for settings in {id(each): each for each in holders if each is not None}.values()
        for key, value in vars(settings).items()
        if key.endswith(_ID_FIELDS) and isinstance(value, int | list)
    ]
