"""Seven nights of GTSRB, with a new threat on nights 2, 4 and 6 and new images on night 3.

After each new threat, a copy of the workspace trains from scratch on all the threats for four times the budget.
Every challenger that the gate holds is approved. Results are saved in DIRECTORY/week.json, from which an interrupted
benchmark resumes.
"""

import json
import shutil
import tarfile
from pathlib import Path
from typing import Any

import click
import tomlkit
from matplotlib.figure import Figure

from benchmarks.cli import run_hoplite
from hoplite_core.delivery.repository.ledger import Ledger

NEW_THREAT_BY_NIGHT = {1: ("linf", "8/255"), 2: ("l2", "1"), 4: ("l1", "16"), 6: ("spatial", "1")}
NEW_IMAGES_NIGHT = 3
WITHHELD_TRACK_STRIDE = 4  # every fourth track is withheld until NEW_IMAGES_NIGHT
NIGHT_COUNT = 7
SCRATCH_BUDGET_FACTOR = 4
HOPLITE_NAME = "signs"


@click.command(help=__doc__)
@click.argument("archives", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("directory", type=click.Path(path_type=Path, resolve_path=True))
@click.option("--seconds", "budget_s", default=90, show_default=True, help="The training budget of each night.")
@click.option("--images", "image_count", default=1000, show_default=True, help="Test and gate images to attack.")
@click.option("--plot", "plot_path", type=click.Path(path_type=Path))
def main(archives: Path, directory: Path, budget_s: int, image_count: int, plot_path: Path | None) -> None:
    workspace = directory / "workspace"
    source = directory / "gtsrb"
    results_file = directory / "week.json"
    results = json.loads(results_file.read_bytes()) if results_file.exists() else {}
    for night in range(1, NIGHT_COUNT + 1):
        if f"night {night}" not in results:
            if night in (1, NEW_IMAGES_NIGHT):
                extract_archives(archives, source, include_withheld=night == NEW_IMAGES_NIGHT)
            write_settings(workspace, source, night, budget_s, image_count)
            results[f"night {night}"] = run_cycle(workspace)
            results_file.write_text(json.dumps(results))
        if night in NEW_THREAT_BY_NIGHT and night > 1 and f"scratch {night}" not in results:
            scratch_budget_s = SCRATCH_BUDGET_FACTOR * budget_s
            results[f"scratch {night}"] = train_from_scratch(workspace, directory / "scratch", scratch_budget_s)
            results_file.write_text(json.dumps(results))
    print_results(results)
    if plot_path:
        plot_results(results, plot_path)


def extract_archives(archives: Path, source: Path, *, include_withheld: bool) -> None:
    def is_withheld(member: tarfile.TarInfo) -> bool:
        track, separator, _ = Path(member.name).name.partition("_")
        return bool(separator) and track.isdigit() and int(track) % WITHHELD_TRACK_STRIDE == WITHHELD_TRACK_STRIDE - 1

    for file in archives.glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            members = (member for member in archive if include_withheld or not is_withheld(member))
            archive.extractall(source, members, filter="data")


def write_settings(workspace: Path, source: Path, night: int, budget_s: int, image_count: int) -> None:
    section = {
        "sources": [str(source)],
        "budget": f"{budget_s}s",
        "defences": "adversarial-training",  # with `auto`, only the longer runs would spend time on a defence search
        "size": 32,
        "evaluation_images": image_count,
        "threats": [
            {"norm": norm, "eps": eps}
            for first_night, (norm, eps) in NEW_THREAT_BY_NIGHT.items()
            if first_night <= night
        ],
    }
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace / "hoplite.toml").write_text(tomlkit.dumps({"hoplites": {HOPLITE_NAME: section}}))


def run_cycle(workspace: Path, *options: str) -> dict[str, Any]:
    (outcome,) = run_hoplite("run", *options, workspace=workspace)["hoplites"]
    if outcome["waiting"]:  # a new threat usually costs more than the gate's tolerance
        release = run_hoplite("approve", HOPLITE_NAME, workspace=workspace)["release"]
        outcome |= {"published": True, "release": release}
    return {"outcome": outcome, "report": json.loads(Path(outcome["report"]).read_bytes())}


