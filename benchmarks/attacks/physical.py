"""Benchmark cases for patch attacks, and for attacks on a model with random view transformations."""

from dataclasses import replace

import foolbox.attacks as foolbox_attacks
import numpy as np
import torchattacks
from art.attacks import evasion

from benchmarks.attacks.baselines import (
    ART_BATCH_SIZE,
    CIFAR_MODEL,
    build_art_classifier,
    build_art_labels,
    wrap_foolbox,
    wrap_torchattacks,
)
from benchmarks.attacks.bounded import make_step_size_rule
from benchmarks.attacks.harness import AttackProblem, Baseline, BenchmarkCase, build_sweep
from hoplite_core.attacks.sticker import Camera
from hoplite_core.attacks.wrappers import EOT
from hoplite_core.threats import Threat

_PATCH_SIZE = 4
_PATCH_THREAT = Threat("patch", _PATCH_SIZE**2 / 32**2)
_LOCATION_AND_STEP_COUNTS = ((1, 1), (1, 2), (1, 3), (1, 5), (2, 5), (4, 5), (8, 5), (16, 5))
_EOT_DRAWS = 2  # torchattacks' default


def _run_art_patch_attack(problem: AttackProblem, steps: int) -> np.ndarray:
    """Fit a patch to each of `problem.images` separately, because ART fits a single patch to a whole batch."""
    classifier = build_art_classifier(problem)
    channel_count, height, width = problem.images.shape[1:]
    adv_images = []
    for image, label in zip(problem.images.numpy()[:, None], build_art_labels(problem)[:, None], strict=True):
        attack = evasion.AdversarialPatchPyTorch(
            classifier,
            rotation_max=0.0,
            learning_rate=max(0.1, 1 / steps),  # its default of 5 assumes pixel values up to 255
            max_iter=steps,
            batch_size=ART_BATCH_SIZE,
            patch_shape=(channel_count, _PATCH_SIZE, _PATCH_SIZE),
            patch_location=((width - _PATCH_SIZE) // 2, (height - _PATCH_SIZE) // 2),
            patch_type="square",
            targeted=False,
            verbose=False,
        )
        attack.generate(image, label)
        adv_images.append(attack.apply_patch(image, scale=_PATCH_SIZE / min(height, width)))
    return np.concatenate(adv_images)


def _build_patch_cases(image_count: int) -> list[BenchmarkCase]:
    sweep = [{"places": count, "refinements": 0, "steps": steps} for count, steps in _LOCATION_AND_STEP_COUNTS]
    note = "ART's `AdversarialPatchPyTorch` fits one centred patch per image. Hoplite also chooses the location."
    patch_case = BenchmarkCase(
        "patch",
        _PATCH_THREAT,
        CIFAR_MODEL,
        image_count,
        baselines={"ART": Baseline(_run_art_patch_attack, 50)},
        sweep=sweep,
        note=note,
    )
    sticker_case = replace(
        patch_case,
        attack="sticker",
        baselines={"ART": Baseline(_run_art_patch_attack, 100)},
        sweep=build_sweep("steps", 200),
        camera=Camera(),
        wrap_model=lambda random_view_model: random_view_model.model,  # `sticker` samples views itself
        note="as for `patch`, with both libraries attacking through the default `Camera`.",
    )
    return [patch_case, sticker_case]


def _build_eot_case(threat: Threat, image_count: int) -> BenchmarkCase:
    baselines = {
        "torchattacks": wrap_torchattacks(
            torchattacks.EOTPGD,
            "steps",
            10,
            eps=threat.eps,
            alpha=make_step_size_rule(1 / 4, threat.eps),
            eot_iter=_EOT_DRAWS,
        ),
        "foolbox": wrap_foolbox(
            foolbox_attacks.LinfPGD, "steps", 40, rel_stepsize=make_step_size_rule(1 / 30), draws=_EOT_DRAWS
        ),
    }
    return BenchmarkCase(
        "pgd",
        threat,
        CIFAR_MODEL,
        image_count,
        baselines=baselines,
        sweep=build_sweep("steps", 200),
        settings={"stop_when_fooled": False},
        camera=Camera(),
        wrap_model=lambda random_view_model: EOT(random_view_model, _EOT_DRAWS),
        note=f"with random views it is EOT, with {_EOT_DRAWS} draws per step in every library.",
    )


CASES = [*_build_patch_cases(20), _build_eot_case(Threat("linf", 8 / 255), 50)]
