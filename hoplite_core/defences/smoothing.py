"""Randomized smoothing (Cohen et al. 2019): the prediction is the mean probability over noisy copies of the image.

The model holds one sample of the noise, so that adversarial examples can be verified. That gives an attack more
information than a real attacker has, because consumers sample new noise for each batch.
"""

import math
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import torch
from torch import Tensor, nn

from hoplite_core.defences.adaptive import EOT_ATTACK
from hoplite_core.defences.base import AdaptiveAttack, Defence, DefendedClassifier, DetectorDefence, Step, Transform
from hoplite_core.models.execution import Classify, choose_batch_size
from hoplite_core.threats import Threat

_SIGNIFICANCE_LEVEL = 0.001  # the probability that one image's certificate is wrong
_MAX_PREDICTION_ERROR_RATE = 0.01  # of a prediction from `draws` samples, anywhere in a certified ball
_SAMPLE_SIZES = (100, 900, 9000)  # the stages of a sequential test, which stops once its result is clear
_FUTILITY_LEVEL = 0.1


def _build_soft_vote_surrogate(model: DefendedClassifier) -> Classify:
    """Build a surrogate of `model` that averages without the logit scale: a saturated softmax has no gradient."""
    return partial(model.forward_with_preprocessors, model.preprocessors, temperature=model.defences.logit_scale)


@dataclass(frozen=True)
class Smoothing(Transform):
    """The mean probability over `draws` copies of the image, with Gaussian noise of standard deviation `sigma`."""

    name = "smoothing"
    adaptive_attacks = (AdaptiveAttack("soft-votes", _build_soft_vote_surrogate), EOT_ATTACK)
    averages_probabilities = True

    sigma: float = 0.25
    draws: int = 32

    def __post_init__(self) -> None:
        self._check_range("sigma", 0.01, 2)
        self._check_range("draws", 2, 256)

    @property
    def view_count(self) -> int:
        return self.draws

    @property
    def logit_scale(self) -> float:
        """A factor that makes each noisy copy's softmax nearly one-hot. A lower factor reduces the certified radius."""
        return 4.0

    def build(self, model: DefendedClassifier) -> Step:
        return GaussianNoise(torch.randn(self.draws, *model.architecture.shape), self.sigma)

    def clash(self, other: Defence) -> str | None:
        if other.view_count > 1:
            return "both average over several views of the image"
        if isinstance(other, DetectorDefence):
            return "a detector's threshold cannot be calibrated on features that change with the noise"
        return None

    def certify(
        self, model: DefendedClassifier, images: Tensor, labels: Tensor, threat: Threat, generator: torch.Generator
    ) -> Tensor | None:
        """Certify `images` for the smallest L2 ball that contains the ball of `threat`."""
        l2_radius_per_eps = {"l2": 1.0, "l1": 1.0, "linf": math.sqrt(images[0].numel())}
        if threat.norm not in l2_radius_per_eps:
            return None
        min_probability = self._compute_min_probability(threat.eps * l2_radius_per_eps[threat.norm])
        is_certified = [
            _exceeds_probability(model, image, label, min_probability, generator)
            for image, label in zip(images, labels, strict=True)
        ]
        return torch.tensor(is_certified, device=images.device)

    def _compute_min_probability(self, l2_radius: float) -> float:
        """Return the smoothed probability that the label needs at the clean image, to be certified at `l2_radius`."""
        # By the Chernoff bound, this probability keeps the error rate below `_MAX_PREDICTION_ERROR_RATE`.
        boundary_probability = (1 + math.sqrt(1 - _MAX_PREDICTION_ERROR_RATE ** (2 / self.draws))) / 2
        return NormalDist().cdf(NormalDist().inv_cdf(boundary_probability) + l2_radius / self.sigma)


class GaussianNoise(Step):
    """Adds each of a fixed set of noise samples to each image, and clips the result to [0, 1]."""

    noise: Tensor  # standard normal, of shape (draws, C, H, W). The ONNX export finds it by this name

    def __init__(self, noise: Tensor, sigma: float) -> None:
        super().__init__()
        self._sigma = sigma
        self.register_buffer("noise", noise)

    def forward(self, images: Tensor) -> Tensor:
        shape = self.noise.shape[1:]
        return self._add_noise(images.reshape(-1, 1, *shape), self.noise).reshape(-1, *shape)

    def sample_view(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        return self._add_noise(images, torch.randn(images.shape, generator=generator, device=images.device))

    def _add_noise(self, images: Tensor, noise: Tensor) -> Tensor:
        # Not `sigma * noise`, which an exporter would fold into a constant that consumers cannot replace.
        return ((images * (1 / self._sigma) + noise) * self._sigma).clamp(0, 1)


def _exceeds_probability(
    model: DefendedClassifier, image: Tensor, label: Tensor, probability: float, generator: torch.Generator
) -> bool:
    """Test whether the smoothed probability of `label` exceeds `probability`, by a sequential binomial test."""
    from scipy import stats  # imported lazily, so that training needs only torch

    alpha = _SIGNIFICANCE_LEVEL / len(_SAMPLE_SIZES)
    if probability ** sum(_SAMPLE_SIZES) > alpha:  # not even unanimous votes would be significant
        return False
    vote_count = 0
    sample_count = 0
    for sample_size in _SAMPLE_SIZES:
        vote_count += _count_votes(model, image, label, sample_size, generator)
        sample_count += sample_size
        if stats.binom.sf(vote_count - 1, sample_count, probability) <= alpha:
            return True
        if stats.binom.cdf(vote_count, sample_count, probability) <= _FUTILITY_LEVEL:
            break
    return False


def _count_votes(
    model: DefendedClassifier, image: Tensor, label: Tensor, sample_size: int, generator: torch.Generator
) -> int:
    """Count the votes for `label` among `sample_size` noisy copies of `image`.

    Each vote is sampled from that copy's softmax, so it is a Bernoulli trial with exactly the smoothed probability.
    """
    noise_step, *later_steps = model.preprocessors
    preprocess = nn.Sequential(*later_steps)
    vote_count = 0
    for copies in image.expand(sample_size, *image.shape).split(choose_batch_size(image.shape, image.device)):
        logits = model.forward_without_preprocessors(preprocess(noise_step.sample_view(copies, generator)))
        vote_count += int(torch.bernoulli(logits.softmax(1)[:, label], generator=generator).sum())
    return vote_count
