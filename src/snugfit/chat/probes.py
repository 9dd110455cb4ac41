"""Small chats that are given to a template, to see what it takes and what it writes."""

from typing import Any, Protocol

from snugfit.data import Message

Tools = list[dict[str, Any]]

TOOL_NAME = "probe_tool"
CALL_ID = "probe0001"
FIRST_KEY = "probe_key1"
FIRST_VALUE = "probe_value1"
SECOND_KEY = "probe_key2"
SECOND_VALUE = "probe_value2"
ARGUMENTS = {FIRST_KEY: FIRST_VALUE, SECOND_KEY: SECOND_VALUE}
QUESTION_TEXT = "probe_question"
ANSWER_TEXT = "probe_answer"
THOUGHT_TEXT = "probe_thought"
RESULT_TEXT = "probe_result"
SYSTEM_TEXT = "probe_system"

_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS: Tools = [
    {"type": "function", "function": {"name": TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS}}
]
SYSTEM: Message = {"role": "system", "content": SYSTEM_TEXT}
QUESTION: Message = {"role": "user", "content": QUESTION_TEXT}
ANSWER: Message = {"role": "assistant", "content": ANSWER_TEXT}

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # templates read one or another
THINKING_SWITCHES = ("enable_thinking", "thinking")
THOUGHT: Message = dict.fromkeys(REASONING_FIELDS, THOUGHT_TEXT)


class Render(Protocol):
    """Applies the template. Returns "" for a chat that it refuses."""

    def __call__(self, messages: list[Message], add_generation_prompt: bool = False, **variables: Any) -> str: ...


def call_turn(*each_arguments: Any, content: str | None = "", call_id: str = CALL_ID) -> Message:
    calls = []
    for arguments in each_arguments:
        function = {"name": TOOL_NAME, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result_turn(call_id: str = CALL_ID) -> Message:
    return {"role": "tool", "content": RESULT_TEXT, "tool_call_id": call_id, "name": TOOL_NAME}
