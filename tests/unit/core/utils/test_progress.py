"""Progress events, scopes and counters."""

import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from hoplite_core.utils.progress import ProgressCounter, ProgressEvent, attach_handler, report_progress, scope_progress
from tests.support.progress import collect_progress


def test_report_progress_does_not_reach_root_logger():
    root_handler = mock.Mock(level=logging.NOTSET)
    with attach_handler(root_handler, logging.getLogger()):
        report_progress(ProgressEvent("training"))
    root_handler.handle.assert_not_called()


def test_scope_progress_applies_only_to_events_without_hoplite():
    with collect_progress() as events:
        with scope_progress("signs", "attacking"):
            report_progress(ProgressEvent("3 robust"))
            report_progress(ProgressEvent("pruning", hoplite="pets"))
        report_progress(ProgressEvent("done"))
    assert [str(event) for event in events] == ["signs: attacking: 3 robust", "pets: pruning", "done"]


def test_progress_counter_reports_each_percentage_once():
    counter = ProgressCounter("downloading", total=1000)
    with collect_progress() as events:
        for _ in range(1000):
            counter.update(1)
    assert [event.fraction for event in events] == [percent / 100 for percent in range(101)]


def test_progress_counter_preserves_scope_in_other_thread():
    with scope_progress("signs"):
        counter = ProgressCounter("downloading", total=2)
    with collect_progress() as events, ThreadPoolExecutor(1) as thread_pool:
        thread_pool.submit(counter.update, 1).result()
    assert events == [ProgressEvent("downloading", 0.5, hoplite="signs")]
