"""The small networks that AdvGAN and the substitute attack train."""

from collections.abc import Callable

import torch
from torch import nn


def build_seeded_network[Network: nn.Module](
    build: Callable[[], Network], device: torch.device, generator: torch.Generator | None
) -> Network:
    """Call `build` and initialize the parameters from `generator`.

    The network is built on the meta device, because layer constructors would draw from the global random state.
    """
    with torch.device("meta"):
        network = build()
    for parameter in network.to_empty(device=device).parameters():
        if parameter.ndim > 1:
            nn.init.kaiming_uniform_(parameter, generator=generator)
        else:
            nn.init.zeros_(parameter)
    return network


def build_small_classifier(channel_count: int, output_count: int) -> nn.Sequential:
    """Return a CNN with two convolutions that accepts any image size."""
    return nn.Sequential(
        nn.Conv2d(channel_count, 16, 5, stride=2, padding=2),
        nn.LeakyReLU(0.1),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.LeakyReLU(0.1),
        nn.AdaptiveAvgPool2d(7),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, output_count),
    )
