"""The real cycle, ledger and bucket around simulated cleaning, training and attacks, so that a run takes milliseconds.

An image is a constant colour that encodes its class and its difficulty. A model is a `ModelSpec`: it classifies
every image whose difficulty is below its accuracy.
"""

import hashlib
import itertools
import json
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tomlkit
import torch

from hoplite_core.datasets.dataset import IndexRow, write_dataset
from hoplite_core.datasets.issues import CleaningReport, DataIssue
from hoplite_core.defences.base import DefenceSet
from hoplite_core.defences.export import ExportedModel
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.errors import HopliteError
from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.images.types import ImageShape
from hoplite_core.lifecycle.history import RunHistory
from hoplite_core.lifecycle.prepared_data import PreparedData
from hoplite_core.lifecycle.stage_results import Challenger
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.threats import Threat
from hoplite_core.training.loop import TrainerState
from hoplite_core.workspace.run_directory import WEIGHTS_FILE
from hoplite_flows.notifications import Notifier
from hoplite_tasks.mlflow_backend import registry
from hoplite_tasks.stages import evaluate, package, sizing
from tests.support.cycles import InlineStages, run_inline_cycle
from tests.support.delivery import make_color_graph

NAME = "signs"
CLASSES = ["stop", "yield", "ahead", "merge", "New folder"]
LINF = Threat("linf", 0.1)
WIDER_LINF = Threat("linf", 0.2)
L2 = Threat("l2", 1)
UNCONVERGED_WARNING = "The search did not converge, so the true robust accuracy is lower."

_DIFFICULTY_LEVELS = 250
_model_ids = itertools.count(1)
_cycle_numbers = itertools.count(1)


@dataclass(frozen=True)
class ModelSpec:
    """A simulated model, whose weights file is this object serialized as JSON."""

    id: int
    classes: list[str]
    shape: list[int]
    accuracies: dict[str, float]  # by "clean" and by threat; 0 under any other threat
    class_accuracies: dict[str, float] = field(default_factory=dict)  # upper bounds, by class
    converged: bool = True
    pass_duration_s: float = 1e-6

    @classmethod
    def from_weights(cls, weights):
        return cls(**json.loads(weights))

    def get_accuracy(self, metric, class_name):
        return min(self.accuracies["clean"], self.accuracies.get(metric, 0), self.class_accuracies.get(class_name, 1))

    def get_correct_mask(self, images, metric):
        assert list(images.shape[1:]) == self.shape
        accuracies = np.array([self.get_accuracy(metric, class_name) for class_name in CLASSES])[images[:, 0, 0, 0]]
        return (images[:, 1, 0, 0] + 0.5) / _DIFFICULTY_LEVELS < accuracies

    def predict(self, images):
        labels = np.array([self.classes.index(CLASSES[code]) for code in images[:, 0, 0, 0]], np.int64)
        return np.where(self.get_correct_mask(images, "clean"), labels, (labels + 1) % len(self.classes))

    @property
    def linear_weights(self):
        """The weights of the ONNX graph, whose first logit for a white image is the model's ID."""
        return self.id * np.eye(3, len(self.classes), dtype=np.float32)


