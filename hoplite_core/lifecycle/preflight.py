"""The checks before a cycle starts, and the selection of its hoplites."""

from collections.abc import Collection, Sequence

from hoplite_core.attacks.arsenal import get_attack
from hoplite_core.datasets.sources import check_sources
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.lifecycle.overlap import check_ownership
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings, Settings, parse_duration


def resolve_cycle_settings(
    workspace: Workspace, names: Sequence[str], budget: str | None, settings: Settings | None = None
) -> Settings:
    """Return the settings of one cycle, and restrict the directories that it writes to their owner.

    Args:
        workspace: The provider's workspace.
        names: The hoplites to run. If it is empty, all are run.
        budget: A duration that replaces each hoplite's `budget`. With this or `names`, `schedule.budget` is ignored.
        settings: The content of hoplite.toml, if the caller has already read it.

    Raises:
        UsageError: A name is unknown, or `budget` is not a duration.
        HopliteError: The cycle could overwrite or delete the user's files.
    """
    settings = settings or workspace.read_settings()
    check_hoplite_names(workspace, names, settings.hoplites)
    overrides = {} if budget is None else {"budget": parse_duration(budget)}
    hoplites = {name: settings.hoplites[name].model_copy(update=overrides) for name in names or settings.hoplites}
    check_ownership(workspace, settings=settings)
    workspace.restrict_cycle_directories(hoplites)
    schedule = settings.schedule
    if names or overrides:
        schedule = schedule.model_copy(update={"budget": None})
    return settings.model_copy(update={"hoplites": hoplites, "schedule": schedule})


def check_hoplite_names(workspace: Workspace, names: Sequence[str], known_names: Collection[str]) -> None:
    """Raise `UsageError` for the first of `names` that is not in `known_names`."""
    for name in names:
        if name not in known_names:
            configured = ", ".join(workspace.read_settings().hoplites)
            hint = f"It has: {configured}." if configured else "Add it with `hoplite add`, or pass --workspace."
            raise UsageError(f"{workspace.root} has no hoplite {name!r}. {hint}")


def check_method_names(workspace: Workspace, name: str, settings: HopliteSettings) -> None:
    """Raise `HopliteError` if `example_attacks` or `defences` names a method that is unknown or cannot be used."""
    from hoplite_core.defences.registry import parse_defences  # imports torch

    location = f"{workspace.settings_file}, at hoplites.{name}"
    try:
        for attack_name in settings.example_attacks:
            get_attack(attack_name)
    except UsageError as error:
        raise HopliteError(f"{location}.example_attacks: {error}") from None
    try:
        parse_defences(settings.defences).select_training_threats([threat.to_threat() for threat in settings.threats])
    except UsageError as error:
        raise HopliteError(f"{location}.defences: {error}") from None


def list_missing_sources(workspace: Workspace, settings: Settings) -> list[str]:
    """Return an error message for each hoplite that has a missing or unreadable source."""
    messages = []
    for name, hoplite in settings.hoplites.items():
        try:
            check_sources(hoplite.sources, workspace.root)
        except HopliteError as error:
            messages.append(f"{name}: {error}")
    return messages
