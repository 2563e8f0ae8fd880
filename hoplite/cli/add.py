"""`hoplite add`: declare a hoplite."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    print_json,
    print_next_command,
    print_warning,
    require_provider,
    workspace_option,
)
from hoplite.cli.model_options import add_model_options, redirect_output_to_stderr
from hoplite_core.lifecycle.registration import AUTO_MODEL, RegistrationRequest, RegistrationResult, register_hoplite
from hoplite_core.threats import NORMS, Norm
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import MAX_IMAGE_SIZE

_MAX_PRINTED_CLASSES = 10


@click.command()
@click.argument("name")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--eps", help="The perturbation bound, for pixel values in [0, 1].  [default: 8/255]")
@click.option(
    "--norm",
    type=click.Choice(NORMS, case_sensitive=False),
    default="linf",
    show_default=True,
    help="The threat model.",
)
@click.option(
    "--size", type=click.IntRange(8, MAX_IMAGE_SIZE), help="Resize images to SIZE x SIZE.  [default: from the data]"
)
@click.option("--budget", default="10m", show_default=True, help="Wall time for training in each run.")
@click.option("--defences", help="Names joined by +, as in adversarial-training+jpeg:quality=60.  [default: auto]")
@click.option(
    "--from",
    "model",
    metavar="MODEL",
    help="Fine-tune this model, or with auto a backbone that suits the budget. The following options set a named "
    "model's preprocessing.",
)
@add_model_options
@click.option("--new-head", is_flag=True, help="Replace the model's last layer, even if it has one output per class.")
@click.option("--listed", is_flag=True, help="Publish the name, classes and accuracies in the public catalogue.")
@workspace_option
@json_option
def add(
    name: str,
    sources: tuple[str, ...],
    eps: str | None,
    norm: Norm,
    size: int | None,
    budget: str,
    defences: str | None,
    model: str | None,
    new_head: bool,
    listed: bool,
    workspace_directory: Path | None,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Declare a hoplite: its data, threat model and training budget.

    A SOURCE is a directory, an archive, an .npz file, s3://BUCKET/PREFIX or a name from `hoplite data catalogue`.
    Several sources are read as one dataset. MODEL is auto, which is recommended for photographs, a timm name such as
    convnext_atto.d2_in1k, module:callable, a .pt2 file from torch.export or an .onnx file.
    """
    require_provider()
    workspace = Workspace.from_path(workspace_directory)
    request = RegistrationRequest(
        name=name,
        sources=sources,
        budget=budget,
        norm=norm,
        eps=eps,
        size=size,
        defences=defences,
        listed=listed,
        model=model,
        model_options=model_options,
        new_head=new_head,
    )
    with redirect_output_to_stderr() if model else nullcontext():
        result = register_hoplite(workspace, request)
    if as_json:
        print_json(result.to_json_dict())
    else:
        _print_result(result, can_keep_head=model != AUTO_MODEL)
        print_next_command(workspace, "run", name)


def _print_result(result: RegistrationResult, *, can_keep_head: bool) -> None:
    threats = " and ".join(map(str, result.threats))
    if summary := result.source_summary:
        click.echo(
            f"Added {result.name}: {summary.image_count:,} images in {len(summary.classes)} classes, against {threats}."
        )
    else:
        click.echo(f"Added {result.name}, against {threats}. Each run downloads the new files of its sources.")
    for credit in result.dataset_credits:
        click.echo(credit)
    if model := result.imported_model:
        message = f"It fine-tunes {model.info.model_name}, on {model.info.shape} images ({model.preprocessing})."
        click.echo(escape_control_characters(message))
        if model.info.origin:
            click.echo(f"Its releases will state: {model.info.origin.credit}")
        if model.info.needs_new_head:
            hint = " To keep it, name its output classes with --classes." if can_keep_head else ""
            click.echo(f"The model's last layer is replaced.{hint}")
        else:
            class_names = ", ".join(result.classes[:_MAX_PRINTED_CLASSES])
            if len(result.classes) > _MAX_PRINTED_CLASSES:
                class_names += ", ..."
            click.echo(escape_control_characters(f"The model's output classes are unchanged: {class_names}"))
    if result.lacks_adversarial_training:
        print_warning(
            "--defences does not include adversarial-training. Expect low robust accuracy: the evaluation uses "
            "adaptive white-box attacks."
        )
    if summary and result.suggested_model:
        click.echo(
            f"Training from scratch is unlikely to work well on {summary.image_count:,} photographs. To fine-tune a "
            f"pretrained network, add them under another name with --from {result.suggested_model}, which chooses "
            "one and downloads its weights."
        )


COMMANDS: list[click.Command] = [add]
