"""The detector subnetwork of Metzen et al. 2017: a binary classifier of clean and adversarial features."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.generation import generate_examples
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier, Detector, DetectorDefence, DetectorInput, extract_features
from hoplite_core.threats import Threat

_ATTACK_STRIDE = 4  # every fourth image of the sample is attacked
_TRAINING_STEPS = 300
_HALF_BATCH_SIZE = 64  # a batch is half clean and half adversarial
_LEARNING_RATE = 0.003
_WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class AuxiliaryNetwork(DetectorDefence):
    """An MLP on the penultimate features, with one hidden layer of `width` units."""

    name = "auxiliary-network"

    width: int = 64

    def __post_init__(self) -> None:
        self._check_range("width", 1, 4096)

    def build(self, model: DefendedClassifier) -> Detector:
        _, feature_count = model.last_layer[0].shape
        return _MlpDetector(feature_count, self.width)


class _MlpDetector(Detector):
    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor

    def __init__(self, feature_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("hidden_weight", torch.zeros(width, feature_count))
        self.register_buffer("hidden_bias", torch.zeros(width))
        self.register_buffer("output_weight", torch.zeros(1, width))

    def fit(self, model: DefendedClassifier, sample: Part, threats: Sequence[Threat], seed: int) -> None:
        clean_features = extract_features(model, sample.images)
        adv_features = _extract_adversarial_features(model, sample, threats, seed)
        mean = clean_features.mean(0)
        scale = (clean_features - mean).square().mean().sqrt().clamp(min=1e-12)

        device = self.output_weight.device
        generator = torch.Generator(device).manual_seed(seed)
        parameters = [
            _sample_initial_weight(self.hidden_weight.shape, generator).requires_grad_(),
            torch.zeros_like(self.hidden_bias).requires_grad_(),
            _sample_initial_weight(self.output_weight.shape, generator).requires_grad_(),
        ]
        optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
        targets = torch.tensor([0.0, 1.0], device=device).repeat_interleave(_HALF_BATCH_SIZE)
        for _ in range(_TRAINING_STEPS):
            batch = torch.cat([_sample_batch(clean_features, generator), _sample_batch(adv_features, generator)])
            log_odds = _compute_log_odds((batch - mean) / scale, *parameters)
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(log_odds, targets).backward()
            optimizer.step()

        # The standardization is folded into the first layer.
        hidden_weight, hidden_bias, output_weight = (parameter.detach() for parameter in parameters)
        self.hidden_weight = hidden_weight / scale
        self.hidden_bias = hidden_bias - hidden_weight @ mean / scale
        self.output_weight = output_weight

    def measure(self, inputs: DetectorInput) -> Tensor:
        return _compute_log_odds(inputs.features, self.hidden_weight, self.hidden_bias, self.output_weight)


def _compute_log_odds(features: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, output_weight: Tensor) -> Tensor:
    hidden = functional.silu(functional.linear(features, hidden_weight, hidden_bias))
    return functional.linear(hidden, output_weight).reshape(-1)


def _sample_initial_weight(shape: torch.Size, generator: torch.Generator) -> Tensor:
    weight: Tensor = torch.randn(shape, generator=generator, device=generator.device) / shape[1] ** 0.5
    return weight


def _sample_batch(features: Tensor, generator: torch.Generator) -> Tensor:
    return features[torch.randint(len(features), (_HALF_BATCH_SIZE,), generator=generator, device=generator.device)]


def _extract_adversarial_features(
    model: DefendedClassifier, sample: Part, threats: Sequence[Threat], seed: int
) -> Tensor:
    """Return the features of the successful PGD examples, or of all examples if none succeeds.

    In a robust network, an unsuccessful example has nearly the features of a clean image.
    """
    subset = sample.take(slice(None, None, _ATTACK_STRIDE))
    examples = generate_examples(model, subset, threats, ["pgd"], seed, model.device)
    features = torch.cat([extract_features(model, images) for images in examples.images.values()])
    success = torch.cat([torch.tensor(mask) for mask in examples.success.values()])
    return features[success] if success.any() else features
