"""Checks the tensors of a GEMM and packs them as the `Problem` of problem.cuh."""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels.groups import MAX_ROWS, NO_POINTERS, PerGroup, Splits, Tables, extent, pack_per_group

TILE_M = 128
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_pack_sizes = struct.Struct("qqiiih??").pack


class Layout(enum.IntEnum):
    FPROP = 0
    DGRAD = 1
    WGRAD = 2


class Store(enum.IntEnum):
    """What a weight gradient does to its destination. Only ADD reads it.

    FRESH is for new memory and OVERWRITE for a `main_grad`. They differ only when device splits turn out to
    be bad: FRESH then writes NaN, while OVERWRITE, like ADD, writes nothing.
    """

    SKIP = 0
    FRESH = 1
    OVERWRITE = 2
    ADD = 3


class Matrices(NamedTuple):
    """An operand: one matrix, or one of the same shape and strides for each group."""

    lowest: Tensor  # The one at the lowest address.
    rows: int
    cols: int
    ld: int
    span: int  # Bytes from the lowest matrix to the highest.
    aligned: bool  # Every row begins on a multiple of 16 bytes.
    pointers: bytes


class Destination(NamedTuple):
    """Each group's C, and how it is written."""

    pointers: bytes
    stores: bytes
    matrices: Matrices | None  # None if the groups differ in type or row stride.


