"""Puts a chat's tools, calls and results in the form that its template takes, so that none is left out."""

import hashlib
import json
from collections.abc import Callable, Container
from contextlib import suppress
from itertools import count
from typing import Any

from snugfit.chat.literal_arguments import MAX_DEPTH
from snugfit.chat.probes import REASONING_FIELDS, Tools
from snugfit.chat.support import CallSupport, TemplateSupport, named_id
from snugfit.chat.template import ChatTemplate
from snugfit.chat.values import as_json
from snugfit.data import Message

_INSTRUCTION = "You may call these functions:\n{tools}\nTo call one, answer with {example}."
_CALL_TOKEN = "<|tool_call|>"  # Granite 3 and Phi-4-mini write it before a list of calls, and their templates do not
_CALL_END_TOKEN = "<|/tool_call|>"


def with_parsed_arguments(messages: list[Message], support: TemplateSupport) -> list[Message]:
    """Clients send arguments as JSON text, and most templates take an object."""
    return [_map_calls(turn, lambda call: _with_arguments(call, support.calls)) for turn in messages]


def _with_arguments(call: dict[str, Any], support: CallSupport | None) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if support and not support.takes_objects:
        arguments = arguments if isinstance(arguments, str) else as_json(arguments)
    elif isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a chat may hold a call that was cut short
            parsed = json.loads(arguments)
            arguments = parsed if isinstance(parsed, dict) and _depth(parsed) <= MAX_DEPTH else arguments
        if isinstance(arguments, str) and support and not support.takes_json_text:
            arguments = {"arguments": arguments}
    return call | {"function": call["function"] | {"arguments": arguments}}


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def with_tool_turns(messages: list[Message], tools: Tools, template: ChatTemplate) -> tuple[list[Message], Tools]:
    """Returns the turns, and the tools that are left to pass to the template."""
    support = template.support
    messages = _with_result_names(messages)
    if support.calls:
        messages = _with_calls_taken(messages, support.calls)
    else:
        messages = [_with_calls_as_text(turn, template.vocabulary) for turn in messages]
    if not support.shows_results:
        messages = [_with_result_from_user(turn) for turn in messages]
    if support.shows_tools or not tools:
        return messages, tools

    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    system = messages[0]
    functions = [tool["function"] for tool in tools]
    if support.shows_system_tools:
        system = system | {"tools": as_json(functions)}
    else:
        instruction = _INSTRUCTION.format(tools="\n".join(map(as_json, functions)), example=template.call_example)
        system = system | {"content": joined(system["content"], instruction, "\n\n")}
    return [system, *messages[1:]], []


def _with_result_names(messages: list[Message]) -> list[Message]:
    """Clients give a result only its call's id, and some templates write the tool's name."""
    names = {}
    named = []
    for turn in messages:
        for call in turn.get("tool_calls") or ():
            names[call.get("id")] = call["function"]["name"]
        if turn["role"] == "tool" and turn.get("tool_call_id") in names:
            turn = {"name": names[turn.get("tool_call_id")]} | turn
        named.append(turn)
    return named


def _with_calls_taken(messages: list[Message], support: CallSupport) -> list[Message]:
    if not support.takes_parallel_calls:
        messages = _with_one_call_a_turn(messages)
    if support.shows_id_for_name:
        messages = _with_named_ids(messages)
    elif not support.takes_any_id:
        messages = [_with_short_ids(turn) for turn in messages]
    return [_with_content_taken(turn, support) if turn.get("tool_calls") else turn for turn in messages]


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call gets a turn of its own, which its result follows. The first keeps the text and the reasoning."""
    exchanges: list[tuple[Message, dict[Any, list[Message]]]] = []  # each turn, with the results after it by their ids
    for turn in messages:
        if turn["role"] == "tool" and exchanges:
            _, results = exchanges[-1]
            results.setdefault(turn.get("tool_call_id"), []).append(turn)
        else:
            exchanges.append((turn, {}))

    turns = []
    for turn, results in exchanges:
        calls = turn.get("tool_calls") or []
        if not calls:
            turns.append(turn)
        for index, call in enumerate(calls):
            own_turn = turn if index == 0 else {"role": "assistant", "content": None}
            turns.append(own_turn | {"tool_calls": [call]})
            turns += results.pop(call.get("id"), [])
        for unmatched in results.values():
            turns += unmatched
    return turns


def _with_named_ids(messages: list[Message]) -> list[Message]:
    """Calls are numbered through the whole chat."""
    numbers = count()
    new_ids: dict[Any, str] = {}

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        new_id = named_id(call["function"]["name"], next(numbers))
        new_ids[call.get("id")] = new_id
        return call | {"id": new_id}

    turns = []
    for turn in messages:
        if turn["role"] == "tool" and turn.get("tool_call_id") in new_ids:
            turn = turn | {"tool_call_id": new_ids[turn.get("tool_call_id")]}
        turns.append(_map_calls(turn, renamed))
    return turns


def _with_short_ids(turn: Message) -> Message:
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short_id(turn.get("tool_call_id"))}
    return _map_calls(turn, lambda call: call | {"id": _short_id(call.get("id"))})


def _short_id(call_id: Any) -> str:
    text = str(call_id)
    if len(text) == 9 and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _with_content_taken(turn: Message, support: CallSupport) -> Message:
    content = turn.get("content")
    reasoning = turn.get(REASONING_FIELDS[0])
    if content and reasoning and support.takes_text and not support.takes_text_and_reasoning:
        turn = turn | dict.fromkeys(REASONING_FIELDS, joined(reasoning, content, "\n\n"))
        content = None
    if content and support.takes_text:
        return turn
    is_null = support.takes_null_content and (content is None or not support.takes_empty_content)
    return turn | {"content": None if is_null else ""}


def _with_calls_as_text(turn: Message, vocabulary: Container[str]) -> Message:
    if not turn.get("tool_calls"):
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    if _CALL_TOKEN in vocabulary:
        end = _CALL_END_TOKEN if _CALL_END_TOKEN in vocabulary else ""
        text = f"{_CALL_TOKEN}{as_json(functions)}{end}"
    else:
        text = "".join(f"<tool_call>{as_json(function)}</tool_call>" for function in functions)
    plain = {key: value for key, value in turn.items() if key != "tool_calls"}
    return plain | {"content": joined(turn.get("content"), text)}


def _with_result_from_user(turn: Message) -> Message:
    if turn["role"] != "tool":
        return turn
    opened = joined("<tool_response>", turn["content"])
    return {"role": "user", "content": joined(opened, "</tool_response>")}


def _map_calls(turn: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    if not turn.get("tool_calls"):
        return turn
    return turn | {"tool_calls": [change(call) for call in turn["tool_calls"]]}


def joined(first: Any, second: Any, separator: str = "") -> Any:
    """Joins two contents, each of which is text, a list of parts or None."""
    if not first or not second:
        return first or second or ""
    if isinstance(first, str) and isinstance(second, str):
        return first + separator + second
    return [*_as_parts(first), *_as_parts(separator), *_as_parts(second)]


def _as_parts(content: str | list[Any]) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []
