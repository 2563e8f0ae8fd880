"""`hoplite report` and `hoplite rescore`."""

from pathlib import Path

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    open_existing_workspace,
    print_json,
    print_table,
    print_warning,
    require_provider,
    workspace_option,
)
from hoplite_core.audit import require_libraries
from hoplite_core.errors import HopliteError


@click.command()
@click.argument("name", required=False)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The directory to write the report to.  [default: the working directory]",
)
@workspace_option
@json_option
def report(name: str | None, output_directory: Path, workspace_directory: Path | None, as_json: bool) -> None:
    """Export the report of a hoplite's installed release, as HTML and JSON.

    Without NAME, regenerate the provider's index of all hoplites and their runs.
    """
    if name is None:
        page_path = _write_index(workspace_directory)
    else:
        from hoplite_core.delivery.client.store import ClientStore
        from hoplite_core.reports.installed_report import export_installed_report

        store = ClientStore.resolve(workspace_directory)
        page_path = export_installed_report(store, name, output_directory, on_warning=print_warning)
    if as_json:
        print_json({"page": page_path.absolute(), "figures": page_path.absolute().with_suffix(".json")})
    else:
        click.echo(escape_control_characters(f"Open {page_path}"))


def _write_index(workspace_directory: Path | None) -> Path:
    workspace = open_existing_workspace(workspace_directory)
    require_provider()
    from hoplite_core.lifecycle.index_page import write_index_page

    write_index_page(workspace)
    return workspace.index_page_file


@click.command()
@click.argument("run_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), help="The seed of the attacks.  [default: the run's seed]")
@json_option
def rescore(run_directory: Path, seed: int | None, as_json: bool) -> None:
    """Verify the hashes in RUN_DIRECTORY, and evaluate its model again on the same test images.

    The exit status is 1 if an accuracy is below the report's by more than one point and more than one image.
    """
    require_libraries()
    from hoplite_core.audit.rescore import rescore_run

    result = rescore_run(run_directory, seed)
    if as_json:
        print_json(result.to_json_dict())
    else:
        rows = [
            [name, f"{accuracy:.1%}", f"{result.measured.get(name, 0):.1%}"]
            for name, accuracy in result.recorded.items()
        ]
        print_table(["Accuracy", "Reported", "Measured"], rows)
        click.echo(
            f"\nThe hashes match. The result differs for {result.differing_image_count:,} of "
            f"{result.image_count:,} images."
        )
    if not result.is_reproduced:
        raise HopliteError(
            f"The accuracies reported in {run_directory} were not reproduced: the measured ones are lower."
        )


COMMANDS: list[click.Command] = [report, rescore]
