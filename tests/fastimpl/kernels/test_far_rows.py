"""Rows that lie more than 2^32 elements apart. Only the pages that hold them are ever touched."""

import mmap

import pytest
import torch

from fastimpl.kernels import (
    activation,
    bias_grad,
    cross_entropy,
    elementwise,
    norm,
    permutation,
    quantize,
    row_map,
)
from tests.fastimpl.kernels.matrices import assert_same_bits, normal

ROWS, WIDTH, STRIDE = 10, 48, 2**29 + 8


def norm_passes(x):
    y, stats = norm.forward(x, x[0], x[1], 1e-5, False)
    return [y, *norm.backward(x, x, stats, x[0], False, False, x, True, x.dtype)]


def activation_passes(x):
    swiglu = activation.Activation("swiglu")
    return [activation.forward(x, swiglu), *activation.backward(x[:, :24], x, swiglu, x.dtype)]


def routing_passes(x):
    found, weights = row_map.of_routing(torch.eye(ROWS, dtype=torch.bool).flip(0), False, ROWS), x[:, :ROWS]
    moved = permutation.scatter(x, found, ROWS, weights), permutation.gather(x, found, weights, x[:, 0])
    return [*moved[0], *moved[1], *permutation.gather_backward(x, found, ROWS, weights, x)]


def cross_entropy_passes(x):
    problem = cross_entropy.Problem(x[None], torch.arange(ROWS))
    losses, stats = cross_entropy.finish(problem, cross_entropy.summarize(problem))
    return [losses, cross_entropy.gradient(problem, stats, losses[0])]


@pytest.mark.parametrize(
    "kernels",
    [
        norm_passes,
        activation_passes,
        routing_passes,
        cross_entropy_passes,
        lambda x: [elementwise.converted(x), elementwise.converted(x.T), bias_grad.bias_grad(x, x.dtype)],
        lambda x: [form.data for form in quantize.quantize(x, quantize.Quantizer(torch.float8_e4m3fn))],
    ],
)
def test_offsets_have_64_bits(kernels):
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        space = mmap.mmap(-1, 2 * ROWS * STRIDE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except OSError:
        pytest.skip("needs 11 GB of address space")
    near = normal(ROWS, WIDTH, dtype=torch.bfloat16)
    far = torch.frombuffer(space, dtype=near.dtype).as_strided(near.shape, (STRIDE, 1)).copy_(near)
    for actual, expected in zip(kernels(far), kernels(near), strict=True):
        assert_same_bits(actual, expected)
