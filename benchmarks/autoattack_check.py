"""Compare Hoplite's evaluator with standard AutoAttack, in accuracy and time, on a run's model.

RUN is a directory such as runs/NAME/CYCLE. The images are a stratified sample of those that the run evaluated.
"""

from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.attacks.reference_models import EXISTING_PATH
from benchmarks.evaluator import EvaluationCase, load_run_model, read_run_threats, run_case
from hoplite_core.evaluation.sampling import select_stratified_indices


@click.command(help=__doc__)
@click.argument("run_dir", metavar="RUN", type=EXISTING_PATH)
@click.option("--arrays", type=EXISTING_PATH, help="An .npz file of other NCHW uint8 images and their labels.")
@click.option("--prefix", default="", help="The prefix of the keys `images` and `labels` in that file.")
@click.option("--images", "image_count", default=100, show_default=True, help="The number of images.")
def main(run_dir: Path, arrays: Path | None, prefix: str, image_count: int) -> None:
    with np.load(arrays or run_dir / "evaluation.npz") as archive:
        labels = archive[f"{prefix}labels"].astype(np.int64)
        indices = select_stratified_indices(labels, np.random.default_rng(0).permutation(len(labels)), image_count)
        images = torch.tensor(archive[f"{prefix}images"][indices])
    model = load_run_model(run_dir)
    click.echo("| Model | Threat | n | Hoplite | AutoAttack | Speed-up | Hoplite alone / AutoAttack alone |")
    for threat in read_run_threats(run_dir):
        run_case(EvaluationCase(run_dir.parent.name, model, images, torch.tensor(labels[indices]), threat))


if __name__ == "__main__":
    main()
