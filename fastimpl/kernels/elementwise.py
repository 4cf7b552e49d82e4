"""Copies, casts, sums and fills, for any strides."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.groups import Tables
from fastimpl.kernels.pack import BYTE_CODE, DTYPE_CODES, ceil_div

_THREADS, _RUN_SIZE, _MAX_DIMS = 256, 8, 6  # as in elementwise.cu
_LAYOUT = struct.Struct(f"{3 * (1 + _MAX_DIMS)}qq4i")

_COPY = pack.kernel("elementwise.cu", "copy_strided<>")
_COPY_MANY = pack.kernel("elementwise.cu", "copy_many<>")


class _Dim(NamedTuple):
    size: int
    dst_stride: int  # in bytes
    src_stride: int


def variants() -> pack.Variants:
    return pack.portable([_COPY, _COPY_MANY])


def copy(dst: Tensor, src: Tensor, add: bool = False) -> None:
    """`dst = src` or `dst += src`, for one shape. Only fp32, bf16 and fp16 can be cast or added."""
    if dst.shape != src.shape:
        raise ValueError(f"cannot copy shape {tuple(src.shape)} into shape {tuple(dst.shape)}")
    if (add or dst.dtype != src.dtype) and not (dst.dtype in DTYPE_CODES and src.dtype in DTYPE_CODES):
        raise TypeError(f"cannot {'add' if add else 'cast'} {src.dtype} to {dst.dtype}")
    _launch(dst, src, 0.0, add)


def converted(src: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A new contiguous tensor with `src`'s values."""
    dst = torch.empty(src.shape, dtype=dtype or src.dtype, device=src.device)
    copy(dst, src)
    return dst


def fill(dst: Tensor, value: float = 0.0) -> None:
    if value != 0 and dst.dtype not in DTYPE_CODES:
        raise TypeError(f"a tensor of {dst.dtype} can be filled only with zeros")
    _launch(dst, None, float(value), False)


def copy_many(dsts: Sequence[Tensor], srcs: Sequence[Tensor], add: bool = False) -> None:
    """`copy` for each pair of contiguous float tensors, in one launch for each time that a dst occurs."""
    if not dsts:
        return
    pairs: list[tuple[Tensor, Tensor]] = []
    later: list[tuple[Tensor, Tensor]] = []
    seen = set()
    for dst, src in zip(dsts, srcs, strict=True):
        if dst.numel():
            address = dst.data_ptr()
            (later if address in seen else pairs).append((dst, src))
            seen.add(address)
    if pairs:
        shapes = [
            16 * dst.numel() + 4 * DTYPE_CODES[dst.dtype] + DTYPE_CODES[src.dtype] for dst, src in pairs
        ]
        blocks_per_tensor = ceil_div(sum(shapes) // 16, len(pairs) * _THREADS * _RUN_SIZE)
        tables = Tables(dsts[0].device)
        to, source = zip(*pairs, strict=True)
        args = (tables.pointers(to), tables.pointers(source), tables.values(shapes), blocks_per_tensor, add)
        _COPY_MANY(len(pairs) * blocks_per_tensor, _THREADS, args, buffers=tables.buffers)
    copy_many([dst for dst, _ in later], [src for _, src in later], add)


def _launch(dst: Tensor, src: Tensor | None, value: float, add: bool) -> None:
    other = dst if src is None else src
    in_words = dst.dtype not in DTYPE_CODES and (dst.data_ptr() | other.data_ptr()) % 4 == 0
    plan = _plan(dst.shape, dst.stride(), other.stride(), dst.dtype, other.dtype, in_words)
    if plan is None:
        for index in range(len(dst)):
            _launch(dst[index], None if src is None else src[index], value, add)
    else:
        _COPY(plan[0], _THREADS, (dst, src, plan[1], value, add))


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size,
    dst_strides: tuple[int, ...],
    src_strides: tuple[int, ...],
    dst_dtype: torch.dtype,
    src_dtype: torch.dtype,
    in_words: bool,
) -> tuple[int, bytes] | None:
    """The grid and the kernel's `Layout`, or None if there are too many dimensions that do not merge."""
    dims = [
        _Dim(size, dst_stride * dst_dtype.itemsize, src_stride * src_dtype.itemsize)
        for size, dst_stride, src_stride in zip(shape, dst_strides, src_strides, strict=True)
    ]
    if dst_dtype in DTYPE_CODES:
        codes = DTYPE_CODES[dst_dtype], DTYPE_CODES[src_dtype]
        inner, *outer = _merged(dims)
    else:  # moved as bytes, or as words where they allow it: a move keeps every bit of an fp32
        codes = BYTE_CODE, BYTE_CODE
        inner, *outer = _merged([_Dim(dst_dtype.itemsize, 1, 1), *dims])
        lengths = [inner.size, *(stride for dim in outer for stride in dim[1:])]
        if in_words and inner[1:] == (1, 1) and all(length % 4 == 0 for length in lengths):
            codes = DTYPE_CODES[torch.float32], DTYPE_CODES[torch.float32]
            inner = _Dim(inner.size // 4, 4, 4)
    if len(outer) >= _MAX_DIMS:
        return None
    # Runs follow dst's fastest dimension and neighbouring threads src's, so a transpose reads whole sectors.
    along_runs = _Dim(
        ceil_div(inner.size, _RUN_SIZE), _RUN_SIZE * inner.dst_stride, _RUN_SIZE * inner.src_stride
    )
    faster = [dim for dim in outer if 0 < dim.src_stride < inner.src_stride]
    outer = [
        *sorted(faster, key=lambda dim: dim.src_stride),
        along_runs,
        *(d for d in outer if d not in faster),
    ]
    runs = math.prod(dim.size for dim in outer)
    words = [word for dim in (inner, *outer) for word in dim] + [0] * 3 * (_MAX_DIMS - len(outer))
    return ceil_div(runs, _THREADS), _LAYOUT.pack(*words, runs, len(outer), len(faster), *codes)


def _merged(dims: list[_Dim]) -> list[_Dim]:
    """In dst's order, fastest first, with neighbours joined wherever both tensors allow it."""
    merged: list[_Dim] = []
    for dim in sorted((dim for dim in dims if dim.size != 1), key=lambda dim: dim.dst_stride):
        last = merged[-1] if merged else None
        if last and dim[1:] == (last.size * last.dst_stride, last.size * last.src_stride):
            merged[-1] = last._replace(size=last.size * dim.size)
        else:
            merged.append(dim)
    return merged or [_Dim(1, 0, 0)]
