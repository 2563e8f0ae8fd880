"""`hoplite examples add`, in a workspace with a recorded release and a dataset of real digits."""

import shutil

import numpy as np
import pytest

from hoplite_core.datasets.dataset import SPLITS, IndexRow, write_dataset
from hoplite_core.datasets.examples import LabelledExamples
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from hoplite_core.images.types import ImageShape
from hoplite_core.lifecycle.example_store import ExampleStore
from hoplite_core.poisoning.badnets import Stamp, triggered
from tests.support.delivery import Provider, make_package, run_cli
from tests.support.screening import get_image_path, load_digits, write_class_directories
from tests.support.training import make_part

SHAPE = ImageShape(1, 28, 28)
CLASSES = list("01234")
TRAINING_COUNT = 500


def write_digit_dataset(workspace, training_count, classes=CLASSES, shape=SHAPE):
    data = load_digits(training_count + 30, len(classes))
    splits = np.split(np.arange(len(data)), training_count + np.array([0, 10, 20]))
    indices = dict(zip(SPLITS, (split.tolist() for split in splits), strict=True))
    rows = {
        split: [IndexRow(int(data.labels[index]), index, str(index), str(index)) for index in indices[split]]
        for split in SPLITS
    }
    images = {split: data.images[indices[split], :, : shape.height, : shape.width] for split in SPLITS}
    write_dataset(workspace.get_data_directory("digits") / "dataset", classes, shape, rows, images)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    provider = Provider.create(tmp_path / "workspace")
    record = ReleaseRecord(run_id="first")
    provider.ledger.add_release(make_package(1, "digits", shape=SHAPE, classes=CLASSES), record)
    provider.workspace.settings_file.write_text('[hoplites.digits]\nsources = ["digits"]\nthreats = [{eps = 0.1}]\n')
    monkeypatch.setenv("HOPLITE_WORKSPACE", str(provider.workspace.root))
    return provider.workspace


def get_unseen_digits(start, stop):
    offset = TRAINING_COUNT + 30
    return load_digits(offset + stop, len(CLASSES)).take(slice(offset + start, None))


def perturb_digits(data):
    """Return `data` with each third of the images perturbed by Linf noise, sparse pixel inversion or a patch."""
    generator = np.random.default_rng(0)
    noisy, sparse, patched = np.array_split(data.images.copy(), 3)
    noisy = (noisy + generator.choice([-60, 60], noisy.shape)).clip(0, 255).astype(np.uint8)
    sparse ^= np.uint8(255) * (generator.random(sparse.shape) < 0.01)
    patched[:, :, 10:16, 8:14] = generator.integers(256, size=(6, 6))
    return make_part(np.concatenate([noisy, sparse, patched]), data.labels)


@pytest.mark.integration
def test_add_examples_rejects_trigger_and_wrong_labels_and_accepts_perturbed_images(workspace, tmp_path):
    write_digit_dataset(workspace, TRAINING_COUNT)
    benign = perturb_digits(get_unseen_digits(0, 90))
    backdoored = triggered(get_unseen_digits(90, 130), Stamp(), target=3)
    earlier = backdoored.take(slice(4))
    backdoored = backdoored.take(slice(4, None))
    store = ExampleStore(workspace.get_examples_directory("digits"))
    earlier_batch = store.add_batch(LabelledExamples(earlier.images, earlier.labels.astype(str), np.full(4, ""))).batch
    candidates = get_unseen_digits(130, 230)
    zeros = candidates.images[candidates.labels == 0][:10]
    images = np.concatenate([benign.images, backdoored.images, zeros])
    batch = make_part(images, [*benign.labels, *backdoored.labels, *[1] * len(zeros)])
    source = write_class_directories(tmp_path / "submitted", batch)

    result = run_cli("examples", "add", "digits", str(source), "--json").json

    kinds_by_path = {issue["path"]: issue["reason"].partition(":")[0] for issue in result["rejected"]}
    kinds = [kinds_by_path.get(get_image_path(batch, index)) for index in range(len(batch))]
    assert kinds[len(benign) : -len(zeros)] == ["poison"] * len(backdoored)
    assert kinds[-len(zeros) :].count("wrong label") >= 8
    assert kinds[: len(benign)].count(None) >= len(benign) - 2
    stored = store.read_batch(store.read_index().batches[0])
    assert sorted(map(bytes, stored.images)) == sorted(map(bytes, images[[kind is None for kind in kinds]]))
    assert result["poisoned_batches"] == {earlier_batch.id: 4}
    assert result["unscreened_classes"] == []


@pytest.mark.parametrize(
    ("dataset_options", "expected"),
    [
        (None, "hoplite data pull digits"),
        ({"classes": CLASSES[:4]}, "'4'"),
        ({"shape": ImageShape(1, 20, 20)}, "20x20"),
    ],
    ids=["absent", "missing class", "other shape"],
)
def test_add_examples_without_matching_training_images_stores_nothing(workspace, tmp_path, dataset_options, expected):
    write_digit_dataset(workspace, 50, **(dataset_options or {}))
    if dataset_options is None:
        shutil.rmtree(workspace.get_data_directory("digits"))
    source = write_class_directories(tmp_path / "submitted", get_unseen_digits(0, 30))

    assert expected in run_cli("examples", "add", "digits", str(source)).get_error()
    assert ExampleStore(workspace.get_examples_directory("digits")).read_index().batches == []


def test_add_examples_with_too_few_training_images_reports_unscreened_classes(workspace, tmp_path):
    write_digit_dataset(workspace, 90)
    examples = get_unseen_digits(0, 30)
    source = write_class_directories(tmp_path / "submitted", examples.take(examples.labels < 2))

    result = run_cli("examples", "add", "digits", str(source), "--json").json

    assert result["added"] > 0
    assert result["unscreened_classes"] == ["0", "1"]
