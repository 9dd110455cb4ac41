"""The checks that a request passes before it is parsed: its site, its API key, its size and its memory."""

import asyncio
import hmac
import threading

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snugfit.config.constants import MIB, REQUEST_BYTES
from snugfit.server.chat_page import PAGE_PATHS
from snugfit.server.errors import APIError
from snugfit.server.origins import check_host, check_origin
from snugfit.utils.units import format_size

MAX_BODY_BYTES = 32 * MIB
_BODY_SECONDS = 120
_BYTES_PER_REQUEST = 64 * 2**10
_BODY_COPIES = 4  # as it came, as text, parsed, and with its images decoded
_BYTES_PER_VALUE = 160  # a JSON value as a Python object, parsed and then checked
_PUBLIC_PATHS = (*PAGE_PATHS, "/health", "/metrics", "/openapi.json")


class MemoryQuota:
    """The memory that the plan sets aside for open requests."""

    def __init__(self) -> None:
        self.available = REQUEST_BYTES
        self.lock = threading.Lock()


class Reservation:
    """One request's part of the memory quota."""

    def __init__(self, quota: MemoryQuota) -> None:
        self.quota = quota
        self.reserved = 0

    def reserve(self, size: int, subject: str) -> None:
        """`subject` says what needs the memory, and begins the error's message."""
        if self.reserved + size > REQUEST_BYTES:
            limit = format_size(REQUEST_BYTES)
            message = f"{subject} would take more than the {limit} that requests may hold. Ask for less at once."
            raise APIError(413, message)
        with self.quota.lock:
            if size > self.quota.available:
                raise APIError(429, "Other requests hold the server's memory. Try again shortly.")
            self.quota.available -= size
            self.reserved += size

    def release(self) -> None:
        with self.quota.lock:
            self.quota.available += self.reserved
            self.reserved = 0


class Guards:
    """ASGI middleware. It reads the body within the limits, and leaves `reservation` and `api_key` in `request.state`.

    `api_key` is the key that the request gave, as bytes. It is empty if the server has no keys.
    """

    def __init__(self, app: ASGIApp, keys: list[str], quota: MemoryQuota, allowed_origins: list[str]) -> None:
        self.app = app
        self.keys = [key.encode() for key in keys]
        self.quota = quota
        self.allowed_origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        reservation = Reservation(self.quota)
        scope.setdefault("state", {})["reservation"] = reservation
        try:
            await self._guarded_call(scope, receive, send, reservation)
        finally:
            reservation.release()

    async def _guarded_call(self, scope: Scope, receive: Receive, send: Send, reservation: Reservation) -> None:
        try:
            headers = Headers(scope=scope)
            key = self._valid_key(headers)
            if not key:
                self._check_keyless(scope, headers)
            scope["state"]["api_key"] = key
            unread = []
            if not _is_public(scope):  # /health must answer even when requests hold all the memory
                _check_size(int(headers.get("content-length", 0)))
                unread.append(await _read_body(receive, reservation))
        except APIError as error:
            await error.response(scope["path"])(scope, receive, send)
            return

        async def replay() -> Message:
            """Gives the application the body that was read here, and then the connection's later messages."""
            return unread.pop() if unread else await receive()

        await self.app(scope, replay, send)

    def _check_keyless(self, scope: Scope, headers: Headers) -> None:
        """Raises unless a request without a valid key may go on."""
        is_public = _is_public(scope)
        if self.keys and is_public and scope["path"] != "/metrics":
            return  # these tell nothing, and a browser or a health check behind a proxy cannot send the key for them
        host = headers.get("host")
        check_origin(headers.get("origin"), host, scope["server"][1], self.allowed_origins)
        if self.keys and not is_public:  # whatever the host, since this status makes the page ask for the key
            raise APIError(401, "The API key is missing or wrong.", "invalid_api_key")
        check_host(host, self.allowed_origins)

    def _valid_key(self, headers: Headers) -> bytes:
        """OpenAI's clients send a bearer token, and Anthropic's send x-api-key or both. Either may be the right one."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token] if scheme.lower() == "bearer" else []
        offered.append(headers.get("x-api-key", ""))
        for given in offered:
            for key in self.keys:
                if hmac.compare_digest(given.encode("latin-1"), key):
                    return key
        return b""


def _is_public(scope: Scope) -> bool:
    return scope["path"] in _PUBLIC_PATHS and scope["method"] in ("GET", "HEAD")


async def _read_body(receive: Receive, reservation: Reservation) -> Message:
    """Returns the whole body as one message. The memory to parse it is reserved as it arrives."""
    reservation.reserve(_BYTES_PER_REQUEST, "The request")
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise APIError(400, "The client left.")
                chunk = message.get("body", b"")
                chunks.append(chunk)
                size += len(chunk)
                _check_size(size)
                reservation.reserve(_parsed_size(chunk), "The values in the body")
                if not message.get("more_body"):
                    return {"type": "http.request", "body": b"".join(chunks)}
    except TimeoutError:
        raise APIError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None


def _parsed_size(chunk: bytes) -> int:
    """Estimates the memory that a piece of JSON will take. Every nested value follows a comma or a bracket."""
    values = chunk.count(b",") + chunk.count(b"[") + chunk.count(b"{")
    return _BODY_COPIES * len(chunk) + _BYTES_PER_VALUE * values


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise APIError(413, f"The body is larger than {format_size(MAX_BODY_BYTES)}.")
