"""Inputs and comparisons for the tests of the memory-bound kernels."""

import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
ROUNDOFF = 2.0**-24  # fp32's


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def integers(*shape, dtype=torch.float32, seed=0):
    """Small enough for every sum of them to be exact in fp32."""
    return torch.randint(-100, 101, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def misaligned(tensor, device):
    """The same values, one element into rows of an odd stride, with NaN in the gaps."""
    width = tensor.shape[-1]
    parent = torch.full((*tensor.shape[:-1], (width + 2) | 1), torch.nan, dtype=tensor.dtype, device=device)
    return parent[..., 1 : 1 + width].copy_(tensor)


def assert_same_bits(actual, expected):
    """Any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.cpu(), expected.cpu()
    as_integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    same = actual.view(as_integers) == expected.view(as_integers)
    if actual.dtype in FLOATS:
        same |= actual.isnan() & expected.isnan()
    assert same.all(), f"{(~same).sum()} elements differ, the first at {(~same).nonzero()[0].tolist()}"


def assert_rounds_from(actual, exact, bound):
    """`actual` is the rounding of some value within `bound` of `exact`. NaN fails."""
    assert actual.shape == exact.shape
    actual = actual.cpu()
    inside = ((exact - bound).to(actual.dtype) <= actual) & (actual <= (exact + bound).to(actual.dtype))
    assert inside.all(), (
        f"{(~inside).sum()} elements are outside, the first at {(~inside).nonzero()[0].tolist()}"
    )
