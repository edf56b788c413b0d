"""The text that a record holds: one of its fields, several of them in a template, or a conversation."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any, Self

from open_llama.config.source_keys import TEMPLATE_SLOT, Reading
from open_llama.data.records import MAX_DOCUMENT_CHARACTERS, NOT_UTF_8, TOO_LONG, Malformed
from open_llama.tokenizer.chat import Conversation

MISSING = object()
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_MARKS = "open_llama_targets"  # in the records that `prepare` writes


class Marked(str):
    """A filled template, of which only some fields are targets."""

    spans: list[list[int]]  # where each of those begins and ends
    closes: bool  # whether the last field is one, and so the end of the document too

    @classmethod
    def of(cls, text: str, spans: list[list[int]], closes: bool) -> Self:
        marked = cls(text)
        marked.spans, marked.closes = spans, closes
        return marked


def as_record(text: str) -> dict[str, Any]:
    """Return a record that gives this document again, under no other rule than its source's `train_on`."""
    if isinstance(text, Conversation):
        return {"text": text.messages} | ({"tools": text.tools} if text.tools else {})
    return {"text": text} | ({_MARKS: vars(text)} if isinstance(text, Marked) else {})


def identity(text: str, content: bytes, sort_keys: bool = False) -> bytes:
    """Return all that a document's tokens and targets follow from, given its UTF-8. Plans store digests of this."""
    if isinstance(text, Conversation):
        return json.dumps(text.record, sort_keys=sort_keys).encode() + b"\xfe"
    return packed(text) if isinstance(text, Marked) else content


def packed(text: str) -> bytes:
    """Return a document as bytes without a 0xFE. Marks or messages follow a 0xFF, which UTF-8 never has either."""
    if not isinstance(text, Conversation | Marked):
        return text.encode()
    return (text.encode() if isinstance(text, Marked) else b"") + b"\xff" + json.dumps(vars(text)).encode()


def unpacked(stored: bytes) -> str:
    text, _, more = stored.partition(b"\xff")
    if not more:
        return text.decode()
    record = json.loads(more)
    return Marked.of(text.decode(), **record) if "spans" in record else Conversation.of(**record)


def bytes_of_text(stored: bytes) -> int:
    """Return the bytes of text in a packed document."""
    return len(stored.partition(b"\xff")[0] or unpacked(stored).encode())


