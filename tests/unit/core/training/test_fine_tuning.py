import copy
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from hoplite_core.defences.base import ForwardOutput
from hoplite_core.defences.registry import parse_defences
from hoplite_core.errors import UsageError
from hoplite_core.images.types import ImageShape, ImageSize
from hoplite_core.optim.augmentation import Augmentation
from hoplite_core.threats import Threat
from hoplite_core.training import fine_tuning
from hoplite_core.training.anchor import FeatureAnchor
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.dataloader import AdversarialDataLoader
from hoplite_core.training.step import TrainStep
from hoplite_core.training.trainer import train_classifier
from tests.support.traced import trace_layers
from tests.support.training import CPU, build_model, make_part

CONFIG = TrainingConfig(class_count=2, threats=(Threat("linf", 4 / 255),), budget_s=60)


def make_photos(size, count=40):
    return make_part(np.random.default_rng(0).integers(20, 235, (count, 3, *size)), np.arange(count) % 2)


def build_pooling_model(size):
    layers = [nn.Conv2d(3, 4, 8, stride=8), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)]
    return trace_layers(layers, ImageShape(3, *size))


def build_flattening_model(size):
    layers = [nn.Conv2d(3, 2, 32, stride=32), nn.Flatten(), nn.Linear(2 * size[0] * size[1] // 32**2, 2)]
    return trace_layers(layers, ImageShape(3, *size))


@pytest.fixture
def set_throughput(monkeypatch):
    """A function that replaces the measured throughput at the full resolution, in images per second."""

    def set_value(images_per_s, reduced_resolution_speedup=4):
        def estimate_image_budget(config, build_model, hyperparameters, *_):
            speedup = reduced_resolution_speedup if hyperparameters.resolution_schedule else 1
            return config.budget_s * images_per_s * speedup

        monkeypatch.setattr(fine_tuning, "estimate_image_budget", estimate_image_budget)

    return set_value


def build_setup(model, config=CONFIG):
    data = make_photos(model.architecture.shape[1:])
    _, setup = fine_tuning.set_up_fine_tuning(config, data, model, FeatureAnchor(model, data), CPU)
    return setup


@pytest.mark.parametrize(
    ("size", "images_per_s", "expected_sizes"),
    [
        ((224, 224), 10, [(96, 96), (160, 160)]),
        ((128, 192), 10, [(64, 96), (96, 144)]),
        ((224, 224), 2000, []),
        ((64, 64), 10, []),
    ],
)
def test_set_up_fine_tuning_reduces_resolution_for_small_budget(set_throughput, size, images_per_s, expected_sizes):
    set_throughput(images_per_s)
    schedule = build_setup(build_pooling_model(size)).hyperparameters.resolution_schedule
    assert [phase_size for phase_size, _ in schedule] == expected_sizes


@pytest.mark.parametrize(
    ("build_network", "changes"),
    [
        (build_flattening_model, {}),
        (build_pooling_model, {"threats": (Threat("l2", 1),)}),
        (build_pooling_model, {"defences": parse_defences("adversarial-training+jpeg")}),
        (build_pooling_model, {"defences": parse_defences("adversarial-training+trapdoor")}),
    ],
)
def test_set_up_fine_tuning_keeps_resolution_if_size_matters(set_throughput, build_network, changes):
    set_throughput(10)
    setup = build_setup(build_network((224, 224)), replace(CONFIG, **changes))
    assert setup.hyperparameters.resolution_schedule == ()
    assert setup.image_count == 600


@pytest.mark.parametrize(("speedup", "expected_count"), [(1, 600), (4, 600 * (0.5 * 4 + 0.2 * 1.818 + 0.3))])
def test_set_up_fine_tuning_counts_images_from_measured_speedup(set_throughput, speedup, expected_count):
    set_throughput(10, speedup)
    setup = build_setup(build_pooling_model((224, 224)))
    assert setup.image_count == pytest.approx(expected_count, rel=1e-3)
    assert bool(setup.hyperparameters.resolution_schedule) == (speedup > 1)


def test_train_classifier_refuses_small_budget_and_names_sufficient_one(set_throughput):
    set_throughput(2)
    model = build_flattening_model((64, 64))
    data = make_photos((64, 64))
    with pytest.raises(UsageError, match=r'about 120 images.*budget = "5m"'):
        train_classifier(CONFIG, data, data, CPU, pretrained=model)
    sufficient_config = replace(CONFIG, budget_s=300)
    assert build_setup(model, sufficient_config).image_count >= fine_tuning.MIN_IMAGE_COUNT


def test_train_step_stores_full_size_perturbations_at_reduced_resolution(set_throughput):
    set_throughput(10)
    model = build_pooling_model((128, 128))
    hyperparameters = build_setup(model).hyperparameters
    data = make_photos((128, 128), hyperparameters.batch_size)
    loader = AdversarialDataLoader(data, CONFIG.threats, len(data), CPU, seed=0)
    threat, _, batch = loader.load_next_batch()
    input_sizes = set()
    model.network.register_forward_pre_hook(lambda _, inputs: input_sizes.add(ImageSize(*inputs[0].shape[2:])))
    with closing(TrainStep(model, hyperparameters, seed=0)) as train_step:
        output = train_step.run(batch, hyperparameters.get_attack_strength(0.4, threat, epochs=0), progress=0.4)
    assert input_sizes == {(64, 64)}
    assert output.perturbations.shape == batch.images.shape
    assert output.perturbations.abs().max() == pytest.approx(1, abs=1e-2)
    assert hyperparameters.get_attack_strength(0.99, threat, epochs=0).resolution is None


def test_train_step_reaches_full_eps_from_stale_perturbations(set_throughput):
    set_throughput(3)
    model = build_flattening_model((64, 64))
    hyperparameters = replace(build_setup(model).hyperparameters, augmentation=Augmentation())
    data = make_photos((64, 64), hyperparameters.batch_size)
    threat, _, batch = AdversarialDataLoader(data, CONFIG.threats, len(data), CPU, seed=0).load_next_batch()
    signs = torch.randn(batch.images.shape, generator=torch.Generator().manual_seed(0)).sign()
    training_inputs = []
    compute_features = model.compute_features_and_logits
    model.compute_features_and_logits = lambda images: training_inputs.append(images) or compute_features(images)
    strength = hyperparameters.get_attack_strength(0.9, threat, epochs=3)
    anchor = FeatureAnchor(build_flattening_model((64, 64)), data)
    with closing(TrainStep(model, hyperparameters, seed=0, anchor=anchor)) as train_step:
        train_step.run(batch._replace(perturbations=signs.half()), strength, progress=0.9)
    perturbation_sizes = (training_inputs[0].detach() - batch.images / 255).abs().flatten(1).mean(1)
    assert perturbation_sizes.max() == pytest.approx(threat.eps * strength.eps_scale, rel=0.01)


def test_select_reference_model_needs_champion_to_descend_from_pretrained():
    pretrained = build_pooling_model((64, 64))
    champion = copy.deepcopy(pretrained)
    unrelated_champion = build_flattening_model((64, 64))
    assert fine_tuning.select_reference_model(None, pretrained) is pretrained
    assert fine_tuning.select_reference_model(champion, pretrained) is pretrained
    assert fine_tuning.select_reference_model(unrelated_champion, pretrained) is unrelated_champion
    assert fine_tuning.select_reference_model(build_model(), pretrained) is None


def test_feature_anchor_measures_cosine_distance_about_mean():
    model = build_flattening_model((64, 64))
    data = make_photos((64, 64), count=20)
    images = torch.tensor(data.images) / 255
    features, logits = model.compute_features_and_logits(images)
    anchor = FeatureAnchor(model, data)
    opposite_features = 2 * features.mean(0) - features
    replay_mask = torch.arange(20) < 5

    def compute_loss(features):
        return anchor.compute_loss(images, ForwardOutput(images, features, logits), replay_mask).item()

    assert compute_loss(features) == pytest.approx(0, abs=1e-4)
    assert compute_loss(opposite_features) == pytest.approx(2 * 15 / 20)
