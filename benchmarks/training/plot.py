"""Plot robust accuracy against training time, from the result directories of `python -m benchmarks.training`."""

import json
from pathlib import Path

import click
from matplotlib.figure import Figure

# The legend label and colour for each result file.
TRAINER_STYLES = {
    "hoplite-1m-0": ("Hoplite, 1 minute", "#c0392b"),
    "hoplite-10m-0": ("Hoplite, 10 minutes", "#e67e22"),
    "art_fast": ("ART, Fast is better than free", "#2980b9"),
    "art_madry": ("ART, Madry", "#16a085"),
    "torchattacks_pgd": ("Reference loop, torchattacks' PGD", "#555555"),
}


@click.command(help=__doc__)
@click.argument("output_path", type=click.Path(path_type=Path))
@click.argument("directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(output_path: Path, directories: tuple[Path, ...]) -> None:
    figure = Figure(figsize=(3.1 * len(directories), 3.6), layout="constrained")
    legend_handles = {}
    for axes, directory in zip(figure.subplots(1, len(directories), squeeze=False)[0], directories, strict=True):
        for name, (label, color) in TRAINER_STYLES.items():
            result_path = directory / f"{name}.json"
            if not result_path.exists():
                continue
            result = json.loads(result_path.read_bytes())
            times_s = [metrics["seconds"] for metrics in result["curve"]]
            accuracies = [100 * metrics["attacked_accuracy"] for metrics in result["curve"]]
            axes.plot(times_s, accuracies, color=color, alpha=0.5, linewidth=1)
            test_accuracy = 100 * result["test"]["robust_accuracy"]
            (legend_handles[label],) = axes.plot(result["seconds"], test_accuracy, "o", color=color)
        axes.set(title=directory.name, xscale="log", xlabel="training time, s")
        axes.set_xticks([10, 60, 300, 600], ["10", "60", "300", "600"])
        axes.grid(alpha=0.2)
    figure.supylabel("robust accuracy, %", fontsize="medium")
    figure.suptitle("Dots: test images, full evaluation. Lines: validation images, quick attack.", fontsize="medium")
    figure.legend(
        legend_handles.values(), legend_handles, loc="outside lower center", ncols=len(legend_handles), frameon=False
    )
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main()
