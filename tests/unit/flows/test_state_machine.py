"""Random sequences of what providers and consumers do, against the real cycle, ledger, bucket and update client.

Models are simulated. For a long run, set HOPLITE_TEST_SEQUENCES, and HOPLITE_TEST_SEED for other sequences.
"""

import itertools
import os
import shutil
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
import tomlkit
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.state import InstallStatus
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.repository import operations
from hoplite_core.errors import HopliteError, NotLicensedError, StaleLedgerError
from hoplite_core.lifecycle import approval, backup, index_page
from hoplite_core.lifecycle.history import PendingRelease
from hoplite_core.reports import run_report
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import RetentionSettings
from hoplite_tasks.erasure import erase_hoplite
from hoplite_tasks.stages.prune import prune_runs
from tests.support.delivery import Provider
from tests.support.simulation import CLASSES, L2, LINF, NAME, WIDER_LINF, SimulatedProvider, simulate_cycles

SEQUENCE_COUNT = int(os.environ.get("HOPLITE_TEST_SEQUENCES", 15))
STEP_COUNT = 14
TOLERANCE = 0.02
NEW_THREAT_TOLERANCE = 0.05
GATE_IMAGES = 50  # in each class, so that every accuracy below is exact
CONSUMERS = ["first", "second"]

copy_indices = st.sampled_from([0, 0, -1, 1])  # 0 is the copy that published last, and -1 most often the newest
consumer_names = st.sampled_from(CONSUMERS)
# How each differs from the champion, in gate images of each class.
challenger_lists = st.lists(
    st.fixed_dictionaries(
        {
            "clean_step": st.sampled_from([-1, 0, -2, 1, -1, -3, -10]),
            "robust_steps": st.one_of(
                st.just([3, 3, 3]), st.lists(st.sampled_from([3, 0, -1, -2, -3, 5]), min_size=3, max_size=3)
            ),
            "is_approved": st.sampled_from([False, False, True]),
            "spec_fields": st.sampled_from([{}, {}, {}, {}, {"converged": False}, {"class_accuracies": {"yield": 0}}]),
        }
    ),
    min_size=1,
    max_size=2,
)
# Hypothesis disables a random subset of the rules in each sequence, so other rules can also end in a run.
optional_challengers = st.one_of(challenger_lists.map(lambda challengers: challengers[:1]), st.just([]))


