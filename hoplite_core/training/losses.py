"""Training losses. Each maps a batch and its adversarial images to a scalar."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from hoplite_core.optim.config import BatchContext

TrainingLoss = Callable[[BatchContext, Tensor], Tensor]

_LABEL_SMOOTHING = 0.4
_FINAL_GCE_EXPONENT = 0.6
_TRADES_BETA = 6.0
_CONSISTENCY_WEIGHT = 2.0


def compute_cross_entropy_loss(context: BatchContext, adv_images: Tensor) -> Tensor:
    """Return the mean logit-adjusted cross-entropy of `context.model` on `adv_images`."""
    return _compute_cross_entropy(context, context.model(adv_images)).mean()


def compute_smoothed_gce_loss(context: BatchContext, adv_images: Tensor) -> Tensor:
    """Return the generalized cross-entropy (GCE, Zhang and Sabuncu 2018) with label smoothing.

    Both concentrate the model's capacity on images near the decision boundary. Label smoothing limits the margin of
    images that are already robust. GCE, whose exponent grows over the run, prevents memorization of images that no
    model could classify robustly.
    """
    return _compute_smoothed_gce(context, context.model(adv_images))


def compute_consistency_loss(context: BatchContext, adv_images: Tensor) -> Tensor:
    """Return `compute_smoothed_gce_loss` plus the squared change in the logits during the attack (Jia et al. 2022)."""
    adv_logits = context.model(adv_images)
    initial_logits = context.model(context.ball.project(context.initial_adv_images))
    gce = _compute_smoothed_gce(context, adv_logits)
    return gce + _CONSISTENCY_WEIGHT * functional.mse_loss(adv_logits, initial_logits)


def compute_mixed_clean_loss(context: BatchContext, adv_images: Tensor) -> Tensor:
    """Return the mean of the clean and the adversarial cross-entropy (Goodfellow et al. 2015)."""
    return (compute_cross_entropy_loss(context, context.images) + compute_cross_entropy_loss(context, adv_images)) / 2


def compute_trades_loss(context: BatchContext, adv_images: Tensor) -> Tensor:
    """Return the clean cross-entropy plus the weighted clean-to-adversarial KL divergence (Zhang et al. 2019)."""
    clean_logits = context.model(context.images)
    clean_loss = _compute_cross_entropy(context, clean_logits).mean()
    return clean_loss + _TRADES_BETA * compute_kl_divergence(clean_logits, context.model(adv_images))


def compute_kl_divergence(clean_logits: Tensor, adv_logits: Tensor) -> Tensor:
    """Return the batch mean of KL(clean || adversarial), in log space so that it is finite for any logits."""
    return functional.kl_div(
        adv_logits.log_softmax(1), clean_logits.log_softmax(1), reduction="batchmean", log_target=True
    )


def _compute_smoothed_gce(context: BatchContext, logits: Tensor) -> Tensor:
    exponent = _FINAL_GCE_EXPONENT * context.progress + 1e-3
    # Smooth towards the adjusted prior: a uniform target would oppose the logit adjustment of rare classes.
    prior = context.logit_adjustment.softmax(0).expand_as(logits)
    label_losses = _compute_cross_entropy(context, logits)
    smoothed_losses = label_losses.lerp(_compute_cross_entropy(context, logits, prior), _LABEL_SMOOTHING)
    return -(-exponent * smoothed_losses).expm1().mean() / exponent


def _compute_cross_entropy(context: BatchContext, logits: Tensor, targets: Tensor | None = None) -> Tensor:
    """Return the per-image cross-entropy of `logits`. `targets` defaults to teacher probabilities, else labels."""
    if targets is None:
        targets = context.labels if context.teacher_probabilities is None else context.teacher_probabilities
    return functional.cross_entropy(logits + context.logit_adjustment, targets, reduction="none")
