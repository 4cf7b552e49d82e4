"""Rotary position embeddings, on tensors that are seen as [batch, token, head, column] with any strides."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.pack import PACK_BYTES, ceil_div, round_up

MAX_ROTATED = 4096  # columns, whose sines and cosines are in shared memory

_MOST_THREADS = 256  # as in rope.cu
_STRIDED, _ROTATION = struct.Struct("Q4q"), struct.Struct("3Qq9i4x")

_ROTATE = {
    packs: pack.kernel_per_dtype("rope.cu", f"rotate<{{}}, {str(packs).lower()}>") for packs in (False, True)
}
_SUM_ANGLE_GRADIENTS = pack.kernel_per_dtype("rope.cu", "sum_angle_gradients<{}>")
_WRITE_ANGLES = pack.kernel("rope.cu", "write_angles<>")


def variants() -> pack.Variants:
    per_dtype = [*_ROTATE.values(), _SUM_ANGLE_GRADIENTS]
    return pack.portable([*(kernel for kernels in per_dtype for kernel in kernels.values()), _WRITE_ANGLES])


class Rotation(NamedTuple):
    """Which angles each token has. All tensors are contiguous, and none is read back."""

    angles: Tensor  # fp32 [position, rotated column]
    offsets: Tensor | None = None  # int32 running totals, for packed sequences in a batch of one
    starts: Tensor | None = None  # int32 or int64: each sequence's first position
    interleaved: bool = False
    rank: int = 0  # This one of `ranks` holds chunks rank and 2 * ranks - 1 - rank of each sequence.
    ranks: int = 1

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.angles, self.offsets, self.starts) if tensor is not None]

    def packed(self, x: Tensor) -> bytes:
        batch, tokens, heads, width = x.shape
        positions, rotated = self.angles.shape
        pointers = (
            0 if tensor is None else tensor.data_ptr() for tensor in (self.angles, self.offsets, self.starts)
        )
        long_starts = self.starts is not None and self.starts.dtype is torch.int64
        sizes = (batch if self.offsets is None else len(self.offsets) - 1, tokens, heads, width, rotated)
        return _ROTATION.pack(
            *pointers, positions, long_starts, *sizes, self.interleaved, self.rank, self.ranks
        )


def _strided(x: Tensor) -> bytes:
    return _STRIDED.pack(x.data_ptr(), *x.stride())


def rotate(x: Tensor, y: Tensor, rotation: Rotation, transposed: bool = False) -> None:
    """Writes `y`. The transposed rotation takes the output's gradient to the input's."""
    batch, tokens, heads, width = x.shape
    rotated = rotation.angles.shape[1]
    lengths = (width, rotated // 2, *x.stride()[:3], *y.stride()[:3])
    in_packs = (
        x.stride(3) == y.stride(3) == 1
        and (x.data_ptr() | y.data_ptr()) % PACK_BYTES == 0
        and all(length * x.itemsize % PACK_BYTES == 0 for length in lengths)
    )
    items = heads * ceil_div(width, 2 * PACK_BYTES // x.itemsize if in_packs else 2)
    args = (rotation.packed(x), _strided(x), _strided(y), transposed)
    threads = min(round_up(items, 32), _MOST_THREADS)
    _ROTATE[in_packs][x.dtype](
        batch * tokens if items else 0, threads, args, 8 * rotated, [x, y, *rotation.tensors]
    )


def angles_gradient(x: Tensor, dy: Tensor, rotation: Rotation) -> Tensor:
    dangles = torch.empty_like(rotation.angles)
    positions, rotated = dangles.shape
    args = (rotation.packed(x), _strided(x), _strided(dy), dangles)
    threads = min(round_up(rotated, 32), _MOST_THREADS)
    _SUM_ANGLE_GRADIENTS[x.dtype](positions, threads, args, 0, [x, dy, *rotation.tensors])
    return dangles


def angles(frequencies: Tensor, first: int, count: int, compression: float, interleaved: bool) -> Tensor:
    """Of `count` positions from `first` on, as [position, 1, 1, column], for contiguous fp32 frequencies."""
    pairs = len(frequencies)
    table = frequencies.new_empty((count, 1, 1, 2 * pairs))
    args = (table, frequencies, table.numel(), pairs, first, float(compression), interleaved)
    _WRITE_ANGLES(ceil_div(table.numel(), _MOST_THREADS), _MOST_THREADS, args)
    return table
