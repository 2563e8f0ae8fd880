"""The `hoplite` command. A subcommand's module is imported only when it runs, which keeps start-up fast."""

import importlib
import sys
from pathlib import Path
from typing import NamedTuple, override

import click

from hoplite.cli.common import escape_control_characters, require_provider, show_logged_warnings, workspace_option
from hoplite_core.errors import HopliteError, format_error
from hoplite_core.utils.environment import OPENMP_VARIABLES, set_default_variables


class CommandEntry(NamedTuple):
    """A subcommand's module in `hoplite.cli`, and its line in `hoplite --help`."""

    module: str
    summary: str


COMMANDS_BY_SECTION = {
    "Data": {
        "inspect": CommandEntry("data", "Check a dataset for duplicates, label errors and poison."),
        "data": CommandEntry("data_versions", "List standard datasets; push, pull or restore dataset versions."),
        "examples": CommandEntry("examples", "Manage stored adversarial examples."),
    },
    "Training and evaluation": {
        "add": CommandEntry("add", "Declare a hoplite: its data, threat model and training budget."),
        "run": CommandEntry("run", "Run one cycle: clean, attack, train, evaluate and publish."),
        "approve": CommandEntry("approve", "Approve or reject a release that the gate is holding."),
        "audit": CommandEntry("audit", "Measure the robust accuracy of any image classifier."),
        "report": CommandEntry("reports", "Locate or export the report of a release."),
        "rescore": CommandEntry("reports", "Reproduce a run's evaluation from its stored model and images."),
    },
    "Operations": {
        "up": CommandEntry("operations", "Run the cycle on a schedule, with the Prefect and MLflow UIs."),
        "fleet": CommandEntry("operations", "Show the status of every hoplite."),
        "doctor": CommandEntry("operations", "Check the workspace, its servers and its stores."),
        "backup": CommandEntry("operations", "Back up the keys, the ledger and the releases."),
        "restore": CommandEntry("operations", "Restore a workspace from a backup."),
        "remove": CommandEntry("operations", "Delete a hoplite and its releases."),
    },
    "Distribution": {
        "grant": CommandEntry("licensing", "License hoplites to a consumer."),
        "grant-all": CommandEntry("licensing", "License many consumers from a CSV file."),
        "revoke": CommandEntry("licensing", "Revoke a consumer's licence."),
        "licences": CommandEntry("licensing", "List the licences."),
        "notify": CommandEntry("licensing", "Set a consumer's notification address."),
        "publish": CommandEntry("publishing", "Sign the current state and upload it to the bucket."),
        "withdraw": CommandEntry("publishing", "Withdraw a release from all consumers."),
        "keys": CommandEntry("publishing", "Show, renew or rotate the signing keys."),
    },
    "Consumers": {
        "keygen": CommandEntry("consumer", "Create a key pair and print the public key."),
        "subscribe": CommandEntry("consumer", "Subscribe to a provider with an invitation."),
        "list": CommandEntry("consumer", "List the available hoplites and releases."),
        "status": CommandEntry("consumer", "Check whether the installed releases are current."),
        "pull": CommandEntry("consumer", "Download, verify and install the latest releases."),
        "pin": CommandEntry("consumer", "Pin a hoplite to one release."),
        "unpin": CommandEntry("consumer", "Follow the latest release again."),
        "uninstall": CommandEntry("consumer", "Delete the installed releases of a hoplite."),
        "predict": CommandEntry("inference", "Classify image files."),
        "serve": CommandEntry("inference", "Serve the installed hoplites over HTTP."),
    },
}
_COMMAND_ENTRIES = {name: entry for section in COMMANDS_BY_SECTION.values() for name, entry in section.items()}


class _LazyGroup(click.Group):
    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_ENTRIES)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_ENTRIES:
            return None
        try:
            module = importlib.import_module(f"{__name__}.{_COMMAND_ENTRIES[cmd_name].module}")
        except ModuleNotFoundError:
            require_provider()
            raise
        commands: list[click.Command] = module.COMMANDS
        return next(command for command in commands if command.name == cmd_name)

    @override
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:  # click suggests only commands that are already loaded
            raise click.NoSuchCommand(error.command_name, possibilities=_COMMAND_ENTRIES, ctx=ctx) from None

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, entries in COMMANDS_BY_SECTION.items():
            with formatter.section(title):
                formatter.write_dl([(name, entry.summary) for name, entry in entries.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="hoplite-antivirus")
@workspace_option
def cli(workspace_directory: Path | None) -> None:
    """An antivirus for image classifiers."""


def main() -> None:
    set_default_variables(OPENMP_VARIABLES)
    try:
        with show_logged_warnings():
            cli(prog_name="hoplite")
    except (HopliteError, OSError) as error:
        click.echo(f"Error: {escape_control_characters(format_error(error))}", err=True)
        sys.exit(getattr(error, "exit_status", 1))
