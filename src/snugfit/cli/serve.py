"""Serve a model with OpenAI's API, a chat page and the LLaVA worker protocol."""

import json
import logging
import os
import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from snugfit.cli.failed import add_allow_failed, refuse_failed
from snugfit.cli.memory import add_lora_arguments, add_memory_arguments, take_fields, take_memory_options
from snugfit.cli.terminal import is_first_rank, print_json, show
from snugfit.config.settings import Settings
from snugfit.utils.errors import InputError, require_min

log = logging.getLogger(__name__)

# Flags of vLLM and LLaVA. Those that are not needed give a note, and the unsupported ones an error.
_NOT_NEEDED = {
    "trust_remote_code": "the engine runs only architectures that it knows",
    "enable_auto_tool_choice": "tool calls are always read",
    "tool_call_parser": "the form of a call comes from the chat template",
    "reasoning_parser": "the form of reasoning comes from the chat template",
    "multi_modal": "the checkpoint says whether it takes images",
    "use_flash_attn": "snugfit has its own attention",
    "disable_log_requests": "requests are never logged",
    "enable_lora": "--lora-modules is enough",
    "max_lora_rank": "each adapter takes the memory of its own rank",
    "max_loras": "any of the adapters may share a batch",
    "max_cpu_loras": "all adapters stay loaded",
}
_UNSUPPORTED = {
    "limit_mm_per_prompt": "Use --max-images.",
    "generation_config": "Requests may give their own sampling options.",
    "model_base": "Give a PEFT adapter its base with --base-model.",
}
_WITH_VALUES = ("tool_call_parser", "reasoning_parser", "max_lora_rank", "max_loras", "max_cpu_loras", *_UNSUPPORTED)
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")

