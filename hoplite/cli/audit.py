"""`hoplite audit`."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    print_json,
    print_table,
    resolve_output_directory,
    workspace_option,
)
from hoplite.cli.model_options import add_model_options, parse_name_list, redirect_output_to_stderr
from hoplite_core.audit import require_libraries
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.threats import NORMS, Norm, Threat, parse_eps
from hoplite_core.utils.filesystem import check_directory_writable, wrap_os_errors
from hoplite_core.workspace.layout import Workspace

if TYPE_CHECKING:
    from hoplite_core.audit.result import AuditResult

_DEFAULT_REPORT_DIRECTORY = "audit-report"


def _parse_fraction(text: str) -> float:
    fraction = float(text)
    if not 0 <= fraction <= 1:
        raise ValueError(f"expected an accuracy from 0 to 1, such as 0.8 for 80%, got {text}.")
    return fraction


@click.command()
@click.argument("model")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "--eps",
    "eps_values",
    multiple=True,
    help="The maximum size of a perturbation, for pixels in [0, 1], such as 8/255.  [default: a release's own]",
)
@click.option(
    "--norm",
    "norms",
    type=click.Choice(NORMS, case_sensitive=False),
    multiple=True,
    help="The norm that --eps bounds. Repeat the pair for the worst case over several threats.  [default: linf]",
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Use only the first N images.")
@click.option(
    "--budget",
    metavar="DURATION",
    help="Attack only as many images as fit this time, such as 10m, sampled from every class.  [default: all images]",
)
@click.option(
    "--attacks", type=parse_name_list, metavar="A,B", help="Run only these attacks, instead of the full evaluation."
)
@add_model_options
@click.option(
    "--fail-under",
    type=_parse_fraction,
    metavar="FRACTION",
    help="Exit with status 1 if the robust accuracy is below this, or is inconclusive.",
)
@click.option(
    "--save",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Save the adversarial examples as PNG files in this new or empty directory.",
)
@click.option("--curve", is_flag=True, help="Also measure the robust accuracy from 0 to twice eps.")
@click.option(
    "--report",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Write the report to this new or empty directory.  "
    f"[default: {_DEFAULT_REPORT_DIRECTORY}, with a numeric suffix if that is in use]",
)
@click.option("--no-report", is_flag=True, help="Do not write a report.")
@click.option("--seed", default=0, show_default=True, help="The seed of the attacks.")
@workspace_option
@json_option
def audit(
    model: str,
    sources: tuple[str, ...],
    eps_values: tuple[str, ...],
    norms: tuple[Norm, ...],
    budget: str | None,
    fail_under: float | None,
    report: Path | None,
    no_report: bool,
    workspace_directory: Path | None,
    as_json: bool,
    **other_options: Any,
) -> None:
    """Measure the robust accuracy of any image classifier.

    MODEL is an .onnx file, a .pt2 file from torch.export, module:callable, timm/NAME or a hoplite's name. A SOURCE is
    a directory, an archive, an .npz file or a name from the catalogue; its test or validation split is used, or else
    all of it.
    """
    require_libraries()
    from hoplite_core.audit.options import AuditOptions
    from hoplite_core.workspace.settings import parse_duration

    threats = _parse_threats(norms, eps_values)
    budget_s = None if budget is None else parse_duration(budget, "--budget")
    options = AuditOptions(
        threats=threats, budget_s=budget_s, workspace=Workspace.from_path(workspace_directory), **other_options
    )
    if report and no_report:
        raise UsageError("Pass --report or --no-report, not both.")
    report_directory = None if no_report else _resolve_report_directory(report, sources)
    from hoplite_core.audit.run import audit_sources  # torch is slow to import, so arguments are checked first

    with redirect_output_to_stderr():
        result = audit_sources(model, sources, options)

    page_path = None
    if report_directory:
        page_path = result.write_report(report_directory, shlex.join(["hoplite", *sys.argv[1:]]), fail_under)
    if as_json:
        print_json({"model": model, **result.summary(fail_under), "page": page_path.absolute() if page_path else None})
    else:
        _print_result(result, page_path)
    if fail_under is not None:
        _check_threshold(result, fail_under)


def _parse_threats(norms: Sequence[Norm], eps_values: Sequence[str]) -> list[Threat]:
    if not norms and len(eps_values) == 1:
        norms = ["linf"]
    if len(norms) != len(eps_values):
        raise UsageError(
            f"Got {len(norms)} --norm and {len(eps_values)} --eps. Pass them in pairs, as in "
            "--norm linf --eps 8/255 --norm l2 --eps 0.5."
        )
    return [Threat(norm, parse_eps(eps)) for norm, eps in zip(norms, eps_values, strict=True)]


def _resolve_report_directory(requested: Path | None, sources: Sequence[str]) -> Path:
    directory = resolve_output_directory(requested, _DEFAULT_REPORT_DIRECTORY, "the report", sources)
    with wrap_os_errors(directory.absolute()):
        check_directory_writable(directory.absolute())
    return directory


def _print_result(result: AuditResult, page_path: Path | None) -> None:
    from hoplite_core.evaluation.result import compute_wilson_interval

    evaluation = result.score
    masks = {"Clean": evaluation.correct()}
    for threat in evaluation.broken_by:
        masks[str(threat)] = evaluation.robust(threat)
    if len(evaluation.broken_by) > 1:
        masks["Worst case"] = evaluation.robust()
    rows = []
    for name, mask in masks.items():
        low, high = compute_wilson_interval(mask, evaluation.groups)
        rows.append([name, f"{mask.mean():.2%}", f"{mask.sum():,} of {len(mask):,}", f"{low:.1%} to {high:.1%}"])
    print_table(["", "Accuracy", "Images", "95% interval"], rows)

    for threat, curve in result.curves.items():
        click.echo()
        curve_rows = [(f"{eps:.4g}", f"{accuracy:.2%}") for eps, accuracy in curve]
        print_table([f"{threat.norm.capitalize()} eps", "Accuracy"], curve_rows)
    if result.saved:
        directory = escape_control_characters(str(result.saved.directory))
        click.echo(f"\nAdversarial examples saved in {directory}: {result.saved.image_count:,}.")
    if page_path:
        click.echo(f"\nReport: {escape_control_characters(str(page_path))}")


def _check_threshold(result: AuditResult, fail_under: float) -> None:
    verdict = result.get_verdict(fail_under)
    if verdict == "failed":
        raise HopliteError(f"The robust accuracy, {result.robust_accuracy:.6g}, is below --fail-under {fail_under:g}.")
    if verdict == "inconclusive":
        raise HopliteError(
            f"--fail-under {fail_under:g} is inconclusive: {'; '.join(result.inconclusive_reasons)}. "
            f"The robust accuracy may be lower than the measured {result.robust_accuracy:.6g}."
        )


COMMANDS: list[click.Command] = [audit]
