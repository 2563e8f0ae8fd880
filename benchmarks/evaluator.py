"""Compare Hoplite's default evaluation with standard AutoAttack, on the same models, images and threads."""

import json
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import click
import numpy as np
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.attacks.reference_models import EXISTING_PATH, ReferenceModels, add_reference_model_options
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.threats import Threat

CPU = torch.device("cpu")
THREATS_BY_MODEL = {
    "mnist_fast_fgsm": (Threat("linf", 0.3), Threat("l2", 1.5)),
    "mnist_wong_kolter": (Threat("linf", 0.1), Threat("l2", 0.75)),
    "cifar10_resnet2b": (Threat("linf", 2 / 255), Threat("l2", 0.5)),
}
L2_EPS_BY_CHANNEL_COUNT = {1: 1.0, 3: 0.5}  # for the models of `--run`

MASKING_MODEL = "cifar10_resnet2b"
MASKING_THREAT = Threat("linf", 4 / 255)  # twice the model's training eps, so that many images are vulnerable
MaskedForward = Callable[[nn.Module, Tensor], Tensor]
GRADIENT_MASKS: dict[str, MaskedForward] = {
    "unmasked": lambda model, images: model(images),
    "softmax": lambda model, images: model(images).softmax(1),
    "logits x1000": lambda model, images: model(images) * 1000,
    "softmax of logits x1000": lambda model, images: (model(images) * 1000).softmax(1),
    "input rounded to 8 bits": lambda model, images: model((images * 255).round() / 255),
    "input detached": lambda model, images: model(images.detach()),
    "input through NumPy": lambda model, images: model(torch.from_numpy(images.detach().numpy())),
}


@dataclass(frozen=True)
class EvaluationCase:
    name: str
    model: nn.Module
    images: Tensor  # uint8, as a dataset stores them
    labels: Tensor
    threat: Threat


class MaskedModel(nn.Module):
    def __init__(self, model: nn.Module, masked_forward: MaskedForward) -> None:
        super().__init__()
        self.model = model
        self.masked_forward = masked_forward

    def forward(self, images: Tensor) -> Tensor:
        return self.masked_forward(self.model, images)


@click.command(help=__doc__)
@add_reference_model_options
@click.option("--run", "run_dirs", type=EXISTING_PATH, multiple=True, help="A run directory whose model to add.")
@click.option("--images", "image_count", default=500, show_default=True, help="The number of test images.")
@click.option("--only", "prefixes", multiple=True, help="Run cases whose model/norm starts with this.")
@click.option("--no-autoattack", is_flag=True, help="Skip AutoAttack, and show peak memory.")
@click.option("--gradient-masking", is_flag=True, help="Instead, evaluate one model with each kind of masking.")
def main(
    model_dir: Path,
    mnist_dir: Path,
    cifar10_path: Path,
    run_dirs: tuple[Path, ...],
    image_count: int,
    prefixes: tuple[str, ...],
    no_autoattack: bool,
    gradient_masking: bool,
) -> None:
    models = ReferenceModels(model_dir, mnist_dir, cifar10_path)
    cases = _load_masking_cases(models, image_count) if gradient_masking else _load_cases(models, run_dirs, image_count)
    click.echo(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for case in cases:
        if f"{case.name}/{case.threat.norm}".startswith(prefixes or ""):
            run_case(case, "warnings" if gradient_masking else "memory" if no_autoattack else "autoattack")


def run_case(case: EvaluationCase, details: Literal["autoattack", "memory", "warnings"] = "autoattack") -> None:
    """Evaluate `case`, and print a table row whose last cells are `details`."""
    start_time = time.perf_counter()
    result = evaluate_robustness(case.model, case.images, case.labels, [case.threat], device=CPU)
    duration_s = time.perf_counter() - start_time
    cells = [case.name, case.threat, result.image_count, f"{result.robust_accuracy:.2%} in {duration_s:.1f} s"]
    if details == "warnings":
        cells.append(" ".join(result.warnings))
    elif details == "memory":
        cells.append(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    else:
        cells += _compare_with_autoattack(case, result.robust(), duration_s)
    click.echo(f"| {' | '.join(map(str, cells))} |")


def load_run_model(run_dir: Path) -> nn.Module:
    """Load the classifier of the run in `run_dir`, frozen and without detectors."""
    model = deserialize_classifier((run_dir / "weights.safetensors").read_bytes()).requires_grad_(False)
    return model.set_defences(model.defences.exclude_detectors(), seed=0)


def run_autoattack(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> np.ndarray:
    """Return a mask of the `images` on which `model` is robust to standard AutoAttack under `threat`."""
    attack = AutoAttack(model, norm=threat.norm.capitalize(), eps=threat.eps, seed=0)
    adv_images, _ = attack.run_standard_evaluation(images, labels)
    return (model(adv_images).argmax(1) == labels).numpy()


def read_run_threats(run_dir: Path) -> list[Threat]:
    return [Threat.parse(text) for text in json.loads((run_dir / "report.json").read_bytes())["threats"]]


def _compare_with_autoattack(case: EvaluationCase, hoplite_mask: np.ndarray, hoplite_duration_s: float) -> list[str]:
    """Return table cells with AutoAttack's result, the speed-up, and the successes unique to each evaluator."""
    start_time = time.perf_counter()
    autoattack_mask = run_autoattack(case.model, case.images / 255, case.labels, case.threat)
    duration_s = time.perf_counter() - start_time
    missed_indices = np.flatnonzero(hoplite_mask & ~autoattack_mask).tolist()
    click.echo(f"Indices on which only AutoAttack succeeded: {missed_indices}", err=True)
    return [
        f"{autoattack_mask.mean():.2%} in {duration_s:.0f} s",
        f"{duration_s / hoplite_duration_s:.0f}x",
        f"{(autoattack_mask & ~hoplite_mask).sum()} / {len(missed_indices)}",
    ]


def _load_cases(models: ReferenceModels, run_dirs: tuple[Path, ...], image_count: int) -> Iterator[EvaluationCase]:
    for name, threats in THREATS_BY_MODEL.items():
        for threat in threats:
            yield _load_reference_case(models, name, threat, image_count)
    for run_dir in run_dirs:
        model = load_run_model(run_dir)
        evaluation = np.load(run_dir / "evaluation.npz")
        images = torch.tensor(evaluation["images"][:image_count])
        labels = torch.tensor(evaluation["labels"][:image_count])
        for threat in (*read_run_threats(run_dir), Threat("l2", L2_EPS_BY_CHANNEL_COUNT[images.shape[1]])):
            yield EvaluationCase(f"hoplite {run_dir.parent.name}", model, images, labels, threat)


def _load_masking_cases(models: ReferenceModels, image_count: int) -> Iterator[EvaluationCase]:
    base_case = _load_reference_case(models, MASKING_MODEL, MASKING_THREAT, image_count)
    for name, masked_forward in GRADIENT_MASKS.items():
        yield replace(base_case, name=name, model=MaskedModel(base_case.model, masked_forward))


def _load_reference_case(models: ReferenceModels, name: str, threat: Threat, image_count: int) -> EvaluationCase:
    images, labels = models.load_test_images(name, image_count)
    return EvaluationCase(name, models.load_model(name), images.mul_(255).round_().byte(), labels, threat)


if __name__ == "__main__":
    main()
