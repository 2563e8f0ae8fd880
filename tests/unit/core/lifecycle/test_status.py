"""Fleet status, through the library and `hoplite fleet`."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats import encryption
from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.delivery.repository.publisher import publish_ledger
from hoplite_core.errors import NotLicensedError
from hoplite_core.lifecycle.history import PendingRelease, RunHistory, RunSummary
from hoplite_core.lifecycle.status import get_fleet_status, record_cycle_problems, track_cycle
from tests.support.datasets import write_source
from tests.support.delivery import NAME, Provider, make_package, run_cli

SETTINGS = f"""
[schedule]
cron = "30 2 * * *"
timezone = "Europe/Athens"
[hoplites.{NAME}]
sources = ["x"]
threats = [{{ eps = 0.1 }}]
"""


@pytest.fixture
def provider(tmp_path, monkeypatch):
    provider = Provider.create(tmp_path / "provider")
    provider.workspace.settings_file.write_text(SETTINGS)
    monkeypatch.setenv("HOPLITE_WORKSPACE", str(provider.workspace.root))
    return provider


def record_run(provider, status, ended_at=None, **fields):
    path = provider.workspace.get_history_file(NAME)
    summary = RunSummary(cycle_id="", ended_at=ended_at or datetime.now(UTC), status=status, **fields)
    RunHistory.read(path).with_summary(summary).write(path)


def test_get_fleet_status_reports_missed_cycle_after_grace_period(provider):
    record_run(provider, "refused", datetime(2027, 7, 1, 1, tzinfo=UTC))
    due_at = datetime(2027, 7, 1, 23, 30, tzinfo=UTC)  # 02:30 in Athens in summer
    assert get_fleet_status(provider.workspace, due_at + timedelta(hours=11, minutes=59)).problems == []
    (problem,) = get_fleet_status(provider.workspace, due_at + timedelta(hours=12, minutes=1)).problems
    assert problem.startswith(f"{NAME}: the cycle of 2027-07-02 02:30 EEST has not run it.")


def test_fleet_with_new_hoplite_is_overdue_only_after_missed_cycle(provider):
    assert run_cli("fleet").status == 0
    os.utime(provider.workspace.settings_file, (0, 0))
    assert "has not run it" in run_cli("fleet").get_error()


def test_fleet_fails_for_failed_run_or_cycle_problem_but_not_for_rejection(provider):
    record_run(provider, "failed", reason="No \x1b[2Jimages.")
    assert "its last run failed. No \\x1b[2Jimages." in run_cli("fleet").get_error()
    record_run(provider, "refused")
    record_cycle_problems(provider.workspace, ["MLflow is\ndown."])
    assert "The last cycle: MLflow is down." in run_cli("fleet").get_error()
    record_cycle_problems(provider.workspace, [])
    assert run_cli("fleet").status == 0


def test_fleet_status_with_missing_workspace(provider):
    assert "mistyped" in run_cli("fleet", "--workspace", "mistyped").get_error()


def test_record_cycle_problems_survives_deletion_of_scratch(provider):
    provider.publish_release()
    record_cycle_problems(provider.workspace, ["MLflow is down."])
    shutil.rmtree(provider.workspace.scratch_directory)
    assert get_fleet_status(provider.workspace).problems == ["The last cycle: MLflow is down."]
    assert (provider.workspace.root / "runs/problems.txt").stat().st_mode & 0o077 == 0


def test_get_fleet_status_reads_problems_from_scratch_until_next_cycle(provider):
    write_source(provider.workspace.root, {".scratch/problems.txt": b"The last cycle: MLflow is down.\n"})
    assert get_fleet_status(provider.workspace).problems == ["The last cycle: MLflow is down."]
    record_cycle_problems(provider.workspace, [])
    assert get_fleet_status(provider.workspace).problems == []


def test_record_cycle_problems_preserves_user_file_with_same_name(provider):
    write_source(provider.workspace.root, {"runs/problems.txt": b"notes"})
    assert get_fleet_status(provider.workspace).problems == []
    record_cycle_problems(provider.workspace, ["MLflow is down."])
    assert get_fleet_status(provider.workspace).problems == ["The last cycle: MLflow is down."]
    assert (provider.workspace.root / "runs/problems.txt").read_bytes() == b"notes"


@pytest.fixture
def licence_end_date(provider, tmp_path):
    """The last day of alice's licence, in a fleet with one release, two runs and a second, unlimited licence."""
    provider.publish_release()
    for duration_s in (100, 20.5):
        record_run(provider, "published", duration_s=duration_s)
    end_date = datetime.now(UTC).date() + timedelta(days=7)
    for consumer, options in [("alice", ["--until", str(end_date)]), ("bob", [])]:
        public_key = encryption.derive_public_key(encryption.generate_secret_key())
        assert run_cli("grant", consumer, public_key, NAME, "--out", str(tmp_path / consumer), *options).status == 0
    return end_date


