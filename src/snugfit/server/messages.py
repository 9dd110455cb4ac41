"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import uuid
from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from snugfit.server.blocks import Block, BlockWriter, streamed_response, whole_response
from snugfit.server.chat import chat_prompt, start_chat
from snugfit.server.errors import APIError, json_response
from snugfit.server.generation import Delta
from snugfit.server.messages_body import MessagesBody
from snugfit.server.service import ServiceDep
from snugfit.server.translation import Json

router = APIRouter()

_DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages")
async def messages(body: MessagesBody, request: Request, service: ServiceDep) -> Response:
    running = await start_chat(service, request, await service.in_thread(body.as_chat_body))
    respond = streamed_response if body.stream else whole_response
    return await respond(running, _MessageWriter(service.model_of(body).name, body.max_tokens))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, request: Request, service: ServiceDep) -> Response:
    service.check(body)
    prompt, _ = await chat_prompt(service, request, await service.in_thread(body.as_chat_body))
    return json_response({"input_tokens": len(prompt.tokens)})


class _MessageWriter(BlockWriter):
    def __init__(self, model: str, max_tokens: int | None) -> None:
        self.max_tokens = max_tokens
        self.head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self.content: list[Json] = []
        self.stop: Json = {"stop_reason": None, "stop_sequence": None}
        self.usage: Json = {}

    def started(self, usage: Json) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.head | self.stop | {"content": [], "usage": _usage(usage)}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _empty_content(block)}

    def grown(self, block: Block, piece: str) -> Iterator[Json]:
        kind, name = _DELTA_FIELDS[block.kind]
        yield _delta_event(block, {"type": kind, name: piece})

    def closed(self, block: Block, is_cut: bool) -> Iterator[Json]:
        self.content.append(_content(block))
        if block.kind == "reasoning":  # some clients send back only thinking that has a signature
            yield _delta_event(block, {"type": "signature_delta", "signature": block.key})
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self, last: Delta, usage: Json) -> Iterator[Json]:
        self.usage = _usage(usage)
        reason = self._stop_reason(last)
        self.stop = {"stop_reason": reason, "stop_sequence": last.stop_string if reason == "stop_sequence" else None}
        yield {"type": "message_delta", "delta": self.stop, "usage": self.usage}
        yield {"type": "message_stop"}

    def failed(self, error: APIError) -> Iterator[Json]:
        yield error.anthropic_body

    def ping(self) -> Json:
        return {"type": "ping"}

    def whole(self) -> Json:
        return self.head | self.stop | {"content": self.content, "usage": self.usage}

    def _stop_reason(self, last: Delta) -> str:
        if last.finish_reason == "length":
            return "max_tokens" if self.usage["output_tokens"] == self.max_tokens else "model_context_window_exceeded"
        if any(block["type"] == "tool_use" for block in self.content):
            return "tool_use"
        return "stop_sequence" if last.stop_string else "end_turn"


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _empty_content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": {}}
    return {"type": "text", "text": ""}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.key}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = block.arguments
    if arguments is None:  # an input must be an object, and a client would run the call with any that is given
        return {"type": "text", "text": f"{block.name} {block.text}"}
    return _empty_content(block) | {"input": arguments}


def _usage(usage: Json) -> Json:
    """Anthropic's input_tokens leave out those that were cached."""
    cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"thinking_tokens": usage["completion_tokens_details"]["reasoning_tokens"]},
    }