class LifecycleMachine(RuleBasedStateMachine):
    """Copies of one workspace share a bucket. It starts with release 1, which both consumers have pulled."""

    def __init__(self, root, template, simulation, counts):
        super().__init__()
        shutil.rmtree(root)
        shutil.copytree(template, root, symlinks=True)
        self.root = root
        self.simulation = simulation
        self.counts = counts
        self.path_numbers = itertools.count()
        self.copies = [self.open_copy(root / "workspace")]
        self.backups = []
        self.client_stores = {name: ClientStore.from_path(root / name) for name in CONSUMERS}
        self.user_files = {}
        self.record_user_files(root / "source")

        first_spec = simulation.specs[0]
        self.specs = {self.copies[0].get_champion().sha256: first_spec}  # by package
        self.predecessors = {first_spec.id: []}  # the packages that were champion since the last approval
        self.packages_by_number = {}
        self.withdrawn_numbers = set()
        self.withdrawn_at_last_pull = {name: set() for name in CONSUMERS}
        self.packages_at_revocation = {}  # by consumer

    def open_copy(self, directory):
        return SimulatedProvider(self.simulation, Workspace.from_path(directory), self.root / "source")

    def get_copy(self, copy_index):
        return self.copies[copy_index % len(self.copies)]

    def mark_copy_published(self, copy):
        self.copies.sort(key=lambda other: other is not copy)
        self.withdrawn_numbers |= {release.number for release in copy.ledger.list_releases(NAME) if release.withdrawn}

    def record_user_files(self, directory):
        self.user_files |= {file: file.read_bytes() for file in directory.glob("*") if file.is_file()}

    def write_settings(self, copy, threats):
        copy.write_settings(threats, build_store_settings(self.root))

    def get_new_path(self):
        return self.root / f"path{next(self.path_numbers)}"

    @initialize(challengers=challenger_lists)
    def initialize_provider(self, challengers):
        """Leave a backup behind that later steps can make stale."""
        self.create_workspace_backup(0)
        self.run_cycles(0, challengers)

    @rule(
        classes=st.lists(st.sampled_from(CLASSES[:4]), min_size=2, unique=True),
        poison=st.sampled_from([[], [], [], ["stop/train/0"]]),
        challengers=optional_challengers,
    )
    def change_data(self, classes, poison, challengers):
        self.copies[0].write_source(dict.fromkeys(classes, GATE_IMAGES), poison=poison)
        self.record_user_files(self.root / "source")
        self.run_cycles(0, challengers)

    @rule(
        copy_index=copy_indices,
        threats=st.lists(st.sampled_from([LINF, L2, WIDER_LINF]), min_size=1, unique=True),
        challengers=optional_challengers,
    )
    def change_threats(self, copy_index, threats, challengers):
        """Change the threats, which also adds a removed hoplite again."""
        self.write_settings(self.get_copy(copy_index), threats)
        self.run_cycles(copy_index, challengers)

    @rule(copy_index=copy_indices, challengers=challenger_lists)
    def run_cycles(self, copy_index, challengers):
        copy = self.get_copy(copy_index)
        if not (hoplite := copy.workspace.read_settings().hoplites.get(NAME)):
            return
        threats = [threat.to_threat() for threat in hoplite.threats]
        for challenger in challengers:
            champion = copy.get_champion()
            before = self.specs[champion.sha256].accuracies if champion else {"clean": 0.9}
            clean = min(1, before["clean"] + challenger["clean_step"] / GATE_IMAGES)
            robust = {
                threat: min(clean, before.get(str(threat), 0.4) + step / GATE_IMAGES)
                for threat, step in zip(threats, challenger["robust_steps"], strict=False)
            }
            try:
                operations.check_bucket(copy.workspace)  # as `hoplite run` does
            except StaleLedgerError:
                self.counts["run of a stale copy"] += 1
                return
            result = copy.run_hoplite(clean, robust, **challenger["spec_fields"])
            self.counts[f"run {result.status}"] += 1
            self.mark_copy_published(copy)
            if result.status == "published":
                self.record_release(copy, champion)
            elif result.status == "waiting" and challenger["is_approved"]:
                self.approve_pending_release(0, is_approved=True)

    def record_release(self, copy, previous):
        """Check that the copy's champion, which was released automatically, is within tolerance of those before."""
        release = copy.get_champion()
        spec = copy.read_spec(release)
        self.specs[release.sha256] = spec
        chain = [previous.sha256, *self.predecessors[self.specs[previous.sha256].id]] if previous else []
        self.predecessors[spec.id] = chain
        withdrawn = {other.sha256 for other in copy.ledger.list_releases(NAME) if other.withdrawn}
        retained_metrics = set(spec.accuracies)
        later_metrics = set(spec.accuracies)
        for package in chain[:1] if withdrawn.intersection(chain) else chain:
            baseline = self.specs[package]
            retained_metrics &= set(baseline.accuracies)
            tolerance = TOLERANCE if later_metrics <= set(baseline.accuracies) else NEW_THREAT_TOLERANCE
            later_metrics |= set(baseline.accuracies)
            assert set(baseline.classes) <= set(spec.classes)
            assert spec.converged
            for metric in retained_metrics:
                drops = [
                    baseline.get_accuracy(metric, name) - spec.get_accuracy(metric, name) for name in baseline.classes
                ]
                assert sum(drops) / len(drops) <= tolerance + 1e-9, (metric, baseline, spec)
                assert max(drops) <= 0.5, (metric, baseline, spec)

    @precondition(
        lambda self: any(PendingRelease.read(copy.workspace.get_pending_release_file(NAME)) for copy in self.copies)
    )
    @rule(copy_index=copy_indices, is_approved=st.sampled_from([True, True, False]))
    def approve_pending_release(self, copy_index, is_approved):
        copy = self.get_copy(copy_index)
        try:
            if not is_approved:
                approval.reject_release(copy.workspace, NAME)
                return
            operations.check_bucket(copy.workspace)
            release = approval.approve_release(copy.workspace, NAME)
        except HopliteError:  # nothing is pending in this copy, or the pending release or the copy is stale
            return
        spec = copy.read_spec(release)
        self.specs[release.sha256] = spec
        self.predecessors[spec.id] = []
        operations.publish_workspace(copy.workspace)
        self.mark_copy_published(copy)
        self.counts["approval"] += 1

    @rule(copy_index=copy_indices, age=st.integers(0, 2))
    def withdraw_published_release(self, copy_index, age):
        copy = self.get_copy(copy_index)
        if releases := copy.ledger.list_releases(NAME):
            with suppress(StaleLedgerError):
                operations.withdraw_release(copy.workspace, NAME, releases[max(0, len(releases) - 1 - age)].number)
                self.mark_copy_published(copy)
                self.counts["withdrawal"] += 1

    @rule(copy_index=copy_indices, consumer=consumer_names)
    def revoke_licence(self, copy_index, consumer):
        copy = self.get_copy(copy_index)
        if any(grant.consumer == consumer for grant in copy.ledger.list_grants()):
            with suppress(StaleLedgerError):
                copy.ledger.revoke_grants(consumer)
                operations.publish_workspace(copy.workspace)
                self.mark_copy_published(copy)
                self.packages_at_revocation.setdefault(consumer, set(self.specs))
                self.counts["revocation"] += 1

    @rule(copy_index=copy_indices, consumer=consumer_names)
    def grant_licence(self, copy_index, consumer):
        copy = self.get_copy(copy_index)
        if NAME in copy.workspace.read_settings().hoplites:
            self.packages_at_revocation.pop(consumer, None)
            with suppress(StaleLedgerError):
                Provider(copy.workspace).invite_consumer(self.root / consumer, [NAME])
                self.mark_copy_published(copy)

    @rule(copy_index=copy_indices)
    def create_workspace_backup(self, copy_index):
        self.backups.append(self.get_new_path())
        backup.create_backup(self.get_copy(copy_index).workspace, self.backups[-1])

    @rule(backup_index=st.integers(0, 2), take_over=st.booleans())
    def restore_from_backup(self, backup_index, take_over):
        self.copies.append(self.open_copy(self.get_new_path()))
        backup.restore_backup(self.copies[-1].workspace, self.backups[backup_index % len(self.backups)])
        self.counts["restore"] += 1
        self.publish_workspace_copy(take_over, [])

    @rule(copy_index=copy_indices, challengers=optional_challengers)
    def copy_workspace(self, copy_index, challengers):
        directory = shutil.copytree(self.get_copy(copy_index).workspace.root, self.get_new_path(), symlinks=True)
        self.copies.append(self.open_copy(directory))
        self.run_cycles(0, challengers)

    @rule(take_over=st.sampled_from([True, True, False]), challengers=optional_challengers)
    def publish_workspace_copy(self, take_over, challengers):
        copy = self.copies[-1]
        try:
            operations.publish_workspace(copy.workspace)
        except StaleLedgerError:
            self.counts["publication of a stale copy"] += 1
            if not take_over:
                return
            operations.take_over_bucket(copy.workspace)
            self.counts["take-over"] += 1
        self.mark_copy_published(copy)
        self.run_cycles(0, challengers)

    @rule(copy_index=copy_indices)
    def prune_old_runs(self, copy_index):
        prune_runs(self.get_copy(copy_index).workspace, NAME, RetentionSettings(releases=1, runs=1), mock.Mock())

    @rule(
        copy_index=copy_indices,
        source_location=st.sampled_from([None, "data", "runs", "remote"]),
        add_again=st.booleans(),
    )
    def remove_hoplite(self, copy_index, source_location, add_again):
        """Remove the hoplite. Its source may be in a directory that has the hoplite's name."""
        copy = self.get_copy(copy_index)
        document = tomlkit.parse(copy.workspace.settings_file.read_text())
        if NAME not in document.get("hoplites", {}):
            return
        if source_location:
            parent = self.root if source_location == "remote" else copy.workspace.root
            directory = parent / source_location / NAME / "photos"
            directory.mkdir(parents=True, exist_ok=True)
            (directory / "stop.png").write_bytes(b"the only copy")
            self.record_user_files(directory)
            document["hoplites"][NAME]["sources"].append(str(directory))
            copy.workspace.settings_file.write_text(tomlkit.dumps(document))
        with suppress(HopliteError):  # the copy is stale, or the source overlaps Hoplite's files
            erase_hoplite(copy.workspace, NAME)
            self.mark_copy_published(copy)
            self.counts["removal"] += 1
        if add_again or NAME in copy.workspace.read_settings().hoplites:
            self.write_settings(copy, [LINF])

    @rule(consumer=consumer_names)
    def pull_consumer_release(self, consumer):
        with suppress(NotLicensedError):
            updater.pull_releases(self.client_stores[consumer])
        if consumer in self.packages_at_revocation:
            assert not self.client_stores[consumer].read_state().get_current_targets()
        self.withdrawn_at_last_pull[consumer] = set(self.withdrawn_numbers)
        self.counts["pull"] += 1

    @invariant()
    def check_user_files_are_unchanged(self):
        assert {file: file.read_bytes() for file in self.user_files} == self.user_files

    @invariant()
    def check_consumers_hold_only_permitted_releases(self):
        for consumer, client_store in self.client_stores.items():
            state = client_store.read_state()
            summary = state.summarize_installation(NAME)
            if summary.status in (InstallStatus.CURRENT, InstallStatus.OUTDATED):
                assert summary.installed not in self.withdrawn_at_last_pull[consumer]
            if consumer in self.packages_at_revocation:
                assert {target.sha256 for target in list_release_targets(state)} <= self.packages_at_revocation[
                    consumer
                ]

    @invariant()
    def check_release_numbers_are_unique(self):
        """Check every release. Each copy pulls what it publishes, so the client stores together see all."""
        for client_store in [
            *self.client_stores.values(),
            *(ClientStore.from_workspace(copy.workspace) for copy in self.copies),
        ]:
            for target in list_release_targets(client_store.read_state()):
                assert self.packages_by_number.setdefault(target.release, target.sha256) == target.sha256

    def teardown(self):
        for consumer in CONSUMERS:
            self.pull_consumer_release(consumer)
        self.check_consumers_hold_only_permitted_releases()
        self.check_release_numbers_are_unique()
        self.counts["sequence"] += 1


