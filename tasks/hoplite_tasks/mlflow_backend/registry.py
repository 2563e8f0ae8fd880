"""The MLflow registry of every challenger. Its content is derived from the run directories and the ledger.

A hoplite is a registered model and an experiment. Each of its runs is a model version whose `cycle` tag is the name of
the run's directory, called `cycle_id` here to distinguish it from MLflow's own run ID.
"""

import shlex
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, RunInfo
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sqlalchemy.exc import SQLAlchemyError

from hoplite_core.delivery.repository.ledger import Ledger, select_champion
from hoplite_core.delivery.repository.operations import get_provider_id
from hoplite_core.errors import HopliteError
from hoplite_core.reports.run_report import RunReport, read_report
from hoplite_core.utils import environment
from hoplite_core.utils.filesystem import compute_file_sha256, create_private_directory, exists, iter_matching_paths
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.ownership import delete_path
from hoplite_core.workspace.run_directory import (
    CLEANING_REPORT_FILE,
    DATA_LOCK_FILE,
    ONNX_FILE,
    PER_IMAGE_FILE,
    REPORT_FILE,
    REPORT_PAGE_FILE,
    STATE_DICT_FILE,
    WEIGHTS_FILE,
)
from hoplite_tasks.dvc_backend.repository import DataVersion
from hoplite_tasks.mlflow_backend.ownership import CYCLE_TAG, PROVIDER_TAG, RegistryOwnership, get_split_metrics

CHAMPION_ALIAS = "champion"
CHALLENGER_ALIAS = "challenger"

_REPORT_DIGEST_TAG = "report_sha256"
_MODEL_ARTIFACT_DIRECTORY = "model"
_RUN_ID_PATTERN = "[0-9a-f]" * 32
_HEALTH_CHECK_NAME = ".doctor"
_HEALTH_CHECK_BYTES = 2**21  # above the default upload limit of common proxies
_MAX_CAUSE_LENGTH = 300
_CLIENT_VARIABLES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the flow retries, and limits the total wait of a cycle
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class RegistryUnavailableError(HopliteError):
    """The MLflow server is unreachable, or cannot reach its own stores."""


def get_database_uri(workspace: Workspace) -> str:
    """Return the SQLAlchemy URI of the SQLite registry in `workspace`, with `%` and `?` in the path escaped."""
    return "sqlite:///" + str(workspace.registry_directory / "mlflow.db").replace("%", "%25").replace("?", "%3F")


