"""Which sites may use a server that listens on loopback.

Any page in the user's browser can reach such a server. The Origin header gives a foreign page away. A page whose name
has been pointed at 127.0.0.1 (DNS rebinding) is no longer foreign to the browser, and the Host header gives it away.
"""

import ipaddress
from urllib.parse import urlsplit

from snugfit.server.errors import APIError


def check_host(host: str | None, allowed_origins: list[str]) -> None:
    """Any port will do, since a tunnel or a proxy has its own. A request without a Host is no browser's."""
    if host is None or "*" in allowed_origins:
        return
    name, _ = _name_and_port(f"//{host}")
    allowed_names = [_name_and_port(origin)[0] for origin in allowed_origins]
    if not name or not (is_local(name) or name in allowed_names):
        raise _refusal(f"The host {host!a:.200} is not this machine.", "the URL that you use, without its path")


def check_origin(origin: str | None, host: str | None, port: int, allowed_origins: list[str]) -> None:
    """The server's own page passes. Another port of localhost is another program's, and `null` can be any page."""
    if origin is None or origin in allowed_origins or "*" in allowed_origins:
        return
    if origin in (f"http://{host}", f"https://{host}"):
        return
    origin_name, origin_port = _name_and_port(origin)
    if not (is_local(origin_name) and origin_port == port):
        raise _refusal(f"A page at {origin!a:.200} may not use this server.", "that origin")


def is_local(name: str) -> bool:
    """Whether the name means this machine, whatever DNS says. It is never looked up."""
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.removesuffix(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _name_and_port(url: str) -> tuple[str, int | None]:
    """The name is empty if the URL is malformed."""
    try:
        parts = urlsplit(url)
        if parts.username is not None or parts.path:
            return "", None
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def _refusal(cause: str, value: str) -> APIError:
    advice = f"To allow it, start the server with --allowed-origins and {value}. Or use --api-key, and send the key."
    return APIError(403, f"{cause} {advice}", "origin_not_allowed")
