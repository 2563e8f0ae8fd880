"""Listening sockets and authentication for all of Hoplite's HTTP servers."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING

import urllib3

from hoplite_core.errors import HopliteError, UsageError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

MIN_SECRET_LENGTH = 12
_PROXY_HEADER_PREFIXES = (
    "forwarded",
    "x-forwarded",
    "x-original-",
    "x-real-ip",
    "x-client-ip",
    "x-envoy-",
    "true-client-ip",
    "cf-connecting-ip",
    "via",
)


def check_host(host: str) -> str:
    """Return `host` as a normalized IP address. The only accepted host name is `localhost`."""
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise UsageError(
            f"The host {host!r} is not an IP address. Use an address of this machine, or 0.0.0.0 for all interfaces."
        ) from None


def check_secret(host: str, secret: str | None, kind: str, variable: str) -> None:
    """Raise `HopliteError` if `secret` is weak, or is unset while `host` is not loopback.

    The message calls the secret `kind`, and names `variable` as its source.
    """
    if not secret and not ipaddress.ip_address(host).is_loopback:
        raise HopliteError(f"The non-loopback host {host} requires a {kind}. Set {variable}, or use 127.0.0.1.")
    if secret and not (len(secret) >= MIN_SECRET_LENGTH and secret.isascii() and secret.isprintable()):
        raise HopliteError(f"{variable} must have {MIN_SECRET_LENGTH} or more printable ASCII characters.")


def format_server_url(host: str, port: int, *, public: bool = False) -> str:
    """Return the URL of a server bound to `host`: for local clients or, with `public`, for other machines."""
    ip = ipaddress.ip_address(host)
    if ip.is_unspecified:
        if public:
            return f"http://{socket.gethostname()}:{port}"
        host = "127.0.0.1" if ip.version == 4 else "::1"
    return f"http://[{host}]:{port}" if ip.version == 6 else f"http://{host}:{port}"


def create_listener(
    service_name: str, host: str, port: int, hint: str = "change [up] in hoplite.toml"
) -> socket.socket:
    """Create a listening TCP socket. If that fails, the error names `service_name` and ends with `hint`."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise HopliteError(
            f"{service_name} cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}. "
            f"Stop the process that uses the port, or {hint}."
        ) from None
    # asyncio does not set this on a socket that it did not create, and Nagle's algorithm delays responses by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_local_request(headers: Mapping[str, str]) -> bool:
    """Return whether `headers` name a loopback host, are same-origin, and include no proxy header.

    This blocks cross-site requests and DNS rebinding. It also blocks a reverse proxy, which connects from loopback and
    often rewrites `Host` to the upstream address.
    """
    if any(name.lower().startswith(_PROXY_HEADER_PREFIXES) for name in headers):
        return False
    host = headers.get("host", "")
    return _is_loopback(host) and headers.get("origin", f"http://{host}") == f"http://{host}"


@lru_cache(maxsize=16)
def _is_loopback(host: str) -> bool:
    try:
        name = urllib3.util.parse_url(f"//{host}").host or ""
        return name == "localhost" or ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class AuthMiddleware:
    """ASGI middleware that requires credentials, or a local client if there are none."""

    app: ASGIApp
    scheme: str  # of the Authorization header
    credentials: str | None
    create_error_response: Callable[[HTTPStatus], ASGIApp]  # for UNAUTHORIZED and FORBIDDEN
    is_public_path: Callable[[str], bool]  # exempt from `credentials` and `reject_http_1_0`
    # nginx's `proxy_pass` can add no header at all, and is then recognizable only by its HTTP version.
    reject_http_1_0: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = None if scope["type"] == "lifespan" else self._get_error_status(scope)
        app = self.app if status is None else self.create_error_response(status)
        await app(scope, receive, send)

    def _get_error_status(self, scope: Scope) -> HTTPStatus | None:
        from starlette.datastructures import Headers

        headers = Headers(scope=scope)
        is_public = self.is_public_path(scope["path"])
        if not self.credentials:
            may_be_proxied = self.reject_http_1_0 and scope["http_version"] == "1.0" and not is_public
            return HTTPStatus.FORBIDDEN if may_be_proxied or not is_local_request(headers) else None
        if is_public:
            return None
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        is_valid = secrets.compare_digest(credentials.encode("latin-1"), self.credentials.encode())
        return None if is_valid and scheme.lower() == self.scheme.lower() else HTTPStatus.UNAUTHORIZED
