"""A read-only bucket behind a web server or a CDN."""

from collections.abc import Iterator
from http import HTTPStatus

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from hoplite_core.errors import AccessDeniedError, BucketError
from hoplite_core.storage.base import CHUNK_BYTES, Bucket, BucketAddress

_CONNECT_TIMEOUT_S = 4
_READ_TIMEOUT_S = 30
# Retry-After is capped: a server may ask for hours, and the consumer's store stays locked during the backoff.
_RETRY = Retry(2, status_forcelist=(429, 502, 503, 504), backoff_factor=0.25, retry_after_max=10, raise_on_status=False)


class HttpBucket(Bucket):
    """A bucket whose objects are fetched with GET requests below a base URL."""

    def __init__(self, address: BucketAddress) -> None:
        self.address = address
        self._session = requests.Session()
        self._session.headers["User-Agent"] = "hoplite"
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=_RETRY))

    def iter_chunks(self, path: str) -> Iterator[bytes]:
        url = f"{self.address.url.rstrip('/')}/{path}"
        try:
            with self._session.get(url, stream=True, timeout=(_CONNECT_TIMEOUT_S, _READ_TIMEOUT_S)) as response:
                if not response.ok:
                    raise self._make_status_error(path, response.status_code)
                yield from response.iter_content(CHUNK_BYTES)
        except requests.exceptions.SSLError as error:
            raise BucketError(
                f"TLS verification failed for the bucket {self}: {error}. For a private certificate authority, "
                "set REQUESTS_CA_BUNDLE. Its certificate must have a key usage extension."
            ) from error
        except requests.RequestException as error:
            raise BucketError(f"Cannot reach the bucket {self}: {error}. Check the address and the network.") from error

    def _make_status_error(self, path: str, status: int) -> BucketError:
        if status == HTTPStatus.NOT_FOUND:
            return self._make_missing_error(path)
        message = f"The bucket {self} returned HTTP {status} for {path}."
        if status == HTTPStatus.FORBIDDEN:
            return AccessDeniedError(f"{message} Ask the provider for access.")
        return BucketError(f"{message} Try again later.")
