"""Conversations, and their text under a tokenizer's chat template. Control tokens come from the template alone."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from open_llama import compat
from open_llama.errors import UserError
from open_llama.tokenizer.delimiters import DocumentTokens, default_template, named_tokens

logger = logging.getLogger(__name__)

_HIDDEN = "\U0010fffd"  # surrounds the number of a control token that a message spells out, while the template runs
_TODAY = datetime(2025, 1, 1)  # for a template that prints the date, since a resumed run must get the same tokens


class Conversation(str):
    """A document made of messages. As a string it is what they say, which is what is measured, hashed and held out."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    origin = "a conversation"
    may_be_skipped = False

    @classmethod
    def of(
        cls,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        origin: str = origin,
        may_be_skipped: bool = False,
    ) -> Self:
        conversation = cls("\n".join(message.get("content") or "" for message in messages))
        # A table gives every message the keys of all, and templates ask whether a key is there.
        conversation.messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
        conversation.tools = tools
        conversation.origin, conversation.may_be_skipped = origin, may_be_skipped
        return conversation

    @property
    def record(self) -> list[dict[str, Any]] | dict[str, Any]:
        """All that its tokens follow from, as JSON."""
        return {"messages": self.messages, "tools": self.tools} if self.tools else self.messages


@dataclass(frozen=True)
class ChatTemplate:
    template: str | None
    special_tokens: dict[str, str]  # by the names that a template knows them by, such as `bos_token`
    renamed: Mapping[str, str]  # what the encoder calls each control token
    document_tokens: DocumentTokens

    @classmethod
    def of(cls, tokenizer: Any, renamed: Mapping[str, str], tokens: DocumentTokens | None) -> Self:
        return cls(
            default_template(tokenizer), named_tokens(tokenizer), renamed, tokens or DocumentTokens.own(tokenizer)
        )

    def rendered(self, conversation: Conversation) -> str:
        """Return the text for the encoder, without a first and a last token that every document gets anyway."""
        if not (self.template and self.renamed):
            raise UserError(
                f"{conversation.origin}: a list of messages needs a fast tokenizer with a chat template, and the run's "
                "has none; name that of a chat model as tokenizer"
            )
        tokens = sorted(self.renamed, key=len, reverse=True)
        control = re.compile("|".join(map(re.escape, tokens)))

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {hidden(key): hidden(item) for key, item in value.items()}
            if isinstance(value, str):
                return control.sub(
                    lambda token: f"{_HIDDEN}{tokens.index(token[0])}{_HIDDEN}", value.replace(_HIDDEN, "")
                )
            return list(map(hidden, value)) if isinstance(value, list) else value

        try:
            messages, tools = hidden(conversation.messages), hidden(conversation.tools)
            text = compat.render_chat(
                self.template, messages, tools=tools, strftime_now=_TODAY.strftime, **self.special_tokens
            )
        except Exception as error:  # a template may raise anything, as when roles do not alternate
            return self._refused(conversation, error)
        text = text.removeprefix(self.document_tokens.start).removesuffix(self.document_tokens.end)
        text = control.sub(lambda token: self.renamed[token[0]], text)
        return re.sub(rf"{_HIDDEN}(\d+){_HIDDEN}", lambda number: tokens[int(number[1])], text)

    @staticmethod
    def _refused(conversation: Conversation, error: Exception) -> str:
        problem = f"{conversation.origin}: the chat template refuses it ({error})"
        if not conversation.may_be_skipped:
            raise UserError(f"{problem}. To train an empty document in its place, set data.skip_bad_rows=true")
        logger.warning("%s, so it is an empty document", problem)
        return ""