class Registry:
    """The MLflow server at `mlflow.url`, or else a SQLite database in the workspace.

    Every public method raises `RegistryUnavailableError` in an outage, and `HopliteError` for other MLflow errors.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._server_url = workspace.read_settings().mlflow.url

    def __str__(self) -> str:
        return self._server_url or str(self._workspace.registry_directory)

    @cached_property
    def client(self) -> MlflowClient:
        environment.set_default_variables(_CLIENT_VARIABLES)
        if not self._server_url:
            create_private_directory(self._workspace.registry_directory)
            # If the user created registry/, it is not private.
            create_private_directory(self._workspace.registry_directory / "artifacts")
        uri = self._server_url or get_database_uri(self._workspace)
        return MlflowClient(tracking_uri=uri, registry_uri=uri)

    @cached_property
    def _ownership(self) -> RegistryOwnership:
        return RegistryOwnership(self._workspace, self.client, is_server=bool(self._server_url))

    def check_connection(self) -> None:
        """Query the registered models to verify the connection. The query also creates the tables of a new database."""
        with self._open_session():
            self.client.search_registered_models(max_results=1)

    def check_artifact_store(self) -> None:
        """Upload and delete a test artifact, since a reachable server may still be unable to store a model."""
        self.check_connection()
        if not self._server_url:
            return
        with self._open_session(), TemporaryDirectory() as directory:
            run = self.client.create_run(self._ensure_experiment(_HEALTH_CHECK_NAME)).info
            artifact_path = Path(directory, "probe")
            artifact_path.write_bytes(bytes(_HEALTH_CHECK_BYTES))
            self.client.log_artifact(run.run_id, str(artifact_path))
            self._delete_run(_HEALTH_CHECK_NAME, run)

    def register_challenger(self, name: str, cycle_id: str) -> None:
        """Register run `cycle_id` as a version of model `name`, and set the `challenger` alias to that version."""
        with self._open_session():
            self.client.set_registered_model_alias(name, CHALLENGER_ALIAS, self._ensure_version(name, cycle_id).version)

    def record_verdict(self, name: str, cycle_id: str) -> str:
        """Upload the final report of run `cycle_id`, and reconcile model `name` so `champion` matches the ledger.

        Returns:
            The URL of the report in MLflow's UI, relative to the server.
        """
        with self._open_session():
            run = self._upload_report(name, self._ensure_version(name, cycle_id))
            self._reconcile_hoplite(name, Ledger(self._workspace.ledger_file))
        return f"/#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/{REPORT_PAGE_FILE}"

    def reconcile(self) -> None:
        """Register every evaluated run that has no model version, and update all aliases and tags from the ledger.

        One hoplite's error does not stop the others. The first such error is raised at the end.
        """
        self.check_connection()
        ledger = Ledger(self._workspace.ledger_file)
        errors = []
        for name in sorted({*ledger.list_names(), *self._workspace.read_settings().hoplites}):
            try:
                with self._open_session():
                    self._reconcile_hoplite(name, ledger)
            except RegistryUnavailableError:
                raise
            except (HopliteError, OSError) as error:
                errors.append(f"MLflow is out of date for {name}: {error}")
        if len(errors) > 1:
            raise HopliteError(f"{errors[0]} MLflow is also out of date for {len(errors) - 1} more hoplites.")
        if errors:
            raise HopliteError(errors[0])

    def prune_run(self, name: str, cycle_id: str, *, released: bool) -> None:
        """Delete run `cycle_id` and its version. If `released`, keep both, with metrics, report.json and dvc.lock."""
        with self._open_session():
            if not released and self._owns_model(name):
                for version in self._list_versions(name, CYCLE_TAG, cycle_id):
                    self.client.delete_model_version(name, version.version)
            for run in self._list_runs(name, cycle_id):
                if released:
                    pruned_paths = {_MODEL_ARTIFACT_DIRECTORY, CLEANING_REPORT_FILE, REPORT_PAGE_FILE, PER_IMAGE_FILE}
                    self._delete_artifacts(name, run, pruned_paths)
                else:
                    self._delete_run(name, run)

    def erase_hoplite(self, name: str) -> list[str]:
        """Delete this provider's records of `name`, and return a description of each record that was kept."""
        with self._open_session():
            kept = self._erase_model(name)
            for run in self._list_runs(name):
                self._delete_run(name, run)
            foreign_run_ids = set()
            for experiment in self._ownership.list_experiments(name):
                runs = self._ownership.search_runs([experiment])
                if run_ids := {run.info.run_id for run in runs if run.info.lifecycle_stage == "active"}:
                    foreign_run_ids |= run_ids
                    kept.append(f"the experiment {experiment.name!r} in {self}: it has runs that Hoplite did not log.")
                else:
                    self._delete_experiment(experiment)
            self._delete_local_artifacts(name, except_run_ids=foreign_run_ids)
        return kept

    def find_data_version(self, name: str, tag: str, value: object) -> DataVersion | None:
        """Return the data version of the newest model version whose `tag` has `value`, or None."""
        with self._open_session(), TemporaryDirectory() as directory:
            versions = self._list_versions(name, tag, value)
            if not versions:
                return None
            newest = max(versions, key=lambda version: int(version.version))
            run = self.client.get_run(str(newest.run_id))
            artifacts = self._open_artifacts(name, run.info)
            if DATA_LOCK_FILE not in [artifact.path for artifact in artifacts.list_artifacts()]:
                return None
            lock = Path(artifacts.download_artifacts(DATA_LOCK_FILE, directory)).read_text(encoding="utf-8")
            return DataVersion(version=run.data.params["data_version"], lock=lock)

    @contextmanager
    def _open_session(self) -> Iterator[None]:
        """Hold the registry lock during the block, and convert MLflow, SQL and HTTP errors to `HopliteError`.

        The first session creates the tables, and concurrent sessions could register a run twice.
        """
        try:
            with self._workspace.create_lock("registry"):
                yield
        except (MlflowException, SQLAlchemyError, requests.RequestException) as error:
            raise self._convert_error(error) from error

    def _convert_error(self, error: Exception) -> HopliteError:
        cause = str(error).splitlines()[0][:_MAX_CAUSE_LENGTH].rstrip(".")
        if not self._server_url:
            if "out-of-date database schema" in cause:
                command = shlex.join(["mlflow", "db", "upgrade", get_database_uri(self._workspace)])
                return HopliteError(f"An earlier MLflow wrote {self}. Run `hoplite backup`, then `{command}`.")
            return HopliteError(
                f"MLflow cannot use {self}: {cause}. Check the free disk space, repair the database, or move the "
                "directory away: the retained runs are then registered again."
            )
        if _get_http_status(error) < HTTPStatus.INTERNAL_SERVER_ERROR:
            return HopliteError(
                f"MLflow at {self} rejected a request: {cause}. Check mlflow.url, MLFLOW_TRACKING_USERNAME, "
                "MLFLOW_TRACKING_PASSWORD, and any proxy's upload limit."
            )
        return RegistryUnavailableError(f"Cannot use MLflow at {self}: {cause}. Check that the server is running.")

    def _reconcile_hoplite(self, name: str, ledger: Ledger) -> None:
        if self._owns_model(name):  # first, so that no error below leaves the alias on a withdrawn release
            self._apply_ledger(name, ledger)
        evaluated_runs = [
            directory
            for directory in self._workspace.list_run_directories(name)
            if exists(directory / REPORT_FILE) and exists(directory / WEIGHTS_FILE)
        ]
        champion = ledger.get_champion(name)
        if not (evaluated_runs or champion):
            return
        self._ensure_model(name)
        versions_by_cycle = {version.tags.get(CYCLE_TAG): version for version in self._list_versions(name)}
        for directory in evaluated_runs:
            version = versions_by_cycle.get(directory.name) or self._ensure_version(name, directory.name)
            if version.tags.get(_REPORT_DIGEST_TAG) != compute_file_sha256(directory / REPORT_FILE):
                self._upload_report(name, version)
        if evaluated_runs:
            challenger = self._ensure_version(name, evaluated_runs[-1].name)
            self.client.set_registered_model_alias(name, CHALLENGER_ALIAS, challenger.version)
        if champion and champion.record.run_id:
            self._ensure_version(name, champion.record.run_id)
        self._apply_ledger(name, ledger)

    def _apply_ledger(self, name: str, ledger: Ledger) -> None:
        """Set the `release` and `withdrawn` version tags and the `champion` alias of model `name` from `ledger`."""
        versions_by_cycle = {
            version.tags[CYCLE_TAG]: version for version in self._list_versions(name) if CYCLE_TAG in version.tags
        }
        releases = ledger.list_releases(name)
        champion = select_champion(releases)
        if champion and (version := versions_by_cycle.get(champion.record.run_id)):
            self.client.set_registered_model_alias(name, CHAMPION_ALIAS, version.version)
        else:
            self.client.delete_registered_model_alias(name, CHAMPION_ALIAS)
        for release in releases:
            if version := versions_by_cycle.get(release.record.run_id):
                self._set_tags(version, {"release": release.number, "withdrawn": "true" if release.withdrawn else None})

    def _upload_report(self, name: str, version: ModelVersion) -> RunInfo:
        """Upload the report files of `version`, set the description and tags from the report, and return the run."""
        directory = self._workspace.get_run_directory(name, version.tags[CYCLE_TAG])
        digest = compute_file_sha256(directory / REPORT_FILE)
        report = read_report(directory)
        run: RunInfo = self.client.get_run(str(version.run_id)).info
        artifacts = self._open_artifacts(name, run)
        for file_name in (REPORT_FILE, REPORT_PAGE_FILE, PER_IMAGE_FILE):
            if exists(directory / file_name):  # a pruned release has only report.json
                artifacts.log_artifact(str(directory / file_name))
        if report.notes:
            self.client.update_model_version(name, version.version, report.notes)
        # Set the digest last: it marks the other tags and the artifacts as up to date.
        tags = {"release": report.release, "approval": report.approval, "reason": report.reason}
        self._set_tags(version, tags | {_REPORT_DIGEST_TAG: digest})
        return run

    def _set_tags(self, version: ModelVersion, tags: Mapping[str, object]) -> None:
        """Set each entry of `tags` on `version` if the value has changed. A value of None deletes the tag."""
        for key, value in tags.items():
            if value is None and key in version.tags:
                self.client.delete_model_version_tag(version.name, version.version, key)
            elif value is not None and version.tags.get(key) != str(value):
                self.client.set_model_version_tag(version.name, version.version, key, value)

    def _owns_model(self, name: str) -> bool:
        model = self._ownership.find_model(name)
        return model is not None and self._ownership.claim_model(model)

    def _ensure_model(self, name: str) -> None:
        """Create the registered model `name` if missing. Raise `HopliteError` if the model has another owner."""
        model = self._ownership.find_model(name)
        if model is None:
            self.client.create_registered_model(name, self._ownership.get_tags())
        elif not self._ownership.claim_model(model):
            raise HopliteError(
                f"The registered model {name!r} in {self} is not this provider's, so it is not changed. Rename "
                f"it in MLflow, or use another mlflow.url. If it is this hoplite's, give it and the experiment "
                f"hoplite/{name} the tag {PROVIDER_TAG}={get_provider_id(self._workspace)}."
            )

    def _erase_model(self, name: str) -> list[str]:
        model = self._ownership.find_model(name)
        if model is None:
            return []
        if not self._ownership.claim_model(model):
            return [f"the registered model {name!r} in {self}: it is not this provider's."]
        versions = self._list_versions(name)
        own_versions = [version for version in versions if CYCLE_TAG in version.tags]
        if len(own_versions) == len(versions):
            self.client.delete_registered_model(name)
            return []
        for version in own_versions:
            self.client.delete_model_version(name, version.version)
        return [f"the registered model {name!r} in {self}: it has versions that Hoplite did not register."]

    def _list_versions(self, name: str, tag: str | None = None, value: object = None) -> list[ModelVersion]:
        filter_string = f"name = '{name}'"
        if tag:
            filter_string += f" and tags.{tag} = '{value}'"
        return list(self.client.search_model_versions(filter_string))

    def _ensure_version(self, name: str, cycle_id: str) -> ModelVersion:
        """Return the version of model `name` for run `cycle_id`. Log and register the run if no version exists."""
        self._ensure_model(name)
        if versions := self._list_versions(name, CYCLE_TAG, cycle_id):
            return versions[0]
        for incomplete_run in self._list_runs(name, cycle_id):
            self._delete_run(name, incomplete_run)
        run = self._log_run(name, self._workspace.get_run_directory(name, cycle_id))
        source = f"{run.artifact_uri}/{_MODEL_ARTIFACT_DIRECTORY}"
        return self.client.create_model_version(name, source, run.run_id, tags={CYCLE_TAG: cycle_id})

    def _log_run(self, name: str, directory: Path) -> RunInfo:
        report = read_report(directory)
        tags = self._ownership.get_tags()
        run: RunInfo = self.client.create_run(self._ensure_experiment(name), tags=tags, run_name=report.run_id).info
        self.client.log_batch(run.run_id, metrics=_build_metrics(report), params=_build_parameters(report))
        model_files = [ONNX_FILE, WEIGHTS_FILE]
        if exists(directory / STATE_DICT_FILE):
            model_files.append(STATE_DICT_FILE)
        for file_name in model_files:
            self.client.log_artifact(run.run_id, str(directory / file_name), _MODEL_ARTIFACT_DIRECTORY)
        for file_name in (REPORT_FILE, DATA_LOCK_FILE, CLEANING_REPORT_FILE):
            self.client.log_artifact(run.run_id, str(directory / file_name))
        self.client.set_terminated(run.run_id)
        return run

    def _list_runs(self, name: str, cycle_id: str | None = None) -> list[RunInfo]:
        filter_string = "" if cycle_id is None else f"attributes.run_name = '{cycle_id}'"
        return [run.info for run in self._ownership.list_runs(name, filter_string)]

    def _delete_run(self, name: str, run: RunInfo) -> None:
        """Delete `run` and the run's artifacts. A server keeps the database rows until `mlflow gc` runs."""
        self._delete_artifacts(name, run)
        if run.lifecycle_stage == "active":
            self.client.delete_run(run.run_id)
        if not self._server_url:
            purge_run(self.client, run.run_id)
            delete_path(self._get_artifact_root(name) / run.run_id)

    def _delete_artifacts(self, name: str, run: RunInfo, paths: Container[str] | None = None) -> None:
        """Delete the top-level artifacts of `run` that are in `paths`, or all artifacts if `paths` is None."""
        artifacts = self._open_artifacts(name, run)
        for artifact in artifacts.list_artifacts():
            if paths is None or artifact.path in paths:
                artifacts.delete_artifacts(artifact.path)

    def _delete_local_artifacts(self, name: str, except_run_ids: Container[str]) -> None:
        """Delete the local artifact directories of `name`, except `except_run_ids`, even if a server is now in use."""
        if not exists(self._workspace.registry_directory / "mlflow.db"):
            return
        for directory in iter_matching_paths(self._get_artifact_root(name), _RUN_ID_PATTERN):
            if directory.name not in except_run_ids:
                delete_path(directory)
        with suppress(OSError):
            self._get_artifact_root(name).rmdir()

    def _open_artifacts(self, name: str, run: RunInfo) -> ArtifactRepository:
        """Open the artifact repository of `run`. A local run's stored URI is ignored: the workspace may have moved."""
        if self._server_url:
            return get_artifact_repository(run.artifact_uri, tracking_uri=self._server_url)
        return get_artifact_repository((self._get_artifact_root(name) / run.run_id / "artifacts").as_uri())

    def _get_artifact_root(self, name: str) -> Path:
        return self._workspace.registry_directory / "artifacts" / name

    def _ensure_experiment(self, name: str) -> str:
        """Return the ID of the active experiment for hoplite `name`, creating the experiment if necessary.

        An experiment's artifact location is immutable, so a workspace that has moved gets a new experiment.
        """
        artifact_location = None if self._server_url else self._get_artifact_root(name).as_uri()
        own_experiments = {experiment.name: experiment for experiment in self._ownership.list_experiments(name)}
        experiment_name = f"hoplite/{name}"
        suffixed_name = f"{experiment_name} ({get_provider_id(self._workspace)[:8]})"
        if suffixed_name in own_experiments or (
            experiment_name not in own_experiments and self.client.get_experiment_by_name(experiment_name)
        ):
            experiment_name = suffixed_name  # someone else has the plain name
        if experiment := own_experiments.get(experiment_name):
            if artifact_location in (None, experiment.artifact_location) and experiment.lifecycle_stage == "active":
                return str(experiment.experiment_id)
            self._rename_obsolete_experiment(experiment)
        tags = self._ownership.get_tags()
        return self.client.create_experiment(experiment_name, artifact_location=artifact_location, tags=tags)

    def _rename_obsolete_experiment(self, experiment: Experiment) -> None:
        """Append the experiment ID to the name of `experiment`, so that a new experiment can use the original name."""
        is_deleted = experiment.lifecycle_stage != "active"
        if is_deleted:
            self.client.restore_experiment(experiment.experiment_id)
        self.client.rename_experiment(experiment.experiment_id, f"{experiment.name} ({experiment.experiment_id})")
        if is_deleted:  # restoring it also restored its runs
            self.client.delete_experiment(experiment.experiment_id)

    def _delete_experiment(self, experiment: Experiment) -> None:
        if experiment.lifecycle_stage == "active":
            self.client.delete_experiment(experiment.experiment_id)
        if not self._server_url:
            purge_experiment(self.client, experiment.experiment_id)