class Simulation:
    """The simulated dependencies of a cycle. Create it with `simulate_cycles`.

    Attributes:
        events: The lines of all alerts, and "train" for each start of training, in order.
        tables: The rows of each cycle's table of results.
        specs: Every model that was trained.
        attacked_counts: The number of images that each model was attacked on, by `ModelSpec.id`.
        stages: The stage functions, which a test may replace.
        registry: A mock of the MLflow registry.
        during_training: Called at the start of each training.
        before_packaging: Called between the gate and the package stage.
    """

    def __init__(self):
        self.events = []
        self.tables = []
        self.specs = []
        self.attacked_counts = Counter()
        self.stages = InlineStages(
            prepare_data=_prepare_data,
            push_data=lambda context: None,
            generate_examples=lambda context, executor, dataset: None,
            train_challenger=self._train_challenger,
            compute_eps_curves=lambda context, executor, weights, evaluation: None,
            package_release=self._package_release,
        )
        self.registry = mock.Mock(**{"record_verdict.return_value": None})
        self.during_training = lambda: None
        self.before_packaging = lambda: None

    @property
    def alerts(self):
        return [event for event in self.events if event != "train"]

    def run_cycle(self, workspace, clean, robust, from_scratch=False, **spec_fields):
        """Run a cycle whose challengers have these accuracies. `robust` is one for all threats, or a dict by threat."""
        self._next_model = (clean, robust, spec_fields)
        cycle_id = f"20270101T{next(_cycle_numbers):06}Z"
        notifier = _RecordingNotifier(workspace, workspace.read_settings(), cycle_id, self.events, self.tables)
        return run_inline_cycle(
            workspace,
            cycle_id,
            from_scratch=from_scratch,
            stages=self.stages,
            executor=_SimulatedExecutor(self.attacked_counts),
            registry=self.registry,
            notifier=notifier,
        )

    def _train_challenger(self, context, executor, dataset, examples, replay):
        self.events.append("train")
        self.during_training()
        clean, robust, spec_fields = self._next_model
        robust_by_threat = robust if isinstance(robust, dict) else dict.fromkeys(context.threats, robust)
        accuracies = {"clean": clean} | {str(threat): accuracy for threat, accuracy in robust_by_threat.items()}
        spec = ModelSpec(next(_model_ids), list(dataset.classes), list(dataset.shape), accuracies, **spec_fields)
        self.specs.append(spec)
        weights = json.dumps(asdict(spec)).encode()
        context.directory.write_file(WEIGHTS_FILE, weights)
        training = SimpleNamespace(
            weights=weights,
            model=SimpleNamespace(defences=DefenceSet(), architecture="linear"),
            hyperparameters=Hyperparameters(128, 0.1, 0.0, ()),
            state=TrainerState(),
            detector_trials=[],
            elapsed_s=1,
            device="cpu",
            worker_count=1,
            examples_used=0,
        )
        champion = context.get_warm_start_release(dataset)
        return Challenger(training, champion.number if champion else None, resumptions=[])

    def _package_release(self, *arguments):
        self.before_packaging()
        package.package_release(*arguments, load_classifier=_LinearModel)


class SimulatedProvider:
    """A workspace with the hoplite `NAME`, whose source is a description of a dataset."""

    def __init__(self, simulation, workspace, source_directory, gate_counts=None):
        """With `gate_counts`, also write the source and the settings."""
        self.simulation = simulation
        self.workspace = workspace
        self.source_directory = source_directory
        if gate_counts:
            self.write_source(gate_counts)
            self.write_settings()

    @property
    def ledger(self):
        return Ledger(self.workspace.ledger_file)

    def get_champion(self):
        return self.ledger.get_champion(NAME)

    def write_source(self, gate_counts, poison=(), missing=(), relabelled=()):
        """Write source.json. `gate_counts` maps each class to its gate image count, also its training image count.

        `poison`, `missing` and `relabelled` list image paths in the format CLASS/train/INDEX.
        """
        source = {"gate_counts": gate_counts, "poison": poison, "missing": missing, "relabelled": relabelled}
        self.source_directory.mkdir(parents=True, exist_ok=True)
        (self.source_directory / "source.json").write_text(json.dumps(source))

    def write_settings(self, threats=(LINF,), sections=None, other_threats=None, **settings):
        """Write hoplite.toml with `threats` and `settings` for `NAME`.

        `other_threats` adds a second hoplite named "other".
        """
        hoplites = {NAME: self._build_hoplite_table(threats) | settings}
        if other_threats:
            hoplites["other"] = self._build_hoplite_table(other_threats)
        self.workspace.root.mkdir(parents=True, exist_ok=True)
        self.workspace.settings_file.write_text(tomlkit.dumps((sections or {}) | {"hoplites": hoplites}))

    def run_hoplite(self, clean, robust, **options):
        """Run a cycle as `Simulation.run_cycle` does, and return the first `RunResult`. Raise if anything fails."""
        result = self.simulation.run_cycle(self.workspace, clean, robust, **options)
        if result.errors:
            raise HopliteError(" ".join(result.errors))
        return result.runs[0]

    def run_cycle(self, clean=0.9, robust=0.6):
        """Run a cycle, and return its `CycleResult` even if it fails."""
        return self.simulation.run_cycle(self.workspace, clean, robust)

    def read_spec(self, release):
        directory = self.workspace.get_run_directory(NAME, release.record.run_id)
        return ModelSpec.from_weights((directory / WEIGHTS_FILE).read_bytes())

    def read_history(self, name=NAME):
        return RunHistory.read(self.workspace.get_history_file(name))

    def list_statuses(self):
        return [summary.status for summary in self.read_history().summaries]

    def _build_hoplite_table(self, threats):
        return {
            "sources": [str(self.source_directory)],
            "threats": [{"norm": threat.norm, "eps": threat.eps} for threat in threats],
            "defences": "adversarial-training",
        }


