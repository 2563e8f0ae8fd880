"""Compare Hoplite with reference PGD and fast-FGSM training loops on one GPU. Requires only torch and NumPy."""

import argparse

import numpy as np
import torch

from benchmarks.training.harness import BenchmarkTask, format_result, run_hoplite, run_peer, tune_learning_rate
from benchmarks.training.reference_loops import train_fast_fgsm, train_pgd
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.threats import Threat, parse_eps

VALIDATION_SIZE = 1000
REFERENCE_TRAINERS = {"Reference fast-FGSM": train_fast_fgsm, "Reference PGD-7": train_pgd}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file with images and test_images (uint8, NCHW), labels and test_labels")
    parser.add_argument("--eps", type=parse_eps, default=8 / 255, help="the Linf eps")
    parser.add_argument(
        "--seconds", type=float, default=50, help="each trainer's budget; Hoplite also runs for a fifth of it"
    )
    arguments = parser.parse_args()
    task = load_task(arguments.data, arguments.eps)
    budget_s = arguments.seconds

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    run_hoplite(task, budget_s=1, seed=0)  # warm-up, which loads the CUDA libraries
    model, short_result = run_hoplite(task, budget_s / 5, seed=0)
    print(format_result("Hoplite", short_result), flush=True)
    _, full_result = run_hoplite(task, budget_s, seed=0)
    print(format_result("Hoplite", full_result), flush=True)
    initial = DefendedClassifier.from_seed(model.architecture, seed=0)
    for name, trainer in REFERENCE_TRAINERS.items():
        learning_rate = tune_learning_rate(trainer, initial, task, budget_s / 10)
        _, result = run_peer(trainer, initial, task, budget_s, learning_rate)
        print(format_result(name, result), flush=True)


def load_task(path: str, eps: float) -> BenchmarkTask:
    """Load the arrays at `path`, and hold out a random validation split."""
    arrays = np.load(path)
    data = _build_part(arrays["images"], arrays["labels"])
    permutation = np.random.default_rng(0).permutation(len(data))
    train = data.take(permutation[VALIDATION_SIZE:])
    return BenchmarkTask(
        train=train,
        validation=data.take(permutation[:VALIDATION_SIZE]),
        test=_build_part(arrays["test_images"], arrays["test_labels"]),
        class_count=int(train.labels.max()) + 1,
        threat=Threat("linf", eps),
        device=torch.device("cuda"),
    )


def _build_part(images: np.ndarray, labels: np.ndarray) -> Part:
    empty_names = ("",) * len(labels)
    return Part(images, labels.astype(np.int64), groups=np.arange(len(labels)), paths=empty_names, hashes=empty_names)


if __name__ == "__main__":
    main()
