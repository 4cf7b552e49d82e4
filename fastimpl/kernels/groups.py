"""Groups of rows and per-group pointers, packed as the structs of groups.cuh.

One tensor, or one stacked tensor, travels as a base and a stride among the kernel's arguments. A list needs
a table in device memory, which gets there in one of two ways:

- Ordinarily by a copy from pinned memory, cached by content and by stream. Parameters rarely move, so a
  training step copies only its new splits. A table is read only on the stream that wrote it, so it is
  complete when read, and the allocator cannot hand it out again before its last reader has run.
- Under CUDA graph capture by a kernel that takes the words as its arguments. A captured copy would read host
  memory again at each replay, and a cached table could be evicted while the graph still points to it.
"""

import functools
import operator
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.runtime import Kernel
from fastimpl.runtime.targets import ARCHS

PerGroup = Tensor | Sequence[Tensor]
"""One tensor for one group, one tensor stacked along a first dimension, or one tensor for each group."""

# Row numbers are 32-bit, with room to round up to a tile. Offsets in memory are 64-bit.
MAX_ROWS = 2**31 - 2**20

pack_per_group = struct.Struct("QQQ").pack
_pack_splits = struct.Struct("Qqiiihh").pack
NO_POINTERS = pack_per_group(0, 0, 0)

_WORDS_PER_WRITE = 480  # Keeps the arguments under the 4 KB that every driver takes.
_WRITE_TABLE = Kernel(Path(__file__).with_suffix(".cu"), "write_table", defines={"WORDS": _WORDS_PER_WRITE})


