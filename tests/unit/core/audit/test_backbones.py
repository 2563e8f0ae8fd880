"""The rules of `--from auto`, with injected measurements."""

import numpy as np
import pytest
from PIL import Image

from hoplite_core.audit import backbones
from hoplite_core.audit.backbones import BACKBONES, Candidate
from hoplite_core.images.decode import read_image
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageShape, ImageSize

ATTO, FEMTO, TINY = BACKBONES
SMALL = ImageSize(96, 96)
LARGE = ImageSize(160, 160)
REQUIRED_COUNT = 30_000


@pytest.mark.parametrize(
    ("source_sizes", "expected"),
    [
        ([(600, 800), (800, 600)], [(96, 96), (128, 128), (160, 160), (224, 224)]),
        ([(160, 213)] * 8 + [(213, 160)] * 2, [(96, 96), (128, 128), (160, 160)]),
        ([(80, 80)], [(64, 64)]),
        ([(28, 28)], [(32, 32)]),
        ([(130, 173)], [(96, 128), (128, 160)]),
        ([(100, 150)], [(96, 128)]),
        ([(130, 70)] * 19 + [(70, 130)], [(128, 64)]),
        ([(20, 300)], [(32, 288)]),
    ],
)
def test_list_input_sizes_follows_source_size_and_orientation(source_sizes, expected):
    assert backbones.list_input_sizes(source_sizes) == expected


@pytest.mark.parametrize(
    ("source_size", "size", "expected"),
    [
        ((300, 400), SMALL, ResizeAndCrop(96, SMALL)),
        ((300, 900), SMALL, ResizeAndCrop(SMALL, None)),
        ((300, 400), ImageSize(96, 128), ResizeAndCrop((96, 128), None)),
    ],
)
def test_choose_preprocessing_crops_only_nearly_square_images(source_size, size, expected):
    assert backbones.choose_preprocessing([source_size], size) == expected


def test_choose_preprocessing_does_not_amplify_linf_perturbation():
    rng = np.random.default_rng(0)
    image = rng.integers(4, 252, (213, 320, 3))
    perturbation = rng.choice([-4, 4], (22, 32, 3)).repeat(10, 0).repeat(10, 1)[:213]
    preprocessing = backbones.choose_preprocessing([(213, 320)], SMALL)
    clean, perturbed = (
        read_image(Image.fromarray(pixels.astype(np.uint8)), ImageShape(3, *SMALL), preprocessing).astype(int)
        for pixels in (image, image + perturbation)
    )
    assert np.abs(perturbed - clean).max() == 4


@pytest.mark.parametrize(
    ("relative_budgets", "expected_feasible"),
    [
        ({ATTO: 0.1}, [(ATTO, SMALL)]),
        ({ATTO: 1.1}, [(ATTO, SMALL)]),
        ({ATTO: 2, FEMTO: 0.9}, [(ATTO, SMALL)]),  # slower than extrapolated
        ({ATTO: 3, FEMTO: 2.5}, [(ATTO, SMALL), (FEMTO, SMALL), (ATTO, LARGE)]),
        ({ATTO: 6, FEMTO: 5, TINY: 1.1}, [(ATTO, SMALL), (FEMTO, SMALL), (ATTO, LARGE), (FEMTO, LARGE), (TINY, SMALL)]),
        ({ATTO: None, FEMTO: None, TINY: 0.1}, [(TINY, SMALL)]),
        ({ATTO: 1.5, FEMTO: None}, [(ATTO, SMALL)]),
    ],
)
def test_estimate_image_budgets_measures_only_plausible_backbones(relative_budgets, expected_feasible):
    measured = []

    def measure_image_budget(candidate):
        measured.append(candidate)
        relative_budget = relative_budgets[candidate.backbone]
        return relative_budget and relative_budget * REQUIRED_COUNT

    image_budgets = backbones.estimate_image_budgets([SMALL, LARGE], REQUIRED_COUNT, measure_image_budget)
    assert measured == [(backbone, SMALL) for backbone in relative_budgets]
    assert backbones.list_feasible_candidates(image_budgets, REQUIRED_COUNT) == expected_feasible


def test_list_feasible_candidates_skips_intermediate_sizes():
    candidates = [Candidate(ATTO, ImageSize(side, side)) for side in (96, 128, 160, 224)]
    image_budgets = dict(zip(candidates, (40, 30, 20, 10), strict=True))
    assert backbones.list_feasible_candidates(image_budgets, 20) == [candidates[0], candidates[2]]


@pytest.mark.parametrize(("dataset_size", "expected"), [(50, 5000), (1000, 12_000), (10**6, 30_000)])
def test_compute_required_image_count_grows_with_dataset_within_limits(dataset_size, expected):
    assert backbones.compute_required_image_count(dataset_size) == expected


@pytest.mark.parametrize(
    ("correct_counts", "expected"),
    [((90, 90, 90), ATTO), ((90, 95, 93), ATTO), ((80, 92, 95), FEMTO), ((80, 80, 95), TINY)],
)
def test_choose_candidate_takes_cheapest_of_statistical_tie(correct_counts, expected):
    masks = {
        Candidate(backbone, SMALL): np.arange(100) < count
        for backbone, count in zip(BACKBONES, correct_counts, strict=True)
    }
    assert backbones.choose_candidate(masks).backbone == expected
