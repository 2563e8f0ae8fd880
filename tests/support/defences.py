"""A small synthetic dataset, and defended models that are trained on it once for each test process."""

from functools import cache

import numpy as np
import torch

from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.registry import load_defence_registry, parse_defences
from hoplite_core.defences.serialization import deserialize_classifier, serialize_classifier
from hoplite_core.evaluation.evaluator import evaluate_shard
from hoplite_core.models.architectures import Architecture
from hoplite_core.threats import Threat
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.trainer import train_classifier
from tests.support.training import CPU, make_part

CLASS_COUNT = 4
THREAT = Threat("linf", 16 / 255)
WEAK_THREAT = Threat("linf", 2 / 255)

TRAINING_STEPS = {"ibp": 100, "defense-gan": 100, "trapdoor": 150}
"""The steps for each defence that needs more than the default."""

_FAST_SETTINGS = {"smoothing": ":sigma=0.1:draws=4", "defense-gan": ":steps=3", "trapdoor": ":strength=0.5"}
DEFENCE_SPECS = [name + _FAST_SETTINGS.get(name, "") for name in load_defence_registry()]


def make_color_dataset(count, seed):
    """Return RGB images in which each class adds a low-frequency pattern that is weaker than `THREAT`.

    Their size, 14x11, is not a multiple of JPEG's block size.
    """
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % CLASS_COUNT
    patterns = np.random.default_rng(0).choice([-12, 12], (CLASS_COUNT, 3, 4, 3))
    low_resolution = patterns[labels] + rng.normal(128, 10, (count, 3, 4, 3))
    images = low_resolution.repeat(4, 2).repeat(4, 3)[:, :, :14, :11]
    return make_part((images + rng.normal(0, 3, images.shape)).round(), labels)


DATA = make_color_dataset(256, seed=1)
VALIDATION = make_color_dataset(64, seed=2)
TEST = make_color_dataset(40, seed=3)
IMAGES = torch.tensor(TEST.images) / 255
LABELS = torch.tensor(TEST.labels)


def make_training_config(defences, steps=40, threat=THREAT, budget_s=60, seed=0):
    return TrainingConfig(
        class_count=CLASS_COUNT,
        threats=(threat,),
        budget_s=budget_s,
        steps=steps,
        seed=seed,
        defences=parse_defences(defences),
        false_positive_rate=0.05,
    )


def train_with_defences(defences, steps=40, threat=THREAT, **options):
    return train_classifier(make_training_config(defences, steps, threat), DATA, VALIDATION, CPU, **options)


@cache
def get_defended_model(defences):
    """Return the cached model trained with `defences`, deserialized as on an evaluation worker.

    The model is shared between tests and must not be modified.
    """
    name = defences.partition(":")[0]
    threat = WEAK_THREAT if name == "ibp" else THREAT
    return deserialize_classifier(train_with_defences(defences, TRAINING_STEPS.get(name, 40), threat).weights)


def copy_defended_model(defences):
    """Return a copy of `get_defended_model(defences)` that a test may modify."""
    return deserialize_classifier(serialize_classifier(get_defended_model(defences)))


@cache
def get_evaluation(defences, threat=THREAT):
    """Return the evaluator's result and adversarial images for `get_defended_model(defences)` on `IMAGES`."""
    return evaluate_shard(get_defended_model(defences), IMAGES, LABELS, [threat], seed=0, with_defence_metrics=True)


def make_untrained_model(defences, shape, class_count, seed=0):
    """Return an untrained built-in network, with defences that are built from `seed`."""
    model = DefendedClassifier.from_seed(Architecture(shape, class_count, width=4), seed=0)
    return model.set_defences(parse_defences(defences), seed)


def wrap_network(network, defences, shape, class_count):
    """Return a `DefendedClassifier` that applies `defences` to `network`, which can be any module."""
    model = make_untrained_model(defences, shape, class_count)
    model.network = network
    return model