@contextmanager
def simulate_cycles():
    """Yield a `Simulation`, whose mock registry is also used by commands such as `hoplite approve`."""
    simulation = Simulation()
    with mock.patch.object(registry, "Registry", return_value=simulation.registry):
        yield simulation


def make_images(class_name, count, size=8, tag=0):
    """Return images of one class with evenly spaced difficulties. `tag` is their third channel."""
    difficulties = np.arange(count) * _DIFFICULTY_LEVELS // max(count, 1)
    colors = np.stack([np.full(count, CLASSES.index(class_name)), difficulties, np.full(count, tag)], axis=1)
    return np.broadcast_to(colors[:, :, None, None], (count, 3, size, size)).astype(np.uint8)


@dataclass
class _RecordingNotifier(Notifier):
    alert_lines: list[str]
    tables: list

    def send_alert(self, title, lines):
        self.alert_lines.extend(lines)

    def create_artifacts(self, table_rows, links):
        self.tables.append(table_rows)


class _SimulatedExecutor:
    """Runs the simulated counterpart of each worker function in this process."""

    def __init__(self, attacked_counts):
        self._attacked_counts = attacked_counts

    def submit_task(self, function, weights, *arguments, stage):
        spec = ModelSpec.from_weights(weights)
        if function is evaluate.run_attacks_on_worker:
            self._attacked_counts[spec.id] += len(arguments[0])
        simulated_function = {
            evaluate.run_attacks_on_worker: _attack_model,
            evaluate.count_correct_predictions_on_worker: lambda spec, images, labels: int(
                (spec.predict(images) == labels).sum()
            ),
            evaluate.measure_corruptions_on_worker: lambda spec, part, seed: {},
            sizing.measure_pass_duration_on_worker: lambda spec, images: spec.pass_duration_s,
            package.export_classifier_on_worker: _export_model,
        }[function]
        result = simulated_function(spec, *arguments)
        return SimpleNamespace(result=lambda: result)

    def get_worker_resources(self, worker_count):
        pass

    def get_max_concurrency(self):
        return 1


class _LinearModel(torch.nn.Module):
    defences = DefenceSet()
    detectors = ()

    def __init__(self, weights):
        super().__init__()
        self.linear_weights = torch.tensor(ModelSpec.from_weights(weights).linear_weights)

    def forward(self, images):
        return images.mean((2, 3)) @ self.linear_weights


def _prepare_data(workspace, name, settings, log_path, **champion_files):
    source = json.loads((workspace.root / settings.sources[0] / "source.json").read_bytes())
    classes = list(source["gate_counts"])
    size = settings.size or 8
    rows = {}
    images = {}
    for split in ("train", "validation", "gate", "test"):
        rows[split] = []
        images[split] = []
        for label, (class_name, gate_count) in enumerate(source["gate_counts"].items()):
            count = {"train": max(gate_count, 1), "gate": gate_count}.get(split, min(gate_count, 10))
            for index, image in enumerate(make_images(class_name, count, size)):
                path = f"{class_name}/{split}/{index}"
                if path not in source["poison"] + source["missing"]:
                    new_label = (label + 1) % len(classes) if path in source["relabelled"] else label
                    rows[split].append(IndexRow(new_label, len(rows[split]), path, hash_path(path)))
                    images[split].append(image)
    directory = workspace.get_data_directory(name)
    write_dataset(directory / "dataset", classes, ImageShape(3, size, size), rows, images)
    for file_name in ("splits.csv", "default-size.json"):
        (directory / file_name).touch()
    report_path = directory / "cleaning.json"
    CleaningReport([DataIssue(path, "planted", "poison", hash_path(path)) for path in source["poison"]], []).write(
        report_path
    )
    return PreparedData(
        directory=directory,
        pretrained=None,
        is_reused=False,
        rejected_count=len(source["poison"]),
        warnings=[],
        report_path=report_path,
        lock="",
    )


def hash_path(path):
    return hashlib.sha256(path.encode()).hexdigest()


def _export_model(spec):
    graph = make_color_graph(spec.linear_weights, ImageShape(*spec.shape))
    return ExportedModel(program=b"", onnx=graph.SerializeToString())


def _attack_model(spec, images, labels, threats, seed, for_report):
    broken_by = {threat: np.where(spec.get_correct_mask(images, str(threat)), "", "pgd") for threat in threats}
    warnings = () if spec.converged else (UNCONVERGED_WARNING,)
    result = EvaluationResult(labels, spec.predict(images), broken_by, warnings=warnings, converged=spec.converged)
    return evaluate.AttackOutput(result, adv_images=images[:2].astype(np.float32) / 255, gallery=[])