EXAMPLES = """
snugfit serve out --port 8000
snugfit serve LLAVA --gpu-memory 22,22 --controller http://localhost:10000
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", "--model-path", dest="named_model", metavar="MODEL", help="in place of the first argument")
    add("--host", "--server-name", help="default: 127.0.0.1")
    add("--port", "--server-port", type=int, help="default: 8000; 0 takes a free one")
    add("--api-key", "--api-keys", dest="api_keys", action="append", metavar="KEY", help="or SNUGFIT_API_KEY")
    add("--served-model-name", "--model-name", dest="names", action="extend", nargs="+", metavar="NAME")
    add("--chat-template", metavar="FILE", help="or the template itself")
    add("--quantization", "-q", "--model-format", metavar="FORMAT", help="checked against the checkpoint")
    add("--seed", type=int, metavar="N", help="for requests that give none")
    add("--allowed-media-domains", action="extend", nargs="+", metavar="HOST", help="hosts to fetch images from")
    add(
        "--allowed-origins", action="extend", nargs="+", metavar="ORIGIN", help="of other sites, or of a proxy in front"
    )
    add("--max-images", type=int, metavar="N", help="in one request (default: 16)")
    add("--max-queue", type=int, metavar="N", help="sequences that may wait (default: 1024)")
    add("--enable-prefix-caching", action=BooleanOptionalAction, help="on by default")
    add("--shutdown-timeout", type=int, metavar="SECONDS", help="for running requests after SIGTERM (default: 60)")
    add("--controller", "--controller-address", metavar="URL", help="LLaVA's controller, to register with")
    add("--worker", "--worker-address", metavar="URL", help="at which the controller reaches this server")
    add("--no-register", action="store_true", help="answer as a LLaVA worker without a controller")
    add("--limit-model-concurrency", dest="max_num_seqs", type=int, help=SUPPRESS)
    for name in _NOT_NEEDED | _UNSUPPORTED:
        add(_flag(name), help=SUPPRESS, action="store" if name in _WITH_VALUES else "store_true")
    add_allow_failed(parser)
    add_lora_arguments(parser)
    add_memory_arguments(parser)


def execute(options: dict[str, Any], as_json: bool) -> int:
    from snugfit.engine.loading import load_engine
    from snugfit.server.service import Service, ServiceConfig
    from snugfit.server.starting import ServerConfig, serve, serving_config

    model = _take_model(options)
    settings = Settings(**take_memory_options(options))
    _check_peer_flags(options)
    require_min(
        0,
        max_images=options.get("max_images"),
        max_queue=options.get("max_queue"),
        shutdown_timeout=options.get("shutdown_timeout"),
    )
    _resolve_api_keys(options)
    _resolve_origins(options)
    is_worker = _resolve_llava_worker(options)
    refuse_failed(model, options)
    # LLaVA's page chooses the conversation template by this name.
    options.setdefault("names", [Path(model).absolute().name if is_worker else model])
    server_config = ServerConfig(**take_fields(options, ServerConfig))
    config = serving_config(model, settings, server_config)
    for name, _ in config.lora_modules:
        if name in options["names"]:
            raise InputError(f"--lora-modules {name}: that is the model's own name.")
    if not is_first_rank():
        load_engine(model, config)  # it runs the worker loop, and exits with the first rank

    def announce(url: str, service: Service) -> None:
        if as_json:
            print_json({"url": url, "model": service.name, "max_model_len": service.plan.max_model_len})
        else:
            show(f"Serving {service.name} at {url}, with a context of {service.plan.max_model_len:,} tokens.")

    engine_survived = serve(model, config, ServiceConfig(**options), server_config, announce)
    return 0 if engine_survived else 1


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _take_model(options: dict[str, Any]) -> str:
    given = {options.pop("model", None), options.pop("named_model", None)} - {None}
    if len(given) != 1:
        raise InputError("Give one MODEL, as the first argument or with --model.")
    return given.pop()


def _check_peer_flags(options: dict[str, Any]) -> None:
    """Takes the flags that are not needed out of `options`, and refuses the unsupported ones."""
    for name, reason in _NOT_NEEDED.items():
        if options.pop(name, None) is not None:
            log.warning("%s is not needed: %s.", _flag(name), reason)
    for name, advice in _UNSUPPORTED.items():
        if name in options:
            raise InputError(f"{_flag(name)} is not supported. {advice}")


def _resolve_api_keys(options: dict[str, Any]) -> None:
    key = os.environ.get("SNUGFIT_API_KEY") or os.environ.get("VLLM_API_KEY")
    if key:
        options.setdefault("api_keys", [key])
    if "" in options.get("api_keys", ()):
        raise InputError("--api-key is empty.")


def _resolve_origins(options: dict[str, Any]) -> None:
    """Each value of --allowed-origins is one origin, or a JSON list of them as vLLM takes it."""
    origins: list[object] = []
    for value in options.get("allowed_origins", ()):
        try:
            origins += json.loads(value) if value.lstrip().startswith("[") else [value]
        except ValueError:
            raise InputError(f"--allowed-origins {value}: this is not a JSON list.") from None
    options["allowed_origins"] = [_as_browsers_send(origin) for origin in origins]


def _as_browsers_send(given: object) -> str:
    """An origin in lower case, without a last slash or its scheme's default port."""
    origin = str(given).lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise InputError(f"--allowed-origins {given}: give a scheme and a host, such as http://localhost:3000, or *.")
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)


def _resolve_llava_worker(options: dict[str, Any]) -> bool:
    """Checks the flags of a LLaVA worker, and returns whether any was given. --worker also sets the default port."""
    is_worker = any(name in options for name in ("controller", "worker", "no_register"))
    for name in ("controller", "worker"):
        if name not in options:
            continue
        try:
            url = urlsplit(options[name])
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError
            if name == "worker" and url.port:  # reading a bad port raises ValueError too
                options.setdefault("port", url.port)
        except ValueError:
            raise InputError(f"--{name} {options[name]}: give a URL such as http://localhost:21001.") from None
    if options.pop("no_register", False):
        options.pop("controller", None)
    elif is_worker and "controller" not in options:
        raise InputError("--worker needs --controller, or --no-register.")
    if "controller" in options and "api_keys" in options:
        raise InputError("--api-key cannot go with --controller: LLaVA's controller and page send no key.")
    return is_worker
