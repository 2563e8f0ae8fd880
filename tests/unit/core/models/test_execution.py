"""Padding of batches to a few sizes."""

import torch

from hoplite_core.models.execution import pad_to_bucket_size


def test_pad_to_bucket_size_preserves_outputs_and_gradients():
    batch_sizes = set()

    def square_values(batch):
        batch_sizes.add(len(batch))
        return batch**2

    for count in range(1, 41):
        values = torch.arange(1.0, count + 1, requires_grad=True)
        outputs = pad_to_bucket_size(square_values)(values)
        assert outputs.equal(values**2)
        assert torch.autograd.grad(outputs.sum(), values)[0].equal(2 * values)
    assert batch_sizes == {*range(1, 9), 10, 12, 14, 16, 20, 24, 28, 32, 40}
