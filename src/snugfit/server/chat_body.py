"""The body of a chat completion. The other chat APIs translate their requests into it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from snugfit.chat.effort import Effort
from snugfit.data import Message
from snugfit.engine.chat import Chat, chosen_tools
from snugfit.server.requests import Body, Count, NumLogprobs, RequestObject, SamplingBody, Schema, within_depth

MAX_TOOLS = 1024
MAX_MESSAGES = 8192  # some templates take a time that grows with the square of their number

JsonObject = Annotated[dict[str, Any], AfterValidator(within_depth)]


def _url_as_object(value: Any) -> Any:
    """Some clients send an image's URL as a bare string."""
    return {"url": value} if isinstance(value, str) else value


class OpenObject(RequestObject):
    """An object whose other fields are passed on, since a template may read any."""

    model_config = ConfigDict(extra="allow")

    def other_fields(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def model_post_init(self, _: Any) -> None:
        within_depth(self.other_fields())


class ImageUrl(RequestObject):
    url: str


class TextPart(RequestObject):
    type: Literal["text"]
    text: str


class RefusalPart(RequestObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(RequestObject):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_url_as_object)]


class Call(RequestObject):
    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(RequestObject):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class ChatMessage(OpenObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    @property
    def image_urls(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]

    def as_turn(self, images: Iterator[bytes]) -> Message:
        """Each image part takes the next of `images`. Parts that are all text are joined into one string."""
        turn = self.model_dump(exclude={"content", "refusal"})
        if not isinstance(self.content, list):
            return turn | {"content": self.refusal or self.content}
        parts: list[dict[str, Any]] = []
        for part in self.content:
            if isinstance(part, ImagePart):
                parts.append({"type": "image", "image": next(images)})
            else:
                parts.append({"type": "text", "text": part.text})
        if self.image_urls:
            return turn | {"content": parts}
        return turn | {"content": "\n".join(part["text"] for part in parts)}


class Function(OpenObject):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(RequestObject):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(RequestObject):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS)


class AllowedToolsChoice(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(RequestObject):
    """The fields that decide a chat's prompt."""

    messages: list[ChatMessage] = Field(default=[], max_length=MAX_MESSAGES)
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    reasoning_effort: Effort | None = None
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def image_urls(self) -> list[str]:
        return [url for message in self.messages for url in message.image_urls]

    def as_chat(self, images: list[bytes]) -> Chat:
        """`images` are those at `image_urls`."""
        remaining_images = iter(images)
        mode, names = self._mode_and_names()
        return Chat(
            [message.as_turn(remaining_images) for message in self.messages],
            tools=chosen_tools([tool.model_dump() for tool in self.tools], mode, names),
            must_call=mode == "required",
            reasoning_effort=self.reasoning_effort,
            chat_template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def _mode_and_names(self) -> tuple[Literal["none", "auto", "required"], list[str] | None]:
        choice = self.tool_choice
        if isinstance(choice, Tool):
            return "required", [choice.function.name]
        if isinstance(choice, AllowedToolsChoice):
            return choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        return choice, None


class ChatBody(SamplingBody, ChatFields):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs | None = None
    parallel_tool_calls: bool = True
    thinking_token_budget: Count | None = None
    include_reasoning: bool = True

    def as_chat(self, images: list[bytes]) -> Chat:
        return replace(
            super().as_chat(images),
            parallel_tool_calls=self.parallel_tool_calls,
            structure=self.structure,
            thinking_token_budget=self.thinking_token_budget,
        )


class TokenizeBody(Body, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool = True
