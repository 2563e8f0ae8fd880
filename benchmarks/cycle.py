"""Time two cycles of GTSRB, Fashion-MNIST and MNIST that publish to SeaweedFS (`weed` must be on PATH)."""

import json
import os
import time
from pathlib import Path
from typing import Any

import click

from benchmarks.cli import run_hoplite
from tests.support.seaweed import run_seaweed

SOURCE_PATH = click.Path(exists=True, path_type=Path, resolve_path=True)


@click.command(help=__doc__)
@click.option("--gtsrb", type=SOURCE_PATH, required=True)
@click.option("--fashion", type=SOURCE_PATH, required=True)
@click.option("--mnist", type=SOURCE_PATH, required=True)
@click.option("--budget", default="2m", show_default=True)
@click.option("--second-budget", default="2m", show_default=True)
@click.argument("directory", type=click.Path(path_type=Path, resolve_path=True))
def main(gtsrb: Path, fashion: Path, mnist: Path, budget: str, second_budget: str, directory: Path) -> None:
    workspace = directory / "workspace"
    workspace.mkdir(parents=True)
    with run_seaweed(directory / "seaweed") as server:
        os.environ.update(
            server.environment, HOPLITE_WORKSPACE=str(workspace), HOPLITE_HOME=str(directory / "consumer")
        )
        bucket = f'url = "{server.create_bucket().url}"\nendpoint_url = "{server.endpoint}"\n'
        (workspace / "hoplite.toml").write_text(f"[bucket]\n{bucket}")
        source_and_eps_by_name = {"gtsrb": (gtsrb, "8/255"), "fashion": (fashion, "0.1"), "mnist": (mnist, "0.3")}
        for name, (source, eps) in source_and_eps_by_name.items():
            run_hoplite("add", name, source, "--eps", eps)

        for cycle_number, cycle_budget in enumerate((budget, second_budget), start=1):
            start = time.perf_counter()
            results = run_hoplite("run", "--budget", cycle_budget)["hoplites"]
            click.echo(f"Cycle {cycle_number}, --budget {cycle_budget}: {time.perf_counter() - start:.0f} s")
            for result in results:
                click.echo(format_result(result))

        run_hoplite(
            "grant",
            "benchmark",
            run_hoplite("keygen")["public_key"],
            *source_and_eps_by_name,
            "--out",
            directory / "invitation",
        )
        run_hoplite("subscribe", directory / "invitation")
        click.echo(f"A consumer pulls: {run_hoplite('pull')['hoplites']}")


def format_result(result: dict[str, Any]) -> str:
    report = json.loads(Path(result["report"]).read_bytes())
    lower_bound, upper_bound = report["test"]["robust_interval"]
    return (
        f"  {result['name']}: clean {result['clean_accuracy']:.1%}, robust {result['robust_accuracy']:.1%} "
        f"({lower_bound:.1%} to {upper_bound:.1%}, n = {result['images']}); "
        f"trained {result['train_seconds']:.1f} s from release "
        f"{report['training']['warm_start']}, evaluated {result['evaluation_seconds']:.0f} s; data reused: "
        f"{report['data']['reused']}; release {result['release']}: {result['reason']}\n    {result['checkpoint']}"
    )


if __name__ == "__main__":
    main()