def test_fleet_json_with_release_and_licences(licence_end_date):
    fleet = run_cli("fleet", "--json").json
    (status,) = fleet["hoplites"]
    assert {"release": 1, "robust_accuracy": 0.625, "seconds": 120.5, "licences": 2}.items() <= status.items()
    licence = f"alice's licence for {NAME}"
    assert [expiry["what"] for expiry in fleet["expiries"]] == ["the bucket's signatures", licence]
    assert list(fleet["expiries"][0]) == ["what", "at"]
    assert fleet["reminders"] == [f"{licence} expires on {licence_end_date}."]


def test_fleet_metrics_with_release_and_licences(licence_end_date):
    families = text_string_to_metric_families(run_cli("fleet", "--metrics").out)
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    assert metrics["hoplite_robust_accuracy_ratio"] == 0.625
    assert metrics["hoplite_compute_seconds_total"] == 120.5
    assert metrics["hoplite_problems"] == 0


def test_get_fleet_status_after_licence_and_signatures_expire(provider, licence_end_date):
    fleet = get_fleet_status(provider.workspace, datetime.now(UTC) + timedelta(days=340))
    assert fleet.hoplites[0].licence_count == 1
    _, signature_problem, root_problem = fleet.problems
    assert f"{fleet.signatures_expire_at:%Y-%m-%d}" in signature_problem
    assert f"{fleet.root_expires_at:%Y-%m-%d}" in root_problem


def test_publish_ledger_ends_expired_licence(provider, tmp_path):
    provider.publish_release()
    consumer_store = provider.invite_consumer(tmp_path / "alice", expires=datetime.now(UTC) + timedelta(hours=1))
    assert updater.pull_releases(consumer_store) == [NAME]
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    publish_ledger(
        provider.ledger,
        provider.bucket,
        keys_directory=provider.workspace.keys_directory,
        provider_key=encryption.derive_public_key(encryption.generate_secret_key()),
        now=tomorrow,
    )
    with pytest.raises(NotLicensedError, match="has ended"):
        updater.pull_releases(consumer_store)


def test_fleet_status_without_scheduler(provider):
    assert run_cli("fleet", "--json").json["next_cycle"] is None
    assert "No cycle is scheduled" in run_cli("fleet").out
    assert "hoplite_scheduled 0.0" in run_cli("fleet", "--metrics").out


def test_fleet_status_with_rejection_and_no_release(provider):
    record_run(provider, "refused", reason="no better than \x1b[2Jguessing")
    assert run_cli("fleet", "--json").json["hoplites"][0]["last_success"] is None
    assert "no better than \\x1b[2Jguessing" in run_cli("fleet").out


def test_fleet_status_with_all_releases_withdrawn(provider):
    provider.publish_release()
    provider.ledger.withdraw_release(NAME, 1)
    assert "withdrawn" in run_cli("fleet").get_error()
    provider.publish_release()
    assert run_cli("fleet").status == 0