class Splits:
    """`rows` rows cut into consecutive groups.

    Sizes that the host can see are checked here. A tensor on `device` is held by reference and never read
    back: each kernel checks it.
    """

    __slots__ = ("_tiles", "count", "rows", "sizes", "tensor")

    def __init__(self, m_splits: Sequence[int] | Tensor, rows: int, device: torch.device) -> None:
        self.rows = rows
        self._tiles: dict[int, int] = {}  # Each launch of a step asks again.
        self.sizes: tuple[int, ...] | None = None
        self.tensor: Tensor | None = None
        if not isinstance(m_splits, Tensor):
            self.sizes = _checked_sizes(m_splits, rows)
        elif m_splits.dim() != 1 or m_splits.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"m_splits must be a 1-D int32 or int64 tensor, not {m_splits.dtype} {tuple(m_splits.shape)}"
            )
        elif m_splits.device == device:
            self.tensor = m_splits
        else:
            self.sizes = _checked_sizes(m_splits.tolist(), rows)
        self.count = len(m_splits)
        if self.count == 0:
            raise ValueError("m_splits must have at least one group")
        if self.padded_rows > MAX_ROWS:
            raise ValueError(f"m_splits covers {rows} rows, and the kernels take {MAX_ROWS} with padding")

    @property
    def padded_rows(self) -> int:
        """The length of a columnwise FP8 tensor, in which each group begins at its `padded_start`."""
        return padded_start(self.rows, self.count)

    def tiles(self, tile_rows: int) -> int:
        """How many row tiles there are if each group begins a new one; for device sizes, at most."""
        if self.sizes is None:
            return min(self.rows, (self.rows + self.count * (tile_rows - 1)) // tile_rows)
        if tile_rows not in self._tiles:
            self._tiles[tile_rows] = -sum([-size // tile_rows for size in self.sizes])
        return self._tiles[tile_rows]


def padded_start(start: int, group: int) -> int:
    return (start // 128 + group) * 128


def _checked_sizes(m_splits: Sequence[int], rows: int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, m_splits))
    except TypeError as error:
        raise ValueError(f"m_splits must hold integers: {error}") from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"m_splits must not be negative, but holds {min(sizes)}")
    if sum(sizes) != rows:
        raise ValueError(f"m_splits adds up to {sum(sizes)}, but the input has {rows} rows")
    return sizes


def one_group(rows: int) -> bytes:
    """A `Splits` struct that does not cut."""
    return _pack_splits(0, 0, 1, rows, rows, 0, 1)


def even_splits(rows: int, size: int) -> bytes:
    """A `Splits` struct for groups of `size` rows, of which the last may be shorter."""
    return _pack_splits(0, 0, -(-rows // size), rows, size, 0, 1)


class Tables:
    """Packs the structs of one launch. `buffers` holds what they point to, and must outlive the launch."""

    __slots__ = ("buffers", "device")

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: list[Tensor] = []

    def splits(self, splits: Splits | None, rows: int) -> bytes:
        """A `Splits` struct. None is one group."""
        if splits is not None and (sizes := splits.tensor) is not None:
            self.buffers.append(sizes)
            width = sizes.element_size()
            return _pack_splits(
                sizes.data_ptr(), sizes.stride(0) * width, splits.count, rows, 0, width == 8, 0
            )
        if splits is None or splits.count == 1:
            return one_group(rows)
        return _pack_splits(self._upload(splits.sizes or ()), 8, splits.count, rows, 0, 1, 1)

    def pointers(self, tensors: Tensor | Sequence[Tensor | None]) -> bytes:
        """A `PerGroup` struct. Group g of a single tensor begins at its index g; None is a null pointer."""
        if isinstance(tensors, Tensor):
            self.buffers.append(tensors)
            stride = tensors.stride(0) * tensors.element_size() if tensors.dim() else 0
            return pack_per_group(0, tensors.data_ptr(), stride)
        self.buffers += [tensor for tensor in tensors if tensor is not None]
        return self.values([0 if tensor is None else tensor.data_ptr() for tensor in tensors])

    def values(self, values: Sequence[int]) -> bytes:
        """A `PerGroup` struct of any unsigned 64-bit values."""
        values = tuple(values)
        low, high, _, _ = extent(values)
        return pack_per_group(0 if low == high else self._upload(values), low, 0)

    def _upload(self, values: tuple[int, ...]) -> int:
        device, stream = self.device, ordering_stream(self.device)
        table = _written_table(values, device) if stream is None else _copied_table(values, device, stream)
        self.buffers.append(table)
        return table.data_ptr()


class Extent(NamedTuple):
    low: int
    high: int
    index_of_low: int
    bits: int  # Those that any value has set.


@functools.lru_cache(maxsize=1024)  # Parameters rarely move.
def extent(values: tuple[int, ...]) -> Extent:
    low = min(values)
    return Extent(low, max(values), values.index(low), functools.reduce(operator.or_, values))


def ordering_stream(device: torch.device) -> int | None:
    """The stream that work on `device` now goes to, as a key for memory that is kept between launches.

    None under graph capture, when nothing may be kept: a graph runs later, on any stream.
    """
    if device.type != "cuda":
        return 0
    stream: int = torch._C._cuda_getCurrentRawStream(device.index)
    if stream == 0:  # The default stream cannot be captured, and asking takes several microseconds.
        return stream
    with torch.cuda.device(device):
        return None if torch.cuda.is_current_stream_capturing() else stream


@functools.lru_cache(maxsize=1024)
def _copied_table(values: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    table = torch.frombuffer(array("Q", values), dtype=torch.int64)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


def _written_table(values: tuple[int, ...], device: torch.device) -> Tensor:
    words = array("Q", values).tobytes()
    table = torch.empty(len(values), dtype=torch.int64, device=device)
    for first in range(0, len(table), _WORDS_PER_WRITE):
        piece = words[8 * first : 8 * (first + _WORDS_PER_WRITE)]
        padded = piece.ljust(8 * _WORDS_PER_WRITE, b"\0")
        _WRITE_TABLE((1,), (_WORDS_PER_WRITE,), (table[first:], len(piece) // 8, padded))
    return table


def variants() -> list[tuple[Kernel, tuple[str, ...]]]:
    return [(_WRITE_TABLE, ARCHS)]
