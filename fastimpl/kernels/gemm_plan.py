"""All that is decided about a launch, and the reuse of it by later dense calls.

Checking a dense GEMM and choosing its kernel costs the host several times as much as launching it, and
depends only on the `form` of its tensors. So a call whose form has been seen just fills in new addresses.
"""

import os
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastimpl.runtime import Kernel, target
from fastimpl.tensor_map import TensorMap

MapShape = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The dims, strides and box of a tensor map."""

SWIZZLE = 128
# The start of a `Problem`: a, b, c and bias, each a `PerGroup` with only a base.
_ADDRESSES = struct.Struct("8xQ8x" * 4)
_MOST_REMEMBERED = 4096


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_mem: int
    maps: tuple[MapShape, MapShape] | None = None  # Of A and B, for a kernel that takes them.
    more: tuple[Any, ...] = ()  # The arguments after the problem.

    def launch(self, packed: bytes, a: Tensor, b: Tensor, buffers: Sequence[Tensor]) -> None:
        kernel, blocks, threads, shared_mem, maps, more = self
        if maps is None:
            kernel(blocks, threads, (packed, *more), shared_mem, buffers)
        else:
            args = (TensorMap(a, *maps[0], SWIZZLE), TensorMap(b, *maps[1], SWIZZLE), packed, *more)
            kernel(blocks, threads, args, shared_mem, buffers)


_remembered: dict[Hashable, tuple[Plan, bytes]] = {}


def forced_path() -> str | None:
    return os.environ.get("FASTIMPL_GEMM")


def form(operation: Hashable, a: Tensor, b: Tensor, c: Tensor, bias: Tensor | None) -> Hashable:
    """Everything that the checks and the plan of a dense call depend on. Kernels test C's alignment."""
    device = a.device
    return (
        (operation, forced_path(), target(device).arch),
        (a.shape, a.stride(), a.dtype, device, a.data_ptr() % 16),
        (b.shape, b.stride(), b.dtype, b.device, b.data_ptr() % 16),
        (c.shape, c.stride(), c.dtype, c.device),
        None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device),
    )


def remember(key: Hashable, plan: Plan, packed: bytes) -> None:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[key] = plan, packed[_ADDRESSES.size :]


def repeat(key: Hashable, a: Tensor, b: Tensor, c: Tensor, bias: Tensor | None) -> bool:
    """Launches as an earlier call of this form did, if there was one."""
    known = _remembered.get(key)
    if known is None:
        return False
    plan, rest = known
    addresses = _ADDRESSES.pack(
        a.data_ptr(), b.data_ptr(), c.data_ptr(), 0 if bias is None else bias.data_ptr()
    )
    plan.launch(addresses + rest, a, b, (a, b, c) if bias is None else (a, b, c, bias))
    return True