@pytest.mark.parametrize("is_configured", [True, False])
def test_fleet_status_with_usable_poisoned_release(provider, is_configured):
    if not is_configured:
        provider.workspace.settings_file.write_text(SETTINGS.replace(f"hoplites.{NAME}", "hoplites.other"))
    provider.add_release()
    provider.publish_release()
    RunHistory(poisoned_releases=[1]).write(provider.workspace.get_history_file(NAME))
    assert f"hoplite withdraw {NAME} 1" in run_cli("fleet").get_error()
    provider.ledger.withdraw_release(NAME, 1)
    operations.publish_workspace(provider.workspace)
    assert run_cli("fleet").status == 0


def test_fleet_status_with_accuracy_warning(provider):
    package = make_package(1, NAME)
    manifest = package.manifest.model_copy(update={"warnings": ["The search did not converge."]})
    provider.ledger.add_release(replace(package, manifest=manifest), ReleaseRecord())
    operations.publish_workspace(provider.workspace)
    output = run_cli("fleet").out
    assert "62.5%*" in output
    assert "The search did not converge." in output
    assert run_cli("fleet", "--json").json["hoplites"][0]["warnings"] == ["The search did not converge."]
    assert f'hoplite_accuracy_warnings{{hoplite="{NAME}"}} 1.0' in run_cli("fleet", "--metrics").out


def test_fleet_status_with_held_challenger(provider):
    manifest = make_package(1, NAME).manifest
    pending = PendingRelease(
        run_id="run-7", manifest=manifest, champion=None, record=ReleaseRecord(), reason="class stop is lost"
    )
    record_run(provider, "waiting")
    provider.workspace.get_pending_release_file(NAME).write_bytes(pending.to_bytes())
    assert "--run run-7`: class stop is lost" in run_cli("fleet").out
    assert run_cli("fleet", "--json").json["hoplites"][0]["waiting_reason"] == "class stop is lost"


@pytest.mark.parametrize("status", ["approved", "rejected", "superseded"])
def test_fleet_status_with_decided_challenger(provider, status):
    record_run(provider, status)
    output = run_cli("fleet").out
    assert status in output
    assert "wait" not in output


def test_fleet_status_after_cycle_process_crash(provider):
    script = (
        "import os; from hoplite_core.lifecycle.liveness import register_cycle, Workspace\n"
        "with register_cycle(Workspace.from_environment(), 'first'): os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", script], check=False)
    assert "crashed" in run_cli("fleet").get_error()
    with track_cycle(provider.workspace, "second"):
        assert "crashed" in run_cli("fleet").get_error()
        record_cycle_problems(provider.workspace, [])
        assert run_cli("fleet").status == 0
    assert run_cli("fleet").status == 0


@pytest.mark.parametrize(
    ("error", "expected"), [(OSError("Ray is unreachable"), "Ray is unreachable"), (SystemExit(), "crashed")]
)
def test_track_cycle_with_exception(provider, error, expected):
    with pytest.raises(type(error)), track_cycle(provider.workspace, "first"):
        raise error
    assert expected in run_cli("fleet").get_error()


def test_fleet_status_with_invitation_to_moved_bucket(provider, tmp_path):
    provider.publish_release()
    key = encryption.derive_public_key(encryption.generate_secret_key())
    assert run_cli("grant", "alice", key, NAME, "--out", str(tmp_path / "invitation")).status == 0
    assert run_cli("fleet").status == 0
    old_root = provider.workspace.root
    new_root = old_root.rename(tmp_path / "moved")
    assert str(old_root / "bucket") in run_cli("fleet", "--workspace", str(new_root)).get_error()


def test_fleet_status_after_removing_last_hoplite(provider):
    record_cycle_problems(provider.workspace, ["The source is inside data/signs."])
    assert run_cli("fleet").status == 1
    provider.workspace.settings_file.write_text("")
    assert run_cli("fleet").status == 0
