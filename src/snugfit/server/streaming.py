"""The fields that every response starts with, and responses that stream server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from snugfit.server.errors import APIError
from snugfit.server.generation import Delta, RunningRequest
from snugfit.server.requests import SamplingBody

Choice = dict[str, Any]


def envelope(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


async def streaming_response(
    running: RunningRequest, body: SamplingBody, head: dict[str, Any], to_choice: Callable[[Delta], Choice | None]
) -> Response:
    """Sends an event for each delta that `to_choice` makes a choice of. Every event starts with `head`."""
    deltas = running.deltas()
    first = await anext(deltas)  # before the headers are sent, so that a prompt that fails gets its own status

    def event_for(delta: Delta) -> str:
        choice = to_choice(delta)
        return _event(head | {"choices": [choice]}) if choice else ""

    async def stream() -> AsyncIterator[str]:
        try:
            yield event_for(first)
            async for delta in deltas:
                event = event_for(delta)
                if event:
                    yield event
            if body.stream_options.include_usage:
                yield _event(head | {"choices": [], "usage": running.usage})
        except APIError as error:
            yield _event(error.body)
        yield "data: [DONE]\n\n"

    return event_stream(stream())


def event_stream(events: AsyncIterator[str] | Iterable[str]) -> Response:
    return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})


def named_event(value: dict[str, Any]) -> str:
    return f"event: {value['type']}\n{_event(value)}"


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"
