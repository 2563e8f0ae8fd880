"""The cycle's budget, and runs that fail or are interrupted: the real cycle, with simulated models."""

from unittest import mock

import pytest

from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.repository import operations
from hoplite_core.errors import BucketError, HopliteError
from hoplite_core.reports.run_report import read_report
from hoplite_core.workspace.layout import Workspace
from hoplite_flows import cycle
from tests.support.delivery import run_cli
from tests.support.simulation import L2, LINF, NAME, SimulatedProvider, simulate_cycles


@pytest.fixture
def provider(tmp_path, monkeypatch):
    """A provider of two hoplites, each with one release."""
    monkeypatch.setenv("HOPLITE_WORKSPACE", str(tmp_path / "workspace"))
    with simulate_cycles() as simulation:
        workspace = Workspace.from_path(tmp_path / "workspace")
        provider = SimulatedProvider(simulation, workspace, tmp_path / "source", {"stop": 50, "yield": 50})
        provider.write_settings(other_threats=[LINF])
        assert [result.release for result in provider.run_cycle(0.9, 0.5).runs] == [1, 1]
        provider.write_settings()
        yield provider


def replace_stage(provider, stage, side_effect):
    return mock.patch.object(provider.simulation.stages, stage, side_effect=side_effect)


def get_published_release(provider):
    return ClientStore.from_workspace(provider.workspace).load_model(NAME).manifest.release


def test_run_cycle_allocates_budget_to_vulnerable_then_deferred_hoplite(provider):
    provider.write_settings(sections={"schedule": {"budget": "10m"}}, other_threats=[LINF, L2])
    statuses = [[result.status for result in provider.run_cycle(0.9, 0.5).runs] for _ in range(2)]
    assert statuses == [["deferred", "published"], ["refused", "deferred"]]
    assert provider.read_history().run_count == 2


def test_run_cycle_alerts_once_on_consecutive_refusals_and_prunes_old_runs(provider):
    provider.write_settings(sections={"keep": {"runs": 2}, "alerts": {"refusals": 3}})
    results = [provider.run_hoplite(0.9, 0.5) for _ in range(5)]
    assert [result.report.seed for result in results] == [1, 2, 3, 4, 5]
    (alert,) = provider.simulation.alerts
    assert "3 challengers in a row" in alert
    expected_run_ids = [provider.get_champion().record.run_id, results[-2].run_id, results[-1].run_id]
    assert [directory.name for directory in provider.workspace.list_run_directories(NAME)] == expected_run_ids


@pytest.mark.parametrize("stage", ["evaluate_challenger", "package_release", "publish"])
def test_run_cycle_resumes_failed_run_without_retraining(provider, stage):
    with replace_stage(provider, stage, OSError(28, "No space left on device")):
        assert "No space left on device" in provider.run_cycle().errors[0]
    assert "No space left on device" in provider.simulation.alerts[-1]
    assert run_cli("fleet").status == 1
    failed_run_id = provider.workspace.list_run_directories(NAME)[-1].name

    with replace_stage(provider, "train_challenger", AssertionError):
        result = provider.run_hoplite(0.9, 0.6)
    assert result.run_id == failed_run_id
    assert get_published_release(provider) == 2
    assert run_cli("fleet").status == 0
    assert not provider.workspace.get_stages_directory(NAME).exists()


def test_run_cycle_fails_only_run_with_unreadable_report(provider):
    def read_report_or_fail(run_directory):
        if run_directory.parent.name == NAME:
            raise ValueError("Unreadable report.")
        return read_report(run_directory)

    provider.write_settings(other_threats=[LINF])
    with mock.patch.object(cycle, "read_report", read_report_or_fail):
        statuses = [result.status for result in provider.run_cycle().runs]
    assert statuses == ["failed", "published"]


