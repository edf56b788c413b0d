"""The document that a record holds: one of its fields, several of them in a template, or a conversation."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator

from open_llama.data.records import MAX_DOCUMENT_CHARACTERS, TOO_LONG, Malformed
from open_llama.sections import Globs
from open_llama.tokenizer.chat import Conversation

logger = logging.getLogger(__name__)

_SLOT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # a doubled brace stands for one
_MISSING = object()


@cache  # a config is validated more than once
def _warn_of_backslash(template: str) -> None:
    logger.warning("the template %s has a backslash and an n; for a newline, put it in double quotes", template)


def _checked(templates: list[str]) -> list[str]:
    for template in templates:
        if not any(_SLOT.findall(template)):
            raise ValueError("names no field; write one in braces, as in {translation.sw}")
        if "\\n" in template:
            _warn_of_backslash(template)
        if re.search("[{}]", _SLOT.sub("", template)):
            raise ValueError("has a brace that belongs to no field; double it to keep it as text")
    return templates


Templates = Annotated[Globs, AfterValidator(_checked)]


class Fields:
    """Makes a record's document by a source's `text_field` or `template`. If `flat`, only a top-level string counts."""

    def __init__(self, field: str, templates: Sequence[str], flat: bool) -> None:
        self._field, self._templates, self._flat = field, templates, flat
        in_templates = sorted({name for template in templates for name in _SLOT.findall(template) if name})
        self.names = tuple(in_templates or (("text", "title", "content") if field == "text" else (field,)))

    def text(self, record: Any) -> str | Malformed | None:
        """Return the document, or None if the record is blank. A line of plain text counts as the field `text`."""
        if self._templates and not isinstance(record, Malformed):
            text = self._filled(record if isinstance(record, dict) else {"text": record})
        else:
            text = self._whole_field(record) if isinstance(record, dict) else record
        if isinstance(text, list) and not self._flat:
            text = _conversation(text, self._field)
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
            (json.dumps(text.messages, ensure_ascii=False) if isinstance(text, Conversation) else text).encode()
        except UnicodeEncodeError:
            return Malformed("the text holds half of a surrogate pair, so it is not valid Unicode")
        except TypeError as error:  # a table's messages may hold times or bytes
            return Malformed(f"{self._field} holds more than text ({error})")
        return text

    def _whole_field(self, record: dict[str, Any]) -> Any:
        """Return the field's value. A record with no text may have a title and content instead, as Open-Llama's do."""
        if self._field == "text" and record.get("text") is None and "title" in record and "content" in record:
            parts = [part for part in (record["title"], record["content"]) if part is not None]
            if not all(isinstance(part, str) for part in parts):
                return Malformed("title and content must be strings")
            return "\n".join(parts)
        value = record.get(self._field, _MISSING) if self._flat else _value(record, self._field)
        return _lacking(record, self._field, "text_field") if value is _MISSING else value

    def _filled(self, record: dict[str, Any]) -> str | Malformed | None:
        """Return one of the templates with the record's fields in it. Half of a translation is no document."""
        values = {}
        for name in self.names:
            if (value := _value(record, name)) is _MISSING:
                return _lacking(record, name, "template")
            if type(value) not in (str, int, float, type(None)):
                return Malformed(f"{name} holds {type(value).__name__}, not a string")
            values[name] = "" if value is None else str(value)
        # Runs depend on this choice, so it can never change.
        choice = hashlib.blake2b(json.dumps(values).encode(), digest_size=8).digest()
        template = self._templates[int.from_bytes(choice, "big") % len(self._templates)]
        if not all(values[name].strip() for name in _SLOT.findall(template) if name):
            return None
        return _SLOT.sub(lambda slot: values[slot[1]] if slot[1] else slot[0][0], template)


def _value(record: Any, name: str) -> Any:
    """Return a field, in whose name a dot leads into a nested one unless a field has that dot in its own name."""
    if not isinstance(record, dict):
        return None if record is None else _MISSING
    if name in record:
        return record[name]
    for dot in reversed([dot.start() for dot in re.finditer(r"\.", name)]):
        if name[:dot] in record and (value := _value(record[name[:dot]], name[dot + 1 :])) is not _MISSING:
            return value
    return _MISSING


def _lacking(record: dict[str, Any], name: str, key: str) -> Malformed:
    found = []
    for field, value in record.items():
        found += [f"{field}.{inner}" for inner in value] if value and isinstance(value, dict) else [field]
    listed = ", ".join(repr(field[:60]) for field in found[:20]) or "none"
    return Malformed(f"no field {name!r} (fields found: {listed}); name the right one with {key}")


def _conversation(messages: list[Any], field: str) -> Conversation | Malformed:
    for message in messages:
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            return Malformed(f"{field} holds a list, but not of messages with a role and a content")
        if not isinstance(message.get("content"), str) and (message.get("content") or not message.get("tool_calls")):
            return Malformed(f"{field} holds a message whose content is not a string")
    return Conversation.of(messages)
