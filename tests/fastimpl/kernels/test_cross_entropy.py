"""Rows of several turns and pieces, and the joining of shards."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastimpl.kernels import cross_entropy
from fastimpl.kernels.cross_entropy import Options, Problem
from tests.fastimpl.kernels.matrices import assert_same_bits, normal

pytestmark = pytest.mark.usefixtures("dirty_memory")


def passes(shards, targets, smoothing):
    """The losses that the last rank finds, and all ranks' gradients side by side."""
    problems = [
        Problem(x, targets, Options(smoothing, -100, rank, len(shards))) for rank, x in enumerate(shards)
    ]
    summaries, gradients = torch.cat([cross_entropy.summarize(problem) for problem in problems]), []
    for problem in problems:
        losses, stats = cross_entropy.finish(problem, summaries)
        gradients.append(cross_entropy.gradient(problem, stats, stats.new_ones(len(stats))))
    return losses.cpu(), torch.cat(gradients, 2).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("ranks", "smoothing"), [(1, 0.1), (3, 0.1), (3, 0)])
def test_shards_of_wide_rows_are_right_and_alignment_changes_no_bit(device, dtype, ranks, smoothing):
    x, targets = 3 * normal(2, 25008, dtype=dtype)[None] + 300, torch.tensor([25007, 9000])
    if not smoothing:
        x[0, 0, :20000] = -math.inf
    losses, gradient = passes(x.to(device).chunk(ranks, 2), targets.to(device), smoothing)
    exact = x.double().requires_grad_()
    expected = F.cross_entropy(exact[0], targets, reduction="none", label_smoothing=smoothing)
    expected.sum().backward()
    torch.testing.assert_close((losses[0], gradient), (expected.float(), exact.grad.to(dtype)))
    shifted = torch.cat([x[..., :1], x], 2).to(device)[..., 1:]
    unaligned = passes(shifted.chunk(ranks, 2), targets.to(device), smoothing)
    assert_same_bits(unaligned[0], losses)
    assert_same_bits(unaligned[1], gradient)


def test_shards_of_unequal_width_give_nan(device):
    shards = torch.ones(1, 2, 17, device=device).chunk(2, 2)
    assert all(each.isnan().all() for each in passes(shards, torch.tensor([0, 1], device=device), 0))
