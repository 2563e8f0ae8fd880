"""The latency of `Model.predict`, against eager torch."""

import os
import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import torch
from PIL import Image

import hoplite
from benchmarks.consumer.common import BenchmarkRelease, measure_median_seconds, name_argument, workspace_argument
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.workspace.run_directory import WEIGHTS_FILE

ROUND_COUNT = 5


@click.command("python")
@workspace_argument
@name_argument
def benchmark_predict(workspace_directory: Path, name: str) -> None:
    """Compare `predict` with the same weights and detectors in eager torch, at torch's best thread count."""
    release = BenchmarkRelease.load(workspace_directory, name)
    model = hoplite.load(name, workspace=workspace_directory)
    classifier = deserialize_classifier((release.run_directory / WEIGHTS_FILE).read_bytes())
    predict_baseline = partial(_predict_with_torch, classifier, model.manifest)
    expected_labels = [label for label, _, _ in predict_baseline(release.images)]
    assert [prediction.label for prediction in model.predict(release.images)] == expected_labels
    with TemporaryDirectory() as directory:
        inputs = {
            "arrays": release.images,
            "small PNGs": release.write_image_files(Path(directory)),
            "1280x960 JPEGs": release.write_image_files(Path(directory), ".jpg", (1280, 960)),
        }
        for input_name, images in inputs.items():
            for batch in (images[:1], images):
                comparison = _compare_latency(partial(model.predict, batch), partial(predict_baseline, batch))
                click.echo(f"{input_name}, batch {len(batch)}: {comparison}")


def _compare_latency(predict, predict_baseline):
    """Time `predict` and `predict_baseline` alternately, and format the median latencies and the speedup range."""
    durations_s = []
    baseline_durations_s = []
    for _ in range(ROUND_COUNT):
        durations_s.append(measure_median_seconds(predict))
        baseline_durations_s.append(_measure_seconds_at_best_thread_count(predict_baseline))
    speedups = np.divide(baseline_durations_s, durations_s)
    return (
        f"{statistics.median(durations_s) * 1000:.2f} ms against {statistics.median(baseline_durations_s) * 1000:.2f} "
        f"ms, {np.median(speedups):.1f}x ({speedups.min():.1f} to {speedups.max():.1f})"
    )


def _measure_seconds_at_best_thread_count(function):
    durations_s = []
    for thread_count in {1, os.process_cpu_count()}:
        torch.set_num_threads(thread_count)
        durations_s.append(measure_median_seconds(function))
    return min(durations_s)


@torch.inference_mode()
def _predict_with_torch(classifier, manifest, images):
    if not isinstance(images, np.ndarray):
        channel_count, height, width = manifest.shape
        decoded = (Image.open(path).convert("L" if channel_count == 1 else "RGB") for path in images)
        resized = [np.atleast_3d(image.resize((width, height), Image.Resampling.BILINEAR)) for image in decoded]
        images = np.stack(resized).transpose(0, 3, 1, 2)
    batch = torch.from_numpy(images).contiguous(memory_format=torch.channels_last) / 255
    if classifier.detectors:
        logits, suspicion = classifier.forward_with_suspicion(batch)
    else:
        logits = classifier(batch)
        suspicion = torch.zeros(len(batch))
    confidences, indices = logits.softmax(1).max(1)
    labels = [manifest.classes[index] for index in indices.tolist()]
    return list(zip(labels, confidences.tolist(), (suspicion > 0).tolist(), strict=True))
