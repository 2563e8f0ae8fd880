"""Load control: limits on buffered request bodies, and separate thread pools by request size."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple

from starlette.requests import ClientDisconnect, Request

from hoplite.server.connections import MAX_CONNECTIONS
from hoplite.server.protocol import JSON_LENGTH_HEADER, RequestError, check_body_prefix
from hoplite_core.images.batch import SMALL_BATCH_IMAGES

MAX_BODY_BYTES = 256 * 2**20
MAX_BUFFERED_BYTES = 2**30
MAX_REQUESTS = 1024
BODY_TIMEOUT_S = 120
_PREFIX_BYTES = 2**16  # the declared shape is checked once this much of a body has arrived

SizeClass = Literal["small", "medium", "large"]


class _SizeLimits(NamedTuple):
    image_count: int
    pixel_count: int
    json_bytes: int


_SIZE_LIMITS: dict[SizeClass, _SizeLimits] = {
    "small": _SizeLimits(image_count=SMALL_BATCH_IMAGES, pixel_count=2**24, json_bytes=2**23),
    "medium": _SizeLimits(image_count=256, pixel_count=2**28, json_bytes=2**25),
}


class RequestLimiter:
    """A reader of request bodies with per-body and total size limits. Use only on the event loop's thread."""

    def __init__(self, max_connections: int = MAX_CONNECTIONS) -> None:
        # The remaining connections are reserved for health checks and 503 responses.
        self._max_requests = min(MAX_REQUESTS, max_connections * 3 // 4)
        self._request_count = 0
        self._buffered_bytes = 0

    @asynccontextmanager
    async def read_body(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the body of `request`, which counts against the limits until the block exits.

        Raises:
            RequestError: The body is compressed, too large or too slow, or the server is overloaded.
        """
        encoding = request.headers.get("content-encoding", "identity")
        if encoding != "identity":
            raise RequestError(f"Content-Encoding {encoding[:64]!r} is not supported. Send the body uncompressed.", 415)
        body_bytes = 0
        chunks = []
        self._request_count += 1
        try:
            self._check_limits(int(request.headers.get("content-length", 0)))
            try:
                async with asyncio.timeout(BODY_TIMEOUT_S):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        body_bytes += len(chunk)
                        self._buffered_bytes += len(chunk)
                        self._check_limits(body_bytes)
                        if body_bytes - len(chunk) < _PREFIX_BYTES <= body_bytes:
                            check_body_prefix(b"".join(chunks)[:_PREFIX_BYTES], request.headers.get(JSON_LENGTH_HEADER))
            except TimeoutError, ClientDisconnect:
                raise RequestError(f"The complete body did not arrive within {BODY_TIMEOUT_S} s.", 408) from None
            body = b"".join(chunks)
            chunks.clear()  # release the second copy
            yield body
        finally:
            self._request_count -= 1
            self._buffered_bytes -= body_bytes

    def _check_limits(self, body_bytes: int) -> None:
        if body_bytes > MAX_BODY_BYTES:
            raise RequestError(f"The body exceeds the limit of {MAX_BODY_BYTES >> 20} MiB. Send fewer images.", 413)
        if self._request_count > self._max_requests or self._buffered_bytes > MAX_BUFFERED_BYTES:
            raise RequestError("Too many requests are pending. Retry later.", 503)


class WorkerPools:
    """One thread pool per size class, so that a request never queues behind much larger ones."""

    def __init__(self) -> None:
        thread_count = min(max(os.process_cpu_count() or 1, 2), 8)
        self._pools = {size_class: ThreadPoolExecutor(thread_count) for size_class in (*_SIZE_LIMITS, "large")}

    async def run_in_pool[T](self, size_class: SizeClass, function: Callable[[], T]) -> T:
        """Call `function` in the pool for `size_class` and return its result."""
        return await asyncio.wrap_future(self._pools[size_class].submit(function))


def get_size_class(*, image_count: int = 0, pixel_count: int = 0, json_bytes: int = 0) -> SizeClass:
    """Return the smallest size class whose limits admit `image_count`, `pixel_count` and `json_bytes`."""
    for size_class, limits in _SIZE_LIMITS.items():
        if image_count <= limits.image_count and pixel_count <= limits.pixel_count and json_bytes <= limits.json_bytes:
            return size_class
    return "large"
