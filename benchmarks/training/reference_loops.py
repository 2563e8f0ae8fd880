"""Textbook adversarial training loops. On a GPU they use device-resident data and bfloat16, as Hoplite does."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.training.harness import BenchmarkTask
from hoplite_core.optim.augmentation import Augmentation
from hoplite_core.training.heuristics import DatasetStatistics

type BatchAttack = Callable[[Tensor, Tensor], Tensor]  # from images and labels to adversarial images


def iter_batches(task: BenchmarkTask) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield shuffled batches of `task.train` indefinitely.

    Unless the dataset has a uniform background, images are randomly shifted or cropped. They are then also randomly
    flipped if the dataset is mirror-symmetric, as in Hoplite's training.
    """
    settings = task.peer_settings
    statistics = DatasetStatistics.from_data(task.train)
    augmentation = Augmentation()
    if not statistics.has_uniform_background:
        augmentation = Augmentation(
            shift=0 if settings.crop else 2, crop=settings.crop, mirror=statistics.is_mirror_symmetric
        )
    generator = torch.Generator(task.device).manual_seed(0)
    images = torch.tensor(task.train.images, device=task.device)
    labels = torch.tensor(task.train.labels, device=task.device)
    while True:
        for indices in torch.randperm(len(labels), device=task.device).split(settings.batch_size):
            yield augmentation.augment(images[indices] / 255, generator).images, labels[indices]


def run_reference_loop(
    model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask, attack: BatchAttack
) -> None:
    """Minimize the cross-entropy on the outputs of `attack`, indefinitely."""
    for images, labels in iter_batches(task):
        with torch.autocast("cuda", torch.bfloat16, enabled=task.device.type == "cuda"):
            loss = functional.cross_entropy(model(attack(images, labels)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def train_clean(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> None:
    """Run ordinary training, without an attack."""
    run_reference_loop(model, optimizer, task, lambda images, labels: images)


def train_pgd(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> None:
    """Run PGD adversarial training (Madry et al. 2018)."""
    settings = task.peer_settings
    attack = _build_linf_pgd(
        model, task.threat.eps, steps=settings.attack_steps, relative_step_size=settings.relative_step_size
    )
    run_reference_loop(model, optimizer, task, attack)


def train_fast_fgsm(model: nn.Module, optimizer: torch.optim.Optimizer, task: BenchmarkTask) -> None:
    """Run FGSM adversarial training from a random start (Wong et al. 2020)."""
    attack = _build_linf_pgd(model, task.threat.eps, steps=1, relative_step_size=1.25)
    run_reference_loop(model, optimizer, task, attack)


def _build_linf_pgd(model: nn.Module, eps: float, *, steps: int, relative_step_size: float) -> BatchAttack:
    def attack_batch(images: Tensor, labels: Tensor) -> Tensor:
        lower_bound = (images - eps).clamp(min=0)
        upper_bound = (images + eps).clamp(max=1)
        adv_images = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp(lower_bound, upper_bound)
        for _ in range(steps):
            loss = functional.cross_entropy(model(adv_images.requires_grad_()), labels)
            (gradient,) = torch.autograd.grad(loss, adv_images)
            adv_images = adv_images.detach() + relative_step_size * eps * gradient.sign()
            adv_images = adv_images.clamp(lower_bound, upper_bound)
        return adv_images

    return attack_batch
