"""The random search loop of the score-based attacks, and its sampling helpers."""

from collections.abc import Callable

import torch
from torch import Tensor

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.balls import Ball

Window = tuple[slice, ...]
"""An index that selects one square from every image of an NCHW tensor."""

SearchState = tuple[Tensor, ...]
"""The adversarial images, followed by any parameters that generate them. Every tensor has one entry per image."""


@torch.no_grad()
def run_random_search[BallType: Ball](
    model: Classify,
    ball: BallType,
    goal: Goal,
    state: SearchState,
    propose: Callable[[BallType, SearchState, int], SearchState],
    queries: int,
) -> Attempt:
    """Run random search from `state`, accepting each result of `propose` that does not increase the margin.

    The search stops on each image at its first success.

    Args:
        state: The initial state.
        propose: Returns a new state from the active images' ball and state, and the iteration index.
        queries: The maximum number of queries per image, including the one for the initial state.
    """
    # Accepted states never get worse, so this needs no `BestAdversarialTracker`, which would copy on every query.
    margins = goal.margin(model(state[0]))
    result = Attempt(state[0].clone(), margins.clone())
    active_indices = torch.arange(len(margins), device=margins.device)
    for iteration in range(queries - 1):
        success = margins < 0
        if success.any():
            result.images[active_indices[success]] = state[0][success]
            result.margins[active_indices[success]] = margins[success]
            remaining_indices = (~success).nonzero()[:, 0]
            active_indices = active_indices[remaining_indices]
            margins = margins[remaining_indices]
            ball = ball[remaining_indices]
            goal = goal[remaining_indices]
            state = tuple(tensor[remaining_indices] for tensor in state)
        if not len(active_indices):
            break
        proposal = propose(ball, state, iteration)
        proposal_margins = goal.margin(model(proposal[0]))
        accepted = proposal_margins <= margins  # accepting ties lets the search cross plateaus of the loss
        margins = torch.where(accepted, proposal_margins, margins)
        state = tuple(
            torch.where(accepted.view(-1, *[1] * (proposed.ndim - 1)), proposed, current)
            for proposed, current in zip(proposal, state, strict=True)
        )
    result.images[active_indices] = state[0]
    result.margins[active_indices] = margins
    return result


def compute_geometric_interpolation(start: float, end: float, progress: float) -> float:
    """Interpolate geometrically from `start` at `progress` 0 to `end` at `progress` 1."""
    return float(start * (end / start) ** progress)


def sample_windows(
    images: Tensor, count: int, initial_fraction: float, final_fraction: float, generator: torch.Generator | None
) -> list[Window]:
    """Sample `count` squares whose size decays from `initial_fraction` to `final_fraction` of the shorter image side.

    The whole batch shares each square, so that a proposal writes one slice instead of every pixel.
    """
    height, width = images.shape[2:]
    windows: list[Window] = []
    for index, (y, x) in enumerate(images.new_empty(count, 2).uniform_(generator=generator).tolist()):
        fraction = min(compute_geometric_interpolation(initial_fraction, final_fraction, index / count), 1)
        size = max(1, round(fraction * min(height, width)))
        top = int(y * (height - size + 1))
        left = int(x * (width - size + 1))
        windows.append((slice(None), slice(None), slice(top, top + size), slice(left, left + size)))
    return windows


def sample_bits(like: Tensor, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    """Sample zeros and ones with equal probability, with the dtype and device of `like`."""
    return like.new_empty(shape).bernoulli_(0.5, generator=generator)


def sample_indices(
    population_size: int, sample_size: int, device: torch.device, generator: torch.Generator | None
) -> Tensor:
    """Sample up to `sample_size` distinct indices below `population_size`."""
    return torch.randperm(population_size, generator=generator, device=device)[:sample_size]
