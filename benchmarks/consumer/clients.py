"""The startup time and prediction latency of the Java and R clients."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.consumer.common import BenchmarkRelease, name_argument, workspace_argument
from tests.support.paths import REPOSITORY_ROOT


@click.command("clients")
@workspace_argument
@name_argument
def benchmark_clients(workspace_directory: Path, name: str) -> None:
    """Measure the startup time and prediction latency of the Java and R clients.

    Each client starts its own server process.
    """
    release = BenchmarkRelease.load(workspace_directory, name)
    with TemporaryDirectory() as directory:
        class_path = Path(directory, "classes")
        java_sources = (REPOSITORY_ROOT / "clients/java/src/main/java/hoplite").glob("*.java")
        subprocess.run(["javac", "-d", class_path, *java_sources, Path(__file__).with_name("Timing.java")], check=True)
        subprocess.run(
            ["R", "CMD", "INSTALL", "-l", directory, REPOSITORY_ROOT / "clients/r"], check=True, capture_output=True
        )
        environment = os.environ | {
            "HOPLITE_WORKSPACE": workspace_directory,
            "HOPLITE_COMMAND": Path(sys.executable).with_name("hoplite"),
            "R_LIBS": directory,
        }
        paths = release.write_image_files(Path(directory))
        commands = {
            "Java": ["java", "-cp", class_path, "Timing"],
            "R": ["Rscript", Path(__file__).with_name("timing.R")],
        }
        for language, command in commands.items():
            output = subprocess.check_output([*command, name, *paths], env=environment)
            startup_ms, single_ms, batch_ms = map(float, output.split())
            click.echo(
                f"{language}: starts in {startup_ms:.0f} ms; one PNG {single_ms:.1f} ms; "
                f"{len(paths)} PNGs {batch_ms:.0f} ms"
            )
