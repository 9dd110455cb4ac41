"""Tools and calls, from their common spellings to OpenAI's."""

import re
from typing import Any

from snugfit.data.literals import parse_literal
from snugfit.utils.errors import InputError

_SPELT_OBJECTS = re.compile(r"""[\s\['"]*\{|\s*\[\s*\]""")


def holds_tools(value: Any) -> bool:
    """A field of that name may hold only a label, or the tools' names."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) or (isinstance(first, str) and bool(_SPELT_OBJECTS.match(first)))


def to_tools(value: Any) -> list[dict[str, Any]]:
    """ShareGPT has them as JSON text, and without the wrapper."""
    tools = _functions(value, "the tools")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def to_calls(value: Any) -> list[dict[str, Any]]:
    calls = _functions(value, "a tool call")
    return [call if "function" in call else _wrapped_call(call) for call in calls]


def number_calls(chat: list[dict[str, Any]]) -> None:
    """Some templates need an id on each call and result, and Mistral's needs one of nine characters."""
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
    function = {"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))}
    wrapped = {"type": "function", "function": function}
    return wrapped | {"id": call["id"]} if "id" in call else wrapped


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
