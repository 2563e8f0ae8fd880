"""Benchmark cases for gradient attacks bounded by eps. Each baseline's `max_steps` is its documented step count."""

import math
from collections.abc import Callable

import foolbox.attacks as foolbox_attacks
import torchattacks
from adv_lib import attacks as adv_lib_attacks
from art.attacks import evasion
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

from benchmarks.attacks.baselines import (
    ART_BATCH_SIZE,
    CIFAR_MODEL,
    MNIST_MODEL,
    wrap_adv_lib,
    wrap_art,
    wrap_autoattack,
    wrap_foolbox,
    wrap_torchattacks,
)
from benchmarks.attacks.harness import Baseline, BenchmarkCase, build_sweep
from hoplite_core.threats import Threat

MNIST_LINF = Threat("linf", 0.3)
CIFAR_LINF = Threat("linf", 2 / 255)
CIFAR_L2 = Threat("l2", 0.5)
CIFAR_L1 = Threat("l1", 6)
NORM_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}

_STEP_SWEEP = build_sweep("steps", 200)


def make_step_size_rule(default_fraction: float, eps: float = 1) -> Callable[[int], float]:
    """Return a function from a step count to a baseline's step size.

    The size is `default_fraction` of `eps`, or more if needed for the steps to total 2.5 eps (Madry et al. 2018).
    """
    return lambda steps: eps * max(default_fraction, 2.5 / steps)


def _build_art_pgd_baseline(threat: Threat, **settings: object) -> Baseline:
    """Return ART's PGD under `threat`, which is equivalent to BIM unless `settings` enables a random start."""
    threat_settings = {
        "norm": NORM_ORDERS[threat.norm],
        "eps": threat.eps,
        "eps_step": make_step_size_rule(1 / 3, threat.eps),
    }
    return wrap_art(
        evasion.ProjectedGradientDescent,
        "max_iter",
        100,
        **threat_settings,
        batch_size=ART_BATCH_SIZE,
        verbose=False,
        **settings,
    )


def _build_fgsm_case(model: str, threat: Threat) -> BenchmarkCase:
    baselines = {
        "ART": wrap_art(
            evasion.FastGradientMethod, norm=NORM_ORDERS[threat.norm], eps=threat.eps, batch_size=ART_BATCH_SIZE
        )
    }
    if threat.norm == "linf":
        baselines["foolbox"] = wrap_foolbox(foolbox_attacks.FGSM)
        baselines["torchattacks"] = wrap_torchattacks(torchattacks.FGSM, eps=threat.eps)
    else:
        baselines["foolbox"] = wrap_foolbox(foolbox_attacks.FGM)
    note = "every library runs one forward pass, one backward pass and one verification pass."
    return BenchmarkCase("fgsm", threat, model, 500, baselines=baselines, sweep=[{"softness": 0.3}], note=note)


def _build_bim_case(model: str, threat: Threat) -> BenchmarkCase:
    eps = threat.eps
    is_linf = threat.norm == "linf"
    foolbox_attack = foolbox_attacks.LinfBasicIterativeAttack if is_linf else foolbox_attacks.L2BasicIterativeAttack
    baselines = {
        "ART": _build_art_pgd_baseline(threat),
        "foolbox": wrap_foolbox(foolbox_attack, "steps", 10, rel_stepsize=make_step_size_rule(1 / 5)),
    }
    if is_linf:
        baselines["torchattacks"] = wrap_torchattacks(
            torchattacks.BIM, "steps", 10, eps=eps, alpha=make_step_size_rule(1 / 4, eps)
        )
    return BenchmarkCase("bim", threat, model, 200, baselines=baselines, sweep=_STEP_SWEEP)


def _build_pgd_case(model: str, threat: Threat, *, targeted: bool = False) -> BenchmarkCase:
    eps = threat.eps
    baselines = {"ART": _build_art_pgd_baseline(threat, num_random_init=1, targeted=targeted)}
    if threat.norm == "linf":
        baselines["adv-lib"] = wrap_adv_lib(
            adv_lib_attacks.pgd_linf, "steps", 40, relative_step_size=make_step_size_rule(1 / 30), **{"ε": eps}
        )
        baselines["foolbox"] = wrap_foolbox(
            foolbox_attacks.LinfPGD, "steps", 40, rel_stepsize=make_step_size_rule(1 / 30)
        )
        baselines["torchattacks"] = wrap_torchattacks(
            torchattacks.PGD, "steps", 10, eps=eps, alpha=make_step_size_rule(1 / 4, eps)
        )
    elif threat.norm == "l2":
        baselines["foolbox"] = wrap_foolbox(
            foolbox_attacks.L2PGD, "steps", 50, rel_stepsize=make_step_size_rule(1 / 40)
        )
        baselines["torchattacks"] = wrap_torchattacks(
            torchattacks.PGDL2, "steps", 10, eps=eps, alpha=make_step_size_rule(1 / 5, eps)
        )
    else:
        baselines["foolbox"] = wrap_foolbox(
            foolbox_attacks.SparseL1DescentAttack, "steps", 10, rel_stepsize=make_step_size_rule(1 / 5)
        )
    return BenchmarkCase("pgd", threat, model, 200, baselines=baselines, sweep=_STEP_SWEEP, targeted=targeted)


