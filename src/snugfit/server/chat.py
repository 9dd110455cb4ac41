"""/v1/chat/completions."""

from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from snugfit.data import Message
from snugfit.engine.prompts import Prompt
from snugfit.server.errors import json_response
from snugfit.server.generation import Delta, RunningRequest
from snugfit.server.media import read_images
from snugfit.server.requests import ChatBody, ChatMessage, ChatTemplateFields, ImagePart, Tool
from snugfit.server.responses import Choice, envelope, streaming_response
from snugfit.server.service import RequestOptions, Service, ServiceDep
from snugfit.server.tools import ToolCallParser, add_tools, call_for_template, forced_schema, offered_tools
from snugfit.utils.errors import InputError

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, request: Request, service: ServiceDep) -> Response:
    service.check(body, body.n)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs.")
    if body.stream and body.prompt_logprobs is not None:
        raise InputError("prompt_logprobs cannot go with stream.")
    tools = offered_tools(body)
    running = await _start(service, request, body, tools)
    formatter = _ChoiceFormatter(service, body, tools)

    if body.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", service.name)
        return await streaming_response(running, body, head, formatter.chunk)

    results = await running.results()
    content = envelope("chatcmpl", "chat.completion", service.name)

    def build_response() -> Response:
        if body.prompt_logprobs is not None:
            content["prompt_logprobs"] = service.logprob_formatter.for_prompt(running.generations[0].scored_prompt)
        content["choices"] = [formatter.choice(result) for result in results]
        content["usage"] = running.usage
        return json_response(content)

    return await service.in_thread(build_response)


async def _start(service: Service, request: Request, body: ChatBody, tools: list[Tool]) -> RunningRequest:
    options = RequestOptions(
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        num_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        num_prompt_logprobs=body.prompt_logprobs,
        schema=forced_schema(body) or body.answer_schema,
    )
    prompt = await chat_prompt(service, request, body.messages, body, tools)
    return await service.start(request, body, [prompt], options)


class _ChoiceFormatter:
    """Writes one request's deltas as OpenAI's choices, with the tool calls that their text holds."""

    def __init__(self, service: Service, body: ChatBody, tools: list[Tool]) -> None:
        self.service = service
        self.body = body
        self.tools = tools
        self.parsers: dict[int, ToolCallParser] = {}  # by the index of each choice that has begun

    def chunk(self, delta: Delta) -> Choice | None:
        """Returns None if there is nothing to send, as when the text is held back as a possible tool call."""
        choice = self.choice(delta)
        if any(choice["delta"].values()) or delta.scored or delta.finish_reason:
            return choice
        return None

    def choice(self, delta: Delta) -> Choice:
        message = self._message(delta)
        key = "delta" if self.body.stream else "message"
        return {
            "index": delta.index,
            key: message,
            "logprobs": self.service.logprob_formatter.for_chat(delta.scored) if self.body.logprobs else None,
            "finish_reason": "tool_calls" if "tool_calls" in message else delta.finish_reason,
        }

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if delta.index not in self.parsers:
            self.parsers[delta.index] = ToolCallParser(self.tools, self.body.parallel_tool_calls)
            message["role"] = "assistant"
        text, calls = self.parsers[delta.index].add(delta.text, is_last=bool(delta.finish_reason))
        if not calls:
            message["content"] = text
            return message
        if self.body.stream:
            calls = [{"index": index} | call for index, call in enumerate(calls)]
        message["content"] = text.strip() or None
        message["tool_calls"] = calls
        return message


async def chat_prompt(
    service: Service, request: Request, messages: list[ChatMessage], fields: ChatTemplateFields, tools: list[Tool]
) -> Prompt:
    """Reads the images of a chat, applies the chat template and tokenizes the result."""
    images = await read_images(_image_urls(messages), service, request.state.reservation)

    def tokenize() -> Prompt:
        processor = service.processor
        remaining_images = iter(images)
        turns = [_message_for_template(message, remaining_images) for message in messages]
        turns, variables = add_tools(processor.tokenizer, turns, tools)
        return processor.chat(turns, fields.add_generation_prompt, **variables, **fields.chat_template_kwargs)

    return await service.in_thread(tokenize)


def _image_urls(messages: list[ChatMessage]) -> list[str]:
    urls = []
    for message in messages:
        if isinstance(message.content, list):
            urls += [part.image_url.url for part in message.content if isinstance(part, ImagePart)]
    return urls


def _message_for_template(message: ChatMessage, images: Iterator[bytes]) -> Message:
    turn = message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    turn["content"] = _content_for_template(message, images)
    if message.tool_calls:
        turn["tool_calls"] = [call_for_template(call) for call in message.tool_calls]
    return turn


def _content_for_template(message: ChatMessage, images: Iterator[bytes]) -> str | list[dict[str, Any]]:
    """Each image part takes the next of `images`. Parts that are all text are joined into one string."""
    if isinstance(message.content, str):
        return message.content
    parts: list[dict[str, Any]] = []
    for part in message.content:
        if isinstance(part, ImagePart):
            parts.append({"type": "image", "image": next(images)})
        else:
            parts.append(part.model_dump())
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts
