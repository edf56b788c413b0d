"""A tokenizer's control tokens, and those of them that open and close a document of plain text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from open_llama import compat
from open_llama.errors import UserError, near_matches

# The names that tokenizers give to the end of a text, the likeliest first.
_END_OF_TEXT = (r"end.?of.?text", r"^</s>$|^<eo[sd]>$|end.?of.?(sentence|sequence|doc)")
_TURN_MARKERS = {"<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<start_of_turn>", "<end_of_turn>", "<turn|>"}
MARKUP = re.compile(r"<.+>|\[.+]")
RECORD_KEY = "open_llama_delimiters"  # in tokenizer_config.json, for a model that was not trained with the usual ones
_KEPT_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "model_input_names", "chat_template")
TWO_ROUNDS = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2]  # stored checksums cover it


class DocumentTokens(NamedTuple):
    start: str
    end: str

    @classmethod
    def own(cls, tokenizer: Any) -> "DocumentTokens":
        """Return BOS, or else EOS, and EOS. Other programs use these."""
        named = named_tokens(tokenizer)
        return cls(named.get("bos_token", eos := named.get("eos_token", "")), eos)

    @classmethod
    def for_plain_text(cls, tokenizer: Any) -> "DocumentTokens":
        """Return the tokenizer's own, with its end-of-text token in place of one that marks the turns of a chat."""
        chat, own = _two_rounds_of_chat(tokenizer), cls.own(tokenizer)

        def marks_turns(token: str) -> bool:
            return token in _TURN_MARKERS or chat.count(token) > 1

        added = [token.content for token in tokenizer.added_tokens_decoder.values() if not marks_turns(token.content)]
        end = next((token for name in _END_OF_TEXT for token in added if re.search(name, token, re.IGNORECASE)), None)
        return cls(*(end if end and token and marks_turns(token) else token for token in own))

    @classmethod
    def as_trained(cls, tokenizer: Any) -> "DocumentTokens":
        """Return those that the tokenizer's model was last trained with here, or else those for plain text."""
        recorded = tokenizer.init_kwargs.get(RECORD_KEY)
        if recorded and all(_has_token(tokenizer, token) for token in recorded):
            return cls(*recorded)
        return cls.for_plain_text(tokenizer)

    def record_in(self, tokenizer: Any) -> None:
        """Make these the tokenizer's `as_trained`, also once it is saved. So they follow a model through every tool."""
        tokenizer.init_kwargs.pop(RECORD_KEY, None)
        if self != self.for_plain_text(tokenizer):
            tokenizer.init_kwargs[RECORD_KEY] = list(self)

    def with_given(self, tokenizer: Any, start: str | None, end: str | None) -> "DocumentTokens":
        """Return these with the tokens that `data.document_tokens` names."""
        for key, token in {"start": start, "end": end}.items():
            if token and not _has_token(tokenizer, token):
                guess = "".join(f"; did you mean {each}?" for each in near_matches(token, tokenizer.get_added_vocab()))
                raise UserError(f"data.document_tokens.{key}: the tokenizer has no token {token}{guess}")
        return DocumentTokens(start or self.start or end or "", end or self.end)


def _has_token(tokenizer: Any, token: str) -> bool:
    return tokenizer.convert_ids_to_tokens(tokenizer.convert_tokens_to_ids(token) or 0) == token


def named_tokens(tokenizer: Any) -> dict[str, str]:
    """Return the special tokens by the names that a chat template knows them by, such as `bos_token`."""
    return {key: value for key, value in tokenizer.special_tokens_map.items() if isinstance(value, str)}


def control_tokens(tokenizer: Any) -> set[str]:
    """Return the tokens that the text of a document never gives.

    `all_special_tokens` also lists SentencePiece's user-defined symbols, which are text unless a chat template uses
    them as markup. And a single character is always text, even as the pad token, since nothing else could spell it.
    """
    added, template = tokenizer.added_tokens_decoder.values(), default_template(tokenizer) or ""
    plain = {each.content for each in added if not each.special}
    markup = {token for token in plain if MARKUP.fullmatch(token) and token in template}
    special = {each.content for each in added if each.special} | {*named_tokens(tokenizer).values()}
    return {token for token in special | ({*tokenizer.all_special_tokens} - (plain - markup)) if len(token) > 1}


def generic_tokenizer(backend: Tokenizer, like: Any, extra_special_tokens: Sequence[str]) -> Any:
    """Return a transformers tokenizer with the settings and the named special tokens of `like`.

    It has the generic class, because a model's own class would rebuild the backend's steps from code.
    """
    from transformers import PreTrainedTokenizerFast

    settings = {key: getattr(like, key) for key in _KEPT_SETTINGS} | like.special_tokens_map
    settings |= {key: value for key, value in like.init_kwargs.items() if key == RECORD_KEY}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, **settings, extra_special_tokens=list(extra_special_tokens)
    )


def default_template(tokenizer: Any) -> str | None:
    template = getattr(tokenizer, "chat_template", None)
    return template.get("default") if isinstance(template, dict) else template


def _two_rounds_of_chat(tokenizer: Any) -> str:
    try:
        return compat.render_chat(default_template(tokenizer) or " ", TWO_ROUNDS, **named_tokens(tokenizer))
    except Exception:  # a template may raise anything, and a run on plain text does not need it
        return ""
