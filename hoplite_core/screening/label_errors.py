"""Label error detection by confident learning (Northcutt et al. 2021), on out-of-fold logits.

Confident learning alone mistakes a weak model's errors for label errors. So it estimates only which classes are given
each other's labels. The noise rates are fitted by maximum likelihood, and each label is flagged by its posterior.
A weak network's confident errors also resemble noise, so its rates must first pass a likelihood-ratio test.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import bdtrc
from torch import Tensor
from torch.nn import functional

from hoplite_core.screening.neighbours import Indices

_MIN_ERROR_PROBABILITY = 0.4  # the threshold that maximizes F1 is half of that F1
_VALUES_PER_BATCH = 2**22
_MIN_CONFIRMED_FRACTION = 0.5  # of the expected number of true errors among the proxy models' issues

# The noise model's parameters: the inverse temperature, the uniform noise rate and the weight of asymmetric noise.
_PARAMETER_MINIMA = torch.tensor([0, 0.001, 0])
_PARAMETER_MAXIMA = torch.tensor([5, 0.5, 1])
_NULL_PARAMETER_MAXIMA = torch.tensor([5, 0.001, 0])  # the null hypothesis: almost no label is wrong
# Ridge regression gives all easy images one margin, so a high temperature would explain wrong labels as well as noise.
_RIDGE_PARAMETER_MINIMA = torch.tensor([0.5, 0.001, 0])
_NOISE_PENALTY_NATS = 30  # uninformative logits fit any noise rate, and this prior then selects none
_MIN_ASYMMETRY_Z_SCORE = 1.5
_MAX_CLASS_NOISE_RATE = 0.9
# Below this accuracy, noise must reach this log-likelihood ratio. Proxy models' errors on photographs gave up to 9.
_MAX_WEAK_ACCURACY = 0.8
_MIN_NOISE_EVIDENCE_NATS = 20
_MIN_NULL_ERROR_PROBABILITY = 0.9  # for a label to be flagged without that evidence

# For a class to count as learned.
_MIN_CLASS_SIZE = 5
_MIN_RECALL = 1 / 3
_SIGNIFICANCE_LEVEL = 0.001


class LabelIssue(NamedTuple):
    """An image whose label is probably wrong."""

    image_index: int
    predicted_label: int
    probability: float  # that the given label is wrong


class _NoiseModel(NamedTuple):
    inverse_temperature: Tensor
    uniform_rate: Tensor
    transition_matrix: Tensor  # the probability of each given label (columns) for each true class (rows)

    def compute_joint_probabilities(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the probability (N, classes) that each image is of each class and was given its label."""
        return (self.inverse_temperature * logits).softmax(1) * self.transition_matrix.T[labels]

    def compute_log_likelihoods(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the log probability that each image was given its label."""
        return self.compute_joint_probabilities(logits, labels).sum(1).log()


def find_label_issues(
    compute_logits: Callable[[Indices], Tensor], labels: NDArray[np.int64], indices: Indices, *, is_ridge: bool = False
) -> Iterator[LabelIssue]:
    """Yield the probable label errors among the images at `indices`.

    Args:
        compute_logits: Returns the out-of-sample logits of the images at some indices.
        labels: The labels of all images.
        indices: The images to check. One noise model is fitted to them, so they should come from one labelling process.
        is_ridge: Whether the logits are a `KernelClassifier`'s alone. Unlike a network, it makes few confident errors,
            so it need not pass the likelihood-ratio test.
    """
    class_count = compute_logits(indices[:1]).shape[1]
    batch_size = _VALUES_PER_BATCH // class_count
    sample = np.random.default_rng(0).permutation(indices)[:batch_size]
    sample_labels = torch.from_numpy(labels[sample])
    noise_model, min_probability = _select_noise_model(compute_logits(sample), sample_labels, is_ridge=is_ridge)
    for batch in np.array_split(indices, 1 + len(indices) // batch_size):
        batch_labels = torch.from_numpy(labels[batch])
        joint_probabilities = noise_model.compute_joint_probabilities(compute_logits(batch), batch_labels)
        other_posteriors = functional.normalize(joint_probabilities, p=1).scatter_(1, batch_labels[:, None], 0)
        for position in np.flatnonzero(other_posteriors.sum(1) > min_probability):
            posterior = other_posteriors[position]
            yield LabelIssue(int(batch[position]), int(posterior.argmax()), float(posterior.sum()))


def merge_label_issues(
    proxy_issues: Sequence[LabelIssue], backbone_issues: Sequence[LabelIssue], is_rechecked: NDArray[np.bool_]
) -> tuple[list[LabelIssue], list[LabelIssue]]:
    """Return the probable label errors, and the `proxy_issues` that the backbone disputes. No image is omitted.

    A backbone that was trained on these labels, or poisoned, supports wrong labels too. It then confirms too few of
    `proxy_issues`, and may dispute none.

    Args:
        proxy_issues: The label errors according to the proxy models.
        backbone_issues: The label errors according to the backbone.
        is_rechecked: A mask of the images that the backbone checked.
    """
    backbone_indices = {issue.image_index for issue in backbone_issues}
    unconfirmed = [issue for issue in proxy_issues if issue.image_index not in backbone_indices]
    confirmed_count = len(proxy_issues) - len(unconfirmed)
    expected_count = sum(issue.probability for issue in proxy_issues if is_rechecked[issue.image_index])
    if confirmed_count < _MIN_CONFIRMED_FRACTION * expected_count:
        return [*backbone_issues, *unconfirmed], []
    disputed = [issue for issue in unconfirmed if is_rechecked[issue.image_index]]
    undisputed = [issue for issue in unconfirmed if not is_rechecked[issue.image_index]]
    return [*backbone_issues, *undisputed], disputed


def is_better_than_chance(predictions: NDArray[np.int64], labels: NDArray[np.int64]) -> bool:
    """Return whether `predictions` match `labels` significantly more often than they would if shuffled."""
    if not len(labels):
        return False
    chance_rate = np.bincount(labels, minlength=predictions.max() + 1)[predictions].mean() / len(labels)
    return bool(bdtrc(np.sum(predictions == labels) - 1, len(labels), chance_rate) < _SIGNIFICANCE_LEVEL)


def find_learned_classes(logits: Tensor, labels: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return a mask of the classes that a model predicts well enough to check, given its out-of-sample `logits`."""
    predictions = logits.argmax(1).numpy()
    class_count = logits.shape[1]
    if not is_better_than_chance(predictions, labels):
        return np.zeros(class_count, bool)
    class_sizes = np.bincount(labels, minlength=class_count)
    correct_counts = np.bincount(labels[predictions == labels], minlength=class_count)
    return (class_sizes >= _MIN_CLASS_SIZE) & (correct_counts >= _MIN_RECALL * class_sizes)


def compute_confident_joint(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Count images by the confident prediction in `probabilities` (rows) and the class in `labels` (columns).

    A prediction is confident if its probability reaches the class's mean probability on the images with its label.
    """
    class_count = probabilities.shape[1]
    self_confidence = probabilities.gather(1, labels[:, None])[:, 0]
    thresholds = torch.ones(class_count).scatter_reduce(0, labels, self_confidence, "mean", include_self=False)
    confidences, predictions = torch.where(probabilities >= thresholds - 1e-6, probabilities, 0).max(1)
    cell_indices = (predictions * class_count + labels)[confidences > 0]
    return cell_indices.bincount(minlength=class_count**2).view(class_count, class_count).float()


def _select_noise_model(logits: Tensor, labels: Tensor, *, is_ridge: bool) -> tuple[_NoiseModel, float]:
    """Return a noise model, and the probability of a wrong label above which to flag.

    The model is that of the null hypothesis if weak `logits` give too little evidence of noise.
    """
    if is_ridge:
        return _fit_noise_model(logits, labels, _RIDGE_PARAMETER_MINIMA, _PARAMETER_MAXIMA), _MIN_ERROR_PROBABILITY
    fitted = _fit_noise_model(logits, labels, _PARAMETER_MINIMA, _PARAMETER_MAXIMA)
    if (logits.argmax(1) == labels).float().mean() >= _MAX_WEAK_ACCURACY:
        return fitted, _MIN_ERROR_PROBABILITY
    null = _fit_noise_model(logits, labels, _PARAMETER_MINIMA, _NULL_PARAMETER_MAXIMA)
    evidence = fitted.compute_log_likelihoods(logits, labels) - null.compute_log_likelihoods(logits, labels)
    if evidence.sum() >= _MIN_NOISE_EVIDENCE_NATS:
        return fitted, _MIN_ERROR_PROBABILITY
    return null, _MIN_NULL_ERROR_PROBABILITY


def _fit_noise_model(logits: Tensor, labels: Tensor, minima: Tensor, maxima: Tensor) -> _NoiseModel:
    joint = compute_confident_joint(logits.softmax(1), labels)
    # A model confuses two classes in both directions, so a significant asymmetry indicates label noise.
    asymmetry = (joint - joint.T - _MIN_ASYMMETRY_Z_SCORE * (joint + joint.T).sqrt()).clamp(min=0)
    asymmetric_noise = asymmetry / joint.sum(1, keepdim=True).clamp(min=1)
    uniform_noise = (1 - torch.eye(len(joint))) / (len(joint) - 1)
    raw_parameters = torch.tensor([-1.5, -2.0, 0.0], requires_grad=True)
    optimizer = torch.optim.LBFGS([raw_parameters], max_iter=40, line_search_fn="strong_wolfe")

    def build_noise_model() -> _NoiseModel:
        parameters = minima.lerp(maxima, raw_parameters.sigmoid())
        inverse_temperature, uniform_rate, asymmetric_weight = parameters
        noise = uniform_rate * uniform_noise + asymmetric_weight * asymmetric_noise
        noise = noise / (noise.sum(1, keepdim=True) / _MAX_CLASS_NOISE_RATE).clamp(min=1)
        return _NoiseModel(inverse_temperature, uniform_rate, noise + (1 - noise.sum(1)).diag())

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        noise_model = build_noise_model()
        penalty = _NOISE_PENALTY_NATS * noise_model.uniform_rate / len(labels)
        loss = penalty - noise_model.compute_log_likelihoods(logits, labels).mean()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        return build_noise_model()
