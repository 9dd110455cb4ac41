"""The socket, and the server's life from its first request to its last."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from snugfit.server.app import make_app
from snugfit.server.errors import APIError
from snugfit.server.service import Service
from snugfit.utils.errors import InputError

_LAST_STEP_SECONDS = 20  # for the engine's step that is running when the answers are aborted
_LOOKUP_THREADS = 256  # a name lookup cannot be interrupted, so a slow one keeps its thread past the deadline


def bind(host: str, port: int) -> socket.socket:
    """Takes the port without listening on it, so that connections are refused until the server is ready.

    This is called before the model loads, so that a port that is in use is found at once.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"--host {host} --port {port}: {getattr(error, 'strerror', error)}.") from None
    return listener


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no more connections, and finishes the answers that it has begun.

    It also ends once the engine has stopped for good, so that a supervisor can start it again.
    """

    def __init__(self, service: Service, drain_seconds: int, when_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            make_app(service),
            timeout_graceful_shutdown=drain_seconds + _LAST_STEP_SECONDS,
            timeout_keep_alive=75,
            log_level="warning",
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
        )
        super().__init__(config)
        self.engine_loop = service.engine_loop
        self.drain_seconds = drain_seconds
        self.when_ready = when_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_LOOKUP_THREADS))
        self.engine_loop.start()
        await super().startup(sockets)
        self.when_ready()

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to shut down."""
        if self.engine_loop.fatal_error:
            self.config.timeout_graceful_shutdown = _LAST_STEP_SECONDS  # there are only errors left to send
            return True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = APIError(503, "The server is shutting down.")
        asyncio.get_running_loop().call_later(self.drain_seconds, self.engine_loop.abort_all, error)
        await super().shutdown(sockets)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self.engine_loop.stop()
