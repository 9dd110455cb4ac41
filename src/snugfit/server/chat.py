"""/v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from snugfit.data import Message
from snugfit.engine.prompts import Prompt
from snugfit.server import tools
from snugfit.server.errors import json_response
from snugfit.server.generation import Delta
from snugfit.server.media import check_images, image_at
from snugfit.server.requests import ChatBody, ChatMessage, Conversation, ImagePart, Tool
from snugfit.server.responses import Choice, envelope, scored_prompt, streamed
from snugfit.server.service import RequestOptions, Served, Service
from snugfit.utils.errors import InputError

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, request: Request, service: Served) -> Response:
    service.check(body, body.n)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs.")
    if body.stream and body.prompt_logprobs is not None:
        raise InputError("prompt_logprobs cannot go with stream.")
    offered, forced = tools.offered(body), tools.forced_schema(body)
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    alternatives = (body.top_logprobs or 0) if body.logprobs else None
    request_options = RequestOptions(most, alternatives, body.prompt_logprobs, forced or body.answer_schema)
    run = await service.start(
        request, body, [await chat_prompt(service, request, body.messages, body, offered)], request_options
    )
    readers: dict[int, tools.CallReader] = defaultdict(lambda: tools.CallReader(offered, body.parallel_tool_calls))

    def choice(delta: Delta, key: str) -> Choice:
        message: dict[str, Any] = {} if delta.index in readers else {"role": "assistant"}
        message["content"], calls = readers[delta.index].add(delta.text, is_last=bool(delta.finish_reason))
        if calls:
            numbered = [{"index": index} | call for index, call in enumerate(calls)] if body.stream else calls
            message |= {"content": message["content"].strip() or None, "tool_calls": numbered}
        return {
            "index": delta.index,
            key: message,
            "logprobs": service.spelling.for_chat(delta.scored) if body.logprobs else None,
            "finish_reason": "tool_calls" if calls else delta.finish_reason,
        }

    def chunks(delta: Delta) -> Iterator[Choice]:
        chunk = choice(delta, "delta")
        if any(chunk["delta"].values()) or delta.scored or delta.finish_reason:
            yield chunk

    if body.stream:
        return await streamed(run, body, envelope("chatcmpl", "chat.completion.chunk", service.name), chunks)
    results, head = await run.whole(), envelope("chatcmpl", "chat.completion", service.name)

    def response() -> Response:
        if body.prompt_logprobs is not None:
            head["prompt_logprobs"] = service.spelling.for_prompt(scored_prompt(run.generations[0]))
        return json_response(head | {"choices": [choice(result, "message") for result in results], "usage": run.usage})

    return await service.read(response)


async def chat_prompt(
    service: Service, request: Request, given: list[ChatMessage], body: Conversation, offered: list[Tool]
) -> Prompt:
    parts = (part for message in given if isinstance(message.content, list) for part in message.content)
    urls = [part.image_url.url for part in parts if isinstance(part, ImagePart)]
    check_images(service, len(urls))
    images = iter([await image_at(url, service, request.state.ticket) for url in urls])

    def read() -> Prompt:
        messages = [_plain(message, images) for message in given]
        messages, variables = tools.for_template(service.prompts.tokenizer, messages, offered)
        return service.prompts.chat(messages, body.add_generation_prompt, **variables, **body.chat_template_kwargs)

    return await service.read(read)


def _plain(message: ChatMessage, images: Iterator[bytes]) -> Message:
    plain = message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
    plain["role"], plain["content"] = message.role.replace("developer", "system"), message.content
    if isinstance(message.content, list):
        parts = [
            {"type": "image", "image": next(images)} if isinstance(p, ImagePart) else p.model_dump()
            for p in message.content
        ]
        texts = [str(part["text"]) for part in parts if "text" in part]
        plain["content"] = "\n".join(texts) if len(texts) == len(parts) else parts
    return plain | ({"tool_calls": list(map(tools.as_called, message.tool_calls))} if message.tool_calls else {})
