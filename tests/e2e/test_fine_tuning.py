"""A user's own model, from `add --from` to a consumer's prediction, with its code deleted before the first run."""

import json
import runpy
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torchvision import transforms

from hoplite_core.images.transforms import encode_png
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import RaySettings
from hoplite_tasks.ray_backend.cluster import connect_to_ray
from tests.support.bars import make_bar_dataset
from tests.support.commands import run_hoplite
from tests.support.cycles import run_inline_cycle
from tests.support.datasets import write_source
from tests.support.delivery import run_cli

MODEL_CODE = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 3))
"""
STEP_COUNT = 800
DATASET_CLASSES = ["top", "middle", "bottom"]
MODEL_CLASSES = ["middle", "top", "bottom"]
PREPROCESSING_OPTIONS = [
    "--resize",
    "13",
    "--crop",
    "12",
    "--interpolation",
    "bicubic",
    "--mean",
    "0.3",
    "--std",
    "0.2",
]
TRANSFORM = transforms.Compose(
    [
        lambda path: Image.open(path).convert("RGB"),
        transforms.Resize(13, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(12),
        transforms.ToTensor(),
        transforms.Normalize(0.3, 0.2),
    ]
)


@dataclass(frozen=True)
class FirstRun:
    workspace_directory: Path
    result: dict  # the hoplite's entry in `hoplite run --json`
    original_model: torch.nn.Module
    image_paths: list[Path]


def write_wide_bar_images(directory):
    """Write landscape images under `directory`, so that cropping changes the input, and return their paths."""
    dataset = make_bar_dataset(300)
    images = np.pad(dataset.images, [(0, 0), (0, 0), (0, 0), (3, 3)], constant_values=80)
    files = {
        f"{DATASET_CLASSES[label]}/{index}.png": encode_png(images[index]) for index, label in enumerate(dataset.labels)
    }
    return sorted(write_source(directory, files).glob("*/*.png"))


def train_original_model(code_path, image_paths):
    images = torch.stack([TRANSFORM(path) for path in image_paths])
    labels = torch.tensor([MODEL_CLASSES.index(path.parent.name) for path in image_paths])
    torch.manual_seed(0)
    model = runpy.run_path(str(code_path))["build"]().eval()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    image_paths = write_wide_bar_images(directory / "bars")
    (directory / "nets.py").write_text(MODEL_CODE)
    model = train_original_model(directory / "nets.py", image_paths)
    torch.save(model.state_dict(), directory / "best.pt")

    model_options = ["--from", "nets:build", "--weights", "best.pt", "--classes", ",".join(MODEL_CLASSES)]
    add_result = run_hoplite(
        "add", "bars", "bars", "--eps", "0.1", *model_options, *PREPROCESSING_OPTIONS, "--json", cwd=directory
    )
    assert add_result.json["classes"] == MODEL_CLASSES
    (directory / "nets.py").unlink()
    (directory / "best.pt").unlink()
    settings_path = directory / "hoplite-workspace" / "hoplite.toml"
    settings_path.write_text(settings_path.read_text().replace("\nbudget =", f"\nsteps = {STEP_COUNT}\nbudget ="))

    (result,) = run_hoplite("run", "--json", cwd=directory).json["hoplites"]
    assert result["published"], result["reason"]
    return FirstRun(settings_path.parent, result, model, image_paths[::30])


@pytest.fixture(scope="module")
def ray(first_run):
    with connect_to_ray(Workspace.from_path(first_run.workspace_directory), RaySettings()):
        yield


@pytest.fixture
def rerun_cycle(first_run, ray, tmp_path, monkeypatch):
    """A function that calls `hoplite run` on a copy of the workspace, in this process and without Prefect."""
    workspace_directory = tmp_path / "hoplite-workspace"
    shutil.copytree(first_run.workspace_directory, workspace_directory, ignore=shutil.ignore_patterns(".scratch"))
    settings_path = workspace_directory / "hoplite.toml"
    settings_path.write_text(settings_path.read_text().replace(f"steps = {STEP_COUNT}", "steps = 20"))

    def run_cycle(workspace, _settings, cycle_id, from_scratch):
        return run_inline_cycle(workspace, cycle_id, from_scratch=from_scratch)

    monkeypatch.setattr("hoplite_flows.local_run.run_flow", run_cycle)
    # The real function would replace pytest's file descriptors and signal handlers.
    monkeypatch.setattr("hoplite.cli.run._monitor_cycle", nullcontext)
    return partial(run_cli, "run", "--workspace", str(workspace_directory))


def test_run_reports_accuracy_before_and_after_fine_tuning(first_run):
    result = first_run.result
    before = result["before"]
    assert before == json.loads(Path(result["report"]).read_bytes())["before"]
    assert before["images"] == result["images"]
    assert before["new_head"] is False
    assert before["clean_accuracy"] == result["clean_accuracy"] == 1
    assert before["robust_accuracy"] < result["robust_accuracy"]


def test_predict_matches_original_class_with_exported_weights(first_run):
    model = first_run.original_model
    model.load_state_dict(safetensors.torch.load_file(first_run.result["weights"]), strict=True)
    images = torch.stack([TRANSFORM(path) for path in first_run.image_paths])
    confidences, indices = model(images).detach().softmax(1).max(1)
    predictions = run_hoplite(
        "predict", "bars", *first_run.image_paths, "--workspace", first_run.workspace_directory, "--json"
    ).json["predictions"]
    assert [prediction["label"] for prediction in predictions] == [MODEL_CLASSES[index] for index in indices]
    assert [prediction["confidence"] for prediction in predictions] == pytest.approx(confidences.tolist(), abs=1e-5)


def test_run_warm_starts_from_champion(rerun_cycle, caplog):
    result = rerun_cycle()
    assert "from release 1" in caplog.text
    assert "Before: nets:build best.pt" in result.out


def test_run_from_scratch_starts_from_pretrained_model(rerun_cycle, caplog):
    rerun_cycle("--from-scratch")
    assert "from the pretrained model" in caplog.text
