"""Tool calls: offering tools to a model, and finding its calls in what it writes."""

import json
import re
import secrets
from contextlib import suppress
from typing import Any

from snugfit.data import Message
from snugfit.engine.text import StopStrings
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.tools import INSTRUCTION
from snugfit.server.requests import ChatBody, Tool, ToolCall
from snugfit.utils.errors import InputError

# Qwen's and Hermes's, Mistral's, Granite's and Llama's. Those that are special tokens leave no text.
_OPENINGS = ["<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>"]
_BETWEEN_CALLS = re.compile("(?:" + "|".join([*map(re.escape, _OPENINGS), "</tool_call>", r"[\s;,]"]) + ")*")
_BEFORE_OPENING = re.compile(f"(?={'|'.join(map(re.escape, _OPENINGS))})")


def offered(body: ChatBody) -> list[Tool]:
    if not isinstance(choice := body.tool_choice, Tool):
        if choice == "required" and not body.tools:
            raise InputError("tool_choice is required, and there are no tools.")
        return [] if choice == "none" else body.tools
    if not (named := [tool for tool in body.tools if tool.function.name == choice.function.name]):
        raise InputError(f"tool_choice names {choice.function.name}, which is not among the tools.")
    return named


def forced_schema(body: ChatBody) -> dict[str, Any] | None:
    """Where the answer must be a call."""
    if body.tool_choice in ("auto", "none"):
        return None
    calls = []
    for index, function in enumerate(tool.function for tool in offered(body)):
        # With an id of its own, a schema's references still lead to its own definitions.
        arguments = {"type": "object"} | function.parameters | {"$id": f"urn:tool:{index}"}
        properties = {"name": {"const": function.name}, "arguments": arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": calls}


def as_called(call: ToolCall) -> dict[str, Any]:
    """Templates take the arguments parsed."""
    arguments = call.function.arguments
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def for_template(
    tokenizer: Tokenizer, messages: list[Message], tools: list[Tool]
) -> tuple[list[Message], dict[str, Any]]:
    """What a template would leave out is written into the turns."""
    template, described = str(tokenizer.backend.chat_template), [tool.model_dump() for tool in tools]
    if "tool_calls" not in template:
        messages = [_spelt_out(message, knows_role="tools" in template) for message in messages]
    if not tools or "tools" in template:
        return messages, {"tools": described} if tools else {}
    instruction = INSTRUCTION.format(tools="\n".join(json.dumps(tool["function"]) for tool in described))
    if messages[0]["role"] == "system" and isinstance(system := messages[0]["content"], str):
        instruction, messages = f"{system}\n\n{instruction}", messages[1:]
    return [{"role": "system", "content": instruction}, *messages], {}


def _spelt_out(message: Message, knows_role: bool) -> Message:
    if not isinstance(content := message["content"], str):
        return message
    if message["role"] == "tool" and not knows_role:
        return {"role": "user", "content": f"<tool_response>{content}</tool_response>"}
    calls = (f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
    return message | {"content": content + "".join(calls)}


class CallReader:
    """Passes text on until it may be a call. From there it is held, and read at the end."""

    def __init__(self, tools: list[Tool], allows_several: bool) -> None:
        self.names, self.most = {tool.function.name for tool in tools}, None if allows_several else 1
        self.openings, self.held = StopStrings(_OPENINGS), ""
        self.has_begun = self.is_holding = False

    def add(self, piece: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        if not self.names:
            return piece, []
        if not self.has_begun and piece.strip():
            self.has_begun, self.is_holding = True, piece.lstrip()[0] in "{["
        text = ""
        if self.is_holding:
            self.held += piece
        else:
            text = self.openings.add(piece)
            self.held, self.is_holding = self.openings.held, self.openings.has_stopped
        if not is_last:
            return text, []
        calls: list[dict[str, Any]] = []
        for part in _BEFORE_OPENING.split(self.held):
            found, rest = self._calls(part)
            calls, text = calls + found, text + rest
        return text, calls[: self.most]

    def _calls(self, text: str) -> tuple[list[dict[str, Any]], str]:
        """Those that it begins with, and the text after them."""
        calls = []
        with suppress(ValueError, RecursionError):
            while True:
                value, end = json.JSONDecoder().raw_decode(rest := _BETWEEN_CALLS.sub("", text, count=1))
                found = value if isinstance(value, list) and value else [value]
                if not all(isinstance(call, dict) and str(call.get("name")) in self.names for call in found):
                    break
                calls += [_call(call["name"], call.get("arguments", call.get("parameters", {}))) for call in found]
                text = _BETWEEN_CALLS.sub("", rest[end:], count=1)
        return calls, text


def _call(name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    # Mistral's template takes only ids of nine characters.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": text}}