def _build_apgd_case(model: str, threat: Threat, loss: str) -> BenchmarkCase:
    """Return an APGD case with `loss`.

    The baselines use the paper's single run of 100 steps, which under L1 uses three successive radii.
    """
    eps = threat.eps
    order = NORM_ORDERS[threat.norm]
    is_l1 = threat.norm == "l1"
    baselines = {
        "adv-lib": wrap_adv_lib(
            adv_lib_attacks.apgd, "n_iter", 100, eps=eps, norm=order, loss_function=loss, use_large_reps=is_l1
        ),
        "ART": wrap_art(
            evasion.AutoProjectedGradientDescent,
            "max_iter",
            100,
            norm=order,
            eps=eps,
            eps_step=2 * eps,
            nb_random_init=1,
            loss_type={"ce": "cross_entropy", "dlr": "difference_logits_ratio"}[loss],
            batch_size=ART_BATCH_SIZE,
            verbose=False,
        ),
        "pyautoattack": wrap_autoattack(APGDAttack, "n_iter", 100, loss=loss, use_largereps=is_l1),
    }
    if not is_l1:
        norm = threat.norm.capitalize()
        baselines["torchattacks"] = wrap_torchattacks(torchattacks.APGD, "steps", 100, norm=norm, eps=eps, loss=loss)
    note = "the loss is cross-entropy, or DLR under L2. The row with 30 images is APGD-T with nine target classes."
    return BenchmarkCase(
        "apgd", threat, model, 100, baselines=baselines, sweep=_STEP_SWEEP, settings={"loss": loss}, note=note
    )


def _build_targeted_apgd_case(model: str, threat: Threat) -> BenchmarkCase:
    baselines = {
        "adv-lib": wrap_adv_lib(adv_lib_attacks.apgd_targeted, "n_iter", 100, eps=threat.eps, norm=math.inf),
        "pyautoattack": wrap_autoattack(APGDAttack_targeted, "n_iter", 100),
        "torchattacks": wrap_torchattacks(torchattacks.APGDT, "steps", 100, eps=threat.eps),
    }
    return BenchmarkCase(
        "apgd", threat, model, 30, baselines=baselines, sweep=_STEP_SWEEP, settings={"loss": "dlr", "rivals": 9}
    )


def _build_universal_case(model: str, threat: Threat) -> BenchmarkCase:
    common_settings = {"eps": threat.eps, "verbose": False}
    baselines = {
        "ART, DeepFool": wrap_art(
            evasion.UniversalPerturbation, "max_iter", 3, attacker_params={"verbose": False}, **common_settings
        ),
        "ART, FGSM": wrap_art(
            evasion.UniversalPerturbation,
            "max_iter",
            10,
            attacker="fgsm",
            attacker_params={"eps": threat.eps},
            **common_settings,
        ),
    }
    note = "success is measured on the fitted images. ART makes ten passes with FGSM, and three with DeepFool."
    return BenchmarkCase("universal", threat, model, 20, baselines=baselines, sweep=_STEP_SWEEP, note=note)


CASES = [
    _build_fgsm_case(MNIST_MODEL, MNIST_LINF),
    _build_fgsm_case(CIFAR_MODEL, CIFAR_LINF),
    _build_fgsm_case(CIFAR_MODEL, CIFAR_L2),
    _build_bim_case(MNIST_MODEL, MNIST_LINF),
    _build_bim_case(CIFAR_MODEL, CIFAR_LINF),
    _build_bim_case(CIFAR_MODEL, CIFAR_L2),
    _build_pgd_case(MNIST_MODEL, MNIST_LINF),
    _build_pgd_case(CIFAR_MODEL, CIFAR_LINF),
    _build_pgd_case(CIFAR_MODEL, CIFAR_L2),
    _build_pgd_case(CIFAR_MODEL, CIFAR_L1),
    _build_pgd_case(CIFAR_MODEL, Threat("linf", 8 / 255), targeted=True),
    _build_apgd_case(MNIST_MODEL, MNIST_LINF, "ce"),
    _build_apgd_case(CIFAR_MODEL, CIFAR_LINF, "ce"),
    _build_apgd_case(CIFAR_MODEL, CIFAR_L2, "dlr"),
    _build_apgd_case(CIFAR_MODEL, CIFAR_L1, "ce"),
    _build_targeted_apgd_case(MNIST_MODEL, MNIST_LINF),
    _build_universal_case(CIFAR_MODEL, Threat("linf", 8 / 255)),
]
