"""What the Responses and Messages APIs share on their way to a ChatBody."""

import logging
from typing import Any

from pydantic import ValidationError

from snugfit.server.chat_body import ChatBody, JsonObject
from snugfit.server.errors import from_faults
from snugfit.server.requests import Body

log = logging.getLogger(__name__)

Json = dict[str, Any]

_noted_tools: set[str] = set()


class TranslatedBody(Body):
    """These fields go to the ChatBody as they are, and it checks their ranges."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    ignore_eos: bool = False
    cache_salt: str = ""
    chat_template_kwargs: JsonObject | None = None

    def chat_fields(self) -> Json:
        """The rest of the chat completion that asks for the same."""
        raise NotImplementedError

    def as_chat_body(self) -> ChatBody:
        shared = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        try:
            return ChatBody.model_validate(shared | self.chat_fields())
        except ValidationError as error:
            raise from_faults(error.errors()) from None


class Turns:
    """Collects a chat completion's messages. An assistant's reasoning, text and calls in a row make one turn."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._result_images: list[Json] = []

    def add_message(self, role: str, parts: list[Json]) -> None:
        if not parts:
            return
        if role == "assistant":
            self._assistant_turn().setdefault("content", []).extend(parts)
            return
        self._show_result_images()
        self._messages.append({"role": role, "content": parts})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant_turn().setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        texts = [part for part in parts if part["type"] == "text"]
        self._result_images += [part for part in parts if part["type"] != "text"]
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def finish(self) -> list[Json]:
        self._show_result_images()
        for turn in self._messages:
            if "reasoning" in turn:
                turn["reasoning"] = "\n\n".join(turn["reasoning"])
        return self._messages

    def _assistant_turn(self) -> Json:
        self._show_result_images()
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant"})
        return self._messages[-1]

    def _show_result_images(self) -> None:
        """Many templates place an image only in a user's turn, so one follows the results."""
        if self._result_images:
            self._messages.append({"role": "user", "content": self._result_images})
            self._result_images = []


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


def parts_of(content: str | list[Any]) -> list[Json]:
    """`content` is text, or objects that have `as_part`."""
    if isinstance(content, str):
        return [text_part(content)]
    return [item.as_part() for item in content]


def function_tool(name: str, description: str | None = None, parameters: Json | None = None) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def note_hosted_tool(kind: str) -> None:
    """Agents list tools such as web search in every request, so refusing one would refuse the agent."""
    if kind not in _noted_tools and len(_noted_tools) < 64:
        _noted_tools.add(kind)
        log.warning(
            "Requests list a tool of type %a, which this server does not have. The model is not told of it.", kind
        )
