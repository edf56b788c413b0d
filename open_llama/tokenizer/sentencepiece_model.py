"""A tokenizer that consists of a SentencePiece model, rebuilt so that it gives the ids of `sentencepiece` itself.

A class such as Llama's takes only the pieces from that file, and assumes its own type of model, normaliser and prefix.
"""

from pathlib import Path
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from open_llama.errors import UserError
from open_llama.tokenizer.delimiters import generic_tokenizer
from open_llama.tokenizer.normalizer import any_of, character_steps

_Piece = ModelProto.SentencePiece
_SYMBOL_BONUS = 0.1  # for each further byte of a user-defined symbol, which makes a Unigram model prefer long ones


def from_sentencepiece(stock: Any, file: str, key: str) -> Any:
    """Return the tokenizer that `stock` was to make of this file, with the same special tokens and settings.

    Its `sentencepiece_model` is the file's content.
    """
    from transformers.convert_slow_tokenizer import SpmConverter
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    proto = ModelProto.FromString(content := Path(file).read_bytes())
    added, pieces = stock.added_tokens_decoder, stock.convert_ids_to_tokens(range(len(proto.pieces)))
    if any(pieces[index] != piece.piece and index not in added for index, piece in enumerate(proto.pieces)):
        raise UserError(
            f"{key}: {type(stock).__name__} gives the pieces of {file} other ids than sentencepiece does; name a "
            "folder that holds this file alone"
        )
    if (kind := proto.trainer_spec.model_type) == proto.trainer_spec.WORD:
        raise UserError(f"{key}: {file} has the model_type word, which transformers cannot load; use unigram or bpe")
    for piece, name in zip(proto.pieces, pieces, strict=True):
        piece.piece = name
        if piece.type == _Piece.USER_DEFINED:
            piece.score = _SYMBOL_BONUS * (len(name.encode()) - 1)
    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    vocabulary = scored if kind == proto.trainer_spec.UNIGRAM else {piece: index for index, piece in enumerate(pieces)}
    settings = get_tokenizer_config(stock.name_or_path)
    backend = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary)
    symbols = [piece.piece for piece in proto.pieces if piece.type == _Piece.USER_DEFINED]
    _set_steps(backend, proto, symbols, prefix_once=settings.get("legacy") is False)
    backend.post_processor = stock.backend_tokenizer.post_processor
    control = {i: piece.piece for i, piece in enumerate(proto.pieces) if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN)}
    for _, token in sorted(({i: AddedToken(piece, special=True) for i, piece in control.items()} | added).items()):
        # The model itself gives the symbols. As added tokens they would each begin a new text, with a new prefix.
        if token.content not in symbols or (token.special and len(token.content) > 1):
            backend.add_tokens([AddedToken(**token.__getstate__() | {"normalized": False})])
    kept = {token.content for token in backend.get_added_tokens_decoder().values()}
    tokenizer = generic_tokenizer(
        backend, stock, [each for each in map(str, stock.extra_special_tokens) if each in kept]
    )
    tokenizer.name_or_path, tokenizer.sentencepiece_model = stock.name_or_path, content
    return tokenizer


def _set_steps(backend: Tokenizer, proto: ModelProto, symbols: list[str], prefix_once: bool) -> None:
    """Prepare text as SentencePiece does. With `prefix_once`, text after a control token gets no space before it."""
    spec, space = proto.normalizer_spec, "▁" if proto.normalizer_spec.escape_whitespaces else " "
    steps, cuts = character_steps(spec.precompiled_charsmap, symbols), list[pre_tokenizers.PreTokenizer]()
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(rf"\A +|(?<= ) +|(?<![ {space}])[ {space}]+\z"), ""))
    prefix_once &= not steps and space != " "
    steps.append(normalizers.Replace(" ", space))
    if spec.add_dummy_prefix and proto.trainer_spec.treat_whitespace_as_suffix:
        steps.append(normalizers.Replace(Regex(r"[\s\S]\K\z"), space))
    elif spec.add_dummy_prefix and prefix_once:  # a single Metaspace would add none before a space that is there
        cuts += [pre_tokenizers.Metaspace(" ", "first", split=False), pre_tokenizers.Metaspace(space, "never", False)]
    elif spec.add_dummy_prefix:
        steps.insert(len(steps) - 1 if spec.remove_extra_whitespaces else 0, normalizers.Prepend(" "))
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        backend.model.ignore_merges = any(len(symbol) > 1 for symbol in symbols)  # no merges lead to a symbol
        cuts += [pre_tokenizers.Split(Regex(any_of(symbols)), "isolated")] if backend.model.ignore_merges else []
    elif proto.trainer_spec.byte_fallback:  # or text that spells out the name of a byte would get that byte
        cuts.append(pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Sequence(cuts) if cuts else None
