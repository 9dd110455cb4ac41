"""The body of a request to Anthropic's Messages API."""

import re
from typing import Annotated, Literal

from pydantic import Field

from snugfit.chat.effort import Effort
from snugfit.server.chat_body import MAX_TOOLS, JsonObject
from snugfit.server.requests import Count, RequestObject, Schema, Stops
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

# Claude Code starts its system prompt with this line. It changes between requests, and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TextBlock(RequestObject):
    type: Literal["text"]
    text: str

    def as_part(self) -> Json:
        return text_part(self.text)


class Base64Source(RequestObject):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(RequestObject):
    type: Literal["url"]
    url: str


class ImageBlock(RequestObject):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def as_part(self) -> Json:
        return image_part(self.source.url)


class TextSource(RequestObject):
    type: Literal["text"]
    data: str


class DocumentBlock(RequestObject):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    def as_part(self) -> Json:
        return text_part("\n".join(filter(None, [self.title, self.context, self.source.data])))


class ToolReferenceBlock(RequestObject):
    """What an agent's own search among its tools has found."""

    type: Literal["tool_reference"]
    tool_name: str

    def as_part(self) -> Json:
        return text_part(f"The tool {self.tool_name} is available.")


class ThinkingBlock(RequestObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(RequestObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject = {}


ResultBlock = Annotated[TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock, Field(discriminator="type")]


class ToolResultBlock(RequestObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[ResultBlock] = ""
    is_error: bool = False

    def as_parts(self) -> list[Json]:
        parts = parts_of(self.content)
        return [text_part("Error:"), *parts] if self.is_error else parts


Block = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class InputMessage(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def add_to(self, turns: Turns) -> None:
        if isinstance(self.content, str):
            turns.add_message(self.role, parts_of(self.content))
            return
        parts = []
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                turns.add_reasoning(block.thinking)
            elif isinstance(block, ToolUseBlock):
                turns.add_call(block.id, block.name, block.input)
            elif isinstance(block, ToolResultBlock):
                turns.add_result(block.tool_use_id, block.as_parts())
            else:
                parts.append(block.as_part())
        turns.add_message(self.role, parts)


class MessagesTool(RequestObject):
    type: str = Field(default="custom", max_length=64)  # any other is one that Anthropic defines
    name: str = ""
    description: str | None = None
    input_schema: Schema | None = None


class ToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat_choice(self) -> str | Json:
        if self.type == "tool":
            return function_tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(RequestObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(RequestObject):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(RequestObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(TranslatedBody):
    messages: list[InputMessage] = Field(min_length=1)
    system: str | list[TextBlock] = []
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: list[MessagesTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for output_config.format

    def chat_fields(self) -> Json:
        messages = self._chat_messages()
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
        output_format = self.output_config.format or self.output_format
        return {
            "messages": messages,
            "continue_final_message": is_prefill,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": self._chat_tools(),
            "tool_choice": self.tool_choice.as_chat_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "thinking_token_budget": self.thinking.budget_tokens if self.thinking else None,
            "structured_outputs": {"json": output_format.definition} if output_format else None,
        }

    def _chat_messages(self) -> list[Json]:
        turns = Turns()
        texts = [_BILLING_HEADER.sub("", part["text"]) for part in parts_of(self.system)]
        turns.add_message("system", [text_part(text) for text in texts if text])
        for message in self.messages:
            if message.content or message.role == "user":  # an empty prefill is none
                message.add_to(turns)
        return turns.finish()

    def _chat_tools(self) -> list[Json]:
        own = [tool for tool in self.tools if tool.type == "custom"]
        hosted = [tool.type for tool in self.tools if tool.type != "custom"]
        if hosted and not own:  # as in Claude Code's web search, which would take a made-up answer for its results
            raise InputError(f"This server has no tool of type {hosted[0]}, and the request lists no tool of its own.")
        for kind in hosted:
            note_hosted_tool(kind)
        return [function_tool(tool.name, tool.description, tool.input_schema) for tool in own]

    def _effort(self) -> Effort | None:
        if not self.thinking:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or "high"  # Anthropic's default
