"""The entry-point loader for attack and defence plug-ins."""

from collections.abc import Callable, Collection
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from hoplite_core.errors import HopliteError


def load_plugins(
    group: str, *, builtin_names: Collection[str], get_name: Callable[[EntryPoint, Any], str]
) -> dict[str, Any]:
    """Load every installed entry point of `group`.

    A broken plug-in is an error and is never skipped: without one of its attacks, an evaluation would overstate
    robust accuracy.

    Args:
        group: The entry point group, such as `hoplite.attacks`.
        builtin_names: Names that no plug-in may use.
        get_name: Returns a plug-in's name from its entry point and the loaded object. Raises `TypeError` if the
            object has the wrong type.

    Returns:
        The loaded objects by name, sorted by name.

    Raises:
        HopliteError: A plug-in fails to import, has the wrong type or uses one of `builtin_names`.
    """
    plugins = {}
    for entry_point in entry_points(group=group):
        description = f"Plug-in {entry_point.name!r} ({entry_point.value}) in entry point group {group}"
        try:
            plugin = entry_point.load()
            name = get_name(entry_point, plugin)
        except Exception as error:
            raise HopliteError(f"{description} failed to load: {error!r}. Fix or uninstall the plug-in.") from error
        if name in builtin_names:
            raise HopliteError(f"{description} uses the built-in name {name!r}. Rename or uninstall the plug-in.")
        plugins[name] = plugin
    return {name: plugins[name] for name in sorted(plugins)}
