"""Recognizes a record by its field names and turns it into a text or a chat."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snugfit.data.chats import Message, Record, ToolChat, is_blank, is_chat, is_message, text_of, to_chat, to_text
from snugfit.data.fields import (
    CHATS,
    CONTEXTS,
    IMAGES,
    PROMPTS,
    REPLIES,
    SYSTEMS,
    TEXTS,
    TOOLS,
    find_schema,
    fold,
    refuse_repeats,
)
from snugfit.data.images import with_images
from snugfit.data.tools import holds_tools, number_calls, to_tools
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

NUMBER = re.compile(r"\s*[+-]?([\d.,]+(e[+-]?\d+)?|nan|inf(inity)?)\s*", re.IGNORECASE)
_SERIALIZED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_INDEXES = ("", "unnamed: 0", "__index_level_0__")  # pandas' names for an unnamed index column


class SchemaReader:
    """Reads the values of one source, and logs once which field it inferred and which it ignored."""

    def __init__(self, source: str, folder: Path | None, column: str | None, is_table: bool) -> None:
        self.source = source
        self.column = column
        self.is_table = is_table  # in a table every cell is a string, even one that holds a chat
        self.folder = folder  # image paths are relative to it
        self.saw_known_schema = False
        self.inferred_field: str | None = None
        self.ignored: set[str] = set()

    def read(self, value: Any) -> Record | None:
        """The record in a value, or None if it is empty."""
        if is_blank(value):
            return None
        if isinstance(value, dict):
            record = self._read_fields(value, self.column)
        elif self.column is not None:
            raise InputError("this record has no named fields. Leave out --data-column.")
        elif isinstance(value, list):
            if not is_chat(value):
                raise InputError("this list is not a chat of role and content. Put a list of records in a .json file.")
            record = self._complete_chat(to_chat(value), images=[], tools=[])
        elif isinstance(value, str):
            record = to_text(value, "text")
        else:
            raise InputError(f"{value!r:.40} is not a record. Use a string, an object or a list of messages.")
        if isinstance(record, str):
            return None if is_blank(record) else record
        has_content = any(not is_blank(turn["content"]) or "tool_calls" in turn for turn in record)
        return record if has_content else None

    def _read_fields(self, row: dict[str, Any], column: str | None) -> Record:
        refuse_repeats(list(row), column)
        fields = {fold(name): value for name, value in row.items()}
        if column is not None and fields:
            chosen = find_schema(fields, column)
            if not chosen:
                raise InputError(f"--data-column {column} is not among the fields {_listed(row)}.")
            if len(chosen) == 1 and isinstance(fields[chosen[0]], dict):  # the column holds a whole record
                return self._read_fields(fields[chosen[0]], column=None)
        images = _take_images(fields)
        filled = {name: value for name, value in fields.items() if not is_blank(value)}
        if not filled:
            return ""

        schema = self._choose_schema(fields, filled, column)
        record = self._take_record(schema, filled)
        tools = [] if isinstance(record, str) else _take_tools(record, filled)
        unused = sorted(filled.keys() - self.ignored)
        if unused and column is None:
            log.warning("%s: reading %s and ignoring %s.", self.source, _listed(schema), _listed(unused))
            self.ignored.update(unused)
        if isinstance(record, str):
            if not images:
                return record
            record = [{"role": "user", "content": ""}, {"role": "assistant", "content": record}]  # it is a caption
        return self._complete_chat(record, images, tools)

    def _choose_schema(self, fields: dict[str, Any], filled: dict[str, Any], column: str | None) -> tuple[str, ...]:
        # A table that mixes schemas gives every row all columns, so the filled ones decide.
        schema = find_schema(filled, column) or find_schema(fields, column)
        if schema:
            self.saw_known_schema = True
            return schema
        if column is not None:
            raise InputError(f"--data-column {column} names images. Name the text that goes with them.")
        return (self._only_string_field(fields),)

    def _complete_chat(self, chat: list[Message], images: list[Any], tools: list[dict[str, Any]]) -> list[Message]:
        number_calls(chat)
        chat = with_images(chat, images, self.folder)
        return ToolChat(chat, tools) if tools else chat

    def _only_string_field(self, fields: dict[str, Any]) -> str:
        """Infers which field is the text, for a record with no known schema."""
        strings = []
        for name, value in fields.items():
            # Every CSV cell is a string, so those that spell a number do not count.
            if isinstance(value, str) and not is_blank(value) and not NUMBER.fullmatch(value):
                strings.append(name)
        strings = [name for name in strings if name not in _INDEXES] or strings
        # Among records of a known schema, a lone string is a broken record and not a text.
        if self.inferred_field is None and not self.saw_known_schema and len(strings) == 1:
            self.inferred_field = strings[0]
            log.warning("%s: taking the only string field, %s, as the text.", self.source, _listed(strings))
        if self.inferred_field in fields and strings in ([], [self.inferred_field]):
            return self.inferred_field
        blanks = [name for name, value in fields.items() if name and is_blank(value)]
        if len(blanks) == 1 and not strings and not self.saw_known_schema:
            return blanks[0]  # An empty text with a label, before any row has shown which field is the text.
        if "input_ids" in fields:
            raise InputError("this record holds only token ids. Give the texts or chats from before tokenization.")
        raise InputError(
            f"no known schema has the fields {_listed(fields)}. Name the one to read with --data-column NAME, or a "
            f"prompt and its reply with --data-column PROMPT,REPLY. Or use {'/'.join(TEXTS)} for text, "
            f"{'/'.join(CHATS)} for a chat, or {'/'.join(PROMPTS)} with {'/'.join(REPLIES)}."
        )

    def _take_record(self, schema: tuple[str, ...], fields: dict[str, Any]) -> Record:
        """Builds the record, and removes the fields that went into it."""
        if len(schema) == 2:
            prompt, reply = schema
            chat = self._take_pair(prompt, reply, fields)
        elif schema[0] in CHATS or self._holds_chat(fields.get(schema[0])):
            chat = to_chat(fields.pop(schema[0], []))
        else:
            return _take_text(fields, schema)
        if any(turn["content"] for turn in chat) and chat[0]["role"] != "system":
            system = _take_text(fields, _with_text(fields, SYSTEMS))
            if system:
                chat.insert(0, {"role": "system", "content": system})
        return chat

    def _take_pair(self, prompt: str, reply: str, fields: dict[str, Any]) -> list[Message]:
        given = fields.get(prompt)
        if isinstance(given, dict) and "messages" in given:  # OpenAI's preference records
            fields[prompt] = given["messages"]
            if given.get("tools"):
                fields["tools"] = given["tools"]
        answer = self._take_turns(fields, "assistant", reply, extras=[])
        question = self._take_turns(fields, "user", prompt, extras=_with_text(fields, CONTEXTS))
        # Many preference sets have the whole chat in the chosen reply, and the prompt again beside it.
        if reply == "chosen" and answer[0]["role"] in ("system", "user"):
            return answer
        return question + answer

    def _take_turns(self, fields: dict[str, Any], role: str, name: str, extras: list[str]) -> list[Message]:
        if is_message(fields.get(name)):
            return to_chat([fields.pop(name)])
        if self._holds_chat(fields.get(name)):
            return to_chat(fields.pop(name))
        return [{"role": role, "content": _take_text(fields, [name, *extras])}]

    def _holds_chat(self, value: Any) -> bool:
        if isinstance(value, str):
            return self.is_table and bool(_SERIALIZED_CHAT.match(value))
        return isinstance(value, list) and is_message(value[0])


def _with_text(fields: dict[str, Any], names: Iterable[str]) -> list[str]:
    """Those of the optional fields `names` that hold text. One that holds a list or an object is left unused."""
    return [name for name in names if isinstance(fields.get(name), str | int | float)]


def _take_text(fields: dict[str, Any], names: Iterable[str]) -> str:
    return "\n\n".join(to_text(fields.pop(name), name) for name in names if name in fields)


def _take_tools(chat: list[Message], fields: dict[str, Any]) -> list[dict[str, Any]]:
    if any(turn["role"] == "system" and "<tools>" in text_of(turn["content"]) for turn in chat):
        return []  # Hermes's data sets have them in the prompt already
    for name in TOOLS:
        if holds_tools(fields.get(name)):
            return to_tools(fields.pop(name))
    return []


def _take_images(fields: dict[str, Any]) -> list[Any]:
    images = []
    for name in IMAGES:
        value = fields.pop(name, None)
        images += value if isinstance(value, list) else [value]
    return [image for image in images if not is_blank(image)]


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(map(repr, names)):.300}"
