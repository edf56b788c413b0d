"""`merge`: the weighted sum of models. It serves for chat vectors (arXiv:2310.04799), averages and blends."""

import copy
import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from data_tools.folders import checked_output, new_output
from data_tools.shipping.export import check_finished, end_tokens, lineage, saved_tokenizer
from open_llama.base_model import adapter_base
from open_llama.checkpoints.folder import note_derivation
from open_llama.checkpoints.model_card import CARD_FILE, derived_card
from open_llama.checkpoints.origin import inherited_files, write_files
from open_llama.config.model_fields import field_differences
from open_llama.errors import UserError
from open_llama.model.building import plain_model
from open_llama.model.saved import SavedModel, Weight, untie
from open_llama.model.vocabulary import saved_token_weights
from open_llama.tokenizer.delimiters import default_template

logger = logging.getLogger("open_llama.merge")


@dataclass(frozen=True)
class _Member:
    name: str
    factor: float
    model: SavedModel
    shared_ids: int  # how many of the first model's tokens it has

    @cached_property
    def keys(self) -> dict[str, str]:
        """For each tensor of its files, a name that is the same in every model of its class."""
        names = self.model.model_names
        return {name: names[name][0] if name in names and not names[name][1] else name for name in self.model.weights}

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Its weights by those names. One that is tied stands under each of its own."""
        state, found = self.model.skeleton.state_dict(keep_vars=True), {}
        saved = {self.keys[name]: weight for name, weight in self.model.weights.items()}
        for key in saved.keys() & state.keys():
            found[state[key]] = saved[key]
        return {key: found[each] for key, each in state.items() if each in found} | saved

    @property
    def is_tied(self) -> bool:
        skeleton = self.model.skeleton
        return skeleton.get_input_embeddings().weight is getattr(skeleton.get_output_embeddings(), "weight", None)


class _Vocabulary(NamedTuple):
    tokenizer: PreTrainedTokenizerBase  # the first model's, with the chat template and the stop tokens of the `donor`
    donor: int  # the first model that has a chat template, or else 0
    shared_ids: list[int]  # of each model


def merge_models(
    names: Sequence[str], factors: Sequence[float] | None, output: Path, dtype: str | None, trust_remote_code: bool
) -> Path:
    """Write the sum of the models, each times its factor, and return the folder that holds it."""
    factors = factors or [1 / len(names)] * len(names)
    if len(factors) != len(names) or not all(map(math.isfinite, factors)):
        raise UserError(f"--weights: give {len(names)} numbers, one for each model, and all finite")
    if not math.isclose(sum(factors), 1, abs_tol=1e-3):
        logger.warning("--weights: they add up to %g, and a sum other than 1 scales every weight", sum(factors))
    for name in names:
        check_finished(Path(name).expanduser())
    bases = [adapter_base(name, "MODEL") for name in names]
    output = checked_output(output, *names, *(base.model for base in bases if base and base.model))
    tokenizers = [saved_tokenizer(name, trust_remote_code, "MODEL") for name in names]
    vocabulary = _common_vocabulary(names, tokenizers)
    models = [plain_model(name, trust_remote_code, key="MODEL") for name in names]
    sources = list(map(lineage, names, models))
    ends = [end for each in map(end_tokens, sources, tokenizers) for end in each if end < vocabulary.shared_ids[0]]
    members = list(map(_Member, names, factors, models, vocabulary.shared_ids))
    # An adapter's changes are small, and would not survive its base's 16 bits.
    precision = getattr(torch, dtype) if dtype else torch.float32 if bases[0] else None
    result = _with_settings_of(_summed(members, precision), models[vocabulary.donor], vocabulary.tokenizer)
    with new_output(output) as staged:
        result.stopping_at(ends).save(staged)
        vocabulary.tokenizer.save_pretrained(staged)
        write_files(staged, inherited_files([name for each in sources for name in each], "MODEL"))
        note_derivation(staged, output.name, "merged", names)
        terms = [f"{each.factor:g} times {_public_name(each.name)}" for each in members]
        card = derived_card(staged, "merged", sources[0][-1], vocabulary.tokenizer, terms)
        (staged / CARD_FILE).write_text(card, encoding="utf-8")
    return output


def _public_name(name: str) -> str:
    path = os.path.expanduser(name)
    return f"the local folder {os.path.basename(os.path.abspath(path))}" if os.path.isdir(path) else name


def _common_vocabulary(names: Sequence[str], tokenizers: Sequence[PreTrainedTokenizerBase]) -> _Vocabulary:
    """Compare the vocabularies, and give a copy of the first tokenizer the first chat template that there is."""
    first = copy.deepcopy(tokenizers[0])
    pieces = {index: piece for piece, index in first.get_vocab().items()}
    donor, shared = 0, [max(pieces) + 1]
    for number, (name, other) in enumerate(zip(names[1:], tokenizers[1:], strict=True), 1):
        ids = other.get_vocab()
        for index, piece in sorted((index, piece) for piece, index in ids.items() if pieces.get(index, piece) != piece):
            raise UserError(
                f"MODEL: the vocabularies disagree: id {index} is {pieces[index]!r} in {names[0]}, and {piece!r} in "
                f"{name}. Only models with one tokenizer, or with extensions of it, can be merged"
            )
        shared.append(min(max(ids.values()) + 1, shared[0]))
        if (dropped := max(ids.values()) + 1 - shared[0]) > 0:
            logger.warning("the vocabulary is that of %s, so %d more tokens of %s are dropped", names[0], dropped, name)
        if default_template(other) and not default_template(first):
            donor, template = number, default_template(other) or ""
            used = [each for each in other.get_added_vocab() if each in template or each == other.eos_token]
            if lacking := [token for token in used if ids[token] not in pieces]:
                raise UserError(
                    f"MODEL: the chat template of {name} needs the token {lacking[0]}, which {names[0]} lacks. Name "
                    f"{name} first, or train with its tokenizer"
                )
            first.chat_template = other.chat_template
            for key in ("bos_token", "eos_token", "pad_token"):
                if ids.get(getattr(other, key)) in pieces:
                    setattr(first, key, getattr(other, key))
            logger.info("the chat template, the stop tokens and the generation settings are those of %s", name)
    return _Vocabulary(first, donor, shared)


def _summed(members: Sequence[_Member], dtype: torch.dtype | None) -> SavedModel:
    """Return the first model with the sums for its weights, in `dtype` or its own. It stays tied only if all are."""
    first, config = members[0], copy.deepcopy(members[0].model.config)
    keys, by_token = dict(first.keys), set(saved_token_weights(first.model))
    for member in members:
        _check_alike(first, member)
    if first.is_tied and not all(each.is_tied for each in members):
        name, key = untie(first.model.skeleton, config)
        keys[name], by_token = key, by_token | {name}
    weights = {}
    for name, key in keys.items():
        own, unloaded = first.weights[key], name in first.keys and name not in first.model.model_names
        # What transformers does not load, such as a head for a second token, may be missing in the others.
        kept = not own.dtype.is_floating_point or (unloaded and any(key not in each.weights for each in members))
        weights[name] = (own if kept else _sum_of(members, key, name in by_token)).to(dtype or own.dtype)
    return first.model.with_weights(weights, config)


def _sum_of(members: Sequence[_Member], key: str, by_token: bool) -> Weight:
    first, terms = members[0], []
    shape = first.weights[key].shape
    for member in members:
        weight = member.weights.get(key)
        if weight is None or weight.shape[by_token:] != shape[by_token:]:
            found = "is missing" if weight is None else f"has the shape {weight.shape}"
            raise UserError(f"MODEL: {key} has the shape {shape} in {first.name}, and {found} in {member.name}")
        lacks_tokens = by_token and member.shared_ids < first.shared_ids
        terms.append((member.factor, weight, min(len(weight), member.shared_ids if lacks_tokens else len(weight))))
    return Weight(shape, torch.float32, partial(_sum_of_rows, terms))


def _check_alike(first: _Member, other: _Member) -> None:
    if other.model.is_quantized:
        raise UserError(f"MODEL: {other.name} is quantized; give the model that it was made from")
    kinds = [type(each.model.skeleton).__name__ for each in (first, other)]
    if kinds[0] != kinds[1]:
        raise UserError(f"MODEL: {first.name} is a {kinds[0]}, and {other.name} a {kinds[1]}")
    one, two = (each.model.config.get_text_config() for each in (first, other))
    if getattr(one, "num_hidden_layers", 0) != getattr(two, "num_hidden_layers", 0):
        raise UserError(
            f"MODEL: {first.name} has {one.num_hidden_layers} layers, and {other.name} {two.num_hidden_layers}"
        )
    if found := field_differences(*(json.dumps(each.model.config.to_dict()) for each in (first, other))):
        shown = "; ".join(f"{key} is {a} in {first.name}, and {b} in {other.name}" for key, a, b in found)
        raise UserError(f"MODEL: their weights mean different things: {shown}. Merge models that share a base")


def _sum_of_rows(terms: Sequence[tuple[float, Weight, int]], span: slice) -> Tensor:
    """Add up these rows. Each term has a factor, a weight, and how many of its rows are the first model's tokens.

    For a row that a model lacks, the first one's stands in. Rows that no other model has stay as they are.
    """
    own = terms[0][1].rows(span).float()
    total = own * terms[0][0]
    for factor, weight, count in terms[1:]:
        rows = weight.rows(slice(min(span.start, count), min(span.stop, count)))
        total[: len(rows)].add_(rows.float(), alpha=factor)
        total[len(rows) :].add_(own[len(rows) :], alpha=factor)
    alone = max(0, max((count for _, _, count in terms[1:]), default=span.stop) - span.start)
    total[alone:] = own[alone:]
    return total


def _with_settings_of(model: SavedModel, donor: SavedModel, tokenizer: PreTrainedTokenizerBase) -> SavedModel:
    """Return the model with the special ids and the generation settings of the one that gave the chat template."""
    pairs = zip(*((each.config, each.config.get_text_config()) for each in (model, donor)), strict=True)
    for config, given in pairs:
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            value = getattr(given, key, None)
            if value is not None and (isinstance(value, list) or value < len(tokenizer)):
                setattr(config, key, value)
    return replace(model, generation_config=donor.generation_config)