class Fields:
    """Takes the text of a document out of a record, by a source's `text_field` or `template`."""

    def __init__(self, reading: Reading, whole_chats: bool = True) -> None:
        self._replacements, self._whole_chats = reading.replace or {}, whole_chats
        self._trained = reading.train_on or ()
        field, templates = self._field, self._templates = reading.text_field, reading.template or []
        in_templates = sorted({name for template in templates for name in TEMPLATE_SLOT.findall(template) if name})
        self.names = tuple(in_templates or (("text", "title", "content") if field == "text" else (field,)))
        self.extras = ("tools",) if whole_chats and not templates else ()  # fields that a record need not have

    def text(self, record: Any) -> str | Malformed | None:
        """Return the document, or None if the record is blank. A line of plain text counts as the field `text`."""
        if self._templates and not isinstance(record, Malformed):
            text = self._filled(record if isinstance(record, dict) else {"text": record})
        else:
            text = self._whole_field(record) if isinstance(record, dict) else record
        may_chat = self._field != "text" or (self._trained and not self._templates)
        if isinstance(record, dict) and self._whole_chats and may_chat and _MARKS not in record:
            text = _messages_in(text)
        if isinstance(text, list):
            tools = _from_json(record.get("tools")) if self.extras else None
            text = _conversation([self._message(each) for each in text], tools, self._field)
        elif isinstance(text, str) and not self._trained:
            text = self._replaced(text)
        elif isinstance(text, str) and text.strip() and not isinstance(text, Marked):
            if not (isinstance(record, dict) and _MARKS in record):
                return Malformed("train_on needs a list of messages or a template, and this is plain text")
            text = Marked.of(text, **record[_MARKS])
        if text is None or isinstance(text, Malformed):
            return text
        if not isinstance(text, str):
            inside = (
                f"; name a field in it, such as {self._field}.{next(iter(text))}" if text and type(text) is dict else ""
            )
            return Malformed(f"{self._field} holds {type(text).__name__}, not a string{inside}")
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            return Malformed(f"the text is {TOO_LONG}")
        try:
            (json.dumps(text.record, ensure_ascii=False) if isinstance(text, Conversation) else text).encode()
        except UnicodeEncodeError as error:
            if "\udc80" <= error.object[error.start] <= "\udcff":  # as `surrogateescape` gives a bad byte
                return Malformed(NOT_UTF_8)
            return Malformed("the text holds half of a surrogate pair, so it is not valid Unicode")
        except TypeError as error:  # a table's messages may hold times or bytes
            return Malformed(f"{self._field} holds more than text ({error})")
        return text

    def _replaced(self, text: str) -> str:
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return text

    def _message(self, message: object) -> object:
        if isinstance(message, dict) and isinstance(message.get("content"), str):
            return message | {"content": self._replaced(message["content"])}
        return message

    def _whole_field(self, record: dict[str, Any]) -> Any:
        """Return the field's value. A record with no text may have a title and content instead, as Open-Llama's do."""
        if self._field == "text" and record.get("text") is None and "title" in record and "content" in record:
            parts = [part for part in (record["title"], record["content"]) if part is not None]
            if not all(isinstance(part, str) for part in parts):
                return Malformed("title and content must be strings")
            return "\n".join(parts)
        value = field_value(record, self._field)
        return lacking(record, self._field, "text_field") if value is MISSING else value

    def _filled(self, record: dict[str, Any]) -> str | Malformed | None:
        """Return one of the templates with the record's fields in it. Half of a translation is no document."""
        values = {}
        for name in self.names:
            if (value := field_value(record, name)) is MISSING:
                return lacking(record, name, "template")
            if type(value) not in (str, int, float, type(None)):
                return Malformed(f"{name} holds {type(value).__name__}, not a string")
            values[name] = "" if value is None else str(value)
        # Runs depend on this choice, so it can never change.
        choice = hashlib.blake2b(json.dumps(values).encode(), digest_size=8).digest()
        template = self._templates[int.from_bytes(choice, "big") % len(self._templates)]
        if not all(values[name].strip() for name in TEMPLATE_SLOT.findall(template) if name):
            return None
        if not self._trained:
            return _with_values(template, values)
        spans, text, done, closes = [], "", 0, False
        for slot in (slot for slot in TEMPLATE_SLOT.finditer(template) if slot[1]):
            text += self._replaced(_with_values(template[done : slot.start()], values))
            start, text, done = len(text), text + self._replaced(values[slot[1]]), slot.end()
            if closes := slot[1] in self._trained:
                spans.append([start, len(text)])
        return Marked.of(text + self._replaced(_with_values(template[done:], values)), spans, closes)


def _with_values(template: str, values: dict[str, str]) -> str:
    return TEMPLATE_SLOT.sub(lambda slot: values[slot[1]] if slot[1] else slot[0][0], template)


def field_value(record: Any, name: str) -> Any:
    """Return a field, in whose name a dot leads into a nested one unless a field has that dot in its own name."""
    if not isinstance(record, dict):
        return None if record is None else MISSING
    if name in record:
        value = record[name]
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value  # a binary column
    for dot in reversed([dot.start() for dot in re.finditer(r"\.", name)]):
        if name[:dot] in record and (value := field_value(record[name[:dot]], name[dot + 1 :])) is not MISSING:
            return value
    return MISSING


def _from_json(value: Any) -> Any:
    """Return the list of objects that a string holds, since tables store messages and tools so, or else the value."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _messages_in(value: Any) -> Any:
    """Return the messages that a string holds, or else the value. A file of JSON in a corpus of code stays text."""
    if not isinstance(value, str):
        return value
    if isinstance(items := _from_json(value), list):
        keys = [each.keys() if isinstance(each, dict) else set() for each in items]
        return items if all(any(each >= usual for usual in _MESSAGE_KEYS) for each in keys) else value
    if re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", value) and "role" in value:
        return Malformed("this looks like a conversation, but is not valid JSON; write it with json.dumps")
    return value


def lacking(record: dict[str, Any], name: str, key: str) -> Malformed:
    found = []
    for field, value in record.items():
        found += [f"{field}.{inner}" for inner in value] if value and isinstance(value, dict) else [field]
    listed = ", ".join(repr(field[:60]) for field in found[:20]) or "none"
    return Malformed(f"no field {name!r} (fields found: {listed}); name the right one with {key}")


def _conversation(messages: list[Any], tools: object, field: str) -> Conversation | Malformed:
    for message in messages:
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            return Malformed(f"{field} holds a list, but not of messages with a role and a content")
        if not isinstance(message.get("content"), str) and (message.get("content") or not message.get("tool_calls")):
            return Malformed(f"{field} holds a message whose content is not a string")
    if isinstance(tools, str) and not tools.strip("[] \n"):
        tools = None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        return Malformed("tools holds no list of objects")
    return Conversation.of(messages, tools if isinstance(tools, list) and tools else None)
