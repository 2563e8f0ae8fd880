"""Muon (Jordan et al. 2024): Nesterov momentum with orthogonalized updates.

`torch.optim.Muon` rejects convolution kernels and computes in bfloat16, which many CPUs only emulate.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, filterfalse, islice

import torch
from torch import Tensor

ADAM_LR_RATIO = 0.1
"""Adam's learning rate, for the last layer and the biases, relative to Muon's."""

RELATIVE_ADAM_LR_RATIO = 0.3
"""Adam's absolute learning rate, relative to that of `RelativeMuon`."""

# Without this offset, the momentum of a dead unit decays to denormal numbers, which are very slow on some CPUs.
_DENORMAL_GUARD = 1e-24
_NEWTON_SCHULZ_STEPS = 4
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_BLOCK_SIZE = 64


class Muon(torch.optim.Optimizer):
    """The Muon optimizer with decoupled weight decay. `lr` is a tensor, so that a CUDA graph can replay a step."""

    def __init__(self, parameters: Iterable[Tensor], *, lr: Tensor, weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Apply weight decay and one orthogonalized Nesterov momentum update to each parameter."""
        (group,) = self.param_groups
        parameters = group["params"]
        gradients = [parameter.grad for parameter in parameters]
        momentum_buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_lerp_(momentum_buffers, gradients, 1 - group["momentum"])
        torch._foreach_add_(momentum_buffers, _DENORMAL_GUARD)
        directions = torch._foreach_lerp(gradients, momentum_buffers, group["momentum"])
        updates = self._compute_updates(list(map(_flatten_to_matrix, directions)), group["lr"])
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        for parameter, update in zip(parameters, updates, strict=True):
            view = _move_channels_last(parameter)
            view.sub_(update.view_as(view))

    def _compute_updates(self, directions: Sequence[Tensor], lr: Tensor) -> list[Tensor]:
        return orthogonalize_matrices(directions, lr)


class RelativeMuon(Muon):
    """Muon for pretrained weights, where `lr` is the size of a step relative to the weights that it changes.

    The scale of pretrained weights varies tenfold between models, layers and rows. Each matrix is orthogonalized in
    blocks, so the cost is linear in the parameter count; whole matrices would cost more than a small batch does.
    """

    def _compute_updates(self, directions: Sequence[Tensor], lr: Tensor) -> list[Tensor]:
        short_dimensions = [int(len(direction) > direction.shape[1]) for direction in directions]
        blocks = [
            direction.split(_BLOCK_SIZE, dimension)
            for direction, dimension in zip(directions, short_dimensions, strict=True)
        ]
        orthogonal_blocks = iter(orthogonalize_matrices(list(chain.from_iterable(blocks)), lr))
        updates = []
        parameters = self.param_groups[0]["params"]
        for parameter, matrix_blocks, dimension in zip(parameters, blocks, short_dimensions, strict=True):
            update = torch.cat(list(islice(orthogonal_blocks, len(matrix_blocks))), dimension)
            row_norms = _flatten_to_matrix(parameter).norm(dim=1, keepdim=True)
            # Averaging with the other rows lets a row of zeros move. The root turns norms into a ratio of RMS values.
            row_scales = (row_norms + row_norms.mean()) / 2 * math.sqrt(max(update.shape) / update.shape[1])
            updates.append(update.mul_(row_scales))
        return updates


def split_muon_parameters(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Split `parameters` into Muon parameters (every matrix or kernel but the last) and Adam parameters."""
    muon_parameters = [parameter for parameter in parameters if parameter.ndim > 1][:-1]
    muon_ids = set(map(id, muon_parameters))
    return muon_parameters, [parameter for parameter in parameters if id(parameter) not in muon_ids]


def split_relative_muon_parameters(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Split a pretrained model's `parameters` into its dense matrices and kernels, and Adam parameters.

    Adam gets the vectors, the depthwise kernels and the position embeddings.
    """

    def is_dense(parameter: Tensor) -> bool:
        return parameter.ndim > 1 and min(parameter.shape[:2]) > 1

    return list(filter(is_dense, parameters)), list(filterfalse(is_dense, parameters))


def orthogonalize_matrices(matrices: Sequence[Tensor], scale: Tensor | float = 1.0) -> list[Tensor]:
    """Return `matrices` with all singular values approximately equal to `scale`, by Newton-Schulz iteration.

    The iteration runs on the small Gram matrices, batched by size, so each input matrix is multiplied only once.
    """
    wide_matrices = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    results = list(matrices)
    for row_count in {len(matrix) for matrix in wide_matrices}:
        indices = [index for index, matrix in enumerate(wide_matrices) if len(matrix) == row_count]
        grams = torch.stack([wide_matrices[index] @ wide_matrices[index].T for index in indices])
        for index, inverse_sqrt in zip(indices, _approximate_inverse_sqrt(grams) * scale, strict=True):
            matrix = matrices[index]
            results[index] = inverse_sqrt @ matrix if wide_matrices[index] is matrix else matrix @ inverse_sqrt.T
    return results


def _approximate_inverse_sqrt(grams: Tensor) -> Tensor:
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    grams = grams / squared_norms
    product = None
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(grams, grams, grams, beta=linear, alpha=quadratic)
        factor.diagonal(dim1=1, dim2=2).add_(constant)
        product = factor if product is None else factor @ product
        if step < _NEWTON_SCHULZ_STEPS - 1:
            grams = factor @ grams @ factor
    assert product is not None
    return product * squared_norms.rsqrt()


def _flatten_to_matrix(parameter: Tensor) -> Tensor:
    return _move_channels_last(parameter).flatten(1)


def _move_channels_last(parameter: Tensor) -> Tensor:
    """Return a view of `parameter` with dimension 1 last, so that a channels-last kernel flattens without a copy."""
    return parameter.movedim(1, -1)
