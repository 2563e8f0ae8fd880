"""Linear interpolation along one axis as a matrix product, which every runtime computes in the same way."""

import torch
from torch import Tensor


def build_resampling_matrix(input_size: int, output_size: int, start: Tensor | float, spacing: float) -> Tensor:
    """Build a matrix that resamples one axis of an image. Beyond either end, the edge pixel is repeated.

    Args:
        input_size: The number of input pixels.
        output_size: The number of output pixels.
        start: The leading edge of the first output pixel, in input pixels. A tensor gives a batch of matrices.
        spacing: The distance between output pixels, in input pixels.

    Returns:
        A tensor of shape (*start.shape, output_size, input_size).
    """
    starts = torch.as_tensor(start)[..., None]
    centres = starts + (torch.arange(output_size, device=starts.device) + 0.5) * spacing - 0.5
    distances = centres.clamp(0, input_size - 1)[..., None] - torch.arange(input_size, device=starts.device)
    return (1 - distances.abs()).clamp(min=0)
