"""Authentication, TLS, startup and shutdown of `hoplite serve`."""

import datetime
import ipaddress
import socket
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hoplite_core.errors import BucketError
from hoplite_core.storage.base import BucketAddress
from hoplite_core.storage.http import HttpBucket
from tests.support.commands import run_hoplite
from tests.support.delivery import NAME, RED_IMAGE, read_object, run_cli
from tests.support.server import TOKEN, create_subscription, encode_image, parse_outputs, start_server

RED_FILE = encode_image(RED_IMAGE)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_subscription(tmp_path_factory.mktemp("served"))[1]


@contextmanager
def open_idle_connections(server, count):
    with ExitStack() as stack:
        address = ("127.0.0.1", urlsplit(server.url).port)
        yield [stack.enter_context(socket.create_connection(address, 30)) for _ in range(count)]


def create_self_signed_certificate():
    """Return a certificate for 127.0.0.1 and its private key, both in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now(datetime.UTC)
    validity = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - validity, now + validity)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    encoding = serialization.Encoding.PEM
    key_pem = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(encoding), key_pem


def test_serve_accepts_only_local_requests_without_token(store):
    with start_server(store) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.get("/v2").status_code == 200
        for headers in ({"Host": "rebound.example.com"}, {"Origin": "https://page.example.com"}, {"Origin": "null"}):
            assert server.infer(data=RED_FILE, headers=headers).status_code == 403
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_serve_rejects_proxied_requests_without_token(store):
    with start_server(store) as server, open_idle_connections(server, 1) as (connection,):
        for headers in ({"X-Forwarded-For": "192.0.2.1"}, {"Forwarded": "for=192.0.2.1"}):
            assert server.infer(data=RED_FILE, headers=headers).status_code == 403
        connection.sendall(b"GET /v2 HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 403")


def test_serve_accepts_http_1_0_health_probe_without_token(store):
    with start_server(store) as server, open_idle_connections(server, 1) as (connection,):
        connection.sendall(b"GET /v2/health/ready HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("token", "expected_text"), [("", "0.0.0.0"), ("short", "12")])
def test_serve_requires_strong_token_on_public_address(store, monkeypatch, token, expected_text):
    monkeypatch.setenv("HOPLITE_HOME", str(store.directory))
    monkeypatch.setenv("HOPLITE_TOKEN", token)
    message = run_cli("serve", "--host", "0.0.0.0").get_error()
    assert "HOPLITE_TOKEN" in message
    assert expected_text in message


def test_serve_requires_token_except_on_health_routes(store, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    with start_server(store, "--token-file", tmp_path / "token") as server:
        for invalid_header in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer \xe9"):
            assert server.infer(data=RED_FILE, headers={"Authorization": invalid_header}).status_code == 401
        for path in ("/metrics", "/v2/repository/index", f"/v2/models/{NAME}/ready"):
            assert server.get(path).status_code == 401
        assert server.get("/v2/health/ready").status_code == 200
        assert parse_outputs(server.infer(data=RED_FILE, headers={"Authorization": f"Bearer {TOKEN}"}))["label"]
        assert TOKEN not in server.read_log() + str(server.startup_info)


def test_serve_as_child_generates_token_and_stops_when_stdin_closes(store):
    with start_server(store, "--as-child") as server:
        assert server.get("/v2").status_code == 401
        assert server.get("/v2", headers={"Authorization": f"Bearer {server.startup_info['token']}"}).status_code == 200
        server.process.stdin.close()
        assert server.process.wait(30) == 0


def test_serve_evicts_idle_connections_at_descriptor_limit(store):
    with start_server(store, descriptor_limit=256) as server, open_idle_connections(server, 300) as connections:
        assert server.get("/v2/health/ready").status_code == 200
        assert parse_outputs(server.infer(data=RED_FILE))["label"] == ["crimson"]
        assert connections[0].recv(1000).startswith(b"HTTP/1.1 503")
        assert "Traceback" not in server.read_log()


def test_serve_uses_https_with_certificate(store, tmp_path):
    certificate_pem, key_pem = create_self_signed_certificate()
    pem_path = tmp_path / "server.pem"
    pem_path.write_bytes(certificate_pem)
    assert "private key" in run_hoplite("serve", "--certificate", pem_path, HOPLITE_HOME=str(store.directory)).stderr

    pem_path.write_bytes(certificate_pem + key_pem)
    with (
        start_server(store, "--certificate", pem_path, descriptor_limit=256) as server,
        open_idle_connections(server, 300),
    ):
        assert server.url.startswith("https://")
        assert parse_outputs(server.infer(data=RED_FILE, verify=pem_path))["label"] == ["crimson"]
        with pytest.raises(BucketError, match=r"TLS.*REQUESTS_CA_BUNDLE"):
            read_object(HttpBucket(BucketAddress(url=server.url)), "timestamp.json")
        assert "Traceback" not in server.read_log()


def test_serve_reports_startup_errors(store, tmp_path):
    def get_startup_error(*arguments, home_directory=store.directory):
        result = run_hoplite("serve", *arguments, HOPLITE_HOME=str(home_directory), cwd=tmp_path)
        assert result.returncode == 1
        assert "Traceback" not in result.stderr
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "--port" in get_startup_error("--port", str(occupied_socket.getsockname()[1]))
    assert "'other'" in get_startup_error("--port", "0", NAME, "other")
    assert "subscription" in get_startup_error("--port", "0", home_directory=tmp_path / "empty")


def test_serve_completes_request_in_progress_after_sigterm(store):
    with start_server(store) as server, open_idle_connections(server, 1) as (connection,):
        headers = f"Host: localhost\r\nContent-Length: {len(RED_FILE)}\r\nExpect: 100-continue\r\n"
        connection.sendall(f"POST /v2/models/{NAME}/infer HTTP/1.1\r\n{headers}\r\n".encode())
        assert b"100 Continue" in connection.recv(1000)
        server.process.terminate()
        time.sleep(0.5)
        connection.sendall(RED_FILE)
        assert b"crimson" in connection.makefile("rb").read()
        assert server.process.wait(30) == 0
