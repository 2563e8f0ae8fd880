"""Benchmark cases for minimum-norm attacks. Baselines use their library's defaults unless a setting is given here."""

import math

import foolbox.attacks as foolbox_attacks
import torchattacks
from adv_lib import attacks as adv_lib_attacks
from art.attacks import evasion

from benchmarks.attacks.baselines import (
    ART_BATCH_SIZE,
    CIFAR_MODEL,
    MNIST_MODEL,
    wrap_adv_lib,
    wrap_art,
    wrap_foolbox,
    wrap_torchattacks,
)
from benchmarks.attacks.harness import BenchmarkCase, build_sweep
from hoplite_core.threats import Threat

LINF = Threat("linf", 0.9999)
L2 = Threat("l2", 100)
L1 = Threat("l1", 10_000)
L0 = Threat("l0", 10_000)

_STEP_SWEEP = build_sweep("steps", 1000)
_STEPS_PER_ROUND_SWEEP = build_sweep("steps", 200)
_ART_SETTINGS = {"batch_size": ART_BATCH_SIZE, "verbose": False}


def _build_fmn_cases(model: str, image_count: int) -> list[BenchmarkCase]:
    def build_case(threat: Threat, order: float, foolbox_attack: type, first_step: float) -> BenchmarkCase:
        step_setting = {"\N{GREEK SMALL LETTER ALPHA}_init": first_step}
        baselines = {
            "adv-lib": wrap_adv_lib(adv_lib_attacks.fmn, "steps", 1000, norm=order, **step_setting),
            "foolbox": wrap_foolbox(foolbox_attack, "steps", 1000, max_stepsize=first_step),
        }
        note = (
            "baselines take the paper's 1,000 steps, with an initial size of 1 (10 under Linf). Under L1 on CIFAR-10, "
            "Hoplite's sweep uses larger steps than its default, tuned on training images."
        )
        overrides = {"first_step": 10, "first_change": 0.3} if (threat, model) == (L1, CIFAR_MODEL) else {}
        return BenchmarkCase(
            "fmn",
            threat,
            model,
            image_count,
            baselines=baselines,
            sweep=[{**settings, **overrides} for settings in _STEP_SWEEP],
            note=note,
        )

    return [
        build_case(L0, 0, foolbox_attacks.L0FMNAttack, 1),
        build_case(L1, 1, foolbox_attacks.L1FMNAttack, 1),
        build_case(L2, 2, foolbox_attacks.L2FMNAttack, 1),
        build_case(LINF, math.inf, foolbox_attacks.LInfFMNAttack, 10),
    ]


def _build_sigma_zero_case(model: str, image_count: int) -> BenchmarkCase:
    note = "L0 counts pixels in every row. On colour images, the baselines minimize the number of changed values."
    return BenchmarkCase(
        "sigma-zero",
        L0,
        model,
        image_count,
        baselines={"adv-lib": wrap_adv_lib(adv_lib_attacks.sigma_zero, "num_steps", 1000)},
        sweep=_STEP_SWEEP,
        note=note,
    )


def _build_deepfool_cases(model: str, image_count: int) -> list[BenchmarkCase]:
    l2_baselines = {
        "adv-lib": wrap_adv_lib(adv_lib_attacks.df, "steps", 100),
        "foolbox": wrap_foolbox(foolbox_attacks.L2DeepFoolAttack, "steps", 50),
        "foolbox, one target class": wrap_foolbox(foolbox_attacks.L2DeepFoolAttack, "steps", 50, candidates=2),
        "ART": wrap_art(evasion.DeepFool, "max_iter", 100, **_ART_SETTINGS),
        "torchattacks": wrap_torchattacks(torchattacks.DeepFool, "steps", 50),
    }
    linf_baselines = {
        "adv-lib": wrap_adv_lib(adv_lib_attacks.df, "steps", 100, norm=math.inf),
        "foolbox": wrap_foolbox(foolbox_attacks.LinfDeepFoolAttack, "steps", 50),
        "foolbox, one target class": wrap_foolbox(foolbox_attacks.LinfDeepFoolAttack, "steps", 50, candidates=2),
    }
    sweep = [
        {"candidates": candidates, "followed": 1, "bisections": bisections, "softness": 0}
        for candidates, bisections in ((1, 0), (2, 0), (2, 4), (3, 6), (9, 6))
    ]
    return [
        BenchmarkCase("deepfool", L2, model, image_count, baselines=l2_baselines, sweep=sweep),
        BenchmarkCase("deepfool", LINF, model, image_count, baselines=linf_baselines, sweep=sweep),
    ]


