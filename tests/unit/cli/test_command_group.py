"""Lazy loading of the subcommands."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from hoplite.cli import COMMANDS_BY_SECTION, cli

COMMAND_NAMES = [name for entries in COMMANDS_BY_SECTION.values() for name in entries]
PRINT_IMPORTED_PACKAGES = """
import sys
import click
from hoplite.cli import cli
context = click.Context(cli)
cli.get_help(context)
for name in sys.argv[1:]:
    cli.get_command(context, name)
print(*{module.partition(".")[0] for module in sys.modules})
"""


def list_imported_packages(*command_names):
    return subprocess.check_output([sys.executable, "-c", PRINT_IMPORTED_PACKAGES, *command_names], text=True).split()


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_get_command_returns_named_command(name):
    assert cli.get_command(click.Context(cli), name).name == name


def test_unknown_command_suggests_unloaded_command():
    result = CliRunner().invoke(cli, ["predikt"])
    assert result.exit_code == 2
    assert "'predict'" in result.output


def test_help_imports_no_numpy_or_pydantic():
    assert not {"numpy", "pydantic"}.intersection(list_imported_packages())


def test_loading_commands_imports_no_provider_framework():
    assert not {"torch", "ray", "prefect", "mlflow", "dvc"}.intersection(list_imported_packages(*COMMAND_NAMES))
