"""Launches statistics.cu. Tensors are [batch, token, head, width]; statistics are [batch, head, token]."""

import struct

import torch
from torch import Tensor

from fastimpl.kernels.attention.problem import heads_struct, kernel
from fastimpl.kernels.pack import DTYPE_CODES, ELEMENTS, ceil_div, round_up
from fastimpl.runtime import Kernel

_THREADS, _ROW_LANES = 256, 8  # as in statistics.cu
_SHAPE = struct.Struct("4i")

_SUM_ROWS = {dtype: kernel("statistics", f"sum_rows<{element}>") for dtype, element in ELEMENTS.items()}
_SUM_SINKS = kernel("statistics", "sum_sinks<>")
_MAX_ROWS = kernel("statistics", "max_rows<>")
_MERGE = kernel("statistics", "merge_parts<>")
KERNELS = [*_SUM_ROWS.values(), _SUM_SINKS, _MAX_ROWS, _MERGE]


def row_sums(out: Tensor, dout: Tensor, lse: Tensor) -> Tensor:
    """rowsum(dO * O), and 0 for the rows that saw nothing, whatever `dout` holds there."""
    delta = torch.empty_like(lse)
    _over_rows(_SUM_ROWS[out.dtype], delta, lse, out, dout)
    return delta


def sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    batch, heads, tokens = lse.shape
    dsinks = torch.empty_like(sinks)
    _SUM_SINKS(heads, _THREADS, (dsinks, sinks, lse, delta, _SHAPE.pack(batch, tokens, heads, 0)))
    return dsinks


def largest_scores(row_maxima: Tensor, dtype: torch.dtype) -> Tensor:
    """One for each head."""
    batch, heads, tokens = row_maxima.shape
    largest = row_maxima.new_empty(heads, dtype=dtype)
    _MAX_ROWS(
        heads, _THREADS, (largest, DTYPE_CODES[dtype], row_maxima, _SHAPE.pack(batch, tokens, heads, 0))
    )
    return largest


def merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Makes `out` and `lse` those of the attention over their keys and over the part's. All are fp32."""
    _over_rows(_MERGE, lse, part_lse, out, part)


def _over_rows(launch: Kernel, written: Tensor, read: Tensor, first: Tensor, second: Tensor) -> None:
    batch, tokens, heads, _ = first.shape
    threads = min(round_up(max(tokens, 1) * _ROW_LANES, 32), _THREADS)
    args = (written, read, heads_struct(first), heads_struct(second), _SHAPE.pack(*first.shape))
    launch(batch * heads * ceil_div(tokens, threads // _ROW_LANES), threads, args, 0, (first, second))
