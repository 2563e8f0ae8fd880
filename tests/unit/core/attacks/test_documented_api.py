"""The attack API in the released documentation. User code depends on these names, so they must not change."""

import inspect
import pkgutil
import re
from annotationlib import Format

import numpy as np
import pytest
import torch
from torch import nn

from hoplite_core.attacks.arsenal import Attack, get_attack
from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.runner import run_attack
from hoplite_core.attacks.wrappers import BPDA, EOT, fooling_rate
from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.threats import Threat
from tests.support.attacks import make_random_images, make_relu_network, predict_labels
from tests.support.paths import REPOSITORY_ROOT

THREAT = Threat(norm="linf", eps=0.2)
# As strings, which a refactoring tool does not update.
DOCUMENTED_NAMES = {
    "hoplite_core.threats": "Threat",
    "hoplite_core.attacks.runner": "run_attack",
    "hoplite_core.attacks.arsenal": "Attack Attack.revision Attack.access Attack.targeted Attack.minimal",
    "hoplite_core.attacks.attempt": (
        "Classify Attempt Attempt.images Attempt.margins Goal Goal.targets Goal.rivals Goal.reached Goal.margin "
        "Goal.objective Goal.logits_in Goal.loss"
    ),
    "hoplite_core.attacks.balls": (
        "Ball Ball.scaled Ball.random_point Ball.random_offset Ball.step Ball.steepest Ball.clip Ball.project "
        "Ball.contains Ball.distance"
    ),
    "hoplite_core.attacks.wrappers": "BPDA EOT fooling_rate",
    "hoplite_core.attacks.universal": "fit_universal",
    "hoplite_core.attacks.advgan": "train_forger",
    "hoplite_core.attacks.sticker": "score_stickers",
    "hoplite_core.attacks.exact": "exact_bounds",
}
DOCUMENTED_SETTINGS = {
    "fgsm": "softness",
    "pgd": "steps first_step softness",
    "bim": "steps softness",
    "apgd": "steps loss rivals softness",
    "universal": "steps perturbation",
    "advgan": "steps forger",
    "stadv": "steps smoothness scouting",
    "patch": "places refinements steps first_step",
    "sticker": "steps draws camera",
    "fmn": "steps first_step first_change",
    "sigma-zero": "steps",
    "deepfool": "steps candidates followed",
    "jsma": "steps",
    "cw": "rounds steps",
    "lbfgs": "rounds steps",
    "exact": "seconds",
    "square": "queries",
    "sparse-rs": "queries",
    "flow-search": "queries",
    "zoo": "rounds steps coordinates",
    "substitute": "queries steps",
}


def glare(model: Classify, ball: Ball, goal: Goal, *, generator: torch.Generator, steps: int = 10) -> Attempt:
    """Run PGD through every public member of `Ball` and `Goal`."""
    adv_images = ball.scaled(0.5).random_point(generator)
    adv_images = ball.project(ball.clip(adv_images + ball.eps * ball.random_offset(generator) / 2))
    for _ in range(steps):
        with torch.no_grad():
            active = (~goal.reached(goal.logits_in(model(adv_images)))).nonzero()[:, 0]
        if not len(active):
            break
        inputs = adv_images[active].requires_grad_()
        losses = goal[active].loss(Goal.objective, model(inputs))
        (gradient,) = torch.autograd.grad(losses.sum(), inputs)
        adv_images[active] = ball[active].step(inputs.detach(), ball.steepest(-gradient), size=0.25)
    assert ball.contains(adv_images).all()
    assert (ball.distance(adv_images) <= ball.eps + 1e-6).all()
    assert len(ball.centres) == len(goal.labels)
    assert goal.rivals is None
    return Attempt(images=adv_images, margins=goal.margin(model(adv_images)).detach())


GLARE = Attack(f"{__name__}:glare", norms=("linf",), access="gradients", targeted=True, minimal=False, revision=2)


@pytest.fixture
def problem():
    model = make_relu_network()
    images = make_random_images(8)
    return model, images, predict_labels(model, images)


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_documented_names_resolve(module):
    for name in DOCUMENTED_NAMES[module].split():
        pkgutil.resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("name", DOCUMENTED_SETTINGS)
def test_documented_settings_exist(name):
    signature = inspect.signature(get_attack(name).load(), annotation_format=Format.FORWARDREF)
    assert set(DOCUMENTED_SETTINGS[name].split()) <= set(signature.parameters)


def test_run_attack_runs_plugin(register_attack, problem):
    register_attack("glare", f"{__name__}:GLARE")
    model, images, labels = problem
    result = run_attack("glare", model, images, labels, THREAT, steps=20, seed=1)
    assert result.fooled.any()
    assert result.fooled.equal(predict_labels(model, result.images) != labels)
    assert result.distances.isfinite().equal(result.fooled)
    assert result.queries > 0
    assert result.useless_gradients >= 0

    targets = (labels + 1) % 4
    result = run_attack("glare", model, images, labels, THREAT, targets=targets)
    assert result.fooled.equal(predict_labels(model, result.images) == targets)


def test_evaluate_robustness_runs_plugin(register_attack, problem):
    register_attack("glare", f"{__name__}:GLARE")
    result = evaluate_robustness(*problem, [THREAT], attacks=["glare"], device=torch.device("cpu"))
    assert np.any(result.broken_by[THREAT] == "glare")


def test_wrappers_accept_documented_calls(problem):
    model, images, labels = problem
    run_attack("pgd", nn.Sequential(BPDA(torch.round), model), images, labels, THREAT)
    result = run_attack("apgd", EOT(model, draws=2), images, labels, THREAT, steps=5)
    assert fooling_rate(model, result.images, Goal(labels)).equal(result.fooled.float())


def test_attacks_page_examples_run():
    code_blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/attacks.md").read_text(), re.DOTALL)
    assert code_blocks
    with torch.random.fork_rng():
        exec("\n".join(code_blocks), {})