def train_from_scratch(workspace: Path, workspace_copy: Path, budget_s: int) -> dict[str, Any]:
    """Run a cycle in a copy of `workspace` that has the same splits, but no champion to generate examples from."""
    shutil.rmtree(workspace_copy, ignore_errors=True)
    shutil.copytree(workspace, workspace_copy, symlinks=True)
    ledger = Ledger(workspace_copy / "ledger.sqlite")
    for release in ledger.list_releases(HOPLITE_NAME):
        ledger.withdraw_release(HOPLITE_NAME, release.number)
    return run_cycle(workspace_copy, "--from-scratch", "--budget", f"{budget_s}s")


def get_accuracies(result: dict[str, Any]) -> dict[str, float]:
    summary = result["report"]["test"]
    accuracy_by_threat = {threat["threat"]: threat["robust_accuracy"] for threat in summary["threats"]}
    return {"Clean": summary["clean_accuracy"], **accuracy_by_threat, "Worst case": summary["robust_accuracy"]}


def print_results(results: dict[str, Any]) -> None:
    for label, result in results.items():
        outcome = result["outcome"]
        accuracies = ", ".join(f"{metric} {accuracy:.1%}" for metric, accuracy in get_accuracies(result).items())
        click.echo(f"{label}: {outcome['train_seconds']:.0f} s; {accuracies} (n = {outcome['images']})")
        click.echo(f"    release {outcome['release']}: {outcome['notes'] or outcome['reason']}")
    for night in list(NEW_THREAT_BY_NIGHT)[1:]:
        warm_started = results[f"night {night}"]
        from_scratch = results[f"scratch {night}"]
        threat = warm_started["report"]["threats"][-1]
        time_ratio = warm_started["outcome"]["train_seconds"] / from_scratch["outcome"]["train_seconds"]
        accuracy_ratio = get_accuracies(warm_started)[threat] / get_accuracies(from_scratch)[threat]
        click.echo(f"{threat}: {accuracy_ratio:.0%} of the from-scratch accuracy, in {time_ratio:.0%} of its time")


def plot_results(results: dict[str, Any], plot_path: Path) -> None:
    result_by_night = {night: results[f"night {night}"] for night in range(1, NIGHT_COUNT + 1)}
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, metric in enumerate(get_accuracies(result_by_night[NIGHT_COUNT])):
        color = f"C{index}"
        percent_by_night = {
            night: 100 * get_accuracies(result)[metric]
            for night, result in result_by_night.items()
            if metric in get_accuracies(result)
        }
        axes.plot(list(percent_by_night), list(percent_by_night.values()), color=color, label=metric)
        for night, percent in percent_by_night.items():
            face_color = color if result_by_night[night]["outcome"]["published"] else "white"
            axes.plot(night, percent, "o", color=color, markerfacecolor=face_color)
        first_night = min(percent_by_night)
        if first_night > 1:
            scratch_accuracy = get_accuracies(results[f"scratch {first_night}"])[metric]
            champion_accuracy = result_by_night[first_night]["outcome"]["exposure"]["robust_after"]
            axes.plot(first_night + 0.12, 100 * scratch_accuracy, "*", color=color, markersize=11)
            axes.plot(first_night - 0.12, 100 * champion_accuracy, "x", color=color)
    events = {night: f"+ {result_by_night[night]['report']['threats'][-1]}" for night in NEW_THREAT_BY_NIGHT}
    events[NEW_IMAGES_NIGHT] = "+ images"
    axes.set_xticks(list(result_by_night), [f"{night}\n{events.get(night, '')}" for night in result_by_night])
    axes.set(xlabel="night", ylabel="accuracy on test images, %", ylim=(0, 100))
    axes.set_title(
        "Dots: each night's challenger, hollow if refused. Stars: from scratch, in four times as long.\n"
        "Crosses: the champion's worst case when the threat arrived, on validation images.",
        fontsize="medium",
    )
    axes.grid(alpha=0.2)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(plot_path, dpi=110)


if __name__ == "__main__":
    main()
