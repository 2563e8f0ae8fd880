"""Ownership of the models, experiments and runs in MLflow, since a server may also have other users' records."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType
from mlflow.entities.model_registry import RegisteredModel

from hoplite_core.delivery.repository.operations import get_provider_id
from hoplite_core.reports.run_report import RunReport, read_report
from hoplite_core.utils.filesystem import exists
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import REPORT_FILE

CYCLE_TAG = "cycle"
PROVIDER_TAG = "hoplite.provider"
_MAX_RUNS = 50_000


@dataclass(frozen=True)
class RegistryOwnership:
    """Lookup of the records that have this provider's tag. Untagged records that match the local runs get the tag."""

    workspace: Workspace
    client: MlflowClient
    is_server: bool

    def get_tags(self) -> dict[str, str]:
        """Return the tags that mark a record as this provider's."""
        return {PROVIDER_TAG: get_provider_id(self.workspace)}

    def find_model(self, name: str) -> RegisteredModel | None:
        """Return the registered model `name` regardless of the owner, or None if no such model exists."""
        return next(iter(self.client.search_registered_models(f"name = '{name}'")), None)

    def claim_model(self, model: RegisteredModel) -> bool:
        """Return whether this provider owns `model`. An untagged model is tagged if all versions are of owned runs."""
        if self._has_provider_tag(model.tags):
            return True
        run_ids = {run.info.run_id for run in self.list_runs(model.name)}
        versions = self.client.search_model_versions(f"name = '{model.name}'")
        if versions:
            is_owned = all(CYCLE_TAG in version.tags and version.run_id in run_ids for version in versions)
        else:  # its first registration was interrupted, possibly before the run was logged
            is_owned = (bool(run_ids) or not self.is_server) and not (model.tags or model.description)
        if is_owned:
            self.client.set_registered_model_tag(model.name, PROVIDER_TAG, get_provider_id(self.workspace))
        return is_owned

    def list_experiments(self, name: str) -> list[Experiment]:
        """List this provider's experiments for hoplite `name`: `hoplite/NAME`, with or without a suffix."""
        experiments = self.client.search_experiments(ViewType.ALL, filter_string=f"name LIKE 'hoplite/{name}%'")
        return [
            experiment
            for experiment in experiments
            if experiment.name.split(" ")[0] == f"hoplite/{name}" and self._claim_experiment(name, experiment)
        ]

    def list_runs(self, name: str, filter_string: str = "") -> list[Run]:
        """List this provider's Hoplite runs of `name` that match `filter_string`, including deleted runs."""
        runs = self.search_runs(self.list_experiments(name), filter_string)
        return [run for run in runs if self._is_hoplite_run(name, run)]

    def search_runs(
        self, experiments: Sequence[Experiment], filter_string: str = "", view: int = ViewType.ALL
    ) -> list[Run]:
        """List the runs in `experiments` that match `filter_string` and `view`, including other users' runs."""
        experiment_ids = [experiment.experiment_id for experiment in experiments]
        return list(self.client.search_runs(experiment_ids, filter_string, view, _MAX_RUNS)) if experiments else []

    def _has_provider_tag(self, tags: dict[str, str]) -> bool:
        """Return True if `tags` has this provider's ID. Any ID matches in a local database, which may be a copy."""
        if PROVIDER_TAG not in tags:
            return False
        return not self.is_server or tags[PROVIDER_TAG] == get_provider_id(self.workspace)

    def _claim_experiment(self, name: str, experiment: Experiment) -> bool:
        if self._has_provider_tag(experiment.tags):
            return True
        is_active = experiment.lifecycle_stage == "active"
        if self.is_server:
            runs = self.search_runs([experiment], view=ViewType.ACTIVE_ONLY)
            is_owned = is_active and self._match_local_runs(name, runs)
        else:
            is_owned = experiment.artifact_location.endswith(f"/artifacts/{name}")
        if is_owned and is_active:
            self.client.set_experiment_tag(experiment.experiment_id, PROVIDER_TAG, get_provider_id(self.workspace))
        return bool(is_owned)

    def _is_hoplite_run(self, name: str, run: Run) -> bool:
        if PROVIDER_TAG in run.data.tags or {"data_version", "threats"} <= run.data.params.keys():
            return True
        if run.data.params:
            return False
        # Logging may have been interrupted before the parameters were written.
        return any(path.name == run.info.run_name for path in self.workspace.list_run_directories(name))

    def _match_local_runs(self, name: str, runs: Iterable[Run]) -> bool:
        """Return True if each Hoplite run in `runs` has a run directory, and the reports (at least one) all match.

        Cycle IDs alone prove nothing: workspaces with the same schedule have the same ones.
        """
        directories = {path.name: path for path in self.workspace.list_run_directories(name)}
        matches = []
        for run in (run for run in runs if self._is_hoplite_run(name, run)):
            if run.info.run_name not in directories:
                return False
            if run.data.params and exists(directories[run.info.run_name] / REPORT_FILE):
                matches.append(_matches_report(run, read_report(directories[run.info.run_name])))
        return bool(matches) and all(matches)


def get_split_metrics(report: RunReport) -> dict[str, float]:
    """Return the image count and the accuracies of each evaluation in `report`, keyed by MLflow metric name."""
    metrics: dict[str, float] = {}
    for prefix, summary in {"test": report.test, "gate": report.gate, "before": report.pretrained}.items():
        if summary:
            metrics[f"{prefix}_images"] = summary.image_count
            metrics[f"{prefix}_clean_accuracy"] = summary.clean_accuracy
            metrics[f"{prefix}_robust_accuracy"] = summary.robust_accuracy
    return metrics


def _matches_report(run: Run, report: RunReport) -> bool:
    parameters = {"seed": str(report.seed), "data_version": report.data.version}
    has_same_parameters = parameters.items() <= run.data.params.items()
    return bool(has_same_parameters and get_split_metrics(report).items() <= run.data.metrics.items())
