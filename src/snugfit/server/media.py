"""The bytes of a request's images."""

import asyncio
import base64
import functools
import ssl

import httpx2

from snugfit.server.guards import MAX_BODY_BYTES, Reservation
from snugfit.server.service import Service
from snugfit.utils.errors import InputError
from snugfit.utils.units import format_size

_FETCH_SECONDS = 15.0  # for all the images of a request together
_CONNECTIONS_PER_REQUEST = 4
_DEFAULT_PORTS = {"http": 80, "https": 443}


async def read_images(urls: list[str], service: Service, reservation: Reservation) -> list[bytes]:
    """Returns the bytes at each data, http or https URL. Nothing is fetched unless every host is allowed."""
    check_images(service, len(urls))
    allowed_hosts = service.config.allowed_media_domains
    remote = {url: _allowed_url(url, allowed_hosts) for url in urls if url[:5].lower() != "data:"}
    images = await _fetch_all(remote, reservation) if remote else {}
    for url in urls:
        if url not in images:
            images[url] = await service.in_thread(functools.partial(_decode_data_url, url))
    return [images[url] for url in urls]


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


def _decode_data_url(url: str) -> bytes:
    return decode_base64(url.partition(",")[2])


def _allowed_url(text: str, allowed_hosts: list[str]) -> httpx2.URL:
    """The client's own parser reads the URL, so that the host that is checked is the one that is called."""
    try:
        url = httpx2.URL(text)
        host = url.host
    except (httpx2.InvalidURL, ValueError) as error:
        raise _not_fetched(text, str(error)) from None
    if url.scheme not in _DEFAULT_PORTS or url.userinfo or not 0 <= (url.port or 0) < 2**16:
        raise _not_fetched(text, "give a data URL, or a plain http or https one")
    netloc = url.netloc.decode()
    with_port = netloc if url.port else f"{netloc}:{_DEFAULT_PORTS[url.scheme]}"
    if not any(allowed.lower() in (host, netloc, with_port) for allowed in allowed_hosts):
        raise _not_fetched(text, "its host is not in --allowed-media-domains. Send it as a data URL")
    return url


async def _fetch_all(urls: dict[str, httpx2.URL], reservation: Reservation) -> dict[str, bytes]:
    """Fetches in the event loop, where a deadline can end any stage, and where a slow host holds no thread."""
    client = httpx2.AsyncClient(
        verify=_tls_context(),
        headers={"accept-encoding": "identity"},
        limits=httpx2.Limits(max_connections=_CONNECTIONS_PER_REQUEST),
        follow_redirects=False,  # one could lead to a host that is not allowed
        timeout=None,
    )
    deadline = asyncio.get_running_loop().time() + _FETCH_SECONDS
    async with client:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {
                    text: group.create_task(_fetch(client, url, deadline, reservation)) for text, url in urls.items()
                }
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return {text: task.result() for text, task in tasks.items()}


async def _fetch(client: httpx2.AsyncClient, url: httpx2.URL, deadline: float, reservation: Reservation) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout_at(deadline), client.stream("GET", url) as response:
            if not response.is_success:
                raise _not_fetched(str(url), f"its host answers with status {response.status_code}")
            async for chunk in response.aiter_raw():  # raw, since a compressed body could unpack to any size
                reservation.reserve(2 * len(chunk), "Its images")  # the buffer, and its copy as bytes
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise _not_fetched(str(url), f"it is larger than {format_size(MAX_BODY_BYTES)}")
    except TimeoutError:
        raise _not_fetched(str(url), f"the images of a request must arrive within {_FETCH_SECONDS:g} seconds") from None
    except (httpx2.HTTPError, OSError) as error:
        raise _not_fetched(str(url), str(error) or type(error).__name__) from None
    return bytes(data)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Reading the system's certificates is slow, so it is done once."""
    return ssl.create_default_context()


def _not_fetched(url: str, reason: str) -> InputError:
    return InputError(f"The image at {url!a:.200} is not fetched: {reason.rstrip('.'):.200}.")
