"""Converts tool definitions and tool calls from their common formats to OpenAI's."""

import re
from typing import Any

from snugfit.data.literals import parse_literal
from snugfit.utils.errors import InputError

_SERIALIZED_OBJECTS = re.compile(r"""[\s\['"]*\{|\s*\[\s*\]""")


def holds_tools(value: Any) -> bool:
    """Whether the value defines tools. A field named `tools` may hold only a label, or the tools' names."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) or (isinstance(first, str) and bool(_SERIALIZED_OBJECTS.match(first)))


def to_tools(value: Any) -> list[dict[str, Any]]:
    """Also takes ShareGPT's form, which is JSON text without the `{"type": "function"}` wrapper."""
    tools = _functions(value, "the tools")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def to_calls(value: Any) -> list[dict[str, Any]]:
    calls = _functions(value, "a tool call")
    return [call if "function" in call else _wrapped_call(call) for call in calls]


def number_calls(chat: list[dict[str, Any]]) -> None:
    """Gives each tool call and its result an id. Some chat templates need one, and Mistral's needs nine characters."""
    count = 0
    unanswered: list[str] = []
    for turn in chat:
        if turn["role"] == "tool" and unanswered:
            turn.setdefault("tool_call_id", unanswered.pop(0))
        elif "tool_calls" in turn:
            unanswered.clear()
            for call in turn["tool_calls"]:
                count += 1
                if "id" not in call:
                    call["id"] = f"call{count:05}"
                    unanswered.append(call["id"])


def _wrapped_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters", {}))
    wrapped = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    if "id" in call:
        wrapped["id"] = call["id"]
    return wrapped


def _functions(value: Any, place: str) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = parse_literal(value, place)
    items = value if isinstance(value, list) else [value]
    items = [parse_literal(item, place) if isinstance(item, str) else item for item in items if item is not None]
    for item in items:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{place}: {item!r:.60} has no 'name'. Write it as OpenAI's API does.")
    return items
