"""The substitute-model attack (Papernot et al. 2017): train a model on the target's labels, and attack that model."""

import torch
from torch.nn import functional

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.auxiliary_models import build_seeded_network, build_small_classifier
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.losses import compute_loss_and_gradient, compute_margins, log_odds_loss
from hoplite_core.attacks.pgd import pgd
from hoplite_core.attacks.random_search import sample_indices
from hoplite_core.errors import UsageError
from hoplite_core.models.execution import freeze_model

_BATCH_SIZE = 64
_LEARNING_RATE = 0.002
_AUGMENTATION_STEP_SIZE = 0.1


def substitute(
    model: Classify,
    ball: Ball,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    queries: int = 32,
    steps: int = 40,
) -> Attempt:
    """Train a substitute by Jacobian-based augmentation of the attacked images, and transfer PGD examples from it.

    The model returns one-hot predictions, so the margins are 1 or -1.

    Args:
        queries: The number of queries per image. The last one tests the transferred example.
        steps: The number of training steps after each doubling of the substitute's training set.

    Raises:
        UsageError: `queries` is less than 2.
    """
    if queries < 2:
        raise UsageError(f"Attack 'substitute' needs at least 2 queries (one to train, one to test), got {queries}.")
    device = ball.centres.device
    image_count = len(ball.centres)
    train_images = ball.centres
    train_targets = model(train_images)
    network = build_seeded_network(
        lambda: build_small_classifier(train_images.shape[1], train_targets.shape[1]), device, generator
    )
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    while True:
        with torch.enable_grad():
            for _ in range(steps):
                indices = sample_indices(len(train_images), _BATCH_SIZE, device, generator)
                optimizer.zero_grad()
                functional.cross_entropy(network(train_images[indices]), train_targets[indices]).backward()
                optimizer.step()
        remaining_queries = (queries - 1) * image_count - len(train_images)
        if remaining_queries <= 0:
            break
        # Step towards the substitute's decision boundary, where the model's labels are most informative.
        source_indices = sample_indices(len(train_images), remaining_queries, device, generator)
        for indices in source_indices.split(max(image_count, _BATCH_SIZE)):
            source_goal = Goal(train_targets[indices].argmax(1))
            gradient = compute_loss_and_gradient(network, source_goal, train_images[indices], log_odds_loss).gradient
            new_images = (train_images[indices] - _AUGMENTATION_STEP_SIZE * gradient.sign()).clamp(0, 1)
            train_images = torch.cat([train_images, new_images])
            train_targets = torch.cat([train_targets, model(new_images)])
    with freeze_model(network):
        adv_images = pgd(network, ball, goal, generator=generator, stop_when_fooled=False).images
    return Attempt(adv_images, compute_margins(model, goal, adv_images))
