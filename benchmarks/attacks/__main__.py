"""Compare each attack with the best baseline library on the same model, images and threads. Prints a Markdown table."""

import math
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import click
import torch

from benchmarks.attacks import black_box, bounded, minimum_norm, physical
from benchmarks.attacks.harness import AttackComparison, Measurement, compare_attacks
from benchmarks.attacks.reference_models import ReferenceModels, add_reference_model_options

ALL_CASES = [*black_box.CASES, *bounded.CASES, *minimum_norm.CASES, *physical.CASES]
COLUMNS = (
    "Attack",
    "Threat",
    "Model",
    "n",
    "Hoplite",
    "Best baseline",
    "Fastest baseline to match it",
    "Hoplite to match it",
    "Speed-up",
    "Other baselines",
)
TARGET_SPEEDUP = 2


@click.command(help=__doc__)
@add_reference_model_options
@click.option("--only", "prefixes", multiple=True, help="Run cases whose attack/norm/model starts with this: fmn/l2.")
@click.option("--cpu-time", is_flag=True, help="Measure process CPU time instead of wall time, for a busy machine.")
def main(model_dir: Path, mnist_dir: Path, cifar10_path: Path, prefixes: tuple[str, ...], cpu_time: bool) -> None:
    cases = [case for case in ALL_CASES if case.name.startswith(prefixes or "")]
    if not cases:
        case_names = ", ".join(case.name for case in ALL_CASES)
        raise click.UsageError(f"--only={', '.join(prefixes)} matches no case. Available cases: {case_names}.")
    models = ReferenceModels(model_dir, mnist_dir, cifar10_path)
    clock = time.process_time if cpu_time else time.perf_counter
    click.echo(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, {'CPU' if cpu_time else 'wall'} time. "
        "Quality is the success rate or, for minimum-norm attacks, the median distance.\n"
    )
    click.echo(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}")
    for case in cases:
        with redirect_stdout(sys.stderr):  # some baselines print
            comparison = compare_attacks(case, models, clock)
        click.echo(f"| {' | '.join(_format_cells(comparison))} |")
    for note in dict.fromkeys(f"{case.attack}: {case.note}" for case in cases if case.note):
        click.echo(f"\n{note}")


def _format_cells(comparison: AttackComparison) -> list[str]:
    case = comparison.case
    matching_run = comparison.matching_run
    best_baseline, *other_baselines = (f"{name}: {_format_quality(run)}" for name, run in comparison.baselines.items())
    other_baselines += [f"{name}: raised {error}" for name, error in comparison.errors.items()]
    fastest_name, fastest_run = comparison.fastest_baseline
    threat_label = case.threat.norm.capitalize() if case.is_minimum_norm else str(case.threat)
    if case.targeted:
        threat_label += ", targeted"
    if case.camera:
        threat_label += ", random views"
    return [
        case.attack,
        threat_label,
        case.model,
        str(case.image_count),
        _format_quality(comparison.default_run),
        best_baseline,
        f"{fastest_name}: {_format_cost(fastest_run)}",
        _format_cost(matching_run) if matching_run else "not reached",
        _format_speedup(fastest_run.duration_s / matching_run.duration_s) if matching_run else "**loss**",
        "; ".join(other_baselines),
    ]


def _format_cost(run: Measurement) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in run.settings.items()) or "defaults"
    return f"{run.duration_s:.3g} s ({settings})"


def _format_speedup(speedup: float) -> str:
    """Round `speedup` down, and make it bold if it is below `TARGET_SPEEDUP`."""
    text = f"{math.floor(10 * speedup) / 10}x"
    return text if speedup >= TARGET_SPEEDUP else f"**{text}**"


def _format_quality(run: Measurement) -> str:
    if run.median_distance is None:
        quality = f"{run.success_rate:.1%}"
    elif run.success_rate < 1:
        quality = f"{run.median_distance:.4g} ({run.success_rate:.0%} success)"
    else:
        quality = f"{run.median_distance:.4g}"
    return f"{quality} in {run.duration_s:.3g} s"


if __name__ == "__main__":
    main()
