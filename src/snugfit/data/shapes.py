"""Recognizes a record by its field names and turns it into a text or a chat."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snugfit.data.chats import Message, fold, is_blank, is_chat, to_chat, to_text
from snugfit.data.pictures import with_pictures
from snugfit.errors import InputError

log = logging.getLogger(__name__)

Record = str | list[Message]

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "input")
REPLIES = ("output", "response", "completion", "answer")
TEXTS = ("text", "content", "document", "caption")
PICTURES = ("image", "images")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
# Chats come first: data sets often add a text column that is the chat in some other model's template.
SHAPES = [
    *((name,) for name in CHATS),
    *((prompt, reply) for prompt in PROMPTS for reply in REPLIES),
    *((name,) for name in TEXTS),
]
NUMBER = re.compile(r"\s*[+-]?([\d.,]+(e[+-]?\d+)?|nan|inf(inity)?)\s*", re.IGNORECASE)


def find_shape(names: Iterable[str]) -> tuple[str, ...]:
    """The fields of the first shape that these names hold in full, or none."""
    folded = set(map(fold, names))
    return next((shape for shape in SHAPES if folded.issuperset(shape)), ())


def refuse_repeats(names: Iterable[str], prefix: str = "") -> None:
    for name, count in Counter(map(fold, names)).items():
        if name and count > 1:
            raise InputError(f"{prefix}{count} fields are named {name!r}. Give each its own name.")


class ShapeReader:
    """Reads the values of one source, and says once which fields it guessed or left out."""

    def __init__(self, source: str, folder: Path | None) -> None:
        self.source = source
        self.folder = folder  # that the paths of images start from
        self.saw_known_shape = False
        self.guessed_field: str | None = None
        self.ignored: set[str] = set()

    def read(self, value: Any) -> Record | None:
        """The record in a value, or None if it is empty."""
        if is_blank(value):
            return None
        if isinstance(value, dict):
            record = self._read_fields(value)
        elif isinstance(value, list):
            if not is_chat(value):
                raise InputError("this list is not a chat of role and content. Put a list of records in a .json file.")
            record = with_pictures(to_chat(value), [], self.folder)
        elif isinstance(value, str):
            record = to_text(value, "text")
        else:
            raise InputError(f"{value!r:.40} is not a record. Use a string, an object or a list of messages.")
        if isinstance(record, str):
            return record if record.strip() else None
        return record if any(not is_blank(turn["content"]) or "tool_calls" in turn for turn in record) else None

    def _read_fields(self, row: dict[str, Any]) -> Record:
        refuse_repeats(row)
        fields = {fold(name): value for name, value in row.items()}
        pictures = [one for name in PICTURES for one in _as_list(fields.pop(name, None)) if not is_blank(one)]
        filled = {name: value for name, value in fields.items() if not is_blank(value)}
        if not filled:
            return ""
        # A table that mixes shapes gives every row all columns, so the filled ones decide.
        shape = find_shape(filled) or find_shape(fields)
        self.saw_known_shape |= bool(shape)
        shape = shape or (self._only_string_field(fields),)
        record = _take_record(shape, filled)
        if unused := sorted(filled.keys() - self.ignored):
            log.warning("%s: reading %s and ignoring %s.", self.source, _listed(shape), _listed(unused))
            self.ignored.update(unused)
        if isinstance(record, str) and pictures:  # a caption
            record = [{"role": "user", "content": ""}, {"role": "assistant", "content": record}]
        return record if isinstance(record, str) else with_pictures(record, pictures, self.folder)

    def _only_string_field(self, fields: dict[str, Any]) -> str:
        # Every CSV cell is a string, so those that spell a number do not count.
        strings = [
            name
            for name, value in fields.items()
            if isinstance(value, str) and value.strip() and not NUMBER.fullmatch(value)
        ]
        # Among records of a known shape, a lone string is a broken record and not a text.
        if self.guessed_field is None and not self.saw_known_shape and len(strings) == 1:
            self.guessed_field = strings[0]
            log.warning("%s: taking the only string field, %s, as the text.", self.source, _listed(strings))
        if self.guessed_field in fields and strings in ([], [self.guessed_field]):
            return self.guessed_field
        blanks = [name for name, value in fields.items() if name and is_blank(value)]
        if len(blanks) == 1 and not strings and not self.saw_known_shape:
            return blanks[0]  # An empty text with a label, before any row has shown which field is the text.
        raise InputError(
            f"no known shape has the fields {_listed(fields)}. Use {'/'.join(TEXTS)} for text, "
            f"{'/'.join(CHATS)} for a chat, or {'/'.join(PROMPTS)} with {'/'.join(REPLIES)}."
        )


def _take_record(shape: tuple[str, ...], fields: dict[str, Any]) -> Record:
    """Build the record, and remove the fields that went into it."""

    def take(*names: str) -> str:
        texts = (to_text(fields.pop(name), name) for name in names if name in fields)
        return "\n\n".join(texts)

    def take_turns(role: str, name: str, *extras: str) -> list[Message]:
        if is_chat(fields.get(name)):
            return to_chat(fields.pop(name))
        return [{"role": role, "content": take(name, *extras)}]

    if shape[0] in CHATS:
        chat = to_chat(fields.pop(shape[0], []))
    elif len(shape) == 2:
        chat = take_turns("user", shape[0], *CONTEXTS) + take_turns("assistant", shape[1])
    else:
        return take(*shape)
    if any(turn["content"] for turn in chat) and chat[0]["role"] != "system" and (system := take(*SYSTEMS)):
        chat.insert(0, {"role": "system", "content": system})
    return chat


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(map(repr, names)):.300}"
