"""Time `make run` in an empty workspace, after installation, and report its overhead."""

import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click


@click.command(help=__doc__)
def main() -> None:
    repository_root = Path(__file__).parent.parent
    subprocess.run(["make", "install"], cwd=repository_root, check=True)
    with TemporaryDirectory() as workspace:
        start = time.perf_counter()
        subprocess.run(["make", "run", f"WORKSPACE={workspace}"], cwd=repository_root, check=True)
        total_s = time.perf_counter() - start
        (report,) = (json.loads(path.read_bytes()) for path in Path(workspace).glob("runs/digits/*/report.json"))
    training_s = report["training"]["seconds"]
    evaluation_s = report["evaluation"]["seconds"]
    click.echo(
        f"{total_s:.0f} s in total: training {training_s:.0f} s, evaluation {evaluation_s:.0f} s, "
        f"overhead {total_s - training_s - evaluation_s:.0f} s"
    )


if __name__ == "__main__":
    main()
