"""Turns the common spellings of a chat into messages with a role and a content."""

from typing import Any

from snugfit.data.lines import parse_json
from snugfit.errors import InputError

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "function": "tool"},
}


def fold(name: str) -> str:
    return name.strip().lower()


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_chat(value: Any) -> bool:
    """Whether this is a list of messages rather than a list of records, judged by its first item."""
    first = value[0] if isinstance(value, list) and value else None
    names = set(map(fold, first)) if isinstance(first, dict) else set()
    return {"role", "content"} <= names or {"from", "value"} <= names


def to_chat(value: Any) -> list[Message]:
    if isinstance(value, str):
        value = parse_json(value, "the chat", "Write it as a JSON list of messages, with double quotes.")
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError('a chat must be a list of messages like {"role": "user", "content": "Hello"}.')
    return [_to_message(item) for item in value]


def _to_message(item: dict[str, Any]) -> Message:
    # Parquet gives each message every key that any message has, with null in the unused ones.
    fields = {fold(name): value for name, value in item.items() if value is not None and value != []}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or fold(role) not in ROLES:
        raise InputError(f"a message has the role {role!r:.40}. Set its 'role' to system, user, assistant or tool.")
    if {"content", "value", "tool_calls"}.isdisjoint(map(fold, item)):
        raise InputError(f"a message has only the fields {list(item)!r:.200}. Put its text in 'content'.")
    content = fields.pop("content" if "content" in fields else "value", None)
    parts = [_to_part(part) for part in (content if isinstance(content, list) else [content])]
    has_pictures = any(part["type"] == "image" for part in parts)
    return {"role": ROLES[fold(role)], "content": parts if has_pictures else text_of(parts), **fields}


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
        raise InputError(f"{field!r} holds a {type(value).__name__}. Make it a string.")
    text = "" if value is None else str(value)
    try:
        text.encode()  # JSON can spell half a character, which tokenizers refuse.
    except UnicodeEncodeError as error:
        raise InputError(f"{field!r} holds half a character, {text[error.start]!a}. Remove it.") from None
    return text
