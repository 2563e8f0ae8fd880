import pytest
from starlette.datastructures import Headers

from hoplite_core.utils.http import is_local_request


@pytest.mark.parametrize(
    "proxy_header",
    [
        {"Forwarded": "for=192.0.2.7"},
        {"X-Forwarded-For": "192.0.2.7"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"X-Forwarded-Host": "models.example"},
        {"X-Forwarded-Proto": "https"},
        {"X-Real-IP": "192.0.2.7"},
        {"Via": "1.1 proxy"},
    ],
)
def test_is_local_request_with_proxy_header(proxy_header):
    direct_headers = {"Host": "127.0.0.1:5000", "Origin": "http://127.0.0.1:5000"}
    assert is_local_request(Headers(direct_headers))
    assert not is_local_request(Headers(direct_headers | proxy_header))
