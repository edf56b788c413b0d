"""Conversations, and their text under a tokenizer's chat template. Control tokens come from the template alone."""

import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Self

from open_llama import compat
from open_llama.errors import UserError
from open_llama.tokenizer.delimiters import DocumentTokens, default_template, named_tokens

logger = logging.getLogger(__name__)

_HIDDEN = "\U0010fffd"  # surrounds the number of a control token that a message spells out, while the template runs
_STAND_IN = "\U0010fffc"  # for what a message says, to see where the template puts it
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


class Trained(NamedTuple):
    """A text for the encoder, of which only parts are trained."""

    text: str
    spans: Sequence[Sequence[int]]  # where each part begins and ends
    targets: Sequence[Sequence[int]]  # the same, with any control token that ends it
    closes: bool  # whether the end of the document is a target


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
        try:
            return self._text(conversation.messages, conversation.tools)
        except Exception as error:  # a template may raise anything, as when roles do not alternate
            return self._refused(conversation, error)

    def with_turns(self, conversation: Conversation, roles: Collection[str]) -> Trained:
        """Return that text, with what these roles say in it. The template need not mark their turns."""
        text = self.rendered(conversation)
        turns = [number for number, each in enumerate(conversation.messages) if each["role"] in roles]
        spans = self._spans(conversation, turns, text) if text and turns else []
        ending = re.compile(rf"\s*(?:{'|'.join(self.renamed.values())}|\Z)")
        ends = [ending.match(text, stop) for _, stop in spans]
        targets = [(start, end.end() if end else stop) for (start, stop), end in zip(spans, ends, strict=True)]
        return Trained(text, spans, targets, closes=any(end and not end[0].strip() for end in ends))

    def _spans(self, conversation: Conversation, turns: list[int], text: str) -> list[tuple[int, int]]:
        """Return the parts of the text that change if these messages say something else."""
        messages, tools, chosen = conversation.messages, conversation.tools, set(turns)
        other = [
            {"role": each["role"], "content": _STAND_IN} if n in chosen else each for n, each in enumerate(messages)
        ]
        try:
            around = self._text(other, tools).split(_STAND_IN)
        except Exception:  # it misses a call that a tool answers, so the conversation has to end with this turn
            end = turns[0] + 1
            if len(turns) == 1 and end < len(messages):
                return self._spans(Conversation.of(messages[:end], tools), turns, self._text(messages[:end], tools))
            around = []
        if len(turns) == 1:  # the template may also put other markup around it, as for a call or for reasoning
            if len(around) < 2:
                return []
            start = _common_start(around[0], text)
            return [(start, len(text) - _common_start(around[-1][::-1], text[start:][::-1]))]
        if len(around) == len(turns) + 1 and text.startswith(around[0]) and text.endswith(around[-1]):
            spans, start, last = [], len(around[0]), len(text) - len(around[-1])
            for between in around[1:-1]:
                spans.append((start, stop := text.find(between, start, last)))
                start = stop + len(between)
            if all(stop >= 0 for _, stop in spans):
                return [*spans, (start, last)]
        halves = turns[: len(turns) // 2], turns[len(turns) // 2 :]
        return [span for half in halves for span in self._spans(conversation, half, text)]

    def _text(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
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

        variables = {"tools": hidden(tools), "strftime_now": _TODAY.strftime, **self.special_tokens}
        text = compat.render_chat(self.template or "", hidden(messages), **variables)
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


def _common_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
