"""The MLflow registry: ownership, reconciliation, external changes and errors."""

import json
import shlex
import shutil
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from mlflow import MlflowClient

from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.delivery.repository.operations import get_provider_id
from hoplite_core.errors import HopliteError
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import (
    REPORT_FILE,
)
from hoplite_tasks.mlflow_backend.registry import Registry, RegistryUnavailableError, get_database_uri
from tests.support.delivery import serve_http
from tests.support.ownership import list_world_readable_files
from tests.support.registry import CYCLE_IDS, add_release, create_workspace, get_aliases


@pytest.fixture(scope="module")
def template_workspace(tmp_path_factory):
    """A workspace with an empty registry. It is shared, since MLflow takes seconds to create its tables."""
    workspace = create_workspace(tmp_path_factory.mktemp("workspace"))
    Registry(workspace).check_connection()
    return workspace


@pytest.fixture(params=["database", "server"])
def create_provider(request, template_workspace, tmp_path, monkeypatch):
    """A function that returns a new workspace and its registry. With "server", all registries share one store."""
    monkeypatch.chdir(tmp_path)  # MLflow's default artifact location is below the current directory

    def copy_database(workspace):
        workspace.registry_directory.mkdir(parents=True)
        shutil.copy(template_workspace.registry_directory / "mlflow.db", workspace.registry_directory)
        return get_database_uri(workspace)

    shared_uri = copy_database(Workspace.from_path(tmp_path / "server"))

    def create_workspace_and_registry(directory_name):
        settings = '[hoplites.signs]\nsources = ["s3://images"]\nthreats = [{ eps = 0.1 }]\n'
        workspace = create_workspace(tmp_path / directory_name, settings)
        registry = Registry(workspace)
        if request.param == "server":
            registry._server_url = shared_uri
        else:
            copy_database(workspace)
        return workspace, registry

    return create_workspace_and_registry


def delete_provider_tags(client: MlflowClient):
    """Leave the store as a version of Hoplite without the tag wrote it."""
    with closing(sqlite3.connect(client.tracking_uri.removeprefix("sqlite:///"))) as database, database:
        for table in ("registered_model_tags", "experiment_tags", "tags"):
            database.execute(f"DELETE FROM {table} WHERE key = 'hoplite.provider'")


def test_ensure_experiment_renames_deleted_experiment_without_restoring(template_workspace):
    registry = Registry(template_workspace)
    old_id = registry._ensure_experiment("pets")
    run_id = registry.client.create_run(old_id).info.run_id
    registry.client.delete_experiment(old_id)
    new_id = registry._ensure_experiment("pets")
    experiments = registry._ownership.list_experiments("pets")
    assert {experiment.experiment_id: (experiment.name, experiment.lifecycle_stage) for experiment in experiments} == {
        old_id: (f"hoplite/pets ({old_id})", "deleted"),
        new_id: ("hoplite/pets", "active"),
    }
    assert registry.client.get_run(run_id).info.lifecycle_stage == "deleted"


def test_registry_does_not_change_foreign_model_and_experiment(create_provider, tmp_path):
    workspace, registry = create_provider("provider")
    client = registry.client
    run_id = client.create_run(client.create_experiment("hoplite/signs", str(tmp_path / "team"))).info.run_id
    client.create_registered_model("signs")
    client.set_registered_model_alias("signs", "champion", client.create_model_version("signs", "x", run_id).version)
    registry.reconcile()
    assert get_aliases(client) == {"champion": 1}

    add_release(workspace, CYCLE_IDS[0])
    with pytest.raises(HopliteError, match=r"'signs' .* hoplite\.provider="):
        registry.reconcile()
    assert len(registry.erase_hoplite("signs")) == 1
    assert get_aliases(client) == {"champion": 1}
    assert len(client.search_model_versions("name = 'signs'")) == 1

    client.rename_registered_model("signs", "team-signs")
    registry.reconcile()
    assert get_aliases(client) == {"champion": 1, "challenger": 1}
    assert registry.erase_hoplite("signs") == []
    assert client.get_run(run_id).info.lifecycle_stage == "active"
    assert client.get_experiment_by_name("hoplite/signs").tags == {}


@pytest.mark.parametrize("create_provider", ["server"], indirect=True)
@pytest.mark.parametrize("is_tagged", [True, False])
def test_registry_does_not_change_model_of_other_provider_with_same_cycle_id(create_provider, is_tagged):
    first_workspace, first_registry = create_provider("first")
    second_workspace, second_registry = create_provider("second")
    add_release(first_workspace, CYCLE_IDS[0])
    first_registry.reconcile()
    if not is_tagged:
        delete_provider_tags(first_registry.client)
    add_release(second_workspace, CYCLE_IDS[0], robust_accuracy=0.25)
    second_registry.prune_run("signs", CYCLE_IDS[0], released=False)
    second_registry.erase_hoplite("signs")
    client = first_registry.client
    run_id = client.get_model_version_by_alias("signs", "champion").run_id
    assert "model" in [artifact.path for artifact in client.list_artifacts(run_id)]


