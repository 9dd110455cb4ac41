"""Checks a chat's turns, and puts them in an order that its template takes."""

from itertools import groupby, takewhile
from typing import Any

from snugfit.chat.probes import REASONING_FIELDS
from snugfit.chat.support import TemplateSupport
from snugfit.chat.tool_turns import joined
from snugfit.data import Message
from snugfit.data.tools import to_calls
from snugfit.utils.errors import InputError


def normalized(messages: list[Message]) -> list[Message]:
    if not messages or not all(isinstance(turn, dict) and "role" in turn for turn in messages):
        raise InputError('A chat is a list of messages such as {"role": "user", "content": "Hi"}.')
    return [_normalized(turn) for turn in messages]


def _normalized(turn: Message) -> Message:
    turn = {key: value for key, value in turn.items() if value is not None}
    if turn["role"] == "developer":
        turn["role"] = "system"
    calls = to_calls(turn.pop("tool_calls", []))
    if calls:
        turn["tool_calls"] = calls
    _check_content(turn.get("content", ""))
    turn.setdefault("content", None if calls else "")
    thoughts = [turn[field] for field in REASONING_FIELDS if turn.get(field)]
    if thoughts:
        turn |= dict.fromkeys(REASONING_FIELDS, thoughts[0])
    return turn


def _check_content(content: Any) -> None:
    for part in content if isinstance(content, list) else []:
        match part:
            case {"type": "text", "text": str()} | {"type": "image"}:
                continue
        raise InputError(
            f'A part of a message is {{"type": "text", "text": ...}} or {{"type": "image", "image": ...}}, '
            f"not {part!r:.60}."
        )


def with_system_first(messages: list[Message], support: TemplateSupport) -> list[Message]:
    """Agents send several system messages, and some in the middle of a chat, where many templates take none."""
    if support.shows_later_system:
        return messages
    leading = list(takewhile(lambda turn: turn["role"] == "system", messages))
    turns = [_as_one(leading)] if leading else []
    for turn in messages[len(leading) :]:
        turns.append(turn | {"role": "user"} if turn["role"] == "system" else turn)
    return turns


def with_system_kept(messages: list[Message], support: TemplateSupport) -> list[Message]:
    """Mistral's older templates put the system message before the last question, but only if that is the last turn."""
    system, *turns = messages
    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if support.shows_system_with_results or system["role"] != "system" or not questions or turns[-1]["role"] == "user":
        return messages
    last = questions[-1]
    turns[last] = turns[last] | {"content": joined(system["content"], turns[last]["content"], "\n\n")}
    return turns


def with_alternating_roles(messages: list[Message], support: TemplateSupport) -> list[Message]:
    if support.takes_repeated_roles:
        return messages
    turns: list[Message] = []
    for role, run in groupby(messages, key=lambda turn: turn["role"]):
        if role == "user" and turns and turns[-1]["role"] == "tool":  # as when an agent adds a reminder to a result
            turns.append({"role": "assistant", "content": ""})
        if role == "user":
            turns.append(_as_one(list(run)))
        else:
            turns += run
    return turns


def _as_one(turns: list[Message]) -> Message:
    if len(turns) == 1:
        return turns[0]
    half = len(turns) // 2  # by halves, so that the time does not grow with the square of their number
    first: Any = _as_one(turns[:half])
    second: Any = _as_one(turns[half:])
    return first | {"content": joined(first["content"], second["content"], "\n\n")}
