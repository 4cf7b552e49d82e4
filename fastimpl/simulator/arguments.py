"""A launch's arguments, as the bytes of its parameters and the memory that it may touch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastimpl.simulator.assembler import Kernel, Param
from fastimpl.tensor_map import TensorMap


def pack(kernel: Kernel, args: Sequence[Any]) -> tuple[bytes, dict[int, torch.Tensor]]:
    """The parameter space, and the tensors among `args` by position."""
    name, params = kernel.name, kernel.params
    if len(args) != len(params):
        raise TypeError(f"{name} takes {len(params)} arguments, and was given {len(args)}")
    space, tensors = bytearray(kernel.param_bytes), {}
    for position, (arg, param) in enumerate(zip(args, params, strict=True)):
        if isinstance(arg, torch.Tensor | TensorMap):
            tensors[position] = arg.tensor if isinstance(arg, TensorMap) else arg
        data = _bytes_of(arg, param)
        if data is None or len(data) != param.size:
            raise TypeError(
                f"args[{position}] of {name} is of type {type(arg).__name__}, which does not fit "
                f"a .{param.type} parameter of {param.size} bytes; "
                "pass a tensor, None, a TensorMap or a NumPy scalar"
            )
        space[param.offset : param.offset + param.size] = data
    return bytes(space), tensors


def _bytes_of(arg: Any, param: Param) -> bytes | None:
    if isinstance(arg, np.generic):
        return None if param.type[0] == "f" and arg.dtype.kind in "iu" else arg.tobytes()
    if param.type[0] == "f":
        return None
    if isinstance(arg, torch.Tensor):
        return arg.data_ptr().to_bytes(8, "little")
    if isinstance(arg, TensorMap):
        return arg.encode_for_simulator()
    return bytes(8) if arg is None else None


def region(name: str, tensor: torch.Tensor) -> tuple[int, int, int, int]:
    """A view's bytes, less the gaps between its rows, as `struct Region` in engine/machine.hpp."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a strided CPU tensor")
    begin, size = tensor.data_ptr(), tensor.element_size()
    if not begin or not tensor.numel():
        return begin, begin, 0, 0
    axes, extent = [], tensor.nbytes
    if not tensor.is_contiguous():
        axes = sorted(
            (s * size, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if s and n > 1
        )
        extent = size + sum(stride * (n - 1) for stride, n in axes)
    if tensor.storage_offset() * size + extent > tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} reaches beyond its storage, which has been resized or freed")
    if not axes:
        return begin, begin + extent, extent, 0
    row = size
    while axes and axes[0][0] <= row:
        stride, n = axes.pop(0)
        row += stride * (n - 1)
    pitch = math.gcd(*(stride for stride, _ in axes))
    return begin, begin + extent, row, pitch if pitch > row else 0
