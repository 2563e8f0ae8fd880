"""Adversarially fine-tune a user's own model of the photographs in SOURCE, once for each budget.

The user's model is a timm model with a linear probe as its head, after ordinary fine-tuning of all its weights. It is
cached in DIRECTORY/MODEL, where each result's weights are saved too.
"""

from pathlib import Path

import click
import safetensors.torch
import timm
import torch
from torch import nn
from torchvision.transforms import Normalize

from benchmarks.photographs.common import add_path_arguments, format_accuracy, prepare_source
from benchmarks.photographs.fine_tuning import build_task, fine_tune_model, prepare_backbone
from benchmarks.training.harness import BenchmarkTask, train_peer
from benchmarks.training.reference_loops import train_clean
from hoplite_core.audit.model_import import import_model
from hoplite_core.audit.options import AuditOptions
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.serialization import deserialize_classifier, serialize_original_state_dict
from hoplite_core.errors import UsageError
from hoplite_core.evaluation.evaluator import evaluate_robustness
from hoplite_core.evaluation.sampling import sample_images
from hoplite_core.threats import Threat, parse_eps
from hoplite_core.training.validation import measure_clean_accuracy
from hoplite_core.workspace.settings import parse_duration

_CLEAN_LEARNING_RATE = 5e-5


@click.command(help=__doc__)
@add_path_arguments
@click.option("--model", "model_name", default="resnet18.a1_in1k", show_default=True, help="The timm model.")
@click.option(
    "--budget", "budgets", multiple=True, default=("1m", "3m", "10m"), show_default=True, help="Hoplite's budget."
)
@click.option("--eps", type=parse_eps, default="2/255", show_default=True, help="The Linf eps.")
@click.option(
    "--images",
    "image_count",
    type=click.IntRange(0),
    default=100,
    show_default=True,
    help="The number of test images to attack. 0 skips the attack.",
)
@click.option(
    "--clean-seconds", "clean_budget_s", default=90.0, show_default=True, help="The time for ordinary fine-tuning."
)
def main(
    *,
    source: Path,
    directory: Path,
    model_name: str,
    budgets: tuple[str, ...],
    eps: float,
    image_count: int,
    clean_budget_s: float,
) -> None:
    source = prepare_source(source, directory)
    model_directory = directory / model_name
    threat = Threat("linf", eps)
    backbone, dataset = prepare_backbone(model_name, source, AuditOptions(threats=[threat]), model_directory)
    task = build_task(dataset, threat)
    weights_path = model_directory / "user.safetensors"
    if not weights_path.exists():
        initial = export_to_timm(backbone, model_name).train()
        (_, network), _ = train_peer(train_clean, initial, task, clean_budget_s, _CLEAN_LEARNING_RATE)
        safetensors.torch.save_file(network.to(memory_format=torch.contiguous_format).state_dict(), weights_path)

    options = AuditOptions(threats=[threat], weights=weights_path, classes=dataset.classes)
    original = deserialize_classifier(import_model(model_name, [str(source)], options).weights)
    original_accuracy = measure_clean_accuracy(original, task.test)
    click.echo(f"{original.architecture}, {dataset.shape}: clean {original_accuracy:.1%} (n = {len(task.test)})")

    for budget in budgets:
        budget_s = parse_duration(budget)
        try:
            training = fine_tune_model(original, task, budget_s)
        except UsageError as error:
            click.echo(f"{budget}: refused. {error}")
            continue
        (model_directory / f"hoplite-{budget}.safetensors").write_bytes(training.weights)
        accuracy = measure_clean_accuracy(training.model, task.test)
        click.echo(
            f"{budget}: clean {accuracy:.1%} (n = {len(task.test)}), a drop of "
            f"{100 * (original_accuracy - accuracy):.1f} points, after "
            f"{training.state.steps * training.hyperparameters.batch_size:,} images in {training.elapsed_s:.0f} s"
        )
        timm_accuracy = measure_clean_accuracy(export_to_timm(training.model, model_name), task.test)
        if timm_accuracy != accuracy:
            raise click.ClickException(f"The exported state dict has a clean accuracy of {timm_accuracy:.1%} in timm.")
        click.echo("  the exported state dict has the same clean accuracy in timm")
        if image_count:
            print_robust_accuracy(training.model, task, image_count)


def export_to_timm(model: DefendedClassifier, model_name: str) -> nn.Sequential:
    """Return timm's normalization and timm's own `model_name`, loaded with the state dict that `model` exports."""
    state_dict = serialize_original_state_dict(model)
    assert state_dict
    network = timm.create_model(model_name, num_classes=model.architecture.class_count)
    network.load_state_dict(safetensors.torch.load(state_dict), strict=True)
    config = timm.data.resolve_model_data_config(network)
    return nn.Sequential(Normalize(config["mean"], config["std"]), network).to(memory_format=torch.channels_last).eval()


def print_robust_accuracy(model: DefendedClassifier, task: BenchmarkTask, image_count: int) -> None:
    """Print the result of the full evaluator on `image_count` images of `task.test`."""
    test = sample_images(task.test, image_count)
    evaluation = evaluate_robustness(model, test.images, test.labels, [task.threat], device=task.device)
    click.echo(f"  {format_accuracy(evaluation.summary(), 'robust')}")
    for warning in evaluation.warnings:
        click.echo(f"  Warning: {warning}")


if __name__ == "__main__":
    main()
