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

# What a call opens with in Qwen and Hermes, Mistral, Granite and Llama. Those that are special tokens leave no text.
_OPENINGS = ["<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>"]
_ANY_OPENING = "|".join(re.escape(opening) for opening in _OPENINGS)
_BETWEEN_CALLS = re.compile(rf"(?:{_ANY_OPENING}|</tool_call>|[\s;,])*")
_BEFORE_OPENING = re.compile(f"(?={_ANY_OPENING})")


def offered_tools(body: ChatBody) -> list[Tool]:
    """The tools that the model is told of, which tool_choice may narrow."""
    choice = body.tool_choice
    if isinstance(choice, Tool):
        named = [tool for tool in body.tools if tool.function.name == choice.function.name]
        if not named:
            raise InputError(f"tool_choice names {choice.function.name}, which is not among the tools.")
        return named
    if choice == "required" and not body.tools:
        raise InputError("tool_choice is required, and there are no tools.")
    return [] if choice == "none" else body.tools


def forced_schema(body: ChatBody) -> dict[str, Any] | None:
    """The JSON schema of a call to one of the offered tools, if tool_choice says that the answer must be one."""
    if body.tool_choice in ("auto", "none"):
        return None
    calls = []
    for index, tool in enumerate(offered_tools(body)):
        # With an id of its own, a schema's references still lead to its own definitions.
        arguments = {"type": "object"} | tool.function.parameters | {"$id": f"urn:tool:{index}"}
        call = {
            "type": "object",
            "properties": {"name": {"const": tool.function.name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        calls.append(call)
    return {"anyOf": calls}


def call_for_template(call: ToolCall) -> dict[str, Any]:
    """An earlier call in a chat. Clients send its arguments as a JSON string, and templates take them parsed."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def add_tools(tokenizer: Tokenizer, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages and the template's variables.

    Tools, calls and results that the template would leave out are written into the messages as text.
    """
    template = str(tokenizer.backend.chat_template)
    takes_tools = "tools" in template
    if "tool_calls" not in template:
        messages = [_with_calls_as_text(message, has_tool_role=takes_tools) for message in messages]
    if not tools:
        return messages, {}
    definitions = [tool.model_dump() for tool in tools]
    if takes_tools:
        return messages, {"tools": definitions}

    listing = "\n".join(json.dumps(definition["function"]) for definition in definitions)
    instruction = INSTRUCTION.format(tools=listing)
    first = messages[0]
    if first["role"] == "system" and isinstance(first["content"], str):
        instruction = f"{first['content']}\n\n{instruction}"
        messages = messages[1:]
    return [{"role": "system", "content": instruction}, *messages], {}


def _with_calls_as_text(message: Message, has_tool_role: bool) -> Message:
    content = message["content"]
    if not isinstance(content, str):
        return message
    if message["role"] == "tool" and not has_tool_role:
        return {"role": "user", "content": f"<tool_response>{content}</tool_response>"}
    for call in message.get("tool_calls", ()):
        content += f"<tool_call>{json.dumps(call['function'])}</tool_call>"
    return message | {"content": content}


class ToolCallParser:
    """Passes an answer's text on until it may be a call. From there the text is held, and parsed at the end."""

    def __init__(self, tools: list[Tool], parallel_calls: bool) -> None:
        self.names = {tool.function.name for tool in tools}
        self.max_calls = None if parallel_calls else 1
        self.openings = StopStrings(_OPENINGS)
        self.held = ""
        self.has_begun = False
        self.is_holding = False

    def add(self, piece: str, is_last: bool) -> tuple[str, list[dict[str, Any]]]:
        """Returns the text that may be sent now and, with the last piece, the calls."""
        if not self.names:
            return piece, []
        if not self.has_begun and piece.strip():
            self.has_begun = True
            self.is_holding = piece.lstrip()[0] in "{["  # an answer that starts as JSON may be a call with no opening

        text = ""
        if self.is_holding:
            self.held += piece
        else:
            text = self.openings.add(piece)
            self.held = self.openings.held
            self.is_holding = self.openings.has_stopped
        if not is_last:
            return text, []

        calls = []
        for part in _BEFORE_OPENING.split(self.held):
            part_calls, rest = self._parse_calls(part)
            calls += part_calls
            text += rest
        return text, calls[: self.max_calls]

    def _parse_calls(self, text: str) -> tuple[list[dict[str, Any]], str]:
        """Returns the calls that the text begins with, and the text after them."""
        calls = []
        with suppress(ValueError, RecursionError):  # what is left is not JSON
            while True:
                rest = _BETWEEN_CALLS.sub("", text, count=1)
                value, end = json.JSONDecoder().raw_decode(rest)
                candidates = value if isinstance(value, list) and value else [value]
                if not all(self._is_call(candidate) for candidate in candidates):
                    break
                calls += [_openai_call(candidate) for candidate in candidates]
                text = _BETWEEN_CALLS.sub("", rest[end:], count=1)
        return calls, text

    def _is_call(self, value: Any) -> bool:
        return isinstance(value, dict) and str(value.get("name")) in self.names


def _openai_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = secrets.token_hex(5)[:9]  # Mistral's template takes only ids of nine characters
    return {"id": call_id, "type": "function", "function": {"name": call["name"], "arguments": arguments}}
