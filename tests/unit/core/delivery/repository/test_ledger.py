import json
import multiprocessing
import sqlite3
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from hoplite_core.delivery.repository.database import LEDGER_FORMAT
from hoplite_core.delivery.repository.ledger import Ledger, ReleaseRecord
from hoplite_core.errors import HopliteError, VerificationError
from tests.support.delivery import NAME, make_package


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "workspace" / "ledger.sqlite")


def test_queries_on_missing_ledger_create_no_file(ledger):
    assert ledger.list_releases(NAME) == []
    assert ledger.get_champion(NAME) is None
    assert ledger.get_next_release_number(NAME) == 1
    assert not ledger.path.parent.exists()


def test_get_champion_returns_newest_release_not_withdrawn(ledger):
    first = ledger.add_release(make_package(1), ReleaseRecord(run_id="run-1"))
    second = ledger.add_release(make_package(2), ReleaseRecord(run_id="run-2"))
    assert second.record == ReleaseRecord(run_id="run-2")
    assert second.manifest == make_package(2).manifest
    assert first.key != second.key
    assert ledger.get_champion(NAME) == second
    ledger.withdraw_release(NAME, 2)
    assert ledger.list_releases(NAME) == [first, replace(second, withdrawn=True)]
    assert ledger.get_champion(NAME) == first
    assert ledger.get_next_release_number(NAME) == 3


def test_add_release_stores_record_under_aliases(ledger):
    ledger.add_release(make_package(), ReleaseRecord(run_id="run-1"))
    with closing(sqlite3.connect(ledger.path)) as connection:
        (record,) = connection.execute("SELECT record FROM releases").fetchone()
    assert json.loads(record)["cycle"] == "run-1"


def test_add_release_accepts_one_of_concurrent_duplicates(ledger):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(ledger.add_release, make_package(), ReleaseRecord()) for _ in range(4)]
    errors = [future.exception() for future in futures if future.exception()]
    assert len(errors) == 3
    assert all("next release is 2" in str(error) for error in errors)
    assert len(ledger.list_releases(NAME)) == 1


def test_add_release_rejects_failed_canary(ledger):
    package = make_package()
    with pytest.raises(VerificationError, match="canary"):
        ledger.add_release(replace(package, canary_logits=-package.canary_logits), ReleaseRecord())
    assert ledger.list_releases(NAME) == []


def test_add_release_rejects_oversized_package(ledger, monkeypatch):
    package = make_package()
    monkeypatch.setattr("hoplite_core.delivery.repository.ledger.MAX_PACKAGE_BYTES", len(package.model))
    with pytest.raises(HopliteError, match="over the limit"):
        ledger.add_release(package, ReleaseRecord())
    assert ledger.list_releases(NAME) == []


def test_reserve_version_is_unique_across_processes(ledger):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert sorted(pool.map(ledger.reserve_version, [0] * 30)) == list(range(1, 31))


def test_list_releases_rejects_newer_format(ledger):
    ledger.add_release(make_package(), ReleaseRecord())
    with closing(sqlite3.connect(ledger.path)) as connection:
        connection.execute(f"PRAGMA user_version = {LEDGER_FORMAT + 1}")
    with pytest.raises(HopliteError, match=f"format {LEDGER_FORMAT + 1}.*Upgrade Hoplite"):
        ledger.list_releases(NAME)


def test_list_releases_rejects_corrupt_file(ledger):
    ledger.path.parent.mkdir()
    ledger.path.write_bytes(b"not a database" * 100)
    with pytest.raises(HopliteError, match=r"ledger\.sqlite.*backup"):
        ledger.list_releases(NAME)
