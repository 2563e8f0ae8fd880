"""The server swaps in new releases without failing a request."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import requests

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.repository import operations
from tests.support.commands import wait_until
from tests.support.delivery import NAME, RED_IMAGE, flip_bit
from tests.support.server import create_subscription, encode_image, parse_outputs, start_server

CLIENT_COUNT = 4
TIMEOUT_S = 60
RED_FILE = encode_image(RED_IMAGE)


def get_served_release(server, session=requests):
    """Return the release number in a response, after checking that this release's weights produced it."""
    response = server.infer(session=session, data=RED_FILE)
    release = parse_outputs(response)["logits"][0]
    assert int(response.json()["model_version"]) == release
    return release


@contextmanager
def generate_load(server):
    """Send concurrent requests to `server`, and yield the release numbers per client. A failed request raises."""
    stop_event = Event()
    releases_by_client = [[] for _ in range(CLIENT_COUNT)]

    def send_requests(releases):
        with requests.Session() as session:
            while not stop_event.wait(0.002):
                releases.append(get_served_release(server, session))

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        results = pool.map(send_requests, releases_by_client)
        try:
            yield releases_by_client
        finally:
            stop_event.set()
            list(results)


def wait_for_release(releases_by_client, release):
    wait_until(lambda: all(releases[-1:] == [release] for releases in releases_by_client), TIMEOUT_S)


def get_metric_value(server, name):
    return float(re.search(rf"^{name} (\S+)$", server.get("/metrics").text, re.MULTILINE)[1])


def test_serve_swaps_releases_under_load(tmp_path):
    provider, store = create_subscription(tmp_path, pull=False)
    with start_server(store, "--check-every", "1s") as server, generate_load(server) as releases_by_client:
        wait_for_release(releases_by_client, 1)
        for _ in range(10):
            wait_for_release(releases_by_client, provider.publish_release().number)
    for releases in releases_by_client:
        assert releases == sorted(releases)
        assert len(set(releases)) == 11


def test_serve_handles_withdrawal_recorded_by_another_process(tmp_path):
    provider, store = create_subscription(tmp_path)
    with start_server(store) as server, generate_load(server) as releases_by_client:
        wait_until(lambda: get_metric_value(server, "hoplite_last_update_timestamp_seconds") > 0)
        provider.add_release()
        operations.withdraw_release(provider.workspace, NAME, 1)
        updater.refresh_licence(store)
        wait_for_release(releases_by_client, 2)


def test_serve_is_not_ready_while_all_releases_are_withdrawn(tmp_path):
    provider, store = create_subscription(tmp_path)
    with start_server(store, "--check-every", "1s") as server:
        operations.withdraw_release(provider.workspace, NAME, 1)
        wait_until(lambda: server.get("/v2/health/ready").status_code == 503, TIMEOUT_S)
        response = server.infer(data=RED_FILE)
        assert response.status_code == 503
        assert "withdrew release 1" in response.json()["error"]
        provider.publish_release()
        wait_until(lambda: server.get("/v2/health/ready").ok, TIMEOUT_S)
        assert get_served_release(server) == 2


def test_serve_serves_current_release_when_update_is_corrupt_or_bucket_is_missing(tmp_path):
    provider, store = create_subscription(tmp_path)
    package_path = provider.workspace.root / "bucket" / provider.publish_release().object_path
    package_path.write_bytes(flip_bit(package_path.read_bytes()))
    with start_server(store, "--check-every", "1s") as server, generate_load(server) as releases_by_client:
        wait_until(lambda: "signed" in server.read_log(), TIMEOUT_S)
        shutil.rmtree(provider.workspace.root)
        wait_until(lambda: "timestamp.json" in server.read_log(), TIMEOUT_S)
        assert "Release 2 is available" in server.read_log()
    assert {release for releases in releases_by_client for release in releases} == {1}


def test_serve_follows_pull_and_pin_by_another_process(tmp_path):
    provider, store = create_subscription(tmp_path)
    provider.publish_release()
    with start_server(store, "--check-every", "never") as server:
        assert get_served_release(server) == 1
        updater.pull_releases(store)
        wait_until(lambda: get_served_release(server) == 2, TIMEOUT_S)
        updater.pin_release(store, NAME, 1)
        wait_until(lambda: get_served_release(server) == 1, TIMEOUT_S)


def test_serve_retries_failed_pull_before_next_interval(tmp_path):
    provider, store = create_subscription(tmp_path)
    package_path = provider.workspace.root / "bucket" / provider.publish_release().object_path
    moved_path = package_path.rename(tmp_path / "moved")
    with start_server(store) as server:
        wait_until(lambda: "The update failed" in server.read_log(), TIMEOUT_S)
        moved_path.rename(package_path)
        wait_until(lambda: get_served_release(server) == 2, TIMEOUT_S)
