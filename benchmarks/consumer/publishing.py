"""The cost of publishing to many consumers, and of one consumer's update check."""

import os
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import click

from benchmarks.cli import run_hoplite
from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats import encryption
from hoplite_core.storage.s3 import S3Bucket
from tests.support.delivery import Provider
from tests.support.seaweed import run_seaweed

HOPLITE_NAMES = [f"hoplite-{index}" for index in range(5)]


@click.command("publish")
@click.option("--consumers", "consumer_count", default=10_000, show_default=True)
def benchmark_publish(consumer_count: int) -> None:
    """Time publishing to SeaweedFS for --consumers consumers of five hoplites.

    Also count the bytes that one consumer downloads per update check.
    """
    with TemporaryDirectory() as directory, run_seaweed(Path(directory, "seaweed")) as seaweed:
        os.environ.update(seaweed.environment)
        provider = Provider.create(Path(directory, "provider"), seaweed.create_bucket().url)
        for name in HOPLITE_NAMES:
            provider.add_release(name)
        table_path = Path(directory, "grants.csv")
        _write_grant_table(table_path, consumer_count)
        _measure_command(provider, "grant-all", table_path, "--out", Path(directory, "invitations"))

        store = provider.invite_consumer(Path(directory, "consumer"), HOPLITE_NAMES)
        updater.pull_releases(store)
        _measure_check_traffic("A check that finds no update", store)
        provider.add_release(HOPLITE_NAMES[0])
        _measure_command(provider, "publish")
        _measure_check_traffic("The first check after publishing", store)


def _write_grant_table(path, consumer_count):
    lines = ["consumer,public_key,hoplites"]
    for index in range(consumer_count):
        public_key = encryption.derive_public_key(encryption.generate_secret_key())
        lines.append(f"consumer {index},{public_key},{' '.join(HOPLITE_NAMES)}")
    path.write_text("\n".join(lines))


def _measure_command(provider, *arguments):
    start_time = time.perf_counter()
    run_hoplite(*arguments, workspace=provider.workspace.root)
    duration_s = time.perf_counter() - start_time
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    click.echo(f"hoplite {arguments[0]}: {duration_s:.1f} s; peak memory so far {peak_mib} MiB")


def _measure_check_traffic(title, store):
    """Print the total size of the S3 responses to one update check, including headers and error responses."""
    response_sizes = []
    create_client = S3Bucket._create_client

    def record_response(http_response, **_):
        headers = http_response.headers
        header_bytes = sum(len(f"{key}: {headers[key]}\r\n") for key in headers)
        response_sizes.append(header_bytes + int(headers["Content-Length"]))

    def create_instrumented_client(*arguments, **options):
        client = create_client(*arguments, **options)
        client.meta.events.register("after-call", record_response)
        return client

    with mock.patch.object(S3Bucket, "_create_client", create_instrumented_client):
        updater.refresh_licence(store)
    click.echo(f"{title}: {sum(response_sizes):,} bytes in {len(response_sizes)} responses")
