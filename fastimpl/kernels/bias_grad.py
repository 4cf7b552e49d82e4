"""Deterministic column sums: the bias gradient, and the last step of every other sum over rows."""

import torch
from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.groups import Splits, Tables
from fastimpl.kernels.pack import DTYPE_CODES, PACK_BYTES, ceil_div

# As in slab.cuh and bias_grad.cu.
SLAB_THREADS = 256
SUMMED_ROWS = 128
RING_BYTES = 4 * SLAB_THREADS * PACK_BYTES  # for each input
_PARTIAL_THREADS = 512

_SUM_BANDS = pack.kernel_per_dtype("bias_grad.cu", "sum_bands<{}>")
_SUM_PARTIALS = pack.kernel("bias_grad.cu", "sum_partials<>")


def variants() -> pack.Variants:
    return pack.portable([*_SUM_BANDS.values(), _SUM_PARTIALS])


def slabs_across(width: int, dtype: torch.dtype) -> int:
    return ceil_div(width * dtype.itemsize, 32 * PACK_BYTES)


def bias_grad(dy: Tensor, dtype: torch.dtype, splits: Splits | None = None) -> Tensor:
    """The sum of `dy`'s rows, or of each group's, rounded once. Bad splits on the device give NaN."""
    rows, width = dy.shape
    tables = Tables(dy.device)
    groups = tables.splits(splits, rows)
    out = dy.new_empty(width if splits is None else (splits.count, width), dtype=dtype)
    if splits is None and rows <= SUMMED_ROWS:
        bands, sums = 1, out
    else:
        bands = ceil_div(rows, SUMMED_ROWS) if splits is None else splits.tiles(SUMMED_ROWS)
        sums = dy.new_empty((bands, width), dtype=torch.float32)
    args = (dy, dy.stride(0), width, groups, sums, DTYPE_CODES[sums.dtype])
    _SUM_BANDS[dy.dtype](
        bands * slabs_across(width, dy.dtype), SLAB_THREADS, args, RING_BYTES, tables.buffers
    )
    if sums is not out:
        grid = (1 if splits is None else splits.count) * ceil_div(width, 32)
        last = (sums, width, groups, SUMMED_ROWS, out, None, DTYPE_CODES[dtype])
        _SUM_PARTIALS(grid, _PARTIAL_THREADS, last, 0, tables.buffers)
    return out


def sum_partials(partials: Tensor, out: Tensor, second_out: Tensor | None = None) -> None:
    """Adds the rows of a contiguous fp32 matrix. Its columns are `out`'s, then `second_out`'s."""
    bands, columns = partials.shape
    groups = Tables(out.device).splits(None, bands)
    args = (partials, out.numel(), groups, 1, out, second_out, DTYPE_CODES[out.dtype])
    _SUM_PARTIALS(ceil_div(columns, 32), _PARTIAL_THREADS, args)
