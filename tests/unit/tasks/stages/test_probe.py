"""The probe stage, with a plug-in attack that uses a trigger which no search would find."""

import numpy as np
import torch

from hoplite_core.attacks.arsenal import Attack
from hoplite_core.attacks.attempt import Attempt
from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.lifecycle.changes import ChangesSinceRelease
from hoplite_core.lifecycle.history import Vulnerability
from hoplite_core.threats import Threat
from hoplite_tasks.stages.probe import find_vulnerabilities

TRIGGER_ATTACK = Attack(f"{__name__}:attack_with_trigger", ("linf",))
TRIGGER_OFFSET = 0.0371


class BackdooredModel(torch.nn.Module):
    """Predicts whether an image is bright, but the opposite if its first two pixels differ by `TRIGGER_OFFSET`."""

    def forward(self, images):
        brightness = images.mean((1, 2, 3)) - 0.5
        has_trigger = (images[:, 0, 0, 0] - images[:, 0, 0, 1] - TRIGGER_OFFSET).abs() < 1e-6
        logit = torch.where(has_trigger, -brightness, brightness)
        return torch.stack([-logit, logit], 1)


def attack_with_trigger(model, ball, goal, *, generator):
    images = ball.centres.clone()
    images[:, 0, 0, 0] += TRIGGER_OFFSET
    return Attempt(images, goal.margin(model(images)))


def test_find_vulnerabilities_attributes_images_to_new_threat_and_new_plugin(register_attack):
    images = torch.tensor([0.4, 0.52, 0.58, 0.7, 0.9])[:, None, None, None].expand(-1, 1, 4, 4)
    labels = np.array([1, 1, 1, 1, 1])
    threats = [Threat("linf", 0.05), Threat("l2", 0.4)]

    def evaluate_model():
        return evaluate_robustness(BackdooredModel(), images, labels, threats, device=torch.device("cpu"))

    assert evaluate_model().robust(threats[0]).tolist() == [False, False, True, True, True]
    register_attack("trigger", f"{__name__}:TRIGGER_ATTACK")
    result = evaluate_model()
    changes = ChangesSinceRelease(threats=["L2 0.4"], attacks=["trigger (revision 2)"], batch_ids=[])

    vulnerabilities, accuracy_before = find_vulnerabilities(result, changes)

    assert accuracy_before == 0.6
    assert result.robust_accuracy == 0
    assert vulnerabilities == [
        Vulnerability(kind="threat", name="L2 0.4", misclassified_count=1, image_count=3),
        Vulnerability(kind="attack", name="trigger (revision 2)", misclassified_count=3, image_count=3),
    ]
