"""A connection that does not complete a request's headers is closed."""

import asyncio
import re
import socket
from contextlib import suppress
from functools import partial

import pytest
import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from hoplite.server import connections

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def respond_after_header_timeout(scope, receive, send):
    await asyncio.sleep(2 * connections.HEADER_TIMEOUT_S)
    await Response()(scope, receive, send)


async def exchange_messages(messages):
    """Send each of `messages` after the previous response, and return the statuses received before disconnection."""
    config = uvicorn.Config(respond_after_header_timeout, log_config=None, timeout_keep_alive=600, ws="none")
    create_connection = partial(connections.Connection, config=config, server_state=ServerState(), app_state={})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        acceptor = asyncio.create_task(connections.accept_connections(listener, None, 8, create_connection))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        received = b""
        async with asyncio.timeout(30):
            for message in messages:
                writer.write(message)
                received += await reader.read(1000)
            with suppress(ConnectionResetError):
                received += await reader.read()
        writer.close()
        acceptor.cancel()
        await asyncio.wait([acceptor])
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", received)]


@pytest.mark.parametrize(
    ("messages", "expected_statuses"),
    [
        pytest.param([b""], [408], id="silent"),
        pytest.param([REQUEST[:20]], [408], id="partial-headers"),
        pytest.param([REQUEST, REQUEST[:20]], [200], id="partial-second-request"),
        pytest.param([REQUEST, b"\r\n"], [200], id="blank-line"),
        pytest.param([REQUEST[:-2] + b"Cookie: " + b"x" * 200], [431], id="oversized-headers"),
    ],
)
def test_connection_closes_without_complete_headers(monkeypatch, messages, expected_statuses):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 0.2)
    monkeypatch.setattr(connections, "MAX_HEADER_BYTES", 100)
    assert asyncio.run(exchange_messages(messages)) == expected_statuses
