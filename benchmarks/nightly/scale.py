"""Measure a cycle's overhead per hoplite, and the growth of the workspace over many cycles."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import click
import psutil

from benchmarks.cli import build_command, run_hoplite
from hoplite_core.delivery.repository.ledger import Ledger
from hoplite_core.workspace.layout import Workspace
from tests.support.cycles import write_settings

DIRECTORY_ARGUMENT = click.argument("directory", type=click.Path(path_type=Path, resolve_path=True))
TINY_HOPLITE_SETTINGS = {"steps": None, "budget": "1s", "defences": "auto", "threats": [{"eps": 0.05}]}
SMALL_FLEET_SIZE = 5


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("fleet")
@DIRECTORY_ARGUMENT
@click.option("--hoplites", "hoplite_count", default=50, show_default=True)
def measure_fleet_overhead(directory: Path, hoplite_count: int) -> None:
    """After an initial cycle, time a cycle of five hoplites and a cycle of --hoplites hoplites on unchanged data."""
    names = [f"h{index}" for index in range(hoplite_count)]
    workspace = Workspace.from_path(directory)
    write_settings(workspace, **dict.fromkeys(names, TINY_HOPLITE_SETTINGS))
    if not workspace.ledger_file.exists():
        _measure_cycle_overhead(directory, names, "first cycle")
    small_overhead_s = _measure_cycle_overhead(directory, names[:SMALL_FLEET_SIZE], "unchanged")
    full_overhead_s = _measure_cycle_overhead(directory, names, "unchanged")
    marginal_overhead_s = (full_overhead_s - small_overhead_s) / (hoplite_count - SMALL_FLEET_SIZE)
    click.echo(f"Each added hoplite: {marginal_overhead_s:.2f} s in addition to its training")


def _measure_cycle_overhead(directory: Path, names: list[str], label: str) -> float:
    """Run a cycle of `names`, print the duration and the driver's RSS, and return the non-training seconds."""
    command = build_command("run", *names, workspace=directory)
    rss_samples_mib = []
    start = time.perf_counter()
    with (directory / "out.json").open("w+b") as stdout:
        with subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                rss_samples_mib.append(psutil.Process(process.pid).memory_info().rss / 2**20)
                time.sleep(0.2)
        total_s = time.perf_counter() - start
        stdout.seek(0)
        results = json.load(stdout)["hoplites"]
    assert process.returncode == 0
    overhead_s = total_s - sum(result["train_seconds"] for result in results)
    peaks_mib = [round(max(rss_samples_mib[: len(rss_samples_mib) * quarter // 4])) for quarter in (1, 2, 3, 4)]
    click.echo(f"{len(names)}, {label}: {total_s:.0f} s, {overhead_s:.0f} s overhead; peak MiB by quarter {peaks_mib}")
    return overhead_s


@main.command("disk")
@DIRECTORY_ARGUMENT
@click.option("--cycles", "cycle_count", default=30, show_default=True)
def measure_disk_usage(directory: Path, cycle_count: int) -> None:
    """Print the workspace's size after each cycle.

    All releases are withdrawn before every second cycle, which forces a release. Each cycle ages the bucket's objects
    by a day.
    """
    workspace = Workspace.from_path(directory)
    for cycle_index in range(cycle_count):
        write_settings(workspace, bars=TINY_HOPLITE_SETTINGS)
        while cycle_index % 2 == 0 and (champion := Ledger(workspace.ledger_file).get_champion("bars")):
            run_hoplite("withdraw", "bars", champion.number, workspace=directory)
        (result,) = run_hoplite("run", workspace=directory)["hoplites"]
        with closing(sqlite3.connect(workspace.ledger_file)) as connection, connection:
            connection.execute("UPDATE objects SET last_used = last_used - 86400")
        sizes_kib = {entry.name: _compute_size_kib(entry) for entry in directory.iterdir()}
        largest = ", ".join(f"{name} {size:,}" for name, size in sorted(sizes_kib.items()) if size > 50)
        click.echo(f"{cycle_index + 1}: release {result['release']}; {sum(sizes_kib.values()):,} KiB ({largest})")


def _compute_size_kib(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if not file.is_dir()) // 1024


if __name__ == "__main__":
    main()
