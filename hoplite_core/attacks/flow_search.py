"""Score-based random search over flow fields: Square Attack (Andriushchenko et al. 2020) for the spatial threat."""

import torch

from hoplite_core.attacks.attempt import Attempt, Classify, Goal
from hoplite_core.attacks.balls.structured import SpatialBall
from hoplite_core.attacks.random_search import SearchState, run_random_search, sample_windows


def flow_search(
    model: Classify,
    ball: SpatialBall,
    goal: Goal,
    *,
    generator: torch.Generator | None = None,
    queries: int = 5000,
    first_side: float = 0.4,
    last_side: float = 0.05,
) -> Attempt:
    """Set the flow in random squares to length `ball.eps`, and accept proposals that do not raise the margin.

    Args:
        queries: The maximum number of queries per image.
        first_side: The initial square size, as a fraction of the shorter image side.
        last_side: The final square size, in the same unit.
    """
    windows = sample_windows(ball.centres, queries, first_side, last_side, generator)

    def propose_flows(ball: SpatialBall, state: SearchState, iteration: int) -> SearchState:
        flows = state[1].clone()
        flows[windows[iteration]] = ball.sample_flows(1, 1, generator)
        return ball.warp(flows), flows

    flows = ball.sample_flows(1, 1, generator).repeat(1, 1, *ball.centres.shape[2:])
    return run_random_search(model, ball, goal, (ball.warp(flows), flows), propose_flows, queries)
