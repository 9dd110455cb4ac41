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
_CHUNK_BYTES = 2**18


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Follows no redirect, since one could lead to a host that is not allowed."""


def check_images(service: Service, count: int) -> None:
    if count:
        service.processor.require_vision()
    max_images = service.config.max_images
    if count > max_images:
        raise InputError(f"The request has {count} images, and --max-images is {max_images}.")


def decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise InputError("An image is not valid base64.") from None


async def image_at(url: str, service: Service, reservation: Reservation) -> bytes:
    if url[:5].lower() == "data:":
        return await service.in_thread(lambda: decode_base64(url.partition(",")[2]))
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise ValueError("give a data URL, or a plain http or https one")
        allowed_hosts = {host.lower() for host in service.config.allowed_media_domains}
        if parts.hostname not in allowed_hosts and parts.netloc.lower() not in allowed_hosts:
            raise ValueError("its host is not in --allowed-media-domains. Send it as a data URL")
        return await asyncio.to_thread(_fetch, parts.geturl(), reservation)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"The image at {url!a:.200} is not fetched: {error}.") from None


def _fetch(url: str, reservation: Reservation) -> bytes:
    data = bytearray()
    deadline = time.monotonic() + _FETCH_SECONDS
    opener = urllib.request.build_opener(_NoRedirects)
    with opener.open(url, timeout=_FETCH_SECONDS) as response:
        while chunk := response.read1(_CHUNK_BYTES):
            reservation.reserve(2 * len(chunk), "Its images")  # the buffer, and its copy as bytes
            data += chunk
            if len(data) > MAX_BODY_BYTES or time.monotonic() > deadline:
                raise ValueError(f"it takes more than {format_size(MAX_BODY_BYTES)} or {_FETCH_SECONDS} seconds")
    return bytes(data)