def list_release_targets(state):
    return [*state.installed.get(NAME, ()), *state.get_current_targets().values()]


def build_store_settings(root):
    return {"bucket": {"url": str(root / "bucket")}, "data_remote": {"url": str(root / "remote")}}


@pytest.fixture
def simulation():
    """A simulation that renders no pages, which would take half of the time."""
    with (
        simulate_cycles() as simulation,
        mock.patch.object(run_report, "render_page", return_value=b""),
        mock.patch.object(index_page, "render_page", return_value=b""),
    ):
        yield simulation


@pytest.mark.integration
def test_lifecycle_preserves_invariants_in_random_sequences(simulation, tmp_path):
    root = tmp_path / "live"
    first = SimulatedProvider(simulation, Workspace.from_path(root / "workspace"), root / "source")
    first.write_source(dict.fromkeys(CLASSES[:3], GATE_IMAGES))
    first.write_settings(sections=build_store_settings(root))
    first.run_hoplite(0.9, 0.4)
    for consumer in CONSUMERS:
        updater.pull_releases(Provider(first.workspace).invite_consumer(root / consumer, [NAME]))
    template = shutil.copytree(root, tmp_path / "template", symlinks=True)

    counts = Counter()
    run_state_machine_as_test(
        seed(int(os.environ.get("HOPLITE_TEST_SEED", 0)))(lambda: LifecycleMachine(root, template, simulation, counts)),
        settings=settings(
            max_examples=SEQUENCE_COUNT, stateful_step_count=STEP_COUNT, suppress_health_check=list(HealthCheck)
        ),
    )
    print(dict(sorted(counts.items())))
    assert counts["sequence"] >= SEQUENCE_COUNT
    assert {"run published", "run waiting", "run refused", "approval", "withdrawal", "take-over"} <= counts.keys()
