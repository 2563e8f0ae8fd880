"""Defense-GAN (Samangouei et al. 2018): each image is projected onto the range of a generator of clean images.

The paper takes 200 gradient steps from each of 10 random latents. Here the projection starts from the best of a fixed
sample of latents, so a few steps suffice. The generator also has a reconstruction loss, so it trains in minutes. The
network is trained on the projections, as in the paper's Defense-GAN-Rec.
"""

import math
import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from hoplite_core.attacks.wrappers import BPDA
from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import AdaptiveAttack, DefendedClassifier, Step, Transform
from hoplite_core.errors import HopliteError
from hoplite_core.models.execution import Classify, seed_global_rng, to_float_images
from hoplite_core.optim.budget import Budget
from hoplite_core.optim.muon import ADAM_LR_RATIO, Muon, split_muon_parameters

_MAX_IMAGE_VALUES = 3 * 64 * 64
_GENERATOR_WIDTHS = (128, 256)
_CRITIC_WIDTHS = (128, 128)

_BATCH_SIZE = 128
_PEAK_LEARNING_RATE = 0.03
_GRADIENT_PENALTY_WEIGHT = 10

_INITIAL_LATENT_COUNT = 256
_PROJECTION_MOMENTUM = 0.6
_PRIOR_WEIGHT = 0.1
_CANDIDATE_STEP_SIZES = [2.0**-power for power in range(-3, 10)]


def _build_bpda_surrogate(model: DefendedClassifier) -> Classify:
    preprocessors = [BPDA(step) if isinstance(step, _GanProjection) else step for step in model.preprocessors]
    return partial(model.forward_with_preprocessors, preprocessors)


@dataclass(frozen=True)
class DefenseGan(Transform):
    """Projection by `steps` gradient steps from each of `restarts` latent vectors of size `latent`."""

    name = "defense-gan"
    # The evaluator's default search also differentiates through the whole projection.
    adaptive_attacks = (AdaptiveAttack("bpda", _build_bpda_surrogate),)
    fit_budget_fraction = 0.6

    latent: int = 16
    steps: int = 12
    restarts: int = 2

    def __post_init__(self) -> None:
        self._check_range("latent", 2, 128)
        self._check_range("steps", 1, 200)
        self._check_range("restarts", 1, 10)

    def build(self, model: DefendedClassifier) -> Step:
        return _GanProjection(min(math.prod(model.architecture.shape), _MAX_IMAGE_VALUES), self)

    def objection(self, model: DefendedClassifier) -> str | None:
        value_count = math.prod(model.architecture.shape)
        if value_count > _MAX_IMAGE_VALUES:
            return f"it supports images of up to {_MAX_IMAGE_VALUES:,} values (3x64x64), got {value_count:,}"
        return None


