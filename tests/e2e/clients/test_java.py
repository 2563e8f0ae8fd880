"""The Java client, compiled with javac, against the real server."""

from functools import partial
from pathlib import Path

import pytest

from hoplite_core.delivery.client import updater
from tests.support.delivery import NAME, reserve_refusing_endpoint
from tests.support.paths import REPOSITORY_ROOT
from tests.support.server import TOKEN, start_server

JAVAC_OPTIONS = ["--release", "17", "-Xlint:all", "-Xdoclint:all/public", "-Werror"]


@pytest.fixture(scope="module")
def run_java(consumer, tmp_path_factory):
    """A function that runs Classify.java with the given arguments and environment variables."""
    class_path = tmp_path_factory.mktemp("classes")
    sources = (REPOSITORY_ROOT / "clients/java/src").rglob("*.java")
    consumer.run_program("javac", *JAVAC_OPTIONS, "-d", class_path, *sources)
    consumer.run_program("javac", "-cp", class_path, "-d", class_path, Path(__file__).with_name("Classify.java"))
    return partial(consumer.run_program, "java", "-cp", class_path, "Classify")


def test_start_pulls_and_matches_python(consumer, run_java):
    assert consumer.parse_predictions(run_java(NAME, "start", *consumer.files)) == consumer.predict_in_python()


def test_connect_with_token_and_withheld_scores(consumer, run_java):
    updater.pull_releases(consumer.store)
    with start_server(consumer.store, "--withhold-scores", HOPLITE_TOKEN=TOKEN) as server:
        output = run_java(NAME, f"{server.url}/", *consumer.files, HOPLITE_TOKEN=TOKEN)
        assert run_java(NAME, server.url).startswith("401 The token")
    expected = [(label, -1, flag) for label, _, flag in consumer.predict_in_python()]
    assert consumer.parse_predictions(output) == expected


def test_error_messages_include_cause(consumer, run_java):
    non_image = consumer.store.invitation_file
    assert run_java(NAME, "start", *consumer.files, non_image).startswith(f"400 Cannot read {non_image}: ")
    assert "'--help'" in run_java("--help", "start")
    assert run_java(NAME, "start", HOPLITE_COMMAND="missing").startswith("0 Cannot run missing")
    with reserve_refusing_endpoint() as endpoint:
        assert run_java(NAME, endpoint).startswith("0 Cannot reach")
