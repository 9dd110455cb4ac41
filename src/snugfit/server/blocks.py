"""An answer as a row of blocks, which is how the Responses and Messages APIs send it, whole or as events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field

from fastapi import Response

from snugfit.chat.parts import Kind
from snugfit.server.errors import APIError, json_response
from snugfit.server.generation import Delta, RunningRequest
from snugfit.server.streaming import event_stream, named_event
from snugfit.server.translation import Json

_PING_SECONDS = 5.0  # clients and proxies hang up on a stream that is silent, as it is during a long prefill


@dataclass
class Block:
    """A run of reasoning, a run of text, or one call."""

    kind: Kind
    index: int
    name: str = ""  # of the tool that is called
    pieces: list[str] = field(default_factory=list)
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # of which its ids are made

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """Of a call. None if it was cut short."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None


class BlockWriter(ABC):
    """Writes one answer in an API's format. Its methods give the events for each thing that happens."""

    @abstractmethod
    def started(self, usage: Json) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grown(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block, is_cut: bool) -> Iterator[Json]: ...

    @abstractmethod
    def finished(self, last: Delta, usage: Json) -> Iterator[Json]: ...

    @abstractmethod
    def failed(self, error: APIError) -> Iterator[Json]: ...

    @abstractmethod
    def ping(self) -> Json: ...

    @abstractmethod
    def whole(self) -> Json:
        """The answer, with the blocks that have closed."""


class _Splitter:
    """Finds where blocks open and close."""

    def __init__(self, writer: BlockWriter, running: RunningRequest) -> None:
        self.writer = writer
        self.running = running
        self.block: Block | None = None

    def events(self, delta: Delta) -> list[Json]:
        events: list[Json] = []
        for kind, text in delta.parts:
            block = self.block
            if not block or kind == "call" or kind not in (block.kind, "arguments"):
                if block:
                    events += self.writer.closed(block, is_cut=False)
                block = Block(kind, index=block.index + 1 if block else 0, name=text if kind == "call" else "")
                self.block = block
                events += self.writer.opened(block)
            if kind != "call":
                block.pieces.append(text)
                events += self.writer.grown(block, text)
        if delta.finish_reason:
            if self.block:
                events += self.writer.closed(self.block, is_cut=delta.finish_reason == "length")
            events += self.writer.finished(delta, self.running.usage)
        return events


async def whole_response(running: RunningRequest, writer: BlockWriter) -> Response:
    splitter = _Splitter(writer, running)
    async for delta in running.deltas():
        splitter.events(delta)
    return json_response(writer.whole())


async def streamed_response(running: RunningRequest, writer: BlockWriter) -> Response:
    splitter = _Splitter(writer, running)
    deltas = running.deltas(_PING_SECONDS)
    first = await anext(deltas)  # before the headers are sent, so that a prompt that fails soon gets its own status

    async def stream() -> AsyncIterator[str]:
        yield encoded(writer.started(running.usage)) + encoded(splitter.events(first))
        sent_at = time.monotonic()
        try:
            async for delta in deltas:
                events = splitter.events(delta)
                if events or time.monotonic() >= sent_at + _PING_SECONDS:
                    yield encoded(events or [writer.ping()])
                    sent_at = time.monotonic()
        except APIError as error:
            yield encoded(writer.failed(error))

    return event_stream(stream())


def encoded(events: Iterable[Json]) -> str:
    return "".join(map(named_event, events))
