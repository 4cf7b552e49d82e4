"""The description of a TMA tensor map, checked against the limits of `cuTensorMapEncodeTiled`."""

import functools
import struct
from dataclasses import dataclass

import torch

__all__ = ["TensorMap"]

# The element codes of `tensormap.replace`. TMA only moves the other types, so their size is enough.
_ELEMENT_CODES = {
    torch.int32: 3,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 9,
    torch.bfloat16: 10,
}
_UNSIGNED_CODES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = (0, 32, 64, 128)
# Mirrors `struct TensorMap` in simulator/engine/tma.cpp.
_LAYOUT = struct.Struct("<Q4Q5I5I5I5I8x")


@dataclass(eq=False, slots=True)
class TensorMap:
    """A tiled view of the memory that starts at `tensor.data_ptr()`, with `tensor`'s element type.

    `dims` and `box` count elements, innermost first. `strides` are in bytes, for every dimension but the
    innermost. `swizzle` is the width of the shared-memory swizzle in bytes, or 0. Elements outside `dims`
    load as zeros and are not stored. The view may reach beyond `tensor`, as it may on a GPU; the simulator
    checks what each copy touches.
    """

    tensor: torch.Tensor
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0

    def __post_init__(self) -> None:
        self.dims, self.strides, self.box = tuple(self.dims), tuple(self.strides), tuple(self.box)
        problem = _broken_limit(self.tensor.dtype, self.dims, self.strides, self.box, self.swizzle)
        if self.tensor.data_ptr() % 16:
            problem = "the tensor's address must be a multiple of 16"
        if problem:
            raise ValueError(
                f"invalid tensor map (dims {self.dims}, strides {self.strides}, box {self.box}, "
                f"swizzle {self.swizzle}): {problem}"
            )

    @classmethod
    def of(cls, tensor: torch.Tensor, box: tuple[int, ...], swizzle: int = 0) -> "TensorMap":
        """The map of a whole tensor. Here `box` is in torch's order, outermost first."""
        if tensor.ndim == 0 or (tensor.stride(-1) != 1 and tensor.shape[-1] != 1):
            raise ValueError("a tensor map needs a tensor whose last dimension is contiguous")
        strides = tuple(stride * tensor.element_size() for stride in tensor.stride()[:-1])
        return cls(tensor, tuple(tensor.shape)[::-1], strides[::-1], tuple(box)[::-1], swizzle)

    @classmethod
    def _repeat(cls, tensor: torch.Tensor, shape: tuple[tuple[int, ...], ...], swizzle: int) -> "TensorMap":
        """Without the checks, for dims, strides and a box that passed them on a tensor aligned like this."""
        result = object.__new__(cls)
        result.tensor, result.swizzle = tensor, swizzle
        result.dims, result.strides, result.box = shape
        return result

    def encode_for_simulator(self) -> bytes:
        """The 128 bytes that the simulator reads. A GPU's come from its driver, and differ."""
        element = _ELEMENT_CODES.get(self.tensor.dtype, _UNSIGNED_CODES[self.tensor.element_size()])
        unused = (0,) * (5 - len(self.dims))
        return _LAYOUT.pack(
            self.tensor.data_ptr(),
            *self.strides + unused,
            *tuple(dim - 1 for dim in self.dims) + unused,
            *self.box + unused,
            *(1,) * 5,  # element strides
            *(len(self.dims) - 1, element, _SWIZZLES.index(self.swizzle), 0, 0),  # no interleave, zero fill
        )


@functools.lru_cache(maxsize=4096)  # a training step builds the same few maps every time
def _broken_limit(
    dtype: torch.dtype, dims: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], swizzle: int
) -> str | None:
    rank, size = len(dims), dtype.itemsize
    if not 1 <= rank <= 5:
        return "it must have 1 to 5 dimensions"
    if len(box) != rank or len(strides) != rank - 1:
        return "it needs one box size per dimension, and one stride fewer"
    if size not in _UNSIGNED_CODES:
        return f"TMA cannot move {dtype}"
    if not all(1 <= dim <= 2**32 for dim in dims):
        return "each dimension must be 1 to 2^32"
    if not all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides):
        return "each stride must be a multiple of 16 bytes, below 2^40"
    if not all(1 <= side <= 256 for side in box):
        return "each side of the box must be 1 to 256"
    if box[0] * size % 16:
        return "a row of the box must be a multiple of 16 bytes"
    if swizzle not in _SWIZZLES:
        return "the swizzle must be 0, 32, 64 or 128"
    if swizzle and box[0] * size > swizzle:
        return "a row of the box must not be wider than the swizzle"
    return None
