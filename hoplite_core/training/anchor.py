"""Feature anchoring (FARE, Schlarmann et al. 2024), with a cosine distance between centred features."""

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.datasets.dataset import Part
from hoplite_core.defences.base import DefendedClassifier, ForwardOutput, extract_features

_MEAN_SAMPLE_SIZE = 32


class FeatureAnchor:
    """A loss that pulls the features of adversarial images towards a pretrained model's features of the clean images.

    It preserves what the pretrained model knows, and gives each image a far richer target than its label. A model
    with no linear last layer is anchored by its logits.

    Args:
        pretrained: The model to anchor to, on the training device.
        data: The training split, from which the mean feature vector is estimated.
    """

    def __init__(self, pretrained: DefendedClassifier, data: Part) -> None:
        self.pretrained = pretrained
        # Uncentred features are nearly parallel, above all after a ReLU.
        sample = data.images[:: max(1, len(data) // _MEAN_SAMPLE_SIZE)]
        self._mean = extract_features(pretrained, sample).mean(0)

    def compute_loss(self, clean_images: Tensor, output: ForwardOutput, replay_mask: Tensor) -> Tensor:
        """Return the mean cosine distance from the features in `output` to the pretrained ones of `clean_images`.

        Rows in `replay_mask` count as 0: they have no clean image, and their pretrained features may be the wrong ones.
        """
        with torch.no_grad():
            targets = self.pretrained.features(clean_images).float()
        features = output.logits if output.features is None else output.features
        distances = 1 - functional.cosine_similarity(features - self._mean, targets - self._mean)
        return distances.masked_fill(replay_mask, 0).mean()