def test_run_cycle_retries_publication_at_cycle_end(provider):
    def publish_workspace_if_repairing(workspace, repair):
        if not repair:
            raise BucketError("Down.")
        operations.publish_workspace(workspace)

    with replace_stage(provider, "publish", publish_workspace_if_repairing):
        assert provider.run_hoplite(0.9, 0.6).status == "published"
    assert get_published_release(provider) == 2


def test_run_cycle_does_not_resume_run_with_withdrawn_release(provider):
    registry = provider.simulation.registry
    with mock.patch.object(registry, "record_verdict", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        provider.run_cycle()
    operations.withdraw_release(provider.workspace, NAME, 2)
    assert provider.run_hoplite(0.9, 0.6).release == 3


def test_run_cycle_deprioritizes_then_discards_repeatedly_interrupted_run(provider):
    def raise_interrupt_or_error(context, executor, dataset):
        raise KeyboardInterrupt if context.name == NAME else HopliteError("The other hoplite was scheduled.")

    provider.write_settings(other_threats=[LINF])
    with replace_stage(provider, "generate_examples", raise_interrupt_or_error):
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                provider.run_cycle()
        assert "interrupted 5 times" in provider.run_cycle().errors[0]
    summaries = provider.read_history("other").summaries
    assert sum(summary.status == "failed" for summary in summaries) >= 4


def test_run_cycle_does_not_resume_after_two_failures_or_settings_change(provider):
    with replace_stage(provider, "run_gate", RuntimeError):
        run_ids = [provider.run_cycle().runs[0].run_id for _ in range(3)]
    provider.write_settings(steps=11)
    run_ids.append(provider.run_hoplite(0.9, 0.6).run_id)
    assert [run_ids.index(run_id) for run_id in run_ids] == [0, 0, 2, 3]


def test_run_cycle_skips_hoplites_completed_by_interrupted_cycle(provider):
    provider.write_settings(other_threats=[LINF])
    with replace_stage(provider, "send_notifications", KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        provider.run_cycle(0.9, 0.5)
    training_counts = []
    for _ in range(2):
        provider.simulation.events.clear()
        provider.run_cycle(0.9, 0.5)
        training_counts.append(provider.simulation.events.count("train"))
    assert training_counts == [0, 2]
    assert provider.read_history().run_count == 3


def test_run_cycle_preserves_user_samples_and_logs(provider):
    user_files = [
        provider.workspace.get_samples_directory(NAME) / "holiday.png",
        provider.workspace.root / "logs/2026-01-01.log",
        provider.workspace.root / "logs/web/access.log",
    ]
    for file in user_files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(2**23 + 1))
    for cycle_id in ("20260101T000000Z", "20260102T000000Z"):
        provider.workspace.get_log_file(cycle_id).touch()
    provider.write_settings(sections={"keep": {"logs": 1}})
    assert provider.run_hoplite(0.9, 0.6).status == "published"
    assert [file.stat().st_size for file in user_files] == [2**23 + 1] * 3
    assert not provider.workspace.get_log_file("20260101T000000Z").exists()


def test_run_cycle_deletes_legacy_resume_state(provider):
    obsolete_files = [
        provider.workspace.scratch_directory / path for path in ("unfinished/signs/checkpoint", "races/signs.json")
    ]
    for file in obsolete_files:
        file.parent.mkdir(parents=True)
        file.touch()
    provider.run_hoplite(0.9, 0.6)
    assert not any(file.parent.exists() for file in obsolete_files)


def test_run_cycle_retrains_when_stage_result_is_corrupt(provider):
    with replace_stage(provider, "run_gate", RuntimeError):
        failed = provider.run_cycle().runs[0]
    (provider.workspace.get_stages_directory(NAME) / "generate").write_bytes(b"corrupt")
    provider.simulation.events.clear()
    result = provider.run_hoplite(0.9, 0.7)
    assert result.run_id == failed.run_id
    assert provider.simulation.events == ["train"]
    assert result.robust_accuracy == 0.7