class _GanProjection(Step):
    initial_latents: Tensor
    step_size: Tensor
    prior_weight: Tensor  # of the latent's squared norm, relative to the reconstruction error

    def __init__(self, value_count: int, settings: DefenseGan) -> None:
        super().__init__()
        self._settings = settings
        self._value_count = value_count
        self.generator = _build_mlp(settings.latent, _GENERATOR_WIDTHS, value_count).requires_grad_(False)
        self.register_buffer("initial_latents", torch.randn(_INITIAL_LATENT_COUNT, settings.latent))
        self.register_buffer("step_size", torch.zeros(()))
        self.register_buffer("prior_weight", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        targets = images.reshape(-1, 1, self._value_count)
        initial_images = self._generate_images(self.initial_latents)
        similarities = targets[:, 0] @ initial_images.T - initial_images.square().sum(1) / 2
        latents = self.initial_latents[similarities.topk(self._settings.restarts).indices]
        velocity = self.step_size.new_zeros(())
        for _ in range(self._settings.steps):
            velocity = _PROJECTION_MOMENTUM * velocity + self._compute_latent_gradient(latents, targets)
            latents = latents - self.step_size * velocity
        reconstructions = self._generate_images(latents)
        errors = (reconstructions - targets).square().sum(2, keepdim=True)
        # A softmin over the restarts, because an argmin would be discontinuous.
        return (reconstructions * (-errors).softmax(1)).sum(1).reshape(-1, *images.shape[1:])

    def fit(self, data: Part, budget: Budget, seed: int) -> None:
        """Train the generator on `data` within `budget`, and then tune the projection's step size."""
        start_time = time.perf_counter()
        device = self.step_size.device
        rng = torch.Generator(device).manual_seed(seed)

        def sample_batch() -> Tensor:
            indices = torch.randint(len(data), (_BATCH_SIZE,), generator=rng, device=device)
            return to_float_images(data.images[indices.cpu().numpy()], device)

        reconstruction_weight = _compute_reconstruction_weight(to_float_images(data.images[: 8 * _BATCH_SIZE], device))
        self.prior_weight.fill_(_PRIOR_WEIGHT / reconstruction_weight)
        trainer = _GanTrainer(self.generator, self._settings.latent, self._value_count, rng)
        completed_steps = 0
        while chunk := budget.schedule_chunk(completed_steps, time.perf_counter() - start_time, 1.0):
            for progress in chunk:
                trainer.train_step(sample_batch().flatten(1), reconstruction_weight, _compute_learning_rate(progress))
            completed_steps += len(chunk)
        self.generator.requires_grad_(False)
        if not all(parameter.isfinite().all() for parameter in self.generator.parameters()):
            raise HopliteError(
                f"The generator of defense-gan has non-finite weights after {completed_steps:,} steps. Run again."
            )
        self._tune_step_size(sample_batch())

    def _tune_step_size(self, images: Tensor) -> None:
        def measure_error(step_size: float) -> float:
            self.step_size.fill_(step_size)
            return float((self(images) - images).square().sum())

        # Halved, to stay well below the step sizes that amplify rounding errors.
        self.step_size.fill_(min(_CANDIDATE_STEP_SIZES, key=measure_error) / 2)

    def _generate_images(self, latents: Tensor) -> Tensor:
        return torch.sigmoid(self.generator(latents))

    def _compute_latent_gradient(self, latents: Tensor, targets: Tensor) -> Tensor:
        """Return the gradient of the projection loss with respect to `latents`.

        Backpropagation is explicit, because an exported graph cannot call autograd.
        """
        *hidden_layers, output_layer = (layer for layer in self.generator if isinstance(layer, nn.Linear))
        activations = latents
        silu_derivatives = []
        for layer in hidden_layers:
            pre_activations = layer(activations)
            gates = pre_activations.sigmoid()
            activations = pre_activations * gates
            silu_derivatives.append(gates + activations * (1 - gates))
        outputs = output_layer(activations).sigmoid()
        gradient: Tensor = ((outputs - targets) * outputs * (1 - outputs)) @ output_layer.weight
        for layer, derivative in zip(hidden_layers[::-1], silu_derivatives[::-1], strict=True):
            gradient = (gradient * derivative) @ layer.weight
        return gradient + self.prior_weight * latents


class _GanTrainer:
    """Trains a generator with a WGAN-GP critic (Gulrajani et al. 2017) and a VAE encoder, which are not exported."""

    def __init__(self, generator: nn.Module, latent_size: int, value_count: int, rng: torch.Generator) -> None:
        with seed_global_rng(rng.initial_seed()):
            self._encoder = _build_mlp(value_count, _GENERATOR_WIDTHS[::-1], 2 * latent_size).to(rng.device)
            self._critic = _build_mlp(value_count, _CRITIC_WIDTHS, 1).to(rng.device)
        self._generator = generator.requires_grad_()
        self._rng = rng
        self._autoencoder_parameters = [*self._encoder.parameters(), *generator.parameters()]
        self._critic_parameters = list(self._critic.parameters())
        muon_parameters, adam_parameters = split_muon_parameters(self._autoencoder_parameters)
        self._learning_rate = torch.zeros((), device=rng.device)
        self._muon = Muon(muon_parameters, lr=self._learning_rate, weight_decay=0)
        self._adam = torch.optim.Adam(adam_parameters + self._critic_parameters, fused=True)

    def train_step(self, real: Tensor, reconstruction_weight: float, learning_rate: float) -> None:
        """Update all three networks on `real`, a batch of flattened images."""
        means, log_stds = self._encoder(2 * real - 1).chunk(2, 1)
        latents = means + log_stds.exp() * self._sample_noise(means.shape)
        reconstruction_logits = self._generator(latents)
        fake = self._generator(self._sample_noise(means[: len(real) // 4].shape)).sigmoid()
        error = functional.binary_cross_entropy_with_logits(reconstruction_logits, real, reduction="sum")
        kl_divergence = ((means.square() + (2 * log_stds).exp()) / 2 - log_stds).sum()
        generator_loss = (reconstruction_weight * error + kl_divergence) / len(real) - self._critic(fake).mean()
        generator_loss.backward(inputs=self._autoencoder_parameters)
        self._compute_critic_loss(real[: len(fake)], fake.detach()).backward(inputs=self._critic_parameters)

        self._learning_rate.fill_(learning_rate)
        self._adam.param_groups[0]["lr"] = ADAM_LR_RATIO * learning_rate
        for optimizer in (self._muon, self._adam):
            optimizer.step()
            optimizer.zero_grad()

    def _compute_critic_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        mixing_weights = torch.empty_like(fake[:, :1]).uniform_(generator=self._rng)
        interpolated = real.lerp(fake, mixing_weights).requires_grad_()
        (gradient,) = torch.autograd.grad(self._critic(interpolated).sum(), interpolated, create_graph=True)
        gradient_penalty = _GRADIENT_PENALTY_WEIGHT * (gradient.norm(dim=1) - 1).square().mean()
        loss: Tensor = self._critic(fake).mean() - self._critic(real).mean() + gradient_penalty
        return loss

    def _sample_noise(self, shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=self._rng, device=self._rng.device)


def _compute_learning_rate(progress: float) -> float:
    """Return the learning rate of a trapezoidal schedule at `progress`, which is in [0, 1]."""
    return _PEAK_LEARNING_RATE * min(0.1 + 20 * progress, 1, 1.5 * (1.01 - progress))


def _compute_reconstruction_weight(images: Tensor) -> float:
    """Return a weight >= 1: the variance of binary images with the same means, over 1.5 times that of `images`.

    Without this weight, the KL term would keep the encoder from representing low-contrast detail.
    """
    variances, means = torch.var_mean(images, 0, correction=0)
    return max(1.0, float((means * (1 - means)).mean() / (1.5 * variances.mean() + 1e-4)))


def _build_mlp(in_features: int, hidden_widths: tuple[int, int], out_features: int) -> nn.Sequential:
    first_width, second_width = hidden_widths
    return nn.Sequential(
        nn.Linear(in_features, first_width),
        nn.SiLU(),
        nn.Linear(first_width, second_width),
        nn.SiLU(),
        nn.Linear(second_width, out_features),
    )
