"""Converts the common chat formats, such as OpenAI's and ShareGPT's, to messages with a role and a content."""

import json
import re
from typing import Any

from snugfit.data.fields import fold
from snugfit.data.literals import parse_literal
from snugfit.data.tools import to_calls
from snugfit.utils.errors import InputError

Message = dict[str, Any]
Record = str | list[Message]

MAX_TURNS = 20_000  # only the beginning of a long chat is used, so later turns are not converted
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_TOOL_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's roles for a turn that is a tool call
_PART_TYPES = ("text", "image", "image_url")
_IMAGE_KEYS = ("image", "image_url", "url", "path")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ToolChat(list[Message]):
    """A chat with the tools that it offers, in OpenAI's form."""

    def __init__(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        super().__init__(messages)
        self.tools = tools


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == []


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(fold, value))


def is_chat(value: Any) -> bool:
    """Whether this is a list of messages rather than a list of records, judged by its first item."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = set(map(fold, value[0]))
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
    folded_role = fold(role) if isinstance(role, str) else ""
    if folded_role in _TOOL_CALL_ROLES:
        calls = fields.get("value", fields.get("content"))
        return {"role": "assistant", "content": "", "tool_calls": to_calls(calls)}
    if folded_role not in ROLES:
        raise InputError(f"a message has the role {role!r:.40}. Set its 'role' to system, user, assistant or tool.")
    if {"content", "value", "tool_calls", "function_call"}.isdisjoint(map(fold, item)):
        raise InputError(f"a message has only the fields {list(item)!r:.200}. Put its text in 'content'.")

    role = ROLES[folded_role]
    content_key = "content" if "content" in fields else "value"
    content = fields.pop(content_key, None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if not is_blank(calls):
        fields["tool_calls"] = to_calls(calls)
    if role == "tool" and _is_structured(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": _to_content(content), **fields}


def _to_content(content: Any) -> str | list[dict[str, Any]]:
    """A list of parts if the content has an image, and otherwise a string."""
    items = content if isinstance(content, list) else [content]
    parts = [_to_part(item) for item in items]
    if any(part["type"] == "image" for part in parts):
        return parts
    return text_of(parts)


def _is_structured(result: Any) -> bool:
    """Whether a tool's result is JSON data rather than text or content parts."""
    if isinstance(result, list):
        return any(isinstance(item, dict) and item.get("type") not in _PART_TYPES for item in result)
    return isinstance(result, dict)


def text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _to_part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "text": to_text(part, "content")}
    fields = {fold(name): value for name, value in part.items()}
    part_type = fields.get("type")
    if part_type in ("image", "image_url"):
        images = [fields[key] for key in _IMAGE_KEYS if fields.get(key)]
        return {"type": "image", "image": images[0] if images else None}
    if part_type != "text" or "text" not in fields:
        raise InputError(
            f"a message has a part of type {part_type!r:.40}, and only text and images are supported. "
            'Keep just the parts like {"type": "text", "text": "Hello"}.'
        )
    return {"type": "text", "text": to_text(fields["text"], "content")}


def to_text(value: Any, field: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"{field!r} holds a {type(value).__name__}. Make it a string, or choose another field with --data-column."
        )
    text = "" if value is None else str(value)
    if text.isascii():
        return text
    # JSON can encode a lone surrogate, which tokenizers refuse.
    surrogate = _SURROGATE.search(text)
    if surrogate:
        raise InputError(f"{field!r} holds half a character, {surrogate[0]!a}. Remove it.")
    return text