def purge_run(client: MlflowClient, run_id: str) -> None:
    """Remove the rows of the deleted run `run_id` from the local database of `client`. Uses a private MLflow API.

    `mlflow gc` would also delete the artifacts at the run's stored URI, which may be in another copy of the workspace.
    """
    client._tracking_client.store._hard_delete_run(run_id)


def purge_experiment(client: MlflowClient, experiment_id: str) -> None:
    """Remove the rows of the deleted `experiment_id` from the local database of `client`. Uses a private MLflow API."""
    client._tracking_client.store._hard_delete_experiment(experiment_id)


def _get_http_status(error: Exception) -> int:
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    # Artifact uploads raise the exceptions of `requests` unwrapped.
    return getattr(getattr(error, "response", None), "status_code", HTTPStatus.INTERNAL_SERVER_ERROR)


def _build_parameters(report: RunReport) -> list[Param]:
    parameters = {
        "seed": report.seed,
        "threats": ", ".join(report.threats),
        "defences": ", ".join(report.defences),
        "data_version": report.data.version,
        **report.training.to_dict(),
    }
    return [Param(key, str(value)) for key, value in parameters.items()]


def _build_metrics(report: RunReport) -> list[Metric]:
    timestamp_ms = round(time.time() * 1000)
    metrics = []
    for point in report.validation_history:
        metrics += [
            Metric("train_loss", point.loss, timestamp_ms, point.step),
            Metric("validation_clean_accuracy", point.clean_accuracy, timestamp_ms, point.step),
            Metric("validation_attacked_accuracy", point.robust_accuracy, timestamp_ms, point.step),
        ]
    metrics += [Metric(key, value, timestamp_ms, step=0) for key, value in get_split_metrics(report).items()]
    return metrics
