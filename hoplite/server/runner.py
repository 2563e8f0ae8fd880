"""Assembly of the server, and its lifecycle under uvicorn."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from hoplite.server.app import add_token_auth, create_app
from hoplite.server.connections import Connection, accept_connections, reserve_connections
from hoplite.server.model_repository import BackgroundUpdater, ModelRepository
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.inference.session import Device, SessionConfig
from hoplite_core.errors import HopliteError
from hoplite_core.utils.http import create_listener, format_server_url

_KEEP_ALIVE_TIMEOUT_S = 75  # longer than the idle timeout of load balancers, so that they close connections first
_SHUTDOWN_TIMEOUT_S = 20


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The options of `hoplite serve`.

    Attributes:
        names: The hoplites to serve. Empty serves all that are installed.
        host: The IP address to listen on.
        port: The port, or 0 for any free one.
        token: The bearer token. Without one, only local clients are accepted.
        certificate: A PEM file with the certificate chain and the private key, which enables HTTPS.
        include_scores: Whether responses may have confidences, logits and detector scores.
        pull_interval_s: The time between pulls, or None to never pull.
        allow_withdrawn: Whether to serve a withdrawn release if no other is installed.
        device: The device to run the models on.
        threads: The number of threads for each request, or None for one per core.
        as_child: Whether to stop at any input on stdin, or when it closes.
    """

    names: Sequence[str]
    host: str
    port: int
    token: str | None = field(repr=False)
    certificate: Path | None
    include_scores: bool
    pull_interval_s: float | None
    allow_withdrawn: bool
    device: Device
    threads: int | None
    as_child: bool


def run_server(store: ClientStore, config: ServerConfig, on_ready: Callable[[str, Mapping[str, int]], None]) -> None:
    """Serve the hoplites in `store` until SIGINT or SIGTERM.

    `on_ready` is called once the models are loaded, with the server's URL and each hoplite's release number.

    Raises:
        HopliteError: The port is in use, the certificate is invalid, or there is no model to serve.
    """
    session_config = SessionConfig(config.device, config.threads, concurrent_calls=True)
    repository = ModelRepository(
        store, config.names, allow_withdrawn=config.allow_withdrawn, session_config=session_config
    )
    # A workspace's own store is updated by publishing, so it needs no pulls.
    updater = BackgroundUpdater(repository, config.pull_interval_s if store == ClientStore.from_path() else None)
    max_connections = reserve_connections()
    app = create_app(repository, updater, include_scores=config.include_scores, max_connections=max_connections)
    with _HttpServer(add_token_auth(app, config.token), config, max_connections) as server, updater.run_in_background():
        on_ready(server.url, {name: model.manifest.release for name, model in repository.models.items()})
        server.serve_forever(as_child=config.as_child)


class _HttpServer:
    """uvicorn with a socket that is bound on construction, so that a port conflict raises `HopliteError`."""

    def __init__(self, app: ASGIApp, config: ServerConfig, max_connections: int) -> None:
        uvicorn_config = uvicorn.Config(
            app,
            ssl_certfile=config.certificate,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        try:
            uvicorn_config.load()
        except OSError as error:
            raise HopliteError(
                f"--certificate {config.certificate} must contain a PEM certificate and its private key: {error}"
            ) from None
        self._listener = create_listener("The server", config.host, config.port, "pass another --port")
        self._server = _ConnectionLimitingServer(uvicorn_config, self._listener, max_connections)
        self.url = format_server_url(config.host, self._listener.getsockname()[1])
        if config.certificate:
            self.url = self.url.replace("http", "https", 1)

    def __enter__(self) -> Self:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> bool:
        self._listener.close()
        return exception_type is KeyboardInterrupt

    def serve_forever(self, *, as_child: bool) -> None:
        """Serve until stopped. Requests in progress are completed before this returns."""
        if as_child:
            with suppress(AttributeError, OSError):  # Ctrl-C in the parent's terminal must not stop the server
                os.setsid()
            Thread(target=self._stop_on_stdin, daemon=True).start()
        self._server.run(sockets=[])

    def _stop_on_stdin(self) -> None:
        with suppress(OSError):
            os.read(0, 1)  # EOF or any byte, because the parent's other children may hold the pipe open
        self._server.should_exit = True


class _ConnectionLimitingServer(uvicorn.Server):
    """A uvicorn server that uses `accept_connections` instead of asyncio's accept loop."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, max_connections: int) -> None:
        super().__init__(config)
        self._listener = listener
        self._max_connections = max_connections

    async def main_loop(self) -> None:
        self._listener.listen(self.config.backlog)
        create_connection = partial(Connection, config=self.config, server_state=self.server_state, app_state={})
        async with asyncio.TaskGroup() as tasks:
            acceptor = tasks.create_task(
                accept_connections(self._listener, self.config.ssl, self._max_connections, create_connection)
            )
            await super().main_loop()
            acceptor.cancel()
        self._listener.close()
