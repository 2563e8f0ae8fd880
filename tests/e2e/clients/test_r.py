"""The R package, after `R CMD check`, against the real server."""

import numpy as np
import psutil
import pytest

from hoplite_core.delivery.client import updater
from tests.support.commands import wait_until
from tests.support.delivery import NAME, reserve_refusing_endpoint
from tests.support.paths import REPOSITORY_ROOT
from tests.support.server import TOKEN, start_server

SCRIPT_PRELUDE = f"""
library(hoplite)
options(warn = 2)
name <- "{NAME}"
arguments <- commandArgs(TRUE)
print_predictions <- function(result) writeLines(with(result, paste(label, confidence, suspicious, sep = "\\t")))
print_error <- function(call) tryCatch(call, hoplite_error = function(error) writeLines(conditionMessage(error)))
"""


@pytest.fixture(scope="module")
def check_directory(consumer, tmp_path_factory):
    """The output of `R CMD check`, which is also a library with the package installed."""
    directory = tmp_path_factory.mktemp("r")
    consumer.run_program("R", "CMD", "build", REPOSITORY_ROOT / "clients/r", cwd=directory)
    # An empty local repository keeps the check from querying CRAN for dependency cycles.
    (directory / "repository/src/contrib").mkdir(parents=True)
    (directory / "repository/src/contrib/PACKAGES").touch()
    (directory / "profile").write_text(f'options(repos = c(CRAN = "file://{directory}/repository"))\n')
    command = ["R", "CMD", "check", "--no-manual", *directory.glob("*.tar.gz")]
    consumer.run_program(*command, cwd=directory, R_PROFILE_USER=str(directory / "profile"))
    return directory / "hoplite.Rcheck"


@pytest.fixture
def run_r(consumer, check_directory, tmp_path):
    def run_script(script, *arguments, **variables):
        (tmp_path / "script.R").write_text(SCRIPT_PRELUDE + script)
        return consumer.run_program(
            "Rscript", tmp_path / "script.R", *arguments, R_LIBS=str(check_directory), **variables
        )

    return run_script


def is_child_server_running():
    return any("--as-child" in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def test_package_passes_r_cmd_check(check_directory):
    assert (check_directory / "00check.log").read_text().endswith("Status: OK\n")


def test_hoplite_start_matches_python_and_stops_server_on_exit(consumer, run_r):
    with reserve_refusing_endpoint() as proxy:
        output = run_r("print_predictions(predict(hoplite_start(name), arguments))", *consumer.files, http_proxy=proxy)
    assert consumer.parse_predictions(output) == consumer.predict_in_python()
    wait_until(lambda: not is_child_server_running(), 30)


def test_predict_preserves_array_layout(consumer, run_r, tmp_path):
    # These images are resized, so the result depends on the position of each pixel.
    pixels = np.random.default_rng(0).integers(0, 256, (4, 7, 10, 3), np.uint8)
    (tmp_path / "pixels").write_bytes(pixels.tobytes(order="F"))
    script = """
    bytes <- array(readBin(arguments, "raw", 840), c(4, 7, 10, 3))
    doubles <- array(as.integer(bytes) / 255, dim(bytes))
    model <- hoplite_start(name)
    for (images in list(bytes, doubles, doubles[2, , , ], doubles[2, , , 1])) print_predictions(predict(model, images))
    stopifnot(identical(dim(predict(model, character())), c(0L, 5L)))
    job <- parallel::mcparallel(Sys.sleep(600))
    close(model)
    stopifnot(tools::pskill(job$pid))
    """
    confidences = [confidence for _, confidence, _ in consumer.parse_predictions(run_r(script, tmp_path / "pixels"))]
    expected = consumer.store.load_model(NAME).predict([pixels, pixels, pixels[1], pixels[1, ..., 0]])
    assert confidences == pytest.approx([prediction.confidence for prediction in expected], rel=1e-6)


def test_hoplite_connect_with_token_and_withheld_scores(consumer, run_r):
    updater.pull_releases(consumer.store)
    script = """
    result <- predict(hoplite_connect(name, arguments[1]), lapply(arguments[-1], readBin, "raw", 1e6))
    stopifnot(is.na(result$confidence), result$release == 1, nlevels(result$label) == 3)
    print_predictions(transform(result, confidence = -1))
    print_error(hoplite_connect(name, arguments[1], token = ""))
    """
    with start_server(consumer.store, "--withhold-scores", HOPLITE_TOKEN=TOKEN) as server:
        output = run_r(script, server.url, *consumer.files, HOPLITE_TOKEN=TOKEN)
    predictions, _, error = output.strip().rpartition("\n")
    expected = [(label, -1, flag) for label, _, flag in consumer.predict_in_python()]
    assert consumer.parse_predictions(predictions) == expected
    assert error.startswith("The token")


def test_error_messages_include_cause(consumer, run_r):
    script = """
    model <- hoplite_start(name)
    print_error(predict(model, arguments[-1]))
    print_error(predict(model, "missing.png"))
    print_error(predict(model, matrix(1L, 8, 8)))
    print_error(predict(model, array(0, c(3, 8, 8))))
    print_error(predict(model, matrix(NA_real_, 8, 8)))
    print_error(hoplite_connect(name, arguments[1]))
    print_error(hoplite_start("$(other)"))
    """
    non_image = consumer.store.invitation_file
    with reserve_refusing_endpoint() as endpoint:
        output = run_r(script, endpoint, *consumer.files, non_image)
    for cause in (
        f"read {non_image}: ",
        "missing.png",
        "integer pixels",
        "3, 8, 8",
        "NaN",
        "Cannot reach",
        "'$(other)'",
    ):
        assert cause in output
