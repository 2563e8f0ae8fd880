"""Measure the wall time and peak memory of the commands and the public functions, on a copy of a workspace.

It excludes `run`, `up` and `serve`, which have their own benchmarks, and `approve`, which costs one publication.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.consumer.common import BenchmarkRelease, name_argument, workspace_argument
from hoplite_core.delivery.client.store import ClientStore
from hoplite_core.delivery.formats import encryption

# A child process inherits its parent's peak RSS, so each command is started from a minimal launcher.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
result = subprocess.run(sys.argv[1:], capture_output=True)
elapsed_s = time.perf_counter() - start
peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
print(f"{elapsed_s:.1f} s, {peak_mib:,} MiB", result.stderr[-300:] if result.returncode else "")
"""
PROVIDER_COMMANDS = """
inspect {sources} --quick --no-card
inspect {sources}
add duplicate {sources}
audit {name} {run}/evaluation.npz --limit 100 --classes classes.txt
python d = numpy.load("{run}/evaluation.npz"); hoplite.audit({name!r}, d["images"], d["labels"], limit=100)
rescore {run}
grant-all grants.csv --out invitations
grant alice {key} {name} --out alice.json
notify alice --off
licences
publish
keys rotate
fleet
report
doctor
examples add {name} submitted
examples list {name}
data push {name} --remote remote
data pull {name} --remote remote
data restore {name} restored-data --release {release}
backup backup.zip
restore backup.zip --workspace restored
"""
CONSUMER_COMMANDS = """
keygen
subscribe alice.json
list
pull
status
pin {name}
unpin {name}
predict {name} images/0.png
predict {name} {images}
report {name}
python hoplite.pull()
python hoplite.load({name!r})
python hoplite.load({name!r}).predict(numpy.load("{run}/evaluation.npz")["images"])
uninstall {name}
"""
DESTRUCTIVE_COMMANDS = """
revoke alice
withdraw {name} {release}
remove {name} --yes
"""


@click.command(help=__doc__)
@workspace_argument
@name_argument
@click.option("--consumers", "consumer_count", default=10, show_default=True)
@click.option("--images", "image_count", default=256, show_default=True, help="The number of files for one `predict`.")
def main(workspace_directory: Path, name: str, consumer_count: int, image_count: int) -> None:
    with TemporaryDirectory() as temporary_directory:
        workspace_copy = shutil.copytree(workspace_directory, Path(temporary_directory, "workspace"), symlinks=True)
        release = BenchmarkRelease.load(workspace_copy, name)
        os.chdir(temporary_directory)
        placeholders = _create_inputs(release, consumer_count, image_count)
        provider_variables = {"HOPLITE_WORKSPACE": "workspace"}
        for commands, variables in (
            (PROVIDER_COMMANDS, provider_variables),
            (CONSUMER_COMMANDS, {"HOPLITE_HOME": "home"}),
            (DESTRUCTIVE_COMMANDS, provider_variables),
        ):
            for template in commands.strip().splitlines():
                click.echo(f"{template}: {_measure_command(template.format(**placeholders), variables)}")


def _create_inputs(release: BenchmarkRelease, consumer_count: int, image_count: int) -> dict[str, object]:
    """Write the commands' input files to the working directory, and return the template values by placeholder."""
    workspace = release.workspace
    manifest = ClientStore.from_workspace(workspace).load_model(release.name).manifest
    Path("images").mkdir()
    image_files = release.write_image_files(Path("images"))
    shutil.copytree("images", Path("submitted", manifest.classes[0]))
    grant_rows = (
        f"consumer {index},{encryption.derive_public_key(encryption.generate_secret_key())},{release.name}"
        for index in range(consumer_count)
    )
    Path("grants.csv").write_text("\n".join(["consumer,public_key,hoplites", *grant_rows]))
    Path("classes.txt").write_text("\n".join(manifest.classes))
    sources = workspace.read_settings().hoplites[release.name].sources
    return {
        "name": release.name,
        "release": manifest.release,
        "run": release.run_directory,
        "key": ClientStore.from_path(Path("home")).ensure_key(),
        "sources": shlex.join(str(workspace.root / source) for source in sources),
        "images": " ".join(str(image_files[index % len(image_files)]) for index in range(image_count)),
    }


def _measure_command(line: str, variables: dict[str, str]) -> str:
    """Return the wall time and peak memory of `line` as text.

    `line` holds `hoplite` arguments, or Python code after the prefix `python `.
    """
    if line.startswith("python "):
        arguments = ["-c", f"import hoplite, numpy; {line.removeprefix('python ')}"]
    else:
        arguments = ["-m", "hoplite", *shlex.split(line)]
    command = [sys.executable, "-Sc", LAUNCHER_SCRIPT, sys.executable, *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True).strip()


if __name__ == "__main__":
    main()
