import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hoplite_core.optim.augmentation import Augmentation


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def measure_flipped_fraction(augmentation):
    gradients = torch.linspace(0.2, 0.5, 16).expand(200, 1, 16, 16)
    images = augmentation.augment(gradients, make_generator()).images
    return float((images[:, 0, 8, 4] > images[:, 0, 8, 11]).float().mean())


@given(
    height=st.integers(7, 20),
    width=st.integers(7, 20),
    shift=st.integers(0, 3),
    mirror=st.booleans(),
    seed=st.integers(0, 99),
)
def test_transform_perturbation_matches_image_transform_and_inverts_exactly(height, width, shift, mirror, seed):
    images = torch.rand(4, 3, height, width, generator=make_generator(seed))
    augmented = Augmentation(shift=shift, mirror=mirror).augment(images, make_generator(seed))
    restored = augmented.inverse_transform_perturbation(augmented.images)
    assert torch.equal(augmented.transform_perturbation(images), augmented.images)
    assert torch.equal(restored[..., 3:-3, 3:-3], images[..., 3:-3, 3:-3])


def test_inverse_transform_perturbation_inverts_rotation_within_one_pixel():
    rows, columns = torch.meshgrid(torch.arange(30.0), torch.arange(50.0), indexing="ij")
    coordinates = torch.stack([rows, columns]).expand(32, 2, 30, 50)
    augmented = Augmentation(shift=2, rotation=0.1, mirror=True).augment(coordinates, make_generator())
    restored = augmented.inverse_transform_perturbation(augmented.transform_perturbation(coordinates))
    assert (augmented.images - coordinates).abs().max() > 40
    assert (restored - coordinates)[..., 7:-7, 7:-7].abs().max() == 1


def test_augment_flips_no_image_without_mirror():
    augmentation = Augmentation(shift=3, rotation=0.12, mirror=False, brightness=0.4, contrast=0.4, tint=0.15)
    assert measure_flipped_fraction(augmentation) == 0


def test_augment_flips_half_of_images_with_mirror():
    assert measure_flipped_fraction(Augmentation(mirror=True)) == pytest.approx(0.5, abs=0.1)


def test_augment_crops_inside_image_and_keeps_at_least_remaining_area():
    rows, columns = torch.meshgrid(torch.arange(40.0), torch.arange(60.0), indexing="ij")
    coordinates = torch.stack([rows, columns]).expand(200, 2, 40, 60)
    cropped = Augmentation(crop=0.75).augment(coordinates, make_generator()).images
    side_fractions = (cropped[:, :, -1, -1] - cropped[:, :, 0, 0]) / torch.tensor([39, 59])
    assert side_fractions.min() == pytest.approx(0.5, abs=0.03)
    assert side_fractions.max() == pytest.approx(1, abs=0.03)
    assert (cropped[:, 0, 2:, 0] > cropped[:, 0, :-2, 0]).all()  # padding would repeat a border row
    assert cropped[:, 1, 0, 0].max() > 20