class Problem(NamedTuple):
    layout: Layout
    a: Matrices
    b: Matrices
    c: Matrices | None
    m: int
    n: int
    k: int
    groups: int
    row_splits: Splits | None  # Where the groups cut M.
    packed: bytes
    buffers: list[Tensor]

    def row_tiles(self, tile_m: int) -> int:
        """Over all groups; an upper bound if the splits are on the device."""
        return self.row_splits.tiles(tile_m) if self.row_splits else self.groups * -(-self.m // tile_m)

    def tiles(self, tile_n: int) -> int:
        return self.row_tiles(TILE_M) * -(-self.n // tile_n)


def takes(matrix: Tensor) -> bool:
    """Whether the kernels can read this matrix, or stack of matrices, where it lies."""
    return matrix.stride(-1) == 1 or matrix.shape[-1] == 1 or matrix.numel() == 0


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"


def matrix(name: str, tensor: Tensor, tables: Tables) -> Matrices:
    """One matrix that all groups share."""
    strides = tensor.stride()
    if len(strides) != 2 or not (strides[1] == 1 or takes(tensor)) or tensor.device != tables.device:
        raise ValueError(
            f"{name} must be a matrix with contiguous rows on {tables.device}, not {describe(tensor)}"
        )
    rows, cols = tensor.shape
    if rows > MAX_ROWS or cols > MAX_ROWS:
        raise ValueError(f"{name} has shape {(rows, cols)}, and the kernels take sides up to {MAX_ROWS}")
    # A single row's stride is arbitrary, and should not choose the kernel.
    pointer, ld = tensor.data_ptr(), strides[0] if rows > 1 else -(-cols // 16) * 16
    tables.buffers.append(tensor)
    aligned = (pointer | ld * tensor.element_size()) % 16 == 0
    return Matrices(tensor, rows, cols, ld, 0, aligned, pack_per_group(0, pointer, 0))


def matrices(name: str, tensors: PerGroup, count: int, tables: Tables, checked: bool = False) -> Matrices:
    """One matrix for each of `count` groups."""
    if isinstance(tensors, Tensor):
        if tensors.dim() != 3:
            check_count(name, 1, count)
            return matrix(name, tensors, tables)
        check_count(name, len(tensors), count)
        one = matrix(name, tensors[0], tables)
        step = tensors.stride(0) * tensors.element_size() if count > 1 else 0
        aligned = one.aligned and step % 16 == 0
        return Matrices(
            tensors, one.rows, one.cols, one.ld, step * (count - 1), aligned, tables.pointers(tensors)
        )
    check_count(name, len(tensors), count)
    one = matrix(name, tensors[0], tables)
    pointers = alike_pointers(name, tensors, checked)
    tables.buffers += tensors
    low, high, lowest, bits = extent(pointers)
    aligned = one.aligned and bits % 16 == 0
    return Matrices(tensors[lowest], one.rows, one.cols, one.ld, high - low, aligned, tables.values(pointers))


def check_count(name: str, given: int, count: int) -> None:
    if given != count:
        raise ValueError(f"{name} is given for {given} groups, but there are {count}")


def alike_pointers(name: str, tensors: Sequence[Tensor], checked: bool = False) -> tuple[int, ...]:
    """The addresses of tensors that must differ in nothing else."""
    if not checked:
        _check_alike(name, tensors)
    return tuple(map(Tensor.data_ptr, tensors))


def _check_alike(name: str, tensors: Sequence[Tensor]) -> None:
    first = tensors[0]
    shape, strides, dtype, device = first.shape, first.stride(), first.dtype, first.device
    for group, tensor in enumerate(tensors):
        if (
            tensor.shape != shape
            or tensor.dtype is not dtype
            or tensor.device != device
            or (tensor.stride() != strides and not (tensor.is_contiguous() and first.is_contiguous()))
        ):
            raise ValueError(
                f"{name} is {describe(tensor)} in group {group}, but {describe(first)} in group 0"
            )


def pack_store(row_stride: int, kind: int, mode: int) -> int:
    """The `Store` struct of problem.cuh."""
    return row_stride << 8 | kind << 4 | mode


def store_word(out: Tensor, mode: int, shape: tuple[int, ...], device: torch.device) -> int:
    """The packed store of a C that must have `shape`, stacked or not."""
    kind = TYPES.get(out.dtype)
    if kind is None or out.shape != shape or out.device != device:
        raise ValueError(f"out must be fp32, bf16 or fp16 of shape {shape} on {device}, not {describe(out)}")
    if out.is_contiguous():
        return pack_store(shape[-1], kind, mode)
    extent = 1
    for stride, size in sorted(zip(out.stride(), shape, strict=True)):
        if not takes(out) or (size > 1 and stride < extent):
            raise ValueError(f"out must have contiguous rows that do not overlap, not {describe(out)}")
        extent += stride * (size - 1)
    return pack_store(out.stride(-2), kind, mode)


def strided_destination(
    first: Tensor, shape: tuple[int, int], words: list[int], tables: Tables, count: int = 1, step: int = 0
) -> Destination:
    """`count` matrices, `step` bytes apart. `words` has one store for all, or one for each."""
    tables.buffers.append(first)
    pointer, ld = first.data_ptr(), words[0] >> 8
    aligned = (pointer | step | ld * first.element_size()) % 16 == 0
    pointers = pack_per_group(0, pointer, step)
    return Destination(
        pointers, tables.values(words), Matrices(first, *shape, ld, step * (count - 1), aligned, pointers)
    )


def _biases(bias: PerGroup, count: int, n: int, tables: Tables, checked: bool) -> tuple[bytes, int]:
    if isinstance(bias, Tensor):
        check_count("bias", len(bias) if bias.dim() == 2 else 1, count)
        first = bias[0] if bias.dim() == 2 else bias
        pointers = tables.pointers(bias) if count > 1 else tables.values([bias.data_ptr()])
        tables.buffers.append(bias)
    else:
        check_count("bias", len(bias), count)
        first = bias[0]
        pointers = tables.values(alike_pointers("bias", bias, checked))
        tables.buffers += bias
    kind = TYPES.get(first.dtype)
    if kind is None or first.shape != (n,) or not first.is_contiguous() or first.device != tables.device:
        raise ValueError(
            f"bias must be {n} contiguous fp32, bf16 or fp16 values on {tables.device}, not {describe(first)}"
        )
    return pointers, kind


def count_groups(splits: Splits | None, rows: int, device: torch.device) -> int:
    if splits is None:
        return 1
    if splits.rows != rows:
        raise ValueError(f"m_splits covers {splits.rows} rows, but the input has {rows}")
    if splits.tensor is not None and splits.tensor.device != device:
        raise ValueError(f"m_splits is on {splits.tensor.device}, but the input is on {device}")
    return splits.count


def cut_m(
    layout: Layout,
    a: Matrices,
    b: Matrices,
    n: int,
    bias: PerGroup | None,
    splits: Splits | None,
    out: Tensor,
    tables: Tables,
    checked: bool = False,
) -> Problem:
    """fprop or dgrad: the groups cut the rows of A and of `out`."""
    m, k = a.rows, a.cols
    c = strided_destination(out, (m, n), [store_word(out, Store.FRESH, (m, n), tables.device)], tables)
    count = 1 if splits is None else splits.count
    biases, bias_type = (NO_POINTERS, 0) if bias is None else _biases(bias, count, n, tables, checked)
    sizes = _pack_sizes(a.ld, b.ld, m, n, k, bias_type, a.aligned, b.aligned)
    packed = b"".join((a.pointers, b.pointers, c.pointers, biases, c.stores, tables.splits(splits, m), sizes))
    return Problem(layout, a, b, c.matrices, m, n, k, count, splits, packed, tables.buffers)


class Outer(NamedTuple):
    """The two operands of a weight gradient, which is `m` x `n` and sums over `k` rows."""

    a: Matrices
    b: Matrices
    m: int
    n: int
    k: int

    def cut_k(self, splits: bytes, count: int, c: Destination, tables: Tables) -> Problem:
        """wgrad: the groups cut K, and each has its own C."""
        a, b, m, n, k = self
        sizes = _pack_sizes(a.ld, b.ld, m, n, k, 0, a.aligned, b.aligned)
        packed = b"".join((a.pointers, b.pointers, c.pointers, NO_POINTERS, c.stores, splits, sizes))
        return Problem(Layout.WGRAD, a, b, c.matrices, m, n, k, count, None, packed, tables.buffers)
