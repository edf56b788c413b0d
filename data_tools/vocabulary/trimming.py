"""Trimming a BPE or Unigram vocabulary to the tokens that a config's languages need."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from data_tools.vocabulary.editing import Edit, Outcome
from data_tools.vocabulary.spec import BYTE_TOKEN, Spec, backend_of, encodings, is_byte_level, piece_bytes
from data_tools.vocabulary.text import Portion, judged_documents, mixture_sample, text_languages
from open_llama.config.schema import Config
from open_llama.errors import UserError


def trim_vocabulary(
    config: Config, languages: Sequence[str], output: Path, vocab_size: int | None, max_bytes: int
) -> Outcome:
    """Write the config's tokenizer and model to `output`, with `vocab_size` tokens or those that the text needs."""
    edit = Edit.begin(config, output, "trim", ["BPE", "Unigram"])
    portions = mixture_sample(config, languages, max_bytes)
    judged = judged_documents(config, text_languages(config.data))
    required = {*edit.tokenizer.all_special_ids, *edit.configured_ids}
    kept = _kept_ids(edit.spec, portions, vocab_size, required)
    return edit.with_only_tokens(kept).finish(_trimmed(edit.spec, kept), judged, kept)


def _kept_ids(spec: Spec, portions: Sequence[Portion], size: int | None, required: set[int]) -> list[int]:
    """Return the ids to keep: the alphabet and the added tokens, then the sample's tokens from the most frequent on.

    If those do not reach `size`, others follow in the tokenizer's own order, first those made of the sample's
    characters.
    """
    backend = backend_of(spec)
    ids = backend.get_vocab()
    pieces = {index: piece for piece, index in ids.items()}
    ranks = {(left, right): rank for rank, (left, right) in enumerate(spec["model"].get("merges", ()))}
    kept = (required & pieces.keys()) | {token["id"] for token in spec["added_tokens"]} | _alphabet(spec, ids)
    if size is not None and not len(kept) <= size < len(ids):
        raise UserError(
            f"--vocab-size: must be from {len(kept):,}, which keeps every character and control token, "
            f"to {len(ids) - 1:,}"
        )
    counts, weighted = np.zeros((2, max(pieces) + 1))
    for portion in portions:
        tokens = itertools.chain.from_iterable(each.ids for each in encodings(backend, portion.texts))
        found = np.bincount(np.fromiter(tokens, np.int32), minlength=len(counts))
        counts, weighted = counts + found, weighted + found * portion.weight
    candidates = sorted(np.flatnonzero(counts).tolist(), key=lambda index: (-weighted[index], -counts[index]))
    if size is not None:
        byte_level, seen = is_byte_level(spec), {" "}.union(*(text for each in portions for text in each.texts))
        texts = {index: piece_bytes(piece, byte_level).decode(errors="ignore") for index, piece in pieces.items()}
        candidates += sorted(pieces, key=lambda index: (not seen.issuperset(texts[index]), index))
    for index in candidates:
        if len(kept) == size:
            break
        steps = _steps_to(pieces[index], ranks) if ranks else ()
        needed = {index, *(ids[piece] for piece in steps)} - kept
        if size is None or len(kept) + len(needed) <= size:
            kept |= needed
    return sorted(kept)


def _alphabet(spec: Spec, ids: Mapping[str, int]) -> set[int]:
    """Return the ids without which some text could no longer be encoded.

    SentencePiece may know a character only inside longer pieces or symbols, and then those are among them.
    """
    model, characters = spec["model"], {piece for piece in ids if len(piece) == 1}
    basic = {ids[piece] for piece in ids if piece in characters or BYTE_TOKEN.fullmatch(piece)}
    basic |= {ids[piece] for piece in ids if not characters.issuperset(piece)}
    if model["type"] == "Unigram":
        return basic | ({model["unk_id"]} - {None})
    return basic | {ids[piece] for piece in [model["unk_token"]] if piece in ids}


def _steps_to(piece: str, ranks: Mapping[tuple[str, str], int]) -> Iterator[str]:
    """Yield the tokens that BPE makes on its way to `piece`. With these kept, text that gave `piece` still does."""
    parts = list(piece)
    while found := [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in ranks]:
        at = min(found)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield parts[at]


def _trimmed(spec: Spec, kept: Sequence[int]) -> Spec:
    """Return the spec with only the `kept` ids, renumbered in their order."""
    new, model = {old: index for index, old in enumerate(kept)}, spec["model"]
    if model["type"] == "Unigram":
        vocabulary = [entry for index, entry in enumerate(model["vocab"]) if index in new]
        model = model | {"vocab": vocabulary, "unk_id": new.get(model["unk_id"])}
    else:
        pieces = {piece: new[index] for piece, index in model["vocab"].items() if index in new}
        pairs = [pair for pair in model["merges"] if pieces.keys() >= {*pair, "".join(pair)}]
        model = model | {"vocab": pieces, "merges": pairs}
    added = [token | {"id": new[token["id"]]} for token in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added, "post_processor": _renumbered(spec["post_processor"], new)}


def _renumbered(step: Spec | None, new: Mapping[int, int]) -> Spec | None:
    """Return a step of the post-processor with its token ids replaced by their `new` ones."""
    if step is None:
        return None
    if step["type"] == "Sequence":
        return step | {"processors": [_renumbered(inner, new) for inner in step["processors"]]}
    if step["type"] == "TemplateProcessing":
        special = {name: each | {"ids": [new[i] for i in each["ids"]]} for name, each in step["special_tokens"].items()}
        return step | {"special_tokens": special}
    return step | {key: [step[key][0], new[step[key][1]]] for key in ("cls", "sep") if key in step}
