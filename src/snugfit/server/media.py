"""The bytes of a request's images."""

import asyncio
import base64
import time
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from snugfit.server.guards import MAX_BODY_BYTES, Reservation
from snugfit.server.service import Service
from snugfit.utils.errors import InputError
from snugfit.utils.units import format_size

_FETCH_SECONDS = 15
_CHUNK = 2**18


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """It could lead to a host that is not allowed."""


def check_images(service: Service, count: int) -> None:
    if count:
        service.prompts.require_vision()
    if count > service.options.max_images:
        raise InputError(f"The request has {count} images, and --max-images is {service.options.max_images}.")


def decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise InputError("An image is not valid base64.") from None


async def image_at(url: str, service: Service, ticket: Reservation) -> bytes:
    if url[:5].lower() == "data:":
        return await service.read(lambda: decoded(url.partition(",")[2]))
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise ValueError("give a data URL, or a plain http or https one")
        if not {parts.hostname, parts.netloc.lower()} & {
            host.lower() for host in service.options.allowed_media_domains
        }:
            raise ValueError("its host is not in --allowed-media-domains. Send it as a data URL")
        return await asyncio.to_thread(_fetch, parts.geturl(), ticket)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"The image at {url!a:.200} is not fetched: {error}.") from None


def _fetch(url: str, ticket: Reservation) -> bytes:
    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    with urllib.request.build_opener(_NoRedirects).open(url, timeout=_FETCH_SECONDS) as response:
        while chunk := response.read1(_CHUNK):
            ticket.take(2 * len(chunk), "Its images")
            data += chunk
            if len(data) > MAX_BODY_BYTES or time.monotonic() > deadline:
                raise ValueError(f"it takes more than {format_size(MAX_BODY_BYTES)} or {_FETCH_SECONDS} seconds")
    return bytes(data)
