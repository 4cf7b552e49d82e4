"""The shapes and strides that a careless layer would not expect, and what fresh memory holds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

VAST = 2**31


@contextmanager
def dirty_allocator() -> Iterator[None]:
    """Makes `torch.empty` and its kin return NaN, on any device, so that unwritten memory always shows."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def leading_shape(rows: int, dims: int) -> tuple[int, ...]:
    inner = []
    for _ in range(dims - 2):
        inner.append(next((factor for factor in (2, 3, 5, 7, 11) if rows % factor == 0), 1))
        rows //= inner[-1]
    return (rows, *inner)


def strides_of(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """`uniform` is the layout of `out.sum()`'s gradient, with every stride 0."""
    *lead, width = shape
    if layout in ("broadcast", "pooled", "uniform"):
        return (*(0 for _ in lead), int(layout != "uniform"))
    if layout == "transposed" and len(lead) == 1:
        return (1, max(lead[0], 1))
    pitch = {"sliced": width + 24, "strided": 2 * width + 1}.get(layout, width)
    if layout == "vast":
        pitch = -(-(VAST // max(math.prod(lead) - 1, 1) + width) // 16) * 16
    # With more dimensions, what is transposed is the order of the leading ones, as in [batch, sequence].
    order = range(len(lead)) if layout == "transposed" else reversed(range(len(lead)))
    strides = [0] * len(lead)
    for dim in order:
        strides[dim] = pitch
        pitch *= max(lead[dim], 1)
    return (*strides, 2 if layout == "strided" else 1)
