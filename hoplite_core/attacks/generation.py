"""Generation of adversarial examples from a sample of the training split, for training a model or a detector."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from hoplite_core.attacks.arsenal import get_attack, list_plugin_attacks
from hoplite_core.attacks.runner import run_attack
from hoplite_core.datasets.dataset import Part
from hoplite_core.models.execution import choose_batch_size, get_view_count, to_float_images
from hoplite_core.threats import Norm, Threat

MAX_EXAMPLES_PER_THREAT = 2048
MAX_VALUES_PER_THREAT = 2**24

_QUICK_PGD = ("pgd", {"steps": 8, "first_step": 1.0})
QUICK_ATTACKS: Mapping[Norm, tuple[str, dict[str, Any]]] = {
    "linf": _QUICK_PGD,
    "l2": _QUICK_PGD,
    "l1": _QUICK_PGD,
    "l0": ("sigma-zero", {"steps": 12, "stop_when_fooled": True}),
    "patch": ("patch", {"places": 2, "refinements": 0, "steps": 4}),
    "spatial": ("stadv", {"steps": 6}),
}
"""The name and settings of an attack for each norm that is cheap enough to run during training."""

_SETTING_OVERRIDES: dict[str, dict[str, Any]] = {"pgd": {"steps": 10, "stop_when_fooled": False}}


@dataclass(frozen=True, eq=False)
class AdversarialExamples:
    """One adversarial example per threat for each of N training images.

    Attributes:
        indices: The clean images' indices in the training split, shape (N,).
        images: The examples by threat, in [0,1], shape (N, C, H, W).
        success: Whether each example was misclassified, by threat.
        attacks: The name of the attack that generated each example, by threat.
    """

    indices: NDArray[np.int64]
    images: dict[Threat, NDArray[np.float32]]
    success: dict[Threat, NDArray[np.bool_]]
    attacks: dict[Threat, NDArray[np.str_]] = field(default_factory=dict)

    def to_npz(self, train: Part) -> bytes:
        """Serialize the exact float32 examples, with the label and content hash of each clean image in `train`."""
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer,
            threats=[str(threat) for threat in self.images],
            images=np.stack(list(self.images.values())),
            fooled=np.stack(list(self.success.values())),
            labels=train.labels[self.indices],
            hashes=[train.hashes[index] for index in self.indices],
        )
        return buffer.getvalue()


def sample_example_indices(train: Part, seed: int) -> NDArray[np.int64]:
    """Sample the indices of the images to attack. If `train` is itself such a sample, all its images are selected."""
    count = min(len(train), MAX_EXAMPLES_PER_THREAT, MAX_VALUES_PER_THREAT // math.prod(train.images.shape[1:]))
    return np.random.default_rng(seed).choice(len(train), count, replace=False)


def generate_examples(
    model: nn.Module, train: Part, threats: Sequence[Threat], attacks: Sequence[str], seed: int, device: torch.device
) -> AdversarialExamples:
    """Attack a sample of `train` under each threat, cycling through the applicable attacks batch by batch.

    Args:
        model: The model to attack, on `device`.
        train: The training split.
        threats: The threats, each of which gets one example per sampled image.
        attacks: Attack names. A threat that none of them supports uses `QUICK_ATTACKS`. Plug-ins are always added.
        seed: Seeds the sample and the attacks.
        device: The device to attack on.
    """
    indices = sample_example_indices(train, seed)
    batch_size = choose_batch_size(train.images.shape[1:], device, get_view_count(model))
    examples = AdversarialExamples(indices, images={}, success={})
    for threat in threats:
        selected_attacks = _select_attacks(attacks, threat.norm)
        batch_count = min(len(indices), max(len(selected_attacks), math.ceil(len(indices) / batch_size)))
        results = []
        attack_names = []
        for (name, settings), batch_indices in zip(cycle(selected_attacks), np.array_split(indices, batch_count)):
            images = to_float_images(train.images[batch_indices], device)
            labels = torch.tensor(train.labels[batch_indices], device=device)
            batch_seed = seed + int(batch_indices[0])
            results.append(run_attack(name, model, images, labels, threat, seed=batch_seed, **settings))
            attack_names += [name] * len(batch_indices)
        examples.images[threat] = torch.cat([result.images for result in results]).cpu().numpy()
        examples.success[threat] = torch.cat([result.fooled for result in results]).cpu().numpy()
        examples.attacks[threat] = np.array(attack_names)
    return examples


def _select_attacks(names: Sequence[str], norm: Norm) -> list[tuple[str, dict[str, Any]]]:
    supported_names = [name for name in names if norm in get_attack(name).norms]
    selected = [(name, _SETTING_OVERRIDES.get(name, {})) for name in supported_names] or [QUICK_ATTACKS[norm]]
    return selected + [(name, {}) for name in list_plugin_attacks(norm) if name not in supported_names]
