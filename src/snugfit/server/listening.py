"""The socket, and the server's life from its first request to its last."""

import socket
from collections.abc import Callable

import uvicorn

from snugfit.errors import InputError
from snugfit.server.app import make_app
from snugfit.server.service import Service


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port is found at once. Connections are refused until it is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"--host {host} --port {port}: {getattr(error, 'strerror', error)}.") from None
    return listener


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no more connections, and finishes the answers that it has begun."""

    def __init__(self, service: Service, drain_seconds: int, when_ready: Callable[[], None]) -> None:
        quiet = {"log_level": "warning", "access_log": False, "server_header": False, "lifespan": "off", "ws": "none"}
        app = make_app(service)
        super().__init__(uvicorn.Config(app, timeout_graceful_shutdown=drain_seconds, timeout_keep_alive=75, **quiet))  # type: ignore[arg-type]
        self.service, self.when_ready = service, when_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.runner.start()
        await super().startup(sockets)
        self.when_ready()

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self.service.runner.stop()
