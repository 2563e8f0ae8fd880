"""A provider, two Ray nodes, Prefect, MLflow on PostgreSQL and SeaweedFS, on six hosts."""

import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path

from hoplite_core.workspace.layout import Workspace
from hoplite_tasks.mlflow_backend.registry import Registry
from tests.drills import services
from tests.support.commands import list_surviving_processes, run_hoplite
from tests.support.cycles import (
    STRONG_THREAT,
    WEAK_THREAT,
    get_consistent_champion,
    pull_and_check_release,
    write_settings,
)
from tests.support.delivery import Provider
from tests.support.network import create_linked_hosts
from tests.support.seaweed import isolate_from_aws, run_seaweed
from tests.support.servers import LENIENT_GATE, PrefectApi, run_up_command

# The variable that `hoplite doctor` must name for each check that fails on wrong credentials.
CREDENTIAL_HINTS = {
    "Bucket": "AWS_SECRET",
    "Data remote": "AWS_SECRET",
    "MLflow": "MLFLOW_TRACKING_PASSWORD",
    "Prefect": "PREFECT_API_AUTH_STRING",
    "Ray": "RAY_AUTH_TOKEN",
}


def check_doctor(variables):
    credential_names = [*services.CREDENTIAL_VARIABLES, "AWS_SECRET_ACCESS_KEY"]
    wrong_variables = variables | dict.fromkeys(credential_names, "wrong:wrong")
    checks = run_hoplite("doctor", "--json", **wrong_variables).json["checks"]
    failures = {check["subject"]: check["detail"] for check in checks if not check["ok"]}
    assert failures.keys() == CREDENTIAL_HINTS.keys(), failures
    for subject, hint in CREDENTIAL_HINTS.items():
        assert hint in failures[subject]
    result = run_hoplite("doctor", **variables)
    assert result.returncode == 0, result.stdout
    assert "Ray: 2 nodes with 2 CPU" in result.stdout


def run_deployed_cycle(workspace, prefect_url, variables):
    """Run one cycle through `hoplite up`, which must start neither Prefect nor Ray."""
    with run_up_command(workspace, **variables) as up:
        assert up.startup["prefect"] == prefect_url
        assert up.find_process("prefect_server") is None
        assert up.find_process("gcs") is None
        prefect = PrefectApi(prefect_url, variables["PREFECT_API_AUTH_STRING"])
        run_id = prefect.start_run()
        final_state = prefect.wait_for_final_state(run_id)
        assert final_state["type"] == "COMPLETED", final_state
        assert "bars: train" in [task["name"] for task in prefect.list_run_items("task_runs", run_id)]


def test_three_cycles_on_external_servers_with_node_failure(tmp_path, monkeypatch):
    workspace = Workspace.from_path(tmp_path / "provider")
    isolate_from_aws(monkeypatch)
    with create_linked_hosts(6) as hosts, ExitStack() as stack:
        provider_host, head_host, worker_host, s3_host, mlflow_host, prefect_host = hosts
        with s3_host.enter_namespace():
            s3 = stack.enter_context(run_seaweed(tmp_path / "seaweed", s3_host.address))
            package_bucket = s3.create_bucket()
            data_bucket = s3.create_bucket()
            artifact_bucket = s3.create_bucket()
        with mlflow_host.enter_namespace():
            database_uri = stack.enter_context(services.run_postgres())
            mlflow_url = stack.enter_context(
                services.run_mlflow(
                    tmp_path / "mlflow", mlflow_host.address, database_uri, artifact_bucket.url, **s3.environment
                )
            )
        with prefect_host.enter_namespace():
            prefect_url = stack.enter_context(services.run_prefect(tmp_path / "prefect", prefect_host.address))
        with head_host.enter_namespace():
            stack.enter_context(services.run_ray_node(tmp_path / "head", head_host.address, cpu_count=1))
        with worker_host.enter_namespace():
            worker_node = stack.enter_context(
                services.run_ray_node(
                    tmp_path / "worker", worker_host.address, cpu_count=1, head_address=head_host.address
                )
            )
        stack.enter_context(provider_host.enter_namespace())
        variables = services.CREDENTIAL_VARIABLES | s3.environment | {"HOPLITE_WORKSPACE": str(workspace.root)}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        sections = {
            "bucket": {"url": package_bucket.url},
            "data_remote": {"url": data_bucket.url},
            "ray": {"address": f"{head_host.address}:6379"},
            "mlflow": {"url": mlflow_url},
            "prefect": {"url": f"{prefect_url}/api"},
            "keep": {"runs": 1},
            **LENIENT_GATE,
        }
        write_settings(workspace, sections, bars={}, other={})
        check_doctor(variables)

        first = run_hoplite("run", "--json", **variables)
        assert [run["release"] for run in first.json["hoplites"]] == [1, 1], first.stderr
        assert list_surviving_processes(first.processes) == []

        # The second cycle distributes one training over both nodes.
        threats = [WEAK_THREAT, STRONG_THREAT]
        write_settings(workspace, sections, bars={"threats": threats, "workers": 2}, other={"steps": 10})
        run_deployed_cycle(workspace, prefect_url, variables)
        report = json.loads((workspace.list_run_directories("bars")[-1] / "report.json").read_bytes())
        assert report["training"]["workers"] == 2

        # The third loses a node during training.
        timed_training = {"steps": None, "budget": "20s", "threats": threats}
        write_settings(workspace, sections, bars=timed_training, other=timed_training)
        kill_node = (lambda _: os.killpg(worker_node.pid, signal.SIGKILL), ": validation")
        third = run_hoplite("run", "--json", stop=kill_node, **variables)
        assert third.returncode == 0, third.stderr
        assert "A Ray worker died" in Path(third.json["log"]).read_text()

        assert get_consistent_champion(workspace) == 2
        assert get_consistent_champion(workspace, "other") == 2
        assert pull_and_check_release(Provider(workspace).invite_consumer(tmp_path / "consumer", ["bars"])) == 2
        assert not {"registry", "bucket"} & {path.name for path in workspace.root.iterdir()}
        client = Registry(workspace).client
        assert len(client.search_model_versions("name = 'other'")) == len(workspace.list_run_directories("other")) == 2

        assert run_hoplite("remove", "other", "--yes", **variables).returncode == 0
        artifacts = s3.create_client().list_objects_v2(Bucket=artifact_bucket.name)["Contents"]
        model_count = sum(artifact["Key"].endswith("model.onnx") for artifact in artifacts)
        assert model_count == len(workspace.list_run_directories("bars"))
        assert [model.name for model in client.search_registered_models()] == ["bars"]
