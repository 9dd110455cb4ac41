"""What a chat template takes, which is found by trying it."""

import json
from dataclasses import dataclass
from typing import Any

from snugfit.chat import probes
from snugfit.chat.probes import ANSWER, ARGUMENTS, QUESTION, SYSTEM, SYSTEM_TEXT, TOOLS, Render, call_turn, result_turn
from snugfit.data import Message

_LONG_ID = "call_0123456789abcdef"


@dataclass(frozen=True)
class CallSupport:
    """How a template takes the calls of earlier turns."""

    takes_objects: bool  # as arguments
    takes_json_text: bool  # as arguments
    takes_null_content: bool
    takes_empty_content: bool
    takes_text: bool  # beside the calls
    takes_text_and_reasoning: bool
    takes_parallel_calls: bool
    takes_any_id: bool
    shows_id_for_name: bool  # as Kimi's does. Then the id has to hold the name.

    @classmethod
    def of(cls, render: Render) -> "CallSupport | None":
        """Returns None if the template leaves calls out."""

        def written(turn: Message) -> str:
            return render([QUESTION, turn], tools=TOOLS).rpartition(probes.QUESTION_TEXT)[2]

        def count_calls(turn: Message) -> int:
            text = written(turn)
            # What a template does not expect, it may print as Python does, or encode a second time.
            is_garbled = repr(ARGUMENTS) in text or "None" in text or f'\\"{probes.FIRST_VALUE}' in text
            return 0 if is_garbled else text.count(probes.FIRST_VALUE)

        def takes(arguments: Any) -> bool:
            return any(count_calls(call_turn(arguments, content=content)) for content in ("", None))

        takes_objects = takes(ARGUMENTS)
        arguments = ARGUMENTS if takes_objects else json.dumps(ARGUMENTS)
        if not takes(arguments):
            return None
        takes_empty_content = count_calls(call_turn(arguments)) > 0
        no_content = "" if takes_empty_content else None
        with_text = call_turn(arguments, content=probes.ANSWER_TEXT)
        with_long_id = call_turn(arguments, content=no_content, call_id=_LONG_ID)
        one_call = written(call_turn(arguments, content=no_content))
        return cls(
            takes_objects=takes_objects,
            takes_json_text=takes(json.dumps(ARGUMENTS)),
            takes_null_content=count_calls(call_turn(arguments, content=None)) > 0,
            takes_empty_content=takes_empty_content,
            takes_text=count_calls(with_text) > 0,
            takes_text_and_reasoning=count_calls(with_text | probes.THOUGHT) > 0,
            takes_parallel_calls=count_calls(call_turn(arguments, arguments, content=no_content)) > 1,
            takes_any_id=count_calls(with_long_id) > 0,
            shows_id_for_name=probes.CALL_ID in one_call and probes.TOOL_NAME not in one_call,
        )

    def probe_turn(self, *each_arguments: dict[str, Any]) -> Message:
        """A turn with these calls, in a form that the template takes."""
        taken = [arguments if self.takes_objects else json.dumps(arguments) for arguments in each_arguments]
        call_id = named_id(probes.TOOL_NAME, 0) if self.shows_id_for_name else probes.CALL_ID
        return call_turn(*taken, content="" if self.takes_empty_content else None, call_id=call_id)


def named_id(tool_name: str, number: int) -> str:
    return f"functions.{tool_name}:{number}"


@dataclass(frozen=True)
class TemplateSupport:
    shows_tools: bool  # from the variable `tools`
    shows_system_tools: bool  # from that field of the system message
    calls: CallSupport | None
    shows_results: bool  # turns of the role "tool"
    shows_later_system: bool  # system messages that are not the first turn
    shows_system_with_results: bool  # the system message of a chat that ends in a result
    takes_repeated_roles: bool

    @classmethod
    def of(cls, render: Render) -> "TemplateSupport":
        calls = CallSupport.of(render)
        calling_turn = calls.probe_turn(ARGUMENTS) if calls else ANSWER
        exchange = [QUESTION, calling_turn, result_turn()]
        system_with_tools = SYSTEM | {"tools": json.dumps(TOOLS)}
        return cls(
            shows_tools=probes.TOOL_NAME in render([QUESTION], tools=TOOLS),
            shows_system_tools=probes.TOOL_NAME in render([system_with_tools, QUESTION]),
            calls=calls,
            shows_results=probes.RESULT_TEXT in render(exchange, tools=TOOLS),
            shows_later_system=render([SYSTEM, SYSTEM, QUESTION, ANSWER, SYSTEM, QUESTION]).count(SYSTEM_TEXT) >= 3,
            shows_system_with_results=SYSTEM_TEXT in render([SYSTEM, *exchange], tools=TOOLS),
            takes_repeated_roles=render([QUESTION, QUESTION]).count(probes.QUESTION_TEXT) > 1,
        )

    @property
    def knows_tools(self) -> bool:
        return bool((self.shows_tools or self.shows_system_tools) and self.calls and self.shows_results)
