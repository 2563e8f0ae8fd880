"""Each function that uses a private API of Prefect, MLflow or Ray. A failure here blocks raising that library's cap."""

import asyncio
import inspect
from contextlib import ExitStack
from unittest import mock

import httpx
import pytest
import ray
from mlflow import MlflowClient
from mlflow.entities import ViewType
from prefect import flow
from prefect.runner import _scheduled_run_poller as poller
from ray.train.v2._internal import exceptions as controller_errors
from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

from hoplite_core.errors import HopliteError
from hoplite_flows.prefect_server import get_app_mode_variables
from hoplite_flows.scheduler import configure_poll_retries, set_hoplite_choices
from hoplite_tasks.mlflow_backend.registry import purge_experiment, purge_run
from hoplite_tasks.ray_backend.cluster import init_driver
from hoplite_tasks.ray_backend.executor import WorkerDiedError
from hoplite_tasks.ray_backend.worker_group import convert_training_failure


def test_configure_poll_retries_continues_polling_through_outage(monkeypatch):
    errors = [InterruptedError("the outage is over"), *[httpx.ConnectError("down")] * 20]

    async def poll_server():
        raise errors.pop()

    monkeypatch.setattr(poller, "critical_service_loop", poller.critical_service_loop)  # restored after the test
    configure_poll_retries()
    with pytest.raises(InterruptedError):
        asyncio.run(poller.critical_service_loop(workload=poll_server, interval=0.001))


def test_set_hoplite_choices_changes_deployment_schema():
    @flow
    def example_flow(hoplites: list[str]):
        pass

    set_hoplite_choices(example_flow, ["signs"])
    schema = example_flow.to_deployment("example")._parameter_openapi_schema
    assert schema.properties["hoplites"]["items"]["enum"] == ["signs"]


def test_get_app_mode_variables_are_read_by_prefect():
    from prefect.server.api import server

    for variable in get_app_mode_variables(ephemeral=True):
        assert variable in inspect.getsource(server)


def test_purge_run_and_purge_experiment_remove_rows(tmp_path):
    client = MlflowClient(tracking_uri=f"sqlite:///{tmp_path}/mlflow.db")
    experiment_id = client.create_experiment("example", artifact_location=str(tmp_path))
    run_id = client.create_run(experiment_id).info.run_id
    client.delete_run(run_id)
    purge_run(client, run_id)
    assert list(client.search_runs([experiment_id], run_view_type=ViewType.ALL)) == []
    client.delete_experiment(experiment_id)
    purge_experiment(client, experiment_id)
    assert client.get_experiment_by_name("example") is None


def test_convert_training_failure_with_startup_timeout():
    error = ControllerError(controller_errors.WorkerGroupStartupTimeoutError(num_workers=2))
    assert convert_training_failure(error, worker_count=2) is None


def test_convert_training_failure_with_insufficient_cluster():
    error = ControllerError(controller_errors.InsufficientClusterResourcesError("Only 1 GPU."))
    assert "workers=2" in str(convert_training_failure(error, worker_count=2))


def test_convert_training_failure_with_worker_errors():
    hoplite_error = HopliteError("Training diverged.")
    mixed_failure = WorkerGroupError("failed", {0: RuntimeError("connection closed"), 1: hoplite_error})
    assert convert_training_failure(mixed_failure, worker_count=2) is hoplite_error
    crash = WorkerGroupError("failed", {0: RuntimeError("connection closed")})
    assert isinstance(convert_training_failure(crash, worker_count=2), WorkerDiedError)


def test_init_driver_passes_option_supported_by_ray(tmp_path):
    init_source = inspect.getsource(ray.init)
    with mock.patch.multiple(ray, init=mock.DEFAULT, shutdown=mock.DEFAULT) as mocks, ExitStack() as stack:
        init_driver(stack, "127.0.0.1:6379", node_directory=tmp_path)
    assert mocks["init"].call_args.kwargs["_temp_dir"] == str(tmp_path)
    assert 'kwargs.pop("_temp_dir"' in init_source
