"""One plug-in of each kind, using only the documented interface. Changing that interface breaks users' plug-ins."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from hoplite_core.defences.base import AdaptiveAttack, Defence, DefendedClassifier, Detector, Penalty, Step, Transform
from hoplite_core.defences.registry import parse_defences
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.errors import UsageError
from hoplite_core.evaluation.evaluator import evaluate_shard
from hoplite_core.images.types import ImageShape
from hoplite_core.models.architectures import Architecture
from hoplite_core.threats import Threat
from tests.support.defences import IMAGES, LABELS, THREAT, VALIDATION, train_with_defences


class GainStep(Step):
    def __init__(self, gain):
        super().__init__()
        self.register_buffer("gain", torch.tensor(gain))

    def forward(self, images):
        return images * self.gain


@dataclass(frozen=True)
class Dimming(Transform):
    name = "dimming"
    adaptive_attacks = (AdaptiveAttack("network-alone", lambda model: model.network),)

    gain: float = 0.9

    def build(self, model):
        return GainStep(self.gain)

    def objection(self, model):
        return None if model.architecture.shape.channels == 3 else "it needs RGB images"

    def clash(self, other):
        return "both scale the pixels" if other.name == "bit-depth" else None

    def certify(self, model, images, labels, threat, generator):
        return model(images).argmax(1) == labels if threat.eps == 0 else None


class SquaredLogits(Penalty):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def loss(self, model, batch, output):
        return self.weight * output.logits.square().mean()


@dataclass(frozen=True)
class LogitSqueezing(Defence):
    name = "logit-squeezing"
    adaptive_attacks = ()

    weight: float = 0.1

    def build(self, model):
        return SquaredLogits(self.weight)

    def heeded(self, threats):
        return [threat for threat in threats if threat.norm == "linf"]

    def restyle(self, style):
        return style._replace(family="cnn")

    def replan(self, plan):
        return replace(plan, weight_decay=0.125)


class FeatureDistance(Detector):
    def __init__(self, feature_count):
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))

    def fit(self, model, sample, threats, seed):
        self.mean = model.features(torch.tensor(sample.images) / 255).mean(0).detach()

    def measure(self, inputs):
        return (inputs.features - self.mean).norm(dim=1)


@dataclass(frozen=True)
class Outlier(Defence):
    name = "outlier"
    adaptive_attacks = ()

    def build(self, model) -> nn.Module:
        return FeatureDistance(model.last_layer[0].shape[1])


@pytest.fixture(autouse=True)
def installed_plugins(install_entry_points):
    entry_points = {plugin.name: f"{__name__}:{plugin.__name__}" for plugin in (Dimming, LogitSqueezing, Outlier)}
    install_entry_points({"hoplite.defences": entry_points})


def test_step_plugin_is_stored_attacked_and_certifies():
    model = deserialize_classifier(train_with_defences("dimming:gain=0.5", 10).weights)
    assert model.defences.settings == {"dimming": {"gain": 0.5}}
    assert [attack.name for attack in model.defences.adaptive_attacks] == ["network-alone"]
    assert torch.equal(model(IMAGES).argmax(1), model.network(IMAGES / 2).argmax(1))

    no_threat = Threat("linf", 0)
    result, _ = evaluate_shard(model, IMAGES[:4], LABELS[:4], [no_threat, THREAT], seed=0, with_defence_metrics=True)
    assert result.certified_accuracy == {str(no_threat): result.clean_accuracy}


def test_step_plugin_rejects_model_and_other_defence():
    with pytest.raises(UsageError, match="it needs RGB images"):
        parse_defences("dimming").check_model(DefendedClassifier.from_seed(Architecture(ImageShape(1, 8, 8), 2, 4), 0))
    with pytest.raises(UsageError, match="both scale the pixels"):
        parse_defences("dimming+bit-depth")


def test_penalty_plugin_changes_training():
    result = train_with_defences("logit-squeezing", 3)
    assert result.model.architecture.family == "cnn"
    assert result.hyperparameters.weight_decay == 0.125
    assert result.model.defences.select_training_threats([Threat("l2", 1), THREAT]) == (THREAT,)
    unpenalized = train_with_defences("logit-squeezing:weight=0", 3)
    assert not torch.equal(result.model.network(IMAGES), unpenalized.model.network(IMAGES))


def test_detector_plugin_is_fitted_and_calibrated():
    model = deserialize_classifier(train_with_defences("outlier", 3).weights)
    assert model.detectors[0].mean.any()
    _, suspicion = model.forward_with_suspicion(torch.tensor(VALIDATION.images) / 255)
    assert 0 < (suspicion > -1e-4).float().mean() <= 0.05
