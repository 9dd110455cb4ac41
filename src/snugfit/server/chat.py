"""/v1/chat/completions, and the start of a chat for every API."""

from typing import Any

from fastapi import APIRouter, Request, Response

from snugfit.chat.parts import Part, merged, new_call_id, text_of, tool_calls_of
from snugfit.engine.answering import ChatAnswering
from snugfit.engine.prompts import Prompt
from snugfit.server.chat_body import ChatBody, TokenizeBody
from snugfit.server.errors import json_response
from snugfit.server.generation import Delta, RunningRequest
from snugfit.server.media import read_images
from snugfit.server.served_model import ServedModel
from snugfit.server.service import RequestOptions, Service, ServiceDep
from snugfit.server.streaming import Choice, envelope, streaming_response
from snugfit.utils.errors import InputError

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, request: Request, service: ServiceDep) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs.")
    if body.stream and body.prompt_logprobs is not None:
        raise InputError("prompt_logprobs cannot go with stream.")
    running = await start_chat(service, request, body)
    model = service.model_of(body)
    formatter = _ChoiceFormatter(model, body)

    if body.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", model.name)
        return await streaming_response(running, body, head, formatter.chunk)

    results = await running.results()
    content = envelope("chatcmpl", "chat.completion", model.name)

    def build_response() -> Response:
        if body.prompt_logprobs is not None:
            content["prompt_logprobs"] = model.logprob_formatter.for_prompt(running.generations[0].scored_prompt)
        content["choices"] = [formatter.whole(result) for result in results]
        content["usage"] = running.usage
        return json_response(content)

    return await service.in_thread(build_response)


async def start_chat(service: Service, request: Request, body: ChatBody) -> RunningRequest:
    service.check(body, body.n)
    options = RequestOptions(
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        num_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        num_prompt_logprobs=body.prompt_logprobs,
    )
    prompt, answering = await chat_prompt(service, request, body)
    return await service.start(request, body, [(prompt, answering)], options)


async def chat_prompt(
    service: Service, request: Request, fields: ChatBody | TokenizeBody
) -> tuple[Prompt, ChatAnswering]:
    """Reads the images of a chat, applies the chat template and tokenizes the result."""
    images = await read_images(fields.image_urls, service, request.state.reservation)
    return await service.in_thread(lambda: service.model_of(fields).processor.chat(fields.as_chat(images)))


class _ChoiceFormatter:
    """Writes one request's deltas as OpenAI's choices."""

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        self.model = model
        self.body = body
        self.num_calls: dict[int, int] = {}  # by the index of each choice that has begun

    def whole(self, result: Delta) -> Choice:
        message = {"role": "assistant", "content": result.text, "refusal": None} | self._reasoning(result)
        calls = tool_calls_of(result.parts)
        if calls:
            message |= {"content": result.text or None, "tool_calls": calls}
        return self._choice(result) | {"message": message}

    def chunk(self, delta: Delta) -> Choice | None:
        """Returns None if there is nothing to send, as when text is held back because it may be markup."""
        change = self._reasoning(delta)
        if delta.index not in self.num_calls:
            self.num_calls[delta.index] = 0
            change["role"] = "assistant"
        calls = self._call_chunks(delta.index, delta.parts)
        if calls:
            change["tool_calls"] = calls
        if delta.text or not (calls or "reasoning" in change):
            change["content"] = delta.text
        if any(change.values()) or delta.scored or delta.finish_reason:
            return self._choice(delta) | {"delta": change}
        return None

    def _choice(self, delta: Delta) -> Choice:
        logprobs = self.model.logprob_formatter.for_chat(delta.scored) if self.body.logprobs else None
        return {"index": delta.index, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _reasoning(self, delta: Delta) -> dict[str, Any]:
        """Under vLLM's name, and under DeepSeek's, which many clients read."""
        reasoning = text_of(delta.parts, "reasoning")
        if not (reasoning and self.body.include_reasoning):
            return {}
        return {"reasoning": reasoning, "reasoning_content": reasoning}

    def _call_chunks(self, choice: int, parts: list[Part]) -> list[dict[str, Any]]:
        chunks: list[dict[str, Any]] = []
        for kind, text in merged(parts):
            if kind == "call":
                function = {"name": text, "arguments": ""}
                head = {"index": self.num_calls[choice], "id": new_call_id(), "type": "function"}
                chunks.append(head | {"function": function})
                self.num_calls[choice] += 1
            elif kind == "arguments" and chunks:
                chunks[-1]["function"]["arguments"] = text
            elif kind == "arguments":
                chunks.append({"index": self.num_calls[choice] - 1, "function": {"arguments": text}})
        return chunks
