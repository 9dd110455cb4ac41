"""Turns the common spellings of a chat into messages with a role and a content."""

import json
import re
from typing import Any

from snugfit.data.fields import fold
from snugfit.data.literals import parse_literal
from snugfit.data.tools import to_calls
from snugfit.utils.errors import InputError

Message = dict[str, Any]
Record = str | list[Message]

MAX_TURNS = 20_000  # later ones are beyond the part of a chat that is used
ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"},
    **dict.fromkeys(["function", "observation", "function_response", "tool_response", "ipython"], "tool"),
}
_CALLERS = ("function_call", "tool_call")  # ShareGPT's roles for a turn that is a call
_PART_TYPES = ("text", "image", "image_url")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class ToolChat(list[Message]):
    """A chat with the tools that it offers, in OpenAI's form."""

    def __init__(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        super().__init__(messages)
        self.tools = tools


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and (not value or value.isspace()))


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(fold, value))


def is_chat(value: Any) -> bool:
    """Whether this is a list of messages rather than a list of records, judged by its first item."""
    first = value[0] if isinstance(value, list) and value else None
    names = set(map(fold, first)) if isinstance(first, dict) else set()
    return {"role", "content"} <= names or {"from", "value"} <= names


def to_chat(value: Any) -> list[Message]:
    if isinstance(value, str):
        value = parse_literal(value, "the chat")
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError('a chat must be a list of messages like {"role": "user", "content": "Hello"}.')
    return [_to_message(item) for item in value[:MAX_TURNS]]


def _to_message(item: dict[str, Any]) -> Message:
    # Parquet gives each message every key that any message has, with null in the unused ones.
    fields = {fold(name): value for name, value in item.items() if value is not None and value != []}
    role = fields.pop("role", None) or fields.pop("from", None)
    if isinstance(role, str) and fold(role) in _CALLERS:
        return {"role": "assistant", "content": "", "tool_calls": to_calls(fields.get("value", fields.get("content")))}
    if not isinstance(role, str) or fold(role) not in ROLES:
        raise InputError(f"a message has the role {role!r:.40}. Set its 'role' to system, user, assistant or tool.")
    if {"content", "value", "tool_calls", "function_call"}.isdisjoint(map(fold, item)):
        raise InputError(f"a message has only the fields {list(item)!r:.200}. Put its text in 'content'.")
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if not is_blank(calls):
        fields["tool_calls"] = to_calls(calls)
    if ROLES[fold(role)] == "tool" and _is_structured(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = [_to_part(part) for part in (content if isinstance(content, list) else [content])]
    has_images = any(part["type"] == "image" for part in parts)
    return {"role": ROLES[fold(role)], "content": parts if has_images else text_of(parts), **fields}


def _is_structured(result: Any) -> bool:
    """Whether a tool's result is its own data, and neither text nor parts."""
    if isinstance(result, list):
        return any(isinstance(item, dict) and item.get("type") not in _PART_TYPES for item in result)
    return isinstance(result, dict)


def text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _to_part(part: Any) -> dict[str, Any]:
    if isinstance(part, dict):
        fields = {fold(name): value for name, value in part.items()}
        if fields.get("type") in ("image", "image_url"):
            given = (fields.get(key) for key in ("image", "image_url", "url", "path"))
            return {"type": "image", "image": next(filter(None, given), None)}
        if fields.get("type") != "text" or "text" not in fields:
            raise InputError(
                f"a message has a part of type {fields.get('type')!r:.40}, and only text and images are supported. "
                'Keep just the parts like {"type": "text", "text": "Hello"}.'
            )
        part = fields["text"]
    return {"type": "text", "text": to_text(part, "content")}


def to_text(value: Any, field: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"{field!r} holds a {type(value).__name__}. Make it a string, or choose another field with --data-column."
        )
    text = "" if value is None else str(value)
    # JSON can spell half a character, which tokenizers refuse.
    if not text.isascii() and (half := _HALF_CHARACTER.search(text)):
        raise InputError(f"{field!r} holds half a character, {half[0]!a}. Remove it.")
    return text
