"""From the flags of `serve` to a running server."""

import ipaddress
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from snugfit.architectures.described import refuse_before_download
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.engine_config import EngineConfig
from snugfit.config.settings import Settings
from snugfit.engine.loading import load_engine
from snugfit.formats.layouts import Catalog
from snugfit.server.listening import Server, bind
from snugfit.server.llava import Heartbeat
from snugfit.server.origins import is_local
from snugfit.server.service import Service, ServiceConfig
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

# The other values of --quantization that vLLM takes for a format.
_FORMAT_ALIASES = {
    "modelopt": ("modelopt-fp4", "modelopt-mxfp8", "modelopt-mixed"),
    "auto-round": ("inc", "gptq", "awq"),
}


@dataclass(frozen=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    chat_template: str | None = None
    quantization: str | None = None
    enable_prefix_caching: bool = True
    shutdown_timeout: int = 60
    controller: str | None = None
    worker: str | None = None


def serve(
    model: str,
    config: EngineConfig,
    service_config: ServiceConfig,
    server_config: ServerConfig,
    announce: Callable[[str, Service], None],
) -> bool:
    """Serves until a signal comes or the engine dies, and returns whether the engine was still alive."""
    template = _read_template(server_config.chat_template) if server_config.chat_template else None
    with ExitStack() as exit_stack:
        listener = exit_stack.enter_context(bind(server_config.host, server_config.port))
        address, port = listener.getsockname()[:2]
        on_loopback = ipaddress.ip_address(address).is_loopback
        origins = service_config.allowed_origins + _own_origins(server_config, port)
        service_config = replace(service_config, on_loopback=on_loopback, allowed_origins=origins)
        if not (on_loopback or service_config.api_keys):
            log.warning("Anyone who can reach %s can use this server. --api-key limits that.", address)

        loaded = load_engine(model, config)
        exit_stack.enter_context(loaded.exit_stack)
        service = Service(loaded, service_config)
        # A broken tokenizer or template is refused now.
        for tokenizer in {served.tokenizer for served in service.models.values()}:
            if template:
                tokenizer.backend.chat_template = template
                tokenizer.render([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
        url = _local_url(address, port)

        def when_ready() -> None:
            if server_config.controller:
                heartbeat = Heartbeat(service, server_config.controller, server_config.worker or url)
                heartbeat.start()
                exit_stack.callback(heartbeat.stopping.set)
            announce(url, service)

        server = Server(service, server_config.shutdown_timeout, when_ready)
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
            server.run([listener])
        return not service.engine_loop.fatal_error


def serving_config(model: str, settings: Settings, server_config: ServerConfig) -> EngineConfig:
    if _loads_in_4bit(model, server_config.quantization):
        settings = replace(settings, load_in_4bit=True)
    config = replace(settings, serving=True).resolve()
    cache = replace(config.cache, enable_prefix_caching=server_config.enable_prefix_caching)
    return replace(config, cache=cache)


def _loads_in_4bit(model: str, quantization: str | None) -> bool:
    """Whether --quantization asks for a float checkpoint to be quantized as it loads.

    Any other value of it, or of --model-format, must agree with the checkpoint's format.
    """
    stated = str(quantization).lower().replace("_marlin", "").replace("_", "-")
    if stated in ("none", "hf", "auto"):
        return False
    refuse_before_download(model, must_run=True)
    catalog = Catalog(Checkpoint(model))
    if stated == "bitsandbytes" and not catalog.quantized:
        log.warning("--quantization bitsandbytes runs as --load-in-4bit.")
        return True
    if stated not in (catalog.format, *_FORMAT_ALIASES.get(catalog.format, ())):
        raise InputError(f"--quantization {quantization}: the checkpoint is {catalog.format}. Leave the flag out.")
    log.warning("--quantization is not needed: the checkpoint says what it is.")
    return False


def _own_origins(server_config: ServerConfig, port: int) -> list[str]:
    """The names that --host and --worker give to this server are not foreign."""
    origins = []
    if server_config.host and not is_local(server_config.host):
        origins.append(_local_url(server_config.host, port))
    worker = urlsplit(server_config.worker or "")
    if worker.hostname and not is_local(worker.hostname):
        origins.append(f"{worker.scheme}://{worker.netloc}")
    return origins


def _local_url(address: str, port: int) -> str:
    """The URL at which this machine reaches a server that is bound to that address."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def _read_template(given: str) -> str:
    """--chat-template takes the name of a file, or the template itself."""
    if "{" in given and not os.path.isfile(given):  # noqa: PTH113 (Path fails on a text too long for a name)
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"--chat-template {given}: {getattr(error, 'strerror', error)}.") from None
