"""Puts a chat's tools and tool calls in the form that a chat template takes, which is found by trying the template."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugfit.data import Message

Tools = list[dict[str, Any]]
Render = Callable[[list[Message], Tools], str]  # returns "" for a chat that the template refuses

INSTRUCTION = (
    "You may call these functions:\n{tools}\n"
    'To call one, answer with <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>.'
)
_ARGUMENTS = {"probe_key": "probe_value"}
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _SCHEMA}}]
_QUESTION = {"role": "user", "content": "Hi"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe_tool", "arguments": _ARGUMENTS}}
_CALL_TURN = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": "call00001", "name": "probe_tool"}


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does with tools."""

    shows_tools: bool  # whether it renders the tools' definitions
    shows_results: bool  # whether it renders turns of the role "tool"
    write_calls: Callable[[Message], Message]  # puts a turn's tool calls in the form that it takes

    @classmethod
    def of(cls, render: Render) -> "ToolSupport":
        write_calls = _find_call_form(render)
        shows_tools = "probe_tool" in render([_QUESTION], _TOOLS)
        shows_results = "probe_result" in render([_QUESTION, write_calls(_CALL_TURN), _RESULT], _TOOLS)
        return cls(shows_tools=shows_tools, shows_results=shows_results, write_calls=write_calls)

    @property
    def is_complete(self) -> bool:
        return self.shows_tools and self.shows_results and self.write_calls is not _with_calls_as_text

    def adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Writes whatever the template would leave out into the text of the turns."""
        messages = [self.write_calls(turn) if "tool_calls" in turn else turn for turn in messages]
        if not self.shows_results:
            messages = [_with_result_from_user(turn) for turn in messages]
        if self.shows_tools or not tools:
            return messages, tools
        instruction = INSTRUCTION.format(tools="\n".join(_as_json(tool["function"]) for tool in tools))
        if messages[0]["role"] == "system":
            system = _extended(messages[0], after=f"\n\n{instruction}")
            return [system, *messages[1:]], []
        return [{"role": "system", "content": instruction}, *messages], []


def _find_call_form(render: Render) -> Callable[[Message], Message]:
    for form in (_with_parsed_arguments, _with_json_arguments):
        text = render([_QUESTION, form(_CALL_TURN)], _TOOLS)
        # A template that expects text and is given a dict may print it as Python does.
        if "probe_value" in text and repr(_ARGUMENTS) not in text:
            return form
    return _with_calls_as_text


def _with_parsed_arguments(message: Message) -> Message:
    return _with_arguments(message, _parsed)


def _with_json_arguments(message: Message) -> Message:
    return _with_arguments(message, lambda value: value if isinstance(value, str) else _as_json(value))


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = convert(call["function"].get("arguments") or {})
        function = call["function"] | {"arguments": arguments}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}


def _with_calls_as_text(message: Message) -> Message:
    parsed = _with_parsed_arguments(message)["tool_calls"]
    calls = (f"<tool_call>{_as_json(call['function'])}</tool_call>" for call in parsed)
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    return _extended(plain, after="".join(calls))


def _with_result_from_user(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    user_turn = {"role": "user", "content": message["content"]}
    return _extended(user_turn, before="<tool_response>", after="</tool_response>")


def _extended(message: Message, before: str = "", after: str = "") -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": before + content + after}
    parts = [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments  # logs hold calls that a model got wrong


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
