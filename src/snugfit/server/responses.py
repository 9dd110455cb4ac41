"""The envelope of an answer, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from snugfit.server.errors import APIError
from snugfit.server.generation import Delta, Generation
from snugfit.server.logprobs import Scored
from snugfit.server.requests import Generating
from snugfit.server.service import Run

Choice = dict[str, Any]


def envelope(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def scored_prompt(generation: Generation) -> Scored:
    return list(zip(generation.sequence.tokens, generation.prompt_scores, strict=False))


async def streamed(
    run: Run, body: Generating, head: dict[str, Any], choices: Callable[[Delta], Iterable[Choice]]
) -> Response:
    deltas = run.deltas()
    first = await anext(deltas)  # a prompt that fails still gets its own status

    def events(delta: Delta) -> str:
        return "".join(_event(head | {"choices": [choice]}) for choice in choices(delta))

    async def stream() -> AsyncIterator[str]:
        try:
            yield events(first)
            async for delta in deltas:
                if text := events(delta):
                    yield text
            if body.stream_options.include_usage:
                yield _event(head | {"choices": [], "usage": run.usage})
        except APIError as refusal:
            yield _event(refusal.body)
        yield "data: [DONE]\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream", headers={"cache-control": "no-cache"})


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"
