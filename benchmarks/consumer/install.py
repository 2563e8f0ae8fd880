"""The size of the consumer's install, and the startup time of its commands."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.consumer.common import BenchmarkRelease, name_argument, workspace_argument
from tests.support.paths import REPOSITORY_ROOT

REPEAT_COUNT = 10


@click.command("install")
@workspace_argument
@name_argument
def benchmark_install(workspace_directory: Path, name: str) -> None:
    """Measure the size of a `pip install` without extras, and the wall time of `hoplite --help` and `predict`."""
    release = BenchmarkRelease.load(workspace_directory, name)
    with TemporaryDirectory() as directory:
        venv = Path(directory, "venv")
        image_path = release.write_image_files(Path(directory))[0]
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        empty_mb = _measure_size_mb(venv)
        subprocess.run([venv / "bin/pip", "install", "--quiet", REPOSITORY_ROOT], check=True)
        has_torch = any(venv.glob("lib/*/site-packages/torch"))
        click.echo(
            f"{_measure_size_mb(venv) - empty_mb:.1f} MB, plus {empty_mb:.1f} for an empty venv; torch: {has_torch}"
        )

        for arguments in (["--help"], ["predict", name, image_path, "--workspace", workspace_directory]):
            for is_cold in (False, True):
                durations_s = []
                for _ in range(1 + REPEAT_COUNT):
                    if is_cold:
                        _evict_from_page_cache(venv)
                    durations_s.append(_measure_command_seconds([venv / "bin/hoplite", *arguments]))
                del durations_s[0]  # warm-up
                click.echo(
                    f"{arguments[0]}, {'cold' if is_cold else 'warm'} page cache: median "
                    f"{statistics.median(durations_s):.2f} s, maximum of {REPEAT_COUNT} {max(durations_s):.2f} s"
                )


def _measure_size_mb(directory: Path) -> float:
    return int(subprocess.check_output(["du", "-sb", directory]).split()[0]) / 1e6


def _evict_from_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measure_command_seconds(command: list[object]) -> float:
    start_time = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start_time
