"""The terminal display of progress events."""

import logging

from hoplite.cli.progress import show_progress
from hoplite_core.utils.progress import ProgressEvent, report_progress


def report_example_events():
    report_progress(ProgressEvent("reading images", 0.1))
    report_progress(ProgressEvent("reading images", 0.9))
    report_progress(ProgressEvent("training: epoch 1", 0.5, hoplite="signs"))
    report_progress(ProgressEvent("published \x1b[2J", hoplite="signs", is_result=True))


def test_show_progress_without_terminal_prints_each_new_message(capsys):
    with show_progress():
        report_example_events()
    expected = ["Reading images...", "signs: training: epoch 1", "signs: published \\x1b[2J"]
    assert capsys.readouterr().err.splitlines() == expected


def test_show_progress_on_terminal_draws_bars_and_restores_cursor(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress():
        report_example_events()
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert "90%" in stderr
    assert "signs: published" in stderr
    assert stderr.rindex("\x1b[?25h") > stderr.rindex("\x1b[?25l")  # show and hide the cursor


def test_show_progress_prints_messages_of_other_logger_and_restores_logger(capsys):
    logger = logging.getLogger("hoplite.example")
    with show_progress(logger):
        logger.info("Checking the model...")
        logger.warning("The model is slow.")
    assert capsys.readouterr().err == "Checking the model...\nWarning: The model is slow.\n"
    assert logger.propagate
    assert logger.level == logging.NOTSET
