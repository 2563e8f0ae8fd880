"""The fleet's index page and its index.json, which list each hoplite's champion and run history."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hoplite_core.delivery.repository.ledger import Ledger, Release, select_champion
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.history import RunHistory, RunSummary
from hoplite_core.reports.render import render_page
from hoplite_core.utils.filesystem import create_private_directory, exists, write_atomically
from hoplite_core.workspace.data_directory import CARD_DIRECTORY, CARD_HTML_FILE
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.run_directory import REPORT_PAGE_FILE
from hoplite_core.workspace.settings import HopliteSettings

_MAX_LISTED_RUNS = 10


def write_index_page(workspace: Workspace) -> None:
    """Write reports/index.html and reports/index.json.

    Raises:
        HopliteError: One of the two files exists and was not created by Hoplite.
    """
    if conflicts := workspace.get_reports_directory().list_conflicts():
        raise HopliteError(f"{conflicts[0]} was not created by Hoplite, and would be overwritten. Move the file.")
    create_private_directory(workspace.index_page_file.parent)
    hoplites = [
        _build_hoplite_entry(workspace, name, settings) for name, settings in workspace.read_settings().hoplites.items()
    ]
    index = {"written": datetime.now(UTC).isoformat(), "hoplites": hoplites}
    write_atomically(workspace.index_page_file.with_suffix(".json"), json.dumps(index).encode())
    write_atomically(
        workspace.index_page_file, render_page("index.html", index=index, max_listed_runs=_MAX_LISTED_RUNS)
    )


def _build_hoplite_entry(workspace: Workspace, name: str, settings: HopliteSettings) -> dict[str, Any]:
    releases = Ledger(workspace.ledger_file).list_releases(name)
    champion = select_champion(releases)
    warnings = []
    try:
        history = RunHistory.read(workspace.get_history_file(name))
    except HopliteError as error:
        history = RunHistory()
        warnings.append(str(error))
    warnings += _list_release_warnings(releases, champion, history)
    releases_by_run_id = {release.record.run_id: release for release in releases}
    return {
        "name": name,
        "threats": champion.manifest.threats if champion else [str(threat.to_threat()) for threat in settings.threats],
        "release": champion.number if champion else None,
        "clean_accuracy": champion.manifest.clean_accuracy if champion else None,
        "robust_accuracy": champion.manifest.robust_accuracy if champion else None,
        "page": _get_report_link(workspace, name, champion.record.run_id) if champion else None,
        "card": _get_link(workspace, workspace.get_data_directory(name) / CARD_DIRECTORY / CARD_HTML_FILE),
        "warnings": warnings,
        "nights": [_build_run_entry(workspace, name, summary, releases_by_run_id) for summary in history.summaries],
    }


def _list_release_warnings(releases: Sequence[Release], champion: Release | None, history: RunHistory) -> list[str]:
    warnings = []
    if champion:
        if vulnerabilities := history.get_open_vulnerabilities(champion.number):
            warnings.append(f"Since its evaluation, {vulnerabilities}.")
        warnings += champion.manifest.warnings
    warnings += [
        f"Release {release.number} trained on images now known as poison, and is not withdrawn."
        for release in releases
        if release.number in history.poisoned_releases and not release.withdrawn
    ]
    return warnings


def _build_run_entry(
    workspace: Workspace, name: str, summary: RunSummary, releases_by_run_id: dict[str, Release]
) -> dict[str, Any]:
    """Serialize `summary` with the current release number and withdrawal state from `releases_by_run_id`."""
    run_id = summary.run_id or summary.cycle_id
    release = releases_by_run_id.get(run_id)
    return summary.model_dump(mode="json") | {
        "release": release.number if release else None,
        "withdrawn": bool(release and release.withdrawn),
        "page": _get_report_link(workspace, name, run_id),
    }


def _get_report_link(workspace: Workspace, name: str, run_id: str) -> str | None:
    return _get_link(workspace, workspace.get_run_directory(name, run_id) / REPORT_PAGE_FILE)


def _get_link(workspace: Workspace, path: Path) -> str | None:
    """Return the URL of `path` relative to the index page, or None if `path` does not exist."""
    if not exists(path):
        return None
    return quote(Path(os.path.relpath(path, workspace.index_page_file.parent)).as_posix())