def test_reconcile_adopts_untagged_records_of_owned_runs(create_provider):
    workspace, registry = create_provider("provider")
    add_release(workspace, CYCLE_IDS[0])
    registry.reconcile()
    client = registry.client
    delete_provider_tags(client)
    add_release(workspace, CYCLE_IDS[1])
    registry.reconcile()
    assert get_aliases(client) == {"champion": 2, "challenger": 2}
    (experiment,) = client.search_experiments(filter_string="name LIKE 'hoplite/signs%'")
    expected_tags = {"hoplite.provider": get_provider_id(workspace)}
    assert experiment.tags == expected_tags
    assert client.get_registered_model("signs").tags == expected_tags
    assert registry.erase_hoplite("signs") == []
    assert list(client.search_registered_models()) == []


@pytest.mark.parametrize("create_provider", ["database"], indirect=True)
def test_reconcile_adopts_empty_model_of_interrupted_registration(create_provider):
    workspace, registry = create_provider("provider")
    add_release(workspace, CYCLE_IDS[0])
    registry.client.create_registered_model("signs")
    registry.reconcile()
    assert get_aliases(registry.client) == {"champion": 1, "challenger": 1}
    assert set(list_world_readable_files(workspace.registry_directory)) <= {"mlflow.db"}


def test_erase_hoplite_preserves_user_added_version_and_run(create_provider):
    workspace, registry = create_provider("provider")
    add_release(workspace, CYCLE_IDS[0])
    registry.reconcile()
    client = registry.client
    run_id = client.create_run(client.get_experiment_by_name("hoplite/signs").experiment_id).info.run_id
    client.log_text(run_id, "mine", "notes.txt")
    client.create_model_version("signs", "x", run_id)
    registry.erase_hoplite("signs")
    assert [version.run_id for version in client.search_model_versions("name = 'signs'")] == [run_id]
    assert [artifact.path for artifact in client.list_artifacts(run_id)] == ["notes.txt"]


@pytest.mark.parametrize("create_provider", ["database"], indirect=True)
def test_reconcile_tags_withdrawn_release_and_moves_champion(create_provider):
    workspace, registry = create_provider("provider")
    for cycle_id in CYCLE_IDS:
        add_release(workspace, cycle_id)
    registry.reconcile()
    Ledger(workspace.ledger_file).withdraw_release("signs", 2)
    registry.reconcile()
    first_tags = registry.client.get_model_version("signs", "1").tags
    second_tags = registry.client.get_model_version("signs", "2").tags
    assert first_tags["release"] == "1"
    assert "withdrawn" not in first_tags
    assert second_tags["release"] == "2"
    assert second_tags["withdrawn"] == "true"
    assert get_aliases(registry.client)["champion"] == 1


@pytest.mark.parametrize("create_provider", ["database"], indirect=True)
@pytest.mark.parametrize("method", ["record_verdict", "reconcile"])
def test_registry_updates_version_after_report_changes(create_provider, method, tmp_path):
    workspace, registry = create_provider("provider")
    add_release(workspace, CYCLE_IDS[0])
    registry.reconcile()
    report_file = workspace.get_run_directory("signs", CYCLE_IDS[0]) / REPORT_FILE
    report = json.loads(report_file.read_bytes()) | {"reason": "changed", "approval": "approved"}
    report_file.write_text(json.dumps(report))
    if method == "reconcile":
        registry.reconcile()
    else:
        registry.record_verdict("signs", CYCLE_IDS[0])
    version = registry.client.get_model_version("signs", "1")
    assert {"reason": "changed", "approval": "approved", "release": "1"}.items() <= version.tags.items()
    uploaded_report = Path(registry.client.download_artifacts(version.run_id, REPORT_FILE, tmp_path))
    assert json.loads(uploaded_report.read_bytes()) == report


def test_check_connection_with_old_schema_reports_upgrade_command(template_workspace, tmp_path):
    workspace = Workspace.from_path(shutil.copytree(template_workspace.root, tmp_path / "last year"))
    database_path = workspace.registry_directory / "mlflow.db"
    with closing(sqlite3.connect(database_path)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
    with pytest.raises(HopliteError, match="`hoplite backup`") as error:
        Registry(workspace).check_connection()
    assert shlex.split(str(error.value).split("`")[-2]) == ["mlflow", "db", "upgrade", f"sqlite:///{database_path}"]


@pytest.mark.parametrize(
    ("status", "error_type", "expected"),
    [(413, HopliteError, "413 .* upload limit"), (507, RegistryUnavailableError, "507 .* that the server is running")],
)
def test_check_artifact_store_distinguishes_proxy_rejection_from_outage(tmp_path, status, error_type, expected):
    response = {
        "experiment": {"experiment_id": "1", "lifecycle_stage": "active"},
        "run": {"info": {"run_id": tmp_path.name, "experiment_id": "1", "artifact_uri": "mlflow-artifacts:/1"}},
    }

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            body_size = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status if body_size > 2**20 else 200)  # nginx's default limit
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

        def do_POST(self):
            self.do_GET()

        def do_PUT(self):
            self.do_GET()

    with serve_http(ProxyHandler) as url, pytest.raises(HopliteError, match=expected) as error:
        Registry(create_workspace(tmp_path, f'[mlflow]\nurl = "{url}"\n')).check_artifact_store()
    assert error.type is error_type
