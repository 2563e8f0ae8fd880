"""Connection management: a limit derived from the descriptor limit, eviction of idle connections, header timeouts."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from hoplite.server.protocol import RequestError

MAX_CONNECTIONS = 4096
MAX_HEADER_BYTES = 2**20
HEADER_TIMEOUT_S = 30
_RESERVED_DESCRIPTORS = 128  # for pulls, packages and the event loop
_ACCEPT_BACKOFF_S = 0.1


def reserve_connections() -> int:
    """Raise the soft descriptor limit towards `MAX_CONNECTIONS`, and return the resulting connection limit."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    required = MAX_CONNECTIONS + _RESERVED_DESCRIPTORS
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < 0:  # unlimited
        return MAX_CONNECTIONS
    target_limit = required if hard_limit < 0 else min(required, hard_limit)
    if soft_limit < target_limit:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))
            soft_limit = target_limit
    return min(MAX_CONNECTIONS, max(soft_limit - _RESERVED_DESCRIPTORS, soft_limit // 2))


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a timeout and a size limit for request headers, which uvicorn lacks."""

    def __init__(self, open_connections: dict[Connection, None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._open_connections = open_connections
        self._setup_task: asyncio.Task[None] | None = None
        self._header_timer: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = None  # None unless headers are being read

    @property
    def is_idle(self) -> bool:
        """Whether the connection is waiting for the client to send a request or to read a response."""
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def attach_socket(self, client: socket.socket, tls_context: SSLContext | None) -> None:
        """Register the connection and attach it to the accepted socket `client`, in the background."""

        async def create_transport() -> None:
            timeout_s = HEADER_TIMEOUT_S if tls_context else None
            with suppress(OSError):
                await self.loop.connect_accepted_socket(
                    lambda: self, client, ssl=tls_context, ssl_handshake_timeout=timeout_s
                )

        def clean_up_failed_setup(_: object) -> None:
            if self.transport is None:
                self._open_connections.pop(self, None)

        self._open_connections[self] = None
        self._setup_task = self.loop.create_task(create_transport())
        self._setup_task.add_done_callback(clean_up_failed_setup)

    def abort(self, error: RequestError) -> None:
        """Close the connection immediately. If the client has had no response yet, send `error` first."""
        self._open_connections.pop(self, None)
        if self.transport is None:
            assert self._setup_task
            self._setup_task.cancel()
            return
        if self.cycle is None and not self.transport.is_closing():
            response = error.to_response()
            headers = (b"%b: %b\r\n" % header for header in (*response.raw_headers, (b"connection", b"close")))
            self.transport.write(b"".join([STATUS_LINE[error.status], *headers, b"\r\n", response.body]))
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.pop(self, None)
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.abort(
                    RequestError(f"The request's headers exceed the limit of {MAX_HEADER_BYTES >> 20} MiB.", 431)
                )
        if self.cycle is None or self.cycle.response_complete:  # any byte cancels uvicorn's keep-alive timer
            self._start_header_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._cancel_header_timer()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self in self._open_connections:
            self._open_connections[self] = self._open_connections.pop(self)  # mark as most recently used

    def _start_header_timer(self) -> None:
        if not self._header_timer:
            error = RequestError(f"The request's headers did not arrive within {HEADER_TIMEOUT_S} s.", 408)
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_S, self.abort, error)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


async def accept_connections(
    listener: socket.socket,
    tls_context: SSLContext | None,
    max_connections: int,
    create_connection: Callable[[dict[Connection, None]], Connection],
) -> None:
    """Accept until cancelled. At `max_connections`, each new connection replaces the one that has been idle longest.

    asyncio's own server accepts a whole backlog at once, and hides a connection until its TLS handshake ends.
    """
    loop = asyncio.get_running_loop()
    open_connections: dict[Connection, None] = {}  # least recently used first
    listener.setblocking(False)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
        except OSError:  # the client has disconnected, or the system is out of descriptors
            await asyncio.sleep(_ACCEPT_BACKOFF_S)
            continue
        create_connection(open_connections).attach_socket(client, tls_context)
        await asyncio.sleep(0)  # the transport takes over the socket, and aborted ones release theirs
        if len(open_connections) > max_connections:
            error = RequestError(f"The server is at its limit of {max_connections:,} connections. Retry later.", 503)
            if evicted := next((connection for connection in open_connections if connection.is_idle), None):
                evicted.abort(error)
