"""OpenAI's /v1/responses."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from snugfit.server.blocks import Block, BlockWriter, encoded, streamed_response, whole_response
from snugfit.server.chat import start_chat
from snugfit.server.errors import APIError
from snugfit.server.generation import Delta
from snugfit.server.responses_body import REASONING_PREFIX, ResponsesBody
from snugfit.server.service import ServiceDep
from snugfit.server.streaming import event_stream
from snugfit.server.translation import Json
from snugfit.utils.errors import ContextError

router = APIRouter()

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_ECHOED_FIELDS = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text",
    "tool_choice", "tools", "top_p",
}  # fmt: skip


@router.post("/v1/responses")
async def responses(body: ResponsesBody, request: Request, service: ServiceDep) -> Response:
    chat_body = await service.in_thread(body.as_chat_body)
    writer = _ResponseWriter(service.model_of(body).name, body)
    try:
        running = await start_chat(service, request, chat_body)
    except ContextError as error:
        if not body.stream:
            raise
        # Codex knows that the context is full only from this event, and not from a status.
        return event_stream([encoded(writer.started({})), encoded(writer.failed(APIError.of(error)))])
    respond = streamed_response if body.stream else whole_response
    return await respond(running, writer)


class _ResponseWriter(BlockWriter):
    def __init__(self, model: str, body: ResponsesBody) -> None:
        self.tools = body.offered_tools
        self.includes_encrypted = "reasoning.encrypted_content" in body.include
        self.sequence_numbers = itertools.count()
        self.output: list[Json] = []
        self.response: Json = body.model_dump(include=_ECHOED_FIELDS, by_alias=True, exclude_none=True) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        listed = self.response["tools"]
        self.response["tools"] = [tool for tool in listed if tool["type"] in ("function", "custom", "namespace")]

    def started(self, usage: Json) -> Iterator[Json]:
        yield self._event("response.created", response=self.whole())
        yield self.ping()

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event("content_part.added", block, part=_part(block))

    def grown(self, block: Block, piece: str) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._block_event("reasoning_text.delta", block, delta=piece)
        elif block.kind == "content":
            yield self._block_event("output_text.delta", block, delta=piece, logprobs=[])
        elif not self._is_custom(block):  # a custom tool's input is known once its JSON is whole
            yield self._block_event("function_call_arguments.delta", block, delta=piece)

    def closed(self, block: Block, is_cut: bool) -> Iterator[Json]:
        if block.kind == "call":
            is_cut = block.arguments is None
        item = self._item(block, "incomplete" if is_cut else "completed")
        self.output.append(item)
        if block.kind == "reasoning":
            yield self._block_event("reasoning_text.done", block, text=block.text)
        elif block.kind == "content":
            yield self._block_event("output_text.done", block, text=block.text, logprobs=[])
        elif self._is_custom(block):
            yield self._block_event("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._block_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            yield self._block_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        if block.kind != "call":
            yield self._block_event("content_part.done", block, part=_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def finished(self, last: Delta, usage: Json) -> Iterator[Json]:
        self.response |= {"status": "completed", "usage": _usage(usage)}
        if last.finish_reason == "length":
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        yield self._event(f"response.{self.response['status']}", response=self.whole())

    def failed(self, error: APIError) -> Iterator[Json]:
        fault = {"code": error.code or "server_error", "message": str(error)}
        self.response |= {"status": "failed", "error": fault}
        yield self._event("response.failed", response=self.whole())
        yield self._event("error", **fault, param=error.param, **error.body)  # on which OpenAI's clients raise

    def ping(self) -> Json:
        """Codex's idle timer counts only events, so a comment would not do."""
        return self._event("response.in_progress", response=self.whole())

    def whole(self) -> Json:
        return self.response | {"output": list(self.output)}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self.sequence_numbers), **fields}

    def _block_event(self, kind: str, block: Block, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(f"response.{kind}", item_id=_item_id(block), output_index=block.index, **fields)

    def _is_custom(self, block: Block) -> bool:
        return block.name in self.tools and self.tools[block.name].tool.type == "custom"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            return item | self._call_fields(block)
        item["content"] = [_part(block)] if block.pieces else []
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant"}
        if self.includes_encrypted:  # for clients that send back nothing else of the reasoning
            item["encrypted_content"] = REASONING_PREFIX + block.text
        return item | {"type": "reasoning", "summary": []}

    def _call_fields(self, block: Block) -> Json:
        fields = {"call_id": f"call_{block.key}", "name": block.name}
        offered = self.tools.get(block.name)
        if offered and offered.namespace:
            fields |= {"name": offered.tool.name, "namespace": offered.namespace}
        if not self._is_custom(block):
            return fields | {"type": "function_call", "arguments": block.text}
        text = (block.arguments or {}).get("input")
        return fields | {"type": "custom_tool_call", "input": text if isinstance(text, str) else block.text}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }
