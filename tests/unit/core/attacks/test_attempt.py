"""The tracker of each image's best candidate."""

import torch

from hoplite_core.attacks.attempt import BestAdversarialTracker, Goal


def make_constant_images(*values):
    return torch.tensor(values).view(-1, 1, 1, 1)


def test_drop_successful_filters_state_and_preserves_results():
    tracker = BestAdversarialTracker(make_constant_images(0.0, 0.0, 0.0))
    images = make_constant_images(1.0, 2.0, 3.0)
    tracker.update(images, torch.tensor([0.5, -1, 0]))
    images, goal = tracker.drop_successful(images, Goal(torch.tensor([7, 8, 9])))
    assert images.flatten().tolist() == [1, 3]
    assert goal.labels.tolist() == [7, 9]
    assert not tracker.is_finished

    tracker.update(images + 10, torch.tensor([0.75, -2]))
    assert tracker.best.images.flatten().tolist() == [1, 2, 13]
    assert tracker.best.margins.tolist() == [0.5, -1, -2]


def test_drop_successful_without_success_copies_nothing():
    images = make_constant_images(1.0)
    tracker = BestAdversarialTracker(images)
    tracker.update(images, torch.tensor([1.0]))
    assert tracker.drop_successful(images)[0] is images