def _build_jsma_case(model: str, image_count: int) -> BenchmarkCase:
    baselines = {"ART": wrap_art(evasion.SaliencyMapMethod, theta=1.0, **_ART_SETTINGS)}
    if model == MNIST_MODEL:
        baselines["torchattacks"] = wrap_torchattacks(torchattacks.JSMA, gamma=0.145)
    note = (
        "baselines saturate pixels, as in the paper. torchattacks stops at the paper's 14.5% of pixels, and is omitted "
        "on CIFAR-10, where it takes seconds per image."
    )
    return BenchmarkCase("jsma", L0, model, image_count, baselines=baselines, sweep=[], targeted=True, note=note)


def _build_carlini_wagner_cases(model: str) -> list[BenchmarkCase]:
    l2_baselines = {
        "adv-lib": wrap_adv_lib(adv_lib_attacks.carlini_wagner_l2, "max_iterations", 500),
        "foolbox": wrap_foolbox(foolbox_attacks.L2CarliniWagnerAttack, "steps", 500),
        "ART": wrap_art(evasion.CarliniL2Method, "max_iter", 10, **_ART_SETTINGS),
        "torchattacks": wrap_torchattacks(torchattacks.CW, "steps", 1000),
    }
    linf_baselines = {
        "adv-lib": wrap_adv_lib(adv_lib_attacks.carlini_wagner_linf, "max_iterations", 100),
        "ART": wrap_art(evasion.CarliniLInfMethod, "max_iter", 10, **_ART_SETTINGS),
    }
    l0_baselines = {"ART": wrap_art(evasion.CarliniL0Method, "max_iter", 10, **_ART_SETTINGS)}
    note = "to save time, a round of adv-lib and foolbox has 500 steps, not 10,000, and under Linf 100, not 1,000."
    return [
        BenchmarkCase("cw", threat, model, 15, baselines=baselines, sweep=_STEPS_PER_ROUND_SWEEP, note=note)
        for threat, baselines in ((L2, l2_baselines), (LINF, linf_baselines), (L0, l0_baselines))
    ]


def _build_zoo_case(model: str, image_count: int) -> BenchmarkCase:
    shortened_settings = {"binary_search_steps": 5, "initial_const": 1.0, "learning_rate": 0.1}
    baseline = wrap_art(
        evasion.ZooAttack, "max_iter", 200, **shortened_settings, use_resize=False, use_importance=False, verbose=False
    )
    note = "to save time, ART runs 5 rounds of 200 large steps instead of 9 of thousands, without resizing or sampling."
    return BenchmarkCase(
        "zoo", L2, model, image_count, baselines={"ART": baseline}, sweep=build_sweep("steps", 100), note=note
    )


CASES = [
    *_build_fmn_cases(MNIST_MODEL, 21),
    *_build_fmn_cases(CIFAR_MODEL, 21),
    _build_sigma_zero_case(MNIST_MODEL, 21),
    _build_sigma_zero_case(CIFAR_MODEL, 21),
    *_build_deepfool_cases(MNIST_MODEL, 41),
    *_build_deepfool_cases(CIFAR_MODEL, 41),
    _build_jsma_case(MNIST_MODEL, 15),
    _build_jsma_case(CIFAR_MODEL, 41),
    *_build_carlini_wagner_cases(CIFAR_MODEL),
    _build_zoo_case(MNIST_MODEL, 15),
]
