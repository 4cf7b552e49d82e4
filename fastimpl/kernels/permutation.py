"""Moves rows between tokens and permuted rows, along a row map. Rows need a last stride of 1."""

import struct

import torch
from torch import Tensor

from fastimpl.kernels import elementwise, pack
from fastimpl.kernels.pack import DTYPE_CODES, PACK_BYTES, ceil_div
from fastimpl.runtime import Kernel

_MOST_THREADS, _PACKS_PER_TURN = 256, 4  # as in permutation.cu

_pack_map = struct.Struct("Q5i4x").pack
_pack_carried = struct.Struct("QQqqqq").pack
_pack_weights = struct.Struct("Qqqi4x").pack
_NOTHING_CARRIED, _NO_WEIGHTS = _pack_carried(0, 0, 0, 0, 0, 0), _pack_weights(0, 0, 0, 0)

_SCATTER = pack.kernel("permutation.cu", "scatter_rows<>")
_GATHER = pack.kernel_per_dtype("permutation.cu", "gather_rows<{}>")
_SCATTER_WEIGHTED = pack.kernel_per_dtype("permutation.cu", "scatter_weighted<{}>")


def variants() -> pack.Variants:
    return pack.portable([_SCATTER, *_GATHER.values(), *_SCATTER_WEIGHTED.values()])


def scatter(
    tokens: Tensor, row_map: Tensor, rows: int, by_slot: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Copies each token into its rows, and `by_slot` [tokens, slots] into a value for each row."""
    permuted = tokens.new_empty((rows, tokens.shape[1]))
    by_row = None if by_slot is None else by_slot.new_empty(rows)
    if len(tokens) == 0:
        _zero(permuted, by_row)
    elif rows:
        source, target = _as(tokens, torch.bfloat16), _as(permuted, torch.bfloat16)
        args = (_map(row_map, target, source), source, source.stride(0), target, _carried(by_slot, by_row))
        _launch(_SCATTER, row_map, source, args, by_slot, by_row)
    return permuted, by_row


def gather(
    permuted: Tensor, row_map: Tensor, weights: Tensor | None = None, by_row: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Adds each token's rows, times `weights` [tokens, slots], and puts `by_row` back into the slots.

    A dtype that the kernels cannot add is only moved, so its map must have one slot.
    """
    shape = len(row_map) - 1, row_map.shape[1]
    tokens = permuted.new_empty((shape[0], permuted.shape[1]))
    by_slot = None if by_row is None else by_row.new_empty(shape)
    dtype = permuted.dtype if permuted.dtype in DTYPE_CODES else torch.bfloat16
    source, target = _as(permuted, dtype), _as(tokens, dtype)
    described, carried = _map(row_map, source, target), _carried(by_slot, by_row)
    args = (described, source, source.stride(0), _weights(weights), target, carried)
    _launch(_GATHER[dtype], row_map, source, args, weights, by_slot, by_row)
    return tokens, by_slot


def gather_backward(
    dy: Tensor, row_map: Tensor, rows: int, weights: Tensor, permuted: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradient of a weighted gather's rows and, if it is given those rows, that of its weights."""
    d_permuted = dy.new_empty((rows, dy.shape[1]))
    d_weights = None if permuted is None else weights.new_empty(weights.shape)
    if len(dy) == 0:
        _zero(d_permuted)
        return d_permuted, d_weights
    described = _map(row_map, d_permuted, dy, dy if permuted is None else permuted)
    stride = 0 if permuted is None else permuted.stride(0)
    args = (described, dy, dy.stride(0), permuted, stride, _weights(weights), d_permuted, d_weights)
    _launch(_SCATTER_WEIGHTED[dy.dtype], row_map, dy, args, weights, sums_per_warp=True)
    return d_permuted, d_weights


def _launch(
    kernel: Kernel,
    row_map: Tensor,
    rows: Tensor,
    args: tuple[object, ...],
    *pointed_to: Tensor | None,
    sums_per_warp: bool = False,
) -> None:
    """The block's size follows from the width alone: the fewest turns, and then the fewest idle threads."""
    warp_turns = max(ceil_div(rows.shape[1] * rows.itemsize, 32 * _PACKS_PER_TURN * PACK_BYTES), 1)
    warps = ceil_div(warp_turns, ceil_div(warp_turns, _MOST_THREADS // 32))
    shared = 4 * row_map.shape[1] * (3 + (warps if sums_per_warp else 0))
    buffers = [row_map, *(tensor for tensor in pointed_to if tensor is not None)]
    kernel(len(row_map) - 1, 32 * warps, args, shared, buffers)


def _as(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes. torch cannot view a tensor with no elements as a dtype of another size."""
    if rows.numel() == 0:
        return rows.new_empty((len(rows), rows.shape[1] * rows.itemsize // dtype.itemsize), dtype=dtype)
    return rows.detach().as_strided(rows.shape, (rows.stride(0), 1)).view(dtype)


def _zero(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            elementwise.fill(tensor)


def _map(row_map: Tensor, permuted: Tensor, *others: Tensor) -> bytes:
    rows, width = permuted.shape
    offsets = width * permuted.itemsize
    for tensor in (permuted, *others):
        offsets |= tensor.data_ptr() | tensor.stride(0) * tensor.itemsize
    aligned = offsets % PACK_BYTES == 0
    return _pack_map(row_map.data_ptr(), len(row_map) - 1, row_map.shape[1], rows, width, aligned)


def _carried(by_slot: Tensor | None, by_row: Tensor | None) -> bytes:
    if by_slot is None or by_row is None:
        return _NOTHING_CARRIED
    size = by_slot.itemsize
    strides = (stride * size for stride in (*by_slot.stride(), by_row.stride(0)))
    return _pack_carried(by_slot.data_ptr(), by_row.data_ptr(), *strides, size)


def _weights(weights: Tensor | None) -> bytes:
    if weights is None:
        return _NO_WEIGHTS
    return _pack_weights(weights.data_ptr(), *weights.stride(), DTYPE_CODES[weights.dtype])
