"""What a request passes before it is parsed: the key, and the limits on its size."""

import asyncio
import hmac
import threading

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snugfit.config.constants import MIB, REQUEST_BYTES
from snugfit.server.errors import APIError
from snugfit.utils.units import format_size

MAX_BODY_BYTES = 32 * MIB
_BODY_SECONDS = 120
_PER_REQUEST = 64 * 2**10
_COPIES = 4  # of a body: as it came, as text, parsed, and with its images decoded
_PER_VALUE = 160  # a JSON value as a Python object, parsed and then checked
_OPEN = ("/", "/chat.js", "/chat.css", "/health", "/metrics", "/openapi.json")


class MemoryQuota:
    """The memory that the plan sets aside for open requests."""

    def __init__(self) -> None:
        self.left, self.lock = REQUEST_BYTES, threading.Lock()


class Reservation:
    """One request's part of it."""

    def __init__(self, allowance: MemoryQuota) -> None:
        self.allowance, self.taken = allowance, 0

    def take(self, size: int, what: str) -> None:
        if self.taken + size > REQUEST_BYTES:
            most = format_size(REQUEST_BYTES)
            raise APIError(413, f"{what} would take more than the {most} that requests may hold. Ask for less at once.")
        with self.allowance.lock:
            if size > self.allowance.left:
                raise APIError(429, "Other requests hold the server's memory. Try again shortly.")
            self.allowance.left, self.taken = self.allowance.left - size, self.taken + size

    def give_back(self) -> None:
        with self.allowance.lock:
            self.allowance.left, self.taken = self.allowance.left + self.taken, 0


class Guards:
    def __init__(self, app: ASGIApp, keys: list[str], allowance: MemoryQuota) -> None:
        self.app, self.keys, self.allowance = app, [key.encode() for key in keys], allowance

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"] in _OPEN and scope["method"] in ("GET", "HEAD")):
            return await self.app(scope, receive, send)
        ticket = scope.setdefault("state", {})["ticket"] = Reservation(self.allowance)
        try:
            try:
                self._check(Headers(scope=scope))
                unread = [await _body(receive, ticket)]
            except APIError as refusal:
                return await refusal.response()(scope, receive, send)

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            return await self.app(scope, replay, send)
        finally:
            ticket.give_back()

    def _check(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if self.keys and not (
            scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self.keys)
        ):
            raise APIError(401, "The API key is missing or wrong.", "invalid_api_key")
        _check_size(int(headers.get("content-length", 0)))


async def _body(receive: Receive, ticket: Reservation) -> Message:
    ticket.take(_PER_REQUEST, "The request")
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                chunks.append(chunk := message.get("body", b""))
                _check_size(size := size + len(chunk))
                ticket.take(_COPIES * len(chunk) + _PER_VALUE * sum(map(chunk.count, b",[{")), "The values in the body")
                if not message.get("more_body"):
                    return {"type": "http.request", "body": b"".join(chunks)}
    except TimeoutError:
        raise APIError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    raise APIError(400, "The client left.")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise APIError(413, f"The body is larger than {format_size(MAX_BODY_BYTES)}.")
