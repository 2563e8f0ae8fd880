"""The server's Prometheus metrics."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from hoplite.server.model_repository import BackgroundUpdater, ModelRepository
from hoplite_core.delivery.client.state import InstallStatus

_LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServerMetrics:
    """A registry with the request metrics, and a collector for the state of `repository` and `updater`."""

    def __init__(self, repository: ModelRepository, updater: BackgroundUpdater) -> None:
        self._repository = repository
        self._updater = updater
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)
        create_counter = partial(Counter, labelnames=["hoplite"], registry=self.registry)
        self.requests = create_counter("hoplite_requests", "Inference requests.", labelnames=["hoplite", "code"])
        self.request_seconds = Histogram(
            "hoplite_request_seconds",
            "Latency of inference requests.",
            labelnames=["hoplite"],
            buckets=_LATENCY_BUCKETS_S,
            registry=self.registry,
        )
        self.images = create_counter("hoplite_images", "Images classified.")
        self.suspicious_images = create_counter("hoplite_suspicious_images", "Images that a detector flagged.")

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are computed at scrape time."""
        models = self._repository.models
        releases = GaugeMetricFamily("hoplite_served_release", "The release in use, or 0.", labels=["hoplite"])
        states = GaugeMetricFamily(
            "hoplite_state", "1 for the state that `hoplite status` shows.", labels=["hoplite", "state"]
        )
        for name in {*models, *self._repository.unavailable_reasons}:
            releases.add_metric([name], models[name].manifest.release if name in models else 0)
            current_status = self._repository.state.summarize_installation(name).status
            for status in InstallStatus:
                states.add_metric([name, status], status == current_status)
        yield releases
        yield states
        yield CounterMetricFamily("hoplite_update_failures", "Failed pulls.", self._updater.failure_count)
        yield GaugeMetricFamily(
            "hoplite_last_update_timestamp_seconds", "Time of the last successful pull.", self._updater.last_pull_time
        )
