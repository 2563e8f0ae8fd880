"""The loader for files written by `torch.export.save`."""

import zipfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, fx
from torch.export.passes import move_to_device_pass

from hoplite_core.audit.loaded_model import LoadedModel, wrap_model_errors
from hoplite_core.audit.loaders.graphs import InputSignature, wrap_graph
from hoplite_core.audit.metadata.documents import MetadataDocument
from hoplite_core.errors import HopliteError
from hoplite_core.models.execution import get_default_device

_RESHAPE_OPERATORS = (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def is_exported_program(path: Path) -> bool:
    """Return whether `path` is a torch.export archive, which often has the same .pt suffix as a state dict."""
    if path.suffix.lower() == ".pt2":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.rpartition("/")[2] == "archive_format" for name in archive.namelist())
    except zipfile.BadZipFile, OSError:
        return False


def load_exported_program(path: Path) -> LoadedModel:
    """Load the exported program in `path`, which can execute code in the file."""
    device = get_default_device()
    with wrap_model_errors(f"Cannot load {path}", "Save it again with torch.export.save, in this version of torch."):
        with path.open("rb") as file:
            with zipfile.ZipFile(file) as archive:  # also keeps torch from logging a traceback for other files
                extra_files = {
                    Path(name).stem: archive.read(name).decode(errors="replace")
                    for name in archive.namelist()
                    if Path(name).parent.name == "extra"
                }
            file.seek(0)
            program = move_to_device_pass(torch.export.load(file), device)
        # The guards would fix the batch size to the example's. `InputSignature` enforces the other dimensions.
        graph = program.module(check_guards=False)
    graph.validate_inputs = False  # type: ignore[assignment]

    inputs = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
        raise HopliteError(f"{path} has {len(inputs)} inputs. Export the model with the images as its only input.")
    shape = tuple(length if isinstance(length, int) else None for length in inputs[0].shape)
    signature = InputSignature(shape, inputs[0].dtype)
    _make_reshapes_dynamic(graph)
    documents = [MetadataDocument.parse(f"the extra files of {path}", extra_files, is_general=True)]
    return replace(wrap_graph(graph, signature, device), documents=documents)


def _make_reshapes_dynamic(graph: fx.GraphModule) -> None:
    """Set the first dimension of each constant reshape in `graph` to -1, a no-op at the declared batch size."""
    for node in graph.graph.nodes:
        if node.target in _RESHAPE_OPERATORS:
            shape = node.meta["val"].shape
            if shape and all(isinstance(length, int) and length for length in shape):
                node.update_arg(1, [-1, *shape[1:]])
    graph.recompile()
