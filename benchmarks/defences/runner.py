"""Training and evaluation for the defence benchmarks, with every result cached in a directory."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.training.__main__ import open_dataset
from hoplite_core.datasets.dataset import Dataset, Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.registry import parse_defences
from hoplite_core.defences.serialization import deserialize_classifier, serialize_classifier
from hoplite_core.evaluation.evaluator import (
    describe_adaptive_attacks,
    describe_evaluation_settings,
    evaluate_robustness,
)
from hoplite_core.models.execution import get_default_device
from hoplite_core.threats import Threat, parse_eps
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.defence_search import (
    DefenceSearchResult,
    has_search_budget,
    list_initial_trials,
    run_trial,
    search_defences,
)
from hoplite_core.training.heuristics import DatasetStatistics
from hoplite_core.training.trainer import train_classifier


def parse_threat(text: str) -> Threat:
    """Parse `text` in the format NORM:EPS, such as `linf:8/255`."""
    norm, _, eps = text.partition(":")
    return Threat(norm, parse_eps(eps))


@dataclass(frozen=True)
class CachedRunner:
    """Trains and evaluates on one dataset, with the same splits as `hoplite run`."""

    directory: Path
    dataset: Dataset

    @classmethod
    def open(cls, directory: Path, sources: Sequence[str]) -> CachedRunner:
        return cls(directory, open_dataset(directory, tuple(sources)))

    def train_model(
        self, spec: str, threats: Sequence[Threat], *, budget_s: float = 1, steps: int | None = None
    ) -> tuple[DefendedClassifier, dict[str, Any]]:
        """Return a model with the defences `spec`, and a summary of its training."""
        config = TrainingConfig(
            class_count=len(self.dataset.classes),
            threats=tuple(threats),
            budget_s=budget_s,
            steps=steps,
            defences=parse_defences(spec),
            select_detectors=spec == "auto",
        )
        detector_threats = threats if config.defences.detector_count else ()
        summary_path = self._get_cache_path(spec, config.trained_threats, budget_s, steps, detector_threats)
        weights_path = summary_path.with_suffix(".safetensors")
        summary = _load_or_compute_json(summary_path, lambda: self._train_and_save_model(config, weights_path))
        return deserialize_classifier(weights_path.read_bytes()).to(get_default_device()), summary

    def evaluate_model(
        self, model: DefendedClassifier, test: Part, threats: Sequence[Threat], *, with_defence_metrics: bool
    ) -> dict[str, Any]:
        """Return the cached evaluation summary of `model` on `test`, with `elapsed_s` and `robust_indices` added."""

        def compute_summary() -> dict[str, Any]:
            start_time = time.perf_counter()
            result = evaluate_robustness(
                model,
                test.images,
                test.labels,
                threats,
                device=get_default_device(),
                with_defence_metrics=with_defence_metrics,
            )
            elapsed_s = time.perf_counter() - start_time
            robust_indices = np.flatnonzero(result.robust()).tolist()
            return result.summary() | {"elapsed_s": elapsed_s, "robust_indices": robust_indices}

        path = self._get_cache_path(
            serialize_classifier(model),
            test.hashes,
            describe_evaluation_settings(threats),
            describe_adaptive_attacks(model.defences),
            with_defence_metrics,
        )
        return _load_or_compute_json(path, compute_summary)

    def _train_and_save_model(self, config: TrainingConfig, weights_path: Path) -> dict[str, Any]:
        search = None
        if config.select_detectors and has_search_budget(config):
            search_config = replace(config, select_detectors=False)
            search = self._search_defences(search_config)
            config = search.build_training_config(search_config)
        result = train_classifier(config, self.dataset.train, self.dataset.validation, get_default_device())
        weights_path.write_bytes(result.weights)
        return {
            "elapsed_s": result.elapsed_s + (search.elapsed_s if search else 0),
            "defence_search": asdict(search) if search else None,
            "detector_trials": result.detector_trials,
        }

    def _search_defences(self, config: TrainingConfig) -> DefenceSearchResult:
        """Run the `auto` defence search for `config`, with the trials in sequence as on a single worker."""
        data = self.dataset.train
        validation = self.dataset.validation
        return search_defences(
            config,
            list_initial_trials(DatasetStatistics.from_data(data), config.threats),
            validation,
            initial_weights=None,
            run_rung=lambda requests: [
                run_trial(request, data, validation, get_default_device()) for request in requests
            ],
        )

    def _get_cache_path(self, *key: object) -> Path:
        digest = hashlib.sha256(repr((self.dataset.version, key)).encode()).hexdigest()
        return self.directory / f"defence-result-{digest[:16]}.json"


def _load_or_compute_json(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_bytes())
