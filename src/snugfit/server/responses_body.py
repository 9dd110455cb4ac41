"""The body of a request to OpenAI's Responses API."""

from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from snugfit.chat.effort import Effort
from snugfit.server.chat_body import MAX_TOOLS
from snugfit.server.requests import Count, RequestObject, Schema
from snugfit.server.translation import (
    Json,
    TranslatedBody,
    Turns,
    function_tool,
    image_part,
    note_hosted_tool,
    parts_of,
    text_part,
)
from snugfit.utils.errors import InputError

REASONING_PREFIX = "snugfit:"  # of an encrypted_content, whose rest is the reasoning itself
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
_NOTHING_STORED = "this server stores nothing. Send the whole conversation as input"


class NamedTool(RequestObject):
    name: str = ""
    namespace: str = ""

    @property
    def function_name(self) -> str:
        """Chat templates know no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class TextContent(RequestObject):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def as_part(self) -> Json:
        return text_part(self.text)


class RefusalContent(RequestObject):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return text_part(self.refusal)


class ImageContent(RequestObject):
    type: Literal["input_image"]
    image_url: str

    def as_part(self) -> Json:
        return image_part(self.image_url)


Content = str | list[Annotated[TextContent | RefusalContent | ImageContent, Field(discriminator="type")]]


class MessageItem(RequestObject):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, turns: Turns) -> None:
        turns.add_message(self.role, parts_of(self.content))


class ReasoningItem(RequestObject):
    type: Literal["reasoning"]
    content: list[TextContent] = []
    summary: list[TextContent] = []
    encrypted_content: str = ""

    def add_to(self, turns: Turns) -> None:
        if not self.content and self.encrypted_content.startswith(REASONING_PREFIX):
            turns.add_reasoning(self.encrypted_content.removeprefix(REASONING_PREFIX))
            return
        for part in self.content or self.summary:
            turns.add_reasoning(part.text)


class FunctionCallItem(NamedTool):
    type: Literal["function_call"]
    name: str
    call_id: str
    arguments: str

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.function_name, self.arguments)


class CustomCallItem(NamedTool):
    type: Literal["custom_tool_call"]
    name: str
    call_id: str
    input: str

    def add_to(self, turns: Turns) -> None:
        turns.add_call(self.call_id, self.function_name, {"input": self.input})


class CallOutputItem(RequestObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def add_to(self, turns: Turns) -> None:
        turns.add_result(self.call_id, parts_of(self.output))


def _with_item_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference":
        raise ValueError(f"an item_reference cannot be followed, since {_NOTHING_STORED}")
    return item if item.get("type") else item | {"type": "message"}


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(_with_item_type),
]


class CustomFormat(RequestObject):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class SingleTool(RequestObject):
    type: str = Field(max_length=64)
    name: str = ""
    description: str | None = None
    parameters: Schema | None = None
    format: CustomFormat | None = None

    def as_function(self, name: str) -> Json:
        """A custom tool takes free text, which becomes a function's one argument."""
        if self.type == "function":
            return function_tool(name, self.description, self.parameters)
        description = self.description or ""
        if self.format and self.format.definition:
            description += f"\n\nThe input must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        return function_tool(name, description.strip(), _CUSTOM_PARAMETERS)


class ResponsesTool(SingleTool):
    tools: list[SingleTool] | None = Field(default=None, max_length=MAX_TOOLS)  # of a namespace


class OfferedTool(NamedTuple):
    tool: SingleTool
    namespace: str


class ToolChoiceObject(NamedTool):
    type: str = Field(max_length=64)
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(default=[], max_length=MAX_TOOLS)

    def as_chat_choice(self) -> Json:
        if self.type in ("function", "custom"):
            return function_tool(self.function_name)
        if self.type != "allowed_tools":
            raise InputError(f"tool_choice asks for a tool of type {self.type}, which this server does not have.")
        tools = [function_tool(tool.function_name) for tool in self.tools if tool.name]  # hosted tools have no name
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(RequestObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    definition: Schema | None = Field(default=None, alias="schema")


class TextConfig(RequestObject):
    format: TextFormat = TextFormat()


class Reasoning(RequestObject):
    effort: Effort | None = None


class ResponsesBody(TranslatedBody):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[ResponsesTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoiceObject = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()
    include: list[str] = []
    top_logprobs: int = 0
    metadata: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_storage(cls, values: Any) -> Any:
        for name in _NEEDS_STORAGE:
            if isinstance(values, dict) and values.get(name):
                raise ValueError(f"{name} is not supported, since {_NOTHING_STORED}")
        return values

    @cached_property
    def offered_tools(self) -> dict[str, OfferedTool]:
        """The tools that the model is told of, by the names that it sees."""
        offered = {}
        for listed in self.tools:
            namespace = listed.name if listed.type == "namespace" else ""
            for tool in listed.tools or [listed]:
                name = NamedTool(name=tool.name, namespace=namespace).function_name
                if tool.type not in ("function", "custom"):
                    note_hosted_tool(tool.type)
                elif name in offered:
                    raise InputError(f"Two tools have the name {name:.200}.")
                else:
                    offered[name] = OfferedTool(tool, namespace)
        return offered

    def chat_fields(self) -> Json:
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            raise InputError("Log-probabilities are not supported here. /v1/chat/completions has them.")
        choice = self.tool_choice
        text_format = self.text.format
        return {
            "messages": self._chat_messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [offered.tool.as_function(name) for name, offered in self.offered_tools.items()],
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": {"type": text_format.type, "json_schema": {"schema": text_format.definition}},
        }

    def _chat_messages(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.add_message("system", parts_of(self.instructions))
        if isinstance(self.input, str):
            turns.add_message("user", parts_of(self.input))
        else:
            for item in self.input:
                item.add_to(turns)
        return turns.finish()
