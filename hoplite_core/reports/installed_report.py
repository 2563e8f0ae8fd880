"""Extraction of the report from a consumer's installed package. It needs only the base install."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats.package import ReportFiles
from hoplite_core.utils.filesystem import write_atomically

_TITLE_END = re.compile("(?=</h1>| · Hoplite</title>)".encode())
_WITHDRAWAL_NOTICE = (
    b'<p class="warning">This release has been withdrawn. Do not use it: the results below predate the withdrawal.</p>'
)


def export_installed_report(
    store: ClientStore, name: str, output_directory: Path, on_warning: Callable[[str], None]
) -> Path:
    """Write the HTML and JSON report of the release of `name` that is in use, and return the HTML file's path.

    The licence is refreshed first, so that the report says if the release has been withdrawn. `on_warning` is called
    if that fails, or if the release is not current.

    Raises:
        HopliteError: No release of `name` is installed.
    """
    store.get_installed_targets(store.read_state(), name)  # fail before accessing the network
    if error := updater.try_refresh_store(store, updater.refresh_licence):
        on_warning(f"{error} The release may have been withdrawn since the last check.")
    state = store.read_state()
    target = store.get_active_target(state, name, allow_withdrawn=True)
    report = store.read_package(name, target).report
    if state.is_withdrawn(name, target):
        report = _add_withdrawal_notice(report)
    if warning := store.get_status_warning(state, name):
        on_warning(warning)
    page_path = output_directory / f"{name}-release-{target.release}.html"
    write_atomically(page_path, report.html)
    write_atomically(page_path.with_suffix(".json"), report.json)
    return page_path


def _add_withdrawal_notice(report: ReportFiles) -> ReportFiles:
    """Return `report` with a withdrawal notice in the HTML and `withdrawn` set in the JSON.

    The base install has no template engine, and the package may be of any version, so the page is not re-rendered.
    """
    head, main_tag, body = _TITLE_END.sub(b", withdrawn", report.html, count=2).partition(b"<main>")
    content = json.loads(report.json or b"{}") | {"withdrawn": True}
    return ReportFiles(html=head + main_tag + _WITHDRAWAL_NOTICE + body, json=json.dumps(content, indent=2).encode())
