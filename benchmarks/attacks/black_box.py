"""Benchmark cases for score-based black-box attacks."""

import torchattacks
from art.attacks import evasion
from pyautoattack.square import SquareAttack

from benchmarks.attacks.baselines import (
    ART_BATCH_SIZE,
    CIFAR_MODEL,
    MNIST_MODEL,
    wrap_art,
    wrap_autoattack,
    wrap_torchattacks,
)
from benchmarks.attacks.bounded import CIFAR_L1, CIFAR_L2, MNIST_LINF, NORM_ORDERS
from benchmarks.attacks.harness import BenchmarkCase, build_sweep
from hoplite_core.threats import Threat

_QUERY_COUNT = 2000


def _build_square_case(model: str, threat: Threat, image_count: int) -> BenchmarkCase:
    baselines = {"pyautoattack": wrap_autoattack(SquareAttack, "n_queries", _QUERY_COUNT)}
    if threat.norm != "l1":
        baselines["torchattacks"] = wrap_torchattacks(
            torchattacks.Square, "n_queries", _QUERY_COUNT, norm=threat.norm.capitalize(), eps=threat.eps
        )
        baselines["ART"] = wrap_art(
            evasion.SquareAttack,
            "max_iter",
            _QUERY_COUNT,
            norm=NORM_ORDERS[threat.norm],
            eps=threat.eps,
            batch_size=ART_BATCH_SIZE,
            verbose=False,
        )
    note = f"to save time, every library has {_QUERY_COUNT:,} queries per image instead of the usual 5,000."
    return BenchmarkCase(
        "square",
        threat,
        model,
        image_count,
        baselines=baselines,
        sweep=build_sweep("queries", _QUERY_COUNT - 1),
        settings={"queries": _QUERY_COUNT},
        note=note,
    )


CASES = [
    _build_square_case(MNIST_MODEL, MNIST_LINF, 20),
    _build_square_case(CIFAR_MODEL, CIFAR_L2, 16),
    _build_square_case(CIFAR_MODEL, CIFAR_L1, 16),
]
