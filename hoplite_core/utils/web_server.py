"""ASGI applications that run in a child process, restricted to local clients or protected by a password."""

import os
import pkgutil
import secrets
import socket
import sys
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import urllib3

from hoplite_core.errors import HopliteError
from hoplite_core.utils import environment, processes
from hoplite_core.utils.filesystem import exists, write_atomically
from hoplite_core.utils.http import AuthMiddleware, check_secret, create_listener, format_server_url

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

USERNAME = "hoplite"
PASSWORD_VARIABLE = "HOPLITE_PASSWORD"


def check_password(host: str) -> None:
    check_secret(host, os.environ.get(PASSWORD_VARIABLE), "password", PASSWORD_VARIABLE)


def get_or_create_password(password_file: Path) -> str:
    """Return HOPLITE_PASSWORD if it is set, or else the password in `password_file`, which is generated if absent."""
    if password := os.environ.get(PASSWORD_VARIABLE):
        return password
    if not exists(password_file):
        write_atomically(password_file, f"{secrets.token_hex(16)}\n".encode(), private=True)
    password = password_file.read_text(encoding="utf-8", errors="replace").strip()
    if not password:
        raise HopliteError(f"{password_file} is empty. Delete the file to generate a new password.")
    check_secret("127.0.0.1", password, "password", str(password_file))
    return password


@dataclass(frozen=True)
class WebServer:
    """A server process that `spawn_web_server` started."""

    name: str
    url: str
    process: processes.Process
    log_path: Path

    def wait_until_ready(self) -> None:
        """Block until the server responds. The request waits in the listen backlog, and is reset if the server dies."""
        try:
            urllib3.request("OPTIONS", self.url, timeout=processes.STARTUP_TIMEOUT_S, retries=False)
        except urllib3.exceptions.HTTPError:
            raise processes.build_startup_error(self.name, self.log_path) from None


@contextmanager
def spawn_web_server(
    name: str, factory: str, host: str, port: int, log_path: Path, variables: Mapping[str, str], working_directory: Path
) -> Iterator[WebServer]:
    """Serve the ASGI application that `factory`, a `module:function`, returns. Port 0 selects any free port."""
    environment.bypass_proxies(host)
    processes.rotate_log(log_path)
    working_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with create_listener(name, host, port) as listener:
            url = format_server_url(host, listener.getsockname()[1])
            process = stack.enter_context(
                processes.spawn_python_module(
                    [__name__, factory, str(listener.fileno())],
                    log_path,
                    pass_fds=[listener.fileno()],
                    env={**os.environ, **variables},
                    cwd=working_directory,
                )
            )
        yield WebServer(name, url, process, log_path)


def protect_app(
    app: ASGIApp, is_route_enabled: Callable[[str, str], bool], *, app_checks_password: bool = False
) -> ASGIApp:
    """Protect `app` with HOPLITE_PASSWORD, and disable each method and path for which `is_route_enabled` is false.

    With `app_checks_password`, authentication is left to `app`.
    """
    from starlette.responses import PlainTextResponse

    def create_error_response(status: HTTPStatus) -> ASGIApp:
        if status == HTTPStatus.UNAUTHORIZED:
            return PlainTextResponse(
                "Authentication is required.", status, {"WWW-Authenticate": 'Basic realm="Hoplite"'}
            )
        return PlainTextResponse(f"Forwarded, cross-origin and non-loopback requests need {PASSWORD_VARIABLE}.", status)

    async def filter_routes(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_route_enabled(scope.get("method", "GET"), scope["path"]):
            await app(scope, receive, send)
        else:
            await PlainTextResponse("Hoplite has disabled this route.", HTTPStatus.FORBIDDEN)(scope, receive, send)

    password = os.environ.get(PASSWORD_VARIABLE)
    return AuthMiddleware(
        filter_routes,
        scheme="Basic",
        credentials=b64encode(f"{USERNAME}:{password}".encode()).decode() if password else None,
        create_error_response=create_error_response,
        is_public_path=lambda _: app_checks_password,
    )


def main(factory: str, descriptor: str) -> None:
    """Serve the application of `factory` on the inherited socket with the file descriptor `descriptor`."""
    import uvicorn

    environment.disable_provider_telemetry()
    config = uvicorn.Config(pkgutil.resolve_name(factory)(), log_level="error", proxy_headers=False)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
